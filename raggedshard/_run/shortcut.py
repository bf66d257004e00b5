"""A small warm call, whose time would otherwise go into planning it.

Nothing is decided here. An item takes the shortcut only if a planned call has sent one of the same shapes and dtypes to
a cell of this executable, and items are dealt as the planner deals them, so the results have the same bits.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch import eager
from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_key
from raggedshard._plan.balance import deal
from raggedshard._plan.layout import Cell, overhangs, table_length
from raggedshard._plan.schedule import LayoutPlan
from raggedshard._run.program.executable import Executable

MOST_ITEMS = 128
_MOST_SHAPES = 2**14
# A device's share. The planner does not learn what these calls waste, so that must cost less than planning does.
_MOST_WORK, _MOST_BYTES = 2**25, 2**20


class _Known(NamedTuple):
    """What follows from an item's shapes."""

    cell: int
    lengths: tuple[int, ...]
    packed: float  # Its work on packed rows.
    work: float
    writes: list[tuple[str, int, int, Any, Any]]  # By leaf: the slab, the span in the record, its shape, the real part.
    reads: list[tuple[str, int, int, Any, Any]]  # The same for its results.
    written: dict[str, int]  # By slab, the length of its record,
    read: dict[str, int]  # and of its results'.


def _key(item: Any) -> tuple[Hashable, Sequence[Any]]:
    """With the item's leaves. The key is `None` unless all are NumPy arrays."""
    if type(item) is np.ndarray:
        return (item.shape, item.dtype), (item,)
    leaves, treedef = jax.tree_util.default_registry.flatten(item)
    if not all(type(leaf) is np.ndarray or isinstance(leaf, np.number) for leaf in leaves):
        return None, leaves
    return (treedef, *((leaf.shape, leaf.dtype) for leaf in leaves)), leaves


def _spans(cell: Cell, lengths: Sequence[int], dense: bool) -> tuple[list[Any], dict[str, int]]:
    spans, ends = [], dict.fromkeys(cell.record.sizes, 0)
    for field in cell.record.fields:
        true = [int(sizes.evaluate(dim, lengths)) for dim in field.leaf.dims]
        shape, start = true if dense else field.shape, ends[field.slab]
        ends[field.slab] += math.prod(shape)
        spans.append((field.slab, start, ends[field.slab], shape, (*map(slice, true), ...)))
    return spans, ends


class Shortcut:
    """For one executable, which a call on NumPy items has just run alone."""

    def __init__(self, executable: Executable, part: LayoutPlan, max_bytes: int) -> None:
        self.executable, layout = executable, executable.layout
        self._results, self._costs = executable.constant_results, part.costs
        self._known: dict[Hashable, _Known] = {}
        self._tiles = np.array([cell.tile for cell in layout.cells])
        self._devices = functools.lru_cache(1024)(self._deal)
        # A last tile may overhang.
        self._slots = layout.slots - self._tiles.max()
        self._room = {
            name: length
            - (overhangs(layout.cells)[name] if layout.dense else (self._tiles * layout.record_sizes[name]).max())
            for name, length in layout.slabs
        }
        if self._results is not None:
            has_keys = any(is_key(leaf.dtype) for cell in self._results.cells for leaf in cell.signature.leaves)
            if has_keys or max(layout.nbytes, self._results.nbytes) > min(_MOST_BYTES, max_bytes):
                self._results = None

    def learn(self, items: Sequence[Any], part: LayoutPlan) -> None:
        """From the plan of a call on these items."""
        if self._results is None or len(self._known) > _MOST_SHAPES:
            return
        layout, (placement,), report = self.executable.layout, part.launches, part.report
        packed = {} if report.packed is None else dict(zip(report.index.tolist(), report.packed.tolist()))
        for index, cell, lengths in zip(placement.index.tolist(), placement.cell.tolist(), placement.lengths.tolist()):
            if layout.cells[cell].signature.structure.numbers:  # Equal keys could differ in those.
                continue
            key, leaves = _key(items[index])
            if key is not None and key not in self._known and len(leaves) == len(layout.cells[cell].record.fields):
                writes, written = _spans(layout.cells[cell], lengths, layout.dense)
                reads, read = _spans(self._results.cells[cell], lengths, False)
                rows = packed.get(index, 0.0)
                self._known[key] = _Known(
                    cell, tuple(lengths), rows, rows + self._costs[cell], writes, reads, written, read
                )

    def run(self, items: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, list[Any]] | None:
        """What was reduced, and each item's result; `None` if the call must be planned."""
        layout, found, leaves = self.executable.layout, [], []
        for item in items:
            key, own = _key(item)
            if (known := self._known.get(key)) is None:
                return None
            found.append(known)
            leaves.append(own)
        if len(items) > layout.capacity or sum(known.work for known in found) > _MOST_WORK * layout.devices:
            return None
        order = sorted(range(len(items)), key=[known.cell for known in found].__getitem__)
        held: list[list[int]] = [[] for _ in range(layout.devices)]
        for index, device in zip(order, self._devices(tuple((found[i].cell, found[i].packed) for i in order))):
            held[device].append(index)
        if (arrays := self._write(held, found, leaves)) is None:
            return None
        reduced, slabs = self.executable.call(shared, *eager.to_devices(arrays, self.executable.data_mesh))
        return reduced, self._read(held, found, slabs)

    def _deal(self, items: tuple[tuple[int, float], ...]) -> list[int]:
        cell, packed = map(np.array, zip(*items))
        return deal(cell, packed, self._tiles, self._costs, np.zeros(self.executable.layout.devices)).tolist()

    def _write(self, held: list[list[int]], found: list[_Known], leaves: list[Sequence[Any]]) -> Any:
        """The table and the slabs; `None` if the items overflow them, or an integer its dtype."""
        layout = self.executable.layout
        table = eager.staging((layout.devices, table_length(layout)), np.int32)
        slabs = {name: eager.staging((layout.devices, length), name) for name, length in layout.slabs}
        for device, own in enumerate(held):
            if len(own) > self._slots:
                return None
            counts, slots, ends = [0] * len(layout.cells), [], dict.fromkeys(slabs, 0)
            for index in own:
                known, starts = found[index], ends.copy()
                counts[known.cell] += 1
                slots += (index, *known.lengths)
                for name, size in known.written.items():
                    ends[name] += size
                    if ends[name] > self._room[name]:
                        return None
                for leaf, (name, start, stop, shape, real) in zip(leaves[index], known.writes):
                    block = slabs[name][device, starts[name] + start : starts[name] + stop]
                    if leaf.dtype != block.dtype and not _fits(leaf, block.dtype):
                        return None
                    block.reshape(shape)[real] = leaf
            table[device, : len(counts) + len(slots)] = counts + slots
        return table, slabs

    def _read(self, held: list[list[int]], found: list[_Known], slabs: dict[str, Any]) -> list[Any]:
        assert self._results is not None
        rows = {name: eager.from_devices(slab, self._results) for name, slab in slabs.items()}
        results: list[Any] = [None] * len(found)
        for device, own in enumerate(held):
            starts = dict.fromkeys(rows, 0)
            for index in own:
                known = found[index]
                results[index] = self._results.cells[known.cell].signature.structure.build(
                    eager.frozen_copy(
                        rows[name][device][starts[name] + start : starts[name] + stop].reshape(shape)[real]
                    )
                    for name, start, stop, shape, real in known.reads
                )
                for name, size in known.read.items():
                    starts[name] += size
        return results


def _fits(leaf: Any, dtype: np.dtype) -> bool:
    try:
        check_fits(leaf, dtype, str)
    except RaggedError:
        return False
    return True
