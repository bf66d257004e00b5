"""What the function gets where Python would make a number from a size. It becomes an array only when it meets one."""

import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from types import FrameType
from typing import Any, NoReturn, Self

import jax
import numpy as np
from jax.core import ShapedArray
from jax.export import SymbolicScope

from raggedshard._core import sizes
from raggedshard._jax import askers, compat, hooks, patches
from raggedshard._jax.polynomials import SymbolicMath
from raggedshard._jax.types import Length
from raggedshard._trace import blame, formulas
from raggedshard._trace.dims import to_size
from raggedshard._trace.formulas import COMPARISONS, ROUNDINGS, Formula

_MOST_STEPS = 512
_SMALL = 2**8  # Sizes are computed in int32.
_GIVE_FLOATS = {"divide", "sqrt", "exp", "log", "log2", "log10"}
_KEEP_KIND = {"add", "subtract", "multiply", "floor_divide", "remainder", "power", "negative", "absolute"}
_KEEP_KIND |= {"maximum", "minimum"}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_FOR_ARRAYS = hooks.OPERATORS | {"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne"}


def is_of_sizes(value: object) -> bool:
    return compat.is_symbolic(value) or isinstance(value, Number)


def formula_of(value: object) -> Formula | None:
    if isinstance(value, Number):
        return value.formula
    if compat.is_symbolic(value):
        return formulas.of_size(to_size(value))
    if isinstance(value, (int, float)) or type(value) is np.int64 or type(value) is np.bool_:
        return formulas.constant(value)
    return None


def _as_array(value: object) -> object:
    return value.__jax_array__() if compat.is_symbolic(value) or isinstance(value, Number) else value


def compute(observer: patches.SizeObserver, operation: str, *operands: Any, by_numpy: bool = False) -> Any:
    """Python's result of the operation, where at least one operand is a size or a `Number`."""
    if operation in _MIRRORED:
        return compute(observer, _MIRRORED[operation], *reversed(operands), by_numpy=by_numpy)
    found = [formula for formula in map(formula_of, operands) if formula is not None]
    if len(found) < len(operands):
        return _with_array(observer, operation, operands)
    kind = float if operation in _GIVE_FLOATS or any(formula[0] is float for formula in found) else int
    if operation == "power" and kind is int and operands[1] < 0:
        kind = float
    if operation in COMPARISONS:
        kind = bool
    elif operation in ROUNDINGS and not by_numpy:
        kind = int
    weak = not by_numpy and (operation in ROUNDINGS or not any(isinstance(x, (np.generic, _Typed)) for x in operands))
    formula = (kind, operation, *found)
    if len(formulas.parts(formula)) > _MOST_STEPS:
        observer.refuse(f"Python computes a number from a size in over {_MOST_STEPS} steps")
    if kind is bool:  # A true one, since `is True` asks nothing of its operand.
        holds = observer.outcome(formula, tells_zero=True) == formulas.NONZERO
        return holds if weak else np.bool_(holds)
    observer.outcome(formula, tells_zero=False)
    if not weak:
        return _Typed(formula, observer.scope)
    is_rounded = kind is int and any(part[1] in ROUNDINGS for part in formulas.parts(formula))
    if is_rounded and (size := observer.as_size(formula)) is not None:
        return size
    return Number(formula, observer.scope)


def python_float(operation: str, first: float, *rest: float) -> "Number":
    """As the `math` module computes it."""
    observer = patches.observer()
    assert observer is not None, "Only a trace has sizes."
    result = compute(observer, operation, first * 1.0, *rest)
    return Number(result.formula, result.scope)


