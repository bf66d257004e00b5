"""A small warm call, whose time would otherwise go into planning it.

Nothing is decided here. An item takes the shortcut only if a planned call has sent one of the same shapes and dtypes to
a cell of this executable, and items are dealt as the planner deals them, so the results have the same bits.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import NamedTuple

import jax
import numpy as np

from raggedshard._batch import host, host_reader
from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_key
from raggedshard._core.sizes import Shape
from raggedshard._jax.types import Array
from raggedshard._plan.balance import deal_items, deal_tiles
from raggedshard._plan.layout import Cell, Layout, table_length
from raggedshard._plan.recipe import Deal
from raggedshard._plan.schedule import Schedule
from raggedshard._run.program.executable import Executable
from raggedshard._run.program.totals import Finished

MOST_ITEMS = 128  # A warm call with more is always planned.
_MOST_SHAPES = 2**14
# A device's share. The planner does not learn what these calls waste, so that must cost less than planning does.
_MOST_WORK = 2**25
_MOST_BYTES = 2**20


class _Span(NamedTuple):
    """Where one leaf lies in a record."""

    slab: str
    start: int
    stop: int
    shape: Shape
    real: tuple[slice | EllipsisType, ...]


class _Record(NamedTuple):
    spans: list[_Span]
    sizes: dict[str, int]  # By slab.


class _Known(NamedTuple):
    """What follows from an item's shapes."""

    cell: int
    lengths: tuple[int, ...]
    packed: float  # Its work on packed rows.
    work: float
    item: _Record
    result: _Record


def _key(item: object) -> tuple[Hashable, Sequence[np.ndarray]]:
    """With the item's leaves. The key is `None` unless all are NumPy arrays."""
    if type(item) is np.ndarray:
        return (item.shape, item.dtype), (item,)
    leaves, treedef = jax.tree_util.default_registry.flatten(item)
    if not all(type(leaf) is np.ndarray or isinstance(leaf, np.number) for leaf in leaves):
        return None, leaves
    return (treedef, *((leaf.shape, leaf.dtype) for leaf in leaves)), leaves


def _record(cell: Cell, lengths: Sequence[int], dense: bool) -> _Record:
    record = _Record([], dict.fromkeys(cell.record.sizes, 0))
    for field in cell.record.fields:
        true = tuple(int(sizes.evaluate(dim, lengths)) for dim in field.leaf.dims)
        shape = true if dense else field.shape
        start = record.sizes[field.slab]
        record.sizes[field.slab] += math.prod(shape)
        record.spans.append(_Span(field.slab, start, record.sizes[field.slab], shape, (*map(slice, true), ...)))
    return record


