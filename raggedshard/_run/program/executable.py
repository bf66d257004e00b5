"""The program for a layout and its traces: lower it, compile it, and launch it on a batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import PartitionSpec

from raggedshard._batch.batch import Batch, Host, count_items, host_of, placement_of, result_batch, table_of
from raggedshard._core.leaves import Leaf
from raggedshard._core.mesh import DataMesh, anchor, with_auto_axes
from raggedshard._core.sizes import Condition
from raggedshard._hosts.replicas import on_mesh
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array
from raggedshard._jax.variance import call_untyped
from raggedshard._lower.callbacks import calls_back
from raggedshard._lower.failures import Failure
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._plan.layout import Cell, Layout, Placement, record_sizes, slab_length, tiles_at_once
from raggedshard._plan.signature import Signature
from raggedshard._run.program.bounds import SMALL_SLAB, fitted_length, most_items, slab_bounds
from raggedshard._run.program.cuts import cut_cell, cut_table
from raggedshard._run.program.derivative import run
from raggedshard._run.program.item_trace import AlternativeTraces, ItemTrace
from raggedshard._run.program.phases import run_phases
from raggedshard._run.program.program import Program, Step, choice, execute_alone, setting_of
from raggedshard._run.program.runs import Setting
from raggedshard._run.program.totals import Finished, LaunchTotals, finish
from raggedshard._sharded.keeping import Splits, StoredTree, without_padding
from raggedshard._sharded.shard import as_stored
from raggedshard._trace.walk import equations
from raggedshard.progress._phases import phase

# Counted operations on one device. Less takes under a minute at the slowest; more outweighs a second launch.
_LONG_WORK = 2**32
_Lengths: TypeAlias = tuple[tuple[tuple[str, int], ...], ...]  # By result batch, each slab's name and length.
_Program: TypeAlias = Callable[[list[jax.Array], jax.Array, dict[str, jax.Array]], tuple[object, ...]]


class Operands(NamedTuple):
    lengths: _Lengths  # They choose the program, which takes the rest.
    pool: Sequence[Array | jax.ShapeDtypeStruct]
    table: Array | jax.ShapeDtypeStruct
    slabs: Mapping[str, Array | jax.ShapeDtypeStruct]


class ResultBatches(NamedTuple):
    """What one launch gives."""

    reduced: Finished | LaunchTotals | None
    layout: Layout  # Of the per-item results, were they in one batch.
    parts: list[Batch]  # They share out the results' leaves, in order.
    is_uneven: bool = False  # Whether its devices may end so far apart that no collective must start before they have.
    failures: Failure | None = None  # By device, if they are yet to be raised.
    cut_from: Host | None = None  # If the program has found the results' lengths, what the host knows of the items.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Executable:
    """Its fields decide the program. It compiles once, unless results outgrow their slabs."""

    layout: Layout
    data_mesh: DataMesh
    traces: tuple[ItemTrace | None, ...]  # By cell.
    shared: int  # How many arrays all items share.
    finished: bool  # Whether no other launch adds to the totals, so that this one also divides them.
    apart: bool  # Whether each result leaf gets slabs of its own. A derivative can then tell which go unused.
    fills: bool  # Whether the items have no data, and the results take their place in the layout.
    progress: bool
    clears: bool = True  # Whether the room around the results is zero.
    merges: bool = False  # Whether the buckets were fitted without the function, so item stages may share some.
    splits: Splits = ()  # Of the shared arrays that stay in shards.
    alternatives: tuple[tuple[int, AlternativeTraces], ...] = ()  # The cells whose trace is only the first of several.
    checks: tuple[tuple[int, Condition], ...] = ()
    complaint: str = ""
    _jitted: dict[tuple[_Lengths, bool, bool], tuple[jax.stages.Wrapped, list[Layout]]] = dataclasses.field(
        default_factory=dict, compare=False
    )
    _compiled: set[_Lengths] = dataclasses.field(default_factory=set, compare=False)

    def operands(self, shared: Sequence[Array], batch: Batch, marks: np.ndarray | None) -> Operands:
        lengths = (self.layout.slabs,) if self.fills else self.result_lengths(placement_of(batch))
        return Operands(lengths, on_mesh(self.pool(shared, marks), self.data_mesh), table_of(batch), batch.slabs)

    def pool(self, shared: Sequence[Array], marks: np.ndarray | None) -> list[Array]:
        """All the arrays that items share: the arguments, the traces' constants, and any bars' marks."""
        shared = as_stored(shared).leaves if self.splits else shared
        return [*shared, *self._consts, *([marks] if self.progress and marks is not None else [])]

    def lower(self, operands: Operands) -> jax.stages.Lowered:
        return self._program(operands.lengths)[0].lower(*operands[1:])

    def compile(self, operands: Operands) -> None:
        """Ahead of a launch, which then finds the program in `jit`'s cache. Under a trace, the caller compiles."""
        if operands.lengths not in self._compiled and not (compat.tracing() or jax.config.values["jax_disable_jit"]):
            count = sum(trace is not None for trace in self.traces)
            with phase(f"compiling {count} {'bucket' if count == 1 else 'buckets'}", self.progress):
                self.lower(operands).compile()
            self._compiled.add(operands.lengths)

    def launch(self, operands: Operands, batch: Batch) -> ResultBatches:
        jitted, layouts = self._program(operands.lengths)
        reduced, outputs, table, failures = call_untyped(jitted, *operands[1:])
        reduced = reduced.tree() if isinstance(reduced, StoredTree) else reduced
        table = table_of(batch) if table is None else table
        parts = [result_batch(batch, to, slabs, table, resized=self._cut) for slabs, to in zip(outputs, layouts)]
        is_uneven = self._is_uneven and not compat.tracing()
        return ResultBatches(reduced, self._whole, parts, is_uneven, failures, host_of(batch) if self._cut else None)

    @functools.cached_property
    def uncleared(self) -> "Executable | None":
        """A twin for callers that read nothing but the results, if their slabs are large."""
        return dataclasses.replace(self, clears=False, _jitted={}, _compiled=set()) if self._has_large_results else None

    @functools.cached_property
    def constant_results(self) -> Layout | None:
        """The layout of the results, if they come in one batch that is the same for any placement."""
        if self._has_large_results or self.apart or self._cut or self.fills or self.splits or self._runs_alone:
            return None
        return self._program(self._bounded_lengths)[1][0]

    def call(
        self, shared: Sequence[Array], table: Array, slabs: dict[str, Array]
    ) -> tuple[Finished | None, dict[str, Array]]:
        """Launch on bare arrays, given `constant_results` and no bars. Returns what was reduced, and those slabs."""
        jitted, _ = self._program(self._bounded_lengths)
        reduced, (outputs,), *_ = jitted(on_mesh([*shared, *self._consts], self.data_mesh), table, slabs)
        xla_bugs.keep_queue_short(reduced)
        return reduced, outputs

    @functools.cached_property
    def codes(self) -> list[PaddedTrace]:
        """Of every trace that it may run."""
        traces = [*self.traces, *(trace for _, several in self.alternatives for trace, _ in several.options)]
        return [trace.code for trace in traces if trace]

    @functools.cached_property
    def setting(self) -> Setting:
        return setting_of(self.layout, self.data_mesh.backend, self._steps, self.merges)

    @functools.cached_property
    def _steps(self) -> tuple[Step | None, ...]:
        return tuple(trace and self._step(position, trace) for position, trace in enumerate(self.traces))

    @functools.cached_property
    def _runs_alone(self) -> bool:
        """Whether, outside a trace, each device adds up only its own items, and the host then joins their totals.

        XLA aborts the process if one CPU device waits a minute for another. Launches that are not `finished` are
        joined anyway, and one of them could otherwise wait behind a slow one.
        """
        return self._can_run_alone and (self._is_uneven or not self.finished)

    @functools.cached_property
    def _can_run_alone(self) -> bool:
        phased = any(trace.phased for trace in self.traces if trace)
        return self.data_mesh.backend.shares_host_memory and not (phased or self.fills or self.setting.by_stage)

    @functools.cached_property
    def _is_uneven(self) -> bool:
        """Whether it runs alone because a device might fail, or take long. A `while_loop` may take any time."""
        if not self._can_run_alone:
            return False
        if any(map(calls_back, self.codes)):
            return True
        loops = (eqn.primitive.name == "while" for code in self.codes for eqn in equations(code.jaxpr))
        return self.layout.devices > 1 and (self._most_work() > _LONG_WORK or any(loops))

    def _most_work(self) -> float:
        """About the most that one device can be given."""
        most = 0.0
        for cell, trace in zip(self.layout.cells, self.traces):
            if trace:
                each = trace.cost(np.array([cell.bucket], np.int64))[0]
                most = max(most, each, each * most_items(self.layout, cell))
        return most

    @functools.cached_property
    def _consts(self) -> list[Array]:
        return list({id(const): const for code in self.codes for const in code.trace.consts}.values())

    @functools.cached_property
    def _results(self) -> list[tuple[Leaf, ...]]:
        """By cell."""
        several = dict(self.alternatives)
        return [(several.get(cell) or one).results if one else () for cell, one in enumerate(self.traces)]

    @functools.cached_property
    def _cut(self) -> bool:
        return any(trace.cuts for trace in self.traces if trace)

    @functools.cached_property
    def _uncut(self) -> tuple[Cell, ...]:
        """The results' cells, as the program writes them."""
        if self.fills:
            return self.layout.cells
        return tuple(map(_result_cell, self.layout.cells, self.traces, self._results))

    @functools.cached_property
    def _whole(self) -> Layout:
        cells = tuple(cut_cell(cell, trace.cuts if trace else ()) for cell, trace in zip(self._uncut, self.traces))
        return self.layout if self.fills else self._of_results(cells, ())

    def _of_results(self, cells: tuple[Cell, ...], slabs: tuple[tuple[str, int], ...]) -> Layout:
        """Results that were cut have other lengths than their items, of which the rungs say nothing."""
        rungs = () if self._cut else self.layout.rungs
        return dataclasses.replace(self.layout, cells=cells, slabs=slabs, dense=False, rungs=rungs)

    @functools.cached_property
    def _shares(self) -> list[slice]:
        """The leaves of each result batch."""
        leaves = max((len(trace.results) for trace in self.traces if trace), default=0)
        return [slice(i, i + 1) for i in range(leaves)] if self.apart and leaves else [slice(None)]

    @functools.cached_property
    def _cells(self) -> list[tuple[Cell, ...]]:
        """By result batch, before any cut."""
        return [_share(self._uncut, share) for share in self._shares]

    @functools.cached_property
    def _bounds(self) -> list[dict[str, int]]:
        return [slab_bounds(self.layout, [cell.signature.leaves for cell in cells]) for cells in self._cells]

    @functools.cached_property
    def _has_large_results(self) -> bool:
        return any(length > SMALL_SLAB for bounds in self._bounds for length in bounds.values())

    @functools.cached_property
    def _bounded_lengths(self) -> _Lengths:
        return tuple(tuple((name, slab_length(name, n)) for name, n in bounds.items()) for bounds in self._bounds)

    def result_lengths(self, placement: Placement | None) -> _Lengths:
        """Large slabs follow what the call needs."""
        if placement is None or not self._has_large_results:
            return self._bounded_lengths
        tiles = tiles_at_once(self.layout.cells, self.layout.dense)
        found = []
        for number, (cells, bounds) in enumerate(zip(self._cells, self._bounds)):
            lengths = dict(bounds)
            for name, sizes in record_sizes([cell.record for cell in cells]).items():
                if bounds[name] > SMALL_SLAB:
                    need = placement.reach(cells, self.layout.dense).get(name, 0)
                    compiled = (dict(known[number])[name] for known, *_ in list(self._jitted))
                    lengths[name] = fitted_length(need, int((tiles * sizes).max()), bounds[name], compiled)
            found.append(tuple((name, slab_length(name, length)) for name, length in lengths.items()))
        return tuple(found)

    def _step(self, position: int, trace: ItemTrace) -> Step:
        if (several := dict(self.alternatives).get(position)) is None:
            return self._plain_step(position, trace)
        return choice([self._plain_step(position, one)._replace(when=when) for one, when in several.options])

    def _plain_step(self, position: int, trace: ItemTrace) -> Step:
        cell = self.layout.cells[position]
        places = {id(c): self.shared + i for i, c in enumerate(self._consts)}
        results = cell.signature.leaves if self.fills else self._results[position]
        outputs = [results[share] for share in self._shares]
        if self._cut:
            outputs.append((Leaf((), np.dtype(np.int32)),) * len(trace.cuts))
        return Step(
            code=trace.code,
            staged=trace.staged,
            consts=tuple(places[id(const)] for const in trace.code.trace.consts),
            shared=tuple(range(self.shared)),
            inputs=() if self.fills else (cell.signature.leaves,),
            adds=tuple(range(len(trace.summed))),
            outputs=tuple(outputs),
            tile=trace.code.tile(cell.tile, cell.bucket, self.data_mesh.backend),
        )

    def _program(self, lengths: _Lengths) -> tuple[jax.stages.Wrapped, list[Layout]]:
        """The jitted function, and the layout of each result batch."""
        alone = self._runs_alone and not compat.tracing()
        # JAX's debugging looks for NaN and infinity in whole slabs.
        unwritten = not (self.clears or jax.debug_nans.value or jax.debug_infs.value)
        if known := self._jitted.get((lengths, alone, unwritten)):
            return known
        # The jitted function must not refer to `self`, which holds it.
        layout = self.layout
        data_mesh = self.data_mesh
        whole = self._whole
        cuts = max((len(trace.cuts) for trace in self.traces if trace), default=0)
        fills = self.fills
        finished = self.finished
        splits = self.splits
        rows = PartitionSpec(data_mesh.axes)
        first = next(filter(None, self.traces), None)
        of_cuts = [(("int32", layout.slots * cuts),)] if cuts else []
        program = Program(
            layout=layout,
            data_mesh=data_mesh,
            steps=self._steps,
            totals=first.summed if first else (),
            slabs=(*lengths, *of_cuts),
            scratch=len(lengths) if unwritten else 0,
            checks=self.checks,
            complaint=self.complaint,
            progress=self.progress,
            merges=self.merges,
            splits=tuple(split for _, split in splits),
        )

        def own_count(table: jax.Array) -> jax.Array:
            return table[:, : len(layout.cells)].sum(axis=1, dtype=np.int32)

        def reduce(totals: list[jax.Array], table: jax.Array) -> Finished | LaunchTotals | None:
            if first is None or not first.terms.treedef.children():
                return None
            if alone:
                return totals, data_mesh.per_device(own_count, rows, rows)(table)
            count = count_items(layout, data_mesh, table)
            return finish(first.terms, totals, count) if finished else (totals, count)

        def ragged_map(pool: list[jax.Array], table: jax.Array, slabs: dict[str, jax.Array]) -> tuple[object, ...]:
            operands = program, pool, table, [] if fills else [slabs]
            failures = None
            if alone:
                (totals, outputs), failures = execute_alone(*operands)
            else:
                totals, outputs = (run_phases if first and first.phased else run)(*operands)
            if cuts:
                by_row = jax.vmap(functools.partial(cut_table, layout, whole))
                new_table = data_mesh.per_device(by_row, (rows, rows), rows)(table, outputs[-1]["int32"])
                return reduce(totals, table), outputs[:-1], new_table, failures
            return reduce(totals, table), outputs, anchor(table, data_mesh.by_device) if fills else None, failures

        layouts = [self._of_results(_share(whole.cells, share), own) for share, own in zip(self._shares, lengths)]
        jitted = jax.jit(_on_shards(ragged_map, splits, data_mesh, alone) if splits else ragged_map)
        return self._jitted.setdefault((lengths, alone, unwritten), (jitted, layouts))