def _exactly(formula: Formula, scope: SymbolicScope | None) -> tuple[Length, int] | None:
    """A numerator and a denominator, for a sum of sizes and binary fractions, which no float rounds."""
    _, operation, *operands = formula
    if operation == "constant":
        value = Fraction(float.fromhex(operands[0]))
        return value.as_integer_ratio() if value.denominator <= 2**10 and abs(value) < sizes.INT32_MAX else None
    if operation == "sym":
        return hooks.length_of(operands[0], scope), 1
    parts = [part for operand in operands if (part := _exactly(operand, scope))]
    if len(parts) != 2 or len(operands) != 2:
        return None
    (a, b), (c, d) = parts
    if operation in ("add", "subtract"):
        common = math.lcm(b, d)
        return a * (common // b) + c * (common // d) * (1 if operation == "add" else -1), common
    whole = {"multiply": operator.mul, "floor_divide": operator.floordiv, "remainder": operator.mod}
    whole |= {"maximum": SymbolicMath.maximum, "minimum": SymbolicMath.minimum}
    return (whole[operation](a, c), 1) if b == d == 1 and operation in whole else None


def quotient(formula: Formula, scope: SymbolicScope | None) -> Length | None:
    """A rounded `n / 2` or the like as `n // 2`, which JAX can cancel. No float rounds such a quotient to a whole."""
    _, rounding, (_, operation, *operands), *_ = formula
    if rounding not in ("floor", "ceil", "trunc") or operation != "divide":
        return None
    top, bottom = (_exactly(operand, scope) for operand in operands)
    if top is None or bottom is None or top[1] != 1 or bottom[1] != 1 or compat.is_symbolic(bottom[0]):
        return None
    form = sizes.affine(to_size(top[0]))
    if form is None or not (form[1] <= _SMALL and abs(form[2]) <= _SMALL and 0 < bottom[0] <= _SMALL):
        return None
    rounds_up = rounding == "ceil" or (rounding == "trunc" and top[0] < 0)
    return (top[0] + bottom[0] - 1) // bottom[0] if rounds_up else top[0] // bottom[0]


def steps_between(start: float, stop: float, step: float, scope: SymbolicScope | None) -> Length | None:
    """The length of that range, as a size; `None` unless it is sure to be the one that floats give."""
    span = formula_of(stop - start)
    stride = formula_of(step)
    if span is None or stride is None or stride[1] != "constant" or step <= 0:
        return None
    span, stride = (_exactly(formula, scope) for formula in (span, stride))
    if span is None or stride is None:
        return None
    return SymbolicMath.maximum(0, -(-span[0] * stride[1] // (span[1] * stride[0])))


def _with_array(observer: patches.SizeObserver, operation: str, operands: tuple[object, ...]) -> object:
    if not all(isinstance(x, (Number, jax.Array, np.ndarray, np.generic, complex)) or formula_of(x) for x in operands):
        return NotImplemented
    for array in (x for x in operands if isinstance(x, (np.ndarray, np.generic))):
        floats = operation == "divide" or any(isinstance(x, Number) and x.formula[0] is float for x in operands)
        wide = array.dtype == np.float64 or (floats and array.dtype.kind in "iub")
        if wide and jax.dtypes.canonicalize_dtype(float) != np.float64:
            observer.refuse("NumPy computes with a size and an array, in float64", "a JAX array")
    return getattr(operator, _FOR_ARRAYS[operation])(*map(_as_array, operands))


def _method(operation: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Number", *others: object) -> object:
        return compute(self._observer, operation, *((*others, self) if reflected else (self, *others)))

    return method


def _of_arrays(getter: Callable[["Number"], object]) -> property:
    """A property that JAX needs, and that `hasattr` must not find on one of Python's numbers."""

    def get(self: "Number") -> object:
        if type(self) is not _Typed and blame.expects_numbers(sys._getframe(1)):
            raise AttributeError(f"'{self.formula[0].__name__}' object is no array")
        return getter(self)

    return property(get)


class Number:
    """A Python number that depends on the item's lengths."""

    shape, ndim, size = (_of_arrays(lambda _, value=value: value) for value in ((), 0, 1))
    dtype = _of_arrays(lambda self: np.dtype(jax.dtypes.canonicalize_dtype(self.formula[0])))
    _weak = True

    def __init__(self, formula: Formula, scope: SymbolicScope | None) -> None:
        self.formula = formula
        self.scope = scope

    @property
    def _observer(self) -> patches.SizeObserver:
        observer = patches.observer_of(self.scope)
        if observer is None:
            raise TypeError(f"{self} was computed from the sizes of another trace.")
        return observer

    @property
    def aval(self) -> ShapedArray:
        return compat.scalar_type(self.dtype, self._weak)

    def dimension_as_value(self) -> jax.Array:
        """JAX calls it wherever this is an operand."""
        if self.dtype == np.int32:
            self._observer.outcome(formulas.within(self.formula), tells_zero=False)
        lengths = [hooks.length_of(i, self.scope).dimension_as_value() for i in formulas.symbols_in(self.formula)]
        params = {"formula": self.formula, "dtype": self.dtype, "weak_type": self._weak, "judges": False}
        return formulas.formula_p.bind(*lengths, **params)

    __jax_array__ = dimension_as_value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> object:
        known = {*_GIVE_FLOATS, *ROUNDINGS, *_KEEP_KIND, *COMPARISONS, *_MIRRORED}
        if method != "__call__" or options or ufunc.__name__ not in known:
            return NotImplemented
        scalars = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in operands]
        return compute(self._observer, ufunc.__name__, *scalars, by_numpy=True)

    def __bool__(self) -> bool:
        return bool(compute(self._observer, "not_equal", self, 0))

    def __hash__(self) -> int:
        found = self._observer.hashed(self, sys._getframe(1)) if self._is_observed() else None
        return hash((id(self.scope), self.formula)) if found is None else found

    def __int__(self) -> int:
        return int(self._observer.value_of(math.trunc(self)))

    def __float__(self) -> float:
        self._observer.meets_math(sys._getframe(1))
        return float(self._observer.value_of(self))

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`isinstance` asks for it when the true type will not do."""
        kind = self.formula[0]
        if not blame.expects_numbers(sys._getframe(1)):
            return type(self)
        return kind if self._weak else np.dtype(kind).type

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Number) and (other.scope is not self.scope or other.formula == self.formula):
            return other.scope is self.scope  # As a cache asks, perhaps after the trace.
        return compute(self._observer, "equal", self, other) if self._is_observed() else False

    def __ne__(self, other: object) -> bool:
        return compute(self._observer, "not_equal", self, other) if self._is_observed() else not self == other

    def _is_observed(self) -> bool:
        return patches.observer_of(self.scope) is not None

    def _printed(self, caller: FrameType) -> object:
        value = self._observer.printed(self, caller) if self._is_observed() else None
        return np.array(value)[()] if value is not None and type(self) is _Typed else value

    def __repr__(self) -> str:
        value = self._printed(sys._getframe(1))
        return formulas.spell(self.formula) if value is None else repr(value)

    def __format__(self, spec: str) -> str:
        value = self._printed(sys._getframe(1))
        return formulas.spell(self.formula) if value is None else format(value, spec)

    def __str__(self) -> str:
        value = self._printed(sys._getframe(1))
        return formulas.spell(self.formula) if value is None else str(value)

    def __index__(self) -> int:
        if self.formula[0] is not float and self._is_observed():
            if askers.wants_size(sys._getframe(1)):
                self._observer.refuse(
                    "a power of sizes, or a number of NumPy's, is used as a size", "math.trunc around it"
                )
            self._observer.meets_index(sys._getframe(1))
        raise TypeError("A number that is made from a size cannot be interpreted as an integer.")

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __pos__(self) -> Self:
        return self

    def __divmod__(self, other: "Number") -> tuple["Number", "Number"]:
        return self // other, self % other

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", True)
    __pow__, __rpow__ = _method("power"), _method("power", True)
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __neg__, __abs__ = _method("negative"), _method("absolute")
    __floor__, __ceil__, __trunc__ = _method("floor"), _method("ceil"), _method("trunc")

    def __round__(self, digits: int | None = None) -> "Number | Length":
        if digits is not None:
            self._observer.refuse("Python rounds a number made from a size to decimal places", "jnp.round")
        return compute(self._observer, "rint", self)

    def __rdivmod__(self, other: "Number") -> tuple["Number", "Number"]:
        return other // self, other % self

    def is_integer(self) -> bool:
        return self % 1 == 0


def _refusing(name: str) -> Callable[..., object]:
    def method(self: Number, *others: object) -> object:
        if others and isinstance(others[0], jax.Array):
            return NotImplemented
        self._observer.refuse(f"Python takes `{name.strip('_')}` of a number made from a size")

    return method


for _name in {*hooks.BITWISE, "__invert__", "bit_length", "bit_count", "as_integer_ratio"}:
    setattr(Number, _name, _refusing(_name))


class _Typed(Number):
    """A number of NumPy's, which is not weakly typed."""

    _weak = False

    def astype(self, dtype: object) -> NoReturn:
        self._observer.refuse("NumPy converts a number made from a size", "math.trunc around the number, or jax.numpy")


compat.register_scalar_type(Number)
compat.register_scalar_type(_Typed)
