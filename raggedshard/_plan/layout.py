"""Where items lie in the slabs.

A device's slab holds its items cell by cell, each as one *record*: its leaves of that dtype, padded
to the cell's bucket, end to end. Offsets thus follow from the number of items in each cell. The
table gives those counts, and then a *slot* per item: its position in the input, and its lengths.

In a *dense* layout the records are not padded, and offsets follow from the lengths. It is for a staged program,
beside which there may be cells of one exact shape.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, StaticLeaf, Structure
from raggedshard._core.rungs import PackLayout
from raggedshard._core.sizes import INT32_MAX, Shape
from raggedshard._plan.signature import Signature

_NOTHING = Structure.of(jax.tree.structure(0), (StaticLeaf(object()),))


class LeafLayout(NamedTuple):
    """One leaf's place in a record."""

    leaf: Leaf
    slab: str
    start: int
    stop: int
    shape: Shape  # Padded, as stored.


class RecordLayout(NamedTuple):
    fields: tuple[LeafLayout, ...]
    sizes: dict[str, int]  # Elements, by slab.
    nbytes: int


@functools.lru_cache(maxsize=4096)
def record_of(leaves: tuple[Leaf, ...], bucket: Shape) -> RecordLayout:
    fields, totals, nbytes = [], {}, 0
    for leaf in leaves:
        dtype, count = leaf.stored.dtype, leaf.elements(bucket)
        start = totals.get(dtype.name, 0)
        totals[dtype.name] = start + count
        nbytes += count * dtype.itemsize
        fields.append(LeafLayout(leaf, dtype.name, start, start + count, leaf.stored.padded(bucket)))
    return RecordLayout(tuple(fields), totals, nbytes)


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


def overhangs(cells: Sequence[Cell]) -> dict[str, int]:
    """By slab of a dense layout, how far past its items the last tile of a cell of one shape may read."""
    found: dict[str, int] = {}
    for cell in cells:
        for name, size in cell.record.sizes.items():
            found[name] = max(found.get(name, 0), 0 if cell.bucket else (cell.tile - 1) * size)
    return found


def extent(counts: np.ndarray, tiles: np.ndarray, sizes: np.ndarray) -> int:
    """How far any device reads when it takes whole tiles. Its last one in a cell may overhang."""
    held = counts * sizes
    return int((np.cumsum(held, axis=1) - held + -(-counts // tiles) * tiles * sizes).max(initial=0))


def slab_length(name: str, elements: int) -> int:
    """A length that keeps every device's row aligned, and every offset within int32."""
    length = max(1, -(-elements // 64)) * 64
    if length > INT32_MAX:
        raise RaggedError(
            f"A device's {name} slab would have {length:,} elements, beyond the {INT32_MAX:,} that its offsets "
            "can address. Use smaller batches, a smaller max_bytes or more devices."
        )
    return length


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """The items of one launch, ordered by device and then by cell."""

    counts: np.ndarray  # (devices, cells)
    index: np.ndarray  # (items,): positions in the input.
    lengths: np.ndarray  # (items, symbols), with ones where a signature has fewer symbols.
    in_source: np.ndarray | None = None  # By position in the input, that in a `Loader`'s source. Errors name it.

    def runs(self) -> Iterator[tuple[int, int, slice]]:
        """Each device and cell that has items, and which ones."""
        start = 0
        devices, cells = np.nonzero(self.counts)
        for device, cell, count in zip(devices.tolist(), cells.tolist(), self.counts[devices, cells].tolist()):
            yield device, cell, slice(start, start + count)
            start += count

    @functools.cached_property
    def cell(self) -> np.ndarray:
        devices, cells = self.counts.shape
        return np.repeat(np.tile(np.arange(cells), devices), self.counts.ravel())

    @functools.cached_property
    def device(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts.sum(axis=1))

    def only(self, devices: Sequence[int]) -> "Placement":
        """As if the other devices had no items."""
        if len(devices) == len(self.counts):
            return self
        kept = np.isin(np.arange(len(self.counts)), devices)
        return Placement(self.counts * kept[:, None], self.index[kept[self.device]], self.lengths[kept[self.device]])

    def elements(self, cells: Sequence[Cell]) -> dict[str, np.ndarray]:
        """By slab, the length of each item's record without its padding."""
        found = {name: np.zeros(len(self.index), np.int64) for name in record_sizes([cell.record for cell in cells])}
        for _, cell, run in self.runs():
            for field in cells[cell].record.fields:
                dims = (sizes.evaluate(dim, self.lengths[run].T) for dim in field.leaf.stored.dims)
                found[field.slab][run] += math.prod(dims)
        return found

    def total(self, field: LeafLayout, run: slice) -> int:
        """The elements of one leaf in a run of items, without padding."""
        dims = [sizes.evaluate(dim, self.lengths[run].T) for dim in field.leaf.stored.dims]
        ragged = [dim for dim in dims if isinstance(dim, np.ndarray)]
        fixed = math.prod(int(dim) for dim in dims if not isinstance(dim, np.ndarray))
        return fixed * int(functools.reduce(operator.mul, ragged).sum() if ragged else run.stop - run.start)

    def reach(self, cells: Sequence[Cell], dense: bool) -> dict[str, int]:
        """By slab, how far any device reads."""
        if dense:
            held = {name: [room] * len(self.counts) for name, room in overhangs(cells).items()}
            for device, cell, run in self.runs():
                for field in cells[cell].record.fields:
                    held[field.slab][device] += self.total(field, run)
            return {name: max(own) for name, own in held.items()}
        tiles = np.array([cell.tile for cell in cells], np.int64)
        return {name: extent(self.counts, tiles, n) for name, n in record_sizes([c.record for c in cells]).items()}

    def starts(self, layout: Layout) -> dict[str, list[list[int]]]:
        """By slab, device and cell, the offset of the first record."""
        held = {name: self.counts * sizes for name, sizes in layout.record_sizes.items()}
        return {name: (np.cumsum(sizes, axis=1) - sizes).tolist() for name, sizes in held.items()}

    def write_table(self, layout: Layout, table: np.ndarray) -> None:
        cells = len(layout.cells)
        table[:, :cells] = self.counts
        slots = table[:, cells : cells + layout.slots * layout.width].reshape(-1, layout.slots, layout.width)
        ends = self.counts.sum(axis=1).cumsum().tolist()
        for own, start, stop in zip(slots, [0, *ends], ends):
            own[: stop - start, 0] = self.index[start:stop]
            own[: stop - start, 1:] = self.lengths[start:stop, : layout.width - 1]

    @classmethod
    def from_table(cls, layout: Layout, table: np.ndarray) -> "Placement":
        counts, slots = split_table(layout, table.astype(np.int64))
        rows = slots[np.arange(layout.slots) < counts.sum(axis=1, keepdims=True)]
        return cls(counts, rows[:, 0], rows[:, 1:])


def table_length(layout: Layout) -> int:
    return len(layout.cells) + layout.slots * layout.width


def split_table(layout: Layout, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The counts and the slots, of one device's table or of all. It also takes JAX arrays."""
    cells = len(layout.cells)
    return table[..., :cells], table[..., cells:].reshape(*table.shape[:-1], layout.slots, layout.width)
