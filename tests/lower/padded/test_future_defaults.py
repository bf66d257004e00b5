"""Under the flags that JAX means to turn on, functions run as they do without them."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, mesh_of, packing, padded_items, randoms, roomy_bucket, staged_traces

FLAGS = [
    flag for flag in ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3", "jax_scan3") if flag in jax.config.values
]
ITEMS, (WEIGHT,) = randoms((3, 4), (6, 4), (5, 4), (3, 4)), randoms((4, 4), seed=1)


@contextlib.contextmanager
def turned_on(flags):
    before = {flag: jax.config.values[flag] for flag in flags}
    try:
        for flag in flags:
            jax.config.update(flag, True)
        yield
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


def make_loss():
    """Made anew, since some flags are read when a function is decorated."""
    squared = jax.custom_vjp(lambda x: x * x)
    squared.defvjp(lambda x: (x * x, x), lambda x, g: (g * x.mean(),))

    def loss(w, x):
        x = jax.checkpoint(lambda x: jnp.sin(jax.nn.relu(x @ w) @ w))(x)
        return lax.scan(lambda c, row: (jnp.tanh(c + row), None), x[0], squared(x), reverse=True)[0].sum()

    return loss


def mapping(fn):
    mapped = rs.map(fn, in_axes=(None, 0), buckets=roomy_bucket(ITEMS), mesh=mesh_of(1), fallback="error")
    assert padded_items(mapped.plan(WEIGHT, ITEMS), ITEMS) == len(ITEMS)
    return mapped


def outline(flags):
    """Of the gradient's trace: whether items run alone, its packed products, and what needs whole items."""
    with turned_on(flags), packing(), staged_traces() as found:
        mapping(jax.grad(make_loss()))
    (staged,) = found
    by_item = [node.eqn.primitive.name for stage in staged.stages for node in stage.nodes if node.role == "item"]
    return staged.padded.pace.alone, len(staged.products), sorted(by_item)


@pytest.fixture(scope="module")
def expected():
    """From the loop without the flags, under one of which JAX cannot differentiate a scan."""
    one = jax.jit(jax.value_and_grad(make_loss()))
    return [one(WEIGHT, x) for x in ITEMS]


def test_each_flag_leaves_the_stages_and_the_tiles_as_they_are():
    assert FLAGS, "JAX has retired these flags, and this file can go."
    alone, products, _ = usual = outline([])
    assert products and not alone
    for flags in [*zip(FLAGS), FLAGS]:
        assert outline(flags) == usual, flags


def test_values_and_gradients_match_the_loop(expected):
    total = jax.tree.map(lambda *terms: sum(terms), *expected)
    with turned_on(FLAGS):
        loss = make_loss()
        assert_same(mapping(jax.value_and_grad(loss))(WEIGHT, ITEMS), expected, 1e-4)
        mapped = mapping(loss)
        assert_same(jax.value_and_grad(lambda w: sum(mapped(w, ITEMS)))(WEIGHT), total, 1e-4)
        with packing():
            summed = rs.value_and_grad(loss, reduce="sum", mesh=mesh_of(1), fallback="error")
            assert_same(summed(WEIGHT, ITEMS), total, 1e-4)
