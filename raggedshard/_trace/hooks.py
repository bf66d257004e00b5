"""Wrap the methods of JAX's symbolic sizes, so that a trace's observer hears what Python asks of them.

`self_test` installs the wrappers, once. They behave as before for any size or thread that is not observed.
"""

import contextlib
import gc
import itertools
import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn, Protocol

import jax
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from raggedshard._jax import private
from raggedshard._jax.compat import Dim, Tracer, is_symbolic, scoped
from raggedshard._trace import blame


class SizeObserver(Protocol):
    """Answers the questions about symbolic sizes that JAX cannot, or answers wrongly."""

    scope: Any

    def is_zero(self, dim: Any, caller: FrameType) -> bool | None:
        """`None` leaves the answer to JAX."""
        ...

    def is_nonnegative(self, dim: Any) -> bool: ...

    def settles_extremes(self) -> bool: ...

    def hashed(self, number: Any, caller: FrameType) -> int | None:
        """`None` leaves the hash to JAX."""
        ...

    def value_of(self, number: Any) -> Any:
        """As a plain number, under a guard."""
        ...

    def misses(self, name: str, caller: FrameType) -> None:
        """Python's own `len` or `math` has met a size."""
        ...

    def refuse(self, what: str, instead: str = "") -> NoReturn: ...

    def compute(self, operation: str, *operands: Any, by_numpy: bool = False) -> Any:
        """For arithmetic whose result is no size."""
        ...


# By NumPy's name, Python's.
OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
OPERATORS |= {"floor_divide": "floordiv", "remainder": "mod", "power": "pow"}

# Methods of Python's numbers. A size that lacked one would raise an error that the function might swallow.
BITWISE = [f"__{side}{name}__" for name in ("and", "or", "xor", "lshift", "rshift") for side in ("", "r")]
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "__abs__": lambda n: n if n >= 0 else -n,
    "__pos__": lambda n: n,
    "__invert__": lambda n: -1 - n,
    "__round__": lambda n, digits=0: n if digits >= 0 else None,
    "__and__": lambda n, mask: n % (mask + 1) if type(mask) is int and mask > 0 and not mask & (mask + 1) else None,
    "__lshift__": lambda n, bits: n * 2**bits if type(bits) is int and bits >= 0 else None,
    "__rshift__": lambda n, bits: n // 2**bits if type(bits) is int and bits >= 0 else None,
    "bit_length": lambda n: next(bits for bits in itertools.count() if -(2**bits) < n < 2**bits),
}
_OF_INTEGERS["__rand__"] = _OF_INTEGERS["__and__"]

_observer: ContextVar[SizeObserver | None] = ContextVar("observer", default=None)
_is_constant = private.find("core", "is_constant_dim", for_guards=True)
_folding = private.find("config", "eager_constant_folding", for_guards=True)


def observer() -> Any:
    return _observer.get()


def observing(observer: SizeObserver | None) -> contextlib.AbstractContextManager[None]:
    """Send this thread's questions about sizes in `observer.scope` to `observer`."""
    return scoped(_observer, observer)


def _hook(name: str, handler: Callable[..., Any], original: Callable[..., Any]) -> None:
    def method(self: Any, *args: Any) -> Any:
        observer = _observer.get()
        if observer is None or self.scope is not observer.scope:
            return original(self, *args)
        with scoped(_observer, None):  # JAX's own reasoning about sizes is not observed.
            result = handler(observer, caller := sys._getframe(1), original, self, *args)
        by_numpy = type(result) is bool and args and isinstance(args[0], np.generic) and blame.expects_numbers(caller)
        return np.bool_(result) if by_numpy else result

    setattr(Dim, name, method)


def _stop_folding() -> None:
    # Under `ensure_compile_time_eval`, an operation that involves a symbolic size cannot be evaluated.
    # The context manager restores the setting when its block ends.
    if _folding.value:
        _folding.set_local(False)


