"""All that is remembered about one task. A call chooses a layout or checks a given one, and then launches."""

import functools
import gc
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np

from raggedshard._batch.batch import Batch, frame_of, placement_of
from raggedshard._batch.items import Items
from raggedshard._batch.remote import confirm
from raggedshard._batch.repack import UnsuitableBatchError
from raggedshard._batch.resident import ShapeCache
from raggedshard._batch.send import blank, send
from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._lower.padded.foreign import lowers_by_foreign_code
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.planner import CallPlan, Planner
from raggedshard._plan.schedule import Schedule
from raggedshard._plan.signature import Group
from raggedshard._run.branches import RAGGED_RESULT, TraceTable
from raggedshard._run.collect import Zeros
from raggedshard._run.counts import Counts, Ready
from raggedshard._run.given_layout import Served, complaint, serve
from raggedshard._run.last_resort import Loop, UnfitProgramError, cause_of
from raggedshard._run.prepared import Launch, Prepared
from raggedshard._run.program.executable import Executable, Operands, ResultBatches
from raggedshard._run.program.item_trace import ItemTrace
from raggedshard._run.retraces import note_new_function
from raggedshard._run.shortcut import Shortcut
from raggedshard._run.task import Task
from raggedshard._trace.state import Watch
from raggedshard._trace.walk import equations
from raggedshard.progress._items import call_marks

_MANY_KINDS = 100


