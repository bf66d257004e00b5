"""The calls that may run at exact shapes, by cause. Every other call must run padded on every supported JAX.

Each of these must still fall back on the oldest supported JAX, so a call that learns to pad has to leave the list.
"""

BY_CAUSE = {
    "Eigenvectors or singular vectors along a ragged axis": [
        "jnp.linalg.eigh",
    ],
    "Another primitive that cannot be masked along a ragged axis": [
        "idiom pure_callback",
    ],
    "The code of JAX or of Equinox needs a size as a Python number": [
        "jax.lax.associative_scan",
    ],
    "The caller's code needs a size as a Python number": [
        "idiom NumPy table[:n]",
        "idiom for row in x",
        "idiom range(n)",
    ],
    "It can be masked, but branches on sizes so that each of the census's items has a trace and a bucket to itself": [
        "eqx.nn.AvgPool2d use_ceil",
        "eqx.nn.MaxPool2d use_ceil",
    ],
}

MAY_FALL_BACK = [name for names in BY_CAUSE.values() for name in names]
