"""The transformer in PyTorch, on packed rows with `varlen_attn`, under `torch.compile`. It needs a GPU."""
# pyright: reportMissingImports=false

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from bench.accelerators.transformer import HEAD_WIDTH, Weights
from bench.harness.errors import NotApplicable


def _normalised(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x.float(), x.shape[1:], eps=1e-5).to(x.dtype)


class Varlen:
    """It is called as the other contenders are. Rows are not padded, since `torch.compile` leaves their number open."""

    def __init__(
        self,
        weights: Weights,
        longest: int,
        training: bool,
        device: str,
        attend: Callable[..., Any] = varlen_attn,
    ) -> None:
        def converted(x: jax.Array) -> torch.Tensor:
            tensor = torch.tensor(np.asarray(x, np.float32), dtype=getattr(torch, x.dtype.name), device=device)
            return tensor.requires_grad_(training)

        self.weights = jax.tree.map(converted, weights)
        self.longest = longest
        self.training = training
        self.device = device
        self.attend = attend
        self.program = torch.compile(self.run, dynamic=True)

    def run(self, columns: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """`columns` has each row's token, target, position and item."""
        tokens, targets, positions, items = columns
        weights = self.weights
        window = (-1, 0) if self.training else (-1, -1)
        x = weights.embedding[tokens] + weights.positions[positions]
        for layer in weights.layers:
            q, k, v = (_normalised(x) @ layer.qkv).unflatten(1, (3, -1, HEAD_WIDTH)).unbind(1)
            attended = self.attend(q, k, v, starts, starts, self.longest, self.longest, window_size=window)
            x = x + attended.flatten(1) @ layer.mix
            x = x + functional.gelu(_normalised(x) @ layer.widen, approximate="tanh") @ layer.narrow
        x = _normalised(x)
        lengths = starts.diff()
        if not self.training:
            return (
                x.new_zeros(len(lengths), x.shape[1], dtype=torch.float32).index_add(0, items, x.float())
                / lengths[:, None]
            )
        losses = functional.cross_entropy((x @ weights.unembedding).float(), targets, reduction="none")
        return (losses / lengths[items]).sum() / len(lengths)

    def __call__(self, items: Sequence[np.ndarray]) -> object:
        inputs = [item[:-1] for item in items] if self.training else items
        lengths = np.fromiter(map(len, inputs), np.int32, len(inputs))
        starts = np.append(0, lengths.cumsum()).astype(np.int32)
        tokens = np.concatenate(inputs)
        targets = np.concatenate([item[1:] for item in items]) if self.training else tokens
        owners = np.arange(len(items)).repeat(lengths)
        columns = np.stack([tokens, targets, np.arange(len(tokens)) - starts[owners], owners])
        with torch.set_grad_enabled(self.training):
            result = self.program(*(torch.from_numpy(x).to(self.device) for x in (columns, starts)))
        if not self.training:
            return list(result.cpu().numpy())
        leaves, structure = jax.tree.flatten(self.weights)
        gradients = torch.autograd.grad(result, leaves)
        return result.detach().cpu().numpy(), structure.unflatten(gradients)  # The copy waits for the gradients too.


def on_gpu(weights: Weights, longest: int, training: bool) -> Varlen:
    if not torch.cuda.is_available():
        raise NotApplicable("PyTorch sees no GPU")
    if weights.embedding.dtype == np.float32:
        raise NotApplicable("varlen_attn takes no float32")
    return Varlen(weights, longest, training, "cuda")
