"""Attention at a bucket's shapes: our own primitives, and cuDNN's kernel, which is told each item's true lengths."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._lower.padded.cpu.attention import BlockedAttention
from raggedshard._lower.padded.extent import ragged_axes, resize_axis
from raggedshard._lower.padded.registry import Op, Results, rule
from raggedshard._trace.attention import PLAIN_FORMS
from raggedshard._trace.walk import dtype_of, is_ragged, shape_of

_LENGTHS = slice(4, 6)  # After the query, key, value and bias.
_EXTRAS = (3, 6, 7, 8, 9)  # The bias, offsets and page tables, which are empty unless given.
_WITH_LENGTHS = {"NO_MASK": "PADDING", "CAUSAL": "PADDING_CAUSAL"}


@rule("Products", "attention attention_gradient attention_tangent")
def attention(op: Op) -> Results:
    operands = op.all_filled(0)
    queries, keys = (op.extent.index(dims[0]) for dims in op.dims[:2])
    if op.extent.on_cpu:
        return getattr(BlockedAttention(op.params["kind"], queries, keys), op.name)(*operands)
    return PLAIN_FORMS[op.eqn.primitive](op.params["kind"], keys, *operands)


@rule("Products", "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper", always=True)
def cudnn_attention(op: Op) -> list[jax.Array]:
    params = op.params
    dims = op.dims
    mask = params["mask_type"]
    axis = 2 if params["layout"] == 1 else 1  # Of the sequence. Layout 1 has the heads before it.
    if 0 in (*op.args[0].shape, *op.args[1].shape):  # The kernel takes no length of zero.
        return [jnp.zeros(op.extent.shape(shape_of(var)), dtype_of(var)) for var in op.eqn.outvars]
    if not is_ragged(op.eqn):
        return op.bind(*op.args)
    if any(0 not in op.args[extra].shape for extra in _EXTRAS) or any(set(ragged_axes(d)) - {axis} for d in dims[:3]):
        op.refuse("with a bias, a mask, offsets, pages or a ragged axis other than the sequence")
    if params["dropout_rate"] or params["sliding_window_length"] or params.get("score_mod") or mask.name == "ALIBI":
        op.refuse("with dropout, a window or modified scores")
    args = op.all_filled(0)
    # A tile's filler may have any lengths, and the kernel trusts them.
    true = [jnp.clip(op.extent.index(own[axis]), 1, x.shape[axis]) for own, x in zip(dims[:2], args)]
    for operand, own in enumerate(dims):  # Its gradient needs even lengths.
        for ragged in ragged_axes(own):
            length = args[operand].shape[ragged]
            args[operand] = resize_axis(args[operand], ragged, length + length % 2)
    if mask.name in _WITH_LENGTHS:
        args[_LENGTHS] = [lax.broadcast(n, args[0].shape[:1]) for n in true]
        mask = getattr(type(mask), _WITH_LENGTHS[mask.name])
    else:
        args[_LENGTHS] = [jnp.clip(given, np.int32(0), n) for given, n in zip(args[_LENGTHS], true)]
    used = [operand for operand in range(len(args)) if operand not in _EXTRAS]

    @jax.custom_batching.custom_vmap
    def attend(*own: jax.Array) -> list[jax.Array]:
        given = dict(zip(used, own))
        return op.bind(*(given[i] if i in given else np.zeros(0, x.dtype) for i, x in enumerate(args)), mask_type=mask)

    @attend.def_vmap
    def tile(size: int, mapped: list[bool], *own: jax.Array) -> tuple[list[jax.Array], list[bool]]:
        """A tile's items become one batch. The primitive's own rule takes only some ways to map its operands."""
        stacked = (x if is_mapped else lax.broadcast(x, [size]) for x, is_mapped in zip(own, mapped))
        results = attend(*(lax.collapse(x, 0, 2) for x in stacked))
        return [x.reshape(size, -1, *x.shape[1:]) for x in results], [True] * len(results)

    return attend(*(args[operand] for operand in used))