def install() -> None:
    def equal(observer: SizeObserver, caller: FrameType, original: Any, dim: Any, other: Any) -> Any:
        if isinstance(other, complex) and not other.imag:
            other = other.real
        if isinstance(other, (float, np.floating)) and float(other).is_integer():
            other = int(other)
        if _is_constant(other) or (is_symbolic(other) and getattr(other, "scope", None) is dim.scope):
            difference = dim - other
            answer = observer.is_zero(difference, caller) if is_symbolic(difference) else None
            if answer is not None:
                return answer
        elif isinstance(other, jax.Array) or hasattr(other, "__array__") or hasattr(other, "__array_ufunc__"):
            # JAX would answer False whatever the array holds; Python then asks the array.
            return NotImplemented if observer.is_zero(0, caller) is not None else False
        return original(dim, other)

    def unequal(observer: SizeObserver, caller: FrameType, _: Any, dim: Any, other: Any) -> Any:
        answer = equal(observer, caller, plain_equal, dim, other)
        return answer if answer is NotImplemented else not answer

    def truth(observer: SizeObserver, caller: FrameType, _: Any, dim: Any) -> bool:
        return not observer.is_zero(dim, caller)

    def order(gap: Callable[[Any, Any], Any], to_integer: Callable[[float], int]) -> Callable[..., Any]:
        def handler(observer: SizeObserver, _: FrameType, original: Any, dim: Any, other: Any) -> Any:
            if isinstance(other, float) and math.isfinite(other):
                other = to_integer(other)
            if not (_is_constant(other) or is_symbolic(other)):
                defers = isinstance(other, jax.Array) or hasattr(other, "__jax_array__")
                return NotImplemented if defers else original(dim, other)
            _stop_folding()
            try:
                return original(dim, other)
            except InconclusiveDimensionOperation:
                return observer.is_nonnegative(gap(dim, other))

        return handler

    def extreme(sign: int) -> Callable[..., Any]:
        def handler(observer: SizeObserver, _: FrameType, original: Any, dim: Any, other: Any) -> Any:
            _stop_folding()
            result = original(dim, other)
            if not observer.settles_extremes() or result == dim or result == other:
                return result
            return dim if observer.is_nonnegative(sign * (dim - other)) else other

        return handler

    def arithmetic(operation: str, reflected: bool) -> Callable[..., Any]:
        def handler(observer: SizeObserver, caller: FrameType, original: Any, dim: Any, other: Any, *rest: Any) -> Any:
            left, right = (other, dim) if reflected else (dim, other)
            if rest or isinstance(other, jax.Array):
                return original(dim, other, *rest)
            if operation == "multiply" and isinstance(other, (list, tuple, str)):
                return other * observer.value_of(dim)
            if is_symbolic(other) or _is_constant(other):
                divides = operation in ("floor_divide", "remainder")
                if divides and is_symbolic(right) and observer.is_zero(right, caller):
                    raise ZeroDivisionError("division by zero")
                if operation != "divide" and (operation != "power" or (not is_symbolic(right) and right >= 0)):
                    return original(dim, other)  # It is a size again.
            with scoped(_observer, observer):
                return observer.compute(operation, left, right)

        return handler

    def ufunc(operation: str) -> Callable[..., Any]:
        """NumPy calls the method of this name on an object that it does not know."""
        return lambda observer, _, __, dim: observer.compute(operation, dim, by_numpy=True)

    def of_integers(name: str) -> Callable[..., Any]:
        def handler(observer: SizeObserver, _: FrameType, __: Any, dim: Any, *others: Any) -> Any:
            if name in BITWISE and isinstance(others[0], (jax.Array, np.ndarray)):
                return NotImplemented
            with scoped(_observer, observer):
                found = _OF_INTEGERS[name](dim, *others) if name in _OF_INTEGERS else None
            return observer.refuse(f"Python takes `{name.strip('_')}` of a size") if found is None else found

        return handler

    def rounded(observer: SizeObserver, caller: FrameType, _: Any, dim: Any) -> Any:
        """`math` has stand-ins. NumPy comes here too, and its integer would not be weakly typed."""
        if not blame.expects_numbers(caller):
            return dim
        observer.misses("math", caller)
        observer.refuse("NumPy rounds a size, which is whole already", "the size itself")

    def unsupported(dim: Any, *_: Any) -> NoReturn:
        raise TypeError(f"The symbolic size '{dim}' is no real number.")

    def hashed(observer: SizeObserver, caller: FrameType, original: Any, dim: Any) -> int:
        found = observer.hashed(dim, caller)
        return original(dim) if found is None else found

    def integer(observer: SizeObserver, caller: FrameType, original: Any, dim: Any) -> int:
        return observer.value_of(dim) if blame.expects_numbers(caller) else original(dim)

    def real(observer: SizeObserver, caller: FrameType, original: Any, dim: Any) -> float:
        if not blame.expects_numbers(caller):
            return original(dim)
        observer.misses("math", caller)
        return float(observer.value_of(dim))

    def apparent_type(dim: Any) -> type:
        """`isinstance` asks for it when the true type will not do."""
        observer = _observer.get()
        return int if observer and blame.expects_numbers(sys._getframe(1)) and dim.scope is observer.scope else Dim

    def length(array: Any) -> Any:
        found = plain_length(array)
        if is_symbolic(found) and (observer := _observer.get()) and found.scope is observer.scope:
            observer.misses("len", sys._getframe(1))
            return observer.value_of(found) if blame.expects_numbers(sys._getframe(1)) else found
        return found

    plain_length, Tracer.__len__ = Tracer.__len__, length  # pyright: ignore[reportAttributeAccessIssue]
    gc.get_referents(vars(Dim))[0]["__class__"] = property(apparent_type)  # `setattr` would change the metaclass.
    plain_equal = Dim.__eq__
    handlers = {
        "__hash__": hashed,
        "__int__": integer,
        "__eq__": equal,
        "__ne__": unequal,
        "__ge__": order(lambda a, b: a - b, math.ceil),
        "__le__": order(lambda a, b: b - a, math.floor),
        "__gt__": order(lambda a, b: a - b - 1, math.floor),
        "__lt__": order(lambda a, b: b - a - 1, math.ceil),
        "max": extreme(1),
        "rmax": extreme(1),
        "min": extreme(-1),
        "rmin": extreme(-1),
    }
    for operation, name in OPERATORS.items():
        handlers |= {f"__{name}__": arithmetic(operation, False), f"__r{name}__": arithmetic(operation, True)}
    for name in ("sqrt", "exp", "log", "log2", "log10"):
        _hook(name, ufunc(name), unsupported)
    for name, handler in handlers.items():
        _hook(name, handler, getattr(Dim, name))
    for name in {*BITWISE, *_OF_INTEGERS, "bit_count", "to_bytes", "as_integer_ratio"}:
        _hook(name, of_integers(name), (lambda *_: NotImplemented) if name in BITWISE else unsupported)
    for name in ("__floor__", "__ceil__", "__trunc__"):
        _hook(name, rounded, unsupported)
    _hook("__float__", real, unsupported)
    _hook("__bool__", truth, getattr(Dim, "__bool__", lambda _: True))
