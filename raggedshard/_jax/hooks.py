"""The symbolic sizes of our traces, which tell the trace's observer what Python asks of them.

They are of a subclass of JAX's size type, so that JAX's own sizes stay as they are.
"""

import itertools
import math
import sys
from collections.abc import Callable
from decimal import Decimal
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Self, TypeGuard

import jax
import numpy as np
from jax.core import ShapedArray
from jax.export import SymbolicScope
from jax.extend.core import InconclusiveDimensionOperation

from raggedshard._jax import patches, private
from raggedshard._jax.compat import Tracer, is_symbolic
from raggedshard._jax.patches import SizeObserver, observing
from raggedshard._jax.types import Dim, Length

# By NumPy's name, Python's.
OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
OPERATORS |= {"floor_divide": "floordiv", "remainder": "mod", "power": "pow"}
BITWISE = [f"__{side}{name}__" for name in ("and", "or", "xor", "lshift", "rshift") for side in ("", "r")]

# The special methods of JAX's sizes. Any other would be a way to read a size that nothing observes.
_KNOWN = """add radd sub rsub neg mul rmul pow rpow floordiv rfloordiv truediv rtruediv mod rmod divmod rdivmod int eq
ne ge le gt lt bool hash str repr new init jax_array deepcopy"""

_is_constant_dim = private.find("core", "is_constant_dim", for_guards=True)
_folding = private.find("config", "eager_constant_folding", for_guards=True)


class _ObservedScope(SymbolicScope):
    """Every size in such a scope is an `ObservedSize`."""


class ObservedSize(Dim):
    """`install` gives it the methods of Python's integers."""

    __slots__ = ()

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`isinstance` asks for it when the true type will not do."""
        observer = patches.observer_of(self.scope)
        if observer is not None and observer.expects_numbers(sys._getframe(1)):
            return int
        return ObservedSize

    def __deepcopy__(self, memo: object) -> Self:
        return self  # JAX would copy the scope too, and nothing would observe that.

    def __copy__(self) -> Self:
        return self

    def __index__(self) -> int:
        if observer := patches.observer_of(self.scope):
            observer.meets_index(sys._getframe(1))
        raise TypeError("A symbolic size cannot be interpreted as an integer.")


def symbolic_lengths(count: int) -> tuple[Dim, ...]:
    """Fresh symbolic sizes, in a scope of their own."""
    scope = _ObservedScope() if count else None
    return tuple(length_of(symbol, scope) for symbol in range(count))


def length_of(symbol: int, scope: SymbolicScope | None) -> Dim:
    return variable(f"n{symbol}", scope)


def variable(name: str, scope: SymbolicScope | None) -> Dim:
    (length,) = jax.export.symbolic_shape(name, scope=scope)
    assert isinstance(length, Dim)
    return length


def unknown_methods() -> list[str]:
    """The special methods of JAX's sizes that no hook was written for."""
    special = {name.strip("_") for name, value in vars(Dim).items() if name.startswith("__") and callable(value)}
    return sorted(special - set(_KNOWN.split()))


class _Call(NamedTuple):
    """Of a method of an observed size."""

    observer: SizeObserver
    caller: FrameType
    plain: Callable[..., Any]  # JAX's own method.


_Handler = Callable[..., object]  # It takes the `_Call`, the size, and the method's arguments.


def _hook(name: str, handler: _Handler, plain: Callable[..., object]) -> None:
    def method(self: ObservedSize, *args: object) -> object:
        observer = patches.observer_of(self.scope)
        if observer is None:
            return plain(self, *args)
        caller = sys._getframe(1)
        with observing(None):  # JAX's own reasoning about sizes is not observed.
            result = handler(_Call(observer, caller, plain), self, *args)
        if type(result) is bool and args and isinstance(args[0], np.generic) and observer.expects_numbers(caller):
            return np.bool_(result)
        return result

    setattr(ObservedSize, name, method)


def _is_length(value: object) -> TypeGuard[Length]:
    return is_symbolic(value) or _is_constant_dim(value)


def _stop_folding() -> None:
    # Under `ensure_compile_time_eval`, an operation that involves a symbolic size cannot be evaluated.
    # The context manager restores the setting when its block ends.
    if _folding.value:
        _folding.set_local(False)


def _equal(call: _Call, dim: Dim, other: object) -> bool:
    if isinstance(other, complex) and not other.imag:
        other = other.real
    if isinstance(other, (float, np.floating, Decimal)) and math.isfinite(other) and other == int(other):
        other = int(other)
    if _is_length(other) and getattr(other, "scope", dim.scope) is dim.scope:
        difference = dim - other
        answer = call.observer.is_zero(difference, call.caller) if is_symbolic(difference) else None
        if answer is not None:
            return answer
    elif isinstance(other, jax.Array) or hasattr(other, "__array__") or hasattr(other, "__array_ufunc__"):
        # JAX would answer False whatever the array holds; Python then asks the array.
        return NotImplemented if call.observer.is_zero(0, call.caller) is not None else False
    return Dim.__eq__(dim, other)


