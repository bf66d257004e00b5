"""Reading padded data to which a transformation has added axes, or from which it has taken some.

JAX puts the stacked or sliced leaf back into the old pytree structure, and goes on to compare structures. So a
`ShardedArray` keeps the split that it was made with, and its shape is worked out when it is asked for.
"""

import functools
import itertools
from typing import NamedTuple

from jax.sharding import PartitionSpec

from raggedshard._core.mesh import axes_of
from raggedshard._core.sizes import Shape
from raggedshard._sharded.split import SpecEntry, Split


class _Axis(NamedTuple):
    size: int
    padded: int
    entry: SpecEntry


def _readings(axes: list[_Axis], shape: Shape) -> list[list[_Axis] | None]:
    """Each way to get `shape` from `axes` in their order. `None` is one that has lost an axis with padding."""
    found: list[list[_Axis] | None] = []
    if len(shape) >= len(axes):
        for places in itertools.combinations(range(len(shape)), len(axes)):
            if all(shape[place] == axis.padded for place, axis in zip(places, axes)):
                old = dict(zip(places, axes))
                found.append([old.get(place, _Axis(size, size, None)) for place, size in enumerate(shape)])
    else:
        for places in itertools.combinations(range(len(axes)), len(shape)):
            if tuple(axes[place].padded for place in places) == shape:
                is_sound = all(axis.size == axis.padded for place, axis in enumerate(axes) if place not in places)
                found.append([axes[place] for place in places] if is_sound else None)
    return found


@functools.lru_cache(maxsize=1024)
def splits_for(nested: tuple[Split, ...], shape: Shape) -> tuple[Split | None, ...]:
    """A split for each true shape that data of `shape` may stand for, and `None` if padding may have been mixed in.

    A Jacobian nests its input's `ShardedArray` in its output's, so `nested` has several, in the order of their axes.
    """
    axes = [_Axis(*axis) for split in nested for axis in zip(split.shape, split.padded, split.spec)]
    mesh = nested[0].mesh
    if len(nested) > 1 and (len(shape) < len(axes) or any(split.mesh != mesh for split in nested)):
        return ()
    found: dict[Shape | None, Split | None] = {}
    for reading in _readings(axes, shape):
        if reading is None:
            found[None] = None
            continue
        spec: list[SpecEntry] = []
        for axis in reading:  # A mesh axis can split only one.
            is_free = set(axes_of(axis.entry)).isdisjoint(name for entry in spec for name in axes_of(entry))
            spec.append(axis.entry if is_free else None)
        split = Split(tuple(axis.size for axis in reading), mesh, PartitionSpec(*spec))
        found.setdefault(split.shape, split if split.padded == shape else Split(split.shape, mesh, split.spec, shape))
    return tuple(found.values())
