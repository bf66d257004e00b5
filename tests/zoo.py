"""Small, ordinary models, each written for one item with no thought of padding.

`ZOO[name]()` returns a function and a list of items of different sizes, each its one argument.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, reduce

from tests.optional import require

VOCABULARY = 37
CLASSES = 5
LENGTHS = (5, 17, 9, 3, 12, 22)
IMAGE_SIZES = ((13, 20), (24, 11), (17, 17), (9, 14), (22, 27), (16, 10))


def images(sizes=IMAGE_SIZES, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((3, h, w), np.float32) for h, w in sizes]


def sentences(lengths=LENGTHS, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, VOCABULARY, n, np.int32) for n in lengths]


class CNN(eqx.Module):
    """From a (3, h, w) image, at least 3 by 3, to logits. Dropout applies only when given a key."""

    first: eqx.nn.Conv2d
    pool: eqx.nn.MaxPool2d
    second: eqx.nn.Conv2d
    norm: eqx.nn.GroupNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key, dropout=0.2):
        keys = jax.random.split(key, 3)
        self.first = eqx.nn.Conv2d(3, 7, 3, stride=2, padding=1, key=keys[0])
        self.pool = eqx.nn.MaxPool2d(2, stride=2)
        self.second = eqx.nn.Conv2d(7, 15, 3, padding=1, key=keys[1])
        self.norm = eqx.nn.GroupNorm(3, 15)
        self.dropout = eqx.nn.Dropout(dropout)
        self.head = eqx.nn.Linear(15, CLASSES, key=keys[2])

    def features(self, x, key=None):
        x = self.pool(jax.nn.relu(self.first(x)))
        x = jax.nn.relu(self.norm(self.second(x)))
        return self.dropout(x, key=key, inference=key is None)

    def __call__(self, x, key=None):
        return self.head(self.features(x, key).mean(axis=(1, 2)))


class Block(eqx.Module):
    """Self-attention and an MLP, each after a layer norm."""

    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]

    def __init__(self, width, heads, key):
        keys = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(heads, width, key=keys[0])
        self.mlp = eqx.nn.MLP(width, width, 23, 1, jax.nn.gelu, key=keys[1])
        self.norms = (eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width))

    def __call__(self, x, **attention_options):
        y = jax.vmap(self.norms[0])(x)
        x = x + self.attention(y, y, y, **attention_options)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


def causal_mask(n):
    return jnp.tril(jnp.ones((n, n), bool))


class Transformer(eqx.Module):
    """From at most `max_length` token ids to logits. Dropout applies only when given a key."""

    embedding: eqx.nn.Embedding
    positions: jax.Array
    dropout: eqx.nn.Dropout
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key, dropout=0.2, max_length=131):
        keys = jax.random.split(key, 5)
        self.embedding = eqx.nn.Embedding(VOCABULARY, 15, key=keys[0])
        self.positions = jax.random.normal(keys[1], (max_length, 15))
        self.dropout = eqx.nn.Dropout(dropout)
        self.blocks = [Block(15, 3, key) for key in keys[2:4]]
        self.head = eqx.nn.Linear(15, CLASSES, key=keys[4])

    def tokens(self, x, key=None):
        x = jax.vmap(self.embedding)(x) + self.positions[: x.shape[0]]
        x = self.dropout(x, key=key, inference=key is None)
        for block in self.blocks:
            x = block(x)
        return x

    def __call__(self, x, key=None):
        heads = rearrange(self.tokens(x, key), "n (h d) -> h n d", h=3)
        return self.head(reduce(heads, "h n d -> (h d)", "mean"))


class UNet(eqx.Module):
    """Two levels with skip connections, for sides that are multiples of 4."""

    down: list[eqx.nn.Conv2d]
    up: list[eqx.nn.ConvTranspose2d]
    merge: list[eqx.nn.Conv2d]

    def __init__(self, key):
        keys = iter(jax.random.split(key, 7))
        self.down = [eqx.nn.Conv2d(a, b, 3, padding=1, key=next(keys)) for a, b in [(3, 4), (4, 6), (6, 8)]]
        self.up = [eqx.nn.ConvTranspose2d(a, b, 2, stride=2, key=next(keys)) for a, b in [(8, 6), (6, 4)]]
        self.merge = [eqx.nn.Conv2d(a, b, 3, padding=1, key=next(keys)) for a, b in [(12, 6), (8, 2)]]

    def __call__(self, x):
        skips = []
        for conv in self.down[:-1]:
            skips.append(jax.nn.silu(conv(x)))
            x = eqx.nn.MaxPool2d(2, stride=2)(skips[-1])
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge):
            x = merge(jnp.concatenate([up(jax.nn.silu(x)), skips.pop()]))
        return x


class ViT(eqx.Module):
    """Patches of 16 pixels, learned positions and a class token."""

    project: eqx.nn.Linear
    token: jax.Array
    positions: jax.Array
    block: Block
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 5)
        self.project = eqx.nn.Linear(3 * 16 * 16, 12, key=keys[0])
        self.token = jax.random.normal(keys[1], (1, 12))
        self.positions = jax.random.normal(keys[2], (8, 8, 12))
        self.block = Block(12, 2, keys[3])
        self.head = eqx.nn.Linear(12, CLASSES, key=keys[4])

    def __call__(self, image):
        patches = rearrange(image, "c (h p) (w q) -> h w (c p q)", p=16, q=16)
        h, w, _ = patches.shape
        x = jax.vmap(jax.vmap(self.project))(patches) + self.positions[:h, :w]
        x = jnp.concatenate([self.token, rearrange(x, "h w d -> (h w) d")])
        return self.head(self.block(x)[0])


class RotaryDecoder(eqx.Module):
    """Causal attention with rotary positions, giving logits for every token."""

    embedding: eqx.nn.Embedding
    rotary: eqx.nn.RotaryPositionalEmbedding
    block: Block

    def __init__(self, key):
        keys = jax.random.split(key)
        self.embedding = eqx.nn.Embedding(VOCABULARY, 12, key=keys[0])
        self.rotary = eqx.nn.RotaryPositionalEmbedding(6)
        self.block = Block(12, 2, keys[1])

    def __call__(self, ids):
        rotate = jax.vmap(self.rotary, in_axes=1, out_axes=1)
        x = self.block(
            jax.vmap(self.embedding)(ids),
            mask=causal_mask(ids.shape[0]),
            process_heads=lambda q, k, v: (rotate(q), rotate(k), v),
        )
        return x @ self.embedding.weight.T / 12


class EncoderDecoder(eqx.Module):
    """From a source and a target, of unrelated lengths, to logits for every target token."""

    embedding: eqx.nn.Embedding
    encoder: Block
    decoder: Block
    cross: eqx.nn.MultiheadAttention
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 5)
        self.embedding = eqx.nn.Embedding(VOCABULARY, 12, key=keys[0])
        self.encoder = Block(12, 2, keys[1])
        self.decoder = Block(12, 2, keys[2])
        self.cross = eqx.nn.MultiheadAttention(2, 12, key=keys[3])
        self.head = eqx.nn.Linear(12, VOCABULARY, key=keys[4])

    def embed(self, ids):
        angles = jnp.arange(ids.shape[0])[:, None] / 100 ** (jnp.arange(6) / 6)
        return jax.vmap(self.embedding)(ids) + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)

    def __call__(self, pair):
        source, target = pair
        memory = self.encoder(self.embed(source))
        x = self.decoder(self.embed(target), mask=causal_mask(target.shape[0]))
        return jax.vmap(self.head)(x + self.cross(x, memory, memory))


class BiLSTM(eqx.Module):
    """Gives both directions' outputs for every token, and their final states."""

    embedding: eqx.nn.Embedding
    forward: eqx.nn.LSTMCell
    backward: eqx.nn.LSTMCell

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embedding = eqx.nn.Embedding(VOCABULARY, 5, key=keys[0])
        self.forward = eqx.nn.LSTMCell(5, 7, key=keys[1])
        self.backward = eqx.nn.LSTMCell(5, 7, key=keys[2])

    def __call__(self, ids):
        x = jax.vmap(self.embedding)(ids)

        def run(cell, reverse):
            def step(state, token):
                state = cell(token, state)
                return state, state[0]

            (last, _), outputs = jax.lax.scan(step, (jnp.zeros(7), jnp.zeros(7)), x, reverse=reverse)
            return outputs, last

        outputs, last = zip(run(self.forward, False), run(self.backward, True))
        return jnp.concatenate(outputs, axis=1), jnp.concatenate(last)


