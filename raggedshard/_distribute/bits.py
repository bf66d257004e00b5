"""Arrays as flat unsigned integers. Adding zeros to those changes no bit, even of a NaN or of -0.0."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core.primitives import convert_element_type_p
from jax.typing import ArrayLike

from raggedshard._core.leaves import is_key
from raggedshard._jax import compat


def _is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.complexfloating)


def _unsigned(dtype: np.dtype) -> np.dtype:
    """Of the same width, which may be less than a byte."""
    return np.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def bits_type(aval: ShapedArray) -> tuple[str, int]:
    """The dtype and the length of what `to_bits` gives."""
    size = math.prod(aval.shape)
    if is_key(aval.dtype):
        return "uint32", size * math.prod(compat.key_shape(aval.dtype))
    parts = 2 if _is_complex(aval.dtype) else 1
    return f"uint{8 * aval.dtype.itemsize // parts}", size * parts


def to_bits(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    dtype, _ = bits_type(jax.typeof(x))
    if is_key(x.dtype):
        x = jax.random.key_data(x)
    elif _is_complex(x.dtype):
        x = jnp.stack([x.real, x.imag])
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, _unsigned(x.dtype))
    return x.astype(dtype).ravel()


def from_bits(bits: jax.Array, aval: ShapedArray) -> jax.Array:
    shape, dtype = aval.shape, aval.dtype
    if is_key(dtype):
        return compat.wrap_keys(bits.reshape(*shape, *compat.key_shape(dtype)), dtype)
    if dtype == np.bool_:
        return bits.reshape(shape) != 0
    if _is_complex(dtype):
        return lax.complex(*lax.bitcast_convert_type(bits.reshape(2, *shape), jnp.finfo(dtype).dtype))
    return lax.bitcast_convert_type(bits.reshape(shape).astype(_unsigned(dtype)), dtype)


def as_weak_as(x: jax.Array, aval: ShapedArray) -> jax.Array:
    """A weakly typed result must not promote what it meets later."""
    if not aval.weak_type:
        return x
    return convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=True, sharding=None)
