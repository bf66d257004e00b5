"""Which of JAX's own tests of equality between sizes can change a result. They are known by folder and by name."""

import inspect
import os
from types import FrameType

import jax
import jax.numpy as jnp

from raggedshard._jax import private

JAX = os.path.join(os.path.dirname(jax.__file__), "")

# Deep in JAX, and wherever it asks `definitely_equal`, "not provably equal" picks a general path that is right
# for equal sizes too. A plain `==` in its NumPy-like layers may change the result, as in `linspace` of one point.
LIBRARY_LAYERS = tuple(
    os.path.join(JAX, "_src", name, "") for name in ("numpy", "nn", "scipy", "image", "ops", "third_party")
)
_RELAYS = {"definitely_equal", "definitely_equal_shape", "definitely_equal_one_of_dim"}

# The functions that need the true answer all the same, with their modules.
NEED_TRUTH = {
    "array_equal": "numpy.lax_numpy",
    "array_equiv": "numpy.lax_numpy",
    "_resize": "image.scale",
    "_resize_nearest": "image.scale",
    "divide_shape_sizes": "core",  # This one and the next would otherwise refuse `reshape(-1, 4)`.
    "_compute_newshape": "numpy.array_methods",
}
# Those in the NumPy-like layers that do not need it.
_HARMLESS = {"wrapped", "diagonal", "trapezoid", "det", "slogdet"}
_READ_SIZES = {"_canonicalize_dimension", "convert_to_index"}


def may_hear_unequal(caller: FrameType, ours: str) -> bool:
    """Whether the caller is right even if it is told that equal sizes differ. So is all code in the folder `ours`."""
    frame = caller
    while frame.f_back and frame.f_code.co_name == "__eq__" and frame.f_code.co_filename.startswith(JAX):
        frame = frame.f_back  # The `==` of a `ShapeDtypeStruct` may compare on the user's behalf.
    if not frame.f_code.co_filename.startswith((JAX, ours)):
        return False
    frame = caller
    relayed = False
    while frame.f_back and frame.f_code.co_filename.startswith(JAX):
        if frame.f_code.co_name not in (*_RELAYS, "<genexpr>", "<listcomp>"):
            break
        relayed |= frame.f_code.co_name in _RELAYS
        frame = frame.f_back
    code = frame.f_code
    if not code.co_filename.startswith((JAX, ours)) or code.co_name in NEED_TRUTH:
        return False
    return relayed or code.co_name in _HARMLESS or not code.co_filename.startswith(LIBRARY_LAYERS)


def wants_size(caller: FrameType) -> bool:
    """Whether JAX is reading a value as an axis's length, or as a slice's bound."""
    return caller.f_code.co_filename.startswith(JAX) and caller.f_code.co_name in _READ_SIZES


def misplaced() -> str:
    """A function that is not where it is expected, if there is one."""
    for fn in (jnp.linspace, jax.nn.one_hot, jax.image.resize, jax.ops.segment_sum):
        if not inspect.unwrap(fn).__code__.co_filename.startswith(LIBRARY_LAYERS):
            return fn.__name__
    return next((name for name, module in NEED_TRUTH.items() if private.find(module, name) is None), "")
