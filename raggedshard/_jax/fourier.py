"""Substitutes for the transposes of JAX's real Fourier transforms, which branch on the parity of the length."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import FftType

from raggedshard._jax.compat import is_symbolic
from raggedshard._jax.types import Length

Transpose = Callable[[jax.Array, tuple[Length, ...]], jax.Array]


def _copies(half: jax.Array, length: Length) -> jax.Array:
    """How many terms of the whole spectrum each of the `half` stands for."""
    k = lax.broadcasted_iota(np.int32, half.shape, half.ndim - 1)
    return jnp.where((k == 0) | (2 * k == jnp.asarray(length, np.int32)), 1, 2).astype(half.dtype)


def _elements(lengths: tuple[Length, ...], dtype: np.dtype) -> jax.Array:
    return jnp.asarray(math.prod(lengths), dtype)


def rfft_transpose(original: Transpose, cotangent: jax.Array, lengths: tuple[Length, ...]) -> jax.Array:
    if not any(map(is_symbolic, lengths)):
        return original(cotangent, lengths)
    found = lax.fft(lax.conj(cotangent) / _copies(cotangent, lengths[-1]), FftType.IRFFT, lengths)
    return _elements(lengths, found.dtype) * found


def irfft_transpose(original: Transpose, cotangent: jax.Array, lengths: tuple[Length, ...]) -> jax.Array:
    if not any(map(is_symbolic, lengths)):
        return original(cotangent, lengths)
    found = lax.fft(cotangent / _elements(lengths, cotangent.dtype), FftType.RFFT, lengths)
    return lax.conj(found * _copies(found, lengths[-1]))
