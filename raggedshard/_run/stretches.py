"""A warm call on a crowd with one set of offsets, whose time would otherwise go into planning it.

As in `shortcut.py`, nothing is decided here. Items go only where the planner would send them, to the executable that it
chose last, and each device takes the stretch that the planner would give it, so the results have the same bits.
"""

import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch import eager
from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_key, static_numbers
from raggedshard._jax import compat
from raggedshard._plan import crowd
from raggedshard._plan.layout import extent, split_table, table_length
from raggedshard._run.program.executable import Executable

_LONGEST = 2**13
_EMPTIEST = 8  # A call that fills less of the layout is planned, so that the layout can shrink.


def key_of(items: Any) -> Hashable:
    """For items in columns, what they have in common besides one set of offsets. `None` if they do not qualify."""
    offsets, leaves = items.columns[0].offsets, [column.rows for column in items.columns]
    if len(items) < crowd.CROWD or any(column.single or column.offsets is not offsets for column in items.columns):
        return None
    for leaf in leaves:
        is_plain = isinstance(leaf, jax.Array) and not isinstance(leaf, compat.Tracer) and not leaf.weak_type
        if not (type(leaf) is np.ndarray or is_plain) or is_key(leaf.dtype):
            return None
    return items.treedef, static_numbers(items.treedef), *((leaf.dtype, leaf.shape[1:]) for leaf in leaves)


class _Cells(NamedTuple):
    full: int
    empty: int | None  # That of the items with no rows.


