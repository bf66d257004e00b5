"""A layout for a whole data set, from its shapes: buckets fitted once, and room for any of its batches."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from raggedshard._core.errors import RaggedError, hint_at_number_lists
from raggedshard._plan.bucketing import Usage, fit_bucket_set
from raggedshard._plan.fit import choose
from raggedshard._plan.ladder import Ladder, needs_rung
from raggedshard._plan.layout import Layout, Placement, record_sizes, slab_length
from raggedshard._plan.recipe import Recipe
from raggedshard._plan.room import Gauge
from raggedshard._plan.schedule import History
from raggedshard._plan.settings import Settings
from raggedshard._plan.signature import Group, Kind, Signature, exact
from raggedshard._plan.workload import Workload


class Draw(Protocol):
    """How one process takes its batches from the items. The arrays have an entry for each item."""

    def usual(self, cost: np.ndarray, /) -> float:
        """The number of items in a usual batch."""
        ...

    def most(self, values: np.ndarray, cost: np.ndarray, /) -> float:
        """What the values of a batch add up to at most."""
        ...


def _array_ranks(kind: Kind) -> list[int]:
    return [rank for rank in kind.ranks if rank]


def like(shapes: Sequence[Group], examples: Sequence[Group]) -> list[Group]:
    """Give bare shapes the structure and the dtypes of real items. Shapes may leave scalars out."""
    if not any(_array_ranks(group.kind) == _array_ranks(example.kind) for group in shapes for example in examples):
        example, stated = examples[0], shapes[0]
        found, given = (exact(group).shapes(group.dims[0].tolist()) for group in (example, stated))
        raise RaggedError(
            f"The items have shapes such as {found}, but shapes[0] is {given}. Give each item one shape per array leaf."
            + hint_at_number_lists(found)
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


def place_all(shapes: Sequence[Group], examples: Sequence[Group], layout: Layout) -> Placement:
    """Each item that the layout can hold, in the cell that it will come in, as if on one device."""
    cells: dict[Signature, list[int]] = {}
    for position, cell in enumerate(layout.cells):
        cells.setdefault(cell.signature, []).append(position)
    found = [np.zeros((0, 1 + layout.width), np.int64)]  # A row is a cell and a slot.
    for group in like(shapes, examples):
        for signature, positions in cells.items():
            if signature.ranks != group.kind.ranks or Signature.of(group.kind, signature.dims) != signature:
                continue
            fits = signature.fits(group.dims)
            own, group = group.take(fits), group.take(~fits)
            lengths = signature.solve(own.dims)
            chosen = choose(lengths, np.array([layout.cells[position].bucket for position in positions], np.int64))
            ones = np.ones((len(lengths), layout.width - 1 - signature.symbols), np.int64)
            found.append(np.column_stack([np.array(positions)[chosen], own.index, lengths, ones])[chosen >= 0])
    rows = np.vstack(found)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    return Placement.of(np.bincount(rows[:, 0], minlength=len(layout.cells))[None], rows[:, 1], rows[:, 2:])


def foresee(workloads: Sequence[Workload], draws: Sequence[Draw], settings: Settings) -> History:
    """For `workloads` that hold every item, and a draw per process."""
    total = 1 + max(int(workload.index.max()) for workload in workloads)

    def per_item(by_workload: Sequence[np.ndarray]) -> np.ndarray:
        values = np.zeros(total)
        for workload, own in zip(workloads, by_workload):
            values[workload.index] = np.maximum(values[workload.index], own)
        return values

    true_cost = per_item([workload.true_cost for workload in workloads])
    portion = sum(draw.usual(true_cost) for draw in draws) / total
    share = portion * float(true_cost.sum()) / settings.devices
    recipe = Recipe({one.key: fit_bucket_set(one, share, settings, portion=portion) for one in workloads})
    cell_of = [recipe.ranges[w.key].start + choose(w.lengths, recipe.bucket_sets[w.key].buckets) for w in workloads]
    tiles = recipe.tiles
    costs = recipe.costs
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

    sizes = record_sizes([cell.record for cell in recipe.cells])
    slabs = tuple((name, slab_length(name, room(by_cell))) for name, by_cell in sizes.items())
    capacity = settings.capacity or int(sum(most(np.ones(len(tiles)))))
    slots = room(np.ones(len(tiles)))
    layout = Layout(recipe.cells, settings.devices, slabs, slots=slots, capacity=capacity, owned=bool(settings.shares))
    ladders = {}
    for workload in (workload for workload in workloads if needs_rung(workload, settings)):
        own = len(workload.index) / total
        items = own * max(draw.usual(true_cost) / count for draw, count in zip(draws, devices))
        ladders[workload.key] = Ladder.foreseen(
            workload, Gauge.of(workload, layout, recipe.ranges[workload.key], settings), items, own
        )
    return History(recipe, layout, dict.fromkeys(recipe.bucket_sets, Usage()), ladders)
