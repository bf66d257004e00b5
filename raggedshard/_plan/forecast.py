"""A layout for a whole data set, from its shapes: buckets fitted once, and room for any of its batches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._base.errors import RaggedError
from raggedshard._plan.fit import choose
from raggedshard._plan.layout import Layout, record_sizes, slab_length
from raggedshard._plan.planner import Memory
from raggedshard._plan.shelves import Demand, Settings, stock
from raggedshard._plan.signature import Group, Kind, exact, split_dims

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


def _array_ranks(kind: Kind) -> list[int]:
    return [rank for rank in kind.ranks if rank]


def like(shapes: Sequence[Group], examples: Sequence[Group]) -> list[Group]:
    """Give bare shapes the structure and the dtypes of real items. Shapes may leave scalars out."""
    if not any(_array_ranks(group.kind) == _array_ranks(example.kind) for group in shapes for example in examples):
        example, stated = examples[0], shapes[0]
        raise RaggedError(
            f"The items have shapes such as {exact(example).shapes(example.dims[0].tolist())}, but shapes[0] is "
            f"{split_dims(stated.dims[0].tolist(), stated.kind.ranks)}. Give each item one shape per array leaf."
        )
    found: dict[Kind, list[Group]] = {}
    for group in shapes:
        ranks = _array_ranks(group.kind)
        models = [example.kind for example in examples if _array_ranks(example.kind) == ranks]
        for model in models or [e.kind for e in examples if len(_array_ranks(e.kind)) == len(ranks)][:1]:
            remaining = iter(ranks)
            kind = model._replace(ranks=tuple(rank and next(remaining) for rank in model.ranks), empty=group.kind.empty)
            if group not in found.setdefault(kind, []):
                found[kind].append(group)
    return [
        Group(kind, np.concatenate([g.index for g in groups]), np.vstack([g.dims for g in groups]))
        for kind, groups in found.items()
    ]


def foresee(demands: Sequence[Demand], draws: Sequence[Draw], settings: Settings) -> Memory:
    """For `demands` that hold every item, and a draw per process."""
    total = 1 + max(int(demand.index.max()) for demand in demands)

    def per_item(by_demand: Sequence[np.ndarray]) -> np.ndarray:
        values = np.zeros(total)
        for demand, own in zip(demands, by_demand):
            values[demand.index] = np.maximum(values[demand.index], own)
        return values

    true_cost = per_item([demand.true_cost for demand in demands])
    portion = sum(draw.usual(true_cost) for draw in draws) / total
    share = portion * float(true_cost.sum()) / settings.devices
    memory = Memory({demand.key: stock(demand, None, share, settings, portion) for demand in demands})
    firsts = np.cumsum([0] + [len(shelf.cells) for shelf in memory.shelves.values()])
    cell_of = [first + choose(d.lengths, memory.shelves[d.key].buckets) for d, first in zip(demands, firsts)]
    tiles = np.array([cell.tile for cell in memory.cells])
    costs = np.concatenate([shelf.costs for shelf in memory.shelves.values()])
    devices = np.bincount(settings.owners) if settings.owners else [settings.devices]

    def most(by_cell: np.ndarray) -> list[float]:
        values = per_item([by_cell[cells] for cells in cell_of])
        return [draw.most(values, true_cost) for draw in draws]

    # Balancing leaves no device more than a tile above the mean, where a short tile counts as a full one.
    loads = (np.array(most(costs)) + (tiles - 1) @ costs) / devices + (tiles * costs).max()

    def room(sizes: np.ndarray) -> int:
        held = np.array(most(sizes))
        if costs.all():
            held = np.minimum(held, loads * (sizes / costs).max())
        return math.ceil(held.max()) + int((tiles * sizes).max())

    sizes = record_sizes([cell.record for cell in memory.cells])
    slabs = tuple((name, slab_length(name, room(by_cell))) for name, by_cell in sizes.items())
    capacity = settings.capacity or int(sum(most(np.ones(len(tiles)))))
    layout = Layout(memory.cells, settings.devices, slabs, room(np.ones(len(tiles))), capacity, bool(settings.shares))
    return Memory(memory.shelves, layout)
