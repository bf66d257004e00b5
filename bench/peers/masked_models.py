"""The same models, masked by hand: `masked(model, zero_padded_data, true_shape)` for one item.

The true shape of an item with several leaves is their shapes end to end.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from bench.workloads.models import CNN, Graph, GraphNet, NewtonSchulz, Pooler, Transformer
from bench.workloads.vision_models import ResNet, UNet, doubled

TrueShape = Sequence[Any] | jax.Array


def cnn(model: CNN, x: jax.Array, shape: TrueShape) -> jax.Array:
    """Padding is zero between layers. That suits the max pool too, as it follows a ReLU."""
    size = [shape[1], shape[2]]
    for depth, (conv, norm) in enumerate(zip(model.convs, model.norms)):
        x, size = conv(x), _size_after(conv, size)
        x = _zero_padding(jax.nn.relu(_group_norm(norm, x, size)), size)
        if depth == 0:
            size = _size_after(model.pool, size)
            x = _zero_padding(model.pool(x), size)
    return model.head(x.sum(axis=(1, 2)) / (size[0] * size[1]))


def resnet(model: ResNet, x: jax.Array, shape: TrueShape) -> jax.Array:
    x, size = _activated(model.stem, x, [shape[1], shape[2]])
    size = _size_after(model.pool, size)
    x = _zero_padding(model.pool(x), size)
    for block in model.blocks:
        y, size = _activated(block.first, x, size)
        x = _zero_padding(jax.nn.relu(block.second(y) + (x if block.shortcut is None else block.shortcut(x))), size)
    return model.head(x.sum(axis=(1, 2)) / (size[0] * size[1]))


def u_net(model: UNet, x: jax.Array, shape: TrueShape) -> jax.Array:
    size, skips = [shape[1], shape[2]], []
    for down, level in zip(model.downs, model.levels):
        x, size = _activated(level, *_activated(down, x, size))
        skips.append((x, size))
    for up, (skip, size) in zip(model.ups, skips[-2::-1]):
        x, _ = _activated(up, jnp.concatenate([_zero_padding(doubled(x, skip), size), skip]), size)
    return _zero_padding(jax.nn.softmax(model.head(x), axis=0), size).sum(axis=(1, 2)) / (size[0] * size[1])


def transformer(model: Transformer, tokens: jax.Array, shape: TrueShape) -> jax.Array:
    """Padded positions compute finite rubbish, which no real position attends to and the mean skips."""
    n = tokens.shape[0]
    index = jnp.arange(n)
    real = index < shape[0]
    # The padded length may exceed the position table.
    x = jax.vmap(model.embedding)(tokens) + jnp.take(model.positions, index, axis=0, mode="clip")
    for block in model.blocks:
        y = jax.vmap(block.attention_norm)(x)
        x = x + block.attention(y, y, y, mask=jnp.broadcast_to(real, (n, n)))
        x = x + jax.vmap(block.mlp)(jax.vmap(block.mlp_norm)(x))
    return model.head(mean_of_rows(x, shape[0]))


def graph_net(model: GraphNet, graph: Graph, shape: TrueShape) -> jax.Array:
    """Padded edges point past the last node, where their messages are dropped."""
    n, e = len(graph.nodes), len(graph.edges)
    senders, receivers = graph.edges[:, 0], jnp.where(jnp.arange(e) < shape[2], graph.edges[:, 1], n)
    x = jax.vmap(model.encoder)(graph.nodes)
    for layer in model.layers:
        x = jax.nn.relu(jax.vmap(layer)(x.at[receivers].add(x[senders], mode="drop")))
    return model.head(mean_of_rows(x, shape[0]))


def pooler(model: Pooler, x: jax.Array, shape: TrueShape) -> jax.Array:
    return model.head(mean_of_rows(jnp.tanh(jax.vmap(model.encoder)(x)), shape[0]))


def newton_schulz(model: NewtonSchulz, x: jax.Array, shape: TrueShape) -> jax.Array:
    """Zero rows and columns stay zero and change nothing, so no mask is needed."""
    return model(x)


def linear(layer: eqx.nn.Linear, x: jax.Array) -> jax.Array:
    """On every row of `x`."""
    product = x @ layer.weight.T
    return product if layer.bias is None else product + layer.bias


def mean_of_rows(x: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(x))[:, None] < count, x, 0).sum(axis=0) / count


def _activated(conv: eqx.nn.Conv2d, x: jax.Array, size: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
    size = _size_after(conv, size)
    return _zero_padding(jax.nn.relu(conv(x)), size), size


def _size_after(layer: Any, size: list[jax.Array]) -> list[jax.Array]:
    windows = zip(size, layer.padding, layer.kernel_size, layer.stride)
    return [(n + sum(padding) - kernel) // stride + 1 for n, padding, kernel, stride in windows]


def _zero_padding(x: jax.Array, size: list[jax.Array]) -> jax.Array:
    real = (jnp.arange(x.shape[-2]) < size[0])[:, None] & (jnp.arange(x.shape[-1]) < size[1])
    return jnp.where(real, x, 0)


def _group_norm(norm: eqx.nn.GroupNorm, x: jax.Array, size: list[jax.Array]) -> jax.Array:
    assert norm.weight is not None and norm.bias is not None
    groups = x.reshape(norm.groups, x.shape[0] // norm.groups, *x.shape[1:])

    def mean(y: jax.Array) -> jax.Array:
        return _zero_padding(y, size).sum(axis=(1, 2, 3), keepdims=True) / (y.shape[1] * size[0] * size[1])

    centred = groups - mean(groups)
    normal = centred * jax.lax.rsqrt(mean(centred**2) + norm.eps)
    return normal.reshape(x.shape) * norm.weight[:, None, None] + norm.bias[:, None, None]
