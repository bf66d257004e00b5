"""Whether a traced value is another one, which a call, a `cond` or a `scan` has merely passed on."""

from typing import Any

from raggedshard._jax import compat


def is_forwarded(value: Any, original: Any) -> bool:
    """`False` where that cannot be told."""
    while value is not original:
        if (maker := compat.maker_of(value)) is None or (position := _operand(*maker[:2])) is None:
            return False
        value = maker[2][position]
    return True


def _input(closed: Any, output: int) -> int | None:
    """The position of the jaxpr's input that is this output."""
    jaxpr, _ = compat.open_jaxpr(closed)
    var = jaxpr.outvars[output]
    for eqn in reversed(jaxpr.eqns):
        if (place := _position(var, eqn.outvars)) is not None:
            if (position := _operand(eqn, place)) is None:
                return None
            var = eqn.invars[position]
    return _position(var, jaxpr.invars)


def _position(var: Any, among: Any) -> int | None:
    return next((position for position, other in enumerate(among) if other is var), None)


def _operand(eqn: Any, output: int) -> int | None:
    """The position of the equation's operand that is this output."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("jit", "remat2"):
        return _input(params["jaxpr"], output)
    if name == "cond":
        first, *others = (_input(branch, output) for branch in params["branches"])
        return first + 1 if first is not None and all(other == first for other in others) else None
    if name == "scan" and (position := _input(params["jaxpr"], output)) is not None:
        consts, carried = compat.scan_arity(params)
        return position if (position == consts + output if output < carried else position >= consts + carried) else None
    return None
