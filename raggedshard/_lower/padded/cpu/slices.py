"""Other ways to write a convolution or a pooling, where the CPU compiler's own is several times slower.

They take padded arrays whose padding has been filled, and know nothing of sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._lower.padded.extent import fenced, pad, select

_FEW_CHANNELS = 4
_SMALL_PATCH = 48
_SMALL_POOL = 9
_LANES = 8


def _bordered(x: jax.Array, widths: Sequence[tuple[int, int]], value: ArrayLike) -> jax.Array:
    """Fenced, or whatever made `x` would be computed again for each slice. A fused `pad` is not vectorised."""
    if min(map(min, widths)) < 0 or not any(map(any, widths)):
        return fenced(pad(x, [(low, high, 0) for low, high in widths], value))
    # Tied to `x`, or the frame would be moved out of the loop, and be written even for a bucket that has no items.
    x, border = fenced((x, lax.full((), value, x.dtype)))
    frame = lax.broadcast(border, [size + low + high for size, (low, high) in zip(x.shape, widths)])
    return fenced(lax.dynamic_update_slice(fenced(frame), x, [np.int32(low) for low, _ in widths]))


def convolve(x: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> jax.Array | None:
    """A channels-last convolution of few channels as one matrix product; `None` if that would be no faster."""
    plain = params["feature_group_count"] == params["batch_group_count"] == 1 and set(params["lhs_dilation"]) == {1}
    if not (plain and x.dtype == kernel.dtype == np.float32 and x.size and kernel.size):
        return None
    *window, channels, features = kernel.shape
    strides, dilation = params["window_strides"], params["rhs_dilation"]
    padded = [size + low + high for size, (low, high) in zip(x.shape[1:], params["padding"])]
    spans = [size - (w - 1) * d for size, w, d in zip(padded, window, dilation)]
    if min(spans, default=0) < 1 or channels > _FEW_CHANNELS or math.prod(window) * channels > _SMALL_PATCH:
        return None
    x = _bordered(x, [(0, 0), *params["padding"], (0, 0)], 0)
    for axis, (count, gap, span, step) in reversed(list(enumerate(zip(window, dilation, spans, strides), 1))):
        shifts = [lax.slice_in_dim(x, i * gap, i * gap + span, step, axis) for i in range(count)]
        x = lax.concatenate(shifts, x.ndim - 1)
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    rows = x.reshape(-1, x.shape[-1])
    columns = kernel.reshape(-1, features)
    return lax.dot_general(rows, columns, (((1,), (0,)), ((), ())), **options).reshape(*x.shape[:-1], features)


def _windows(x: jax.Array, identity: ArrayLike, params: dict[str, Any]) -> list[jax.Array] | None:
    """For each place in a small window, that element of every window. `None` unless the last axis fills the lanes."""
    window, strides = params["window_dimensions"], params["window_strides"]
    dilation = params.get("window_dilation", (1,) * x.ndim)
    fast = x.ndim and x.shape[-1] >= _LANES and window[-1] == strides[-1] == 1 and math.prod(window) <= _SMALL_POOL
    if not fast or x.dtype != np.float32 or set(params.get("base_dilation", [1])) != {1}:
        return None
    x = _bordered(x, params["padding"], identity)
    spans = [size - (w - 1) * d for size, w, d in zip(x.shape, window, dilation)]
    corners = [np.multiply(corner, dilation) for corner in np.ndindex(*window)]
    return [lax.slice(x, c.tolist(), (c + spans).tolist(), strides) for c in corners] if min(spans) > 0 else None


def pool(
    x: jax.Array, combine: Callable[[jax.Array, jax.Array], jax.Array], identity: ArrayLike, params: dict[str, Any]
) -> jax.Array | None:
    """A small window as elementwise work on strided slices, or `None`."""
    slices = _windows(x, identity, params)
    return functools.reduce(combine, slices) if slices else None


def unpool(source: jax.Array, x: jax.Array, identity: ArrayLike, params: dict[str, Any]) -> jax.Array | None:
    """The cotangent of a small maximum or minimum pooling of `x` without a scatter, or `None`."""
    crops = min(map(min, params["padding"]), default=-1) < 0
    slices = None if crops else _windows(x, identity, params)
    if not slices:
        return None
    best = slices[0]
    winner = lax.full(source.shape, 0, np.int32)
    for place, candidate in enumerate(slices[1:], 1):
        stays = params["select_prim"].bind(best, candidate)
        best, winner = select(stays, best, candidate), select(stays, winner, place)

    # Cut the bordered `x` into blocks of one stride. Each place in a block lies in a few windows, at known places.
    window, strides = params["window_dimensions"], params["window_strides"]
    blocks = [-(-(size + low) // s) for size, (low, _), s in zip(x.shape, params["padding"], strides)]
    back = [(w - 1) // s for w, s in zip(window, strides)]
    widths = [(low, max(0, count - size)) for low, count, size in zip(back, blocks, source.shape)]
    source, winner = _bordered(source, widths, 0), _bordered(winner, widths, 0)
    phases = dict.fromkeys(np.ndindex(*strides), lax.full(blocks, 0, x.dtype))
    for place, corner in enumerate(np.ndindex(*window)):
        behind, phase = np.divmod(corner, strides)
        start, stop = (back - behind).tolist(), (back - behind + blocks).tolist()
        won = select(lax.slice(winner, start, stop) == place, lax.slice(source, start, stop), 0)
        phases[tuple(phase.tolist())] += won
    parts = list(phases.values())
    for axis, stride in reversed(list(enumerate(strides))):
        if stride > 1:
            shape = (*parts[0].shape[:axis], -1, *parts[0].shape[axis + 1 :])
            parts = [jnp.stack(parts[i : i + stride], axis + 1).reshape(shape) for i in range(0, len(parts), stride)]
    start = [low for low, _ in params["padding"]]
    return lax.slice(parts[0], start, np.add(start, x.shape).tolist())
