"""Whether guards can be trusted on this JAX. They hang on its private parts, which any release may move."""

import functools
import importlib
import inspect
import threading

import jax
import jax.numpy as jnp

from raggedshard._core import sizes
from raggedshard._jax import compat, private
from raggedshard._trace import guards, hooks, numbers, substitutes
from raggedshard._trace.dims import to_size

# Any other special method would be a way to read a size that nothing observes.
_KNOWN = """add radd sub rsub neg mul rmul pow rpow floordiv rfloordiv truediv rtruediv mod rmod divmod rdivmod int eq
ne ge le gt lt bool hash str repr init jax_array deepcopy"""
_QUESTIONS = "lambda n, m: (n % 2 == 0, n != 6, bool(m % 7), n > 5, m <= n, isinstance(n, int), 0.6 * n)"
_installing = threading.Lock()


def unknown_jax() -> str:
    """Why nothing can run padded on this JAX, or nothing if all is well. The first call installs the hooks."""
    with _installing:
        found = _fault()
    return found and (
        f"this version of raggedshard does not know JAX {jax.__version__}, where {found}; upgrade raggedshard, or "
        "go back to an earlier JAX"
    )


@functools.cache
def _fault() -> str:
    try:
        if new := sorted(_special_methods() - set(_KNOWN.split())):
            return f"sizes have a new method, __{new[0]}__"
        if not private.moved:
            _install()
        if private.moved:
            return f"{private.moved[0]} has moved"
        return _misplaced() or ("" if _hears_questions() else "sizes answer questions in a new way")
    except Exception as error:
        return f"sizes work in a new way ({type(error).__name__})"


@functools.cache
def _install() -> None:
    substitutes.install()
    hooks.install()


def _special_methods() -> set[str]:
    """Of JAX's own making."""
    methods = {name: value for name, value in vars(compat.Dim).items() if name[:2] == "__" and callable(value)}
    return {name.strip("_") for name, value in methods.items() if value.__module__ != hooks.__name__}


def _misplaced() -> str:
    """Guards tell JAX's questions apart by the folders and the names of the functions that ask."""
    for fn in (jnp.linspace, jax.nn.one_hot, jax.image.resize, jax.ops.segment_sum):
        if not inspect.unwrap(fn).__code__.co_filename.startswith(guards.LIBRARY_LAYERS):
            return f"{fn.__name__} has moved"
    for name, module in guards.TELLING.items():
        if not hasattr(importlib.import_module(module) if module == "jax.numpy" else private.find(module), name):
            return f"{name} has moved"
    return ""


def _hears_questions() -> bool:
    n, m = compat.symbolic_lengths(2)
    observer = guards.Observer(n.scope, (6, 7), settle=False)
    asks = eval(_QUESTIONS)  # As text, so that they do not count as this library's own.
    with hooks.observing(observer):
        *answers, fraction = asks(n, m)
    return (
        answers == [True, False, False, True, False, True]
        and sum(isinstance(guard, sizes.Condition) for guard in observer.guards) == 5
        and isinstance(fraction, numbers.Number)
        and sizes.evaluate(to_size(n * m**2 - m // 2), (6, 7)) == 291
    )
