"""Products: of rows with a weight, of rows with rows, and of rows summed by item or over all items."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._jax.types import Atom
from raggedshard._lower.packed.nodes import ITEMS, Block, Node, axis_of, domain_of, rule, width
from raggedshard._lower.packed.rules.reductions import counted
from raggedshard._lower.packed.rules.rowwise import is_rows, row_node
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import shape_of

Labels: TypeAlias = list[tuple[int, int] | str]  # One for each axis, as in `einsum`.
_ROW = "row"


def _labels(eqn: JaxprEqn, shared: Sequence[bool]) -> tuple[Labels, Labels, Labels]:
    """For the two operands as a block has them, and for the result's fixed axes."""
    contracted, batched = eqn.params["dimension_numbers"]
    left, right = ([(side, axis) for axis in range(len(shape_of(var)))] for side, var in enumerate(eqn.invars))
    for ours, theirs in (*zip(*contracted), *zip(*batched)):
        right[theirs] = left[ours]
    out = [left[axis] for axis in batched[0]]
    out += [x for x in left if x not in right] + [x for x in right if x not in left]

    def in_block(labels: Sequence[tuple[int, int]], var: Atom, has_rows: bool) -> Labels:
        fixed: Labels = [label for axis, label in enumerate(labels) if axis != axis_of(var)]
        return [_ROW, *fixed] if has_rows else fixed

    x, y = eqn.invars
    return in_block(left, x, not shared[0]), in_block(right, y, not shared[1]), in_block(out, eqn.outvars[0], False)


def _multiply(
    eqn: JaxprEqn, x: jax.Array, left: Labels, y: jax.Array, right: Labels, out: Labels, **changes: np.dtype
) -> jax.Array:
    both = [label for label in left if label in right]
    summed = [label for label in both if label not in out]
    batched = [label for label in both if label in out]
    numbers = tuple(tuple(tuple(map(side.index, labels)) for side in (left, right)) for labels in (summed, batched))
    order = [*batched, *(x for x in left if x not in both), *(x for x in right if x not in both)]
    return lax.transpose(rebind(eqn, [x, y], dimension_numbers=numbers, **changes), list(map(order.index, out)))


def _sums_rows(eqn: JaxprEqn) -> bool:
    return is_rows(eqn.invars[0]) and axis_of(eqn.invars[0]) in eqn.params["dimension_numbers"][0][0]


@rule("dot_general")
def product(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    left, right, out = _labels(eqn, shared)
    (result,) = eqn.outvars

    def emit(_: Block, x: jax.Array, y: jax.Array, **changes: np.dtype) -> jax.Array:
        if shared[0] and eqn.params["precision"] is None:  # With the rows on the left, nothing is transposed.
            return _multiply(eqn, y, right, x, left, [_ROW, *out], **changes)
        return _multiply(eqn, x, left, y, right, [_ROW, *out], **changes)

    def by_item(block: Block, buffer: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return block.reduce_by_item("reduce_sum", buffer, emit(block, x, y, preferred_element_type=buffer.dtype))

    if not _sums_rows(eqn):
        node = row_node(eqn, shared, emit)
        if node is not None:
            node.product = any(shared) and node.domain != ITEMS
        return node
    small = width(result) <= 4 * max(map(width, eqn.invars))  # Or each row would make a whole matrix.
    return (
        Node(eqn, "segment", domain_of(eqn.invars[0]), by_item, identity=0) if small and not is_rows(result) else None
    )


def summed_product(eqn: JaxprEqn) -> Node | None:
    """The sum over all items of a product, as one product over their rows."""
    domain = domain_of(eqn.invars[0])
    if domain is None or domain != domain_of(eqn.invars[1]) or not (domain == ITEMS or _sums_rows(eqn)):
        return None
    left, right, out = _labels(eqn, [False, False])

    def emit(block: Block, total: jax.Array, x: jax.Array, y: jax.Array, *used: jax.Array) -> jax.Array:
        x, y = counted(block, x, *used), counted(block, y, *used)
        return total + _multiply(eqn, x, left, y, right, out, preferred_element_type=total.dtype)

    return Node(eqn, "sum", domain, emit, product=domain != ITEMS)
