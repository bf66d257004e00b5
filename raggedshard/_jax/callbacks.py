"""What is private to JAX and Equinox about callbacks that raise."""

import inspect
import itertools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._jax import private

T = TypeVar("T")

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_dce = private.find("interpreters.partial_eval", "dce_jaxpr_consts")


def without_dead_code(jaxpr: Jaxpr, operands: Sequence[T]) -> tuple[Jaxpr, Sequence[T]]:
    """The jaxpr as `jit` would compile it, with those of its constants and arguments that it still reads."""
    if _dce is None:
        return jaxpr, operands
    live, consts, args = _dce(jaxpr, [True] * len(jaxpr.outvars))
    return live, [x for x, is_read in zip(operands, (*consts, *args), strict=True) if is_read]


def function_of(callback: Callable[..., object]) -> Callable[..., object]:
    """What an equation's `callback` calls."""
    return getattr(callback, "callback_func", callback)


def is_ordered(eqn: JaxprEqn) -> bool:
    return any(type(effect).__name__.startswith("Ordered") for effect in eqn.effects)


def equinox_report(error: BaseException, callback: Callable[..., object]) -> str:
    """The message that was given to `eqx.error_if`, without Equinox's advice, and the user's lines that led to it."""
    message = str(error).partition("\n\n\n-----")[0]
    stack = inspect.getclosurevars(function_of(callback)).nonlocals.get("stack", [])
    lines = itertools.takewhile(lambda line: _PACKAGE not in line, (line for line in stack if isinstance(line, str)))
    return f"{type(error).__name__}: {message}\n{''.join(lines)}"


def tell_equinox(message: str) -> None:
    """`eqx.filter_jit` replaces the error of an `error_if` by a message that it finds in a global."""
    if module := sys.modules.get("equinox._jit"):
        vars(module)["last_error_info"] = message, []


def never_log(kind: type[Exception]) -> None:
    """JAX logs an error that a callback raises, once for each device, before it raises it for the caller."""
    for name in ("callback", "debugging"):
        logging.getLogger(f"jax._src.{name}").addFilter(lambda log: not (log.exc_info and log.exc_info[0] is kind))
