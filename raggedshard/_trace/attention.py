"""Attention as a primitive, with a derivative that keeps no weights, so that one kernel can run each direction.

Queries are `(queries, heads, width)`, and keys and values `(keys, heads, width)`, with as many heads or a divisor.
Only symbolic traces hold these primitives: a stage or a masking rule replaces them before anything is lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from raggedshard._core.leaves import widened
from raggedshard._jax.private import ad

Tangent: TypeAlias = "jax.Array | ad.Zero"


class AttentionKind(NamedTuple):
    """All that is static of `softmax(scale * q k^T, masked) v`."""

    scale: float
    before: int | None  # How many keys before its own position a query sees; `None` for all.
    after: int | None  # Likewise. Causal attention has 0.
    fill: float  # What the logits of the other keys become.
    precisions: tuple[lax.PrecisionLike, lax.PrecisionLike]  # Of the two products.
    logits: np.dtype  # What the first gives,
    weights: np.dtype  # what the second takes,
    result: np.dtype  # and what it gives.


def in_band(
    kind: AttentionKind, keys: jax.Array | None, query: jax.Array, key: jax.Array, x: jax.Array, other: float
) -> jax.Array:
    """`x`, with `other` where the mask hides the position `key` from the position `query`."""
    if keys is not None and kind.before is not None:
        # A query in the padding might see no key, and its NaN would reach the gradient.
        query = jnp.minimum(query, lax.max(keys, np.int32(1)) - np.int32(1))
    seen = [] if kind.before is None else [query - key <= np.int32(kind.before)]
    seen += [] if kind.after is None else [key - query <= np.int32(kind.after)]
    if not seen:
        return x
    with np.errstate(over="ignore"):
        fill = np.array(other, x.dtype)
    return jnp.where(functools.reduce(jnp.logical_and, seen), x, fill)


def attend(kind: AttentionKind, keys: jax.Array | None, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """In ordinary operations. If only the first `keys` are real, the padding of all three must hold zeros."""
    queries, heads, width = q.shape
    groups = k.shape[1]
    grouped = lax.reshape(q, (queries, groups, heads // groups, width))
    logits = lax.dot_general(grouped, k, (((3,), (2,)), ((1,), (1,))), kind.precisions[0], kind.logits)
    logits = lax.transpose(logits, (0, 2, 1, 3)).astype(widened(kind.logits))
    logits = logits * np.array(kind.scale, logits.dtype)
    query, key = (lax.broadcasted_iota(np.int32, logits.shape, axis) for axis in (2, 3))
    logits = in_band(kind, keys, query, key, logits, kind.fill)
    if keys is not None:
        logits = jnp.where(key < lax.max(keys, np.int32(1)), logits, -np.inf)
    weights = jax.nn.softmax(logits).astype(kind.weights)
    out = lax.dot_general(weights, v, (((3,), (0,)), ((0,), (1,))), kind.precisions[1], kind.result)
    return lax.reshape(lax.transpose(out, (2, 0, 1, 3)), (queries, heads, v.shape[2]))


def pull_back(kind: AttentionKind, keys: jax.Array | None, *operands: jax.Array) -> list[jax.Array]:
    """The gradients of `attend`, from its three operands and its result's cotangent."""
    return list(jax.vjp(functools.partial(attend, kind, keys), *operands[:3])[1](operands[3]))


def push_forward(kind: AttentionKind, keys: jax.Array | None, *operands: jax.Array) -> jax.Array:
    """The tangent of `attend`, from its three operands and theirs."""
    return jax.jvp(functools.partial(attend, kind, keys), operands[:3], operands[3:])[1]


attention_p = Primitive("attention")
attention_tangent_p = Primitive("attention_tangent")
attention_gradient_p = Primitive("attention_gradient")
attention_gradient_p.multiple_results = True
PLAIN_FORMS: dict[Primitive, Callable[..., jax.Array | list[jax.Array]]] = {
    attention_p: attend,
    attention_tangent_p: push_forward,
    attention_gradient_p: pull_back,
}


def _result(q: ShapedArray, k: ShapedArray, v: ShapedArray, *_: ShapedArray, kind: AttentionKind) -> ShapedArray:
    return q.update(shape=(*q.shape[:2], v.shape[2]), dtype=kind.result, weak_type=False)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, kind: AttentionKind
) -> tuple[jax.Array, jax.Array]:
    tangent = attention_tangent_p.bind(*primals, *map(ad.instantiate_zeros, tangents), kind=kind)
    return attention_p.bind(*primals, kind=kind), tangent


def _transpose(cotangent: Tangent, *operands: object, kind: AttentionKind) -> list[jax.Array | None]:
    gradients = attention_gradient_p.bind(*operands[:3], ad.instantiate_zeros(cotangent), kind=kind)
    return [None, None, None, *(own if ad.is_undefined_primal(x) else None for x, own in zip(operands[3:], gradients))]


def _further_jvp(
    primitive: Primitive, primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, kind: AttentionKind
) -> Sequence[object]:
    """A second derivative is that of the ordinary operations."""
    plain = functools.partial(PLAIN_FORMS[primitive], kind, None)
    return jax.jvp(plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


attention_p.def_abstract_eval(_result)
attention_tangent_p.def_abstract_eval(_result)
attention_gradient_p.def_abstract_eval(lambda q, k, v, _, *, kind: [q, k, v])
ad.primitive_jvps[attention_p] = _jvp
ad.primitive_jvps[attention_tangent_p] = functools.partial(_further_jvp, attention_tangent_p)
ad.primitive_jvps[attention_gradient_p] = functools.partial(_further_jvp, attention_gradient_p)
ad.primitive_transposes[attention_tangent_p] = _transpose
