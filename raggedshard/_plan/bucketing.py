"""The buckets and tile sizes of one stream of items, and when they are worth refitting."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._base.backend import CPU, Backend
from raggedshard._base.sizes import power_of_two_below
from raggedshard._plan.buckets import Buckets, allowance, dims_for
from raggedshard._plan.costs import Cost, element_count
from raggedshard._plan.fit import LEAST_SAVING, choose, fit_buckets
from raggedshard._plan.layout import Cell, record_of
from raggedshard._plan.signature import Signature

_HISTORY = 4096
_UNCOUNTED_PRICE = 2000  # A compile, in average items, where costs have no unit.
_HORIZON = 300  # Calls, within which a bucket should have paid for its compile.
_SHORT = 512
_ALWAYS_WORTH = 0.08  # But one that saves this share of the work is added anyway.


class Settings(NamedTuple):
    devices: int
    buckets: int | Buckets
    spare: bool = False  # Whether later calls are expected, and worth leaving room for.
    backend: Backend = CPU
    max_bytes: int | None = None
    capacity: int | None = None
    shares: tuple[int, ...] = ()  # How many items each process has, if they must stay on its devices.
    owners: tuple[int, ...] = ()  # Then, by device, its process.
    kept: bool = False  # Whether the plan itself is reused, as a tree's is, and so worth a longer search.
    refit: bool = True  # Whether waste is a reason to change the layout.
    dense: bool = False  # Whether records are to have no padding.


@dataclasses.dataclass(frozen=True, eq=False)
class Demand:
    """Items of one signature that run the same trace. `key` follows them from call to call."""

    key: Hashable
    signature: Signature
    index: np.ndarray
    lengths: np.ndarray
    cost: Cost
    true_cost: np.ndarray
    trace: Any = None  # Planning only hands it on.
    rivals: int = 1  # How many demands share the allowance of buckets.
    packed_cost: np.ndarray | None = None  # By item, the work on packed rows. `cost` is then the rest, which is padded.
    item_stages: int = 1

    @property
    def usual_packed(self) -> float:
        return 0.0 if self.packed_cost is None else float(self.packed_cost.mean())

    def take(self, rows: Any) -> "Demand":
        arrays = {name: getattr(self, name) for name in ("index", "lengths", "true_cost", "packed_cost")}
        return dataclasses.replace(self, **{name: x[rows] for name, x in arrays.items() if x is not None})


@dataclasses.dataclass(frozen=True, eq=False)
class BucketSet:
    """A demand's buckets, cheapest first, with a sample of the lengths seen and the work spent on them."""

    demand: Demand  # The latest one, with just one of its items.
    buckets: np.ndarray
    costs: np.ndarray
    cells: tuple[Cell, ...]
    history: np.ndarray
    price: float
    spent: float = 0.0
    wasted: float = 0.0

    def serves(self, demand: Demand) -> bool:
        return self.demand.signature == demand.signature and self.demand.trace is demand.trace

    def record(self, demand: Demand, chosen: np.ndarray) -> "BucketSet":
        spent = float(self.costs[chosen].sum())
        return dataclasses.replace(
            self,
            history=_remember(self.history, demand.lengths),
            spent=self.spent + spent,
            wasted=self.wasted + spent - float(demand.true_cost.sum()),
        )

    def review(self, settings: Settings) -> "BucketSet | None":
        """`None` if better buckets would have saved more than a compile by now."""
        if self.wasted <= self.price or not settings.refit or isinstance(settings.buckets, Buckets):
            return self
        # Fit on half and judge on the other half, or any small sample would look improvable.
        fitted, judged = self.history[::2], self.history[1::2]
        fitted = np.vstack([fitted, self.history.max(axis=0)])
        buckets, costs = _choose_buckets(self.demand, fitted, None, settings, 4 * self.spent)
        current = self.costs[choose(judged, self.buckets)].sum()
        saving = 1 - costs[choose(judged, buckets)].sum() / current if current else 0
        if saving * self.spent > self.price:
            return None
        return dataclasses.replace(self, wasted=0.0, spent=self.spent if saving > 0.02 else 0.0)


