"""From the outcomes of launches to what the caller asked for."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from raggedshard._base import compat
from raggedshard._base.leaves import Structure
from raggedshard._run import reduce
from raggedshard._run.launch import Outcome
from raggedshard._slab.batch import own_placement, placement_of
from raggedshard._slab.stack import stack_batch, stackable
from raggedshard._slab.unpack import build_items, in_input_order, read_leaves, stack_items


def reduced(outcomes: Sequence[Outcome], terms: Structure | None) -> tuple[Any, ...] | None:
    """The finished terms, or `None` if no function was traced."""
    if not outcomes or outcomes[0].reduced is None:
        return None
    if len(outcomes) == 1:
        return outcomes[0].reduced.value()
    return reduce.combine(terms, [outcome.reduced for outcome in outcomes]).value()


def _items(outcomes: Sequence[Outcome], as_jax: bool) -> list[Any]:
    placements = [own_placement(outcome.parts[0], "a list of results") for outcome in outcomes]
    results = []
    for outcome, placement in zip(outcomes, placements):
        runs = [
            (shares[0][0], list(itertools.chain.from_iterable(columns for _, columns in shares)))
            for shares in zip(*(read_leaves(part, placement, as_jax) for part in outcome.parts))
        ]
        results += build_items(outcome.layout, placement, runs, outcome.parts[0]._host.texts)
    return in_input_order(results, np.concatenate([np.zeros(0, int), *(placement.index for placement in placements)]))


def per_item(outcomes: Sequence[Outcome], out: str) -> Any:
    if out == "batch":
        return outcomes[0].parts[0]
    if out != "stack":
        return _items(outcomes, as_jax=out == "jax")
    if len(outcomes) == 1 and compat.tracing():
        (_, layout, parts), placement = outcomes[0], placement_of(outcomes[0].parts[0])
        if placement is None:
            return stack_batch(layout, parts)
        if stackable(layout):
            count = len(placement.index)
            return jax.tree.map(lambda x: x[:count] if isinstance(x, jax.Array) else x, stack_batch(layout, parts))
    return stack_items(_items(outcomes, as_jax=compat.tracing()))
