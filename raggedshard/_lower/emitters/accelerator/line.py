"""A device's items as one straight line of stages. Only a rung that spills has a loop around it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from raggedshard._core.backend import Backend
from raggedshard._core.rungs import scattered_order
from raggedshard._lower.emitters.accelerator.geometry import Geometry
from raggedshard._lower.emitters.accelerator.pack import WholePack
from raggedshard._lower.emitters.accelerator.stages import run_stage
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.packed.nodes import ITEMS, take_rows
from raggedshard._lower.packed.records import Records, RecordsOfItems, Slabs, Told
from raggedshard._lower.packed.stages import jitted_stages

_Results: TypeAlias = tuple[list[jax.Array], Slabs]  # The totals and the result slabs.


def run_line(
    staged: StraightTrace,
    geometry: Geometry,
    backend: Backend,
    *,
    common: tuple[Sequence[jax.Array], Sequence[jax.Array]],
    slots: jax.Array,
    first: jax.Array,
    counts: jax.Array,
    advance: Callable[[Told, jax.Array], Told],
    state: tuple[Records, Slabs, Told],
    may_idle: bool,
) -> tuple[list[jax.Array], tuple[Records, Slabs, Told]]:
    """Run a device's items from slot `first` on, of which each cell has `counts`. Returns the totals and the state.

    `common` has the trace's constants and shared arguments. If it `may_idle`, the line is skipped without items.
    """
    records, slabs, told = state
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        line = _Line(staged, geometry, backend, staged.shared_values(*common))
        count = counts.sum(dtype=np.int32)
        most = len(slots) if geometry.spills else geometry.rows[ITEMS]
        slots, records = _located(records, slots, first, counts, most)
        results = staged.totals.zeros(), slabs
        if geometry.spills:
            results, told = _spill(line, slots, records, count, results, lambda told, n: advance(told, first + n), told)
        else:
            told = advance(told, first)
            run = functools.partial(line.run, slots, records, count)
            results = lax.cond(count > 0, run, lambda results: results, results) if may_idle else run(results)
        totals = staged.totals.finish(results[0], line.shared, count)
        return totals, (records.after(count), results[1], told)


def _located(
    records: Records, slots: jax.Array, first: jax.Array, counts: jax.Array, most: int
) -> tuple[jax.Array, Records]:
    """The `most` slots from `first` on, and their records. One more tells where the next cell's start."""
    places = lax.iota(np.int32, most + 1)
    slots = take_rows(slots, first + places)
    cell = (places[:, None] >= jnp.cumsum(counts)[:-1]).sum(axis=1, dtype=np.int32)
    offsets = {key: jnp.cumsum(each, dtype=np.int32) - each for key, each in records.lengths(cell, slots).items()}
    return slots, records.of_pack(cell, slots, offsets)


class _Line:
    def __init__(
        self, staged: StraightTrace, geometry: Geometry, backend: Backend, shared: dict[Var, jax.Array]
    ) -> None:
        self.staged = staged
        self.geometry = geometry
        self.shared = shared
        self._emitters = jitted_stages(staged.stages, run_stage, staged, backend)

    def run(self, slots: jax.Array, records: RecordsOfItems, count: jax.Array, results: _Results) -> _Results:
        """One pack, of the first `count` items."""
        pack = WholePack.of(self.geometry, slots, count)
        totals = {node.outvars[0]: total for node, total in zip(self.staged.totals.sums, results[0])}
        slabs = results[1]
        values: dict[Var, jax.Array] = {}
        for stage, emit in zip(self.staged.stages, self._emitters):
            sums = [node.outvars[0] for node in stage.with_roles("sum")]
            writes = bool(stage.with_roles("write"))
            shared = [self.shared[var] for var in stage.shared]
            loaded = [values[var] for var in stage.loads]
            if stage in self.staged.tiled_gradients[self.geometry.kept :]:
                loaded = lax.optimization_barrier(loaded)
            outcome = emit(pack, records, shared, loaded, [totals[var] for var in sums], slabs if writes else [])
            values |= zip(stage.stores, outcome.stored, strict=True)
            totals |= zip(sums, outcome.totals, strict=True)
            slabs = outcome.slabs if writes else slabs
        return list(totals.values()), slabs


def _spill(
    line: _Line,
    slots: jax.Array,
    records: RecordsOfItems,
    count: jax.Array,
    results: _Results,
    advance: Callable[[Told, jax.Array], Told],
    told: Told,
) -> tuple[_Results, Told]:
    """As many packs as it takes. Slots are sorted by cell, so they are mixed first, and each pack gets all sizes."""
    mixed = jnp.asarray(scattered_order(len(slots)))
    order = mixed[jnp.nonzero(mixed < count, size=len(mixed))[0]]
    places = lax.iota(np.int32, line.geometry.rows[ITEMS])

    def one_pack(carry: tuple[jax.Array, _Results, Told]) -> tuple[jax.Array, _Results, Told]:
        done, results, told = carry
        items = take_rows(order, done + places)
        own = take_rows(slots, items)
        fits = line.geometry.fits(own[:, 1:], jnp) & (done + places < count)
        taken = jnp.maximum(1, jnp.where(fits, len(places), places).min())
        return done + taken, line.run(own, records.picked(items), taken, results), advance(told, done)

    _, results, told = lax.while_loop(lambda carry: carry[0] < count, one_pack, (jnp.int32(0), results, told))
    return results, told
