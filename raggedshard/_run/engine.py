"""All that is remembered about one task. A call chooses a layout or checks a given one, and then launches."""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch.batch import Batch, placement_of
from raggedshard._batch.items import Items
from raggedshard._batch.remote import confirm
from raggedshard._batch.repack import UnsuitableBatchError
from raggedshard._batch.resident import ShapeCache
from raggedshard._batch.streams import blank, send
from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import liveness
from raggedshard._jax import compat
from raggedshard._lower.padded.foreign import lowers_by_foreign_code
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.planner import CallPlan, Planner
from raggedshard._plan.report import Plan
from raggedshard._plan.schedule import LayoutPlan
from raggedshard._plan.signature import Group
from raggedshard._run.branches import RAGGED_RESULT, TraceTable
from raggedshard._run.given_layout import complaint, serve
from raggedshard._run.last_resort import Loop, UnfitProgramError, cause_of
from raggedshard._run.program.accounts import counted_plan
from raggedshard._run.program.executable import Executable, ResultBatches
from raggedshard._run.program.item_trace import ItemTrace
from raggedshard._run.retraces import note_new_function
from raggedshard._run.shortcut import Shortcut
from raggedshard._run.stretches import Stretches, key_of
from raggedshard._run.task import Task
from raggedshard._trace.walk import equations
from raggedshard.progress._items import call_marks

_MANY_KINDS = 100


class Launch(NamedTuple):
    executable: Executable
    batch: Callable[[], Batch]  # Packed only when its turn comes.
    placement: Placement | None  # Unless it is known only at run time.


class Prepared(NamedTuple):
    """What both routes give."""

    launches: list[Launch]
    example: ItemTrace | None  # Any trace that runs. All agree on their terms.
    plan: Plan | None = None  # Where the layout was chosen,
    items: Items | None = None  # and for what.
    only: LayoutPlan | None = None  # If one launch holds all, and none fell back.
    notice: Callable[[str], None] | None = None  # Reports the items at exact shapes, given the `fallback` option.

    def traces(self) -> list[PaddedTrace]:
        return [code for launch in self.launches for code in launch.executable.codes]

    def has_ordered_effects(self, *, on_one_device: bool = False) -> bool:
        jaxprs = (code.trace.jaxpr for code in self.traces() if code.calls_host)
        return any(compat.ordered_effects(jaxpr, on_one_device=on_one_device) for jaxpr in jaxprs)

    def report(self, devices: int, fitted: bool) -> Plan:
        """Where rows are packed, only the executables know what is padded, and how full their blocks are."""
        known = [(executable, placement) for executable, _, placement in self.launches if placement is not None]
        if any(trace and (trace.staged or trace.notes) for executable, _ in known for trace in executable.traces):
            return counted_plan(known, devices, fitted)
        return self.launches[0].batch().plan if self.plan is None else self.plan


