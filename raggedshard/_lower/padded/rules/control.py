"""Calls and control flow, rebuilt with public `lax` functions around the interpreted bodies."""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from raggedshard._jax import compat
from raggedshard._lower.padded.extent import select
from raggedshard._lower.padded.registry import RULES, Op, rule
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, is_ragged, shape_of

_RISKY = {"while", "pure_callback", "unvmap_any", "unvmap_all", "unvmap_max", "random_gamma"}
_RISKY |= {"igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta", "eigh", "svd", "call_hi_primitive"}
_Values: TypeAlias = list[jax.Array]


def must_run_alone(jaxpr: Jaxpr | FlatTrace) -> bool:
    """Whether running it on garbage could hang, raise or be noticed."""
    return any(eqn.effects or eqn.primitive.name in _RISKY for eqn in equations(jaxpr))


def _typed(values: Sequence[jax.Array]) -> _Values:
    """Arrays without weak types, so that both sides of a branch or a loop agree."""
    return [jnp.asarray(value, getattr(value, "dtype", None)) for value in values]


def _nested(op: Op, jaxpr: Jaxpr, *args: jax.Array) -> _Values:
    return _typed(op.run(jaxpr, args, op.extent.nested()))


def body_of(params: Mapping[str, Jaxpr]) -> Jaxpr:
    return next(params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in params)


@rule("Calls", "composite")  # A kernel that the compiler chose by the name would read the padding.
@rule("Calls", "jit closed_call eval_jaxpr custom_jvp_call custom_vjp_call custom_vmap_call", always=True)
def call(op: Op) -> _Values:
    """Derivatives are taken before masking, so by now a custom rule has done its work."""
    if is_tagged_call(op.eqn):
        return jax.jit(functools.partial(_nested, op, body_of(op.params)))(*op.args)
    return op.run(body_of(op.params), op.args, op.extent)


def is_call(eqn: JaxprEqn) -> bool:
    """Whether the equation stands for its body."""
    found = RULES.get(eqn.primitive.name)
    return found is not None and found.apply is call and (found.always or is_ragged(eqn))


def is_tagged_call(eqn: JaxprEqn) -> bool:
    """Some XLA metadata, such as `inlineable`, means something only on a call."""
    return eqn.primitive.name == "jit" and bool(eqn.ctx.xla_metadata)


@rule("Calls", "compute_on xla_metadata_call", always=True)
def annotated_call(op: Op) -> _Values:
    """The call is kept, around the masked body. That may close over nothing, so the lengths are operands too."""

    def body(lengths: Sequence[jax.Array], args: Sequence[jax.Array]) -> _Values:
        return _typed(op.run(op.params["jaxpr"], args, op.extent.nested(lengths)))

    lengths, args = _typed(op.extent.lengths), _typed(op.args)
    return op.bind(*lengths, *args, jaxpr=jax.make_jaxpr(body)(lengths, args))


@rule("Calls", "remat2", always=True)
def remat(op: Op) -> _Values:
    # The barrier keeps the compiler from reusing the forward pass, which would defeat the checkpoint.
    args = lax.optimization_barrier(op.args) if op.params["differentiated"] and op.params["prevent_cse"] else op.args
    return op.run(op.params["jaxpr"], args, op.extent)


@rule("Calls", "custom_linear_solve")
def linear_solve(op: Op) -> _Values:
    counts = op.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    args = [*op.args[start : start + counts.solve], *op.args[sum(counts) :]]
    return op.run(op.params["jaxprs"].solve, args, op.extent)


@rule("Control flow", "cond", always=True)
def cond(op: Op) -> _Values:
    index, *args = op.args
    branches = [functools.partial(_nested, op, branch) for branch in op.params["branches"]]
    platforms = op.params.get("branches_platforms")
    if platforms is not None:
        named = {name: branch for names, branch in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(*args, **named)
    return lax.switch(index, branches, *args)


@rule("Control flow", "while", always=True)
def while_(op: Op) -> _Values:
    test, body = op.params["cond_jaxpr"], op.params["body_jaxpr"]
    middle = op.params["cond_nconsts"]
    end = middle + op.params["body_nconsts"]
    dims = shape_of(compat.open_jaxpr(test)[0].outvars[0])  # Under the function's own `vmap`, the test has axes.

    def running(carry: _Values) -> jax.Array:
        extent = op.extent.nested()
        (going,) = op.run(test, [*op.args[:middle], *carry], extent)
        return extent.fill(going, dims, False)

    def step(carry: _Values) -> _Values:
        new = _nested(op, body, *op.args[middle:end], *carry)
        if not dims:
            return new
        going = running(carry)
        return [select(lax.broadcast_in_dim(going, a.shape, range(len(dims))), a, b) for a, b in zip(new, carry)]

    return lax.while_loop(lambda carry: jnp.any(running(carry)), step, _typed(op.args[end:]))


@rule("Control flow", "scan", always=True)
def scan(op: Op) -> _Values:
    """Padded steps leave the carry alone. In reverse they simply come first."""
    body = op.params["jaxpr"]
    length = op.params["length"]
    shared, carried = compat.scan_arity(op.params)
    consts, carry, xs = op.args[:shared], op.args[shared : shared + carried], op.args[shared + carried :]
    steps = op.extent.padded(length)
    true_steps = op.extent.true(length)

    def real_step(carry: _Values, x: _Values) -> tuple[_Values, _Values]:
        results = _nested(op, body, *consts, *carry, *x)
        return results[:carried], results[carried:]

    def idle_step(carry: _Values, _: _Values) -> tuple[_Values, _Values]:
        return carry, [jnp.zeros(op.extent.shape(shape_of(y)[1:]), dtype_of(y)) for y in op.eqn.outvars[carried:]]

    def any_step(carry: _Values, indexed: tuple[jax.Array, _Values]) -> tuple[_Values, _Values]:
        step, x = indexed
        real = step < true_steps
        if must_run_alone(body):
            return lax.cond(real, real_step, idle_step, carry, x)
        new, y = real_step(carry, x)
        return [lax.select(real, a, b) for a, b in zip(new, carry)], y

    unroll = op.params["unroll"]
    options = {"reverse": op.params["reverse"], "unroll": 1 if compat.is_symbolic(unroll) else unroll}
    if compat.is_symbolic(length):
        carry, ys = lax.scan(any_step, _typed(carry), (lax.iota(np.int32, steps), xs), **options)
    else:
        carry, ys = lax.scan(real_step, _typed(carry), xs, length=steps, **options)
    return [*carry, *ys]


@rule("Equinox errors", "unvmap_any unvmap_all unvmap_max")
def unvmap(op: Op) -> jax.Array:
    identity = {"any": False, "all": True, "max": np.iinfo(np.int32).min}[op.name.removeprefix("unvmap_")]
    return op.bind(op.filled(0, identity))


@rule("Equinox errors", "pure_callback")
def error_callback(op: Op) -> _Values:
    """The callback of `eqx.error_if` only raises. jax.Array other would see the padding."""
    if not compat.is_equinox_error(op.params["callback"]):
        op.refuse()
    avals = tuple(aval.update(shape=op.extent.shape(aval.shape)) for aval in op.params["result_avals"])
    return op.bind(*op.args, result_avals=avals)
