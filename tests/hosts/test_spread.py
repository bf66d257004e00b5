"""`distribute` and `fill` on two processes of two devices each."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard._batch import host_reader
from tests.helpers import assert_same, compiles, mesh_of, randoms

STRUCTS = [jax.ShapeDtypeStruct((n, 2), np.float32) for n in (3, 5, 4, 5, 3)]


def thunks(seed):
    a, b = randoms((3, 3), (5,), seed=seed)
    odd, key, local = np.array([np.nan, -0.0], np.float32), jax.random.key(seed), jax.device_put(b)
    return [
        partial(jnp.matmul, a, a),
        lambda: (jnp.asarray(odd), "text"),
        lambda: local > 0,
        lambda: jax.random.key_data(key),
    ]


def to_host(tree):
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def on_each_eager():
    first, fresh = rs.distribute(thunks(0)), thunks(1)
    with compiles() as seen:
        second = rs.distribute(fresh)
    (again,) = rs.distribute([lambda: -first[0]])  # It closes over an array that spans the processes.
    return to_host([first, second, again]), len(seen)


def on_each_once():
    seen = []
    note = partial(jax.debug.callback, lambda i: seen.append(int(i)))
    jax.block_until_ready(rs.distribute([lambda i=i: (note(i), jnp.ones(())) for i in range(8)]))
    jax.effects_barrier()
    return seen


def on_each_traced():
    def body():
        return rs.distribute([lambda: lax.axis_index("data")] * 4, axis_name="data")

    owners = jax.jit(jax.shard_map(body, mesh=mesh_of(4), in_specs=(), out_specs=P()))()
    gradient = jax.jit(jax.grad(lambda x: sum(rs.distribute([lambda n=n: x**n for n in range(1, 5)]))))(2.0)
    return sorted(map(int, owners)), float(gradient)


def local_leaves(batch):
    """By index, the leaves in this process's rows of the slab."""
    layout, placement, slab = batch._frame.layout, batch._host.placement, batch.slabs["float32"]
    whole, rows = np.zeros(slab.shape, slab.dtype), []
    for shard in slab.addressable_shards:
        whole[shard.index] = shard.data
        rows.append(shard.index[0].start)
    runs = host_reader.read(layout, placement, {"float32": whole})
    pairs = [
        pair
        for (_, _, run), (leaves,) in zip(placement.runs, runs)
        for pair in zip(placement.index[run].tolist(), leaves)
    ]
    return {index: leaf for index, leaf in pairs if batch.plan.device_of[index] in rows}


def on_each_fill():
    return local_leaves(rs.fill(jax.random.uniform, STRUCTS, key=jax.random.key(0), buckets=1))


def test_every_process_gets_all_results_and_new_arrays_compile_nothing(cluster):
    first, second = (to_host([thunk() for thunk in thunks(seed)]) for seed in (0, 1))
    for got, compiled in cluster["eager"]:
        assert_same(got, [first, second, -first[0]])
        assert got[0][1][0].tobytes() == first[1][0].tobytes() and not compiled


def test_each_thunk_runs_in_one_process(cluster):
    first, second = cluster["once"]
    assert len(first) == len(second) and sorted(first + second) == list(range(8))


def test_inside_shard_map_and_under_grad(cluster):
    assert cluster["traced"] == [([0, 1, 2, 3], 1 + 4 + 12 + 32)] * 2


def test_each_process_fills_its_own_leaves(cluster):
    first, second = cluster["fill"]
    assert first and second and not first.keys() & second.keys()
    keys = [jax.random.fold_in(jax.random.key(0), index) for index in range(len(STRUCTS))]
    assert_same(first | second, {i: jax.random.uniform(keys[i], x.shape) for i, x in enumerate(STRUCTS)}, 0)
