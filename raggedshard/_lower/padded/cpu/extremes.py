"""Keep the CPU compiler from losing a NaN in a maximum or a minimum.

Before jaxlib 0.12.2 it may hand one of 4,096 elements or more to a library that skips NaN. A tile or a block has that
many where one item has few, so the loop would keep a NaN that we lose.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._trace.faults import skips_nan

_EXTREMES = {"reduce_max": (lax.max, -np.inf), "reduce_min": (lax.min, np.inf)}


def reduce(name: str, x: ArrayLike, axes: Sequence[int]) -> jax.Array:
    """As the function of that name in `lax`."""

    def plain(x: ArrayLike) -> jax.Array:
        return getattr(lax, name)(x, axes)

    def unrecognisable(x: jax.Array) -> jax.Array:
        combine, identity = _EXTREMES[name]
        return lax.reduce(x, np.array(identity, x.dtype), lambda a, b: lax.select(a != a, a, combine(a, b)), axes)

    if not skips_nan(name, jnp.result_type(x)):
        return plain(x)
    return lax.platform_dependent(jnp.asarray(x, jnp.result_type(x)), cpu=unrecognisable, default=plain)
