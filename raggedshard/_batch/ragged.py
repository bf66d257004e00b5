"""`Ragged`: items that lie end to end, as values with offsets."""

import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from raggedshard._batch.joined import Columns, Joined, Lists, rows_of
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import locate, paths_of
from raggedshard._jax import compat
from raggedshard._jax.types import Array

_LEAF = jax.tree.structure(0)


class _Offsets:
    """The static part of a `Ragged`. Nobody else can write to its array."""

    def __init__(self, array: np.ndarray) -> None:
        array.setflags(write=False)
        self.array = array

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.array.tobytes())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Offsets) and np.array_equal(self.array, other.array))

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return _Offsets, (self.array,)  # Another process hashes bytes otherwise.


@jax.tree_util.register_pytree_with_keys_class
class Ragged(Sequence[Any]):
    """The items `values[offsets[i]:offsets[i + 1]]`. It is taken wherever a list is, with no Python work per item.

    >>> lists = rs.Ragged(np.arange(6), [0, 2, 2, 6])
    >>> len(lists), lists[2]
    (3, array([2, 3, 4, 5]))
    >>> rs.map(jnp.sum, out="stack")(lists)
    Array([ 1,  0, 14], dtype=int32)

    It is a pytree whose leaves are the values, so `jax.grad` and `jax.tree.map` give one with the same offsets.

    If the values are or hold a `Ragged`, an item is a Python list, with an element for each of its rows.

    >>> rs.Ragged(lists, [0, 2, 3])[0]
    [array([0, 1]), array([], dtype=int64)]

    Args:
        values: An array, a `Ragged` or a pytree of those, whose rows the items share out. They are not copied, and may
            be traced.
        offsets: Integers that never fall, one more than there are items. They cannot be traced.
    """

    __module__ = "raggedshard"

    def __init__(self, values: object, offsets: ArrayLike) -> None:
        self._offsets = _Offsets(_checked_offsets(offsets))
        self._values = jax.tree.map(_as_array, values)
        _check_values(self)

    @property
    def values(self) -> Any:
        """The rows of all items, end to end."""
        return self._values

    @property
    def offsets(self) -> np.ndarray:
        """The row at which each item starts, and then the end of the last."""
        return self._offsets.array

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[Hashable, object]], _Offsets]:
        return ((jax.tree_util.GetAttrKey("values"), self._values),), self._offsets

    @classmethod
    def tree_unflatten(cls, offsets: _Offsets, children: tuple[object]) -> "Ragged":
        ragged = object.__new__(cls)
        ragged._offsets = offsets
        (ragged._values,) = children
        return ragged

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return iter(columns_of(self))

    def __getitem__(self, index: Any) -> Any:
        """An item; or, for a slice, an array of positions or a mask, a `Ragged` of those."""
        if isinstance(index, slice) and (span := range(len(self))[index]).step == 1:
            return Ragged(self._values, self.offsets[span.start : span.start + len(span) + 1])
        if isinstance(index, slice) or np.ndim(index):
            rows, offsets = rows_of(self.offsets, np.arange(len(self))[index])
            return Ragged(jax.tree.map(lambda leaf: leaf[rows], self._values, is_leaf=is_ragged), offsets)
        if not -len(self) <= (position := operator.index(index)) < len(self):
            raise IndexError(f"There is no item {position} among {len(self)}.")
        return _cut(self._values, self.offsets[position % len(self) :][:2])[0]

    def __repr__(self) -> str:
        return f"<Ragged: {len(self):,} items of {_spelled(self)}, {self.offsets[-1] - self.offsets[0]:,} rows>"


def is_ragged(node: object) -> bool:
    return isinstance(node, Ragged)


def _spelled(ragged: Ragged) -> str:
    """The type of an item."""
    parts = jax.tree.leaves(ragged.values, is_leaf=is_ragged)
    is_nested = any(map(is_ragged, parts))

    def spell(part: Array | Ragged) -> str:
        if isinstance(part, Ragged):
            return _spelled(part)
        if not getattr(part, "shape", ()):
            return repr(part)
        sizes = part.shape[1:] if is_nested else ("n", *part.shape[1:])
        return f"{part.dtype}[{', '.join(map(str, sizes))}]"

    kinds = ", ".join(map(spell, parts))
    return f"list[{kinds}]" if is_nested else kinds


