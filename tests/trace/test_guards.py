"""Python that looks at sizes, fallbacks, and filler."""

import collections
import gc
import inspect
import re
import threading
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._core.leaves import Leaf
from raggedshard._trace import symbols, trace
from tests.helpers import (
    assert_same,
    compiles,
    loop,
    mesh_of,
    only_launch,
    padded_items,
    randoms,
    run_padded,
    unmaskable,
)
from tests.trace.conftest import is_symbolic_trace

ITEMS = randoms((4, 4), (5, 3), (6, 6), (3, 8), (1, 2), (8, 4))

BRANCHES = {
    "equal to a number": (lambda x: x.sum() if x.shape[0] % 2 == 0 else x.max(), 2),
    "not equal": (lambda x: x.sum() if x.shape[0] != 5 else x.max(), 2),
    "equal to a float": (lambda x: x.sum() if x.shape[0] == 5.0 else x.max(), 2),
    "truth": (lambda x: x.sum() if x.shape[0] % 2 else x.max(), 2),
    "equal sizes": (lambda x: x.sum() if x.shape[0] == x.shape[1] else x.max(), 2),
    "equal shapes": (lambda x: x.sum() if x.shape == (4, 4) else x.max(), 2),
    "undecidable": (lambda x: x.T if x.shape[0] > x.shape[1] else x, 2),
    "builtin min": (lambda x: x[: min(x.shape)], 2),
    "in a tuple": (lambda x: x.sum() if x.shape[0] in (1, 5) else x.max(), 3),
    "inside jit": (jax.jit(lambda x: x.sum() if x.shape[0] % 2 else x.max()), 2),
    "array_equal": (lambda x: jnp.array_equal(x * 0, x.T * 0), None),
    "a branch that needs its relation": (lambda x: x + x.T if x.shape[0] == x.shape[1] else x, None),
    "a branch that needs its factor": (lambda x: x if x.shape[0] % 2 else x.reshape(-1, 2, x.shape[1]), None),
    "linspace, of one point too": (lambda x: jnp.linspace(1, 2, x.shape[0]), 2),
    "a size as a parameter": (lambda x: jnp.rot90(jnp.eye(2, 3), x.shape[0]), 4),
    "compared with a fraction": (lambda x: x.sum() if x.shape[0] > 4.5 else x.max(), 2),
    "a root": (lambda x: x / x.shape[0] ** 0.5 + x.shape[1] ** -1, 1),
    "a half": (lambda x: jnp.arange(x.shape[0]) < x.shape[0] / 2, 1),
    "padded to a multiple": (lambda x: jnp.pad(x[:, 0], (0, -x.shape[0] % 4)).reshape(-1, 4), 1),
    "a write out of range": (lambda x: (x[0].at[5].set(9.0), x[-1, -2:].at[jnp.asarray(x.shape[0])].add(1)), 1),
    "compared with an array": (lambda x: x.shape[0] == jnp.arange(9), 1),
    "compared with NumPy": (lambda x: x.sum() * np.all(np.array(x.shape) % 2 == 0), None),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_guards_keep_padding_with_one_trace_per_outcome(name):
    (fn, outcomes), traces = BRANCHES[name], []
    assert_same(run_padded(lambda x: traces.append(is_symbolic_trace()) or fn(x), ITEMS), loop(fn, ITEMS))
    assert outcomes in (None, sum(traces))


def test_colour_channels_that_differ_between_items():
    (w,) = randoms((3,))
    items = randoms((4, 5, 3), (6, 2, 4), (3, 7, 3), (5, 5, 4), (7, 3, 1), (2, 4, 1))
    fn = lambda x: (x[..., :3] * w).mean()
    mapped = rs.map(fn, buckets=1, fallback="error")
    assert padded_items(mapped.plan(items), items) >= 3
    assert_same(mapped(items), loop(fn, items))


def test_a_bucket_may_be_larger_than_a_position_table():
    items, table = randoms((3,), (10,), (1,)), jnp.arange(10.0)
    fn = lambda x: x + table[: x.shape[0]]
    assert_same(run_padded(fn, items), loop(fn, items))


def test_rotary_embedding_grows_with_later_items():
    rope = eqx.nn.RotaryPositionalEmbedding(6)
    for lengths in ((3, 5), (40, 7, 33)):
        items = randoms(*((n, 6) for n in lengths))
        assert_same(run_padded(rope, items), loop(rope, items))


def test_axes_that_become_empty():
    fn = lambda x: (x[3:], x[3:].sum(), x[3:].T @ x[3:], jnp.concatenate([x[5:], x]), x[3:].ravel())
    assert_same(run_padded(fn, ITEMS), loop(fn, ITEMS))


def test_sizes_that_overflow_int32_run_at_exact_shapes():
    fn, items = (
        lambda x: x.sum() / jnp.float32(x.shape[0] ** 3),
        [np.ones(n, np.float32) * 1e6 for n in (5, 2001, 7)],
    )
    with pytest.warns(rs.FallbackWarning, match="item 1: a size computed from others overflows"):
        assert np.allclose(rs.map(fn, buckets=1)(items), loop(fn, items))


def test_jax_is_unchanged_outside_our_traces_and_on_other_threads():
    answers = []

    def ask():
        (n,) = jax.export.symbolic_shape("n")
        answers.append((n % 2 == 0, bool(n % 2)))

    def fn(x):
        ask()
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()
        return x

    rs.map(fn).plan(ITEMS)
    ask()
    assert len(answers) >= 3 and set(answers) == {(False, True)}


def line_of(fn):
    return f"test_guards.py:{inspect.getsourcelines(fn)[1]}"


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: jnp.linalg.svd(x).U, "singular vectors"),
        (lambda x: sum(row for row in x), "Python loops over a ragged axis.*jax.vmap"),
        (lambda x: x * max(range(x.shape[0])), "must be a plain integer"),
        (lambda x: x * np.ones(9)[: x.shape[1]], "indexes a list or a NumPy array.*with a JAX array"),
        (lambda x: x.astype(np.int8) * np.floor(x.shape[0] % 3), "NumPy rounds a size"),
        (lambda x: x * float(0.6 * x.shape[0]), "plain number of a size"),
        (lambda x: jax.lax.associative_scan(jnp.add, x), "associative_scan needs a plain length"),
        (lambda x: x * (3**x.size / 2**x.size), "is beyond the device's"),
        (lambda x: (np.linspace(0, 1, 11) * x.size).astype(int), "NumPy computes with a size and an array"),
        (lambda x: jax.lax.reduce(x, 1.0, jax.lax.add, (0,)), "no identity"),
        (lambda x: jax.pure_callback(np.sort, x, x), "primitive 'pure_callback'"),
    ],
)
def test_one_warning_names_the_cause_the_line_and_the_way_out(fn, cause):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_same(rs.map(fn)(ITEMS), loop(fn, ITEMS))
    (warning,) = caught
    assert warning.category is rs.FallbackWarning and warning.filename == __file__
    assert all(re.search(part, str(warning.message)) for part in (cause, line_of(fn), 'padding="none"'))
    assert not re.search(r"_DimExpr|b/\d|ymbolic", str(warning.message))
    with pytest.raises(rs.RaggedError, match=cause):
        rs.map(fn, fallback="error")(ITEMS)


