"""Reductions: within each row, over each item's rows, or over the rows of all items."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._lower.packed.flatten import unless_unused
from raggedshard._lower.packed.nodes import ITEMS, REDUCTIONS, Block, Node, axis_of, domain_of, rule
from raggedshard._lower.packed.rules.rowwise import is_rows, place, row_node
from raggedshard._lower.padded.registry import rebind


def counted(block: Block, x: Any, *used: Any) -> Any:
    """What of a block counts towards a total."""
    return block.only_live(unless_unused(x, block.along(used[0], x.shape)) if used else x)


def _fixed_axes(eqn: Any) -> tuple[int, ...]:
    ragged = axis_of(eqn.invars[0])
    return tuple(place(int(axis), ragged) for axis in eqn.params["axes"] if axis != ragged)


@rule("reduce_xor " + " ".join(REDUCTIONS))
def reduction(eqn: Any, shared: Sequence[bool]) -> Node | None:
    (x,), name, axes = eqn.invars, eqn.primitive.name, _fixed_axes(eqn)
    if len(axes) == len(eqn.params["axes"]):
        return row_node(eqn, shared, lambda _, x: rebind(eqn, [x], axes=axes))
    is_bitwise = name in ("reduce_or", "reduce_and") and x.aval.dtype != np.bool_
    if name not in REDUCTIONS or is_bitwise or (name != "reduce_sum" and jnp.iscomplexobj(x.aval)):
        return None

    def emit(block: Block, buffer: Any, rows: Any) -> Any:
        return block.reduce_by_item(name, buffer, rows, axes)

    return Node(eqn, "segment", domain_of(x), emit, identity=REDUCTIONS[name].identity(x.aval.dtype))


def summed_rows(eqn: Any) -> Node | None:
    """The sum over all items of a sum along the ragged axis."""
    (x,), axes = eqn.invars, _fixed_axes(eqn)

    def emit(block: Block, total: Any, rows: Any, *used: Any) -> Any:
        return total + lax.reduce_sum(counted(block, rows, *used).astype(total.dtype), (0, *axes))

    return Node(eqn, "sum", domain_of(x), emit) if domain_of(x) is not None and is_rows(x) else None


def summed_items(eqn: Any) -> Node:
    """The sum over all items of the operand."""

    def emit(block: Block, total: Any, rows: Any, *used: Any) -> Any:
        return total + lax.reduce_sum(counted(block, rows, *used).astype(total.dtype), (0,))

    return Node(eqn, "sum", ITEMS, emit)
