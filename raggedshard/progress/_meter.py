"""The device's side of progress: count steps, and now and then report them to `Bars`."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard.progress._bars import Bars

REPORTS = 32  # About how many a bar gets. Each stops its device for as long as Python takes.
UNTOLD = -1  # What a loop starts `told` at, if its bar is yet to open.


@jax.custom_batching.custom_vmap
def _furthest(counts: tuple[jax.Array, ...], state: list[jax.Array]) -> tuple[jax.Array, ...]:
    """Under `vmap`, the largest of each count. A `cond` on a batched count would report at every step.

    The result seems to depend on `state`, so `grad` cannot move the counting out of an enclosing `scan`.
    """
    return counts


@_furthest.def_vmap
def _furthest_of_lanes(
    _: int, batched: Sequence[Sequence[bool]], counts: tuple[jax.Array, ...], state: list[jax.Array]
) -> tuple[tuple[jax.Array, ...], tuple[bool, ...]]:
    largest = tuple(x.max(axis=0, initial=UNTOLD) if flag else x for x, flag in zip(counts, batched[0]))
    return _furthest(largest, state), (False,) * len(counts)


def device_axes() -> tuple[Hashable, ...]:
    """The axes of the enclosing `shard_map`s or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


class Meter(NamedTuple):
    """Reports to a bar per position along `axes`. The loop carries `told`: how many steps the bar knows of."""

    bars: Bars
    axes: tuple[Hashable, ...]

    def advance(self, told: jax.Array, done: jax.Array, total: jax.Array, state: object = None) -> jax.Array:
        """At the start of a step from `state`, report if enough is new. Returns the next `told`."""
        told, done, total = _furthest((told, done, total), lax.stop_gradient(jax.tree.leaves(state)))
        due = (told == UNTOLD) | (done - told > lax.div(total - 1, jnp.asarray(REPORTS, total.dtype)))
        self._report(due, told, done, total)
        return jnp.where(due, done, told)

    def flush(self, told: jax.Array, done: jax.Array, total: jax.Array) -> None:
        told, done, total = _furthest((told, done, total), [])
        self._report(done > told, told, done, total)

    def _report(self, when: jax.Array, start: jax.Array, stop: jax.Array, total: jax.Array) -> None:
        # Devices that differ only along other axes share a bar, and the first of them speaks for all.
        others = tuple(axis for axis in device_axes() if axis not in self.axes)
        if others:
            when &= lax.axis_index(others) == 0
        device = lax.axis_index(self.axes) if self.axes else 0
        lax.cond(when, lambda: self._send(jnp.array([device, start, stop, total], total.dtype)), lambda: None)

    def _send(self, report: jax.Array) -> None:
        mesh = jax.sharding.get_abstract_mesh()
        rest = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
        if not (rest and mesh.manual_axes):
            return jax.debug.callback(self.bars, report)

        # A callback refuses a mesh that is partly left to the compiler. Take the rest of it, for this moment only.
        def from_first(report: jax.Array) -> None:
            lax.cond(lax.axis_index(rest) == 0, lambda: jax.debug.callback(self.bars, report), lambda: None)

        jax.shard_map(from_first, in_specs=PartitionSpec(), out_specs=None, axis_names=set(rest), check_vma=False)(
            report
        )
