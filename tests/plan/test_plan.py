"""Planning, which needs no devices: buckets, balance and the stored form."""

import itertools
import json

import numpy as np
import pytest

import raggedshard as rs
from raggedshard._core import sizes
from tests.helpers import assert_same, mesh_of, randoms


def test_loads_are_balanced_by_cost_and_results_keep_their_order():
    items, square = randoms((8,), (4,), (4,), (4,), (4,)), lambda shape: shape[0] ** 2
    for mapped in (
        rs.map(abs, cost=square, mesh=mesh_of(2)),
        rs.map(abs, cost=square, mesh=mesh_of(2), padding="none"),
    ):
        loads = np.bincount(mapped.plan(items).device_of, [x.size**2 for x in items])
        assert loads.tolist() == [64, 64]
        assert_same(mapped(items), [abs(x) for x in items])


def test_swaps_improve_on_largest_first():
    assert rs.plan([3, 3, 2, 2, 2], devices=2).efficiency == 1


def test_efficiency_counts_padding_and_idle_devices():
    assert rs.plan([(2,), (4,)], devices=4, buckets=1).efficiency == 6 / 16


@pytest.mark.parametrize("seed", range(5))
def test_one_dimensional_buckets_are_optimal(seed):
    lengths = np.random.default_rng(seed).integers(1, 25, 30).tolist()
    padded = lambda cuts: sum(min(c for c in cuts if c >= n) ** 2 for n in lengths)
    best = min(padded((*cuts, max(lengths))) for cuts in itertools.combinations(set(lengths), 2))
    plan = rs.plan(lengths, devices=1, buckets=3, cost=lambda shape: shape[0] ** 2)
    assert sum(n**2 for (n,) in plan.padded_shapes) == best


@pytest.mark.parametrize("seed", range(8))
def test_every_item_fits_its_bucket_and_plans_are_deterministic(seed):
    rng = np.random.default_rng(seed)
    shapes = rng.integers(1, 300, (rng.integers(1, 1500), rng.integers(1, 4)))
    devices, buckets = int(rng.integers(1, 40)), int(rng.integers(1, 12))
    plan = rs.plan(shapes, devices=devices, buckets=buckets)
    assert (np.array(plan.padded_shapes) >= shapes).all() and len(set(plan.padded_shapes)) <= buckets
    assert 0 < plan.efficiency <= 1 and max(plan.device_of) < devices
    assert str(plan) == str(rs.plan(shapes, devices=devices, buckets=buckets))


def test_fitted_buckets_carry_over_to_unseen_items():
    lengths = np.random.default_rng(0).lognormal(5.2, 0.6, 4096).astype(int).tolist()
    buckets = rs.Buckets.fit(lengths[:2048])
    plans = [rs.plan(lengths[i : i + 256], devices=8, buckets=buckets) for i in range(2048, 4096, 256)]
    assert len(buckets) <= 16 and np.mean([plan.efficiency for plan in plans]) >= 0.9


def test_an_item_larger_than_every_bucket_gets_a_new_one():
    assert rs.plan([(3, 2), (9, 2)], devices=1, buckets=rs.Buckets([(4, 2)])).padded_shapes == [
        (4, 2),
        (9, 2),
    ]


def test_pytree_shapes():
    graphs = [{"nodes": (n, 4), "edges": (e, 2)} for n, e in [(3, 9), (5, 4), (2, 2)]]
    cost = lambda graph: graph["nodes"][0] + graph["edges"][0]
    buckets = rs.Buckets.from_json(rs.Buckets.fit(graphs, count=1, cost=cost).to_json())
    assert (
        rs.plan(graphs, devices=2, buckets=buckets, cost=cost).padded_shapes == [{"nodes": (5, 4), "edges": (9, 2)}] * 3
    )


def test_version_1_json_opens():
    text = '{"format": "raggedshard.Buckets", "version": 1, "buckets": [[[8, 3]], [[32, 3], [32]]]}'
    expected = rs.Buckets([(8, 3), ((32, 3), (32,))])
    for saved in (
        text,
        "\ufeff" + text.replace(", ", ",\r\n"),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        assert rs.Buckets.from_json(saved) == expected
    assert json.loads(expected.to_json()) == json.loads(text)


@pytest.mark.parametrize("bucket", [(7, 5), (900, 700)], ids=["enumerated", "by intervals"])
def test_bounds_hold_for_every_length(bucket):
    rng, grid = np.random.default_rng(0), np.meshgrid(*(np.arange(1, n + 1) for n in bucket))

    def expression(depth):
        if not depth:
            return [sizes.symbol(0), sizes.symbol(1), int(rng.integers(-3, 5))][rng.integers(3)]
        operation = ["add", "mul", "floordiv", "mod", "max", "min"][rng.integers(6)]
        return (operation, expression(depth - 1), expression(rng.integers(depth)))

    for size in (expression(3) for _ in range(60)):
        (low, high), values = sizes.bounds(size, bucket), sizes.evaluate(size, grid)
        assert low <= np.min(values) and np.max(values) <= high, size
