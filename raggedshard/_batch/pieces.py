"""Leaves that each lie in one device's slab, and how they are shared out with no device holding them all."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._core.mesh import DataMesh, anchor, least_padded_axis, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array

_MOST_GATHERED = 2**22  # Bytes. Up to here, one gather of everything beats a gather wherever a leaf is used.


class Piece(NamedTuple):
    """Where one item's leaf lies."""

    slab: str
    device: int
    start: int
    stop: int
    padded: Shape
    true: Shape

    def cut(self, slab: jax.Array, row: int) -> jax.Array:
        block = lax.slice(slab, (row, self.start), (row + 1, self.stop)).reshape(self.padded)
        return lax.slice(block, [0] * len(self.true), self.true)


class _Division:
    """A leaf in equal shares, along the axis that pads least. A scalar counts as one row."""

    def __init__(self, piece: Piece, devices: int) -> None:
        self.piece = piece
        self.devices = devices
        self.shape = piece.true or (1,)
        self.axis = least_padded_axis(self.shape, devices, range(len(self.shape)))
        self.rest = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        self.rows = -(-self.shape[self.axis] // devices)
        self.size = self.rows * math.prod(self.rest)

    def shares(self, own_slab: jax.Array) -> jax.Array:
        """A row for each device."""
        leaf = jnp.moveaxis(self.piece.cut(own_slab, 0).reshape(self.shape), self.axis, 0)
        return _extended(leaf, 0, self.devices * self.rows).reshape(self.devices, self.size)

    def leaf(self, shares: jax.Array) -> jax.Array:
        rows = shares.reshape(self.devices * self.rows, *self.rest)[: self.shape[self.axis]]
        return jnp.moveaxis(rows, 0, self.axis).reshape(self.piece.true)


def _extended(x: jax.Array, axis: int, length: int) -> jax.Array:
    return jnp.pad(x, [(0, length - size if own == axis else 0) for own, size in enumerate(x.shape)])


def is_large(data_mesh: DataMesh, slabs: dict[str, Array]) -> bool:
    """Whether `spread` applies, and pays."""
    nbytes = sum(slab.size * slab.dtype.itemsize for slab in slabs.values())
    return nbytes > _MOST_GATHERED and data_mesh.devices > 1 and not compat.in_manual_region()


def _exchanged(data_mesh: DataMesh, pieces: Sequence[Piece], slab: jax.Array) -> dict[Piece, jax.Array]:
    """The leaves of one slab. In one exchange, every device sends each other its share of the leaves that it owns."""
    mesh = data_mesh.mesh
    owned: list[list[_Division]] = [[] for _ in range(data_mesh.devices)]
    for piece in pieces:
        owned[piece.device].append(_Division(piece, mesh.size))
    length = max(sum(division.size for division in divisions) for divisions in owned)

    def outgoing(divisions: list[_Division], own_slab: jax.Array) -> jax.Array:
        nothing = jnp.zeros((mesh.size, 0), slab.dtype)
        return _extended(jnp.hstack([nothing, *(division.shares(own_slab) for division in divisions)]), 1, length)

    def exchange(own_slab: jax.Array) -> jax.Array:
        sent = lax.switch(lax.axis_index(data_mesh.axes), [functools.partial(outgoing, own) for own in owned], own_slab)
        by_sender = lax.all_to_all(sent, mesh.axis_names, 0, 0).reshape(*mesh.axis_sizes, length)
        places = [mesh.axis_names.index(axis) for axis in data_mesh.axes]
        by_owner = jnp.moveaxis(by_sender, places, range(len(places)))
        copies = mesh.size // data_mesh.devices  # Along the model axes, all have sent the same.
        return by_owner.reshape(1, mesh.size, length)[:, ::copies]

    specs = PartitionSpec(data_mesh.axes), PartitionSpec(mesh.axis_names)
    received = data_mesh.per_device(exchange, *specs, whole=True)(slab)
    leaves = {}
    for owner, divisions in enumerate(owned):
        starts = itertools.accumulate((division.size for division in divisions), initial=0)
        for division, start in zip(divisions, starts):
            leaves[division.piece] = division.leaf(received[:, owner, start : start + division.size])
    return leaves


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=(0, 1))
def spread(data_mesh: DataMesh, pieces: tuple[Piece, ...], slabs: dict[str, Array]) -> list[jax.Array]:
    """Each leaf, split over the devices."""

    def cut(slabs: dict[str, jax.Array]) -> list[jax.Array]:
        leaves: dict[Piece, jax.Array] = {}
        for name, slab in slabs.items():
            leaves |= _exchanged(data_mesh, [piece for piece in pieces if piece.slab == name], slab)
        return [leaves[piece] for piece in pieces]

    return with_auto_axes(cut, data_mesh.mesh, PartitionSpec())(anchor(slabs, data_mesh.by_device))
