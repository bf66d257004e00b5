"""The loop over packs of whole items, which bounds a staged program's memory. Their bounds are found on the device."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.sizes import Size
from raggedshard._jax import compat
from raggedshard._lower import memory
from raggedshard._lower.emitters.cpu.buffers import buffer_for
from raggedshard._lower.emitters.cpu.geometry import Geometry
from raggedshard._lower.emitters.cpu.loops import Layer, PackArrays, Rows, rows_in, run_stage
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.nodes import ITEMS, Int32
from raggedshard._lower.packed.passage import Common, Passage, State
from raggedshard._lower.packed.records import Outcome, Records, Slabs, Told
from raggedshard._lower.packed.stages import Stage, jitted_stages
from raggedshard._lower.padded.extent import fenced


class _Carry(NamedTuple):
    first: jax.Array  # The next pack's first slot.
    goes_on: jax.Array  # Whether there is a next pack. It may be empty, where devices keep step.
    state: State


@dataclasses.dataclass(eq=False)
class _Passage(Passage):
    staged: LoopedTrace
    geometry: Geometry
    backend: Backend
    loops: Mapping[Stage, Callable[..., Outcome]]
    pack: PackArrays
    goes_on: jax.Array  # True, but the compiler cannot tell.

    def type_of(self, var: Var) -> jax.ShapeDtypeStruct:
        buffer = buffer_for(var)
        return jax.ShapeDtypeStruct(self.geometry.shape([buffer]), buffer.dtype)

    def read(self, var: Var) -> jax.Array:
        return rows_in(self._buffer(var)).astype(buffer_for(var).dtype)

    def is_made_in_stack(self, var: Var) -> bool:
        return var in self.staged.made_in_stacks

    def _buffer(self, var: Var) -> Rows:
        maker = self.staged.kept.get(var)
        if maker and (maker is not self.repeat or self.is_made_in_stack(var)):
            return Layer(self.state.stacks[self.staged.stack_of[var]], self.step)
        if var in self.values:
            return self.values[var]
        number, form = self.staged.held[var]
        return self.state.arrays[number].reshape(-1, form.width)

    def emit(
        self, stage: Stage, shared: list[jax.Array], sums: list[jax.Array], slabs: Slabs
    ) -> tuple[list[jax.Array], Slabs]:
        """A stage is given only what it touches, so that the compiler can tell that the rest stays in place."""
        taken_over = {node.buffered for node in stage.nodes if node.takes_over}
        loaded = [None if var in taken_over else self._buffer(var) for var in stage.loads]
        targets = list(map(self._buffer, stage.stores))
        if self.common.scattered:
            targets = self._afresh(stage, targets)
        after = self.loops[stage](self.pack, shared, loaded, Outcome(targets, sums, slabs))
        arrays = list(self.state.arrays)
        stacks = list(self.state.stacks)
        for var, stored in zip(stage.stores, after.stored):
            if isinstance(stored, Layer):
                stacks[self.staged.stack_of[var]] = stored.stack
            else:
                number, _ = self.staged.held[var]
                arrays[number] = stored.reshape(arrays[number].shape)
        self.state = self.state._replace(arrays=arrays, stacks=stacks)
        return after.totals, after.slabs

    def _afresh(self, stage: Stage, targets: list[Rows]) -> list[Rows]:
        """New arrays for those that a stage only writes. The compiler would copy an old one into the stage's branch."""
        goes_on = {node.outvars[0] for node in stage.nodes if node.takes_over}
        old = {i: x for i, x in enumerate(targets) if not isinstance(x, Layer) and stage.stores[i] not in goes_on}
        new = memory.unwritten([(x.shape, x.dtype) for x in old.values()], self.backend)
        return list((dict(enumerate(targets)) | dict(zip(old, new))).values())

    def in_turn(self, stages: Sequence[Stage], run: Callable[[], None]) -> None:
        """The CPU compiler drops barriers before it orders operations. It moves nothing out of a branch."""
        before, structure = jax.tree.flatten(self.state)

        def changes() -> dict[int, jax.Array]:
            run()
            return {place: new for place, new in enumerate(jax.tree.leaves(self.state)) if new is not before[place]}

        traced, types = jax.make_jaxpr(changes, return_shape=True)()
        places = sorted(types)
        new = lax.cond(
            self.goes_on,
            lambda: compat.eval_jaxpr(*compat.open_jaxpr(traced), []),
            lambda: [jnp.zeros_like(before[i]) if i < len(self.state.arrays) else before[i] for i in places],
        )
        self.state = structure.unflatten((dict(enumerate(before)) | dict(zip(places, new))).values())


