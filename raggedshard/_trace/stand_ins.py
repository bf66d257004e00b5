"""Versions of `len`, `set`, `type` and `math` that take symbolic sizes.

Python's own return or demand plain numbers. When one meets a size, the trace starts again, and from then on the module
that called it has a stand-in among its globals while any trace runs. For all other values, a stand-in is the original.
"""

import contextlib
import linecache
import math
import re
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, MutableSet
from typing import Any

from raggedshard._jax import compat
from raggedshard._trace import blame, hooks, numbers

_MOST_MODULES = 256
_ABSENT = object()


class Restart(BaseException):
    """A module has gained a stand-in. It is no `Exception`, so that the function does not catch it."""


def _len(value: Any, /) -> Any:
    if hooks.observer() is not None:
        if isinstance(value, compat.Tracer):
            shape = getattr(value.aval, "shape", ())
            return shape[0] if shape and compat.is_symbolic(shape[0]) else len(value)
        method = getattr(type(value), "__len__", None)
        if isinstance(method, types.FunctionType) and compat.is_symbolic(found := method(value)):
            return found
    return len(value)


class _Sizes(MutableSet[Any]):
    """A set that compares and does not hash. With several members it has no order to offer, and hashes after all."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._members: list[Any] = []
        self.update(values)

    def __contains__(self, value: object) -> bool:
        return any(member == value for member in self._members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members if len(self) < 2 else set(map(hooks.observer().value_of, self._members)))

    def __len__(self) -> int:
        return len(self._members)

    def add(self, value: Any) -> None:
        self._members = self._members + [value] * (value not in self)  # A shallow copy may share the list.

    def discard(self, value: Any) -> None:
        self._members = [member for member in self._members if not member == value]

    def update(self, values: Iterable[Any]) -> None:
        for value in values:
            self.add(value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(set, name):
            raise AttributeError(name)
        hooks.observer().refuse(f"Python takes `{name}` of a set of sizes", "operators such as | and <=")

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return set


class _Like(type):
    """A class of it passes for its base, and calling it gives what its `make` gives. Its subclasses are ordinary."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return vars(cls).get("make", super().__call__)(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return cls is other or ("make" in vars(cls) and other in cls.__bases__)

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0]) if "make" in vars(cls) else super().__hash__()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__) if "make" in vars(cls) else super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__bases__) if "make" in vars(cls) else super().__subclasscheck__(kind)


def _set(values: Iterable[Any] = (), /) -> Any:
    if hooks.observer() is None:
        return set(values)
    listed = list(values)
    has_size = any(numbers.is_of_sizes(leaf) for x in listed for leaf in (x if type(x) is tuple else [x]))
    return _Sizes(listed) if has_size else set(listed)


def _type(*args: Any, **kwargs: Any) -> type:
    return int if hooks.observer() is not None and compat.is_symbolic(args[0]) else type(*args, **kwargs)


def _taking_sizes(name: str, of_sizes: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(math, name)
    return lambda *args: (of_sizes if hooks.observer() and any(map(numbers.is_of_sizes, args)) else original)(*args)


def _real(operation: str) -> Callable[..., Any]:
    return lambda *args: numbers.python_float(operation, *args)


def _log(value: Any, *base: Any) -> Any:
    return _MATH["log"](value) / _MATH["log"](*base) if base else numbers.python_float("log", value)


def _rounding(name: str) -> Callable[[Any], Any]:
    return lambda value: value if compat.is_symbolic(value) else getattr(math, name)(value)


_OF_SIZES = {name: _real(name) for name in ("sqrt", "exp", "log2", "log10")} | {"pow": _real("power"), "log": _log}
_OF_SIZES |= {name: _rounding(name) for name in ("floor", "ceil", "trunc")}
_MATH = {name: _taking_sizes(name, fn) for name, fn in _OF_SIZES.items()}
_FOR_MATH = {id(getattr(math, name)): fn for name, fn in _MATH.items()}
_FOR_MATH[id(math)] = types.SimpleNamespace(**vars(math) | _MATH)  # pyright: ignore[reportArgumentType]
_FOR_BUILTINS = {
    "len": _len,
    "set": _Like("set", (set,), {"make": _set}),
    "type": _Like("type", (type,), {"make": _type}),
}

_lock = threading.Lock()
_wanted: dict[tuple[int, str], tuple[dict[str, Any], Any, Any]] = {}  # The globals, what they held, and the stand-in.
_traces = 0  # That are running.


def adopt(name: str, frame: types.FrameType) -> bool:
    """Give the frame's module a stand-in for that name. Returns whether that changes what it calls."""
    space, used = frame.f_globals, frame.f_code.co_names
    if name == "math":
        found = {one: _FOR_MATH[id(space[one])] for one in used if id(space.get(one)) in _FOR_MATH}
    elif re.search(rf"\) is (not )?{name}\b", "".join(linecache.getlines(frame.f_code.co_filename))):
        found = {}  # No stand-in can pass `type(x) is set`.
    else:
        found = {name: _FOR_BUILTINS[name]} if name in used and name not in space else {}
    with _lock:
        for one, stand_in in found.items():
            _wanted[id(space), one] = space, space.get(one, _ABSENT), stand_in
            space[one] = stand_in
    return bool(found)


def adopt_after(error: Exception) -> bool:
    """As `adopt`, where the error may come from a check such as `type(n) is int`, which no hook can see."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return (
        blame.expects_numbers(frame) and any(map(compat.is_symbolic, frame.f_locals.values())) and adopt("type", frame)
    )


def _swap(space: dict[str, Any], name: str, old: Any, new: Any) -> None:
    if space.get(name, _ABSENT) is old:
        space.pop(name) if new is _ABSENT else space.update({name: new})


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    global _traces
    with _lock:
        _traces += 1
        for (_, name), (space, original, stand_in) in _wanted.items():
            _swap(space, name, original, stand_in)
    try:
        yield
    finally:
        with _lock:
            _traces -= 1
            for (_, name), (space, original, stand_in) in _wanted.items() if not _traces else ():
                _swap(space, name, stand_in, original)
            if not _traces and len(_wanted) > _MOST_MODULES:
                _wanted.clear()
