"""Fourier transforms. Bluestein's algorithm makes one of any length a convolution, which runs at the bucket's size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import FftType

from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._lower.padded.extent import Extent, ragged_axes, resize_axis
from raggedshard._lower.padded.registry import Op, rule

_LONGEST = 2**28  # Eight times a length is then an int32.


@rule("Fourier", "fft")
def fft(op: Op) -> jax.Array:
    """One axis at a time. A real transform acts on the last: before the others, or if it is inverse, after them."""
    (x,) = op.args
    lengths = op.params["fft_lengths"]
    kind = op.params["fft_type"]
    if not ragged_axes((*lengths, *op.dims[0][-len(lengths) :])):
        return op.bind(x)
    if max(op.extent.shape(lengths)) > _LONGEST:
        op.refuse("along so long an axis")
    if not (x.size and all(op.out_shape)):
        return jnp.zeros(op.out_shape, compat.aval_of(op.eqn.outvars[0]).dtype)
    is_inverse = kind in (FftType.IFFT, FftType.IRFFT)
    axes = range(-len(lengths), 0)
    for axis in axes if is_inverse else reversed(axes):
        complex_kind = FftType.IFFT if is_inverse else FftType.FFT
        along = _along_last(op.extent, jnp.moveaxis(x, axis, -1), lengths[axis], kind if axis == -1 else complex_kind)
        x = jnp.moveaxis(along, -1, axis)
    return x


def _along_last(extent: Extent, x: jax.Array, length: Length, kind: FftType) -> jax.Array:
    whole = extent.padded(length)
    inputs = whole // 2 + 1 if kind == FftType.IRFFT else whole
    x = resize_axis(x, x.ndim - 1, inputs)
    if not compat.is_symbolic(length):
        return lax.fft(x, kind, (whole,))
    n = extent.index(length)
    k = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)
    x = jnp.where(2 * k <= n if kind == FftType.IRFFT else k < n, x, 0)
    if kind == FftType.FFT:
        return _transform(x, n, whole)
    if kind == FftType.RFFT:
        return _transform(lax.complex(x, jnp.zeros_like(x)), n, whole // 2 + 1)
    count = n.astype(x.real.dtype)
    if kind == FftType.IFFT:
        found = _transform(x.conj(), n, whole)
        return lax.complex(found.real / count, (0 - found.imag) / count)
    # Each other frequency stands for its mirror image too.
    halves = jnp.where(_is_own_mirror(k, n), x.real.astype(x.dtype), (x + x).conj())
    return _transform(halves, n, whole).real / count


def _is_own_mirror(k: jax.Array, n: jax.Array) -> jax.Array:
    return (k == 0) | (2 * k == n)


def _transform(x: jax.Array, n: jax.Array, outputs: int) -> jax.Array:
    """The first `outputs` terms of the transform of length `n`, for an `x` with zeros in its padding."""
    inputs = x.shape[-1]
    size = _fast_size(inputs + outputs - 1)
    chirp = _chirp(max(inputs, outputs), n, x.real.dtype)
    before = lax.rev(chirp[1:inputs], [0])
    kernel = jnp.concatenate([resize_axis(chirp[:outputs], 0, size - len(before)), before]).conj()

    def each_row(values: jax.Array) -> jax.Array:
        return lax.broadcast(values, x.shape[:-1])

    spectrum = lax.fft(resize_axis(x * each_row(chirp[:inputs]), x.ndim - 1, size), FftType.FFT, (size,))
    convolved = lax.fft(spectrum * each_row(lax.fft(kernel, FftType.FFT, (size,))), FftType.IFFT, (size,))
    found = convolved[..., :outputs] * each_row(chirp[:outputs])
    # For real data these terms are exactly real. Noise there would turn a phase of pi into -pi.
    is_real = (x.imag == 0).all(axis=-1, keepdims=True) & each_row(_is_own_mirror(lax.iota(np.int32, outputs), n))
    return lax.complex(found.real, jnp.where(is_real, 0, found.imag))


def _fast_size(least: int) -> int:
    """A power of two times a small odd number, at most a seventh larger."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27))


def _chirp(size: int, n: jax.Array, dtype: np.dtype) -> jax.Array:
    """`exp(-i pi k**2 / n)` for `k < n`, and then zeros. Whole quarter turns are taken off the angle in integers."""
    twice = 2 * _squares_modulo(size, 2 * n)
    quarters = lax.div(twice + n // 2, n)
    angle = (twice - quarters * n).astype(dtype) / n.astype(dtype) * (np.pi / 2)
    cos = lax.cos(angle)
    sin = lax.sin(angle)
    real = lax.select_n(quarters & 3, cos, -sin, -cos, sin)
    imaginary = lax.select_n(quarters & 3, -sin, -cos, sin, cos)
    return jnp.where(lax.iota(np.int32, size) < n, lax.complex(real, imaginary), 0)


def _squares_modulo(size: int, modulus: jax.Array) -> jax.Array:
    """Exactly, for a `modulus` of at most twice the `size`. One factor is taken a few bits at a time."""
    k = lax.iota(np.uint32, size)
    modulus = modulus.astype(np.uint32)
    bits = (size - 1).bit_length()
    step = 16 if bits <= 16 else 30 - bits
    found = jnp.zeros_like(k)
    for shift in reversed(range(0, bits, step)):
        found = lax.rem((found << step) + k * ((k >> shift) & (2**step - 1)), modulus)
    return found.astype(np.int32)
