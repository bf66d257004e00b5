"""The patch of `psum`, for a named axis whose size is known only at run time.

JAX takes the `psum` of a constant for a product with the axis's size, but items differ in their constants, as in
`psum(x.size)`. So over such an axis a constant is traced and summed like any value. Over others nothing changes.
`all_gather` asks for the size in the same way, and needs it as a length.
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
from raggedshard._jax.types import Length

_UNKNOWN_SIZE = 1_000_003

source_info_util.register_exclusion(__file__)  # A collective is known by the line that calls it.

_calls = itertools.count()
_counts = itertools.count(1)


class AxisSize(int):
    """What JAX is told of the size. It marks the axis as ours, and is never used as a number.

    Each that has a `count` of items is unlike all others, since JAX's caches would hand out traces with another count.
    """

    count: Length | None

    def __new__(cls, count: Length | None = None) -> "AxisSize":
        size = super().__new__(cls, _UNKNOWN_SIZE + (0 if count is None else next(_counts)))
        size.count = count
        return size


def call_of(names: str) -> str | None:
    """Which call of a collective an equation with this name stack comes from. A backward sum has its forward one's."""
    found = re.search(r"across_items_\d+", names)
    return found[0] if found else None


def trace_constants(length_for: Callable[[FrameType, str, Length | None, bool], Length | None]) -> bool:
    """Make the patch, and say whether it works.

    Other collectives call `psum` to learn the axis's size. So before a constant is summed, `length_for` is given
    the frame, the file of JAX's collectives, the axis's count, and whether the sum is over that whole axis alone. It
    may raise, or give the answer.
    """
    parallel = private.find("lax.parallel")
    axis_env = private.find("core", "get_axis_env")
    if axis_env is None or not hasattr(parallel, "_psum"):
        return False
    psum = parallel._psum

    def size_among(axes: Hashable | Sequence[Hashable]) -> AxisSize | None:
        sizes = map(axis_env().axis_sizes.get, axes if isinstance(axes, (tuple, list)) else [axes])
        return next((size for size in sizes if isinstance(size, AxisSize)), None)

    def named(collective: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def call(x: object, axes: Hashable | Sequence[Hashable], **options: object) -> jax.Array:
            if size_among(axes) is None:
                return collective(x, axes, **options)
            with jax.named_scope(f"across_items_{next(_calls)}"):
                return collective(x, axes, **options)

        return call

    def summed(x: ArrayLike, axes: Sequence[Hashable], **options: object) -> jax.Array | Length:
        size = size_among(axes)
        if size is None or isinstance(x, compat.Tracer):
            return named(psum)(x, axes, **options)
        is_plain = len(axes) == 1 and options.get("axis_index_groups") is None
        length = length_for(sys._getframe(), psum.__code__.co_filename, size.count, is_plain)
        if length is not None:
            return length
        x = jnp.asarray(x)
        total = psum(lax.optimization_barrier(x), axes, **options)
        weak = x.weak_type and x.dtype != np.bool_
        return lax.convert_element_type_p.bind(total, new_dtype=total.dtype, weak_type=weak, sharding=None)

    parallel._psum = summed
    for name in filter(vars(parallel).__contains__, ("_all_gather", "_psum_scatter_is_async")):
        setattr(parallel, name, named(getattr(parallel, name)))
    with compat.eagerly(), jax.sharding.use_abstract_mesh(compat.NO_MESH), compat.unchecked_variance():
        probe = jax.make_jaxpr(lambda: (lax.axis_size("i"), lax.psum(2.0, "i")), axis_env=[("i", AxisSize())])()
    return sum(eqn.primitive is lax.psum_p for eqn in probe.eqns) == 2
