"""A program whose traces have collectives: one program per phase, each on the totals and slabs of those before."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, widened
from raggedshard._lower.across.collectives import GATHER, SCATTER
from raggedshard._lower.across.phases import PhasedTrace
from raggedshard._plan.layout import Layout, slab_length
from raggedshard._run.program import exchange
from raggedshard._run.program.active import Side
from raggedshard._run.program.bounds import slab_bounds
from raggedshard._run.program.checks import run_counted
from raggedshard._run.program.derivative import run
from raggedshard._run.program.program import Outputs, Program, Slabs, Step

_Key = tuple[PhasedTrace | None, int]  # A trace and one of its saved values; or `None`, and a collective.


def counts_of(layout: Layout, codes: Sequence[PhasedTrace | None]) -> np.ndarray:
    """For each number of items up to the layout's capacity, whether the cells' traces serve it."""
    served = (code.counts(cell.bucket, layout.capacity) for cell, code in zip(layout.cells, codes) if code)
    return functools.reduce(np.logical_and, served, np.ones(layout.capacity + 1, bool))


def run_phases(program: Program, pool: list[jax.Array], table: jax.Array, sets: list[Slabs]) -> Outputs:
    """As `run`. All the program's traces have like collectives."""
    codes = [step and cast(PhasedTrace, step.code) for step in program.steps]
    chained = functools.partial(_chained, program, codes, pool, sets)
    return run_counted(chained, table, program.layout, program.data_mesh, counts_of(program.layout, codes))


def _chained(
    program: Program, codes: Sequence[PhasedTrace | None], pool: list[jax.Array], sets: list[Slabs], table: jax.Array
) -> Outputs:
    first = next(filter(None, codes))
    pool, marks = (pool[:-1], pool[-1:]) if program.progress else (list(pool), [])
    lost_rules = [code.custom_rule for code in codes if code and code.custom_rule is not None]
    if lost_rules:
        pool, sets = _without_derivative((pool, sets), lost_rules[0])
    start = len(pool)  # The collectives' results follow, each a zero until its phase has run.
    pool += [jnp.zeros(())] * len(first.collectives)
    counted = exchange.with_count(program.layout)
    counted_table = functools.cache(lambda: exchange.table_with_count(program, table))
    types = [Leaf(one.whole.padded((counted.capacity,)), one.whole.dtype) for one in first.collectives]
    saved: dict[_Key, Slabs] = {}
    totals: dict[int, jax.Array] = {}
    outputs: list[Slabs] = []
    for level in range(len(first.phases)):
        last = level == len(first.phases) - 1
        phases = [code and code.phases[level] for code in codes]
        own = [(code, phase) for code, phase in zip(codes, phases) if code and phase]
        is_counted = any(phase.counted for _, phase in own)
        layout = counted if is_counted else program.layout
        due = [i for i, one in enumerate(first.collectives) if one.level == level]
        sums = [i for i in due if first.collectives[i].is_sum]
        terms = sorted({term for _, phase in own for term in phase.terms})
        loads = _in_order([_keys(code, phase.loads) for code, phase in own])
        saves = _in_order([_keys(code, phase.saves) for code, phase in own])
        steps: list[Step | None] = []
        for cell, step, code, phase in zip(layout.cells, program.steps, codes, phases):
            if not (step and code and phase):
                steps.append(None)
                continue
            places = [*(step.consts or ()), *step.shared, *range(start, len(pool))]
            steps.append(
                Step(
                    code=phase.code,
                    staged=None if is_counted else phase.staged,
                    consts=None,
                    shared=tuple(places[i] for i in phase.reads),
                    inputs=(*step.inputs, *_leaves(code, loads)),
                    adds=(*range(len(sums)), *(len(sums) + terms.index(term) for term in phase.terms)),
                    outputs=(*_leaves(code, saves), *(step.outputs if last else ())),
                    tile=phase.code.tile(step.tile, cell.bucket, program.data_mesh.backend),
                )
            )
        summed = [Leaf(types[i].dims, widened(types[i].dtype)) for i in sums]
        one = dataclasses.replace(
            program,
            layout=layout,
            steps=tuple(steps),
            totals=(*summed, *(program.totals[i] for i in terms)),
            slabs=(*(_slabs(counted, codes, key) for key in saves), *(program.slabs if last else ())),
            scratch=len(saves),
            checks=() if level else program.checks,
            progress=program.progress and last,
        )
        inputs = [*sets, *(saved[key] for key in loads)]
        found, outputs = run(one, pool + marks if last else pool, counted_table() if is_counted else table, inputs)
        saved |= zip(saves, outputs)
        outputs = outputs[len(saves) :]
        for i, total in zip(sums, found):
            pool[start + i] = total.astype(types[i].dtype)
        for i, total in zip(terms, found[len(sums) :]):
            totals[i] = totals[i] + total if i in totals else total
        for i in due:
            name = first.collectives[i].name
            if name == SCATTER:
                ((slab, length),) = _slabs(counted, codes, (None, i))
                saved[None, i] = {slab: exchange.dealt(program, pool[start + i], table, length)}
            elif name == GATHER:
                pool[start + i] = exchange.gathered(program, types[i], table, saved[None, i])
            elif name != "psum":
                pool[start + i] = exchange.extreme(program, name, types[i], table, saved[None, i])
    return [totals[i] for i in range(len(program.totals))], outputs


def _keys(code: PhasedTrace, values: Sequence[int]) -> list[_Key]:
    numbers = {value: number for number, value in code.exchanged.items()}
    return [(None, numbers[value]) if value in numbers else (code, value) for value in values]


def _in_order(keys: Sequence[Sequence[_Key]]) -> list[_Key]:
    """Without repeats, and in an order that agrees with each trace's own, where those of collectives are last."""
    return sorted(dict.fromkeys(key for own in keys for key in own), key=lambda key: -1 if key[0] else key[1])


def _leaves(code: PhasedTrace | None, keys: Sequence[_Key]) -> list[tuple[Leaf, ...]]:
    """What this trace's items have in each of those sets."""
    if code is None:
        return [()] * len(keys)
    places: dict[_Key, int] = {(code, value): value for value in range(len(code.saved))}
    places |= {(None, number): value for number, value in code.exchanged.items()}
    return [(code.saved[places[key]],) if key in places else () for key in keys]


def _slabs(layout: Layout, codes: Sequence[PhasedTrace | None], key: _Key) -> tuple[tuple[str, int], ...]:
    bounds = slab_bounds(layout, [_leaves(code, [key])[0] for code in codes])
    try:
        return tuple((name, slab_length(name, length)) for name, length in bounds.items())
    except RaggedError as error:
        raise RaggedError(
            "With axis_name all items run in one launch, which keeps their activations from one collective to the "
            f"next. These are too many: pass fewer items to a call, or use more devices. ({error})"
        ) from None


def _without_derivative(values: Side[jax.Array, jax.Array], line: str) -> Side[jax.Array, jax.Array]:
    def refuse(*_: object) -> NoReturn:
        raise RaggedError(
            f"The custom derivative{line} holds a collective across items, so jax.grad cannot go around the mapping. "
            "Use rs.value_and_grad."
        )

    identity = jax.custom_jvp(lambda values: values)
    identity.defjvp(refuse)
    return identity(values)
