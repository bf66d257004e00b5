"""A `Batch` has real lists, until a function maps over one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, mesh_of
from tests.map.nested.documents import folded

OPTIONS = {"mesh": mesh_of(2), "buckets": 2}


def lists(*lengths):
    return [{"runs": [np.arange(1.0, n + 1, dtype=np.float32) for n in own]} for own in lengths]


FIRST = lists((2, 3), (4,), (1, 5))
SECOND = lists((3, 1), (3,), (2, 4))


def looping(item):
    return sum(run.sum() for run in item["runs"])


def mapping(item):
    return rs.map(jnp.sum, reduce="sum")(item["runs"])


def total(items):
    return sum(map(looping, items))


def test_the_slabs_hold_every_element():
    batch = rs.pack(FIRST, **OPTIONS)
    assert jnp.where(batch.masks["float32"], batch.slabs["float32"], 0).sum() == total(FIRST)


def test_a_loop_over_lists_is_compiled_ahead_of_time_exported_and_scanned():
    step = jax.jit(rs.map(looping, reduce="sum"))
    *_, first, second = rs.Loader((FIRST + SECOND) * 2, batch_size=3, **OPTIONS)
    assert step.lower(first).compile()(second) == total(SECOND)
    leaves, structure = jax.tree.flatten(first)
    exported = jax.export.export(jax.jit(lambda *leaves: step(structure.unflatten(leaves))))(*leaves)
    assert exported.call(*jax.tree.leaves(second)) == total(SECOND)
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)
    assert jax.lax.map(step, both).tolist() == [total(FIRST), total(SECOND)]


def test_a_batch_is_the_carry_of_a_loop():
    double = rs.map(lambda item: jax.tree.map(lambda x: 2 * x, item))
    batch = jax.lax.fori_loop(0, 2, lambda _, batch: double(batch), rs.pack(FIRST, **OPTIONS))
    assert_same(rs.unpack(batch), jax.tree.map(lambda x: 4 * x, FIRST))


@pytest.mark.parametrize(("jit", "programs"), [(jax.jit, 2), (rs.jit, 1)])
def test_batches_that_were_packed_earlier_are_folded_too(jit, programs):
    batches = list(rs.Loader((FIRST + SECOND) * 2, batch_size=3, **OPTIONS))
    step = jit(rs.map(mapping, reduce="sum"))
    with folded(), compiles() as count:
        got = [step(batch) for batch in batches * 2]
    assert len(count) == programs
    assert got == [total(FIRST), total(SECOND)] * 4
    assert_same(rs.unpack(batches[1]), SECOND)
    assert batches[1].indices.tolist() == [3, 4, 5]


def test_a_copy_with_other_sizes_does_not_run_the_first_batchs_program():
    *_, first, second = rs.Loader((FIRST + SECOND) * 2, batch_size=3, **OPTIONS)
    copy = jax.tree.map(jnp.copy, second)
    step = jax.jit(rs.map(mapping, reduce="sum"))
    assert [step(first), step(copy)] == [total(FIRST), total(SECOND)]


def test_a_function_loops_over_batches_that_another_has_had_folded():
    batches = list(rs.Loader(FIRST + SECOND, batch_size=3, **OPTIONS))
    rs.map(mapping)(batches[0])
    for jit in (rs.jit, jax.jit):
        step = jit(rs.map(looping, reduce="sum"))
        assert [step(batch) for batch in batches] == [total(FIRST), total(SECOND)]


def test_the_gradient_for_a_batch_has_its_structure():
    batch = next(iter(rs.Loader(FIRST, batch_size=3, **OPTIONS)))
    moved = eqx.apply_updates(batch, eqx.filter_grad(rs.map(mapping, reduce="sum"))(batch))
    assert_same(rs.unpack(moved), jax.tree.map(lambda x: x + 1, FIRST))


def test_shard_map_says_why_it_cannot_split_a_folded_batch():
    batch = next(iter(rs.Loader(FIRST, batch_size=3, **OPTIONS)))
    mapped = rs.map(mapping, reduce="sum")
    mapped.plan(batch)
    split = jax.shard_map(mapped, mesh=OPTIONS["mesh"], in_specs=jax.P("data"), out_specs=jax.P())
    with pytest.raises(rs.RaggedError, match="cannot split"):
        jax.jit(split)(batch)
