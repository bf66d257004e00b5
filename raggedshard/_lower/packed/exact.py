"""Keep comparisons exact. A float that is computed again in another stage may round the other way.

That is mere rounding, until it is compared with a copy of itself: the derivative of a maximum asks which element equals
it. So whatever two compared floats are copies of is computed once.
"""

from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn, Var

from raggedshard._core.leaves import is_inexact
from raggedshard._lower.packed.nodes import Node, domain_of
from raggedshard._trace.walk import dtype_of, variables

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"}
_EXTREMES = {"reduce_max", "reduce_min", "scatter-max", "scatter-min", "cummax", "cummin", "sort", "top_k"}
_EXTREMES |= {"reduce_window_max", "reduce_window_min"}
# These round nothing: each element of a result is one of an operand's, up to its sign.
_COPIES = _EXTREMES | {"max", "min", "clamp", "select_n", "neg", "abs", "gather", "scatter", "dynamic_slice", "slice"}
_COPIES |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "split", "pad", "rev", "tile"}
_COPIES |= {"convert_element_type"}  # It may round, but always the same way.


def with_exact_comparisons(nodes: Sequence[Node], shared: Collection[Var]) -> list[Node]:
    makers = {var: node for node in nodes for var in node.outvars}
    found: list[Node] = []

    def floats(node: Node) -> list[Var]:
        return [var for var in variables(node.invars) if var not in shared and is_inexact(dtype_of(var))]

    def pin(var: Var, twins: dict[Var, Var]) -> Var:
        """Have the source of `var` computed once, and return what to compare in its place.

        A value with several ragged axes cannot be stored. So its copies get twins, which each reader computes again.
        """
        if var in twins:
            return twins[var]
        maker = makers[var]
        twins[var] = var
        if maker.eqn.primitive.name not in _COPIES:
            maker.cheap = False
            maker.pinned = True
            return var
        swaps = {x: pin(x, twins) for x in floats(maker)}
        if any(twin is not x or domain_of(x) is None for x, twin in swaps.items()):
            eqn = _swapped(maker.eqn, swaps).replace(outvars=[Var(out.aval) for out in maker.outvars])
            found.append(Node(eqn, "item", transient=True))
            twins |= zip(maker.outvars, eqn.outvars)
        return twins[var]

    for node in nodes:
        name = node.eqn.primitive.name
        own = floats(node)
        if name in _COMPARISONS and len(own) == 2:
            twins: dict[Var, Var] = {}
            if [pin(var, twins) for var in own] != own:
                node = Node(_swapped(node.eqn, twins), "item")
                makers |= dict.fromkeys(node.outvars, node)
        elif name in _EXTREMES and node.role == "segment" and own:
            pin(own[-1], {})
        found.append(node)
    return found


def _swapped(eqn: JaxprEqn, swaps: dict[Var, Var]) -> JaxprEqn:
    return eqn.replace(invars=[swaps.get(x, x) if isinstance(x, Var) else x for x in eqn.invars])
