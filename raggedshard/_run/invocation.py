"""What `map`, `tree_map` and `value_and_grad` share: sort out the arguments, find the engine, run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from raggedshard._batch.batch import Batch, UncountedBatchError, frame_of, host_of, inherit_indices, placement_of
from raggedshard._batch.containers import is_columnar
from raggedshard._batch.items import Items, number_item, read_items
from raggedshard._batch.joined import zipped
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.remote import pooled
from raggedshard._batch.repack import UnsuitableBatchError, with_lists
from raggedshard._batch.send import pack_leaves
from raggedshard._batch.tree import as_tree
from raggedshard._core import errors
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh, default_mesh, entered
from raggedshard._core.options import Options
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._jax.variance import varied, varying_in
from raggedshard._plan.report import Plan
from raggedshard._run import manual_region
from raggedshard._run.arguments import item_lists, mapped_positions
from raggedshard._run.collect import Collector, as_asked
from raggedshard._run.engine import Engine
from raggedshard._run.function import ByItem, Shared, take_apart
from raggedshard._run.last_resort import ORDERED, Loop, UnfitProgramError, refusal
from raggedshard._run.lowering import lower, refuse_types
from raggedshard._run.prepared import Prepared
from raggedshard._run.program.executable import ResultBatches
from raggedshard._run.program.totals import Terms
from raggedshard._run.registry import engine_for
from raggedshard._run.shortcut import MOST_ITEMS
from raggedshard._run.task import Task
from raggedshard._run.variables import write_back
from raggedshard._sharded import layouts
from raggedshard._sharded.keeping import Splits, large_splits, plain_but_for_gradients
from raggedshard._sharded.shard import UNITS, mesh_of, true_arrays
from raggedshard._trace.trace import is_tracing_item

T = TypeVar("T")
Answer: TypeAlias = tuple[Terms | None, Any]  # The finished terms, if any item was traced, and the per-item results.


def _as_jax(items: Items | None, batch: Batch | None) -> bool:
    """Results are like the items."""
    return compat.tracing() or (items.on_device if items else batch is not None and not host_of(batch).from_numpy)


class Invocation:
    """A task with its arguments. Items have a `name` if they are the leaves of a tree, whose shapes are fixed.

    If it is `abstract`, it is only to be planned or lowered, and a `ShapeDtypeStruct` stands for a shared array.
    """

    def __init__(
        self,
        task: Task,
        args: Sequence[object],
        kwargs: dict[str, object],
        name: Callable[[int], str] | None = None,
        *,
        abstract: bool = False,
    ) -> None:
        if is_tracing_item():
            raise RaggedError(
                "Inside a mapped function, only a plain call of rs.map or rs.tree_map can run. For a gradient there, "
                "put jax.grad around rs.map."
            )
        self._task = task
        self._args = [with_lists(arg) if isinstance(arg, Batch) else arg for arg in args]
        self._name = name
        self._abstract = abstract
        self._items: dict[bool, Items] = {}  # By whether strings stay on the host.
        self._positions = mapped_positions(task, args, kwargs)
        batches = [arg for arg in self._mapped if isinstance(arg, Batch)]
        self._source: Batch | None = batches[0] if batches else None
        if len(self._positions) > 1 and any(placement_of(batch) is None for batch in batches):
            self._read_rows_by_index()
        out = task.options.out or ("batch" if batches else None)
        if out == "ragged" and name is not None:
            raise RaggedError('The results of tree_map form a tree, so it has no out="ragged". Map over a list.')
        self._out = out if task.keeps_items else "numpy"
        whole = Shared.of(task.fn, self._args, kwargs, self._positions)
        graph = self.graph = flax.Graph()
        leaves, treedef = graph.flatten(whole, UNITS)
        has_units = not set(map(type, leaves)).isdisjoint(UNITS)
        if has_units:
            leaves, treedef = jax.tree.flatten(treedef.unflatten(leaves))
        self.data_mesh = self._beside(mesh_of(leaves)) if has_units else self._choose_data_mesh()
        function, self._shared = take_apart(leaves, treedef, self._positions, graph, abstract=abstract)
        self._as_given = self._shared  # For the plan. Small sharded arrays are about to become plain ones.
        splits = self._keep_large_shards() if has_units or layouts.is_recording() else ()
        if task.divided and compat.in_manual_region():  # So the last resort too gives each device its own gradient.
            self._shared = varied(self._shared, varying_in((self._shared, self._args)))
        self._task = task._replace(fn=function, joined=any(map(is_columnar, self._mapped)), splits=splits)

    @property
    def _mapped(self) -> list[object]:
        return [self._args[i] for i in self._positions]

    def _beside(self, mesh: Mesh | None) -> DataMesh:
        """Where no mesh is named, the items go to that of the sharded arrays."""
        with default_mesh(mesh):
            data_mesh = self._choose_data_mesh()
        if mesh not in (None, data_mesh.mesh) and not compat.in_manual_region():
            raise RaggedError(
                f"The shared arrays are sharded on {mesh}, but the items are on {data_mesh.mesh}. Use one mesh."
            )
        return data_mesh

    def _keep_large_shards(self) -> Splits:
        """The other sharded arrays become plain ones."""
        splits = () if compat.in_manual_region() else large_splits(self._shared, self.data_mesh)
        kept = dict(splits)
        with entered(self.data_mesh.mesh):
            plain = true_arrays([None if i in kept else array for i, array in enumerate(self._shared)])
        self._shared = [array if i in kept else plain[i] for i, array in enumerate(self._shared)]
        return splits

    @property
    def _plain_shared(self) -> list[Array]:
        """For the last resort."""
        return true_arrays(self._shared) if self._task.splits else self._shared

    def _choose_data_mesh(self) -> DataMesh:
        """A batch brings its own, unless the options name another."""
        options = self._task.options
        if self._source is None:
            return options.data_mesh()
        own = frame_of(self._source).data_mesh
        if compat.in_manual_region():  # One whose sizes are known is packed again, for this one device.
            return own if placement_of(self._source) is None else options.data_mesh()
        if options.mesh in (None, own.mesh):
            return own if options.data_axis is None else Options(mesh=own.mesh, data_axis=options.data_axis).data_mesh()
        return options.data_mesh()

    def _read_rows_by_index(self) -> None:
        """Beside a traced batch, an array with `capacity` rows is shared, and indexed by each item."""
        batches = {i: arg for i, arg in enumerate(self._args) if i in self._positions and isinstance(arg, Batch)}
        (position, batch), *more = batches.items()
        capacity = batch.capacity
        fitting = [(capacity,), (frame_of(batch).layout.capacity,)]  # `rs.jit` may have lowered it to the count.
        note = " Those are the global batch's rows, the same in all processes." if frame_of(batch).layout.owned else ""
        for other in self._positions:
            value = self._args[other]
            if other != position:
                if more or not isinstance(value, (np.ndarray, jax.Array)) or value.shape[:1] not in fitting:
                    error = UncountedBatchError(  # `rs.jit` tries again, with the count for a capacity.
                        f"Under jit, argument {other} cannot be matched to the items of the Batch. Pack the "
                        f"arguments together, as rs.pack(list(zip(xs, ys))), or pass an array of {capacity} rows, "
                        f"the batch's capacity.{note}"
                    )
                    error.frame = frame_of(batch)
                    raise error
                self._args[other] = ByItem(value)
        self._positions = [position]

    def _read(self, hide_text: bool, fetch: bool = True) -> Items:
        def read() -> Items:
            values = zipped(item_lists(self._args, self._positions))
            items = read_items(values, hide_text=hide_text, name=self._name or number_item, fetch=fetch)
            if self._abstract:
                refuse_types(items)
            return items

        if len(self.data_mesh.processes) == 1:
            return self._named(read())
        owned = self._name is None and (self._source is None or frame_of(self._source).layout.owned)
        return self._named(pooled(read, self.data_mesh, owned=owned))

    def _named(self, items: Items) -> Items:
        """Errors name an item from a `Loader` by its position in the source."""
        placement = None if self._source is None else host_of(self._source).placement
        if placement and (in_source := placement.in_source) is not None:
            return items._replace(name=lambda index: number_item(in_source.item(index)))
        return items

    def _read_once(self, hide_text: bool) -> Items:
        if hide_text not in self._items:
            self._items[hide_text] = self._read(hide_text, fetch=False)
        return self._items[hide_text]

    def _prepare(self, engine: Engine, fallback: str) -> Prepared:
        """A batch runs as it lies if it is the only mapped argument, is on the right devices and suits the function."""
        batch = self._source
        single = self._out == "batch" or self._task.axis_name is not None
        is_alone = batch is not None and len(self._positions) == 1 and frame_of(batch).lineage is None
        if batch is not None and is_alone and frame_of(batch).data_mesh == self.data_mesh:
            if (prepared := engine.check_layout(batch, single=single, fallback=fallback)) is not None:
                return prepared
        return engine.choose_layout(self._read_once, single=single, tree=self._name is not None)

    def _few_items(self) -> Sequence[object] | None:
        """The items, if the call is of a form that may take the shortcut."""
        task = self._task
        lists = [arg for arg in self._mapped if isinstance(arg, (list, tuple))]
        if len(lists) < len(self._positions) or not 0 < len(lists[0]) <= MOST_ITEMS:
            return None
        if self._name or task.manual or task.options.progress or self._out not in (None, "numpy"):
            return None
        if compat.tracing() or len(self.data_mesh.processes) > 1:
            return None
        if len(lists) == 1:
            return lists[0]
        if all(len(items) == len(lists[0]) for items in lists):
            return list(zip(*lists))
        return None

    def _checked(self, engine: Engine, policy: str) -> Prepared:
        """What the device program is to run, unless its effects would come out of order."""
        prepared = self._prepare(engine, policy)
        if compat.in_manual_region():
            manual_region.vet(prepared, self._task, self._shared, self._mapped)
        if prepared.has_ordered_effects():
            runs = self.data_mesh.mesh.size == 1 and not prepared.has_ordered_io()
            if not (runs and self._bars_loop()):
                raise UnfitProgramError(ORDERED)
            if policy == "error":
                raise refusal(ORDERED, self._bars_loop())
            if policy == "warn" and not engine.warned_of_order:
                errors.warn(f"The function's ordered effects will not come in the items' order. {self._bars_loop()}")
                engine.warned_of_order = True
        if prepared.notice and policy == "error":
            prepared.notice(policy)
        return prepared

    def _bars_loop(self) -> str:
        """If these items cannot run as a loop, why, and the way out."""
        if self._source is not None and placement_of(self._source) is None:
            return (
                "A jitted loop could run it, but under jit a Batch's sizes are traced. Map outside jit, or pass a list."
            )
        if self._task.axis_name is not None:
            return "A jitted loop could run it, but there items do not meet. Do without axis_name."
        if len(self.data_mesh.processes) > 1:
            return "A jitted loop could run it, but not across processes. Pass a mesh of this process's own devices."
        return ""

    def _program_or_loop(self, engine: Engine, program: Callable[[Engine], T], loop: Callable[[Engine, Loop], T]) -> T:
        """The device program's answer, or else the last resort's."""
        chosen = engine.loop
        if chosen is None or self._bars_loop():
            try:
                return program(engine)
            except UnfitProgramError as error:
                if way_out := self._bars_loop():
                    raise refusal(str(error), way_out) from error.__cause__
                chosen = Loop(self._task._replace(fn=engine.function), self.data_mesh, str(error))
        return loop(engine, chosen)

    def plan(self) -> Plan:
        policy = "error" if self._task.options.fallback == "error" else "ignore"

        def program(engine: Engine) -> Plan:
            return self._checked(engine, policy).report(
                self.data_mesh.devices, fitted=isinstance(self._task.options.buckets, int), shared=self._as_given
            )

        def loop(engine: Engine, chosen: Loop) -> Plan:
            plan = chosen.plan(self._read, self._plain_shared)
            engine.loop = chosen
            chosen.report(policy)
            return plan

        with engine_for(self._task, self.data_mesh) as engine:
            return self._program_or_loop(engine, program, loop)

    def result_bytes(self) -> np.ndarray:
        """By item, before anything runs."""
        with engine_for(self._task, self.data_mesh) as engine, entered(self.data_mesh.mesh):
            return engine.result_bytes(self._read_once)

    def lower(self) -> jax.stages.Lowered:
        with engine_for(self._task, self.data_mesh) as engine, entered(self.data_mesh.mesh):
            try:
                prepared = self._checked(engine, self._task.options.fallback)
            except UnfitProgramError as error:
                raise RaggedError(
                    f"The call runs as a jitted loop, so it has no one program to lower: {error}"
                ) from error
            if prepared.notice:
                prepared.notice(self._task.options.fallback)
            return lower(prepared, self._shared)

    def _out_for(self, items: Items | None) -> str:
        return self._out or ("jax" if _as_jax(items, self._source) else "numpy")

    def _run_program(self, engine: Engine, *, wait: bool = True) -> Answer:
        if self.data_mesh.is_compile_only and not compat.tracing():
            raise RaggedError("The mesh's devices can be compiled for, but run nothing. Call .lower(...) instead.")
        few = self._few_items()
        shortcut = engine.shortcut
        if few and shortcut and (done := shortcut.run(few, self._shared)):
            reduced, results = done
            return reduced.value() if reduced else None, results if self._task.keeps_items else None
        try:
            prepared = self._checked(engine, self._task.options.fallback)
        except UnsuitableBatchError as error:
            # An enclosing `rs.jit` would repack the batch, which is a fallback.
            raise (RaggedError(*error.args) if self._task.options.fallback == "error" else error) from None
        programs = [id(launch.executable) for launch in prepared.launches]
        out = self._out_for(prepared.items)
        large = len(set(programs)) < len(programs)
        as_jax = _as_jax(prepared.items, self._source)
        name = prepared.items and prepared.items.name
        collector = Collector(
            out if self._task.keeps_items else None, launches=len(programs), copy=large, as_jax=as_jax, name=name
        )
        running: list[ResultBatches] = []
        collect = collector.add if wait or large else running.append
        engine.launch(prepared, self._shared, collect, self._task.options.fallback)
        if few:
            engine.remember(prepared, few)

        def each() -> object:
            while running:
                collector.add(running.pop(0))
            return collector.each()

        return (collector.terms(prepared.example and prepared.example.terms), each()) if wait else (None, each)

    def _run_loop(self, engine: Engine, loop: Loop) -> Answer:
        shared = self._plain_shared
        schedule = loop.prepare(self._read, shared)
        engine.loop = loop
        if schedule.shares:
            self._prepare(engine, "ignore")
        loop.report(self._task.options.fallback)
        terms, results = loop.run(schedule, shared)
        if not self._task.keeps_items:
            return terms, None
        if (out := self._out_for(schedule.items)) != "batch":
            return terms, as_asked(results, out, _as_jax(schedule.items, None))
        source = self._source
        options = Options(padding="none" if self._task.options.padding == "none" else "auto")
        items = read_items(results)._replace(on_device=schedule.items.on_device)
        if self._name is not None or (source is not None and frame_of(source).tree is not None):
            return terms, pack_leaves(items, options, self.data_mesh)
        return terms, pack_like_before(items, options, self.data_mesh, None if source is None else source.capacity)

    def reference(self) -> Answer:
        """As `run`, with no padding: as a jitted loop, or at exact shapes where there can be none."""
        if self._bars_loop():
            self._task = self._task._replace(options=dataclasses.replace(self._task.options, padding="none"))
            return self.run(in_place=False)
        loop = Loop(self._task, self.data_mesh, "")
        with entered(self.data_mesh.mesh):
            shared = self._plain_shared
            return loop.run(loop.prepare(self._read, shared), shared)

    def start(self) -> Callable[[], Any]:
        """Launch, and change no NNX object. What it returns waits for the per-item results."""
        with engine_for(self._task, self.data_mesh) as engine, entered(self.data_mesh.mesh):
            _, results = self._program_or_loop(
                engine, lambda engine: self._run_program(engine, wait=False), self._run_loop
            )

        def finish() -> object:
            with entered(self.data_mesh.mesh):
                return results() if callable(results) else results

        return finish

    def run(self, *, in_place: bool = True) -> Answer:
        """NNX objects change `in_place`."""
        with engine_for(self._task, self.data_mesh) as engine, entered(self.data_mesh.mesh):
            terms, results = self._program_or_loop(engine, self._run_program, self._run_loop)
            if terms and self._task.splits:
                terms = plain_but_for_gradients(terms, self._args[0] if self._task.divided else None)
            self.zeros = engine.zeros  # In place of `terms`, if there were no items.
            self.zeros.learn(terms)
            if engine.function.drawn and in_place:
                write_back(self.graph, engine.function.drawn, terms, may_be_empty=self._source is not None)
        if self._source is not None and isinstance(results, Batch):
            inherit_indices(results, self._source)
            tree = frame_of(self._source).tree
            if tree is not None:
                results = as_tree(results, tree.structure)
        return terms, results
