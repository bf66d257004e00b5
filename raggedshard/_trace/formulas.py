"""Formulas: numbers that Python computes from sizes and that are no sizes, such as `0.6 * n` and `2**n`.

A formula is `(kind, operation, *operands)`, where the kind is `bool`, `int` or `float`. It is evaluated step by step in
float64, on the host and on the devices alike. That is Python's own result wherever it is *exact*: no step overflows or
divides by zero, and no integer is too large for a float.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core import sizes
from raggedshard._core.sizes import Condition, Shape, Size
from raggedshard._jax import compat
from raggedshard._jax.types import Array, Length
from raggedshard._trace.dims import opaque, to_size

Formula: TypeAlias = tuple[Any, ...]  # Operations have NumPy's names.
Lengths: TypeAlias = Array | Sequence[int] | Mapping[int, Array]  # By symbol.

INEXACT, ZERO, NONZERO = range(3)
COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
ROUNDINGS = {"floor", "ceil", "trunc", "rint"}
_STEPS = {*ROUNDINGS, "floor_divide", "remainder", *COMPARISONS}
_APPROXIMATE = {"power", "exp", "log", "log2", "log10"}  # Libraries differ in their last bits.
_MARGIN = 1e-9
_LARGEST_INTEGER = 2.0**50  # Up to here a power that is off by a few bits still rounds to the right one.
_OF_SIZES = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_OF_SIZES |= {"floordiv": "floor_divide", "mod": "remainder"}


def constant(value: float | np.integer | np.bool_) -> Formula:
    return (int if isinstance(value, (int, np.integer, np.bool_)) else float, "constant", float(value).hex())


def of_size(size: Size) -> Formula:
    if isinstance(size, int):
        return constant(size)
    if isinstance(size[0], Whole):
        return size[0].of(size[1:])
    return (int, *size) if size[0] == "sym" else (int, _OF_SIZES[size[0]], *map(of_size, size[1:]))


def within(formula: Formula, limit: int = sizes.INT32_MAX) -> Formula:
    """The same integer. Beyond the limit it is not exact, and its value is 0."""
    return int, "within", formula, constant(limit)


def _substituted(formula: Formula, symbols: Mapping[int, Formula]) -> Formula:
    kind, operation, *operands = formula
    if operation == "sym":
        return symbols[operands[0]]
    return formula if operation == "constant" else (kind, operation, *(_substituted(x, symbols) for x in operands))


def parts(formula: Formula) -> list[Formula]:
    found = [formula]
    for part in found:
        found += [operand for operand in part[2:] if isinstance(operand, tuple)]
    return found


def symbols_in(formula: Formula) -> list[int]:
    return sorted({part[2] for part in parts(formula) if part[1] == "sym"})


def _operate(kind: type, operation: str, operands: Sequence[Array], xp: ModuleType) -> tuple[Array, Array]:
    """One step's value, and whether it is exact."""
    if operation == "within":
        fits = abs(operands[0]) <= operands[1]
        return xp.where(fits, operands[0], 0.0), fits
    value = xp.asarray(getattr(xp, operation)(*operands), np.float64)
    if kind is float:  # Devices flush subnormal numbers to zero.
        return value, xp.isfinite(value) & ((value == 0) | (abs(value) >= np.finfo(np.float64).tiny))
    return xp.where(value == 0, 0.0, xp.rint(value)), abs(value) <= _LARGEST_INTEGER


