"""A rung: the capacities of one pack on an accelerator. The planner chooses them, and the emitter is bound by them."""

import itertools
import math
import operator
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from raggedshard._core.sizes import Shape, Size

Lengths = TypeVar("Lengths", np.ndarray, jax.Array)

# A device's items are ranked by their reach, longest first. A rung bounds the reach from each of these ranks on.
RANKS = np.unique([0, *(step << shift for shift in range(30) for step in (1, 3))])


class PackLayout(NamedTuple):
    """What one device may hold of the items in some consecutive cells. It does not depend on the function.

    An item's *reach* is the largest of its lengths, each times its weight.
    """

    cells: range
    items: int
    rows: tuple[tuple[Size, int], ...]  # Sizes, each with the most that it adds up to.
    weights: Shape  # By symbol.
    reaches: Shape  # By entry of `RANKS`. The last one holds for all later ranks too.
    buckets: int  # The most shapes that item stages may be padded to; 0 if they must be the cells' own.
    spills: bool = False  # Whether a device may hold more, which it then runs as further packs.

    def holds(self, need: "PackLayout") -> bool:
        """`need` has the same sizes and weights, and has `reaches` that are no coarser."""
        if self.spills:
            return True
        if need.items > self.items or not all(map(operator.le, need.reaches, self.reaches)):
            return False
        return all(needed <= room for (_, needed), (_, room) in zip(need.rows, self.rows, strict=True))

    def joined(self, other: "PackLayout") -> "PackLayout":
        """One that holds all that either does."""
        rows = tuple((size, max(own, theirs)) for (size, own), (_, theirs) in zip(self.rows, other.rows, strict=True))
        reaches = tuple(map(max, itertools.zip_longest(self._by_rank(), other._by_rank(), fillvalue=1)))
        return self._replace(items=max(self.items, other.items), rows=rows, reaches=reaches)

    def _by_rank(self) -> Shape:
        """A reach for each of `RANKS` at which it can have an item."""
        count = int(RANKS.searchsorted(self.items))
        return (*self.reaches, *self.reaches[-1:] * count)[:count]

    def divided(self, parts: float) -> "PackLayout":
        """The rung that an even share of the items would have. The rest spill."""
        items = max(1, int(self.items / parts))
        wider = RANKS.searchsorted(RANKS[RANKS < items] * parts, "right") - 1
        reaches = tuple(self.reaches[min(rank, len(self.reaches) - 1)] for rank in wider.tolist())
        rows = tuple((size, math.ceil(total / parts)) for size, total in self.rows)
        return self._replace(items=items, rows=rows, reaches=reaches, spills=True)


def reach_of(lengths: Lengths, weights: Shape) -> Lengths:
    """For each row of `lengths`."""
    if weights == (1,):
        return lengths[:, 0]  # pyright: ignore[reportReturnType]
    return (lengths[:, : len(weights)] * np.array(weights, np.int32)).max(axis=1, initial=0)  # pyright: ignore[reportReturnType]


def scattered_order(count: int) -> np.ndarray:
    """An order in which every stretch is spread evenly over the positions, by steps of the golden ratio."""
    return np.argsort(np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B1)).astype(np.int32)