class Engine:
    """The traces, sticky layouts and executables of one task on one mesh. Get one from `engine_for`."""

    def __init__(self, task: Task, data_mesh: DataMesh, zeros: Zeros, watch: Watch | None = None) -> None:
        self._task = task
        self._data_mesh = data_mesh
        self.function = task.function  # Of all that are equal, the one that is traced.
        self.watch = watch or Watch()
        self._table = TraceTable(task, data_mesh, self.watch)
        self._planner = Planner(task.options, data_mesh, self._table)
        self._shapes = ShapeCache(data_mesh)
        self._lock = threading.RLock()  # Held to trace and plan, and never to compile or launch.
        self._reads_text = False  # Whether the function turned out to look at strings, which are then static.
        self._warned = self._warned_of_kinds = self.warned_of_order = self._launched = False
        self._trees: Cache[CallPlan] = Cache(16)
        self._executables: Cache[Executable] = Cache(256)
        self.shortcut: Shortcut | None = None  # Into the executable that was planned last.
        self.loop: Loop | None = None  # Once the device program has proved unfit.
        self.zeros = zeros
        self._counts = Counts()
        self._by_count: Cache[Engine] = Cache(64)  # For a function that needs the number of items as a plain one.
        self._vetted: weakref.WeakValueDictionary[int, Executable] = weakref.WeakValueDictionary()  # By `id`.

    @property
    def holds_tracers(self) -> bool:
        return self._table.holds_tracers

    def choose_layout(self, read: Callable[[bool], Items], *, single: bool, tree: bool) -> Prepared:
        """Trace and plan. `read` is told whether strings stay on the host. With `single`, there is one launch."""
        if self._task.axis_name is None:
            return self._choose_layout(read, single, tree)
        count = sum(len(group.index) for group in read(not self._reads_text).groups)
        choose = functools.partial(self._with_count, lambda engine: engine._choose_layout(read, single, tree))
        return self._counts.for_items(choose, count)

    def _with_count(self, prepare: Callable[["Engine"], Ready], count: int | None) -> Ready:
        if count is None:
            return prepare(self)
        task = self._task._replace(items=count)
        engine = self._by_count.get(count, lambda: Engine(task, self._data_mesh, self.zeros, self.watch))
        try:
            return prepare(engine)
        finally:
            self._table.holds_tracers |= engine.holds_tracers

    def _choose_layout(self, read: Callable[[bool], Items], single: bool, tree: bool) -> Prepared:
        items = read(not self._reads_text)
        try:
            planned = self._plan_items(items, single, tree)
        except Exception:
            if not any(group.kind.structure.has_text for group in items.groups):
                raise
            items = read(False)  # Perhaps it reads a string. Then each distinct one is a kind.
            planned = self._plan_items(items, single, tree)
            self._reads_text = True
        if items.on_device:
            items = self._shapes.placed(items, tree=tree)
        launches, example = self._launches(planned, functools.partial(send, items), single)
        fallback = _fallback_in(planned, _lower(items.name))
        notice = functools.partial(self._report, fallback) if fallback else None
        if self.shortcut and len(launches) == 1 and self.shortcut.executable is not launches[0].executable:
            self.shortcut = None
        return Prepared(launches, example, planned, items, fallback, notice)

    def result_bytes(self, read: Callable[[bool], Items]) -> np.ndarray:
        """By item. It traces as `choose_layout` does, and leaves the layout as it is."""
        groups = read(not self._reads_text).groups
        with self._lock, self._table.tentatively():
            return self._planner.result_bytes(groups)

    def remember(self, prepared: Prepared, items: Sequence[object]) -> None:
        """Let later items like these, which have just run, take the shortcut."""
        if prepared.plan is None or prepared.plan.fallbacks or len(prepared.launches) != 1:
            return
        (schedule,) = prepared.plan.schedules
        if schedule.layout.rungs or (prepared.example and prepared.example.gathers):  # These must see every call.
            return
        executable = prepared.launches[0].executable
        shortcut = self.shortcut
        if shortcut is None or shortcut.executable is not executable:
            self.shortcut = shortcut = Shortcut.of(executable, schedule, self._task.options.max_bytes)
        if shortcut is not None:
            shortcut.learn(items, schedule)

    def _plan_items(self, items: Items, single: bool, tree: bool) -> CallPlan:
        self._note_kinds(items)
        dense = not (single or tree or items.traced or compat.tracing())
        max_bytes = None if single else self._task.options.max_bytes
        settings = self._planner.settings(items.shares, max_bytes=max_bytes, kept=tree, dense=dense)
        plan = self._planner.plan_tree if tree else self._planner.plan
        make = functools.partial(plan, items.groups, settings, _lower(items.name))
        return self._plan(make, items.groups if tree else None, single)

    def choose_storage(self, groups: Sequence[Group], name: Callable[[int], str], *, capped: bool) -> Prepared:
        """As `choose_layout`, for a task that fills a tree of these shapes."""
        planned = self._plan(lambda: self._planner.store(groups, name, capped=capped), groups, capped)
        if fallback := _fallback_in(planned, name):
            self._report(fallback, "warn")
        return Prepared(*self._launches(planned, blank, True), planned)

    def check_layout(self, batch: Batch, *, single: bool, fallback: str) -> Prepared | None:
        """How to run the batch as it lies; `None` if its items must be planned again."""
        if self._task.axis_name is None:
            return self._check_layout(batch, single, fallback)
        check = functools.partial(self._with_count, lambda engine: engine._check_layout(batch, single, fallback))
        return self._counts.for_batch(check, batch)

    def _check_layout(self, batch: Batch, single: bool, fallback: str) -> Prepared | None:
        try:
            with self._lock, self._table.tentatively():
                served = serve(self._table, batch, fallback)
        except UnsuitableBatchError:
            if placement_of(batch) is None:
                raise
            return None
        if served.fallback and fallback == "warn" and not self._warned:
            errors.warn(
                f"The function cannot run padded for {served.fallback}. It runs at exact shapes, with right results "
                'but a longer compile for each. To avoid that, mask by hand with padding="manual".'
            )
            self._warned = True
        executable = self._executable(frame_of(batch).layout, served.traces, served.example, single, served=served)
        launch = Launch(executable, lambda: batch, placement_of(batch))
        return Prepared([launch], served.example, fallback=served.fallback)

    def launch(
        self,
        prepared: Prepared,
        shared: Sequence[Array],
        collect: Callable[[ResultBatches], None],
        fallback: str = "warn",
    ) -> None:
        """The next launch is packed while one runs, and no more than that are held.

        Raises `UnfitProgramError` only while running the items again would go unnoticed.
        """
        launches = prepared.launches
        task = self._task
        data_mesh = self._data_mesh
        if prepared.items is not None:
            if not (self._launched or compat.tracing()):
                kinds = tuple(group.kind for group in prepared.items.groups)
                note_new_function(task.function.structure, (task.options, data_mesh, task.reduce, kinds))
        # For a `Batch` too, to notice a lost process in time.
        if len(data_mesh.processes) > 1 and (prepared.items is not None or not compat.tracing()):
            confirm(data_mesh, lambda: [launch.executable.layout for launch in launches])
        self._launched = True
        held = (np.zeros(data_mesh.devices) if one is None else one.counts.sum(axis=1) for *_, one in launches)
        marks = call_marks(list(held)) if task.options.progress and launches else iter(())
        pending: list[ResultBatches] = []
        # If a launch has effects, all are compiled first, so that no item runs again in the last resort.
        noticeable = len(launches) > 1 and any(code.calls_host for code in prepared.traces())
        if noticeable:
            mark = next(call_marks([np.zeros(data_mesh.devices)])) if task.options.progress else None
            for executable, pack, _ in launches[1:]:
                if id(executable) not in self._vetted:
                    self._compile(executable, executable.operands(shared, pack(), mark), may_yield=True, ahead=True)
        for number, (executable, pack, _) in enumerate(launches):
            if len(pending) == 2 and not compat.tracing():
                jax.block_until_ready((pending[0].reduced, pending[0].parts))
                collect(pending.pop(0))
                gc.collect(0)  # JAX lets go of a finished launch's host buffers only when something prompts it.
            may_yield = not (task.fills or (noticeable and number))
            batch = pack()
            operands = executable.operands(shared, batch, next(marks, None))
            self._compile(executable, operands, may_yield=may_yield)
            if prepared.notice and not number and not compat.tracing():
                prepared.notice(fallback)
            try:
                pending.append(executable.launch(operands, batch))
            except Exception as error:
                if may_yield and compat.tracing() and (cause := cause_of(error)):
                    if _fails_to_lower(executable, operands, error):
                        raise UnfitProgramError(cause) from error
                raise
            del operands, batch
        if prepared.notice and compat.tracing():
            prepared.notice(fallback)
        while pending:
            collect(pending.pop(0))

    def _compile(self, executable: Executable, operands: Operands, *, may_yield: bool, ahead: bool = False) -> None:
        """Under a trace the caller compiles, too late for a way out. So what may fail is lowered `ahead` of that."""
        is_new = id(executable) not in self._vetted
        try:
            executable.compile(operands)
            if is_new and compat.tracing():
                codes = set(executable.codes)
                if ahead or any(lowers_by_foreign_code(eqn) for code in codes for eqn in equations(code.jaxpr)):
                    executable.lower(operands)
        except Exception as error:
            if not may_yield or (cause := cause_of(error)) is None:
                raise
            raise UnfitProgramError(cause) from error
        if is_new:
            self._vetted[id(executable)] = executable

    def _plan(self, make: Callable[[], CallPlan], tree: Sequence[Group] | None, variant: bool) -> CallPlan:
        with self._lock, self._table.tentatively():
            if tree is None:
                return make()
            return self._trees.get((variant, *(group.key for group in tree)), make)

    def _launches(
        self, planned: CallPlan, pack: Callable[[Layout, Placement, DataMesh, CallPlan], Batch], single: bool
    ) -> tuple[list[Launch], ItemTrace | None]:
        """With any trace that runs."""
        traces = [self._traces_of(schedule) for schedule in planned.schedules]
        example = self._example(planned.schedules, traces)
        count = sum(len(schedule.launches) for schedule in planned.schedules)
        finished = count == 1 or example is None or not example.terms.treedef.children()
        launches = []
        for schedule, own in zip(planned.schedules, traces):
            executable = self._executable(schedule.layout, own, example, single, finished=finished)
            for placement in schedule.launches:
                batch = functools.partial(pack, schedule.layout, placement, self._data_mesh, planned)
                launches.append(Launch(executable, batch, placement))
        return launches, example

    def _traces_of(self, schedule: Schedule) -> tuple[ItemTrace, ...]:
        if self._task.manual:
            return tuple(map(self._table.at_bucket, schedule.layout.cells))
        return cast(tuple[ItemTrace, ...], schedule.traces)  # The planner had them from the table.

    def _example(self, schedules: Sequence[Schedule], traces: Sequence[Sequence[ItemTrace]]) -> ItemTrace | None:
        """One of the traces that run. Raises if their results cannot be combined."""
        launches = [(launch, own) for schedule, own in zip(schedules, traces) for launch in schedule.launches]
        used = list(dict.fromkeys(own[cell] for launch, own in launches for _, cell, _ in launch.runs))
        if all(self._table.compatible(trace, used[0]) for trace in used[1:]):
            return used[0] if used else None
        firsts = [(first, own[cell]) for launch, own in launches for cell, first in launch.firsts().items()]
        return self._table.agree(sorted(firsts, key=operator.itemgetter(0)))

    def _executable(
        self,
        layout: Layout,
        traces: Sequence[ItemTrace | None],
        example: ItemTrace | None,
        single: bool,
        *,
        finished: bool = True,
        served: Served | None = None,
    ) -> Executable:
        """`served` is for a layout that a `Batch` brought."""
        task = self._task
        traces = tuple(trace if trace is example else self._table.compatible(trace, example) for trace in traces)
        apart = not single and compat.tracing()
        merges = served is not None and isinstance(task.options.buckets, int)
        alternatives = served.alternatives if served else ()
        checks = served.checks if served else ()

        def make() -> Executable:
            return Executable(
                layout=layout,
                data_mesh=self._data_mesh,
                traces=traces,
                shared=len(task.function.types),
                finished=finished,
                apart=apart,
                fills=task.fills,
                progress=task.options.progress,
                merges=merges,
                splits=task.splits,
                alternatives=alternatives,
                checks=checks,
                complaint=complaint(layout, checks) if checks else "",
            )

        executable = self._executables.get((layout, traces, finished, apart, merges, alternatives, checks), make)
        reads_room = single or apart or task.fills or task.fixed
        return executable if reads_room else executable.uncleared or executable

    def _note_kinds(self, items: Items) -> None:
        if len(items.groups) > _MANY_KINDS and not self._warned_of_kinds:
            self._warned_of_kinds = True
            first, second = (int(group.index[0]) for group in items.groups[:2])
            errors.warn(
                f"The items are of {len(items.groups):,} kinds, and each kind is traced and compiled. "
                f"{items.name(first)} and {_lower(items.name)(second)}, for two, differ in structure, dtype, rank or a "
                "static value. Use rs.map or jnp.stack on lists of varying length, and encode strings as numbers."
            )

    def _report(self, fallback: str, policy: str) -> None:
        message = f"cannot run padded for {fallback}."
        if self._task.fills:
            subject, price, ways = "init", "a longer compile", 'Accept that with padding="none".'
        else:
            subject, price = "The function", "a compile per shape"
            ways = 'Accept exact shapes with padding="none", or mask by hand with padding="manual".'
        if policy == "error":
            raise RaggedError(f"{subject} {message} {ways}")
        if policy == "warn" and not self._warned:
            errors.warn(f"{subject} {message} It runs at exact shapes, with right results but {price}. {ways}")
            self._warned = True


def _fallback_in(planned: CallPlan, name: Callable[[int], str]) -> str:
    """Which items run at exact shapes, and why. It is no fallback if results need one shape, and have it."""
    fallbacks = [(why, g) for why, g in planned.fallbacks if why != RAGGED_RESULT or len(g.by_columns()) > 1]
    if not fallbacks:
        return ""
    count = sum(len(group.index) for _, group in fallbacks)
    reason, group = fallbacks[0]
    more = f" and {count - 1} more" if count > 1 else ""
    return f"{name(group.index[0])}{more}: {reason}"


def _fails_to_lower(executable: Executable, operands: Operands, error: Exception) -> bool:
    """Whether the error comes without running. Under `grad`, one call traces, compiles and runs."""
    try:
        executable.lower(operands)
    except Exception as again:
        return type(again) is type(error)
    return False


def _lower(name: Callable[[int], str]) -> Callable[[int], str]:
    def lowered(index: int) -> str:
        text = name(int(index))
        return text[0].lower() + text[1:]

    return lowered
