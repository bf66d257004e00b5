"""Axis names, checked against the mapped region that the caller is in."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import axes_of
from raggedshard._jax import compat

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None


def mapped_axes(axis_name: AxisName) -> tuple[Hashable, ...]:
    """The names, if they are mapped here; none outside any mapped region. Inside one, a stranger raises."""
    names, bound = axes_of(axis_name), compat.bound_axes()
    if not all(isinstance(name, Hashable) and name is not None for name in names) or len(set(names)) < len(names):
        raise RaggedError(f"axis_name must be a name, a tuple of distinct names or None; got {axis_name!r}.")
    if not bound:
        return ()
    for name in names:
        if name not in bound:
            raise RaggedError(
                f"No axis named {name!r} is mapped here; the mapped axes are {bound}. Name one of those, "
                f"or give the enclosing pmap, vmap or shard_map an axis {name!r}."
            )
    return names