def _on_shards(program: _Program, splits: Splits, data_mesh: DataMesh, alone: bool) -> _Program:
    """An uneven array enters and leaves `jit` whole, unless it is padded. So it is cut, and its like padded, inside."""
    by_device = PartitionSpec(data_mesh.axes)

    @functools.wraps(program)
    def wrapped(pool: list[jax.Array], table: jax.Array, slabs: dict[str, jax.Array]) -> tuple[object, ...]:
        specs: list[object] = []  # Filled in before `with_auto_axes` reads it.

        def run(pool: list[jax.Array], table: jax.Array, slabs: dict[str, jax.Array]) -> list[object]:
            reduced, *rest = program(without_padding(pool, splits), table, slabs)
            if alone:
                specs.extend([by_device] * (1 + len(rest)))
                return [reduced, *rest]
            stored = StoredTree.like((split for _, split in splits), reduced)
            specs.extend([jax.tree.structure(stored).unflatten(stored.specs), *[by_device] * len(rest)])
            return [stored, *rest]

        return tuple(with_auto_axes(run, data_mesh.mesh, specs)(pool, anchor(table, data_mesh.by_device), slabs))

    return wrapped


def _result_cell(cell: Cell, trace: ItemTrace | None, results: tuple[Leaf, ...]) -> Cell:
    if trace is None:
        return cell.vacated()
    return Cell(Signature(trace.structure, results, len(cell.bucket)), cell.bucket, cell.tile)


def _share(cells: Sequence[Cell], share: slice) -> tuple[Cell, ...]:
    signatures = (dataclasses.replace(cell.signature, leaves=cell.signature.leaves[share]) for cell in cells)
    return tuple(dataclasses.replace(cell, signature=own) for cell, own in zip(cells, signatures))
