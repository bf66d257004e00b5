"""The two operations that a trace on pixels has of its own. They run on packed rows, and never padded."""

import math
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from raggedshard._jax import compat
from raggedshard._jax.types import Length

MARGIN = 16  # Rows before and after a pack's, which a window may read and then ignore.


class Reach(NamedTuple):
    """Along one ragged axis, tap `t` of the window at `p` reads place `p * stride + t * gap - low` of the source.

    There, each of its elements is followed by `spread - 1` holes, or else is repeated `repeats` times.
    """

    source: Length  # The axis's length in the source.
    length: Length  # Its length in the result.
    taps: int = 1
    stride: int = 1
    gap: int = 1
    low: Length = 0
    spread: int = 1
    repeats: int = 1


# Gives the input at `position`, which has several ragged axes, as pixels.
pixels_p = Primitive("pixels")

# Takes pixels and, optionally, a shift for each of its `reaches`. It gives each window's taps, with `fill` for those
# that miss the source. Or it gives what `combine` makes of them: for a comparison, the position of the tap that wins.
# With `by_tap` it adds them up, and each reads only its own entry along the first fixed axis of the source.
window_p = Primitive("window")


@window_p.def_abstract_eval
def _window_type(
    x: ShapedArray,
    *_: ShapedArray,
    reaches: tuple[Reach, ...],
    fill: ArrayLike,
    combine: Primitive | None,
    by_tap: bool = False,
) -> ShapedArray:
    taps = [math.prod(reach.taps for reach in reaches)] if combine is None else []
    fixed = [dim for dim in x.shape if not compat.is_symbolic(dim)]
    rest = fixed[1:] if by_tap else fixed
    dtype = np.dtype(np.int32) if is_comparison(combine) else x.dtype
    return ShapedArray((math.prod(reach.length for reach in reaches), *taps, *rest), dtype)


def is_comparison(combine: Primitive | None) -> bool:
    return combine in (lax.ge_p, lax.le_p)
