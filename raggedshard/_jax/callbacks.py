"""What is private to JAX and Equinox about callbacks that raise."""

import functools
import inspect
import itertools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._jax import compat, private

T = TypeVar("T")

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_dce = private.find("interpreters.partial_eval", "dce_jaxpr_consts")
_flat_callback = private.find("debugging", "_make_flat_callback")
_debug_callback_p = private.find("debugging", "debug_callback_p")


def without_dead_code(jaxpr: Jaxpr, operands: Sequence[T]) -> tuple[Jaxpr, Sequence[T]]:
    """The jaxpr as `jit` would compile it, with those of its constants and arguments that it still reads."""
    if _dce is None:
        return jaxpr, operands
    live, consts, args = _dce(jaxpr, [True] * len(jaxpr.outvars))
    return live, [x for x, is_read in zip(operands, (*consts, *args), strict=True) if is_read]


def may_misprint(eqn: JaxprEqn) -> bool:
    """Whether the format of a `debug_print` raises for values of its operands' types, such as -1."""
    if _flat_callback is None:
        return False
    params = eqn.params
    types = map(compat.aval_of, eqn.invars)
    samples = [np.full((1,) * x.ndim, -1).astype(x.dtype if isinstance(x.dtype, np.dtype) else object) for x in types]
    try:
        _flat_callback(params["in_tree"], params["fmt"].format, params["static_args"])(*samples)
    except Exception:
        return True
    return False


def print_as_callback(eqn: JaxprEqn) -> JaxprEqn:
    if _debug_callback_p is None:
        return eqn
    (effect,) = eqn.effects
    callback = functools.partial(eqn.primitive.impl, **eqn.params)
    params = {"callback": callback, "effect": effect, "partitioned": eqn.params["partitioned"]}
    return eqn.replace(primitive=_debug_callback_p, params=params)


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
