"""Other libraries' primitives. One that `jit` compiles by tracing a Python function is replaced by that trace.

Bound again in the device program, it would see padded shapes and types that carry the mesh, while its parameters
may still describe the original ones. Derivatives are taken before masking, so its own rules have done their work.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from raggedshard._core.leaves import is_key
from raggedshard._jax import compat
from raggedshard._jax.calls import as_call
from raggedshard._jax.types import Array
from raggedshard._lower.padded.registry import RULES
from raggedshard._trace.trace import PendingTrace
from raggedshard._trace.walk import Rewrites, dtype_of, is_ragged, rewrite, rewrite_inside, shape_of


def _is_foreign(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0] not in ("jax", "raggedshard")


def definition(eqn: JaxprEqn) -> Callable[..., object] | None:
    """The function that stands for the equation on every platform, if it is another library's and has no rule."""
    if eqn.primitive.name in RULES or eqn.effects:
        return None
    lowerings = compat.lowerings(eqn.primitive)
    function, traced = lowerings.get(None, (None, False))
    return function if traced and len(lowerings) == 1 and _is_foreign(function) else None


def flat_definition(eqn: JaxprEqn) -> Callable[..., list[jax.Array]] | None:
    """Its `definition`, from its operands to its results."""
    function = definition(eqn)
    if function is None:
        return None

    def flat(*args: jax.Array) -> list[jax.Array]:
        with eqn.ctx.manager:
            return jax.tree.leaves(function(*args, **eqn.params))

    return flat


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """With a call in the place of each such equation. It has no symbolic sizes, and is not differentiated again."""
    done: Rewrites = {}

    def throughout(eqn: JaxprEqn) -> JaxprEqn:
        flat = flat_definition(eqn)
        return rewrite_inside(as_call(eqn, flat) if flat else eqn, throughout, done)

    return rewrite(jaxpr, throughout, done)


def lowers_by_foreign_code(eqn: JaxprEqn) -> bool:
    """Whether code that we know nothing about runs when the equation is lowered."""
    if eqn.primitive.name in RULES:
        return False
    functions = [function for function, _ in compat.lowerings(eqn.primitive).values()]
    return eqn.primitive.name == "custom_partitioning" or any(map(_is_foreign, functions))


def _unplaced(const: Array) -> Array:
    """`shard_map` cannot close over an array on Explicit axes."""
    if not isinstance(const, jax.Array) or isinstance(const, compat.Tracer) or is_key(const.dtype):
        return const
    return np.asarray(const) if jax.typeof(const).sharding.mesh.explicit_axes else const


def expansion(eqn: JaxprEqn, origin: PendingTrace) -> JaxprEqn | None:
    """A call of its definition, traced in the scope of the function's own trace. `None` leaves it as it is."""
    flat = flat_definition(eqn)
    if flat is None:
        return None
    try:
        trace = origin.trace(flat, [compat.struct_of(var.aval) for var in eqn.invars], 0)
    except Exception:
        if is_ragged(eqn):
            raise
        return None
    given, promised = ([(shape_of(var), dtype_of(var)) for var in one.outvars] for one in (trace.jaxpr, eqn))
    if given != promised:
        return None
    body = compat.ClosedJaxpr(trace.jaxpr, list(map(_unplaced, trace.consts)))
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})
