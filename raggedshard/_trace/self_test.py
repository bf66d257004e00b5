"""Whether guards can be trusted on this JAX. They hang on its private parts, which any release may move."""

import functools
import threading

import jax

from raggedshard._core import sizes
from raggedshard._jax import askers, hooks, patches, private, substitutes
from raggedshard._trace import guards, numbers
from raggedshard._trace.dims import to_size

_QUESTIONS = "lambda n, m: (n % 2 == 0, n != 6, bool(m % 7), n > 5, m <= n, isinstance(n, int), 0.6 * n)"
_installing = threading.Lock()


def unknown_jax() -> str:
    """Why nothing can run padded on this JAX, or nothing if all is well. The first call installs the patches."""
    with _installing:
        found = _fault()
    return found and (
        f"this version of raggedshard does not know JAX {jax.__version__}, where {found}; upgrade raggedshard, or "
        "go back to an earlier JAX"
    )


@functools.cache
def _fault() -> str:
    try:
        if new := hooks.unknown_methods():
            return f"sizes have a new method, __{new[0]}__"
        if not private.moved:
            _install()
        moved = private.moved[0] if private.moved else askers.misplaced()
        if moved:
            return f"{moved} has moved"
        return "" if _hears_questions() else "sizes answer questions in a new way"
    except Exception as error:
        return f"sizes work in a new way ({type(error).__name__})"


@functools.cache
def _install() -> None:
    substitutes.install()
    hooks.install()


def _hears_questions() -> bool:
    n, m = hooks.symbolic_lengths(2)
    observer = guards.Observer(n.scope, (6, 7), settle=False)
    asks = eval(_QUESTIONS)  # As text, so that they do not count as this library's own.
    with patches.observing(observer):
        *answers, fraction = asks(n, m)
    return (
        answers == [True, False, False, True, False, True]
        and sum(isinstance(guard, sizes.Condition) for guard in observer.guards) == 5
        and isinstance(fraction, numbers.Number)
        and sizes.evaluate(to_size(n * m**2 - m // 2), (6, 7)) == 291
    )
