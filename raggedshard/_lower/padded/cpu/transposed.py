"""A transposed convolution as a CPU runs it: only real elements are multiplied, and never a hole or a border.

So an infinity on one side must not meet the zeros of padding on the other, which would make it NaN.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._core.leaves import widened
from raggedshard._lower.padded.extent import select
from raggedshard._trace.walk import dtype_of


def skips_zeros(eqn: JaxprEqn) -> bool:
    """Whether a CPU runs this convolution so. In other forms it multiplies its holes itself."""
    params = eqn.params
    dtype = dtype_of(eqn.outvars[0])
    groups = params["feature_group_count"] * params["batch_group_count"]
    if set(params["lhs_dilation"]) <= {1} or groups != 1 or not jnp.issubdtype(dtype, np.floating):
        return False
    has_unit_steps = {*params["window_strides"], *params["rhs_dilation"]} == {1}
    return dtype == np.float64 or (has_unit_steps and len(params["lhs_dilation"]) <= 2)


def of_real_elements(
    product: Callable[[jax.Array, jax.Array], jax.Array], operands: Sequence[jax.Array], real: Sequence[jax.Array]
) -> jax.Array:
    """The `product` of two operands that are zero where they are not `real`, without the terms of those zeros.

    It sums the finite terms, and counts the others. If all of those are infinities of one sign, so is the result.
    """

    def parts(x: jax.Array, real: jax.Array) -> list[jax.Array]:
        x = x.astype(widened(x.dtype))
        is_finite = lax.is_finite(x)
        sign = select(x == x, lax.sign(x), 0)
        infinite_sign = select(~is_finite, sign, 0)
        return [select(is_finite, x, 0), sign, infinite_sign, real.astype(x.dtype), (~is_finite).astype(x.dtype)]

    left, right = map(parts, operands, real)
    partners = [right[i] for i in (0, 2, 1, 4, 3)]  # Each kind of term that is not finite, from either side.
    finite, *counts = lax.map(lambda pair: product(*pair), (jnp.stack(left), jnp.stack(partners)))
    signed = counts[0] + counts[1]
    count = counts[2] + counts[3]
    return jnp.where(count == 0, finite, jnp.where(lax.abs(signed) == count, signed * np.inf, np.nan))
