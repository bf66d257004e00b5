"""Attention is found in the unmodified function, and runs as one kernel each way."""

import gc
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._lower.packed.attention import cudnn, probe
from tests.helpers import assert_same, loop, mesh_of, randoms, staged_traces
from tests.lower.emitters.attentions import (
    FUSED,
    NEAR_MISSES,
    WIDTH,
    by_einsum,
    causal,
    distances,
    filling,
    hidden,
    window,
)
from tests.lower.emitters.cudnn_model import as_on_a_gpu

pytestmark = pytest.mark.slow

HALF = 4e-2  # What rounding to bfloat16 explains.
LENGTHS = [(5, 3), (12, 7), (1, 4), (9, 11), (5, 3), (12, 7)]
(W,) = [x / WIDTH**0.5 for x in randoms((WIDTH, WIDTH))]


@pytest.fixture(autouse=True)
def gpu():
    with as_on_a_gpu():
        yield


def pairs(dtype, lengths=LENGTHS):
    return [tuple(randoms((n, WIDTH), (m, WIDTH), seed=seed, dtype=dtype)) for seed, (n, m) in enumerate(lengths)]


def as_loss(attend):
    def loss(w, item):
        result = attend(item[0] @ w, item[1] @ w)
        return sum(jnp.sin(x.astype(np.float32)).mean() for x in jax.tree.leaves(result)), result

    return loss


def plain_step(loss, w, items):
    found = loop(lambda item: jax.value_and_grad(loss, has_aux=True)(w, item), items)
    gradient = sum(np.asarray(gradient, np.float32) for _, gradient in found).astype(w.dtype)
    return (np.float32(sum(value for (value, _), _ in found)), [result for (_, result), _ in found]), gradient


def step(loss, devices=1):
    return rs.value_and_grad(loss, has_aux=True, reduce="sum", mesh=mesh_of(devices), fallback="error")


def kernels_for_cuda(fn, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"__cudnn\$(\w+)", text))


def attention_stages(staged):
    return [stage.nodes[-1].eqn for stage in staged.stages if stage.kind == "attention"]


@pytest.mark.parametrize("name", FUSED)
def test_attention_is_fused_forward_and_backward(name):
    attend, before, after = FUSED[name]
    loss, w, items = as_loss(attend), W.astype(jnp.bfloat16), pairs(jnp.bfloat16)
    with staged_traces() as traces:
        plan = str(step(loss).plan(w, items))
    assert "Attention is fused by cuDNN" in plan and "not fused" not in plan
    for staged in traces:
        eqns = attention_stages(staged)
        assert {eqn.primitive.name for eqn in eqns} == {"attention", "attention_gradient"}
        assert {eqn.params["kind"][1:3] for eqn in eqns} == {(before, after)}
        assert not any(stage.kind == "item" for stage in staged.stages)
    assert_same(step(loss)(w, items), plain_step(loss, w, items), HALF)


@pytest.mark.parametrize("name", ["jax.nn window", "jax.nn cross", "merged groups", "layers in a scan"])
def test_float32_runs_in_tiles_and_is_not_narrowed(name):
    loss, items = as_loss(FUSED[name][0]), pairs(np.float32)
    assert "static tiles, as cuDNN's kernel needs bfloat16 or float16" in str(step(loss, 2).plan(W, items))
    assert_same(step(loss, 2)(W, items), plain_step(loss, W, items))


def test_a_window_on_both_sides_runs_in_tiles():
    loss = as_loss(lambda x, _: by_einsum(x, x, logits=hidden(distances(x) <= 2)))
    w, items = W.astype(jnp.bfloat16), pairs(jnp.bfloat16)
    assert "windows only for causal attention" in str(step(loss).plan(w, items))
    assert_same(step(loss)(w, items), plain_step(loss, w, items), HALF)


@pytest.mark.parametrize(("fill", "mask"), [(-1e9, causal), (-3, window)])
def test_a_finite_fill_gets_the_weight_that_it_has_in_the_loop(fill, mask):
    loss, items = as_loss(filling(fill, mask)), pairs(np.float32, [(5, 3), (12, 7)])
    plan = str(step(loss).plan(W.astype(jnp.bfloat16), pairs(jnp.bfloat16)))
    assert "static tiles, as cuDNN's kernel hides with minus infinity" in plan
    assert_same(step(loss, 2)(W, items), plain_step(loss, W, items))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_gives_the_loops_answer_and_the_plan_says_why(name):
    attend, reason = NEAR_MISSES[name]
    loss, items = as_loss(attend), pairs(np.float32, [(5, 3), (12, 7), (9, 11)])
    plan = str(step(loss).plan(W, items))
    assert re.search(rf"The attention at .*attentions.py.* is not fused, as .*{reason}", plan)
    assert "Attention " not in plan
    assert_same(step(loss)(W, items), plain_step(loss, W, items))


@pytest.mark.parametrize(("dtype", "capability"), [(jnp.bfloat16, 9.0), (jnp.bfloat16, 8.0), (np.float32, 9.0)])
def test_an_item_full_of_nan_changes_no_other(dtype, capability):
    def results_and_gradients(batch):
        mapped = rs.map(lambda item: FUSED["jax.nn cross"][0](*item) + FUSED["jax.nn causal"][0](*item))
        results, pull_back = jax.vjp(
            lambda slabs: mapped(type(batch)(slabs, batch._table, batch._frame)).slabs, batch.slabs
        )
        (gradients,) = pull_back(jax.tree.map(jnp.ones_like, results))
        return rs.unpack(mapped(batch)), rs.unpack(type(batch)(gradients, batch._table, batch._frame))

    items = pairs(dtype)
    spoilt = [tuple(np.full_like(x, np.nan) for x in item) if i == 1 else item for i, item in enumerate(items)]
    with as_on_a_gpu(capability):
        clean, found = (results_and_gradients(rs.pack(own, mesh=mesh_of(1))) for own in (items, spoilt))
    for before, after in zip(clean, found):
        assert all(np.isnan(x).all() for x in jax.tree.leaves(after[1])[:1])
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(before))
        assert_same([after[0], *after[2:]], [before[0], *before[2:]], HALF)


