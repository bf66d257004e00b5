"""Weights that a model axis splits, while the devices along the data axis take different trips."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard._lower.padded.model_axes import safe_to_split
from tests.helpers import assert_same, randoms

pytestmark = pytest.mark.slow

W, *ITEMS = (x / 3 for x in randoms((8, 24), *((n, 8) for n in (2, 3, 5, 7, 300, 40, 9))))


def grid(*shape, kind=AxisType.Auto):
    names = ("data", "model", "expert")[: len(shape)]
    return Mesh(np.reshape(jax.devices(), shape), names, axis_types=(kind,) * len(shape))


def attention(w, x):
    q, k, v = jnp.split(x @ w, 3, axis=-1)
    return jax.nn.softmax(q @ k.T) @ v


FUNCTIONS = {
    "fused attention": attention,
    "heads": lambda w, x: jax.nn.softmax((x @ w).reshape(-1, 3, 8)).sum(1),
    "roll and flip": lambda w, x: jnp.roll(x @ w, 5, axis=1) * (x @ w)[:, ::-1],
    "pad and cumsum": lambda w, x: jnp.pad(x @ w, ((0, 0), (7, 1))).cumsum(1),
    "two results": lambda w, x: (x @ w, x.sum(0) @ w),
    "a step past the end": lambda w, x: jnp.tanh(x.sum(0) @ w[:, :4])[1::5],
    "its own loop": lambda w, x: lax.while_loop(
        lambda h: jnp.abs(h).sum() < 100, lambda h: 2 * jnp.roll(h, 7), x.sum(0) @ w
    ),
}


def compiled_without_permutes(fn, *args):
    """Checked before it runs, since a permute would abort the process."""
    compiled = jax.jit(fn).lower(*args).compile()
    assert "collective-permute" not in compiled.as_text()
    return compiled


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_device_waits_for_one_with_other_items(name):
    fn, mesh = FUNCTIONS[name], grid(2, 4)
    w, batch = rs.shard(W, P(None, "model"), mesh=mesh), rs.pack(ITEMS, mesh=mesh)
    compiled = compiled_without_permutes(rs.map(fn, in_axes=(None, 0), mesh=mesh), w, batch)
    assert_same(rs.unpack(compiled(w, batch)), [fn(W, x) for x in ITEMS])


@pytest.mark.parametrize(
    "mesh, spec", [(grid(2, 4, kind=AxisType.Explicit), P(None, "model")), (grid(2, 2, 2), P("expert", "model"))]
)
def test_values_and_gradients_of_a_list(mesh, spec):
    w, loss = rs.shard(W, spec, mesh=mesh), lambda w, x: jnp.mean(attention(w, x) ** 2)
    assert_same(rs.map(attention, in_axes=(None, 0), mesh=mesh)(w, ITEMS), [attention(W, x) for x in ITEMS])
    want = jax.value_and_grad(lambda w: sum(loss(w, x) for x in ITEMS) / len(ITEMS))(W)
    assert_same(rs.unshard(rs.value_and_grad(loss, mesh=mesh)(w, ITEMS)), want)


def test_products_stay_split():
    mesh = grid(2, 4)
    w, batch = rs.shard(W, P(None, "model"), mesh=mesh), rs.pack(ITEMS, mesh=mesh)
    text = compiled_without_permutes(rs.map(attention, in_axes=(None, 0), mesh=mesh), w, batch).as_text()
    assert "f32[8,6]" in text and not re.search(r"f32\[(8,24|24,8)\]", text)


def test_inside_the_callers_own_shard_map():
    mesh = grid(2, 4)
    w, rows = jax.device_put(W, jax.NamedSharding(mesh, P(None, "model"))), ITEMS[4][:20].reshape(2, 10, 8)
    parts = lambda x: [x[0, :3], x[0, 3:]]
    each = lambda w, x: jnp.concatenate(rs.map(attention, in_axes=(None, 0))(w, parts(x)))
    fn = jax.shard_map(each, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), axis_names={"data"})
    want = jnp.concatenate([attention(W, part) for x in rows for part in parts(x[None])])
    assert_same(compiled_without_permutes(fn, w, rows)(w, rows), want)


def test_distribute():
    mesh = grid(2, 4)
    w = jax.device_put(W, jax.NamedSharding(mesh, P(None, "model")))
    thunks = lambda w: [lambda: attention(w, ITEMS[0]), lambda: jnp.roll(w, 5, axis=1)]
    compiled = compiled_without_permutes(lambda w: rs.distribute(thunks(w), mesh=mesh), w)
    assert_same(compiled(w), [thunk() for thunk in thunks(W)])


def test_on_an_accelerator_values_stay_split_and_only_an_idle_stride_goes():
    mesh = grid(2, 4).abstract_mesh
    device = dataclasses.replace(mesh.abstract_device, device_kind="NVIDIA H100")
    with jax.sharding.use_abstract_mesh(mesh.update(abstract_device=device)):
        eqns = jax.make_jaxpr(safe_to_split(lambda x: (x[1::3], x[::2])))(np.ones(3, np.float32)).eqns
    assert [(eqn.primitive, eqn.params["strides"]) for eqn in eqns] == [(lax.slice_p, (1,)), (lax.slice_p, (2,))]
