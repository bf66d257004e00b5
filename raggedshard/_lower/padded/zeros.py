"""Follow the arrays whose padding is known to hold zeros, so that a loop does not mask its cache at every step."""

import math
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._lower.padded.extent import Dims, ragged_axes
from raggedshard._lower.padded.registry import Op
from raggedshard._trace.walk import shape_of

_VIEWS = {"transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}


def is_update(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("dynamic_update_slice", "scatter", "scatter-add")


def follow(op: Op, results: Sequence[jax.Array]) -> None:
    """Note the result, if its first operand has zeros in its padding and it keeps them there."""
    if op.args and op.extent.is_zeroed(op.args[0], shape_of(op.eqn.invars[0])) and _keeps_zeros(op):
        op.extent.note_zeroed(results[0], op.out_dims)


def _keeps_zeros(op: Op) -> bool:
    """An update writes only inside the true bounds. A window as long as a ragged axis can only start at 0."""
    if is_update(op.eqn):
        return not ragged_axes(op.dims[1 if op.name == "dynamic_update_slice" else 2])
    if op.name not in (*_VIEWS, "reshape", "slice", "dynamic_slice", "gather"):
        return False
    dims = op.dims[0]
    before = ragged_axes(dims)
    after = ragged_axes(op.out_dims)
    if len(before) != 1 or len(after) != 1 or not op.extent.are_equal([dims[before[0]]], [op.out_dims[after[0]]]):
        return False
    if op.name == "reshape":
        return op.params["dimensions"] is None and _size(dims[: before[0]]) == _size(op.out_dims[: after[0]])
    if op.name == "gather":
        is_whole = op.extent.are_equal([op.params["slice_sizes"][before[0]]], [dims[before[0]]])
        return is_whole and op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    return True


def _size(dims: Dims) -> int:
    return math.prod(map(int, dims))
