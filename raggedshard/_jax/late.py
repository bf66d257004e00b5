"""Change a function's equations as it is lowered, when every derivative and `vmap` around it has been taken.

The function becomes a nested `jit` with a name of ours. Transformations keep that name, and its lowering looks for it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeAlias, TypeVar, cast

import equinox as eqx
import jax
from jax.extend.core import JaxprEqn, primitives

from raggedshard._jax import compat, private
from raggedshard._jax.private import mlir
from raggedshard._jax.types import ClosedJaxpr

P = ParamSpec("P")
T = TypeVar("T")
Change: TypeAlias = Callable[[ClosedJaxpr, int], ClosedJaxpr]  # It is told how many devices there are.

_lowerings = private.find("interpreters.mlir", "_lowerings")


class OnSeveralDevices:
    """A `change` for the programs that span several. Only the lowering knows how many there are."""

    def __init__(self, name: str, change: Change) -> None:
        self._name = name
        self._change = change
        entry = (_lowerings or {}).get(primitives.jit_p)
        if entry is not None and hasattr(entry, "rule"):
            rule = functools.partial(self._lower, entry.rule)
            _lowerings[primitives.jit_p] = dataclasses.replace(entry, rule=rule)

    def applied_to(self, fn: Callable[P, T]) -> Callable[P, T]:
        """`fn`, to be called under `jit`. Results that are no arrays pass through."""

        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            if not compat.tracing() or jax.config.values["jax_disable_jit"]:  # `debug_nans` reruns eagerly.
                return fn(*args, **kwargs)
            statics = []

            def arrays(*args: P.args, **kwargs: P.kwargs) -> object:
                found, static = eqx.partition(fn(*args, **kwargs), eqx.is_array)
                statics.append(static)
                return found

            arrays.__name__ = self._name
            return eqx.combine(jax.jit(arrays)(*args, **kwargs), statics[-1])

        return wrapped

    def is_applied_to(self, eqn: JaxprEqn) -> bool:
        return eqn.primitive is primitives.jit_p and eqn.params["name"] == self._name

    def _lower(
        self, lower: Callable[..., object], ctx: mlir.LoweringRuleContext, *args: object, **params: object
    ) -> object:
        if params["name"] == self._name and (devices := _count_devices(ctx.module_context.axis_context)) > 1:
            params["jaxpr"] = self._change(cast(ClosedJaxpr, params["jaxpr"]), devices)
        return lower(ctx, *args, **params)


def _count_devices(axis_context: object) -> int:
    """Inside a `shard_map` it has a mesh."""
    mesh = getattr(axis_context, "mesh", None)
    return getattr(axis_context, "num_devices", 1) if mesh is None else mesh.size
