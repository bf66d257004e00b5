"""Check the layout that a `Batch` brings: it may or may not suit the function."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._batch.batch import Batch, UnsuitableBatchError, frame_of, placement_of
from raggedshard._batch.coverage import Witness, coverages
from raggedshard._batch.repack import announce, can_repack
from raggedshard._core.sizes import Condition
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.signature import Signature
from raggedshard._run.branches import Branch, TraceTable
from raggedshard._run.outcomes import (
    MOST_EXACT_SHAPES,
    Members,
    Outcome,
    Refusal,
    alternatives_of,
    divide,
    outcomes_in,
    outcomes_of,
)
from raggedshard._run.program.item_trace import AlternativeTraces, ItemTrace
from raggedshard._trace.disjunction import any_of

_WAY_OUT = 'Give rs.pack padding="none", or a pattern that proves it, such as "2*n" for even lengths.'
_NEVER = Condition(1, "==")


class Served(NamedTuple):
    """How a layout runs."""

    traces: list[ItemTrace | None]  # By cell: its trace, or the first of its alternatives.
    example: ItemTrace | None  # Any that runs.
    alternatives: tuple[tuple[int, AlternativeTraces], ...] = ()  # The cells that choose a trace for each item.
    checks: tuple[tuple[int, Any], ...] = ()  # A cell, and what its items are checked for at run time.
    witnesses: tuple[Witness, ...] = ()
    fallback: str = ""  # Which items run at exact shapes, and why.


def serve(table: TraceTable, batch: Batch, fallback: str) -> Served:
    """Raises `UnsuitableBatchError` if the items must be planned again."""
    layout = frame_of(batch).layout
    placement = placement_of(batch)
    try:
        if placement is not None:
            return _placed(table, layout, _by_signature(layout, _members(layout, placement)))
        served = _traced(table, batch, fallback)
    except Refusal as refusal:
        error = UnsuitableBatchError(
            f"This Batch does not suit the function: {refusal}. Under jit it cannot be "
            f"planned again. {_WAY_OUT} Or use rs.jit, or map outside jit."
        )
        error.frame = frame_of(batch)
        error.reason = str(refusal)
        raise error from None
    announce(batch, served.checks, served.witnesses)
    return served


def complaint(layout: Layout, checks: Sequence[tuple[int, Any]]) -> str:
    """The error if the checks fail at run time."""
    claims = ", ".join(dict.fromkeys("a kind that can run" if c is _NEVER else str(c) for _, c in checks))
    signatures = dict.fromkeys(str(cell.signature) for cell in layout.cells if not cell.vacant)
    return (
        f"An item of this Batch does not meet what the function was traced for: {claims}, where the items are "
        f"{'; '.join(signatures)}. Its sizes were not known on the host, as after jit or another pytree operation. "
        f"Unless the plain loop fails for it too, use rs.jit. Or: {_WAY_OUT}"
    )


def _members(layout: Layout, placement: Placement | None) -> Members:
    """In the order of their positions."""
    if placement is None:
        return Members(np.zeros(0, int), np.zeros(0, int), np.zeros((0, layout.width - 1), int))
    position = placement.index if placement.in_source is None else placement.in_source[placement.index]
    return Members(placement.cell, position, placement.lengths).take(np.argsort(placement.index))


def _by_signature(layout: Layout, members: Members) -> dict[Signature, Members]:
    cells: dict[Signature, list[int]] = {}
    for position, cell in enumerate(layout.cells):
        if not cell.vacant:
            cells.setdefault(cell.signature, []).append(position)
    found = {}
    for signature, positions in cells.items():
        own = members.take(np.flatnonzero(np.isin(members.cell, positions)))
        found[signature] = own._replace(lengths=own.lengths[:, : signature.symbols])
    return found


def _idle_branch(table: TraceTable, layout: Layout, signature: Signature, may_fill: bool) -> Branch:
    """For a signature with no items now. Under `jit`, a later batch may bring some."""
    known = [branch for branch in table.branches.get(signature, ()) if branch.trace]
    if known or not may_fill:
        return known[-1] if known else Branch((), None)
    buckets = np.array([cell.bucket for cell in layout.cells if cell.signature == signature], np.int64)
    with contextlib.suppress(Exception):  # If it cannot run, the cell is checked for being empty.
        return divide(table, signature, Members(np.zeros(1, int), np.zeros(1, int), buckets[:1]))[0][0]
    return Branch((), None)


def _placed(table: TraceTable, layout: Layout, members: dict[Signature, Members], may_fill: bool = False) -> Served:
    """For items that need no check at run time. They run as they lie if each signature's take one trace."""
    may_fill = may_fill or not any(len(own.position) for own in members.values())
    manual = table.task.manual
    chosen: dict[Signature, ItemTrace | None] = {}
    for signature, own in members.items() if not manual else ():
        if not len(own.position):
            chosen[signature] = _idle_branch(table, layout, signature, may_fill).trace
            continue
        chosen[signature], *others = {branch.trace for branch, _ in divide(table, signature, own)}
        if others or chosen[signature] is None:
            raise Refusal("its items do not take one trace")
    traces = []
    used = []
    for cell in layout.cells:
        index = members[cell.signature].position if not cell.vacant else np.zeros(0)
        if manual:
            traces.append(table.at_bucket(cell) if not cell.vacant and (len(index) or may_fill) else None)
        else:
            traces.append(None if cell.vacant else chosen[cell.signature])
        used += [(int(index[0]), traces[-1])] if len(index) else []
    return Served(traces, table.agree(used or [(0, trace) for trace in traces if trace][:1]))


