"""Pack and unpack with JAX operations, for tracers. The placement is fixed at trace time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._base import sizes
from raggedshard._base.leaves import is_key
from raggedshard._base.mesh import Site, anchor, constrained, with_auto_axes
from raggedshard._batch.eager import to_devices
from raggedshard._batch.items import Arrays
from raggedshard._plan.layout import Layout, Placement


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _write(layout: Layout, site: Site, where: tuple[tuple[int, int], ...], arrays: Any) -> dict[str, jax.Array]:
    def build(arrays: Any) -> dict[str, jax.Array]:
        rows = {name: [[] for _ in range(layout.devices)] for name, _ in layout.slabs}
        for (device, cell), leaves in zip(where, arrays):
            for field, leaf in zip(layout.cells[cell].record.fields, leaves):
                data = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf.astype(field.slab)
                widths = [(0, padded - true, 0) for padded, true in zip(field.shape, data.shape)]
                rows[field.slab][device].append(lax.pad(data, np.zeros((), data.dtype), widths).ravel())
        slabs = {}
        for name, length in layout.slabs:
            filled = [[*row, jnp.zeros(length - sum(piece.size for piece in row), name)] for row in rows[name]]
            whole = jnp.concatenate([piece for row in filled for piece in row]).reshape(layout.devices, length)
            slabs[name] = constrained(whole, PartitionSpec(site.axes))
        return slabs

    return anchor(with_auto_axes(build, site.mesh, PartitionSpec(site.axes))(arrays), site.by_device)


def write(layout: Layout, site: Site, placement: Placement, arrays: Arrays) -> dict[str, Any]:
    where = tuple(zip(placement.device.tolist(), placement.cell.tolist()))
    return _write(layout, site, where, [arrays.of(index) for index in placement.index.tolist()])


def constant(table: np.ndarray, site: Site) -> Any:
    """A table for traced slabs. A trace cannot close over an array that other processes hold parts of."""
    return table if len(site.processes) > 1 else to_devices(table, site)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cut(site: Site, pieces: tuple[Any, ...], slabs: dict[str, jax.Array]) -> list[jax.Array]:
    def cut(slabs: dict[str, jax.Array]) -> list[jax.Array]:
        slabs = constrained(slabs, PartitionSpec())  # One gather, not one per item.
        found = []
        for name, device, start, stop, padded, true in pieces:
            block = lax.slice(slabs[name], (device, start), (device + 1, stop)).reshape(padded)
            found.append(lax.slice(block, [0] * len(true), true))
        return found

    return with_auto_axes(cut, site.mesh, PartitionSpec())(anchor(slabs, site.by_device))


def read(
    layout: Layout, site: Site, placement: Placement, slabs: dict[str, Any]
) -> Iterator[tuple[slice, list[list[Any]]]]:
    """As `host.read`."""
    starts, pieces = placement.starts(layout), []
    for device, cell, run in placement.runs():
        record = layout.cells[cell].record
        for field in record.fields:
            for row, true in enumerate(sizes.tabulate(field.leaf.stored.dims, placement.lengths[run]).tolist()):
                base = starts[field.slab][device][cell] + row * record.sizes[field.slab]
                pieces.append((field.slab, device, base + field.start, base + field.stop, field.shape, tuple(true)))
    found = iter(_cut(site, tuple(pieces), slabs) if pieces else ())
    for _, cell, run in placement.runs():
        yield (run, [[next(found) for _ in range(run.start, run.stop)] for _ in layout.cells[cell].record.fields])
