"""Drop the stride of a slice that takes one element. On a split axis, XLA takes another element or fails."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from raggedshard._base import compat
from raggedshard._trace.walk import rewrite, rewrite_inside, shape_of


def _without_stride(eqn: Any) -> Any:
    starts, limits, strides = (list(eqn.params[name]) for name in ("start_indices", "limit_indices", "strides"))
    for axis, size in enumerate(shape_of(eqn.outvars[0])):
        if isinstance(size, int) and size == 1:
            limits[axis], strides[axis] = starts[axis] + 1, 1
    if tuple(strides) == tuple(eqn.params["strides"]):
        return eqn
    return eqn.replace(params=eqn.params | {"limit_indices": tuple(limits), "strides": tuple(strides)})


def with_safe_strides(fn: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
    """`fn`, to be called under `jit`, with every such slice mended, however deep it lies."""

    def wrapped(arrays: Any) -> list[Any]:
        done: dict[Any, Any] = {}

        def change(eqn: Any) -> Any:
            if eqn.primitive is lax.slice_p and eqn.params["strides"]:
                return _without_stride(eqn)
            return rewrite_inside(eqn, change, done)

        traced = jax.make_jaxpr(lambda: fn(arrays))()
        return compat.eval_jaxpr(*compat.open_jaxpr(rewrite(traced, change, done)), [])

    return wrapped
