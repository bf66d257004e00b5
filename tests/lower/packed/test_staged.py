"""What a staged program looks like from outside: its plan, its compiles, its memory and its inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.studies import useful
from raggedshard._lower.emitters.cpu import loops
from raggedshard._lower.packed.nodes import RULES, Node
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, randoms, staged_traces
from tests.lower.packed.models import MODELS, attend, attention_weights, norm, rows, weights_of

W = jnp.asarray(randoms((16, 16))[0]) / 4


def pooled(w, x):
    return jnp.tanh(x @ w).mean(0)


def wide_layer(w, x):
    return (jnp.tanh(norm(x + attend(w, x, x)) @ w["up"]) @ w["up"].T).mean(0)


WIDE = attention_weights() | weights_of(up=(16, 4096))


def lengths(count, seed=0):
    return np.clip(np.rint(np.random.default_rng(seed).lognormal(2.7, 0.5, count)), 2, 60).astype(int).tolist()


@pytest.mark.parametrize("fn", [lambda x: x - x.mean(), lambda x: jax.nn.softmax(x @ x.T) @ x, lambda x: x.sum(0) @ W])
@pytest.mark.cpu_profile
def test_a_function_without_products_of_rows_and_weights_stays_padded(fn):
    assert "packed" not in str(rs.map(fn).plan(rows()))


@pytest.mark.cpu_profile
def test_the_plan_shows_what_is_packed_and_counts_what_the_program_does():
    items = rows(lengths(200))
    mapped = rs.map(wide_layer, in_axes=(None, 0), mesh=mesh_of(2))
    plan = mapped.plan(WIDE, items)
    summary, _, packed, padded, *_ = str(plan).splitlines()
    assert "in packed rows and " in summary and packed.startswith("packed rows") and padded.startswith("(")
    assert "packed rows: real work" in plan._repr_html_()
    assert all(padded[0] >= len(x) for padded, x in zip(plan.padded_shapes, items))
    true = sum(useful.product_work(lambda x: wide_layer(WIDE, x), x) for x in items)
    run = useful.emitted_work(lambda: mapped(WIDE, items))
    assert true / sum(run) < 1 and plan.efficiency == pytest.approx(true / (2 * max(run)), abs=0.01)


@pytest.mark.cpu_only
def test_devices_are_balanced_by_true_cost_within_one_bucket():
    items = rows([100, 50, 30, 10, 5, 5])
    device_of = rs.map(pooled, in_axes=(None, 0), buckets=1, mesh=mesh_of(2)).plan(W, items).device_of
    assert np.bincount(device_of, list(map(len, items))).tolist() == [100, 100]


def test_a_stream_of_fresh_sizes_compiles_once():
    mapped = rs.map(lambda w, x: pooled(w, x + attend(WIDE, x, x)), in_axes=(None, 0), mesh=mesh_of(2))
    with compiles() as seen:
        for seed, count in enumerate([64] * 12 + [3, 1]):
            got = mapped(W, items := rows(lengths(count, seed)))
    assert len(seen) == 1
    assert_same(got, loop(lambda x: pooled(W, x + attend(WIDE, x, x)), items))


def test_a_loader_under_the_callers_jit_compiles_once_and_shares_buckets():
    items = rows(lengths(60))
    loader = rs.Loader(items, batch_size=16, capacity=16, shapes=[x.shape for x in items], mesh=mesh_of(2))
    mapped = rs.map(wide_layer, in_axes=(None, 0), out="stack")
    step, batches = jax.jit(mapped), list(loader)
    with compiles() as seen:
        got = [np.asarray(step(WIDE, batch))[: len(batch)] for batch in batches]
    assert len(seen) == 1
    assert_same(list(np.concatenate(got)[::12]), loop(lambda x: wide_layer(WIDE, x), items[::12]), 1e-4)
    assert len(set(mapped.plan(WIDE, batches[0]).padded_shapes)) < len(set(batches[0].plan.padded_shapes))


def test_given_buckets_are_honoured(pytestconfig):
    buckets = rs.Buckets([(n, 16) for n in (4, 9, 20)])
    plan = rs.map(wide_layer, in_axes=(None, 0), buckets=buckets).plan(WIDE, rows())
    padded, least = [shape[0] for shape in plan.padded_shapes], [9, 4, 20, 9, 4]
    if pytestconfig.getoption("profile") or pytestconfig.getoption("gpu"):  # Items of like rank share a tile.
        assert set(padded) <= {4, 9, 20} and all(np.greater_equal(padded, least))
    else:
        assert padded == least


@pytest.mark.cpu_profile
def test_equal_layers_are_traced_once_and_share_buffers(monkeypatch):
    run, traced = loops._Loops.items, []
    monkeypatch.setattr(loops._Loops, "items", lambda *args: traced.append(args) or run(*args))
    fn, _, items = MODELS["scanned_layers"]()
    with staged_traces() as staged:
        for layers in (3, 6):
            rs.map(fn, in_axes=(None, 0), buckets=1, mesh=mesh_of(1))(attention_weights(layers=(layers,)), items)
    assert len(traced) == 2 and staged[0].arrays == staged[1].arrays


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.cpu_profile
def test_temporary_memory_does_not_grow_with_the_batch(training):
    def temporaries(times):
        loss = lambda w, x: wide_layer(w, x).sum()
        mapped = rs.value_and_grad(loss) if training else rs.map(loss, in_axes=(None, 0), reduce="sum")
        batch = rs.pack(rows(lengths(64)) * times, buckets=rs.Buckets([(60, 16)]), capacity=64 * times, mesh=mesh_of(2))
        return jax.jit(mapped).lower(WIDE, batch).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(10) <= 1.5 * temporaries(1)


def test_results_keep_zeros_in_their_padding():
    with packing():
        batch = rs.map(lambda x: (x @ W + 1, (x @ x.T).T), buckets=2, out="batch", mesh=mesh_of(2))(rows())
    assert not np.asarray(batch.slabs["float32"])[~np.asarray(batch.masks["float32"])].any()
    assert_same(rs.unpack(batch), loop(lambda x: (x @ W + 1, x @ x.T), rows()))


def test_unpadded_inputs_of_every_form_and_kind():
    def fn(item):
        x, scale, key, flags = item
        return pooled(W, x.reshape(x.shape[0], -1) * scale) + jax.random.normal(key) + flags.sum()

    xs = [*rows((5, 2)), np.asfortranarray(rows((7,))[0]), jnp.asarray(rows((4,))[0]), rows((6,))[0].astype("f8")]
    xs += [x.reshape(-1, 4, 4) for x in rows((3, 8))]
    items = [(x, 0.5 + i, jax.random.key(i), np.arange(i + 1) % 2 == 0) for i, x in enumerate(xs)]
    for max_bytes in (2**20, 700):
        assert_same(rs.map(fn, mesh=mesh_of(2), max_bytes=max_bytes, buckets=2)(items), loop(fn, items))


def test_many_small_items_run_in_tiles_of_an_item_stage():
    fn = lambda x: jnp.sort(x @ W, axis=0) @ W
    items = rows(np.random.default_rng(0).integers(1, 5, 700))
    mapped = rs.map(fn, buckets=2, mesh=mesh_of(2))
    assert max(cell.tile for cell in mapped.plan(items)._parts[0].cells) >= 4
    with packing(block_rows=64):
        assert_same(mapped(items), [np.sort(x @ np.asarray(W), axis=0) @ np.asarray(W) for x in items])


def test_a_long_sum_keeps_its_digits():
    items = [np.full((n, 16), 0.1, np.float32) for n in (1_000_000, 7)]
    with staged_traces() as staged:
        got = rs.map(lambda x: (x @ jnp.eye(16)).mean(0), buckets=1, mesh=mesh_of(1))(items)
    assert staged[0] is not None
    np.testing.assert_allclose(got, 0.1, rtol=2e-5)


def test_a_rule_that_breaks_costs_speed_and_not_the_result(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", [lambda eqn, _: Node(eqn, "row", 1, lambda *_: 1 / 0)])
    mapped = rs.map(lambda x: pooled(W, x), buckets=1)
    assert "packed rows and 1 bucket" in (plan := str(mapped.plan(rows())))
    assert "'tanh' runs padded, as its rule failed (ZeroDivisionError" in plan
    assert_same(mapped(rows()), loop(lambda x: pooled(W, x), rows()))


def test_a_long_item_runs_apart_and_leaves_the_others_program_alone():
    mapped, short = rs.map(lambda x: pooled(W, x), mesh=mesh_of(2)), rows()
    before = mapped.plan(short).padded_shapes
    mapped(short)
    mixed = [*short, *rows([50_000])]
    assert_same(mapped(mixed), loop(lambda x: pooled(W, x), mixed))
    with compiles() as seen:
        mapped(short)
    assert not seen and mapped.plan(short).padded_shapes == before
