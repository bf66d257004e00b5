"""`progress=True`. `watching` checks that every bar only rises, fills up and closes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from tests.bars import ends, on_devices, watching
from tests.helpers import assert_same, compiles, mesh_of, randoms

ITEMS = randoms(*range(3, 13))
SUMS = [np.asarray(x.sum()) for x in ITEMS]
OPTIONS = {"mesh": mesh_of(4), "buckets": 2, "progress": True}


def planned(plan, devices=4):
    return on_devices(*np.bincount(plan.device_of, minlength=devices))


def loss(w, x):
    return (w * x).sum()


def test_ten_items_on_four_devices_and_then_other_counts_with_no_compile():
    mapped = rs.map(jnp.sum, **OPTIONS)
    with watching() as bars:
        assert_same(mapped(ITEMS), SUMS)
    assert ends(bars) == planned(mapped.plan(ITEMS)) and sum(bar.n for bar in bars) == 10
    with watching() as bars, compiles() as seen:
        mapped(ITEMS[:3])
        assert mapped([]) == []
    assert not seen and ends(bars) == planned(mapped.plan(ITEMS[:3]))


@pytest.mark.parametrize("options", [{"max_bytes": 48}, {"padding": "none", "buckets": 1}], ids=str)
def test_one_set_of_bars_lasts_through_all_launches(options):
    mapped = rs.map(jnp.sum, **{**OPTIONS, "mesh": mesh_of(2), **options})
    items = ITEMS[:2] * 8
    with watching() as bars:
        assert_same(mapped(items), SUMS[:2] * 8)
    assert ends(bars) == planned(mapped.plan(items), 2)
    assert all(len(set(bar.counts)) > 2 for bar in bars)


def test_a_batch_eagerly_and_under_jit_where_its_count_is_data():
    mapped = rs.map(jnp.sum, reduce="sum", progress=True)
    jitted = jax.jit(mapped)
    for run, items in ((mapped, ITEMS), (jitted, ITEMS), (jitted, ITEMS[:7])):
        batch = rs.pack(items, mesh=mesh_of(4), buckets=rs.Buckets([(12,)]), capacity=10)
        with watching() as bars:
            assert_same(run(batch), np.sum(SUMS[: len(items)]))
        assert ends(bars) == planned(batch.plan)


def test_a_gradient_around_several_launches_under_jit_counts_each_item_once_per_call():
    mapped = rs.map(loss, in_axes=(None, 0), reduce="sum", max_bytes=96, **{**OPTIONS, "buckets": 1})
    grad = jax.jit(jax.grad(lambda w: mapped(w, ITEMS)))
    for _ in range(2):
        with watching() as bars:
            assert_same(grad(1.0), np.sum(SUMS))
        assert len(bars) == 4 and sum(bar.n for bar in bars) == 10


def test_devices_along_a_model_axis_share_a_bar():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    w = jax.device_put(np.ones((4, 1), np.float32), NamedSharding(mesh, P("model")))
    with watching() as bars:
        _, grad = rs.value_and_grad(loss, reduce="sum", mesh=mesh, buckets=1, progress=True)(w, ITEMS)
    assert ends(bars) == on_devices(5, 5)
    assert_same(grad, np.full((4, 1), np.sum(SUMS)))


def test_tree_map_counts_array_leaves():
    with watching() as bars:
        rs.tree_map(jnp.sum, {"a": ITEMS[0], "b": [ITEMS[0]] * 2, "name": "x"}, **OPTIONS)
    assert len(bars) == 4 and sum(bar.n for bar in bars) == 3


def test_only_a_program_with_bars_calls_the_host():
    def program(**options):
        return str(jax.make_jaxpr(lambda: rs.map(jnp.sum, reduce="sum", **options)(ITEMS[:1]))())

    assert "callback" in program(progress=True) and "callback" not in program()
    with pytest.raises(rs.RaggedError, match="progress must be True or False"):
        program(progress="yes")


@pytest.mark.cpu_profile
def test_a_first_call_shows_that_it_traces_and_compiles_and_a_later_one_does_not():
    mapped = rs.map(lambda x: x.max(), **OPTIONS)
    with watching(first := []):
        mapped(ITEMS)
    with watching(later := []):
        mapped(ITEMS)
    with watching(quiet := []):
        rs.map(lambda x: x.min(), mesh=mesh_of(2), buckets=1)(ITEMS)
    assert [line.desc for line in first] == ["tracing for float32[n]", "compiling 2 buckets"]
    assert not later and not quiet
