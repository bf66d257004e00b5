"""Factorisations and solves. The real matrix is the leading block of one that factorises block by block."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._jax.origins import is_eigenvalues, is_least_squares
from raggedshard._lower.padded.extent import ragged_axes, resize_axis, select
from raggedshard._lower.padded.registry import Op, rebind, rule
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.walk import is_ragged, is_ragged_fft, shape_of

_FACTORISATIONS = {"cholesky", "geqrf", "lu", "qr", "svd"}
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
    """Whether it is a call in which singular vectors or eigenvectors only meet in pairs, so that their signs cancel."""
    return is_least_squares(eqn) or is_eigenvalues(eqn)


def is_ragged_spectrum(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("eigh", "svd") and bool(ragged_axes(shape_of(eqn.invars[0])[-2:]))


def rounds_by_bucket(eqn: JaxprEqn) -> bool:
    """Whether the last bits of its result depend on the padded size."""
    return (is_ragged(eqn) and eqn.primitive.name in _FACTORISATIONS) or is_ragged_spectrum(eqn) or is_ragged_fft(eqn)


@rule("Spectra", "eigh svd")
def spectrum(op: Op) -> list[jax.Array]:
    """Padding changes the signs of the vectors. It is zeroed, since an iteration on garbage might not converge."""
    params = dict(op.params)
    signless = params.pop(ANY_SIGNS, False) or params.get("compute_uv") is False
    x = op.filled(0, 0)
    if is_ragged_spectrum(op.eqn):
        if not signless:
            raise _signs_refusal(op.name)
        if params["subset_by_index"] is not None:
            op.refuse()
        x = _beyond_spectrum(op, x) if op.name == "eigh" else x
    return rebind(op.eqn.replace(params=params), [x])


def _signs_refusal(name: str) -> UnmaskableError:
    vectors, instead = ("eigenvectors", "eigvalsh") if name == "eigh" else ("singular vectors", "svdvals")
    return UnmaskableError(
        f"the primitive '{name}' gives the {vectors} of a ragged matrix, and padding would change their signs",
        f"jnp.linalg.{instead} if the values are enough",
    )


def _beyond_spectrum(op: Op, x: jax.Array) -> jax.Array:
    """`x`, whose padding is zero, with a diagonal there that rises from above its eigenvalues, at their scale."""
    rows, columns = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (x.ndim - 2, x.ndim - 1))
    read = select(rows >= columns if op.params["lower"] else rows <= columns, jnp.abs(x), 0)
    bound = (read.sum(axis=-1, keepdims=True) + read.mT.sum(axis=-1, keepdims=True)).max(axis=-2, keepdims=True)
    rising = jnp.where(bound == 0, 1, bound) * (1.25 + rows.astype(read.dtype) / x.shape[-1])
    is_added = (rows == columns) & (rows >= op.extent.true(op.dims[0][-1]))
    return select(is_added, jnp.minimum(rising, jnp.finfo(read.dtype).max).astype(x.dtype), x)