def test_only_the_kinds_that_need_it_fall_back():
    fn = lambda x: unmaskable(x) if x.ndim == 1 else x.mean()
    items = [*randoms((3,), (5,)), *ITEMS]
    mapped = rs.map(fn, buckets=1)
    assert mapped.plan(items).padded_shapes == [(3,), (5,), *[(8, 8)] * 6]
    with pytest.warns(rs.FallbackWarning, match="item 0 and 1 more"):
        assert_same(mapped(items), loop(fn, items))


def test_too_many_outcomes_fall_back():
    def count_up(x):
        steps = 0
        while steps < x.shape[0]:
            steps += 1
        return x.sum() + steps

    items = randoms(*((n,) for n in range(1, 36)))
    with pytest.raises(rs.RaggedError, match="more than 32 different ways"):
        rs.map(count_up, fallback="error").plan(items)


def test_a_closure_made_anew_for_every_call_warns_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for scale in jnp.arange(6.0):
            rs.map(lambda x, scale=scale: x * scale, mesh=mesh_of(1))([1.0])
    assert len(caught) == 1 and "made anew for every call" in str(caught[0].message)


def test_filler_never_raises_hangs_or_fires_a_callback():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, x.sum())
        jax.lax.map(lambda value: jax.debug.callback(seen.append, value), x)
        x = eqx.error_if(x, ~(x > 0).all(), "filler")
        return jax.lax.while_loop(lambda total: ~(total > 100), lambda total: total * 2, x.sum())

    items = [np.ones(1 + n % 5, np.float32) for n in range(301)]
    mapped = rs.map(fn, buckets=rs.Buckets([7]), mesh=mesh_of(2), fallback="error")
    assert only_launch(mapped, items)[0].layout.cells[0].tile > 1
    assert mapped(items) == [{1: 128, 2: 128, 3: 192, 4: 128, 5: 160}[x.size] for x in items]
    jax.effects_barrier()
    assert sorted(map(float, seen)) == sorted([*(x.size for x in items), *np.concatenate(items)])


