"""Read a list of pytrees: check their leaves, and group them by kind."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch.joined import Joined, columns_in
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
from raggedshard._jax import compat
from raggedshard._plan.signature import Group, Kind

NUMBERS = (bool, int, float, complex)
_TEXT = "text"


class Arrays(NamedTuple):
    """The array leaves of a call's items, kept in columns so that nothing is built for each item."""

    tables: list[list[Sequence[Any]]]  # For each set of like items, a column per leaf.
    ready: list[list[bool]]  # For each column, whether it has only NumPy arrays that need no conversion.
    table: np.ndarray  # By item, its table
    row: np.ndarray  # and its row there.
    first: int = 0  # The position of the first item, after those of other processes.

    @property
    def size(self) -> int:
        return len(self.row)

    def take(self, index: np.ndarray) -> list[tuple[Sequence[Any], bool]]:
        """For each leaf, its values in these items of one kind, and whether they are ready."""
        rows = index - self.first
        tables, rows = (None, rows) if len(self.tables) == 1 else (self.table[rows], self.row[rows])
        if len(rows) > 1 and (tables is None or (tables == tables[0]).all()):
            table = 0 if tables is None else tables[0]
            columns = zip(self.tables[table], self.ready[table])
            if rows[-1] - rows[0] == len(rows) - 1 and (rows[:-1] < rows[1:]).all():
                return [(column[rows[0] : rows[-1] + 1], ready) for column, ready in columns]
            listed = not all(isinstance(column, Joined) for column in self.tables[table])
            pick: Any = listed and operator.itemgetter(*rows.tolist())
            return [(c.take(rows) if isinstance(c, Joined) else pick(c), ready) for c, ready in columns]
        tables = 0 * rows if tables is None else tables
        leaves = [[column[row] for column in self.tables[table]] for table, row in zip(tables.tolist(), rows.tolist())]
        return [(values, False) for values in zip(*leaves)]

    def stretch(self, index: np.ndarray, leaf: int, elements: int) -> np.ndarray | None:
        """That leaf's `elements` in these items, if they already lie end to end. Empty items may lie between."""
        if len(self.tables) > 1 or not isinstance(column := self.tables[0][leaf], Joined):
            return None
        between = column[int(index[0]) - self.first : int(index[-1]) - self.first + 1]
        if not len(between) or (between.offsets[-1] - between.offsets[0]) * column.width != elements:
            return None
        return between.flat if (index[:-1] < index[1:]).all() else None

    def of(self, index: int) -> list[Any]:
        return [values[0] for values, _ in self.take(np.array([index]))]


class Items(NamedTuple):
    groups: list[Group]
    arrays: Arrays
    texts: dict[int, list[str]]  # By item, the strings that stay on the host.
    on_device: bool  # Whether any leaf is a `jax.Array`.
    traced: bool
    name: Callable[[int], str]
    shares: tuple[int, ...] = ()  # If several processes bring their own, how many each.
    resident: bool = False  # Whether they are packed on the devices, and their results unpacked there.


class _Column(NamedTuple):
    """One leaf of items that share a tree structure."""

    values: Sequence[Any]
    codes: list[Hashable]  # A `StaticLeaf`, `_TEXT` or `(dtype, weak, rank)` each; one for all if they agree.
    on_device: bool = False
    traced: bool = False
    shapes: np.ndarray | None = None  # A row each, if all are NumPy arrays of one dtype and rank.

    def only(self, rows: list[int]) -> "_Column":
        shapes = None if self.shapes is None else self.shapes[rows]
        return self._replace(values=[self.values[row] for row in rows], shapes=shapes)


def number_item(index: int) -> str:
    return f"Item {index}"


def _describe(value: Any, is_data: bool, hide_text: bool, where: Callable[[], str]) -> tuple[Any, Hashable]:
    if isinstance(value, np.ma.MaskedArray):
        raise RaggedError(f"{where()} is a masked array, whose mask JAX would ignore. Pass x.filled(...).")
    if isinstance(value, (str, bytes)):
        return value, _TEXT if hide_text and is_data and isinstance(value, str) else StaticLeaf(value)
    if type(value) in NUMBERS and is_data:
        dtype = jax_dtype(np.dtype(type(value)), where)
        check_fits(value, dtype, where)
        return value, (dtype, type(value) is not bool, 0)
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
    return value, (dtype, bool(getattr(value, "weak_type", False)), value.ndim)


