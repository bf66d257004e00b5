"""A transformer of BERT's size, written once for any way to attend, and the text that it is run on."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bench.workloads import sizes

Attend: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # On `(rows, heads, width)`.

HEAD_WIDTH = 64
VOCABULARY = 8192
_LONGEST = 2048
_TOKENS_A_WORD = 1.3


class Layer(NamedTuple):
    qkv: jax.Array
    mix: jax.Array
    widen: jax.Array
    narrow: jax.Array


class Weights(NamedTuple):
    embedding: jax.Array
    positions: jax.Array
    layers: list[Layer]
    unembedding: jax.Array


def weight_types(dtype: str, *, small: bool = False) -> Weights:
    """Of 12 layers that are 768 wide, unless `small`."""
    depth, width = (1, HEAD_WIDTH) if small else (12, 768)

    def matrix(*shape: int) -> jax.Array:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))  # pyright: ignore[reportReturnType]

    layer = Layer(matrix(width, 3 * width), matrix(width, width), matrix(width, 4 * width), matrix(4 * width, width))
    return Weights(matrix(VOCABULARY, width), matrix(_LONGEST, width), [layer] * depth, matrix(width, VOCABULARY))


def draw_weights(types: Weights) -> Weights:
    rng = np.random.default_rng(0)

    def draw(matrix: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray(rng.standard_normal(matrix.shape, np.float32) / len(matrix) ** 0.5, matrix.dtype)

    return jax.tree.map(draw, types)


def _normalised(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(np.float32), epsilon=1e-5).astype(x.dtype)


def hidden_rows(weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
    x = weights.embedding[tokens] + weights.positions[positions]
    for layer in weights.layers:
        parts = jnp.split(_normalised(x) @ layer.qkv, 3, axis=1)
        attended = attend(*(part.reshape(len(x), -1, HEAD_WIDTH) for part in parts))
        x += attended.reshape(x.shape) @ layer.mix
        x += jax.nn.gelu(_normalised(x) @ layer.widen) @ layer.narrow
    return _normalised(x)


def row_losses(weights: Weights, rows: jax.Array, targets: jax.Array) -> jax.Array:
    logits = (rows @ weights.unembedding).astype(np.float32)
    return jax.nn.logsumexp(logits, axis=1) - jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]


def embed(weights: Weights, tokens: jax.Array) -> jax.Array:
    """One item's mean row, as a user writes it."""
    rows = hidden_rows(weights, tokens, jnp.arange(len(tokens)), jax.nn.dot_product_attention)
    return rows.astype(np.float32).mean(axis=0)


def loss(weights: Weights, tokens: jax.Array) -> jax.Array:
    """Of one item's next tokens."""
    causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    rows = hidden_rows(weights, tokens[:-1], jnp.arange(len(tokens) - 1), causal)
    return row_losses(weights, rows, tokens[1:]).mean()


def _reviews(rng: np.random.Generator, count: int) -> np.ndarray:
    return (sizes.imdb(rng, count) * _TOKENS_A_WORD).astype(int)


class TextWorkload(NamedTuple):
    draw_sizes: Callable[[np.random.Generator, int], np.ndarray]
    batch_size: int
    training: bool = False

    def batches(self, count: int, seed: int = 0) -> list[list[np.ndarray]]:
        """Each has fresh sizes."""
        rng = np.random.default_rng(seed)
        lengths = [self.draw_sizes(rng, self.batch_size)[:, 0] for _ in range(count)]
        return [[rng.integers(VOCABULARY, size=length, dtype=np.int32) for length in own] for own in lengths]


WORKLOADS = {
    "sentences": TextWorkload(sizes.sentences, 1024),
    "documents": TextWorkload(_reviews, 128),
    "training": TextWorkload(_reviews, 64, training=True),
    "small-call": TextWorkload(sizes.sentences, 16),
}
