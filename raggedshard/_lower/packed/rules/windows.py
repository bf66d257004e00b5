"""Windows on pixels. A tap is checked against its own image's sides, and only then moved to that image's rows."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import ArrayLike

from raggedshard._core.sizes import INT32_MAX
from raggedshard._lower.packed.images.primitives import MARGIN, Reach, is_comparison
from raggedshard._lower.packed.nodes import Block, Node, domain_of, known_domain, row_shape, take_rows
from raggedshard._lower.padded.extent import fenced, select
from raggedshard._trace.walk import dtype_of

_SHORTEST_RUN = 48  # Elements. The CPU compiler unrolls a shorter copy, and then moves them one at a time.


def window(eqn: JaxprEqn) -> Node:
    (out,) = eqn.outvars
    reaches, fill, combine = (eqn.params[name] for name in ("reaches", "fill", "combine"))

    def shaped(rows: jax.Array) -> jax.Array:
        """The table may have a wider dtype."""
        return rows.reshape(-1, *row_shape(out)).astype(dtype_of(out))

    def emit(block: Block, table: jax.Array, *shifts: jax.Array) -> jax.Array:
        table = table.reshape(len(table), -1)
        start = block.start(known_domain(eqn.invars[0]))
        if eqn.params.get("by_tap"):
            return shaped(_summed_by_tap(block, table, start, reaches))
        last = reaches[-1]
        in_runs = last.gap == last.spread == last.repeats == 1 and 1 < last.taps <= MARGIN and table.size <= INT32_MAX
        if combine is None and in_runs and last.taps * table.shape[1] >= _SHORTEST_RUN:
            return shaped(_runs(block, table, start, reaches, shifts, fill))
        position, inside = map(jnp.asarray, _positions(block, reaches, _places(block, reaches, shifts)))
        # Without the fence, a CPU would fuse this into the gather, and work out a row again for each of its elements.
        rows = fenced(select(inside, position + block.along(start, position.shape), -1))
        if combine is None:
            return shaped(fenced(_taken(table, rows.ravel(), fill)))
        if is_comparison(combine):
            return shaped(_winners(table, rows, fill, combine) - start[:, None])
        return shaped(functools.reduce(combine.bind, (_taken(table, tap, fill) for tap in rows.T)))

    return Node(eqn, "row", domain_of(out), emit, table=True, rows_only=True)


def _places(block: Block, reaches: Sequence[Reach], shifts: Sequence[jax.Array]) -> list[jax.Array]:
    """By axis, for each row and tap: where it reads, counting holes and repeats."""
    taps = np.indices([reach.taps for reach in reaches], np.int32).reshape(len(reaches), 1, -1)
    own = block.coordinates([reach.length for reach in reaches])
    corners = [place * np.int32(reach.stride) - block.size(reach.low) for place, reach in zip(own, reaches)]
    corners = list(map(lax.add, corners, shifts)) if shifts else corners
    return [corner[:, None] + tap * np.int32(reach.gap) for corner, tap, reach in zip(corners, taps, reaches)]


def _positions(block: Block, reaches: Sequence[Reach], places: Sequence[jax.Array]) -> tuple[ArrayLike, ArrayLike]:
    """The pixel of the source that those places name, and whether there is one."""
    position = np.int32(0)
    inside = np.True_
    for reach, place in zip(reaches, places):
        length = block.along(block.size(reach.source), place.shape)
        inside = (place >= 0) & inside
        if reach.spread > 1:
            inside &= lax.rem(place, np.int32(reach.spread)) == 0
        if reach.spread * reach.repeats > 1:
            place = lax.div(place, np.int32(reach.spread * reach.repeats))
        position = length * position + place
        inside &= place < length
    return position, inside


def _taken(table: jax.Array, rows: jax.Array, fill: ArrayLike) -> jax.Array:
    values = take_rows(table, rows)
    return select(lax.broadcast_in_dim(rows >= 0, values.shape, [0]), values, fill)


def _summed_by_tap(block: Block, table: jax.Array, start: jax.Array, reaches: Sequence[Reach]) -> jax.Array:
    """Each tap reads its own part of a row. Those that fall into holes are stepped over, where they are regular."""
    steps = [reach.spread if reach.gap == 1 else 1 for reach in reaches]
    counts = [-(-reach.taps // step) for reach, step in zip(reaches, steps)]
    numbers = np.indices(counts, np.int32).reshape(len(reaches), 1, -1)
    corners = _places(block, [reach._replace(taps=1) for reach in reaches], ())
    taps = [-corner % np.int32(step) + number * np.int32(step) for corner, step, number in zip(corners, steps, numbers)]
    places = [corner + tap * np.int32(reach.gap) for corner, tap, reach in zip(corners, taps, reaches)]
    position, inside = map(jnp.asarray, _positions(block, reaches, places))
    parts = position + block.along(start, position.shape)
    for tap, reach in zip(taps, reaches):
        parts = parts * np.int32(reach.taps) + tap
        inside &= tap < reach.taps
    table = table.reshape(len(table) * math.prod(reach.taps for reach in reaches), -1)
    return functools.reduce(lax.add, (_taken(table, tap, 0) for tap in fenced(select(inside, parts, -1)).T))


def _runs(
    block: Block,
    table: jax.Array,
    start: jax.Array,
    reaches: Sequence[Reach],
    shifts: Sequence[jax.Array],
    fill: ArrayLike,
) -> jax.Array:
    """Taps that lie side by side are copied as one. A run may overhang its image, at most into the buffer's margin."""
    *outer, last = reaches
    *places, first = _places(block, [*outer, last._replace(taps=1)], shifts)
    line, inside = _positions(block, outer, places)
    length = block.along(block.size(last.source), first.shape)
    channels = table.shape[1]
    row = block.along(start, first.shape) + line * length + first
    low = (-first).clip(0, last.taps)
    high = (length - first).clip(0, last.taps) * inside
    index, low, high = fenced(lax.concatenate([x.reshape(1, -1) for x in (row, low, high)], 0) * np.int32(channels))
    numbers = lax.GatherDimensionNumbers((1,), (), (0,))
    values = lax.gather(table.ravel(), index[:, None], numbers, (last.taps * channels,), mode="clip")
    element = lax.broadcasted_iota(np.int32, values.shape, 1)
    return fenced(select((low[:, None] <= element) & (element < high[:, None]), values, fill))


def _winners(table: jax.Array, rows: jax.Array, fill: ArrayLike, compare: Primitive) -> jax.Array:
    """For each element, the row of the tap that wins the comparison. Of equal ones the first wins."""
    first, *others = rows.T
    best = _taken(table, first, fill)
    winner = lax.broadcast_in_dim(first, best.shape, [0])
    for tap in others:
        candidate = _taken(table, tap, fill)
        stays = compare.bind(best, candidate)
        best = select(stays, best, candidate)
        winner = select(stays, winner, lax.broadcast_in_dim(tap, best.shape, [0]))
    return winner