def _evaluate(
    formula: Formula, lengths: Lengths, xp: ModuleType, one: jax.Array | float
) -> tuple[Any, Array | np.bool_, Array | bool]:
    """The value, whether it is exact, and whether its last bits are in doubt."""
    kind, operation, *operands = formula
    if operation == "sym":
        return xp.asarray(lengths[operands[0]], np.float64), np.True_, False
    if operation == "constant":
        value = float.fromhex(operands[0])
        return one * value, np.bool_(kind is float or abs(value) <= _LARGEST_INTEGER), False
    values, exacts, doubts = zip(*(_evaluate(operand, lengths, xp, one) for operand in operands))
    value, exact = _operate(kind, operation, values, xp)
    for other in exacts:
        exact = exact & other
    doubt = functools.reduce(operator.or_, doubts)  # `False` itself where no lengths could raise one.
    if operation in _STEPS and doubt is not False:  # It must not lie so near an edge that those bits decide.
        for nudge in (1 - _MARGIN, 1 + _MARGIN):
            near = _operate(kind, operation, [values[0] * nudge, *values[1:]], xp)[0]
            clear = abs(near - value) < 0.5 * (abs(values[1]) if operation == "remainder" else 1)
            exact = exact & (clear | xp.logical_not(doubt))
    if operation == "log2":  # All agree on that of a power of two.
        fraction, exponent = xp.frexp(values[0])
        value = xp.where(fraction == 0.5, exponent - 1, value)
        doubt = doubt | (fraction != 0.5)
    elif operation == "power" and operands[1] == constant(0.5):  # And on the root of a square.
        root = xp.rint(value)
        is_square = (root * root == values[0]) & (values[0] <= _LARGEST_INTEGER)
        value = xp.where(is_square, root, value)
        doubt = doubt | ~is_square
    elif operation in _APPROXIMATE:
        doubt = True
    return value * one, exact, kind is float and operation not in ROUNDINGS and doubt


def _outcome(formula: Formula, lengths: Lengths, xp: ModuleType, one: jax.Array | float) -> Any:
    value, exact, _ = _evaluate(formula, lengths, xp, one)
    return xp.where(exact, xp.where(value == 0, ZERO, NONZERO), INEXACT)


def outcome(formula: Formula, lengths: Lengths) -> np.ndarray:
    """`INEXACT`, `ZERO` or `NONZERO`, where `lengths[i]` is symbol `i`."""
    with np.errstate(all="ignore"):
        return _outcome(formula, lengths, np, 1.0)


def value(formula: Formula, lengths: Lengths) -> np.ndarray:
    """In float64. It is Python's wherever the outcome is not `INEXACT`."""
    with np.errstate(all="ignore"):
        return _evaluate(formula, lengths, np, 1.0)[0]


def _on_device(*lengths: jax.Array, formula: Formula, dtype: np.dtype, weak_type: bool, judges: bool) -> jax.Array:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        # A factor that the compiler cannot know keeps it from fusing steps, and from dividing by a reciprocal.
        # One that is made from a boolean would not do: the product would become a select.
        one = jnp.minimum(abs(lengths[0].astype(np.float64)) + 1, 1)
        by_symbol = dict(zip(symbols_in(formula), lengths))
        value = _outcome(formula, by_symbol, jnp, one) if judges else _evaluate(formula, by_symbol, jnp, one)[0]
        return value.astype(dtype)


# One primitive, since a trace would otherwise narrow float64 to float32. Its operands are the formula's symbols.
formula_p = compat.elementwise_primitive("formula", _on_device)


def _bounds(formula: Formula, bucket: Shape, *, doubts: bool = True) -> tuple[float, float]:
    """Over all lengths from 1 up to `bucket`. They are NaN unless the formula is sure to be exact there.

    Without `doubts`, the last bits of powers and logarithms are taken to be right.
    """
    kind, operation, *operands = formula
    if operation == "sym":
        return 1.0, float(bucket[operands[0]])
    if operation == "constant":
        value = float.fromhex(operands[0])
        return value, value
    spans = [_bounds(operand, bucket, doubts=doubts) for operand in operands]
    if operation == "within" and not doubts:
        (low, high), (limit, _) = spans
        return (low, high) if -limit <= low <= high <= limit else (-limit, limit)
    has_zero = [low <= 0 <= high for low, high in spans]
    doubtful = operation in _STEPS and any(part[0] is float and part[1] in _APPROXIMATE for part in parts(formula))
    divides_by_zero = operation in ("divide", "floor_divide", "remainder") and has_zero[1]
    if (
        (doubts and doubtful)
        or divides_by_zero
        or (operation == "power" and not spans[0][0] > 0)
        or np.isnan(spans).any()
    ):
        return math.nan, math.nan
    if operation == "remainder":
        return min(0, spans[1][0]), max(0, spans[1][1])
    if operation in ("equal", "not_equal") and max(spans)[0] <= min(spans[0][1], spans[1][1]):
        return 0, 1
    corners = list(itertools.product(*spans))  # Each of the rest is monotonic in each operand, on either side of zero.
    if operation == "absolute" and has_zero[0]:
        corners.append((0,))
    values, exact = _operate(kind, operation, list(np.transpose(corners)), np)
    return (float(values.min()), float(values.max())) if exact.all() else (math.nan, math.nan)


