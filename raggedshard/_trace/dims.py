"""From JAX's symbolic sizes to our size expressions, and back for those that JAX cannot express."""

import hashlib

from jax.export import SymbolicScope

from raggedshard._core import sizes
from raggedshard._core.sizes import Size
from raggedshard._jax import hooks, patches
from raggedshard._jax.polynomials import Factor, terms_of
from raggedshard._jax.types import Dim, Length

_ZERO = "rounded_0"
_named: dict[str, Size] = {_ZERO: 0}


def opaque(size: Size, scope: SymbolicScope | None) -> Length:
    """A symbolic size of which JAX knows nothing. It takes any one variable to be positive, so this is a difference."""
    name = "rounded_" + hashlib.sha256(repr(size).encode()).hexdigest()[:16]
    _named[name] = size
    with patches.observing(None):
        return hooks.variable(name, scope) - hooks.variable(_ZERO, scope)


def to_size(dim: Length) -> Size:
    """Translate an integer, or an expression over `hooks.symbolic_lengths`."""
    if not isinstance(dim, Dim):
        return int(dim)
    total: Size = 0
    for coefficient, factors in terms_of(dim):
        product: Size = coefficient
        found = list(map(_factor_size, factors))
        for factor in found:
            product = sizes.mul(product, factor)
        total = total if 0 in found else sizes.add(total, product)
    return total


def _factor_size(factor: Factor) -> Size:
    if factor.name in _named:
        return _named[factor.name]
    if factor.name is not None:
        return sizes.symbol(int(factor.name[1:]))
    return (factor.operation, *map(to_size, factor.operands))
