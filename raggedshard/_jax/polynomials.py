"""JAX's symbolic sizes, as the polynomials that they are inside."""

import math
from collections.abc import Iterator
from contextvars import Context
from typing import NamedTuple

from jax import core

from raggedshard._jax.compat import is_symbolic
from raggedshard._jax.types import Dim, Length


class SymbolicMath:
    """What `sizes.evaluate` needs of NumPy, for symbolic sizes."""

    maximum = staticmethod(core.max_dim)
    minimum = staticmethod(core.min_dim)


class Factor(NamedTuple):
    """A symbol by its name, or else an operation on two sizes."""

    name: str | None
    operation: str
    operands: tuple[Length, ...]


def terms_of(dim: Dim) -> Iterator[tuple[int, list[Factor]]]:
    """A symbolic size as a sum: each term's coefficient and factors."""
    for term, coefficient in dim._sorted_terms:
        factors = []
        for factor, exponent in term._factors:
            operands = factor.operands
            if factor.operation == "floordiv":  # In a new context, no trace hears this arithmetic.
                operands = Context().run(_cancelled, *operands)
            factors += [Factor(factor.var, factor.operation or "", operands)] * exponent
        yield int(coefficient), factors


def _cancelled(numerator: Length, denominator: Length) -> tuple[Length, Length]:
    """`reshape(-1, 2, m)` gives `n*m // (2*m)`, whose bounds over a large bucket would grow with `m`."""
    if is_symbolic(denominator) and not denominator._is_constant:
        multiple = math.gcd(*(coefficient for _, coefficient in denominator._sorted_terms))
        quotient, remainder = divmod(numerator, denominator // multiple)
        if not is_symbolic(remainder) and remainder == 0:
            return quotient, multiple
    return numerator, denominator
