"""Derivatives of a program, in either mode and of any order.

Loops with traced bounds have no reverse mode, and the derivative of masked code multiplies zero by
whatever the padding holds. So a derivative is another program: each item's function is
differentiated symbolically, that is masked, and the forward pass is recomputed tile by tile.
Which mode is wanted shows only later, when JAX either transposes the tangent or lowers it.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import InconclusiveDimensionOperation

from raggedshard._core.backend import Backend
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, is_inexact, widened
from raggedshard._core.mesh import anchor
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.deferred import Cotangents
from raggedshard._lower.callbacks import refuse_second_answers
from raggedshard._lower.deferred import deferred
from raggedshard._lower.packed.cutting import cut
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._run.program.active import Active, Side
from raggedshard._run.program.program import Outputs, Program, Slabs, Step, choice, execute
from raggedshard._run.program.unused import Vector, pull_back, push_forward
from raggedshard._trace import blame
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.disjunction import any_of
from raggedshard._trace.formulas import symbols_of
from raggedshard._trace.trace import Trace
from raggedshard._trace.walk import equations

_WAY_OUT = 'Pass padding="none" to run at exact shapes.'
_Flat: TypeAlias = Callable[[list[jax.Array]], list[jax.Array]]
_Operands: TypeAlias = tuple[list[jax.Array], jax.Array, list[Slabs]]  # The pool, the table and the input sets.


def _jvp(program: Program, primals: _Operands, tangents: _Operands) -> tuple[Outputs, Outputs]:
    pool, table, sets = primals
    tangent = tangents[0], tangents[2]
    wanted = Active.of(tangent, lambda x: not isinstance(x, SymbolicZero) and is_inexact(x.dtype))
    results = run(dataclasses.replace(program, differentiated=(*program.differentiated, wanted)), *primals)
    zeros = zero_from_primal(results, symbolic_zeros=True)
    moved = Active.of(results, lambda x: is_inexact(x.dtype))
    # Where only tangents are used, nothing else would tell `jit` which devices the program needs.
    fixed, of_fixed = jax.tree.flatten((pool, anchor(table, program.data_mesh.by_device), sets))
    linear, of_linear = jax.tree.flatten(wanted.pick(tangent))
    types, of_types = jax.tree.flatten(jax.tree.map(lambda x: jax.typeof(x).to_tangent_aval(), moved.pick(results)))
    if not (linear and types):
        return results, zeros
    count = len(fixed)
    nothing = jax.tree.map(lambda _: None, results)

    def run_derived(
        forward: bool, given: Active, fixed: Sequence[jax.Array], extra: Side[jax.Array, jax.Array]
    ) -> Outputs:
        pool, table, sets = of_fixed.unflatten(fixed)
        return run(_derive(program, forward, wanted, given, pool, sets), [*pool, *extra[0]], table, [*sets, *extra[1]])

    def push(*args: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(run_derived(True, moved, args[:count], of_linear.unflatten(args[count:])))

    def pull(fixed: list[jax.Array], flat: Cotangents) -> list[jax.Array]:
        cotangent = moved.spread(of_types.unflatten(flat), nothing)
        given = Active.of(cotangent, lambda x: x is not None)
        totals, sets = run_derived(False, given, fixed, given.pick(cotangent))
        return jax.tree.leaves(([_typed_like(total, fixed[i]) for i, total in zip(wanted.whole, totals)], sets))

    found = deferred("ragged_tangent", push, types, transpose=pull, fixed=count)(*fixed, *linear)
    return results, moved.spread(of_types.unflatten(found), zeros)


def _typed_like(total: jax.Array, primal: jax.Array) -> jax.Array:
    """On Explicit axes, an array's sharding is part of its type."""
    sharding = jax.typeof(primal).sharding
    total = total.astype(primal.dtype)
    return jax.sharding.reshard(total, sharding) if any(sharding.spec) else total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(program: Program, pool: list[jax.Array], table: jax.Array, sets: list[Slabs]) -> Outputs:
    """As `execute`. Under `vmap` every result is batched, as every tangent is, since `custom_jvp` needs them alike."""
    (table,) = deferred("entry", lambda table: [table], [jax.typeof(table)])(table)  # Where `checkify` is refused.
    results, treedef = jax.tree.flatten(execute(program, pool, table, sets))
    count = len(results)
    types = tuple(map(jax.typeof, results))
    tied = deferred("tie", lambda *args: args[:count], types)(*results, *jax.tree.leaves((pool, table, sets)))
    return treedef.unflatten(tied)


