"""Code that was written for integer sizes, in Python, in JAX and in other libraries, runs padded as it is."""

import collections
import copy
import dataclasses
import functools
import math
import numbers
import statistics
import sys
from math import sqrt

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import associative_scan

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, padded_items, randoms, roomy_bucket, run_padded
from tests.optional import require
from tests.trace.conftest import is_symbolic_trace

ITEMS = randoms((4,), (6,), (7,), (1,), (16,), (2,))
GRID, TAPS = jnp.linspace(-2, 2, 5), jnp.array([1.0, -2.0, 0.5])


class Series:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)


def length_or_one(x):
    try:
        return len(x)
    except Exception:
        return 1


def agreed_length(x):
    (length,) = lengths = set(leaf.shape[0] for leaf in (x, 2 * x))
    return x * length * isinstance(lengths, set) + (6 in lengths)


@dataclasses.dataclass(frozen=True)
class Key:
    length: int


def edited_set(x):
    lengths = {4, 6}
    lengths.add(x.shape[0])
    lengths.discard(x.shape[0] + 2)
    return x * len(lengths)


by_type = functools.singledispatch(lambda _: 1)
by_type.register(int, lambda _: 2)


def copied_set(x):
    lengths = set(x.shape)
    copy.copy(lengths).add(99)
    return x * len(lengths) + (type({1}) in (list, set))


def not_associative(a, b):
    return a[0] * b[0] / 2, jnp.tanh(a[1]) * b[0] + b[1]


