"""Reshapes and look-ups that move elements between devices. Left to itself, the compiler gives each all of them."""

import itertools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._core.mesh import axes_of
from raggedshard._core.sizes import Shape
from raggedshard._sharded.split import Split


def _by_rows(x: jax.Array, split: Split) -> jax.Array:
    """Divided along its first axis that is longer than 1, over all the mesh axes that `split` uses."""
    axis = next((axis for axis, size in enumerate(x.shape) if size > 1), 0)
    names = tuple(name for entry in split.spec for name in axes_of(entry))
    return lax.with_sharding_constraint(x, PartitionSpec(*[None] * axis, names))


def _spans(shape: Shape) -> list[tuple[int, int]]:
    """An axis survives a reshape if the new shape has one of the same span."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def reshape(x: jax.Array, shape: Shape, order: str, split: Split) -> jax.Array:
    """Where a divided axis does not survive, go by way of the flat array, whose parts need only pass to neighbours."""
    if order == "F":
        return reshape(x.T, shape[::-1], "C", split.transposed()).T
    kept = _spans(shape)
    if x.size < 2 or all(k == 1 or span in kept for k, span in zip(split.pieces, _spans(x.shape))):
        return x.reshape(shape, order=order)
    return _by_rows(_by_rows(_by_rows(x, split).ravel(), split).reshape(shape), split)


def look_up(read: Callable[[list[jax.Array]], jax.Array], positions: list[jax.Array], split: Split) -> jax.Array:
    """`read(positions)`, which indexes an array with them. A large result is read one device's share at a time."""
    result = jax.eval_shape(read, positions)
    count = math.prod(split.pieces)
    if result.size <= math.prod(split.block) or jnp.issubdtype(result.dtype, jax.dtypes.prng_key):
        return read(positions)
    shape = jnp.broadcast_shapes(*(array.shape for array in positions))
    length = math.prod(shape)
    flat = [jnp.pad(jnp.broadcast_to(array, shape).ravel(), (0, -length % count)) for array in positions]
    axis = jax.eval_shape(read, [array[:0] for array in flat]).shape.index(0)
    rest = result.shape[:axis] + result.shape[axis + len(shape) :]
    owners = jnp.arange(count).reshape(-1, 1, *[1] * len(rest))

    def step(shares: jax.Array, inputs: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, None]:
        owner, own = inputs
        share = jnp.moveaxis(lax.with_sharding_constraint(read(own), PartitionSpec()), axis, 0)
        return _by_rows(jnp.where(owners == owner, share, shares), split), None

    by_owner = lax.with_sharding_constraint([array.reshape(count, -1) for array in flat], PartitionSpec())
    empty = _by_rows(jnp.zeros((count, by_owner[0].shape[1], *rest), result.dtype), split)
    shares, _ = lax.scan(step, empty, (jnp.arange(count), by_owner))
    found = _by_rows(shares.reshape(-1, *rest)[:length], split).reshape(shape + rest)
    return jnp.moveaxis(found, range(len(shape)), range(axis, axis + len(shape)))
