"""Collectives cover the items of all processes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, floats

ITEMS = [[floats(1, 3)], [floats(5, 7, 9, 11), floats(0, 12), floats(6)]]  # By process.


def loss(w, x):
    count = lax.psum(x.size, "b")
    mean = lax.psum((w * x).sum(), "b") / count
    shared = mean, lax.pmean(x.mean(), "b"), lax.pmax(x.max(), "b"), lax.psum(lax.axis_index("b"), "b")
    return ((w * x - mean) ** 2).sum() / count, shared


def on_each_statistics():
    step = rs.value_and_grad(loss, reduce="sum", has_aux=True, axis_name="b", out_axes=None, buckets=1)
    return jax.device_get(step(jnp.float32(2), ITEMS[jax.process_index()]))


def test_every_process_gets_the_statistics_and_gradients_of_all_items(cluster):
    variance = np.concatenate([x for own in ITEMS for x in own]).var()
    for got in cluster["statistics"]:
        assert_same(got, ((4 * variance, (*floats(12, 5.5, 12), np.int32(6))), 4 * variance))
