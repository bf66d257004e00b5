"""Special functions in fewer operations than the CPU compiler's own, and as accurately."""

import functools

import jax
import numpy as np
from jax import lax

# erfc(z) / (t exp(-z^2)) as a polynomial in t = 1 / (1 + z / 2), highest power first. It is fitted to a relative error
# of 5e-8 for z from 0 to 10.2, past which erfc is zero in float32.
_ERFC = (-0.059129335, 0.28486672, -0.487798482, 0.278745949, -0.0270894915, 0.202881694, 0.243054837, 0.282382011)
_ERFC += (0.282086045,)


def erfc(x: jax.Array) -> jax.Array:
    """For float32. It is most of an exact GELU, and the compiler evaluates three polynomials for it."""
    z = lax.abs(x)
    t = 1 / (1 + z * np.float32(0.5))
    tail = functools.reduce(lambda total, term: total * t + np.float32(term), _ERFC) * t * lax.exp(-z * z)
    return lax.select(x < 0, 2 - tail, tail)
