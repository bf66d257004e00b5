"""Plan a tree that is to stay in its slabs, where padding and imbalance cost memory for as long as it lives."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from raggedshard._plan.balance import balance
from raggedshard._plan.bucketing import fit_bucket_set, share_buckets
from raggedshard._plan.buckets import Buckets
from raggedshard._plan.costs import element_count
from raggedshard._plan.fit import choose
from raggedshard._plan.layout import Cell, Layout, Placement, record_sizes, slab_length
from raggedshard._plan.report import PartialPlan
from raggedshard._plan.schedule import Schedule
from raggedshard._plan.settings import Settings
from raggedshard._plan.traces import PlannedTrace
from raggedshard._plan.workload import Workload

_MOST_PADDING = 0.15  # Of the true bytes. With 4% of imbalance, a device holds under 1.2 times its share.


def _wasted_bytes(workload: Workload, buckets: np.ndarray) -> float:
    padded = buckets[choose(workload.lengths, buckets)]
    return _nbytes(workload, padded) - _nbytes(workload, workload.lengths)


def _nbytes(workload: Workload, lengths: np.ndarray) -> float:
    (leaf,) = workload.signature.leaves
    return float(element_count(workload.signature, lengths).sum()) * leaf.dtype.itemsize


def _fitted(workload: Workload, buckets: int | Buckets) -> np.ndarray:
    return fit_bucket_set(workload, 0, Settings(1, buckets)).buckets


def _split(workload: Workload, buckets: np.ndarray) -> np.ndarray:
    """More buckets: the one that wastes the most is replaced by a few that are fitted to its members."""
    chosen = choose(workload.lengths, buckets)
    waste = element_count(workload.signature, buckets)[chosen] - element_count(workload.signature, workload.lengths)
    worst = np.bincount(chosen, waste).argmax()
    members = workload.lengths[chosen == worst]
    finer = _fitted(dataclasses.replace(workload, lengths=members, rivals=1), 2)
    if len(finer) == 1:  # By its cost nothing is to be gained, but by its bytes there is.
        finer = np.unique(members, axis=0)
    buckets = np.unique(np.vstack([np.delete(buckets, worst, axis=0), finer]), axis=0)
    return buckets[np.argsort(element_count(workload.signature, buckets), kind="stable")]


def _choose_buckets(workloads: Sequence[Workload], buckets: int | Buckets, capped: bool) -> list[np.ndarray]:
    found = [_fitted(workload, buckets) for workload in share_buckets(workloads, buckets)]
    wasted = [_wasted_bytes(*pair) for pair in zip(workloads, found)]
    allowed = _MOST_PADDING * sum(_nbytes(workload, workload.lengths) for workload in workloads)
    while not capped and sum(wasted) > allowed:
        worst = int(np.argmax([waste / len(rows) for waste, rows in zip(wasted, found)]))
        found[worst] = _split(workloads[worst], found[worst])
        wasted[worst] = _wasted_bytes(workloads[worst], found[worst])
    return found


def store(workloads: Sequence[Workload], devices: int, buckets: int | Buckets, capped: bool) -> Schedule:
    """One launch, in slabs with no room to spare, for items that are single arrays.

    Unless `capped`, buckets are added until the padding is small. Neither they nor the tiles, of one item each,
    depend on the number of devices, so an item is computed by the same code on any.
    """
    count = sum(len(workload.index) for workload in workloads)
    cell = np.empty(count, np.int64)
    cost = np.empty(count)
    lengths = np.ones((count, max((workload.signature.symbols for workload in workloads), default=0)), np.int64)
    cells: list[Cell] = []
    traces: list[PlannedTrace | None] = []
    prices: list[float] = []
    for workload, rows in zip(workloads, _choose_buckets(workloads, buckets, capped)):
        used, chosen = np.unique(choose(workload.lengths, rows), return_inverse=True)
        cell[workload.index] = len(cells) + chosen
        cost[workload.index] = workload.true_cost
        lengths[workload.index, : workload.signature.symbols] = workload.lengths
        cells += [Cell(workload.signature, tuple(bucket), 1) for bucket in rows[used].tolist()]
        traces += [workload.trace] * len(used)
        prices += workload.cost.of(rows[used]).tolist()

    # Every device's slab of a dtype is as long as the fullest one, so each dtype is balanced by itself.
    members = np.bincount(cell, minlength=len(cells))
    costs = np.array(prices)
    names = np.array([c.record.fields[0].slab for c in cells])
    counts = np.zeros((devices, len(cells)), np.int64)
    for name in np.unique(names):
        dealt = balance(members * (names == name), costs, np.zeros(devices), thorough=True)
        counts[np.argsort(counts @ costs, kind="stable")] += dealt[np.argsort(-dealt @ costs, kind="stable")]

    device = np.empty(count, np.int64)
    by_cell = np.argsort(cell, kind="stable")
    device[by_cell] = np.repeat(np.tile(np.arange(devices), len(cells)), counts.T.ravel())
    order = by_cell[np.argsort(device[by_cell], kind="stable")]
    sizes = record_sizes([c.record for c in cells])
    slabs = tuple((name, slab_length(name, int((counts @ sizes[name]).max()))) for name in sizes)
    layout = Layout(tuple(cells), devices, slabs, slots=max(1, int(counts.sum(axis=1).max())), capacity=count)
    report = PartialPlan(np.arange(count), device, cell, cost=cost, cells=layout.cells, work=counts * costs)
    return Schedule(layout, tuple(traces), [Placement.of(counts, order, lengths[order])], report)
