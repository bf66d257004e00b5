"""An infinity meets no zero that the loop does not multiply it with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, packing, padding_images, randoms

pytestmark = pytest.mark.slow

LAST = ("NHWC", "HWIO", "NHWC")
LAYERS = {
    "transposed": lambda w, x: lax.conv_transpose(x, w, (2, 3), [(1, 2), (2, 0)], dimension_numbers=LAST),
    "strided": lambda w, x: lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=LAST),
}


@pytest.mark.parametrize("packs", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.cpu_profile
def test_a_convolution_and_its_gradients_keep_the_loops_infinities(name, packs):
    layer = LAYERS[name]

    def loss(w, x, scales):
        y = layer(w, x)
        rows, columns = (lax.broadcasted_iota(np.int32, y.shape, axis) for axis in (1, 2))
        weights = jnp.where((rows == y.shape[1] - 1) & (columns == 1), scales, 1)
        return (y * weights).sum(), (y, jax.vjp(functools.partial(layer, w), x)[1](weights))

    step = rs.value_and_grad(lambda w, item: loss(w, *item), has_aux=True, reduce="sum", buckets=1, mesh=mesh_of(1))
    plain = jax.grad(loss, has_aux=True)
    for side, place in [(0, (0, 0, 0, 0)), (0, (2, 1, 1, 2)), (1, (0, -1, -1, 0)), (2, 1)]:
        w, scales, *xs = randoms((3, 3, 2, 3), (3,), (1, 3, 4, 2), (1, 5, 3, 2), (1, 4, 6, 2))
        [w, xs[0], scales][side][place] = -np.inf
        with packing() if packs else padding_images():
            (_, results), gradient = step(w, [(x, scales) for x in xs])
        terms, wanted = zip(*loop(plain, [w] * 3, xs, [scales] * 3))
        assert_same((gradient, results), (sum(terms), list(wanted)))


@pytest.mark.parametrize(("features", "groups", "within"), [(4, 2, packing), (3, 1, padding_images), (17, 1, packing)])
@pytest.mark.cpu_profile
def test_a_float64_convolution_meets_its_border_only_where_the_loops_does(features, groups, within):
    def loss(w, x):
        y = lax.conv_general_dilated(x, w, (1, 2), [(1, 1), (1, 1)], feature_group_count=groups)
        return (y * jnp.ones_like(y).at[0, 1, 0, 0].set(np.inf)).sum(), y

    w, *xs = randoms((features, 2 // groups, 3, 3), (1, 2, 4, 5), (1, 2, 7, 4), dtype=np.float64)
    w[0, 0, 0, 0] = np.inf
    with jax.enable_x64(True), within():
        (_, results), gradient = rs.value_and_grad(loss, has_aux=True, reduce="sum", buckets=1, mesh=mesh_of(2))(w, xs)
        terms, wanted = zip(*loop(jax.grad(loss, has_aux=True), [w] * 2, xs))
        assert_same((gradient, results), (sum(terms), list(wanted)))
