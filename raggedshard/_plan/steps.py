"""Buckets and tiles where a tile is dear, to launch or for the weights that its loops read. Padding then costs less."""

import math

import numpy as np

from raggedshard._core.backend import Backend
from raggedshard._core.sizes import rounded_up
from raggedshard._lower.padded.tiling import Loops, round_lanes
from raggedshard._plan.fit import LEAST_SAVING, fit_buckets
from raggedshard._plan.workload import Workload

_UNCOUNTED_SAVING = 0.03  # Of the work: what a bucket must save where the function is unknown.
_RARE_SAVING = 0.01  # And what one for large items must, for the sake of its compile.
_STEPPING_SAVING = 0.25  # And one for loops over weights.
_STEPPING_ROOM = 1.25
_FEWEST_LANES = 2


def few_buckets(workload: Workload, sample: np.ndarray, count: int, items: float, backend: Backend) -> np.ndarray:
    """For a device that runs that many `items` like those of the `sample`.

    Small items share steps, and a further bucket for them must save more than a step's price. A large item takes a step
    of its own in any bucket.
    """
    cost = workload.cost.of
    price = workload.step_price(sample)
    points = rounded_up(sample, backend.multiples)
    if not price:
        return fit_buckets(points, count, cost, _UNCOUNTED_SAVING)
    is_large = cost(points) > price
    toll = price * len(points) / max(1, items)
    if count == 1 or not is_large.any():
        return fit_buckets(points, count, cost, LEAST_SAVING, toll)
    small = points[:0] if is_large.all() else fit_buckets(points[~is_large], count // 2, cost, LEAST_SAVING, toll)
    large = fit_buckets(points[is_large], count - len(small), cost, 0, _RARE_SAVING * cost(points).sum())
    return np.vstack([small, large])


def stepping_buckets(
    workload: Workload, sample: np.ndarray, count: int, items: float, least: float, has_room: bool
) -> np.ndarray:
    """For a CPU that runs that many `items` through loops. Each bucket compiles those for several widths of tile.

    An item that is a little longer than the sample's should not need a tile to itself, so the last one `has_room`.
    """
    assert workload.loops is not None
    least = _STEPPING_SAVING if workload.loops.weights else max(least, _STEPPING_SAVING / 8)
    toll = workload.step_price(sample) * len(sample) / max(1, items)
    buckets = fit_buckets(sample, count, lambda rows: workload.cost.of(rows) + workload.usual_packed, least, toll)
    if has_room and workload.loops.weights:
        last = workload.cost.of(buckets).argmax()
        buckets[last] = np.ceil(buckets[last] * _STEPPING_ROOM)
    return buckets


def stepping_tile(loops: Loops, bucket: np.ndarray, cost: float, members: float, backend: Backend) -> int:
    """For a device's `members`: as few tiles as may be. There is room for chance, unless filler is dear."""
    widest = loops.widest(bucket, cost, backend)
    each = members / max(1, math.ceil(members / widest))
    if not (members or loops.weights):  # A spare bucket compiles sooner for one item.
        return 1
    room = 0 if loops.weights else math.sqrt(each) / 2
    return int(min(widest, round_lanes(max(_FEWEST_LANES, each + room))))


def large_tile(workload: Workload, bucket: np.ndarray, cost: float, members: float, backend: Backend) -> float:
    """For a device's `members`. A tile of `t` costs `members / t` steps, and half a tile of filler in the last."""
    work = workload.trace.work if workload.trace else None
    if not (work and workload.cost.step_price and cost):
        return members / 2
    best = math.sqrt(2 * members * workload.step_price(bucket[None]) / cost)
    fits = work.items_within(backend.tile_values, bucket)
    return min(math.sqrt(2) * best, 2 * members, fits)  # It is rounded down to a power of two.
