"""A `len` and a `math` that take symbolic sizes. Python's own return or demand plain numbers.

When one meets a size, the trace starts again. From then on, the module that called it has a stand-in among its globals
while any trace runs. For other values and on other threads a stand-in is the original, and only `is` tells them apart.
"""

import contextlib
import functools
import importlib
import math
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sized
from typing import NamedTuple

from raggedshard._jax import compat, patches
from raggedshard._jax.types import Length
from raggedshard._trace import numbers

_MOST_PLACES = 256
_ABSENT = object()


class Restart(BaseException):
    """A module has gained a stand-in. It is no `Exception`, so that the function does not catch it."""


class _StandIn:
    """It has the attributes of its original, and compares, hashes, prints and unpickles as that."""

    def __init__(self, original: object) -> None:
        self._original = original

    def __getattribute__(self, name: str) -> object:
        if name in ("_original", "_in_trace", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


class _Function(_StandIn):
    _original: Callable[..., object]

    def __init__(self, original: Callable[..., object], in_trace: Callable[..., object]) -> None:
        super().__init__(original)
        self._in_trace = in_trace

    def __call__(self, *args: object) -> object:
        return (self._original if patches.observer() is None else self._in_trace)(*args)

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return operator.getitem, ([self._original], 0)


class _Math(_StandIn):
    def __getattribute__(self, name: str) -> object:
        if name in _FUNCTIONS and patches.observer() is not None:
            return _FUNCTIONS[name]
        return super().__getattribute__(name)

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return importlib.import_module, ("math",)


def _len(value: Sized, /) -> Length:
    if isinstance(value, compat.Tracer):
        shape = getattr(value.aval, "shape", ())
        return shape[0] if shape and compat.is_symbolic(shape[0]) else len(value)
    method = getattr(type(value), "__len__", None)
    found = method(value) if isinstance(method, types.FunctionType) else None
    return found if compat.is_symbolic(found) else len(value)


def _type(value: object, /) -> type:
    return int if patches.observer() is not None and compat.is_symbolic(value) else type(value)


def _real(name: str, *args: float) -> object:
    if not any(map(numbers.is_of_sizes, args)):
        return getattr(math, name)(*args)
    if name == "log" and len(args) == 2:
        return operator.truediv(*(_real("log", value) for value in args))
    return numbers.python_float("power" if name == "pow" else name, *args)


def _rounded(name: str, value: float, /) -> object:
    return value if compat.is_symbolic(value) else getattr(math, name)(value)


_OF_SIZES = dict.fromkeys(("sqrt", "exp", "pow", "log", "log2", "log10"), _real)
_OF_SIZES |= dict.fromkeys(("floor", "ceil", "trunc"), _rounded)
_FUNCTIONS = {name: _Function(getattr(math, name), functools.partial(fn, name)) for name, fn in _OF_SIZES.items()}
_FOR_MATH: dict[int, _StandIn] = {id(getattr(math, name)): fn for name, fn in _FUNCTIONS.items()}
_FOR_MATH[id(math)] = _Math(math)
_LEN = _Function(len, _len)


class _Place(NamedTuple):
    """One of a module's globals."""

    space: dict[str, object]
    name: str
    original: object
    stand_in: object

    def swap(self, old: object, new: object) -> None:
        if self.space.get(self.name, _ABSENT) is not old:
            return
        if new is _ABSENT:
            del self.space[self.name]
        else:
            self.space[self.name] = new


_lock = threading.Lock()
_places: dict[tuple[int, str], _Place] = {}
_traces = 0  # That are running.


def is_own(frame: types.FrameType) -> bool:
    """Whether the frame is a stand-in's."""
    return frame.f_globals is globals()


def adopt_len(frame: types.FrameType) -> bool:
    """Give the frame's module the stand-in. Returns whether that changes what it calls."""
    space = frame.f_globals
    return "len" not in space and "len" in frame.f_code.co_names and _adopt([_Place(space, "len", _ABSENT, _LEN)])


def adopt_math(frame: types.FrameType) -> bool:
    """As `adopt_len`, for `math` and its functions, under whatever names the frame's code uses."""
    space = frame.f_globals
    names = [name for name in frame.f_code.co_names if id(space.get(name)) in _FOR_MATH]
    return _adopt([_Place(space, name, space[name], _FOR_MATH[id(space[name])]) for name in names])


def _adopt(places: list[_Place]) -> bool:
    places = [place for place in places if place.space is not globals()]
    with _lock:
        for place in places:
            _places[id(place.space), place.name] = place
            place.swap(place.original, place.stand_in)
    return bool(places)


def _wanted() -> Iterator[_Place]:
    yield from _places.values()
    # Equinox's loops insist that `type(max_steps) is int`, and Diffrax gives them the number of times to save at.
    if loops := sys.modules.get("equinox.internal._loop.common"):
        yield _Place(vars(loops), "type", _ABSENT, _type)


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    global _traces
    with _lock:
        _traces += 1
        for place in _wanted():
            place.swap(place.original, place.stand_in)
    try:
        yield
    finally:
        with _lock:
            _traces -= 1
            if not _traces:
                _withdraw()


def _withdraw() -> None:
    for place in _wanted():
        place.swap(place.stand_in, place.original)
    if len(_places) > _MOST_PLACES:
        _places.clear()
