"""`progress=True`: a bar per device, which counts that device's real items through all the launches of a call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._jax.types import Array
from raggedshard.progress._bars import Bars
from raggedshard.progress._meter import UNTOLD, Meter

_bars = Bars(None, "item", numbered=True)  # One for all programs, since a call may launch several.


def call_marks(launches: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each launch, a row per device: what its bar has been told, and its items in earlier and in later launches.

    They are data to the program, so other counts compile nothing.
    """
    held = np.array(launches)
    total = held.sum(axis=0)
    for number, (own, end) in enumerate(zip(held, held.cumsum(axis=0))):
        told = end - own if number else np.full(len(own), UNTOLD)
        yield np.stack([told, end - own, total - end], axis=-1).astype(np.int32)


def item_counter(
    axes: tuple[str, ...], marks: ArrayLike | None, counts: Array
) -> tuple[Any, Callable[..., jax.Array], Callable[..., None]]:
    """For a device with `counts` items by cell: what its loops start carrying, how a step advances that, and the end.

    Without `marks`, they add nothing to the program.
    """
    if marks is None:
        return (), lambda told, _: told, lambda _: None
    meter = Meter(_bars, axes)
    start, before, after = jnp.asarray(marks)[lax.axis_index(axes)]
    end = before + counts.sum(dtype=np.int32)

    def advance(told: jax.Array, done: jax.Array) -> jax.Array:
        return meter.advance(told, before + done, end + after)

    return start, advance, lambda told: meter.flush(told, end, end + after)
