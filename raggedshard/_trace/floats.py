"""Floats that Python makes from sizes, such as `0.6 * n`.

The loop computes them in float64 and a trace in float32. That is mere rounding, until one is
compared or rounded to an integer: `0.6 * 25` is 15 in one and just above 15 in the other.
"""

import math
from typing import Any

from jax.ad_checkpoint import checkpoint_name

EXACT, ROUNDED = "exact float of a size", "rounded float of a size"


def marked(value: Any, operation: str, other: Any) -> Any:
    """Tag the result of Python's `operation` on a size and `other`. Halving, say, rounds nothing."""
    scales = operation in ("mul", "rmul", "truediv") and isinstance(other, (int, float))
    return checkpoint_name(value, EXACT if scales and abs(math.frexp(other)[0]) == 0.5 else ROUNDED)
