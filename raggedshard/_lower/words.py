"""Values of 64 bits as words of 32, for a callback.

`with jax.enable_x64():` holds for one thread. A callback may run on another, where JAX would narrow what it exchanges.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray


def is_wide(dtype: np.dtype) -> bool:
    return dtype in (np.float64, np.int64, np.uint64, np.complex128)


def is_needed() -> bool:
    return jax.enable_x64.value and not jax.enable_x64.get_global()


def type_of(aval: ShapedArray) -> ShapedArray:
    count = np.dtype(aval.dtype).itemsize // 4
    return ShapedArray((*aval.shape, count), np.uint32) if is_wide(aval.dtype) else aval


def split(x: jax.Array) -> jax.Array:
    if x.dtype == np.complex128:
        return jnp.concatenate([split(x.real), split(x.imag)], axis=-1)
    return lax.bitcast_convert_type(x, np.uint32) if is_wide(x.dtype) else x


def joined(words: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == np.complex128:
        return lax.complex(*(joined(half, np.dtype(np.float64)) for half in jnp.split(words, 2, axis=-1)))
    return lax.bitcast_convert_type(words, dtype) if is_wide(dtype) else words


def split_on_host(x: np.ndarray) -> np.ndarray:
    return x[..., None].copy().view(np.uint32) if is_wide(x.dtype) else x


def joined_on_host(words: jax.Array, dtype: np.dtype) -> jax.Array:
    """It launches nothing, as the devices are busy with the program that calls back."""
    if not is_wide(dtype):
        return words
    return jax.device_put(np.array(words, order="C").view(dtype)[..., 0], words.sharding)
