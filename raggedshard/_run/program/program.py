"""The device program: in one `shard_map`, a loop for each padded cell, and an emitter's code for staged ones.

Devices loop different numbers of times, so nothing inside a loop may talk to a device with other items.
Sums are carried through the loops, and added across devices once at the end.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.leaves import Leaf, is_key, stored_data
from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Condition, Shape
from raggedshard._jax import compat
from raggedshard._lower.callbacks import calls_back, watched
from raggedshard._lower.emitters.accelerator.line import run_line
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.emitters.cpu.packs import run_packs
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.failures import Failure, earliest, no_failure, raise_together
from raggedshard._lower.memory import unwritten
from raggedshard._lower.packed.passage import Common
from raggedshard._lower.packed.shared import Weight
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.extent import fenced, resize, select
from raggedshard._lower.padded.lanes import in_step
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.model_axes import safe_to_split
from raggedshard._plan.layout import Layout, RecordLayout, record_of, split_table
from raggedshard._run.program.active import Active
from raggedshard._run.program.checks import run_checked
from raggedshard._run.program.records import Slabs, Starts, records_at
from raggedshard._run.program.runs import Run, Setting, runs_of
from raggedshard._run.program.shards import Sharding
from raggedshard._sharded.split import Split
from raggedshard._trace.disjunction import AnyCondition
from raggedshard._trace.walk import equations
from raggedshard.progress._items import item_counter

Tree = TypeVar("Tree")
Outputs: TypeAlias = tuple[list[jax.Array], list[Slabs]]  # The totals, and the output sets.
Told: TypeAlias = jax.Array | tuple[()]  # What the device's progress bar has been told, if it has one.


class Step(NamedTuple):
    """What runs on one cell. A *set* is one dict of slabs, with the leaves that each record holds."""

    code: PaddedTrace
    consts: tuple[int, ...] | None  # Positions in the pool of shared arrays; `None` for the trace's own.
    shared: tuple[int, ...]
    inputs: tuple[tuple[Leaf, ...], ...]  # By set.
    adds: tuple[int, ...]  # For each of the trace's first results, the total that it is added to.
    outputs: tuple[tuple[Leaf, ...], ...]  # By set.
    tile: int
    staged: StagedTrace | None = None
    when: tuple[Condition, ...] = ()  # With `others`, the conditions under which an item runs this one.
    others: tuple["Step", ...] = ()  # On the same records. An item runs the first whose conditions it meets.

    @property
    def alternatives(self) -> tuple["Step", ...]:
        return (self, *self.others)

    @property
    def added(self) -> tuple[int, ...]:
        """The total that each of an item's terms is added to."""
        return tuple(sorted({total for one in self.alternatives for total in one.adds})) if self.others else self.adds


def choice(steps: Sequence[Step]) -> Step:
    """One step for all these. Its items run one at a time, since `vmap` would run every alternative on each."""
    return steps[0]._replace(tile=1, staged=None, others=tuple(steps[1:])) if len(steps) > 1 else steps[0]


def setting_of(layout: Layout, backend: Backend, steps: Sequence[Step | None], merges: bool) -> Setting:
    once = Setting(layout, runs_of(layout, [step and step.staged for step in steps]), backend, merges)
    return once.sparing_memory([run for run in once.runs if steps[run.cells.start]])


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    layout: Layout
    data_mesh: DataMesh
    steps: tuple[Step | None, ...]  # By cell.
    totals: tuple[Leaf, ...]
    slabs: tuple[tuple[tuple[str, int], ...], ...]  # By output set, each slab's name and length.
    scratch: int = 0  # How many of the first output sets may hold anything in their padding.
    checks: tuple[tuple[int, Condition], ...] = ()  # A cell, and what its items are checked for at run time.
    complaint: str = ""  # The error if they fail.
    progress: bool = False  # If so, the pool ends with the bars' marks.
    merges: bool = False  # Whether item stages may run several cells at one bucket.
    differentiated: tuple[Active, ...] = ()  # For each derivative whose primal result this gives, what moved.
    splits: tuple[Split, ...] = ()  # Arrays of the pool and totals that have one's shape may stay in shards.

    @functools.cached_property
    def setting(self) -> Setting:
        return setting_of(self.layout, self.data_mesh.backend, self.steps, self.merges)

    @property
    def codes(self) -> list[PaddedTrace]:
        return [one.code for step in self.steps if step for one in step.alternatives]


class _Carry(NamedTuple):
    """What a device's loops hand on."""

    totals: list[jax.Array]
    outputs: list[Slabs]
    told: Told
    failure: Failure | None  # That of its first item to fail, if failures are carried.


