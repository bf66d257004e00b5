"""Turn a jaxpr's constants into arguments, so that thunks that differ only in values share a program."""

import weakref
from collections.abc import Sequence

from jax.core import AbstractValue
from jax.extend.core import Jaxpr, Literal, Var
from jax.typing import ArrayLike

from raggedshard._jax import compat
from raggedshard._jax.types import Atom

# `jit` hands out the same inner jaxpr in every trace, so each is read once.
_lifted: weakref.WeakKeyDictionary[Jaxpr, tuple[Jaxpr, list[ArrayLike]] | None] = weakref.WeakKeyDictionary()


def lift(jaxpr: Jaxpr, values: Sequence[ArrayLike], scalars: bool = True) -> tuple[Jaxpr, list[ArrayLike]]:
    """Make arguments of the constants of jitted calls, and of the literals, and add them to `values`.

    The result is fit only to be interpreted: a call's other parameters still describe its old operands.
    """
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = list(values)

    def argument(aval: AbstractValue, value: ArrayLike) -> Var:
        variables.append(Var(aval))
        values.append(value)
        return variables[-1]

    def atoms(old: Sequence[Atom]) -> list[Atom]:
        return [argument(atom.aval, atom.val) if scalars and isinstance(atom, Literal) else atom for atom in old]

    eqns = []
    for eqn in jaxpr.eqns:
        operands = atoms(eqn.invars)
        params = eqn.params
        inner = _lift_call(params["jaxpr"]) if eqn.primitive.name == "jit" else None
        if inner:
            body, consts = inner
            operands += [argument(var.aval, const) for var, const in zip(body.invars[len(operands) :], consts)]
            params = {**params, "jaxpr": body}
        eqns.append(eqn.replace(invars=operands, params=params))
    results = atoms(jaxpr.outvars)
    return jaxpr.replace(constvars=[], invars=variables, outvars=results, eqns=eqns), values


def _lift_call(closed: Jaxpr) -> tuple[Jaxpr, list[ArrayLike]] | None:
    """The body with its constants as its last arguments, and those; `None` if it has none."""
    if closed not in _lifted:
        jaxpr, consts = compat.open_jaxpr(closed)
        body, values = lift(jaxpr.replace(constvars=[], invars=[*jaxpr.invars, *jaxpr.constvars]), consts, False)
        _lifted[closed] = (body, values) if values else None
    return _lifted[closed]
