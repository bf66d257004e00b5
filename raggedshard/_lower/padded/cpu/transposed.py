"""A transposed or a float64 convolution as a CPU runs it: it multiplies real elements, and no hole or border.

So an infinity on one side must not meet the zeros of padding on the other, which would make it NaN.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._core.leaves import widened
from raggedshard._jax import compat
from raggedshard._lower.padded.extent import select
from raggedshard._trace.walk import dtype_of, shape_of

_FEW_CHANNELS = 16


def skips_zeros(eqn: JaxprEqn) -> bool:
    """Whether a CPU runs this convolution so. In other forms it multiplies its holes and its border itself."""
    params = eqn.params
    dtype = dtype_of(eqn.outvars[0])
    has_holes = not set(params["lhs_dilation"]) <= {1}
    if dtype == np.float64:
        has_border = any(compat.is_symbolic(width) or width > 0 for widths in params["padding"] for width in widths)
        return has_holes or (has_border and not _goes_to_library(eqn))
    groups = params["feature_group_count"] * params["batch_group_count"]
    if not has_holes or groups != 1 or not jnp.issubdtype(dtype, np.floating):
        return False
    has_unit_steps = {*params["window_strides"], *params["rhs_dilation"]} == {1}
    return has_unit_steps and len(params["lhs_dilation"]) <= 2


def _goes_to_library(eqn: JaxprEqn) -> bool:
    """Whether YNNPACK takes a float64 convolution: a wide one of two axes, whose result is no larger than its image."""
    x_spec, _, out_spec = eqn.params["dimension_numbers"]
    x_dims = shape_of(eqn.invars[0])
    out_dims = shape_of(eqn.outvars[0])
    is_wide = any(compat.is_symbolic(dim) or dim > _FEW_CHANNELS for dim in (x_dims[x_spec[1]], out_dims[out_spec[1]]))
    growths = [out_dims[new] - x_dims[old] for old, new in zip(x_spec[2:], out_spec[2:])]
    grows = any(not compat.is_symbolic(growth) and growth > 0 for growth in growths)
    return len(growths) == 2 and is_wide and not grows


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
