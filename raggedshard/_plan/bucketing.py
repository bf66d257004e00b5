"""The buckets and tile sizes of one stream of items, and when they are worth refitting."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.backend import CPU, Backend
from raggedshard._core.sizes import power_of_two_below, rounded_up
from raggedshard._plan.buckets import Buckets, allowance, dims_for
from raggedshard._plan.fit import LEAST_SAVING, choose, fit_buckets
from raggedshard._plan.layout import Cell, record_of
from raggedshard._plan.spares import hedged, scaled, spare_buckets, tops
from raggedshard._plan.steps import few_buckets, large_tile
from raggedshard._plan.workload import Workload

_HISTORY = 4096
_UNCOUNTED_PRICE = 2000  # A compile, in average items, where costs have no unit.
_HORIZON = 300  # Calls, within which a bucket should have paid for its compile.
_ALWAYS_WORTH = 0.08  # But one that saves this share of the work is added anyway.


class Settings(NamedTuple):
    devices: int
    buckets: int | Buckets
    spare: bool = False  # Whether later calls are expected, and worth leaving room for.
    backend: Backend = CPU
    max_bytes: int | None = None
    capacity: int | None = None
    budget: float | None = None  # What the costs of a call's items add up to at most.
    shares: tuple[int, ...] = ()  # How many items each process has, if they must stay on its devices.
    owners: tuple[int, ...] = ()  # Then, by device, its process.
    kept: bool = False  # Whether the plan itself is reused, as a tree's is, and so worth a longer search.
    refit: bool = True  # Whether waste is a reason to change the layout.
    dense: bool = False  # Whether records are to have no padding.


@dataclasses.dataclass(frozen=True, eq=False)
class BucketSet:
    """A workload's buckets, cheapest first, with a sample of the lengths seen and the work spent on them."""

    workload: Workload  # The latest one, with just one of its items.
    buckets: np.ndarray
    costs: np.ndarray
    cells: tuple[Cell, ...]
    history: np.ndarray
    price: float
    items: float  # In a call.
    spent: float = 0.0
    wasted: float = 0.0

    def serves(self, workload: Workload) -> bool:
        return self.workload.signature == workload.signature and self.workload.trace is workload.trace

    def record(self, workload: Workload, chosen: np.ndarray) -> "BucketSet":
        """`chosen` has each item's bucket, or one for all."""
        spent = float(self.costs[chosen].sum()) * (len(workload.index) // len(chosen))
        return dataclasses.replace(
            self,
            history=remember(self.history, workload.lengths),
            spent=self.spent + spent,
            wasted=self.wasted + spent - float(workload.true_cost.sum()),
        )

    def review(self, settings: Settings) -> "BucketSet | None":
        """`None` if better buckets would have saved more than a compile by now."""
        if self.wasted <= self.price or not settings.refit or isinstance(settings.buckets, Buckets):
            return self
        if _only_bounds(self.workload, settings):
            return self
        # Fit on half and judge on the other half, or any small sample would look improvable.
        fitted, judged = self.history[::2], self.history[1::2]
        fitted = np.vstack([fitted, self.history.max(axis=0)])
        buckets, costs = _choose_buckets(self.workload, fitted, None, settings, 4 * self.spent, self.items)
        current = self.costs[choose(judged, self.buckets)].sum()
        saving = 1 - costs[choose(judged, buckets)].sum() / current if current else 0
        if saving * self.spent > self.price:
            return None
        return dataclasses.replace(self, wasted=0.0, spent=self.spent if saving > 0.02 else 0.0)


def remember(history: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    stride = -(-len(lengths) // _HISTORY) or 1
    return np.concatenate([history, lengths[::stride]])[-_HISTORY:]


def _only_bounds(workload: Workload, settings: Settings) -> bool:
    """Whether nothing is padded to a bucket, so that it only bounds the lengths. A straight line has its own tiles."""
    return settings.dense and (
        not workload.item_stages or (settings.backend.straight and workload.signature.symbols > 0)
    )


def _choose_buckets(
    workload: Workload, sample: np.ndarray, previous: "BucketSet | None", settings: Settings, work: float, items: float
) -> tuple[np.ndarray, np.ndarray]:
    """`work` is what the buckets can be expected to see, and a call has that many `items`."""
    signature, cost = workload.signature, workload.cost.of
    only_bounds = _only_bounds(workload, settings)
    if not signature.symbols:
        buckets = sample[:1]
    elif isinstance(settings.buckets, Buckets) and len(given := dims_for(settings.buckets, signature.ranks)):
        buckets = signature.solve(given) if previous is None else previous.buckets
        buckets = buckets[(buckets >= 1).all(axis=1)]
        outside = workload.lengths[choose(workload.lengths, buckets) < 0]
        if len(outside):
            roomy = [scaled(top, 2, workload, 4) for top in tops(outside, workload)] if settings.spare else []
            buckets = np.vstack([buckets, fit_buckets(outside, 2, cost), *roomy])
    else:
        count = max(1, allowance(settings.buckets) // workload.rivals)
        spares = (
            spare_buckets(sample, count, workload, settings.dense, settings.backend.straight)
            if settings.spare
            else sample[:0]
        )
        least, packed = LEAST_SAVING, workload.usual_packed
        if settings.spare and workload.cost.compile_price is not None:
            stages = max(4, workload.item_stages * 3 / 4) if packed else 1  # Each compiles a bucket anew.
            floor = min(LEAST_SAVING * stages, _ALWAYS_WORTH)
            least = float(np.clip(workload.cost.compile_price / max(work, 1), floor, _ALWAYS_WORTH))
        points = hedged(sample, workload) if settings.spare else sample
        if settings.backend.launch_work:
            fitted = few_buckets(workload, points, count - len(spares), items / settings.devices, settings.backend)
            buckets = np.vstack([fitted, rounded_up(spares, settings.backend.multiples)])
        else:
            buckets = np.vstack([fit_buckets(points, count - len(spares), lambda b: cost(b) + packed, least), spares])
        if only_bounds and (buckets <= buckets[-1]).all():
            buckets = buckets[-1:]
        if not len(spares) and previous is not None and (choose(workload.lengths, previous.buckets) < 0).any():
            # With no bucket to spare, the largest one grows geometrically each time that it overflows.
            largest, (top, *crossed) = cost(buckets).argmax(), tops(buckets, workload)
            buckets[largest] = scaled(buckets[largest] if crossed else top, 1.5, workload, 4)
            buckets = rounded_up(buckets, settings.backend.multiples)
    buckets = np.unique(buckets, axis=0) if signature.symbols else buckets
    costs = np.ones(len(buckets)) if only_bounds else cost(buckets)
    order = np.argsort(costs, kind="stable")
    return buckets[order], costs[order]


def _tile(workload: Workload, bucket: np.ndarray, cost: float, members: float, share: float, at: Settings) -> int:
    """As many items as amortise a loop step, but few enough to fill tiles and to balance devices."""
    record = record_of(workload.signature.leaves, tuple(bucket.tolist()))
    backend = at.backend
    limits = [backend.tile_elements / max(1, sum(record.sizes.values()))]
    limits.append(
        large_tile(workload, bucket, cost, members / at.devices, backend) if backend.launch_work else members / 4
    )
    if cost > 0:
        if not backend.launch_work or (at.devices > 1 and workload.packed_cost is None):  # Or else no tiles are dealt.
            limits.append(share / cost / backend.fewest_tiles)
        if workload.cost.compile_price is not None:
            limits.append(backend.tile_work / cost)
    if at.max_bytes is not None:
        limits.append(at.max_bytes / 4 / max(1, record.nbytes))
    return power_of_two_below(min(limits))


def fit_bucket_set(
    workload: Workload, previous: BucketSet | None, share: float, settings: Settings, portion: float = 1.0
) -> BucketSet:
    """Fit buckets to the workload and to what came before it.

    A call has that `portion` of the workload's items, and `share` is a device's work in it.
    """
    past = workload.lengths[:0] if previous is None else previous.history
    sample = np.vstack([past, workload.lengths])
    work = max(
        _HORIZON * portion * (float(workload.true_cost.sum()) + len(workload.index) * workload.usual_packed),
        4 * previous.spent if previous else 0,
    )
    buckets, costs = _choose_buckets(
        workload, sample, previous, settings, work, items := portion * len(workload.lengths)
    )
    chosen = choose(sample, buckets)
    members = np.bincount(chosen[chosen >= 0], minlength=len(buckets)) * portion * len(workload.lengths) / len(sample)
    cells = tuple(
        Cell(workload.signature, tuple(bucket.tolist()), _tile(workload, bucket, cost, count, share, settings))
        for bucket, cost, count in zip(buckets, costs, members)
    )
    price = workload.cost.compile_price or _UNCOUNTED_PRICE * float(workload.true_cost.mean()) / 16
    bare = workload.take([0])
    return BucketSet(
        workload=bare,
        buckets=buckets,
        costs=costs,
        cells=cells,
        history=past,
        price=price * max(len(cells), 8),
        items=items,
    )


def share_buckets(workloads: Sequence[Workload], buckets: int | Buckets) -> list[Workload]:
    """Make the workloads of a tree share one allowance of buckets, rather than have one each."""
    ragged = sum(workload.signature.symbols > 0 for workload in workloads)
    if not isinstance(buckets, int) or not ragged:
        return list(workloads)
    each = max(1, (buckets - (len(workloads) - ragged)) // ragged)
    return [dataclasses.replace(workload, rivals=-(-buckets // each)) for workload in workloads]