def execute(program: Program, pool: list[jax.Array], table: jax.Array, sets: list[Slabs]) -> Outputs:
    data_mesh = program.data_mesh
    sharding = Sharding.of(data_mesh, program.splits if program.setting.by_stage else (), pool, program.totals)
    on_row = _on_row(program, sharding)

    def on_device(table: jax.Array, pool: list[jax.Array], sets: list[Slabs]) -> Outputs:
        results, failure = on_row(table[0], pool, jax.tree.map(lambda slab: slab[0], sets))
        if failure is not None:
            has_effects = any(eqn.effects for code in program.codes for eqn in equations(code.jaxpr))
            results = raise_together(failure, data_mesh.mesh.axis_names, results, has_effects=has_effects)
        totals, outputs = results
        return sharding.summed(totals), jax.tree.map(lambda slab: slab[None], outputs)

    def run(table: jax.Array) -> Outputs:
        if compat.in_manual_region():  # This one device runs all the rows that it was given, in turn.
            (totals, outputs), _ = lax.map(lambda row: on_row(row[0], pool, row[1]), (table, sets))
            return [lax.reduce_sum(total, [0]) for total in totals], outputs
        specs = sharding.total_specs, PartitionSpec(data_mesh.axes)
        totals, outputs = _on_devices(program, on_device, sharding, specs)(table, sharding.padded(pool), sets)
        return sharding.cut(totals), outputs

    return _checked(program, run, table)


def execute_alone(
    program: Program, pool: list[jax.Array], table: jax.Array, sets: list[Slabs]
) -> tuple[Outputs, Failure | None]:
    """As `execute`, but no device waits for another. The totals and any failures have a row for each device."""
    sharding = Sharding.of(program.data_mesh, (), pool, program.totals)
    on_row = _on_row(program, sharding)

    def on_device(table: jax.Array, pool: list[jax.Array], sets: list[Slabs]) -> tuple[Outputs, Failure | None]:
        found = on_row(table[0], pool, jax.tree.map(lambda slab: slab[0], sets))
        return jax.tree.map(lambda x: x[None], found)

    run = _on_devices(program, on_device, sharding, PartitionSpec(program.data_mesh.axes))
    return _checked(program, lambda table: run(table, pool, sets), table)


def _on_devices(
    program: Program, fn: Callable[..., Tree], sharding: Sharding, out_specs: object
) -> Callable[..., Tree]:
    rows = PartitionSpec(program.data_mesh.axes)
    whole = any(code.calls_host for code in program.codes)  # Callbacks refuse a partial mesh.
    return program.data_mesh.per_device(fn, (rows, sharding.pool_specs, rows), out_specs, whole=whole)


def _checked(program: Program, run: Callable[[jax.Array], Tree], table: jax.Array) -> Tree:
    if program.checks:
        return run_checked(run, table, program.layout, program.data_mesh, program.checks, program.complaint)
    return run(table)


def _on_row(program: Program, sharding: Sharding) -> Callable[..., tuple[Outputs, Failure | None]]:
    """What one device runs, given its row of the table, the pool and its rows of the input sets."""
    layout = program.layout
    backend = program.data_mesh.backend
    axes = jax.sharding.get_abstract_mesh().manual_axes or program.data_mesh.axes
    # To raise together, an accelerator waits for the host, which a lone one is spared.
    can_carry = backend.shares_host_memory or program.data_mesh.mesh.size > 1
    can_carry &= not compat.in_manual_region()  # The caller's own devices may not all run the mapping.
    carries = can_carry and any(map(calls_back, program.codes))
    replicas = () if compat.in_manual_region() else program.data_mesh.model_axes

    @safe_to_split
    def on_row(table: jax.Array, pool: list[jax.Array], sets: list[Slabs]) -> tuple[Outputs, Failure | None]:
        counts, slots = split_table(layout, table)
        totals = sharding.zeros(program.totals)
        outputs = _blank(program)
        starts: list[Starts] = [dict.fromkeys(slabs, 0) for slabs in (*sets, *outputs)]
        told, advance, flush = item_counter(axes, pool[-1] if program.progress else None, counts)
        carry = _Carry(totals, outputs, told, jnp.asarray(no_failure()) if carries else None)
        first = 0
        for run in program.setting.runs:
            step = program.steps[run.cells.start]
            held = lax.slice(counts, [run.cells.start], [run.cells.stop])
            if step is not None:
                bucket = layout.cells[run.cells.start].bucket
                loop = _Loop(step, bucket, backend, pool, sets, starts, slots, first, held, advance, replicas)
                carry, starts = loop.packed(program, sharding, run, carry) if run.staged else loop.padded(carry)
            first = first + held.sum(dtype=np.int32)
        flush(carry.told)
        return (carry.totals, carry.outputs), carry.failure

    return on_row


