"""Factorisations and solves. The real matrix is the leading block of one that factorises block by block."""

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._jax.origins import is_least_squares
from raggedshard._lower.padded.extent import ragged_axes, resize_axis, select
from raggedshard._lower.padded.registry import Op, rebind, rule

FACTORISATIONS = {"cholesky", "geqrf", "lu", "qr", "svd"}
ANY_SIGNS = "any_signs"  # A parameter of our own.


def _with_identity(op: Op) -> jax.Array:
    """The first operand, a square matrix, with ones on the diagonal of its padding and zeros elsewhere there."""
    x = op.args[0]
    rows, columns = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (x.ndim - 2, x.ndim - 1))
    real = op.extent.mask(x.shape, op.dims[0])
    return x if real is None else select(real, x, lax.convert_element_type(rows == columns, x.dtype))


@rule("Linear algebra", "cholesky")
def cholesky(op: Op) -> jax.Array:
    return op.bind(_with_identity(op))


@rule("Linear algebra", "triangular_solve")
def triangular_solve(op: Op) -> jax.Array:
    return op.bind(_with_identity(op), op.filled(1, 0))


@rule("Linear algebra", "geqrf lu qr")
def elimination(op: Op) -> list[jax.Array]:
    """A row of zeros is never a pivot before a real row, and a column of zeros swaps and reflects nothing."""
    if op.params.get("pivoting") and ragged_axes(op.dims[0][-2:]):
        op.refuse("with column pivoting")
    return op.bind(op.filled(0, 0))


@rule("Linear algebra", "ormqr")
def reflect(op: Op) -> jax.Array:
    """Zeros reflect nothing. Padding may leave more Householder reflectors than rows, but the real ones come first."""
    vectors, scales, operand = op.all_filled(0)
    count = min(*vectors.shape[-2:], scales.shape[-1])
    return op.bind(resize_axis(vectors, vectors.ndim - 1, count), resize_axis(scales, scales.ndim - 1, count), operand)


@rule("Linear algebra", "lu_pivots_to_permutation")
def pivots(op: Op) -> jax.Array:
    """Each padded row is swapped with itself."""
    (x,) = op.args
    size = op.out_shape[-1]
    real = op.extent.mask(x.shape, op.dims[0])
    x = x if real is None else select(real, x, lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1))
    return op.bind(resize_axis(x, x.ndim - 1, min(size, x.shape[-1])), permutation_size=size)


def hides_signs(eqn: JaxprEqn) -> bool:
    """Whether it is a call in which each left singular vector meets its right one, so that their signs cancel."""
    return is_least_squares(eqn)


@rule("Batched only", "eigh svd")
def spectrum(op: Op) -> list[jax.Array]:
    """Padding changes the signs of the vectors. It is zeroed, since an iteration on garbage might not converge."""
    params = dict(op.params)
    signless = params.pop(ANY_SIGNS, False) or params.get("compute_uv") is False
    if ragged_axes(op.dims[0][-2:]) and not (signless and params["subset_by_index"] is None):
        op.refuse()
    return rebind(op.eqn.replace(params=params), [op.filled(0, 0)])
