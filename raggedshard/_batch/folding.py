"""Fold the lists in items away, so that their lengths are data and no part of an item's structure.

A list whose elements share a shape becomes one array per leaf. The elements of any other become items of their own,
in a further *level*, and the list becomes their positions there.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch.items import Items, read_items
from raggedshard._batch.joined import Columns, Joined, Lists, offsets_of
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure, is_array, is_key, outside_modules, static_numbers, weakened
from raggedshard._core.options import Options
from raggedshard._jax.types import Array, PyTreeDef
from raggedshard._plan.signature import Kind, Signature

Path: TypeAlias = tuple[int, ...]  # Of a list: by level, its place among the leaves.
Form: TypeAlias = Literal["plain", "stacked", "level"]

MOST_LEVELS = 4  # Counting the items themselves. Deeper lists stay as they are.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """In the place of a list whose elements share a shape."""

    rows: list[Array]  # By leaf of an element.
    structure: Structure = dataclasses.field(metadata=_STATIC)
    weak: tuple[bool, ...] = dataclasses.field(metadata=_STATIC)
    path: Path = dataclasses.field(metadata=_STATIC)

    def element(self, leaves: Sequence[Array]) -> object:
        return self.structure.build(weakened(leaf) if weak else leaf for leaf, weak in zip(leaves, self.weak))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listed:
    """In the place of a list whose elements are in a further level."""

    positions: Array
    total: Array | None  # An empty array, with a row for each number in the elements' `main_leaf`.
    level: int = dataclasses.field(metadata=_STATIC)
    part: int = dataclasses.field(metadata=_STATIC)
    path: Path = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Element:
    """An item of a further level. Lists that are equally long in every item share one, and each gives a part."""

    parts: tuple[object, ...]
    owner: Array | None  # The position of the item that holds the lists,
    rank: Array | None  # and the element's within them.
    owner_dims: list[Array]  # For each axis of the owner's leaves, an empty array of as many rows.
    owner_kind: Kind = dataclasses.field(metadata=_STATIC)


def main_leaf(element: object) -> Array | None:
    """The first array of the highest rank, outside any list."""
    leaves = jax.tree.leaves(element, lambda node: is_folded(node) or isinstance(node, list))
    return max(filter(is_array, leaves), key=np.ndim, default=None)


def is_folded(node: object) -> bool:
    return type(node) in (Stacked, Listed)


class Level(NamedTuple):
    items: Sequence[object]
    levels: tuple["Level", ...] = ()
    paths: tuple[Path, ...] = ()  # Of the lists that are folded in these items.
    on_device: bool = False  # Whether a JAX array is among their elements.


class Lineage:
    """What the batches of one data set have in common, so that they are folded alike.

    With `every_list`, those of one length are folded too, and have no totals until a function asks for them.
    """

    def __init__(self, *, every_list: bool = False, remembers: bool = True, is_wanted: bool = False) -> None:
        self.is_wanted = is_wanted  # Whether batches are folded. They are once a function has mapped over a list.
        self.is_read_folded = False  # Whether a `Loader` has caught up with that.
        self.every_list = every_list
        self.remembers = remembers  # Whether a list that has once varied in length stays folded.
        self.has_totals = not every_list
        self.has_owners = True  # Whether an element knows its owner and its rank, which is much of a tiny one's work.
        self.forms: dict[Path, Form] = {}
        self.examples: dict[Path, Stacked] = {}  # With no rows: what a list is, if it is empty in all items.
        self.is_looped_over = False  # Whether a function under `jit` has needed the lists themselves.


class _Column(NamedTuple):
    """A column as one leaf of a tree."""

    values: Sequence[object]


class _Found(NamedTuple):
    """The lists at one path of all items."""

    elements: Sequence[object]
    offsets: np.ndarray


class _Parts(NamedTuple):
    """The lists that share a further level."""

    offsets: np.ndarray
    path: Path  # Of the first.
    parts: list[Columns]


def allows_folding(options: Options) -> bool:
    """The others speak of the items as they are."""
    describes_items = options.pattern is not None or options.cost is not None or not isinstance(options.buckets, int)
    return options.padding == "auto" and not describes_items


def _is_list(node: object) -> bool:
    return type(node) is list


def holds_lists(items: Sequence[object]) -> bool:
    if isinstance(items, Columns):
        return items.is_nested
    if not items or type(items[0]) is np.ndarray:
        return False
    try:
        return any(map(_is_list, jax.tree.leaves(items[0], _is_list)))
    except (RecursionError, SystemError):  # Reading the items explains it.
        return False


def has_lists(treedef: PyTreeDef) -> bool:
    node = treedef.node_data()
    return node is not None and (node[0] is list or any(map(has_lists, treedef.children())))


def skeleton_of(items: Sequence[object]) -> PyTreeDef:
    """The first item's structure, with each list as one leaf."""
    return items.treedef if isinstance(items, Columns) else jax.tree.structure(items[0], _is_list)


