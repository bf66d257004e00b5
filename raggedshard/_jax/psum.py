"""The patch of `psum`, for a named axis whose size is known only at run time.

JAX takes the `psum` of a constant for a product with the axis's size, but items differ in their constants, as in
`psum(x.size)`. So over such an axis a constant is traced and summed like any value. Over others nothing changes.
"""

import itertools
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.typing import ArrayLike

from raggedshard._jax import compat, private

UNKNOWN_SIZE = 1_000_003  # What JAX is told of the size. It marks the axis as ours, and is never used as a number.

source_info_util.register_exclusion(__file__)  # A collective is known by the line that calls it.

_calls = itertools.count()


def call_of(names: str) -> str | None:
    """Which call of `psum` an equation with this name stack comes from. A backward sum has its forward one's."""
    found = re.search(r"across_items_\d+", names)
    return found[0] if found else None


def trace_constants(check_caller: Callable[[FrameType, str], None]) -> bool:
    """Make the patch, and say whether it works.

    Other collectives call `psum` to learn the axis's size. So before a constant is summed, `check_caller` is given
    the frame and the file of JAX's collectives, and may raise.
    """
    parallel = private.find("lax.parallel")
    axis_env = private.find("core", "get_axis_env")
    if axis_env is None or not hasattr(parallel, "_psum"):
        return False
    psum = parallel._psum

    def summed(x: ArrayLike, axes: Sequence[Hashable], **options: object) -> jax.Array:
        bound = axis_env().axis_sizes
        if not any(bound.get(axis) == UNKNOWN_SIZE for axis in axes):
            return psum(x, axes, **options)
        if isinstance(x, compat.Tracer):
            with jax.named_scope(f"across_items_{next(_calls)}"):
                return psum(x, axes, **options)
        check_caller(sys._getframe(), psum.__code__.co_filename)
        x = jnp.asarray(x)
        total = psum(lax.optimization_barrier(x), axes, **options)
        weak = x.weak_type and x.dtype != np.bool_
        return lax.convert_element_type_p.bind(total, new_dtype=total.dtype, weak_type=weak, sharding=None)

    parallel._psum = summed
    with compat.eagerly(), jax.sharding.use_abstract_mesh(compat.NO_MESH), compat.unchecked_variance():
        probe = jax.make_jaxpr(lambda: (lax.axis_size("i"), lax.psum(2.0, "i")), axis_env=[("i", UNKNOWN_SIZE)])()
    return sum(eqn.primitive is lax.psum_p for eqn in probe.eqns) == 2
