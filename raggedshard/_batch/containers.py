"""The containers in which people hold items. No library is imported here that the caller has not imported."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch.joined import Columns, Joined, offsets_of
from raggedshard._batch.ragged import Ragged, columns_by_row, columns_of, is_ragged
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_array, is_key, jax_dtype, locate
from raggedshard._interop.sources.source_items import comes_from
from raggedshard._jax import compat

_ARROW = ("Array", "ChunkedArray", "Table", "RecordBatch")


def _is(value: object, library: str, *names: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, name, ()) for name in names))


def adopt(items: Any, what: str) -> Any:
    """Another library's container as a sequence that is indexed by position, and anything else as it is."""
    if isinstance(items, (list, tuple)):
        return items
    if _is(items, "pandas", "DataFrame"):
        raise RaggedError(
            f"{what} is a DataFrame, which gives columns and no rows. Pass pyarrow.table(it), or a column."
        )
    if _is(items, "pandas", "Series"):
        items = _from_pandas(items, what)
    if _is(items, "pyarrow", *_ARROW):
        return _read(_arrow_level, _whole(items), what)
    if _is(items, "awkward", "Array"):
        return _read(_awkward_level, items.layout, what)
    if isinstance(items, np.ndarray) and items.dtype == object and items.ndim == 1:
        return _from_objects(items, what)
    return items


def as_list(items: object, what: str) -> Sequence[object]:
    """The items of a container. Those of an array are its rows."""
    items = adopt(items, what)
    if isinstance(items, (list, tuple, Columns)):
        return items
    if isinstance(items, Ragged):
        _check_own(jax.tree.leaves(items), what)
        return columns_of(items)
    if isinstance(items, (np.ndarray, jax.Array)) and items.ndim > 0:
        if isinstance(items, np.ndarray):
            jax_dtype(items.dtype, lambda: what)
            return list(items)
        _check_own([items], what)
        if isinstance(items, compat.Tracer) or not isinstance(items.dtype, np.dtype) or items.weak_type:
            return list(items)
        return jax.device_put(list(np.asarray(items)))
    if comes_from(items, "datasets") and not isinstance(items, dict) and known_length(items) is not None:
        from raggedshard._interop.sources.hugging_face import items_of  # It imports Arrow.

        rows = items_of(items)
        return [rows[position] for position in range(len(rows))]
    if isinstance(items, jax.Array) and is_key(items.dtype):
        raise RaggedError(f"{what} is one random key. For a key for each item, pass rs.PerItem(key).")
    rank = " of rank 0" if is_array(items) else ""
    raise RaggedError(
        f"{what} is a {type(items).__name__}{rank}, not a list of items. Pass a list, "
        "a tuple, an array of rows, a Ragged or a Batch; use in_axes=None for an argument that all items share, "
        "and rs.tree_map for the leaves of a tree."
    )


def as_lists(containers: dict[str, object]) -> list[Sequence[object]]:
    """As `as_list`, by name. An array of rows stays whole beside items in columns, or if all are on devices."""
    found = {what: adopt(items, what) for what, items in containers.items()}
    if any(isinstance(items, (Ragged, Columns)) for items in found.values()) or all(map(_is_resident, found.values())):
        for what, items in found.items():
            if isinstance(items, (np.ndarray, jax.Array)) and items.ndim > 0:
                _check_own([items], what)
                found[what] = Columns(jax.tree.structure(0), [Joined.of_rows(items)])
    return [as_list(items, what) for what, items in found.items()]


def _is_resident(items: object) -> bool:
    is_concrete = isinstance(items, jax.Array) and not isinstance(items, compat.Tracer)
    return is_concrete and isinstance(getattr(items, "dtype", None), np.dtype)


def is_columnar(items: Any) -> bool:
    """Whether the items of a user's container lie end to end."""
    if isinstance(items, (list, tuple)):
        return False
    if isinstance(items, Columns):
        return all(isinstance(column, Joined) for column in items.columns)
    if _is(items, "pandas", "Series"):
        return hasattr(items.dtype, "pyarrow_dtype")
    return isinstance(items, Ragged) or _is(items, "pyarrow", *_ARROW) or _is(items, "awkward", "Array")


def is_nested_container(items: Any) -> bool:
    """Whether a user's container has lists in lists, going by its type alone."""
    if isinstance(items, Ragged):
        return any(map(is_ragged, jax.tree.leaves(items.values, is_ragged)))
    if isinstance(items, Columns) or not is_columnar(items):
        return False
    if _is(items, "awkward", "Array"):
        return items.layout.minmax_depth[1] > 2
    if _is(items, "pandas", "Series"):
        return _list_depth(items.dtype.pyarrow_dtype) > 1
    return max(map(_list_depth, items.schema.types if hasattr(items, "schema") else [items.type]), default=0) > 1


