"""Ordinary Equinox models of one item each. They know nothing of padding."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

CLASSES = 10
VOCABULARY = 4096
WIDTH = 64
HEADS = 4
FEATURES = 8  # Of a node, or of a row of a tiny item.
TINY_WIDTH = 16
NEWTON_STEPS = 8


def classifier_loss(model: Any, item: tuple[Any, jax.Array]) -> jax.Array:
    x, label = item
    return optax.softmax_cross_entropy_with_integer_labels(model(x), label)


class CNN(eqx.Module):
    """Logits of a `(3, height, width)` image."""

    convs: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.GroupNorm]
    pool: eqx.nn.MaxPool2d
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 4)
        self.convs = [
            eqx.nn.Conv2d(3, 16, 3, stride=2, padding=1, key=keys[0]),
            eqx.nn.Conv2d(16, 32, 3, padding=1, key=keys[1]),
            eqx.nn.Conv2d(32, WIDTH, 3, stride=2, padding=1, key=keys[2]),
        ]
        self.norms = [eqx.nn.GroupNorm(4, conv.out_channels) for conv in self.convs]
        self.pool = eqx.nn.MaxPool2d(3, stride=2, padding=1)
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[3])

    def __call__(self, x: jax.Array) -> jax.Array:
        for depth, (conv, norm) in enumerate(zip(self.convs, self.norms)):
            x = jax.nn.relu(norm(conv(x)))
            if depth == 0:
                x = self.pool(x)
        return self.head(x.mean(axis=(1, 2)))


class Block(eqx.Module):
    """A pre-norm transformer layer."""

    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key)
        self.attention_norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[0])
        self.mlp_norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, depth=1, activation=jax.nn.gelu, key=keys[1])

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jax.vmap(self.attention_norm)(x)
        x = x + self.attention(y, y, y)
        return x + jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(x))


class Transformer(eqx.Module):
    """Logits of up to `max_length` tokens."""

    embedding: eqx.nn.Embedding
    positions: jax.Array
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, max_length: int) -> None:
        keys = jax.random.split(key, 5)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.positions = 0.1 * jax.random.normal(keys[1], (max_length, WIDTH))
        self.blocks = [Block(keys[2]), Block(keys[3])]
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[4])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = jax.vmap(self.embedding)(tokens) + self.positions[: tokens.shape[0]]
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=0))


class Graph(NamedTuple):
    nodes: Any  # (nodes, FEATURES)
    edges: Any  # (edges, 2): a sender and a receiver.


class GraphNet(eqx.Module):
    """Logits of a graph, after three rounds in which each node sums its neighbours."""

    encoder: eqx.nn.Linear
    layers: list[eqx.nn.Linear]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 5)
        self.encoder = eqx.nn.Linear(FEATURES, WIDTH, key=keys[0])
        self.layers = [eqx.nn.Linear(WIDTH, WIDTH, key=key) for key in keys[1:4]]
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[4])

    def __call__(self, graph: Graph) -> jax.Array:
        senders, receivers = graph.edges[:, 0], graph.edges[:, 1]
        x = jax.vmap(self.encoder)(graph.nodes)
        for layer in self.layers:
            x = jax.nn.relu(jax.vmap(layer)(x.at[receivers].add(x[senders])))
        return self.head(x.mean(axis=0))


class Pooler(eqx.Module):
    """Logits of a few rows. It is so cheap that the host's work per item decides the time."""

    encoder: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key)
        self.encoder = eqx.nn.Linear(FEATURES, TINY_WIDTH, key=keys[0])
        self.head = eqx.nn.Linear(TINY_WIDTH, CLASSES, key=keys[1])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(jnp.tanh(jax.vmap(self.encoder)(x)).mean(axis=0))


class NewtonSchulz(eqx.Module):
    """Moves a wide matrix towards the nearest one with orthonormal rows."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, x: 1.5 * x - 0.5 * (x @ x.T) @ x, x / jnp.linalg.norm(x))
