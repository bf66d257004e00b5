"""cuDNN's fused attention, on packed rows with offsets or on a tile with lengths.

JAX's own wrapper takes offsets by row of the batch, and serves only packs that are mostly full. So its inner primitives
are bound here. The operands are queries, keys and values, and for a gradient also the result's cotangent.
"""

import inspect
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._jax import private
from raggedshard._lower.padded.extent import resize_axis, select
from raggedshard._trace.attention import AttentionKind

MODULE = private.find("cudnn.fused_attention_stablehlo")
_BATCH_FIRST = 0  # cuDNN's layout (batch, rows, heads, width).
_NO_SCORE_CHANGES = ("score_mod_name", "score_mod_jaxpr")  # Parameters that only some versions of JAX have.


def is_available() -> bool:
    return all(hasattr(MODULE, f"_dot_product_attention_{name}") for name in ("fwd_p", "bwd_p", "fwd_cuda_lowering"))


def by_offsets(
    kind: AttentionKind, operands: Sequence[jax.Array], starts: Sequence[jax.Array], folds: int, *, trains: bool
) -> list[jax.Array]:
    """`starts` has, for queries and for keys, each item's first row and then the end. Later rows are not written.

    The kernel takes its second axis for the longest item, but lets an item run on into the next of the `folds`.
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
    """A gradient runs the forward pass again. In a program that `trains`, the compiler merges that with the first."""
    absent = jnp.zeros(0, operands[0].dtype)
    arguments = [*operands[:3], absent, *lengths, *(offsets or [absent, absent]), absent, absent]
    known = inspect.signature(MODULE._dot_product_attention_fwd_cuda_lowering).parameters
    params = {
        "scale": kind.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": MODULE.MaskType.PADDING if kind.after is None else MODULE.MaskType.PADDING_CAUSAL,
        "layout": _BATCH_FIRST,
        "sliding_window_length": None if kind.before is None else kind.before + 1,
        **{name: None for name in _NO_SCORE_CHANGES if name in known},
    }
    result, *statistics = MODULE._dot_product_attention_fwd_p.bind(*arguments, is_training=trains, **params)
    if len(operands) == 3:
        return [result]
    return MODULE._dot_product_attention_bwd_p.bind(*arguments, *statistics, result, operands[3], **params)


def run_jax_checks(operands: Sequence[np.ndarray], folds: int, *, has_offsets: bool, trains: bool) -> None:
    """Raise as JAX would for this GPU and this version of cuDNN."""
    folded = [jax.ShapeDtypeStruct((folds, len(x) // folds, *x.shape[1:]), x.dtype) for x in operands[:3]]
    MODULE.check_is_flash_attention(*folded, _BATCH_FIRST, MODULE.check_cudnn_version(), True, trains, has_offsets)
