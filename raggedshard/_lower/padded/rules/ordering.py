"""Sorting and selection: padding comes last, after real infinities and NaNs too."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._jax import compat
from raggedshard._lower.padded.extent import highest, lowest, resize_axis
from raggedshard._lower.padded.registry import Op, rule

_Chosen: TypeAlias = tuple[jax.Array, jax.Array]  # Values, and their indices.


def _last(dtype: np.dtype) -> ArrayLike:
    """What sorts after everything else, or ties with it."""
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if jnp.issubdtype(dtype, np.floating) else highest(dtype)


@rule("Ordering", "sort")
def sort(op: Op) -> list[jax.Array]:
    """A stable sort leaves the padding behind what it ties with. A further key would lose a GPU its radix sort."""
    axis = op.params["dimension"]
    keys = op.params["num_keys"]
    if not compat.is_symbolic(op.dims[0][axis]):
        return op.bind(*op.args)
    if any(jnp.issubdtype(x.dtype, np.floating) and x.dtype.itemsize == 1 for x in op.args[:keys]):  # Some lack NaN.
        real = op.extent.mask(op.args[0].shape, op.dims[0], [axis])
        assert real is not None
        return op.bind(~real, *op.args, num_keys=keys + 1)[1:]
    filled = (op.filled(key, _last(op.args[key].dtype), [axis]) for key in range(keys))
    return op.bind(*filled, *op.args[keys:], is_stable=True)


def _total_order(x: jax.Array) -> jax.Array:
    """Integers that rank as `top_k` ranks floats, with negative NaN below minus infinity."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integer)
    return jnp.where(bits < 0, bits ^ np.iinfo(integer).max, bits)


@rule("Ordering", "top_k")
def top_k(op: Op) -> _Chosen:
    """Ties go to the lower index, so real data wins even where it ranks as low as the padding."""
    (x,) = op.args
    axis = op.params.get("axis", x.ndim - 1)
    k = op.extent.padded(op.params["k"])
    if not compat.is_symbolic(op.dims[0][axis]) and k <= x.shape[axis]:
        return op.bind(x, k=k)
    return _best(op, x, axis, k)


def _best(op: Op, ranks: jax.Array, axis: int, k: int) -> _Chosen:
    """The `k` real elements of the highest `ranks`, and their indices."""
    (x,) = op.args
    (dims,) = op.dims
    op.extent.require(dims[axis] - op.params["k"], ">=", "top_k asks for more elements than there are")

    def highest_of(ranks: jax.Array) -> _Chosen:
        ranks = op.extent.fill(ranks, dims, lowest(ranks.dtype), [axis])
        return lax.top_k(resize_axis(ranks, axis, max(k, x.shape[axis]), lowest(ranks.dtype)), k, axis=axis)

    if op.extent.on_cpu or ranks.dtype not in (jnp.float32, jnp.bfloat16):
        _, index = highest_of(_total_order(ranks))
    else:
        index = _in_floats(ranks, highest_of, axis)
    return jnp.take_along_axis(x, index, axis, mode="clip"), index


def _in_floats(x: jax.Array, highest_of: Callable[[jax.Array], _Chosen], axis: int) -> jax.Array:
    """The indices of the highest, found among floats, since an accelerator's fast kernel takes no integers.

    Padding is minus infinity, so real minus infinities and the negative NaNs below them are ranked in a second pass,
    by their bits, which a float holds exactly. They come after the rest.
    """
    order = _total_order(x)
    sunk = order <= _total_order(jnp.array(-np.inf, x.dtype))
    values, upper = highest_of(jnp.where(sunk, -np.inf, x))
    _, lower = highest_of(jnp.where(sunk, (order - lowest(order.dtype)).astype(x.dtype), -np.inf))
    rank = lax.broadcasted_iota(np.int32, upper.shape, axis)
    beyond = rank - jnp.sum(values != -np.inf, axis, np.int32, keepdims=True)
    return jnp.where(beyond < 0, upper, jnp.take_along_axis(lower, jnp.maximum(beyond, 0), axis, mode="clip"))


@rule("Ordering", "approx_top_k")
def approx_top_k(op: Op) -> _Chosen:
    """Along a ragged axis the choice is exact, which meets any recall. The primitive's own ties could pick padding."""
    (x,) = op.args
    (dims,) = op.dims
    is_max = op.params["is_max_k"]
    axis = op.params["reduction_dimension"] % x.ndim
    k = op.extent.padded(op.params["k"])
    if not (compat.is_symbolic(dims[axis]) or compat.is_symbolic(op.params["k"])):
        return op.bind(x)
    if k == 1:  # A reduction in which the last of equals wins, so the padding is moved to the front.
        worst = lowest(x.dtype) if is_max else highest(x.dtype)
        size = x.shape[axis]
        _, index = op.bind(op.extent.shift(x, axis, dims[axis] - size, size, worst), k=1)
        index = jnp.maximum(index + op.extent.true(dims[axis] - size), 0)
        return jnp.take_along_axis(x, index, axis, mode="clip"), index
    if is_max:
        return _best(op, x, axis, k)
    ranks = ~_total_order(jnp.where(x == 0, 0, x))
    return _best(op, jnp.where(jnp.isnan(x), lowest(ranks.dtype), ranks), axis, k)
