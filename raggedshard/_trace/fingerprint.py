"""Tell when two traces are one program on other values, so that it is compiled once."""

import weakref
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Jaxpr, Literal, Var

from raggedshard._core.leaves import StaticLeaf
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, ClosedJaxpr
from raggedshard._trace.blame import is_framework
from raggedshard._trace.dims import to_size
from raggedshard._trace.walk import Body, FlatTrace, equations

# These primitives' other parameters are derivative rules: new objects in every trace, and never run eagerly.
_BODY_ONLY = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call"}

# `jit` hands out the same inner jaxpr in every trace, so each is read once.
_prints: weakref.WeakKeyDictionary[Jaxpr | ClosedJaxpr, "_Fingerprint"] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Body, consts: Sequence[object] = ()) -> Hashable:
    return _Fingerprint(jaxpr), _frozen(consts)


def hides_rules(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether it holds a user's own derivative rule, which a fingerprint does not read."""
    bodies = (eqn.params[name] for eqn in equations(jaxpr) if (name := _BODY_ONLY.get(eqn.primitive.name)))
    return not all(is_framework(compat.open_jaxpr(body)[0].debug_info.func_filename or "") for body in bodies)


class _Fingerprint:
    """Equal only for jaxprs that compute the same from the same arguments."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, body: Body) -> None:
        jaxpr, consts = (body, ()) if isinstance(body, FlatTrace) else compat.open_jaxpr(body)
        numbers: dict[Var, int] = {}

        def define(variables: Sequence[Var]) -> Hashable:
            for var in variables:
                numbers[var] = len(numbers)
            return tuple(_type(var.aval) for var in variables)

        def use(atoms: Sequence[Atom]) -> Hashable:
            return tuple((a.aval, _frozen(a.val)) if isinstance(a, Literal) else numbers[a] for a in atoms)

        parts = [_frozen(consts), define(jaxpr.constvars), define(jaxpr.invars)]
        for eqn in jaxpr.eqns:
            name = _BODY_ONLY.get(eqn.primitive.name)
            params = _frozen(eqn.params.get(name, eqn.params) if name else eqn.params)
            parts.append((eqn.primitive, eqn.ctx, params, use(eqn.invars), define(eqn.outvars)))
        self._parts = (*parts, use(jaxpr.outvars))
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fingerprint) and self._parts == other._parts


class _Identical:
    """Compares by identity, and keeps its value alive so that no other object can take its place."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and self._value is other._value


def _type(aval: AbstractValue) -> Hashable:
    """Symbols count by their number, whichever trace they belong to."""
    if not isinstance(aval, ShapedArray) or not any(map(compat.is_symbolic, aval.shape)):
        return aval
    return tuple(map(to_size, aval.shape)), aval.dtype, aval.weak_type


def _frozen(value: object) -> Hashable:
    if compat.is_symbolic(value):
        return compat.Dim, to_size(value)
    if compat.is_jaxpr(value):
        if value not in _prints:
            _prints[value] = _Fingerprint(value)
        return _prints[value]
    if isinstance(value, (tuple, list)):
        return tuple(map(_frozen, value))
    if isinstance(value, dict):
        return tuple((name, _frozen(inner)) for name, inner in value.items())
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, jax.Array):
        return _Identical(value)
    try:
        hash(value)
    except TypeError:
        return _Identical(value)
    return StaticLeaf(value)
