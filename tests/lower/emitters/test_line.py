"""The accelerator's emitter: one straight line that equals the loop, with the same bits in every run."""

import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.accelerators import batch_max, by_hand, transformer
from raggedshard._core import mesh
from raggedshard._jax.compat import is_symbolic
from raggedshard._lower.emitters.accelerator.segments import combine_segments
from raggedshard._run import witnesses
from tests.helpers import assert_same, compiles, loop, mesh_of, randoms
from tests.lower.emitters.cudnn_model import as_on_a_gpu

pytestmark = pytest.mark.slow

(W,) = [x / 4 for x in randoms((16, 16))]


@pytest.fixture(autouse=True)
def gpu():
    with as_on_a_gpu():
        yield


def rows(count, seed=0, longest=40):
    return randoms(*[(n, 16) for n in np.random.default_rng(seed).choice([1, 4, 9, 23, longest], count)], seed=seed)


def layer(w, x):
    x = jnp.tanh(x @ w)
    return (jnp.cumsum(x, axis=0) + jax.nn.softmax(x @ x.T) @ x) @ w


def loss(w, x):
    return jnp.sin(layer(w, x)).mean()


def plain_step(loss, w, items):
    found = loop(lambda item: jax.value_and_grad(loss)(w, item), items)
    return jax.tree.map(
        lambda *each: (sum(x.astype(np.float32) for x in each) / len(each)).astype(each[0].dtype), *found
    )


def test_the_readmes_photos_equal_the_loop():
    conv = eqx.nn.Conv2d(3, 8, kernel_size=3, stride=2, key=jax.random.key(0))
    describe = lambda conv, photo: jax.nn.relu(conv(photo)).mean(axis=(1, 2))
    photos = randoms((3, 48, 64), (3, 50, 37), (3, 33, 61))
    assert_same(rs.map(describe, in_axes=(None, 0))(conv, photos), loop(lambda x: describe(conv, x), photos))


def text(dtype):
    rng = np.random.default_rng(0)
    weights = transformer.draw_weights(transformer.weight_types(dtype, small=True))
    return weights, [rng.integers(20, size=n, dtype=np.int32) for n in (6, 13, 4, 30, 13, 6, 6)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-2)])
def test_a_transformers_training_step_equals_the_loop_as_do_its_peers(dtype, tolerance):
    weights, items = text(dtype)
    want = plain_step(transformer.loss, weights, items)
    assert_same(rs.value_and_grad(transformer.loss, mesh=mesh_of(2), fallback="error")(weights, items), want, tolerance)
    for peer in by_hand.peers(dtype).values():
        assert_same(peer([items], training=True)(weights, items), want, tolerance)


def test_the_peer_that_pads_to_the_longest_equals_the_loop():
    weights, items = text("float32")
    step = jax.jit(batch_max.program(training=True))(weights, batch_max.pad(items, training=True))
    assert_same(step, plain_step(transformer.loss, weights, items), 1e-5)
    means = jax.jit(batch_max.program(training=False))(weights, batch_max.pad(items, training=False))
    assert_same(list(means), [jax.jit(transformer.embed)(weights, item) for item in items], 1e-5)


def test_a_training_step_has_no_loop_and_adds_to_no_place_twice():
    weights, items = text("float32")
    step = rs.value_and_grad(lambda w, x: w.embedding[x].sum() * transformer.embed(w, x).max(), mesh=mesh_of(1))
    lowered = step.lower(weights, items)
    assert "stablehlo.while" not in lowered.as_text() and " conditional(" not in lowered.compile().as_text()

    scatter_add, seen = jax.lax.scatter_add, []

    def spy(total, index, *args, **kwargs):
        if jnp.issubdtype(total.dtype, np.floating):
            jax.debug.callback(lambda index: seen.append(index[(index >= 0).all(axis=-1)]), index)
        return scatter_add(total, index, *args, **kwargs)

    jax.clear_caches()
    with mock.patch.object(jax.lax, "scatter_add", spy):
        jax.block_until_ready(step(weights, items))
    jax.effects_barrier()
    assert seen and all(len(np.unique(index, axis=0)) == len(index) > 0 for index in seen)


def test_sums_by_item_use_no_scatter_and_repeat_their_bits():
    mapped = rs.map(lambda x: ((x @ W).sum(0), x.T @ x, x.max()), mesh=mesh_of(1))
    items = rows(20, longest=3000)
    scattered = re.findall(r"stablehlo\.scatter.*?\n.*?: tensor<(\w+)>.*?\n(.*)", mapped.lower(items).as_text())
    assert scattered and not any(dtype == "f32" and "stablehlo.add" in body for dtype, body in scattered)
    assert_same(mapped(items), mapped(items), tolerance=0)
    assert_same(mapped(items), loop(lambda x: ((x @ W).sum(0), x.T @ x, x.max()), items))


