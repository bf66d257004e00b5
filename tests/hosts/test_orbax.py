"""Each process writes and reads its own shards of a checkpoint."""

import contextlib
import tempfile
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._core import mesh
from raggedshard._hosts import processes
from tests.optional import require

# The second process holds one row of the first array, and only padding of the second.
TREE = {"x": np.arange(1, 16, dtype=np.float32).reshape(5, 3), "short": np.ones(2, np.int32), "step": np.int32(3)}


def on_each_checkpoint():
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(pytest.skip.Exception):
        ocp = require("orbax.checkpoint")
        tree = rs.shard(TREE, jax.sharding.PartitionSpec("data"))
        shapes = jax.eval_shape(lambda: TREE)
        target = rs.shard(shapes, mesh=jax.sharding.Mesh(np.array(jax.devices()[1:]), ("data",)))
        with tempfile.TemporaryDirectory() as own:
            folder = processes.agree(mesh.all_devices(), lambda: own)[0]
            with mock.patch.object(processes, "to_host", None), ocp.CheckpointManager(folder) as manager:
                manager.save(0, args=rs.orbax_args(tree))
                manager.wait_until_finished()
                restored = manager.restore(0, args=rs.orbax_args(target))
            return jax.device_get(rs.unshard(restored))  # A collective, so the folder outlasts both readers.


def test_a_checkpoint_of_two_processes_loads_on_another_mesh(cluster):
    require("orbax.checkpoint")
    for restored in cluster["checkpoint"]:
        np.testing.assert_equal(restored, TREE)
