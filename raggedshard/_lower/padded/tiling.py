"""Whether items can run side by side under `vmap`, with filler among them."""

import functools
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._core.leaves import is_key
from raggedshard._jax import compat
from raggedshard._lower.padded.registry import RULES, rebind
from raggedshard._lower.padded.rules.control import is_call, must_run_alone
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, inner_jaxprs, is_ragged

# `vmap` changes the first two's bits. The rest iterate or call foreign code, which filler could hang or crash.
_UNTRUSTED = {"rng_bit_generator", "rng_uniform", "eig", "schur", "ffi_call", "call_exported", "custom_partitioning"}
# These have masking rules, but `vmap` takes few forms of them, or none.
_SELDOM_MAPPED = {"composite", "ragged_dot_general"}
_LAPACK = {"cholesky", "lu", "qr", "geqrf", "householder_product", "triangular_solve", "eigh", "svd", "hessenberg"}
_LAPACK |= {"geqp3", "ormqr", "tridiagonal", "tridiagonal_solve"}


def calls_lapack(jaxpr: Jaxpr | FlatTrace) -> bool:
    return any(eqn.primitive.name in _LAPACK for eqn in equations(jaxpr))


def runs_alone(jaxpr: Jaxpr | FlatTrace) -> bool:
    """Whether items must run one at a time, with no filler beside them."""
    return must_run_alone(jaxpr) or any(map(_is_awkward, equations(jaxpr)))


def _is_awkward(eqn: JaxprEqn) -> bool:
    """Whether `vmap` might refuse this equation, or change its answer."""
    name = eqn.primitive.name
    if name.startswith("random_"):
        dtypes = filter(is_key, map(dtype_of, (*eqn.invars, *eqn.outvars)))
        return name not in RULES or any("fry" not in str(dtype) for dtype in dtypes)
    if is_call(eqn) or (name in RULES and name not in _SELDOM_MAPPED):
        return False
    # Only the masking rules step around a user's own rule for `vmap`.
    inner = {one.primitive.name for body in inner_jaxprs(eqn.params) for one in equations(body)}
    return name in _UNTRUSTED or "custom_vmap_call" in inner or is_ragged(eqn) or not _maps(eqn)


def _maps(eqn: JaxprEqn) -> bool:
    """Whether `vmap` takes it, with all operands mapped and with each alone."""
    operands = range(len(eqn.invars))

    def over(mapped: Sequence[int], *args: jax.Array) -> object:
        given = [jax.lax.broadcast(x, (2,)) if i in mapped else x for i, x in enumerate(args)]
        in_axes = [0 if i in mapped else None for i in operands]
        return jax.vmap(lambda xs: rebind(eqn, xs), (in_axes,))(given)

    try:
        types = [compat.struct_of(var.aval) for var in eqn.invars]
        for mapped in [operands, *zip(operands)] if types else ():
            jax.eval_shape(functools.partial(over, mapped), *types)
    except Exception:
        return False
    return True
