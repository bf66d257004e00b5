"""Raise a callback's error on all devices. It runs on one, and XLA aborts while the others wait for that one."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from raggedshard._jax import compat
from raggedshard._jax.calls import as_call
from raggedshard._lower.callbacks import can_carry, carried, zeros_for
from raggedshard._lower.failures import Failure, no_failure, raise_together
from raggedshard._lower.prints import with_guardable_print


def raising_everywhere(eqn: JaxprEqn, mesh: AbstractMesh) -> JaxprEqn:
    eqn = with_guardable_print(eqn)
    if not can_carry(eqn):
        return eqn
    if compat.is_equinox_error(eqn.params["callback"]):
        return _on_every_device(eqn, mesh)
    return _failing_together(eqn, mesh)


def _on_every_device(eqn: JaxprEqn, mesh: AbstractMesh) -> JaxprEqn:
    def on_device(*operands: jax.Array) -> list[jax.Array]:
        *rest, choice = operands
        # XLA keeps collectives in order. So with one here, no device enters a later one before it raises.
        return compat.bind(eqn, [*rest, lax.pmax(choice, mesh.axis_names)], eqn.params)

    whole = PartitionSpec()
    return as_call(eqn, jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))


def _failing_together(eqn: JaxprEqn, mesh: AbstractMesh) -> JaxprEqn:
    """The callback still runs once, on the first device."""
    axes = mesh.axis_names

    def idle() -> tuple[list[jax.Array], Failure]:
        return zeros_for(eqn), jnp.asarray(no_failure())

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(axes), check_vma=False)
    def on_device(*operands: jax.Array) -> list[jax.Array]:
        results, failure = lax.cond(lax.axis_index(axes) == 0, lambda: carried(eqn, operands), idle)
        results = raise_together(failure, axes, results, lambda _: "A callback", has_effects=bool(eqn.effects))
        return [result[None] for result in results]

    def whole(x: jax.Array) -> jax.Array:
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else x

    return as_call(eqn, lambda *operands: [whole(by_device)[0] for by_device in on_device(*map(whole, operands))])