def _traced(table: TraceTable, batch: Batch, fallback: str) -> Served:
    """For this batch's items, and if possible for all others that the program is known to meet."""
    frame = frame_of(batch)
    layout = frame.layout
    sample = _members(layout, frame.sample)
    if table.task.manual:
        served = _placed(table, layout, _by_signature(layout, sample), may_fill=True)
        idle = [cell for cell, trace in enumerate(served.traces) if table.compatible(trace, served.example) is None]
        return served._replace(checks=tuple((cell, _NEVER) for cell in idle))
    strict = fallback == "error"
    # In `rs.jit` a batch that needs exact shapes is better packed again. Elsewhere, a run that has begun goes on.
    most_exact = 0 if strict or can_repack() else math.inf if frame.unserved else MOST_EXACT_SHAPES
    own = refusal = None
    try:
        own = _serving(table, layout, sample, len(sample.position), most_exact, complete=False)
    except Refusal as error:
        refusal = error
    if own is not None and not own.checks and not own.alternatives:
        return own
    if (more := _further_members(batch)) is not None:
        known = Members(*map(np.concatenate, zip(sample, more)))
        complete = frame.foreseen is not None
        most_exact = 0 if strict or (can_repack() and not complete) else MOST_EXACT_SHAPES
        try:
            with table.tentatively():
                return _serving(table, layout, known, len(sample.position), most_exact, complete=complete)
        except Refusal:
            if complete and (strict or not can_repack()):
                raise
        except Exception:
            pass  # The loop would raise for one of them. So does the trace for the batch that brings it.
    if own is None:
        raise refusal or Refusal()
    return own


def _further_members(batch: Batch) -> Members | None:
    """All the items of its data set, or else those that the traces before this one serve."""
    frame = frame_of(batch)
    layout = frame.layout
    if frame.foreseen is not None:
        return _members(layout, frame.foreseen.whole)
    if not (witnesses := coverages.witnesses(layout, frame.data_mesh, frame.unserved)):
        return None
    lengths = np.array([(*own, *[1] * (layout.width - 1 - len(own))) for _, own in witnesses], np.int64)
    return Members(np.array([cell for cell, _ in witnesses]), np.zeros(len(witnesses), int), lengths)


def _serving(
    table: TraceTable, layout: Layout, known: Members, present: int, most_exact: float, *, complete: bool
) -> Served:
    """For the `known` items, of which the first few are `present` in this batch."""
    members = _by_signature(layout, known)
    outcomes: dict[Signature, list[Outcome]] = {}
    used = []
    for signature, own in _by_signature(layout, known.take(slice(present))).items():
        if len(members[signature].position):
            outcomes[signature] = outcomes_of(table, signature, members[signature], most_exact)
            firsts = ((outcome.rows[0], outcome.trace) for outcome in outcomes[signature])
            used += [(int(own.position[row]), trace) for row, trace in firsts if row < len(own.position)]
        else:
            idle = _idle_branch(table, layout, signature, may_fill=True)
            outcomes[signature] = [Outcome(idle.trace, idle.conditions, own.position, [])] if idle.trace else []
    example = table.agree(used or [(0, outcome.trace) for found in outcomes.values() for outcome in found][:1])
    witnesses = []
    fallback = ""
    for signature, own in members.items():
        outcomes[signature] = [one for one in outcomes[signature] if table.compatible(one.trace, example)]
        for outcome in outcomes[signature]:
            witnesses += [(int(own.cell[row]), tuple(own.lengths[row].tolist())) for row in outcome.witnesses]
            if outcome.fallback and not fallback:
                fallback = f"{own.name(outcome.rows[0])}: {outcome.fallback}"

    traces = []
    alternatives = []
    checks = []
    for position, cell in enumerate(layout.cells):
        own = members.get(cell.signature)
        found = [] if own is None else outcomes_in(cell, position, outcomes[cell.signature], own, complete)
        traces.append(found[0].trace if found else None)
        conditions = found[0].conditions if found else (_NEVER,)
        if own is not None and len(found) > 1:
            chosen = alternatives_of(cell, found, own, table.task.fixed)
            alternatives.append((position, chosen))
            conditions = any_of(conditions for _, conditions in chosen.options)
        checks += [(position, condition) for condition in conditions if not condition.proven(cell.bucket)]
    return Served(traces, example, tuple(alternatives), tuple(checks), tuple(witnesses), fallback)
