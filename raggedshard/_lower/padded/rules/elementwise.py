"""Operations in which no element reads another, so that padding stays where it is."""

from collections.abc import Hashable, Iterable

import jax
from jax import lax
from jax.core import AbstractValue

from raggedshard._jax.compat import aval_of
from raggedshard._lower.padded.registry import Op, Results, rule
from raggedshard._trace.walk import dtype_of


@rule(
    "Elementwise",
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd formula ge gt imag integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mul name ne neg nextafter not one_minus_square
    optimization_barrier or polygamma polynomial population_count pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh
    tanpi xla_metadata_value xor zeta bitcast_convert_type""",
)
def unchanged(op: Op) -> Results:
    return op.bind(*op.args)


@rule("Elementwise", "igamma igammac igamma_grad_a regularized_incomplete_beta")
def iterative(op: Op) -> jax.Array:
    """These loop until every element has converged, which padding might never do."""
    return op.bind(*op.all_filled(1))


def is_offloaded(aval: AbstractValue) -> bool:
    """Whether a value lies in the host's memory."""
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


@rule("Elementwise", "device_put", always=True)
def transfer(op: Op) -> list[jax.Array]:
    """The kind of memory is kept. The choice of device is ours."""
    return [
        jax.device_put(x, aval_of(out).memory_space) if is_offloaded(var.aval) != is_offloaded(out.aval) else x
        for x, var, out in zip(op.args, op.eqn.invars, op.eqn.outvars)
    ]


@rule("Elementwise", "reshard nonbatchable", always=True)
def identity(op: Op) -> list[jax.Array]:
    return op.args


@rule("Elementwise", "sharding_constraint", always=True)
def constraint(op: Op) -> jax.Array:
    return constrain(op.args[0], getattr(op.params["sharding"], "spec", ()))


def constrain(x: jax.Array, spec: Iterable[Hashable]) -> jax.Array:
    """Keep what a constraint says of the axes that are left to the compiler."""
    free = jax.sharding.get_abstract_mesh().auto_axes
    kept = [entry if entry in free else jax.sharding.PartitionSpec.UNCONSTRAINED for entry in spec]
    if not any(entry in free for entry in spec):
        return x
    return lax.with_sharding_constraint(x, jax.sharding.PartitionSpec(*kept))


@rule("Sizes", "dim_as_value")
def size_as_value(op: Op) -> jax.Array:
    return lax.convert_element_type(op.extent.number(op.params["dim"]), dtype_of(op.eqn.outvars[0]))
