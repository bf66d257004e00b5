"""The buckets and tile sizes for one kind of item, and when they are worth refitting."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.sizes import power_of_two_below, rounded_up
from raggedshard._plan.balance import stable_order
from raggedshard._plan.buckets import Buckets, allowance, dims_for
from raggedshard._plan.fit import LEAST_SAVING, choose, fit_buckets
from raggedshard._plan.layout import Cell, record_of
from raggedshard._plan.settings import Settings
from raggedshard._plan.spares import hedged, scaled, spare_buckets, tops
from raggedshard._plan.steps import few_buckets, large_tile, stepping_buckets, stepping_tile
from raggedshard._plan.workload import Workload

_SAMPLE = 4096  # Items.
_MOST_SAMPLES = 16  # The samples of this many calls are joined into one.
_UNCOUNTED_PRICE = 2000  # A compile, in average items, where costs have no unit.
_HORIZON = 300  # Calls, within which a bucket should have paid for its compile.
_ALWAYS_WORTH = 0.08  # But one that saves this share of the work is added anyway.
_FOR_ATTENTION = 0.02  # The least share. Only its keys are padded, so half of a counted saving is real.
_FOR_ATTENTION_DERIVATIVES = 0.1  # In place of both, since each bucket of those compiles several times the kernels.


class Usage(NamedTuple):
    """Samples of the lengths that a bucket set has seen, the work spent on them, and how much of it was padding."""

    samples: tuple[np.ndarray, ...] = ()
    spent: float = 0.0
    wasted: float = 0.0

    @property
    def sample(self) -> np.ndarray:
        """Of the latest calls. There must have been one."""
        return np.concatenate(self.samples)[-_SAMPLE:]

    def after(self, lengths: np.ndarray, spent: float = 0, wasted: float = 0) -> "Usage":
        earlier = self.samples if len(self.samples) < _MOST_SAMPLES else (self.sample.copy(),)
        if len(lengths) > _SAMPLE:
            lengths = lengths[:: -(-len(lengths) // _SAMPLE)].copy()
        return Usage((*earlier, lengths), self.spent + spent, self.wasted + wasted)


_UNUSED = Usage()


@dataclasses.dataclass(frozen=True, eq=False)
class BucketSet:
    """A workload's buckets, cheapest first."""

    workload: Workload  # The one that they were fitted to, with just one of its items.
    buckets: np.ndarray
    costs: np.ndarray
    cells: tuple[Cell, ...]
    price: float  # Of compiling them.
    items: float  # In a call.

    def serves(self, workload: Workload) -> bool:
        own = self.workload
        return own.trace is workload.trace and (
            own.signature is workload.signature or own.signature == workload.signature
        )

    def sort(self, workload: Workload) -> tuple[Workload, list[int]] | None:
        """Its items in the order of their buckets, and how many each bucket has. `None` if one fits none."""
        members = [0] * len(self.cells)
        if all(map(operator.le, workload.top, self.cells[0].bucket)):
            members[0] = len(workload.index)
            return workload, members
        if workload.signature.symbols == 1:
            chosen = self._longest.searchsorted(workload.lengths[:, 0])
        else:
            chosen = choose(workload.lengths, self.buckets) % (len(members) + 1)
        *members, left_over = np.bincount(chosen, minlength=len(members) + 1).tolist()
        if left_over:
            return None
        if max(members) == len(chosen):
            return workload, members
        return workload.take(stable_order(chosen, len(members))), members

    @functools.cached_property
    def _longest(self) -> np.ndarray:
        """By bucket, the most that it or a cheaper one holds of the only length."""
        return np.maximum.accumulate(self.buckets[:, 0])

    def record(self, usage: Usage, workload: Workload, members: Sequence[int], settings: Settings) -> Usage:
        spent = sum(map(operator.mul, members, self.costs.tolist()))
        wasted = spent - float(np.add.reduce(workload.true_cost)) if self._may_improve(settings) else 0
        return usage.after(workload.lengths, spent, wasted)

    def review(self, usage: Usage, settings: Settings) -> Usage | None:
        """`None` if better buckets would have saved more than a compile by now."""
        if usage.wasted <= self.price or not settings.refit:
            return usage
        # Fit on half and judge on the other half, or any small sample would look improvable.
        sample = usage.sample
        fitted = np.vstack([sample[::2], sample.max(axis=0)])
        judged = sample[1::2]
        buckets, costs = _choose_buckets(self.workload, fitted, None, settings, 4 * usage.spent, self.items)
        current = self.costs[choose(judged, self.buckets)].sum()
        saving = 1 - costs[choose(judged, buckets)].sum() / current if current else 0
        if saving * usage.spent > self.price:
            return None
        return Usage(usage.samples, spent=usage.spent if saving > 0.02 else 0.0)

    def _may_improve(self, settings: Settings) -> bool:
        return not (isinstance(settings.buckets, Buckets) or _only_bounds(self.workload, settings))


