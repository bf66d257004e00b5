"""Where items lie in the slabs.

A device's slab holds its items cell by cell, each as one *record*: its leaves of that dtype, padded
to the cell's bucket, end to end. Offsets thus follow from the number of items in each cell. The
table gives those counts, and then a *slot* per item: its position in the input, and its lengths.

In a *dense* layout the records are not padded, and offsets follow from the lengths. It is for a staged program,
beside which there may be cells of one exact shape.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, StaticLeaf, Structure
from raggedshard._core.rungs import PackLayout
from raggedshard._core.sizes import INT32_MAX, Shape, Size
from raggedshard._plan.signature import Signature

Table = TypeVar("Table", np.ndarray, jax.Array)

LONGEST_SLAB = INT32_MAX - 63  # The largest `slab_length`.
_NOTHING = Structure.of(jax.tree.structure(0), (StaticLeaf(object()),))


class LeafLayout(NamedTuple):
    """One leaf's place in a record."""

    leaf: Leaf
    slab: str
    start: int
    stop: int
    shape: Shape  # Padded, as stored.
    ragged: tuple[Size, ...]  # The sizes of the axes that vary,
    width: int  # and the product of the others.
    has_ragged_rows: bool  # Whether an axis other than the first varies.


class RecordLayout(NamedTuple):
    fields: tuple[LeafLayout, ...]
    sizes: dict[str, int]  # Elements, by slab.
    leaves: dict[str, list[int]]  # By slab, the positions of the fields that have elements there.
    nbytes: int


@functools.lru_cache(maxsize=4096)
def record_of(leaves: tuple[Leaf, ...], bucket: Shape) -> RecordLayout:
    fields = []
    ends: dict[str, int] = {}
    by_slab: dict[str, list[int]] = {}
    nbytes = 0
    for leaf in leaves:
        stored = leaf.stored
        name = stored.dtype.name
        count = leaf.elements(bucket)
        start = ends.get(name, 0)
        ends[name] = start + count
        nbytes += count * stored.dtype.itemsize
        ragged = tuple(dim for dim in stored.dims if not isinstance(dim, int))
        width = math.prod(dim for dim in stored.dims if isinstance(dim, int))
        inner = not all(isinstance(dim, int) for dim in stored.dims[1:])
        if count:
            by_slab.setdefault(name, []).append(len(fields))
        fields.append(LeafLayout(leaf, name, start, start + count, stored.padded(bucket), ragged, width, inner))
    return RecordLayout(tuple(fields), ends, by_slab, nbytes)


@dataclasses.dataclass(frozen=True)
class Cell:
    """The items of one signature that share a bucket. They run `tile` at a time, a power of two."""

    signature: Signature
    bucket: Shape
    tile: int

    @functools.cached_property
    def record(self) -> RecordLayout:
        return record_of(self.signature.leaves, self.bucket)

    def vacated(self) -> "Cell":
        """In a result, the place of a cell that had no items, and for which nothing was traced."""
        return Cell(Signature(_NOTHING, (), len(self.bucket)), self.bucket, self.tile)

    @property
    def vacant(self) -> bool:
        return self.signature.structure is _NOTHING


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a batch. Equal layouts share a compiled program."""

    cells: tuple[Cell, ...]
    devices: int
    slabs: tuple[tuple[str, int], ...]  # The name and the length of each.
    slots: int  # Per device, with room for a last tile to overhang.
    capacity: int  # Items, over all devices.
    owned: bool = False  # Whether each of several processes has its own items, rather than all the same.
    dense: bool = False
    rungs: tuple[PackLayout, ...] = ()  # On an accelerator, for the cells that may run as a straight line.

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.cells, self.devices, self.slabs, self.slots, self.capacity, self.rungs))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def with_rungs(self) -> Callable[[tuple[PackLayout, ...]], "Layout"]:
        """Equal rungs give the same object, which keeps what it has worked out about itself."""
        return functools.lru_cache(32)(lambda rungs: dataclasses.replace(self, rungs=rungs))

    @functools.cached_property
    def width(self) -> int:
        """The length of a slot."""
        return 1 + max((len(cell.bucket) for cell in self.cells), default=0)

    @functools.cached_property
    def is_ragged(self) -> bool:
        return any(field.ragged for cell in self.cells for field in cell.record.fields)

    @functools.cached_property
    def nbytes(self) -> int:
        """Of one device's slabs."""
        return sum(length * np.dtype(name).itemsize for name, length in self.slabs)

    @functools.cached_property
    def record_sizes(self) -> dict[str, np.ndarray]:
        return record_sizes([cell.record for cell in self.cells])


