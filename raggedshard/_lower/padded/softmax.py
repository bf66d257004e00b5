"""Recognise a softmax, whose padding is zero once its input has been masked.

Attention would otherwise mask its largest array three times: for the maximum, the sum and the
product with the values. With minus infinity in the padding of `x`, the padding of `exp(x - max(x))`
is zero, and stays so when divided by its sum. The one exception is NaN, in a row whose real entries
include NaN too. A sum or a contraction along that row is then NaN anyway, so only those skip a mask.
"""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from raggedshard._lower.padded.extent import lowest, ragged_axes
from raggedshard._lower.padded.registry import Op


class _Note(NamedTuple):
    stage: str  # "max" and "sum" lack the axis, "max kept" and "sum kept" have it back; then "shifted", "exp", "ratio".
    axis: int
    source: Any = None  # What was reduced.
    dims: Any = None  # Its symbolic shape.
    masked: Any = None  # For a maximum, the source with its padding filled.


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
    if name == "reduce_max" and len(op.params["axes"]) == 1:
        (axis,), (x,), (dims,) = op.params["axes"], op.args, op.dims
        never_empty = ragged_axes(dims, [axis]) and op.extent.bounds(dims[axis])[0] >= 1
        if never_empty and isinstance(lowest(x.dtype), float) and lowest(x.dtype) == -np.inf:
            return _Note("max", axis, x, dims, op.filled(0, -np.inf, [axis]))
    if name == "max" and second and second.stage == "max":  # The `initial` of `jnp.max`.
        floor = op.eqn.invars[0]
        return second if isinstance(floor, Literal) and np.all(floor.val == -np.inf) else None
    if second and second.source is op.args[0] and second.dims == op.dims[0]:
        if (name, second.stage) == ("sub", "max kept"):
            op.args[0] = second.masked
            return _Note("shifted", second.axis)
        return _Note("ratio", second.axis) if (name, second.stage) == ("div", "sum kept") else None
    if first is None:
        return None
    if name == "stop_gradient" or (name == "convert_element_type" and first.stage == "ratio" and _is_float(op)):
        return first
    if name == "broadcast_in_dim" and first.stage in ("max", "sum"):
        others = tuple(axis for axis in range(first.source.ndim) if axis != first.axis)
        restored = tuple(op.params["broadcast_dimensions"]) == others and len(op.out_dims) == first.source.ndim
        restored = restored and all(op.out_dims[axis] == first.dims[axis] for axis in others)
        return first._replace(stage=f"{first.stage} kept") if restored else None
    if (name, first.stage) == ("exp", "shifted"):
        return _Note("exp", first.axis)
    if (name, first.stage) == ("reduce_sum", "exp") and tuple(op.params["axes"]) == (first.axis,):
        return _Note("sum", first.axis, op.args[0], op.dims[0])
    return None


def _is_float(op: Op) -> bool:
    return op.params["new_dtype"].name in ("float16", "bfloat16", "float32", "float64")


def record(op: Op, result: Any, note: _Note | None) -> None:
    if note is not None:
        op.extent.notes[id(result)] = (result, op.out_dims, note)  # Held, so that its id is not reused.