def _only_bounds(workload: Workload, settings: Settings) -> bool:
    """Whether nothing is padded to a bucket, so that it only bounds the lengths. A straight line has its own tiles."""
    return settings.dense and (
        not workload.item_stages or (settings.backend.straight and workload.signature.symbols > 0)
    )


def _choose_buckets(
    workload: Workload, sample: np.ndarray, previous: BucketSet | None, settings: Settings, work: float, items: float
) -> tuple[np.ndarray, np.ndarray]:
    """With their costs. `work` is what the buckets can be expected to see, and a call has that many `items`."""
    signature = workload.signature
    given = dims_for(settings.buckets, signature.ranks) if isinstance(settings.buckets, Buckets) else sample[:0]
    if not signature.symbols:
        buckets = sample[:1]
    elif len(given):
        known = signature.solve(given) if previous is None else previous.buckets
        buckets = np.unique(_extended(known, workload, settings), axis=0)
    else:
        buckets = np.unique(_fitted(workload, sample, previous, settings, work, items), axis=0)
    costs = np.ones(len(buckets)) if _only_bounds(workload, settings) else workload.cost.of(buckets)
    order = np.argsort(costs, kind="stable")
    return buckets[order], costs[order]


def _extended(buckets: np.ndarray, workload: Workload, settings: Settings) -> np.ndarray:
    """The user's buckets, and more for the items that fit none."""
    buckets = buckets[(buckets >= 1).all(axis=1)]
    outside = workload.lengths[choose(workload.lengths, buckets) < 0]
    if not len(outside):
        return buckets
    roomy = [scaled(top, 2, workload, 4) for top in tops(outside, workload)] if settings.spare else []
    return np.vstack([buckets, fit_buckets(outside, 2, workload.cost.of), *roomy])


