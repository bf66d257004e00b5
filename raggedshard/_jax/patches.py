"""The observer of a running trace, and the wrappers through which JAX's functions reach it.

On a thread with no observer, a wrapper calls the original and does nothing else. No public name of JAX is rebound.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import NoReturn, Protocol, TypeVar

from jax.export import SymbolicScope
from jax.extend import source_info_util

from raggedshard._jax import private
from raggedshard._jax.compat import scoped
from raggedshard._jax.types import Dim, Length

T = TypeVar("T")


class SizeObserver(Protocol):
    """Answers the questions about symbolic sizes that JAX cannot, or answers wrongly."""

    scope: SymbolicScope | None

    def expects_numbers(self, caller: FrameType) -> bool:
        """Whether the caller was written for sizes that are integers."""
        ...

    def is_zero(self, dim: Length, caller: FrameType) -> bool | None:
        """`None` leaves the answer to JAX."""
        ...

    def is_nonnegative(self, dim: Length) -> bool: ...

    def settles_extremes(self) -> bool: ...

    def halvings(self, dim: Length) -> int:
        """How many bring the size below 1, under a guard."""
        ...

    def steps_between(self, start: float, stop: float, step: float) -> Length | None:
        """The length of that range; `None` unless it is sure to be the one that floats give."""
        ...

    def as_size(self, formula: tuple[object, ...]) -> Length | None:
        """An integer that is made from sizes as a size, under a guard; `None` if it is too large."""
        ...

    def outcome(self, formula: tuple[object, ...], *, tells_zero: bool) -> int:
        """Of a number made from sizes, under a guard."""
        ...

    def hashed(self, number: object, caller: FrameType) -> int | None:
        """`None` leaves the hash to JAX."""
        ...

    def printed(self, number: object, caller: FrameType) -> int | float | None:
        """The plain number that is to be written; `None` leaves the text to JAX."""
        ...

    def meets_index(self, caller: FrameType) -> None:
        """The caller needs a size as a plain integer, and may catch the error."""
        ...

    def meets_type(self, caller: FrameType) -> None:
        """The caller has taken a size's exact type. This raises nothing."""
        ...

    def doubt(self) -> None:
        """A size's exact type may be taken out of hearing."""
        ...

    def value_of(self, number: object) -> int | float:
        """As a plain number, under a guard."""
        ...

    def meets_math(self, caller: FrameType) -> None:
        """The caller makes a real number of a size, or rounds it, perhaps in `math`."""
        ...

    def length_for(self, dim: Dim, caller: FrameType) -> Length:
        """What Python's own `len` is to get for an array of this length."""
        ...

    def refuse(self, what: str, instead: str = "") -> NoReturn: ...

    def compute(self, operation: str, *operands: object, by_numpy: bool = False) -> object:
        """For arithmetic whose result is no size."""
        ...


_observer: ContextVar[SizeObserver | None] = ContextVar("observer", default=None)
observer = _observer.get


def observing(observer: SizeObserver | None) -> contextlib.AbstractContextManager[None]:
    """Send this thread's questions about sizes in `observer.scope` to `observer`."""
    return scoped(_observer, observer)


_running: dict[SymbolicScope | None, tuple[int, SizeObserver]] = {}  # With the thread on which the function runs.


@contextlib.contextmanager
def hearing_all_threads(observer: SizeObserver) -> Iterator[None]:
    """The function that is being traced may hand its sizes to other threads. Their questions go to `observer` too."""
    _running[observer.scope] = threading.get_ident(), observer
    try:
        yield
    finally:
        _running.pop(observer.scope, None)


def observer_of(scope: SymbolicScope | None) -> SizeObserver | None:
    """Whoever answers this thread's questions about the sizes of that scope."""
    thread, running = _running.get(scope, (None, None))
    found = _observer.get(None if thread == threading.get_ident() else running)
    return found if found is not None and found.scope is scope else None


def when_observed(substitute: Callable[..., T], original: Callable[..., T]) -> Callable[..., T]:
    """While a trace is observed, `substitute` is called instead, with the original as its first argument."""

    @functools.wraps(original)
    def dispatch(*args: object, **kwargs: object) -> T:
        if _observer.get() is None:
            return original(*args, **kwargs)
        return substitute(original, *args, **kwargs)

    return dispatch


def replace(module: str, name: str, substitute: Callable[..., object], *, for_guards: bool = False) -> None:
    """Wrap a private function of a module under `jax._src`, if it is there."""
    original = private.find(module, name, for_guards=for_guards)
    if original is not None:
        setattr(private.find(module), name, when_observed(substitute, original))


class _View:
    """A module, but for the attributes that are set on the view."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


def replace_for(module: str, imported: str, name: str, substitute: Callable[..., object]) -> None:
    """Wrap `imported.name` as one module of JAX sees it. The function is public, so all others keep the original."""
    original = private.find(module, f"{imported}.{name}")
    if original is not None:
        view = _View(private.find(module, imported))
        setattr(view, name, when_observed(substitute, original))
        setattr(private.find(module), imported, view)


def hide_wrappers() -> None:
    """Keep JAX from taking a wrapper for the user's code, in its tracebacks and in the lines that it records."""
    source_info_util.register_exclusion(__file__)
    if exclude := private.find("traceback_util", "register_exclusion"):
        exclude(__file__)
