"""Recognise a softmax, whose padding is zero once its input has been masked.

Attention would otherwise mask its largest array three times: for the maximum, the sum and the
product with the values. With minus infinity in the padding of `x`, the padding of `exp(x - max(x))`
is zero, and stays so when divided by its sum. The one exception is NaN, in a row whose real entries
include NaN too. A sum or a contraction along that row is then NaN anyway, so only those skip a mask.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from raggedshard._jax.types import Length
from raggedshard._lower.padded.extent import lowest, ragged_axes
from raggedshard._lower.padded.registry import Op


class _Note(NamedTuple):
    """Which step of a softmax along `axis` a value is."""

    stage: str  # "max" and "sum" lack the axis, "max kept" and "sum kept" have it back; then "shifted", "exp", "ratio".
    axis: int
    source: jax.Array | None = None  # What was reduced.
    dims: tuple[Length, ...] = ()  # Its symbolic shape.
    masked: jax.Array | None = None  # For a maximum, the source with its padding filled.


class NotedValue(NamedTuple):
    value: jax.Array  # Held, so that its `id` is not reused.
    dims: tuple[Length, ...]
    note: _Note


def _note(op: Op, operand: int) -> _Note | None:
    found = op.extent.softmax_values.get(id(op.args[operand])) if operand < len(op.args) else None
    # A slice may return its very operand, with a shorter true length.
    return found.note if found and found.dims == op.dims[operand] else None


def unzeroed(op: Op, operand: int, axes: Iterable[int]) -> list[int]:
    """Those of `axes` along which the operand must be zeroed before it is summed or contracted."""
    note = _note(op, operand)
    return [axis for axis in axes if not (note and note.stage in ("exp", "ratio") and axis == note.axis)]


def prepare(op: Op) -> _Note | None:
    """Called before each equation. It may swap an operand for its masked twin. Returns the result's note."""
    name = op.name
    first, second = _note(op, 0), _note(op, 1)
    if name == "reduce_max" and len(op.params["axes"]) == 1:
        (axis,) = op.params["axes"]
        (dims,) = op.dims
        least = lowest(op.args[0].dtype)
        never_empty = ragged_axes(dims, [axis]) and op.extent.bounds(dims[axis])[0] >= 1
        if never_empty and isinstance(least, float) and least == -np.inf:
            return _Note("max", axis, op.args[0], dims, op.filled(0, -np.inf, [axis]))
    if name == "max" and second and second.stage == "max":  # The `initial` of `jnp.max`.
        floor = op.eqn.invars[0]
        return second if isinstance(floor, Literal) and np.all(floor.val == -np.inf) else None
    if second and second.source is op.args[0] and second.dims == op.dims[0]:
        if (name, second.stage) == ("sub", "max kept") and second.masked is not None:
            op.args[0] = second.masked
            return _Note("shifted", second.axis)
        return _Note("ratio", second.axis) if (name, second.stage) == ("div", "sum kept") else None
    if first is None:
        return None
    if name == "stop_gradient" or (name == "convert_element_type" and first.stage == "ratio" and _is_float(op)):
        return first
    if name == "broadcast_in_dim" and first.stage in ("max", "sum"):
        others = tuple(axis for axis in range(len(first.dims)) if axis != first.axis)
        restored = tuple(op.params["broadcast_dimensions"]) == others and len(op.out_dims) == len(first.dims)
        restored = restored and all(op.out_dims[axis] == first.dims[axis] for axis in others)
        return first._replace(stage=f"{first.stage} kept") if restored else None
    if (name, first.stage) == ("exp", "shifted"):
        return _Note("exp", first.axis)
    if (name, first.stage) == ("reduce_sum", "exp") and tuple(op.params["axes"]) == (first.axis,):
        return _Note("sum", first.axis, op.args[0], op.dims[0])
    return None


def _is_float(op: Op) -> bool:
    return op.params["new_dtype"].name in ("float16", "bfloat16", "float32", "float64")


def record(op: Op, result: jax.Array, note: _Note) -> None:
    op.extent.softmax_values[id(result)] = NotedValue(result, op.out_dims, note)