def fold(items: Sequence[object], lineage: Lineage) -> Level | None:
    """`None` if no list can be folded. Bad items are among those, as they are better explained unfolded."""
    try:
        table = _table(items) if holds_lists(items) and not lineage.is_looped_over else None
        level = _fold(table, lineage, ()) if table else None
    except (RaggedError, RecursionError, SystemError):
        return None
    return level if level and level.paths else None


def _table(items: Sequence[object]) -> Columns | None:
    """With each list as one leaf. `None` unless the items then have one structure."""
    if isinstance(items, Columns):
        return items
    rows, treedefs = zip(*(jax.tree.flatten(item, _is_list) for item in items))
    first = treedefs[0]
    numbers = static_numbers(first)
    if not rows[0] or treedefs.count(first) < len(treedefs):
        return None
    if numbers and any(static_numbers(treedef) != numbers for treedef in treedefs):
        return None
    return Columns(first, list(zip(*rows)))


def _columns(tree: object) -> Columns:
    leaves, treedef = jax.tree.flatten(tree, lambda node: type(node) is _Column)
    return Columns(treedef, [leaf.values for leaf in leaves])


def _lists_in(column: Sequence[object], is_wanted: bool) -> _Found | None:
    """Those of one length only if they are wanted."""
    if isinstance(column, Lists):
        return _Found(column.elements, column.offsets)
    if isinstance(column, Joined):
        return None
    lists = [value for value in column if type(value) is list]
    lengths = list(map(len, lists))
    if len(lists) < len(column) or not (is_wanted or len(set(lengths)) > 1):
        return None
    return _Found(list(itertools.chain.from_iterable(lists)), offsets_of(lengths))


def _are_empty(column: Sequence[object]) -> bool:
    if isinstance(column, Lists):
        return not len(column.elements)
    return all(type(value) is list and not value for value in column)


def _without_rows(element: object, path: Path) -> Stacked | None:
    """An empty list of such elements, so that an inner mapping's zeros have their shape."""
    (group,) = read_items([element], fetch=False).groups
    signature = Signature.of(group.kind, group.dims[0].tolist())
    if signature.structure.has_text or any(is_key(leaf.dtype) for leaf in signature.leaves):
        return None
    rows: list[Array] = [np.empty((0, *leaf.padded(())), leaf.dtype) for leaf in signature.leaves]
    return Stacked(rows, signature.structure, tuple(leaf.weak for leaf in signature.leaves), path)