def test_other_generators_fall_back_rather_than_differ():
    key, fn = jax.random.key(0, impl="rbg"), lambda x: jax.random.bits(key, x.shape)
    with pytest.warns(rs.FallbackWarning, match="threefry"):
        assert_same(rs.map(fn)(ITEMS), loop(fn, ITEMS))


def test_a_generator_setting_made_inside_the_function_is_kept():
    def fn(x):
        with jax.threefry_partitionable(False):
            return jax.random.bits(jax.random.key(0), (5,)), x.sum()

    assert_same(run_padded(fn, ITEMS), loop(fn, ITEMS))


@pytest.mark.cpu_profile
def test_attention_is_balanced_by_the_square_of_the_length():
    attend = lambda x: jax.nn.softmax(x @ x.T) @ x
    items = [np.empty((n, 4), np.float32) for n in (400, 200, 200, 200, 200)]
    with compiles() as seen:
        devices = rs.map(attend, mesh=mesh_of(2)).plan(items).device_of
    assert devices.count(devices[0]) == 1 and not seen


def test_a_ragged_kernel_does_not_spread_a_nan():
    fn = lambda x, k: jax.lax.conv(x[None, None], k[None, None], (1,), "VALID")
    signals, kernels = [np.float32([1, 2, 3, 4, 5, 6, 7, np.nan]), np.ones(13, np.float32)], randoms((5,), (7,))
    signals[1][9] = np.inf
    expected = loop(fn, signals, kernels)
    assert all(np.isfinite(y[..., :3]).all() and not np.isfinite(y[..., 3]).any() for y in expected)
    assert_same(run_padded(lambda pair: fn(*pair), list(zip(signals, kernels))), expected)


@pytest.mark.parametrize("padding", ["auto", "none"])
def test_a_dropped_write_reads_nothing_of_the_next_item(padding):
    items, fn = randoms((1,), (2,), (3,), (3,), (6,)), lambda x, i: x.at[i].set(9.0)
    assert_same(rs.map(fn, padding=padding, buckets=1, mesh=mesh_of(1))(items, [5] * 5), loop(fn, items, np.full(5, 5)))


@pytest.mark.parametrize(("asks", "traces"), [(False, 1), (True, 3)])
def test_a_dropped_trace_hands_on_its_symbols_unless_python_asked_about_them(asks, traces, monkeypatch):
    gc.collect()
    monkeypatch.setattr(symbols, "_free", collections.defaultdict(list))
    seen = []

    @jax.jit
    def inner(x):
        seen.append(x.shape)
        return -x if asks and x.shape[0] % 2 else x

    for _ in range(3):
        leaf = Leaf((("sym", 0),), np.dtype(np.float32))
        assert len(trace.PendingTrace((5,), trace.NO_MESH).trace(lambda x: [inner(x)], [leaf], 0).origin.guards) == asks
        gc.collect()
    assert len(seen) == traces