def _as_array(leaf: Any) -> Any:
    """Arrow and pandas would turn a null into NaN."""
    if not hasattr(leaf, "__array__") or isinstance(leaf, (np.ndarray, jax.Array)):
        return leaf
    is_nullable = hasattr(leaf, "isna") and not isinstance(getattr(leaf, "dtype", np.dtype(float)), np.dtype)
    try:
        if getattr(leaf, "null_count", 0) or (is_nullable and leaf.isna().any()):
            raise ValueError("some are null")
        is_chunked = hasattr(leaf, "num_chunks")  # Chunks of an extension type, such as bool8, give its storage.
        return np.asarray(leaf.combine_chunks() if is_chunked and hasattr(leaf.type, "storage_type") else leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RaggedError(
            f"The values of a Ragged cannot become a NumPy array ({error}). Fill any nulls, and convert them yourself."
        ) from error


def _checked_offsets(given: ArrayLike) -> np.ndarray:
    if any(isinstance(leaf, compat.Tracer) for leaf in (given if isinstance(given, (list, tuple)) else [given])):
        raise RaggedError(
            "The offsets of a Ragged are traced, but they decide the items' shapes. Build the Ragged outside the "
            "transformation and pass it in; for other offsets in each call of one jitted function, pass rs.pack(it)."
        )
    offsets = np.asarray(given)
    if offsets.ndim != 1 or not offsets.size or offsets.dtype.kind not in "iu" or np.ma.is_masked(given):
        raise RaggedError(
            f"The offsets of a Ragged are {offsets.dtype}{list(offsets.shape)}. Pass a row of integers with no nulls, "
            "one more than there are items: from lengths, np.cumsum([0, *lengths])."
        )
    if offsets[0] < 0:
        raise RaggedError(f"Item 0 starts at offset {offsets[0]}, which is negative. Count from the values' start.")
    if (falls := offsets[1:] < offsets[:-1]).any():
        item = int(falls.argmax())
        what = "fall or be negative" if offsets[item + 1] < 0 else "fall"
        raise RaggedError(
            f"Item {item} starts at offset {offsets[item]} and ends at {offsets[item + 1]}, but offsets "
            f"cannot {what}. If these are lengths, pass np.cumsum([0, *lengths])."
        )
    return (np.minimum(offsets, 2**63 - 1) if offsets.dtype == np.uint64 else offsets).astype(np.int64)


def _check_values(ragged: Ragged) -> None:
    parts, treedef = jax.tree.flatten(ragged.values, is_leaf=is_ragged)
    offsets = ragged.offsets
    if not parts:
        raise RaggedError(f"The values of a Ragged are {ragged.values!r}. Pass an array, or a pytree of arrays.")
    for number, part in enumerate(parts):
        if isinstance(part, Ragged):
            try:
                _check_values(part)
            except RaggedError as error:
                owner = locate("In a Ragged, the value", paths_of(treedef)[number])
                raise RaggedError(f"{owner} is a Ragged with a fault. {error}") from None
        elif not isinstance(part, (np.ndarray, jax.Array)) or not part.ndim:
            raise RaggedError(
                f"{locate('In a Ragged, the value', paths_of(treedef)[number])} is a {type(part).__name__} with no "
                "rows. Pass an array, or a pytree of arrays; convert a list of numbers with np.asarray."
            )
        if offsets[-1] > len(part):
            item = min(int(offsets[1:].searchsorted(len(part), "right")), len(offsets) - 2)
            owner = locate(f"Item {item}" if len(ragged) else "The Ragged", paths_of(treedef)[number])
            if isinstance(part, Ragged):
                raise RaggedError(
                    f"{owner} ends at offset {offsets[item + 1]}, past the {len(part)} items of the inner Ragged. "
                    "The outer offsets count those items, and not the rows of their values."
                )
            raise RaggedError(
                f"{owner} ends at offset {offsets[item + 1]}, past the {len(part)} rows of the values. "
                "Pass all the values, and offsets that count their rows."
            )
        if len(part) != len(parts[0]):
            first, other = paths_of(treedef)[0], paths_of(treedef)[number]
            raise RaggedError(
                f"In a Ragged, leaf {first} has {len(parts[0])} rows and leaf {other} has {len(part)}, but they share "
                "their offsets. Give each a Ragged of its own, and pass those as separate arguments."
            )


def columns_of(ragged: Ragged) -> Columns:
    """Checks the values, which a pytree operation may have replaced."""
    _check_values(ragged)
    return _cut(ragged.values, ragged.offsets)


def _cut(values: object, offsets: np.ndarray) -> Columns:
    """The items between those offsets."""
    parts, treedef = jax.tree.flatten(values, is_leaf=is_ragged)
    if not any(map(is_ragged, parts)):
        return Columns(treedef, [Joined(rows, offsets) for rows in parts])
    first = offsets.item(0)
    return Columns(_LEAF, [Lists(columns_by_row(values, first, offsets.item(-1)), offsets - first)])


def columns_by_row(values: object, start: int, stop: int) -> Columns:
    """An item for each of those rows of a pytree of arrays and `Ragged`s."""

    def columns(part: Array | Ragged) -> object:
        if not isinstance(part, Ragged):
            return Joined(part, np.arange(start, stop + 1), True)
        inner = _cut(part.values, part.offsets[start : stop + 1])
        return inner.treedef.unflatten(inner.columns)

    found, treedef = jax.tree.flatten(jax.tree.map(columns, values, is_leaf=is_ragged))
    return Columns(treedef, found)
