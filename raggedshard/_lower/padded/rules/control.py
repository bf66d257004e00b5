"""Calls and control flow, rebuilt with public `lax` functions around the interpreted bodies."""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from raggedshard._core.leaves import is_inexact
from raggedshard._jax import compat
from raggedshard._lower.padded import zeros
from raggedshard._lower.padded.extent import Extent, ragged_axes, select
from raggedshard._lower.padded.registry import RULES, Op, rule
from raggedshard._trace.walk import dtype_of, equations, is_ragged, shape_of

Operand = TypeVar("Operand")
_Values: TypeAlias = list[jax.Array]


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
    return op.run(*solver_of(op.eqn, op.args), op.extent)


def solver_of(eqn: JaxprEqn, operands: Sequence[Operand]) -> tuple[Jaxpr, list[Operand]]:
    """The part of a `custom_linear_solve` that runs, and its operands. The rest is there for derivatives."""
    counts = eqn.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    return eqn.params["jaxprs"].solve, [*operands[start : start + counts.solve], *operands[sum(counts) :]]


@rule("Control flow", "cond", always=True)
def cond(op: Op) -> _Values:
    index, *args = op.args
    branches = [functools.partial(_nested, op, branch) for branch in op.params["branches"]]
    platforms = op.params.get("branches_platforms")
    if platforms is not None:
        named = {name: branch for names, branch in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(*args, **named)
    return lax.switch(index, branches, *args)


class _Body:
    """A loop's body, whose products need not mask a constant or a cache at every step: their padding stays zero."""

    def __init__(self, op: Op, body: Jaxpr, consts: _Values, firsts: _Values) -> None:
        self._op = op
        self._body = body
        jaxpr, _ = compat.open_jaxpr(body)
        has_products = any(eqn.primitive.name == "dot_general" and is_ragged(eqn) for eqn in equations(jaxpr))
        written = {var for eqn in jaxpr.eqns if zeros.is_update(eqn) or is_call(eqn) for var in eqn.outvars}
        steady = [*[True] * len(consts), *(isinstance(end, Var) and end in written for end in jaxpr.outvars)]
        self._zeroed = {
            position: shape_of(var)
            for position, (var, is_steady) in enumerate(zip(jaxpr.invars[: len(consts) + len(firsts)], steady))
            if has_products and is_steady and is_inexact(dtype_of(var)) and ragged_axes(shape_of(var))
        }
        given = self._with_zeros(op.extent, [*consts, *firsts], 0)
        self._consts = given[: len(consts)]
        self.firsts = _typed(given[len(consts) :])

    def _with_zeros(self, extent: Extent, values: _Values, start: int) -> _Values:
        zeroed = self._zeroed
        return [extent.fill(x, zeroed[i], 0) if i in zeroed else x for i, x in enumerate(values, start)]

    def __call__(self, carry: _Values, parts: Sequence[jax.Array] = ()) -> tuple[_Values, _Values]:
        """The new carry, and any other results."""
        extent = self._op.extent.nested()
        args = [*self._consts, *carry, *parts]
        for position, dims in self._zeroed.items():
            extent.note_zeroed(args[position], dims)
        results = self._op.run(self._body, args, extent)
        new = self._with_zeros(extent, results[: len(carry)], len(self._consts))
        return _typed(new), _typed(results[len(carry) :])


@rule("Control flow", "while", always=True)
def while_(op: Op) -> _Values:
    test = op.params["cond_jaxpr"]
    middle = op.params["cond_nconsts"]
    end = middle + op.params["body_nconsts"]
    body = _Body(op, op.params["body_jaxpr"], op.args[middle:end], op.args[end:])
    dims = shape_of(compat.open_jaxpr(test)[0].outvars[0])  # Under the function's own `vmap`, the test has axes.

    def running(carry: _Values) -> jax.Array:
        extent = op.extent.nested()
        (going,) = op.run(test, [*op.args[:middle], *carry], extent)
        return extent.fill(going, dims, False)

    def step(carry: _Values) -> _Values:
        new, _ = body(carry)
        if not dims:
            return new
        going = running(carry)
        return [select(lax.broadcast_in_dim(going, a.shape, range(len(dims))), a, b) for a, b in zip(new, carry)]

    return lax.while_loop(lambda carry: jnp.any(running(carry)), step, body.firsts)


@rule("Control flow", "scan", always=True)
def scan(op: Op) -> _Values:
    """Padded steps are not taken, or leave the carry alone. In reverse they simply come first."""
    length = op.params["length"]
    shared, carried = compat.scan_arity(op.params)
    body = _Body(op, op.params["jaxpr"], op.args[:shared], op.args[shared : shared + carried])
    xs = op.args[shared + carried :]
    steps = op.extent.padded(length)
    true_steps = op.extent.true(length)

    def any_step(carry: _Values, indexed: tuple[jax.Array, _Values]) -> tuple[_Values, _Values]:
        step, x = indexed
        new, y = body(carry, x)
        return [lax.select(step < true_steps, a, b) for a, b in zip(new, carry)], y

    def real_step(step: jax.Array, state: tuple[_Values, _Values]) -> tuple[_Values, _Values]:
        place = true_steps - 1 - step if op.params["reverse"] else step
        parts = [lax.dynamic_index_in_dim(x, place, keepdims=False, allow_negative_indices=False) for x in xs]
        new, y = body(state[0], parts)
        put = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=place, axis=0, allow_negative_indices=False
        )
        return new, [put(stack, row[None]) for stack, row in zip(state[1], y)]

    unroll = op.params["unroll"]
    options = {"reverse": op.params["reverse"], "unroll": 1 if compat.is_symbolic(unroll) else unroll}
    if not compat.is_symbolic(length):
        carry, ys = lax.scan(body, body.firsts, xs, length=steps, **options)
    elif op.extent.takes_own_steps and steps:
        blank = [lax.empty(op.extent.shape(shape_of(y)), dtype_of(y)) for y in op.eqn.outvars[carried:]]
        carry, ys = lax.fori_loop(np.int32(0), op.extent.index(length), real_step, (body.firsts, blank))
    else:
        carry, ys = lax.scan(any_step, body.firsts, (lax.iota(np.int32, steps), xs), **options)
    return [*carry, *ys]


@rule("Equinox errors", "unvmap_any unvmap_all unvmap_max")
def unvmap(op: Op) -> jax.Array:
    identity = {"any": False, "all": True, "max": np.iinfo(np.int32).min}[op.name.removeprefix("unvmap_")]
    return op.bind(op.filled(0, identity))


@rule("Equinox errors", "pure_callback")
def error_callback(op: Op) -> _Values:
    """The callback of `eqx.error_if` only raises. Any other would see the padding."""
    if not compat.is_equinox_error(op.params["callback"]):
        op.refuse()
    avals = tuple(aval.update(shape=op.extent.shape(aval.shape)) for aval in op.params["result_avals"])
    return op.bind(*op.args, result_avals=avals)