def _unequal(call: _Call, dim: Dim, other: object) -> bool:
    answer = _equal(call, dim, other)
    return answer if answer is NotImplemented else not answer


def _order(gap: Callable[[Length, Length], Length], to_integer: Callable[[float], int]) -> _Handler:
    """The comparison holds where `gap` is not negative."""

    def handler(call: _Call, dim: Dim, other: object) -> bool:
        if isinstance(other, float) and math.isfinite(other):
            other = to_integer(other)
        if not _is_length(other):
            defers = isinstance(other, jax.Array) or hasattr(other, "__jax_array__")
            return NotImplemented if defers else call.plain(dim, other)
        _stop_folding()
        try:
            return call.plain(dim, other)
        except InconclusiveDimensionOperation:
            return call.observer.is_nonnegative(gap(dim, other))

    return handler


def _extreme(sign: int) -> _Handler:
    def handler(call: _Call, dim: Dim, other: Length) -> Length:
        _stop_folding()
        result = call.plain(dim, other)
        if not call.observer.settles_extremes() or result == dim or result == other:
            return result
        return dim if call.observer.is_nonnegative(sign * (dim - other)) else other

    return handler


def _arithmetic(operation: str, reflected: bool) -> _Handler:
    def handler(call: _Call, dim: Dim, other: object, *rest: object) -> object:
        if rest or isinstance(other, jax.Array):
            return call.plain(dim, other, *rest)
        if operation == "multiply" and isinstance(other, (list, tuple, str)):
            return other * int(call.observer.value_of(dim))
        if _is_length(other):
            right = dim if reflected else other
            divides = operation in ("floor_divide", "remainder")
            if divides and is_symbolic(right) and call.observer.is_zero(right, call.caller):
                raise ZeroDivisionError("division by zero")
            if operation != "divide" and (operation != "power" or (not is_symbolic(right) and right >= 0)):
                return call.plain(dim, other)  # It is a size again.
        operands = (other, dim) if reflected else (dim, other)
        with observing(call.observer):
            return call.observer.compute(operation, *operands)

    return handler


def _ufunc(operation: str) -> _Handler:
    """NumPy calls the method of this name on an object that it does not know."""
    return lambda call, dim: call.observer.compute(operation, dim, by_numpy=True)


def _masked(n: Dim, mask: object) -> Length | None:
    return n % (mask + 1) if type(mask) is int and mask > 0 and not mask & (mask + 1) else None


# Methods of Python's integers, each with `None` where no size can say it. A size that lacked one of them would raise an
# error that the function might swallow.
_OF_INTEGERS: dict[str, Callable[..., Length | None]] = {
    **dict.fromkeys([*BITWISE, "bit_count", "to_bytes", "as_integer_ratio"], lambda *_: None),
    "__abs__": lambda n: n if n >= 0 else -n,
    "__pos__": lambda n: n,
    "__invert__": lambda n: -1 - n,
    "__round__": lambda n, digits=0: n if digits >= 0 else None,
    "__and__": _masked,
    "__rand__": _masked,
    "__lshift__": lambda n, bits: n * 2**bits if type(bits) is int and bits >= 0 else None,
    "__rshift__": lambda n, bits: n // 2**bits if type(bits) is int and bits >= 0 else None,
    "bit_length": lambda n: next(bits for bits in itertools.count() if -(2**bits) < n < 2**bits),
}


def _of_integers(name: str) -> _Handler:
    def handler(call: _Call, dim: Dim, *others: object) -> Length:
        if name in BITWISE and isinstance(others[0], (jax.Array, np.ndarray)):
            return NotImplemented
        with observing(call.observer):
            found = _OF_INTEGERS[name](dim, *others)
        if found is None:
            call.observer.refuse(f"Python takes `{name.strip('_')}` of a size")
        return found

    return handler


def _rounded(call: _Call, dim: Dim) -> Dim:
    """`math` has stand-ins. NumPy comes here too, and its integer would not be weakly typed."""
    if call.observer.expects_numbers(call.caller):
        call.observer.meets_math(call.caller)
        call.observer.refuse("NumPy rounds a size, which is whole already", "the size itself")
    return dim


def _hashed(call: _Call, dim: Dim) -> int:
    found = call.observer.hashed(dim, call.caller)
    return call.plain(dim) if found is None else found


