"""`.lower` gives a call's program, and neither sends nor runs anything."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import raggedshard as rs
from raggedshard._batch import host
from tests.helpers import compiles, mesh_of, randoms

W, *ITEMS = randoms((4, 4), (3, 4), (9, 4), (5, 4))
TYPE = jax.ShapeDtypeStruct(W.shape, W.dtype)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


@pytest.mark.parametrize("make", [lambda fn: rs.map(fn, in_axes=(None, 0)), rs.value_and_grad])
@pytest.mark.parametrize("pack", [list, rs.pack])
def test_it_is_the_program_that_the_call_then_runs(make, pack):
    mapped, items = make(lambda w, x: loss(w, x)), pack(ITEMS)
    with compiles() as seen, mock.patch.object(host, "to_devices", side_effect=AssertionError):
        lowered = mapped.lower(TYPE, items)
    assert isinstance(lowered, jax.stages.Lowered) and not seen
    assert lowered.as_text() == mapped.lower(W, items).as_text()
    assert lowered.compile().memory_analysis().temp_size_in_bytes >= 0
    with compiles() as seen:
        mapped(W, items)
    assert not seen


def test_rs_jit_takes_types_sharded_arrays_and_batches():
    def step(w, bias, batch, name):
        return w - rs.value_and_grad(loss)(w, batch)[1] + bias, name

    jitted, batch, bias = rs.jit(step, donate=True), rs.pack(ITEMS, mesh=mesh_of(3)), rs.shard(W, mesh=mesh_of(3))
    with compiles() as seen:
        lowered = jitted.lower(TYPE, bias, batch, name="a string")
    assert isinstance(lowered, jax.stages.Lowered) and not seen and not bias.data.is_deleted()
    assert "tanh" in lowered.as_text() and "jax.buffer_donor" in lowered.as_text()
    assert lowered.compile().output_shardings[0].mesh == mesh_of(3)


def test_sharded_weights_may_be_types_and_items_may_not():
    step = rs.value_and_grad(loss)
    assert (
        step.lower(rs.shard(TYPE, mesh=mesh_of(2)), ITEMS).as_text()
        == step.lower(rs.shard(W, mesh=mesh_of(2)), ITEMS).as_text()
    )
    with pytest.raises(rs.RaggedError, match="Item 0 is a ShapeDtypeStruct"):
        step.lower(W, [TYPE])
    with pytest.raises(rs.RaggedError, match="types alone"):
        step.lower(W, jax.eval_shape(lambda batch: batch, rs.pack(ITEMS)))


def test_several_launches_of_one_program_are_lowered():
    assert "tanh" in rs.map(jnp.tanh, max_bytes=200, mesh=mesh_of(1)).lower(ITEMS * 4).as_text()


def test_a_call_of_several_programs_or_none_is_refused():
    with pytest.raises(rs.RaggedError, match="runs as 3 programs"):
        rs.map(jnp.sum, padding="none", buckets=1).lower(ITEMS)
    with pytest.raises(rs.RaggedError, match="no items"):
        rs.map(jnp.sum).lower([])
    with pytest.raises(rs.RaggedError, match="jitted loop"):
        rs.map(lambda x: jax.debug.print("{}", x.sum(), ordered=True)).lower(ITEMS)
