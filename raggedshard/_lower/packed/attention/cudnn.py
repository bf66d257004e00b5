"""cuDNN's fused attention, on packed rows with offsets or on a tile with lengths.

JAX's own wrapper takes offsets within each entry of the batch, and serves only packs that are mostly full, so it is not
used. The operands are queries, keys and values, and for a gradient also the result's cotangent.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._jax.cudnn import attention
from raggedshard._lower.padded.extent import resize_axis, select
from raggedshard._trace.attention import AttentionKind


def by_offsets(
    kind: AttentionKind, operands: Sequence[jax.Array], starts: Sequence[jax.Array], folds: int, *, trains: bool
) -> list[jax.Array]:
    """`starts` has, for queries and for keys, each item's first row and then the end. Later rows are not written.

    The kernel sees the rows as a batch of `folds` equal parts. No item may be longer than one, but it may span two.
    """
    slots = max(2, -(-(len(starts[0]) - 1) // folds))  # With one slot to a fold, it would ignore the offsets.
    index = lax.iota(np.int32, folds * (slots + 1))
    starts = [own.at[index].get(mode="clip") for own in starts]
    lengths = [jnp.diff(own)[: folds * slots].reshape(folds, slots) for own in starts]
    meet = (lengths[0] > 0) & (lengths[1] > 0)
    lengths = [jnp.where(meet, own, 0) for own in lengths]
    offsets = [(own * np.int32(x[0].size)).reshape(folds, slots + 1) for own, x in zip(starts, operands)]
    folded = [x.reshape(folds, -1, *x.shape[1:]) for x in operands]
    return [lax.collapse(x, 0, 2) for x in _bind(kind, folded, lengths, offsets, trains)]


def by_lengths(
    kind: AttentionKind, operands: Sequence[jax.Array], lengths: Sequence[jax.Array], *, trains: bool
) -> list[jax.Array]:
    """For `(items, padded length, heads, width)`, with the items' numbers of queries and of keys."""
    queries, keys = lengths
    padded = []
    for x, own in zip(operands, (queries, keys, keys, queries)):
        real = lax.broadcasted_iota(np.int32, x.shape, 1) < lax.broadcast_in_dim(own, x.shape, [0])
        padded.append(resize_axis(select(real, x, 0), 1, x.shape[1] + x.shape[1] % 2))  # A gradient needs even ones.
    lengths = [jnp.clip(own, 1, x.shape[1]) for own, x in zip(lengths, padded)]
    return _bind(kind, padded, lengths, [], trains)


def _bind(
    kind: AttentionKind,
    operands: Sequence[jax.Array],
    lengths: Sequence[jax.Array],
    offsets: Sequence[jax.Array],
    trains: bool,
) -> list[jax.Array]:
    causal = kind.after is not None
    window = None if kind.before is None else kind.before + 1
    return attention(operands, lengths, offsets, scale=kind.scale, causal=causal, window=window, trains=trains)
