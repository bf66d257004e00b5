"""Reductions: within each row, over each item's rows, or over the rows of all items."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._base.leaves import is_inexact
from raggedshard._packed.flatten import unless_unused
from raggedshard._packed.nodes import ITEMS, Block, Node, axis_of, domain_of, rule
from raggedshard._packed.rules.rowwise import is_rows, place, row_node
from raggedshard._padded.extent import fenced, highest, lowest, select
from raggedshard._padded.registry import rebind

_LONGEST_RUN = 2**11  # Of terms that are added one by one. Longer ones would lose digits.
_SCATTERS = {
    "reduce_sum": (lax.scatter_add, lambda _: 0),
    "reduce_prod": (lax.scatter_mul, lambda _: 1),
    "reduce_max": (lax.scatter_max, lowest),
    "reduce_min": (lax.scatter_min, highest),
    "reduce_or": (lax.scatter_max, lowest),
    "reduce_and": (lax.scatter_min, highest),
}
_COMBINES = {lax.scatter_add: lax.add, lax.scatter_mul: lax.mul, lax.scatter_max: lax.max, lax.scatter_min: lax.min}


def counted(block: Block, x: Any, *used: Any) -> Any:
    """What of a block counts towards a total. Zero times NaN is NaN, so dead rows are replaced and not scaled."""
    x = unless_unused(x, block.along(used[0], x.shape)) if used else x
    return select(block.along(block.live, x.shape), x, 0)


def _by_item(scatter: Any, buffer: Any, rows: Any, item: Any, kept: Any) -> Any:
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, rows.ndim)), (0,), (0,))
    return scatter(buffer, select(kept, item, len(buffer))[:, None], rows.astype(buffer.dtype), numbers, mode="drop")


def _of_one_item(block: Block, name: str, buffer: Any, rows: Any, axes: Sequence[int] = ()) -> Any:
    """For a block with a `sole` item. Whole rows are combined first, which is far faster, and `axes` only then."""
    rows = select(block.along(block.live, rows.shape), rows.astype(buffer.dtype), _SCATTERS[name][1](buffer.dtype))
    row = (reduce := getattr(lax, name))(rows, [0])[None]
    row = _COMBINES[_SCATTERS[name][0]](block.of_item(buffer)[:1], reduce(fenced(row), axes) if axes else row)
    return lax.dynamic_update_slice_in_dim(buffer, row, block.sole, 0, allow_negative_indices=False)


def add_by_item(block: Block, buffer: Any, rows: Any) -> Any:
    if block.sole is not None:
        return _of_one_item(block, "reduce_sum", buffer, rows)
    if block.pack.longest <= _LONGEST_RUN:
        return _by_item(lax.scatter_add, buffer, rows, block.item, block.live)
    # A long item comes first in all its blocks but one. Its rows are summed by block, and then added as one.
    first, rows = block.live & (block.item == block.item[0]), rows.astype(buffer.dtype)
    buffer = buffer.at[block.item[0]].add(lax.reduce_sum(select(block.along(first, rows.shape), rows, 0), [0]))
    return _by_item(lax.scatter_add, buffer, rows, block.item, block.live & ~first)


def _fixed_axes(eqn: Any) -> tuple[int, ...]:
    ragged = axis_of(eqn.invars[0])
    return tuple(place(int(axis), ragged) for axis in eqn.params["axes"] if axis != ragged)


@rule("reduce_xor " + " ".join(_SCATTERS))
def reduction(eqn: Any, shared: Sequence[bool]) -> Node | None:
    (x,), name, axes = eqn.invars, eqn.primitive.name, _fixed_axes(eqn)
    if len(axes) == len(eqn.params["axes"]):
        return row_node(eqn, shared, lambda _, x: rebind(eqn, [x], axes=axes))
    is_bitwise = name in ("reduce_or", "reduce_and") and x.aval.dtype != np.bool_
    if name not in _SCATTERS or is_bitwise or (name != "reduce_sum" and jnp.iscomplexobj(x.aval)):
        return None
    scatter, identity = _SCATTERS[name]

    def emit(block: Block, buffer: Any, rows: Any) -> Any:
        if block.sole is not None:
            return _of_one_item(block, name, buffer, rows, axes)
        rows = rebind(eqn, [rows.astype(buffer.dtype)], axes=axes) if axes else rows
        if name == "reduce_sum" and is_inexact(rows.dtype):
            return add_by_item(block, buffer, rows)
        return _by_item(scatter, buffer, rows, block.item, block.live)

    return Node(eqn, "segment", domain_of(x), emit, identity=identity(x.aval.dtype))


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
