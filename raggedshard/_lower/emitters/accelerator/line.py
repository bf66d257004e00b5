"""A device's items as one straight line of stages. Only a rung that spills has a loop around it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_key
from raggedshard._core.rungs import scattered_order
from raggedshard._lower.emitters.accelerator.geometry import Geometry
from raggedshard._lower.emitters.accelerator.pack import WholePack
from raggedshard._lower.emitters.accelerator.stages import run_stage
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.packed.nodes import ITEMS, Repeat, known_domain, row_shape, take_rows
from raggedshard._lower.packed.passage import Common, Passage, State
from raggedshard._lower.packed.records import Outcome, Records, RecordsOfItems, Slabs, Told
from raggedshard._lower.packed.shared import Weight
from raggedshard._lower.packed.stages import Stage, jitted_stages
from raggedshard._trace.walk import dtype_of

_DEEP = 16  # Layers.
_Results: TypeAlias = tuple[list[jax.Array], Slabs]  # The tally's running sums, and the result slabs.


def run_line(
    staged: StraightTrace,
    geometry: Geometry,
    backend: Backend,
    *,
    common: Common,
    slots: jax.Array,
    first: jax.Array,
    counts: jax.Array,
    advance: Callable[[Told, jax.Array], Told],
    state: tuple[Records, Slabs, Told],
    may_idle: bool,
) -> tuple[list[jax.Array], tuple[Records, Slabs, Told]]:
    """Run a device's items from slot `first` on, of which each cell has `counts`. Returns the totals and the state.

    If it `may_idle`, the line is skipped without items.
    """
    records, slabs, told = state
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        line = _Line(staged, geometry, common, jitted_stages(staged.stages, run_stage, staged, backend))
        count = counts.sum(dtype=np.int32)
        most = len(slots) if geometry.spills else geometry.rows[ITEMS]
        slots, records = _located(records, slots, first, counts, most)
        results = common.tally.zeros(), slabs
        if geometry.spills:
            results, told = _spill(line, slots, records, count, results, lambda told, n: advance(told, first + n), told)
        else:
            told = advance(told, first)
            run = functools.partial(line.run, slots, records, count)
            results = (
                lax.cond(common.anywhere(count > 0), run, lambda same: same, results) if may_idle else run(results)
            )
        return common.totals(results[0], count), (records.after(count), results[1], told)


def _located(
    records: Records, slots: jax.Array, first: jax.Array, counts: jax.Array, most: int
) -> tuple[jax.Array, Records]:
    """The `most` slots from `first` on, and their records. One more tells where the next cell's start."""
    places = lax.iota(np.int32, most + 1)
    slots = take_rows(slots, first + places)
    cell = (places[:, None] >= jnp.cumsum(counts)[:-1]).sum(axis=1, dtype=np.int32)
    offsets = {key: jnp.cumsum(each, dtype=np.int32) - each for key, each in records.lengths(cell, slots).items()}
    return slots, records.of_pack(cell, slots, offsets)


class _Line(NamedTuple):
    staged: StraightTrace
    geometry: Geometry
    common: Common
    emitters: Mapping[Stage, Callable[..., Outcome]]

    def type_of(self, var: Var) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.geometry.rows[known_domain(var)], *row_shape(var)), dtype_of(var))

    def run(self, slots: jax.Array, records: RecordsOfItems, count: jax.Array, results: _Results) -> _Results:
        """One pack, of the first `count` items."""
        kept = ((self.type_of(var), repeat.length) for var, repeat in self.staged.kept.items())
        stacks = [lax.empty((steps, *one.shape), one.dtype) for one, steps in kept]
        pack = WholePack.of(self.geometry, slots, count)
        state = _Passage(self.common, count, State([], stacks, *results), self, pack, records).run()
        return state.running, state.slabs


@dataclasses.dataclass(eq=False)
class _Passage(Passage):
    line: _Line
    pack: WholePack
    records: RecordsOfItems
    fetched: dict[Stage, dict[Var, Weight]] = dataclasses.field(default_factory=dict)  # Shards that may be gathered.
    unsettled: dict[Repeat | None, list[list[int]]] = dataclasses.field(default_factory=dict)

    def type_of(self, var: Var) -> jax.ShapeDtypeStruct:
        return self.line.type_of(var)

    def read(self, var: Var) -> jax.Array:
        value = self.values[var]
        return value if is_key(value.dtype) else lax.convert_element_type(value, value.dtype)

    def emit(
        self, stage: Stage, shared: list[jax.Array], sums: list[jax.Array], slabs: Slabs
    ) -> tuple[list[jax.Array], Slabs]:
        loaded = [self.values[var] for var in stage.loads]
        if stage in self.line.staged.tiled_gradients[self.line.geometry.kept :]:
            loaded = lax.optimization_barrier(loaded)
        outcome = self.line.emitters[stage](self.pack, self.records, shared, loaded, sums, slabs)
        self.values |= zip(stage.stores, outcome.stored, strict=True)
        return outcome.totals, outcome.slabs

    def in_turn(self, stages: Sequence[Stage], run: Callable[[], None]) -> None:
        """A barrier ties a stage's operands to the next one's weights, and to the gradients of the one before last.

        So a gather and a scatter may each overlap one stage's work, and no more. A deep loop needs no barrier: a step
        has few of the weights, and the compiler can then gather each just once for it.
        """
        stage = stages[0]
        if stage.steps >= _DEEP:
            run()
            return
        shared = self.common.shared
        due = [one for one in stages if one.weights][:2]
        due = [one for one in due if one not in self.fetched]
        blocks = [[shared.shards[var].block for var in shared.sources(one.shared, self.given)] for one in due]
        changed = self.unsettled.setdefault(stage.repeat, [])
        settled = changed.pop(0) if len(changed) > 1 else []
        running = list(self.state.running)
        loaded = [self.values[var] for var in stage.loads]
        loaded, blocks, sums = lax.optimization_barrier((loaded, blocks, [running[place] for place in settled]))
        self.values |= zip(stage.loads, loaded)
        for one, own in zip(due, blocks):
            sources = shared.sources(one.shared, self.given)
            self.fetched[one] = {var: shared.shards[var]._replace(block=block) for var, block in zip(sources, own)}
        for place, total in zip(settled, sums):
            running[place] = total
        self.state = self.state._replace(running=running)
        given = self.given
        self.given = given | self.fetched[stage]
        run()
        self.given = given
        changed.append([place for place, total in enumerate(self.state.running) if total is not running[place]])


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
        taken = jnp.maximum(done < count, jnp.where(fits, len(places), places).min())
        return done + taken, line.run(own, records.picked(items), taken, results), advance(told, done)

    start = jnp.int32(0), results, told
    _, results, told = lax.while_loop(lambda carry: line.common.anywhere(carry[0] < count), one_pack, start)
    return results, told
