"""`Padded`: what a function gets with `padding="manual"`, and what any function may return, to have it cut."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, Structure, is_inexact, is_key, locate, paths_of
from raggedshard._jax.types import Array
from raggedshard._run.program.cuts import Cut
from raggedshard._trace.results import split_result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """An array with its true shape. One in a function's result is cut to that shape, which may depend on the data.

    >>> def until_zero(x):
    ...     return rs.Padded(x, (jnp.argmax(x == 0),))
    >>> rs.map(until_zero)([np.array([4, 0, 7]), np.array([5, 6, 0, 0])])
    [array([4], dtype=int32), array([5, 6], dtype=int32)]

    With `padding="manual"`, the function is also given one for each mapped leaf of rank 1 or more.

    >>> def centre(x):
    ...     mean = x.data.sum() / x.shape[0]
    ...     return rs.Padded(x.data - mean, x.shape)
    >>> rs.map(centre, padding="manual", buckets=1)([np.array([2.0, 4.0]), np.ones(5)])[0]
    array([-1.,  1.], dtype=float32)

    Attributes:
        data: The array, with padding at the end of each axis. In an argument, that is zeros.
        shape: The true shape, as integers that may be traced. In a result, each is clipped to its axis.
    """

    __module__ = "raggedshard"

    data: Array
    shape: tuple[Array | int, ...]

    @property
    def mask(self) -> jax.Array:
        """Shaped like `data`, and `True` on its real elements."""
        padded = jnp.shape(self.data)
        real = jnp.ones(padded, bool)
        for axis, length in enumerate(self.shape):
            real &= lax.broadcast_in_dim(lax.iota(np.int32, padded[axis]) < length, padded, (axis,))
        return real


def _zeroed(padded: Padded) -> Array:
    data = padded.data
    return data if is_key(data.dtype) else lax.select(padded.mask, data, lax.full_like(data, 0))


def wrap(leaves: Sequence[Leaf], arrays: Sequence[Array], lengths: Array | Sequence[int]) -> list[Array | Padded]:
    wrapped = []
    for leaf, array in zip(leaves, arrays):
        shape = tuple(jnp.asarray(sizes.evaluate(dim, lengths, jnp), np.int32) for dim in leaf.dims)
        wrapped.append(Padded(_zeroed(Padded(array, shape)), shape) if shape else array)
    return wrapped


class Unwrapped(NamedTuple):
    """An item's result, with a plain array for each `Padded`."""

    structure: Structure
    arrays: list[jax.Array]
    cuts: tuple[Cut, ...]
    lengths: list[jax.Array]  # By cut, and within its axis.


def is_padded(value: object) -> bool:
    return isinstance(value, Padded)


def holds_padded(tree: object) -> bool:
    return any(map(is_padded, jax.tree.leaves(tree, is_padded)))


def unwrap(result: object) -> Unwrapped:
    """A length that is no array follows from the item's sizes, so its axis is simply sliced."""
    leaves, treedef = jax.tree.flatten(result, is_padded)
    axes: list[tuple[int, int]] = []
    given: list[Array] = []
    lengths: list[jax.Array] = []
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, Padded):
            continue
        data = jnp.asarray(leaf.data)
        if not _is_shape(leaf.shape, data.ndim):
            where = locate("The function's result", paths_of(treedef)[position])
            raise RaggedError(
                f"{where} is an rs.Padded with data of rank {data.ndim} and the shape {leaf.shape!r}. "
                "Give one true length per axis, as a tuple of integer scalars."
            )
        true = tuple(leaf.shape)
        data = data[tuple(slice(None) if isinstance(n, Array) else slice(max(n, 0)) for n in true)]
        shape: list[Array | int] = list(data.shape)
        for axis, length in enumerate(true):
            if isinstance(length, Array):
                axes.append((position, axis))
                given.append(length)
                lengths.append(jnp.clip(jnp.asarray(length, np.int32), 0, data.shape[axis]))
                shape[axis] = lengths[-1]
        leaves[position] = _zeroed(Padded(data, tuple(shape)))
    structure, arrays = split_result(treedef.unflatten(leaves))
    sources = list(map(id, given))
    cuts = (
        Cut(sum(slot is None for slot in structure.slots[:position]), axis, sources.index(source))
        for (position, axis), source in zip(axes, sources)
    )
    return Unwrapped(structure, arrays, tuple(cuts), lengths)


def _is_shape(shape: Sequence[Array | int], rank: int) -> bool:
    is_sequence = isinstance(shape, (tuple, list)) or getattr(shape, "ndim", None) == 1
    return is_sequence and len(shape) == rank and all(map(_is_length, shape))


def _is_length(value: Array | int) -> bool:
    if isinstance(value, Array):
        return not value.ndim and not is_inexact(value.dtype)
    return isinstance(value, (int, np.integer)) or jax.export.is_symbolic_dim(value)