def _printed(name: str) -> _Handler:
    def handler(call: _Call, dim: Dim, *args: object) -> object:
        value = call.observer.printed(dim, call.caller)
        return call.plain(dim, *args) if value is None else getattr(value, name)(*args)

    return handler


def _pickled(call: _Call, dim: Dim, protocol: int) -> object:
    if call.observer.expects_numbers(call.caller):
        call.observer.refuse("Python pickles a size")
    return call.plain(dim, protocol)


def _converted(kind: type[float]) -> _Handler:
    def handler(call: _Call, dim: Dim) -> float:
        if not call.observer.expects_numbers(call.caller):
            return call.plain(dim)
        if kind is float:
            call.observer.meets_math(call.caller)
        return kind(call.observer.value_of(dim))

    return handler


def _unsupported(dim: Dim, *_: object) -> NoReturn:
    raise TypeError(f"The symbolic size '{dim}' is no real number.")


def _new_size(kind: type[Dim], sorted_terms: object = (), scope: SymbolicScope | None = None) -> Dim:
    return object.__new__(ObservedSize if type(scope) is _ObservedScope else kind)


def _length(plain: Callable[[Tracer], Length], array: Tracer) -> Length:
    return length_for(plain(array), sys._getframe(2))


def length_for(length: Length, caller: FrameType) -> Length:
    """What a `__len__` is to give the `caller` of `len`."""
    observer = patches.observer()
    if observer is not None and is_symbolic(length) and length.scope is observer.scope:
        return observer.length_for(length, caller)
    return length


def _same_type(plain: Callable[[ShapedArray, object], bool], one: ShapedArray, other: object) -> bool:
    """JAX compares the results of `jax.typeof` by identity."""
    observer = patches.observer()
    caller = sys._getframe(2)
    if one is other or type(other) is not ShapedArray or observer is None or not observer.expects_numbers(caller):
        return plain(one, other)
    with observing(None):
        scopes = {dim.scope for dim in (*one.shape, *other.shape) if is_symbolic(dim)}
        if scopes != {observer.scope} or one.ndim != other.ndim or one.update(shape=other.shape) is not other:
            return False
        gaps = [a - b for a, b in zip(one.shape, other.shape)]
        return all(observer.is_zero(gap, caller) if is_symbolic(gap) else gap == 0 for gap in gaps)


def _register_size_type() -> None:
    """JAX looks scalars up by their exact type."""
    for module, table in [("core", "pytype_aval_mappings"), ("dtypes", "python_scalar_types_to_dtypes")]:
        if entries := private.find(module, table, for_guards=True):
            entries[ObservedSize] = entries[Dim]
    for name, *rest in [
        ("python_scalar_types.add",),
        ("register_weak_scalar_type",),
        ("register_canonicalize_value_handler", None),
    ]:
        if register := private.find("dtypes", name, for_guards=True):
            register(ObservedSize, *rest)


def install() -> None:
    handlers = {
        "__hash__": _hashed,
        "__int__": _converted(int),
        "__reduce_ex__": _pickled,
        "__eq__": _equal,
        "__ne__": _unequal,
        "__ge__": _order(lambda a, b: a - b, math.ceil),
        "__le__": _order(lambda a, b: b - a, math.floor),
        "__gt__": _order(lambda a, b: a - b - 1, math.floor),
        "__lt__": _order(lambda a, b: b - a - 1, math.ceil),
        "max": _extreme(1),
        "rmax": _extreme(1),
        "min": _extreme(-1),
        "rmin": _extreme(-1),
    }
    for operation, name in OPERATORS.items():
        handlers[f"__{name}__"] = _arithmetic(operation, reflected=False)
        handlers[f"__r{name}__"] = _arithmetic(operation, reflected=True)
    for name in ("__str__", "__repr__", "__format__"):
        handlers[name] = _printed(name)
    for name, handler in handlers.items():
        _hook(name, handler, getattr(Dim, name))
    for name in ("sqrt", "exp", "log", "log2", "log10"):
        _hook(name, _ufunc(name), _unsupported)
    for name in _OF_INTEGERS:
        _hook(name, _of_integers(name), (lambda *_: NotImplemented) if name in BITWISE else _unsupported)
    for name in ("__floor__", "__ceil__", "__trunc__"):
        _hook(name, _rounded, _unsupported)
    _hook("__float__", _converted(float), _unsupported)
    _hook("__bool__", lambda call, dim: not call.observer.is_zero(dim, call.caller), lambda _: True)

    _register_size_type()
    patches.hide_wrappers()
    for owner, name, patch in [
        (Dim, "__new__", staticmethod(_new_size)),
        (Tracer, "__len__", patches.when_observed(_length, Tracer.__len__)),
        (ShapedArray, "__eq__", patches.when_observed(_same_type, ShapedArray.__eq__)),
    ]:
        setattr(owner, name, patch)