CALLS = {
    "arange(len(x))": lambda x: jnp.arange(len(x)) / len(x),
    "len in a try block": lambda x: x * length_or_one(x),
    "len of a wrapper, and of the rest": lambda x: x * len(Series(x)) + len([1, 2]) + len(TAPS),
    "a remainder as an int": lambda x: x * [2, 3, 5][int(x.shape[0] % 3)] + len([0] * (x.shape[0] % 2)),
    "isinstance": lambda x: x + [isinstance(x.shape[0], int), isinstance(x.size / 2, float)].count(True),
    "an abstract type": lambda x: x + isinstance(len(x), numbers.Integral) + isinstance(len(x), float),
    "a set of equal sizes": agreed_length,
    "a set of a size and a number": lambda x: x * len(set([x.shape[0], 6])),
    "a counter": lambda x: x * collections.Counter([7, x.shape[0]])[7],
    "the standard library": lambda x: x * statistics.mode([3, x.shape[0], 6, 6, 3]) + (x.shape[0] == 4 + 0j),
    "a dict by shape": lambda x: x * {(4,): 2.0, (16,): 3.0}.get(x.shape, 1.0),
    "a dict by remainder": lambda x: x * {0: 2.0, 1: 3.0}[x.shape[0] % 2],
    "a set that is edited": edited_set,
    "a set of nested shapes": lambda x: x * len(set([(x.shape, 1), ((6,), 1)])),
    "a dict by dataclass": lambda x: x * {Key(4): 2.0}.get(Key(x.shape[0]), 1.0),
    "isscalar": lambda x: x + np.isscalar(x.shape[0]) + np.isscalar(x.size / 2) + by_type(x.shape[0]),
    "hasattr": lambda x: x + hasattr(x.size / 2, "shape") + 2 * hasattr(np.sqrt(x.size), "dtype"),
    "abs, round and bits": lambda x: x * abs(x.size - 5) + round(+x.size) + (x.size >> 1) + (x.size & 3) + ~x.size,
    "bit_length": lambda x: jnp.zeros(1 << (x.size - 1).bit_length()),
    "equal structs": lambda x: x + (jax.eval_shape(jnp.sin, x) == jax.eval_shape(jnp.sin, ITEMS[0])),
    "a dict by struct": lambda x: x * {jax.ShapeDtypeStruct((4,), int): 2}.get(jax.ShapeDtypeStruct(x.shape, int), 1),
    "a copy of a set, and its type": copied_set,
    "interp onto a fixed grid": lambda x: jnp.interp(GRID, jnp.sort(x), x),
    "searchsorted, with ties and unsorted": lambda x: (
        jnp.searchsorted(jnp.sort(x).round(), GRID, side="right"),
        jnp.searchsorted(x, GRID, method="scan_unrolled"),
    ),
    "convolve with three taps": lambda x: [jnp.convolve(jnp.tile(x, 3), TAPS, mode) for mode in ("full", "valid")],
    "stft": lambda x: jax.scipy.signal.stft(jnp.tile(x, 5), nperseg=5),
    "arange by fractions": lambda x: jnp.arange(0.5, x.shape[0] + 0.25, 0.75, dtype=np.float32),
    "diag_indices": lambda x: jnp.outer(x, x).at[jnp.diag_indices(len(x))].add(1.0),
    "array_split": lambda x: jnp.array_split(x, 3),
    "wrap-around padding": lambda x: jnp.pad(x, (3, 1), "wrap"),
    "permutation": lambda x: jax.random.permutation(jax.random.key(0), x),
    "math": lambda x: x / sqrt(len(x)) + math.log(len(x), 3) + math.pow(1.1, len(x)) + math.ceil(len(x)) + math.pi,
    "the next power of two": lambda x: jnp.zeros(2 ** int(math.ceil(math.log2(len(x))))),  # noqa: RUF046
    "weak types in splits": lambda x: [part * np.float16(2) for part in jnp.array_split(jnp.full(x.shape, 2.0), 2)],
    "squeeze": lambda x: jnp.squeeze(jnp.tile(x, 2)[:, None]),
    "a look-up by another name": lambda x, look_up={4: 2.0}.get: x * look_up(x.shape[0], 1.0),
    "the tangent of a reversed cumprod": lambda x: jax.jvp(functools.partial(lax.cumprod, reverse=True), [x], [x]),
    "the signs of a scan's zeros": lambda x: jnp.signbit(jax.jvp(lax.cumprod, [x * 0], [x])[0]),
    "the gradient of cummax": jax.grad(lambda x: jnp.sin(lax.cummax(x)).sum()),
    "the gradient of prod, with an infinity": jax.grad(lambda x: jnp.prod(x.at[0].mul(np.inf if len(x) < 3 else 1))),
}
AT_EXACT_SHAPES = {
    "weak types in scans": lambda x: associative_scan(jnp.add, jnp.full(x.shape, 2.0)) * np.float16(2),
    "the signs of a scan's zeros": lambda x: jnp.signbit(associative_scan(jnp.multiply, x * 0)),
    "associative_scan, pair by pair": lambda x: associative_scan(not_associative, (x, -x), reverse=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_call_runs_padded(name):
    assert_same(run_padded(CALLS[name], ITEMS, devices=2), loop(CALLS[name], ITEMS))
    assert "len" not in globals() and math is sys.modules["math"] and sqrt is math.sqrt


@pytest.mark.parametrize("name", AT_EXACT_SHAPES)
def test_call_falls_back_with_the_loop_s_answer(name):
    with pytest.warns(rs.FallbackWarning):
        assert_same(rs.map(AT_EXACT_SHAPES[name])(ITEMS[:4]), loop(AT_EXACT_SHAPES[name], ITEMS[:4]))


def test_a_size_as_a_static_argument_of_jit_takes_one_trace():
    scaled, traces = jax.jit(lambda x, n: x * n, static_argnums=1), []
    fn = lambda x: traces.append(is_symbolic_trace()) or scaled(x, x.shape[0])
    assert_same(run_padded(fn, ITEMS), [x * len(x) for x in ITEMS])
    assert sum(traces) == 1


def test_a_number_left_in_a_cache_does_not_break_later_calls():
    scaled = eqx.filter_jit(lambda x, factor: x * factor)

    def fn(x):
        return scaled(x.sum(), x.shape[0] / 2)

    assert_same(run_padded(fn, ITEMS[:2]), loop(fn, ITEMS[:2]))


def test_a_module_that_tests_for_sets_by_identity_keeps_the_builtin(tmp_path):
    (path := tmp_path / "user.py").write_text("fn = lambda x: len(set(x.shape)) * x + (type({1}) is " + "set)")
    exec(compile(path.read_text(), str(path), "exec"), space := {})
    assert_same(run_padded(space["fn"], ITEMS[:2]), loop(space["fn"], ITEMS[:2]))


@pytest.mark.slow
def test_derivatives_around_a_mapping_serve_lengths_that_grow():
    fn = lambda w, x: jnp.prod(1 + w * x / len(x)) + jnp.cumprod(w + x * 0).mean()
    slope = jax.grad(rs.map(fn, in_axes=(None, 0), reduce="sum", buckets=1, mesh=mesh_of(1), fallback="error"))
    for items in (ITEMS[:2], randoms((3,), (70,))):
        assert_same(slope(0.9, items), sum(loop(lambda x: jax.grad(fn)(0.9, x), items)))


@pytest.mark.cpu_profile
def test_lengths_that_find_the_same_in_a_set_share_a_program():
    items, fn = randoms(*((n,) for n in range(1, 50))), lambda x: -x.sum() if x.shape[0] in {3, 5, 40} else x.sum()
    mapped = rs.map(fn, buckets=2, fallback="error")
    with compiles() as seen:
        got = mapped(items)
    assert_same(got, [-x.sum() if len(x) in {3, 5, 40} else x.sum() for x in items])
    assert len(seen) == 1 and len(set(mapped.plan(items).padded_shapes)) <= 3


def test_lengths_that_differ_only_in_a_derivative_rule_share_no_program():
    def fn(x):
        scale, clipped = {4: 3.0}.get(x.shape[0], 1.0), jax.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, g: (scale * g,))
        return clipped(x).sum()

    items = [jnp.ones(6), jnp.ones(4)]
    assert_same(jax.grad(rs.map(fn, reduce="sum", fallback="error"))(items), [jnp.ones(6), jnp.full(4, 3.0)])


@pytest.mark.parametrize("use", [int, lambda n: n & (n - 1), lambda n: round(n / 3, 1), lambda n: 2**n >> 1])
def test_a_swallowed_error_falls_back(use):
    def fn(x):
        try:
            return x * use(x.shape[0])
        except Exception:
            return x

    with pytest.warns(rs.FallbackWarning, match="a size"):
        assert_same(rs.map(fn)(ITEMS[:2]), loop(fn, ITEMS[:2]))


def test_a_cause_in_a_library_is_named_and_the_user_is_not_told_to_rewrite_it():
    nn = require("flax.linen")
    with pytest.raises(rs.RaggedError, match=r"inside flax, at .*\.py:\d+ .*called from .*test_python_on") as caught:
        rs.map(lambda x: nn.avg_pool(x[:, None], (len(x) // 2 + 1,)), fallback="error").plan(ITEMS)
    assert "rewrite" not in str(caught.value).lower()


@pytest.mark.parametrize("both_ways", [False, True])
def test_linen_recurrent_layers_take_one_trace(both_ways):
    nn, items, traces = require("flax.linen"), randoms((4, 3), (6, 3), (7, 3), (1, 3)), []
    model = nn.Bidirectional(nn.RNN(nn.SimpleCell(2)), nn.RNN(nn.SimpleCell(2))) if both_ways else nn.RNN(nn.GRUCell(2))
    params = jax.jit(model.init)(jax.random.key(0), items[0])

    def fn(x):
        result = model.apply(params, x)
        traces.append(is_symbolic_trace())
        return result

    got = run_padded(fn, items)
    assert sum(traces) == 1
    assert_same(got, loop(fn, items))


@pytest.mark.slow
def test_diffrax_saves_at_each_item_s_own_times_with_gradients():
    diffrax = require("diffrax")
    times = [np.linspace(0.1, 1, n, dtype=np.float32) for n in (2, 3, 5, 8)]

    def loss(rate, ts):
        term, saveat = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.SaveAt(ts=ts)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, rate, saveat=saveat, max_steps=16).ys.sum()

    rate, options = jnp.float32(0.7), {"buckets": roomy_bucket(times), "mesh": mesh_of(2), "fallback": "error"}
    total = rs.map(loss, in_axes=(None, 0), reduce="sum", **options)
    assert padded_items(total.plan(rate, times), times) == 4
    ts = np.concatenate(times)
    exact = np.exp(-0.7 * ts).sum(), (-ts * np.exp(-0.7 * ts)).sum()
    assert_same(rs.value_and_grad(loss, reduce="sum", **options)(rate, times), exact)
    assert_same(jax.value_and_grad(total)(rate, times), exact)


def test_tinygp_likelihoods_with_gradients_take_one_compile():
    tinygp = require("tinygp")

    def likelihood(scale, x):
        return tinygp.GaussianProcess(tinygp.kernels.Matern32(scale), 3 * x, diag=0.3).log_probability(jnp.sin(x))

    scale, items = jnp.float32(0.8), ITEMS[:3]
    with compiles() as seen:
        got = rs.value_and_grad(likelihood, reduce="sum", buckets=roomy_bucket(items), fallback="error")(scale, items)
    assert len(seen) == 1
    assert_same(got, jax.jit(jax.value_and_grad(lambda scale: sum(likelihood(scale, x) for x in items)))(scale))


def test_code_with_new_globals_for_every_call_falls_back():
    with pytest.warns(rs.FallbackWarning, match="globals"):
        assert rs.map(lambda x: eval("len(x)", {"x": x}), buckets=1)([np.ones(2), np.ones(5)]) == [2, 5]
