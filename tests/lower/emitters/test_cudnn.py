"""A function that asks for cuDNN's attention itself."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, randoms, run_padded
from tests.lower.emitters.cudnn_model import as_on_a_gpu

ITEMS = randoms(*[(n, 2, 8) for n in (5, 12) * 8], dtype=np.float16)


@pytest.fixture(autouse=True)
def gpu():
    with as_on_a_gpu():
        yield


def with_gradient(implementation, variant):
    def loss(x):
        keys, options = x[: len(x) - 2] if variant == "cross" else x, {"is_causal": variant == "causal"}
        if variant == "lengths":
            options["key_value_seq_lengths"] = jnp.array([len(x) - 3])
            keys = jnp.where(jnp.arange(len(x))[:, None, None] < len(x) - 3, keys, 0)  # The rest get no gradient.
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


def test_its_padding_is_fitted_to_quadratic_work():
    lengths = np.random.default_rng(0).integers(8, 512, 256)
    items = [np.zeros((n, 12, 64), np.float16) for n in lengths]
    plan = rs.map(with_gradient("cudnn", "causal"), fallback="error", mesh=mesh_of(1)).plan(items)
    padded = np.array([shape[0] for shape in plan.padded_shapes])
    assert (lengths**2).sum() / (padded**2).sum() > 0.55
    assert plan._loads.sum() > 14 * 12 * 64 * (lengths**2).sum()  # Seven products, forward and backward.


def test_an_empty_item_gets_no_kernel():
    items = [ITEMS[0][:0], *ITEMS[:2]]
    forward = lambda implementation: lambda x: jax.nn.dot_product_attention(x, x, x, implementation=implementation)
    got = rs.map(forward("cudnn"), fallback="error", mesh=mesh_of(1))(items)
    assert got[0].shape == (0, 2, 8)
    assert_same(
        got[1:], [x.astype(np.float16) for x in loop(forward("xla"), [x.astype("f4") for x in items[1:]])], 1e-2
    )


def test_a_bias_is_not_masked():
    def biased(x):
        return jax.nn.dot_product_attention(x, x, x, bias=x[None, :, None, 0, 0] * x[:, 0, 0], implementation="cudnn")

    with pytest.raises(rs.RaggedError, match="with a bias"):
        rs.map(biased, fallback="error").plan(ITEMS)
