"""Turn a jaxpr's constants into arguments, so that thunks that differ only in values share a program."""

import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal, Var

from raggedshard._jax import compat

# `jit` hands out the same inner jaxpr in every trace, so each is read once.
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
