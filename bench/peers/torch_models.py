"""The same models in PyTorch. Each function takes a model whose leaves are tensors, and returns its forward pass.

Weights are looked up once, so that a call pays for PyTorch's operations and nothing else.
"""
# pyright: reportMissingImports=false

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bench.workloads import models

Forward = Callable[[Any], Any]
Padded = Callable[[Any, Any], Any]  # From `(items, length)` tokens, and which of them are real.


def cnn(model: Any) -> Forward:
    layers = [
        (_convolution(conv), (norm.groups, norm.weight, norm.bias, norm.eps))
        for conv, norm in zip(model.convs, model.norms)
    ]
    head = linear_weights(model.head)

    def forward(image: Any) -> Any:
        x = _channels_last(image)
        for depth, (conv, norm) in enumerate(layers):
            x = functional.group_norm(conv(x), *norm).relu_()
            if depth == 0:
                x = functional.max_pool2d(x, 3, 2, 1)
        return functional.linear(x.mean((2, 3))[0], *head)

    return forward


def resnet(model: Any) -> Forward:
    stem, head = _convolution(model.stem), linear_weights(model.head)
    blocks = [
        (_convolution(one.first), _convolution(one.second), one.shortcut and _convolution(one.shortcut))
        for one in model.blocks
    ]

    def forward(image: Any) -> Any:
        x = functional.max_pool2d(stem(_channels_last(image)).relu_(), 3, 2, 1)
        for first, second, shortcut in blocks:
            x = second(first(x).relu_()).add_(shortcut(x) if shortcut else x).relu_()
        return functional.linear(x.mean((2, 3))[0], *head)

    return forward


def u_net(model: Any) -> Forward:
    downs, levels, ups = (list(map(_convolution, convs)) for convs in (model.downs, model.levels, model.ups))
    head = _convolution(model.head)

    def forward(image: Any) -> Any:
        x, skips = _channels_last(image), []
        for down, level in zip(downs, levels):
            skips.append(x := level(down(x).relu_()).relu_())
        for up, skip in zip(ups, skips[-2::-1]):
            doubled = functional.interpolate(x, scale_factor=2)[..., : skip.shape[2], : skip.shape[3]]
            x = up(torch.cat([doubled, skip], 1)).relu_()
        return head(x).permute(0, 2, 3, 1).softmax(-1).mean((0, 1, 2))

    return forward


def _channels_last(image: np.ndarray) -> Any:
    """PyTorch's faster layout on a CPU."""
    return torch.from_numpy(image)[None].contiguous(memory_format=torch.channels_last)


def _convolution(conv: Any) -> Forward:
    weight, bias = conv.weight.contiguous(memory_format=torch.channels_last), conv.bias.view(-1)
    stride, padding = conv.stride, [low for low, _ in conv.padding]
    return lambda x: functional.conv2d(x, weight, bias, stride, padding)


def transformer(model: Any) -> Forward:
    table, positions, blocks, head = model.embedding.weight, model.positions, _blocks(model), linear_weights(model.head)

    def forward(tokens: Any) -> Any:
        x = functional.embedding(torch.from_numpy(tokens), table) + positions[: len(tokens)]
        return functional.linear(blocks(x[None])[0].mean(0), *head)

    return forward


def padded_transformer(model: Any) -> Padded:
    table, positions, blocks, head = model.embedding.weight, model.positions, _blocks(model), linear_weights(model.head)

    def forward(tokens: Any, real: Any) -> Any:
        x = functional.embedding(tokens, table) + positions[: tokens.shape[1]]
        return functional.linear(masked_means(blocks(x, real[:, None, None]), real), *head)

    return forward


def nested_transformer(model: Any) -> Forward:
    table, positions, blocks, head = model.embedding.weight, model.positions, _blocks(model), linear_weights(model.head)

    def forward(items: list[Any]) -> Any:
        tokens, index = np.concatenate(items), np.concatenate([np.arange(len(item)) for item in items])
        x = functional.embedding(torch.from_numpy(tokens), table) + positions[torch.from_numpy(index)]
        return functional.linear(jagged_means(blocks(jagged(x, items))), *head)

    return forward