@pytest.mark.parametrize("longest", [5, 100, 3000])
def test_segments_of_any_length_are_combined_and_stay_apart(longest):
    rng = np.random.default_rng(longest)
    lengths = rng.permutation([0, 0, 1, 2, longest, *rng.integers(longest, size=20), *[min(16, longest)] * 3])
    owners = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    values = np.where(owners == owners[len(owners) // 2], np.nan, rng.integers(9, size=len(owners))).astype(np.float32)
    padded = np.append(values, np.full(7, np.nan, np.float32)), np.pad(owners, (0, 7), "edge")
    combine = jax.jit(combine_segments, static_argnums=(0, 5))
    got = combine("reduce_sum", *padded, np.arange(len(lengths), dtype="i4"), lengths.cumsum(dtype="i4") - 1, longest)
    np.testing.assert_array_equal(got, np.bincount(owners, values, len(lengths)))


@pytest.mark.cpu_only
def test_items_that_memory_cannot_hold_at_once_run_as_several_packs():
    items = rows(60)
    with mock.patch.object(mesh, "CPU", mesh.CPU._replace(pack_bytes=2**17)):
        step, mapped = rs.value_and_grad(loss, mesh=mesh_of(2)), rs.map(layer, in_axes=(None, 0), mesh=mesh_of(2))
        assert "stablehlo.while" in step.lower(W, items).as_text()
        assert_same(step(W, items), plain_step(loss, W, items))
        assert_same(mapped(W, items), loop(lambda x: layer(W, x), items))
        assert "packs, one after another" in str(step.plan(W, items))
        assert all(padded >= x.shape for padded, x in zip(step.plan(W, items).padded_shapes, items))


@pytest.mark.cpu_only
def test_an_item_that_alone_is_too_large_does_not_give_every_other_a_pack():
    items = [*rows(100, longest=9), *randoms((2000, 16))]
    with mock.patch.object(mesh, "CPU", mesh.CPU._replace(pack_bytes=2**20)):
        assert rs.value_and_grad(loss, mesh=mesh_of(1)).plan(W, items)._parts[0].packs < 10


def test_a_batch_under_the_callers_jit_is_a_straight_line_too():
    mean = rs.map(loss, in_axes=(None, 0), reduce="mean")
    step = jax.jit(jax.value_and_grad(mean))
    for seed in range(3):
        batch = rs.pack(items := rows(12, seed), mesh=mesh_of(3))
        assert_same(step(W, batch), plain_step(loss, W, items))
    assert "stablehlo.while" not in step.lower(W, batch).as_text()


def test_a_loader_that_knows_its_shapes_compiles_once_even_for_a_batch_of_its_longest():
    items = [*rows(160, longest=9), *randoms(*[(200, 16)] * 16)]
    batches = list(rs.Loader(items, batch_size=16, shapes=[x.shape for x in items], mesh=mesh_of(1)))
    step = jax.jit(rs.value_and_grad(loss))
    with compiles() as seen:
        got = [step(W, batch) for batch in batches]
    assert len(seen) == 1 and batches[-1]._frame.layout.rungs[0].rows[0][1] < 200 * 16
    for number in (0, -1):
        assert_same(got[number], plain_step(loss, W, rs.unpack(batches[number])))


def test_kinds_that_come_and_go_share_a_program():
    fn = lambda x: jnp.tanh(x.astype(np.float32) @ W).sum(0)
    mapped = rs.map(fn, mesh=mesh_of(2))
    floats, integers = rows(6), [x.astype(np.int32) for x in rows(6, seed=1)]
    assert_same(mapped(floats + integers), loop(fn, floats + integers))
    with compiles() as seen:
        got = mapped(integers)
    assert not seen
    assert_same(got, loop(fn, integers))


def test_check_tells_the_rounding_of_products_from_a_difference(monkeypatch):
    def off_when_padded(in_any_precision):
        def fn(x):
            is_off = in_any_precision or jax.config.jax_default_matmul_precision != "highest"
            return x @ W * (1.002 if is_off and is_symbolic(x.shape[0]) else 1)

        return rs.map(fn)

    monkeypatch.setattr(witnesses, "check_sizes", lambda *_: None)  # So that the padded function does differ.
    with jax.default_matmul_precision(None):
        off_when_padded(False).check(rows(3))
        with pytest.raises(rs.RaggedError, match="may depend on padding"):
            off_when_padded(True).check(rows(3))
