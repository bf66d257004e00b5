"""Copies of shared arrays on a mesh's devices."""

import weakref
from collections.abc import Sequence
from typing import TypeVar

import jax
from jax.sharding import NamedSharding

from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import processes
from raggedshard._jax import compat, transfer

T = TypeVar("T")

_copies: dict[tuple[int, DataMesh], tuple[weakref.ref[object], jax.Array]] = {}


def on_mesh(arrays: Sequence[T], data_mesh: DataMesh) -> list[T | jax.Array]:
    """The shared arrays, on the mesh's devices. A copy is kept for as long as its original lives."""
    placed: list[T | jax.Array] = list(arrays)
    several = len(data_mesh.processes) > 1
    if compat.in_manual_region() or (several and compat.tracing()):  # A trace cannot close over others' shards.
        return placed
    if data_mesh.is_compile_only:
        return placed
    missing = []
    mesh = data_mesh.mesh
    for position in transfer.maybe_elsewhere(arrays, mesh):
        array = arrays[position]
        if isinstance(array, compat.Tracer):
            continue
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh == mesh:
            continue
        kept = _copies.get((id(array), data_mesh))
        if kept is not None and not kept[1].is_deleted():
            placed[position] = kept[1]
        else:
            missing.append(position)
    if not missing:
        return placed
    with compat.eagerly():
        wanted = [arrays[position] for position in missing]
        copies = (
            [processes.replicate(x, data_mesh.mesh) for x in wanted]
            if several
            else jax.device_put(wanted, data_mesh.replicated)
        )
    for position, copy in zip(missing, copies):
        placed[position] = copy
        key = (id(arrays[position]), data_mesh)
        if isinstance(arrays[position], jax.Array) and copy is not arrays[position]:  # NumPy's may change.
            _copies[key] = (weakref.ref(arrays[position], lambda _, key=key: _copies.pop(key, None)), copy)
    return placed
