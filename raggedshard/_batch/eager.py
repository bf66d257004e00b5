"""Copy items into slabs and view them again, with NumPy alone, so that nothing compiles per shape."""

import collections
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import numpy as np

from raggedshard._batch.items import Arrays
from raggedshard._batch.joined import Joined
from raggedshard._core import sizes
from raggedshard._core.leaves import is_key
from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import processes
from raggedshard._jax import compat
from raggedshard._plan.layout import Layout, LeafLayout, Placement, table_length

Rows: TypeAlias = dict[int, np.ndarray]  # By device, its part of a slab.

_ALIGNMENT = 64  # From such an address a CPU device takes the buffer itself, not a copy.
_MANY, _MANY_JOINED, _SMALL_BYTES, _JOINED_BYTES = 16, 2**9, 2**12, 2**19
_FEW_ELEMENTS = 2**12
_BYTES_A_THREAD = 2**23


def staging(shape: tuple[int, ...], dtype: Any, zeroed: bool = True) -> np.ndarray:
    """Fresh aligned memory. Never reused, since a live array may share it."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = (np.zeros if zeroed else np.empty)(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def blocks(
    layout: Layout, placement: Placement, slabs: dict[str, Rows]
) -> Iterator[tuple[slice, list[tuple[LeafLayout, np.ndarray]]]]:
    """For each run of items, a view per leaf of shape `(items, *padded)`."""
    starts = placement.starts(layout)
    for device, cell, run in placement.runs():
        record, count = layout.cells[cell].record, run.stop - run.start
        records = {}
        for name, size in record.sizes.items():
            start = starts[name][device][cell]
            records[name] = slabs[name][device][start : start + count * size].reshape(count, size)
        yield run, [(f, records[f.slab][:, f.start : f.stop].reshape(count, *f.shape)) for f in record.fields]


def write(layout: Layout, placement: Placement, arrays: Arrays, devices: Sequence[int]) -> dict[str, np.ndarray]:
    """Those devices' rows of the slabs for a launch. `arrays` has the leaves of every item of the call."""
    # Nobody sees a dense slab but its program, for which rows past the end may hold anything.
    slabs = {name: staging((len(devices), length), name, not layout.dense) for name, length in layout.slabs}
    placement = placement.only(devices)
    if layout.dense:
        _write_dense(layout, placement, arrays, {name: dict(zip(devices, slab)) for name, slab in slabs.items()})
        return slabs
    for run, views in blocks(layout, placement, {name: dict(zip(devices, slab)) for name, slab in slabs.items()}):
        for (field, block), (values, ready) in zip(views, arrays.take(placement.index[run])):
            if not block.size:
                continue
            values = _as_stored(values, field)
            ragged = [not isinstance(dim, int) for dim in field.leaf.dims]
            if ready and not any(ragged[1:]) and _join(block, values, field, placement.lengths[run]):
                continue
            if not any(ragged):
                for row, value in enumerate(values):
                    block[row] = value
            elif not any(ragged[1:]):
                for row, value in enumerate(values):
                    block[row, : len(value)] = value
            else:
                for row, value in enumerate(values):
                    block[(row, *map(slice, value.shape))] = value
    return slabs


def _as_stored(values: Sequence[Any], field: LeafLayout) -> Sequence[Any]:
    if not is_key(field.leaf.dtype):
        return values
    with compat.eagerly():
        return [jax.random.key_data(value) for value in values]


def _write_dense(layout: Layout, placement: Placement, arrays: Arrays, slabs: dict[str, Rows]) -> None:
    ends: dict[tuple[str, int], int] = collections.defaultdict(int)
    large: list[tuple[np.ndarray, np.ndarray]] = []  # Where each is to go.
    for device, cell, run in placement.runs():
        fields, index = layout.cells[cell].record.fields, placement.index[run]
        columns: list[Any] = []
        for name in (name for name, size in layout.cells[cell].record.sizes.items() if size):
            own = [leaf for leaf, field in enumerate(fields) if field.slab == name and field.stop > field.start]
            is_alone = len(index) > _MANY_JOINED and len(own) == 1
            whole = arrays.stretch(index, own[0], placement.total(fields[own[0]], run)) if is_alone else None
            columns = columns or (arrays.take(index) if whole is None else [])
            small = whole is None and 4 * len(placement.index) * _SMALL_BYTES > slabs[name][device].nbytes
            values = [_converted(fields[leaf], *columns[leaf]) for leaf in own] if whole is None else [[whole]]
            for source in _pieces(values, name, small):
                target = slabs[name][device][ends[name, device] :][: source.size].reshape(source.shape)
                ends[name, device] += source.size
                if not small and source.nbytes >= _JOINED_BYTES:
                    large.append((target, source))
                else:
                    target[...] = source
    if large:
        _copy_all(large)


def _converted(field: LeafLayout, values: Sequence[Any], ready: bool) -> Sequence[np.ndarray]:
    return values if ready else [np.asarray(value, field.slab) for value in _as_stored(values, field)]


def _pieces(columns: Sequence[Sequence[np.ndarray]], dtype: Any, small: bool) -> Iterable[np.ndarray]:
    """Arrays with the columns' elements, item by item. `small` ones are joined first."""
    if len(joined := [column for column in columns if isinstance(column, Joined)]) == len(columns):
        return [interleaved(joined, dtype)]
    values = columns[0] if len(columns) == 1 else list(itertools.chain.from_iterable(zip(*columns)))
    if not small:
        return values
    return (_flat(values[first : first + _MANY_JOINED], dtype) for first in range(0, len(values), _MANY_JOINED))


def interleaved(columns: Sequence[Joined], dtype: Any) -> np.ndarray:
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