run.defjvp(_jvp, symbolic_zeros=True)


def _derive(
    program: Program, forward: bool, wanted: Active, given: Active, pool: list[jax.Array], sets: list[Slabs]
) -> Program:
    """It takes the operands, and then the tangents of the `wanted` ones or the cotangents of the `given` results."""
    differentiate = functools.cache(_differentiate)

    def derived(step: Step, staged: StagedTrace | None, bucket: Shape) -> Step:
        """Its conditions are those of the step, and then any that only the derivative has."""
        refuse_second_answers(step.code.trace.jaxpr)
        reads = (*(step.consts or ()), *step.shared)
        asked = tuple(
            (*(i in active.whole for i in reads), False, False, *active.flags(step.inputs))
            for active in (*program.differentiated, wanted)
        )
        known = (*(i in given.whole for i in step.adds), *given.flags(step.outputs))
        backend = program.data_mesh.backend
        with_consts = step.consts is not None
        code, staged = differentiate(
            step.code.trace, staged, backend, forward, with_consts, len(reads), len(step.adds), asked, known
        )
        operands = wanted.places(reads), wanted.leaves(step.inputs)
        results = given.places(step.adds), given.leaves(step.outputs)
        shared, inputs = operands if forward else results
        adds, outputs = results if forward else operands
        settled = {*step.code.guards, *step.code.needs}
        # The derivatives of all phases have the same guards, but only some phases have the number of items.
        own = (c for c in (*code.guards, *code.needs) if max(symbols_of(c), default=-1) < len(bucket))
        return Step(
            code=code,
            staged=staged,
            consts=None,
            shared=(*reads, *(len(pool) + i for i in shared)),
            inputs=(*step.inputs, *inputs),
            adds=tuple(adds),
            outputs=outputs,
            tile=code.tile(step.tile, bucket, backend),
            when=(*step.when, *(c for c in own if c not in settled and not c.proven(bucket))),
        )

    steps: list[Step | None] = []
    checks = []
    for position, (cell, step) in enumerate(zip(program.layout.cells, program.steps)):
        if step is None:
            steps.append(None)
            continue
        found = [derived(one, step.staged, cell.bucket) for one in step.alternatives]
        steps.append(choice(found))
        if any(new.when != old.when for new, old in zip(found, step.alternatives)):
            checks += [(position, condition) for condition in any_of(one.when for one in found)]
    if forward:
        totals, lengths = given.pick((list(program.totals), [dict(slabs) for slabs in program.slabs]))
    else:
        whole, own = wanted.pick((pool, sets))
        totals = [Leaf(x.shape, widened(x.dtype)) for x in whole]
        lengths = jax.tree.map(lambda x: x.shape[1], own)
    complaint = f"The function's derivative branches on a size in a way that one item fails. {_WAY_OUT}"
    return Program(
        program.layout,
        program.data_mesh,
        tuple(steps),
        tuple(totals),
        tuple(tuple(sorted(slabs.items())) for slabs in lengths),
        checks=tuple(checks),
        complaint=complaint,
        merges=program.merges,
        splits=program.splits,
    )


