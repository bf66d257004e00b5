"""Sums over items, moved ahead of the linear operations that lead to them.

A weight's gradient is a product, transposed and added to others. Summed first, it is one product over all rows, and
the rest is done once. That holds only where nothing else reads the item's own value. `tally` does the adding.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from raggedshard._core.leaves import is_inexact, widened
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.flatten import is_gate, is_shared, needed_for
from raggedshard._lower.packed.nodes import ITEMS, Node, Repeat, domain_of, own_equation, width
from raggedshard._lower.packed.repeats import OVER_STEPS, STACKED, boundary_of
from raggedshard._lower.packed.rules.indexing import summed_scatter
from raggedshard._lower.packed.rules.products import summed_product
from raggedshard._lower.packed.rules.reductions import summed_items, summed_rows
from raggedshard._trace.walk import dtype_of, is_ragged, variables

# These only move elements or add them up, as the sum over items does.
_MOVES = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "concatenate", "stack", "slice", "pad", "rev", "neg"}
_MOVES |= {"reduce_sum", "sharding_constraint"}
# These round, so that summing first could cancel digits. It is done only for the large products of a gradient.
_ROUNDS = {"add_any", "mul", "div", "dot_general", "convert_element_type"}
_PASSES_ON = {*_MOVES, *_ROUNDS, "select_n", "scatter-add", "dynamic_update_slice", STACKED, OVER_STEPS}


class Scope(NamedTuple):
    """The way in which a variable is summed over items."""

    gate: Var | None = None  # The variable that says whether an item's result was used.
    repeat: Repeat | None = None  # In each of whose steps it has a sum of its own.


Key: TypeAlias = tuple[Var, Scope]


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
        elif (name in _PASSES_ON or is_gate(eqn)) and not found.isdisjoint(own):
            found.add(eqn.outvars[0])
    return found


class Later(NamedTuple):
    """An equation that is applied to sums. Operands that are not `summed` are shared, and taken as they are."""

    eqn: JaxprEqn
    summed: Sequence[bool]
    scope: Scope  # Of its result.
    inner: Scope  # Of its operands.


class Totals:
    """Splits a flat trace's equations into those that run for each item, the `sums`, and those that come `later`."""

    def __init__(
        self, eqns: Sequence[JaxprEqn], results: Sequence[Atom], others: Sequence[Atom], shared: Collection[Var]
    ) -> None:
        self.sums: list[Node] = []
        self.keys: dict[Node, Key] = {}  # What each of the sums adds up.
        self.later: list[Later] = []
        self.results = results
        self.shared = shared
        self.zeros: set[Var] = set()  # Shared variables that are known to hold nothing else.
        for eqn in eqns:
            if eqn.primitive.name in ("broadcast_in_dim", "convert_element_type") and self.is_zero(eqn.invars[0]):
                self.zeros.update(eqn.outvars)
        self._large = _large(eqns, shared)
        self._read = set(variables(others))  # The variables whose value for each item is needed.
        self._scopes = {var: {Scope(): None} for var in variables(results)}  # What has yet to be summed.
        self._summed: set[Key] = set()
        kept = []
        for eqn in reversed(eqns):
            out = eqn.outvars[0]
            only_summed = len(eqn.outvars) == 1 and len(self._scopes.get(out, ())) == 1 and out not in self._read
            if only_summed and out not in shared and _keeps_range(out) and self._move(eqn):
                del self._scopes[out]
            else:
                kept.append(eqn)
                self._read.update(variables(eqn.invars))
        self.later.reverse()
        for var, scopes in self._scopes.items():
            if var not in shared:
                for scope in scopes:
                    self._add(summed_items(own_equation("sum", [var], [Var(var.aval)])), var, scope)
        # A repeat's sums need their gates before it starts.
        gates = [node.gate for node in self.sums if node.gate is not None and node.repeat]
        early = {eqn.outvars[0] for eqn in needed_for(gates, kept[::-1])}
        self.eqns = sorted(reversed(kept), key=lambda eqn: eqn.outvars[0] not in early)

    def is_zero(self, atom: Atom) -> bool:
        return atom in self.zeros if isinstance(atom, Var) else not np.any(atom.val)

    def _add(self, node: Node | None, var: Var, scope: Scope) -> bool:
        """Let the node sum `var`. Returns whether there is a node."""
        if node is not None:
            node.gate, node.repeat = scope
            self.sums.append(node)
            self.keys[node] = var, scope
            self._summed.add((var, scope))
            self._read.update(variables(node.invars))
        return node is not None

    def _move(self, eqn: JaxprEqn) -> bool:
        """Sum the equation's operands in place of its result, or make it a sum itself. Returns whether it could."""
        name = eqn.primitive.name
        (out,) = eqn.outvars
        (scope,) = self._scopes[out]
        shared = [is_shared(x, self.shared) for x in eqn.invars]
        all_summed = Later(eqn, [True] * len(shared), scope, scope)
        if is_gate(eqn) and scope.gate is None and not shared[1]:
            return self._defer(Later(eqn, [True, False], scope, scope._replace(gate=variables(eqn.invars)[-1])))
        if name in (STACKED, OVER_STEPS) and scope.repeat is None:
            return self._defer(all_summed._replace(inner=scope._replace(repeat=boundary_of(eqn))))
        if not is_ragged(eqn) and (name in _MOVES or _widens(eqn)):
            return self._defer(all_summed)
        if not is_ragged(eqn) and name == "dynamic_update_slice" and all(shared[2:]):
            return self._defer(all_summed._replace(summed=[True, True, *[False] * len(shared[2:])]))
        if not is_ragged(eqn) and name == "select_n" and shared[0] and out in self._large:
            return self._defer(all_summed._replace(summed=[False, *[True] * len(shared[1:])]))
        if name in _ROUNDS and out not in self._large:
            return False
        if name in ("add_any", "convert_element_type"):
            return self._defer(all_summed)
        if not is_ragged(eqn) and (name in ("mul", "dot_general") or (name == "div" and shared[1])) and any(shared):
            return self._defer(Later(eqn, [not flag for flag in shared], scope, scope))
        if name == "dot_general":
            return self._add(summed_product(eqn), out, scope)
        if name == "reduce_sum":
            return self._add(summed_rows(eqn), out, scope)
        if name == "scatter-add" and domain_of(eqn.invars[0]) == ITEMS:
            updates = Var(out.aval)
            own = own_equation(name, eqn.invars[1:], [updates], **eqn.params)
            if self._add(summed_scatter(eqn, shared, own), updates, scope):
                return self._defer(all_summed._replace(eqn=own_equation("add", [eqn.invars[0], updates], [out])))
        return False

    def _defer(self, later: Later) -> bool:
        """Apply the equation to its operands' totals. Returns whether their dtypes allow that."""
        operands = list(itertools.compress(later.eqn.invars, later.summed))
        if not all(map(_keeps_range, operands)):
            return False
        for var in variables(operands):
            if (var, later.inner) not in self._summed:
                self._scopes.setdefault(var, {})[later.inner] = None
        self.later.append(later)
        return True

    @property
    def repeats(self) -> list[Repeat]:
        """Those whose steps add to a total."""
        return [later.inner.repeat for later in self.later if later.inner.repeat]

    @property
    def reads(self) -> list[Var]:
        """The shared variables that adding up needs."""
        atoms = [*self.results, *(atom for later in self.later for atom in later.eqn.invars)]
        return [var for var in variables(atoms) if var in self.shared]
