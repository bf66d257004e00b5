"""The bucket JSON and the loader states that the releases wrote still mean the same."""

import json

import pytest

import raggedshard as rs
from tests.released import distinct_records, stored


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
    assert [stored.contents(loader) for _ in run["passes"]] == run["passes"]
