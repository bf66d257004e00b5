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
    if out == "batch":
        (outcome,) = outcomes
        return _finished([outcome.reduced], terms), outcome.parts[0]
    traced_stack = out == "stack" and compat.tracing()
    if traced_stack:
        outcomes = list(outcomes)
        if len(outcomes) == 1 and (placement_of(outcomes[0].parts[0]) is None or stackable(outcomes[0].layout)):
            return _finished([outcomes[0].reduced], terms), _stacked(outcomes[0])
    totals, items, index = [], [], [np.zeros(0, np.int64)]
    for outcome in outcomes:
        totals.append(outcome.reduced)
        if out is not None:
            placement = own_placement(outcome.parts[0], "a list of results")
            items += _items(outcome, placement, out == "jax" or traced_stack, copy)
            index.append(placement.index)
        del outcome  # Or its slabs would be held while the next launch is packed.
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


def _stacked(outcome: Outcome) -> Any:
    """Traced results, stacked straight from the slabs."""
    stacked, placement = stack_batch(outcome.layout, outcome.parts), placement_of(outcome.parts[0])
    if placement is None:
        return stacked
    return jax.tree.map(lambda x: x[: len(placement.index)] if isinstance(x, jax.Array) else x, stacked)
