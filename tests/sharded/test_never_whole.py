"""A model that fits no one device is made, given an optimiser, saved and restored, all in shares."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import raggedshard as rs
from tests.helpers import assert_same
from tests.optional import require

KEY = jax.random.key(0)
SHARE = 1.05 / 8  # With padding.
SIDES = {"even": (512, 256), "uneven": (509, 251)}


def in_a_list(key, sides):
    return [eqx.nn.Linear(*sides, key=own) for own in jax.random.split(key, 4)]


def stacked(key, sides):
    return eqx.filter_vmap(lambda own: eqx.nn.Linear(*sides, key=own))(jax.random.split(key, 4))


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def assert_in_shares(tree):
    arrays = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim]
    assert all(isinstance(leaf, rs.ShardedArray) for leaf in arrays)
    assert sum(leaf.data.addressable_shards[0].data.nbytes for leaf in arrays) <= SHARE * nbytes(tree)


def made_in_shares(fn, *args, most_temporary):
    """`fn(*args)`, once the compiler's account has shown that a device holds little of it on the way."""
    jitted = rs.jit(fn)
    result = jitted(*args)
    assert_in_shares(result)
    analysis = jitted.lower(*args).compile().memory_analysis()
    assert analysis.temp_size_in_bytes <= most_temporary * nbytes(result)
    return result


@pytest.mark.parametrize(("make", "sides"), [(in_a_list, "uneven"), (stacked, "even"), (stacked, "uneven")])
def test_an_initialiser_and_an_optimiser_run_in_shares(make, sides):
    model = made_in_shares(lambda key: rs.shard(make(key, SIDES[sides])), KEY, most_temporary=0.4)
    assert_same(rs.unshard(model), jax.jit(make, static_argnums=1)(KEY, SIDES[sides]), 1e-6)
    made_in_shares(optax.adam(1e-3).init, model, most_temporary=0.01)


def test_an_initialiser_runs_in_shares_under_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (AxisType.Explicit,))):
        made_in_shares(lambda key: rs.shard(stacked(key, SIDES["uneven"])), KEY, most_temporary=0.4)


def test_a_function_that_shards_nothing_keeps_its_explicit_axes_and_is_traced_once():
    traces = []

    def split_by_hand(x):
        traces.append(x)
        return jax.sharding.reshard(x, jax.P("data")), "static"

    with jax.set_mesh(jax.make_mesh((8,), ("data",), (AxisType.Explicit,))):
        result, text = rs.jit(split_by_hand)(np.arange(8))
    assert (result.sharding.spec, text, len(traces)) == (jax.P("data"), "static", 1)


def test_a_filled_tree_becomes_a_sharded_one():
    mesh = jax.make_mesh((2, 4), ("model", "data"), (AxisType.Auto,) * 2)
    shapes = [jax.ShapeDtypeStruct(sides, np.float32) for sides in [(512, 256), (251, 509), (256, 509), (7,)] * 8]
    batch = rs.fill(jax.nn.initializers.uniform(), shapes, key=KEY, mesh=mesh, data_axis="data")
    model = made_in_shares(lambda batch: rs.shard(rs.unpack(batch)), batch, most_temporary=0.6)  # Two slabs.
    assert_same(rs.unshard(model), rs.unpack(batch, out="numpy"), 0)


@pytest.mark.parametrize(("sizes", "kind"), [((8, 1), AxisType.Auto), ((4, 2), AxisType.Explicit)])
def test_a_large_tree_unpacks_under_plain_jit_with_its_gradient(sizes, kind):
    mesh = jax.make_mesh(sizes, ("data", "model"), (kind, kind))
    large = np.arange(1030 * 1030, dtype=np.float32).reshape(1030, 1030)
    tree = {"large": large, "scalar": np.float32(-0.0), "empty": np.ones((0, 3), np.float32), "flags": large[0] > 5}
    with jax.set_mesh(mesh):
        batch = rs.pack_tree(tree)
        assert_same(jax.jit(rs.unpack)(batch), tree, 0)

        def total(x):
            return jnp.sum(rs.unpack(rs.tree_map(lambda leaf: x * leaf, batch, out="batch"))["large"][1, :3])

        assert jax.jit(jax.grad(total))(1.0) == large[1, :3].sum()


def test_a_checkpoint_is_saved_and_restored_in_shares(tmp_path, monkeypatch):
    ocp = require("orbax.checkpoint")
    shapes = {name: jax.ShapeDtypeStruct(sides, np.float32) for name, sides in SIDES.items()}
    plain = jax.tree.map(lambda leaf: np.random.default_rng(0).random(leaf.shape, np.float32), shapes)
    model = rs.shard(plain)
    with ocp.CheckpointManager(tmp_path) as manager, monkeypatch.context() as patch:
        for way_to_the_whole in ("__array__", "__jax_array__"):
            patch.delattr(rs.ShardedArray, way_to_the_whole)
        manager.save(0, args=rs.orbax_args(model))
        manager.wait_until_finished()
        restored = manager.restore(0, args=rs.orbax_args(rs.shard(shapes)))
    assert_in_shares(restored)
    assert_same(rs.unshard(restored), plain, 0)
