"""Recognise a softmax, whose padding is zero once its input has been masked.

Attention would otherwise mask its largest array three times: for the maximum, the sum and the
product with the values. With minus infinity in the padding of `x`, the padding of `exp(x - max(x))`
is zero, and stays so when divided by its sum. The one exception is NaN, in a row whose real entries
include NaN too. A sum or a contraction along that row is then NaN anyway, so only those skip a mask.

Where `x` is a product of queries and keys, the ratio is computed afresh: the keys' padding is zeroed, and minus
infinity is *added*. The CPU compiler fuses that with the product and the softmax, as it does not a select. The
product's padding is zero unless a query or the scale is not finite, and then the real row is all NaN as well.
If the ratio only weighs the values, the division waits until after that product, where the array is far smaller.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Literal

from raggedshard._mask.extent import fenced, lowest, ragged_axes, resize, select
from raggedshard._mask.registry import RULES, Op


class _Note(NamedTuple):
    # "product"; "max" and "sum" lack the axis, "max kept" and "sum kept" have it back; "shifted", "exp", "ratio".
    stage: str
    axis: int
    source: Any = None  # What was reduced.
    dims: Any = None  # Its symbolic shape.
    masked: Any = None  # For a maximum, the source with its padding filled.
    product: Callable[[int], Any] | None = None  # The softmax's input again, with zeros in the padding of an axis.
    fraction: list[Any] | None = None  # For a ratio that was computed afresh, its numerator and denominator.


def _note(op: Op, operand: int) -> _Note | None:
    entry = op.extent.notes.get(id(op.args[operand])) if operand < len(op.args) else None
    # A slice may return its very operand, with a shorter true length.
    return entry[2] if entry and entry[1] == op.dims[operand] else None


def unzeroed(op: Op, operand: int, axes: Any) -> list[int]:
    """Those of `axes` along which the operand must be zeroed before it is summed or contracted."""
    note = _note(op, operand)
    return [axis for axis in axes if not (note and note.stage in ("exp", "ratio") and axis == note.axis)]


def prepare(op: Op) -> _Note | None:
    """Called before each equation. It may swap an operand for its masked twin. Returns the result's note."""
    name, first, second = op.eqn.primitive.name, _note(op, 0), _note(op, 1)
    if name == "dot_general" and op.extent.on_cpu:
        return _Note("product", -1, product=functools.partial(_product, op))
    if name in ("mul", "div") and first and first.stage == "product" and op.dims[1] == () and (inner := first.product):
        return first._replace(product=lambda axis: None if (x := inner(axis)) is None else op.bind(x, op.args[1]))
    if name == "reduce_max" and len(op.params["axes"]) == 1:
        (axis,), (x,), (dims,) = op.params["axes"], op.args, op.dims
        never_empty = ragged_axes(dims, [axis]) and op.extent.bounds(dims[axis])[0] >= 1
        if never_empty and isinstance(lowest(x.dtype), float) and lowest(x.dtype) == -np.inf:
            product = first.product if first and first.stage == "product" else None
            return _Note("max", axis, x, dims, op.filled(0, -np.inf, [axis]), product)
    if name == "max" and second and second.stage == "max":  # The `initial` of `jnp.max`.
        floor = op.eqn.invars[0]
        return second if isinstance(floor, Literal) and np.all(floor.val == -np.inf) else None
    if second and second.source is op.args[0] and second.dims == op.dims[0]:
        if (name, second.stage) == ("sub", "max kept"):
            op.args[0] = second.masked
            return _Note("shifted", second.axis, product=second.product)
        if (name, second.stage) != ("div", "sum kept"):
            return None
        if second.product and op.readers(0) == 2 and (x := second.product(second.axis)) is not None:
            op.args[:] = _afresh(op, x, second.axis)  # Nothing else reads the first attempt, so it is dropped.
            return _Note("ratio", second.axis, fraction=list(op.args))
        return _Note("ratio", second.axis)
    if first is None:
        return None
    if name == "stop_gradient" or (name == "convert_element_type" and first.stage == "ratio" and _is_float(op)):
        return first._replace(fraction=None)
    if name == "broadcast_in_dim" and first.stage in ("max", "sum"):
        others = tuple(axis for axis in range(first.source.ndim) if axis != first.axis)
        restored = tuple(op.params["broadcast_dimensions"]) == others and len(op.out_dims) == first.source.ndim
        restored = restored and all(op.out_dims[axis] == first.dims[axis] for axis in others)
        return first._replace(stage=f"{first.stage} kept") if restored else None
    if (name, first.stage) == ("exp", "shifted"):
        return _Note("exp", first.axis, product=first.product)
    if (name, first.stage) == ("reduce_sum", "exp") and tuple(op.params["axes"]) == (first.axis,):
        return _Note("sum", first.axis, op.args[0], op.dims[0], product=first.product)
    return None


def _product(op: Op, axis: int) -> Any:
    """`None` if both operands have the axis."""
    (contracted, _), (batch, _) = op.params["dimension_numbers"]
    if axis < len(batch):
        return None
    args, operand = list(op.args), int(axis >= len(op.dims[0]) - len(contracted))
    args[operand] = op.filled(operand, 0)
    return resize(RULES["dot_general"].apply(dataclasses.replace(op, args=args)), op.out_shape)


def _afresh(op: Op, x: Any, axis: int) -> list[Any]:
    """The numerator and the denominator of the softmax of `x`, whose padding along `axis` is zero."""
    real = op.extent.mask((x.shape[axis],), (op.dims[0][axis],))
    bias = select(real, lax.full(real.shape, 0, x.dtype), -np.inf)
    x = lax.add(x, lax.broadcast_in_dim(fenced(bias), x.shape, [axis]))
    powers = lax.exp(lax.sub(x, lax.expand_dims(lax.reduce_max(x, [axis]), [axis])))
    return [powers, lax.expand_dims(lax.reduce_sum(powers, [axis]), [axis])]


def weigh(op: Op, operands: list[Any]) -> Any:
    """The product of `operands`, which are those of `op` with their padding zeroed where it must be."""
    contracted, batch = op.params["dimension_numbers"]
    for side, other in ((0, 1), (1, 0)):
        note = _note(op, side)
        if not (note and note.fraction and tuple(contracted[side]) == (note.axis,) and op.readers(side) == 1):
            continue
        powers, total = note.fraction
        if {powers.dtype, operands[other].dtype, op.eqn.outvars[0].aval.dtype} == {np.dtype(np.float32)}:
            # The powers add up to as much as their number, which could overflow huge values. This scaling is exact.
            scale = np.float32(0.5 ** powers.shape[note.axis].bit_length())
            values, total = lax.mul(operands[other], scale), lax.mul(total, scale)
            result = op.bind(powers, values) if side == 0 else op.bind(values, powers)
            free = [axis for axis in range(total.ndim) if axis not in (*batch[side], note.axis)]
            total = lax.squeeze(lax.transpose(total, (*batch[side], *free, note.axis)), [-1])
            first = result.ndim - len(free) if side else len(batch[side])
            places = (*range(len(batch[side])), *range(first, first + len(free)))
            return lax.div(result, lax.broadcast_in_dim(total, result.shape, places))
    return op.bind(*operands)


def _is_float(op: Op) -> bool:
    return op.params["new_dtype"].name in ("float16", "bfloat16", "float32", "float64")


def record(op: Op, result: Any, note: _Note | None) -> None:
    if note is not None:
        op.extent.notes[id(result)] = (result, op.out_dims, note)  # Held, so that its id is not reused.
