"""Results whose lengths depend on the data.

The program writes such a result whole, and its true lengths beside it. These then join the item's own lengths in the
table, so that the results are an ordinary `Batch`, whose records have more padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from raggedshard._core import sizes
from raggedshard._core.sizes import Size
from raggedshard._plan.layout import Cell, Layout, split_table


class Cut(NamedTuple):
    """An axis of one of the result's arrays, for which the trace also gives a true length."""

    leaf: int
    axis: int
    source: int  # The first of the cuts that were given the same length.


def cut_cell(cell: Cell, cuts: Sequence[Cut]) -> Cell:
    """The same records, with a further symbol for each cut. Symbols are at least 1, so it is the length plus one."""
    if not cuts:
        return cell
    bucket = list(cell.bucket)
    dims = [list(leaf.dims) for leaf in cell.signature.leaves]
    symbols: dict[tuple[int, Size], Size] = {}  # Axes that end together share one, which a later mapping may rely on.
    for leaf, axis, source in cuts:
        whole = dims[leaf][axis]
        symbol = symbols.setdefault((source, whole), sizes.symbol(len(bucket)))
        dims[leaf][axis] = 0 if whole == 0 else sizes.sub(symbol, 1)
        bucket.append(sizes.padded(whole, cell.bucket) + 1)
    signature = cell.signature.with_dims([dim for own in dims for dim in own], len(bucket))
    return Cell(signature, tuple(bucket), cell.tile)


def cut_table(items: Layout, results: Layout, table: jax.Array, lengths: jax.Array) -> jax.Array:
    """One device's table for the `results`, from that of its `items`, and their cuts' `lengths` end to end."""
    counts, slots = split_table(items, table)
    cell = (jnp.arange(items.slots)[:, None] >= jnp.cumsum(counts)).sum(axis=1)  # Spare slots come after the last.
    before, after = (jnp.array([*(len(one.bucket) for one in to.cells), 0])[cell, None] for to in (items, results))
    cuts = after - before
    number = jnp.arange(results.width) - 1 - before  # Of the cut that each column is for.
    found = lengths.at[jnp.cumsum(cuts, axis=0) - cuts + number].get(mode="clip")
    kept = jnp.pad(slots, ((0, 0), (0, results.width - items.width)), constant_values=1)
    return jnp.concatenate([counts, jnp.where((number >= 0) & (number < cuts), found + 1, kept).ravel()])
