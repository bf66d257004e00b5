"""The only way to JAX's unstable modules. A part that has moved is noted, and its user does without it."""

import importlib
import operator
from typing import Any

# What a primitive's rules are registered with. Equinox imports them too, so there is no running without them.
from jax.interpreters import ad, batching, mlir

__all__ = ["ad", "batching", "find", "mlir", "moved"]

moved: list[str] = []  # What symbolic traces rely on, and this JAX lacks. With any, nothing is padded.


def find(module: str, name: str = "", *, for_guards: bool = False) -> Any:
    """A module under `jax._src`, or something in it; `None` if it is not there."""
    try:
        found = importlib.import_module(f"jax._src.{module}")
        return operator.attrgetter(name)(found) if name else found
    except (ImportError, AttributeError):
        if for_guards:
            moved.append(f"{module}.{name}".rstrip("."))
        return None
