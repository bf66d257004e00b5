"""The calls that may run at exact shapes, by cause. Every other call must run padded on every supported JAX.

Each of these must still fall back on the oldest supported JAX, so a call that learns to pad has to leave the list.
"""

BY_CAUSE = {
    "Eigenvalues or singular vectors along a ragged axis": [
        "jnp.linalg.eigh",
        "jnp.linalg.eigvalsh",
        "jnp.linalg.lstsq",
        "jnp.linalg.pinv",
    ],
    "An FFT along a ragged axis": [
        "jnp.fft.fft",
        "jnp.fft.fft2",
        "jnp.fft.rfft",
    ],
    "Another primitive that cannot be masked along a ragged axis": [
        "idiom pure_callback",
        "jax.lax.approx_max_k",
        "jax.scipy.linalg.toeplitz",  # A convolution with a ragged kernel on JAX 0.10. It pads on 0.12.
    ],
    "The code of JAX or of Equinox needs a size as a Python number": [
        "eqx.nn.BatchNorm over an item's tokens",
        "eqx.nn.Conv2d circular",
        "jax.lax.associative_scan",
        "jax.random.permutation",
        "jax.scipy.signal.fftconvolve",
        "jax.scipy.signal.stft",
        "jnp.array_split",
        "jnp.convolve",
        "jnp.convolve two ragged",
        "jnp.correlate",
        "jnp.fill_diagonal",
        "jnp.hanning",
        "jnp.indices",
        "jnp.interp",
        "jnp.pad wrap",
        "jnp.searchsorted",
        "jnp.squeeze all",
    ],
    "The caller's code needs a size as a Python number": [
        "idiom NumPy table[:n]",
        "idiom array_equal with a constant",
        "idiom for row in x",
        "idiom len(x)",
        "idiom math.sqrt(n)",
        "idiom range(n)",
    ],
    "A size is looked up in a set or a dict": [
        "idiom dict.get(n)",
        "idiom n in {..}",
    ],
    "It can be masked, but branches on sizes so that each of the census's items has a trace and a bucket to itself": [
        "eqx.nn.AvgPool2d use_ceil",
        "eqx.nn.MaxPool2d use_ceil",
    ],
}

MAY_FALL_BACK = [name for names in BY_CAUSE.values() for name in names]
