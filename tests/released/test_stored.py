"""The bucket JSON and the loader states that the release wrote still mean the same."""

import json

import pytest

import raggedshard as rs
from tests.released import recorded, stored

BUCKETS, RUNS = recorded("buckets"), recorded("loaders")


@pytest.mark.parametrize("name", BUCKETS)
def test_released_buckets_pad_to_the_same_shapes(name):
    buckets, (_, shapes) = rs.Buckets.from_json(BUCKETS[name]["json"]), stored.BUCKETS[name]
    assert stored.padded_shapes(shapes, buckets) == BUCKETS[name]["padded_shapes"]
    assert rs.Buckets.from_json(buckets.to_json()) == buckets


@pytest.mark.parametrize("name", RUNS)
def test_a_released_state_resumes_to_the_same_batches(name):
    loader, run = (stored.LOADERS | stored.TWO_PROCESS_LOADERS)[name].loader(), RUNS[name]
    loader.restore(json.dumps(run["state"]))
    assert [stored.contents(loader) for _ in run["passes"]] == run["passes"]
