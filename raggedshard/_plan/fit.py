"""Choose the few padded sizes that waste the least work."""

from collections.abc import Callable

import numpy as np

from raggedshard._plan.signature import distinct_rows

_MOST_POINTS = 1024
_MOST_CANDIDATES = 2048
LEAST_SAVING = 0.002  # Of the total cost. A bucket that saves less is not worth its compile.


def fit_buckets(
    lengths: np.ndarray,
    count: int,
    cost: Callable[[np.ndarray], np.ndarray],
    least: float = LEAST_SAVING,
    toll: float = 0,
) -> np.ndarray:
    """At most `count` rows, such that each of `lengths` fits in one. Each saves that share of the cost and a `toll`."""
    if lengths.shape[1] == 0:
        return lengths[:1]
    points, weights = _summarise(lengths)
    if lengths.shape[1] == 1:
        return _best_cuts(points, weights, cost(points), count, least, toll)
    return _greedy_with_swaps(points, weights, cost, count, least, toll)


def _summarise(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distinct rows and how often they occur, rounded up on an ever coarser grid until they are few."""
    fine, weights = distinct_rows(lengths)
    points, merged = fine, weights
    step = 0.004
    while len(points) > _MOST_POINTS:
        points, merged = _on_grid(fine, weights, step)
        step *= 1.3
    order = np.lexsort(points.T)
    return points[order], merged[order].astype(np.float64)


def _on_grid(points: np.ndarray, weights: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The smallest box around those in each cell of a logarithmic grid, and their weight."""
    top: np.ndarray = points.max(axis=0)
    cells: np.ndarray = np.floor(np.log(top / points) / step)
    inverse: np.ndarray = np.unique(cells.astype(np.int64), axis=0, return_inverse=True)[1].ravel()
    boxes = np.zeros((int(inverse.max()) + 1, points.shape[1]), np.int64)
    np.maximum.at(boxes, inverse, points)
    return boxes, np.bincount(inverse, weights)


def _best_cuts(
    points: np.ndarray, weights: np.ndarray, costs: np.ndarray, count: int, least: float, toll: float
) -> np.ndarray:
    """The optimum in one dimension, by dynamic programming over where each bucket ends."""
    before: np.ndarray = np.concatenate([[0], np.cumsum(weights)])
    # span[i, j]: the cost of padding points i to j, inclusive, to point j.
    span: np.ndarray = (before[None, 1:] - before[:-1, None]) * costs[None, :]
    span[np.tril_indices(len(points), -1)] = np.inf
    best: np.ndarray = span[0]
    starts: list[np.ndarray] = [np.zeros(len(points), np.int64)]
    while len(starts) < count:
        better, start = _with_one_more(best, span)
        if float(best[-1]) - float(better[-1]) <= least * float(best[-1]) + toll:
            break
        best = better
        starts.append(start)
    ends = [len(points) - 1]
    for start in reversed(starts):
        if start[ends[-1]] == 0:
            break
        ends.append(int(start[ends[-1]]) - 1)
    return points[ends[::-1]]


def _with_one_more(best: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the least cost up to it with one bucket more than `best` has, and where that bucket starts."""
    before: np.ndarray = np.append(0, best[:-1])
    options: np.ndarray = before[:, None] + span
    return options.min(axis=0), options.argmin(axis=0)


def _candidates(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The points and the smallest boxes around some pairs and triples of them. The first holds all."""
    rng = np.random.default_rng(0)
    chance: np.ndarray = 0.5 * weights / weights.sum() + 0.5 / len(points)
    first, second, third = points[rng.choice(len(points), (3, 4 * _MOST_CANDIDATES), p=chance)]
    by_volume: np.ndarray = points[np.argsort(points.astype(np.float64).prod(axis=1), kind="stable")]
    pairs: np.ndarray = np.maximum(first, second)
    parts: list[np.ndarray] = [points.max(axis=0, keepdims=True), points, np.maximum.accumulate(by_volume)]
    parts.append(np.maximum(by_volume[1:], by_volume[:-1]))
    parts += [pairs, np.maximum(pairs, third)]
    boxes: np.ndarray = np.vstack(parts)
    keep = np.sort(np.unique(boxes, axis=0, return_index=True)[1])
    return boxes[keep[: _MOST_CANDIDATES + len(points)]]


def _greedy_with_swaps(
    points: np.ndarray,
    weights: np.ndarray,
    cost: Callable[[np.ndarray], np.ndarray],
    count: int,
    least: float,
    toll: float,
) -> np.ndarray:
    boxes = _candidates(points, weights)
    holds: np.ndarray = np.ones((len(boxes), len(points)), bool)
    for axis in range(points.shape[1]):
        holds &= boxes[:, None, axis] >= points[None, :, axis]
    costs = cost(boxes)
    price: np.ndarray = np.where(
        holds, (costs / max(costs.max(), 1e-300)).astype(np.float32)[:, None], np.float32(1e20)
    )
    share: np.ndarray = weights.astype(np.float32)

    def best_addition(chosen: list[int]) -> tuple[int, float]:
        totals = (np.minimum(price, price[chosen].min(axis=0)) if chosen else price) @ share
        return int(totals.argmin()), float(totals.min())

    chosen = [0]
    total = float(price[0] @ share)
    while len(chosen) < count:
        box, improved = best_addition(chosen)
        if total - improved <= least * total + toll / max(costs.max(), 1e-300):
            break
        chosen.append(box)
        total = improved
    for _ in range(3):
        start = total
        for position in range(len(chosen)):
            box, improved = best_addition(chosen[:position] + chosen[position + 1 :])
            if improved < total * (1 - 1e-5):
                chosen[position] = box
                total = improved
        if total == start:
            break
    owner = price[chosen].argmin(axis=0)
    return np.array([points[owner == position].max(axis=0) for position in np.unique(owner)])


def choose(lengths: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """For each row, the first bucket that holds it, or -1."""
    if len(buckets) == 1:
        return np.subtract((lengths <= buckets).all(axis=1), 1)
    chosen = np.full(len(lengths), -1)
    if lengths.shape[1] == 1 and (top := int(lengths.max(initial=0))) < len(lengths) - 1:
        return choose(np.arange(top + 1)[:, None], buckets)[lengths[:, 0]]
    if len(lengths) * len(buckets) < 2**16:
        holds = (lengths[:, None, :] <= buckets[None, :, :]).all(axis=2)
        return np.where(holds.any(axis=-1), holds.argmax(axis=-1), chosen) if len(buckets) else chosen
    for position in reversed(range(len(buckets))):
        chosen[(lengths <= buckets[position]).all(axis=1)] = position
    return chosen
