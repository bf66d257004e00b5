"""The transformer on items that are all padded to the longest of their batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench.accelerators.by_hand import next_multiple
from bench.accelerators.transformer import Weights, hidden_rows, row_losses
from bench.peers.padding import lengths_of


class Padded(NamedTuple):
    tokens: np.ndarray  # `(items, longest)`, as are the targets.
    targets: np.ndarray
    lengths: np.ndarray


def pad(items: Sequence[np.ndarray], training: bool) -> Padded:
    lengths = (lengths_of(items) - training).astype(np.int32)
    longest = next_multiple(lengths.max(), 8)
    whole = np.stack([np.pad(item, (0, longest + 1 - len(item))) for item in items])
    return Padded(whole[:, :-1], whole[:, 1:], lengths)


def program(training: bool) -> Callable[[Weights, Padded], object]:
    """The items' mean rows, or their mean loss and its gradient. In 16 bits, cuDNN's attention skips the padding."""

    def run(weights: Weights, batch: Padded) -> jax.Array:
        tokens, targets, lengths = map(jnp.asarray, batch)
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        is_real = positions < lengths[:, None]

        def attend(*operands: jax.Array) -> jax.Array:
            q, k, v = (x.reshape(*tokens.shape, *x.shape[1:]) for x in operands)
            attended = jax.nn.dot_product_attention(
                q,
                k,
                v,
                is_causal=training,
                query_seq_lengths=lengths,
                key_value_seq_lengths=lengths,
                implementation="xla" if q.dtype == np.float32 else "cudnn",
            )
            return attended.reshape(operands[0].shape)

        rows = hidden_rows(weights, tokens.ravel(), positions.ravel(), attend)
        if training:
            losses = row_losses(weights, rows, targets.ravel()).reshape(tokens.shape)
            return losses.mean(axis=1, where=is_real).mean()
        return rows.astype(np.float32).reshape(*tokens.shape, -1).mean(axis=1, where=is_real[..., None])

    return jax.value_and_grad(run) if training else run
