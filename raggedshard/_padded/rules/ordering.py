"""Sorting and selection: padding comes last, after real infinities and NaNs too."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._base import compat
from raggedshard._padded.extent import highest, lowest, resize_axis
from raggedshard._padded.registry import Op, rule


@rule("Ordering", "sort")
def sort(op: Op) -> Any:
    real = op.extent.mask(op.args[0].shape, op.dims[0], [op.params["dimension"]])
    if real is None:
        return op.bind(*op.args)
    return op.bind(~real, *op.args, num_keys=op.params["num_keys"] + 1)[1:]


def _total_order(x: Any) -> Any:
    """Integers that rank as `top_k` ranks floats, with negative NaN below minus infinity."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integer)
    return jnp.where(bits < 0, bits ^ np.iinfo(integer).max, bits)


@rule("Ordering", "top_k")
def top_k(op: Op) -> Any:
    """Ties go to the lower index, so real data wins even where it ranks as low as the padding."""
    (x,), (dims,) = op.args, op.dims
    axis, k = op.params.get("axis", x.ndim - 1), op.extent.padded(op.params["k"])
    if not compat.is_symbolic(dims[axis]) and k <= x.shape[axis]:
        return op.bind(x, k=k)
    return _best(op, _total_order(x), axis, k)


def _best(op: Op, ranks: Any, axis: int, k: int) -> tuple[Any, Any]:
    """The `k` real elements of the highest `ranks`, and their indices."""
    (x,), (dims,) = op.args, op.dims
    op.extent.require(dims[axis] - op.params["k"], ">=", "top_k asks for more elements than there are")
    ranks = op.extent.fill(ranks, dims, lowest(ranks.dtype), [axis])
    _, index = lax.top_k(resize_axis(ranks, axis, max(k, x.shape[axis]), lowest(ranks.dtype)), k, axis=axis)
    return jnp.take_along_axis(x, index, axis, mode="clip"), index


@rule("Ordering", "approx_top_k")
def approx_top_k(op: Op) -> Any:
    """Along a ragged axis the choice is exact, which meets any recall. The primitive's own ties could pick padding."""
    (x,), (dims,), is_max = op.args, op.dims, op.params["is_max_k"]
    axis, k = op.params["reduction_dimension"] % x.ndim, op.extent.padded(op.params["k"])
    if not (compat.is_symbolic(dims[axis]) or compat.is_symbolic(op.params["k"])):
        return op.bind(x)
    if k == 1:  # A reduction in which the last of equals wins, so the padding is moved to the front.
        worst, size = (lowest if is_max else highest)(x.dtype), x.shape[axis]
        _, index = op.bind(op.extent.shift(x, axis, dims[axis] - size, size, worst), k=1)
        index = jnp.maximum(index + op.extent.true(dims[axis] - size), 0)
        return jnp.take_along_axis(x, index, axis, mode="clip"), index
    if is_max:
        return _best(op, _total_order(x), axis, k)
    ranks = ~_total_order(jnp.where(x == 0, 0, x))
    return _best(op, jnp.where(jnp.isnan(x), lowest(ranks.dtype), ranks), axis, k)
