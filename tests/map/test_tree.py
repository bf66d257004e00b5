"""`tree_map` and `pack_tree`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, mesh_of, padded_items, randoms


def standardise(x):
    return (x - x.mean()) / (x.std() + 1)


def on_arrays(fn, tree):
    return jax.tree.map(lambda leaf: fn(np.asarray(leaf)) if eqx.is_array(leaf) else leaf, tree)


def test_two_leaves_run_on_different_devices():
    tree = dict(zip("ab", randoms((4, 3, 2), (7, 5, 1))))
    assert_same(rs.tree_map(standardise, tree), on_arrays(standardise, tree))
    plan = rs.tree_map(standardise, tree, out="batch").plan
    assert len(set(plan.device_of)) == 2 and plan.padded_shapes == [(4, 3, 2), (7, 5, 1)]


def test_a_module_comes_back_whole():
    model = eqx.nn.MLP(3, 2, 5, 2, key=jax.random.key(0))
    assert_same(rs.tree_map(standardise, model), on_arrays(standardise, model))
    assert len(set(rs.tree_map(standardise, model, out="batch").plan.device_of)) > 1


@pytest.mark.parametrize("mixed_ranks", [False, True])
def test_200_shapes_take_at_most_16_padded_ones(mixed_ranks):
    tree = randoms(*((2 + i % 20, 3 + i // 20) + (2,) * (mixed_ranks and i % 2) for i in range(200)))
    batch = rs.tree_map(standardise, tree, out="batch", fallback="error")
    assert len(set(batch.plan.padded_shapes)) <= 16 and padded_items(batch.plan, tree) > 100
    assert len(set(batch.plan.device_of)) == 8
    assert_same(rs.unpack(batch), on_arrays(standardise, tree))
    with compiles() as seen:
        assert_same(rs.tree_map(standardise, tree, fallback="error"), on_arrays(standardise, tree))
    assert not seen


def test_rest_is_leaf_keys_and_reduce():
    a, b, c = randoms((2,), (3, 3), (5,))
    tree, rest = {"a": a, "b": b, "tags": {1, 2}}, {"a": (1.0, a), "b": (2.0, b), "tags": None}
    got = rs.tree_map(lambda x, pair: x * pair[0] + pair[1], tree, rest)
    assert_same(got, {"a": 2 * a, "b": 3 * b, "tags": {1, 2}})
    pairs = rs.tree_map(lambda p: p[0].sum() + p[1].sum(), [(a, b), (c, a)], is_leaf=lambda x: isinstance(x, tuple))
    assert_same(pairs, [a.sum() + b.sum(), c.sum() + a.sum()])
    key = jax.random.key(0)
    drawn = rs.tree_map(lambda x, key: jax.random.bits(key, x.shape), [a, "no", c], rs.PerItem(key))
    assert_same(drawn[2], jax.random.bits(jax.random.fold_in(key, 1), (5,)))
    assert_same(rs.tree_map(jnp.sum, tree, reduce="sum"), a.sum() + b.sum())
    with pytest.raises(rs.RaggedError, match="Tree 2 does not have the structure"):
        rs.tree_map(jnp.add, tree, {"a": a})


def test_a_packed_tree_maps_and_unpacks_inside_jit():
    tree = {"w": randoms((4, 3), (6, 2), (5, 5)), "act": None}
    batch = rs.pack_tree(tree, buckets=2, mesh=mesh_of(2))
    assert padded_items(batch.plan, tree["w"])
    assert_same(rs.unpack(batch), tree, 0)
    got = jax.jit(lambda batch: rs.unpack(rs.tree_map(standardise, batch)))(batch)
    assert_same(got, on_arrays(standardise, tree))
    assert_same(jax.jit(lambda tree: rs.tree_map(standardise, tree))(tree), got)