class GraphNetwork(eqx.Module):
    """Two rounds of message passing, giving every node's state and their mean."""

    message: eqx.nn.Linear
    update: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key)
        self.message = eqx.nn.Linear(10, 7, key=keys[0])
        self.update = eqx.nn.Linear(12, 5, key=keys[1])

    def __call__(self, graph):
        nodes, senders, receivers = graph["nodes"], graph["senders"], graph["receivers"]
        count = nodes.shape[0]
        degree = jax.ops.segment_sum(jnp.ones(receivers.shape), receivers, count)
        for _ in range(2):
            ends = jnp.concatenate([nodes[senders], nodes[receivers]], axis=1)
            received = jax.ops.segment_sum(jax.nn.relu(jax.vmap(self.message)(ends)), receivers, count)
            received /= jnp.maximum(degree, 1)[:, None]
            nodes = jnp.tanh(jax.vmap(self.update)(jnp.concatenate([nodes, received], axis=1)))
        return nodes, nodes.mean(axis=0)


def graphs():
    rng = np.random.default_rng(0)
    return [
        {
            "nodes": rng.standard_normal((nodes, 5), np.float32),
            "senders": rng.integers(0, nodes, edges, np.int32),
            "receivers": rng.integers(0, nodes, edges, np.int32),
        }
        for nodes, edges in [(4, 7), (9, 20), (6, 5), (13, 31), (3, 4), (11, 14)]
    ]


