"""Sums over items, moved ahead of the linear operations that lead to them.

A weight's gradient is a product, transposed and added to others. Summed first, it is one product over all rows, and
the rest is done once. That holds only where nothing else reads the item's own value.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal, Var

from raggedshard._core.leaves import is_inexact, widened
from raggedshard._lower.packed.flatten import is_gate, variables
from raggedshard._lower.packed.nodes import ITEMS, Node, domain_of, own_equation, width
from raggedshard._lower.packed.rules.indexing import summed_scatter
from raggedshard._lower.packed.rules.products import summed_product
from raggedshard._lower.packed.rules.reductions import summed_items, summed_rows
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import is_ragged

# These only move elements or add them up, as the sum over items does.
_MOVES = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "concatenate", "stack", "slice", "pad", "rev", "neg"}
_MOVES |= {"reduce_sum", "sharding_constraint"}
# These round, so that summing first could cancel digits. It is done only for the large products of a gradient.
_ROUNDS = {"add_any", "mul", "div", "dot_general", "convert_element_type"}


def _keeps_range(var: Any) -> bool:
    """Whether it is a float in which no item's value overflows unless it would in the total's dtype too."""
    return is_inexact(var.aval.dtype) and jnp.finfo(var.aval.dtype).maxexp >= jnp.finfo(jnp.float32).maxexp


def _widens(eqn: Any) -> bool:
    dtypes = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return (
        eqn.primitive.name == "convert_element_type"
        and dtypes[0] in (dtypes[1], jnp.bfloat16)
        and widened(dtypes[1]) == dtypes[1]
    )


def _large(eqns: Sequence[Any], shared: Collection[Any]) -> set[Any]:
    """The variables that hold, for each item, a product or a table that is larger than the rows that it comes from."""
    found: set[Any] = set()
    for eqn in eqns:
        name, own = eqn.primitive.name, [var for var in variables(eqn.invars) if var not in shared]
        makes = name == "scatter-add" or (name == "dot_general" and len(own) == 2)
        if own and makes and width(eqn.outvars[0]) > max(map(width, own[-2:])):
            found.add(eqn.outvars[0])
        elif (name in _MOVES or name in _ROUNDS or name == "scatter-add" or is_gate(eqn)) and not found.isdisjoint(own):
            found.add(eqn.outvars[0])
    return found


class _Later(NamedTuple):
    """An equation that is applied to sums. Operands that are not `summed` are shared, and taken as they are."""

    eqn: Any
    summed: Sequence[bool]
    gate: Any  # That of its result,
    inner: Any  # and that of its operands.


class Totals:
    """Splits a flat trace's equations into those that run for each item, the `sums`, and what comes after those."""

    def __init__(
        self, eqns: Sequence[Any], totals: Sequence[Any], others: Sequence[Any], shared: Collection[Any]
    ) -> None:
        self.sums: list[Node] = []
        self._totals, self._shared, self._large = totals, shared, _large(eqns, shared)
        self._later: list[_Later] = []
        self._found: dict[Any, Any] = {}  # By a variable that is summed, the result of its node among `sums`.
        read = set(variables(others))
        gates: dict[Any, set[Any]] = {var: {None} for var in variables(totals)}
        kept = []
        for eqn in reversed(eqns):
            out = eqn.outvars[0]
            only_summed = len(eqn.outvars) == 1 and len(gates.get(out, ())) == 1 and out not in read
            if only_summed and out not in shared and _keeps_range(out) and self._move(eqn, gates, read):
                del gates[out]
            else:
                kept.append(eqn)
                read.update(variables(eqn.invars))
        self.eqns = kept[::-1]
        for var, wanted in gates.items():
            for gate in wanted if var not in shared else ():
                self._found[var, gate] = result = Var(var.aval)
                self._add(summed_items(own_equation("sum", [var], [result])), gate, read)

    def _is_shared(self, atom: Any) -> bool:
        return isinstance(atom, Literal) or atom in self._shared

    def _add(self, node: Node, gate: Any, read: set[Any]) -> None:
        node.gate = gate
        self.sums.append(node)
        read.update(variables(node.invars))

    def _move(self, eqn: Any, gates: dict[Any, set[Any]], read: set[Any]) -> bool:
        """Sum the equation's operands in place of its result, or make it a sum itself. Returns whether it could."""
        name, (out,), shared = eqn.primitive.name, eqn.outvars, list(map(self._is_shared, eqn.invars))
        (gate,) = gates[out]
        inner, summed, node = gate, None, None
        if is_gate(eqn) and gate is None and not shared[1]:
            inner, summed = eqn.invars[1], [True, False]
        elif not is_ragged(eqn) and (name in _MOVES or _widens(eqn)):
            summed = [True] * len(shared)
        elif name in _ROUNDS and out not in self._large:
            return False
        elif name in ("add_any", "convert_element_type"):
            summed = [True] * len(shared)
        elif not is_ragged(eqn) and (name in ("mul", "dot_general") or (name == "div" and shared[1])) and any(shared):
            summed = [not flag for flag in shared]
        elif name == "dot_general":
            node = summed_product(eqn)
        elif name == "reduce_sum":
            node = summed_rows(eqn)
        elif name == "scatter-add" and domain_of(eqn.invars[0]) == ITEMS:
            own = own_equation(name, eqn.invars[1:], [Var(out.aval)], **eqn.params)
            if (node := summed_scatter(eqn, shared, own)) is not None:
                self._found[own.outvars[0], gate] = own.outvars[0]
                self._add(node, gate, read)
                eqn, summed, node = own_equation("add", [eqn.invars[0], own.outvars[0]], [out]), [True, True], None
        if node is not None:
            self._found[out, gate] = out
            self._add(node, gate, read)
            return True
        if summed is None or not all(_keeps_range(x) for x, flag in zip(eqn.invars, summed) if flag):
            return False
        for var in variables([x for x, flag in zip(eqn.invars, summed) if flag]):
            if (var, inner) not in self._found:
                gates.setdefault(var, set()).add(inner)
        self._later.append(_Later(eqn, summed, gate, inner))
        return True

    @property
    def reads(self) -> list[Any]:
        """The shared variables that `finish` needs."""
        atoms = [*self._totals, *(atom for later in self._later for atom in later.eqn.invars)]
        return [var for var in variables(atoms) if var in self._shared]

    def finish(self, sums: dict[Any, Any], shared: dict[Any, Any], items: Any) -> list[Any]:
        """The totals, from the value of each node's result, and the number of items."""
        found = {key: sums[var] for key, var in self._found.items()}

        def plain(atom: Any) -> Any:
            return jnp.asarray(shared[atom] if variables([atom]) else atom.val, widened(atom.aval.dtype))

        def unless_none(value: Any) -> Any:
            """With no items a sum is zero, even where a shared factor is not finite."""
            return jnp.where(items > 0, value, 0)

        def total(atom: Any, gate: Any) -> Any:
            if not self._is_shared(atom):
                return found[atom, gate]
            return unless_none(plain(atom) * items.astype(widened(atom.aval.dtype)))

        for eqn, summed, gate, inner in reversed(self._later):
            name, (out,) = eqn.primitive.name, eqn.outvars
            if is_gate(eqn) or name in ("convert_element_type", "sharding_constraint"):
                value = total(eqn.invars[0], inner).astype(widened(out.aval.dtype))
            else:
                args = [total(atom, inner) if flag else plain(atom) for atom, flag in zip(eqn.invars, summed)]
                wide = {"preferred_element_type": widened(out.aval.dtype)} if name == "dot_general" else {}
                value = args[0] + args[1] if name == "add" else rebind(eqn, args, **wide)
                value = value if all(summed) else unless_none(value)
            found[out, gate] = value
        return [total(atom, None) for atom in self._totals]
