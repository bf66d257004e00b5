"""`padding="manual"`: the function sees the padding, and masks it itself."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, is_key
from raggedshard._core.sizes import Shape
from raggedshard._jax.types import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """With `padding="manual"`, each mapped leaf of rank 1 or more. One in the result is cut to its shape.

    >>> def centre(x):
    ...     mean = x.data.sum() / x.shape[0]
    ...     return rs.Padded(x.data - mean, x.shape)
    >>> rs.map(centre, padding="manual", buckets=1)([np.array([2.0, 4.0]), np.ones(5)])[0]
    array([-1.,  1.], dtype=float32)

    Attributes:
        data: The array, padded with zeros at the end of each axis.
        shape: The true shape, as traced integers.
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


def unwrap(result: object) -> tuple[object, dict[int, tuple[Array, ...]]]:
    """The result with plain arrays for its `Padded`s, and their true shapes by the arrays' `id`."""
    shapes = {}

    def plain(value: object) -> object:
        if not isinstance(value, Padded):
            return value
        data = jnp.asarray(value.data)
        if len(value.shape) != data.ndim:
            raise RaggedError(
                f"The function returns an rs.Padded whose data has {data.ndim} axes and whose shape has "
                f"{len(value.shape)}. Give one true length per axis."
            )
        shape = tuple(jnp.clip(jnp.asarray(n, np.int32), 0, size) for n, size in zip(value.shape, data.shape))
        data = jnp.copy(_zeroed(Padded(data, shape)))
        shapes[id(data)] = shape
        return data

    return jax.tree.map(plain, result, is_leaf=lambda value: isinstance(value, Padded)), shapes


def cut_leaves(leaves: Sequence[Leaf], cut: Sequence[bool]) -> tuple[tuple[Leaf, ...], Shape]:
    """Give each axis of a `cut` leaf a symbol, its length plus one, and return those symbols' bucket."""
    bucket: list[int] = []
    described = []
    for leaf, is_cut in zip(leaves, cut):
        dims = list(leaf.dims)
        for axis, size in enumerate(leaf.padded(()) if is_cut else ()):
            dims[axis] = sizes.sub(sizes.symbol(len(bucket)), 1) if size else 0
            bucket.append(size + 1)
        described.append(leaf._replace(dims=tuple(dims)))
    return tuple(described), tuple(bucket)
