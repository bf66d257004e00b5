"""A product of a few rows with a large weight, as each step of a loop has.

The CPU's kernels repack their right operand in every call. With the weight on the left, and its summed axis last, it
is only read, and the product takes half as long.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from raggedshard._jax import compat
from raggedshard._lower.padded.extent import fenced

_MOST_ROWS = 64
_LEAST_WEIGHT = 2**16  # Elements.
_MOST_TURNED = 2**28  # Of all the weights, which are each held a second time.


class Weights:
    """The matrices that all items share in one loop, each with its transpose. That is made before the loop."""

    def __init__(self, shared: Sequence[jax.Array] = ()) -> None:
        large = [x for x in shared if np.ndim(x) == 2 and x.dtype == np.float32 and x.size >= _LEAST_WEIGHT]
        self.elements = sum(x.size for x in large)
        self._pairs = {id(x): (x, jnp.transpose(x)) for x in large if self.elements <= _MOST_TURNED}

    def apply(self, eqn: JaxprEqn, args: Sequence[jax.Array], rows: int) -> jax.Array | None:
        """The result of a transpose or a product of one of them, for a tile of that many `rows`."""
        sides = [side for side, x in enumerate(args[:2]) if id(x) in self._pairs]
        if len(sides) != 1:
            return None
        (side,) = sides
        weight, turned = self._pairs[id(args[side])]
        if eqn.primitive.name == "transpose" and tuple(eqn.params["permutation"]) == (1, 0):
            self._pairs[id(turned)] = turned, weight
            return turned
        if eqn.primitive.name != "dot_general":
            return None
        summed, batched = eqn.params["dimension_numbers"]
        x = args[1 - side]
        if batched[0] or len(summed[0]) != 1 or rows * np.size(x) > _MOST_ROWS * weight.shape[summed[side][0]]:
            return None
        left = weight if summed[side][0] == 1 else turned
        numbers = ((1,), tuple(summed[1 - side])), ((), ())
        product = fenced(
            compat.bind(eqn, [left, x], eqn.params | {"dimension_numbers": numbers})
        )  # Or it is swapped back.
        return jnp.moveaxis(product, 0, -1) if side else product
