"""The rule for cuDNN's attention. Its kernel needs a GPU, so a model of it runs here, with NaN past the lengths."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, profile, randoms, run_padded

ITEMS = randoms(*[(n, 2, 8) for n in (5, 12) * 8], dtype=np.float16)


def real_rows(x, lengths, mask_type):
    return jnp.arange(x.shape[1]) < (
        lengths[:, None] if cudnn.has_padding(mask_type) else x.shape[1] + np.zeros((1, 1))
    )


def attend(q, k, v, kv_lengths, mask_type, scale):
    seen = real_rows(k, kv_lengths, mask_type)[:, None, None]
    wide = (x.astype(np.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(*wide, mask=seen, scale=scale, is_causal="CAUSAL" in mask_type.name).astype(
        q.dtype
    )


def forward(q, k, v, bias, q_lengths, kv_lengths, *_, mask_type, scale, is_training, **__):
    out = jnp.where(
        real_rows(q, q_lengths, mask_type)[..., None, None], attend(q, k, v, kv_lengths, mask_type, scale), np.nan
    )
    return [out, *[jnp.zeros((len(q), q.shape[2], q.shape[1]), np.float32)] * is_training]


def backward(q, k, v, bias, q_lengths, kv_lengths, *rest, mask_type, scale, **_):
    cotangent = jnp.where(real_rows(q, q_lengths, mask_type)[..., None, None], rest[-1], 0)
    return list(jax.vjp(lambda *qkv: attend(*qkv, kv_lengths, mask_type, scale), q, k, v)[1](cotangent))


for primitive, model in {
    cudnn._dot_product_attention_fwd_p: forward,
    cudnn._dot_product_attention_bwd_p: backward,
}.items():
    mlir.register_lowering(primitive, mlir.lower_fun(model), platform="cpu")


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with contextlib.ExitStack() as stack:
        stack.enter_context(profile("gpu"))
        for check, answer in {"check_cudnn_version": 91300, "check_is_flash_attention": None}.items():
            stack.enter_context(mock.patch.object(cudnn, check, return_value=answer))
        yield


def with_gradient(implementation, variant):
    def loss(x):
        keys, options = x[: len(x) - 2] if variant == "cross" else x, {"is_causal": variant == "causal"}
        if variant == "lengths":
            options["key_value_seq_lengths"] = jnp.array([len(x) - 3])
        operands = (y.astype(np.float32) if implementation == "xla" else y for y in (x, keys / 2, keys + 1))
        out = jax.nn.dot_product_attention(*operands, implementation=implementation, **options).astype(x.dtype)
        return jnp.sin(out.astype(np.float32)).sum(), out

    return jax.grad(loss, has_aux=True)


@pytest.mark.parametrize("variant", ["plain", "causal", "cross", "lengths"])
def test_attention_and_its_gradient_are_given_the_true_lengths(variant):
    assert_same(run_padded(with_gradient("cudnn", variant), ITEMS, 1), loop(with_gradient("xla", variant), ITEMS), 1e-2)


def test_it_lowers_to_cudnns_kernels_with_a_padding_mask():
    mapped = rs.map(with_gradient("cudnn", "causal"), fallback="error")
    traced = jax.jit(mapped).trace(rs.pack(ITEMS, mesh=mesh_of(2), buckets=1))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {*re.findall(r"__cudnn\$(\w+)", text)} == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert {*re.findall(r"mask_type\W+22: \W22(\w+)\W22", text)} == {"PADDING_CAUSAL"}


def test_a_bias_is_not_masked():
    def biased(x):
        return jax.nn.dot_product_attention(x, x, x, bias=x[None, :, None, 0, 0] * x[:, 0, 0], implementation="cudnn")

    with pytest.raises(rs.RaggedError, match="with a bias"):
        rs.map(biased, fallback="error").plan(ITEMS)
