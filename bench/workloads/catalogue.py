"""What is run: a model, its hand-masked twin, and batches of host items."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from bench.peers import masked_language_models, masked_models
from bench.workloads import language_models, models, sizes, weights
from bench.workloads.language_models import MINIATURE, MINILM, Decoder, Encoder
from bench.workloads.vision_models import RESNET_18, U_NET, ResNet, UNet

Shape = tuple[int, ...]  # Of an item with several leaves, their shapes end to end.


@dataclass(frozen=True)
class Domain:
    """A kind of data, and the model for it."""

    columns: tuple[str, ...]  # The header of a file of its sizes.
    draw_sizes: Callable[[np.random.Generator, int], np.ndarray]
    quick_sizes: tuple[Shape, ...]
    make_item: Callable[[np.random.Generator, list[int]], Any]
    make_model: Callable[[jax.Array, int], Any]  # From a key and the longest size.
    masked: Callable[[Any, Any, masked_models.TrueShape], jax.Array]
    peak_floats: Callable[[Shape], int]  # The largest activation for an item of this shape.
    only_length_varies: bool = False  # Whether items differ in the first axis of each leaf alone.
    fewest_rows: int = 1  # In a padded launch. Where filler is cheap, it saves launches and compiles.
    tree: bool = False  # Whether a batch is a tree: its shapes never change, and its results have them too.
    make_miniature: Callable[[jax.Array, int], Any] | None = None  # Stands in for a large model in a smoke test.
    # The loss of an item that needs no label. `masked` then gives this loss too, and not the model's result.
    own_loss: Callable[[Any, Any], jax.Array] | None = None

    @property
    def loss(self) -> Callable[[Any, Any], jax.Array]:
        """Of a model on one training item."""
        return self.own_loss or models.classifier_loss


def _image(rng: np.random.Generator, size: list[int], shrink: int = 4) -> np.ndarray:
    return rng.standard_normal((3, *(max(side // shrink, 1) for side in size)), dtype=np.float32)


def _rows(rng: np.random.Generator, size: list[int]) -> np.ndarray:
    return rng.standard_normal((size[0], models.FEATURES), dtype=np.float32)


def _tokens(rng: np.random.Generator, length: int, vocabulary: int) -> np.ndarray:
    return rng.integers(vocabulary, size=length, dtype=np.int32)


IMAGES = Domain(
    columns=("height", "width"),
    draw_sizes=sizes.imagenet,
    quick_sizes=((40, 52), (60, 44)),
    make_item=_image,
    make_model=lambda key, _: models.CNN(key),
    masked=masked_models.cnn,
    peak_floats=lambda shape: 4 * shape[1] * shape[2],
)
RESNET = replace(
    IMAGES,
    make_item=lambda rng, size: _image(rng, size, shrink=2),
    make_model=lambda key, _: ResNet(key, RESNET_18),
    make_miniature=lambda key, _: ResNet(key, (8, 16)),
    masked=masked_models.resnet,
    peak_floats=lambda shape: 16 * shape[1] * shape[2],
)
UNET = replace(
    IMAGES,
    make_model=lambda key, _: UNet(key, U_NET),
    make_miniature=lambda key, _: UNet(key, (8, 8)),
    masked=masked_models.u_net,
    peak_floats=lambda shape: 48 * shape[1] * shape[2],
)
TEXT = Domain(
    columns=("length",),
    draw_sizes=sizes.imdb,
    quick_sizes=((5,), (7,)),
    make_item=lambda rng, size: _tokens(rng, size[0], models.VOCABULARY),
    make_model=lambda key, longest: models.Transformer(key, max(2048, longest)),
    masked=masked_models.transformer,
    peak_floats=lambda shape: shape[0] * max(models.HEADS * shape[0], 4 * models.WIDTH),
    only_length_varies=True,
)
SENTENCES = Domain(
    columns=("length",),
    draw_sizes=sizes.sentences,
    quick_sizes=((5,), (7,)),
    make_item=lambda rng, size: _tokens(rng, size[0], language_models.ENCODER_VOCABULARY),
    make_model=lambda key, longest: Encoder(key, max(512, longest), MINILM),
    make_miniature=lambda key, longest: Encoder(key, max(512, longest), MINIATURE),
    masked=masked_language_models.encoder,
    peak_floats=lambda shape: shape[0] * max(MINILM.heads * shape[0], MINILM.hidden),
    only_length_varies=True,
)
PARAGRAPHS = replace(SENTENCES, draw_sizes=sizes.wikitext)
NEXT_TOKENS = replace(
    SENTENCES,
    make_item=lambda rng, size: _tokens(rng, max(size[0], 2), language_models.DECODER_VOCABULARY),
    make_model=lambda key, _: Decoder(key, MINILM),
    make_miniature=lambda key, _: Decoder(key, MINIATURE),
    masked=masked_language_models.next_token_loss,
    own_loss=language_models.next_token_loss,
)
GRAPHS = Domain(
    columns=("nodes", "edges"),
    draw_sizes=sizes.molecules,
    quick_sizes=((5, 14), (7, 10)),
    make_item=lambda rng, size: models.Graph(
        _rows(rng, size), rng.integers(size[0], size=(size[1], 2), dtype=np.int32)
    ),
    make_model=lambda key, _: models.GraphNet(key),
    masked=masked_models.graph_net,
    peak_floats=lambda shape: max(shape[0], shape[2]) * models.WIDTH,
    only_length_varies=True,
)
TINY = Domain(
    columns=("rows",),
    draw_sizes=sizes.tiny,
    quick_sizes=((1,), (3,)),
    make_item=_rows,
    make_model=lambda key, _: models.Pooler(key),
    masked=masked_models.pooler,
    peak_floats=lambda shape: shape[0] * models.TINY_WIDTH,
    only_length_varies=True,
    fewest_rows=512,
)
MATRICES = Domain(
    columns=("rows", "columns"),
    draw_sizes=sizes.matrices,
    quick_sizes=((5, 14), (7, 10)),
    make_item=lambda rng, size: rng.standard_normal(sorted(size), dtype=np.float32),
    make_model=lambda key, _: models.NewtonSchulz(),
    masked=masked_models.newton_schulz,
    peak_floats=lambda shape: shape[0] * shape[1],
    tree=True,
)


@dataclass(frozen=True)
class Workload:
    """A domain, and whether to train on it. A training item is `(x, label)`, unless it has its own loss."""

    domain: Domain
    batch_size: int
    training: bool = False
    warm_batches: int = 8  # In a warm pass. Where a batch takes a second, fewer keep a run short.

    def miniature(self) -> "Workload":
        """The same, with a model that is cheap to draw, compile and run."""
        make_model = self.domain.make_miniature or self.domain.make_model
        return replace(self, domain=replace(self.domain, make_model=make_model))

    def draw_sizes(self, seed: int, batches: int, batch_size: int, table: np.ndarray | None) -> list[np.ndarray]:
        """Each batch's sizes, the same however many follow. A table's are shuffled, and reused if they run out."""
        rng = np.random.default_rng(seed)
        if table is None:
            drawn = [self.domain.draw_sizes(rng, batch_size) for _ in range(batches)]
        else:
            drawn = list(np.resize(rng.permutation(table), (batches, batch_size, table.shape[1])))
        return drawn[:1] * batches if self.domain.tree else drawn

    def model(self, seed: int, sizes: np.ndarray) -> Any:
        """One that takes items of all these sizes."""
        return weights.draw(lambda key: self.domain.make_model(key, int(sizes.max())), seed)

    def items(self, seed: int, number: int, sizes: np.ndarray) -> list[Any]:
        """Batch `number`, the same in every process."""
        rng = np.random.default_rng([seed, 1 + number])
        items = [self.domain.make_item(rng, size) for size in sizes.tolist()]
        if not self.training or self.domain.own_loss:
            return items
        return list(zip(items, rng.integers(models.CLASSES, size=len(items), dtype=np.int32)))


WORKLOADS = {
    "images": Workload(IMAGES, 64),
    "resnet": Workload(RESNET, 48, warm_batches=3),
    "u-net": Workload(UNET, 64, warm_batches=3),
    "text": Workload(TEXT, 64),
    "sentences": Workload(SENTENCES, 256, warm_batches=3),
    "paragraphs": Workload(PARAGRAPHS, 64, warm_batches=3),
    "tiny": Workload(TINY, 10_000),
    "graphs": Workload(GRAPHS, 256),
    "matrices": Workload(MATRICES, 96),
    "train-images": Workload(IMAGES, 64, training=True),
    "train-text": Workload(TEXT, 64, training=True),
    "train-sentences": Workload(NEXT_TOKENS, 64, training=True, warm_batches=3),
}
