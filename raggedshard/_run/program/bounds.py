"""What a layout can hold, and how long the slabs of its results must therefore be."""

from collections.abc import Iterable, Sequence

import numpy as np

from raggedshard._core.leaves import Leaf
from raggedshard._plan.layout import LONGEST_SLAB, Cell, Layout, record_of, record_sizes, tiles_at_once

SMALL_SLAB = 2**22  # Elements. Below this, a loose bound on a slab costs less than a compile.


def most_items(layout: Layout, cell: Cell) -> float:
    """How many items of the cell's bucket one device has room for."""
    lengths = dict(layout.slabs)
    by_slab = (lengths[name] / size for name, size in cell.record.sizes.items() if size)
    return min(layout.slots, layout.capacity, *by_slab)


def slab_bounds(layout: Layout, leaves: Sequence[tuple[Leaf, ...]]) -> dict[str, int]:
    """For results with these leaves by cell, lengths that suffice for whatever the input layout can hold."""
    tiles = tiles_at_once(layout.cells, layout.dense)
    # Each budget is a limit of the input layout: what an item of each cell uses of it, and how much there is.
    by_slab = [(layout.record_sizes[name], size) for name, size in layout.slabs if not layout.dense]
    budgets = [(np.ones(len(tiles)), min(layout.slots, layout.capacity)), *by_slab]
    budgets.append((sum(used for used, _ in budgets), sum(size for _, size in budgets)))
    buckets = [cell.bucket for cell in layout.cells]
    lengths = {}
    for name, sizes in record_sizes(list(map(record_of, leaves, buckets))).items():
        some = sizes > 0
        limits = [size * (sizes[some] / used[some]).max(initial=0) for used, size in budgets if used[some].all()]
        overhang = int(((tiles - 1) * sizes).max())
        lengths[name] = max(int(np.ceil(min(limits))) + overhang, int((tiles * sizes).max()))
    return lengths


def fitted_length(need: int, least: int, bound: int, compiled: Iterable[int]) -> int:
    """For a large slab of which a call has this `need`. The `bound` can be far too loose, as for quadratic results.

    No program can do with less than `least`, which is its largest tile. Those that are `compiled` come first.
    """
    loosest = max(SMALL_SLAB, least, 4 * need)
    known = [length for length in compiled if need <= length <= loosest + 63]
    if known:
        return min(known)
    if bound <= min(loosest, need + max(need, 4 * SMALL_SLAB), LONGEST_SLAB):
        return bound
    roomy = need + min(need, need // 8 + SMALL_SLAB)
    return max(need, least, min(max(roomy, SMALL_SLAB), bound, LONGEST_SLAB))
