"""Many small arrays held as one, and items held as a column of those for each leaf."""

import dataclasses
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.leaves import check_fits, is_key, static_numbers
from raggedshard._jax import compat
from raggedshard._jax.types import Array, PyTreeDef

_FEWEST = 32
# Beyond these, a second copy costs more than a Python call per array.
_MOST_BYTES = 2**24
_MOST_BYTES_EACH = 2**12


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def rows_of(offsets: np.ndarray, index: np.ndarray) -> tuple[slice | np.ndarray, np.ndarray]:
    """The rows of those items, as a slice if they follow one another, and the items' offsets among them."""
    starts = offsets[index]
    stops = offsets[1:][index]
    if len(index) > 1 and starts[1] == stops[0] and (starts[1:] == stops[:-1]).all():
        return slice(int(starts[0]), int(stops[-1])), np.append(starts, stops[-1]) - starts[0]
    lengths = stops - starts
    taken = offsets_of(lengths)
    return (starts - taken[:-1]).repeat(lengths) + np.arange(taken[-1]), taken


@dataclasses.dataclass(frozen=True, eq=False)
class Joined(Sequence[Array]):
    """The arrays `rows[offsets[i] : offsets[i + 1]]`."""

    rows: Array
    offsets: np.ndarray
    single: bool = False  # Whether each is one row, without that axis.

    @classmethod
    def of_rows(cls, rows: Array) -> "Joined":
        return cls(rows, np.arange(len(rows) + 1), True)

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Joined | None":
        """`None` unless they are many, small, and differ in nothing but length. NumPy checks that as it copies."""
        if len(arrays) < _FEWEST:
            return None
        try:
            lengths = struct.pack(f"{len(arrays)}q", *map(len, arrays))  # Faster than `np.fromiter`.
            offsets = offsets_of(np.frombuffer(lengths, np.int64))
            row = arrays[0].shape[1:]
            dtype = arrays[0].dtype
            if offsets[-1] * dtype.itemsize * math.prod(row) > min(_MOST_BYTES, _MOST_BYTES_EACH * len(arrays)):
                return None
            return cls(np.concatenate(arrays, out=np.empty((offsets[-1], *row), dtype), casting="no"), offsets)
        except (TypeError, ValueError):
            return None

    @property
    def shapes(self) -> np.ndarray:
        if self.single:
            return np.broadcast_to(np.array(self.rows.shape[1:], np.int64), (len(self), self.rows.ndim - 1))
        shapes = np.empty((self.rows.ndim, len(self)), np.int64).T
        np.subtract(self.offsets[1:], self.offsets[:-1], out=shapes[:, 0])
        shapes[:, 1:] = self.rows.shape[1:]
        return shapes

    @property
    def width(self) -> int:
        """The elements of a row."""
        return math.prod(self.rows.shape[1:])

    @property
    def flat(self) -> np.ndarray:
        return np.ravel(self.rows[self.offsets[0] : self.offsets[-1]])

    def on_host(self) -> "Joined":
        """Without the rows that belong to no array."""
        first = int(self.offsets[0])
        rows = np.asarray(self.rows)[first : self.offsets[-1]]
        return Joined(rows, self.offsets - first if first else self.offsets, self.single)

    def converted(self, dtype: np.dtype) -> "Joined":
        """Raises if an integer would change."""
        if self.rows.dtype == dtype:
            return self
        check_fits(self.rows, dtype, str)
        return Joined(self.rows.astype(dtype), self.offsets, self.single)

    def take(self, index: np.ndarray) -> Sequence[Array]:
        if self.rows.size * self.rows.dtype.itemsize > _MOST_BYTES_EACH * len(self):
            return [self[position] for position in index.tolist()]
        rows, offsets = rows_of(self.offsets, index)
        return Joined(self.rows[rows] if isinstance(rows, slice) else self.rows.take(rows, 0), offsets, self.single)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        if self.single:
            return (self.rows[row, ...] for row in self.offsets[:-1].tolist())
        return (self.rows[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> "Joined": ...
    def __getitem__(self, index: int | slice) -> "Array | Joined":
        """One array, or consecutive ones."""
        at = range(len(self))[index]
        if isinstance(at, range):
            return Joined(self.rows, self.offsets[at.start : at.stop + 1], self.single)
        return self.rows[self.offsets[at], ...] if self.single else self.rows[self.offsets[at] : self.offsets[at + 1]]


@dataclasses.dataclass(frozen=True, eq=False)
class Columns(Sequence[Any]):
    """Items of one tree structure, with at least one leaf."""

    treedef: PyTreeDef
    columns: Sequence[Sequence[object]]

    @property
    def is_nested(self) -> bool:
        """Whether a leaf stands for a list, so that the real items differ in structure."""
        return any(isinstance(column, Lists) for column in self.columns)

    def part(self, start: int, stop: int) -> "Columns":
        return Columns(self.treedef, [column[start:stop] for column in self.columns])

    def __len__(self) -> int:
        return len(self.columns[0])

    def __iter__(self) -> Iterator[object]:
        return map(self.treedef.unflatten, zip(*self.columns))

    def __getitem__(self, index: int | slice) -> Any:
        return self.treedef.unflatten([column[index] for column in self.columns])


@dataclasses.dataclass(frozen=True, eq=False)
class Lists(Sequence[list[object]]):
    """The Python lists of `elements[offsets[i] : offsets[i + 1]]`. As a column, it makes each list one leaf."""

    elements: Columns  # Its columns are `Joined`, or again `Lists`.
    offsets: np.ndarray  # From 0 to the number of elements.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[list[object]]:
        elements = iter(self.elements)
        return (list(itertools.islice(elements, length)) for length in np.diff(self.offsets).tolist())

    @overload
    def __getitem__(self, index: int) -> list[object]: ...
    @overload
    def __getitem__(self, index: slice) -> "Lists": ...
    def __getitem__(self, index: int | slice) -> "list[object] | Lists":
        """One list, or consecutive ones."""
        at = range(len(self))[index]
        if isinstance(at, range):
            offsets = self.offsets[at.start : at.start + len(at) + 1]
            return Lists(self.elements.part(offsets.item(0), offsets.item(-1)), offsets - offsets[0])
        return list(self.elements.part(self.offsets.item(at), self.offsets.item(at + 1)))


def expanded(items: Columns) -> list[object]:
    """As `list(items)`, but JAX arrays are cut all at once. A slice for each would compile for each."""
    return list(_apart(items))


def _apart(items: Columns) -> Columns:
    def apart(column: Sequence[object]) -> Sequence[object]:
        if isinstance(column, Lists):
            return Lists(_apart(column.elements), column.offsets)
        if not (isinstance(column, Joined) and isinstance(column.rows, jax.Array) and len(column)):
            return column
        rows = column.rows
        if not (isinstance(rows, compat.Tracer) or is_key(rows.dtype) or rows.weak_type):
            with compat.eagerly():
                return jax.device_put(list(column.on_host()))
        if column.single:
            return jnp.unstack(rows[column.offsets[0] : column.offsets[-1]])
        return jnp.split(rows, column.offsets.tolist())[1:-1]

    return Columns(items.treedef, list(map(apart, items.columns)))


def columns_in(items: Sequence[object]) -> Columns | None:
    """`None` unless the items have one structure."""
    if isinstance(items, Columns):
        return items
    flatten = jax.tree_util.default_registry.flatten
    leaves, whole = flatten(tuple(items))
    first = flatten(items[0] if items else None)[1]
    if not items or static_numbers(first) or whole != jax.tree_util.treedef_tuple([first] * len(items)):
        return None
    return Columns(first, [leaves[leaf :: first.num_leaves] for leaf in range(first.num_leaves)])


def zipped(lists: Sequence[Sequence[object]]) -> Sequence[object]:
    """The items of several mapped arguments, each as the tuple of theirs."""
    if len(lists) == 1:
        return lists[0]
    if any(isinstance(items, Columns) for items in lists):
        parts = [part for part in map(columns_in, lists) if part is not None]
        if len(parts) == len(lists):
            treedef = jax.tree_util.treedef_tuple([part.treedef for part in parts])
            return Columns(treedef, [column for part in parts for column in part.columns])
    return list(zip(*lists))
