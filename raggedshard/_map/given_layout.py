"""Check the layout that a `Batch` brings: it may or may not suit the function."""

import contextlib
from typing import Any

import numpy as np

from raggedshard._batch.batch import Batch, placement_of
from raggedshard._batch.repack import NEVER, UnsuitableBatchError, announce
from raggedshard._map.branches import Branch, TraceTable
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.signature import Signature
from raggedshard._program.item_trace import ItemTrace

_WAY_OUT = 'Give rs.pack padding="none", or a pattern that proves it, such as "2*n" for even lengths.'


def _lengths_by_signature(layout: Layout, placement: Placement | None) -> dict[Signature, tuple[Any, Any]]:
    """The positions and the lengths of each signature's items."""
    cells: dict[Signature, list[int]] = {}
    for position, cell in enumerate(layout.cells):
        if not cell.vacant:
            cells.setdefault(cell.signature, []).append(position)
    found = {}
    for signature, positions in cells.items():
        if placement is None:
            found[signature] = np.zeros(0, int), np.zeros((0, signature.symbols), int)
        else:
            rows = np.flatnonzero(np.isin(placement.cell, positions))
            rows = rows[np.argsort(placement.index[rows])]
            found[signature] = placement.index[rows], placement.lengths[rows, : signature.symbols]
    return found


def _branch(table: TraceTable, signature: Signature, index: np.ndarray, lengths: np.ndarray) -> Branch:
    """The one branch that all these items take, or else a refusal."""
    if table.task.options.padding == "none" and signature.symbols:
        return Branch((), None, 'it is mapped with padding="none"')
    branches = table.divide(signature, lengths, lambda row: f"item {index[row]}")
    if len(branches) == 1:
        return branches[0][1]
    for _, branch, rows in branches:
        if branch.trace is None:
            table.at_shape(signature, lengths[rows[0]].tolist(), lambda rows=rows: f"item {index[rows[0]]}")
            return branch
    guard = next(guard for _, branch, _ in branches for guard in branch.guards)
    return Branch((), None, f"Python branches on a size ({guard}, for items {signature}), and the items differ in it")


def _idle_branch(table: TraceTable, layout: Layout, signature: Signature, may_fill: bool) -> Branch:
    """For a signature with no items now. Under `jit`, a later batch may bring some."""
    known = [branch for branch in table.branches.get(signature, ()) if branch.trace]
    if known or not may_fill:
        return known[-1] if known else Branch((), None)
    buckets = np.array([cell.bucket for cell in layout.cells if cell.signature == signature], np.int64)
    with contextlib.suppress(Exception):  # If it cannot run, the cell is checked for being empty.
        return _branch(table, signature, np.zeros(1, int), buckets[:1])
    return Branch((), None)


def traces_for(table: TraceTable, batch: Batch) -> tuple[list[ItemTrace | None], ItemTrace | None, dict[str, Any]]:
    """A trace for each cell, any one that runs, and the executable's checks at run time with their complaint.

    Raises `UnsuitableBatchError` if the items must be planned again.
    """
    layout, placement, manual = batch._frame.layout, placement_of(batch), table.task.manual
    traced = placement is None
    members = _lengths_by_signature(layout, batch._frame.sample if traced else placement)
    may_fill = traced or not any(len(index) for index, _ in members.values())
    branches: dict[Signature, Branch] = {}
    for signature, (index, lengths) in members.items() if not manual else ():
        if not len(index):
            branches[signature] = _idle_branch(table, layout, signature, may_fill)
            continue
        branch = branches[signature] = _branch(table, signature, index, lengths)
        if branch.trace is None:
            error = UnsuitableBatchError(
                f"This Batch does not suit the function: {branch.reason}. Under jit it cannot be "
                f"planned again. {_WAY_OUT} Or use rs.jit, or map outside jit."
            )
            error.layout, error.reason = layout, branch.reason
            raise error

    traces, used = [], []
    for cell in layout.cells:
        index = members[cell.signature][0] if not cell.vacant else np.zeros(0)
        if manual:
            traces.append(table.at_bucket(cell) if not cell.vacant and (len(index) or may_fill) else None)
        else:
            traces.append(None if cell.vacant else branches[cell.signature].trace)
        used += [(int(index[0]), traces[-1])] if len(index) else []
    example = table.agree(used or [(0, trace) for trace in traces if trace][:1])
    if not traced:
        return traces, example, {}
    checks = []
    for position, (cell, trace) in enumerate(zip(layout.cells, traces)):
        runs = table.compatible(trace, example) is not None
        conditions = (NEVER,) if not runs else branches[cell.signature].conditions if branches else ()
        checks += [(position, condition) for condition in conditions if not condition.proven(cell.bucket)]
    announce(layout, checks)
    claims = ", ".join(dict.fromkeys("a kind that can run" if c is NEVER else str(c) for _, c in checks))
    complaint = (
        f"An item of this Batch does not meet what the function was traced for: {claims}, where the items are "
        f"{'; '.join(map(str, members))}. Unless the plain loop fails for it too, use rs.jit. Or: {_WAY_OUT}"
    )
    return traces, example, {"checks": tuple(checks), "complaint": complaint}
