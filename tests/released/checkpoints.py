"""The trees whose Orbax checkpoints are on record. A change here would void the record."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import raggedshard as rs

X = np.arange(1, 16, dtype=np.float32).reshape(5, 3)
SAVED_ON = (2, 2)


class Layer(eqx.Module):
    weight: jax.Array
    bias: jax.Array


def arrays(scale, grid):
    """On a mesh of the shape `grid`. Those with a `scale` of 1 were saved."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(grid)]).reshape(grid), ("a", "b"))
    x = X * scale
    keys = jax.random.wrap_key_data(np.arange(10, dtype=np.uint32).reshape(5, 2) * scale)
    rows = {"half": x.astype(jnp.bfloat16), "flags": x > 4, "keys": keys, "even": x[:4].astype(np.int32)}
    return {
        "rows": rs.shard(rows, P("a"), mesh=mesh),
        "tiles": rs.shard(x, P("a", "b"), mesh=mesh),
        "layer": rs.shard(Layer(x.T, x[0]), mesh=mesh),
        "count": rs.shard(np.int32(7 * scale), mesh=mesh),
    }


def everything(scale, grid):
    """With the leaves that only `rs.orbax_args` takes, or gives back unchanged."""
    python = [3 * scale, scale / 4, scale == 1, scale * 1j, f"run {scale}"]
    return {**arrays(scale, grid), "python": python, "host": X * scale, "static": [jax.nn.relu, None]}
