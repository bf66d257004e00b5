"""`lax.all_gather` over the items' axis. The oracle is `jax.vmap` over what each item's own part gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, mesh_of, packing, randoms

ROWS = randoms((3, 2), (7, 2), (1, 2), (5, 2), (4, 2), (6, 2), (2, 2))
(W,) = randoms((2, 2), seed=1)


def embed(w, x):
    return jnp.stack([jnp.tanh(x @ w).sum(axis=0), jnp.sin(x @ w).sum(axis=0)])


@jax.jit
def contrast(pair):
    left, right = pair
    return -jax.nn.log_softmax(lax.all_gather(right, "b") @ left)[lax.axis_index("b")]


def loss(w, x):
    return contrast(embed(w, x))


@functools.partial(jax.jit, static_argnums=0)
def by_vmap(fn, rows, w=W):
    return jax.vmap(fn, axis_name="b")(jnp.stack([embed(w, x) for x in rows]))


@jax.jit
@jax.value_and_grad
def whole(w, rows):
    return by_vmap(contrast, rows, w).mean()


def test_a_contrastive_loss_has_exact_gradients_and_one_program_for_all_counts():
    step = rs.value_and_grad(loss, axis_name="b", buckets=rs.Buckets([(9, 2)]), mesh=mesh_of(3), fallback="error")
    with packing(), compiles() as seen:
        got = [step(W, ROWS[:count]) for count in (7, 3, 1)]
    assert len(seen) == 1
    assert_same(got, [whole(W, ROWS[:count]) for count in (7, 3, 1)])


def test_grad_around_a_mapping_of_a_batch_compiles_once():
    mapped = rs.map(loss, in_axes=(None, 0), reduce="mean", axis_name="b")
    step = jax.jit(jax.value_and_grad(mapped))
    loader = rs.Loader(ROWS, batch_size=3, shapes=ROWS, buckets=1, mesh=mesh_of(8))
    with compiles() as seen:
        got = [step(W, batch) for batch in loader]
    assert len(seen) == 1
    assert_same(got, [whole(W, ROWS[first : first + 3]) for first in (0, 3, 6)])


def every_form(pair):
    index = lax.axis_index("b")
    columns = lax.all_gather(pair, "b", axis=-1)
    tiled = lax.all_gather(pair, "b", axis=1, tiled=True)
    others = lax.all_gather({"key": jax.random.key(index), "sign": pair > 0, "none": pair[:0], "one": 1.0}, "b")
    after = (index + 1) % len(others["one"])
    by_row = jax.vmap(lambda row: lax.all_gather(row, "b")[after])(pair)
    back = lax.psum_scatter(tiled * pair[0, 0], "b", scatter_dimension=1, tiled=True)
    total = lax.psum(columns * pair[0, 0], "b")[..., after]
    return tiled[:, -1], jax.tree.map(lambda x: x[after], others), by_row, back, total, jnp.median(columns, axis=-1)


def test_every_form_equals_vmap_for_items_of_several_kinds():
    items = [*ROWS[:3], np.zeros((0, 2), np.float32), np.ones((4, 2), np.int32)]
    mapped = rs.map(lambda x: every_form(embed(W, x)), axis_name="b", out="stack", buckets=1, mesh=mesh_of(2))
    assert_same(mapped(items), by_vmap(every_form, items))


@pytest.mark.parametrize(
    "fn",
    [
        lambda pair: sum(lax.all_gather(pair, "b")),
        lambda pair: pair if len(lax.all_gather(pair, "b")) % 2 else -pair,
    ],
)
def test_a_function_that_needs_a_plain_count_is_traced_for_each(fn):
    mapped = rs.map(lambda x: fn(embed(W, x)), axis_name="b", out="stack", buckets=1, mesh=mesh_of(2))
    for rows in (ROWS[:3], ROWS[:2]):
        assert_same(mapped(rows), by_vmap(fn, rows))


def test_under_jit_a_plain_count_needs_rs_jit_or_is_checked():
    shared = rs.map(lambda x: lax.all_gather(x.sum(), "b"), axis_name="b", out_axes=None)
    items = [floats(1, 2), floats(4), floats(5, 6, 7)]
    batch = rs.pack(items, buckets=1, mesh=mesh_of(2))
    assert_same(rs.jit(shared)(batch), floats(3, 4, 18))
    with pytest.raises(rs.RaggedError, match=r"length of an all_gather.*a result has an axis.*rs\.jit"):
        jax.jit(shared)(batch)
    with pytest.raises(jax.errors.JaxRuntimeError, match="traced for 4 items"):
        jax.block_until_ready(jax.jit(shared)(rs.pack(items, capacity=4, buckets=1, mesh=mesh_of(2))))


def test_a_least_count_is_checked_on_the_devices():
    second = jax.jit(rs.map(lambda x: lax.top_k(lax.all_gather(x.sum(), "b"), 2)[0][1], axis_name="b", out_axes=None))
    items = [floats(1, 2), floats(4), floats(5, 6, 7), floats(1)]
    full, short = rs.Loader(items, batch_size=3, shapes=items, buckets=1, mesh=mesh_of(2))
    assert second(full) == 4
    with pytest.raises(jax.errors.JaxRuntimeError, match="traced for 2 to"):
        jax.block_until_ready(second(short))
