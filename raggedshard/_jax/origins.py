"""Which function of JAX's own made an equation. It is told by JAX's private names and files."""

import itertools
import os

import jax
from jax.extend.core import JaxprEqn

from raggedshard._jax import compat

_FOLDER = os.path.dirname(jax.__file__) + os.sep


def is_in_softmax(eqn: JaxprEqn) -> bool:
    """Whether it is part of `jax.nn`'s softmax or of `logsumexp`."""
    inside_jax = itertools.takewhile(lambda frame: frame[0].startswith(_FOLDER), compat.frames_of(eqn))
    return any(file.endswith(("nn/functions.py", "ops/special.py")) for file, _ in inside_jax)


def is_least_squares(eqn: JaxprEqn) -> bool:
    """Whether it is a call of `jnp.linalg.lstsq` or `pinv`."""
    if eqn.primitive.name != "jit" or eqn.params["name"] not in ("_lstsq", "_pinv"):
        return False
    body, _ = compat.open_jaxpr(eqn.params["jaxpr"])
    return f" at {_FOLDER}" in (body.debug_info.func_src_info or "")
