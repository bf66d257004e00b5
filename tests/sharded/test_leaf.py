"""A `ShardedArray` is a leaf of its true shape, so code that knows nothing of it is right."""

import copy
import pickle

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of
from tests.sharded.test_sharded_array import KIND, V, W, X, cuts, grid, poisoned


def test_a_tree_map_sees_the_true_array():
    x = poisoned(np.arange(1, 6, dtype=np.float32))
    assert jax.tree.map(jnp.mean, x) == 3
    assert sum(leaf.size for leaf in jax.tree.leaves({"x": x})) == 5


def test_flattening_and_asking_run_nothing():
    x = poisoned(X)
    with compiles() as seen, cuts() as cut:
        assert eqx.combine(*eqx.partition({"x": x}, eqx.is_inexact_array))["x"] is x
        assert (np.shape(x), jnp.result_type(x), jnp.ndim(x), x.nbytes, len(x.devices())) == ((5, 3), X.dtype, 2, 60, 4)
        assert jax.eval_shape(jnp.transpose, x).shape == (3, 5) and not hasattr(x, "unknown")
        assert_same(jax.device_get(jax.block_until_ready(x)), X, 0)
    assert not seen and not cut.called


def test_our_own_calls_take_the_shards_as_they_lie():
    x = poisoned(X)
    gradient = rs.value_and_grad(lambda x, v: (v @ x).sum())
    with cuts() as cut:
        results = [rs.jit(jnp.tanh)(x), gradient(x, [V])[1], rs.jit(gradient)(x, [V])[1], rs.shard(x), copy.deepcopy(x)]
    assert not cut.called and all(isinstance(one, rs.ShardedArray) for one in results)


def test_other_code_gets_the_shards_themselves_if_nothing_is_padded():
    x = poisoned(X[:4])
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    with cuts() as cut:
        assert "all-gather" not in double.lower(x).compile().as_text()
        doubled = double(x)
    assert not cut.called and x.is_deleted() and doubled.addressable_shards[0].data.shape == (1, 3)


def test_a_jitted_function_compiles_once_and_reads_each_array():
    total = jax.jit(lambda x: x.sum())
    total(poisoned(X))
    with compiles() as seen:
        assert_same([total(poisoned(n * X)) for n in (2, 3)], [2 * X.sum(), 3 * X.sum()])
    assert not seen


def centred(x):
    return x[:3] - x.mean()


USES = {
    "jit": jax.jit(centred),
    "compiled ahead": lambda x: jax.jit(centred).lower(x).compile()(x),
    "closed over": lambda x: jax.jit(lambda: centred(x) + jnp.sum(x) + lax.sin(x)[0])(),
    "closed over, beside a tracer": lambda x: jax.grad(lambda s: (s * x + x * s).sum())(2.0),
    "grad": jax.grad(lambda x: (x * x).mean()),
    "jacrev of rs.jit": jax.jacrev(rs.jit(centred)),
    "rs.jit of a constant": lambda x: jax.jit(lambda: rs.jit(jnp.tanh)(x))(),
    "jvp": lambda x: jax.jvp(jnp.sin, (x,), (x,)),
    "vmap": jax.vmap(jnp.sum),
    "scan": lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x),
    "lax": lambda x: lax.rev(x, [0]),
    "flat": lambda x: jax.flatten_util.ravel_pytree({"x": x})[0],
    "index of another": lambda x: jnp.asarray(W)[x.argmax(1)],
    "methods": lambda x: [x.at[-1].add(1), x.cumsum(0), x.mT, round(x, 1), x.tolist()],
    "device_put": lambda x: jax.device_put(x, jax.devices()[1]),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}


@KIND
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_other_code_gives_the_true_answer(use, kind):
    want = use(jnp.asarray(X))
    with jax.set_mesh(grid((4,), kind)):
        got = use(poisoned(X, mesh=grid((4,), kind)))
    assert_same(got, want)


def test_a_shard_map_sees_no_padding():
    x = poisoned(X[:3])
    inside = jax.shard_map(lambda y: y.mean() + jnp.mean(x) + x.mean(), mesh=mesh_of(4), in_specs=P(), out_specs=P())
    assert_same([inside(x), jax.jit(inside)(x)], [3 * X[:3].mean()] * 2)


def test_keys_are_keys():
    keys = jax.random.split(jax.random.key(0), 5)

    def use(keys):
        return jax.vmap(jax.random.normal)(keys), jax.random.key_data(keys), jax.device_get(keys)

    assert_same(use(rs.shard(keys)), use(keys))


def test_items_and_packed_trees_hold_true_arrays():
    x, v = poisoned(X), poisoned(V)
    assert_same(rs.map(jnp.mean)([x, x[1:]]), loop(jnp.mean, [X, X[1:]]))
    assert_same(rs.unpack(rs.pack([v, V])), [V, V], 0)
    assert_same(rs.unpack(rs.pack_tree({"x": x})), {"x": X}, 0)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_gradients_still_meet_parameters_that_an_update_has_made_plain(kind):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(kind,), devices=jax.devices()[:2])
    w = rs.shard(np.ones(3, np.float32), mesh=mesh)
    gradient = rs.value_and_grad(lambda w, x: w @ x)
    for _ in range(2):
        w = optax.apply_updates(w, gradient(w, [np.ones(3, np.float32)])[1])
    assert w.tolist() == [3, 3, 3]
