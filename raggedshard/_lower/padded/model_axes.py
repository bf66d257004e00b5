"""Make a device's code safe to split over the mesh's other axes, which are left to the compiler.

To slice, pad or reshape a split axis, XLA permutes data between devices. On a CPU every device of the mesh must join
each permute, but those along the data axes take different trips, so the process would hang and abort. Gathers and sums
wait only for their own group. So there, what might permute runs on whole values, and products stay split.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from raggedshard._jax import compat
from raggedshard._jax.calls import as_call
from raggedshard._lower.padded.registry import family_of
from raggedshard._trace.faults import race_free
from raggedshard._trace.strides import without_idle_strides
from raggedshard._trace.walk import rewritten, shape_of

_NEVER_PERMUTE = {"dot_general", "transpose", "broadcast_in_dim", "squeeze", "psum", "reduce_sum", "reduce_max"}


_Result = TypeVar("_Result")


def safe_to_split(fn: Callable[..., _Result]) -> Callable[..., _Result]:
    """`fn`, to be called inside a `shard_map`. Its fusions are kept free of races too."""

    def wrapped(*args: object) -> _Result:
        mesh = jax.sharding.get_abstract_mesh()
        splitting = [name for name in mesh.auto_axes if mesh.shape[name] > 1]
        if not splitting:
            return fn(*args)
        if mesh.abstract_device is None or mesh.abstract_device.device_kind != "cpu":
            return rewritten(fn, without_idle_strides)(*args)
        return rewritten(fn, functools.partial(_without_permutes, one_axis=len(splitting) == 1), _is_call)(*args)

    return race_free(wrapped)


def _is_call(eqn: JaxprEqn) -> bool:
    return family_of(eqn) in ("Calls", "Control flow")


def _without_permutes(eqn: JaxprEqn, one_axis: bool) -> JaxprEqn:
    """Over several axes, any operation may need a permute to bring its operands into line."""
    stays_split = one_axis and (eqn.primitive.name in _NEVER_PERMUTE or family_of(eqn) == "Elementwise")
    if stays_split or _is_call(eqn) or eqn.effects or not any(map(shape_of, eqn.invars)):
        return eqn

    def on_whole_values(*args: jax.Array) -> Sequence[jax.Array]:
        return _whole(compat.bind(eqn, _whole(args), eqn.params))

    return as_call(eqn, on_whole_values)


def _whole(values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return jax.tree.map(lambda x: lax.with_sharding_constraint(x, PartitionSpec()) if x.ndim else x, values)