def ceil_pool():
    """Equinox branches in Python on whether the stride divides each side; the sizes take all four ways."""
    conv = eqx.nn.Conv2d(3, 4, 3, padding=1, key=seeded())
    sizes = [(9, 14), (13, 20), (24, 11), (16, 7), (17, 17), (11, 21), (16, 10), (8, 18)]
    return eqx.nn.Sequential([conv, eqx.nn.MaxPool2d(2, stride=2, use_ceil=True)]), images(sizes)


def flax_cnn():
    nnx = require("flax.nnx")

    class FlaxCNN(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(3, 7, (3, 3), strides=2, rngs=rngs)
            self.norm = nnx.BatchNorm(7, use_running_average=True, rngs=rngs)
            self.second = nnx.Conv(7, 9, (3, 3), rngs=rngs)
            self.head = nnx.Linear(9, CLASSES, rngs=rngs)

        def __call__(self, x):
            x = nnx.avg_pool(nnx.relu(self.norm(self.first(x))), (2, 2), strides=(2, 2))
            return self.head(nnx.relu(self.second(x)).mean(axis=(0, 1)))

    return FlaxCNN(nnx.Rngs(0)), [np.ascontiguousarray(x.transpose(1, 2, 0)) for x in images()]


def grids(step):
    return images([(h * step, w * step) for h, w in [(2, 3), (4, 1), (3, 3), (1, 2), (5, 4), (2, 5)]])


def seeded():
    return jax.random.key(0)


ZOO: dict[str, Callable[[], tuple[Callable, list]]] = {
    "cnn": lambda: (CNN(seeded()), images()),
    "cnn features": lambda: (CNN(seeded()).features, images()),
    "transformer": lambda: (Transformer(seeded()), sentences()),
    "transformer tokens": lambda: (Transformer(seeded()).tokens, sentences()),
    "unet": lambda: (UNet(seeded()), grids(4)),
    "vit": lambda: (ViT(seeded()), grids(16)),
    "rotary decoder": lambda: (RotaryDecoder(seeded()), sentences()),
    "encoder-decoder": lambda: (
        EncoderDecoder(seeded()),
        list(zip(sentences(), sentences((8, 6, 14, 4, 12, 19), seed=1))),
    ),
    "bidirectional lstm": lambda: (BiLSTM(seeded()), sentences()),
    "graph network": lambda: (GraphNetwork(seeded()), graphs()),
    "ceil pool": ceil_pool,
    "flax cnn": flax_cnn,
}
