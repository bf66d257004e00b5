"""Take items out of slabs with JAX operations, for tracers and for results that stay on devices."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from raggedshard._batch.pieces import Piece, is_large, spread
from raggedshard._core import sizes
from raggedshard._core.leaves import check_fits
from raggedshard._core.mesh import DataMesh, anchor, constrained, with_auto_axes
from raggedshard._jax import xla_bugs
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, Placement


def elements_at(sources: Sequence[Array], addresses: Array) -> jax.Array:
    """From the sources' elements, end to end. Past the last lies a zero."""
    sources = constrained(sources, PartitionSpec())
    pool = jnp.concatenate([*(x.ravel() for x in sources), np.zeros(1, sources[0].dtype)])
    return pool.at[addresses].get(mode="clip", wrap_negative_indices=False)


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=0)
def _take(data_mesh: DataMesh, slabs: Sequence[Array], addresses: Array) -> jax.Array:
    def gather(slabs: Sequence[Array], addresses: Array) -> jax.Array:
        return constrained(elements_at(slabs, addresses), PartitionSpec())

    return with_auto_axes(gather, data_mesh.mesh, PartitionSpec())(anchor(slabs, data_mesh.by_device), addresses)


def narrowed(addresses: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(addresses.dtype)
    check_fits(addresses, dtype, lambda: "The index of a traced array")
    return addresses.astype(dtype)


def take(data_mesh: DataMesh, slabs: list[Array], addresses: np.ndarray) -> jax.Array:
    return _take(data_mesh, slabs, narrowed(addresses))


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=(0, 1))
def _cut(data_mesh: DataMesh, pieces: tuple[Piece, ...], slabs: dict[str, Array]) -> list[jax.Array]:
    def cut(slabs: dict[str, jax.Array]) -> list[jax.Array]:
        slabs = constrained(slabs, PartitionSpec())  # One gather, not one per item.
        return [piece.cut(slabs[piece.slab], piece.device) for piece in pieces]

    return with_auto_axes(cut, data_mesh.mesh, PartitionSpec())(anchor(slabs, data_mesh.by_device))


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=(0, 1))
def _cut_without_room(data_mesh: DataMesh, pieces: tuple[Piece, ...], slabs: dict[str, Array]) -> list[jax.Array]:
    """As `_cut`, but only the leaves are gathered, and not the slabs' unused room."""
    gather = with_auto_axes(lambda leaves: constrained(leaves, PartitionSpec()), data_mesh.mesh, PartitionSpec())
    return gather(spread(data_mesh, pieces, slabs))


def _is_lopsided(pieces: Sequence[Piece], devices: int) -> bool:
    """Whether one leaf is far more than a device's share. Every device has room for it."""
    elements = [math.prod(piece.true) for piece in pieces]
    return devices * max(elements, default=0) > 1.5 * sum(elements)


def read(
    layout: Layout, data_mesh: DataMesh, placement: Placement, slabs: dict[str, Array], is_tree: bool = False
) -> list[list[list[Array]]]:
    """As `host_reader.read`. The leaves of a large tree come split over the devices, and all else whole on each."""
    pieces = []
    for (device, cell, run), starts in zip(placement.runs, placement.starts(layout)):
        record = layout.cells[cell].record
        for field in record.fields:
            for row, true in enumerate(sizes.tabulate(field.leaf.stored.dims, placement.lengths[run]).tolist()):
                base = starts[field.slab] + row * record.sizes[field.slab]
                pieces.append(
                    Piece(field.slab, device, base + field.start, base + field.stop, field.shape, tuple(true))
                )
    cut = _cut
    if is_large(data_mesh, slabs) and is_tree:
        cut = spread
    elif is_large(data_mesh, slabs) and _is_lopsided(pieces, data_mesh.devices):
        cut = _cut_without_room
    found = iter(cut(data_mesh, tuple(pieces), slabs) if pieces else ())
    return [
        [list(itertools.islice(found, run.stop - run.start)) for _ in layout.cells[cell].record.fields]
        for _, cell, run in placement.runs
    ]
