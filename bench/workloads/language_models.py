"""Transformers of a real size, as ordinary Equinox models of one item each. They know nothing of padding."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

ENCODER_VOCABULARY = 30_522
DECODER_VOCABULARY = 2048  # The head then does a fifteenth of the decoder's work.
ROTARY_BASE = 10_000.0


class Dimensions(NamedTuple):
    layers: int
    width: int
    heads: int
    hidden: int


MINILM = Dimensions(layers=6, width=384, heads=12, hidden=1536)
BERT = Dimensions(layers=12, width=768, heads=12, hidden=3072)
MINIATURE = Dimensions(layers=1, width=16, heads=2, hidden=32)


class EncoderLayer(eqx.Module):
    """BERT's post-norm layer."""

    attention: eqx.nn.MultiheadAttention
    attention_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    mlp_norm: eqx.nn.LayerNorm

    def __init__(self, key: jax.Array, size: Dimensions) -> None:
        keys = jax.random.split(key, 3)
        self.attention = eqx.nn.MultiheadAttention(
            size.heads,
            size.width,
            use_query_bias=True,
            use_key_bias=True,
            use_value_bias=True,
            use_output_bias=True,
            key=keys[0],
        )
        self.attention_norm = eqx.nn.LayerNorm(size.width, eps=1e-12)
        self.up = eqx.nn.Linear(size.width, size.hidden, key=keys[1])
        self.down = eqx.nn.Linear(size.hidden, size.width, key=keys[2])
        self.mlp_norm = eqx.nn.LayerNorm(size.width, eps=1e-12)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.vmap(self.attention_norm)(x + self.attention(x, x, x))
        hidden = jax.nn.gelu(jax.vmap(self.up)(x), approximate=False)
        return jax.vmap(self.mlp_norm)(x + jax.vmap(self.down)(hidden))


class Encoder(eqx.Module):
    """The unit-length embedding of up to `max_length` tokens, by all-MiniLM-L6-v2's architecture."""

    embedding: eqx.nn.Embedding
    positions: jax.Array
    token_types: jax.Array
    norm: eqx.nn.LayerNorm
    layers: list[EncoderLayer]

    def __init__(self, key: jax.Array, max_length: int, size: Dimensions) -> None:
        keys = jax.random.split(key, 3 + size.layers)
        self.embedding = eqx.nn.Embedding(ENCODER_VOCABULARY, size.width, key=keys[0])
        self.positions = 0.1 * jax.random.normal(keys[1], (max_length, size.width))
        self.token_types = 0.1 * jax.random.normal(keys[2], (2, size.width))
        self.norm = eqx.nn.LayerNorm(size.width, eps=1e-12)
        self.layers = [EncoderLayer(key, size) for key in keys[3:]]

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = jax.vmap(self.embedding)(tokens) + self.positions[: tokens.shape[0]] + self.token_types[0]
        x = jax.vmap(self.norm)(x)
        for layer in self.layers:
            x = layer(x)
        pooled = x.mean(axis=0)
        return pooled / jnp.linalg.norm(pooled)


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary positions for `(tokens, heads, width)`. Each feature of the first half pairs with one of the second."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * ROTARY_BASE ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


class DecoderLayer(eqx.Module):
    """A pre-norm layer with causal attention."""

    attention_norm: eqx.nn.RMSNorm
    query: eqx.nn.Linear
    key: eqx.nn.Linear
    value: eqx.nn.Linear
    output: eqx.nn.Linear
    mlp_norm: eqx.nn.RMSNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    heads: int = eqx.field(static=True)

    def __init__(self, key: jax.Array, size: Dimensions) -> None:
        keys = jax.random.split(key, 6)
        self.attention_norm = eqx.nn.RMSNorm(size.width, use_bias=False)
        self.query, self.key, self.value, self.output = (
            eqx.nn.Linear(size.width, size.width, use_bias=False, key=key) for key in keys[:4]
        )
        self.mlp_norm = eqx.nn.RMSNorm(size.width, use_bias=False)
        self.up = eqx.nn.Linear(size.width, size.hidden, use_bias=False, key=keys[4])
        self.down = eqx.nn.Linear(size.hidden, size.width, use_bias=False, key=keys[5])
        self.heads = size.heads

    def __call__(self, x: jax.Array) -> jax.Array:
        length, width = x.shape
        y, positions = jax.vmap(self.attention_norm)(x), jnp.arange(length)
        q, k, v = (
            jax.vmap(layer)(y).reshape(length, self.heads, width // self.heads)
            for layer in (self.query, self.key, self.value)
        )
        attended = jax.nn.dot_product_attention(rotate(q, positions), rotate(k, positions), v, is_causal=True)
        x = x + jax.vmap(self.output)(attended.reshape(length, width))
        return x + jax.vmap(self.down)(jax.nn.gelu(jax.vmap(self.up)(jax.vmap(self.mlp_norm)(x))))


class Decoder(eqx.Module):
    """For each token, the logits of the next."""

    embedding: eqx.nn.Embedding
    layers: list[DecoderLayer]
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, size: Dimensions) -> None:
        keys = jax.random.split(key, 2 + size.layers)
        self.embedding = eqx.nn.Embedding(DECODER_VOCABULARY, size.width, key=keys[0])
        self.layers = [DecoderLayer(key, size) for key in keys[2:]]
        self.norm = eqx.nn.RMSNorm(size.width, use_bias=False)
        self.head = eqx.nn.Linear(size.width, DECODER_VOCABULARY, use_bias=False, key=keys[1])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = jax.vmap(self.embedding)(tokens)
        for layer in self.layers:
            x = layer(x)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def next_token_loss(model: Decoder, tokens: jax.Array) -> jax.Array:
    """The mean over a sequence of at least two tokens."""
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:-1]), tokens[1:]).mean()
