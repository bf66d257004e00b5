"""Arrays that are on an accelerator stay there."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import raggedshard as rs
from raggedshard._batch import host, host_writer
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, profile, randoms

pytestmark = pytest.mark.slow

SHAPES = [(5, 3), (8, 3), (0, 3), (16, 3), (5, 3)]


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with profile("gpu"):
        yield


@contextlib.contextmanager
def no_host():
    """A CPU device shares the host's memory, so JAX's transfer guard would see nothing."""
    refuse = mock.Mock(side_effect=AssertionError("through the host"))
    with mock.patch.object(host_writer, "write", refuse), mock.patch.object(host, "from_devices", refuse):
        yield


def fn(x, scale, key):
    return jnp.tanh(scale * x @ jnp.ones((3, 2))).sum(axis=0), jax.random.split(key)


def centre(x):
    return x - x.sum(axis=0)


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.cpu_only
def test_a_tree_never_visits_the_host(devices):
    a, b, c = randoms((8, 3), (5,), (2, 2, 2))
    tree = {
        "sharded": jax.device_put(a, NamedSharding(mesh_of(4), PartitionSpec("data"))),
        "committed": jax.device_put(b, jax.devices()[5]),
        "free": jnp.asarray(c),
        "on the host": np.arange(4),
    }
    with no_host():
        found = rs.tree_map(centre, tree, mesh=mesh_of(devices))
        with compiles() as seen:
            rs.tree_map(centre, tree, mesh=mesh_of(devices))
    assert not seen
    assert_same(found, jax.tree.map(jax.jit(centre), tree))
    assert_same(jax.tree.map(jnp.subtract, found, tree), jax.tree.map(lambda x: centre(jnp.asarray(x)) - x, tree))


@pytest.mark.parametrize("out", [None, "stack", "batch"])
@pytest.mark.parametrize("packs", [False, True])
def test_a_list_stays_once_its_shapes_have_repeated(out, packs):
    jax.clear_caches()
    mapped = rs.map(fn, mesh=mesh_of(3), out=out, fallback="error")
    for seed in range(3):
        args = (
            list(map(jnp.asarray, randoms(*SHAPES, seed=seed))),
            [0.5] * 5,
            list(jax.random.split(jax.random.key(seed), 5)),
        )
        with packing() if packs else contextlib.nullcontext(), no_host() if seed else contextlib.nullcontext():
            with compiles() as seen:
                found = mapped(*args)
                found = rs.unpack(found) if out == "batch" else found
        assert seed < 2 or not seen
        assert not (seed and any("ragged_map" in info["fun_name"] for info in seen))
        expected = loop(fn, *args)
        assert_same(found, jax.tree.map(lambda *rows: jnp.stack(rows), *expected) if out == "stack" else expected)


@pytest.mark.cpu_only
def test_results_combine_with_each_other_and_with_any_array():
    items, mapped = list(map(jnp.asarray, randoms(*SHAPES))), rs.map(lambda x: x.sum(axis=0), mesh=mesh_of(3))
    first, second = mapped(items), mapped(items)
    elsewhere = jax.device_put(np.zeros(3, np.float32), jax.devices()[6])
    assert_same(jnp.stack([*second, elsewhere]), jnp.stack([*first, elsewhere]))


def test_fresh_shapes_compile_nothing():
    mapped = rs.map(centre, mesh=mesh_of(2))
    lists = [list(map(jnp.asarray, randoms((n, 3), (9, 3), (4, 3)))) for n in (8, 7, 6, 5)]
    mapped(lists[0])
    with compiles() as seen:
        for items in lists[1:]:
            mapped(items)
    assert not seen


@pytest.mark.cpu_only
def test_the_route_changes_neither_strings_nor_the_default_device():
    items = [(x, "a") for x in map(jnp.asarray, randoms(*SHAPES))]
    mapped = rs.map(lambda item: (item[0].sum(), item[1]), out="stack")
    assert_same(mapped(items), mapped(items))
    with jax.default_device(device := jax.devices()[3]), no_host():
        assert rs.tree_map(centre, [items[0][0]], mesh=mesh_of(2))[0].devices() == {device}


def test_without_jit():
    with jax.disable_jit():
        assert rs.tree_map(jnp.sum, {"a": jnp.ones(3)}, mesh=mesh_of(1)) == {"a": 3}