class Shortcut:
    """For one executable, which a call on NumPy items has just run alone."""

    def __init__(self, executable: Executable, results: Layout, costs: np.ndarray) -> None:
        layout = executable.layout
        self.executable = executable
        self._results = results
        self._costs = costs
        self._known: dict[Hashable, _Known] = {}
        self._tiles = np.array([cell.tile for cell in layout.cells])
        self._devices = functools.lru_cache(1024)(self._deal)
        # A last tile may overhang, unless its records have no padding.
        self._slots = layout.slots - int(self._tiles.max())
        overhang = np.array([0 if layout.dense and cell.bucket else cell.tile - 1 for cell in layout.cells])
        self._room = {name: n - int((overhang * layout.record_sizes[name]).max()) for name, n in layout.slabs}

    @classmethod
    def of(cls, executable: Executable, schedule: Schedule, max_bytes: int) -> "Shortcut | None":
        """`None` unless the program is small, and its results lie alike in every call."""
        results = executable.constant_results
        if results is None or not isinstance(schedule.account, Deal):
            return None
        if max(executable.layout.nbytes, results.nbytes) > min(_MOST_BYTES, max_bytes):
            return None
        if any(is_key(leaf.dtype) for cell in results.cells for leaf in cell.signature.leaves):
            return None
        return cls(executable, results, schedule.account.recipe.costs)

    def learn(self, items: Sequence[object], schedule: Schedule) -> None:
        """From the plan of a call on these items."""
        if len(self._known) > _MOST_SHAPES:
            return
        layout = self.executable.layout
        (placement,) = schedule.launches
        packed = np.zeros(len(items)) if schedule.report.packed is None else schedule.report.packed
        columns = placement.index, placement.cell, placement.lengths, packed
        for index, position, lengths, rows in zip(*(column.tolist() for column in columns)):
            cell = layout.cells[position]
            if cell.signature.structure.numbers:  # Equal keys could differ in those.
                continue
            key, leaves = _key(items[index])
            if key is not None and key not in self._known and len(leaves) == len(cell.record.fields):
                item = _record(cell, lengths, layout.dense)
                result = _record(self._results.cells[position], lengths, False)
                self._known[key] = _Known(
                    position, tuple(lengths), rows, rows + self._costs.item(position), item, result
                )

    def run(self, items: Sequence[object], shared: Sequence[Array]) -> tuple[Finished | None, list[object]] | None:
        """What was reduced, and each item's result; `None` if the call must be planned."""
        layout = self.executable.layout
        found: list[_Known] = []
        leaves = []
        for item in items:
            key, own = _key(item)
            known = self._known.get(key)
            if known is None:
                return None
            found.append(known)
            leaves.append(own)
        if len(items) > layout.capacity or sum(known.work for known in found) > _MOST_WORK * layout.devices:
            return None
        order = sorted(range(len(items)), key=[known.cell for known in found].__getitem__)
        held: list[list[int]] = [[] for _ in range(layout.devices)]
        for index, device in zip(order, self._devices(tuple([(found[i].cell, found[i].packed) for i in order]))):
            held[device].append(index)
        table = host.staging((layout.devices, table_length(layout)), np.int32)
        slabs = {name: host.staging((layout.devices, length), name) for name, length in layout.slabs}
        if not self._write(held, found, leaves, table, slabs):
            return None
        sent, *others = host.to_devices([table, *slabs.values()], self.executable.data_mesh)
        reduced, results = self.executable.call(shared, sent, dict(zip(slabs, others)))
        return reduced, self._read(held, found, results)

    def _deal(self, items: tuple[tuple[int, float], ...]) -> list[int]:
        """The device of each item, from its cell and its work on packed rows."""
        cell, packed = map(np.array, zip(*items))
        tiled = packed == 0
        devices = np.arange(self.executable.layout.devices)
        members = np.bincount(cell[tiled], minlength=len(self._tiles))
        held, loads = deal_tiles(members, self._tiles, self._costs, np.zeros(len(devices)), False)
        device = np.empty(len(cell), np.int64)
        device[tiled] = np.tile(devices, len(members)).repeat(held.T.ravel())
        device[~tiled] = deal_items((packed + self._costs[cell])[~tiled], loads)
        return device.tolist()

    def _write(
        self,
        held: list[list[int]],
        found: list[_Known],
        leaves: list[Sequence[np.ndarray]],
        table: np.ndarray,
        slabs: dict[str, np.ndarray],
    ) -> bool:
        """Whether the items fit the table and the slabs, and integers their dtype."""
        for device, own in enumerate(held):
            if len(own) > self._slots:
                return False
            counts = [0] * len(self._tiles)
            slots: list[int] = []
            ends = dict.fromkeys(slabs, 0)
            for index in own:
                known = found[index]
                starts = ends.copy()
                counts[known.cell] += 1
                slots += (index, *known.lengths)
                for name, size in known.item.sizes.items():
                    ends[name] += size
                    if ends[name] > self._room[name]:
                        return False
                for leaf, (name, start, stop, shape, real) in zip(leaves[index], known.item.spans):
                    block = slabs[name][device, starts[name] + start : starts[name] + stop]
                    if leaf.dtype != block.dtype and not _fits(leaf, block.dtype):
                        return False
                    block.reshape(shape)[real] = leaf
            table[device, : len(counts) + len(slots)] = counts + slots
        return True

    def _read(self, held: list[list[int]], found: list[_Known], slabs: dict[str, Array]) -> list[object]:
        rows = {name: host.from_devices(slab, self._results) for name, slab in slabs.items()}
        results: list[object] = [None] * len(found)
        for device, own in enumerate(held):
            left = {name: row[device] for name, row in rows.items()}
            for index in own:
                record = found[index].result
                arrays = [
                    host_reader.frozen_copy(left[name][start:stop].reshape(shape)[real])
                    for name, start, stop, shape, real in record.spans
                ]
                results[index] = self._results.cells[found[index].cell].signature.structure.build(arrays)
                for name, size in record.sizes.items():
                    left[name] = left[name][size:]
        return results


def _fits(leaf: np.ndarray, dtype: np.dtype) -> bool:
    try:
        check_fits(leaf, dtype, str)
    except RaggedError:
        return False
    return True
