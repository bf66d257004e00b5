"""Shapes as users write them: tuples, plain lengths, anything with `.shape`, or pytrees of those."""

import itertools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import numpy as np

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure
from raggedshard._core.sizes import Shape
from raggedshard._jax.types import PyTreeDef
from raggedshard._plan.signature import Group, Kind

_FLOAT = np.dtype(np.float32)
_LONGEST = 2**63 - 1


def _is_shape(value: object) -> bool:
    return isinstance(value, (tuple, list)) and all(isinstance(size, numbers.Number) for size in value)


def _as_shape(value: object, owner: str) -> Shape:
    shape = (value,) if isinstance(value, numbers.Number) else getattr(value, "shape", value)
    if isinstance(shape, (tuple, list)) and all(isinstance(n, numbers.Integral) and type(n) is not bool for n in shape):
        whole = tuple(map(operator.index, cast(Sequence[int], shape)))
        if max(whole, default=0) > _LONGEST:
            raise RaggedError(f"{owner} has the shape {value!r}, but no axis can exceed 2**63 - 1. Correct the shape.")
        if min(whole, default=0) >= 0:
            return whole
    raise RaggedError(
        f"{owner} has the shape {value!r}. A shape is a tuple of integers that are not negative, such as "
        "(3, 480, 640); for a pytree item, give a pytree of shapes."
    )


def read_shapes(shapes: Iterable[object], noun: str) -> list[tuple[PyTreeDef, tuple[Shape, ...]]]:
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


def _plain_table(shapes: object) -> np.ndarray | None:
    """The shapes of single arrays of one rank, none of them empty, without a Python call per item."""
    if isinstance(shapes, list) and set(map(type, shapes)) == {tuple} and len(set(map(len, shapes))) == 1:
        shapes = np.array(shapes) if set(map(type, itertools.chain.from_iterable(shapes))) == {int} else None
    elif isinstance(shapes, list) and set(map(type, shapes)) == {int}:
        shapes = np.array(shapes)
    if isinstance(shapes, np.ndarray) and shapes.dtype.kind in "iu" and shapes.ndim in (1, 2) and shapes.size:
        if 0 < shapes.min() <= shapes.max() <= _LONGEST:
            return shapes.reshape(len(shapes), -1).astype(np.int64)
    return None


def _kind(treedef: PyTreeDef, shapes: Sequence[Shape], dtype: np.dtype = _FLOAT) -> Kind:
    empty = tuple(column for column, size in enumerate(itertools.chain.from_iterable(shapes)) if size == 0)
    dtypes = ((dtype, False),) * len(shapes)
    return Kind(Structure.of(treedef, (None,) * len(shapes)), dtypes, tuple(map(len, shapes)), empty)


def group_shapes(shapes: Iterable[object]) -> list[Group]:
    """Group imaginary float32 items of these shapes by kind."""
    if (table := _plain_table(shapes)) is not None:
        return [Group(_kind(jax.tree.structure(0), [table[0].tolist()]), np.arange(len(table)), table)]
    return _groups((_kind(treedef, leaves), leaves) for treedef, leaves in read_shapes(shapes, "Item"))


def group_arrays(types: Iterable[tuple[Shape, np.dtype]]) -> list[Group]:
    """Group single arrays, given the shape and the dtype of each."""
    return _groups((_kind(jax.tree.structure(0), [shape], dtype), [shape]) for shape, dtype in types)


def _groups(items: Iterable[tuple[Kind, Sequence[Shape]]]) -> list[Group]:
    members: dict[Kind, list[tuple[int, ...]]] = {}
    for index, (kind, shapes) in enumerate(items):
        members.setdefault(kind, []).append((index, *itertools.chain.from_iterable(shapes)))
    tables = {kind: np.array(rows, np.int64) for kind, rows in members.items()}
    return [Group(kind, table[:, 0], table[:, 1:]) for kind, table in tables.items()]