def _blank(program: Program) -> list[Slabs]:
    scratch, rest = program.slabs[: program.scratch], program.slabs[program.scratch :]
    types = [((length,), np.dtype(name)) for slabs in scratch for name, length in slabs]
    arrays = iter(unwritten(types, program.data_mesh.backend))
    return [
        *({name: next(arrays) for name, _ in slabs} for slabs in scratch),
        *({name: jnp.zeros(length, name) for name, length in slabs} for slabs in rest),
    ]


@dataclasses.dataclass(eq=False)
class _Loop:
    """One loop of a device. `packed` and `padded` run it, and give the new carry and the next cell's `starts`."""

    step: Step
    bucket: Shape
    backend: Backend
    pool: list[jax.Array]
    sets: list[Slabs]
    starts: list[Starts]  # Of the input sets, and then the output sets.
    slots: jax.Array
    first: Any  # The slot of the loop's first item: traced, or a plain 0 in the first loop.
    counts: jax.Array  # By cell.
    advance: Callable[[Told, jax.Array], Told]
    replicas: tuple[str, ...]  # The mesh axes along which devices run the same items.

    @property
    def records(self) -> list[RecordLayout]:
        return [record_of(leaves, self.bucket) for leaves in (*self.step.inputs, *self.step.outputs)]

    @property
    def common(self) -> tuple[Sequence[jax.Array], list[jax.Array]]:
        """The trace's constants, and its shared arguments."""
        step = self.step
        consts = step.code.trace.consts if step.consts is None else [self.pool[position] for position in step.consts]
        return consts, [self.pool[position] for position in step.shared]

    def packed(self, program: Program, sharding: Sharding, run: Run, carry: _Carry) -> tuple[_Carry, list[Starts]]:
        step = self.step
        layout = program.layout
        buckets = [layout.cells[cell].bucket for cell in run.cells]
        records = records_at(self.sets, self.starts, step.inputs, step.outputs, buckets, layout.dense)
        if isinstance(run.staged, StraightTrace):
            geometry = program.setting.line_geometry(run)
            emit = functools.partial(run_line, run.staged, geometry, may_idle=len(layout.rungs) > 1)
        else:
            assert isinstance(run.staged, LoopedTrace)
            emit = functools.partial(run_packs, run.staged, program.setting.loop_geometry(run))
        weights = sharding.weights(self.pool)
        consts = step.code.trace.consts if step.consts is None else [weights[position] for position in step.consts]
        inputs = [*consts, *run.staged.flat.consts, *(weights[position] for position in step.shared)]
        terms, (records, outputs, told) = emit(
            self.backend,
            common=Common(run.staged, cast(list[Weight], inputs), sharding.scattered(carry.totals, step.adds)),
            slots=self.slots,
            first=self.first,
            counts=self.counts,
            advance=self.advance,
            state=(records, carry.outputs, carry.told),
        )
        return _Carry(_added(carry.totals, step.adds, terms), outputs, told, carry.failure), records.moved(self.starts)

    def padded(self, carry: _Carry) -> tuple[_Carry, list[Starts]]:
        trips = lax.div(self.counts[0] + (self.step.tile - 1), np.int32(self.step.tile))
        return lax.fori_loop(0, trips, self.run_tile, carry), self.moved(self.counts[0])

    def moved(self, items: jax.Array) -> list[Starts]:
        """By set and slab, the offset after this many of the cell's items."""
        return [
            {name: start + items * record.sizes[name] if name in record.sizes else start for name, start in at.items()}
            for at, record in zip(self.starts, self.records)
        ]

    def run_tile(self, number: jax.Array, carry: _Carry) -> _Carry:
        """Read a tile, run it, add up and write back."""
        tile = self.step.tile
        done = lax.convert_element_type(number, np.int32) * tile
        starts = self.moved(done)
        told = self.advance(carry.told, self.first + done)
        slots = lax.dynamic_slice_in_dim(self.slots, self.first + done, tile, allow_negative_indices=False)
        # Fused into its readers, the slots' slice can be mistaken for another of a like name by the XLA of JAX 0.12.
        slots, records = fenced((slots, [_read(*source, tile) for source in zip(self.sets, self.records, starts)]))
        run = functools.partial(self.run_watched, carry.totals, carry.failure)
        if tile == 1:
            (terms, results), failure = run(*jax.tree.map(lambda x: lax.squeeze(x, [0]), (slots, records)))
        else:
            # Past the cell's last item lie other cells' records. Their results are dropped.
            real = done + lax.iota(np.int32, tile) < self.counts[0]
            if self.step.code.pace.steps_together:
                found, failures = in_step(run, real, self.backend)(slots, records)
                failure = None if failures is None else earliest(failures, real)
            else:
                found, failure = jax.vmap(self.run_item)(slots, records), carry.failure
            terms, results = jax.tree.map(lambda x: select(lax.broadcast_in_dim(real, x.shape, [0]), x, 0), found)
            terms = [lax.reduce_sum(term, [0]) for term in terms]
        totals = _added(carry.totals, self.step.added, terms)
        outputs = [_written(*target) for target in zip(carry.outputs, results, starts[len(self.sets) :], strict=True)]
        return _Carry(totals, outputs, told, failure)

    def run_watched(
        self, totals: Sequence[jax.Array], failure: Failure | None, slot: jax.Array, records: list[Slabs]
    ) -> tuple[Outputs, Failure | None]:
        """Run an item that may have a callback. Returns its results, and the device's failure."""

        def run() -> Outputs:
            return self.run_chosen(totals, slot, records) if self.step.others else self.run_item(slot, records)

        if not any(calls_back(step.code) for step in self.step.alternatives):
            return run(), failure
        return watched(run, slot[0], failure, self.replicas)

    def run_chosen(self, totals: Sequence[jax.Array], slot: jax.Array, records: list[Slabs]) -> Outputs:
        """Run the item's alternative. The slabs stay outside the switch, as JAX 0.10 would copy them."""
        steps = self.step.alternatives
        added = self.step.added

        def run(step: Step, slot: jax.Array, records: list[Slabs]) -> Outputs:
            terms, results = dataclasses.replace(self, step=step).run_item(slot, records)
            zeros = [jnp.zeros(totals[total].shape, totals[total].dtype) for total in added]
            return _added(zeros, [added.index(total) for total in step.adds], terms), results

        # The table has been checked, so an item that meets none of the others' conditions meets the last one's.
        meets = [AnyCondition((step.when,)).holds_on_device(slot[1:], self.bucket) for step in steps[:-1]]
        chosen = jnp.argmax(jnp.stack([*meets, jnp.ones((), bool)]))
        return lax.switch(chosen, [functools.partial(run, step) for step in steps], slot, records)

    def run_item(self, slot: jax.Array, records: list[Slabs]) -> Outputs:
        step = self.step
        consts, args = self.common
        lengths = [lax.index_in_dim(slot, 1 + i, keepdims=False) for i in range(len(self.bucket))]
        args += [lax.index_in_dim(slot, 0, keepdims=False), lax.slice(slot, [1], [1 + len(self.bucket)])]
        for data, record in zip(records, self.records):
            for field in record.fields:
                leaf = lax.reshape(lax.slice(data[field.slab], [field.start], [field.stop]), field.shape)
                args.append(compat.wrap_keys(leaf, field.leaf.dtype) if is_key(field.leaf.dtype) else leaf)
        results = iter(map(jnp.asarray, step.code.run(consts, args, self.bucket, lengths, self.backend)))
        terms = [next(results) for _ in step.adds]
        return terms, [_pack(record, results, lengths) for record in self.records[len(records) :]]


