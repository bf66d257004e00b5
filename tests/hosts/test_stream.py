"""A stream stays within its process."""

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs


def on_each_stream():
    own = jax.sharding.Mesh(jax.local_devices(), ("data",))
    results = rs.map(jnp.negative, mesh=own).stream(range(3 + 2 * jax.process_index()), batch_size=2)
    try:
        rs.map(jnp.sum).stream([np.ones(2)])
    except rs.RaggedError as error:
        return str(error), [int(result) for result in results]


def test_a_stream_is_refused_across_processes_and_runs_on_each_ones_own_devices(cluster):
    for process, (message, results) in enumerate(cluster["stream"]):
        assert "own devices" in message and results == [-i for i in range(3 + 2 * process)]
