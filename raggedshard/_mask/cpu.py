"""Other ways to write a convolution or a pooling, where the CPU compiler's own is several times slower.

They take padded arrays whose padding has been filled, and know nothing of sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._mask.extent import fenced, pad

_FEW_CHANNELS = 4
_SMALL_PATCH = 48
_SMALL_WINDOW = 25
_SMALL_POOL = 9
_LANES = 8


def _patches(x: Any, counts: Sequence[int], gaps: Sequence[int], lengths: Sequence[int], steps: Sequence[int]) -> Any:
    """Along each spatial axis, `count` slices that start `gap` apart, joined along the last axis."""
    for axis, count, gap, length, step in reversed(list(zip(range(1, x.ndim), counts, gaps, lengths, steps))):
        span = (length - 1) * step + 1
        x = lax.concatenate(
            [lax.slice_in_dim(x, i * gap, i * gap + span, step, axis) for i in range(count)], x.ndim - 1
        )
    return x


def convolve(x: Any, kernel: Any, params: dict[str, Any]) -> Any:
    """A channels-last convolution as one matrix product; `None` if that would be no faster."""
    plain = params["feature_group_count"] == params["batch_group_count"] == 1 and set(params["lhs_dilation"]) == {1}
    if not (plain and x.dtype == kernel.dtype == np.float32 and x.size and kernel.size):
        return None
    *window, channels, _ = kernel.shape
    strides, dilation = params["window_strides"], params["rhs_dilation"]
    padded = [size + low + high for size, (low, high) in zip(x.shape[1:], params["padding"])]
    out = [(size - (w - 1) * d - 1) // s + 1 for size, w, d, s in zip(padded, window, dilation, strides)]
    thin = channels <= _FEW_CHANNELS and math.prod(window) * channels <= _SMALL_PATCH
    # The gradient of a small kernel: few results, each a sum over a whole image.
    wide = channels == 1 and math.prod(out) <= min(_SMALL_WINDOW, math.prod(window))
    if min(out) < 1 or not (thin or wide):
        return None
    x = pad(x, [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)])
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    kernel = kernel.reshape(-1, kernel.shape[-1])
    if thin:
        rows = _patches(x, window, dilation, out, strides).reshape(-1, len(kernel))
        return lax.dot_general(rows, kernel, (((1,), (0,)), ((), ())), **options).reshape(len(x), *out, -1)
    columns = _patches(jnp.swapaxes(x, 0, -1), out, strides, window, dilation).reshape(len(kernel), -1)
    result = lax.dot_general(columns, kernel, (((0,), (0,)), ((), ())), **options)
    return jnp.moveaxis(result.reshape(*out, len(x), -1), -2, 0)


def pool(x: Any, combine: Callable[[Any, Any], Any], identity: Any, params: dict[str, Any]) -> Any:
    """A small window as elementwise work on strided slices; `None` if the last axis cannot fill the vector lanes."""
    window, strides, dilation = (params[f"window_{name}"] for name in ("dimensions", "strides", "dilation"))
    fast = x.ndim and x.shape[-1] >= _LANES and window[-1] == strides[-1] == 1 and math.prod(window) <= _SMALL_POOL
    if not fast or x.dtype != np.float32 or set(params["base_dilation"]) != {1}:
        return None
    x = pad(x, [(low, high, 0) for low, high in params["padding"]], identity)
    spans = [size - (w - 1) * d for size, w, d in zip(x.shape, window, dilation)]
    if min(spans) < 1:
        return None
    x = fenced(x)  # Or whatever made it would be computed again for each slice.
    corners = [np.multiply(corner, dilation) for corner in np.ndindex(*window)]
    return functools.reduce(combine, [lax.slice(x, c.tolist(), (c + spans).tolist(), strides) for c in corners])
