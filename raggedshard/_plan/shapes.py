"""Shapes as users write them: tuples, plain lengths, anything with `.shape`, or pytrees of those."""

import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import Structure
from raggedshard._base.sizes import Shape
from raggedshard._plan.signature import Group, Kind


def _is_shape(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(isinstance(size, numbers.Number) for size in value)


def _as_shape(value: Any, owner: str) -> Shape:
    shape = (value,) if isinstance(value, numbers.Number) else getattr(value, "shape", value)
    if _is_shape(shape) and all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in shape):
        if min(shape, default=0) >= 0:  # pyright: ignore[reportArgumentType]
            return tuple(map(int, shape))  # pyright: ignore[reportArgumentType]
    raise RaggedError(
        f"{owner} has the shape {value!r}. A shape is a tuple of integers that are not negative, such as "
        "(3, 480, 640); for a pytree item, give a pytree of shapes."
    )


def read_shapes(shapes: Iterable[Any], noun: str) -> list[tuple[Any, tuple[Shape, ...]]]:
    """The tree structure and the leaf shapes of each entry. A 2-D array is read as one shape a row."""
    if isinstance(shapes, np.ndarray):
        shapes = shapes.tolist()
    if isinstance(shapes, (str, bytes)) or not isinstance(shapes, Iterable):
        raise RaggedError(f"Expected a list of shapes, one per {noun.lower()}; got {shapes!r}.")
    entries = []
    for index, entry in enumerate(shapes):
        leaves, treedef = jax.tree.flatten(entry, is_leaf=_is_shape)
        entries.append((treedef, tuple(_as_shape(leaf, f"{noun} {index}") for leaf in leaves)))
    return entries


def group_shapes(shapes: Iterable[Any]) -> list[Group]:
    """Group imaginary float32 items of these shapes by kind."""
    members: dict[Kind, list[tuple[int, ...]]] = {}
    for index, (treedef, leaves) in enumerate(read_shapes(shapes, "Item")):
        dims = [size for shape in leaves for size in shape]
        kind = Kind(
            Structure(treedef, (None,) * len(leaves)),
            ((np.dtype(np.float32), False),) * len(leaves),
            tuple(map(len, leaves)),
            tuple(column for column, size in enumerate(dims) if size == 0),
        )
        members.setdefault(kind, []).append((index, *dims))
    tables = {kind: np.array(rows, np.int64) for kind, rows in members.items()}
    return [Group(kind, table[:, 0], table[:, 1:]) for kind, table in tables.items()]
