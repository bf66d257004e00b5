"""The one way from groups of items to layouts: signatures, then workloads, then schedules."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.backend import CPU
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import DEFAULT_BUCKETS, LayoutOptions, Options, check_count
from raggedshard._core.sizes import tabulate
from raggedshard._plan.bucketing import share_buckets
from raggedshard._plan.buckets import Buckets, allowance, check_buckets, dims_for
from raggedshard._plan.costs import Cost, CostFunction, given_cost, plain_cost
from raggedshard._plan.forecast import Draw, foresee, like
from raggedshard._plan.layout import Layout
from raggedshard._plan.outliers import USUAL, set_apart
from raggedshard._plan.pattern import apply_pattern
from raggedshard._plan.report import Plan
from raggedshard._plan.schedule import History, Schedule, arrange, arrange_together
from raggedshard._plan.settings import Settings
from raggedshard._plan.shapes import group_shapes
from raggedshard._plan.signature import Group, Kind, Signature, exact, infer, without_coincidences
from raggedshard._plan.storage import store
from raggedshard._plan.traces import PlannedTrace, Traces
from raggedshard._plan.workload import Workload

_MOST_EXACT_SHAPES = 4096
_MOST_FORESEEN_SHAPES = 64  # With more exact ones, one program for them all would take too long to compile.
_WHOLE = "whole"  # The lot of a call that must be one launch.


@dataclasses.dataclass(eq=False)
class CallPlan:
    """A schedule for each *lot*: the usual items, a class of outliers, or some exact shapes."""

    schedules: list[Schedule]
    devices: int
    fallbacks: list[tuple[str, Group]]  # Items that were to be padded and cannot be, with the reason.

    @functools.cached_property
    def report(self) -> Plan:
        return Plan([schedule.report for schedule in self.schedules], self.devices)


class _Workloads(NamedTuple):
    padded: list[Workload]
    exact: list[Workload]  # Those that a function runs at exact shapes.
    fallbacks: list[tuple[str, Group]]


class Planner:
    """Plans successive calls, for a mesh or a mere number of devices. It remembers signatures and layouts.

    With a function's `traces`, items are split by the trace that they run, and cost what it counts.
    """

    def __init__(self, options: Options, mesh: DataMesh | int, traces: Traces | None = None) -> None:
        self.signatures: dict[Kind, Signature] = {}
        self._options = options
        self._traces = traces
        self._mesh = None if isinstance(mesh, int) else mesh
        self._devices = mesh if isinstance(mesh, int) else mesh.devices
        self._backend = CPU if isinstance(mesh, int) else mesh.backend
        self._histories: dict[tuple[Hashable, bool], History] = {}  # By lot, and whether it is dense.
        self._pages: dict[Signature, int] = {}  # For each exact shape, the program that it belongs to.

    def afresh(self) -> "Planner":
        """With the same options, for other items."""
        return Planner(self._options, self._mesh or self._devices, self._traces)

    def copy(self) -> "Planner":
        twin = copy.copy(self)
        twin._histories = dict(self._histories)
        twin._pages = dict(self._pages)
        return twin

    def settings(
        self,
        shares: tuple[int, ...] = (),
        *,
        spare: bool = True,
        max_bytes: int | None = None,
        capacity: int | None = None,
        budget: float | None = None,
        kept: bool = False,
        refit: bool = True,
        dense: bool = False,
    ) -> Settings:
        """For a call. With `dense`, the records of padded items have no padding if none of their traces needs it."""
        owners = self._mesh.owners if shares and self._mesh else ()
        common = self._devices, self._options.buckets, spare, self._backend
        return Settings(*common, max_bytes, capacity, budget, shares, owners, kept, refit, dense)

    def plan(self, groups: Sequence[Group], settings: Settings, name: Callable[[int], str] = str) -> CallPlan:
        signatures = dict(self.signatures)
        padded, exacts, fallbacks = self._workloads(groups, signatures, name)
        self.signatures = signatures
        if settings.max_bytes is None:
            histories = {} if exacts else self._histories
            return CallPlan(_arranged({_WHOLE: padded + exacts}, histories, settings), self._devices, fallbacks)
        usual = [history for (lot, _), history in self._histories.items() if lot == USUAL]
        lots = set_apart(padded, usual, settings)
        if exacts:
            lots |= self._paged(exacts)
        return CallPlan(_arranged(lots, self._histories, settings), self._devices, fallbacks)

    def result_bytes(self, groups: Sequence[Group]) -> np.ndarray:
        """By item, the size of the function's result. Nothing is planned."""
        padded, exacts, _ = self._workloads(groups, dict(self.signatures), str, counted=False)
        found = np.zeros(sum(len(group.index) for group in groups), np.int64)
        for workload in padded + exacts:
            for leaf in workload.trace.results if workload.trace else ():
                elements = tabulate(leaf.stored.dims, workload.lengths).prod(axis=1)
                found[workload.index] += elements * leaf.stored.dtype.itemsize
        return found

    def plan_tree(self, groups: Sequence[Group], settings: Settings, name: Callable[[int], str] = str) -> CallPlan:
        """For the leaves of a tree, whose shapes say nothing of later calls."""
        padded, exacts, fallbacks = self._workloads(groups, {}, name, tree=True)
        padded = share_buckets(padded, settings.buckets)
        settings = settings._replace(spare=False)
        if settings.max_bytes is None:
            return CallPlan(_arranged({_WHOLE: padded + exacts}, {}, settings), self._devices, fallbacks)
        lots = {USUAL: padded} | self._paged(exacts)
        if self._options.padding == "manual":
            return CallPlan(_arranged(lots, {}, settings), self._devices, fallbacks)
        return CallPlan(arrange_together([*lots.values()], settings), self._devices, fallbacks)

    def store(self, groups: Sequence[Group], name: Callable[[int], str], *, capped: bool) -> CallPlan:
        """For a tree that is to stay in its slabs, where what counts is bytes and not work."""
        padded, exacts, fallbacks = self._workloads(groups, {}, name, tree=True, counted=False)
        schedule = store(padded + exacts, self._devices, self._options.buckets, capped)
        return CallPlan([schedule], self._devices, fallbacks)

    def foresee(
        self, shapes: Sequence[Group], examples: Sequence[Group], draws: Sequence[Draw], settings: Settings
    ) -> bool:
        """Adopt a layout that holds any batch of items with these `shapes`. Returns whether there is one."""
        signatures: dict[Kind, Signature] = {}
        workloads = self._workloads(like(shapes, examples), signatures, str).padded
        if self._options.padding == "none" and len(workloads) > _MOST_FORESEEN_SHAPES:
            return False
        self.signatures = signatures
        self._histories = {(_WHOLE, False): foresee(workloads, draws, settings._replace(spare=False))}
        return True

    @property
    def layouts(self) -> list[Layout]:
        return [history.latest for history in self._histories.values()]

    def _workloads(
        self,
        groups: Sequence[Group],
        signatures: dict[Kind, Signature],
        name: Callable[[int], str],
        *,
        tree: bool = False,
        counted: bool = True,
    ) -> _Workloads:
        """`signatures` are those known so far, and are updated."""
        options = self._options
        traces = self._traces
        if tree and (traces is None or options.padding == "auto") and _has_few_shapes(groups, options.buckets):
            options = dataclasses.replace(options, padding="none")
        signed = _sign(groups, options, signatures, traces, lasting=not tree)
        if traces is None:
            return _Workloads([self._workload(*one, None, counted) for one in signed], [], [])
        found = _Workloads([], [], [])
        unpadded: list[Group] = []
        for key, group, signature in signed:
            if options.padding == "none":
                unpadded.append(group)
                continue
            outcomes = traces.outcomes(signature, signature.solve(group.dims), lambda row, g=group: name(g.index[row]))
            rivals = sum(outcome.trace is not None for _, outcome, _ in outcomes)
            for number, outcome, rows in outcomes:
                part = group if len(outcomes) == 1 else group.take(rows)
                if outcome.trace is None:
                    unpadded += part.by_columns()
                    found.fallbacks.append((outcome.reason, part))
                else:
                    found.padded.append(self._workload((key, number), part, signature, outcome.trace, counted, rivals))
        unpadded.sort(key=lambda group: group.index[0])  # Raise for the item that the loop would.
        for group in unpadded:
            signature = exact(group)
            trace = traces.at_shape(signature, (), functools.partial(name, group.index[0]))
            found.exact.append(self._workload(signature, group, signature, trace, counted))
        return found

    def _workload(
        self,
        key: Hashable,
        group: Group,
        signature: Signature,
        trace: PlannedTrace | None,
        counted: bool,
        rivals: int = 1,
    ) -> Workload:
        """The user's cost comes first, then the counted one, then the number of elements."""
        lengths = signature.solve(group.dims)
        asked = self._options.cost
        work = trace.work if trace and counted and not asked else None
        if trace and work:
            cost = Cost(work, self._backend, work.operations)
            return Workload(key, signature, group.index, lengths, cost, trace, trace.staged, rivals)
        given = given_cost(asked, signature, lengths, group.index) if asked else None
        return Workload(key, signature, group.index, lengths, plain_cost(asked, signature), trace, None, rivals, given)

    def _paged(self, workloads: Sequence[Workload]) -> dict[Hashable, list[Workload]]:
        """Exact shapes go at most `buckets` to a program, and stay in the program that first had them."""
        if len(self._pages) > _MOST_EXACT_SHAPES:
            self._pages.clear()
            self._histories = {key: one for key, one in self._histories.items() if isinstance(key[0], str)}
        new = [workload.signature for workload in workloads if workload.signature not in self._pages]
        first = len(self._pages)
        count = -(-len(new) // allowance(self._options.buckets))
        # Dealt in turn, so that every program has large and small shapes to balance.
        self._pages.update((signature, first + position % count) for position, signature in enumerate(new))
        pages: dict[Hashable, list[Workload]] = {}
        for workload in sorted(workloads, key=lambda workload: -workload.true_cost[0]):
            pages.setdefault(self._pages[workload.signature], []).append(workload)
        return pages


def _arranged(
    lots: dict[Hashable, list[Workload]], histories: dict[tuple[Hashable, bool], History], settings: Settings
) -> list[Schedule]:
    """`histories` is updated."""
    schedules: list[Schedule] = []
    loads = [0.0] * settings.devices
    for lot, workloads in lots.items():
        if not workloads and lot != _WHOLE:
            continue
        if schedules:
            loads = np.add(loads, schedules[-1].report.loads).tolist()
        dense = settings.dense and _take_dense(workloads, (lot, True) in histories)
        own = settings if dense == settings.dense else settings._replace(dense=dense)
        schedule, histories[lot, dense] = arrange(workloads, histories.get((lot, dense)), own, loads)
        schedules.append(schedule)
    return schedules


def _take_dense(workloads: Sequence[Workload], were_dense: bool) -> bool:
    """Items of one shape, such as empty ones, have no padding to lose."""
    ragged = [workload for workload in workloads if workload.signature.symbols]
    return all(workload.trace and workload.trace.takes_dense for workload in ragged) if ragged else were_dense


def _has_few_shapes(groups: Sequence[Group], buckets: int | Buckets) -> bool:
    """Whether a tree has so few shapes that none needs padding."""
    return isinstance(buckets, int) and sum(len(group.by_columns()) for group in groups) <= buckets


def _given_dims(groups: Sequence[Group], buckets: Buckets) -> list[np.ndarray]:
    """By group, a row of dims for each of the user's buckets that has its ranks."""
    given = [dims_for(buckets, group.kind.ranks) for group in groups]
    shaped = [(group, rows) for group, rows in zip(groups, given) if any(group.kind.ranks)]
    if shaped and len(buckets) and not any(len(rows) for _, rows in shaped):
        group = shaped[0][0]
        raise RaggedError(
            f"No bucket in {buckets} suits item {group.index[0]}, of shape "
            f"{exact(group).shapes(group.dims[0].tolist())}. Give each bucket one shape per array leaf."
        )
    return given


def _sign(
    groups: Sequence[Group], options: Options, known: dict[Kind, Signature], traces: Traces | None, *, lasting: bool
) -> list[tuple[Hashable, Group, Signature]]:
    """Give every item a signature, and a key that outlasts its widening. `known` is updated, and may be `lasting`."""
    buckets = options.buckets
    given = _given_dims(groups, buckets) if isinstance(buckets, Buckets) else [None] * len(groups)
    signed: list[tuple[Hashable, Group, Signature]] = []
    for group, rows in zip(groups, given):
        if options.pattern is not None:
            stated = apply_pattern(options.pattern, group, traces.arguments if traces else 1)
            if options.padding != "none":
                signed += [((group.kind, signature), part, signature) for part, signature in stated]
                continue
        if options.padding == "none":
            for part in group.by_columns():
                signature = exact(part)
                signed.append((signature, part, signature))
            continue
        if rows is not None:  # An axis varies if a bucket pads it; a bucket too small for all items says nothing.
            rows = rows[(rows >= group.dims.min(axis=0)).all(axis=1)]
            rows[:, group.kind.empty] = 0
        previous = known.get(group.kind)
        found = infer(group, previous, rows)
        if lasting and found is not previous and traces is not None and options.padding == "auto":
            wider = without_coincidences(found, group, bucketed=rows is not None and len(rows) > 0)
            found = next((one for one in wider if traces.takes(one, one.solve(group.dims))), found)
        known[group.kind] = found
        signed.append((group.kind, group, found))
    return signed


def plan(
    shapes: Iterable[object],
    *,
    devices: int,
    buckets: int | Buckets = DEFAULT_BUCKETS,
    cost: CostFunction | None = None,
) -> Plan:
    """Plan items of these shapes for a number of devices. It needs no arrays and no devices.

    >>> plan = rs.plan([(3, 480, 640), (3, 500, 375), (3, 470, 600)], devices=2, buckets=2)
    >>> plan.padded_shapes
    [(3, 480, 640), (3, 500, 375), (3, 480, 640)]

    Args:
        shapes: A shape per item; a pytree of shapes for a pytree item.
        devices: How many devices share the work.
        buckets: The most padded shapes per kind of item, or a `Buckets`.
        cost: From an item's shape to its work. By default, its number of elements.
    """
    devices = check_count("devices", devices)
    options = Options.parse({"buckets": check_buckets(buckets), "cost": cost}, LayoutOptions)
    planner = Planner(options, devices)
    return planner.plan(group_shapes(shapes), planner.settings(spare=False, kept=True)).report
