"""A decoder with rotary positions and gated layers, written once for any way to attend and to come by a weight."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.accelerators.transformer import Attend

OPTIMISER = optax.adam(1e-3)
_ROTARY_BASE = 10_000.0


class Layer(NamedTuple):
    attention_scale: jax.Array
    qkv: jax.Array
    mix: jax.Array
    mlp_scale: jax.Array
    widen: jax.Array
    narrow: jax.Array


class Weights(NamedTuple):
    embedding: jax.Array
    layers: Layer | list[Layer]  # Stacked for a `scan`, or in a list.
    scale: jax.Array
    unembedding: jax.Array


Block: TypeAlias = Callable[[jax.Array, Layer], jax.Array]
Fetch: TypeAlias = Callable[[jax.Array], jax.Array]  # From a stored weight to the one that is computed with.


def _normalised(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(np.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def _rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=2)
    half = first.shape[2]
    angles = positions[:, None, None] * _ROTARY_BASE ** (-jnp.arange(half) / half)
    cos = jnp.cos(angles).astype(x.dtype)
    sin = jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=2)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Its weights are float32, and it computes in `dtype`."""

    depth: int
    width: int
    heads: int
    hidden: int
    vocabulary: int
    dtype: str = "float32"
    scanned: bool = True
    checkpointed: bool = False

    @property
    def form(self) -> str:
        return ("scan" if self.scanned else "list") + (", checkpointed" if self.checkpointed else "")

    def weight_types(self) -> Weights:
        def array(*shape: int) -> jax.Array:
            return jax.ShapeDtypeStruct(shape, np.float32)  # pyright: ignore[reportReturnType]

        width = self.width
        shapes = [
            (width,),
            (width, 3 * width),
            (width, width),
            (width,),
            (width, 2 * self.hidden),
            (self.hidden, width),
        ]
        stack = (self.depth,) if self.scanned else ()
        layer = Layer(*(array(*stack, *shape) for shape in shapes))
        layers = layer if self.scanned else [layer] * self.depth
        return Weights(array(self.vocabulary, width), layers, array(width), array(width, self.vocabulary))

    def draw_weights(self) -> Weights:
        """On the host."""
        rng = np.random.default_rng(0)

        def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            noise = rng.standard_normal(leaf.shape, np.float32)
            return 1 + 0.1 * noise if is_scale(path) else noise / leaf.shape[-2] ** 0.5

        return jax.tree.map_with_path(draw, self.weight_types())

    def cast(self, weight: jax.Array) -> jax.Array:
        return weight.astype(self.dtype)

    def block(self, x: jax.Array, stored: Layer, *, positions: jax.Array, attend: Attend, fetch: Fetch) -> jax.Array:
        layer = Layer(*map(fetch, stored))
        parts = jnp.split(_normalised(x, layer.attention_scale) @ layer.qkv, 3, axis=1)
        q, k, v = (part.reshape(len(x), self.heads, -1) for part in parts)
        x += attend(_rotated(q, positions), _rotated(k, positions), v).reshape(x.shape) @ layer.mix
        gate, value = jnp.split(_normalised(x, layer.mlp_scale) @ layer.widen, 2, axis=1)
        return x + (jax.nn.silu(gate) * value) @ layer.narrow

    def row_losses(
        self, weights: Weights, tokens: jax.Array, targets: jax.Array, block: Block, fetch: Fetch
    ) -> jax.Array:
        x = fetch(weights.embedding)[tokens]
        if isinstance(weights.layers, list):
            x = functools.reduce(block, weights.layers, x)
        else:
            x, _ = jax.lax.scan(lambda x, layer: (block(x, layer), None), x, weights.layers)
        logits = _normalised(x, fetch(weights.scale)) @ fetch(weights.unembedding)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(np.float32), targets)

    def loss(self, weights: Weights, tokens: jax.Array) -> tuple[jax.Array, int]:
        """Of one text, as a user writes it: the sum over its next tokens, and their number."""
        count = len(tokens) - 1
        causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        block = functools.partial(self.block, positions=jnp.arange(count), attend=causal, fetch=self.cast)
        block = jax.checkpoint(block) if self.checkpointed else block
        return self.row_losses(weights, tokens[:-1], tokens[1:], block, self.cast).sum(), count


def is_scale(path: jax.tree_util.KeyPath) -> bool:
    """Whether a norm's vector lies there, and not a matrix."""
    return jax.tree_util.keystr(path).endswith("scale")