def _added(totals: Sequence[jax.Array], positions: Sequence[int], terms: Sequence[jax.Array]) -> list[jax.Array]:
    totals = list(totals)
    for position, term in zip(positions, terms):
        totals[position] = totals[position] + term
    return totals


def _read(slabs: Slabs, record: RecordLayout, starts: Starts, tile: int) -> Slabs:
    """A tile's records, one a row."""
    found = {}
    for name, size in record.sizes.items():
        flat = lax.dynamic_slice(slabs[name], [starts[name]], [tile * size], allow_negative_indices=False)
        found[name] = flat.reshape(tile, size)
    return found


def _written(slabs: Slabs, records: Slabs, starts: Starts) -> Slabs:
    return slabs | {
        name: lax.dynamic_update_slice(slabs[name], block.ravel(), [starts[name]], allow_negative_indices=False)
        for name, block in records.items()
    }


def _pack(record: RecordLayout, results: Iterator[jax.Array], lengths: Sequence[jax.Array]) -> Slabs:
    """One item's record, with zeros in its padding."""
    pieces: dict[str, list[jax.Array]] = {name: [] for name in record.sizes}
    for field, result in zip(record.fields, results):
        data = resize(stored_data(result), field.shape)
        for axis, dim in enumerate(field.leaf.dims):
            if not isinstance(dim, int):
                real = lax.iota(np.int32, field.shape[axis]) < sizes.evaluate(dim, lengths, jnp)
                data = select(lax.broadcast_in_dim(real, field.shape, [axis]), data, 0)
        pieces[field.slab].append(data.ravel())
    return {name: lax.concatenate(parts, 0) for name, parts in pieces.items()}
