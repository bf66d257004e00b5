"""A program whose traces have collectives: one program per phase, each on the totals and slabs of those before."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
from jax import lax

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, widened
from raggedshard._lower.across.phases import PhasedTrace
from raggedshard._lower.padded.cpu import extremes
from raggedshard._lower.padded.extent import highest, lowest
from raggedshard._plan.layout import slab_length, split_table
from raggedshard._run.program.active import Side
from raggedshard._run.program.bounds import slab_bounds
from raggedshard._run.program.derivative import run
from raggedshard._run.program.program import Outputs, Program, Slabs, Step
from raggedshard._trace.trace import leaf_of

_Key = tuple[PhasedTrace | None, int]  # A trace and one of its saved values; or `None`, and a `pmax` or `pmin`.


def run_phases(program: Program, pool: list[jax.Array], table: jax.Array, sets: list[Slabs]) -> Outputs:
    """As `run`. All the program's traces have like collectives."""
    codes = [step and cast(PhasedTrace, step.code) for step in program.steps]
    first = next(filter(None, codes))
    pool, marks = (pool[:-1], pool[-1:]) if program.progress else (list(pool), [])
    lost_rules = [code.custom_rule for code in codes if code and code.custom_rule is not None]
    if lost_rules:
        pool, sets = _without_derivative((pool, sets), lost_rules[0])
    start = len(pool)  # The collectives' results follow, each a zero until its phase has run.
    pool += [jnp.zeros(())] * len(first.collectives)
    saved: dict[_Key, Slabs] = {}
    totals: dict[int, jax.Array] = {}
    outputs: list[Slabs] = []
    for level in range(len(first.phases)):
        last = level == len(first.phases) - 1
        phases = [code and code.phases[level] for code in codes]
        own = [(code, phase) for code, phase in zip(codes, phases) if code and phase]
        sums = [i for i, one in enumerate(first.collectives) if one.level == level and i not in first.extremes]
        terms = sorted({term for _, phase in own for term in phase.terms})
        loads = _in_order([_keys(code, phase.loads) for code, phase in own])
        saves = _in_order([_keys(code, phase.saves) for code, phase in own])
        steps: list[Step | None] = []
        for cell, step, code, phase in zip(program.layout.cells, program.steps, codes, phases):
            if not (step and code and phase):
                steps.append(None)
                continue
            places = [*(step.consts or ()), *step.shared, *range(start, len(pool))]
            steps.append(
                Step(
                    code=phase.code,
                    staged=phase.staged,
                    consts=None,
                    shared=tuple(places[i] for i in phase.reads),
                    inputs=(*step.inputs, *_leaves(code, loads)),
                    adds=(*range(len(sums)), *(len(sums) + terms.index(term) for term in phase.terms)),
                    outputs=(*_leaves(code, saves), *(step.outputs if last else ())),
                    tile=phase.code.tile(step.tile, cell.bucket, program.data_mesh.backend),
                )
            )
        types = [leaf_of(first.collectives[i].result.aval) for i in sums]
        one = dataclasses.replace(
            program,
            steps=tuple(steps),
            totals=(*(Leaf(leaf.dims, widened(leaf.dtype)) for leaf in types), *(program.totals[i] for i in terms)),
            slabs=(*(_slabs(program, codes, key) for key in saves), *(program.slabs if last else ())),
            scratch=len(saves),
            checks=() if level else program.checks,
            progress=program.progress and last,
        )
        found, outputs = run(one, pool + marks if last else pool, table, [*sets, *(saved[key] for key in loads)])
        saved |= zip(saves, outputs)
        outputs = outputs[len(saves) :]
        for i, leaf, total in zip(sums, types, found):
            pool[start + i] = total.astype(leaf.dtype)
        for i, total in zip(terms, found[len(sums) :]):
            totals[i] = totals[i] + total if i in totals else total
        for i in (i for i in first.extremes if first.collectives[i].level == level):
            extreme = first.collectives[i]
            pool[start + i] = _extreme(program, extreme.name, leaf_of(extreme.result.aval), table, saved[None, i])
    return [totals[i] for i in range(len(program.totals))], outputs


def _keys(code: PhasedTrace, values: Sequence[int]) -> list[_Key]:
    extremes = {value: number for number, value in code.extremes.items()}
    return [(None, extremes[value]) if value in extremes else (code, value) for value in values]


def _in_order(keys: Sequence[Sequence[_Key]]) -> list[_Key]:
    """Without repeats, and in an order that agrees with each trace's own, where those of `pmax` and `pmin` are last."""
    return sorted(dict.fromkeys(key for own in keys for key in own), key=lambda key: key[0] is None)


def _leaves(code: PhasedTrace | None, keys: Sequence[_Key]) -> list[tuple[Leaf, ...]]:
    """What this trace's items have in each of those sets."""
    if code is None:
        return [()] * len(keys)
    places: dict[_Key, int] = {(code, value): value for value in range(len(code.saved))}
    places |= {(None, number): value for number, value in code.extremes.items()}
    return [(code.saved[places[key]],) if key in places else () for key in keys]


def _slabs(program: Program, codes: Sequence[PhasedTrace | None], key: _Key) -> tuple[tuple[str, int], ...]:
    bounds = slab_bounds(program.layout, [_leaves(code, [key])[0] for code in codes])
    try:
        return tuple((name, slab_length(name, length)) for name, length in bounds.items())
    except RaggedError as error:
        raise RaggedError(
            "With axis_name all items run in one launch, which keeps their activations from one collective to the "
            f"next. These are too many: pass fewer items to a call, or use more devices. ({error})"
        ) from None


def _extreme(program: Program, name: str, leaf: Leaf, table: jax.Array, slabs: Slabs) -> jax.Array:
    """A `pmax` or a `pmin`, from a set that holds one value per item, in the order of their slots."""
    shape = leaf.padded(())
    size = leaf.elements(())
    if not size:
        return jnp.zeros(shape, leaf.dtype)
    reduction, identity = ("reduce_max", lowest) if name == "pmax" else ("reduce_min", highest)

    def on_device(table: jax.Array, slab: jax.Array) -> jax.Array:
        values = slab[: len(slab) // size * size].reshape(-1, *shape)
        real = lax.broadcasted_iota("int32", values.shape, 0) < split_table(program.layout, table)[0].sum()
        return extremes.reduce(reduction, jnp.where(real, values, identity(leaf.dtype)), [0])

    combined = program.data_mesh.gathered(on_device, lambda each: extremes.reduce(reduction, each, [0]))
    return combined(table, *slabs.values())


def _without_derivative(values: Side[jax.Array, jax.Array], line: str) -> Side[jax.Array, jax.Array]:
    def refuse(*_: object) -> NoReturn:
        raise RaggedError(
            f"The custom derivative{line} holds a collective across items, so jax.grad cannot go around the mapping. "
            "Use rs.value_and_grad."
        )

    identity = jax.custom_jvp(lambda values: values)
    identity.defjvp(refuse)
    return identity(values)
