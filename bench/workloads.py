"""What is run: a model, its hand-masked twin, and batches of host items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bench import masked, models, sizes

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Domain:
    """A kind of data, and the model for it."""

    columns: tuple[str, ...]  # The header of a file of its sizes.
    draw_sizes: Callable[[np.random.Generator, int], np.ndarray]
    make_item: Callable[[np.random.Generator, np.ndarray], np.ndarray]
    make_model: Callable[[jax.Array, int], Any]  # From a key and the longest size.
    masked: Callable[[Any, jax.Array, masked.TrueShape], jax.Array]
    peak_floats: Callable[[Shape], int]  # The largest activation for an item of this shape.


def _image(rng: np.random.Generator, size: np.ndarray) -> np.ndarray:
    height, width = np.maximum(size // 4, 1)
    return rng.standard_normal((3, height, width), dtype=np.float32)


IMAGES = Domain(
    columns=("height", "width"),
    draw_sizes=sizes.imagenet,
    make_item=_image,
    make_model=lambda key, _: models.CNN(key),
    masked=masked.cnn,
    peak_floats=lambda shape: 4 * shape[1] * shape[2],
)
TEXT = Domain(
    columns=("length",),
    draw_sizes=sizes.imdb,
    make_item=lambda rng, size: rng.integers(models.VOCABULARY, size=size[0], dtype=np.int32),
    make_model=lambda key, longest: models.Transformer(key, max(2048, longest)),
    masked=masked.transformer,
    peak_floats=lambda shape: shape[0] * max(models.HEADS * shape[0], 4 * models.WIDTH),
)


@dataclass(frozen=True)
class Workload:
    """A domain, and whether to train on it. A training item is `(x, label)`."""

    domain: Domain
    training: bool

    def build(
        self, seed: int, batches: int, batch_size: int, file_sizes: np.ndarray | None
    ) -> tuple[Any, list[list[Any]]]:
        """The model and the batches. A file's sizes are shuffled, and reused if they run out."""
        rng = np.random.default_rng(seed)
        count = batches * batch_size
        if file_sizes is None:
            chosen = self.domain.draw_sizes(rng, count)
        else:
            chosen = file_sizes[rng.permutation(max(count, len(file_sizes)))[:count] % len(file_sizes)]
        items: list[Any] = [self.domain.make_item(rng, size) for size in chosen]
        if self.training:
            items = list(zip(items, rng.integers(models.CLASSES, size=count, dtype=np.int32)))
        model = self.domain.make_model(jax.random.key(seed), int(chosen.max()))
        return model, [items[start : start + batch_size] for start in range(0, count, batch_size)]


WORKLOADS = {
    "images": Workload(IMAGES, training=False),
    "text": Workload(TEXT, training=False),
    "train-images": Workload(IMAGES, training=True),
    "train-text": Workload(TEXT, training=True),
}
