"""Items lie side by side in a pack, and none may change another's result, nor stages change its own."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, floats, loop, mesh_of, packing, randoms, staged_traces
from tests.lower.packed.models import MODELS, rows


def mapped(fn):
    return rs.map(fn, in_axes=(None, 0), buckets=1, mesh=mesh_of(1), fallback="error")


@pytest.fixture(autouse=True)
def forced():
    with packing():
        yield


@pytest.mark.parametrize("name", ["scanned_layers", "edge_network"])
def test_an_item_of_nan_or_infinity_changes_no_other(name):
    fn, weights, items = MODELS[name]()

    def with_gradient(weights, item):
        x, *rest = jax.tree.leaves(item)
        return jax.value_and_grad(lambda x: jnp.sin(fn(weights, (x, *rest) if rest else x)).sum())(x)

    run = mapped(with_gradient)
    clean = run(weights, items)
    for value in (np.nan, np.inf):
        spoil = lambda x, value=value: np.full_like(x, value) if x.dtype == np.float32 else x
        got = run(weights, [jax.tree.map(spoil, item) if i == 1 else item for i, item in enumerate(items)])
        assert np.isnan(got[1][0])
        assert_same(got[:1] + got[2:], clean[:1] + clean[2:], 0)


@pytest.mark.parametrize("mode", [None, "clip", "fill", "promise_in_bounds"])
def test_an_index_out_of_range_stays_in_its_graph(mode):
    def fn(w, graph):
        x, senders, receivers = graph
        sent = (x @ w).at[senders].get(mode=mode)
        return x.at[receivers].add(sent, mode=mode), x.at[receivers].max(sent, mode=mode), sent

    wild = np.array([0, 2, 3, 9, 14, -1, -3, -4, -15, 2**31 - 1, -(2**31)], np.int32)
    (w,), graphs = randoms((16, 16)), [(x, wild[i:], wild[::-1][i:].copy()) for i, x in enumerate(rows((9, 3, 14)))]
    assert_same(mapped(fn)(w, graphs), loop(lambda graph: fn(w, graph), graphs))


def test_an_unused_item_adds_nothing_to_a_product_over_all_rows():
    (w,), items = randoms((16, 16)), rows()
    items[1] = np.full_like(items[1], np.inf)
    fn = lambda w, x: jnp.tanh(x @ w).mean()
    got = jax.grad(lambda w: sum(y for i, y in enumerate(mapped(fn)(w, items)) if i != 1))(w)
    assert_same(got, jax.grad(lambda w: sum(fn(w, x) for i, x in enumerate(items) if i != 1))(w))


def test_a_gradient_that_is_clipped_by_item_is_not_merged():
    def clipped(w, x):
        grad = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
        return grad / jnp.linalg.norm(grad), grad

    (w,), items = randoms((16, 5)), rows()
    got = rs.map(clipped, in_axes=(None, 0), reduce="sum", buckets=1, mesh=mesh_of(2))(w, items)
    assert_same(got, jax.tree.map(lambda *xs: sum(xs), *loop(lambda x: clipped(w, x), items)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_random_bits_are_the_loops(dtype):
    def draw(x, key):
        by_row = jax.vmap(lambda key: jax.random.bits(key, (3,), dtype))(jax.random.split(key, x.shape[0]))
        shapes = [x.shape, x.shape[::-1], (2, x.shape[0], 3)]
        return by_row, [jax.random.bits(key, shape, dtype) for shape in shapes], jax.random.bernoulli(key, 0.5, x.shape)

    key, items = jax.random.key(0), rows()
    got = rs.map(draw, buckets=1, mesh=mesh_of(2), fallback="error")(items, rs.PerItem(key))
    assert_same(got, loop(draw, items, [jax.random.fold_in(key, i) for i in range(len(items))]), 0)


def test_a_device_without_items_adds_nothing_even_beside_an_infinite_factor():
    fn = lambda w, x: (x.sum() * w, w)
    got = rs.map(fn, in_axes=(None, 0), reduce="sum", buckets=1)(jnp.float32(np.inf), [np.ones(2), np.ones(3)])
    assert got == (np.inf, np.inf)


@pytest.mark.parametrize("pairs", [False, True])
def test_the_gradient_of_a_maximum_compares_the_very_values_that_it_was_taken_of(pairs):
    def fn(w, x):
        h = jnp.tanh(x @ w)
        top = jnp.tanh(h @ h.T).max(1)[:, None] * h if pairs else jnp.tanh(h @ w).max(0) * h
        return jnp.sin(top @ w).sum()

    (w,), items = [x / 4 for x in randoms((16, 16))], rows()
    with staged_traces() as staged:
        got = rs.value_and_grad(fn, reduce="sum", buckets=1, mesh=mesh_of(2))(w, items)[1]
    assert_same(got, sum(loop(lambda x: jax.grad(fn)(w, x), items)), 1e-4)
    stages = staged[0].stages
    if pairs:  # The scores cannot be stored, so the stage that compares them takes their maximum again.
        comparing = [names for s in stages if "eq" in (names := [node.eqn.primitive.name for node in s.nodes])]
        assert comparing and all("reduce_max" in names for names in comparing)
    else:
        (taken,) = {n.invars[0] for stage in stages for n in stage.nodes if n.eqn.primitive.name == "reduce_max"}
        assert sum(taken in node.outvars for stage in stages for node in stage.nodes) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: (y.sum() + 1e7 + 1) - (y.sum() + 1e7),
        lambda y: jnp.exp(87 + 0 * y.sum()) * 1e-37,
        lambda y: y.sum(0).astype(jnp.float8_e4m3fn).astype(np.float32),
        lambda y: ((y.T * 3e4).astype(np.float16) @ y.astype(np.float16)).astype(np.float32),
    ],
    ids=["difference", "scale", "float8", "float16"],
)
def test_each_item_rounds_and_overflows_before_it_is_summed(fn):
    items = [np.full((n, 4), 0.5 + n, np.float32) for n in (1, 2, 3)] * 40
    each = lambda x: fn(x @ jnp.eye(4))
    got = rs.map(each, reduce="sum", buckets=1, mesh=mesh_of(1))(items)
    assert_same(got, 40 * sum(loop(each, items[:3])))


def test_the_last_of_several_assignments_wins_as_in_the_loop():
    def fn(w, x):
        index = jnp.stack([jnp.arange(x.shape[0]) // 2, jnp.arange(x.shape[0])[::-1] // 2])
        return x.at[index].set(jnp.stack([x @ w, -x])), x.at[index[0]].set(x @ w)

    (w,), items = randoms((16, 16)), rows()
    assert_same(mapped(fn)(w, items), loop(lambda x: fn(w, x), items))


def test_one_result_of_an_equation_is_gathered_from_and_another_computed_again():
    def fn(w, x):
        h, index = x @ w, jnp.arange(x.shape[0]) // 2
        a, b = jnp.split(h, 2, -1)
        return a[index] + b, h[index]

    (w,), items = randoms((16, 16)), rows()
    assert_same(mapped(fn)(w, items), loop(lambda x: fn(w, x), items))


def test_erfc_keeps_its_digits_in_the_tail():
    items = [np.linspace(-6, 9, 3001, dtype=np.float32), floats(0, np.inf, -np.inf, np.nan, 30, 1e30)]
    got = rs.map(jax.lax.erfc, buckets=1, mesh=mesh_of(1))(items)
    for x, result in zip(items, got):
        exact = np.array(list(map(math.erfc, x.tolist())), np.float32)
        assert np.isclose(
            result, exact, rtol=1e-6 + 6e-8 * np.nan_to_num(x).clip(0, 9) ** 2, atol=0, equal_nan=True
        ).all()
