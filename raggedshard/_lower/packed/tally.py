"""A device's running sums, and the way from what its stages add up to the totals.

All that comes after a sum is linear. So any sum can take that way alone, with the others left out as zeros. A repeat's
go into its stack at each step, and with sharded weights all go to their shards at once.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from raggedshard._core.leaves import widened
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.flatten import is_gate, is_shared
from raggedshard._lower.packed.nodes import Node, Repeat
from raggedshard._lower.packed.repeats import OVER_STEPS, STACKED, boundary_of
from raggedshard._lower.packed.shards import MeshAxes, Part, Shard, layer_axis
from raggedshard._lower.packed.totals import Key, Later, Scope, Totals
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import dtype_of, shape_of, variables

_Parts: TypeAlias = dict[Key, list[Part]]
_BY_PART = {"add", "add_any", "convert_element_type", "sharding_constraint", OVER_STEPS}  # They change no place.


class Scattered(NamedTuple):
    """How the totals are split."""

    devices: MeshAxes  # Those that have items.
    totals: Sequence[jax.Array | Shard]  # Zeros: the whole, or this device's block.


class Moment(NamedTuple):
    """When sums are passed on."""

    read: Callable[[Var], jax.Array]  # Gives a shared value.
    items: jax.Array  # How many they are of.


class Tally:
    """Its methods take the list that `zeros` gives. That has what is *held* until the end, and then any shards."""

    def __init__(self, totals: Totals, scattered: Scattered | None) -> None:
        self._totals = totals
        self._scattered = scattered
        held = [(later.eqn.outvars[0], later.scope) for later in totals.later if boundary_of(later.eqn)]
        if scattered:
            held = [key for key in held if not self._goes_by_part(key)]
        else:
            held += [key for node, key in totals.keys.items() if node.repeat is None]
        self._held = {key: position for position, key in enumerate(held)}

    def _goes_by_part(self, key: Key) -> bool:
        """Whether one layer of it stays one layer, all the way to the totals."""
        reached = {key}
        for eqn, _, scope, inner in self._totals.later:
            if any((var, inner) in reached for var in variables(eqn.invars)):
                if not (eqn.primitive.name in (*_BY_PART, "transpose") or is_gate(eqn)):
                    return False
                reached.add((eqn.outvars[0], scope))
        return True

    def zeros(self) -> list[jax.Array]:
        totals = self._scattered.totals if self._scattered else ()
        return [*(_zeros(var) for var, _ in self._held), *(x.block if isinstance(x, Shard) else x for x in totals)]

    def start(self, running: Sequence[jax.Array], node: Node) -> jax.Array:
        """What one of the sums goes on from."""
        position = self._held.get(self._totals.keys[node])
        return _zeros(node.outvars[0]) if position is None else running[position]

    def add(self, running: Sequence[jax.Array], sums: Mapping[Node, jax.Array], now: Moment) -> list[jax.Array]:
        """With what a stage has made of its `start`s."""
        running = list(running)
        passing: _Parts = {}
        for node, value in sums.items():
            key = self._totals.keys[node]
            if key in self._held:
                running[self._held[key]] = value
            else:
                passing[key] = [Part(value)]
        return self._passed_on(running, passing, now, lambda _: False) if passing else running

    def end_step(self, running: Sequence[jax.Array], repeat: Repeat, now: Moment) -> list[jax.Array]:
        """With the terms of one step that are the same for all items."""
        return self._passed_on(running, {}, now, lambda scope: scope.repeat is repeat)

    def finish(self, running: Sequence[jax.Array], now: Moment) -> list[jax.Array]:
        """The totals of this device's items. Of one that is scattered, this device's block of the sum over all."""
        parts = {key: [Part(running[position])] for key, position in self._held.items()}
        self._follow(parts, now, lambda scope: scope.repeat is None, is_last=True)
        results = self._totals.results
        found = [self._parts_of(result, Scope(), parts, now, with_shared=True) for result in results]
        if self._scattered:
            return self._with_totals(running, found)[len(self._held) :]
        return list(map(_joined, found, results))

    def _passed_on(
        self, running: Sequence[jax.Array], parts: _Parts, now: Moment, with_shared: Callable[[Scope], bool]
    ) -> list[jax.Array]:
        running = list(running)
        for key, own in self._follow(parts, now, with_shared, is_last=False).items():
            for part in own:
                running[self._held[key]] = part.added_to(running[self._held[key]])
        found = [self._parts_of(result, Scope(), parts, now, with_shared=False) for result in self._totals.results]
        return self._with_totals(running, found) if self._scattered else running

    def _with_totals(self, running: Sequence[jax.Array], found: Sequence[Sequence[Part]]) -> list[jax.Array]:
        assert self._scattered is not None
        totals = []
        for total, form, parts in zip(running[len(self._held) :], self._scattered.totals, found, strict=True):
            for part in _merged(parts):
                if isinstance(form, Shard):
                    total = form._replace(block=total).plus(part, self._scattered.devices).block
                else:
                    total = part.added_to(total)
            totals.append(total)
        return [*running[: len(self._held)], *totals]

    def _follow(self, parts: _Parts, now: Moment, with_shared: Callable[[Scope], bool], *, is_last: bool) -> _Parts:
        """Enter in `parts` all that follows from them. Until the last time, what is held stops, and is returned."""
        stopped: _Parts = {}
        for later in self._totals.later:
            summed = itertools.compress(later.eqn.invars, later.summed)
            operands = [self._parts_of(x, later.inner, parts, now, with_shared(later.inner)) for x in summed]
            if any(operands):
                key = later.eqn.outvars[0], later.scope
                target = stopped if key in self._held and not is_last else parts
                target[key] = _applied(later, operands, now, in_layers=not is_last)
        return stopped

    def _parts_of(self, atom: Atom, scope: Scope, parts: _Parts, now: Moment, with_shared: bool) -> list[Part]:
        if isinstance(atom, Var) and not is_shared(atom, self._totals.shared):
            return parts.get((atom, scope), [])
        if not with_shared or self._totals.is_zero(atom):
            return []
        value = _plain(atom, now)
        return [Part(_unless_none(value * now.items.astype(value.dtype), now))]


def _zeros(atom: Atom) -> jax.Array:
    return jnp.zeros(shape_of(atom), widened(dtype_of(atom)))


def _cast(value: jax.Array, dtype: np.dtype) -> jax.Array:
    return (value if jnp.issubdtype(dtype, np.complexfloating) else value.real).astype(dtype)


def _plain(atom: Atom, now: Moment) -> jax.Array:
    return jnp.asarray(now.read(atom) if isinstance(atom, Var) else atom.val, widened(dtype_of(atom)))


def _unless_none(value: jax.Array, now: Moment) -> jax.Array:
    """With no items a sum is zero, even where a shared factor is not finite."""
    return jnp.where(now.items > 0, value, 0)


def _merged(parts: Sequence[Part]) -> list[Part]:
    """With those that are no layers as one, which comes first."""
    whole = [part.value for part in parts if part.axis is None]
    return [*([Part(functools.reduce(lax.add, whole))] if whole else []), *(p for p in parts if p.axis is not None)]


def _joined(parts: Sequence[Part], atom: Atom) -> jax.Array:
    parts = _merged(parts)
    total = parts.pop(0).value if parts and parts[0].axis is None else _zeros(atom)
    return functools.reduce(lambda total, part: part.added_to(total), parts, total)


def _applied(later: Later, operands: Sequence[list[Part]], now: Moment, *, in_layers: bool) -> list[Part]:
    """The equation's result, from the parts of its summed operands."""
    eqn = later.eqn
    name = eqn.primitive.name
    dtype = widened(dtype_of(eqn.outvars[0]))
    if name in _BY_PART or is_gate(eqn):
        return [part._replace(value=_cast(part.value, dtype)) for parts in operands for part in parts]
    if name == "transpose":
        moved = {axis: place for place, axis in enumerate(eqn.params["permutation"])}
        return [Part(rebind(eqn, [part.value]), moved.get(part.axis), part.layer) for part in operands[0]]
    summed = list(itertools.compress(eqn.invars, later.summed))
    if name == STACKED:
        return [Part(_joined(operands[0], summed[0])[None], 0, now.read(eqn.params["repeat"].step))]
    given = [position for position, parts in enumerate(operands) if parts]
    places = [_place_of(eqn, position, now) for position in given] if in_layers else [None]
    if None not in places:
        layers = (_joined(operands[position], summed[position]) for position in given)
        return [Part(x if name != "stack" else jnp.expand_dims(x, at[0]), *at) for x, at in zip(layers, places) if at]
    sums = map(_joined, operands, summed)
    args = [next(sums) if flag else _plain(atom, now) for atom, flag in zip(eqn.invars, later.summed)]
    value = rebind(eqn, args, **{"preferred_element_type": dtype} if name == "dot_general" else {})
    return [Part(value if all(later.summed) else _unless_none(value, now))]


def _place_of(eqn: JaxprEqn, position: int, now: Moment) -> tuple[int, jax.Array | np.int32] | None:
    """If the equation makes this operand one layer of its result, the axis and the index."""
    name = eqn.primitive.name
    if name == "stack":
        return eqn.params["axis"], np.int32(position)
    if (name, position) not in (("pad", 0), ("dynamic_update_slice", 1)) and name != "concatenate":
        return None
    axis = layer_axis(shape_of(eqn.outvars[0]), shape_of(eqn.invars[position]))
    if axis is None:
        return None
    if name == "concatenate":
        return axis, np.int32(sum(shape_of(x)[axis] for x in eqn.invars[:position]))
    if name == "pad":
        widths = eqn.params["padding_config"]
        return (axis, np.int32(widths[axis][0])) if np.min(widths) >= 0 else None
    return axis, _plain(eqn.invars[2 + axis], now)
