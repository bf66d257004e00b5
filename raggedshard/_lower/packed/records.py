"""How stages read the items' leaves and write their results."""

from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax

from raggedshard._core.sizes import Shape
from raggedshard._lower.packed.nodes import Block, Node
from raggedshard._trace.walk import shape_of

Slabs: TypeAlias = list[dict[str, jax.Array]]  # By set of results.


class Outcome(NamedTuple):
    """What a stage gives: the values that it stores, the totals that it adds to, and the slabs if it writes any."""

    stored: list[Any]  # In the emitter's own form.
    totals: list[jax.Array]
    slabs: Slabs


class RecordsOfItems(Protocol):
    """A pytree that knows where the items lie in the slabs. `_run/program/records.py` has the one there is."""

    def lengths(self, cell: jax.Array, slots: jax.Array) -> dict[Any, jax.Array]: ...
    def of_pack(self, cell: jax.Array, slots: jax.Array, offsets: dict[Any, jax.Array]) -> Self: ...
    def picked(self, items: jax.Array) -> Self: ...
    def after(self, count: jax.Array) -> Self: ...
    def read_rows(self, position: int, block: Block) -> jax.Array: ...
    def read_item(self, position: int, item: jax.Array, bucket: Shape) -> jax.Array: ...
    def write_rows(self, slabs: Slabs, position: int, block: Block, values: jax.Array) -> Slabs: ...
    def write_items(
        self, slabs: Slabs, position: int, items: jax.Array, real: jax.Array | None, values: jax.Array
    ) -> Slabs: ...


Records = TypeVar("Records", bound=RecordsOfItems)
Told = TypeVar("Told")  # What a progress bar has been told.


def leaf_rows(node: Node, block: Block, records: RecordsOfItems) -> jax.Array:
    """The first two inputs are the item's position in the call, and its lengths."""
    position = node.eqn.params["position"]
    if position >= 2:
        return records.read_rows(position - 2, block)
    slots = block.of_item(block.pack.slots)
    return slots[:, 0] if position == 0 else slots[:, 1 : 1 + shape_of(node.outvars[0])[0]]


def leaf_of_item(node: Node, item: jax.Array, slot: jax.Array, bucket: Shape, records: RecordsOfItems) -> jax.Array:
    """As `leaf_rows`, for one item at a bucket's shape."""
    position = node.eqn.params["position"]
    if position >= 2:
        return records.read_item(position - 2, item, bucket)
    return slot[0] if position == 0 else slot[1 : 1 + len(bucket)]
