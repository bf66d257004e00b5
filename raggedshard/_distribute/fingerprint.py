"""Tell when two traces are one program on other values, so that it is compiled once."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from raggedshard._base import compat
from raggedshard._base.leaves import StaticLeaf

# These primitives' other parameters are derivative rules: new objects in every trace, and never run eagerly.
_BODY_ONLY = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call"}

# `jit` hands out the same inner jaxpr in every trace, so each is read once.
_prints: weakref.WeakKeyDictionary[Any, "Fingerprint"] = weakref.WeakKeyDictionary()
_lifted: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any]] | None] = weakref.WeakKeyDictionary()


def lift(jaxpr: Any, values: Sequence[Any], scalars: bool = True) -> tuple[Any, list[Any]]:
    """Make arguments of the constants of jitted calls, and of the literals, and add them to `values`.

    The result is fit only to be interpreted: a call's other parameters still describe its old operands.
    """
    variables, values = [*jaxpr.constvars, *jaxpr.invars], list(values)

    def argument(aval: Any, value: Any) -> Any:
        variables.append(Var(aval))
        values.append(value)
        return variables[-1]

    def atoms(old: Sequence[Any]) -> list[Any]:
        return [argument(atom.aval, atom.val) if scalars and isinstance(atom, Literal) else atom for atom in old]

    eqns = []
    for eqn in jaxpr.eqns:
        operands, params = atoms(eqn.invars), eqn.params
        if eqn.primitive.name == "jit" and (inner := _lift_call(params["jaxpr"])):
            body, consts = inner
            operands += [argument(var.aval, const) for var, const in zip(body.invars[len(operands) :], consts)]
            params = {**params, "jaxpr": body}
        eqns.append(eqn.replace(invars=operands, params=params))
    results = atoms(jaxpr.outvars)
    return jaxpr.replace(constvars=[], invars=variables, outvars=results, eqns=eqns), values


def _lift_call(closed: Any) -> tuple[Any, list[Any]] | None:
    """The body with its constants as its last arguments, and those; `None` if it has none."""
    if closed not in _lifted:
        jaxpr, consts = compat.open_jaxpr(closed)
        body, values = lift(jaxpr.replace(constvars=[], invars=[*jaxpr.invars, *jaxpr.constvars]), consts, False)
        _lifted[closed] = (body, values) if values else None
    return _lifted[closed]


class Fingerprint:
    """Equal only for jaxprs that compute the same from the same arguments."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, closed: Any) -> None:
        jaxpr, consts = compat.open_jaxpr(closed)
        numbers: dict[Any, int] = {}

        def define(variables: Sequence[Any]) -> Hashable:
            for var in variables:
                numbers[var] = len(numbers)
            return tuple(var.aval for var in variables)

        def use(atoms: Sequence[Any]) -> Hashable:
            return tuple((a.aval, _frozen(a.val)) if isinstance(a, Literal) else numbers[a] for a in atoms)

        parts = [_frozen(consts), define(jaxpr.constvars), define(jaxpr.invars)]
        for eqn in jaxpr.eqns:
            body = _BODY_ONLY.get(eqn.primitive.name)
            params = _frozen(eqn.params.get(body, eqn.params))
            parts.append((eqn.primitive, eqn.ctx, params, use(eqn.invars), define(eqn.outvars)))
        self._parts = (*parts, use(jaxpr.outvars))
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


class _Identical:
    """Compares by identity, and keeps its value alive so that no other object can take its place."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and self._value is other._value


def _frozen(value: Any) -> Hashable:
    if compat.is_jaxpr(value):
        if value not in _prints:
            _prints[value] = Fingerprint(value)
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
