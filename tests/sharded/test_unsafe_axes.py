"""Splits for which the compiler, left to itself, gives wrong numbers or aborts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, randoms


def along(axis):
    return P() if axis is None else P(*[None] * axis, "data")


def convolution(stride=1, padding=(0, 0), spread=1, gap=1, groups=1):
    return lambda x, w: lax.conv_general_dilated(x, w, [stride], [padding], [spread], [gap], None, groups)


def pooling(combine, start, window, stride, padding):
    return lambda x, w: lax.reduce_window(
        x * w, start, combine, (1, 1, window), (1, 1, stride), [(0, 0)] * 2 + [padding]
    )


def rows_at(dtype):
    indices = np.array([[3], [127], [0]], dtype)
    return lambda x, w: lax.gather(x * w, indices, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 2))


# The operation, the devices, its operands' shapes, and the split axes of those and of its result.
CASES = {
    "transposed": (convolution(padding=(2, 2), spread=2), 4, [(1, 3, 14), (5, 3, 4)], (None, 2, None)),
    "padded on the left": (convolution(3, (4, 0), gap=2), 4, [(1, 2, 10), (5, 2, 2)], (2, None, None)),
    "cropped": (convolution(padding=(-1, 1)), 3, [(1, 4, 8), (3, 4, 2)], (1, None, 2)),
    "depthwise": (convolution(padding=(0, 1), groups=2), 3, [(5, 2, 16), (6, 1, 4)], (None, 1, 0)),
    "grouped": (convolution(padding=(4, 1), groups=2), 3, [(3, 8, 17), (4, 4, 5)], (None, 1, 0)),
    "max pool": (pooling(lax.max, -np.inf, 2, 1, (0, 0)), 3, [(4, 16, 12), (1,)], (2, None, 1)),
    "sum pool": (pooling(lax.add, 0.0, 1, 2, (1, 3)), 3, [(8, 3, 17), (1,)], (None, None, 2)),
    "spread and cropped": (lambda x, w: lax.pad(x * w, 1.5, [(-1, 3, 2)]), 3, [(7,), (1,)], (0, None, 0)),
    "FFT": (lambda x, w: abs(jnp.fft.fft(x * w, axis=0)) ** 2 / 4, 4, [(4, 11, 11), (1,)], (1, None, 0)),
    "sort": (lambda x, w: jnp.sort(x * w), 3, [(8,), (1,)], (0, None, 0)),
    "narrow indices": (rows_at(np.uint8), 3, [(200, 2), (1,)], (0, None, None)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_one_device(name):
    operation, devices, shapes, axes = CASES[name]
    arrays = randoms(*shapes)
    arrays = [*arrays, *randoms(jax.eval_shape(operation, *arrays).shape)]

    def both(x, w, weights):
        y, pull = jax.vjp(operation, x, w)
        return *pull(weights * jnp.cos(y)), y + weights

    got = rs.jit(both)(*rs.shard(arrays, list(map(along, axes)), mesh=mesh_of(devices)))
    assert_same(rs.unshard(got), loop(lambda arrays: both(*arrays), [arrays])[0])


@pytest.mark.parametrize("name", [name for name in CASES if name != "cropped"])
def test_so_is_a_gradient_around_the_jit(name):
    operation, devices, shapes, axes = CASES[name]
    arrays = randoms(*shapes)
    loss = lambda x, w: jnp.sin(operation(x, w)).sum()
    split = rs.shard(arrays, list(map(along, axes[:2])), mesh=mesh_of(devices))
    assert_same(rs.unshard(jax.grad(rs.jit(loss), (0, 1))(*split)), jax.grad(loss, (0, 1))(*arrays))


@pytest.mark.parametrize("jit", [rs.jit, eqx.filter_jit])
@pytest.mark.parametrize(
    ("devices", "layer"), [(4, (24, 20, 4, 2, 1)), (2, (3, 1, 4, 2, 1)), (2, (4, 4, 4, 2, 1)), (3, (20, 5, 3, 2, 0))]
)
def test_the_default_split_of_a_transposed_convolution_trains_rightly_under_any_jit(jit, devices, layer):
    model = eqx.nn.ConvTranspose2d(*layer, key=jax.random.key(0))
    (x,) = randoms((layer[0], 6, 6))

    def step(model):
        slope = eqx.filter_grad(lambda model: (model(x) ** 2).sum())(model)
        return model.weight - slope.weight

    assert_same(np.asarray(jit(step)(rs.shard(model, mesh=mesh_of(devices)))), np.asarray(step(model)))


@pytest.mark.parametrize(("devices", "layer", "length"), [(4, (16, 16, 32, 16, 8), 64), (2, (16, 8, 24, 3), 31)])
def test_so_does_that_of_a_long_window(devices, layer, length):
    model = eqx.nn.ConvTranspose1d(*layer, key=jax.random.key(0))
    (x,) = randoms((layer[0], length))
    step = lambda model: model.weight - eqx.filter_grad(lambda model: (model(x) ** 2).sum())(model).weight
    assert_same(eqx.filter_jit(step)(rs.shard(model, mesh=mesh_of(devices))), step(model))


def test_a_plain_convolution_of_a_split_image_gathers_nothing():
    x, w = randoms((1, 2, 64), (3, 2, 3))
    lowered = rs.jit(convolution(padding=(1, 1))).lower(rs.shard(x, along(2), mesh=mesh_of(4)), w)
    assert "all-gather" not in lowered.compile().as_text()
