"""Size expressions: how the length of an axis follows from an item's ragged lengths.

A size is an `int`, `("sym", i)` for the item's `i`-th ragged length, `(operation, left, right)`, or
`(function, *operands)` with a `Function`.
The same expression is evaluated on the host, on traced lengths and over a whole bucket.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._jax.polynomials import SymbolicMath
from raggedshard._jax.types import Array, Length

Expression: TypeAlias = tuple[Any, ...]
Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[int, ...]
Math: TypeAlias = ModuleType | type[SymbolicMath]  # The module is `numpy` or `jax.numpy`.
Relation: TypeAlias = Literal["==", "!=", ">=", "<"]

INT32_MAX = 2**31 - 1
_MOST_ENUMERATED = 2**18


class Function(abc.ABC):
    """An operation on sizes that is no arithmetic on integers, such as Python's `round(0.3 * n)`. It is hashable."""

    @abc.abstractmethod
    def apply(self, operands: Sequence[Array], xp: Math) -> Array | Length: ...

    @abc.abstractmethod
    def bounds(self, operands: Sequence[Size], bucket: Shape) -> tuple[int, int]: ...

    @abc.abstractmethod
    def spell(self, operands: Sequence[Size]) -> str: ...


def symbol(index: int) -> Size:
    return ("sym", index)