def _remember(history: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    stride = -(-len(lengths) // _HISTORY) or 1
    return np.vstack([history, lengths[::stride]])[-_HISTORY:]


def _scaled(top: np.ndarray, factor: float, demand: Demand, most_growth: float) -> np.ndarray:
    """`top` times `factor`, or less where that would multiply its size by more than `most_growth`."""
    for _ in range(16):
        larger = np.ceil(top * factor).astype(np.int64)
        before, after = element_count(demand.signature, np.vstack([top, larger]))
        # Every device's slabs have room for the largest bucket, so a huge one grows by less.
        if after <= max(2**12, min(most_growth * before, max(2 * before, before + 2**23))):
            break
        factor **= 0.8
    return np.ceil(top * factor).astype(np.int64)


def _reach(sample: np.ndarray) -> np.ndarray:
    """The largest lengths. Axes of like length may swap in a later item, as a photo's sides do."""
    top = sample.max(axis=0)
    return np.full_like(top, top.max()) if top.max() <= 2 * top.min() else top


def _spares(sample: np.ndarray, count: int) -> list[tuple[float, float]]:
    """Of `count` buckets, those above the sample: each one's factor on the lengths, and its limit on the size's."""
    if count < 4 or (len(sample) >= 1000 and (sample == sample.max(axis=0)).sum(axis=0).min() >= 32):
        return []  # So many items at the very top show that there is a cap.
    if count >= 12 and sample.shape[1] > 1:
        return [(1.4, 2.0), (2.1, 5.0), (3.2, 11.0)]
    return [(1.5, 2.5), (3.0, 10.0)] if count >= 8 else [(2.0, 5.0)]


def _hedged(sample: np.ndarray) -> np.ndarray:
    """Mix in sizes like those seen only once, or buckets would fit a small sample and nothing near it."""
    if sample.shape[1] < 2 or not 32 <= len(sample) <= 1024:  # A handful of items is not worth more buckets.
        return sample
    points, counts = np.unique(sample, axis=0, return_counts=True)
    rare = np.repeat(points[counts == 1], 8, axis=0)
    rng = np.random.default_rng(0)
    aspect, scale = rng.lognormal(0, 0.2, rare.shape), rng.lognormal(0, 0.5, (len(rare), 1))
    near = np.ceil(np.minimum(rare * aspect * scale, _reach(sample))).astype(np.int64)
    return np.vstack([np.repeat(sample, 16, axis=0), near])


def _choose_buckets(
    demand: Demand, sample: np.ndarray, previous: "BucketSet | None", settings: Settings, work: float
) -> tuple[np.ndarray, np.ndarray]:
    """`work` is what the buckets can be expected to see."""
    signature, cost, top = demand.signature, demand.cost.of, sample.max(axis=0)
    if not signature.symbols:
        buckets = sample[:1]
    elif isinstance(settings.buckets, Buckets) and len(given := dims_for(settings.buckets, signature.ranks)):
        buckets = signature.solve(given) if previous is None else previous.buckets
        buckets = buckets[(buckets >= 1).all(axis=1)]
        outside = demand.lengths[choose(demand.lengths, buckets) < 0]
        if len(outside):
            extra = fit_buckets(outside, 2, cost)
            roomy = _scaled(outside.max(axis=0), 2, demand, 4)
            buckets = np.vstack([buckets, extra, roomy] if settings.spare else [buckets, extra])
    else:
        count = max(1, allowance(settings.buckets) // demand.rivals)
        spares, reach = _spares(sample, count) if settings.spare else [], _reach(sample)
        least, packed = LEAST_SAVING, demand.usual_packed
        if packed:  # Little is padded, so one spare will do. Every call zeroes buffers for it, so a long one is modest.
            spares = spares[-1:] if top.max() < _SHORT else spares[:1]
        if settings.spare and demand.cost.compile_price is not None:
            floor = min(
                LEAST_SAVING * max(1, demand.item_stages * 3 / 4), _ALWAYS_WORTH
            )  # Each compiles a bucket anew.
            least = float(np.clip(demand.cost.compile_price / max(work, 1), floor, _ALWAYS_WORTH))
        buckets = fit_buckets(
            _hedged(sample) if settings.spare else sample, count - len(spares), lambda b: cost(b) + packed, least
        )
        if spares:
            buckets = np.vstack([buckets, *(_scaled(reach, factor, demand, most) for factor, most in spares)])
        elif previous is not None and (choose(demand.lengths, previous.buckets) < 0).any():
            # With no bucket to spare, the largest one grows geometrically each time that it overflows.
            buckets[cost(buckets).argmax()] = _scaled(top, 1.5, demand, 4)
    buckets = np.unique(buckets, axis=0) if signature.symbols else buckets
    costs = cost(buckets)
    order = np.argsort(costs, kind="stable")
    return buckets[order], costs[order]


def _tile(demand: Demand, bucket: np.ndarray, cost: float, members: float, share: float, at: Settings) -> int:
    """As many items as amortise a loop step, but few enough to fill tiles and to balance devices."""
    record = record_of(demand.signature.leaves, tuple(bucket.tolist()))
    limits = [members / 4, at.backend.tile_elements / max(1, sum(record.sizes.values()))]
    if cost > 0:
        limits.append(share / cost / at.backend.fewest_tiles)
        if demand.cost.compile_price is not None:
            limits.append(at.backend.tile_work / cost)
    if at.max_bytes is not None:
        limits.append(at.max_bytes / 4 / max(1, record.nbytes))
    return power_of_two_below(min(limits))


def fit_bucket_set(
    demand: Demand, previous: BucketSet | None, share: float, settings: Settings, portion: float = 1.0
) -> BucketSet:
    """Fit buckets to the demand and to what came before it.

    A call has that `portion` of the demand's items, and `share` is a device's work in it.
    """
    past = demand.lengths[:0] if previous is None else previous.history
    sample = np.vstack([past, demand.lengths])
    work = max(
        _HORIZON * portion * (float(demand.true_cost.sum()) + len(demand.index) * demand.usual_packed),
        4 * previous.spent if previous else 0,
    )
    buckets, costs = _choose_buckets(demand, sample, previous, settings, work)
    chosen = choose(sample, buckets)
    members = np.bincount(chosen[chosen >= 0], minlength=len(buckets)) * portion * len(demand.lengths) / len(sample)
    cells = tuple(
        Cell(demand.signature, tuple(bucket.tolist()), _tile(demand, bucket, cost, count, share, settings))
        for bucket, cost, count in zip(buckets, costs, members)
    )
    price = demand.cost.compile_price or _UNCOUNTED_PRICE * float(demand.true_cost.mean()) / 16
    bare = demand.take([0])
    return BucketSet(
        demand=bare, buckets=buckets, costs=costs, cells=cells, history=past, price=price * max(len(cells), 8)
    )


def share_buckets(demands: Sequence[Demand], buckets: int | Buckets) -> list[Demand]:
    """Make the demands of a tree share one allowance of buckets, rather than have one each."""
    ragged = sum(demand.signature.symbols > 0 for demand in demands)
    if not isinstance(buckets, int) or not ragged:
        return list(demands)
    each = max(1, (buckets - (len(demands) - ragged)) // ragged)
    return [dataclasses.replace(demand, rivals=-(-buckets // each)) for demand in demands]
