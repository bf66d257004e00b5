"""What can be known of a value without any data: that it is a constant, or follows from positions alone.

That is enough to tell a causal mask or a window, however it was written.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from raggedshard._lower.packed.attention.views import moved_axes
from raggedshard._trace.walk import dtype_of

_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **_COMPARISONS,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "sqrt": np.sqrt,
    "log": np.log,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "convert_element_type": np.asarray,
    "stop_gradient": np.asarray,
}
_FARTHEST = 2**30  # With a larger offset, a position could wrap.


class Constant(NamedTuple):
    value: np.ndarray  # A scalar, which all elements have.


class Linear(NamedTuple):
    """The offset, plus the position along each of some axes times its factor."""

    factors: dict[int, int]
    offset: int
    is_absolute: bool = False


class Banded(NamedTuple):
    """A function of the position along the second of two `axes` less that along the first."""

    axes: tuple[int, int]
    at: Callable[[np.ndarray], np.ndarray]
    steps: frozenset[int]  # The distances at or beside which its value may change.

    def towards(self, axes: tuple[int, int]) -> "Banded":
        """With its axes in that order."""
        if axes == self.axes:
            return self
        return Banded(axes, lambda distance: self.at(-distance), frozenset(-step for step in self.steps))

    @property
    def distances(self) -> np.ndarray:
        """Sorted, and enough to show every change of its value."""
        return np.unique([step + shift for step in (0, *self.steps) for shift in (-1, 0, 1)])


Known: TypeAlias = Constant | Linear | Banded


def follow(eqn: JaxprEqn, operands: Sequence[Known]) -> Known | None:
    """What is known of the equation's one result."""
    name = eqn.primitive.name
    dtype = dtype_of(eqn.outvars[0])
    if name == "iota":
        return Linear({int(eqn.params["dimension"]): 1}, 0) if _holds_positions(dtype) else None
    axes = moved_axes(eqn)
    if axes is not None:
        return _moved(operands[0], axes)
    if any(isinstance(one, Linear) for one in operands):
        return _compared(name, *operands) if name in _COMPARISONS else _arithmetic(name, operands, dtype)
    if name not in _ELEMENTWISE or (name == "div" and not jnp.issubdtype(dtype, np.floating)):
        return None
    return _elementwise(_ELEMENTWISE[name], operands, dtype)


def _holds_positions(dtype: np.dtype) -> bool:
    return dtype in (np.int32, np.int64)


def _moved(known: Known, axes: dict[int, int]) -> Known | None:
    if isinstance(known, Linear):  # Along an axis of length one, the position is zero.
        return known._replace(factors={axes[axis]: factor for axis, factor in known.factors.items() if axis in axes})
    if isinstance(known, Banded):
        first, second = known.axes
        return known._replace(axes=(axes[first], axes[second])) if first in axes and second in axes else None
    return known


def _as_linear(known: Known) -> Linear | None:
    if isinstance(known, Constant):
        return Linear({}, int(known.value))
    return known if isinstance(known, Linear) and not known.is_absolute else None


def _combination(terms: Sequence[Known], weights: Sequence[int]) -> Linear | None:
    factors: dict[int, int] = {}
    offset = 0
    for term, weight in zip(map(_as_linear, terms), weights, strict=True):
        if term is None:
            return None
        factors |= {axis: factors.get(axis, 0) + weight * factor for axis, factor in term.factors.items()}
        offset += weight * term.offset
    factors = {axis: factor for axis, factor in factors.items() if factor}
    is_safe = abs(offset) < _FARTHEST and all(abs(factor) == 1 for factor in factors.values())
    return Linear(factors, offset) if is_safe else None


def _arithmetic(name: str, operands: Sequence[Known], dtype: np.dtype) -> Linear | None:
    weights = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,), "abs": (1,)}.get(name)
    constants = [one for one in operands if isinstance(one, Constant)]
    if name == "mul" and constants:
        operands = [one for one in operands if not isinstance(one, Constant)]
        weights = (int(constants[0].value),)
    if weights is None or not _holds_positions(dtype):
        return None
    found = _combination(operands, weights)
    return None if found is None else found._replace(is_absolute=name == "abs")


def _compared(name: str, left: Known, right: Known) -> Banded | None:
    compare = _COMPARISONS[name]
    if isinstance(right, Linear) and right.is_absolute:
        left, right = right, left
        compare = lambda x, y: _COMPARISONS[name](y, x)  # noqa: E731
    if isinstance(left, Linear) and left.is_absolute and isinstance(right, Constant):
        line = left
        bound = int(right.value)
    else:
        line = _combination([left, right], (1, -1))
        bound = 0
    if line is None or sorted(line.factors.values()) != [-1, 1]:
        return None
    first, second = sorted(line.factors, key=line.factors.__getitem__)
    shaped = np.abs if line.is_absolute else np.asarray
    steps = frozenset({bound - line.offset, -bound - line.offset})
    return Banded((first, second), lambda distance: compare(shaped(distance + line.offset), bound), steps)


def _elementwise(apply: Callable[..., np.ndarray], operands: Sequence[Known], dtype: np.dtype) -> Known | None:
    bands = [one for one in operands if isinstance(one, Banded)]
    if len({frozenset(band.axes) for band in bands}) > 1:
        return None
    aligned = [one.towards(bands[0].axes) if isinstance(one, Banded) else one for one in operands]

    def at(distance: np.ndarray) -> np.ndarray:
        values = [one.at(distance) if isinstance(one, Banded) else one[0] for one in aligned]
        with np.errstate(all="ignore"):
            return np.asarray(apply(*values)).astype(dtype)

    if not bands:
        return Constant(at(np.zeros(())))
    steps = functools.reduce(frozenset.union, (one.steps for one in aligned if isinstance(one, Banded)))
    return Banded(bands[0].axes, at, steps)
