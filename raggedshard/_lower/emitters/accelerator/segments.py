"""Combine rows in a fixed order. On a GPU a scatter adds in the order in which its threads arrive."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core.leaves import is_inexact
from raggedshard._lower.packed.nodes import REDUCTIONS, Block, take_rows
from raggedshard._lower.padded.cpu import extremes
from raggedshard._lower.padded.extent import resize_axis, select

_RUN = 16  # Rows that are combined at each level.
_LAST_RUN = 96  # The most rows that need no further level.


def _masked(name: str, runs: jax.Array, kept: jax.Array) -> jax.Array:
    """Combine the `kept` rows of each run. The rest are replaced, since a product would spread their NaN."""
    identity = REDUCTIONS[name].identity(runs.dtype)
    return extremes.reduce(name, select(lax.broadcast_in_dim(kept, runs.shape, (0, 1)), runs, identity), [1])


def _in_window(
    name: str, rows: jax.Array, owners: jax.Array, index: jax.Array, wanted: jax.Array, kept: jax.Array
) -> jax.Array:
    """For each `wanted` owner, combine the rows at its `index` that are `kept` and are its own."""
    runs = take_rows(rows, index.ravel()).reshape(*index.shape, *rows.shape[1:])
    is_own = take_rows(owners, index.ravel()).reshape(index.shape) == wanted[:, None]
    return _masked(name, runs, kept & is_own)


def combine_segments(
    name: str, rows: jax.Array, owners: jax.Array, wanted: jax.Array, last: jax.Array, longest: int
) -> jax.Array:
    """For each `wanted` owner, combine its rows up to that `last` one. They are consecutive, and `longest` at most."""
    if longest <= _LAST_RUN:
        index = last[:, None] - lax.iota(np.int32, longest)[::-1]
        return _in_window(name, rows, owners, index, wanted, index >= 0)
    run = last // _RUN
    index = run[:, None] * _RUN + lax.iota(np.int32, _RUN)
    own = _in_window(name, rows, owners, index, wanted, (0 <= index) & (index <= last[:, None]))

    # The segment that is open at the end of each run is carried on, as one row of the next level.
    count = -(-len(rows) // _RUN)
    runs = resize_axis(rows, 0, count * _RUN).reshape(count, _RUN, *rows.shape[1:])
    owners = resize_axis(owners, 0, count * _RUN).reshape(count, _RUN)
    still_open = owners[:, -1]
    tails = _masked(name, runs, owners == still_open[:, None])
    carried = combine_segments(
        name, tails, still_open, still_open, lax.iota(np.int32, count), min(count, longest // _RUN + 2)
    )

    began_earlier = lax.broadcast_in_dim((run > 0) & (take_rows(still_open, run - 1) == wanted), own.shape, [0])
    return select(began_earlier, REDUCTIONS[name].combine(take_rows(carried, run - 1), own), own)


@dataclasses.dataclass(eq=False)
class WholeBlock(Block):
    """All the rows of a pack."""

    is_zeroed: bool = False  # Whether what it is given already holds zeros in the rows that are not live.

    def cut(self, buffer: jax.Array) -> jax.Array:
        return lax.slice_in_dim(buffer, 0, self.rows)

    def only_live(self, x: jax.Array) -> jax.Array:
        return x if self.is_zeroed else super().only_live(x)

    def reduce_by_item(self, name: str, buffer: jax.Array, rows: jax.Array, axes: Sequence[int] = ()) -> jax.Array:
        rows = rows.astype(buffer.dtype)
        rows = extremes.reduce(name, rows, axes) if axes else rows
        items = lax.iota(np.int32, len(buffer))
        last = take_rows(self.pack.starts[self.domain], items + 1) - 1
        combined = combine_segments(name, rows, self.item, items, last, min(self.rows, self.pack.longest))
        return REDUCTIONS[name].combine(buffer, combined)

    def scatter_add(
        self, total: jax.Array, index: jax.Array, updates: jax.Array, numbers: lax.ScatterDimensionNumbers
    ) -> jax.Array:
        """Updates to one place are sorted together and added up, so that each place is added to once."""
        places = [total.shape[axis] for axis in numbers.scatter_dims_to_operand_dims]
        if not is_inexact(total.dtype):
            return lax.scatter_add(total, index, updates, numbers, mode="drop")
        windows = numbers.update_window_dims
        batch = [axis for axis in range(updates.ndim) if axis not in windows]
        index = index.reshape(-1, len(places))
        updates = lax.transpose(updates, (*batch, *windows)).reshape(len(index), *(updates.shape[a] for a in windows))
        is_inside = ((0 <= index) & (index < np.array(places))).all(axis=1)
        flat = jnp.where(is_inside, jnp.ravel_multi_index(tuple(index.T), places, mode="clip"), -1).astype(np.int32)
        position = lax.iota(np.int32, len(index))
        flat, order = lax.sort((flat, position), num_keys=1, is_stable=True)
        sums = combine_segments("reduce_sum", take_rows(updates, order), flat, flat, position, len(index))
        closes = jnp.append(flat[1:] != flat[:-1], True)
        index = jnp.where(closes[:, None], take_rows(index, order), -1)
        numbers = numbers._replace(update_window_dims=tuple(range(1, sums.ndim)))
        return lax.scatter_add(total, index, sums, numbers, mode="drop")
