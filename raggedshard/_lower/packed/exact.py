"""Keep comparisons exact. A float that is computed again in another stage may round the other way.

That is mere rounding, until it is compared with a copy of itself: the derivative of a maximum asks which element equals
it. So whatever two compared floats are copies of is computed once.
"""

from collections.abc import Collection, Sequence
from typing import Any

from jax.extend.core import Var

from raggedshard._core.leaves import is_inexact
from raggedshard._lower.packed.flatten import variables
from raggedshard._lower.packed.nodes import Node, domain_of

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"}
_EXTREMES = {"reduce_max", "reduce_min", "scatter-max", "scatter-min", "cummax", "cummin", "sort", "top_k"}
_EXTREMES |= {"reduce_window_max", "reduce_window_min"}
# These round nothing: each element of a result is one of an operand's, up to its sign.
_COPIES = _EXTREMES | {"max", "min", "clamp", "select_n", "neg", "abs", "gather", "scatter", "dynamic_slice", "slice"}
_COPIES |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "split", "pad", "rev", "tile"}
_COPIES |= {"convert_element_type"}  # It may round, but always the same way.


def with_exact_comparisons(nodes: Sequence[Node], shared: Collection[Any]) -> list[Node]:
    makers = {var: node for node in nodes for var in node.outvars}
    found: list[Node] = []

    def floats(node: Node) -> list[Any]:
        return [var for var in variables(node.invars) if var not in shared and is_inexact(var.aval.dtype)]

    def pin(var: Any, twins: dict[Any, Any]) -> Any:
        """What to compare in its place. A value with several ragged axes cannot be stored, so copies of it are not."""
        if var not in twins:
            maker, twins[var] = makers[var], var
            if maker.eqn.primitive.name not in _COPIES:
                maker.cheap, maker.pinned = False, True
                return var
            swaps = {x: pin(x, twins) for x in floats(maker)}
            if any(twin is not x or domain_of(x) is None for x, twin in swaps.items()):
                eqn = _swapped(maker.eqn, swaps).replace(outvars=[Var(out.aval) for out in maker.outvars])
                found.append(Node(eqn, "item", transient=True))
                twins |= zip(maker.outvars, eqn.outvars)
        return twins[var]

    for node in nodes:
        name, own = node.eqn.primitive.name, floats(node)
        if name in _COMPARISONS and len(own) == 2:
            twins: dict[Any, Any] = {}
            if any([pin(var, twins) is not var for var in own]):
                node = Node(_swapped(node.eqn, twins), "item")
                makers |= dict.fromkeys(node.outvars, node)
        elif name in _EXTREMES and node.role == "segment" and own:
            pin(own[-1], {})
        found.append(node)
    return found


def _swapped(eqn: Any, swaps: dict[Any, Any]) -> Any:
    return eqn.replace(invars=[swaps.get(x, x) if variables([x]) else x for x in eqn.invars])
