"""What is emitted in another form: channels-last networks, small windows, attention, and assignments."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from raggedshard._lower.padded.cpu import slices
from tests.helpers import assert_same, loop, mesh_of, packing, randoms, run_padded
from tests.lower.padded import programs
from tests.lower.padded.rule_cases import weights

pytestmark = pytest.mark.slow

IMAGES = randoms((3, 13, 18), (3, 16, 11), (3, 13, 18))


@pytest.fixture
def used(monkeypatch):
    """The names of the rewrites that were applied."""
    names = set()

    def spy(name):
        original = getattr(slices, name)

        def wrapper(*args):
            result = original(*args)
            names.update([] if result is None else [name])
            return result

        monkeypatch.setattr(slices, name, wrapper)

    for name in ("convolve", "pool", "unpool"):
        spy(name)
    return names


def conv(x, window=(3, 3), strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x[None], weights(8, len(x), *window) / 4, strides, padding, **options)[0]


def pool(x, init, op, window, strides, padding):
    padding = padding if isinstance(padding, str) else [(0, 0), *padding]
    return lax.reduce_window(x, init, op, (1, *window), (1, *strides), padding)


def with_gradient(fn):
    def scalar(x):
        results = fn(x)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return jax.grad(scalar, has_aux=True)


def check(fn, items):
    expected = loop(fn, items)
    assert_same(run_padded(fn, items), expected, 1e-4)
    assert_same(rs.map(fn, padding="none", mesh=mesh_of(1))(items), expected, 1e-4)


@pytest.mark.cpu_profile
def test_convolutions_of_few_channels(used):
    def fn(x):
        return [
            conv(x, (2, 3), (2, 3)),
            conv(x, (3, 2), (1, 2), [(2, 0), (-1, 1)], rhs_dilation=(2, 3)),
            conv(x[:1], (5, 4), (3, 1), "VALID"),
        ]

    check(with_gradient(fn), IMAGES)
    assert used == {"convolve"}


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((3, 3), (2, 2), "SAME"), ((2, 2), (3, 1), "VALID"), ((2, 3), (2, 2), [(1, 0), (1, 2)])],
)
@pytest.mark.cpu_profile
def test_small_poolings_and_their_gradients_with_ties(window, strides, padding, used):
    def fn(x):
        x = conv(x, (1, 1))
        x = x + lax.stop_gradient(jnp.round(x) - x)
        kinds = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)]
        return [pool(x, init, op, window, strides, padding) for init, op in kinds]

    check(with_gradient(fn), IMAGES)
    assert {"pool", "unpool"} <= used


def test_operations_between_convolutions():
    def fn(x):
        y = conv(x)
        groups = y.reshape(2, 4, *y.shape[1:])
        y = (groups - groups.mean((1, 2, 3), keepdims=True)).reshape(y.shape) * weights(8, 1, 1)
        y = jnp.concatenate([jnp.pad(y[1:, 1::2], [(0, 1), (1, 0), (0, 0)]), y[:, :2]], axis=1)
        z = conv(jax.nn.relu(y).transpose(0, 2, 1))
        return z, z.max(axis=(0, 2)), z.min(axis=1), z[None, :, :, None] + z[0, 0, 0], z.reshape(8, -1), y[3]

    check(with_gradient(fn), IMAGES)


def test_attention_keeps_the_loops_infinities():
    def fn(item):
        queries, keys = item
        return jax.nn.softmax(queries @ keys.T / 2) @ keys

    items = list(zip(randoms((3, 4), (5, 4), (3, 4), (5, 4)), randoms((6, 4), (2, 4), (6, 4), (2, 4), seed=1)))
    items[1][0][2, 1], items[2][0][0, 0], items[3][1][1, 3] = np.inf, np.nan, -np.inf
    assert_same(run_padded(fn, items), loop(fn, items))


@pytest.mark.parametrize(
    ("scores", "axis", "product"),
    [("hqk", 2, "hqk,khd->qhd"), ("hkq", 1, "hkq,khd->dqh"), ("hqk", 1, "hqk,qhd->hkd"), ("hqk", 2, "hqk,kid->qihd")],
)
def test_attention_in_any_order_of_axes_and_operands(scores, axis, product):
    def fn(x):
        def ratio():
            return jax.nn.softmax(jnp.einsum(f"qhd,khd->{scores}", x, x * x) * -0.5, axis)

        first, second, result = product.replace("->", ",").split(",")
        return jnp.einsum(product, ratio(), x), jnp.einsum(f"{second},{first}->{result}", x, ratio())

    items = randoms((3, 2, 4), (6, 2, 4))
    assert_same(run_padded(fn, items), loop(fn, items))


def test_attention_over_huge_values_does_not_overflow():
    def fn(x):
        return jax.nn.softmax(x @ x.T) @ (x * 3e38)

    items = [np.ones((n, 2), np.float32) for n in (4, 5)]
    assert_same(run_padded(fn, items), loop(fn, items))


def test_a_softmax_whose_sum_or_maximum_is_broadcast_wider_than_its_input():
    def fn(x):
        first, second, wide = x @ x[:1].T, x @ x[1:2].T, (x.shape[0], 3)
        narrow, early = jnp.exp(first - first.max(0)), jnp.exp(second - jnp.broadcast_to(second.max(0), wide))
        return narrow / jnp.broadcast_to(narrow.sum(0), wide), early / early.sum(0)

    items = randoms((4, 2), (5, 2))
    assert_same(run_padded(fn, items), loop(fn, items))


@pytest.mark.parametrize("lengths", [[5], [5, 3, 7]], ids=["exact", "padded"])
@pytest.mark.parametrize(
    "shifted",
    [lambda y: y.at[1:].set(y[:-1]), lambda y: lax.dynamic_update_slice(y, y[:-1], (1, 0))],
    ids=["scatter", "window"],
)
def test_an_array_is_read_before_it_is_overwritten(shifted, lengths):
    def fn(x):
        return jnp.roll(shifted(jnp.sort(x[:3].ravel()).reshape(4, -1)), 1, 0)

    items = randoms(*[(n, 16) for n in lengths])
    # The loop is not under `jit`, which has this fault on older JAX.
    assert_same(rs.map(fn, buckets=1, mesh=mesh_of(1))(items), [fn(jnp.asarray(x)) for x in items])


def test_packed_rows_are_read_before_they_are_overwritten():
    steps = [("tile", 5, 5), ("half", 0, 5), ("gather", 0, 3), ("slice", 3, 5)]
    steps += [("assign", 0, 1), ("roll", 5, 4), ("assign", 3, 0)]  # It ends by shifting the columns of gathered rows.
    assert "packed" in programs.check_packed(programs.Program(steps, randoms((7, 2), (8, 2), (4, 2)), room=2))


@pytest.mark.parametrize("packs", [False, True])
def test_an_extreme_keeps_its_nan_among_many_items(packs):
    def fn(x):
        return x.max(), x.min(axis=1), x.max(axis=0), x[1].max(), jax.nn.softmax(x, axis=0), jax.nn.logsumexp(x)

    items = randoms(*[(3 + n % 2, 6) for n in range(8000)])
    for x in items:
        x[1, 2] = np.nan
    with packing(block_rows=2048) if packs else contextlib.nullcontext():
        assert_same(rs.map(fn, mesh=mesh_of(1))(items)[::999], loop(fn, items[::999]))
