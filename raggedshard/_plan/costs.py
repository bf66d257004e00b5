"""The work that an item takes, as a function of its ragged lengths."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.errors import RaggedError
from raggedshard._plan.signature import Signature, sorted_rows, split_dims

CostFunction: TypeAlias = Callable[[Any], float]  # The user's, of an item's shapes.


class Cost(NamedTuple):
    """`of` maps rows of lengths to work. Only counted costs have a unit, arithmetic operations."""

    of: Callable[[np.ndarray], np.ndarray]
    backend: Backend | None = None  # If it is counted, where the function runs,
    operations: int = 0  # and how many there are to compile.

    @property
    def compile_price(self) -> float | None:
        """The work that could be done while one bucket compiles."""
        return self.backend.compile_price(self.operations) if self.backend else None

    @property
    def step_price(self) -> float:
        """The work that could be done while one step is launched."""
        return self.backend.step_price(self.operations) if self.backend else 0


def element_count(signature: Signature, lengths: np.ndarray) -> np.ndarray:
    columns = sizes.tabulate(signature.dims, lengths).T.astype(np.float64)
    total = np.zeros(len(lengths))
    for shape in split_dims(list(columns), signature.ranks):
        total += math.prod(shape)
    return total


def ask_cost(cost: CostFunction, shape: object, owner: str) -> float:
    try:
        value = cost(shape)
    except Exception as error:
        error.add_note(f"raggedshard: raised for the cost of {owner}, of shape {shape}. cost is asked of buckets too.")
        raise
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise RaggedError(
            f"The cost of {owner}, of shape {shape}, is {value!r}. "
            "Make cost return a finite number that is not negative."
        )
    return float(value)


def given_cost(
    cost: CostFunction, signature: Signature, lengths: np.ndarray, index: np.ndarray | None = None
) -> np.ndarray:
    """The user's `cost` of each row, asked once per distinct shape. `index` names the items in errors."""
    order, starts = sorted_rows(lengths)
    firsts = order[starts]
    asked = np.empty(len(starts))
    result = np.empty(len(lengths))
    shapes = sizes.tabulate(signature.dims, lengths[firsts]).tolist()
    for number in np.argsort(firsts).tolist():
        owner = "a bucket" if index is None else f"item {index[firsts[number]]}"
        asked[number] = ask_cost(cost, signature.shapes(shapes[number]), owner)
    result[order] = asked.repeat(np.diff(starts, append=len(lengths)))
    return result


def plain_cost(cost: CostFunction | None, signature: Signature) -> Cost:
    """The user's cost, or else the number of elements."""
    if cost is None:
        return Cost(lambda lengths: element_count(signature, lengths))
    return Cost(lambda lengths: given_cost(cost, signature, lengths))
