"""Copy items into slabs and view them again, with NumPy alone, so that nothing compiles per shape."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from raggedshard._base import compat, sizes
from raggedshard._base.leaves import is_key
from raggedshard._plan.layout import Field, Layout, Placement, table_length

_ALIGNMENT = 64  # From such an address a CPU device takes the buffer itself, not a copy.


def staging(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Fresh aligned zeros. Never reused, since a live array may share them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def _blocks(
    layout: Layout, placement: Placement, slabs: dict[str, np.ndarray]
) -> Iterator[tuple[slice, list[tuple[Field, np.ndarray]]]]:
    """For each run of items, a view per leaf of shape `(items, *padded)`."""
    starts = placement.starts(layout)
    for device, cell, run in placement.runs():
        record, count = layout.cells[cell].record, run.stop - run.start
        records = {}
        for name, size in record.sizes.items():
            start = starts[name][device][cell]
            records[name] = slabs[name][device, start : start + count * size].reshape(count, size)
        yield run, [(f, records[f.slab][:, f.start : f.stop].reshape(count, *f.shape)) for f in record.fields]


def write(layout: Layout, placement: Placement, arrays: Sequence[Sequence[Any]]) -> dict[str, np.ndarray]:
    """The slabs for a launch. `arrays` has the leaves of every item of the call."""
    slabs = {name: staging((layout.devices, length), name) for name, length in layout.slabs}
    for run, blocks in _blocks(layout, placement, slabs):
        members = [arrays[index] for index in placement.index[run].tolist()]
        for leaf, (field, block) in enumerate(blocks):
            values = [member[leaf] for member in members]
            if is_key(field.leaf.dtype):
                with compat.eagerly():
                    values = [jax.random.key_data(value) for value in values]
            ragged = [not isinstance(dim, int) for dim in field.leaf.dims]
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


def write_table(layout: Layout, placement: Placement) -> np.ndarray:
    table = staging((layout.devices, table_length(layout)), np.int32)
    placement.write_table(layout, table)
    return table


def read(layout: Layout, placement: Placement, slabs: dict[str, Any]) -> Iterator[tuple[slice, list[list[Any]]]]:
    """For each run of items, a list per leaf of their unpadded views. Keys come as their data."""
    slabs = {name: np.asarray(slab) for name, slab in slabs.items()}
    for run, blocks in _blocks(layout, placement, slabs):
        columns = []
        for field, block in blocks:
            if not field.leaf.ragged:
                columns.append(list(block) if field.shape else [block[row, ...] for row in range(len(block))])
                continue
            shapes = sizes.tabulate(field.leaf.dims, placement.lengths[run])
            if all(isinstance(dim, int) for dim in field.leaf.dims[1:]):
                columns.append([block[row, :length] for row, length in enumerate(shapes[:, 0].tolist())])
            else:
                columns.append([block[(row, *map(slice, shape))] for row, shape in enumerate(shapes.tolist())])
        yield run, columns
