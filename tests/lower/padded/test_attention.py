"""On a CPU, the attention of long items runs a block of queries at a time."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.workloads.catalogue import WORKLOADS
from tests.helpers import assert_same, loop, mesh_of, packing, randoms, roomy_bucket
from tests.lower.emitters.attentions import FUSED, by_einsum, causal, distances, filling, hidden
from tests.lower.emitters.test_attention import HALF, W, as_loss, pairs, plain_step

pytestmark = pytest.mark.cpu_profile

LENGTHS = [(300, 7), (193, 210), (300, 7)]  # One query more than four blocks hold.
BOTH_SIDES = lambda x, _: by_einsum(x, x, logits=hidden(distances(x) <= 2))


def assert_blocked(lowered):
    """No array has both the queries and the keys of the bucket."""
    text = lowered.as_text()
    assert "stablehlo.exponential" in text and not re.search(r"303x(303|213)x", text)


@pytest.mark.parametrize(
    ("attend", "dtype", "within"),
    [
        (FUSED["jax.nn cross"][0], np.float32, packing),
        (FUSED["jax.nn grouped"][0], jnp.bfloat16, contextlib.nullcontext),
        (BOTH_SIDES, np.float32, contextlib.nullcontext),
    ],
    ids=["cross", "grouped and causal", "window"],
)
def test_values_and_gradients_are_the_loops(attend, dtype, within):
    loss, w, items = as_loss(attend), W.astype(dtype), pairs(dtype, LENGTHS)
    options = {"buckets": roomy_bucket(items), "mesh": mesh_of(2), "fallback": "error"}
    with within():
        step = rs.value_and_grad(loss, has_aux=True, reduce="sum", **options)
        assert_blocked(step.lower(w, items))
        assert_same(step(w, items), plain_step(loss, w, items), 1e-5 if dtype == np.float32 else HALF)


def test_lengths_with_a_common_factor_are_long_too():
    items = randoms((200, 4), (300, 4), (500, 4))
    text = rs.map(lambda x: jax.nn.softmax(x @ x.T) @ x, mesh=mesh_of(2)).lower(items).as_text()
    assert "48x500x" in text and "500x500x" not in text


def test_huge_values_do_not_overflow_and_infinite_ones_stay_so():
    attend = lambda item: jax.nn.softmax(item[0] @ item[0].T) @ item[1]
    items = [(x / 10, np.full_like(x, 3e38)) for x in randoms((200, 2), (251, 2))]
    items[0][1][7, 0] = np.inf
    assert_same(rs.map(attend, buckets=1, mesh=mesh_of(2))(items), loop(attend, items))


def test_a_finite_fill_gets_the_weight_that_it_has_in_the_loop():
    attend = lambda x: filling(-1e9, causal)(x, x)
    items = randoms((300, 32), (193, 32))
    mapped = rs.map(attend, buckets=roomy_bucket(items), mesh=mesh_of(2), fallback="error")
    assert_blocked(mapped.lower(items))
    assert_same(mapped(items), loop(attend, items))


def test_a_window_with_minus_infinity_leaves_no_nan_in_the_gradient():
    loss = as_loss(lambda x, _: by_einsum(x, x, logits=lambda s: jnp.where(distances(x) <= 2, s, -np.inf)))
    items = pairs(np.float32, LENGTHS[:2])
    step = rs.value_and_grad(loss, has_aux=True, reduce="sum", buckets=1, mesh=mesh_of(2))
    assert_same(step(W, items), plain_step(loss, W, items))


def test_a_nan_reaches_only_the_keys_that_its_query_sees():
    def loss(keys, item):
        q, cotangent = item
        k = keys[: len(q), None]
        return (jax.nn.dot_product_attention(q[:, None], k, jnp.ones_like(k), is_causal=True)[:, 0] * cotangent).sum()

    (keys,) = randoms((300, 4))
    items = [tuple(randoms((n, 4), (n, 4))) for n in (300, 200)]
    items[0][1][60] = np.nan
    _, gradient = rs.value_and_grad(loss, buckets=1, mesh=mesh_of(2), fallback="error")(keys, items)
    assert np.isnan(gradient[:61]).all() and np.isfinite(gradient[61:]).all()


def test_short_items_and_items_with_no_keys_may_come_with_long_ones():
    attend = lambda item: FUSED["one head"][0](item[0], item[1][4:])
    items = pairs(np.float32, [(600, 9), (600, 9), (600, 4), *[(5, 9)] * 2, (3, 4)])
    assert_same(rs.map(attend, mesh=mesh_of(2))(items), loop(attend, items))


def test_forward_mode_around_a_batch():
    loss = lambda w, item: as_loss(FUSED["jax.nn causal"][0])(w, item)[0]
    items = pairs(np.float32, LENGTHS[:2])
    batch = rs.pack(items, buckets=roomy_bucket(items), mesh=mesh_of(2))
    ours = lambda w: rs.map(loss, in_axes=(None, 0), reduce="sum", fallback="error")(w, batch)
    plain = lambda w: sum(loss(w, item) for item in items)
    slope = lambda fn: jax.jit(lambda w: jax.jvp(fn, (w,), (w.T,)))
    assert_same(slope(ours)(W), slope(plain)(W))


def test_training_on_long_texts_compiles_its_rows_once_and_few_buckets():
    workload = WORKLOADS["train-text"]
    (sizes,) = workload.draw_sizes(0, 1, workload.batch_size, None)
    step = rs.value_and_grad(workload.domain.loss, mesh=mesh_of(2))
    plan = step.plan(workload.model(0, sizes), workload.items(0, 0, sizes))
    assert "packed rows" in str(plan) and len(set(plan.padded_shapes)) <= 6
