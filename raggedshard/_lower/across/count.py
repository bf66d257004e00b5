"""The number of items, as the length of what `all_gather` gives.

It is a trace's last symbol, so that one program serves all counts. A function that needs it as a plain number is traced
for each count instead.
"""

from collections.abc import Iterable

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.sizes import Shape
from raggedshard._jax.types import Length
from raggedshard._trace.dims import to_size
from raggedshard._trace.formulas import Guard, symbols_of


class NeedsCount(BaseException):
    """The function gathers, and its trace has no count. As with `Restart`, the function is not to catch it."""


class NeedsPlainCount(BaseException):
    """No trace over a symbolic count serves, for the reason given. It is no fault of any item's shape."""


def symbols_among(dims: Iterable[Length]) -> set[int]:
    return {symbol for dim in dims for symbol in sizes.symbols_in(to_size(dim))}


def counts_served(guards: Iterable[Guard], bucket: Shape, capacity: int) -> np.ndarray:
    """For each count from 0 to `capacity`, whether all the items that fit the bucket pass the guards."""
    served = np.ones(capacity + 1, bool)
    lengths = np.tile(np.arange(1.0, capacity + 1), (len(bucket) + 1, 1))
    for guard in guards:
        if not guard.proven((*bucket, capacity)):
            served[1:] &= symbols_of(guard) == {len(bucket)} and guard.holds(lengths)
    return served
