"""Greedy decoding with GPT-2's architecture, as a function of one prompt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class Size(NamedTuple):
    layers: int
    heads: int
    head_width: int
    vocabulary: int
    new: int  # The most tokens that are generated.

    @property
    def width(self) -> int:
        return self.heads * self.head_width


DISTILGPT2 = Size(layers=6, heads=12, head_width=64, vocabulary=50257, new=64)
SMALL = Size(layers=1, heads=3, head_width=16, vocabulary=101, new=8)
_POSITIONS = 1024

Affine = tuple[jax.Array, jax.Array]  # A weight and a bias.
Layer = dict[str, Affine]


class Weights(NamedTuple):
    words: jax.Array  # They also score the next token.
    positions: jax.Array
    layers: list[Layer]
    norm: Affine


class Request(NamedTuple):
    prompt: np.ndarray
    stop_after: np.ndarray  # It stands in for a stop token, which random weights would not write.


class Cache(NamedTuple):
    """One layer's, as (heads, rows, head width)."""

    keys: jax.Array
    values: jax.Array


State = tuple[jax.Array, jax.Array, list[Cache]]  # How many tokens there are, the tokens, and the caches.


def draw(rng: np.random.Generator, size: Size) -> Weights:
    """The embeddings are small beside what the layers add, or each token would predict itself."""
    width = size.width

    def noise(scale: float, *shape: int) -> np.ndarray:
        return scale * rng.standard_normal(shape, np.float32)

    def linear(inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        return noise(inputs**-0.5, inputs, outputs), noise(0.01, outputs)

    def norm() -> tuple[np.ndarray, np.ndarray]:
        return 1 + noise(0.1, width), noise(0.01, width)

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    layers = [
        {"norm_1": norm(), "norm_2": norm()} | {name: linear(*shape) for name, shape in shapes.items()}
        for _ in range(size.layers)
    ]
    return Weights._make([noise(0.05, size.vocabulary, width), noise(0.5, _POSITIONS, width), layers, norm()])


def _linear(affine: Affine, x: jax.Array) -> jax.Array:
    return x @ affine[0] + affine[1]


def _norm(affine: Affine, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * affine[0] + affine[1]


def _project(size: Size, layer: Layer, x: jax.Array) -> tuple[jax.Array, Cache]:
    parts = jnp.split(_linear(layer["qkv"], _norm(layer["norm_1"], x)), 3, axis=1)
    queries, keys, values = (part.reshape(len(x), size.heads, size.head_width).swapaxes(0, 1) for part in parts)
    return queries, Cache(keys, values)


def _attend_and_mix(layer: Layer, x: jax.Array, queries: jax.Array, cache: Cache, visible: jax.Array) -> jax.Array:
    scores = jnp.einsum("hqd,hkd->hqk", queries, cache.keys) * queries.shape[-1] ** -0.5
    attended = jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), cache.values)
    x += _linear(layer["out"], attended.reshape(x.shape))
    return x + _linear(layer["down"], jax.nn.gelu(_linear(layer["up"], _norm(layer["norm_2"], x))))


def prefill(size: Size, weights: Weights, prompt: ArrayLike) -> tuple[jax.Array, list[Cache]]:
    """The last layer's row for each token, and each layer's keys and values."""
    x = weights.words[prompt]
    x += weights.positions[: len(x)]
    causal = jnp.tri(len(x), dtype=bool)
    caches = []
    for layer in weights.layers:
        queries, cache = _project(size, layer, x)
        x = _attend_and_mix(layer, x, queries, cache, causal)
        caches.append(cache)
    return x, caches


def extended(caches: list[Cache], rows: int) -> list[Cache]:
    """With that many more rows."""
    return jax.tree.map(lambda part: jnp.pad(part, [(0, 0), (0, rows), (0, 0)]), caches)


def likeliest(weights: Weights, x: jax.Array) -> jax.Array:
    return jnp.argmax(_norm(weights.norm, x) @ weights.words.T)


def advance(
    size: Size, weights: Weights, x: jax.Array, caches: list[Cache], row: jax.Array, visible: jax.Array
) -> tuple[jax.Array, list[Cache]]:
    """The token after the one embedded in `x`, whose keys and values go into that `row` of the caches."""
    x = x[None]
    updated = []
    for layer, cache in zip(weights.layers, caches):
        queries, fresh = _project(size, layer, x)
        cache = jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, row, 1), cache, fresh)
        x = _attend_and_mix(layer, x, queries, cache, visible)
        updated.append(cache)
    return likeliest(weights, x[0]), updated


def generate(size: Size, weights: Weights, request: Request) -> jax.Array:
    """The new tokens, followed by zeros."""
    length = len(request.prompt)
    x, caches = prefill(size, weights, request.prompt)
    tokens = jnp.zeros(size.new, int).at[0].set(likeliest(weights, x[-1]))

    def step(state: State) -> State:
        count, tokens, caches = state
        row = length + count - 1
        x = weights.words[tokens[count - 1]] + weights.positions[row]
        token, caches = advance(size, weights, x, caches, row, jnp.arange(length + size.new) <= row)
        return count + 1, tokens.at[count].set(token), caches

    start = (jnp.array(1), tokens, extended(caches, size.new))
    return jax.lax.while_loop(lambda state: state[0] < request.stop_after, step, start)[1]
