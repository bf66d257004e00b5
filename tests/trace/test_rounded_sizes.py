"""A size that Python rounds is a size again. This module must not test `int` by identity, or it gets no stand-in."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, randoms, run_padded
from tests.trace.conftest import is_symbolic_trace

ITEMS = randoms((5,), (90,), (1,), (18,))
SIZES = {
    "ceil": lambda n: math.ceil(n / 2),
    "round, with ties to even": lambda n: round(0.3 * n) + round(n / 2),
    "trunc, where 0.7 * 90 is under 63": lambda n: math.trunc(0.7 * n),
    "towards zero": lambda n: math.trunc((n - 20) / 3) + math.trunc(5 - 0.1 * n) + 40,
    "NumPy's": lambda n: math.trunc(np.ceil(n / 3)) + math.floor(np.sqrt(n)) + math.trunc(n // 2.5),
    "rounded twice": lambda n: round(1.1 * math.floor(0.9 * n)) * math.trunc(n),
    "a power of two": lambda n: 2 ** math.ceil(math.log2(n)),
    "a root, also of a square": lambda n: math.ceil(n**0.5),
    "falling": lambda n: math.trunc(100 / n),
}
USES = {
    "slices": lambda x: (
        x[: math.ceil(len(x) / 2)].mean(),
        x[math.trunc(0.8 * len(x)) :],
        x[::-1][round(0.1 * len(x)) :],
    ),
    "an index": lambda x: jnp.sort(x)[math.trunc(0.95 * (len(x) - 1))],
    "top_k": lambda x: lax.top_k(x, math.ceil(0.15 * len(x))),
    "resize": lambda x: jax.image.resize(x, (round(1.3 * len(x)),), "linear"),
    "pad and reshape": lambda x: jnp.pad(x, (0, math.ceil(len(x) / 4) * 4 - len(x))).reshape(-1, 4).max(1),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_shape_is_python_s_at_every_length(name):
    size = SIZES[name]
    lengths = range(1, 131)
    traces = []

    def fn(x):
        ones = jnp.ones(size(len(x)), np.int32)
        traces.append(is_symbolic_trace())
        return ones, ones.sum()

    mapped = rs.map(fn, buckets=1, mesh=mesh_of(2), fallback="error")
    got = mapped([np.ones(n, np.float32) for n in lengths])
    assert [(len(ones), int(count)) for ones, count in jax.device_get(got)] == [(size(n),) * 2 for n in lengths]
    assert sum(traces) <= {"towards zero": 2, "falling": 4}.get(name, 1)


@pytest.mark.parametrize("name", USES)
def test_a_rounded_size_serves_as_any_other(name):
    with compiles() as seen:
        got = run_padded(USES[name], ITEMS, devices=2)
    assert len(seen) == 1
    assert_same(got, loop(USES[name], ITEMS))


def test_gradients_packed_rows_and_a_batch_under_jit():
    (w,) = randoms((4, 4))
    items = randoms((3, 4), (25, 4), (10, 4))
    fn = lambda w, x: jnp.tanh(x[: math.trunc(0.7 * len(x))] @ w).mean()
    want = jax.jit(jax.grad(lambda w: sum(fn(w, x) for x in items)))(w)
    mapped = rs.map(fn, in_axes=(None, 0), reduce="sum", buckets=1, mesh=mesh_of(2), fallback="error")
    assert_same(jax.jit(jax.grad(mapped))(w, rs.pack(items, buckets=1, mesh=mesh_of(2))), want)
    with packing():
        assert_same(rs.value_and_grad(fn, reduce="sum", mesh=mesh_of(3), fallback="error")(w, items)[1], want)


def test_a_batch_of_rounded_results_is_mapped_again():
    head = lambda x: x[: round(0.3 * len(x)) + 1]
    batch = rs.map(head, out="batch", buckets=1, mesh=mesh_of(2), fallback="error")(ITEMS)
    assert_same(rs.map(jnp.mean, out="numpy", fallback="error")(batch), [head(x).mean() for x in ITEMS])


def test_a_ratio_of_sizes_is_not_padded_for_a_divisor_of_one():
    fn = lambda x: jnp.ones((64, round(64 * x.shape[1] / x.shape[0]), 256)).cumsum(1)[0, -1, 0]
    items = randoms((600, 900), (700, 500), (640, 640))
    mapped = rs.map(fn, buckets=1, mesh=mesh_of(1), fallback="error")
    assert mapped.lower(items).compile().memory_analysis().temp_size_in_bytes < 2**27
    assert mapped(items) == [96, 46, 64]