def _fold(table: Columns, lineage: Lineage, prefix: Path) -> Level:
    nodes: list[object] = [_Column(column) for column in table.columns]
    groups: list[_Parts] = []
    paths = []
    on_device = False
    for place, (column, is_data) in enumerate(zip(table.columns, outside_modules(table.treedef))):
        path = (*prefix, place)
        form = lineage.forms.get(path)
        found = _lists_in(column, lineage.every_list or (lineage.remembers and form is not None))
        if not is_data or form == "plain" or len(path) >= MOST_LEVELS:
            continue
        if path in lineage.examples and _are_empty(column):
            nodes[place] = jax.tree.map(lambda rows: _Column([rows] * len(table)), lineage.examples[path])
            paths.append(path)
            continue
        if not (found and len(found.elements)):
            continue
        elements = _table(found.elements)
        if elements is None:
            continue
        read = None if elements.is_nested else _read(found.elements, is_whole=form != "level")
        if read and ((read.traced and lineage.every_list) or not any(group.kind.ranks for group in read.groups)):
            continue
        on_device |= bool(read and read.on_device)
        stacked = _stacked(read, found.offsets, path) if read and form != "level" else None
        nodes[place] = stacked or _listed(elements, found.offsets, path, groups, lineage.has_totals)
        if path not in lineage.examples and (example := _without_rows(found.elements[0], path)):
            lineage.examples[path] = example
        lineage.forms[path] = "stacked" if stacked else "level"
        paths.append(path)
    items = _items(table, nodes)
    levels = []
    if groups:
        # A total varies so much that it would drive elements into spare buckets. Few functions need their owner's.
        bare = [dataclasses.replace(node, total=None) if isinstance(node, Listed) else node for node in nodes]
        listed = items if lineage.every_list else _items(table, bare)
        owners = _read(listed, is_whole=False)
        if owners.traced and lineage.every_list:
            raise RaggedError("The items are traced.")
        kind, dims = _outlines(owners)
        if joined := _joined_columns(listed):
            dims = np.hstack([column.shapes for column in joined])
        levels = [_fold(_elements(one, kind, dims, lineage.has_owners), lineage, one.path) for one in groups]
    elif paths:
        read_items(items)  # It raises for a bad item.
    return Level(items, tuple(levels), tuple(paths), on_device or any(level.on_device for level in levels))


def _items(table: Columns, nodes: Sequence[object]) -> Sequence[object]:
    """With those nodes for the table's leaves."""
    columns = _columns(table.treedef.unflatten(nodes))
    return list(columns) if any(map(_has_list, columns.columns)) else columns


def _joined_columns(items: Sequence[object]) -> list[Joined]:
    """Empty unless all the items' leaves lie end to end."""
    columns = items.columns if isinstance(items, Columns) else ()
    joined = [column for column in columns if isinstance(column, Joined)]
    return joined if len(joined) == len(columns) else []


def _read(items: Sequence[object], *, is_whole: bool) -> Items:
    """Where they lie end to end, the first tells the kind of all."""
    return read_items(
        items.part(0, 1) if isinstance(items, Columns) and _joined_columns(items) and not is_whole else items
    )


def _has_list(column: Sequence[object]) -> bool:
    return isinstance(column, Lists) or (not isinstance(column, Joined) and any(map(_is_list, column)))


def _outlines(read: Items) -> tuple[Kind, np.ndarray]:
    """The items' one kind, and a row of dims for each."""
    kind, *others = {group.kind._replace(empty=()) for group in read.groups}
    if others:
        raise RaggedError("The items are of several kinds.")
    if len(read.groups) == 1:
        return kind, read.groups[0].dims
    dims = np.empty((read.arrays.size, sum(kind.ranks)), np.int64)
    for group in read.groups:
        dims[group.index] = group.dims
    return kind, dims


