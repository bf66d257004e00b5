"""A model that fits no one device is made, given an optimiser, saved and restored, all in shares."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import raggedshard as rs
from tests.helpers import assert_same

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


def test_a_checkpoint_is_saved_and_restored_in_shares(tmp_path, monkeypatch):
    ocp = pytest.importorskip("orbax.checkpoint")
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
