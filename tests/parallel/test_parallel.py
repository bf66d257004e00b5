"""`rs.parallel` in one process. `tests/hosts/test_parallel.py` has several."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard import parallel
from tests.helpers import assert_same, compiles, mesh_of
from tests.sharded.test_sharded_array import poisoned

X = np.arange(4, dtype=np.float32)


class Layer(eqx.Module):
    weight: jax.Array
    rate: float


def mixed():
    arrays = {"w": jnp.arange(6.0).reshape(2, 3), "half": jnp.ones(3, jnp.bfloat16), "none": jnp.zeros((0, 2))}
    return {**arrays, "key": jax.random.key(3), "layer": Layer(jnp.int32(7), 0.5), "name": "x", "fn": len}


def grid(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices()[:4])


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def test_on_device_undoes_replicate_with_no_transfer_and_no_compile():
    tree = mixed()
    copies = parallel.replicate(tree)
    assert copies["w"].shape == (8, 2, 3) and copies["key"].shape == (8,)
    with compiles() as seen, jax.transfer_guard("disallow"):
        back = parallel.on_device(copies, 5)
    assert not seen and back["w"].devices() == {jax.devices()[5]}
    assert addresses(back["w"]) == addresses(copies["w"])[5:6]
    assert_same(back, tree, 0)
    assert_same(parallel.on_device(jax.device_get(copies["w"]), 5), tree["w"], 0)


@pytest.mark.parametrize("devices", [4, 5])
def test_on_device_of_a_sharded_array_is_its_true_row(devices):
    rows = rs.shard(np.arange(12).reshape(4, 3), P("data"), mesh=mesh_of(devices))
    with compiles() as seen:
        row = parallel.on_device(rows, 2)
    assert not seen and row.tolist() == [6, 7, 8] and row.devices() == {jax.devices()[2]}


def test_on_device_of_scalars_and_of_arrays_on_one_device():
    scalars = [jnp.float32(2), np.ones(()), np.int8(3), jax.random.key(0), rs.shard(jnp.int32(4)), 5]
    assert_same(parallel.on_device(scalars, 3), scalars, 0)
    keys = jax.random.split(jax.random.key(0), 3)
    rows = parallel.on_device(jax.device_put([X.reshape(2, 2), X, keys], jax.devices()[6]), 1)
    assert_same(rows, [X[2:], X[1], keys[1]], 0)
    assert rows[0].devices() == {jax.devices()[6]}


def test_helpers_take_a_sharded_array_at_its_true_shape():
    plain = {"x": X, "keys": jax.random.split(jax.random.key(0), 3)}
    tree = rs.shard(plain)
    tree["x"] = x = poisoned(X, None, mesh_of(8))
    assert_same(parallel.on_device(parallel.replicate(tree), 7), plain, 0)
    assert_same(parallel.host_gather(tree), {name: value[None] for name, value in plain.items()}, 0)
    assert_same([parallel.host_sum(x), parallel.host_mean(x), rs.unshard(parallel.copy(tree))], [X, X, plain], 0)
    across = lambda scale: (parallel.psum(x * scale, "i"), parallel.pmean(x * scale, "i"))
    assert_same(rs.unshard(jax.vmap(across, out_axes=None, axis_name="i")(X)), (6 * X, 1.5 * X))
    assert_same(parallel.replicate(eqx.filter(tree, False)), eqx.filter(tree, False))


def test_replicas_feed_pmap_and_shard_map():
    state = parallel.replicate({"x": X, "step": 1})
    update = lambda state: state["x"] + state["step"] * jax.lax.axis_index("data")
    by_pmap = jax.pmap(update, "data")(state)
    by_shard_map = jax.jit(jax.shard_map(update, mesh=mesh_of(8), in_specs=P("data"), out_specs=P("data")))(state)
    for index in range(8):
        assert_same(parallel.on_device([by_pmap, by_shard_map], index), [X + index] * 2, 0)


def test_the_mesh_may_be_set_or_named():
    key, kind = jax.random.key(0), AxisType.Explicit
    with jax.set_mesh(grid(kind)):
        copies, keys = parallel.replicate(X), parallel.split_key(key)
        assert copies.sharding.is_equivalent_to(NamedSharding(grid(kind), P(("a", "b"))), 2)
        last = parallel.on_device(parallel.copy((copies, keys)), 3)
        assert parallel.copy(parallel.replicate(X, mesh=mesh_of(3))).shape == (3, 4)
    assert_same(last, (X, jax.random.split(key, 4)[3]), 0)


def test_a_row_outlives_the_donation_of_the_replicas():
    copies = parallel.replicate(np.ones(1024, np.float32))
    first = parallel.on_device(copies)
    assert (np.asarray(jax.pmap(lambda x: x + 1, donate_argnums=0)(copies)) == 2).all()
    assert (np.asarray(first) == 1).all()


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_split_key_is_a_split_with_a_row_on_each_device(make):
    keys = parallel.split_key(make(1))
    assert_same(keys, jax.random.split(make(1), 8), 0)
    assert parallel.on_device(keys, 7).devices() == {jax.devices()[7]}


REGIONS = {
    "shard_map": lambda fn: jax.jit(jax.shard_map(fn, mesh=mesh_of(4), in_specs=P("data"), out_specs=P("data"))),
    "pmap": lambda fn: jax.pmap(fn, "data"),
    "vmap": lambda fn: jax.vmap(fn, axis_name="data"),
}


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_collectives_act_only_where_the_axis_is_mapped(region):
    @jax.jit
    def fn(x):
        assert not parallel.in_axis(None) and parallel.psum(x, None) is x
        total = parallel.psum({"x": x, "name": "x"}, "data")["x"]
        return 100 * total + parallel.pmean(x, ("data",)) + 1000 * parallel.in_axis("data")

    assert (fn(X[1]), fn(X[1:2])) == (101, 101)
    assert region(fn)(X).tolist() == [1601.5] * 4
    for misspelt in (lambda _: parallel.in_axis("dta"), lambda x: parallel.psum(x, ("data", "dta"))):
        with pytest.raises(rs.RaggedError, match=r"No axis named 'dta'.*'data'"):
            region(misspelt)(X)
    with pytest.raises(rs.RaggedError, match="No axis named 'dta'"):
        region(lambda x: parallel.pmean(x, "dta"))(X)


def test_collectives_over_one_or_both_axes_of_a_mesh():
    fn = lambda x: (parallel.psum(x, "b"), parallel.pmean(x, ("a", "b")))
    sums, mean = jax.jit(jax.shard_map(fn, mesh=grid(), in_specs=P(("a", "b")), out_specs=(P("a"), P())))(X)
    assert (sums.tolist(), mean.tolist()) == ([1, 5], [1.5])


def test_a_copy_survives_donation():
    tree = {**mixed(), "rows": parallel.replicate(X), "host": X.copy()}
    kept = parallel.copy(tree)
    assert kept["rows"].sharding == tree["rows"].sharding and not kept["w"].committed
    assert not any(set(addresses(kept[name])) & set(addresses(tree[name])) for name in ("w", "rows"))
    tree["host"][:] = -1
    for name in ("w", "rows", "key"):
        jax.jit(lambda x: x[..., ::-1] if x.ndim else jax.random.fold_in(x, 1), donate_argnums=0)(tree[name])
        assert tree[name].is_deleted()
    assert_same(kept, {**mixed(), "rows": np.tile(X, (8, 1)), "host": X}, 0)


def test_host_functions_on_one_process_keep_every_bit():
    tree = {"count": 2**62 + 1, "tenth": 0.1, "flags": np.array([True, False]), "half": jnp.ones(2, jnp.bfloat16)}
    arrays = {name: np.asarray(value) for name, value in tree.items()}
    assert_same(parallel.host_gather(tree), {name: value[None] for name, value in arrays.items()}, 0)
    assert_same(parallel.host_sum(tree), {**arrays, "flags": np.int64([1, 0])}, 0)
    assert_same(parallel.host_mean(tree), {**arrays, "flags": np.float64([1, 0]), "count": np.float64(2**62)}, 0)
    gathered = parallel.host_gather(mixed())
    assert (gathered["name"], gathered["layer"].rate, gathered["none"].shape) == ("x", 0.5, (1, 0, 2))
    assert_same(gathered["key"], mixed()["key"][None], 0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: parallel.on_device(parallel.replicate(X), 8), r"8 row\(s\).*index 8"),
        (lambda: parallel.on_device(parallel.replicate(X), -1), "index must be an integer"),
        (lambda: parallel.on_device({"w": rs.shard(X, P("data"), mesh=mesh_of(2))}), r"\['w'\], has no leading device"),
        (lambda: parallel.on_device(rs.shard(X, P()).data), "no leading device axis"),
        (lambda: parallel.on_device(rs.shard(X, P("data")), 4), r"4 row\(s\).*index 4"),
        (lambda: parallel.on_device(jnp.ones((2, 3)), 2), r"2 row\(s\).*index 2"),
        (lambda: jax.jit(parallel.on_device)(X), "cannot run under jit"),
        (lambda: parallel.replicate({"n": 2**40}), r"\['n'\], holds 1099511627776"),
        (lambda: parallel.replicate(np.array(["a"])), "JAX cannot hold"),
        (lambda: parallel.replicate(X, mesh=jax.devices()), "mesh must be"),
        (lambda: parallel.split_key(0), "single random key"),
        (lambda: parallel.split_key(jax.random.split(jax.random.key(0))), "single random key"),
        (lambda: parallel.in_axis({"a"}), "axis_name must be"),
        (lambda: parallel.psum(1, ("a", "a")), "axis_name must be"),
        (lambda: jax.jit(parallel.host_sum)(X), "cannot run under jit"),
        (lambda: parallel.host_mean([jax.random.key(0)]), r"\[0\], is a random key"),
        (lambda: parallel.host_gather(2**70), "at most 64 bits"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(rs.RaggedError, match=message):
        call()
