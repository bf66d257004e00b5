"""Pack and unpack with JAX operations, for tracers and for arrays that stay on devices. The placement is static."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._batch.arrays import Arrays
from raggedshard._batch.eager import blocks, to_devices
from raggedshard._batch.joined import Joined, offsets_of
from raggedshard._core import sizes
from raggedshard._core.leaves import check_fits, is_key
from raggedshard._core.mesh import DataMesh, anchor, constrained, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, Placement


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _write(
    layout: Layout, data_mesh: DataMesh, where: tuple[tuple[int, int], ...], arrays: list[list[jax.Array]]
) -> dict[str, jax.Array]:
    def build(arrays: list[list[jax.Array]]) -> dict[str, jax.Array]:
        rows = {name: [[] for _ in range(layout.devices)] for name, _ in layout.slabs}
        for (device, cell), leaves in zip(where, arrays):
            for field, leaf in zip(layout.cells[cell].record.fields, leaves):
                data = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf.astype(field.slab)
                widths = [(0, 0 if layout.dense else padded - true, 0) for padded, true in zip(field.shape, data.shape)]
                rows[field.slab][device].append(lax.pad(data, np.zeros((), data.dtype), widths).ravel())
        slabs = {}
        for name, length in layout.slabs:
            filled = [[*row, jnp.zeros(length - sum(piece.size for piece in row), name)] for row in rows[name]]
            whole = jnp.concatenate([piece for row in filled for piece in row]).reshape(layout.devices, length)
            slabs[name] = constrained(whole, PartitionSpec(data_mesh.axes))
        return slabs

    return anchor(with_auto_axes(build, data_mesh.mesh, PartitionSpec(data_mesh.axes))(arrays), data_mesh.by_device)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(data_mesh: DataMesh, spec: PartitionSpec, sources: Sequence[Array], addresses: Array) -> jax.Array:
    """From the sources' elements, end to end. Past the last lies a zero."""

    def gather(sources: Sequence[Array], addresses: Array) -> jax.Array:
        sources = constrained(sources, PartitionSpec())
        pool = jnp.concatenate([*(x.ravel() for x in sources), np.zeros(1, sources[0].dtype)])
        return constrained(pool.at[addresses].get(mode="clip", wrap_negative_indices=False), spec)

    return with_auto_axes(gather, data_mesh.mesh, spec)(sources, addresses)


