"""Copy items into slabs, with NumPy alone, so that nothing compiles per shape."""

import itertools
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from numpy.typing import DTypeLike

from raggedshard._batch import host
from raggedshard._batch.arrays import Arrays, Column
from raggedshard._batch.host import Parts
from raggedshard._batch.joined import Joined
from raggedshard._core import sizes
from raggedshard._core.leaves import is_key
from raggedshard._core.worker import map_on_cores
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Cell, Layout, LeafLayout, Placement, split_table, table_length

_MANY = 16  # Small arrays, from which they are joined before they are copied.
_MOST_JOINED = 2**9
_SMALL_BYTES = 2**12  # Of such an array.
_CACHED_BYTES = 2**19


def write(layout: Layout, placement: Placement, arrays: Arrays, devices: Sequence[int]) -> dict[str, np.ndarray]:
    """Those devices' rows of the slabs for a launch. `arrays` has the leaves of every item of the call."""
    # Nobody sees a dense slab but its program, for which rows past the end may hold anything.
    slabs = {name: host.staging((len(devices), length), name, not layout.dense) for name, length in layout.slabs}
    rows = {name: {device: slab[row] for row, device in enumerate(devices)} for name, slab in slabs.items()}
    (_write_dense if layout.dense else _write_padded)(layout, placement.only(devices), arrays, rows)
    return slabs


def _write_padded(layout: Layout, placement: Placement, arrays: Arrays, slabs: dict[str, Parts]) -> None:
    for (_, _, run), views in zip(placement.runs, host.blocks(layout, placement, slabs)):
        index, lengths = placement.at(run)
        for (field, block), (values, ready) in zip(views, arrays.take(index)):
            if not block.size:
                continue
            values = values if ready else _as_stored(values, field)
            if field.has_ragged_rows:
                for row, value in enumerate(values):
                    block[(row, *map(slice, value.shape))] = value
            elif ready and len(values) >= _MANY and block[0].nbytes <= _SMALL_BYTES:
                _write_joined(block, values, field, lengths)
            elif field.ragged:
                for row, value in enumerate(values):
                    block[row, : len(value)] = value
            else:
                for row, value in enumerate(values):
                    block[row] = value


def _as_stored(values: Sequence[Array], field: LeafLayout) -> Sequence[Array]:
    if not is_key(field.leaf.dtype):
        return values
    with compat.eagerly():
        return [jax.random.key_data(value) for value in values]


def _write_dense(layout: Layout, placement: Placement, arrays: Arrays, slabs: dict[str, Parts]) -> None:
    free = {name: dict(rows) for name, rows in slabs.items()}  # What is left of each.
    small = {
        name for name, length in layout.slabs if length * np.dtype(name).itemsize < 4 * placement.size * _SMALL_BYTES
    }
    large: list[tuple[np.ndarray, np.ndarray]] = []  # Where each is to go.
    for device, cell, run in placement.runs:
        for name, source, may_wait in _dense_sources(layout.cells[cell], placement, run, arrays, small):
            target = free[name][device][: source.size].reshape(source.shape)
            free[name][device] = free[name][device][source.size :]
            if source.nbytes >= _CACHED_BYTES and may_wait:
                large.append((target, source))
            else:
                target[...] = source
    if large:
        map_on_cores(lambda pair: np.copyto(*pair, casting="unsafe"), large, sum(x.nbytes for _, x in large))


def _dense_sources(
    cell: Cell, placement: Placement, run: slice, arrays: Arrays, small: set[str]
) -> Iterable[tuple[str, np.ndarray, bool]]:
    """For each slab, arrays with a run's elements in order, and whether copying each may wait.

    Those for a slab of `small` items are joined first, and are best copied while they are in the cache.
    """
    fields = cell.record.fields
    index = placement.at(run).positions
    columns: list[Column] = []
    for name, leaves in cell.record.leaves.items():
        if len(leaves) == 1 and len(index) > _MOST_JOINED:
            whole = arrays.end_to_end(index, leaves[0], placement.total(fields[leaves[0]], run))
            if whole is not None:
                yield name, whole, True
                continue
        columns = columns or arrays.take(index)
        values = [_converted(fields[leaf], columns[leaf]) for leaf in leaves]
        for source in _pieces(values, name, name in small):
            yield name, source, name not in small


