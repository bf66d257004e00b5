"""Gradients through a program.

Loops with traced bounds have no reverse mode, and the derivative of masked code multiplies zero by
whatever the padding holds. So the derivative is another program: each item's function is
differentiated symbolically, that is masked, and the forward pass is recomputed tile by tile.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import InconclusiveDimensionOperation

from raggedshard._base import compat
from raggedshard._base.backend import Backend
from raggedshard._base.either import either
from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import Leaf, is_inexact, widened
from raggedshard._base.sizes import Shape
from raggedshard._packed.flatten import unless_unused
from raggedshard._packed.staged import StagedTrace, cut
from raggedshard._padded.lower import PaddedTrace
from raggedshard._program.program import Program, Slabs, Step, choice, execute
from raggedshard._trace import blame
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.trace import Trace

_WAY_OUT = 'Pass padding="none" to run at exact shapes.'


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Active:
    """On one side of a program, what takes part in the derivative."""

    whole: tuple[int, ...]  # Positions in the pool, or among the totals.
    sets: tuple[frozenset[str], ...]  # By set, the names of slabs.

    @classmethod
    def of(cls, whole: Sequence[Any], sets: Sequence[Slabs], test: Any) -> "_Active":
        names = tuple(frozenset(name for name, slab in slabs.items() if test(slab)) for slabs in sets)
        return cls(tuple(position for position, value in enumerate(whole) if test(value)), names)

    def leaves(self, sets: Sequence[Sequence[Leaf]]) -> tuple[tuple[Leaf, ...], ...]:
        return tuple(tuple(x for x in leaves if x.stored.dtype.name in names) for leaves, names in zip(sets, self.sets))

    def flags(self, sets: Sequence[Sequence[Leaf]]) -> list[bool]:
        return [leaf.stored.dtype.name in names for leaves, names in zip(sets, self.sets) for leaf in leaves]


def _forward(program: Program, pool: list[Any], table: Any, sets: list[Slabs]) -> tuple[Any, Any]:
    wanted = _Active.of(pool, sets, lambda primal: primal.perturbed and is_inexact(primal.value.dtype))
    operands = custom_vjp_primal_tree_values((pool, table, sets))
    return run(program, *operands), (wanted, *operands)


def _backward(program: Program, saved: Any, cotangents: tuple[list[Any], list[Slabs]]) -> tuple[Any, ...]:
    wanted, pool, table, sets = saved
    given = _Active.of(*cotangents, lambda value: not isinstance(value, SymbolicZero) and is_inexact(value.dtype))
    derived = _derive(program, wanted, given, pool, sets)
    extra = [{name: slabs[name] for name in names} for slabs, names in zip(cotangents[1], given.sets)]
    totals, outputs = run(derived, [*pool, *(cotangents[0][i] for i in given.whole)], table, [*sets, *extra])
    to_pool = {position: _typed_like(total, pool[position]) for position, total in zip(wanted.whole, totals)}
    to_sets = [{name: found.get(name) for name in slabs} for slabs, found in zip(sets, outputs)]
    return [to_pool.get(position) for position in range(len(pool))], None, to_sets


def _typed_like(total: Any, primal: Any) -> Any:
    """On Explicit axes, an array's sharding is part of its type."""
    sharding, total = jax.typeof(primal).sharding, total.astype(primal.dtype)
    return jax.sharding.reshard(total, sharding) if any(sharding.spec) else total


run = compat.plain_vjp(execute, nondiff_argnums=(0,))
run.defvjp(_forward, _backward, symbolic_zeros=True)


