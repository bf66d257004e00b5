"""Cut a source's items into batches, by count or by cost."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch.folding import Level, Lineage, fold
from raggedshard._batch.items import NUMBERS, Items, read_items
from raggedshard._core.leaves import outside_modules
from raggedshard._feed.sources import Cursor, Entries, Entry, Source
from raggedshard._plan.costs import ask_cost


class Batching(NamedTuple):
    """The arguments that decide which items make up each batch."""

    batch_size: int | None
    budget: float | None
    shuffle: bool
    seed: int
    drop_last: bool
    shard: bool


class Chunk(NamedTuple):
    """One process's items for one batch."""

    items: Items | Level
    positions: list[int]
    cursor: Cursor  # After them.
    opening: int | None  # A digest of the first item, on which processes that share a source must agree.


def cost_of(entry: Entry, cost: Callable[[Any], float] | None) -> float:
    """As the planner has it: the user's cost of the item's shapes, or else its number of elements."""
    leaves, treedef = jax.tree.flatten(entry.item)
    shapes = [
        tuple(np.shape(leaf)) if _is_packed(leaf, is_data) else None
        for leaf, is_data in zip(leaves, outside_modules(treedef))
    ]
    if cost is None:
        return sum(float(np.prod(shape)) for shape in shapes if shape is not None)
    return ask_cost(cost, treedef.unflatten(shapes), f"item {entry.position}")


def _is_packed(leaf: object, is_data: bool) -> bool:
    return (is_data and type(leaf) in NUMBERS) or (hasattr(leaf, "__array__") and not isinstance(leaf, (str, type)))


def chunks(
    source: Source,
    entries: Entries,
    cursor: Cursor,
    batching: Batching,
    cost: Callable[[Any], float] | None,
    most: int | None,
    lineage: Lineage | None,
    is_stopped: Callable[[], bool],
) -> Generator[Chunk, None, None]:
    """The rest of an epoch, and then empty chunks for as long as other processes have more.

    A chunk is full at `most` items, if not at the budget. If the `lineage` says so, the items' lists are folded.
    """
    held: list[Entry] = []
    spent = 0.0
    mark = cursor.mark

    def chunk(entries: list[Entry], cursor: Cursor) -> Chunk:
        positions = [entry.position for entry in entries]
        given = [entry.item for entry in entries]
        level = fold(given, lineage) if lineage and lineage.is_read_folded else None
        items = level or read_items(given, name=lambda row: f"Item {positions[row]}")
        return Chunk(items, positions, cursor, source.opening() if batching.shard else None)

    def update_mark(place: int) -> None:
        nonlocal mark
        found = source.mark()
        if found.place <= place:  # The source is further on while items that were read ahead are replayed.
            mark = found

    try:
        for entry in entries:
            if is_stopped():
                return
            if batching.budget is not None:
                price = cost_of(entry, cost)
                if held and spent + price > batching.budget:
                    cursor = Cursor(entry.place, mark)
                    yield chunk(held, cursor)
                    held = []
                    spent = 0.0
                    update_mark(entry.place + 1)
                spent += price
            held.append(entry)
            if len(held) == most:
                update_mark(entry.place + 1)
                cursor = Cursor(entry.place + 1, mark)
                yield chunk(held, cursor)
                held = []
                spent = 0.0
    finally:
        entries.close()
    if held and (not batching.drop_last or spent >= (batching.budget or np.inf)):
        cursor = Cursor(held[-1].place + 1, mark)
        yield chunk(held, cursor)
    while True:
        yield chunk([], cursor)
