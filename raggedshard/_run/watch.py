"""`progress=True`: a bar per device, which counts that device's real items through all the launches of a call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._base.bars import Bars
from raggedshard._base.meter import UNTOLD, Meter
from raggedshard._plan.planner import Schedule

_bars = Bars(None, "item", numbered=True)  # One for all programs, since a call may launch several.


def _marks(told: Any, before: Any, after: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(told, before, after), axis=-1).astype(np.int32)


def sole_marks(devices: int) -> np.ndarray:
    """For a launch that is the whole call."""
    return _marks(UNTOLD, np.zeros(devices), 0)


def call_marks(schedules: Sequence[Schedule]) -> Iterator[np.ndarray]:
    """For each launch, a row per device: what its bar has been told, and its items in earlier and in later launches.

    They are data to the program, so other counts compile nothing.
    """
    held = np.array([placement.counts.sum(axis=1) for schedule in schedules for placement in schedule.launches])
    total = held.sum(axis=0)
    for number, (own, end) in enumerate(zip(held, held.cumsum(axis=0))):
        yield _marks(end - own if number else UNTOLD, end - own, total - end)


class Unwatched:
    """Runs a device's loops, and adds nothing to the program."""

    def loop(self, tiles: Any, body: Callable[[Any, Any], Any], carry: Any, first: Any, tile: int) -> Any:
        """Run `body` on `tiles` tiles of `tile` items, which follow the launch's `first` items."""
        return lax.fori_loop(0, tiles, body, carry)

    def finish(self) -> None:
        """Call after the last loop."""


class Watched(Unwatched):
    """Runs a device's loops, and reports the items that are done. `counts` are the device's items by cell."""

    def __init__(self, axes: tuple[str, ...], marks: Any, counts: Any) -> None:
        self._meter = Meter(_bars, axes)
        self._told, self._before, after = jnp.asarray(marks)[lax.axis_index(axes)]
        self._end = self._before + counts.sum(dtype=np.int32)
        self._total = self._end + after

    def loop(self, tiles: Any, body: Callable[[Any, Any], Any], carry: Any, first: Any, tile: int) -> Any:
        def counted(number: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            done = self._before + first + lax.convert_element_type(number, np.int32) * tile
            return self._meter.advance(state[0], done, self._total), body(number, state[1])

        self._told, carry = lax.fori_loop(0, tiles, counted, (self._told, carry))
        return carry

    def finish(self) -> None:
        self._meter.flush(self._told, self._end, self._total)
