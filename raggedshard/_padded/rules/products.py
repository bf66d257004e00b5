"""Products, convolutions, and matrix operations whose ragged axes are batch axes."""

from typing import Any

import numpy as np
from jax import lax

from raggedshard._base import compat
from raggedshard._padded.cpu import slices
from raggedshard._padded.extent import pad_axis, ragged_axes
from raggedshard._padded.registry import Op, rule
from raggedshard._padded.softmax import unzeroed


@rule("Products", "dot_general")
def dot(op: Op) -> Any:
    """Both operands are zeroed, since zero times NaN is NaN."""
    (left, right), _ = op.params["dimension_numbers"]

    def zeroed(operand: int, contracted: Any) -> Any:
        # Along all axes, if along any: it costs no more, and products along other axes share the result.
        needed = ragged_axes(op.dims[operand], unzeroed(op, operand, contracted))
        return op.filled(operand, 0) if needed else op.args[operand]

    return op.bind(zeroed(0, left), zeroed(1, right))


@rule("Convolution", "conv_general_dilated", always=True)
def convolution(op: Op) -> Any:
    """Always emitted channels-last: inside a loop, the CPU compiler runs other layouts ten times slower."""
    params, extent = op.params, op.extent
    (x_spec, kernel_spec, out_spec), (x_dims, kernel_dims) = params["dimension_numbers"], op.dims
    groups = params["feature_group_count"], params["batch_group_count"]
    fixed = (*groups, *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    if ragged_axes(fixed) or (groups != (1, 1) and ragged_axes(kernel_dims, kernel_spec[:1])):
        op.refuse("with groups, strides or dilations that depend on a size")
    if (groups[0] > 1 and ragged_axes(x_dims, x_spec[1:2])) or (groups[1] > 1 and ragged_axes(x_dims, x_spec[:1])):
        op.refuse("with groups along a ragged axis")

    x = lax.transpose(op.filled(0, 0, x_spec[1:]), (x_spec[0], *x_spec[2:], x_spec[1]))
    kernel = op.filled(1, 0, kernel_spec[1:])
    with compat.where_made(kernel):  # For weights, that is outside the loop over items.
        kernel = lax.transpose(kernel, (*kernel_spec[2:], kernel_spec[1], kernel_spec[0]))
    padding, dilation = list(params["padding"]), list(params["lhs_dilation"])
    for axis, (low, high) in enumerate(padding):
        if not ragged_axes((low, high, x_dims[x_spec[2 + axis]], kernel_dims[kernel_spec[2 + axis]])):
            continue
        if len(ragged_axes((kernel_dims[kernel_spec[2 + axis]], op.out_dims[out_spec[2 + axis]]))) == 2:
            op.refuse("with a ragged kernel, whose padding would spread a NaN along the result,")
        window = (kernel.shape[axis] - 1) * params["rhs_dilation"][axis] + 1
        span = (op.out_shape[out_spec[2 + axis]] - 1) * params["window_strides"][axis] + window
        if compat.is_symbolic(low):  # As with SAME and a stride, where it depends on the length.
            x = extent.shift(pad_axis(x, 1 + axis, (0, 0, dilation[axis] - 1)), 1 + axis, -low, span)
            low, dilation[axis] = 0, 1
        padding[axis] = (low, max(0, span - low - (x.shape[1 + axis] - 1) * dilation[axis] - 1))

    spatial = tuple(range(1, x.ndim - 1))
    image = (0, x.ndim - 1, *spatial)
    numbers = lax.ConvDimensionNumbers(image, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image)
    changes = {"dimension_numbers": numbers, "padding": tuple(padding), "lhs_dilation": tuple(dilation)}
    if not extent.on_cpu or (out := slices.convolve(x, kernel, params | changes)) is None:
        out = op.bind(x, kernel, **changes)
    return lax.transpose(out, [image[role] for role in np.argsort(out_spec)])


@rule("Batched only", "fft")
def fft(op: Op) -> Any:
    lengths = op.params["fft_lengths"]
    if ragged_axes((*lengths, *op.dims[0][-len(lengths) :])):
        op.refuse()
    return op.bind(*op.args)


@rule("Batched only", "cholesky eigh lu qr svd triangular_solve")
def factorisation(op: Op) -> Any:
    """A padded matrix is zeroed, since an iteration on garbage might not converge."""
    if ragged_axes(op.dims[0][-2:]):
        op.refuse()
    return op.bind(op.filled(0, 0), *op.args[1:])


@rule("Batched only", "lu_pivots_to_permutation")
def pivots(op: Op) -> Any:
    if ragged_axes((op.dims[0][-1], op.out_dims[-1])):
        op.refuse()
    return op.bind(op.filled(0, 0))
