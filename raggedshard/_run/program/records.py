"""Where the elements of a pack's items lie in the slabs, for a staged program that reads and writes them row by row."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core import sizes
from raggedshard._core.leaves import Leaf, is_key, stored_data
from raggedshard._core.sizes import Shape, Size
from raggedshard._jax import compat
from raggedshard._lower.packed.nodes import Block
from raggedshard._lower.padded.extent import fenced

Slabs: TypeAlias = dict[str, jax.Array]  # A set: a slab for each dtype, by its name.
Starts: TypeAlias = dict[str, jax.Array | int]  # For each slab of a set, where the next record begins.

_NARROW = 4  # Elements. Rows up to this width are copied several times faster as one stretch than one by one.


# A number of elements that depends on the item. For padded records there is one by cell, and for dense ones a size.
_Amount: TypeAlias = tuple[Literal["cell"], tuple[int, ...]] | tuple[Literal["size"], Size]


class _Place(NamedTuple):
    """One leaf. Its `window` is the axes after its last ragged one, whose elements lie side by side."""

    set: int
    slab: str
    leaf: Leaf
    start: _Amount  # Within a record.
    strides: tuple[_Amount, ...]  # The step along each axis before the window.
    length: _Amount  # Of the whole record.
    dense: bool

    @property
    def window(self) -> Shape:
        return cast(Shape, self.leaf.stored.dims[len(self.strides) :])


def _places(sets: Sequence[tuple[Leaf, ...]], buckets: Sequence[Shape], dense: bool) -> tuple[_Place, ...]:
    def amount(leaves: Sequence[Sequence[Size]]) -> _Amount:
        """The elements of arrays with these dims."""
        if dense:
            return "size", functools.reduce(sizes.add, (functools.reduce(sizes.mul, dims, 1) for dims in leaves), 0)
        padded = [sum(math.prod(sizes.padded(dim, bucket) for dim in dims) for dims in leaves) for bucket in buckets]
        return ("size", padded[0]) if len(set(padded)) == 1 else ("cell", tuple(padded))

    found = []
    for number, leaves in enumerate(sets):
        for position, leaf in enumerate(leaves):
            dims = leaf.stored.dims
            slab = leaf.stored.dtype.name
            earlier = [x.stored.dims for x in leaves[:position] if x.stored.dtype.name == slab]
            every = [x.stored.dims for x in leaves if x.stored.dtype.name == slab]
            outer = max((axis + 1 for axis, dim in enumerate(dims) if not isinstance(dim, int)), default=0)
            strides = tuple(amount([dims[axis + 1 :]]) for axis in range(outer))
            found.append(_Place(number, slab, leaf, amount(earlier), strides, amount(every), dense))
    return tuple(found)


def _value(amount: _Amount, cell: jax.Array, slots: jax.Array) -> Any:
    if amount[0] == "cell":
        return _at(jnp.asarray(amount[1], np.int32), cell)
    return np.int32(amount[1]) if isinstance(amount[1], int) else sizes.evaluate(amount[1], slots[:, 1:].T, jnp)


def _at(column: jax.Array, items: jax.Array) -> jax.Array:
    """A scalar stands for a column of equal values."""
    return column.at[items].get(mode="clip", wrap_negative_indices=False) if np.ndim(column) else column


def _stretch(slab: jax.Array, start: jax.Array, length: int) -> jax.Array:
    """A slice that may overhang the slab's end, where a dynamic slice would move back."""
    within = lax.min(start, np.int32(len(slab) - length))
    found = lax.dynamic_slice(slab, [within], [length], allow_negative_indices=False)
    twice = fenced(lax.broadcast(found, (2,))).ravel()
    return lax.dynamic_slice(twice, [start - within], [length], allow_negative_indices=False)


