"""Sums over items, moved ahead of the linear operations that lead to them.

A weight's gradient is a product, transposed and added to others. Summed first, it is one product over all rows, and
the rest is done once. That holds only where nothing else reads the item's own value.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from raggedshard._core.leaves import is_inexact, widened
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.flatten import is_gate, is_shared, variables
from raggedshard._lower.packed.nodes import ITEMS, Node, domain_of, own_equation, width
from raggedshard._lower.packed.rules.indexing import summed_scatter
from raggedshard._lower.packed.rules.products import summed_product
from raggedshard._lower.packed.rules.reductions import summed_items, summed_rows
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import dtype_of, is_ragged, shape_of

# These only move elements or add them up, as the sum over items does.
_MOVES = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "concatenate", "stack", "slice", "pad", "rev", "neg"}
_MOVES |= {"reduce_sum", "sharding_constraint"}
# These round, so that summing first could cancel digits. It is done only for the large products of a gradient.
_ROUNDS = {"add_any", "mul", "div", "dot_general", "convert_element_type"}


_Gate: TypeAlias = Var | None  # The variable that says whether an item's result was used, if there is one.


def _keeps_range(var: Atom) -> bool:
    """Whether it is a float in which no item's value overflows unless it would in the total's dtype too."""
    return is_inexact(dtype_of(var)) and jnp.finfo(dtype_of(var)).maxexp >= jnp.finfo(jnp.float32).maxexp


def _widens(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    new = dtype_of(eqn.outvars[0])
    return dtype_of(eqn.invars[0]) in (new, jnp.bfloat16) and widened(new) == new


def _large(eqns: Sequence[JaxprEqn], shared: Collection[Var]) -> set[Var]:
    """The variables that hold, for each item, a product or a table that is larger than the rows that it comes from."""
    found: set[Var] = set()
    for eqn in eqns:
        name = eqn.primitive.name
        own = [var for var in variables(eqn.invars) if var not in shared]
        makes = name == "scatter-add" or (name == "dot_general" and len(own) == 2)
        if own and makes and width(eqn.outvars[0]) > max(map(width, own[-2:])):
            found.add(eqn.outvars[0])
        elif (name in _MOVES or name in _ROUNDS or name == "scatter-add" or is_gate(eqn)) and not found.isdisjoint(own):
            found.add(eqn.outvars[0])
    return found


class _Later(NamedTuple):
    """An equation that is applied to sums. Operands that are not `summed` are shared, and taken as they are."""

    eqn: JaxprEqn
    summed: Sequence[bool]
    gate: _Gate  # Of its result.
    inner: _Gate  # Of its operands.


class Totals:
    """Splits a flat trace's equations into those that run for each item, the `sums`, and what comes after those."""

    def __init__(
        self, eqns: Sequence[JaxprEqn], totals: Sequence[Atom], others: Sequence[Atom], shared: Collection[Var]
    ) -> None:
        self.sums: list[Node] = []
        self._totals = totals
        self._shared = shared
        self._large = _large(eqns, shared)
        self._later: list[_Later] = []
        self._found: dict[tuple[Atom, _Gate], Var] = {}  # By what is summed, the result of its node among `sums`.
        self._read = set(variables(others))  # The variables whose value for each item is needed.
        self._gates: dict[Var, set[_Gate]] = {var: {None} for var in variables(totals)}  # What has yet to be summed.
        kept = []
        for eqn in reversed(eqns):
            out = eqn.outvars[0]
            only_summed = len(eqn.outvars) == 1 and len(self._gates.get(out, ())) == 1 and out not in self._read
            if only_summed and out not in shared and _keeps_range(out) and self._move(eqn):
                del self._gates[out]
            else:
                kept.append(eqn)
                self._read.update(variables(eqn.invars))
        self.eqns = kept[::-1]
        for var, gates in self._gates.items():
            if var not in shared:
                for gate in gates:
                    self._add(summed_items(own_equation("sum", [var], [Var(var.aval)])), var, gate)

    def _add(self, node: Node | None, var: Var, gate: _Gate) -> bool:
        """Let the node sum `var`. Returns whether there is a node."""
        if node is not None:
            node.gate = gate
            self.sums.append(node)
            self._found[var, gate] = node.outvars[0]
            self._read.update(variables(node.invars))
        return node is not None

    def _move(self, eqn: JaxprEqn) -> bool:
        """Sum the equation's operands in place of its result, or make it a sum itself. Returns whether it could."""
        name = eqn.primitive.name
        (out,) = eqn.outvars
        (gate,) = self._gates[out]
        shared = [is_shared(x, self._shared) for x in eqn.invars]
        all_summed = _Later(eqn, [True] * len(shared), gate, gate)
        if is_gate(eqn) and gate is None and not shared[1]:
            return self._defer(_Later(eqn, [True, False], gate, variables(eqn.invars)[-1]))
        if not is_ragged(eqn) and (name in _MOVES or _widens(eqn)):
            return self._defer(all_summed)
        if name in _ROUNDS and out not in self._large:
            return False
        if name in ("add_any", "convert_element_type"):
            return self._defer(all_summed)
        if not is_ragged(eqn) and (name in ("mul", "dot_general") or (name == "div" and shared[1])) and any(shared):
            return self._defer(_Later(eqn, [not flag for flag in shared], gate, gate))
        if name == "dot_general":
            return self._add(summed_product(eqn), out, gate)
        if name == "reduce_sum":
            return self._add(summed_rows(eqn), out, gate)
        if name == "scatter-add" and domain_of(eqn.invars[0]) == ITEMS:
            updates = Var(out.aval)
            own = own_equation(name, eqn.invars[1:], [updates], **eqn.params)
            if self._add(summed_scatter(eqn, shared, own), updates, gate):
                return self._defer(all_summed._replace(eqn=own_equation("add", [eqn.invars[0], updates], [out])))
        return False

    def _defer(self, later: _Later) -> bool:
        """Apply the equation to its operands' totals. Returns whether their dtypes allow that."""
        operands = list(itertools.compress(later.eqn.invars, later.summed))
        if not all(map(_keeps_range, operands)):
            return False
        for var in variables(operands):
            if (var, later.inner) not in self._found:
                self._gates.setdefault(var, set()).add(later.inner)
        self._later.append(later)
        return True

    def zeros(self) -> list[jax.Array]:
        """What the result of each of `sums` starts as."""
        results = (node.outvars[0] for node in self.sums)
        return [jnp.zeros(shape_of(var), widened(dtype_of(var))) for var in results]

    @property
    def reads(self) -> list[Var]:
        """The shared variables that `finish` needs."""
        atoms = [*self._totals, *(atom for later in self._later for atom in later.eqn.invars)]
        return [var for var in variables(atoms) if var in self._shared]

    def finish(self, sums: Sequence[jax.Array], shared: dict[Var, jax.Array], items: jax.Array) -> list[jax.Array]:
        """The totals, from the value of each of `sums`, and the number of items."""
        values = {node.outvars[0]: value for node, value in zip(self.sums, sums, strict=True)}
        found = {key: values[var] for key, var in self._found.items()}

        def plain(atom: Atom) -> jax.Array:
            return jnp.asarray(shared[atom] if isinstance(atom, Var) else atom.val, widened(dtype_of(atom)))

        def unless_none(value: jax.Array) -> jax.Array:
            """With no items a sum is zero, even where a shared factor is not finite."""
            return jnp.where(items > 0, value, 0)

        def total(atom: Atom, gate: _Gate) -> jax.Array:
            if not is_shared(atom, self._shared):
                return found[atom, gate]
            return unless_none(plain(atom) * items.astype(widened(dtype_of(atom))))

        for eqn, summed, gate, inner in reversed(self._later):
            name = eqn.primitive.name
            (out,) = eqn.outvars
            if is_gate(eqn) or name in ("convert_element_type", "sharding_constraint"):
                value = total(eqn.invars[0], inner).astype(widened(dtype_of(out)))
            else:
                args = [total(atom, inner) if flag else plain(atom) for atom, flag in zip(eqn.invars, summed)]
                wide = {"preferred_element_type": widened(dtype_of(out))} if name == "dot_general" else {}
                value = args[0] + args[1] if name == "add" else rebind(eqn, args, **wide)
                value = value if all(summed) else unless_none(value)
            found[out, gate] = value
        return [total(atom, None) for atom in self._totals]
