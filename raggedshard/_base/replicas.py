"""Copies of shared arrays on a site's devices."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from raggedshard._base import compat, processes
from raggedshard._base.mesh import Site

_copies: dict[tuple[int, Site], tuple[Any, jax.Array]] = {}


def on_mesh(arrays: Sequence[Any], site: Site) -> list[Any]:
    """The shared arrays, on the site's devices. A copy is kept for as long as its original lives."""
    placed, missing, several = list(arrays), [], len(site.processes) > 1
    if compat.in_manual_region() or (several and compat.tracing()):  # A trace cannot close over others' shards.
        return placed
    if site.is_compile_only:
        return placed
    for position, array in enumerate(arrays):
        if isinstance(array, compat.Tracer):
            continue
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh == site.mesh:
            continue
        kept = _copies.get((id(array), site))
        if kept is not None and not kept[1].is_deleted():
            placed[position] = kept[1]
        else:
            missing.append(position)
    if not missing:
        return placed
    with compat.eagerly():
        wanted = [arrays[position] for position in missing]
        copies = (
            [processes.replicate(x, site.mesh) for x in wanted] if several else jax.device_put(wanted, site.replicated)
        )
    for position, copy in zip(missing, copies):
        placed[position], key = copy, (id(arrays[position]), site)
        if isinstance(arrays[position], jax.Array) and copy is not arrays[position]:  # NumPy's may change.
            _copies[key] = (weakref.ref(arrays[position], lambda _, key=key: _copies.pop(key, None)), copy)
    return placed