def _stacked(elements: Items, offsets: np.ndarray, path: Path) -> Stacked | None:
    """`None` unless each list's elements share a shape."""
    if len(elements.arrays.tables) > 1 or elements.texts:
        return None
    kind, dims = _outlines(elements)
    counts = np.diff(offsets)
    all_alike = (dims == dims[0]).all()
    each_alike = all_alike or (counts.max() > 1 and (dims == dims[offsets[:-1].repeat(counts)]).all())
    if not each_alike or any(is_key(dtype) for dtype, _ in kind.dtypes):
        return None
    rows = []
    for (values, _), (dtype, _) in zip(elements.arrays.tables[0], kind.dtypes):
        shape = np.shape(values[0])
        if all_alike and not elements.traced:
            whole = values.flat if isinstance(values, Joined) else np.array(values, dtype)
            rows.append(_Column(Joined(whole.reshape(len(values), *shape), offsets)))
        else:
            lists = (list(values[start:stop]) for start, stop in itertools.pairwise(offsets.tolist()))
            stack = jnp.array if elements.traced else np.array
            rows.append(_Column([stack(one, dtype) if one else np.empty((0, *shape), dtype) for one in lists]))
    return Stacked(rows, kind.structure, tuple(weak for _, weak in kind.dtypes), path)


def _listed(elements: Columns, offsets: np.ndarray, path: Path, levels: list[_Parts], has_total: bool) -> object:
    """It adds the elements to one of the `levels`."""
    level = next((i for i, known in enumerate(levels) if np.array_equal(known.offsets, offsets)), len(levels))
    if level == len(levels):
        levels.append(_Parts(offsets, path, []))
    parts = levels[level].parts
    parts.append(elements)
    positions = _Column(Joined(np.arange(len(elements), dtype=np.int32), offsets))
    total = _empty(np.diff(offsets_of(_main_sizes(elements))[offsets])) if has_total else None
    return Listed(positions, total, level, len(parts) - 1, path)  # pyright: ignore[reportArgumentType]


def _main_sizes(elements: Columns) -> np.ndarray:
    firsts = [[] if isinstance(column, Lists) else column[0] for column in elements.columns]
    main = main_leaf(tuple(firsts))
    column = next((column for column, first in zip(elements.columns, firsts) if first is main), ())
    if isinstance(column, Joined):
        return column.shapes.prod(axis=1)
    return np.array([getattr(value, "size", 1) for value in column] or [0] * len(elements), np.int64)


def _empty(lengths: np.ndarray) -> _Column:
    """Arrays that hold nothing but a length."""
    offsets = offsets_of(lengths)
    return _Column(Joined(np.empty((offsets[-1], 0), np.int32), offsets))


def _elements(level: _Parts, kind: Kind, dims: np.ndarray, has_owners: bool) -> Columns:
    """Their owners are of that `kind`, with a row of `dims` each."""
    counts = np.diff(level.offsets)
    places = [None, None]
    if has_owners:
        owner = np.arange(len(counts), dtype=np.int32).repeat(counts)
        rank = np.arange(len(owner), dtype=np.int32) - level.offsets[:-1].astype(np.int32).repeat(counts)
        places = [_Column(Joined.of_rows(owner)), _Column(Joined.of_rows(rank))]
    parts = tuple(part.treedef.unflatten(map(_Column, part.columns)) for part in level.parts)
    owner_dims = [_empty(dim.repeat(counts)) for dim in dims.T]
    return _columns(Element(parts, *places, owner_dims, kind))  # pyright: ignore


def unfold(items: Sequence[object], levels: Sequence[Sequence[object]], *, weak: bool) -> list[object]:
    """The inverse, given the further levels' items, which are unfolded already."""
    readers: dict[tuple[int, int], Iterator[object]] = {}

    def as_list(node: object) -> object:
        if isinstance(node, Stacked):
            build = node.element if weak else node.structure.build
            return [build([rows[i, ...] for rows in node.rows]) for i in range(len(node.rows[0]))]
        if not isinstance(node, Listed):
            return node
        elements = readers.setdefault((node.level, node.part), iter(levels[node.level]))
        taken = itertools.islice(elements, len(node.positions))
        return [element.parts[node.part] for element in taken if isinstance(element, Element)]

    return [jax.tree.map(as_list, item, is_leaf=is_folded) for item in items]