def graph_net(model: Any) -> Forward:
    encoder, layers, head = (
        linear_weights(model.encoder),
        list(map(linear_weights, model.layers)),
        linear_weights(model.head),
    )

    def forward(graph: models.Graph) -> Any:
        senders, receivers = torch.from_numpy(graph.edges.T.astype(np.int64, order="C"))
        x = functional.linear(torch.from_numpy(graph.nodes), *encoder)
        for layer in layers:
            x = functional.linear(x.index_add_(0, receivers, x.index_select(0, senders)), *layer).relu_()
        return functional.linear(x.mean(0), *head)

    return forward


def pooler(model: Any) -> Forward:
    encoder, head = linear_weights(model.encoder), linear_weights(model.head)
    return lambda x: functional.linear(functional.linear(torch.from_numpy(x), *encoder).tanh_().mean(0), *head)


def nested_pooler(model: Any) -> Forward:
    encoder, head = linear_weights(model.encoder), linear_weights(model.head)

    def forward(items: list[Any]) -> Any:
        x = jagged(torch.from_numpy(np.concatenate(items)), items)
        return functional.linear(jagged_means(functional.linear(x, *encoder).tanh()), *head)

    return forward


def newton_schulz(model: Any) -> Forward:
    def forward(matrix: Any) -> Any:
        x = torch.from_numpy(matrix)
        x = x / torch.linalg.norm(x)
        for _ in range(models.NEWTON_STEPS):
            x = torch.addmm(x, x @ x.T, x, beta=1.5, alpha=-0.5)
        return x

    return forward


def nested_newton_schulz(model: Any) -> Forward:
    """The strided layout, as the jagged one has a single ragged axis. It has no norm, so that comes first."""

    def forward(items: list[Any]) -> Any:
        x = torch.nested.as_nested_tensor([x / torch.linalg.norm(x) for x in map(torch.from_numpy, items)])
        for _ in range(models.NEWTON_STEPS):
            x = torch.bmm(torch.bmm(x, x.transpose(1, 2)), x).mul_(-0.5).add_(x, alpha=1.5)
        return x

    return forward


def _blocks(model: Any) -> Callable[..., Any]:
    """The transformer's layers, on `(items, length, width)`, dense or jagged."""
    blocks = [
        (
            norm_weights(block.attention_norm),
            [getattr(block.attention, f"{part}_proj").weight for part in ("query", "key", "value")],
            block.attention.output_proj.weight,
            norm_weights(block.mlp_norm),
            *map(linear_weights, block.mlp.layers),
        )
        for block in model.blocks
    ]

    def forward(x: Any, mask: Any = None) -> Any:
        for attention_norm, inward, outward, mlp_norm, up, down in blocks:
            y = functional.layer_norm(x, *attention_norm)
            q, k, v = [functional.linear(y, w).unflatten(-1, (models.HEADS, -1)).transpose(1, 2) for w in inward]
            attended = functional.scaled_dot_product_attention(q, k, v, mask)
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), outward)
            hidden = functional.linear(functional.layer_norm(x, *mlp_norm), *up)
            x = x + functional.linear(functional.gelu(hidden, approximate="tanh"), *down)
        return x

    return forward


def jagged(values: Any, items: list[Any]) -> Any:
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
    least, most = int(lengths.min()), int(lengths.max())
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=least, max_seqlen=most)


def jagged_means(x: Any) -> Any:
    """Over the ragged axis. A jagged tensor's own `mean` is several times slower, and has no working gradient."""
    return torch.segment_reduce(x.values(), "mean", offsets=x.offsets())


def masked_means(x: Any, real: Any) -> Any:
    """Of `(items, length, width)`, over each item's real rows."""
    return torch.bmm((real / real.sum(1, keepdim=True))[:, None], x)[:, 0]


def linear_weights(layer: Any) -> tuple[Any, Any]:
    return layer.weight, layer.bias


def norm_weights(layer: Any) -> tuple[Any, ...]:
    return layer.shape, layer.weight, layer.bias, layer.eps
