"""Slabs in the host's memory, and their way to the devices and back."""

import contextlib
import ctypes
import math
from collections.abc import Sequence
from typing import TypeAlias, cast

import jax
import numpy as np
from numpy.typing import DTypeLike

from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import processes
from raggedshard._jax import compat, transfer
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, LeafLayout, Placement

Parts: TypeAlias = dict[int, np.ndarray]  # By device, its part of a slab.
_ALIGNMENT = 64  # From such an address a CPU device takes the buffer itself, not a copy.


def staging(shape: tuple[int, ...], dtype: DTypeLike, zeroed: bool = True) -> np.ndarray:
    """Fresh aligned memory. Never reused, since a live array may share it."""
    dtype = np.dtype(dtype)
    raw = (np.zeros if zeroed else np.empty)(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _ALIGNMENT
    return np.ndarray(shape, dtype, raw, start)


def blocks(layout: Layout, placement: Placement, slabs: dict[str, Parts]) -> list[list[tuple[LeafLayout, np.ndarray]]]:
    """For each run of items, a view per leaf of shape `(items, *padded)`."""
    found = []
    for (device, cell, run), starts in zip(placement.runs, placement.starts(layout)):
        record = layout.cells[cell].record
        count = run.stop - run.start
        views = []
        for field in record.fields:
            size = record.sizes[field.slab]
            start = starts[field.slab]
            block = slabs[field.slab][device][start : start + count * size]
            if field.stop - field.start < size:
                block = block.reshape(count, size)[:, field.start : field.stop]
            views.append((field, block.reshape(count, *field.shape)))
        found.append(views)
    return found


def is_traced(tree: object) -> bool:
    """If so, it has no values for the host."""
    return any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(tree))


def to_devices(arrays: Sequence[np.ndarray], data_mesh: DataMesh) -> Sequence[Array]:
    """From arrays with a row for each of this process's devices, to arrays with one for each of the mesh's."""
    if compat.in_manual_region() or (data_mesh.is_compile_only and compat.tracing()):
        return arrays  # They become constants of the caller's program.
    sharding = data_mesh.by_device
    if data_mesh.is_compile_only:
        return cast(list[Array], [jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=sharding) for rows in arrays])
    with compat.eagerly() if compat.tracing() else contextlib.nullcontext():
        return [transfer.put_rows(rows, data_mesh.rows, data_mesh.devices, sharding) for rows in arrays]


def from_devices(array: Array, layout: Layout) -> Parts:
    """The rows that hold this process's items. From a CPU device they are not copied."""
    if isinstance(array, jax.Array) and (layout.owned or array.is_fully_addressable):
        rows = transfer.get_rows(array)
        if rows is not None:
            return rows
    return dict(enumerate(processes.to_host(array)))