def _all_of(kind: type, values: Sequence[Any]) -> bool:
    return operator.countOf(map(type, values), kind) == len(values)


def _shapes_of(values: Sequence[Any]) -> np.ndarray | None:
    """`None` if they differ in rank."""
    if operator.countOf(map(operator.attrgetter("ndim"), values), rank := values[0].ndim) < len(values):
        return None
    if rank in (1, 2):  # Reading a shape makes a tuple, which takes longer than reading two numbers.
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if rank == 1:
            return lengths[:, None]
        if lengths.all():
            elements = np.fromiter(map(operator.attrgetter("size"), values), np.int64, len(values))
            return np.stack([lengths, elements // lengths], axis=1)
    flat = itertools.chain.from_iterable(map(operator.attrgetter("shape"), values))
    return np.fromiter(flat, np.int64, len(values) * rank).reshape(len(values), rank)


def _read_alike(values: Sequence[Any], is_data: bool) -> _Column | None:
    """NumPy arrays of one dtype and rank, or numbers of one type, without a Python call for each."""
    kind = type(values[0])
    if not (kind is np.ndarray or (is_data and kind in NUMBERS)) or not _all_of(kind, values):
        return None
    with contextlib.suppress(RaggedError):  # The slow way finds it again, with the item's name.
        code: Any = _describe(values[0], is_data, False, str)[1]
        if kind is not np.ndarray:
            check_fits(values if code[0].kind in "iu" else (), code[0], str)
            return _Column(values, [code])
        if (joined := Joined.of(values)) is not None:
            check_fits(joined.rows, code[0], str)
            stored = Joined(joined.rows.astype(code[0], copy=False), joined.offsets)
            return _Column(stored, [code], shapes=joined.shapes)
        dtype = values[0].dtype
        if operator.countOf(map(operator.attrgetter("dtype"), values), dtype) == len(values):
            if code[0].kind in "iu" and dtype != code[0]:
                check_fits(np.concatenate(values, axis=None), code[0], str)
            return None if (shapes := _shapes_of(values)) is None else _Column(values, [code], shapes=shapes)
    return None


def _read_joined(given: Joined) -> _Column | None:
    """JAX arrays come to the host whole, unless they are traced."""
    rows = given.rows
    on_device, traced = isinstance(rows, jax.Array), isinstance(rows, compat.Tracer)
    if is_key(rows.dtype) or isinstance(rows, np.ma.MaskedArray):
        return None
    with contextlib.suppress(RaggedError):  # The slow way finds it again, with the item's name.
        code = jax_dtype(rows.dtype, str), bool(getattr(rows, "weak_type", False)), rows.ndim - given.single
        if not traced:
            given = given.on_host().trimmed()
            check_fits(given.rows, code[0], str)
            given = dataclasses.replace(given, rows=given.rows.astype(code[0], copy=False))
        return _Column(given, [code], on_device, traced, given.shapes)
    return None


def _read_column(values: Sequence[Any], is_data: bool, hide_text: bool, where: Callable[[int], str]) -> _Column:
    if (column := _read_joined(values) if isinstance(values, Joined) else _read_alike(values, is_data)) is not None:
        return column
    described = [_describe(value, is_data, hide_text, lambda i=i: where(i)) for i, value in enumerate(values)]
    values, codes = zip(*described)
    one_each = dict(zip(map(type, values), values)).values()
    on_device = any(isinstance(value, jax.Array) for value in one_each)
    traced = any(isinstance(value, compat.Tracer) for value in one_each)
    return _Column(values, list(codes[:1] if len(set(codes)) == 1 else codes), on_device, traced)


def _groups(treedef: Any, codes: Sequence[Any], index: np.ndarray, arrays: Sequence[_Column]) -> list[Group]:
    texts = itertools.count()
    slots = tuple(None if isinstance(c, tuple) else TextLeaf(next(texts)) if c is _TEXT else c for c in codes)
    types = [code for code in codes if isinstance(code, tuple)]
    dims: list[Any] = []
    for column, (_, _, rank) in zip(arrays, types):
        if rank:
            shapes: Any = _shapes_of(column.values) if column.shapes is None else column.shapes
            dims.append(shapes.T)
    kind = Kind(Structure.of(treedef, slots), tuple(t[:2] for t in types), tuple(t[2] for t in types), ())
    table = dims[0] if len(dims) == 1 else np.concatenate([np.empty((0, len(index)), np.int64), *dims])
    group = Group(kind, index, table.T)  # Column by column, as the planner reads it.
    if group.dims.all():
        return [group]
    hollow = (table == 0).any(axis=0) if len(table) > 1 else table[0] == 0
    full, rest = np.flatnonzero(~hollow), np.flatnonzero(hollow)
    is_plain = len(index) == index[-1] + 1
    found = [Group(kind, full if is_plain else index[full], table.take(full, 1).T)] if len(full) else []
    return found + [
        Group(kind._replace(empty=tuple(np.flatnonzero(p.dims[0]).tolist())), index[p.index], group.dims[p.index])
        for p in Group(kind, rest, group.dims[rest] == 0).by_columns()
    ]


def read_items(items: Sequence[Any], *, hide_text: bool = True, name: Callable[[int], str] = number_item) -> Items:
    too_deep = RecursionError, SystemError  # On Python 3.11, jaxlib raises the latter from the former.
    try:
        return _read_items(items, hide_text, name)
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


def _read_items(items: Sequence[Any], hide_text: bool, name: Callable[[int], str]) -> Items:
    by_structure: dict[Any, tuple[Sequence[int], Sequence[Sequence[Any]]]] = {}
    items = items if len(items) else []
    is_plain = isinstance(items, (list, tuple)) and items and type(items[0]) is np.ndarray
    if (plain := _read_alike(items, True) if is_plain else None) is not None:
        by_structure[jax.tree.structure(0), ()] = (range(len(items)), [items])
    elif (alike := columns_in(items)) is not None:
        by_structure[alike.treedef, ()] = (range(len(items)), alike.columns)
    else:
        members: dict[Any, list[tuple[Any, ...]]] = {}
        flatten, has_numbers = jax.tree_util.default_registry.flatten, functools.cache(static_numbers)
        for position, item in enumerate(items):
            leaves, treedef = flatten(item)
            numbers = has_numbers(treedef) and static_numbers(treedef)
            members.setdefault((treedef, numbers), []).append((position, *leaves))
        for structure, rows in members.items():
            positions, *columns = zip(*rows)
            by_structure[structure] = (positions, columns)

    groups: list[Group] = []
    arrays = Arrays([], [], np.empty(len(items), np.int64), np.empty(len(items), np.int64))
    texts: dict[int, list[str]] = {}
    on_device = traced = False
    for (treedef, _), (positions, raw) in by_structure.items():
        columns = []
        for leaf, (values, is_data) in enumerate(zip(raw, outside_modules(treedef))):

            def where(row: int, at: Any = (treedef, positions, leaf)) -> str:
                return locate(name(at[1][row]), paths_of(at[0])[at[2]])

            columns.append(plain or _read_column(values, is_data, hide_text, where))
        on_device |= any(column.on_device for column in columns)
        traced |= any(column.traced for column in columns)
        every = np.arange(len(items)) if isinstance(positions, range) else np.array(positions, np.int64)
        for codes, rows in _by_codes(columns).items():
            index, own = (every, columns) if rows is None else (every[rows], [c.only(rows) for c in columns])
            data = [(column, code) for column, code in zip(own, codes) if isinstance(code, tuple)]
            groups += _groups(treedef, codes, index, [column for column, _ in data])
            if len(index) == len(items):
                arrays = Arrays(arrays.tables, arrays.ready, np.zeros(len(index), np.int8), index)
            else:
                arrays.table[index], arrays.row[index] = len(arrays.tables), np.arange(len(index))
            arrays.tables.append([column.values for column, _ in data])
            arrays.ready.append(
                [c.shapes is not None and not c.traced and c.values[0].dtype == code[0] for c, code in data]
            )
            if strings := [column.values for column, code in zip(own, codes) if code is _TEXT]:
                texts.update(zip(index.tolist(), map(list, zip(*strings))))
    groups.sort(key=lambda group: group.index[0])
    return Items(groups, arrays, texts=texts, on_device=on_device, traced=traced, name=name)


def _by_codes(columns: Sequence[_Column]) -> dict[tuple[Hashable, ...], list[int] | None]:
    """The rows that agree in every column's code; `None` stands for all rows."""
    if all(len(column.codes) == 1 for column in columns):
        return {tuple(column.codes[0] for column in columns): None}
    members: dict[Any, Any] = {}
    for row, codes in enumerate(zip(*(itertools.cycle(c.codes) if len(c.codes) == 1 else c.codes for c in columns))):
        members.setdefault(codes, []).append(row)
    return members
