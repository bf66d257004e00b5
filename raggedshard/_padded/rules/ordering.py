"""Sorting and selection: padding comes last, after real infinities and NaNs too."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._base import compat
from raggedshard._padded.extent import lowest, resize_axis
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
    op.extent.require(dims[axis] - op.params["k"], ">=", "top_k asks for more elements than there are")
    ranks = _total_order(x)
    ranks = op.extent.fill(ranks, dims, lowest(ranks.dtype), [axis])
    _, index = op.bind(resize_axis(ranks, axis, max(k, x.shape[axis]), lowest(ranks.dtype)), k=k)
    return jnp.take_along_axis(x, index, axis, mode="clip"), index
