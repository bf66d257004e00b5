"""The functions into which an inner mapping cuts the outer one. Each is mapped in the usual way.

Before it, the items give what the inner function closes over. Then the elements run, and look those values up by their
owner. After it, the items look up their elements' results.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from raggedshard._batch.folding import Element, Path
from raggedshard._batch.rows import Rows
from raggedshard._core.leaves import Leaf, TextLeaf, UnreadableText, stored_data
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.packed.flatten import needed_for
from raggedshard._map.nested.lists import NeedsList, NeedsOwners
from raggedshard._map.nested.visit import Address, Mark, Results, Sample, Target, Visit, blank, mark_p, typed
from raggedshard._plan.signature import split_dims
from raggedshard._run.function import Shared, for_item
from raggedshard._trace.results import split_result
from raggedshard._trace.walk import equations, variables


class InnerMapping(NamedTuple):
    address: Address
    results: Results
    closes: bool  # Whether its function closes over anything of the item's own.


class Outer(eqx.Module):
    """The outer function with its shared arguments. Called, it is the last phase."""

    call: Shared
    positions: tuple[int, ...] = eqx.field(static=True)  # Of the mapped arguments.
    samples: tuple[Sample, ...] = eqx.field(static=True)  # By further level.
    mappings: tuple[InnerMapping, ...] = eqx.field(static=True, default=())
    stacks: tuple[list[jax.Array], ...] = ()  # The results of the first few of those.

    def with_stacks(self, stacks: Sequence[list[jax.Array]]) -> "Outer":
        return dataclasses.replace(self, stacks=tuple(stacks))

    def visit(self, *, marks: bool, target: Target | None = None) -> Visit:
        known = {one.address: (one.results, stacks) for one, stacks in zip(self.mappings, self.stacks)}
        return Visit(self.samples, known, marks=marks, target=target)

    def run(self, visit: Visit, item: object, index: jax.Array, real: Callable[[Path], bool] | None = None) -> object:
        def function(item: object) -> object:
            args, kwargs = for_item((self.call.args, self.call.kwargs), index)
            own = dict(zip(self.positions, item if isinstance(item, tuple) and len(self.positions) > 1 else [item]))
            return self.call.fn(*(own.get(position, arg) for position, arg in enumerate(args)), **kwargs)

        return visit.run(function, item, real)

    def __call__(self, item: object, index: jax.Array) -> object:
        return self.run(self.visit(marks=False), item, index)


class Opened(NamedTuple):
    """A trace of the outer function, in which inner mappings are marked. Its inputs are the item's own values."""

    jaxpr: Jaxpr
    consts: Sequence[jax.Array]
    visit: Visit
    own: set[Var]  # What depends on those inputs.

    @classmethod
    def of(
        cls,
        outer: Outer,
        build: Callable[[Sequence[jax.Array]], object],
        types: Sequence[jax.Array | jax.ShapeDtypeStruct],
        target: Target | None = None,
        real: Callable[[Path], bool] | None = None,
        axes: Sequence[tuple[object, int]] = (),
    ) -> "Opened":
        visits = []

        def run(index: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            visits.append(outer.visit(marks=True, target=target))
            result = outer.run(visits[0], build(arrays), index, real)
            return [*visits[0].kept, *split_result(result)[1]]

        index = jax.ShapeDtypeStruct((), jnp.int32)
        jaxpr, consts = compat.open_jaxpr(jax.make_jaxpr(run, axis_env=axes or None)(index, *types))
        own = set(jaxpr.invars)
        for eqn in jaxpr.eqns:
            if not own.isdisjoint(variables(eqn.invars)):
                own.update(eqn.outvars)
        return cls(jaxpr, consts, visits[0], own)

    def marks(self) -> list[tuple[Mark, JaxprEqn]]:
        """Raises if one lies in a loop, a branch or a call."""

        def is_ours(eqn: JaxprEqn) -> bool:
            return eqn.primitive is mark_p and eqn.params["mark"].visit is self.visit

        found = list(filter(is_ours, self.jaxpr.eqns))
        if len(found) < sum(map(is_ours, equations(self.jaxpr))):
            raise NeedsList
        return [(eqn.params["mark"], eqn) for eqn in found]

    def mark_of(self, address: Address) -> tuple[Mark, JaxprEqn] | None:
        """`None` if this item does not come to it. Raises if it comes to another first, whose results are not known."""
        marks = self.marks()
        if not any(mark.address == address for mark, _ in marks):
            return None
        if marks[0][0].address != address:
            raise NeedsList
        return marks[0]

    def closure(self, mark: Mark, eqn: JaxprEqn) -> list[Var]:
        return [var for var in variables(eqn.invars[1 : 1 + mark.closes]) if var in self.own]

    def values(self, atoms: Sequence[Atom], inputs: Sequence[jax.Array] = ()) -> list[jax.Array]:
        """Without the `inputs`, they must not be the item's own. The last phase has the effects, so here are none."""
        eqns = needed_for(atoms, self.jaxpr.eqns)
        if any(eqn.effects for eqn in eqns):
            raise NeedsList
        invars = self.jaxpr.invars if inputs else []
        jaxpr = self.jaxpr.replace(invars=invars, outvars=list(atoms), eqns=eqns, effects=frozenset())
        return compat.eval_jaxpr(jaxpr, self.consts, inputs)


class Before(eqx.Module):
    """From an item to what the next inner function closes over."""

    outer: Outer

    def __call__(self, item: object, index: jax.Array) -> list[jax.Array]:
        address = self.outer.mappings[len(self.outer.stacks)].address
        moving, fixed = eqx.partition(item, lambda leaf: type(leaf) is not UnreadableText and eqx.is_array(leaf))
        arrays, treedef = jax.tree.flatten(moving)
        opened = Opened.of(self.outer, lambda own: eqx.combine(treedef.unflatten(own), fixed), arrays, Target(address))
        found = opened.mark_of(address)
        return list(map(stored_data, opened.values(opened.closure(*found), [index, *arrays]))) if found else []


class Inner(eqx.Module):
    """From an element to the next inner function's result, and its length if the results are to be joined.

    The outer function is traced at the sizes of the element's owner.
    """

    outer: Outer
    closure: list[Rows]

    def __call__(self, element: Element, _: jax.Array) -> list[jax.Array]:
        address, results, _closes = self.outer.mappings[len(self.outer.stacks)]
        opened = self._open(element, Target(address, element.parts))
        found = opened.mark_of(address)
        if found is None:
            return [stored_data(blank(leaf)) for leaf in results.leaves] if results.share is None else []
        mark, eqn = found
        own = opened.closure(mark, eqn)
        operands = eqn.invars[1 + mark.closes :]
        is_own = [isinstance(atom, Var) and atom in opened.own for atom in operands]
        is_saved = len(own) == len(self.closure) and opened.own.intersection(variables(operands)) <= set(own)
        if mark.body is None or not is_saved or mark.results != results:
            raise NeedsList
        body = mark.body.jaxpr
        read = variables([*body.outvars, *(atom for one in body.eqns for atom in one.invars)])
        if element.rank is None and (own or body.invars[0] in read):
            raise NeedsOwners
        owner, rank = (jnp.asarray(0 if x is None else x, jnp.int32) for x in (element.owner, element.rank))
        loaded = {var: _load(rows, owner, var) for var, rows in zip(own, self.closure)}
        common = iter(opened.values([atom for atom, flag in zip(operands, is_own) if not flag]))
        consts = [loaded[atom] if isinstance(atom, Var) and atom in loaded else next(common) for atom in operands]
        arrays = [stored_data(jnp.asarray(x)) for x in compat.eval_jaxpr(body, consts, [rank])]
        return arrays if results.share is None else [*arrays, jnp.asarray(arrays[0].shape[0], jnp.int32)]

    def _open(self, element: Element, target: Target) -> Opened:
        kind = element.owner_kind
        shapes = split_dims([empty.shape[0] for empty in element.owner_dims], kind.ranks)
        types = [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, (dtype, weak) in zip(shapes, kind.dtypes)
        ]
        texts = {slot.position: UnreadableText(slot) for slot in kind.structure.slots if isinstance(slot, TextLeaf)}
        opened = Opened.of(self.outer, lambda arrays: kind.structure.build(arrays, texts), types, target)
        if any(text.was_read for text in texts.values()):
            raise NeedsList
        return opened


def _load(rows: Rows, owner: jax.Array, var: Var) -> jax.Array:
    aval = compat.aval_of(var)
    stored = Leaf(aval.shape, aval.dtype).stored
    if stored.dtype != rows.values.dtype:
        raise NeedsList
    return typed(rows.of_item(owner, cast(Sequence[Length], stored.dims)), aval)