def _list_depth(kind: Any) -> int:
    """Of an Arrow type."""
    inner = (_list_depth(kind.field(number).type) for number in range(kind.num_fields))
    return (hasattr(kind, "value_field") and not hasattr(kind, "list_size")) + max(inner, default=0)


def known_length(source: Any) -> int | None:
    """`None` for a source that has none, or is endless."""
    with contextlib.suppress(TypeError, OverflowError, NotImplementedError):
        return len(source)
    return None


def _check_own(arrays: Sequence[object], what: str) -> None:
    if any(
        isinstance(x, jax.Array) and not isinstance(x, compat.Tracer) and not x.is_fully_addressable for x in arrays
    ):
        raise RaggedError(f"{what} spans several processes, but each maps its own items. Pass this one's rows.")


def _owner(what: str, item: int, path: str = "") -> str:
    return locate(f"{what}: item {item}", path)


def _null(owner: str, verb: str) -> RaggedError:
    return RaggedError(
        f"{owner} {verb} null, which JAX cannot hold. Drop the nulls or fill them, a missing list with an empty one."
    )


def _from_objects(array: np.ndarray, what: str) -> list[object]:
    """Among arrays, pandas marks a missing one with NaN."""
    items = array.tolist()
    kinds = set(map(type, items))
    if type(None) in kinds or (len(kinds) > 1 and any(issubclass(kind, float) for kind in kinds)):
        has_arrays = any(np.ndim(item) for item in dict(zip(map(type, items), items)).values() if is_array(item))
        for index, item in enumerate(items):
            if item is None or (has_arrays and isinstance(item, float) and np.isnan(item)):
                raise _null(_owner(what, index), "is")
    return items


def _from_pandas(series: Any, what: str) -> object:
    if is_columnar(series):
        return sys.modules["pyarrow"].array(series)
    if not (isinstance(series.dtype, np.dtype) and series.dtype.kind in "fc") and (missing := series.isna()).any():
        raise _null(_owner(what, int(missing.to_numpy().argmax())), "is")
    return series.to_numpy()


class _Fields(NamedTuple):
    names: Sequence[str] | None  # A tuple's have none.
    arrays: Sequence[object]


class _Level(NamedTuple):
    """What the entries of a nested array are. One field is set, or none if they are of a type that JAX lacks."""

    nulls: np.ndarray | None = None
    numbers: np.ndarray | None = None
    fields: _Fields | None = None
    lists: tuple[np.ndarray, object, int | None] | None = None  # Offsets from 0, the entries, and any fixed size.
    name: str = ""


def _whole(array: Any) -> Any:
    """One chunk."""
    arrow = sys.modules["pyarrow"]
    array = array.to_struct_array() if isinstance(array, (arrow.Table, arrow.RecordBatch)) else array
    if not isinstance(array, arrow.ChunkedArray):
        return array
    if array.num_chunks > 1 and arrow.types.is_list(array.type):  # Together they may outgrow 32-bit offsets.
        array = array.cast(arrow.large_list(array.type.value_field))
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _arrow_level(array: Any) -> _Level:
    arrow = sys.modules["pyarrow"]
    kind = array.type
    if isinstance(array, arrow.DictionaryArray):
        return _arrow_level(array.dictionary_decode())
    if array.null_count and not arrow.types.is_floating(kind):  # A missing float becomes NaN.
        return _Level(nulls=array.is_null().to_numpy(zero_copy_only=False))
    if isinstance(array, arrow.FixedShapeTensorArray):
        flat = np.asarray(_rows(_arrow_level, array.storage, lambda row: f"Tensor {row}"))
        rows = flat.reshape(len(array), *kind.shape)
        return _Level(numbers=rows.transpose(0, *(1 + axis for axis in kind.permutation or range(len(kind.shape)))))
    if _is(array, "pyarrow", "Bool8Array"):
        return _Level(numbers=array.storage.to_numpy() != 0)
    if isinstance(array, arrow.ExtensionArray):
        return _arrow_level(array.storage)
    if arrow.types.is_struct(kind):
        return _Level(fields=_Fields([field.name for field in kind], array.flatten()))
    if hasattr(array, "value_lengths") and not arrow.types.is_map(kind):
        if type(array) in (arrow.ListArray, arrow.LargeListArray) and len(array):
            given = array.offsets.to_numpy()
            offsets = given - given[0]
        else:
            offsets = offsets_of(array.value_lengths().to_numpy())
        return _Level(lists=(offsets, array.flatten(), getattr(kind, "list_size", None)))
    if arrow.types.is_null(kind):  # The type that is inferred where all lists are empty.
        return _Level(numbers=np.zeros(0, np.float32))
    if arrow.types.is_integer(kind) or arrow.types.is_floating(kind) or arrow.types.is_boolean(kind):
        return _Level(numbers=array.to_numpy(zero_copy_only=False))
    return _Level(name=str(kind))