def _fitted(
    workload: Workload, sample: np.ndarray, previous: BucketSet | None, settings: Settings, work: float, items: float
) -> np.ndarray:
    cost = workload.cost.of
    backend = settings.backend
    count = max(1, allowance(settings.buckets) // workload.rivals)
    spares = sample[:0]
    if settings.spare:
        spares = spare_buckets(sample, count, workload, settings.dense, backend.straight)
        sample = hedged(sample, workload)
    if backend.launch_work:
        fitted = few_buckets(workload, sample, count - len(spares), items / settings.devices, backend)
        buckets = np.vstack([fitted, rounded_up(spares, backend.multiples)])
    else:
        least = _least_saving(workload, work) if settings.spare else LEAST_SAVING
        if workload.loops:
            each = items / settings.devices
            fitted = stepping_buckets(workload, sample, count - len(spares), each, least, settings.spare)
        else:
            fitted = fit_buckets(sample, count - len(spares), lambda rows: cost(rows) + workload.usual_packed, least)
        buckets = np.vstack([fitted, spares])
    if _only_bounds(workload, settings) and (buckets <= buckets[-1]).all():
        buckets = buckets[-1:]
    if not len(spares) and previous is not None and (choose(workload.lengths, previous.buckets) < 0).any():
        # With no bucket to spare, the largest one grows geometrically each time that it overflows.
        largest = cost(buckets).argmax()
        top, *crossed = tops(buckets, workload)
        buckets[largest] = scaled(buckets[largest] if crossed else top, 1.5, workload, 4)
        buckets = rounded_up(buckets, backend.multiples)
    return buckets


def _least_saving(workload: Workload, work: float) -> float:
    """The share of the `work` that a bucket must save to pay for its compile."""
    if workload.cost.compile_price is None:
        return LEAST_SAVING
    passes = workload.attention_passes
    if passes > 1:
        return _FOR_ATTENTION_DERIVATIVES
    stages = max(4, workload.item_stages * 3 / 4) if workload.usual_packed else 1  # Each compiles a bucket anew.
    floor = min(max(LEAST_SAVING * stages, _FOR_ATTENTION if passes else 0), _ALWAYS_WORTH)
    return float(np.clip(workload.cost.compile_price / max(work, 1), floor, _ALWAYS_WORTH))


def _tile(workload: Workload, bucket: np.ndarray, cost: float, members: float, share: float, at: Settings) -> int:
    """As many items as amortise a loop step, but few enough to fill tiles and to balance devices."""
    record = record_of(workload.signature.leaves, tuple(bucket.tolist()))
    backend = at.backend
    most_sent = math.inf if at.max_bytes is None else at.max_bytes / 4 / max(1, record.nbytes)
    if workload.loops and workload.cost.backend and not backend.launch_work:
        tile = stepping_tile(workload.loops, bucket, cost, members / at.devices, backend)
        return tile if workload.stages else max(1, int(min(tile, most_sent)))
    limits = [most_sent, backend.tile_elements / max(1, sum(record.sizes.values()))]
    limits.append(
        large_tile(workload, bucket, cost, members / at.devices, backend) if backend.launch_work else members / 4
    )
    if cost > 0:
        if not backend.launch_work or (at.devices > 1 and workload.stages is None):  # Or else no tiles are dealt.
            limits.append(share / cost / backend.fewest_tiles)
        if workload.cost.compile_price is not None:
            limits.append(backend.tile_work / cost)
    return power_of_two_below(min(limits))


def fit_bucket_set(
    workload: Workload,
    share: float,
    settings: Settings,
    previous: BucketSet | None = None,
    past: Usage = _UNUSED,
    portion: float = 1.0,
) -> BucketSet:
    """Fit buckets to the workload, and to the `past` of the `previous` ones.

    A call has that `portion` of the workload's items, and `share` is a device's work in it.
    """
    sample = np.vstack([past.sample, workload.lengths]) if past.samples else workload.lengths
    items = portion * len(workload.lengths)
    call_work = portion * float(workload.true_cost.sum()) + items * workload.usual_packed
    work = max(_HORIZON * call_work, 4 * past.spent)
    buckets, costs = _choose_buckets(workload, sample, previous, settings, work, items)
    chosen = choose(sample, buckets)
    members = np.bincount(chosen[chosen >= 0], minlength=len(buckets)) * items / len(sample)
    cells = tuple(
        Cell(workload.signature, tuple(bucket.tolist()), _tile(workload, bucket, cost, count, share, settings))
        for bucket, cost, count in zip(buckets, costs, members)
    )
    price = workload.cost.compile_price or _UNCOUNTED_PRICE * float(workload.true_cost.mean()) / 16
    return BucketSet(workload.take([0]), buckets, costs, cells, price=price * max(len(cells), 8), items=items)


def share_buckets(workloads: Sequence[Workload], buckets: int | Buckets) -> list[Workload]:
    """Make the workloads of a tree share one allowance of buckets, rather than have one each."""
    ragged = sum(workload.signature.symbols > 0 for workload in workloads)
    if not isinstance(buckets, int) or not ragged:
        return list(workloads)
    each = max(1, (buckets - (len(workloads) - ragged)) // ragged)
    return [dataclasses.replace(workload, rivals=-(-buckets // each)) for workload in workloads]