def record_sizes(records: Sequence[RecordLayout]) -> dict[str, np.ndarray]:
    """By slab, the elements that an item of each cell takes."""
    names = sorted({name for record in records for name in record.sizes})
    return {name: np.array([record.sizes.get(name, 0) for record in records], np.int64) for name in names}


def tiles_at_once(cells: Sequence[Cell], dense: bool) -> np.ndarray:
    """By cell, how many records the program reads or writes at once. In a dense layout, ragged items go by rows."""
    return np.array([1 if dense and cell.bucket else cell.tile for cell in cells], np.int64)


def slab_length(name: str, elements: int) -> int:
    """A length that keeps every device's row aligned, and every offset within int32."""
    length = max(1, -(-elements // 64)) * 64
    if length > LONGEST_SLAB:
        raise RaggedError(
            f"A device's {name} slab would have {length:,} elements, beyond the {INT32_MAX:,} that its offsets "
            "can address. Use smaller batches, a smaller max_bytes or more devices."
        )
    return length


class Stretch(NamedTuple):
    """Items that follow one another in a placement."""

    positions: np.ndarray  # (items,): in the input.
    lengths: np.ndarray  # (items, symbols), with ones where a signature has fewer symbols.

    @classmethod
    def joined(cls, stretches: Sequence["Stretch"]) -> "Stretch":
        return stretches[0] if len(stretches) == 1 else cls(*map(np.concatenate, zip(*stretches)))


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """The items of one launch, ordered by device, then by cell, and then by position."""

    counts: np.ndarray  # (devices, cells)
    stretches: Sequence[Stretch]  # Each of whole runs. Very many items are not copied into one, unless somebody asks.
    in_source: np.ndarray | None = None  # By position in the input, that in a `Loader`'s source. Errors name it.
    _rows: dict[Hashable, int] = dataclasses.field(default_factory=dict, init=False, repr=False)  # For `rows`.

    @classmethod
    def of(cls, counts: np.ndarray, index: np.ndarray, lengths: np.ndarray) -> "Placement":
        return cls(counts, [Stretch(index, lengths)])

    @property
    def size(self) -> int:
        return self.runs[-1][2].stop if self.runs else 0

    @functools.cached_property
    def _whole(self) -> Stretch:
        return Stretch.joined(self.stretches)

    @property
    def index(self) -> np.ndarray:
        """By item, its position in the input."""
        return self._whole.positions

    @property
    def lengths(self) -> np.ndarray:
        return self._whole.lengths

    @functools.cached_property
    def _firsts(self) -> list[int]:
        return list(itertools.accumulate((len(one.positions) for one in self.stretches[:-1]), initial=0))

    def within(self, items: slice) -> list[Stretch]:
        """Views of those items. The items of one run are one stretch."""
        start = bisect.bisect_right(self._firsts, items.start) - 1
        stop = bisect.bisect_left(self._firsts, items.stop, start + 1)
        found = []
        for first, (positions, lengths) in zip(self._firsts[start:stop], self.stretches[start:stop]):
            rows = slice(max(items.start - first, 0), items.stop - first)
            found.append(Stretch(positions[rows], lengths[rows]))
        return found

    def at(self, items: slice) -> Stretch:
        if len(self.stretches) > 1:
            return Stretch.joined(self.within(items))
        positions, lengths = self.stretches[0]
        return Stretch(positions[items], lengths[items])

    @functools.cached_property
    def runs(self) -> list[tuple[int, int, slice]]:
        """Each device and cell that has items, and which ones."""
        found = []
        start = 0
        for device, counts in enumerate(self.counts.tolist()):
            for cell, count in enumerate(counts):
                if count:
                    found.append((device, cell, slice(start, start + count)))
                    start += count
        return found

    @functools.cached_property
    def cell(self) -> np.ndarray:
        devices, cells = self.counts.shape
        return np.repeat(np.tile(np.arange(cells), devices), self.counts.ravel())

    @functools.cached_property
    def device(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts.sum(axis=1))

    def only(self, devices: Sequence[int]) -> "Placement":
        """As if the other devices had no items."""
        return self if len(devices) == len(self.counts) else self.where(np.isin(self.device, devices))

    def where(self, kept: np.ndarray) -> "Placement":
        """Of the items for which `kept` is true."""
        places = self.device[kept] * self.counts.shape[1] + self.cell[kept]
        counts = np.bincount(places, minlength=self.counts.size).reshape(self.counts.shape)
        return Placement.of(counts, self.index[kept], self.lengths[kept])

    def in_cells(self, cells: range) -> "Placement":
        """For a layout of just those."""
        kept = (cells.start <= self.cell) & (self.cell < cells.stop)
        return Placement.of(self.counts[:, cells.start : cells.stop], self.index[kept], self.lengths[kept])

    def firsts(self) -> dict[int, int]:
        """For each cell that has items, the earliest of them."""
        starts = [(self.index.item(run.start), cell) for _, cell, run in self.runs]
        return {cell: first for first, cell in sorted(starts, reverse=True)}

    def elements(self, cells: Sequence[Cell]) -> dict[str, np.ndarray]:
        """By slab, the length of each item's record without its padding."""
        found = {name: np.zeros(len(self.index), np.int64) for name in record_sizes([cell.record for cell in cells])}
        for _, cell, run in self.runs:
            for field in cells[cell].record.fields:
                dims = (sizes.evaluate(dim, self.lengths[run].T) for dim in field.leaf.stored.dims)
                found[field.slab][run] += math.prod(dims)
        return found

    def total(self, field: LeafLayout, run: slice) -> int:
        """The elements of one leaf in a run of items, without padding."""
        return field.width * self.rows(field.ragged, run)

    def rows(self, dims: tuple[Size, ...], run: slice) -> int:
        """The sum, over some items, of the product of these ragged sizes."""
        if not dims:
            return run.stop - run.start
        key = dims, run.start, run.stop
        if key not in self._rows:
            lengths = self.at(run).lengths.T
            rows = functools.reduce(operator.mul, [sizes.evaluate(dim, lengths) for dim in dims])
            self._rows[key] = int(np.add.reduce(rows))
        return self._rows[key]

    def slots(self, cells: Sequence[Cell]) -> int:
        """How many any device reads. Its last tile in a cell may overhang."""
        held = [0] * len(self.counts)
        most = 0
        for device, cell, run in self.runs:
            count = run.stop - run.start
            most = max(most, held[device] + count + -count % cells[cell].tile)
            held[device] += count
        return most

    def reach(self, cells: Sequence[Cell], dense: bool) -> dict[str, int]:
        """By slab that has items, how far any device reads."""
        held: dict[tuple[str, int], int] = collections.defaultdict(int)
        most: dict[str, int] = collections.defaultdict(int)
        for device, position, run in self.runs:
            cell = cells[position]
            count = run.stop - run.start
            if dense:
                for field in cell.record.fields:
                    held[field.slab, device] += self.total(field, run)
            for name, size in cell.record.sizes.items():
                if not dense:
                    held[name, device] += count * size
                overhang = 0 if dense and cell.bucket else -count % cell.tile
                most[name] = max(most[name], held[name, device] + overhang * size)
        return most

    def starts(self, layout: Layout) -> list[dict[str, int]]:
        """By run and slab, the offset of its first record, where records are padded."""
        ends: dict[tuple[str, int], int] = {}
        found = []
        for device, cell, run in self.runs:
            starts = {}
            for name, size in layout.cells[cell].record.sizes.items():
                starts[name] = ends.get((name, device), 0)
                ends[name, device] = starts[name] + (run.stop - run.start) * size
            found.append(starts)
        return found

    @classmethod
    def from_table(cls, layout: Layout, table: np.ndarray) -> "Placement":
        counts, slots = split_table(layout, table.astype(np.int64))
        rows = slots[np.arange(layout.slots) < counts.sum(axis=1, keepdims=True)]
        return cls.of(counts, rows[:, 0], rows[:, 1:])


def table_length(layout: Layout) -> int:
    return len(layout.cells) + layout.slots * layout.width


def split_table(layout: Layout, table: Table) -> tuple[Table, Table]:
    """The counts and the slots, of one device's table or of all."""
    cells = len(layout.cells)
    slots = table[..., cells:].reshape(*table.shape[:-1], layout.slots, layout.width)
    return cast("tuple[Table, Table]", (table[..., :cells], slots))
