"""The bucket JSON and the loader states that the releases wrote still mean the same."""

import json

import jax
import pytest

import raggedshard as rs
from tests.interop.test_orbax import load, save
from tests.released import distinct_records, recorded, stored


def cases(name):
    return [pytest.param(case, record, id=f"{release}-{case}") for release, case, record in distinct_records(name)]


@pytest.mark.parametrize(("name", "record"), cases("buckets"))
def test_released_buckets_pad_to_the_same_shapes(name, record):
    buckets = rs.Buckets.from_json(record["json"])
    _, shapes = stored.BUCKETS[name]
    assert stored.padded_shapes(shapes, buckets) == record["padded_shapes"]
    assert rs.Buckets.from_json(buckets.to_json()) == buckets


@pytest.mark.parametrize(("name", "run"), cases("loaders"))
def test_a_released_state_resumes_to_the_same_batches(name, run):
    loader = (stored.LOADERS | stored.TWO_PROCESS_LOADERS)[name].loader()
    loader.restore(json.dumps(run["state"]))
    if name in stored.LOADERS and run == recorded("0f7fae9", "loaders")[name]:
        assert jax.tree.structure(loader.state()) == jax.tree.structure(run["state"])
    assert [stored.contents(loader) for _ in run["passes"]] == run["passes"]


@pytest.mark.parametrize("name", ["list, budget, shuffled", "Grain MapDataset, shuffled by Grain"])
def test_a_state_that_was_saved_as_a_pytree_loads_into_a_fresh_loader_s(name, tmp_path):
    run = recorded("0f7fae9", "loaders")[name]
    loader = stored.LOADERS[name].loader()
    loader.restore(load(save(tmp_path, run["state"]), loader.state()))
    assert [stored.contents(loader) for _ in run["passes"]] == run["passes"]
