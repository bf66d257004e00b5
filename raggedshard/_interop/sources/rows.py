"""Rows of Python or Arrow values, as items. Numbers become arrays of their column's dtype, and nothing is lost."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import locate
from raggedshard._interop.sources.source_items import Words

Path = tuple[str | int, ...]
ArrowType: TypeAlias = pa.DataType | None  # `None` if it is not known.
_Empty: TypeAlias = np.ndarray | Words | list[object]  # What an empty list becomes.

_NUMBERS = {bool, int, float}
_STRINGS = pa.string(), pa.large_string(), pa.string_view()


def _element(kind: ArrowType) -> ArrowType:
    """The type of a list's elements."""
    return getattr(getattr(kind, "storage_type", kind), "value_type", None)


def _field(kind: ArrowType, name: object) -> ArrowType:
    if kind is None or not pa.types.is_struct(kind) or not isinstance(name, str):
        return None
    return kind.field(name).type if kind.get_field_index(name) >= 0 else None


def _dtype(kind: ArrowType) -> np.dtype | None:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return np.dtype(kind.to_pandas_dtype()) if kind is not None and any(test(kind) for test in tests) else None


def _dense(values: pa.Array) -> np.ndarray | None:
    """An Arrow array as one of NumPy's, if it holds numbers in lists of equal lengths, and no null."""
    shape = [len(values)]
    while len(values) and not values.null_count:
        values = getattr(values, "storage", values)
        if _dtype(values.type) is not None:
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        if not hasattr(values, "value_lengths") or pa.types.is_map(values.type):
            return None
        lengths = np.unique(values.value_lengths().to_numpy())
        if len(lengths) > 1:
            return None
        shape.append(int(lengths[0]))
        values = values.flatten()
    return None


def from_arrow(scalar: pa.Scalar) -> object:
    """As `scalar.as_py()`, but with no Python object for each number of a list."""
    if scalar.is_valid and isinstance(scalar, pa.ExtensionScalar):
        return from_arrow(scalar.value)
    if scalar.is_valid and isinstance(scalar, pa.StructScalar):
        return {name: from_arrow(value) for name, value in scalar.items()}
    dense = _dense(scalar.values) if scalar.is_valid and isinstance(scalar, pa.ListScalar) else None
    return scalar.as_py() if dense is None else dense


def _column(path: Path) -> Path:
    return tuple(0 if isinstance(key, int) else key for key in path)


def _where(position: int, path: Path) -> str:
    return locate(f"Item {position}", "".join(f"[{key!r}]" for key in path))


def _emptied(values: Sequence[object]) -> _Empty | None:
    """What an empty list becomes beside this one, if that tells."""
    for value in values:
        if isinstance(value, (list, tuple)):
            inner = _emptied(value)
            if isinstance(inner, np.ndarray):
                return np.empty((0, len(value), *inner.shape[1:]), inner.dtype)
            if inner is not None:
                return inner
        elif isinstance(value, str):
            return Words.of([])
        elif isinstance(value, (numbers.Number, np.generic, np.ndarray)):
            return np.asarray(value)[None][:0].copy()
        elif value is not None:
            return []
    return None


class Converter:
    """For rows of one Arrow type, or of none.

    An empty list tells neither its dtype nor its inner sizes. It gets those of a filled one at its place in another
    row: in one that the converter was told to `learn` from, or failing that, in one of `others(path)`.
    If there is none, a list of no known type holds floats, as to NumPy, and a row that shows otherwise is refused.
    """

    def __init__(self, kind: ArrowType, others: Callable[[Path], Iterable[object]]) -> None:
        self._kind = kind
        self._others = others
        self._empties: dict[Path, Any] = {}
        self._sought: set[Path] = set()
        self._guessed: dict[Path, int] = {}  # The first item whose list was taken for one of floats.

    def item(self, row: object, position: int) -> object:
        for path, first in self._guessed.items():
            known = self._empties.get(path)
            if isinstance(known, np.ndarray) and (known.dtype.kind != "f" or known.ndim > 1):
                raise RaggedError(
                    f"{_where(position, path)} is in a column of {known.ndim}-D arrays of {known.dtype}. The "
                    f"stream has no features, so its empty lists from item {first} on were given as 1-D arrays of "
                    "floats. State the features with its cast(), or drop the column."
                )
        return self._convert(row, self._kind, (), position)

    def learn(self, value: object, path: Path = ()) -> None:
        """From a row, or from its part at `path`."""
        if isinstance(value, Mapping):
            for name, inner in value.items():
                self.learn(inner, (*path, name))
        elif isinstance(value, np.ndarray) and value.ndim:
            self._empties.setdefault(path, np.empty((0, *value.shape[1:]), value.dtype))
        elif isinstance(value, (list, tuple)):
            empty = None if path in self._empties else _emptied(value)
            if empty is not None:
                self._empties[path] = empty
            for inner in itertools.takewhile(lambda inner: not isinstance(inner, (str, numbers.Number)), value):
                self.learn(inner, (*path, 0))

    def _empty(self, kind: ArrowType, path: Path, position: int) -> _Empty:
        rank = 1
        element = _element(kind)
        while _element(element) is not None:
            rank += 1
            element = _element(element)
        dtype = _dtype(element)
        if isinstance(element, pa.StructType):
            return []
        if element in _STRINGS:
            return Words.of([])
        if (dtype is None or rank > 1) and element != pa.null():  # No list of that type is filled.
            if path not in self._empties and path not in self._sought:
                self._sought.add(path)
                for row in self._others(path):
                    self.learn(row)
                    if path in self._empties:
                        break
            known = self._empties.get(path)
            if known is not None:
                return known if dtype is None else known.astype(dtype)
        if kind is None:
            self._guessed.setdefault(path, position)
        return np.empty((0,) * rank, dtype)

    def _convert(self, value: object, kind: ArrowType, path: Path, position: int) -> Any:
        if isinstance(value, Mapping):
            return {key: self._convert(x, _field(kind, key), (*path, key), position) for key, x in value.items()}
        if isinstance(value, (list, tuple)):
            return self._list(value, kind, path, position) if value else self._empty(kind, _column(path), position)
        if type(value) in _NUMBERS:
            return np.asarray(value, _dtype(kind))[()]
        is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
        # Packing refuses the arrays of dates and decimals by name. As static values, each would be a kind.
        if (is_array and not isinstance(value, (str, bytes))) or type(value).__module__ in ("datetime", "decimal"):
            return np.asarray(value)
        return value

    def _list(self, values: Sequence[object], kind: ArrowType, path: Path, position: int) -> object:
        types = set(map(type, values))
        element = _element(kind)
        if types <= _NUMBERS:
            return np.array(values, _dtype(element))
        dtype = _dtype(element)
        are_floats = float in types if dtype is None else dtype.kind == "f"
        if are_floats and types <= {*_NUMBERS, type(None)}:
            return np.array(values, dtype or float)  # A null becomes NaN.
        if type(None) in types and (dtype is not None or any(issubclass(t, numbers.Number) for t in types)):
            null = next(place for place, value in enumerate(values) if value is None)
            raise RaggedError(
                f"{_where(position, path)} has a null at index {null}, which an array cannot hold. Fill it in or drop "
                "it with the data set's map()."
            )
        parts = [self._convert(value, element, (*path, place), position) for place, value in enumerate(values)]
        if all(part is None or isinstance(part, (str, Words)) for part in parts):
            return Words.of(parts)
        if all(isinstance(part, (np.ndarray, np.number, np.bool_)) and part.shape == parts[0].shape for part in parts):
            return np.stack(parts)
        return parts
