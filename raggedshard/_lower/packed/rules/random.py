"""Random bits for rows. They count by the linear index in the item's true shape, so they are the loop's."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from raggedshard._jax import compat
from raggedshard._lower.packed.nodes import Block, Node, axis_of, row_shape, rule
from raggedshard._lower.packed.rules.rowwise import each_row, is_rows, place, row_node
from raggedshard._trace.walk import dtype_of, shape_of


@rule("random_bits random_split")
def draw(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    (key,) = eqn.invars
    (out,) = eqn.outvars
    if is_rows(key):
        return each_row(eqn, shared)
    if not is_rows(out):
        return None
    keys = len(shape_of(key))
    ragged = axis_of(out)

    def emit(block: Block, key: jax.Array) -> jax.Array:
        shape = (block.rows, *row_shape(out))
        data = jax.random.key_data(block.repeated(key) if shared[0] else key)
        index = lax.full(shape, 0, np.int32)
        for axis, dim in list(enumerate(shape_of(out)))[keys:]:
            own = lax.broadcasted_iota(np.int32, shape, place(axis, ragged))
            index = index * block.along(block.size(dim), shape)
            index += block.along(block.position, shape) if axis == ragged else own
        halves = [lax.broadcast_in_dim(data[..., half], shape, range(1 + keys)) for half in (0, 1)]
        high, low = threefry2x32_p.bind(*halves, lax.full(shape, 0, np.uint32), index.astype(np.uint32))
        if eqn.primitive.name == "random_split":
            return compat.wrap_keys(jnp.stack([high, low], axis=-1), dtype_of(out))
        if eqn.params["bit_width"] == 64:
            return high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64)
        return (high ^ low).astype(dtype_of(out))

    return row_node(eqn, shared, emit)
