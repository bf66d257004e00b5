"""Keep `x * mask` a select, as XLA makes it for one item, so that a false mask gives 0 even for a NaN.

XLA looks for a product with a converted boolean. Where a tile's items share the mask, a broadcast hides that from it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from raggedshard._lower.padded.registry import Op
from raggedshard._trace.walk import shape_of


def makes_mask(eqn: JaxprEqn) -> bool:
    """Whether it converts booleans to floats."""
    if eqn.primitive.name != "convert_element_type":
        return False
    source = getattr(eqn.invars[0].aval, "dtype", None)
    return source == jnp.bool_ and jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)


def masked(op: Op, masks: set[Var]) -> jax.Array | None:
    """The result, if this is a product with one of `masks` in which nothing is broadcast or converted."""
    if op.name != "mul" or op.params.get("out_dtype") is not None:
        return None
    for atom, mask, x in zip(op.eqn.invars, op.args, reversed(op.args)):
        if (
            isinstance(atom, Var)
            and atom in masks
            and shape_of(atom) == op.out_dims
            and jnp.shape(x) == jnp.shape(mask)
        ):
            return lax.select(mask != 0, x, jnp.zeros_like(x))
    return None
