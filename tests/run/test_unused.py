"""What is unused for an item adds nothing to a derivative of any order, whatever its slope."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, floats, mesh_of

ITEMS = [floats(1, 2, 3), floats(0, 0)]


def roots(w, x):
    return jnp.sqrt(w * x).sum(), ((w * x) ** 1.5).sum(), ((w + x) ** 3).sum()


def first_root(run, w):
    return run(w)[0][0] ** 3


def some_of_each(run, w):
    first, second = run(w)
    return first[0] * second[2] + first[1] ** 2


def slope(fn):
    return lambda w: jax.jvp(fn, [w], [jnp.ones_like(w)])[1]


@pytest.mark.parametrize(("loss", "outer"), [(first_root, jax.grad), (some_of_each, jax.grad), (some_of_each, slope)])
def test_a_derivative_of_a_gradient(loss, outer):
    mapped = rs.map(roots, in_axes=(None, 0), buckets=1, mesh=mesh_of(2))
    ways = lambda w: mapped(w, ITEMS), lambda w: [roots(w, x) for x in ITEMS]
    got, wanted = (jax.jit(outer(jax.grad(lambda w, run=run: loss(run, w))))(np.float32(2)) for run in ways)
    assert np.isfinite(wanted)
    assert_same(got, wanted)


def test_a_gradient_of_a_tangent():
    fn = lambda item: (item[0] ** 3 * (1 + jnp.sqrt(item[1]))).sum()
    mapped = rs.map(fn, buckets=1, mesh=mesh_of(2))
    ways = mapped, lambda items: list(map(fn, items))

    def total(run, w):
        return sum(run([(w * ITEMS[0], w * ITEMS[0]), (w + ITEMS[1], ITEMS[1])]))

    got, wanted = (jax.jit(jax.grad(slope(lambda w, run=run: total(run, w))))(np.float32(2)) for run in ways)
    assert np.isfinite(wanted)
    assert_same(got, wanted)
