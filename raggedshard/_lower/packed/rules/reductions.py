"""Reductions: within each row, over each item's rows, or over the rows of all items."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._lower.packed.flatten import unless_unused
from raggedshard._lower.packed.nodes import ITEMS, REDUCTIONS, Block, Emit, Node, axis_of, domain_of, rule
from raggedshard._lower.packed.rules.rowwise import place, row_node
from raggedshard._lower.padded.extent import select
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import dtype_of


def counted(block: Block, x: jax.Array, *used: jax.Array) -> jax.Array:
    """With zeros where a block must add nothing to a total: in rows that are not live, and as `unless_unused` has."""
    return block.only_live(unless_unused(x, block.along(used[0], x.shape)) if used else x)


def with_terms(total: jax.Array, real: jax.Array | None, terms: jax.Array, *used: jax.Array) -> jax.Array:
    """Add a tile's terms, one for each item. Only the `real` ones count, or all if that is `None`."""
    if used:
        terms = unless_unused(terms, lax.broadcast_in_dim(used[0], terms.shape, [0]))
    if real is not None:
        terms = select(lax.broadcast_in_dim(real, terms.shape, [0]), terms, 0)
    return total + lax.reduce_sum(terms.astype(total.dtype), [0])


def _fixed_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    ragged = axis_of(eqn.invars[0])
    return tuple(place(int(axis), ragged) for axis in eqn.params["axes"] if axis != ragged)


@rule("reduce_xor " + " ".join(REDUCTIONS))
def reduction(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    (x,) = eqn.invars
    name = eqn.primitive.name
    axes = _fixed_axes(eqn)
    if len(axes) == len(eqn.params["axes"]):
        return row_node(eqn, shared, lambda _, x: rebind(eqn, [x], axes=axes))
    is_bitwise = name in ("reduce_or", "reduce_and") and dtype_of(x) != np.bool_
    if (
        name not in REDUCTIONS
        or is_bitwise
        or (name != "reduce_sum" and jnp.issubdtype(dtype_of(x), np.complexfloating))
    ):
        return None

    def emit(block: Block, buffer: jax.Array, rows: jax.Array) -> jax.Array:
        return block.reduce_by_item(name, buffer, rows, axes)

    return Node(eqn, "segment", domain_of(x), emit, identity=REDUCTIONS[name].identity(dtype_of(x)))


def _summing(axes: Sequence[int]) -> Emit:
    def emit(block: Block, total: jax.Array, rows: jax.Array, *used: jax.Array) -> jax.Array:
        return total + lax.reduce_sum(counted(block, rows, *used).astype(total.dtype), (0, *axes))

    return emit


def summed_rows(eqn: JaxprEqn) -> Node | None:
    """The sum over all items of a sum along the ragged axis."""
    domain = domain_of(eqn.invars[0])
    return None if domain in (None, ITEMS) else Node(eqn, "sum", domain, _summing(_fixed_axes(eqn)))


def summed_items(eqn: JaxprEqn) -> Node:
    """The sum over all items of the operand."""
    return Node(eqn, "sum", ITEMS, _summing(()))