def _converted(field: LeafLayout, column: Column) -> Sequence[Array]:
    if column.ready:
        return column.values
    return [np.asarray(value, field.slab) for value in _as_stored(column.values, field)]


def _pieces(columns: Sequence[Sequence[Array]], dtype: str, small: bool) -> Iterable[np.ndarray]:
    """Arrays with the columns' elements, item by item."""
    joined = [column for column in columns if isinstance(column, Joined)]
    if len(joined) == len(columns):
        return [_interleaved(joined, dtype)]
    values = columns[0] if len(columns) == 1 else list(itertools.chain.from_iterable(zip(*columns)))
    if not small:
        return map(np.asarray, values)
    return (_flat(values[first : first + _MOST_JOINED], dtype) for first in range(0, len(values), _MOST_JOINED))


def _interleaved(columns: Sequence[Joined], dtype: str) -> np.ndarray:
    """The columns' elements, item by item."""
    if len(columns) == 1:
        return columns[0].flat
    lengths = np.stack([np.diff(column.offsets) * column.width for column in columns], axis=1)
    numbers = np.arange(len(columns), dtype=np.min_scalar_type(len(columns)))
    owners = np.tile(numbers, len(lengths)).repeat(lengths.ravel())
    elements = np.empty(len(owners), dtype)
    for number, column in zip(numbers, columns):
        elements[owners == number] = column.flat
    return elements


def _flat(values: Sequence[Array], dtype: DTypeLike) -> np.ndarray:
    """The arrays' elements, end to end. For many small ones, joining bytes is several times faster than NumPy."""
    if isinstance(values, Joined):
        return values.flat
    if len(values) == 1:
        return np.ravel(values[0])
    try:
        return np.frombuffer(b"".join(values), dtype)  # pyright: ignore[reportArgumentType]
    except (TypeError, ValueError):  # One is not contiguous, or the dtype is none of NumPy's own.
        return np.concatenate(values, axis=None)


def _write_joined(block: np.ndarray, values: Sequence[Array], field: LeafLayout, lengths: np.ndarray) -> None:
    """For many small arrays, two copies in bulk are faster than one copy each."""
    if block.nbytes > _CACHED_BYTES:  # In halves, until what is joined stays in the cache.
        for half in slice(len(block) // 2), slice(len(block) // 2, None):
            _write_joined(block[half], values[half], field, lengths[half])
        return
    joined = _flat(values, block.dtype)
    if not field.ragged:
        block[...] = joined.reshape(block.shape)
        return
    row = np.dtype((np.void, block[0, 0].nbytes))
    real = np.arange(block.shape[1]) < sizes.tabulate(field.leaf.dims[:1], lengths)
    block.reshape(len(block), -1).view(row)[real] = joined.view(row)


def write_table(layout: Layout, placement: Placement) -> np.ndarray:
    length = table_length(layout)
    # Each row is aligned, as a slab's is, or its device would copy it.
    table = host.staging((layout.devices, length + -length % 16), np.int32, zeroed=False)[:, :length]
    counts, slots = split_table(layout, table)
    counts[...] = placement.counts
    firsts = list(itertools.accumulate(map(sum, placement.counts.tolist()), initial=0))

    def write_slots(device: int) -> None:
        free = slots[device]
        for positions, lengths in placement.within(slice(*firsts[device : device + 2])):
            free[: len(positions), 0] = positions
            free[: len(positions), 1:] = lengths[:, : layout.width - 1]
            free = free[len(positions) :]
        free[:] = 0

    map_on_cores(write_slots, range(layout.devices), 8 * layout.width * placement.size)
    return table
