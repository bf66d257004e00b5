"""Restate a trace for the masking rules, once for all buckets. The result is run, and never differentiated."""

from typing import Any

from jax.extend.core import primitives

from raggedshard._base import compat
from raggedshard._padded import foreign
from raggedshard._padded.registry import RULES
from raggedshard._padded.rules.linear_algebra import ANY_SIGNS, hides_signs
from raggedshard._trace import blame
from raggedshard._trace.trace import PendingTrace
from raggedshard._trace.walk import is_ragged


def prepare(jaxpr: Any, origin: PendingTrace | None = None) -> Any:
    """Each high-level equation becomes a call of the ordinary ones that it stands for, which may add guards.

    Given the trace's `origin`, so does an equation of another library.
    A ragged `svd` whose vectors the user cannot see is marked as taking `ANY_SIGNS`.
    """
    return _Preparer(origin, any_signs=False).restate(jaxpr)


class _Preparer:
    def __init__(self, origin: PendingTrace | None, any_signs: bool) -> None:
        self._origin, self._any_signs = origin, any_signs
        self._done: dict[Any, Any] = {}  # `jit` hands out one jaxpr for many calls.

    def restate(self, value: Any) -> Any:
        """A jaxpr, or a parameter that may hold some. What needs no change is returned as it is."""
        if isinstance(value, tuple):
            parts = list(map(self.restate, value))
            return value if all(a is b for a, b in zip(parts, value)) else getattr(value, "_make", tuple)(parts)
        if not compat.is_jaxpr(value):
            return value
        if value not in self._done:
            self._done[value] = self._jaxpr(value)
        return self._done[value]

    def _jaxpr(self, closed: Any) -> Any:
        jaxpr, _ = compat.open_jaxpr(closed)
        eqns = list(map(self._equation, jaxpr.eqns))
        if all(a is b for a, b in zip(eqns, jaxpr.eqns)):
            return closed
        return closed.replace(eqns=eqns) if jaxpr is closed else closed.replace(jaxpr=jaxpr.replace(eqns=eqns))

    def _equation(self, eqn: Any) -> Any:
        if eqn.primitive.name == "call_hi_primitive":
            eqn = _expanded(eqn)
        elif self._origin and (body := foreign.expansion(eqn, self._origin)) is not None:
            eqn = eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})
        if eqn.primitive.name not in RULES:
            return eqn
        if eqn.primitive.name == "svd" and self._any_signs and is_ragged(eqn):
            return eqn.replace(params=eqn.params | {ANY_SIGNS: True})
        inner = _Preparer(self._origin, any_signs=True) if hides_signs(eqn) else self
        params = {name: inner.restate(value) for name, value in eqn.params.items()}
        return eqn if all(params[name] is eqn.params[name] for name in params) else eqn.replace(params=params)


def _expanded(eqn: Any) -> Any:
    try:
        with compat.annotated(eqn):
            return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": compat.expand(eqn)})
    except Exception as error:
        if not is_ragged(eqn):
            return eqn
        refusal = blame.UnmaskableError(f"a high-level primitive cannot be masked ({blame.summary(error)})")
        refusal.frames += compat.frames_of(eqn)
        raise refusal from error
