"""The inner primitives of JAX's binding to cuDNN's fused attention. Arrays are `(batch, length, heads, width)`."""

import inspect
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from raggedshard._jax import private

_MODULE = private.find("cudnn.fused_attention_stablehlo")
_BATCH_FIRST = 0  # cuDNN's number for that layout.
_NO_SCORE_CHANGES = ("score_mod_name", "score_mod_jaxpr")  # Parameters that only some versions of JAX have.


def is_available() -> bool:
    return all(hasattr(_MODULE, f"_dot_product_attention_{name}") for name in ("fwd_p", "bwd_p", "fwd_cuda_lowering"))


def attention(
    operands: Sequence[jax.Array],
    lengths: Sequence[jax.Array],
    offsets: Sequence[jax.Array],
    *,
    scale: float,
    causal: bool,
    window: int | None,
    trains: bool,
) -> list[jax.Array]:
    """The result for queries, keys and values. If its cotangent follows them, their three gradients instead.

    A gradient runs the forward pass again. In a program that `trains`, the compiler merges that with the first.
    """
    absent = jnp.zeros(0, operands[0].dtype)
    arguments = [*operands[:3], absent, *lengths, *(offsets or [absent, absent]), absent, absent]
    known = inspect.signature(_MODULE._dot_product_attention_fwd_cuda_lowering).parameters
    params = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": _MODULE.MaskType.PADDING_CAUSAL if causal else _MODULE.MaskType.PADDING,
        "layout": _BATCH_FIRST,
        "sliding_window_length": window,
        **{name: None for name in _NO_SCORE_CHANGES if name in known},
    }
    result, *statistics = _MODULE._dot_product_attention_fwd_p.bind(*arguments, is_training=trains, **params)
    if len(operands) == 3:
        return [result]
    return _MODULE._dot_product_attention_bwd_p.bind(*arguments, *statistics, result, operands[3], **params)


def check_supported(operands: Sequence[jax.ShapeDtypeStruct], *, has_offsets: bool, trains: bool) -> None:
    """Raise as JAX would for these queries, keys and values, on this GPU and this version of cuDNN."""
    _MODULE.check_is_flash_attention(*operands, _BATCH_FIRST, _MODULE.check_cudnn_version(), True, trains, has_offsets)