class _Pack(NamedTuple):
    """Each array has an entry for each of a pack's items."""

    slots: jax.Array
    cell: jax.Array
    bases: list[jax.Array]  # By leaf, where each record begins, and where one more would.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Records:
    slabs: list[Slabs]  # Of the inputs.
    starts: list[jax.Array]  # For each of `_leaves`, where the next item's record begins.
    inputs: tuple[_Place, ...] = dataclasses.field(metadata={"static": True})
    outputs: tuple[_Place, ...] = dataclasses.field(metadata={"static": True})
    current: _Pack | None = None
    consecutive: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def _leaves(self) -> tuple[_Place, ...]:
        return *self.inputs, *self.outputs

    @property
    def _pack(self) -> _Pack:
        assert self.current is not None
        return self.current

    def lengths(self, cell: jax.Array, slots: jax.Array) -> dict[_Amount, jax.Array]:
        """Those of records that differ from item to item."""
        varying = dict.fromkeys(place.length for place in self._leaves if not isinstance(place.length[1], int))
        return {length: _value(length, cell, slots) for length in varying}

    def of_pack(self, cell: jax.Array, slots: jax.Array, offsets: dict[_Amount, jax.Array]) -> "_Records":
        """`offsets` has, for each of `lengths`, the sum over the earlier items."""
        places = lax.iota(np.int32, len(cell))
        bases = [
            start + (offsets[place.length] if place.length in offsets else _value(place.length, cell, slots) * places)
            for place, start in zip(self._leaves, self.starts)
        ]
        return dataclasses.replace(self, current=_Pack(slots, cell, bases))

    def picked(self, items: jax.Array) -> "_Records":
        """For a pack of just these among the items."""
        pack = jax.tree.map(lambda column: _at(column, items), self._pack)
        return dataclasses.replace(self, current=pack, consecutive=False)

    def after(self, count: jax.Array) -> "_Records":
        return _Records(self.slabs, [_at(base, count) for base in self._pack.bases], self.inputs, self.outputs)

    def moved(self, starts: Sequence[Starts]) -> list[Starts]:
        """`starts` of the input sets and then the output sets, moved on to the next item's records."""
        moved = [dict(one) for one in starts]
        sets = [*(place.set for place in self.inputs), *(len(self.slabs) + place.set for place in self.outputs)]
        for number, place, start in zip(sets, self._leaves, self.starts):
            moved[number][place.slab] = start
        return moved

    def _addresses(self, number: int, items: jax.Array, coordinates: Sequence[jax.Array], shape: Shape) -> jax.Array:
        """Where windows of a leaf begin, in an array of `shape` whose first axis goes with `items`."""
        place = self._leaves[number]

        def each(amount: _Amount) -> jax.Array:
            column = _at(_value(amount, self._pack.cell, self._pack.slots), items)
            return lax.broadcast_in_dim(column, shape, (0,) * np.ndim(column))

        address = lax.broadcast_in_dim(_at(self._pack.bases[number], items), shape, (0,)) + each(place.start)
        for coordinate, stride in zip(coordinates, place.strides):
            address += coordinate * each(stride)
        return address

    def _of_rows(self, number: int, block: Block) -> jax.Array:
        place = self._leaves[number]
        outer = place.leaf.dims[: len(place.strides)]
        shape = (block.rows, *(dim for dim in outer if isinstance(dim, int)))
        sides = [dim for dim in outer if not isinstance(dim, int)]
        fixed = (lax.broadcasted_iota(np.int32, shape, axis) for axis in range(1, len(shape)))
        if place.dense and outer[len(outer) - len(sides) :] == tuple(sides):  # Then pixels lie in the order of rows.
            places = [*[np.int32(0)] * (len(sides) - 1), block.position]
        else:
            places = block.coordinates(sides)
        ragged = (block.along(one, shape) for one in places)
        coordinates = [next(fixed if isinstance(dim, int) else ragged) for dim in outer]
        return self._addresses(number, block.item, coordinates, shape)

    def _of_items(self, number: int, items: jax.Array, outer: Shape) -> tuple[jax.Array, list[jax.Array]]:
        shape = (len(items), *outer)
        coordinates = [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(1, len(shape))]
        return self._addresses(number, items, coordinates, shape), coordinates

    def _read(self, position: int, addresses: jax.Array) -> jax.Array:
        place = self.inputs[position]
        numbers = lax.GatherDimensionNumbers((addresses.ndim,), (), (0,))
        slab = self.slabs[place.set][place.slab]
        found = lax.gather(slab, addresses[..., None], numbers, (math.prod(place.window),), mode="clip")
        found = lax.reshape(found, (*addresses.shape, *place.window))
        return compat.wrap_keys(found, place.leaf.dtype) if is_key(place.leaf.dtype) else found

    def _write(
        self, slabs: list[Slabs], position: int, addresses: jax.Array, kept: jax.Array, values: jax.Array
    ) -> list[Slabs]:
        place = self.outputs[position]
        values = stored_data(values)
        index = jnp.where(kept, addresses, -1).reshape(-1, 1)
        updates = values.reshape(addresses.size, -1)
        slabs = [dict(one) for one in slabs]
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        slabs[place.set][place.slab] = lax.scatter(slabs[place.set][place.slab], index, updates, numbers, mode="drop")
        return slabs

    def read_rows(self, position: int, block: Block) -> jax.Array:
        """A leaf, for a block. If it has several ragged axes, its rows are pixels."""
        place = self.inputs[position]
        dims = place.leaf.stored.dims
        rows_first = place.strides and not any(isinstance(dim, int) for dim in dims[: len(place.strides)])
        if self.consecutive and rows_first and place.length == ("size", functools.reduce(sizes.mul, dims, 1)):
            # Its rows lie end to end, so that the address needs no look-up.
            width = math.prod(place.window)
            slab = self.slabs[place.set][place.slab]
            start = self.starts[position] + (block.first - block.pack.starts[block.domain][0]) * np.int32(width)
            if width <= _NARROW and block.rows * width <= len(slab) and not is_key(place.leaf.dtype):
                return lax.reshape(_stretch(slab, start, block.rows * width), (block.rows, *place.window))
            return self._read(position, start + lax.iota(np.int32, block.rows) * np.int32(width))
        return self._read(position, self._of_rows(position, block))

    def write_rows(self, slabs: list[Slabs], position: int, block: Block, values: jax.Array) -> list[Slabs]:
        addresses = self._of_rows(len(self.inputs) + position, block)
        return self._write(slabs, position, addresses, block.along(block.live, addresses.shape), values)

    def read_item(self, position: int, item: jax.Array, bucket: Shape) -> jax.Array:
        """A leaf at a bucket's shape, with anything in its padding."""
        place = self.inputs[position]
        addresses, _ = self._of_items(position, item[None], place.leaf.padded(bucket)[: len(place.strides)])
        return self._read(position, addresses)[0]

    def write_items(
        self, slabs: list[Slabs], position: int, items: jax.Array, real: jax.Array | None, values: jax.Array
    ) -> list[Slabs]:
        """Only the real elements are written, so the slabs' padding stays zero."""
        place = self.outputs[position]
        outer = values.shape[1 : 1 + len(place.strides)]
        addresses, coordinates = self._of_items(len(self.inputs) + position, items, outer)
        lengths = _at(self._pack.slots, items)[:, 1:].T
        shape = addresses.shape
        kept = lax.full(shape, True, np.bool_) if real is None else lax.broadcast_in_dim(real, shape, (0,))
        for coordinate, dim in zip(coordinates, place.leaf.dims):
            if not isinstance(dim, int):
                kept &= coordinate < lax.broadcast_in_dim(sizes.evaluate(dim, lengths, jnp), shape, (0,))
        return self._write(slabs, position, addresses, kept, values)


def records_at(
    slabs: list[Slabs],
    starts: Sequence[Starts],
    inputs: Sequence[tuple[Leaf, ...]],
    outputs: Sequence[tuple[Leaf, ...]],
    buckets: Sequence[Shape],
    dense: bool,
) -> _Records:
    """For cells with these `buckets`, whose records begin at `starts`. Only inputs can be `dense`."""
    read, written = _places(inputs, buckets, dense), _places(outputs, buckets, False)
    at = [starts[p.set][p.slab] for p in read] + [starts[len(slabs) + p.set][p.slab] for p in written]
    return _Records(slabs, [jnp.asarray(start, np.int32) for start in at], read, written)
