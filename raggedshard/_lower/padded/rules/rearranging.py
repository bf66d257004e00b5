"""Operations that move elements: each puts the real ones at the front, by their true lengths."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._lower.padded.extent import Dims, Extent, pad_axis, ragged_axes, resize, resize_axis, take
from raggedshard._lower.padded.registry import Op, Results, rule


@rule("Layout", "transpose")
def transpose(op: Op) -> jax.Array:
    result = op.bind(*op.args)
    if result is not op.args[0]:
        op.extent.note_transpose(result, op.args[0], op.params["permutation"])
    return result


@rule("Layout", "squeeze stack unstack")
def whole_axes(op: Op) -> Results:
    return op.bind(*op.args)


@rule("Layout", "broadcast_in_dim iota empty")
def at_padded_shape(op: Op) -> jax.Array:
    return op.bind(*op.args, shape=op.out_shape)


@rule("Layout", "rev")
def reverse(op: Op) -> jax.Array:
    x = op.bind(*op.args)
    dims = op.out_dims
    for axis in ragged_axes(dims, op.params["dimensions"]):
        x = op.extent.shift(x, axis, x.shape[axis] - dims[axis], x.shape[axis])
    return x


@rule("Layout", "slice")
def slice_(op: Op) -> jax.Array:
    (x,) = op.args
    strides = op.params["strides"] or (1,) * x.ndim
    if ragged_axes(strides):
        op.refuse("with a stride that depends on a size")
    for axis, (start, stride, size) in enumerate(zip(op.params["start_indices"], strides, op.out_shape)):
        x = op.extent.shift(x, axis, start, max(0, (size - 1) * stride + 1))
    return lax.slice(x, (0,) * x.ndim, x.shape, strides) if any(stride > 1 for stride in strides) else x


@rule("Layout", "split")
def split(op: Op) -> list[jax.Array]:
    lengths = op.params["sizes"]
    return [
        op.extent.shift(op.args[0], op.params["axis"], start, op.extent.padded(length))
        for start, length in zip(itertools.accumulate(lengths, initial=0), lengths)
    ]


@rule("Layout", "concatenate")
def concatenate(op: Op) -> jax.Array:
    axis = op.params["dimension"]
    lengths = [dims[axis] for dims in op.dims]
    in_place = 1 + min(ragged_axes(lengths), default=len(lengths))
    joined = lax.concatenate(op.args[:in_place], axis)
    if in_place < len(lengths):
        joined = resize_axis(joined, axis, sum(x.shape[axis] for x in op.args))
    for position in range(in_place, len(lengths)):  # Each piece overwrites the padding of the one before.
        start = op.extent.index(sum(lengths[:position]))
        joined = lax.dynamic_update_slice_in_dim(joined, op.args[position], start, axis, allow_negative_indices=False)
    return joined


@rule("Layout", "pad")
def pad_(op: Op) -> jax.Array:
    config = op.params["padding_config"]
    value = op.args[1]
    extended = [axis for axis, (_, high, _) in enumerate(config) if compat.is_symbolic(high) or high > 0]
    x = op.filled(0, value, extended)
    for axis, ((low, _, interior), size) in enumerate(zip(config, op.out_shape)):
        if compat.is_symbolic(interior):
            op.refuse("with a spacing that depends on a size")
        x = op.extent.shift(pad_axis(x, axis, (0, 0, interior), value), axis, -low, size, value)
    return x


@rule("Layout", "tile")
def tile(op: Op) -> jax.Array:
    (x,) = op.args
    for axis, (repeats, dim, size) in enumerate(zip(op.params["reps"], op.dims[0], op.out_shape)):
        if compat.is_symbolic(repeats) or repeats != 1:
            x = take(x, axis, lax.iota(np.int32, size) % jnp.maximum(op.extent.true(dim), 1))
    return x


@rule("Layout", "reshape")
def reshape(op: Op) -> jax.Array:
    (x,) = op.args
    order = op.params["dimensions"]
    if order is None:
        return regroup(op.extent, x, op.dims[0], op.out_dims)
    return regroup(op.extent, lax.transpose(x, order), [op.dims[0][axis] for axis in order], op.out_dims)


def _peel(old: list[Length], new: list[Length]) -> list[tuple[list[Length], list[Length]]]:
    """Remove, and return, leading runs of axes that provably hold equally many elements on both sides."""
    blocks = []
    while True:
        pairs = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        found = next(((i, j) for i, j in pairs if math.prod(old[:i]) == math.prod(new[:j])), None)
        if found is None:
            return blocks
        blocks.append((old[: found[0]], new[: found[1]]))
        del old[: found[0]], new[: found[1]]


def regroup(extent: Extent, x: jax.Array, old_dims: Dims, new_dims: Dims) -> jax.Array:
    """Reshape, block by block of axes. Only a block with padding between its real elements is gathered."""
    old, new = ([dim for dim in dims if compat.is_symbolic(dim) or dim != 1] for dims in (old_dims, new_dims))
    if any(not compat.is_symbolic(dim) and dim == 0 for dim in (*old, *new)):
        extent.require(math.prod(old) - math.prod(new), "==", "a reshape changes the number of elements")
        return lax.full(extent.shape(new_dims), 0, x.dtype)
    blocks = _peel(old, new)
    old, new = old[::-1], new[::-1]
    tail = [(a[::-1], b[::-1]) for a, b in reversed(_peel(old, new))]
    if old or new:  # Symbolic tracing does not check this.
        extent.require(math.prod(old) - math.prod(new), "==", "a reshape changes the number of elements")
        blocks.append((old[::-1], new[::-1]))
    blocks += tail
    x = lax.reshape(x, [math.prod(extent.shape(before)) for before, _ in blocks])
    for axis, (before, after) in enumerate(blocks):
        if ragged_axes(before[1:]) or ragged_axes(after[1:]):
            x = take(x, axis, _sources(extent, before, after))
    x = resize(x, [math.prod(extent.shape(after)) for _, after in blocks])
    return lax.reshape(x, extent.shape(new_dims))


def _sources(extent: Extent, before: Dims, after: Dims) -> jax.Array:
    """For each position of the padded `after`, the position in the padded `before` of the same element."""
    shape = extent.shape(after)
    linear = lax.full(shape, 0, np.int32)
    for axis, dim in enumerate(after):
        linear = linear * extent.true(dim) + lax.broadcasted_iota(np.int32, shape, axis)
    source = 0
    stride = 1
    for dim in before[:0:-1]:
        length = jnp.maximum(extent.index(dim), 1)
        linear, coordinate = lax.div(linear, length), lax.rem(linear, length)
        source = source + coordinate * stride
        stride *= extent.padded(dim)
    return (source + linear * stride).ravel()