def _copy_all(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """The devices wait for these copies, so the cores are free to share them."""
    threads = min(sum(source.nbytes for _, source in pairs) // _BYTES_A_THREAD, os.cpu_count() or 1)
    with ThreadPoolExecutor(max(1, threads)) as pool:
        list((pool.map if threads > 1 else map)(lambda pair: np.copyto(*pair, casting="unsafe"), pairs))


def _flat(values: Sequence[np.ndarray], dtype: Any) -> np.ndarray:
    """The arrays' elements, end to end. For many small ones, joining bytes is several times faster than NumPy."""
    if isinstance(values, Joined):
        return values.flat
    if len(values) == 1:
        return values[0].ravel()
    try:
        return np.frombuffer(b"".join(values), dtype)  # pyright: ignore[reportArgumentType]
    except (TypeError, ValueError):  # One is not contiguous, or the dtype is none of NumPy's own.
        return np.concatenate(values, axis=None)


def _join(block: np.ndarray, values: Sequence[np.ndarray], field: LeafLayout, lengths: np.ndarray) -> bool:
    """For many small arrays, two copies in bulk are faster than one copy each. Returns whether it could be done."""
    if len(values) < _MANY or not 0 < block[0].nbytes <= _SMALL_BYTES:
        return False
    if block.nbytes > _JOINED_BYTES:  # In halves, until what is joined stays in the cache.
        halves = slice(len(block) // 2), slice(len(block) // 2, None)
        return all(_join(block[half], values[half], field, lengths[half]) for half in halves)
    joined = _flat(values, block.dtype)
    if not field.leaf.ragged:
        block[...] = joined.reshape(block.shape)
        return True
    row = np.dtype((np.void, block[0, 0].nbytes))
    real = np.arange(block.shape[1]) < sizes.tabulate(field.leaf.dims[:1], lengths)
    block.reshape(len(block), -1).view(row)[real] = joined.view(row)
    return True


def write_table(layout: Layout, placement: Placement) -> np.ndarray:
    table = staging((layout.devices, table_length(layout)), np.int32)
    placement.write_table(layout, table)
    return table


def to_devices(tree: Any, data_mesh: DataMesh) -> Any:
    """From arrays with a row for each of this process's devices, to arrays with one for each of the mesh's."""
    if compat.in_manual_region() or (data_mesh.is_compile_only and compat.tracing()):
        return tree  # They become constants of the caller's program.
    if data_mesh.is_compile_only:
        return jax.tree.map(
            lambda rows: jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=data_mesh.by_device), tree
        )
    leaves, treedef = jax.tree.flatten(tree)
    with compat.eagerly():
        return treedef.unflatten([_to_devices(rows, data_mesh) for rows in leaves])


def _to_devices(rows: np.ndarray, data_mesh: DataMesh) -> jax.Array:
    own, shape = dict(zip(data_mesh.rows, rows[:, None])), (data_mesh.devices, rows.shape[1])
    return jax.make_array_from_callback(shape, data_mesh.by_device, lambda at: own[at[0].start or 0])  # pyright: ignore


def from_devices(array: Any, layout: Layout) -> Rows:
    """The rows that hold this process's items. From a CPU device they are not copied."""
    if isinstance(array, jax.Array) and (layout.owned or array.is_fully_addressable):
        shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
        if all(data.shape == (1, array.shape[1]) for data in shards.values()):
            for data in shards.values():
                data.copy_to_host_async()
            return {device: np.asarray(data)[0] for device, data in shards.items()}
    return dict(enumerate(processes.to_host(array)))


def frozen_copy(view: np.ndarray) -> np.ndarray:
    """Read-only like the view, so that what a caller may do does not depend on the size of the call."""
    array = view.copy()
    array.setflags(write=False)
    return array


def _trimmed(slab: np.ndarray, used: int) -> np.ndarray:
    """A copy of the part that is used, if that is little of it. A small part costs so little that less will do."""
    sparse = (1.25 if used * slab.itemsize <= _JOINED_BYTES else 4) * used < len(slab)
    return frozen_copy(slab[:used]) if sparse else slab


def read(
    layout: Layout, placement: Placement, slabs: dict[str, Any], copy: bool = False
) -> Iterator[tuple[slice, list[list[Any]]]]:
    """For each run of items, a list per leaf of their unpadded views, or copies. Keys come as their data."""
    rows = {name: from_devices(slab, layout) for name, slab in slabs.items()}
    used = {name: placement.counts @ each for name, each in layout.record_sizes.items()}
    # A view keeps its whole slab alive.
    if not copy and (padded := sum(each.sum() for each in used.values())) > _FEW_ELEMENTS:
        copy = 4 * sum(each.sum() for each in placement.elements(layout.cells).values()) < padded
    for name, ends in used.items() if not copy else ():
        rows[name] = {device: _trimmed(slab, ends[device]) for device, slab in rows[name].items()}
    for run, views in blocks(layout, placement, rows):
        columns = []
        for field, block in views:
            if not field.leaf.ragged:
                block = frozen_copy(block) if copy else block
                columns.append(list(block) if field.shape else [block[row, ...] for row in range(len(block))])
                continue
            shapes = sizes.tabulate(field.leaf.dims, placement.lengths[run])
            if all(isinstance(dim, int) for dim in field.leaf.dims[1:]):
                views = [block[row, :length] for row, length in enumerate(shapes[:, 0].tolist())]
            else:
                views = [block[(row, *map(slice, shape))] for row, shape in enumerate(shapes.tolist())]
            columns.append(list(map(frozen_copy, views)) if copy else views)
        yield run, columns