def _awkward_level(layout: Any) -> _Level:
    if layout.is_option and (nulls := np.asarray(layout.mask_as_bool(valid_when=False))).any():
        present = _awkward_level(layout.project()).numbers
        if present is None or present.ndim > 1 or present.dtype.kind != "f" or layout.content.is_unknown:
            return _Level(nulls=nulls)
        numbers = np.full(len(nulls), np.nan, present.dtype)
        numbers[~nulls] = present
        return _Level(numbers=numbers)
    if layout.is_option or layout.is_indexed:
        return _awkward_level(layout.project())
    if layout.is_record:
        fields = [layout.content(number) for number in range(len(layout.fields))]
        return _Level(fields=_Fields(None if layout.is_tuple else layout.fields, fields))
    if layout.is_list and layout.parameter("__array__") not in ("string", "bytestring"):
        lists = layout.to_ListOffsetArray64(True)
        offsets = np.array(lists.offsets.data, np.int64)
        return _Level(lists=(offsets, lists.content[: offsets[-1]], layout.size if layout.is_regular else None))
    if layout.is_unknown:
        return _Level(numbers=np.zeros(0, np.float32))
    return _Level(numbers=np.asarray(layout.data)) if layout.is_numpy else _Level(name=str(layout.form.type))


class _UnevenError(Exception):
    """Inner lists differ in size, so they are no axis of an array."""


_Reader = Callable[[Any], _Level]
_Where = Callable[..., str]  # From an entry's position, and its path within the entry, to the start of a message.


def _read(reader: _Reader, array: object, what: str) -> Ragged | np.ndarray | Columns:
    """Lists as a `Ragged`, numbers as an array of rows, and records of either as `Columns`."""
    found = _items(reader, array, functools.partial(_owner, what), "is")
    if isinstance(found, (Ragged, np.ndarray)):
        return found
    parts = jax.tree.leaves(found, is_leaf=is_ragged)
    if not parts:
        raise RaggedError(f"{what} has records with no fields. Select at least one.")
    return columns_by_row(found, 0, len(parts[0]))


def _by_field(
    read: Callable[[_Reader, object, _Where], object],
    reader: _Reader,
    fields: _Fields,
    where: _Where,
) -> object:
    def field(key: str | int, array: object) -> object:
        return read(reader, array, lambda row, path="": where(row, f"[{key!r}]{path}"))

    names, arrays = fields
    if names is None:
        return tuple(field(number, array) for number, array in enumerate(arrays))
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise RaggedError(
                f"{where(0)} has {count} fields named {name!r}, and a dict holds one. Rename or drop some."
            )
    return {name: field(name, array) for name, array in zip(names, arrays)}


def _within(offsets: np.ndarray, where: _Where) -> _Where:
    return lambda row, path="": where(max(0, min(int(offsets.searchsorted(row, "right")), len(offsets) - 1) - 1), path)


def _items(reader: _Reader, array: object, where: _Where, verb: str = "holds a") -> object:
    """A pytree of arrays and `Ragged`s, with a row for each entry. `verb` is for the message about a null."""
    level = reader(array)
    if level.nulls is not None:
        raise _null(where(int(level.nulls.argmax())), verb)
    if level.fields is not None:
        return _by_field(functools.partial(_items, verb=verb), reader, level.fields, where)
    if level.lists is None:
        return _rows(reader, array, where)
    offsets, entries, _ = level.lists
    try:
        values = _rows(reader, entries, _within(offsets, where))
    except _UnevenError:
        values = _items(reader, entries, _within(offsets, where))
    return Ragged(values, offsets)


def _rows(reader: _Reader, array: object, where: _Where) -> object:
    """A pytree of arrays, with a row for each entry."""
    level = reader(array)
    if level.nulls is not None:
        raise _null(where(int(level.nulls.argmax())), "holds a")
    if level.numbers is not None:
        return level.numbers
    if level.fields is not None:
        return _by_field(_rows, reader, level.fields, where)
    if level.lists is None:
        raise RaggedError(f"{where(0)} holds {level.name}, which JAX cannot. Encode it as numbers, or leave it out.")
    offsets, entries, size = level.lists
    lengths = np.diff(offsets)
    size = int(lengths[:1].sum()) if size is None else size
    if (lengths != size).any():
        raise _UnevenError
    rows = _rows(reader, entries, _within(offsets, where))
    return jax.tree.map(lambda leaf: leaf.reshape(len(lengths), size, *leaf.shape[1:]), rows)
