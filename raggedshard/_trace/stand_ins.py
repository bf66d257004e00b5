"""A `len` that can return a symbolic size, which Python's own cannot.

When Python's meets a size, the trace starts again. From then on, the module that called it has the stand-in among its
globals while any trace runs. Nothing that the module defines or imports is replaced.
"""

import contextlib
import operator
import sys
import threading
import types
from collections.abc import Iterator, Sized

from raggedshard._jax import compat, patches
from raggedshard._jax.types import Length

Globals = dict[str, object]

_MOST_MODULES = 256


class Restart(BaseException):
    """A module has gained the stand-in. It is no `Exception`, so that the function does not catch it."""


class _Len:
    """Outside a trace it is `len`: it compares, hashes, prints and unpickles as that. Only `is` tells them apart."""

    def __call__(self, value: Sized, /) -> Length:
        if patches.observer() is not None:
            if isinstance(value, compat.Tracer):
                shape = getattr(value.aval, "shape", ())
                return shape[0] if shape and compat.is_symbolic(shape[0]) else len(value)
            method = getattr(type(value), "__len__", None)
            found = method(value) if isinstance(method, types.FunctionType) else None
            if compat.is_symbolic(found):
                return found
        return len(value)

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, name) if name == "__reduce_ex__" else getattr(len, name)

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return operator.getitem, ([len], 0)

    def __eq__(self, other: object) -> bool:
        return other is self or other is len

    def __hash__(self) -> int:
        return hash(len)

    def __repr__(self) -> str:
        return repr(len)


def _type(value: object, /) -> type:
    return int if patches.observer() is not None and compat.is_symbolic(value) else type(value)


_LEN = _Len()
_lock = threading.Lock()
_modules: dict[int, Globals] = {}  # Those that need `_LEN`.
_traces = 0  # That are running.


def adopt(frame: types.FrameType) -> bool:
    """Give the frame's module the stand-in for `len`. Returns whether that changes what it calls."""
    if frame.f_globals is globals() or "len" in frame.f_globals or "len" not in frame.f_code.co_names:
        return False
    with _lock:
        _modules[id(frame.f_globals)] = frame.f_globals
        frame.f_globals["len"] = _LEN
    return True


def _wanted() -> Iterator[tuple[Globals, str, object]]:
    for space in _modules.values():
        yield space, "len", _LEN
    # Equinox's loops insist that `type(max_steps) is int`, and Diffrax gives them the number of times to save at.
    if loops := sys.modules.get("equinox.internal._loop.common"):
        yield vars(loops), "type", _type


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    global _traces
    with _lock:
        _traces += 1
        for space, name, stand_in in _wanted():
            space.setdefault(name, stand_in)
    try:
        yield
    finally:
        with _lock:
            _traces -= 1
            if not _traces:
                _withdraw()


def _withdraw() -> None:
    for space, name, stand_in in _wanted():
        if space.get(name) is stand_in:
            del space[name]
    if len(_modules) > _MOST_MODULES:
        _modules.clear()
