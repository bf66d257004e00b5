"""Combining a block's rows on a CPU, where a scatter is fast and keeps its order."""

import functools
from collections.abc import Sequence

import jax
from jax import lax

from raggedshard._core.leaves import is_inexact
from raggedshard._lower.packed.nodes import REDUCTIONS, Block, Int32
from raggedshard._lower.padded.cpu import extremes
from raggedshard._lower.padded.extent import fenced, select

_LONGEST_RUN = 2**11  # Of terms that are added one by one. Longer ones would lose digits.
_SCATTERS = {lax.add: lax.scatter_add, lax.mul: lax.scatter_mul, lax.max: lax.scatter_max, lax.min: lax.scatter_min}


class LoopBlock(Block):
    attends = False

    def reduce_by_item(self, name: str, buffer: jax.Array, rows: jax.Array, axes: Sequence[int] = ()) -> jax.Array:
        rows = rows.astype(buffer.dtype)
        if self.sole is not None:
            return self._of_one_item(name, buffer, rows, axes, self.sole)
        rows = extremes.reduce(name, rows, axes) if axes else rows
        kept = self.live
        if name == "reduce_sum" and is_inexact(rows.dtype) and self.pack.longest > _LONGEST_RUN:
            # A long item comes first in all its blocks but one. Its rows are summed by block, and then added as one.
            first = self.live & (self.item == self.item[0])
            buffer = buffer.at[self.item[0]].add(lax.reduce_sum(select(self.along(first, rows.shape), rows, 0), [0]))
            kept = self.live & ~first
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, rows.ndim)), (0,), (0,))
        scatter = _SCATTERS[REDUCTIONS[name].combine]
        return scatter(buffer, select(kept, self.item, len(buffer))[:, None], rows, numbers, mode="drop")

    def _of_one_item(
        self, name: str, buffer: jax.Array, rows: jax.Array, axes: Sequence[int], item: Int32
    ) -> jax.Array:
        """Whole rows are combined first, which is far faster, and `axes` only then."""
        reduce = functools.partial(extremes.reduce, name)
        combine, identity = REDUCTIONS[name]
        row = reduce(select(self.along(self.live, rows.shape), rows, identity(buffer.dtype)), [0])[None]
        row = combine(self.of_item(buffer)[:1], reduce(fenced(row), axes) if axes else row)
        return lax.dynamic_update_slice_in_dim(buffer, row, item, 0, allow_negative_indices=False)

    def scatter_add(
        self, total: jax.Array, index: jax.Array, updates: jax.Array, numbers: lax.ScatterDimensionNumbers
    ) -> jax.Array:
        return lax.scatter_add(total, index, updates, numbers, mode="drop")
