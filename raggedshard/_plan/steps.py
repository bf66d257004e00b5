"""Buckets and tiles for a device on which a step is dear to launch, so that padding is the lesser evil."""

import math

import numpy as np

from raggedshard._base.backend import Backend
from raggedshard._base.sizes import rounded_up
from raggedshard._plan.demand import Demand
from raggedshard._plan.fit import LEAST_SAVING, fit_buckets

_SPARE_SHARE = 0.1  # Of a call's work: what one item may cost in a roomier spare bucket.
_UNCOUNTED_SAVING = 0.03  # Of the work: what a bucket must save where the function is unknown.


def few_buckets(
    demand: Demand, points: np.ndarray, spares: np.ndarray, count: int, items: float, backend: Backend
) -> np.ndarray:
    """Each saves more than a step's price, on a device that runs that many `items` like these `points`.

    A loop waits for the host even if its bucket is empty. So one of the `spares` takes the place of the largest point.
    """
    cost, points = demand.cost.of, points.copy()
    if len(spares):
        usual = cost(points)
        cheap = spares[cost(spares) <= max(demand.cost.step_price, _SPARE_SHARE * items * usual.mean())]
        spare = cheap[-1] if len(cheap) else spares[0]
        points[np.where((points <= spare).all(axis=1), usual, -1).argmax()] = spare
    least = LEAST_SAVING if demand.cost.step_price else _UNCOUNTED_SAVING
    toll = demand.cost.step_price * len(points) / max(1, items)
    return fit_buckets(rounded_up(points, backend.multiples), count, cost, least, toll)


def large_tile(demand: Demand, bucket: np.ndarray, cost: float, members: float, backend: Backend) -> float:
    """For a device's `members`. A tile of `t` costs `members / t` steps, and half a tile of filler in the last."""
    if not (demand.cost.step_price and cost):
        return members / 2
    best = math.sqrt(2 * members * demand.cost.step_price / cost)
    fits = demand.trace.work.items_within(backend.tile_values, bucket)
    return min(math.sqrt(2) * best, 2 * members, fits)  # It is rounded down to a power of two.
