"""Gathers and scatters. An index is clamped or dropped by its own item's bounds, and only then moved to its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._core.leaves import is_key
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.packed.nodes import Block, Node, axis_of, domain_of, known_domain, row_shape, rule
from raggedshard._lower.packed.rules.reductions import counted
from raggedshard._lower.packed.rules.rowwise import each_row, is_rows, place
from raggedshard._lower.padded.extent import select
from raggedshard._lower.padded.registry import rebind
from raggedshard._lower.padded.rules.indexing import NO_PROMISES, as_int32
from raggedshard._trace.walk import dtype_of, is_ragged, shape_of

_Mode = lax.GatherScatterMode


class _Located(NamedTuple):
    """An access for a block of rows. The dimension numbers are in the order that gathers and scatters both take."""

    indices: jax.Array  # Clamped into their item.
    inside: jax.Array  # Whether they needed no clamping.
    numbers: tuple[Shape, Shape, Shape]
    window: list[Length]


class _Access(NamedTuple):
    """Windows of `x` at `indices`, which are read into `values` or written from them."""

    x: Atom
    indices: Atom
    values: Atom
    indexed: tuple[int, ...]  # The axes of `x` that an index names.
    windows: dict[int, int]  # For each axis of `x` that a window keeps, the axis of `values`.
    batched: tuple[int, ...]  # The axes of `x` that go with axes of `indices`.

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "_Access":
        x, indices, *_ = eqn.invars
        kept, dropped, indexed, batched, _ = eqn.params["dimension_numbers"]
        axes = [axis for axis in range(len(shape_of(x))) if axis not in (*dropped, *batched)]
        values = eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]
        return cls(x, indices, values, tuple(indexed), dict(zip(axes, kept)), tuple(batched))

    def window(self, axis: int) -> Length:
        return shape_of(self.values)[self.windows[axis]] if axis in self.windows else 1

    @property
    def sliding(self) -> int | None:
        """The axis of `x` along which the window is ragged, as in `table[:n]`."""
        return next((axis for axis, place in self.windows.items() if place == axis_of(self.values)), None)

    @property
    def is_aligned(self) -> bool:
        """Whether row `i` of `values` meets only row `i` of `x`."""
        ragged = axis_of(self.x)
        if ragged is None or domain_of(self.x) != domain_of(self.values):
            return False
        return ragged in self.batched or (ragged == self.sliding and not is_rows(self.indices))

    @property
    def is_simple(self) -> bool:
        """Whether each row of `values` meets one row of `x`."""
        ragged = axis_of(self.x)
        if self.batched or compat.is_symbolic(shape_of(self.indices)[-1]):
            return False
        if self.sliding is not None:
            return ragged in (None, self.sliding) and not is_rows(self.indices)
        return ragged is None or self.window(ragged) == 1

    def on_rows(self, block: Block, index: jax.Array, whole: bool, clamp: bool) -> _Located:
        """For `x` as packed rows, or in its own shape if `whole`. With `clamp`, every index counts as inside."""
        dims = shape_of(self.x)
        ragged = axis_of(self.x)
        moving = ragged if self.sliding is None else self.sliding
        batch = index.shape[:-1]
        index = as_int32(index)
        starts = {axis: index[..., i] for i, axis in enumerate(self.indexed)}
        inside = lax.full(batch, True, np.bool_)
        for axis in [*starts, *([] if moving is None or moving in starts else [moving])]:
            start = starts.get(axis, lax.full(batch, 0, np.int32))
            last = block.along(block.size(dims[axis] - self.window(axis)), batch)
            starts[axis] = lax.clamp(np.int32(0), start, last)
            inside = inside if clamp else inside & (starts[axis] == start)
        if self.sliding is not None:
            starts[self.sliding] += block.along(block.position, batch)
        places = list(range(len(dims))) if whole else [place(axis, ragged) for axis in range(len(dims))]
        found = {places[axis]: start for axis, start in starts.items()}
        if not whole:
            found[0] = found.get(0, 0) + block.along(block.start(known_domain(self.x)), batch)
        kept = {axis: at for axis, at in self.windows.items() if axis != moving}
        rank = len(dims) if whole or ragged is not None else len(dims) + 1
        sizes: list[Length] = [1] * rank
        for axis in kept:
            sizes[places[axis]] = self.window(axis)
        others = self._places()
        numbers = (
            tuple(1 + others.index(at) for at in kept.values()),
            tuple(axis for axis in range(len(sizes)) if axis not in [places[a] for a in kept]),
            tuple(found),
        )
        return _Located(jnp.stack(list(found.values()), axis=-1), inside, numbers, sizes)

    def _places(self) -> list[int]:
        """The axes of `values` that a block has, after its rows."""
        gone = [axis_of(self.values), *(at for axis, at in self.windows.items() if axis == axis_of(self.x))]
        return [axis for axis in range(len(shape_of(self.values))) if axis not in gone]

    def block_shape(self, block: Block) -> tuple[Length, ...]:
        return (block.rows, *(shape_of(self.values)[axis] for axis in self._places()))


@rule("gather")
def gather(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    access = _Access.of(eqn)
    fills = eqn.params["mode"] == _Mode.FILL_OR_DROP
    if access.is_aligned or (shared[0] and is_rows(access.indices) and access.sliding is None and not access.batched):
        return each_row(eqn, shared, cheap=access.is_aligned and not row_shape(access.indices)[:-1] and shared[1])
    if not (is_ragged(eqn) and access.is_simple) or is_key(dtype_of(access.x)):
        return None

    def emit(block: Block, x: jax.Array, index: jax.Array) -> jax.Array:
        index = block.repeated(index) if shared[1] else index
        index, inside, numbers, sizes = access.on_rows(block, index, shared[0], clamp=not fills)
        out = lax.gather(x, index, lax.GatherDimensionNumbers(*numbers), sizes, mode=_Mode.PROMISE_IN_BOUNDS)
        if fills:
            batch = [axis for axis in range(out.ndim) if axis not in numbers[0]]
            out = select(lax.broadcast_in_dim(inside, out.shape, batch), out, eqn.params["fill_value"])
        return lax.reshape(out, (block.rows, *row_shape(access.values)))

    return Node(eqn, "row", domain_of(access.values), emit, table=not shared[0])


def _operands(
    eqn: JaxprEqn, shared: Sequence[bool], block: Block, index: jax.Array, updates: jax.Array, whole: bool
) -> tuple[jax.Array, jax.Array, lax.ScatterDimensionNumbers]:
    """The indices, the updates and the dimension numbers. An index that must not write is set to -1."""
    access = _Access.of(eqn)
    index, updates = (block.repeated(x) if flag else x for x, flag in zip((index, updates), shared[1:]))
    index, inside, numbers, _ = access.on_rows(block, index, whole, clamp=eqn.params["mode"] == _Mode.CLIP)
    kept = inside & block.along(block.live, inside.shape)
    index = select(lax.broadcast_in_dim(kept, index.shape, range(kept.ndim)), index, -1)
    return index, lax.reshape(updates, access.block_shape(block)), lax.ScatterDimensionNumbers(*numbers)


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def scatter(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    access = _Access.of(eqn)
    if access.is_aligned:
        return each_row(eqn, shared)
    if not (is_ragged(eqn) and access.is_simple) or is_key(dtype_of(access.x)):
        return None
    in_order = axis_of(access.indices) == 0 or (not is_rows(access.indices) and len(row_shape(access.indices)) == 1)
    if eqn.primitive.name == "scatter" and is_rows(access.values) and not (in_order or eqn.params["unique_indices"]):
        return None  # Packed, updates to one place would be applied in another order than the loop's.

    def emit(block: Block, buffer: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
        index, updates, numbers = _operands(eqn, shared, block, index, updates, whole=False)
        return rebind(eqn, [buffer, index, updates], dimension_numbers=numbers, mode=_Mode.FILL_OR_DROP, **NO_PROMISES)

    return Node(eqn, "segment", domain_of(access.values), emit)


def summed_scatter(eqn: JaxprEqn, shared: Sequence[bool], own: JaxprEqn) -> Node | None:
    """The sum over all items of what they add to a table, as for an embedding's gradient. `own` lacks the table."""
    access = _Access.of(eqn)
    if None in map(domain_of, eqn.invars) or not access.is_simple or not (access.indexed or access.sliding is not None):
        return None

    def emit(block: Block, total: jax.Array, index: jax.Array, updates: jax.Array, *used: jax.Array) -> jax.Array:
        index, updates, numbers = _operands(eqn, shared, block, index, updates, whole=True)
        updates = counted(block, updates, *used) if used else updates
        return block.scatter_add(total, index, updates.astype(total.dtype), numbers)

    return Node(own, "sum", domain_of(access.values), emit)
