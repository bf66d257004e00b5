"""The named axis over a call's items, whose size is known only at run time."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from raggedshard._core.errors import RaggedError
from raggedshard._jax import compat, private
from raggedshard._trace import blame

_UNKNOWN = 1_000_003  # What JAX is told of the size. It marks the axis as ours, and is never used as a number.
_TAKE_TRACED_SIZES = ("psum", "pmean", "pmax", "pmin", "axis_index", "axis_size")

source_info_util.register_exclusion(__file__)  # A collective is known by the line that calls it.


def binding(name: Hashable) -> Sequence[tuple[Hashable, int]]:
    """The `axis_env` to trace an item with."""
    if name is None:
        return ()
    if not _sums_constants():
        raise RaggedError(
            f"This version of raggedshard cannot bind axis_name on JAX {jax.__version__}, whose psum has changed. "
            "Upgrade raggedshard, or go back to an earlier JAX."
        )
    return ((name, _UNKNOWN),)


@functools.cache
def _sums_constants() -> bool:
    """JAX takes the `psum` of a constant for a product with the axis's size. Here items differ in their constants."""
    parallel, axis_env = private.find("lax.parallel"), private.find("core", "get_axis_env")
    if axis_env is None or not hasattr(parallel, "_psum"):
        return False
    parallel._psum = _always_traced(parallel._psum, axis_env)
    with compat.eagerly(), jax.sharding.use_abstract_mesh(compat.NO_MESH), compat.unchecked_variance():
        probe = jax.make_jaxpr(lambda: (lax.axis_size("i"), lax.psum(2.0, "i")), axis_env=[("i", _UNKNOWN)])()
    return sum(eqn.primitive is lax.psum_p for eqn in probe.eqns) == 2


def unsupported(what: str) -> RaggedError:
    return RaggedError(f"{what} is not supported. Across items there are {', '.join(_TAKE_TRACED_SIZES)}.")


def _public_caller(psum: Any, frame: Any) -> str:
    """The collective that was called from outside JAX's module of them."""
    inside = itertools.takewhile(
        lambda step: blame.is_framework(step[0].f_code.co_filename), traceback.walk_stack(frame)
    )
    return [one.f_code.co_name for one, _ in inside if one.f_code.co_filename == psum.__code__.co_filename][-1]


def _always_traced(psum: Callable[..., Any], axis_env: Callable[[], Any]) -> Callable[..., Any]:
    def summed(x: Any, axes: Any, **options: Any) -> Any:
        bound = axis_env().axis_sizes
        if isinstance(x, compat.Tracer) or not any(bound.get(axis) == _UNKNOWN for axis in axes):
            return psum(x, axes, **options)
        if (asked := _public_caller(psum, sys._getframe())) not in _TAKE_TRACED_SIZES:
            raise unsupported(f"The {asked}{blame.place(blame.stack_of(sys._getframe()), None)}")
        x = jnp.asarray(x)
        total = psum(lax.optimization_barrier(x), axes, **options)
        weak = x.weak_type and x.dtype != np.bool_
        return lax.convert_element_type_p.bind(total, new_dtype=total.dtype, weak_type=weak, sharding=None)

    return summed