def run_packs(
    staged: LoopedTrace,
    geometry: Geometry,
    backend: Backend,
    *,
    common: Common,
    slots: jax.Array,
    first: jax.Array,
    counts: jax.Array,
    advance: Callable[[Told, jax.Array], Told],
    state: tuple[Records, Slabs, Told],
) -> tuple[list[jax.Array], tuple[Records, Slabs, Told]]:
    """Run a device's items from slot `first` on, of which each cell has `counts`. Returns the totals and the state.

    The `state` is what reads and writes the items' records, the result slabs, and what a progress bar was told, which
    each pack lets `advance`.
    """
    loops = jitted_stages(staged.stages, run_stage, staged, geometry, backend)
    ends = list(itertools.accumulate(counts, initial=first))[1:]
    slots = jnp.pad(slots, [(0, geometry.room[ITEMS] + 1), (0, 0)])

    def one_pack(loop: tuple[_Carry, Records, Told]) -> tuple[_Carry, Records, Told]:
        carry, records, told = loop
        pack, count, records = _next_pack(staged, geometry, slots, carry.first, ends, records)
        state = _Passage(common, count, carry.state, staged, geometry, backend, loops, pack, carry.goes_on).run()
        after = carry.first + count
        return _Carry(after, common.anywhere(after < ends[-1]), state), records.after(count), advance(told, carry.first)

    types = [(geometry.shape(buffers), buffers[0].dtype) for buffers in staged.arrays]
    for var, repeat in staged.kept.items():
        buffer = buffer_for(var)
        types.append(((repeat.length, *geometry.shape([buffer])), buffer.dtype))
    blank = memory.unwritten(types, backend)
    records, slabs, told = state
    start = State(blank[: len(staged.arrays)], blank[len(staged.arrays) :], common.tally.zeros(), slabs)
    carry = _Carry(jnp.asarray(first, np.int32), common.anywhere(first < ends[-1]), start)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        carry, records, told = lax.while_loop(lambda loop: loop[0].goes_on, one_pack, (carry, records, told))
        return common.totals(carry.state.running, ends[-1] - first), (records, carry.state.slabs, told)


def _running_sum(x: jax.Array, count: jax.Array) -> jax.Array:
    """Right for the first `count` entries. A CPU compiles this loop to one kernel, and `cumsum` to about eight."""

    def step(place: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        running = state[0] + lax.dynamic_slice_in_dim(x, place, 1, allow_negative_indices=False)
        return running, lax.dynamic_update_slice_in_dim(state[1], running, place, 0, allow_negative_indices=False)

    return lax.fori_loop(np.int32(0), count, step, (jnp.zeros_like(x[:1]), x))[1]


def _owners(opening: jax.Array, room: int, rows: jax.Array, distinct: bool) -> jax.Array:
    """For at least the first `rows`, how many items open at or before each.

    If no two open at one row, a bit marks each. A CPU counts bits many rows at a time, and sums only row by row.
    """

    def added(length: int, index: jax.Array, amounts: Int32) -> jax.Array:
        return jnp.zeros(length, amounts.dtype).at[index].add(amounts, mode="drop", wrap_negative_indices=False)

    def ones_in(bits: jax.Array) -> jax.Array:
        return lax.population_count(bits).astype(np.int32)

    if not distinct:
        return _running_sum(added(room, opening, np.int32(1)), rows)
    words = added(-(-room // 32), opening >> 5, np.uint32(1) << (opening & 31).astype(np.uint32))
    before = _running_sum(ones_in(words), (rows + 31) >> 5) - ones_in(words)
    return fenced(before[:, None] + ones_in(words[:, None] << (31 - lax.iota(np.uint32, 32)))).ravel()[:room]


def _next_pack(
    staged: LoopedTrace,
    geometry: Geometry,
    slots: jax.Array,
    first: jax.Array,
    ends: Sequence[jax.Array],
    records: Records,
) -> tuple[PackArrays, jax.Array, Records]:
    """As many items from slot `first` on as fit, their number and their records. Each cell stops at one of `ends`."""
    places = lax.iota(np.int32, geometry.room[ITEMS] + 1)  # One more, which tells where the next pack's records start.
    slots = fenced(lax.dynamic_slice_in_dim(slots, first, len(places), allow_negative_indices=False))
    cell = sum((first + places >= end for end in ends[:-1]), jnp.zeros_like(places))
    domains = geometry.ragged
    values = sizes.evaluator(list(slots[:, 1:].T), jnp)
    lengths = {domain: jnp.maximum(values(domain), 0) for domain in domains}
    amounts = records.lengths(cell, slots) | {("size", domain): length for domain, length in lengths.items()}
    columns = jnp.stack([*amounts.values()] or [places], axis=1)
    sums = _running_sum(columns, jnp.minimum(ends[-1] - first + 1, len(places))) - columns
    before = dict(zip(amounts, sums.T))
    sides = list(fenced(jnp.stack(list(map(values, staged.sides))))) if staged.sides else []
    starts = {domain: before["size", domain] for domain in domains}
    reach = {domain: jnp.asarray(geometry.reach(domain), np.int32)[cell] for domain in domains}
    stops = ~geometry.fits(starts, lengths, reach) | (first + places >= ends[-1]) | (places == len(places) - 1)
    count = lax.reduce_min(jnp.where(stops & (places > 0), places, np.int32(len(places))), [0])
    count = lax.min(count, ends[-1] - first)  # Inside the reduction, a bound that is traced makes it far slower.
    starts = {domain: start + geometry.margin for domain, start in starts.items()}
    rows: dict[Size, jax.Array] = {ITEMS: count}
    owners = []
    for domain in domains:
        rows[domain] = lax.dynamic_index_in_dim(starts[domain], count, keepdims=False, allow_negative_indices=False)
        if domain in geometry.aligned:
            continue
        opening = jnp.where((places > 0) & (places < count), starts[domain], geometry.rows(domain))
        never_empty = all(sizes.bounds(domain, span.bucket)[0] > 0 for span in geometry.spans)
        owners.append(_owners(opening, geometry.rows(domain), rows[domain], never_empty))
    cell_counts = itertools.accumulate(span.cells for span in geometry.spans)
    spans = [jnp.clip(ends[cells - 1] - first, 0, count) for cells in cell_counts]
    records = records.of_pack(cell, slots, before)
    return PackArrays(slots, spans, list(rows.values()), list(starts.values()), owners, sides, records), count, records