def _differentiate(
    trace: Trace,
    staged: StagedTrace | None,
    backend: Backend,
    forward: bool,
    with_consts: bool,
    reads: int,
    summed: int,
    orders: tuple[tuple[bool, ...], ...],
    known: tuple[bool, ...],
) -> tuple[PaddedTrace, StagedTrace | None]:
    """Trace the product with the Jacobian of the `known` results, or with its transpose.

    `orders` has the operands that move, for each earlier derivative and then for this one.
    """
    jaxpr = trace.jaxpr
    *earlier, asked = orders
    consts = len(jaxpr.constvars) if with_consts else 0
    operands = [var.aval for var in (*jaxpr.constvars[:consts], *jaxpr.invars)]
    # The vector of the product, and its result, each begin with what all items share: `whole` and `totals` arrays.
    if forward:
        vector = list(itertools.compress(operands, asked))
        whole, totals = sum(asked[:reads]), sum(known[:summed])
    else:
        vector = [var.aval for var in itertools.compress(jaxpr.outvars, known)]
        whole, totals = sum(known[:summed]), sum(asked[:reads])

    def evaluate(values: list[jax.Array]) -> list[jax.Array]:
        return compat.eval_jaxpr(jaxpr, values[:consts] if with_consts else trace.consts, values[consts:])

    has_rules = earlier and any(eqn.primitive.name.startswith("custom_") for eqn in equations(jaxpr))
    function = functools.reduce(_by_rules, earlier, evaluate) if has_rules else evaluate

    def flat(*args: jax.Array) -> list[jax.Array]:
        end = len(operands) + whole
        primals = [*args[:reads], *args[reads + whole : end]]

        def moved(moving: list[jax.Array]) -> list[jax.Array]:
            return list(itertools.compress(function(_replaced(primals, asked, moving)), known))

        product = push_forward if forward else pull_back
        given = Vector.of(jaxpr, args[reads : reads + whole], args[reads + whole :], len(args) - end)
        with _explaining_unbound_axes():
            found = product(moved, list(itertools.compress(primals, asked)), given)
        return [*(x.astype(widened(x.dtype)) for x in found[:totals]), *found[totals:]]

    avals = [*operands[:reads], *vector[:whole], *operands[reads:], *vector[whole:]]
    inputs = [compat.struct_of(aval) for aval in avals]
    derived = None
    try:
        derived = trace.origin.again().trace(flat, inputs, reads + whole)
        code = PaddedTrace(derived)
    except (UnmaskableError, InconclusiveDimensionOperation) as error:
        if derived and any(eqn.primitive.name == "custom_lin" for eqn in equations(derived.jaxpr)):
            raise RaggedError(
                "The function uses a custom_vjp, which has no forward mode in JAX. Use jax.grad or jax.jacrev around "
                "the mapping, or give the function a custom_jvp."
            ) from error
        cause = str(error).partition("\n")[0]
        raise RaggedError(f"The function's derivative cannot run padded: {cause}. {_WAY_OUT}") from error
    except Exception as error:
        if trace.origin.witness and not isinstance(error, RaggedError):
            error.add_note(f"raggedshard: raised while differentiating over symbolic sizes. {_WAY_OUT}")
        raise
    if staged is None:
        return code, None
    return code, cut(
        code, reads + whole, totals, backend, staged.usual, staged.sharded_shapes, pixels=staged.pixels
    ).staged


@contextlib.contextmanager
def _explaining_unbound_axes() -> Iterator[None]:
    """JAX itself raises a `NameError` only for an unbound axis. Inside a trace, its frames are not yet filtered out."""
    try:
        yield
    except NameError as error:
        lines = blame.lines_of(error)
        if not lines[0][0].startswith(blame.JAX):
            raise
        raise RaggedError(
            f"A custom derivative{blame.place(lines, None)} holds a collective, so jax.grad cannot go around the "
            "mapping. Use rs.value_and_grad, with that axis_name."
        ) from error


def _replaced(values: Sequence[jax.Array], flags: Sequence[bool], new: Sequence[jax.Array]) -> list[jax.Array]:
    remaining = iter(new)
    return [next(remaining) if flag else value for value, flag in zip(values, flags)]


def _by_rules(fn: _Flat, flags: Sequence[bool]) -> _Flat:
    """`fn` as it runs under a derivative, where custom rules give the results too. The next one goes through those."""

    def results(values: list[jax.Array]) -> list[jax.Array]:
        return jax.vjp(lambda moving: fn(_replaced(values, flags, moving)), [*itertools.compress(values, flags)])[0]

    return results
