"""Random bits. Threefry's depend on the linear index alone, so they match the loop's bit for bit."""

import math

import jax

from raggedshard._jax import compat
from raggedshard._lower.padded.extent import ragged_axes
from raggedshard._lower.padded.registry import Op, rule
from raggedshard._lower.padded.rules.rearranging import regroup


def _check_generator(op: Op) -> None:
    if not compat.has_positional_bits(op.eqn):
        op.refuse("with a generator other than partitionable threefry")


@rule("Random", "random_seed random_wrap random_unwrap random_clone random_fold_in")
def per_key(op: Op) -> jax.Array:
    return op.bind(*op.args)


@rule("Random", "random_bits random_split")
def draw(op: Op) -> jax.Array:
    _check_generator(op)
    shape = op.params["shape"]
    if not ragged_axes(shape[1:]):
        return op.bind(*op.args, shape=op.extent.shape(shape))
    total = math.prod(shape)
    streams = op.bind(*op.args, shape=(op.extent.padded(total),))
    return jax.tree.map(lambda flat: regroup(op.extent, flat, (*op.dims[0], total), op.out_dims), streams)


@rule("Random", "random_gamma")
def gamma(op: Op) -> jax.Array:
    """The key is split by linear index. Each element has its own rejection loop, which must end."""
    _check_generator(op)
    keys, dims = op.dims
    flat = (*keys, math.prod(dims[len(keys) :]))
    alpha = op.extent.fill(regroup(op.extent, op.args[1], dims, flat), flat, 1)
    return regroup(op.extent, op.bind(op.args[0], alpha), flat, dims)
