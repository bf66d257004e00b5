"""Products and convolutions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core.leaves import is_inexact
from raggedshard._jax import compat
from raggedshard._lower.padded.cpu import slices, transposed
from raggedshard._lower.padded.extent import fenced, pad, pad_axis, ragged_axes
from raggedshard._lower.padded.registry import Op, rule
from raggedshard._lower.padded.softmax import unzeroed
from raggedshard._trace.faults import cropped_first


@rule("Products", "dot_general")
def dot(op: Op) -> jax.Array:
    """Both operands are zeroed, since zero times NaN is NaN."""
    (left, right), _ = op.params["dimension_numbers"]

    def zeroed(operand: int, contracted: Sequence[int]) -> jax.Array:
        # Along all axes, if along any: it costs no more, and products along other axes share the result.
        needed = ragged_axes(op.dims[operand], unzeroed(op, operand, contracted))
        return op.filled(operand, 0) if needed else op.args[operand]

    return op.bind(zeroed(0, left), zeroed(1, right))


@rule("Products", "ragged_dot_general")
def grouped_dot(op: Op) -> jax.Array:
    """A group that reaches past the last real row adds zeros."""
    return op.bind(*op.all_filled(0))


@rule("Convolution", "conv_general_dilated", always=True)
def convolution(op: Op) -> jax.Array:
    params = op.params
    x_spec, kernel_spec, _ = params["dimension_numbers"]
    x_dims, kernel_dims = op.dims
    groups = params["feature_group_count"], params["batch_group_count"]
    fixed = (*groups, *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    if ragged_axes(fixed) or (groups != (1, 1) and ragged_axes(kernel_dims, kernel_spec[:1])):
        op.refuse("with groups, strides or dilations that depend on a size")
    if (groups[0] > 1 and ragged_axes(x_dims, x_spec[1:2])) or (groups[1] > 1 and ragged_axes(x_dims, x_spec[:1])):
        op.refuse("with groups along a ragged axis")

    operands = op.filled(0, 0, x_spec[1:]), op.filled(1, 0, kernel_spec[1:])
    has_ragged_taps = is_inexact(operands[0].dtype) and bool(ragged_axes(kernel_dims, kernel_spec[2:]))
    if op.extent.on_cpu and transposed.skips_zeros(op.eqn) and (has_ragged_taps or ragged_axes(x_dims, x_spec[2:])):
        return _without_padded_terms(op, operands)
    return _convolved(op, *operands, masks_taps=has_ragged_taps)


def _convolved(op: Op, x: jax.Array, kernel: jax.Array, *, masks_taps: bool = False, **changes: object) -> jax.Array:
    """Always emitted channels-last: inside a loop, the CPU compiler runs other layouts ten times slower."""
    params, extent = op.params, op.extent
    x_spec, kernel_spec, out_spec = params["dimension_numbers"]
    x_dims, kernel_dims = op.dims
    x = lax.transpose(x, (x_spec[0], *x_spec[2:], x_spec[1]))
    with compat.where_made(kernel):  # For weights, that is outside the loop over items.
        kernel = lax.transpose(kernel, (*kernel_spec[2:], kernel_spec[1], kernel_spec[0]))
    padding = list(params["padding"])
    dilation = list(params["lhs_dilation"])
    for axis, (low, high) in enumerate(padding):
        if not ragged_axes((low, high, x_dims[x_spec[2 + axis]], kernel_dims[kernel_spec[2 + axis]])):
            continue
        window = (kernel.shape[axis] - 1) * params["rhs_dilation"][axis] + 1
        span = (op.out_shape[out_spec[2 + axis]] - 1) * params["window_strides"][axis] + window
        if compat.is_symbolic(low):  # As with SAME and a stride, where it depends on the length.
            x = extent.shift(pad_axis(x, 1 + axis, (0, 0, dilation[axis] - 1)), 1 + axis, -low, span)
            low = 0
            dilation[axis] = 1
        padding[axis] = (low, max(0, span - low - (x.shape[1 + axis] - 1) * dilation[axis] - 1))

    spatial = tuple(range(1, x.ndim - 1))
    image = (0, x.ndim - 1, *spatial)
    numbers = lax.ConvDimensionNumbers(image, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image)
    changes |= {"dimension_numbers": numbers, "padding": tuple(padding), "lhs_dilation": tuple(dilation)}
    out = slices.convolve(x, kernel, params | changes) if extent.on_cpu else None
    if out is None:
        cropped, own = cropped_first(x, params | changes)
        out = op.bind(cropped, kernel, **own)
    if masks_taps:
        out = _without_padded_taps(op, x, kernel, out, params | changes)
    return lax.transpose(out, [image[role] for role in np.argsort(out_spec)])


def _without_padded_terms(op: Op, operands: tuple[jax.Array, jax.Array]) -> jax.Array:
    """For a convolution that skips zeros. If it has a NaN, it is computed again from the real elements alone."""

    def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return _convolved(dataclasses.replace(op, extent=op.extent.nested()), x, kernel, preferred_element_type=None)

    def again(_: jax.Array, out: jax.Array) -> jax.Array:
        tied = fenced((operands, out))[0]  # Or this would be moved out of the loop, and always run.
        extent = op.extent.nested()
        real = [extent.fill(lax.full(x.shape, True), dims, False) for x, dims in zip(tied, op.dims)]
        return transposed.of_real_elements(product, tied, real).astype(out.dtype)

    out = _convolved(op, *operands)
    spoilt = op.extent.fill(jnp.isnan(out), op.out_dims, False).any()
    return lax.fori_loop(np.int32(0), spoilt.astype(np.int32), again, out)  # Under `vmap` a `cond` would always run.


def _without_padded_taps(op: Op, x: jax.Array, kernel: jax.Array, out: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Under a ragged kernel's padding lies real data, and zero times infinity is NaN.

    So if there is a NaN, each position of the result is computed again, from a window that is masked like the kernel.
    """
    taps = kernel.shape[:-2]
    places = out.shape[1:-1]
    strides, gaps = params["window_strides"], params["rhs_dilation"]
    dims = [op.dims[1][axis] for axis in op.params["dimension_numbers"].rhs_spec[2:]]
    widths = [(low, high, spread - 1) for (low, high), spread in zip(params["padding"], params["lhs_dilation"])]
    plain = dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), (1,) * len(taps))
    plain |= {"padding": ((0, 0),) * len(taps), "dimension_numbers": params["dimension_numbers"]}

    def again(position: jax.Array, out: jax.Array) -> jax.Array:
        place = [at.astype(np.int32) for at in jnp.unravel_index(position, places)]
        zero = np.int32(0)
        window = lax.dynamic_slice(
            pad(x, [(0, 0, 0), *widths, (0, 0, 0)]),
            [zero, *(at * stride for at, stride in zip(place, strides)), zero],
            [len(x), *((count - 1) * gap + 1 for count, gap in zip(taps, gaps)), x.shape[-1]],
        )
        window = lax.slice(fenced(window), [0] * x.ndim, window.shape, [1, *gaps, 1])
        window = op.extent.nested().fill(window, [1, *dims, 1], 0)
        return lax.dynamic_update_slice(out, op.bind(window, kernel, **plain), [zero, *place, zero])

    if not (out.size and x.size):
        return out
    batch, features, *spatial = (op.out_dims[axis] for axis in op.params["dimension_numbers"].out_spec)
    spoilt = op.extent.fill(jnp.isnan(out), [batch, *spatial, features], False).any()
    trips = spoilt * np.int32(math.prod(places))
    return lax.fori_loop(np.int32(0), trips, again, out)
