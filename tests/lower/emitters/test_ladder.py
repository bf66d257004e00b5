"""The capacities of a straight line follow its stream, with few compiles and little waste."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.workloads import sizes
from raggedshard._core import backend
from raggedshard._run import engine
from tests.helpers import mesh_of, profile

WEIGHT = jax.ShapeDtypeStruct((4096, 4096), np.float32)


@pytest.fixture(autouse=True)
def gpu():
    with profile("gpu"):
        yield


def reviews(rng, count):
    return [np.zeros(n, np.int32) for n in sizes.imdb(rng, count)[:, 0]]


def follow(batches, devices=1):
    """Each call's layout and efficiency, for a model that is wide enough for its room to matter."""
    mapped = rs.map(lambda w, tokens: jnp.tanh(w[tokens] @ w).mean(0), in_axes=(None, 0), mesh=mesh_of(devices))
    report = engine.Prepared.report
    with mock.patch.object(engine.Prepared, "report", autospec=True, side_effect=report) as spy:
        efficiencies = [mapped.plan(WEIGHT, items).efficiency for items in batches]
    return [call.args[0].launches[0].executable.layout for call in spy.call_args_list], efficiencies


@pytest.mark.parametrize(("count", "devices", "useful"), [(64, 1, 0.8), (512, 1, 0.9), (512, 4, 0.9)])
def test_200_fresh_batches_take_at_most_4_programs(count, devices, useful):
    rng = np.random.default_rng(count)
    layouts, efficiencies = follow((reviews(rng, count) for _ in range(200)), devices)
    assert len(set(layouts)) <= 4 and np.mean(efficiencies) > useful


def test_calls_that_keep_growing_take_ever_larger_steps():
    rng = np.random.default_rng(0)
    layouts, _ = follow(reviews(rng, count) for count in range(100, 400, 3))
    assert len(set(layouts)) <= 7


def test_a_data_set_that_is_sorted_by_length_takes_few_layouts():
    items = sorted(reviews(np.random.default_rng(0), 3200), key=len)
    assert len({batch._frame.layout for batch in rs.Loader(items, batch_size=32, mesh=mesh_of(1))}) <= 12


def test_a_lower_rung_comes_once_it_has_paid_and_the_higher_one_stays():
    rng = np.random.default_rng(0)
    large = reviews(rng, 512)
    layouts, efficiencies = follow([large, *(reviews(rng, 128) for _ in range(80)), large])
    assert layouts[1] == layouts[0] == layouts[-1] and len(set(layouts)) <= 4
    assert efficiencies[1] < 0.3 and np.mean(efficiencies[-10:-1]) > 0.6


def test_one_very_long_item_does_not_slow_its_stream_for_good():
    rng = np.random.default_rng(0)
    first = [*reviews(rng, 63), np.zeros(200_000, np.int32)]
    _, efficiencies = follow([first, *(reviews(rng, 64) for _ in range(40))])
    assert efficiencies[1] < 0.2 and np.mean(efficiencies[-10:]) > 0.6


def test_two_runs_agree():
    first, second = ([reviews(np.random.default_rng(seed), 64) for seed in range(30)] for _ in range(2))
    assert follow(first) == follow(second)


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_loader_with_a_budget_needs_one_rung(foreseen):
    items = reviews(np.random.default_rng(0), 4000)
    options = {"shapes": [x.shape for x in items]} if foreseen else {}
    layouts = {batch._frame.layout for batch in rs.Loader(items, budget=30_000, mesh=mesh_of(1), **options)}
    ((rung,),) = {layout.rungs for layout in layouts}
    assert 30_000 <= rung.rows[0][1] < 32_000


def test_a_device_that_cannot_tell_its_memory_gets_the_profiles():
    class Device:
        platform, compute_capability = "gpu", "gfx942"
        client = mock.Mock(runtime_type="pjrt")
        memory_stats = staticmethod(lambda: None)

    found = backend.of_accelerator(Device())
    assert (found.pack_bytes, found.capability) == (backend.GPU.pack_bytes, 0)
