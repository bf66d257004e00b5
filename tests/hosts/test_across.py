"""Collectives cover the items of all processes."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, floats, randoms

pytestmark = pytest.mark.slow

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


def ranked(w, total):
    return -jax.nn.log_softmax(lax.all_gather(w * total, "b") * w)[lax.axis_index("b")] * total


def on_each_gather():
    step = rs.value_and_grad(lambda w, x: ranked(w, x.sum()), axis_name="b", buckets=1)
    return jax.device_get(step(jnp.float32(0.25), ITEMS[jax.process_index()]))


def test_all_gather_has_the_items_of_all_processes_in_order(cluster):
    totals = floats(*(x.sum() for own in ITEMS for x in own))
    whole = jax.jit(jax.value_and_grad(lambda w: jax.vmap(ranked, (None, 0), axis_name="b")(w, totals).mean()))
    for got in cluster["gather"]:
        assert_same(got, whole(jnp.float32(0.25)))


SIGNALS = randoms(*[(2, 4)] * 7)


def normed(model, x, state):
    y, state = model(x, state)
    return jnp.sin(y).mean(), state


def batch_norm():
    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "b", momentum=0.5, mode="batch")


def on_each_batch_norm():
    """Every other signal comes twice over, which changes no mean. The last batch is short."""
    (model, state), mixed = batch_norm(), [np.tile(x, 1 + i % 2) for i, x in enumerate(SIGNALS)]
    step = rs.jit(rs.value_and_grad(normed, in_axes=(None, 0, None), has_aux=True, axis_name="b", out_axes=None))
    loader = rs.Loader(mixed, batch_size=2, shapes=mixed, buckets=1)
    return [(batch.indices, jax.device_get(jax.tree.leaves(step(model, batch, state)))) for batch in loader]


def test_batch_norm_equals_vmap_over_the_items_of_all_processes(cluster):
    model, state = batch_norm()

    def by_vmap(model, items):
        losses, after = jax.vmap(normed, (None, 0, None), (0, None), axis_name="b")(model, items, state)
        return losses.mean(), after

    sizes = []
    for batches in zip(*cluster["batch_norm"], strict=True):
        items = np.stack(SIGNALS)[np.concatenate([indices for indices, _ in batches])]
        sizes.append(len(items))
        for _, got in batches:
            assert_same(got, jax.tree.leaves(eqx.filter_value_and_grad(by_vmap, has_aux=True)(model, items)))
    assert sum(sizes) == len(SIGNALS) and sizes[-1] < sizes[0]


def on_each_failure():
    def checked(w, x):
        return eqx.error_if((w * x).sum(), x.max() == w, "twelve")

    found = []
    for axis_name, fn in [(None, checked), ("b", lambda w, x: checked(w, x) + 0 * lax.psum(x.sum(), "b"))]:
        total = rs.map(fn, in_axes=(None, 0), reduce="sum", axis_name=axis_name, buckets=1)
        with pytest.raises(jax.errors.JaxRuntimeError) as caught:
            jax.block_until_ready(total(np.float32(12), ITEMS[jax.process_index()]))
        found.append((str(caught.value), float(total(np.float32(1), ITEMS[jax.process_index()]))))
    return found


def test_one_items_error_is_raised_in_every_process(cluster):
    for name, ((alone, total), (across, same)) in zip(["An item of process 1", "Item 1"], cluster["failure"]):
        assert re.search(f"{name} failed.*twelve", alone)
        assert re.search(r"Item 2 failed.*twelve", across)
        assert total == same == 54
