"""Whether a traced value is another one, which a call, a `cond` or a `scan` has merely returned unchanged."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._jax import compat
from raggedshard._jax.types import Atom, ClosedJaxpr


def is_forwarded(value: object, original: object) -> bool:
    """`False` where that cannot be told."""
    while value is not original:
        # A tracer that is being staged knows its variable and the equation that made it.
        eqn = getattr(value, "parent", None) if isinstance(value, compat.Tracer) else None
        if eqn is None or not hasattr(eqn, "in_tracers"):
            return False
        output = _position(getattr(value, "val", None), eqn.outvars)
        position = None if output is None else _operand(eqn, output)
        if position is None:
            return False
        value = eqn.in_tracers[position]
    return True


def _input(closed: Jaxpr | ClosedJaxpr, output: int) -> int | None:
    """The position of the jaxpr's input that is this output."""
    jaxpr, _ = compat.open_jaxpr(closed)
    var = jaxpr.outvars[output]
    for eqn in reversed(jaxpr.eqns):
        place = _position(var, eqn.outvars)
        if place is not None:
            position = _operand(eqn, place)
            if position is None:
                return None
            var = eqn.invars[position]
    return _position(var, jaxpr.invars)


def _position(var: Atom | None, among: Sequence[Atom]) -> int | None:
    return next((position for position, other in enumerate(among) if other is var), None)


def _operand(eqn: JaxprEqn, output: int) -> int | None:
    """The position of the equation's operand that is this output."""
    match eqn.primitive.name:
        case "jit" | "remat2":
            return _input(eqn.params["jaxpr"], output)
        case "cond":
            first, *others = (_input(branch, output) for branch in eqn.params["branches"])
            return first + 1 if first is not None and all(other == first for other in others) else None
        case "scan":
            position = _input(eqn.params["jaxpr"], output)
            consts, carried = compat.scan_arity(eqn.params)
            if output < carried:
                return position if position == consts + output else None
            return position if position is not None and position >= consts + carried else None
    return None
