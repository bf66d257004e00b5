"""From the outcomes of launches to what the caller asked for."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from raggedshard._base import compat
from raggedshard._base.leaves import Structure
from raggedshard._plan.layout import Placement
from raggedshard._run import reduce
from raggedshard._run.launch import Outcome
from raggedshard._slab.batch import own_placement, placement_of
from raggedshard._slab.stack import stack_batch, stackable
from raggedshard._slab.unpack import build_items, in_input_order, read_leaves, stack_items


def gather(
    outcomes: Iterable[Outcome], terms: Structure | None, out: str | None, copy: bool
) -> tuple[tuple[Any, ...] | None, Any]:
    """The finished terms, if a function was traced, and the per-item results, if there is an `out`.

    With `copy`, results are no views of their launch's slabs, which are freed before the next launch is packed.
    """
    traced_stack = out == "stack" and compat.tracing()
    if out == "batch" or traced_stack:
        outcomes = list(outcomes)
        if len(outcomes) == 1 and (whole := _stacked(outcomes[0]) if traced_stack else outcomes[0].parts[:1]):
            return _finished([outcomes[0].reduced], terms), whole[0]
    totals, items, index = [], [], [np.zeros(0, np.int64)]
    for outcome in outcomes:
        totals.append(outcome.reduced)
        if out is not None:
            placement = own_placement(outcome.parts[0], "a list of results")
            items += _items(outcome, placement, out == "jax" or traced_stack, copy)
            index.append(placement.index)
        del outcome
    items = in_input_order(items, np.concatenate(index))
    return _finished(totals, terms), None if out is None else stack_items(items) if out == "stack" else items


def _finished(totals: Sequence[Any], terms: Structure | None) -> tuple[Any, ...] | None:
    if not totals or totals[0] is None:
        return None
    return (totals[0] if len(totals) == 1 else reduce.combine(terms, totals)).value()


def _items(outcome: Outcome, placement: Placement, as_jax: bool, copy: bool) -> list[Any]:
    runs = [
        (shares[0][0], list(itertools.chain.from_iterable(columns for _, columns in shares)))
        for shares in zip(*(read_leaves(part, placement, as_jax, copy) for part in outcome.parts))
    ]
    return build_items(outcome.layout, placement, runs, outcome.parts[0]._host.texts)


def _stacked(outcome: Outcome) -> list[Any]:
    """Traced results stacked straight from the slabs, alone in a list; an empty one if they must go item by item."""
    (_, layout, parts), placement = outcome, placement_of(outcome.parts[0])
    if placement is None:
        return [stack_batch(layout, parts)]
    if not stackable(layout):
        return []
    count = len(placement.index)
    return [jax.tree.map(lambda x: x[:count] if isinstance(x, jax.Array) else x, stack_batch(layout, parts))]
