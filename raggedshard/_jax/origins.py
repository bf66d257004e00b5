"""Which function of JAX's own made an equation. It is told by JAX's private names and files."""

import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from raggedshard._jax import compat

_FOLDER = os.path.dirname(jax.__file__) + os.sep

SUBSTITUTE = "for_any_length"  # The named scope of our substitutes' equations.
# The functions of JAX that choose an algorithm by whether sizes are symbolic, or provably equal.
_REROUTED = {"einsum", "_einsum", "_resize", "_resize_nearest", "diagonal", "_diagonal", "det", "slogdet", "fft"}


def is_in_softmax(eqn: JaxprEqn) -> bool:
    """Whether it is part of `jax.nn`'s softmax or of `logsumexp`."""
    inside_jax = itertools.takewhile(lambda frame: frame[0].startswith(_FOLDER), compat.frames_of(eqn))
    return any(file.endswith(("nn/functions.py", "ops/special.py")) for file, _ in inside_jax)


def is_least_squares(eqn: JaxprEqn) -> bool:
    """Whether it is a call of `jnp.linalg.lstsq` or `pinv`."""
    return is_jitted_by_jax(eqn) and eqn.params["name"] in ("_lstsq", "_pinv")


def is_eigenvalues(eqn: JaxprEqn) -> bool:
    """Whether it is a call of `jnp.linalg.eigvalsh`."""
    return is_jitted_by_jax(eqn) and eqn.params["name"] == "eigvalsh"


class Call(NamedTuple):
    file: str
    line: int
    span: tuple[int, ...]  # It tells the calls of one line apart.


def calls_of(eqn: JaxprEqn, is_wanted: Callable[[str], bool]) -> list[Call]:
    """Those that led to an equation from the files that are wanted, innermost first, since its jaxpr's trace began."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return []
    calls = []
    for code, instruction in zip(*traceback.raw_frames()):
        if is_wanted(code.co_filename):
            line, *span = traceback.code_addr2location(code, instruction)
            calls.append(Call(code.co_filename, line, tuple(span)))
    return calls


def is_jitted_by_jax(eqn: JaxprEqn) -> bool:
    """Whether it calls one of JAX's own jitted functions."""
    if eqn.primitive.name != "jit":
        return False
    body, _ = compat.open_jaxpr(eqn.params["jaxpr"])
    return f" at {_FOLDER}" in (body.debug_info.func_src_info or "")


def is_batched(eqn: JaxprEqn) -> bool:
    """Whether it was made under a `vmap`."""
    return "vmap(" in str(eqn.source_info.name_stack)


def is_rerouted(eqn: JaxprEqn) -> bool:
    """Whether it is part of a function that may compute in another way where a size is symbolic."""
    if SUBSTITUTE in str(eqn.source_info.name_stack):
        return True
    if is_jitted_by_jax(eqn) and eqn.params["name"] in _REROUTED:
        return True
    traceback = eqn.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    inside_jax = itertools.takewhile(lambda code: code.co_filename.startswith(_FOLDER), codes)
    return any(code.co_name in _REROUTED for code in inside_jax)