def add(left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    if right == 0:
        return left
    return right if left == 0 else ("add", left, right)


def mul(left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    if right == 1:
        return left
    return right if left == 1 else ("mul", left, right)


def sub(left: Size, right: Size) -> Size:
    return add(left, mul(-1, right))


def evaluate(size: Size, lengths: Any, xp: Math = np) -> Any:
    """The value of `size`, where `lengths[i]` is symbol `i`."""
    if isinstance(size, int):
        return size
    if size[0] == "sym":
        return lengths[size[1]]
    return _operate(size[0], [evaluate(operand, lengths, xp) for operand in size[1:]], xp)


def evaluator(lengths: Any, xp: Math = np) -> Callable[[Size], Any]:
    """`evaluate` for many sizes, whose common parts are computed once."""
    known = {}

    def value(size: Size) -> Any:
        if isinstance(size, int) or size[0] == "sym":
            return evaluate(size, lengths)
        if size not in known:
            known[size] = _operate(size[0], list(map(value, size[1:])), xp)
        return known[size]

    return value


def _operate(operation: str | Function, operands: Sequence[Any], xp: Math) -> Any:
    if not isinstance(operation, str):
        return operation.apply(operands, xp)
    left, right = operands
    match operation:
        case "add":
            return left + right
        case "mul":
            return left * right
        case "max":
            return xp.maximum(left, right)
        case "min":
            return xp.minimum(left, right)
    right = right + (right == 0)  # Only lengths that fail a guard can divide by zero.
    return left // right if operation == "floordiv" else left % right


def substitute(size: Size, symbols: dict[int, Size]) -> Size:
    """`size`, with an expression in the place of each symbol."""
    if isinstance(size, int):
        return size
    if size[0] == "sym":
        return symbols[size[1]]
    found = size[0], *(substitute(operand, symbols) for operand in size[1:])
    return found if symbols_in(found) else int(evaluate(found, ()))


def tabulate(sizes: Sequence[Size], lengths: np.ndarray) -> np.ndarray:
    """One column per size, for `lengths` with one row per item."""
    table = np.empty((len(lengths), len(sizes)), np.int64)
    for column, size in enumerate(sizes):
        table[:, column] = evaluate(size, lengths.T)
    return table


def parts(size: Size) -> Iterator[Expression]:
    """Every subexpression that is not a constant."""
    if not isinstance(size, int):
        yield size
        if size[0] != "sym":
            for operand in size[1:]:
                yield from parts(operand)


def symbols_in(size: Size) -> set[int]:
    return {part[1] for part in parts(size) if part[0] == "sym"}


def affine(size: Size) -> tuple[int, int, int] | None:
    """`(i, factor, offset)` if `size` is `factor * symbol(i) + offset` with a positive factor."""
    used = symbols_in(size)
    if len(used) != 1:
        return None
    for part in parts(size):
        if part[0] not in ("sym", "add", "mul"):
            return None
        if part[0] == "mul" and symbols_in(part[1]) and symbols_in(part[2]):
            return None
    (index,) = used
    offset = evaluate(size, {index: 0})
    factor = evaluate(size, {index: 1}) - offset
    return (index, factor, offset) if factor > 0 else None


@functools.lru_cache(maxsize=2**15)
def bounds(size: Size, bucket: Shape) -> tuple[int, int]:
    """Bounds on `size` over all lengths from 1 up to `bucket`.

    The value at the bucket is not enough, since `mod` and differences are not monotonic. Small
    domains are enumerated, which is exact; larger ones use interval arithmetic, which is safe.
    """
    if isinstance(size, int):
        return size, size
    if size[0] == "sym":
        return 1, bucket[size[1]]
    used = sorted(symbols_in(size))
    if math.prod(bucket[i] for i in used) <= _MOST_ENUMERATED:
        grid = np.ix_(*(np.arange(1.0, bucket[i] + 1) for i in used))  # Floats cannot wrap.
        values = evaluate(size, dict(zip(used, grid)))
        return int(np.min(values)), int(np.max(values))
    if isinstance(size[0], Function):
        return size[0].bounds(size[1:], bucket)
    low, high = bounds(size[1], bucket)
    least, most = bounds(size[2], bucket)
    match size[0]:
        case "add":
            return low + least, high + most
        case "max":
            return max(low, least), max(high, most)
        case "min":
            return min(low, least), min(high, most)
        case "mod":
            return min(0, least + 1), max(0, most - 1)
        case "mul":
            corners = [a * b for a in (low, high) for b in (least, most)]
        case _:
            divisors = {least, most, -1, 1} if least <= 0 <= most else {least, most}
            corners = [a // (b or 1) for a in (low, high) for b in divisors if least <= b <= most]
            corners += [low, high] if least <= 0 <= most else []
    return min(corners), max(corners)


def padded(size: Size, bucket: Shape) -> int:
    """The length that an axis of this size has in a bucket."""
    return size if isinstance(size, int) else max(1, bounds(size, bucket)[1])


def power_of_two_below(value: float) -> int:
    return 1 << (max(1, int(value)).bit_length() - 1)


def spell(size: Size) -> str:
    """`size` in the spelling of `jax.export`."""
    if isinstance(size, int):
        return str(size)
    if size[0] == "sym":
        return "nmkpqr"[size[1]] if size[1] < 6 else f"n{size[1]}"
    if isinstance(size[0], Function):
        return size[0].spell(size[1:])
    left, right = spell(size[1]), spell(size[2])
    if size[0] == "add":
        return f"{left} + {right}".replace("+ -", "- ")
    if size[0] == "mul":
        factors = (f"({spell(s)})" if isinstance(s, tuple) and s[0] == "add" else spell(s) for s in size[1:])
        return "*".join(factors).replace("-1*", "-")
    return f"{size[0]}({left}, {right})"


class Condition(NamedTuple):
    """The claim that `size` stands in `relation` to zero."""

    size: Size
    relation: Relation

    def holds(self, lengths: Any, xp: Math = np) -> Any:
        value = evaluate(self.size, lengths, xp)
        if self.relation in ("==", "!="):
            return value == 0 if self.relation == "==" else value != 0
        return value >= 0 if self.relation == ">=" else value < 0

    def holds_on_device(self, lengths: Array, bucket: Shape) -> jax.Array:
        """For int32 lengths that fit the bucket."""
        wide = any(max(map(abs, bounds(part, bucket))) > INT32_MAX for part in parts(self.size))
        return self.holds(lengths.astype(np.float32) if wide else lengths, jnp)

    def proven(self, bucket: Shape) -> bool:
        """Whether it holds for everything that fits the bucket."""
        low, high = bounds(self.size, bucket)
        return {"==": low == high == 0, "!=": low > 0 or high < 0, ">=": low >= 0, "<": high < 0}[self.relation]

    def __str__(self) -> str:
        return f"{spell(self.size)} {self.relation} 0"


def all_hold(conditions: Sequence[Condition], lengths: np.ndarray) -> np.ndarray:
    """For each row of `lengths`, whether it meets every condition."""
    passed = np.ones(len(lengths), bool)
    columns = lengths.T.astype(np.float64)
    for condition in conditions:
        passed &= condition.holds(columns)
    return passed


def always_hold(conditions: Sequence[Condition], lengths: np.ndarray) -> bool:
    """Whether every row of `lengths` meets every condition. Most hold for any lengths as short as these."""
    if not conditions:
        return True
    bucket = tuple(1 << int(top).bit_length() for top in np.maximum.reduce(lengths).tolist())
    return all(condition.proven(bucket) or all_hold([condition], lengths).all() for condition in conditions)


def rounded_up(lengths: np.ndarray, multiples: Sequence[int]) -> np.ndarray:
    """Each to the first of `multiples` that adds at most a third, or else to the last or a smaller power of two."""
    if not multiples:
        return lengths
    *coarse, fine = multiples
    found = np.minimum(-(-lengths // fine) * fine, 2 ** np.ceil(np.log2(np.maximum(lengths, 1))).astype(np.int64))
    for multiple in reversed(coarse):
        larger = -(-lengths // multiple) * multiple
        found = np.where(3 * larger <= 4 * lengths, larger, found)
    return np.where(found <= INT32_MAX, found, lengths)
