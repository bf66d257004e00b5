"""Which part of JAX is calling. JAX hands an object with `__jax_array__` no other sign of what it wants."""

from types import FrameType

from raggedshard._jax import private

_ARRAY_METHODS = getattr(private.find("numpy.array_methods"), "__dict__", None)


def is_array_operator(frame: FrameType) -> bool:
    """Whether it runs an operator of `jax.Array`, such as `+`."""
    return frame.f_globals is _ARRAY_METHODS and frame.f_code.co_name.startswith("_operator_")


def is_jax_numpy(frame: FrameType) -> bool:
    """Whether it runs a function of `jax.numpy`."""
    package = frame.f_globals.get("__name__", "").split(".")
    return package[0] == "jax" and "numpy" in package
