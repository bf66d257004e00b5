"""Attention on a CPU, a block of queries at a time.

A block's weights stay in the cache, and blocks that hold only padding are not run. So a loose bucket wastes only keys.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core.leaves import widened
from raggedshard._lower.padded.extent import fenced, resize_axis, select
from raggedshard._trace.attention import AttentionKind, in_band

_QUERIES = 48  # In a block. Fewer make slow products, and more waste much of an item's last block.

_Parts: TypeAlias = tuple[jax.Array, list[jax.Array]]  # A result with a row for each query, and sums over the queries.


def _product(x: jax.Array, left: int, y: jax.Array, right: int, precision: lax.PrecisionLike) -> jax.Array:
    """Over one axis of each, for every head of the keys."""
    return lax.dot_general(x, y, (((left,), (right,)), ((0,), (0,))), precision)


def _columns(x: jax.Array) -> jax.Array:
    """Keys or values as `(heads, width, keys)`. If there are none, one of zeros stands in."""
    return resize_axis(x, 0, max(1, len(x))).transpose(1, 2, 0)


@dataclasses.dataclass(frozen=True)
class BlockedAttention:
    """For an item with that many real `queries` and `keys`. The padding of all operands must hold zeros.

    It has a method for each of the attention primitives, under that one's name.
    """

    kind: AttentionKind
    queries: jax.Array
    keys: jax.Array

    def attention(self, *operands: jax.Array) -> jax.Array:
        q, k, v = self._widened(operands)
        headroom = np.array(0.5 ** len(v).bit_length(), v.dtype)  # Or a sum of huge values would overflow.
        k = _columns(k)
        v = _columns(v * headroom)

        def step(positions: jax.Array, q: jax.Array) -> _Parts:
            weights, total = self._weights(positions, q, k)
            return _product(weights, 2, v, 2, self.kind.precisions[1]) / (total * headroom), []

        result, _ = self._by_block(step, [self._scaled(q)], v, [])
        return result.astype(self.kind.result)

    def attention_tangent(self, *operands: jax.Array) -> jax.Array:
        return jax.jvp(self.attention, operands[:3], operands[3:])[1]

    def attention_gradient(self, *operands: jax.Array) -> list[jax.Array]:
        q, k, v, cotangent = self._widened(operands)
        k = _columns(k)
        v = _columns(v)
        first, second = self.kind.precisions

        def step(positions: jax.Array, q: jax.Array, cotangent: jax.Array) -> _Parts:
            weights, total = fenced(self._weights(positions, q, k))
            cotangent = cotangent / total
            of_weights = _product(cotangent, 2, v, 1, second)
            mean = (weights * of_weights).sum(axis=2, keepdims=True) / total
            of_logits = self._in_band(positions, weights * (of_weights - mean), 0)
            of_keys = _product(q, 1, of_logits, 1, first)
            of_values = _product(cotangent, 1, weights, 1, second)
            return self._scaled(_product(of_logits, 2, k, 2, first)), [of_keys, of_values]

        zeros = [jnp.zeros_like(k), jnp.zeros_like(v)]
        of_queries, sums = self._by_block(step, [self._scaled(q), cotangent], k, zeros)
        gradients = [of_queries, *(x.transpose(2, 0, 1) for x in sums)]
        return [gradient.astype(x.dtype) for gradient, x in zip(gradients, operands)]

    def _widened(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        dtypes = [self.kind.logits, self.kind.result, *(x.dtype for x in operands)]
        widest = max(map(widened, dtypes), key=lambda dtype: np.dtype(dtype).itemsize)
        return [x.astype(widest) for x in operands]

    def _scaled(self, x: jax.Array) -> jax.Array:
        return x * np.array(self.kind.scale, x.dtype)

    def _in_band(self, positions: jax.Array, x: jax.Array, other: float) -> jax.Array:
        """With `other` for the keys that a query's mask hides."""
        keys = lax.iota(np.int32, x.shape[2])
        return in_band(self.kind, self.keys, positions[None, :, None], keys[None, None], x, other)

    def _weights(self, positions: jax.Array, q: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        """With each query's total. It is cheaper to divide what they are multiplied with."""
        logits = _product(q, 2, k, 1, self.kind.precisions[0])
        logits = self._in_band(positions, logits, self.kind.fill)
        is_real = lax.iota(np.int32, k.shape[2]) < lax.max(self.keys, np.int32(1))
        hidden = select(is_real, jnp.zeros(is_real.shape, logits.dtype), -np.inf)
        logits = logits + fenced(hidden)[None, None]  # The compiler would give a selection a pass of its own.
        weights = jnp.exp(logits - lax.stop_gradient(logits.max(axis=2, keepdims=True)))
        return weights, weights.sum(axis=2, keepdims=True)

    def _by_block(
        self, step: Callable[..., _Parts], operands: Sequence[jax.Array], like: jax.Array, sums: list[jax.Array]
    ) -> _Parts:
        """A step takes its queries' positions and its part of each operand. Its rows are as wide as `like`'s columns.

        It sees the queries of all heads that share keys as one axis.
        """
        length, heads, _ = operands[0].shape
        groups, width, _ = like.shape
        size = length if length <= 2 * _QUERIES else _QUERIES

        def run(first: jax.Array | np.int32, blocks: Sequence[jax.Array]) -> _Parts:
            positions = first + jnp.tile(lax.iota(np.int32, size), heads // groups)
            grouped = (x.transpose(1, 0, 2).reshape(groups, len(positions), x.shape[2]) for x in blocks)
            rows, terms = step(positions, *grouped)
            return rows.reshape(heads, size, width).transpose(1, 0, 2), terms

        if size == length:
            return run(np.int32(0), operands)
        room = -(-length // size) * size
        operands = [resize_axis(x, 0, room) for x in operands]

        def body(number: jax.Array, carry: _Parts) -> _Parts:
            result, sums = carry
            first = number * np.int32(size)
            blocks = [lax.dynamic_slice_in_dim(x, first, size, allow_negative_indices=False) for x in operands]
            rows, terms = run(first, blocks)
            result = lax.dynamic_update_slice_in_dim(result, rows, first, 0, allow_negative_indices=False)
            return result, list(map(operator.add, sums, terms))

        real = lax.min(self.queries, np.int32(length))  # A tile's filler may have any length.
        trips = lax.div(real + np.int32(size - 1), np.int32(size))
        result, sums = lax.fori_loop(np.int32(0), trips, body, (jnp.zeros((room, heads, width), like.dtype), sums))
        return resize_axis(result, 0, length), sums
