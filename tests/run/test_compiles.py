"""How many programs are compiled, by anything: packing and unpacking count too."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.workloads import sizes
from tests.helpers import assert_same, compiles, mesh_of, randoms
from tests.test_examples import ROOT


class Scale(eqx.Module):
    weight: jax.Array
    activation: object

    def __call__(self, x):
        return self.activation(x * self.weight) - x.mean()


def test_every_length_in_a_given_bucket_reuses_the_first_program():
    mapped = rs.map(lambda x: (x.mean(0), x + 1), buckets=rs.Buckets([(128, 3)]))
    mapped([np.ones((65, 3), np.float32)])
    with compiles() as seen:
        for n in range(65, 129):
            x = np.ones((n, 3), np.float32)
            assert_same(mapped([x]), [(x[0], x + 1)])
    assert not seen


@pytest.mark.parametrize("on_device", [False, True], ids=["numpy", "jax"])
@pytest.mark.parametrize("draw", [lambda *args: sizes.imagenet(*args) // 4, sizes.imdb], ids=["images", "text"])
@pytest.mark.cpu_profile
def test_thirty_calls_of_fresh_sizes_compile_at_most_four_programs(draw, on_device):
    rng, activation = np.random.default_rng(0), lambda x: x
    weights = jax.device_put(list(np.arange(32, dtype=np.float32)))

    def call(weight, count):
        items = [np.ones(shape, np.float32) for shape in draw(rng, count)]
        got = rs.map(Scale(weights[weight], activation), fallback="error")(
            jax.device_put(items) if on_device else items
        )
        assert all(
            np.shape(a) == b.shape and np.allclose(np.asarray(a), weight - 1, atol=1e-3) for a, b in zip(got, items)
        )

    with compiles() as seen:
        for weight in range(30):
            call(weight, 64)
    assert len(seen) <= 4
    with compiles() as seen:
        call(30, 5)
        call(31, 1)
    assert not seen


def test_new_weights_compile_nothing_and_a_new_activation_once():
    items = randoms((3,), (8,), (5,))
    models = [Scale(jnp.float32(w), act) for w, act in [(1, jnp.tanh), (2, jnp.tanh), (2, jnp.sin)]]
    for model, exact, count in zip(models, (np.tanh, np.tanh, np.sin), (1, 0, 1)):
        with compiles() as seen:
            got = rs.map(model, buckets=2)(items)
        assert len(seen) == count
        assert_same(got, [exact(x * float(model.weight)) - x.mean() for x in items])


def test_packing_a_stream_keeps_one_layout():
    rng, step = np.random.default_rng(0), jax.jit(lambda batch: rs.map(jnp.sum, reduce="sum")(batch))
    with compiles() as seen:
        for count in [64] * 20 + [3, 1]:
            items = [np.ones((n, 2), np.float32) for (n,) in sizes.imdb(rng, count)]
            assert float(step(rs.pack(items, mesh=mesh_of(4)))) == sum(x.size for x in items)
    assert len(seen) <= 2


@pytest.mark.cpu_profile
def test_buckets_are_refitted_once_the_waste_outweighs_a_compile():
    mapped, rng = rs.map(lambda x: x @ x.T, buckets=4), np.random.default_rng(0)
    mapped.plan([np.empty((n, 64), np.float32) for n in (900, 1000, 1101)])
    small = [np.empty((n, 64), np.float32) for n in rng.integers(5, 50, 3)]
    plans = [mapped.plan(small) for _ in range(200)]
    assert plans[0].padded_shapes[0][0] > 800 and plans[-1].padded_shapes[0][0] < 100


CACHED = """
import equinox as eqx, jax, numpy as np, raggedshard as rs
from bench.workloads.models import CNN
from bench.workloads.weights import draw

model = draw(CNN, 0)
items = [{"x": np.ones((3, 9 + n, 30 - n), np.float32), "label": n, "on": np.ones(n + 1, bool)} for n in range(9)]
jax.monitoring.register_event_listener(lambda event, **_: print(event))
loss = lambda model, item: model(item["x"])[item["label"]] * item["on"].mean()
rs.value_and_grad(loss, buckets=1, fallback="error")(model, items)
"""


@pytest.mark.slow
def test_another_process_finds_the_program_in_the_persistent_cache(tmp_path):
    def hits_and_misses(hash_seed):
        env = os.environ | {"PYTHONHASHSEED": hash_seed, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        env |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        events = subprocess.check_output([sys.executable, "-c", CACHED], env=env, cwd=ROOT, text=True)
        return events.count("cache_hits"), events.count("cache_misses")

    assert [hits_and_misses("1"), hits_and_misses("2")] == [(0, 1), (1, 0)]


def test_a_compile_holds_up_no_other_call_of_the_same_function():
    mapped, (few, other) = rs.map(lambda x: x + 1, mesh=mesh_of(1)), (randoms((3,), (4,)), randoms((2, 2), (3, 2)))
    mapped(few)
    finished = []

    def during_compile(event, *_, **__):
        if event.endswith("backend_compile_duration") and not finished:
            finished.append(None)
            finished.append(pool.submit(mapped.plan, few).result(timeout=60))

    jax.monitoring.register_event_duration_secs_listener(during_compile)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_same(mapped(other), [x + 1 for x in other])
    finally:
        jax.monitoring.unregister_event_duration_listener(during_compile)
    assert len(finished[1]) == 2


@pytest.mark.parametrize("flat", [False, True])
def test_one_graph_a_call_compiles_at_most_twice_for_each_axis_that_varies(flat):
    """The first counts have a common factor, which must not pass for a rule."""

    def energy(graph):
        senders, receivers = graph["edges"].reshape(-1, 2).T if flat else graph["edges"]
        return jnp.square(graph["places"][senders] - graph["places"][receivers]).sum()

    def graph(nodes, edges):
        pairs = np.random.default_rng(edges).integers(nodes, size=(edges, 2), dtype=np.int32)
        return {"places": randoms((nodes, 3))[0], "edges": pairs.ravel() if flat else tuple(pairs.T)}

    mapped = rs.map(energy, mesh=mesh_of(2), fallback="error")
    for stage in ([(20, edges) for edges in (80, 96, 88, 84, 82, 81)], [(24, 90), (22, 100), (21, 77)]):
        graphs = [graph(*counts) for counts in stage]
        with compiles() as seen:
            got = [mapped([one])[0] for one in graphs]
        assert len(seen) <= 2
        assert_same(got, [np.float32(energy(jax.tree.map(np.asarray, one))) for one in graphs])