def span(formula: Formula, bucket: Shape) -> tuple[int, int]:
    """Bounds on a formula that is `within` a limit."""
    with np.errstate(all="ignore"):
        low, high = _bounds(formula, bucket, doubts=False)
    return int(low), int(high)


@dataclasses.dataclass(frozen=True)
class Whole(sizes.Function):
    """A formula `within` a limit, as a size. Its operands stand for the formula's symbols."""

    formula: Formula

    def of(self, operands: Sequence[Size]) -> Formula:
        return _substituted(self.formula, dict(zip(symbols_in(self.formula), map(of_size, operands))))

    def apply(self, operands: Sequence[Array], xp: sizes.Math) -> Array | Length:
        if symbolic := [x for x in operands if compat.is_symbolic(x)]:
            dims = cast(Sequence[Length], operands)
            return opaque((self, *map(to_size, dims)), symbolic[0].scope)
        if xp is jnp:
            lengths = jnp.broadcast_arrays(*operands)
            return formula_p.bind(*lengths, formula=self.formula, dtype=lengths[0].dtype, weak_type=False, judges=False)
        found = value(self.formula, dict(zip(symbols_in(self.formula), operands)))
        return np.asarray(found, np.result_type(*operands))[()]

    def bounds(self, operands: Sequence[Size], bucket: Shape) -> tuple[int, int]:
        return span(self.of(operands), bucket)

    def spell(self, operands: Sequence[Size]) -> str:
        return spell(self.of(operands))


def as_size(formula: Formula) -> Size:
    return Whole(formula), *map(sizes.symbol, symbols_in(formula))


class FormulaCondition(NamedTuple):
    """The claim that a formula has one of these outcomes. It serves wherever a `Condition` does."""

    formula: Formula
    outcomes: tuple[int, ...]
    relation: str = "in"

    def holds(self, lengths: Lengths) -> np.ndarray:
        return np.isin(outcome(self.formula, lengths), self.outcomes)

    def holds_on_device(self, lengths: Array, bucket: Shape) -> jax.Array:
        used = [lengths[symbol] for symbol in symbols_in(self.formula)]
        found = formula_p.bind(*used, formula=self.formula, dtype=np.dtype(np.int32), weak_type=False, judges=True)
        return (found[..., None] == np.array(self.outcomes, np.int32)).any(axis=-1)

    def proven(self, bucket: Shape) -> bool:
        with np.errstate(all="ignore"):
            low, high = _bounds(self.formula, bucket)
        possible = {INEXACT: math.isnan(low), ZERO: low <= 0 <= high, NONZERO: bool(low or high)}
        return all(outcome in self.outcomes for outcome, may_be in possible.items() if may_be)

    def __str__(self) -> str:
        first, *others = self.outcomes
        claim = "in range" if others else ("out of range", "false", "true")[first]
        return f"{spell(self.formula)} is {claim}"


Guard: TypeAlias = Condition | FormulaCondition


def symbols_of(guard: Guard) -> set[int]:
    return sizes.symbols_in(guard.size) if isinstance(guard, Condition) else set(symbols_in(guard.formula))


def spell(formula: Formula) -> str:
    kind, operation, *operands = formula
    if operation == "sym":
        return sizes.spell(sizes.symbol(operands[0]))
    if operation == "constant":
        return str(kind(float.fromhex(operands[0])))
    if operation == "within" and operands[1] == constant(sizes.INT32_MAX):
        return spell(operands[0])
    return f"{operation}({', '.join(map(spell, operands))})"