def _narrowed(addresses: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(addresses.dtype)
    check_fits(addresses, dtype, lambda: "The index of a traced array")
    return addresses.astype(dtype)


def take(data_mesh: DataMesh, slabs: list[Array], addresses: np.ndarray) -> jax.Array:
    return _gather(data_mesh, PartitionSpec(), anchor(slabs, data_mesh.by_device), _narrowed(addresses))


def _pooled(column: Sequence[Array], dtype: str) -> tuple[list[Array], np.ndarray]:
    """Arrays that hold the column's elements, and the offset of each item among those."""
    if isinstance(column, Joined):
        return [column.rows], column.offsets * column.width
    flat = [x if isinstance(x, compat.Tracer) else np.asarray(x, dtype).ravel() for x in column]
    is_traced = any(isinstance(x, compat.Tracer) for x in flat)
    return flat if is_traced else [np.concatenate(flat)], offsets_of([x.size for x in flat])


def _write_columns(
    layout: Layout, data_mesh: DataMesh, placement: Placement, columns: Sequence[Sequence[Array]]
) -> dict[str, Array]:
    """One gather for each slab, however many items there are."""
    sources: dict[str, list[Array]] = {name: [] for name, _ in layout.slabs}
    starts = []
    for field, column in zip(layout.cells[placement.cell[0]].record.fields, columns):
        own, offsets = _pooled(column, field.slab)
        starts.append(offsets + sum(x.size for x in sources[field.slab]))
        sources[field.slab] += own
    zero = {name: sum(x.size for x in own) for name, own in sources.items()}
    slabs = {name: np.full((layout.devices, length), zero[name]) for name, length in layout.slabs}
    rows = {name: dict(enumerate(slab)) for name, slab in slabs.items()}
    for (_, _, run), views in zip(placement.runs, blocks(layout, placement, rows)):
        for (field, block), first in zip(views, starts):
            column = (-1, *[1] * len(field.shape))
            shapes, within, real = sizes.tabulate(field.leaf.dims, placement.lengths[run]), 0, np.True_
            for true, coordinate in zip(shapes.T, np.indices(field.shape, sparse=True)):
                within, real = within * true.reshape(column) + coordinate, real & (coordinate < true.reshape(column))
            np.copyto(block, first[placement.index[run]].reshape(column) + within, where=real)
    spec = PartitionSpec(data_mesh.axes)
    found = {
        name: _gather(data_mesh, spec, sources[name] or [np.zeros(0, name)], _narrowed(slabs[name])) for name in slabs
    }
    return anchor(found, data_mesh.by_device)


def write(layout: Layout, data_mesh: DataMesh, placement: Placement, arrays: Arrays) -> dict[str, Array]:
    columns = [values for values, _ in arrays.tables[0]]
    if len(arrays.tables) == 1 and any(isinstance(column, Joined) for column in columns):
        if not any(is_key(leaf.dtype) for leaf in layout.cells[placement.cell[0]].signature.leaves):
            return _write_columns(layout, data_mesh, placement, columns)
    where = tuple(zip(placement.device.tolist(), placement.cell.tolist()))
    leaves = [arrays.of(index) for index in placement.index.tolist()]
    return _write(
        layout,
        data_mesh,
        where,
        leaves if compat.tracing() else [[_reachable(x, data_mesh) for x in own] for own in leaves],
    )


def _reachable(x: Array, data_mesh: DataMesh) -> Array:
    """A program on the mesh cannot take an array that is committed elsewhere."""
    if isinstance(x, compat.Tracer) or not isinstance(x, jax.Array) or not x.committed:
        return x
    return x if getattr(x.sharding, "mesh", None) == data_mesh.mesh else jax.device_put(x, data_mesh.replicated)


def constant(table: np.ndarray, data_mesh: DataMesh) -> Array:
    """A table for traced slabs. A trace cannot close over an array that other processes hold parts of."""
    return table if len(data_mesh.processes) > 1 else to_devices([table], data_mesh)[0]


class _Piece(NamedTuple):
    """Where one item's leaf lies."""

    slab: str
    device: int
    start: int
    stop: int
    padded: Shape
    true: Shape


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cut(data_mesh: DataMesh, pieces: tuple[_Piece, ...], slabs: dict[str, Array]) -> list[jax.Array]:
    def cut(slabs: dict[str, jax.Array]) -> list[jax.Array]:
        slabs = constrained(slabs, PartitionSpec())  # One gather, not one per item.
        found = []
        for name, device, start, stop, padded, true in pieces:
            block = lax.slice(slabs[name], (device, start), (device + 1, stop)).reshape(padded)
            found.append(lax.slice(block, [0] * len(true), true))
        return found

    return with_auto_axes(cut, data_mesh.mesh, PartitionSpec())(anchor(slabs, data_mesh.by_device))


def read(layout: Layout, data_mesh: DataMesh, placement: Placement, slabs: dict[str, Array]) -> list[list[list[Array]]]:
    """As `eager.read`."""
    pieces = []
    for (device, cell, run), starts in zip(placement.runs, placement.starts(layout)):
        record = layout.cells[cell].record
        for field in record.fields:
            for row, true in enumerate(sizes.tabulate(field.leaf.stored.dims, placement.lengths[run]).tolist()):
                base = starts[field.slab] + row * record.sizes[field.slab]
                pieces.append(
                    _Piece(field.slab, device, base + field.start, base + field.stop, field.shape, tuple(true))
                )
    found = iter(_cut(data_mesh, tuple(pieces), slabs) if pieces else ())
    return [
        [list(itertools.islice(found, run.stop - run.start)) for _ in layout.cells[cell].record.fields]
        for _, cell, run in placement.runs
    ]
