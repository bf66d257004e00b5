"""Questions about a jaxpr that need no values, and the parts from which one is rewritten."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.core
import numpy as np
from jax.extend.core import Literal, Var

from raggedshard._jax import compat


class FlatTrace(NamedTuple):
    """What the interpreter reads of a jaxpr."""

    constvars: list[Any]
    invars: list[Any]
    eqns: list[Any]
    outvars: list[Any]
    consts: list[Any]  # Of calls that were inlined. They follow the jaxpr's own.

    @classmethod
    def of(cls, eqns: Sequence[Any]) -> "FlatTrace":
        """From the first equation's operands to the last one's results."""
        return cls([], eqns[0].invars if eqns else [], list(eqns), eqns[-1].outvars if eqns else [], [])


def var_like(var: Any, dims: Sequence[Any]) -> Var:
    return Var(jax.core.ShapedArray(tuple(dims), var.aval.dtype, var.aval.weak_type))


def shape_of(var: Any) -> tuple[Any, ...]:
    return tuple(getattr(var.aval, "shape", ()))


def dtype_of(atom: Var | Literal) -> np.dtype:
    return atom.aval.dtype  # pyright: ignore[reportAttributeAccessIssue]


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, tuple, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _contents(inner)
    else:
        yield value


def inner_jaxprs(params: dict[str, Any]) -> Iterator[Any]:
    return filter(compat.is_jaxpr, _contents(params))


def is_ragged(eqn: Any) -> bool:
    """Whether a symbolic size appears anywhere in the equation."""
    if any(compat.is_symbolic(dim) for var in (*eqn.invars, *eqn.outvars) for dim in shape_of(var)):
        return True
    return any(
        any(map(is_ragged, compat.open_jaxpr(value)[0].eqns)) if compat.is_jaxpr(value) else compat.is_symbolic(value)
        for value in _contents(eqn.params)
    )


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, nested ones included."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in inner_jaxprs(eqn.params):
            yield from equations(inner)


def rewrite(value: Any, change: Callable[[Any], Any], done: dict[Any, Any]) -> Any:
    """A jaxpr, or a parameter that may hold some, with `change` applied to each equation that is not nested.

    What needs no change is returned as it is. `done` keeps the results, as `jit` hands out one jaxpr for many calls.
    """
    if isinstance(value, tuple):
        parts = [rewrite(part, change, done) for part in value]
        return value if all(a is b for a, b in zip(parts, value)) else getattr(value, "_make", tuple)(parts)
    if not compat.is_jaxpr(value):
        return value
    if value not in done:
        jaxpr, _ = compat.open_jaxpr(value)
        eqns = list(map(change, jaxpr.eqns))
        if all(a is b for a, b in zip(eqns, jaxpr.eqns)):
            done[value] = value
        else:
            done[value] = value.replace(eqns=eqns) if jaxpr is value else value.replace(jaxpr=jaxpr.replace(eqns=eqns))
    return done[value]


def rewrite_inside(eqn: Any, change: Callable[[Any], Any], done: dict[Any, Any]) -> Any:
    """The equation, with `rewrite` applied to its parameters."""
    params = {name: rewrite(value, change, done) for name, value in eqn.params.items()}
    return eqn if all(params[name] is eqn.params[name] for name in params) else eqn.replace(params=params)


def rewritten(
    fn: Callable[..., Any], change: Callable[[Any], Any], enters: Callable[[Any], bool] = lambda _: True
) -> Callable[..., Any]:
    """`fn`, to be called under `jit`, with `change` applied to its equations, and inside those that it `enters`."""

    def wrapped(*args: Any) -> Any:
        done: dict[Any, Any] = {}

        def throughout(eqn: Any) -> Any:
            return change(rewrite_inside(eqn, throughout, done) if enters(eqn) else eqn)

        traced, types = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        results = compat.eval_jaxpr(*compat.open_jaxpr(rewrite(traced, throughout, done)), [])
        return jax.tree.structure(types).unflatten(results)

    return wrapped
