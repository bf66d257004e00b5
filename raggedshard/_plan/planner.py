"""The one way from groups of items to layouts: signatures, then workloads, then a schedule."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._core.backend import CPU
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import DEFAULT_BUCKETS, LayoutOptions, Options, check_count
from raggedshard._plan.bucketing import Settings, share_buckets
from raggedshard._plan.buckets import Buckets, allowance, check_buckets, dims_for
from raggedshard._plan.costs import Cost, given_cost, plain_cost
from raggedshard._plan.crowd import CROWD, weigh
from raggedshard._plan.forecast import foresee, like
from raggedshard._plan.outliers import USUAL, set_apart
from raggedshard._plan.pattern import apply_pattern
from raggedshard._plan.report import Plan
from raggedshard._plan.schedule import LayoutPlan, Stream, arrange, arrange_together
from raggedshard._plan.shapes import group_shapes
from raggedshard._plan.signature import Group, Kind, Signature, exact, infer, without_coincidences
from raggedshard._plan.storage import store
from raggedshard._plan.workload import Workload

_MOST_EXACT_SHAPES = 4096
_MOST_FORESEEN_SHAPES = 64  # With more exact ones, one program for them all would take too long to compile.


class CallPlan(NamedTuple):
    parts: list[LayoutPlan]
    report: Plan
    fallbacks: list[tuple[str, Group]]  # Items that were to be padded and cannot be, with the reason.


class Planner:
    """Plans successive calls, for a mesh or a mere number of devices. It remembers signatures and layouts.

    With a function's table of `traces`, items are split by the trace that they run, and cost what it counts.
    """

    def __init__(self, options: Options, data_mesh: DataMesh | int, traces: Any = None) -> None:
        self.signatures: dict[Kind, Signature] = {}
        self._options, self._data_mesh, self._traces = options, data_mesh, traces
        self._devices, self._backend = (
            (data_mesh, CPU) if isinstance(data_mesh, int) else (data_mesh.devices, data_mesh.backend)
        )
        self._streams: dict[tuple[Hashable, bool], Stream] = {}
        self._pages: dict[Signature, int] = {}  # For each exact shape, the program that it belongs to.

    def copy(self) -> "Planner":
        twin = copy.copy(self)
        twin._streams, twin._pages = dict(self._streams), dict(self._pages)
        return twin

    def plan(
        self,
        groups: Sequence[Group],
        name: Callable[[int], str] = str,
        *,
        tree: bool = False,
        dense: bool = False,
        **given: Any,
    ) -> CallPlan:
        """`given` are fields of `Settings`; without `max_bytes` there is one launch. A `tree` is not remembered.

        With `dense`, the records of padded items have no padding if none of their traces needs it.
        """
        signatures = {} if tree else dict(self.signatures)
        padded, exacts, fallbacks = self._workloads(groups, signatures, name, tree=tree)
        settings = self._settings(**{"spare": not tree, **given})
        if tree:
            padded = share_buckets(padded, settings.buckets)
        else:
            self.signatures = signatures
        single = settings.max_bytes is None
        lots: dict[Any, list[Workload]] = {"whole": padded + exacts}
        if not single:
            usual = [stream for (lot, _), stream in list(self._streams.items()) if lot == USUAL]
            lots = ({USUAL: padded} if tree else set_apart(padded, usual, settings)) | self._paged(exacts)
        parts, loads = [], np.zeros(self._devices)
        if tree and not single and self._options.padding != "manual":
            parts, lots = arrange_together([*lots.values()], settings), {}
        streams = {} if tree or (single and exacts) else self._streams
        for lot, workloads in lots.items():
            if workloads or single:
                loads = loads + parts[-1].report.loads if parts else loads
                own = settings._replace(dense=dense and _take_dense(workloads, (lot, True) in streams))
                part, streams[lot, own.dense] = arrange(workloads, streams.get((lot, own.dense)), own, loads)
                parts.append(part)
        return CallPlan(parts, Plan([part.report for part in parts], self._devices), fallbacks)

    def store(self, groups: Sequence[Group], name: Callable[[int], str], *, capped: bool) -> CallPlan:
        """For a tree that is to stay in its slabs, where what counts is bytes and not work."""
        padded, exacts, fallbacks = self._workloads(groups, {}, name, tree=True, counted=False)
        part = store(padded + exacts, self._devices, self._options.buckets, capped)
        return CallPlan([part], Plan([part.report], self._devices), fallbacks)

    def foresee(self, shapes: Sequence[Group], examples: Sequence[Group], draws: Sequence[Any], **given: Any) -> bool:
        """Adopt a layout that holds any batch of items with these `shapes`. Returns whether there is one."""
        workloads, _, _ = self._workloads(like(shapes, examples), signatures := {}, str)
        if fits := self._options.padding != "none" or len(workloads) <= _MOST_FORESEEN_SHAPES:
            self.signatures, self._streams = (
                signatures,
                {("whole", False): foresee(workloads, draws, self._settings(**given))},
            )
        return fits

    @property
    def layouts(self) -> list[Any]:
        return [stream.latest for stream in self._streams.values()]

    def _settings(self, shares: tuple[int, ...] = (), **given: Any) -> Settings:
        owners = self._data_mesh.owners if shares and isinstance(self._data_mesh, DataMesh) else ()
        buckets = self._options.buckets
        return Settings(self._devices, buckets, backend=self._backend, shares=shares, owners=owners, **given)

    def _workloads(
        self,
        groups: Sequence[Group],
        signatures: dict[Kind, Signature],
        name: Callable[[int], str],
        *,
        tree: bool = False,
        counted: bool = True,
    ) -> tuple[list[Workload], list[Workload], list[tuple[str, Group]]]:
        """Those that run padded, those that a function runs at exact shapes, and the reasons for falling back."""
        options, traces = self._options, self._traces
        if tree and (traces is None or options.padding == "auto") and _has_few_shapes(groups, options.buckets):
            options = dataclasses.replace(options, padding="none")

        def workload(key: Hashable, group: Group, signature: Signature, trace: Any = None, rivals: int = 1) -> Workload:
            """The user's cost comes first, then the counted one, then the number of elements."""
            lengths, cost = signature.solve(group.dims), plain_cost(options.cost, signature)
            if options.cost is None and counted and trace is not None and trace.work is not None:
                backend, operations = self._backend, trace.work.operations
                cost = Cost(trace.work, backend.compile_price(operations), backend.step_price(operations))
            staged = None if trace is None or cost.compile_price is None else trace.staged
            if trace and staged and not staged.item_stages and trace.takes_dense and len(lengths) >= CROWD:
                true, packed = weigh(lengths, cost.of, staged.packed_work)
            else:
                true = given_cost(options.cost, signature, lengths, group.index) if options.cost else cost.of(lengths)
                packed = staged.packed_work(lengths) if staged else None
            found = Workload(
                key, signature, group.index, lengths, cost=cost, true_cost=true, trace=trace, rivals=rivals
            )
            if staged is None:
                return found
            return dataclasses.replace(found, packed_cost=packed, item_stages=staged.item_stages)

        signed = _sign(groups, options, signatures, traces, lasting=not tree)
        if traces is None:
            return [workload(*one) for one in signed], [], []
        padded, unpadded, fallbacks = [], [], []
        for key, group, signature in signed:
            if options.padding == "none":
                unpadded.append(group)
                continue
            found = traces.divide(signature, signature.solve(group.dims), lambda row, g=group: name(int(g.index[row])))
            rivals = sum(branch.trace is not None for _, branch, _ in found)
            for number, branch, rows in found:
                part = group if len(found) == 1 else group.take(rows)
                if branch.trace is None:
                    unpadded += part.by_columns()
                    fallbacks.append((branch.reason, part))
                else:
                    padded.append(workload((key, number), part, signature, branch.trace, rivals))
        exacts = []
        for group in sorted(unpadded, key=lambda group: group.index[0]):  # Raise for the item that the loop would.
            trace = traces.at_shape(signature := exact(group), (), lambda group=group: name(group.index[0]))
            exacts.append(workload(signature, group, signature, trace))
        return padded, exacts, fallbacks

    def _paged(self, workloads: Sequence[Workload]) -> dict[int, list[Workload]]:
        """Exact shapes go at most `buckets` to a program, and stay in the program that first had them."""
        if len(self._pages) > _MOST_EXACT_SHAPES:
            self._pages.clear()
            self._streams = {lot: stream for lot, stream in self._streams.items() if isinstance(lot[0], str)}
        new = [workload.signature for workload in workloads if workload.signature not in self._pages]
        first, count = len(self._pages), -(-len(new) // allowance(self._options.buckets))
        # Dealt in turn, so that every program has large and small shapes to balance.
        self._pages.update((signature, first + position % count) for position, signature in enumerate(new))
        pages: dict[int, list[Workload]] = {}
        for workload in sorted(workloads, key=lambda workload: -workload.true_cost[0]):
            pages.setdefault(self._pages[workload.signature], []).append(workload)
        return pages


def _take_dense(workloads: Sequence[Workload], were_dense: bool) -> bool:
    """Items of one shape, such as empty ones, have no padding to lose."""
    ragged = [workload for workload in workloads if workload.signature.symbols]
    return all(workload.trace.takes_dense for workload in ragged) if ragged else were_dense


def _has_few_shapes(groups: Sequence[Group], buckets: int | Buckets) -> bool:
    """Whether a tree has so few shapes that none needs padding."""
    return isinstance(buckets, int) and sum(len(group.by_columns()) for group in groups) <= buckets


def _sign(
    groups: Sequence[Group], options: Options, known: dict[Kind, Signature], traces: Any, *, lasting: bool
) -> list[tuple[Hashable, Group, Signature]]:
    """Give every item a signature, and a key that outlasts its widening. `known` is updated, and may be `lasting`."""
    buckets = options.buckets
    given = [dims_for(buckets, group.kind.ranks) if isinstance(buckets, Buckets) else None for group in groups]
    shaped = [(group, rows) for group, rows in zip(groups, given) if rows is not None and any(group.kind.ranks)]
    if shaped and len(buckets) and not any(len(rows) for _, rows in shaped):
        group = shaped[0][0]
        raise RaggedError(
            f"No bucket in {buckets} suits item {group.index[0]}, of shape "
            f"{exact(group).shapes(group.dims[0].tolist())}. Give each bucket one shape per array leaf."
        )
    signed: list[tuple[Hashable, Group, Signature]] = []
    for group, rows in zip(groups, given):
        if options.pattern is not None:
            stated = apply_pattern(options.pattern, group, traces.arguments if traces else 1)
            if options.padding != "none":
                signed += [((group.kind, signature), part, signature) for part, signature in stated]
                continue
        if options.padding == "none":
            signed += [(signature := exact(part), part, signature) for part in group.by_columns()]
            continue
        if rows is not None:  # An axis varies if a bucket pads it; a bucket too small for all items says nothing.
            rows = rows[(rows >= group.dims.min(axis=0)).all(axis=1)]
            rows[:, group.kind.empty] = 0
        previous = known.get(group.kind)
        known[group.kind] = found = infer(group, previous, rows)
        if lasting and found is not previous and traces is not None and options.padding == "auto":
            wider = without_coincidences(found, group, bucketed=rows is not None and len(rows) > 0)
            known[group.kind] = next((one for one in wider if traces.takes(one, one.solve(group.dims))), found)
        signed.append((group.kind, group, known[group.kind]))
    return signed


def plan(
    shapes: Iterable[Any],
    *,
    devices: int,
    buckets: int | Buckets = DEFAULT_BUCKETS,
    cost: Callable[[Any], float] | None = None,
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
    return Planner(options, devices).plan(group_shapes(shapes), spare=False, kept=True).report