def _derive(program: Program, wanted: _Active, given: _Active, pool: list[Any], sets: list[Slabs]) -> Program:
    pull_back = functools.cache(_pull_back)

    def derived(step: Step, staged: StagedTrace | None, bucket: Shape) -> Step:
        """Its conditions are those of the step, and then any that only the derivative has."""
        reads = (*(step.consts or ()), *step.shared)
        asked = (*(i in wanted.whole for i in reads), False, False, *wanted.flags(step.inputs))
        known = (*(i in given.whole for i in step.adds), *given.flags(step.outputs))
        backend, with_consts = program.site.backend, step.consts is not None
        code, staged = pull_back(
            step.code.trace, staged, backend, with_consts, len(reads), len(step.adds), asked, known
        )
        settled = {*step.code.guards, *step.code.needs}
        return Step(
            code=code,
            staged=staged,
            consts=None,
            shared=(*reads, *(len(pool) + given.whole.index(i) for i in step.adds if i in given.whole)),
            inputs=(*step.inputs, *given.leaves(step.outputs)),
            adds=tuple(wanted.whole.index(i) for i in reads if i in wanted.whole),
            outputs=wanted.leaves(step.inputs),
            tile=code.tile(step.tile, bucket, backend),
            when=(*step.when, *(c for c in (*code.guards, *code.needs) if c not in settled and not c.proven(bucket))),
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
            checks += [(position, condition) for condition in either(one.when for one in found)]
    totals = tuple(Leaf(pool[i].shape, widened(pool[i].dtype)) for i in wanted.whole)
    slabs = tuple(tuple((n, of[n].shape[1]) for n in sorted(names)) for of, names in zip(sets, wanted.sets))
    complaint = f"The function's derivative branches on a size in a way that one item fails. {_WAY_OUT}"
    return Program(
        program.layout,
        program.site,
        tuple(steps),
        totals,
        slabs,
        checks=tuple(checks),
        complaint=complaint,
        merges=program.merges,
    )


def _pull_back(
    trace: Trace,
    forward: StagedTrace | None,
    backend: Backend,
    with_consts: bool,
    reads: int,
    summed: int,
    asked: tuple[bool, ...],
    known: tuple[bool, ...],
) -> tuple[PaddedTrace, StagedTrace | None]:
    """Trace the vector-Jacobian product from the `known` results to the `asked` operands."""
    jaxpr = trace.jaxpr
    consts = len(jaxpr.constvars) if with_consts else 0
    operands = [var.aval for var in (*jaxpr.constvars[:consts], *jaxpr.invars)]
    results = [var.aval for var, flag in zip(jaxpr.outvars, known) if flag]
    of_totals = sum(known[:summed])

    def flat(*args: Any) -> list[Any]:
        end = len(operands) + of_totals
        primals = [*args[:reads], *args[reads + of_totals : end]]
        cotangents = [*args[reads : reads + of_totals], *args[end:]]

        def moved(moving: list[Any]) -> list[Any]:
            remaining = iter(moving)
            values = [next(remaining) if flag else primal for primal, flag in zip(primals, asked)]
            outputs = compat.eval_jaxpr(jaxpr, values[:consts] if with_consts else trace.consts, values[consts:])
            return [output for output, flag in zip(outputs, known) if flag]

        gated = cotangents and not of_totals  # Found first, so that no stage has to wait for it.
        used = functools.reduce(jnp.logical_or, [(cotangent != 0).any() for cotangent in cotangents]) if gated else None
        (gradients,) = jax.vjp(moved, [primal for primal, flag in zip(primals, asked) if flag])[1](cotangents)
        if used is not None:
            gradients = [unless_unused(gradient, used) for gradient in gradients]
        shared = sum(asked[:reads])
        return [*(g.astype(widened(g.dtype)) for g in gradients[:shared]), *gradients[shared:]]

    avals = [*operands[:reads], *results[:of_totals], *operands[reads:], *results[of_totals:]]
    inputs = [compat.struct_of(aval) for aval in avals]
    try:
        code = PaddedTrace(trace.origin.again().trace(flat, inputs, reads + of_totals))
    except (UnmaskableError, InconclusiveDimensionOperation) as error:
        cause = str(error).partition("\n")[0]
        raise RaggedError(f"The function's derivative cannot run padded: {cause}. {_WAY_OUT}") from error
    except Exception as error:
        if isinstance(error, NameError) and "unbound axis name" in str(error):
            raise RaggedError(
                f"A custom derivative{blame.place(blame.lines_of(error), None)} holds a collective, so jax.grad cannot "
                "go around the mapping. Use rs.value_and_grad, with that axis_name."
            ) from error
        if trace.origin.witness:
            error.add_note(f"raggedshard: raised while differentiating over symbolic sizes. {_WAY_OUT}")
        raise
    if forward is None:
        return code, None
    return code, cut(code, reads + of_totals, sum(asked[:reads]), backend, forward.usual, pixels=forward.pixels)
