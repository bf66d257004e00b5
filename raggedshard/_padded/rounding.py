"""Refuse to compare or round a float that Python made from a size, which could come out the other way."""

from typing import Any

from raggedshard._base.leaves import is_inexact
from raggedshard._padded.registry import Op
from raggedshard._trace.floats import EXACT, ROUNDED

_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "rem", "sign"}
_KEEPS_EXACT = {"add", "sub", "neg", "broadcast_in_dim", "convert_element_type", "stop_gradient"}


def follow(op: Op, result: Any) -> None:
    """Called after each equation. It follows the tags through scalar arithmetic, and refuses a step in one."""
    known, name = op.extent.floats, op.eqn.primitive.name
    tags = {known[id(arg)][1] for arg in op.args if id(arg) in known} if known else set()
    if name == "name" and op.params["name"] in (EXACT, ROUNDED):
        known[id(result)] = (result, op.params["name"])
    if not tags or op.eqn.primitive.multiple_results:
        return
    aval = op.eqn.outvars[0].aval
    if ROUNDED in tags and (name in _STEPS or (name == "convert_element_type" and not is_inexact(aval.dtype))):
        op.refuse("of a float that Python computes from a size, which could round the other way,")
    if is_inexact(aval.dtype) and (not aval.shape or name in ("broadcast_in_dim", "convert_element_type")):
        if aval.weak_type or name in ("broadcast_in_dim", "convert_element_type"):
            known[id(result)] = (result, EXACT if tags == {EXACT} and name in _KEEPS_EXACT else ROUNDED)
