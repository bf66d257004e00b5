"""Operations that combine elements along an axis: fill its padding with their identity."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._jax import compat
from raggedshard._lower.padded.extent import highest, lowest
from raggedshard._lower.padded.registry import Op, Results, rule
from raggedshard._lower.padded.softmax import unzeroed


def _all_bits(dtype: np.dtype) -> ArrayLike:
    return np.invert(np.zeros((), dtype))


def _reduction(identity: Callable[[np.dtype], ArrayLike], op: Op) -> jax.Array:
    axes = op.params["axes"] if "axes" in op.params else [op.params["axis"]]
    return op.bind(op.filled(0, identity(op.args[0].dtype), axes))


# Ties in an arg-reduction go to the first index, so real data wins even where it equals the identity.
for _names, _identity in {
    "reduce_or reduce_xor cumsum": lambda _: 0,
    "cumprod": lambda _: 1,
    "reduce_and": _all_bits,
    "reduce_max argmax cummax cumlogsumexp": lowest,
    "reduce_min argmin cummin": highest,
}.items():
    rule("Reductions", _names)(functools.partial(_reduction, _identity))


@rule("Reductions", "reduce_sum")
def total(op: Op) -> jax.Array:
    return op.bind(op.filled(0, 0, unzeroed(op, 0, op.params["axes"])))


@rule("Reductions", "psum pmax pmin")
def collective(op: Op) -> Results:
    """Over an axis of the function's own `vmap`, which has become a positional one."""
    axes = [axis for axis in op.params["axes"] if isinstance(axis, int)]
    identity = {"psum": lambda _: 0, "pmax": lowest, "pmin": highest}[op.name]
    return op.bind(*(op.filled(operand, identity(x.dtype), axes) for operand, x in enumerate(op.args)))


@rule("Reductions", "reduce_prod")
def product(op: Op) -> jax.Array:
    """A complex 1 is no identity: it turns an infinity into NaN. So padding is stepped over."""
    (x,) = op.args
    (dims,) = op.dims
    axes = op.params["axes"]
    real = op.extent.mask(x.shape, dims, axes) if jnp.iscomplexobj(x) else None
    if real is None:
        return op.bind(op.filled(0, 1, axes))

    def times(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Each is a factor, and whether it is real."""
        return lax.select(a[1] & b[1], a[0] * b[0], lax.select(b[1], b[0], a[0])), a[1] | b[1]

    # As in the loop, the product of several starts from 1, and one element is its own product.
    several = op.extent.true(math.prod(dims[axis] for axis in axes)) != 1
    one = np.ones((), x.dtype)
    ahead = [(int(axis == axes[0]), 0, 0) for axis in range(x.ndim)]
    operands = lax.pad(x, one, ahead), lax.pad(real, jnp.asarray(several), ahead)
    return lax.reduce(operands, (one, np.False_), times, axes)[0]  # `vmap` takes no initial value that varies.


def identities(op: Op) -> list[jax.Array]:
    """The initial values of a general reduction. JAX demands identities, but does not check."""
    initial = op.args[len(op.args) // 2 :]
    if not any(isinstance(value, compat.Tracer) for value in initial):
        with compat.eagerly(), jax.sharding.use_abstract_mesh(compat.NO_MESH):
            twice = compat.eval_jaxpr(*compat.open_jaxpr(op.params["jaxpr"]), [*initial, *initial])
            if not all(np.array_equal(a, b) for a, b in zip(twice, initial)):
                op.refuse("with an initial value that is no identity")
    return initial


@rule("Reductions", "reduce")
def general_reduction(op: Op) -> list[jax.Array]:
    initial = identities(op)
    return op.bind(*(op.filled(i, value, op.params["dimensions"]) for i, value in enumerate(initial)), *initial)
