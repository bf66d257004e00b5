"""Loops with bars return what `lax`'s do. `watching` checks that every bar only rises, fills up and closes."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tqdm.auto
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import bench.studies.progress
import raggedshard as rs
from raggedshard import progress
from raggedshard.progress._bars import Bars
from raggedshard.progress._meter import REPORTS
from tests.bars import ends, on_devices, watching
from tests.helpers import assert_same, compiles, mesh_of

X = np.arange(4, dtype=np.float32)


def step(carry, x):
    carry = jnp.sin(carry) + (1 if x is None else x)
    return carry, carry


def add(i, total):
    return total + jnp.sin(total + i)


def sharded(fn, mesh=None, spec=None, **options):
    spec = spec or P("data")
    return jax.jit(jax.shard_map(fn, mesh=mesh or mesh_of(4), in_specs=spec, out_specs=spec, **options))


@pytest.mark.parametrize(
    "wrap, body",
    [
        (sharded, step),
        (lambda fn: sharded(fn, check_vma=False), step),
        (sharded, jax.jit(step)),
        (jax.pmap, step),
    ],
    ids=["shard_map", "unchecked", "jitted body", "pmap"],
)
def test_ten_thousand_steps_on_four_devices(wrap, body):
    with watching() as bars:
        got = wrap(lambda x: progress.scan(body, x, length=10_000)[0])(X)
    assert ends(bars) == on_devices(*[10_000] * 4)
    assert all(REPORTS // 2 < len(set(bar.counts)) and len(bar.counts) <= REPORTS + 2 for bar in bars)
    assert_same(got, lax.scan(step, X, length=10_000)[0])


@pytest.mark.parametrize(
    "options, steps",
    [
        ({"xs": np.float32([7, -1, 7]), "reverse": True}, 3),
        ({"length": 103, "unroll": 2}, 103),
        ({"xs": X, "length": 4, "unroll": True}, 4),
        ({"xs": X[:0]}, 0),
    ],
)
def test_scan_takes_the_arguments_of_lax(options, steps):
    with watching() as bars:
        got = jax.jit(lambda: progress.scan(step, 0.0, desc="work", **options))()
    assert ends(bars) == [("work", steps)]
    assert_same(got, lax.scan(step, 0.0, **options))


def test_fori_loop_with_traced_bounds_starts_afresh_on_each_call():
    bounds = [(3, 120), (3, 120), (-2, -1), (5, 2)]
    ours, theirs = (
        jax.jit(lambda a, b, loop=loop: loop(a, b, add, 0.0)) for loop in (progress.fori_loop, lax.fori_loop)
    )
    with watching() as bars:
        for pair in bounds:
            assert_same(ours(*pair), theirs(*pair))
        assert_same(progress.fori_loop(-2, -1, add, 0.0, unroll=True), theirs(-2, -1))
    assert [bar.n for bar in bars] == [117, 117, 1, 0, 1]


def test_bounds_may_differ_between_devices():
    counts = np.int32([0, 1, 70, 333])
    with watching() as bars:
        got = sharded(lambda n: progress.fori_loop(0, n[0], lambda _, x: x + 2, n))(counts)
    assert ends(bars) == on_devices(*counts)
    assert got.tolist() == (3 * counts).tolist()


def test_gradients_show_the_forward_pass_once():
    def loss(loops, x):
        return loops.fori_loop(2, 9, add, loops.scan(step, x, X)[1].sum())

    with watching() as bars:
        got = jax.jit(jax.grad(lambda x: loss(progress, x)))(0.5)
    assert ends(bars) == [("", 4), ("", 7)]
    assert_same(got, jax.jit(jax.grad(lambda x: loss(lax, x)))(0.5))


def test_a_custom_derivative_may_scan_over_tangents():
    fn = jax.custom_jvp(lambda x: 8 * x)
    fn.defjvp(lambda x, dx: (fn(*x), progress.scan(lambda dx, _: (2 * dx, None), *dx, length=3)[0]))
    with watching():
        assert jax.jit(jax.grad(fn))(1.0) == 8


def test_lanes_of_vmap_share_a_bar_that_follows_the_longest():
    counts = np.int32([[3, 500], [0, 41]])
    with watching() as bars:
        got = jax.jit(jax.vmap(jax.vmap(lambda n: progress.fori_loop(0, n, lambda _, x: x + 1, 0))))(counts)
        jax.jit(jax.vmap(lambda x: progress.scan(step, x, length=9), axis_name="i"))(X)
    assert got.tolist() == counts.tolist()
    assert ends(bars) == [("", 9), ("", 500)] and len(bars[0].counts) <= REPORTS + 2


@pytest.mark.parametrize(
    "axis_name, manual, count", [(None, {"data", "model"}, 4), ("model", {"data", "model"}, 2), (None, {"data"}, 2)]
)
def test_axis_name_chooses_the_bars(axis_name, manual, count):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices()[:4])
    with watching() as bars:
        sharded(lambda x: progress.scan(step, x, length=5, axis_name=axis_name)[0], mesh, axis_names=manual)(X)
    assert ends(bars) == on_devices(*[5] * count)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["plain", "grad"])
def test_an_inner_loop_gets_a_passing_bar_each_time(transform):
    def inner(_, x):
        return progress.scan(step, x, length=5, desc="inner")[0]

    with watching() as bars:
        jax.jit(transform(lambda x: progress.fori_loop(0, 3, inner, x, desc="outer")))(1.0)
    assert sorted((bar.desc, bar.n, bar.leave) for bar in bars) == [("inner", 5, False)] * 3 + [("outer", 3, True)]


def test_an_eager_loop_writes_to_stderr_compiles_once_and_does_not_keep_its_body(capsys):
    body = lambda carry, x: step(carry, x)
    progress.scan(body, 0.0, X, desc="work")
    with compiles() as seen:
        progress.scan(body, 1.0, X, desc="work")
    jax.effects_barrier()
    out, err = capsys.readouterr()
    assert not seen and not out
    assert [line.rpartition("\r")[2][:10] for line in err.split("\n")] == ["work: 100%", "work: 100%", ""]
    alive = weakref.ref(body)
    del body
    gc.collect()
    assert alive() is None


def test_a_bound_method_may_be_the_body():
    class Counter:
        def step(self, total, x):
            return total + x, None

    counter = Counter()
    held = counter.step
    rs.progress.scan(held, 0.0, jnp.ones(2), desc="first")
    for width in (1, 2):
        total, _ = rs.progress.scan(counter.step, jnp.zeros(width), jnp.ones((3, width)), desc="second")
        assert total.tolist() == [3] * width


REPORTED = [(0, -1, 0, 9), (0, 0, 4, 9), (0, 4, 8, 9), (0, 8, 9, 9)]


def test_reports_may_come_in_any_order_and_calls_may_overlap():
    host = Bars(None, "step", numbered=False)
    with watching() as bars:
        for report in itertools.chain(*itertools.permutations(REPORTED)):
            host(report)
        for number in (0, 1, 0, 2, 1, 3, 2, 3):
            host(REPORTED[number])
    assert ends(bars) == [("", 9)] * 26


def test_a_call_after_an_interrupted_one_starts_afresh():
    host = Bars(None, "step", numbered=False)
    with watching() as bars:
        for report in REPORTED[:2] + REPORTED:
            host(report)
        interrupted = bars.pop(0)
    assert interrupted.n == 4 and interrupted.disable and ends(bars) == [("", 9)]


def test_bad_input(monkeypatch):
    monkeypatch.setattr(tqdm.auto, "tqdm", lambda **_: pytest.fail("A loop that cannot run opened a bar."))
    with pytest.raises(rs.RaggedError, match=r"No axis named 'dta'.*'data'"):
        sharded(lambda x: progress.scan(step, x, length=2, axis_name="dta")[0])(X)
    with pytest.raises(rs.RaggedError, match="desc must be a string"):
        progress.fori_loop(0, 2, add, 0.0, desc=3)
    with pytest.raises(rs.RaggedError, match="bounds must be scalars"):
        progress.fori_loop(0, X, add, 0.0)
    with pytest.raises(TypeError, match="callable"):
        progress.scan(None, 0.0, X)
    with pytest.raises(TypeError, match="must be a pair"):
        progress.scan(lambda carry, _: carry, 0.0, X)
    with pytest.raises(TypeError, match="carry"):
        progress.fori_loop(0, 2, lambda _, x: (x, x), 0.0)
    for options in ({}, {"xs": X, "length": 3}, {"xs": 1.0}):
        with pytest.raises((ValueError, IndexError)) as theirs:
            lax.scan(step, 0.0, **options)
        with pytest.raises(theirs.type) as ours:
            progress.scan(step, 0.0, **options)
        assert str(ours.value) == str(theirs.value)


def test_the_benchmark_times_a_scan_that_has_bars():
    with watching() as bars:
        line = bench.studies.progress.compare(steps=20, devices=2, repeats=1)
    assert "overhead" in line and set(ends(bars)) == set(on_devices(20, 20))
