"""Whole, unmodified models."""

import functools

import pytest

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, packing, padded_items, run_padded
from tests.zoo import ZOO

pytestmark = pytest.mark.slow

CORE = ["cnn", "cnn features", "transformer", "transformer tokens"]


@functools.cache
def reference(name):
    model, items = ZOO[name]()
    return model, items, loop(model, items)


@pytest.mark.parametrize("name", CORE)
def test_cnn_and_transformer_on_any_device_count(name):
    model, items, expected = reference(name)
    for devices in (1, 3, 8):
        assert_same(run_padded(model, items, devices), expected)


@pytest.mark.parametrize("name", [name for name in ZOO if name not in CORE])
def test_model_runs_padded(name):
    model, items, expected = reference(name)
    mapped = rs.map(model, buckets=1, mesh=mesh_of(3), fallback="error")
    assert padded_items(mapped.plan(items), items) >= len(items) // 2
    assert_same(mapped(items), expected)


@pytest.mark.parametrize("name", ZOO)
def test_model_runs_packed(name):
    model, items, expected = reference(name)
    with packing():
        assert_same(rs.map(model, buckets=1, mesh=mesh_of(2), fallback="error")(items), expected)
