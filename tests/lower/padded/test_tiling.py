"""How many items run side by side."""

import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._lower.padded.lower import PaddedTrace
from tests.helpers import mesh_of


@pytest.mark.parametrize(("sizes", "is_batched"), [((3, 4), True), ((50, 56), False)])
def test_lapack_gets_no_batch_that_it_would_split_over_threads(sizes, is_batched, monkeypatch):
    """With as many devices as threads, that can deadlock on JAX 0.10."""
    tiles, choose = [], PaddedTrace.tile
    monkeypatch.setattr(PaddedTrace, "tile", lambda *args: tiles.append(choose(*args)) or tiles[-1])
    factors = rs.map(jnp.linalg.cholesky, buckets=1, mesh=mesh_of(1))([4 * np.eye(n) for n in sizes * 100])
    assert (max(tiles) > 1) == is_batched and np.array_equal(factors[0], 2 * np.eye(sizes[0]))
