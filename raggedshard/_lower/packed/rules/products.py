"""Products: of rows with a weight, of rows with rows, and of rows summed by item or over all items."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from raggedshard._lower.packed.nodes import ITEMS, Block, Node, axis_of, domain_of, rule, width
from raggedshard._lower.packed.rules.reductions import counted
from raggedshard._lower.packed.rules.rowwise import is_rows, row_node
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import shape_of

Labels = list[Any]  # One for each axis, as in `einsum`.
_ROW = "row"


def _labels(eqn: Any, shared: Sequence[bool]) -> tuple[Labels, Labels, Labels]:
    """For the two operands as a block has them, and for the result's fixed axes."""
    contracted, batched = eqn.params["dimension_numbers"]
    left, right = ([(side, axis) for axis in range(len(shape_of(var)))] for side, var in enumerate(eqn.invars))
    for ours, theirs in (*zip(*contracted), *zip(*batched)):
        right[theirs] = left[ours]
    out = (
        [left[axis] for axis in batched[0]] + [x for x in left if x not in right] + [x for x in right if x not in left]
    )
    first, second, out = (
        [label for axis, label in enumerate(labels) if axis != axis_of(var)]
        for labels, var in zip((left, right, out), (*eqn.invars, *eqn.outvars))
    )
    return [_ROW] * (not shared[0]) + first, [_ROW] * (not shared[1]) + second, out


def _multiply(eqn: Any, x: Any, left: Labels, y: Any, right: Labels, out: Labels, **changes: Any) -> Any:
    both = [label for label in left if label in right]
    summed, batched = [x for x in both if x not in out], [x for x in both if x in out]
    numbers = tuple(tuple(tuple(map(side.index, labels)) for side in (left, right)) for labels in (summed, batched))
    order = [*batched, *(x for x in left if x not in both), *(x for x in right if x not in both)]
    return lax.transpose(rebind(eqn, [x, y], dimension_numbers=numbers, **changes), list(map(order.index, out)))


def _sums_rows(eqn: Any) -> bool:
    return is_rows(eqn.invars[0]) and axis_of(eqn.invars[0]) in eqn.params["dimension_numbers"][0][0]


@rule("dot_general")
def product(eqn: Any, shared: Sequence[bool]) -> Node | None:
    left, right, out = _labels(eqn, shared)
    (result,), domain = eqn.outvars, domain_of(eqn.invars[0])

    def emit(_: Block, x: Any, y: Any, **changes: Any) -> Any:
        if shared[0] and eqn.params["precision"] is None:  # With the rows on the left, nothing is transposed.
            return _multiply(eqn, y, right, x, left, [_ROW, *out], **changes)
        return _multiply(eqn, x, left, y, right, [_ROW, *out], **changes)

    def by_item(block: Block, buffer: Any, x: Any, y: Any) -> Any:
        return block.reduce_by_item("reduce_sum", buffer, emit(block, x, y, preferred_element_type=buffer.dtype))

    if not _sums_rows(eqn):
        if (node := row_node(eqn, shared, emit)) is not None:
            node.product = any(shared) and node.domain != ITEMS
        return node
    small = width(result) <= 4 * max(map(width, eqn.invars))  # Or each row would make a whole matrix.
    return Node(eqn, "segment", domain, by_item, identity=0) if small and not is_rows(result) else None


def summed_product(eqn: Any) -> Node | None:
    """The sum over all items of a product, as one product over their rows."""
    domain = domain_of(eqn.invars[0])
    if domain is None or domain != domain_of(eqn.invars[1]) or not (domain == ITEMS or _sums_rows(eqn)):
        return None
    left, right, out = _labels(eqn, [False, False])

    def emit(block: Block, total: Any, x: Any, y: Any, *used: Any) -> Any:
        x, y = counted(block, x, *used), counted(block, y, *used)
        return total + _multiply(eqn, x, left, y, right, out, preferred_element_type=total.dtype)

    return Node(eqn, "sum", domain, emit, product=domain != ITEMS)
