"""Floats that Python makes from sizes, such as `0.6 * n`.

The loop computes them in float64 and a trace in float32. That is mere rounding, until one is
compared or rounded to an integer: `0.6 * 25` is 15 in one and just above 15 in the other.
"""

import math
from typing import Any

from jax.ad_checkpoint import checkpoint_name

from raggedshard._base.leaves import is_inexact
from raggedshard._mask.registry import Op

_EXACT, _ROUNDED = "exact float of a size", "rounded float of a size"
_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "rem", "sign"}
_KEEPS_EXACT = {"add", "sub", "neg", "broadcast_in_dim", "convert_element_type", "stop_gradient"}


def marked(value: Any, operation: str, other: Any) -> Any:
    """Tag the result of Python's `operation` on a size and `other`. Halving, say, rounds nothing."""
    scales = operation in ("mul", "rmul", "truediv") and isinstance(other, (int, float))
    return checkpoint_name(value, _EXACT if scales and abs(math.frexp(other)[0]) == 0.5 else _ROUNDED)


def follow(op: Op, result: Any) -> None:
    """Called after each equation. It follows the tags through scalar arithmetic, and refuses a step in one."""
    known, name = op.extent.floats, op.eqn.primitive.name
    tags = {known[id(arg)][1] for arg in op.args if id(arg) in known} if known else set()
    if name == "name" and op.params["name"] in (_EXACT, _ROUNDED):
        known[id(result)] = (result, op.params["name"])
    if not tags or op.eqn.primitive.multiple_results:
        return
    aval = op.eqn.outvars[0].aval
    if _ROUNDED in tags and (name in _STEPS or (name == "convert_element_type" and not is_inexact(aval.dtype))):
        op.refuse("of a float that Python computes from a size, which could round the other way,")
    if is_inexact(aval.dtype) and (not aval.shape or name in ("broadcast_in_dim", "convert_element_type")):
        if aval.weak_type or name in ("broadcast_in_dim", "convert_element_type"):
            known[id(result)] = (result, _EXACT if tags == {_EXACT} and name in _KEEPS_EXACT else _ROUNDED)
