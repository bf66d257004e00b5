"""Faults of the CPU compiler and runtime. A probe could cost the process, so they are known by version."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jaxlib.version import __version_info__

from raggedshard._jax import compat
from raggedshard._jax.private import ad, batching, mlir

P = ParamSpec("P")
T = TypeVar("T")

LIBRARY_ELEMENTS = 4096  # From which on the compiler hands a reduction to YNNPACK.
SKIPS_NAN = __version_info__ < (0, 12, 2)  # In such a maximum or minimum.
OVERWRITES_UNREAD_ROWS = __version_info__ < (0, 12, 2)  # In `x.at[1:].set(x[:-1])`.
MISREADS_CROPS = __version_info__ < (0, 12, 2)  # In a convolution whose padding starts with a negative number.
ABORTS_ON_ODD_INDICES = __version_info__ < (0, 12, 2)  # Narrow or unsigned ones, into a split array.
RACES_IN_SUMS = __version_info__ >= (0, 11)  # In `(x @ a @ b).sum(0)`. Seen in 0.12.2, and not in 0.10.2.
# The 33rd launch in a device's queue blocks a thread of the pool, which an earlier launch's collective may need.
DEADLOCKS_WHEN_QUEUED = __version_info__ < (0, 12)

# The identity. On a CPU it is a barrier to fusion, and other compilers never see it.
cpu_fence_p = Primitive("cpu_fence")
cpu_fence_p.def_impl(lambda x: x)
cpu_fence_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(cpu_fence_p, lambda _, x: [x])
mlir.register_lowering(cpu_fence_p, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform="cpu")
ad.deflinear2(cpu_fence_p, lambda cotangent, _: [cpu_fence_p.bind(cotangent)])
batching.defvectorized(cpu_fence_p)


def keep_queue_short(results: object) -> None:
    """Wait for those of a launch that may have collectives, where the runtime could otherwise deadlock."""
    if DEADLOCKS_WHEN_QUEUED and not compat.tracing():
        arrays = [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array)]
        devices = arrays[0].sharding.addressable_devices if arrays else set()
        if sum(device.platform == "cpu" for device in devices) > 1:
            jax.block_until_ready(arrays)


def never_queued(program: Callable[P, T]) -> Callable[P, T]:
    """`program`, with `keep_queue_short` after each launch."""

    @functools.wraps(program)
    def launch(*args: P.args, **kwargs: P.kwargs) -> T:
        results = program(*args, **kwargs)
        keep_queue_short(results)
        return results

    return launch if DEADLOCKS_WHEN_QUEUED else program
