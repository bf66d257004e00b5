"""Read a list of pytrees: check their leaves, and group them by kind."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import jax
import numpy as np

from raggedshard._batch.arrays import Arrays, Column
from raggedshard._batch.joined import Columns, Joined, columns_in, expanded
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import (
    StaticLeaf,
    Structure,
    TextLeaf,
    check_fits,
    is_array,
    is_key,
    jax_dtype,
    locate,
    outside_modules,
    paths_of,
    static,
    static_numbers,
)
from raggedshard._core.sizes import INT32_MAX
from raggedshard._core.worker import map_on_cores
from raggedshard._jax import compat
from raggedshard._jax.types import Array, PyTreeDef
from raggedshard._plan.signature import Group, Kind

NUMBERS = (bool, int, float, complex)
_LEAF = jax.tree.structure(0)


# Items that are packed on the devices: many arrays, or a few that hold them end to end. Their results are stacked or
# joined there too. A list of results is cut there only for the first, as that compiles for each list of shapes.
Residence: TypeAlias = Literal["arrays", "columns"] | None


class Items(NamedTuple):
    groups: list[Group]
    arrays: Arrays
    texts: dict[int, list[str]]  # By item, the strings that stay on the host.
    on_device: bool  # Whether any leaf is a `jax.Array`.
    traced: bool
    name: Callable[[int], str]
    shares: tuple[int, ...] = ()  # If several processes bring their own, how many each.
    resident: Residence = None
    is_folded: bool = False  # Whether they are one level of items that hold lists.

    def on_host(self) -> "Items":
        """With the columns that lie whole on a device copied from there. Traced ones stay."""
        return self._replace(arrays=self.arrays.on_host()) if self.on_device else self


class _ArrayType(NamedTuple):
    dtype: np.dtype
    weak: bool
    rank: int


_Type: TypeAlias = _ArrayType | StaticLeaf | None  # Of a leaf. `None` stands for a string that stays on the host.


class _Leaves(NamedTuple):
    """One leaf of items that share a tree structure."""

    values: Sequence[Any]
    types: list[_Type]  # Just one, if they agree.
    on_device: bool = False
    traced: bool = False
    shapes: np.ndarray | None = None  # A row each, if all are arrays of one dtype and rank.
    ready: bool = False  # Whether all are NumPy arrays that need no conversion.

    def only(self, rows: list[int]) -> "_Leaves":
        shapes = None if self.shapes is None else self.shapes[rows]
        return self._replace(values=[self.values[row] for row in rows], shapes=shapes)


class _Alike(NamedTuple):
    """Items that share a tree structure, leaf by leaf."""

    treedef: PyTreeDef
    positions: np.ndarray
    leaves: list[_Leaves]


def number_item(index: int) -> str:
    return f"Item {index}"


def _describe(value: Any, is_data: bool, hide_text: bool, where: Callable[[], str]) -> tuple[object, _Type]:
    if isinstance(value, np.ma.MaskedArray):
        raise RaggedError(f"{where()} is a masked array, whose mask JAX would ignore. Pass x.filled(...).")
    if isinstance(value, (str, bytes)):
        return value, None if hide_text and is_data and isinstance(value, str) else StaticLeaf(value)
    if type(value) in NUMBERS and is_data:
        dtype = jax_dtype(np.dtype(type(value)), where)
        check_fits(value, dtype, where)
        return value, _ArrayType(dtype, type(value) is not bool, 0)
    if not is_array(value):
        if not (is_data and hasattr(value, "__array__")) or isinstance(value, type):
            return value, static(value, where)
        try:
            value = np.asarray(value)
        except (TypeError, RuntimeError) as error:
            raise RaggedError(f"{where()} cannot become a NumPy array ({error}). Convert it yourself.") from error
    dtype = jax_dtype(value.dtype, where)
    if dtype != value.dtype and not isinstance(value, compat.Tracer):
        check_fits(value, dtype, where)
    return value, _ArrayType(dtype, bool(getattr(value, "weak_type", False)), value.ndim)


_dtype_of = operator.attrgetter("dtype")
_rank_of = operator.attrgetter("ndim")


def _shapes_of(values: Sequence[Array]) -> np.ndarray:
    """Of arrays of one rank."""
    rank = values[0].ndim
    if rank in (1, 2):  # Reading a shape makes a tuple, which takes longer than reading two numbers.
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if rank == 1:
            return lengths[:, None]
        if lengths.all():
            elements = np.fromiter(map(operator.attrgetter("size"), values), np.int64, len(values))
            return np.array([lengths, elements // lengths]).T
    flat = itertools.chain.from_iterable(map(operator.attrgetter("shape"), values))
    return np.fromiter(flat, np.int64, len(values) * rank).reshape(len(values), rank)


def _read_arrays(values: Sequence[np.ndarray]) -> _Leaves | None:
    """`None` unless they have one dtype and rank."""
    given = values[0].dtype
    own = _ArrayType(jax_dtype(given, str), False, values[0].ndim)
    joined = Joined.of(values)
    if joined is not None:
        return _Leaves(joined.converted(own.dtype), [own], shapes=joined.shapes, ready=True)
    for read, wanted in (_dtype_of, given), (_rank_of, own.rank):
        if operator.countOf(map(read, values), wanted) < len(values):
            return None
    ready = given == own.dtype
    if not ready and own.dtype.kind in "iu":
        check_fits(np.concatenate(values, axis=None), own.dtype, str)
    return _Leaves(values, [own], shapes=_shapes_of(values), ready=ready)


def _read_joined(given: Joined) -> _Leaves | None:
    rows = given.rows
    if is_key(rows.dtype) or isinstance(rows, np.ma.MaskedArray):
        return None
    traced = isinstance(rows, compat.Tracer)
    own = _ArrayType(jax_dtype(rows.dtype, str), bool(getattr(rows, "weak_type", False)), rows.ndim - given.single)
    on_device = isinstance(rows, jax.Array)
    if not on_device:
        given = given.on_host().converted(own.dtype)
    return _Leaves(given, [own], on_device, traced, given.shapes, ready=not on_device)


def _read_in_bulk(values: Sequence[object], is_data: bool) -> _Leaves | None:
    """With no Python call for each. `None` if they differ in type, or if one is bad and so must be found."""
    try:
        if isinstance(values, Joined):
            return _read_joined(values)
        kind = type(values[0])
        if not (kind is np.ndarray or (is_data and kind in NUMBERS)):
            return None
        if operator.countOf(map(type, values), kind) < len(values):
            return None
        if kind is np.ndarray:
            return _read_arrays(cast(Sequence[np.ndarray], values))
        dtype = jax_dtype(np.dtype(kind), str)
        if kind is int:
            check_fits(np.asarray(values), dtype, str)
        return _Leaves(values, [_ArrayType(dtype, kind is not bool, 0)])
    except RaggedError:
        return None


def _read_each(values: Sequence[object], is_data: bool, hide_text: bool, where: Callable[[int], str]) -> _Leaves:
    described = [_describe(value, is_data, hide_text, functools.partial(where, i)) for i, value in enumerate(values)]
    values, types = zip(*described)
    one_each = dict(zip(map(type, values), values)).values()
    on_device = any(isinstance(value, jax.Array) for value in one_each)
    traced = any(isinstance(value, compat.Tracer) for value in one_each)
    return _Leaves(values, list(types[:1] if len(set(types)) == 1 else types), on_device, traced)


@functools.lru_cache(256)
def _kind(treedef: PyTreeDef, numbers: tuple[str, ...], types: tuple[_Type, ...]) -> Kind:
    texts = itertools.count()
    slots = []
    for own in types:
        slots.append(None if isinstance(own, _ArrayType) else own or TextLeaf(next(texts)))
    arrays = [own for own in types if isinstance(own, _ArrayType)]
    structure = Structure(treedef, tuple(slots), numbers)
    return Kind(structure, tuple(own[:2] for own in arrays), tuple(own.rank for own in arrays), ())


def _groups(kind: Kind, index: np.ndarray, arrays: Sequence[_Leaves], name: Callable[[int], str]) -> list[Group]:
    """One, unless some items have an empty axis."""
    dims = []
    for leaves, rank in zip(arrays, kind.ranks):
        if rank:
            dims.append((_shapes_of(leaves.values) if leaves.shapes is None else leaves.shapes).T)
    # It lies column by column, as the planner reads it.
    table = dims[0] if len(dims) == 1 else np.concatenate([np.empty((0, len(index)), np.int64), *dims])
    is_zero = table == 0
    if not np.count_nonzero(is_zero):
        return [Group(kind, index, table.T)]
    always = is_zero.all(axis=1)
    if (always | ~is_zero.any(axis=1)).all():
        whole = Group(kind._replace(empty=tuple(np.flatnonzero(always).tolist())), index, table.T)
        _check_lengths(whole, name)
        return [whole]
    is_hollow = is_zero.any(axis=0) if len(table) > 1 else is_zero[0]
    is_whole = len(index) == index[-1] + 1  # Then an item's row is its position.

    def where(chosen: np.ndarray, are_zero: bool) -> Group:
        rows = np.flatnonzero(chosen)
        dims = np.zeros((len(table), len(rows)), np.int64) if are_zero else table.take(rows, 1)
        return Group(kind, rows if is_whole else index[rows], dims.T)

    halves = [(~is_hollow, False), (is_hollow, len(table) == 1)]
    full, hollow = map_on_cores(lambda half: where(*half), halves, index.nbytes + table.nbytes)
    found = [full] if len(full.index) else []
    _check_lengths(hollow, name)
    for part in Group(kind, np.arange(len(hollow.index)), hollow.dims == 0).by_columns():
        empty = tuple(np.flatnonzero(part.dims[0]).tolist())
        own = hollow if len(part.index) == len(hollow.index) else hollow.take(part.index)
        found.append(Group(kind._replace(empty=empty), own.index, own.dims))
    return found


def _check_lengths(group: Group, name: Callable[[int], str]) -> None:
    """For empty items. Any other with such a length is refused for the size of its slab."""
    longest = group.dims.max()
    if longest > INT32_MAX:
        row, axis = np.argwhere(group.dims == longest)[0]
        path = group.kind.structure.array_paths()[np.cumsum(group.kind.ranks).searchsorted(axis, "right")]
        raise RaggedError(
            f"{locate(name(int(group.index[row])), path)} has an axis of length {longest:,}, beyond the "
            f"{INT32_MAX:,} that a length can be. Split it."
        )


def read_items(
    items: Sequence[object], *, hide_text: bool = True, name: Callable[[int], str] = number_item, fetch: bool = True
) -> Items:
    """Without `fetch`, the caller decides whether to take them `on_host`."""
    too_deep = RecursionError, SystemError  # On Python 3.11, jaxlib raises the latter from the former.
    try:
        found = _read_items(items, hide_text, name)
        return found.on_host() if fetch else found
    except too_deep:
        for index, item in enumerate(items):
            try:
                outside_modules(jax.tree.structure(item))
            except too_deep:
                raise RaggedError(
                    f"{name(index)} is nested too deeply for Python's recursion limit of {sys.getrecursionlimit()}, "
                    "or contains itself. Flatten it."
                ) from None
        raise


def _read_items(items: Sequence[object], hide_text: bool, name: Callable[[int], str]) -> Items:
    groups: list[Group] = []
    tables: list[tuple[np.ndarray, list[Column]]] = []
    texts: dict[int, list[str]] = {}
    on_device = traced = False
    for treedef, every, all_leaves in _by_structure(items, hide_text, name):
        numbers = () if treedef is _LEAF else static_numbers(treedef)
        for types, rows in _by_types(all_leaves).items():
            index = every if rows is None else every[rows]
            arrays = []
            strings = []
            for leaves, own in zip(all_leaves, types):
                on_device |= leaves.on_device
                traced |= leaves.traced
                if not isinstance(own, StaticLeaf):
                    (arrays if own else strings).append(leaves if rows is None else leaves.only(rows))
            groups += _groups(_kind(treedef, numbers, types), index, arrays, name)
            tables.append((index, [Column(leaves.values, leaves.ready) for leaves in arrays]))
            if strings:
                texts.update(zip(index.tolist(), map(list, zip(*(leaves.values for leaves in strings)))))
    if len(groups) > 1:
        groups.sort(key=lambda group: group.index[0])
    return Items(groups, Arrays.of_tables(tables, len(items)), texts, on_device, traced, name)


@functools.lru_cache(1)
def _positions(count: int) -> np.ndarray:
    """Successive calls often have equally many items, and for very many, fresh memory takes a while."""
    found = np.arange(count)
    found.setflags(write=False)
    return found


def _by_structure(items: Sequence[object], hide_text: bool, name: Callable[[int], str]) -> list[_Alike]:
    if not len(items):
        return []
    if isinstance(items, Columns) and items.is_nested:
        items = expanded(items)
    if isinstance(items, (list, tuple)) and (plain := _read_in_bulk(items, True)):
        return [_Alike(_LEAF, _positions(len(items)), [plain])]
    whole = columns_in(items)
    if whole is not None:
        return [_read_alike(whole.treedef, _positions(len(items)), whole.columns, hide_text, name)]
    members: dict[tuple[PyTreeDef, Hashable], list[tuple[object, ...]]] = {}
    flatten = jax.tree_util.default_registry.flatten
    has_numbers = functools.cache(static_numbers)
    for position, item in enumerate(items):
        leaves, treedef = flatten(item)
        numbers = has_numbers(treedef) and static_numbers(treedef)
        members.setdefault((treedef, numbers), []).append((position, *leaves))
    found = []
    for (treedef, _), rows in members.items():
        positions, *columns = zip(*rows)
        found.append(_read_alike(treedef, np.array(positions, np.int64), columns, hide_text, name))
    return found


def _read_alike(
    treedef: PyTreeDef,
    index: np.ndarray,
    columns: Sequence[Sequence[object]],
    hide_text: bool,
    name: Callable[[int], str],
) -> _Alike:
    def where(leaf: int, row: int) -> str:
        return locate(name(int(index[row])), paths_of(treedef)[leaf])

    leaves = [
        _read_in_bulk(values, is_data) or _read_each(values, is_data, hide_text, functools.partial(where, leaf))
        for leaf, (values, is_data) in enumerate(zip(columns, outside_modules(treedef)))
    ]
    return _Alike(treedef, index, leaves)


def _by_types(columns: Sequence[_Leaves]) -> Mapping[tuple[_Type, ...], list[int] | None]:
    """The rows that agree in every leaf's type; `None` stands for all rows."""
    if all(len(column.types) == 1 for column in columns):
        return {tuple(column.types[0] for column in columns): None}
    members: dict[tuple[_Type, ...], list[int]] = {}
    for row, types in enumerate(zip(*(itertools.cycle(c.types) if len(c.types) == 1 else c.types for c in columns))):
        members.setdefault(types, []).append(row)
    return members
