"""Put a function in an equation's place, wherever in a jaxpr that lies."""

import contextlib
from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn, primitives

from raggedshard._jax import compat, private

_check_vma = private.find("config", "_check_vma")


def as_call(eqn: JaxprEqn, fn: Callable[..., object]) -> JaxprEqn:
    """An equation that computes the same results with `fn`, which is traced as if inside the same `shard_map`."""
    avals = list(map(compat.aval_of, eqn.invars))
    is_checked = any(aval.manual_axis_type.varying for aval in avals)
    with eqn.ctx.manager, _check_vma(True) if is_checked and _check_vma is not None else contextlib.nullcontext():
        body = jax.make_jaxpr(fn)(*avals)
    # `checkify` adds operands and results, and in JAX 0.10 asserts that any names still match them.
    unnamed = body.jaxpr.replace(debug_info=body.jaxpr.debug_info.with_unknown_names())
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body.replace(jaxpr=unnamed)})
