"""Wrong answers of the CPU compiler. A probe for one would cost a compile, so they are known by version."""

from jax import lax
from jax.extend.core import Primitive
from jaxlib.version import __version_info__

from raggedshard._jax.private import ad, batching, mlir

LIBRARY_ELEMENTS = 4096  # From which on the compiler hands a reduction to YNNPACK.
SKIPS_NAN = __version_info__ < (0, 12, 2)  # In such a maximum or minimum.
OVERWRITES_UNREAD_ROWS = __version_info__ < (0, 12, 2)  # In `x.at[1:].set(x[:-1])`.
RACES_IN_SUMS = __version_info__ >= (0, 11)  # In `(x @ a @ b).sum(0)`. Seen in 0.12.2, and not in 0.10.2.

# The identity. On a CPU it is a barrier to fusion, and other compilers never see it.
cpu_fence_p = Primitive("cpu_fence")
cpu_fence_p.def_impl(lambda x: x)
cpu_fence_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(cpu_fence_p, lambda _, x: [x])
mlir.register_lowering(cpu_fence_p, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform="cpu")
ad.deflinear2(cpu_fence_p, lambda cotangent, _: [cpu_fence_p.bind(cotangent)])
batching.defvectorized(cpu_fence_p)
