"""From JAX's symbolic sizes to our size expressions."""

from raggedshard._core import sizes
from raggedshard._core.sizes import Size
from raggedshard._jax import compat
from raggedshard._jax.types import Dim, Length


def to_size(dim: Length) -> Size:
    """Translate an integer, or an expression over `hooks.symbolic_lengths`."""
    if not isinstance(dim, Dim):
        return int(dim)
    total: Size = 0
    for coefficient, factors in compat.terms_of(dim):
        product: Size = coefficient
        for factor in factors:
            product = sizes.mul(product, _factor_size(factor))
        total = sizes.add(total, product)
    return total


def _factor_size(factor: compat.Factor) -> Size:
    if factor.name is not None:
        return sizes.symbol(int(factor.name[1:]))
    return (factor.operation, *map(to_size, factor.operands))
