"""The traces that a signature's items take in a given layout, and which of them each cell chooses among."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.leaves import Leaf
from raggedshard._core.sizes import Condition, Shape, Size, all_hold
from raggedshard._plan.layout import Cell
from raggedshard._plan.signature import Signature
from raggedshard._run.branches import Branch, TraceTable
from raggedshard._run.program.item_trace import AlternativeTraces, ItemTrace
from raggedshard._trace.disjunction import any_of

MOST_EXACT_SHAPES = 32
_OPPOSITES: dict[str, Literal["==", "!=", ">=", "<"]] = {"==": "!=", "!=": "==", ">=": "<", "<": ">="}


class Refusal(Exception):
    """Why the items cannot run in the layout."""


class Members(NamedTuple):
    """Items, with a row each."""

    cell: np.ndarray
    position: np.ndarray  # In the batch, or in the data set.
    lengths: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Members":
        return Members(self.cell[rows], self.position[rows], self.lengths[rows])

    def name(self, row: int) -> str:
        return f"item {self.position[row]}"


class Outcome(NamedTuple):
    """A trace, which stands for the lengths that meet all its `conditions`."""

    trace: ItemTrace
    conditions: tuple[Any, ...]
    rows: np.ndarray  # The members that take it,
    witnesses: list[int]  # and one of them for each of its branches.
    fallback: str = ""  # If it is for one exact shape, why.


def divide(table: TraceTable, signature: Signature, members: Members) -> list[tuple[Branch, np.ndarray]]:
    """Each branch that the members take, with their rows. It raises for an item that the loop raises for."""
    if table.task.options.padding == "none" and signature.symbols:
        raise Refusal('it is mapped with padding="none"')
    found = [(branch, rows) for _, branch, rows in table.divide(signature, members.lengths, members.name)]
    if (row := next((rows[0] for branch, rows in found if branch.trace is None), None)) is not None:
        table.at_shape(signature, members.lengths[row].tolist(), lambda: members.name(row))
    return found


def outcomes_of(table: TraceTable, signature: Signature, members: Members, most_exact: float) -> list[Outcome]:
    """One outcome if it serves all the members. Or else each that they take, with those for exact shapes last."""
    by_trace: dict[ItemTrace, list[tuple[Branch, np.ndarray]]] = {}
    shapes: list[tuple[str, np.ndarray]] = []
    for branch, rows in divide(table, signature, members):
        if branch.trace is not None:
            by_trace.setdefault(branch.trace, []).append((branch, rows))
            continue
        distinct, which = np.unique(members.lengths[rows], axis=0, return_inverse=True)
        if len(shapes) + len(distinct) > most_exact:
            many = f", and the items have more than {most_exact} such shapes" if most_exact else ""
            raise Refusal(branch.reason + many)
        shapes += [(branch.reason, rows[which.ravel() == number]) for number in range(len(distinct))]
    found = []
    for trace, taken in by_trace.items():
        others = [branch for branch in table.branches.get(signature, ()) if branch.trace is trace]
        conditions = any_of(branch.conditions for branch in (*others, *(branch for branch, _ in taken)))
        rows = np.sort(np.concatenate([rows for _, rows in taken]))
        found.append(Outcome(trace, conditions, rows, [int(rows[0]) for _, rows in taken]))
    if len(found) > 1 and not shapes:
        for outcome in found:
            if all_hold(outcome.conditions, members.lengths).all():
                witnesses = [row for other in found for row in other.witnesses]
                return [outcome._replace(rows=np.arange(len(members.position)), witnesses=witnesses)]
    for reason, rows in shapes:
        lengths = members.lengths[rows[0]].tolist()
        trace = table.at_shape(signature, lengths, lambda row=rows[0]: members.name(row))
        same = tuple(Condition(sizes.sub(sizes.symbol(symbol), length), "==") for symbol, length in enumerate(lengths))
        found.append(Outcome(trace, same, rows, [int(rows[0])], reason))
    return found


def outcomes_in(
    cell: Cell, position: int, outcomes: Sequence[Outcome], members: Members, complete: bool
) -> list[Outcome]:
    """Those that the cell is to run. If the members are `complete`, no later batch brings it others."""
    if len(outcomes) == 1 and not outcomes[0].fallback:
        return list(outcomes)
    here = members.cell == position
    if complete and here.any():
        return [one._replace(rows=rows) for one in outcomes if len(rows := one.rows[here[one.rows]])]
    possible = [
        one for one in outcomes if here[one.rows].any() or not (one.fallback or _refuted(one.conditions, cell.bucket))
    ]
    return sorted(possible, key=lambda one: -len(one.rows))[:1] if complete else possible


def _refuted(conditions: Sequence[Any], bucket: Shape) -> bool:
    plain = (condition for condition in conditions if isinstance(condition, Condition))
    return any(Condition(condition.size, _OPPOSITES[condition.relation]).proven(bucket) for condition in plain)


def alternatives_of(cell: Cell, outcomes: Sequence[Outcome], members: Members, stacked: bool) -> AlternativeTraces:
    """The outcomes, with one record for their results. Each must give its shapes, which is a further condition."""
    first = outcomes[0].trace

    def form(trace: ItemTrace) -> object:
        types = [(len(leaf.dims), leaf.dtype, leaf.weak and not stacked) for leaf in trace.results]
        return trace.structure, types, trace.cuts

    def refusal(other: Outcome) -> Refusal:
        results = [Signature(trace.structure, trace.results, 0) for trace in (first, other.trace)]
        how = "shape, type or structure" if other.trace.cuts == first.cuts else "where an rs.Padded cuts them"
        guard = next(iter(outcomes[0].conditions or other.conditions))
        return Refusal(
            f"Python branches on a size ({guard}, for items {cell.signature}), and one Batch cannot hold the results "
            f"of both ways, which differ in {how}: {results[0]} and {results[1]}"
        )

    def common(leaf: int, axis: int) -> Size:
        own = [outcome.trace.results[leaf].dims[axis] for outcome in outcomes]
        for dim in dict.fromkeys([*own, *cell.signature.dims]):
            same = (all_hold(_equal(a, dim), members.lengths[one.rows]).all() for a, one in zip(own, outcomes))
            if all(same):
                return dim
        raise refusal(next(one for dim, one in zip(own, outcomes) if dim != own[0]))

    if first.phased:
        raise Refusal("Python branches on a size, and with axis_name the items of one bucket must all go one way")
    if odd := next((outcome for outcome in outcomes if form(outcome.trace) != form(first)), None):
        raise refusal(odd)
    results: list[Leaf] = [
        leaf._replace(dims=tuple(common(number, axis) for axis in range(len(leaf.dims))))
        for number, leaf in enumerate(first.results)
    ]
    options = []
    for outcome in outcomes:
        pairs = (pair for own, leaf in zip(outcome.trace.results, results) for pair in zip(own.dims, leaf.dims))
        fitting = () if outcome.fallback else (condition for pair in pairs for condition in _equal(*pair))
        conditions = dict.fromkeys((*outcome.conditions, *fitting))
        options.append((outcome.trace, tuple(one for one in conditions if not one.proven(cell.bucket))))
    return AlternativeTraces(tuple(options), tuple(results))


def _equal(left: Size, right: Size) -> list[Condition]:
    return [] if left == right else [Condition(sizes.sub(left, right), "==")]