class Stretches:
    """For one executable, which a planned call on items of this `key` has just run alone."""

    def __init__(self, executable: Executable, key: Hashable, cells: _Cells, lengths: range) -> None:
        self.executable, self._key, self._cells, self._lengths = executable, key, cells, lengths

    @classmethod
    def learn(
        cls, executable: Executable, key: Hashable, counts: np.ndarray, conditions: Callable[[Any], Any]
    ) -> "Stretches | None":
        """From the call's `counts` by device and cell. `conditions` gives those under which a trace holds."""
        layout, results = executable.layout, executable.constant_results
        used = np.flatnonzero(counts.sum(axis=0)).tolist()
        full = [cell for cell in used if layout.cells[cell].bucket]
        empty = [cell for cell in used if not layout.cells[cell].bucket]
        if not layout.dense or results is None or len(full) != 1 or len(empty) > 1:
            return None
        cell, trace = layout.cells[full[0]], executable.traces[full[0]]
        if trace is None or trace.staged is None or trace.staged.item_stages or cell.bucket[0] >= _LONGEST:
            return None
        if any(leaf.dims[0] != sizes.symbol(0) for leaf in cell.signature.leaves) or layout.width != 2:
            return None
        if any(layout.cells[one].record.nbytes for one in empty) or any(is_key(x.dtype) for x in trace.results):
            return None
        if any(executable.traces[one].results_form != trace.results_form for one in empty):  # pyright: ignore
            return None
        if sum(one.signature == cell.signature for one in layout.cells) > 1:
            return None
        (broken,) = np.nonzero(~sizes.all_hold(conditions(trace), np.arange(1, cell.bucket[0] + 1)[:, None]))
        lengths = range(int(broken.max(initial=-1)) + 2, cell.bucket[0] + 1)
        return cls(executable, key, _Cells(full[0], empty[0] if empty else None), lengths)

    def run(self, items: Any, shared: Sequence[Any]) -> tuple[Any, Any] | None:
        """What was reduced, and the stacked results; `None` if the call must be planned."""
        layout, offsets, count = self.executable.layout, items.columns[0].offsets, len(items)
        if key_of(items) != self._key or not layout.slots * layout.devices / _EMPTIEST <= count <= layout.capacity:
            return None
        work = self.executable.traces[self._cells.full].staged.packed_work  # pyright: ignore[reportOptionalMemberAccess]
        rows = np.diff(offsets[edges := crowd.edges(count)])[:, None]
        if (cuts := crowd.cut(edges, rows, work, np.zeros(layout.devices))) is None:
            return None
        spans = list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))
        table = eager.staging((layout.devices, table_length(layout)), np.int32)
        slabs = {name: eager.staging((layout.devices, length), name, False) for name, length in layout.slabs}

        def write(device: int) -> Any:
            own = [column[spans[device]] for column in items.columns]
            order = self._write_table(own[0].offsets, spans[device].start, table[device])
            return order if order and self._write_rows(own, {k: slab[device] for k, slab in slabs.items()}) else None

        # NumPy lets go of the interpreter's lock, and until the launch the devices leave their cores free.
        with ThreadPoolExecutor(min(layout.devices, os.cpu_count() or 1)) as pool:
            if None in (orders := list(pool.map(write, range(layout.devices)))):
                return None
            reduced, results = self.executable.call(
                shared, *eager.to_devices((table, slabs), self.executable.data_mesh)
            )
            return reduced, self._read(results, spans, orders, pool.map)

    def _write_table(self, offsets: np.ndarray, first: int, table: np.ndarray) -> dict[int, Any] | None:
        """One device's. By cell in order, which items of the stretch lie there; `None` if any does not fit."""
        layout, (full, empty) = self.executable.layout, self._cells
        counts, slots = split_table(layout, table)
        if offsets[-1] - offsets[0] > sizes.INT32_MAX:
            return None
        lengths = np.subtract(offsets[1:], offsets[:-1], out=np.empty(len(offsets) - 1, np.int32), casting="unsafe")
        members: dict[int, Any] = {full: slice(None)}
        if not lengths.all():
            if empty is None:
                return None
            members = dict(sorted({full: np.flatnonzero(has := lengths > 0), empty: np.flatnonzero(~has)}.items()))
        own, counts[:] = lengths[members[full]], 0
        if len(own) and not (int(own.min()) in self._lengths and int(own.max()) in self._lengths):
            return None
        for cell, which in members.items():
            counts[cell] = len(own) if cell == full else len(which)
        tiles = np.array([cell.tile for cell in layout.cells])
        if extent(counts[None].astype(np.int64), tiles, np.ones_like(tiles)) > layout.slots:
            return None
        for (cell, which), held in zip(members.items(), np.split(slots, counts[list(members)].cumsum())):
            whole = isinstance(which, slice)
            held[:, 0] = np.arange(first, first + len(held), dtype=np.int32) if whole else which + first
            held[:, 1] = own if cell == full else 1
        return members

    def _write_rows(self, columns: Sequence[Any], slabs: dict[str, np.ndarray]) -> bool:
        """Whether they fit one device's slabs, and integers their dtype."""
        fields = self.executable.layout.cells[self._cells.full].record.fields
        for name in {field.slab for field in fields}:
            own = [column.on_host() for field, column in zip(fields, columns) if field.slab == name]
            try:
                for column in own:
                    check_fits(column.flat, slabs[name].dtype, str)
            except RaggedError:
                return False
            if len(elements := eager.interleaved(own, name)) > len(slabs[name]):
                return False
            slabs[name][: len(elements)] = elements
        return True

    def _read(self, slabs: Any, spans: Sequence[slice], orders: Sequence[Any], each: Any) -> Any:
        layout: Any = self.executable.constant_results
        cell, rows = layout.cells[self._cells.full], {k: eager.from_devices(slab, layout) for k, slab in slabs.items()}
        stacked = [eager.staging((spans[-1].stop, *field.shape), field.slab, False) for field in cell.record.fields]

        def read(device: int) -> None:
            for field, array in zip(cell.record.fields, stacked):
                target, size, start = array[spans[device]], cell.record.sizes[field.slab], 0
                for which in orders[device].values():
                    count = len(target if isinstance(which, slice) else which)
                    records = rows[field.slab][device][start * size : (start := start + count) * size]
                    target[which] = records.reshape(count, size)[:, field.start : field.stop].reshape(
                        count, *field.shape
                    )

        list(each(read, range(len(spans))))
        return cell.signature.structure.build(jax.device_put(stacked))
