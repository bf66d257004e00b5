"""Buckets and tiles for a device on which a step is dear to launch, so that padding is the lesser evil."""

import math

import numpy as np

from raggedshard._core.backend import Backend
from raggedshard._core.sizes import rounded_up
from raggedshard._plan.fit import LEAST_SAVING, fit_buckets
from raggedshard._plan.workload import Workload

_UNCOUNTED_SAVING = 0.03  # Of the work: what a bucket must save where the function is unknown.
_RARE_SAVING = 0.01  # And what one for large items must, for the sake of its compile.


def few_buckets(workload: Workload, sample: np.ndarray, count: int, items: float, backend: Backend) -> np.ndarray:
    """For a device that runs that many `items` like those of the `sample`.

    Small items share steps, and a further bucket for them must save more than a step's price. A large item takes a step
    of its own in any bucket.
    """
    cost, price = workload.cost.of, workload.cost.step_price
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


def large_tile(workload: Workload, bucket: np.ndarray, cost: float, members: float, backend: Backend) -> float:
    """For a device's `members`. A tile of `t` costs `members / t` steps, and half a tile of filler in the last."""
    work = workload.trace.work if workload.trace else None
    if not (work and workload.cost.step_price and cost):
        return members / 2
    best = math.sqrt(2 * members * workload.cost.step_price / cost)
    fits = work.items_within(backend.tile_values, bucket)
    return min(math.sqrt(2) * best, 2 * members, fits)  # It is rounded down to a power of two.
