"""Pooling and its derivatives: padding is filled with the identity, as the window's own padding is."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from raggedshard._jax import compat
from raggedshard._lower.padded.cpu import slices
from raggedshard._lower.padded.extent import Dims, highest, lowest, pad_axis, ragged_axes
from raggedshard._lower.padded.registry import Op, rule
from raggedshard._lower.padded.rules.reductions import identities


def _frame(
    op: Op, operands: Sequence[int], values: Sequence[ArrayLike], out_dims: Dims, explicit: bool = False
) -> tuple[list[jax.Array], dict[str, object]]:
    """The operands, and the parameters under which the windows of the padded result cover them.

    With `explicit`, each ragged axis gets all its padding here, and none from the primitive.
    """
    extent, params = op.extent, op.params
    dims = op.dims[operands[0]]
    arrays = [op.filled(operand, value) for operand, value in zip(operands, values)]
    windows, strides = list(params["window_dimensions"]), list(params["window_strides"])
    padding = list(params["padding"])
    spread = list(params.get("base_dilation", (1,) * len(dims)))
    dilation = params.get("window_dilation", (1,) * len(dims))
    for axis, (low, high) in enumerate(padding):
        if not ragged_axes((dims[axis], low, high, windows[axis], strides[axis])):
            continue
        if ragged_axes((windows[axis], strides[axis], spread[axis], dilation[axis])):
            if (windows[axis], low, high, spread[axis], dilation[axis]) != (dims[axis], 0, 0, 1, 1):
                op.refuse("with a window that depends on a size")
            windows[axis] = arrays[0].shape[axis]  # Global pooling.
            strides[axis] = 1
        span = (extent.padded(out_dims[axis]) - 1) * strides[axis] + (windows[axis] - 1) * dilation[axis] + 1
        if explicit or compat.is_symbolic(low):
            arrays = [
                extent.shift(pad_axis(x, axis, (0, 0, spread[axis] - 1), value), axis, -low, span, value)
                for x, value in zip(arrays, values)
            ]
            low = 0
            spread[axis] = 1
        padding[axis] = (low, max(0, span - low - (arrays[0].shape[axis] - 1) * spread[axis] - 1))
    changes = {"window_dimensions": windows, "window_strides": strides, "padding": padding, "base_dilation": spread}
    return arrays, {name: tuple(value) for name, value in changes.items() if name in params}


@rule("Pooling", "reduce_window_sum reduce_window_max reduce_window_min")
def pool(op: Op) -> jax.Array:
    kinds = {"sum": (lax.add, lambda _: 0), "max": (lax.max, lowest), "min": (lax.min, highest)}
    combine, identity = kinds[op.name.removeprefix("reduce_window_")]
    value = identity(op.args[0].dtype)
    (x,), changes = _frame(op, [0], [value], op.out_dims)
    pooled = slices.pool(x, combine, value, op.params | changes) if op.extent.on_cpu else None
    return op.bind(x, **changes) if pooled is None else pooled


@rule("Pooling", "reduce_window")
def general_pool(op: Op) -> list[jax.Array]:
    initial = identities(op)
    arrays, changes = _frame(op, range(len(initial)), initial, op.out_dims)
    return op.bind(*arrays, *initial, **changes)


def _never_selected(op: Op) -> ArrayLike:
    return (lowest if op.params["select_prim"].name == "ge" else highest)(op.args[1].dtype)


@rule("Pooling", "select_and_gather_add")
def pool_tangent(op: Op) -> jax.Array:
    arrays, changes = _frame(op, [0, 1], [0, _never_selected(op)], op.out_dims)
    return op.bind(*arrays, **changes)


@rule("Pooling", "select_and_scatter_add")
def pool_cotangent(op: Op) -> jax.Array:
    (operand,), changes = _frame(op, [1], [_never_selected(op)], op.dims[0], explicit=True)
    source = op.filled(0, 0)
    result = slices.unpool(source, operand, _never_selected(op), op.params | changes) if op.extent.on_cpu else None
    result = op.bind(source, operand, **changes) if result is None else result
    for axis, ((low, high), size) in enumerate(zip(op.params["padding"], op.out_shape)):
        if ragged_axes((op.out_dims[axis], low, high)):
            result = op.extent.shift(result, axis, low, size)
    return result
