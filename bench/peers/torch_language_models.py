"""The encoder and the decoder in PyTorch, in the manner of `torch_models.py`."""
# pyright: reportMissingImports=false

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bench.peers.torch_models import Forward, Padded, jagged, jagged_means, linear_weights, masked_means, norm_weights
from bench.workloads.language_models import ROTARY_BASE


def encoder(model: Any) -> Forward:
    embed, layers = _embedder(model), _encoder_layers(model)

    def forward(tokens: Any) -> Any:
        x = embed(torch.from_numpy(tokens), slice(len(tokens)))
        return functional.normalize(layers(x[None], None).mean(1))[0]

    return forward


def padded_encoder(model: Any) -> Padded:
    embed, layers = _embedder(model), _encoder_layers(model)

    def forward(tokens: Any, real: Any) -> Any:
        x = layers(embed(tokens, slice(tokens.shape[1])), real[:, None, None])
        return functional.normalize(masked_means(x, real))

    return forward


def nested_encoder(model: Any) -> Forward:
    embed, layers = _embedder(model), _encoder_layers(model)

    def forward(items: list[Any]) -> Any:
        tokens, index = np.concatenate(items), np.concatenate([np.arange(len(item)) for item in items])
        x = embed(torch.from_numpy(tokens), torch.from_numpy(index))
        return functional.normalize(jagged_means(layers(jagged(x, items), None)))

    return forward


def next_token_loss(model: Any) -> Forward:
    losses = _token_losses(model)
    return lambda tokens: losses(torch.from_numpy(tokens)[None]).mean()


def padded_next_token_loss(model: Any) -> Padded:
    """Padding comes last, so the causal mask alone hides it from every real token."""
    losses = _token_losses(model)
    return lambda tokens, real: masked_means(losses(tokens)[..., None], real[:, 1:])[:, 0]


def _embedder(model: Any) -> Callable[[Any, Any], Any]:
    """From tokens, and an index into the table of positions."""
    table, positions, norm = model.embedding.weight, model.positions + model.token_types[0], norm_weights(model.norm)
    return lambda tokens, index: functional.layer_norm(functional.embedding(tokens, table) + positions[index], *norm)


def _encoder_layers(model: Any) -> Callable[[Any, Any], Any]:
    """From `(items, length, width)`, dense or jagged, and a mask of the keys."""
    heads = model.layers[0].attention.num_heads
    layers = [
        (
            [linear_weights(getattr(layer.attention, f"{part}_proj")) for part in ("query", "key", "value")],
            *map(linear_weights, (layer.attention.output_proj, layer.up, layer.down)),
            *map(norm_weights, (layer.attention_norm, layer.mlp_norm)),
        )
        for layer in model.layers
    ]

    def forward(x: Any, mask: Any) -> Any:
        for inward, outward, up, down, attention_norm, mlp_norm in layers:
            q, k, v = [functional.linear(x, *one).unflatten(-1, (heads, -1)).transpose(1, 2) for one in inward]
            attended = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = functional.layer_norm(x + functional.linear(attended, *outward), *attention_norm)
            x = functional.layer_norm(
                x + functional.linear(functional.gelu(functional.linear(x, *up)), *down), *mlp_norm
            )
        return x

    return forward


def _token_losses(model: Any) -> Forward:
    """From `(items, length)` tokens, the loss of each but the first."""
    table, head, final_norm = model.embedding.weight, model.head.weight, _rms_weights(model.norm)
    heads = model.layers[0].heads
    half = table.shape[1] // heads // 2
    frequencies = ROTARY_BASE ** (-torch.arange(half) / half)
    layers: list[Any] = [
        (
            [one.weight for one in (layer.query, layer.key, layer.value)],
            *(one.weight for one in (layer.output, layer.up, layer.down)),
            *map(_rms_weights, (layer.attention_norm, layer.mlp_norm)),
        )
        for layer in model.layers
    ]

    def forward(tokens: Any) -> Any:
        x = functional.embedding(tokens[:, :-1], table)
        angles = torch.arange(x.shape[1])[:, None] * frequencies
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        for inward, outward, up, down, attention_norm, mlp_norm in layers:
            y = functional.rms_norm(x, *attention_norm)
            q, k, v = [functional.linear(y, weight).unflatten(-1, (heads, -1)).transpose(1, 2) for weight in inward]
            q, k = [torch.addcmul(one * cos, one.roll(half, -1), sin) for one in (q, k)]
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), outward)
            hidden = functional.linear(functional.rms_norm(x, *mlp_norm), up)
            x = x + functional.linear(functional.gelu(hidden, approximate="tanh"), down)
        logits = functional.linear(functional.rms_norm(x, *final_norm), head)
        losses = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten().long(), reduction="none")
        return losses.view(len(tokens), -1)

    return forward


def _rms_weights(layer: Any) -> tuple[Any, ...]:
    return layer.shape, layer.weight, layer.eps