@pytest.mark.cpu_only
def test_before_hopper_the_kernel_gets_tiles_with_lengths():
    loss, w, items = as_loss(FUSED["jax.nn grouped"][0]), W.astype(jnp.bfloat16), pairs(jnp.bfloat16)
    with as_on_a_gpu(8.0):
        assert "fused by cuDNN, in static tiles" in str(step(loss).plan(w, items))
        assert_same(step(loss)(w, items), plain_step(loss, w, items), HALF)


def test_transformations_around_a_batch_use_the_kernel_where_it_has_a_rule():
    loss = lambda w, item: as_loss(FUSED["jax.nn causal"][0])(w, item)[0]
    w, items = W.astype(jnp.bfloat16), pairs(jnp.bfloat16, [(5, 3), (12, 7), (9, 11)])
    batch = rs.pack(items, mesh=mesh_of(2))
    ours = lambda w: rs.map(loss, in_axes=(None, 0), reduce="sum", fallback="error")(w, batch)
    plain = lambda w: sum(loss(w, item) for item in items)
    assert kernels_for_cuda(ours, w) == {"fmhaSoftmax"}
    assert kernels_for_cuda(jax.grad(ours), w) == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    transformations = [
        jax.grad,
        lambda fn: lambda w: jax.jvp(fn, (w,), (w.T,)),
        lambda fn: lambda w: jax.jvp(jax.grad(fn), (w,), (w.T,)),
        lambda fn: lambda w: jax.vmap(fn)(jnp.stack([w, w.T])),
    ]
    for transform in transformations:
        assert_same(jax.jit(transform(ours))(w), jax.jit(transform(plain))(w), HALF)
    exported = jax.export.export(jax.jit(ours))(w)
    assert "cudnn" not in jax.export.export(jax.jit(ours), platforms=["cuda"])(w).mlir_module()
    assert_same(exported.call(jax.device_put(w, batch._frame.data_mesh.replicated)), plain(w), HALF)


@pytest.fixture
def frozen_heap():
    """JAX looks for leaks by walking every object after each trace. This spares it those from before the test."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_heap")
@pytest.mark.parametrize("capability", [8.0, 9.0])
def test_strict_settings_cause_no_fallback(capability):
    loss, w, items = as_loss(FUSED["one head"][0]), W.astype(jnp.bfloat16), pairs(jnp.bfloat16)
    with as_on_a_gpu(capability), jax.checking_leaks(), jax.numpy_rank_promotion("raise"):
        got = step(loss)(w, items)
    assert_same(got, plain_step(loss, w, items), HALF)


def test_a_plan_speaks_of_its_own_items_and_of_phases():
    def centred(item):
        result = FUSED["one head"][0](*item).mean()
        return result - jax.lax.pmean(result, "items")

    mapped = rs.map(centred, axis_name="items", mesh=mesh_of(1))
    assert "fused by cuDNN" in str(mapped.plan(pairs(jnp.bfloat16)))
    later = str(mapped.plan(pairs(np.float32)))
    assert "static tiles" in later and "fused by cuDNN" not in later


def test_a_query_with_no_keys_gets_zeros():
    attend = lambda item: jax.nn.softmax(item[0] @ item[1][1:].T / 4) @ item[1][1:]
    items = pairs(jnp.bfloat16, [(5, 3), (4, 1), (9, 11), (2, 2)])
    assert_same(rs.map(attend, mesh=mesh_of(1))(items), loop(attend, items), HALF)


def test_a_custom_rule_that_closes_over_a_value_is_still_differentiated():
    def loss(w, item):
        x, gain = item[0] @ w, item[1].mean()
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvp(lambda primals, tangents: (primals[0], tangents[0] * gain))
        return scaled(jax.nn.softmax(x @ x.T / 4) @ x).mean(), x

    items = pairs(np.float32)
    assert_same(step(loss)(W, items), plain_step(loss, W, items))


def test_a_kernel_that_fails_its_probe_is_not_used():
    by_offsets = cudnn.by_offsets
    ignoring_the_last_item = lambda kind, rows, starts, *args, **kwargs: by_offsets(
        kind, rows, [jnp.minimum(own, own[4]) for own in starts], *args, **kwargs
    )
    loss = as_loss(lambda *xs: FUSED["one head"][0](*xs))  # A fourth twin of other tests' loss would be warned of.
    w, items = W.astype(jnp.bfloat16), pairs(jnp.bfloat16)
    probe.fault_of.cache_clear()
    jax.clear_caches()  # An equal function may have been planned with the sound kernel.
    try:
        with mock.patch.object(cudnn, "by_offsets", ignoring_the_last_item):
            with pytest.warns(rs.FallbackWarning, match="failed its check"):
                assert "failed its check (its results were wrong)" in str(step(loss).plan(w, items))
            assert_same(step(loss)(w, items), plain_step(loss, w, items), HALF)
    finally:
        probe.fault_of.cache_clear()
        jax.clear_caches()
