"""Loops whose length is a size, and shapes that agree only because of a guard."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, padded_items, randoms, run_padded
from tests.optional import require

ITEMS = randoms((4,), (9,), (1,), (2,))


def step(carry, x):
    return jnp.tanh(carry + x), carry


LOOPS = {
    "scan with a length": lambda x: lax.scan(step, 0.0, x, length=len(x))[1].sum(),
    "scan over nothing": lambda x: lax.scan(lambda c, _: step(c, x[0]), 0.0, None, length=len(x) - 1)[1].sum(),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_to_a_size_runs_padded_with_its_gradient(name):
    fn = jax.value_and_grad(LOOPS[name])
    with compiles() as seen:
        got = run_padded(fn, ITEMS, devices=2)
    assert len(seen) == 1
    assert_same(got, loop(fn, ITEMS))


def test_a_length_that_disagrees_raises_as_in_the_loop():
    with pytest.raises(ValueError, match="disagrees"):
        rs.map(lambda x: lax.scan(step, 0.0, x, length=min(len(x), 4)), buckets=1)(ITEMS)


def test_a_table_is_resized_to_items_of_which_some_have_its_shape():
    (table,) = randoms((14, 14, 8))
    items = randoms((14, 14, 8), (9, 20, 8), (14, 7, 8), (16, 16, 8), (14, 11, 8))
    fn = lambda x: x + jax.image.resize(table, x.shape, "bilinear")
    mapped = rs.map(fn, buckets=1, mesh=mesh_of(2), fallback="error")
    with compiles() as seen:
        got = mapped(items)
    assert len(seen) == 1 and padded_items(mapped.plan(items), items) >= 3
    assert_same(got, loop(fn, items))


def test_hermite_coefficients_of_two_points():
    diffrax = require("diffrax")
    fn = lambda x: diffrax.backward_hermite_coefficients(jnp.arange(len(x), dtype=np.float32), x)
    items = randoms((2,), (5,))
    assert_same(run_padded(fn, items, devices=2), loop(fn, items))
