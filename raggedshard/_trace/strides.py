"""Drop the stride of a slice that takes one element. On a split axis, XLA takes another element or fails."""

from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._trace.walk import shape_of


def without_idle_strides(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not lax.slice_p or not eqn.params["strides"]:
        return eqn
    starts, limits, strides = (list(eqn.params[name]) for name in ("start_indices", "limit_indices", "strides"))
    for axis, size in enumerate(shape_of(eqn.outvars[0])):
        if isinstance(size, int) and size == 1:
            limits[axis] = starts[axis] + 1
            strides[axis] = 1
    if tuple(strides) == tuple(eqn.params["strides"]):
        return eqn
    return eqn.replace(params=eqn.params | {"limit_indices": tuple(limits), "strides": tuple(strides)})
