"""`rs.parallel` and `rs.progress` on two processes of two devices each."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard import parallel, progress
from tests.bars import ends, on_devices, watching
from tests.helpers import assert_same, mesh_of


def own_values(process):
    return {"count": 2**60 + process, "tenth": 0.1 + process, "small": np.int8([100, process]), "name": "x"}


def on_each_host_functions():
    tree = own_values(jax.process_index())
    with jax.set_mesh(mesh_of(4)):
        gathered = parallel.host_gather(tree)
    return gathered, parallel.host_sum(tree), parallel.host_mean(tree)


def on_each_refusal():
    process, messages = jax.process_index(), []
    split = parallel.replicate(1.0, mesh=mesh_of(4))
    for value in (np.ones(1 + process), [1, 2**70][process], 2**62, split):
        with pytest.raises(rs.RaggedError) as caught:
            parallel.host_sum(value)
        messages.append(str(caught.value))
    return messages


def count_up(x):
    return parallel.psum(x, "data") + progress.fori_loop(0, jax.lax.axis_index("data"), lambda _, x: x + 1, x * 0)


def on_each_mapping():
    everywhere = jax.device_put(np.float32(10), NamedSharding(mesh_of(4), P()))
    with watching() as bars:
        by_pmap = jax.pmap(count_up, "data")(parallel.replicate(everywhere))
    with jax.set_mesh(mesh_of(4)), watching():
        by_shard_map = jax.jit(jax.shard_map(count_up, out_specs=P("data"), in_specs=P("data")))(parallel.replicate(10))
    results = parallel.copy([by_pmap, by_shard_map])
    jax.jit(lambda x: x + 1, donate_argnums=0)(by_shard_map)
    assert by_shard_map.is_deleted()
    return [[float(x) for x in parallel.on_device(results, index)] for index in range(2)], ends(bars)


def on_each_bars():
    with watching() as bars:
        rs.map(lambda x: x.sum(), progress=True)([np.ones(2)] * (4 + 2 * jax.process_index()))
    return ends(bars)


def on_each_keys():
    both = [parallel.split_key(jax.random.key(0), mesh=mesh) for mesh in (None, mesh_of(4))]
    return [[jax.random.key_data(parallel.on_device(keys, index)).tolist() for index in range(2)] for keys in both]


def test_everything_on_two_processes(cluster):
    for gathered, total, mean in cluster["host_functions"]:
        want = {"count": np.int64([2**60, 2**60 + 1]), "tenth": np.float64([0.1, 1.1]), "name": "x"}
        assert_same(gathered, {**want, "small": np.int8([[100, 0], [100, 1]])}, 0)
        want = {"count": np.int64(2**61 + 1), "tenth": np.float64(0.1 + 1.1), "name": "x"}
        assert_same(total, {**want, "small": np.int64([200, 1])}, 0)
        assert (mean["tenth"], mean["small"].tolist()) == ((0.1 + 1.1) / 2, [100, 0.5])

    for unequal, one_bad, overflow, split in cluster["refusal"]:
        assert "float64[1]. Process 1: The tree is float64[2]" in unequal
        assert "at most 64 bits" in one_bad
        assert "does not fit in 64 bits" in overflow and "split over several processes" in split

    keys = jax.random.key_data(jax.random.split(jax.random.key(0), 4)).tolist()
    for process in range(2):
        own = slice(2 * process, 2 * process + 2)
        assert cluster["mapping"][process] == ([[40 + i] * 2 for i in range(4)][own], on_devices(0, 1, 2, 3)[own])
        assert len(cluster["bars"][process]) == 2
        assert cluster["keys"][process] == [keys[own]] * 2
