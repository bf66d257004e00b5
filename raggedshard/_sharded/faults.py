"""Keep the compiler from the operations that it gets wrong on split arrays."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from raggedshard._jax import compat, origins
from raggedshard._jax.calls import as_call
from raggedshard._lower.padded import foreign
from raggedshard._trace.strides import without_idle_strides
from raggedshard._trace.walk import rewritten

T = TypeVar("T")

_EXTREMES = (lax.reduce_max_p, lax.reduce_min_p, lax.scatter_max_p, lax.scatter_min_p)


def _has_nan(eqn: JaxprEqn, x: jax.Array, *scattered: jax.Array) -> jax.Array:
    """For each element of an extreme's result, whether a NaN went into it."""
    if not scattered:
        return jnp.isnan(x).any(eqn.params["axes"])
    indices, updates = scattered
    old, new = (jnp.isnan(values).astype(jnp.uint8) for values in (x, updates))
    return lax.scatter_max(old, indices, new, eqn.params["dimension_numbers"], mode=eqn.params["mode"]) > 0


def _keeping_nan(eqn: JaxprEqn) -> JaxprEqn:
    """The collective that joins the devices' extremes skips NaN. In a softmax the NaN reaches the sum anyway."""
    if eqn.primitive not in _EXTREMES or origins.is_in_softmax(eqn):
        return eqn
    types = [compat.aval_of(operand) for operand in eqn.invars]
    if not jnp.issubdtype(types[0].dtype, jnp.floating):
        return eqn

    @jax.jit
    def extreme(*operands: jax.Array) -> jax.Array:
        return jnp.where(_has_nan(eqn, *operands), jnp.nan, eqn.primitive.bind(*operands, **eqn.params))

    with eqn.ctx.manager, jax.disable_jit(False):
        if compat.in_manual_region():
            return eqn
        (call,) = jax.make_jaxpr(extreme)(*types).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _raising_everywhere(eqn: JaxprEqn) -> JaxprEqn:
    """The callback of `eqx.error_if` would run on one device, and XLA aborts while the others wait for that one."""
    if eqn.primitive.name != "pure_callback" or not compat.is_equinox_error(eqn.params["callback"]):
        return eqn
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    if mesh.size < 2 or not mesh.are_all_axes_auto:
        return eqn

    def on_device(*operands: jax.Array) -> list[jax.Array]:
        *rest, choice = operands
        # XLA keeps collectives in order. So with one here, no device enters a later one before it raises.
        return compat.bind(eqn, [*rest, lax.pmax(choice, mesh.axis_names)], eqn.params)

    return as_call(eqn, jax.shard_map(on_device, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False))


def mended(fn: Callable[..., T], *, is_outermost: bool = False) -> Callable[..., T]:
    """`fn`, to be called under `jit` on split arrays.

    If it `is_outermost`, no derivative will need other libraries' primitives, so their definitions are mended too.
    """

    def mend(eqn: JaxprEqn) -> JaxprEqn:
        if is_outermost and (definition := foreign.flat_definition(eqn)):
            return as_call(eqn, mended(definition, is_outermost=True))
        return _raising_everywhere(_keeping_nan(without_idle_strides(eqn)))

    return rewritten(fn, mend)
