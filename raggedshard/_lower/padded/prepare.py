"""Restate a trace for the masking rules, once for all buckets. The result is run, and never differentiated."""

from jax.extend.core import Jaxpr, JaxprEqn, primitives

from raggedshard._jax import callbacks, compat
from raggedshard._lower.padded import foreign
from raggedshard._lower.padded.registry import RULES
from raggedshard._lower.padded.rules.linear_algebra import ANY_SIGNS, hides_signs, is_ragged_spectrum
from raggedshard._lower.prints import with_guardable_print
from raggedshard._trace import blame, state
from raggedshard._trace.trace import PendingTrace
from raggedshard._trace.walk import Rewrites, is_ragged, rewrite, rewrite_inside


def prepare(jaxpr: Jaxpr, origin: PendingTrace | None = None) -> Jaxpr:
    """Each high-level equation becomes a call of the ordinary ones that it stands for, which may add guards.

    Given the trace's `origin`, so does an equation of another library.
    A ragged `svd` or `eigh` whose vectors the user cannot see is marked as taking `ANY_SIGNS`.
    """
    preparer = _Preparer(origin, any_signs=False)
    return rewrite(jaxpr, preparer.restate, preparer.done)


class _Preparer:
    def __init__(self, origin: PendingTrace | None, any_signs: bool) -> None:
        self._origin = origin
        self._any_signs = any_signs
        self.done: Rewrites = {}

    def restate(self, eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name == "call_hi_primitive":
            eqn = _expanded(eqn)
        elif self._origin:
            eqn = foreign.expansion(eqn, self._origin) or eqn
        if "callback" in eqn.params:
            _refuse_held_sizes(eqn)
        eqn = with_guardable_print(eqn)
        if eqn.primitive.name not in RULES:
            return eqn
        if self._any_signs and is_ragged_spectrum(eqn):
            return eqn.replace(params=eqn.params | {ANY_SIGNS: True})
        inner = _Preparer(self._origin, any_signs=True) if hides_signs(eqn) else self
        return rewrite_inside(eqn, inner.restate, inner.done)


def _refuse_held_sizes(eqn: JaxprEqn) -> None:
    """A callback runs after the trace, when a symbol stands for nothing. That of `eqx.error_if` reads none."""
    callback = eqn.params["callback"]
    if not compat.is_equinox_error(callback) and state.holds_symbol(callbacks.function_of(callback)):
        refusal = blame.UnmaskableError("a callback closes over a size or a ragged array", "the size as an operand")
        refusal.frames += compat.frames_of(eqn)
        raise refusal


def _expanded(eqn: JaxprEqn) -> JaxprEqn:
    try:
        with compat.annotated(eqn):
            return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": compat.expand(eqn)})
    except Exception as error:
        if not is_ragged(eqn):
            return eqn
        refusal = blame.UnmaskableError(f"a high-level primitive cannot be masked ({blame.summary(error)})")
        refusal.frames += compat.frames_of(eqn)
        raise refusal from error
