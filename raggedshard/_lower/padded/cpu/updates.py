"""Keep the CPU compiler from writing into an array while it still reads from it.

Before jaxlib 0.12.2 it may fuse both halves of `x.at[1:].set(x[:-1])` into one loop over one buffer, which then
reads rows that it has already overwritten.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._jax import xla_bugs


def _stored(update: jax.Array) -> jax.Array:
    """Through a branch that is always taken. A barrier alone is gone by the time the compiler fuses."""
    return lax.cond(lax.optimization_barrier(np.True_), lambda x: x, lambda x: lax.rev(x, range(x.ndim)), update)


def read_first(name: str, args: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    """The operands of the primitive `name`. If it writes one window, that is computed in full beforehand."""
    if not xla_bugs.OVERWRITES_UNREAD_ROWS:
        return args
    scatters_once = name.startswith("scatter") and math.prod(np.shape(args[1])[:-1]) == 1
    at = 2 if scatters_once else 1
    if not (scatters_once or name == "dynamic_update_slice") or math.prod(np.shape(args[at])) < 2:
        return args
    return [*args[:at], lax.platform_dependent(args[at], cpu=_stored, default=lambda x: x), *args[at + 1 :]]
