"""The prints that need what `callbacks.py` does for a callback."""

from jax.extend.core import JaxprEqn

from raggedshard._jax import callbacks
from raggedshard._lower import words
from raggedshard._trace.walk import dtype_of


def with_guardable_print(eqn: JaxprEqn) -> JaxprEqn:
    """A print becomes a callback if it may raise, as `{:.3f}` does for a vector, or would lose its 64 bits."""
    if eqn.primitive.name != "debug_print":
        return eqn
    is_narrowed = words.is_needed() and any(words.is_wide(dtype_of(var)) for var in eqn.invars)
    return callbacks.print_as_callback(eqn) if is_narrowed or callbacks.may_misprint(eqn) else eqn
