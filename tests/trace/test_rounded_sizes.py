"""A size that Python rounds is a size again. This module must not test `int` by identity, or it gets no stand-in."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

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
    "int, where 0.7 * 90 is under 63": lambda n: int(0.7 * n),
    "towards zero": lambda n: int((n - 20) / 3) + math.trunc(5 - 0.1 * n) + 40,
    "NumPy's": lambda n: int(np.ceil(n / 3)) + math.floor(np.sqrt(n)) + int(n // 2.5),
    "rounded twice": lambda n: round(1.1 * math.floor(0.9 * n)) * int(n),
    "a power of two": lambda n: 2 ** math.ceil(math.log2(n)),
    "a root, also of a square": lambda n: math.ceil(n**0.5),
    "falling": lambda n: int(100 / n),
}
USES = {
    "slices": lambda x: (x[: math.ceil(len(x) / 2)].mean(), x[int(0.8 * len(x)) :], x[::-1][round(0.1 * len(x)) :]),
    "an index": lambda x: jnp.sort(x)[int(0.95 * (len(x) - 1))],
    "top_k": lambda x: lax.top_k(x, math.ceil(0.15 * len(x))),
    "resize": lambda x: jax.image.resize(x, (round(1.3 * len(x)),), "linear"),
    "pad and reshape": lambda x: jnp.pad(x, (0, math.ceil(len(x) / 4) * 4 - len(x))).reshape(-1, 4).max(1),
    "int as a class": lambda x: x[: int(0.6 * len(x))].astype(int) * isinstance(len(x), int | str) + int("11", base=2),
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
    assert "int" not in globals()


def test_gradients_packed_rows_and_a_batch_under_jit():
    (w,) = randoms((4, 4))
    items = randoms((3, 4), (25, 4), (10, 4))
    fn = lambda w, x: jnp.tanh(x[: int(0.7 * len(x))] @ w).mean()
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


def test_another_thread_s_int_acts_as_the_builtin():
    def bystander():
        class Count(int):
            pass

        arrays = np.zeros(1, int), np.ones(1).astype(int), jnp.ones(1, int), jnp.ones(1).astype(int)
        kinds = np.issubdtype(np.int64, int), jnp.issubdtype(np.int64, int), jnp.result_type(int), np.iinfo(int).max
        numbers = int(2.5), int.from_bytes(b"a"), Count(3), isinstance(True, int), isinstance(1.0, int)
        return repr((arrays, kinds, numbers, int, pickle.loads(pickle.dumps(int)), {int: 1}[(0).__class__]))

    def fn(x):
        head = x[: int(0.6 * len(x))]
        with ThreadPoolExecutor(1) as pool:
            looks.append(pool.submit(bystander).result())
        return head

    looks = []
    rs.map(fn, buckets=1, fallback="error").plan(ITEMS)
    assert set(looks) == {bystander()}


def test_int_is_left_alone_in_a_module_that_could_tell():
    source = "fn = lambda x: x[: int(0.6 * len(x))] * scale(3)\nscale = lambda k: k if type(k) is int else 0"
    exec(compile(source, "user.py", "exec"), space := {})
    with pytest.warns(rs.FallbackWarning, match="math.trunc for int"):
        assert_same(rs.map(space["fn"], buckets=1)(ITEMS[:2]), loop(space["fn"], ITEMS[:2]))