class Engine:
    """The traces, sticky layouts and executables of one task on one mesh. Get one from `engine_for`."""

    def __init__(self, task: Task, data_mesh: DataMesh) -> None:
        self._task, self._data_mesh = task, data_mesh
        self.function = task.fn  # Of all that are equal, the one that is traced.
        self._table = TraceTable(task, data_mesh)
        self._planner = Planner(task.options, data_mesh, self._table)
        self._shapes = ShapeCache(data_mesh)
        self._lock = threading.RLock()  # Held to trace and plan, and never to compile or launch.
        self._reads_text = False  # Whether the function turned out to look at strings, which are then static.
        self._warned = self._warned_of_kinds = self.warned_of_order = self._launched = False
        self._trees: Cache[CallPlan] = Cache(16)
        self._executables: Cache[Executable] = Cache(256)
        self.shortcut: Shortcut | None = None  # Into the executable that was planned last.
        self.stretches: Stretches | None = None  # Likewise, for a crowd.
        self.loop: Loop | None = None  # Once the device program has proved unfit.
        self._vetted: weakref.WeakValueDictionary[int, Executable] = weakref.WeakValueDictionary()  # By `id`.

    def choose_layout(self, read: Callable[[bool], Items], *, single: bool, tree: bool) -> Prepared:
        """Trace and plan. `read` is told whether strings stay on the host. With `single`, there is one launch."""
        settings = {"tree": tree, "kept": tree, "max_bytes": None if single else self._task.options.max_bytes}

        def plan(items: Items) -> tuple[Items, CallPlan]:
            self._note_kinds(items)
            make = functools.partial(self._planner.plan, items.groups, _lower(items.name), shares=items.shares)
            dense = not (single or tree or items.traced or compat.tracing())
            return items, self._plan(lambda: make(dense=dense, **settings), items.groups if tree else None, single)

        items = read(not self._reads_text)
        try:
            items, planned = plan(items)
        except Exception:
            if not any(group.kind.structure.has_text for group in items.groups):
                raise
            items, planned = plan(read(False))  # Perhaps it reads a string. Then each distinct one is a kind.
            self._reads_text = True
        items = items._replace(resident=self._shapes.stays(items, tree=tree))
        prepared = self._prepared(planned, functools.partial(send, items), single)
        notice = functools.partial(self._report, planned, _lower(items.name)) if planned.fallbacks else None
        only = planned.parts[0] if len(prepared.launches) == 1 and not planned.fallbacks else None
        only = None if only and only.layout.rungs else only  # A ladder must see every call.
        if (shortcut := self.shortcut) and only and shortcut.executable is not prepared.launches[0].executable:
            self.shortcut = None
        if (stretches := self.stretches) and only and stretches.executable is not prepared.launches[0].executable:
            self.stretches = None
        return prepared._replace(items=items, only=only, notice=notice)

    def remember(self, prepared: Prepared, items: Sequence[Any]) -> None:
        """Let later items like these, which have just run, take the shortcut."""
        if (part := prepared.only) is not None:
            executable, shortcut = prepared.launches[0].executable, self.shortcut
            if shortcut is None or shortcut.executable is not executable:
                self.shortcut = shortcut = Shortcut(executable, part, self._task.options.max_bytes)
            shortcut.learn(items, part)

    def remember_crowd(self, prepared: Prepared, items: Any) -> None:
        """As `remember`, for many items in columns."""

        def conditions(trace: ItemTrace) -> Any:
            branches = itertools.chain.from_iterable(self._table.branches.values())
            return next(branch.conditions for branch in branches if branch.trace is trace)

        if prepared.only is not None and (key := key_of(items)) is not None:
            with self._lock:
                counts = prepared.only.launches[0].counts
                self.stretches = Stretches.learn(prepared.launches[0].executable, key, counts, conditions)

    def choose_storage(self, groups: Sequence[Group], name: Callable[[int], str], *, capped: bool) -> Prepared:
        """As `choose_layout`, for a task that fills a tree of these shapes."""
        planned = self._plan(lambda: self._planner.store(groups, name, capped=capped), groups, capped)
        self._report(planned, name, "warn")
        return self._prepared(planned, blank, True)

    def check_layout(self, batch: Batch, *, single: bool, fallback: str) -> Prepared | None:
        """How to run the batch as it lies; `None` if its items must be planned again."""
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
        layout = batch._frame.layout
        executable = self._executable(
            layout,
            served.traces,
            served.example,
            single,
            finished=True,
            merges=isinstance(self._task.options.buckets, int),
            alternatives=served.alternatives,
            checks=served.checks,
            complaint=complaint(layout, served.checks) if served.checks else "",
        )
        return Prepared([Launch(executable, lambda: batch, placement_of(batch))], served.example)

    def launch(
        self,
        prepared: Prepared,
        shared: Sequence[Any],
        collect: Callable[[ResultBatches], None],
        fallback: str = "warn",
    ) -> None:
        """The next launch is packed while one runs, and no more than that are held.

        Raises `UnfitProgramError` only while running the items again would go unnoticed.
        """
        launches, task, data_mesh = prepared.launches, self._task, self._data_mesh
        if prepared.items is not None:
            if not (self._launched or compat.tracing()):
                kinds = tuple(group.kind for group in prepared.items.groups)
                note_new_function(task.fn.structure, (task.options, data_mesh, task.reduce, kinds))
        if prepared.items is not None or not compat.tracing():  # For a `Batch`, to notice a lost process in time.
            confirm(data_mesh, lambda: [launch.executable.layout for launch in launches])
        self._launched = True
        held = (np.zeros(data_mesh.devices) if one is None else one.counts.sum(axis=1) for *_, one in launches)
        marks = call_marks(list(held)) if task.options.progress and launches else iter(())
        pending: list[ResultBatches] = []
        if noticeable := len(launches) > 1 and any(
            code.calls_host for one in launches for code in one.executable.codes
        ):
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
            operands = executable.operands(shared, batch := pack(), next(marks, None))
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

    def _compile(self, executable: Executable, operands: Any, *, may_yield: bool, ahead: bool = False) -> None:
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

    def _prepared(self, planned: CallPlan, pack: Callable[..., Batch], single: bool) -> Prepared:
        parts, plan, _ = planned
        if self._task.manual:
            parts = [part._replace(traces=tuple(map(self._table.at_bucket, part.layout.cells))) for part in parts]
        used = [(first, part.traces[cell]) for part in parts for cell, first in part.report.firsts()]
        example = self._table.agree(sorted(used, key=lambda pair: pair[0]))
        adds_up = example is not None and bool(example.terms.treedef.children())
        launches, only = [], not adds_up or sum(len(part.launches) for part in parts) == 1
        for part in parts:
            executable = self._executable(part.layout, part.traces, example, single, finished=only)
            for placement in part.launches:
                batch = functools.partial(pack, part.layout, placement, self._data_mesh, plan)
                launches.append(Launch(executable, batch, placement))
        return Prepared(launches, example, plan)

    def _executable(
        self, layout: Layout, traces: Sequence[Any], example: ItemTrace | None, single: bool, **fields: Any
    ) -> Executable:
        task, traces = self._task, tuple(self._table.compatible(trace, example) for trace in traces)
        fields |= {"apart": compat.tracing() and not single, "fills": task.fills, "progress": task.options.progress}
        wanted = Executable(
            layout=layout, data_mesh=self._data_mesh, traces=traces, shared=len(task.fn.types), **fields
        )
        return self._executables.get(wanted, lambda: wanted)

    def _note_kinds(self, items: Items) -> None:
        if len(items.groups) > _MANY_KINDS and not self._warned_of_kinds:
            self._warned_of_kinds = True
            first, second = (int(group.index[0]) for group in items.groups[:2])
            errors.warn(
                f"The items are of {len(items.groups):,} kinds, and each kind is traced and compiled. "
                f"{items.name(first)} and {_lower(items.name)(second)}, for two, differ in structure, dtype, rank or a "
                "static value. Stack lists of varying length into arrays, and encode strings as numbers."
            )

    def _report(self, planned: CallPlan, name: Callable[[int], str], policy: str) -> None:
        """Items whose results merely need one shape, and have it, are no fallback."""
        fallbacks = [(why, g) for why, g in planned.fallbacks if why != RAGGED_RESULT or len(g.by_columns()) > 1]
        if not fallbacks:
            return
        count, (reason, group) = sum(len(group.index) for _, group in fallbacks), fallbacks[0]
        message = f"cannot run padded for {name(group.index[0])}{f' and {count - 1} more' * (count > 1)}: {reason}."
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


_engines: Cache[Engine] = Cache(64)
compat.clear_with_jax(_engines)


@contextlib.contextmanager
def engine_for(task: Task, data_mesh: DataMesh) -> Iterator[Engine]:
    """For a task that has its arguments."""
    task = task._replace(options=task.options.essential, in_axes=())
    key: Hashable = (task, data_mesh, data_mesh.backend, compat.trace_settings())
    engine = _engines.get(key, lambda: Engine(task, data_mesh))
    try:
        with liveness.explaining_loss():
            yield engine
    finally:
        if engine._table.holds_tracers:
            _engines.discard(key)


def _fails_to_lower(executable: Executable, operands: Any, error: Exception) -> bool:
    """Whether the error comes without running. Under `grad`, one call traces, compiles and runs."""
    try:
        executable.lower(operands)
    except Exception as again:
        return type(again) is type(error)
    return False


def _lower(name: Callable[[int], str]) -> Callable[[int], str]:
    return lambda index: (text := name(int(index)))[0].lower() + text[1:]
