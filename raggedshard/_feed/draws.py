"""How much a batch that is drawn from known items can hold."""

import math
from typing import NamedTuple

import numpy as np

_RISK = 1e-12  # That a shuffled batch does not fit, and so costs a compile.


class Draw(NamedTuple):
    """How one process makes batches, and from which items."""

    items: slice
    batch_size: int | None
    budget: float | None
    shuffle: bool

    def most(self, values: np.ndarray, costs: np.ndarray) -> float:
        """The largest sum of `values`, one per item, over a batch."""
        values, costs = values[self.items], costs[self.items]
        if not values.any():
            return 0.0
        if self.batch_size is None:
            order = np.argsort(-values / np.maximum(costs, 1e-30), kind="stable")
            return float(values[order[: np.searchsorted(costs[order].cumsum(), self.budget or 0, "right") + 1]].sum())
        count = min(self.batch_size, len(values))
        likely = min(_chernoff(values, count), float(np.sort(values)[-count:].sum()))
        running = np.concatenate([[0], values.cumsum()])
        return likely if self.shuffle else max(likely, float((running[count:] - running[:-count]).max()))

    def usual(self, costs: np.ndarray) -> float:
        """The number of items in an average batch."""
        costs = costs[self.items]
        return min(len(costs), self.batch_size or max(1.0, (self.budget or 0) * len(costs) / max(costs.sum(), 1e-30)))


def _chernoff(values: np.ndarray, count: int) -> float:
    """A sum that `count` values drawn at random exceed with a chance below `_RISK`."""
    distinct, times = np.unique(values / values.max(), return_counts=True)
    slopes = np.geomspace(1e-3, 500, 64)
    growth = np.log((np.exp(slopes[:, None] * distinct) * times).sum(axis=1) / len(values))
    return float(values.max() * ((count * growth - math.log(_RISK)) / slopes).min())
