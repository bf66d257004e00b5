"""Sorting and selection: padding comes last, after real infinities and NaNs too."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._jax import compat
from raggedshard._lower.padded.extent import highest, lowest, resize_axis
from raggedshard._lower.padded.registry import Op, rule


def _last(dtype: Any) -> Any:
    """What sorts after everything else, or ties with it."""
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if jnp.issubdtype(dtype, np.floating) else highest(dtype)


@rule("Ordering", "sort")
def sort(op: Op) -> Any:
    """A stable sort leaves the padding behind what it ties with. A further key would lose a GPU its radix sort."""
    axis, keys = op.params["dimension"], op.params["num_keys"]
    if not compat.is_symbolic(op.dims[0][axis]):
        return op.bind(*op.args)
    if any(jnp.issubdtype(x.dtype, np.floating) and x.dtype.itemsize == 1 for x in op.args[:keys]):  # Some lack NaN.
        return op.bind(~op.extent.mask(op.args[0].shape, op.dims[0], [axis]), *op.args, num_keys=keys + 1)[1:]
    filled = (op.filled(key, _last(op.args[key].dtype), [axis]) for key in range(keys))
    return op.bind(*filled, *op.args[keys:], is_stable=True)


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
    return _best(op, x, axis, k)


def _best(op: Op, ranks: Any, axis: int, k: int) -> tuple[Any, Any]:
    """The `k` real elements of the highest `ranks`, and their indices."""
    (x,), (dims,) = op.args, op.dims
    op.extent.require(dims[axis] - op.params["k"], ">=", "top_k asks for more elements than there are")

    def highest_of(ranks: Any) -> tuple[Any, Any]:
        ranks = op.extent.fill(ranks, dims, lowest(ranks.dtype), [axis])
        return lax.top_k(resize_axis(ranks, axis, max(k, x.shape[axis]), lowest(ranks.dtype)), k, axis=axis)

    if op.extent.on_cpu or ranks.dtype not in (jnp.float32, jnp.bfloat16):
        _, index = highest_of(_total_order(ranks))
    else:
        index = _in_floats(ranks, highest_of, axis)
    return jnp.take_along_axis(x, index, axis, mode="clip"), index


def _in_floats(x: Any, highest_of: Callable[[Any], tuple[Any, Any]], axis: int) -> Any:
    """An accelerator's fast kernel takes no integers, and no float but a negative NaN is below minus infinity.

    So those two are ranked apart from the rest, by their bits, which a float holds exactly. They come after it.
    """
    order = _total_order(x)
    sunk = order <= _total_order(jnp.array(-np.inf, x.dtype))
    values, upper = highest_of(jnp.where(sunk, -np.inf, x))
    _, lower = highest_of(jnp.where(sunk, (order - lowest(order.dtype)).astype(x.dtype), -np.inf))
    beyond = lax.broadcasted_iota(np.int32, upper.shape, axis) - jnp.sum(
        values != -np.inf, axis, np.int32, keepdims=True
    )
    return jnp.where(beyond < 0, upper, jnp.take_along_axis(lower, jnp.maximum(beyond, 0), axis, mode="clip"))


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
        return _best(op, x, axis, k)
    ranks = ~_total_order(jnp.where(x == 0, 0, x))
    return _best(op, jnp.where(jnp.isnan(x), lowest(ranks.dtype), ranks), axis, k)
