"""Whatever Python makes of a size, the mapping gives the loop's answer, and no symbol outlives its trace."""

import collections
import dataclasses
import decimal
import functools
import gc
import json
import operator
import pickle
import queue
import warnings
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, padded_items, randoms, run_padded

ITEMS = randoms((3,), (8,), (5,), (4,))
TWO = {"mesh": mesh_of(2), "buckets": 1}


def is_int(x):
    """Python tells nobody of this question, so only a witness shows it."""
    return not gc.is_tracked(x.shape[0])


def or_else(attempt, default):
    try:
        return attempt()
    except Exception:
        return default


def on_a_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def repeated(x):
    for _ in range(2 + is_int(x)):
        x = jnp.sin(x)
    return x


HEARD = {
    "a dict by text": lambda x: x * {"(5,)": 2.0}.get(str(x.shape), 1.0),
    "a format": lambda x: x * (f"{x.size:02d} {x.size / 2}" == "05 2.5"),
    "the text of a type": lambda x: x * ("[5]" in str(jax.typeof(x))),
    "a decimal": lambda x: x * (x.size == decimal.Decimal(5)),
    "equal types": lambda x: x * (jax.typeof(x) == jax.typeof(ITEMS[2])),
    "a worker thread": lambda x: x * on_a_thread(lambda n: 2 if n % 2 == 0 and n / 2 < 3 else 3, x.size),
    "a look-up on a worker thread": lambda x: x * on_a_thread({5: 2}.get, x.size, 1),
}
UNHEARD = {
    "a branch": lambda x: x + 1 if is_int(x) else x - 1,
    "a literal": lambda x: x * is_int(x),
    "a size or another": lambda x: x / (x.size if is_int(x) else 8),
    "a function": lambda x: (jnp.sin if is_int(x) else jnp.cos)(x),
    "a parameter": lambda x: jnp.outer(x, x + 1).sum(axis=int(is_int(x))),
    "an index": lambda x: x[int(is_int(x))],
    "a direction": lambda x: x[:: 1 if is_int(x) else -1],
    "a container": lambda x: (x,) if is_int(x) else [x],
    "the order of branches": lambda x: lax.cond(x[0] > 0, *(jnp.sin, jnp.cos)[:: 1 if is_int(x) else -1], x),
    "a shift": lambda x: jnp.roll(x, 1 + is_int(x)),
    "an operand": lambda x: x[1:] - (x[:-1], x[1:])[is_int(x)],
    "a result": lambda x: (jnp.sin(x), x)[is_int(x)],
    "a table": lambda x: x[0] * np.eye(9, k=int(is_int(x)), dtype=np.float32),
    "a count of steps": repeated,
    "a step's integer": lambda x: x + lax.scan(lambda c, _: (c, 1 - is_int(x)), x, length=2)[1].sum(),
    "a count of trips": lambda x: lax.fori_loop(0, 2 + is_int(x), lambda _, y: jnp.sin(y), x),
    "inside jit": jax.jit(lambda x: x * is_int(x)),
    "a branch's constant": lambda x: lax.cond(x[0] > 0, lambda: 1.0 * is_int(x), lambda: 2.0),
    "a gradient": jax.grad(lambda x: (x ** (2 + is_int(x))).sum()),
    "a static result": lambda x: (x, "plain" if is_int(x) else "not"),
    "a type and a length": lambda x: -x if is_int(x) and x.size == 5 else x,
    "the dtype of an array": lambda x: x * (np.asarray(x.size).dtype.kind == "i"),
    "a pickle": lambda x: x * (pickle.dumps(x.shape) == pickle.dumps((5,))),
    "JSON in a try block": lambda x: x * len(or_else(lambda: json.dumps(x.shape), "")),
    "rows in a try block": lambda x: or_else(lambda: sum(x), 0.0),
    # In these the default is right for every item here, so only a hook can tell.
    "a range in a try block": lambda x: x * or_else(lambda: 20 in range(x.size), False),
    "NumPy in a try block": lambda x: x * or_else(lambda: np.ones(x.size).size > 20, False),
    "an index in a try block": lambda x: x * or_else(lambda: operator.index(round(x.size / 2)) > 20, False),
}


@pytest.mark.parametrize("name", HEARD)
def test_what_a_hook_hears_runs_padded(name):
    assert_same(run_padded(HEARD[name], ITEMS, devices=2), loop(HEARD[name], ITEMS))


@pytest.mark.parametrize("name", UNHEARD)
def test_the_rest_is_not_padded(name):
    with pytest.raises(rs.RaggedError, match="cannot run padded"):
        rs.map(UNHEARD[name], fallback="error", **TWO).plan(ITEMS)


@pytest.mark.parametrize("name", ["a branch", "a range in a try block"])
def test_it_gives_the_loop_s_answer_and_names_the_line(name):
    fn = UNHEARD[name]
    with pytest.warns(rs.FallbackWarning, match=f"test_witness.py:{fn.__code__.co_firstlineno}"):
        assert_same(rs.map(fn, **TWO)(ITEMS[:2]), loop(fn, ITEMS[:2]))


def test_a_loss_has_a_witness():
    loss = lambda w, x: (w * x).sum() * (1 + is_int(x))
    with pytest.warns(rs.FallbackWarning, match="exact type"):
        _, slope = rs.value_and_grad(loss, reduce="sum", **TWO)(jnp.float32(1), ITEMS[:2])
    assert_same(slope, 2 * np.concatenate(ITEMS[:2]).sum())


def test_a_witness_that_is_not_implemented_does_not_agree():
    def fn(x):
        if is_int(x):
            raise NotImplementedError("not for plain sizes")
        return x

    with pytest.raises(NotImplementedError, match="not for plain sizes"):
        rs.map(fn).plan(ITEMS)


def test_lengths_that_are_only_logged_share_a_program():
    lines, shapes = [], []

    def fn(x):
        lines.append(f"{x.shape}")
        shapes.append(x.shape)
        return x.sum()

    mapped = rs.map(fn, fallback="error", **TWO)
    with compiles() as seen:
        assert_same(mapped(ITEMS), [x.sum() for x in ITEMS])
    assert len(seen) == 1 and padded_items(mapped.plan(ITEMS), ITEMS) >= 3
    assert set(lines) == {str(x.shape) for x in ITEMS} and repr(shapes) == repr([x.shape for x in ITEMS])


def test_numpy_s_integers_are_not_weakly_typed():
    items = [np.full(shape, 200, np.uint8) for shape in ((6, 10), (3, 4))]
    with pytest.warns(rs.FallbackWarning, match="NumPy's integers"):
        got = rs.map(lambda x: x[0, 0] * np.prod(x.shape), **TWO)(items)
    assert_same(got, [np.int32(12000), np.int32(2400)])
    mean = lambda x: x.astype(np.float32).sum() / np.prod(x.shape)
    assert run_padded(mean, items) == [200, 200]


def test_jax_s_other_ways_for_ragged_sizes_are_no_difference():
    def fn(x):
        columns = jax.vmap(lambda column: jnp.cumsum(column[1:]).sum() + column[::2].max(), in_axes=1)(x)
        return columns, x ** len(x), jnp.arange(len(x) - 1, -1, -1), jnp.roll(x, 3, 0)

    items = randoms((3, 2), (6, 2))
    assert_same(run_padded(fn, items), loop(fn, items))


def test_a_size_as_a_shift_or_an_index_is_no_difference():
    fn = jax.value_and_grad(lambda x: jnp.fft.fftshift(x) @ x * x[len(x) // 2] * x[len(x) - 1])
    assert_same(run_padded(fn, ITEMS[:2], devices=2), loop(fn, ITEMS[:2]))


def test_an_index_that_a_loop_saves_for_its_gradient_is_no_difference():
    @jax.grad
    def fn(x):
        return lax.fori_loop(0, 3, lambda i, c: c.at[i].set(jnp.tanh(c[i - 1])), jnp.stack([x, -x, x])).sum()

    items = randoms((3, 2), (6, 2))
    assert_same(run_padded(fn, items), loop(fn, items))


def test_an_item_that_fills_its_cache_is_no_difference():
    @jax.value_and_grad
    def fn(x):
        cache = jnp.ones((2, 6, 3)).at[1, : len(x), 1:].set(x)
        return jnp.sin(cache.at[:, len(x) :].set(0)).sum()

    items = randoms((6, 2), (3, 2))
    assert_same(rs.map(fn, fallback="error", mesh=mesh_of(2))(items), loop(fn, items))


def test_an_index_from_the_data_is_no_difference_under_x64():
    def fn(x):
        return x[:, x[0].argmax()]

    items = randoms((3, 2), (6, 2))
    with jax.enable_x64(True):
        assert_same(run_padded(fn, items), loop(fn, items))


@pytest.mark.parametrize("use", [lambda s: type(s) is str, lambda s: or_else(lambda: s == "b", False)])
def test_a_string_is_read_as_one(use):
    fn, items = lambda item: item[0].sum() * use(item[1]), list(zip(ITEMS, "abab"))
    assert_same(rs.map(fn, **TWO)(items), loop(fn, items))


class Counted(eqx.Module):
    total: jax.Array
    size: object = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class Note:
    shape: tuple


@pytest.mark.parametrize("keep", [lambda n: n, lambda n: Note((n / 2,)), lambda n: jax.ShapeDtypeStruct((n,), int)])
def test_a_size_in_a_static_field_is_a_number(keep):
    items = randoms((3,), (5,), (8,))
    with pytest.warns(rs.FallbackWarning, match="static part of the result"):
        got = rs.map(lambda x: Counted(x[0], keep(len(x))), **TWO)(items)
    assert repr([one.size for one in got]) == repr([keep(n) for n in (3, 5, 8)])


class Positions:
    def __init__(self, arange):
        self.n = 0
        self.arange = arange

    def __call__(self, x):
        self.n = max(self.n, x.shape[0])
        return x + self.arange(self.n, dtype=np.float32)[: x.shape[0]] / self.n


@pytest.mark.parametrize("arange", [jnp.arange, np.arange])
def test_an_object_that_keeps_a_size_ends_as_after_the_loop(arange):
    ours, theirs = Positions(arange), Positions(arange)
    mapped = rs.map(ours, **TWO)
    with warnings.catch_warnings(action="ignore", category=rs.FallbackWarning):
        assert_same(mapped(ITEMS), loop(theirs, ITEMS))
        assert type(ours.n) is int and ours.n == 8
        with compiles() as seen:
            mapped(ITEMS)
    assert not seen
    assert_same(jax.jit(ours)(ITEMS[2]), jax.jit(theirs)(ITEMS[2]))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, functools.partial])
def test_no_symbol_stays_behind_a_method_or_a_wrapper(wrap):
    owner = Positions(jnp.arange)
    rs.map(wrap(owner.__call__)).plan(ITEMS[:2])
    assert repr(owner.n) == "8"


LONGEST = 0


def test_no_symbol_stays_in_a_global_a_closure_or_a_container():
    last, by_shape, sizes = None, {}, set()

    def fn(x):
        global LONGEST
        nonlocal last
        LONGEST = max(LONGEST, len(x))
        last = Note(x.shape)
        by_shape[x.shape] = len(x) / 2
        sizes.add(len(x))
        return x

    rs.map(fn).plan(ITEMS[:2])
    assert repr((LONGEST, last, by_shape, sorted(sizes))) == repr((8, Note((8,)), {(3,): 1.5, (8,): 4.0}, [3, 8]))


def test_no_symbol_stays_in_a_queue():
    sizes = queue.Queue()
    sizes.put(1)
    rs.map(lambda x: sizes.put(x.shape) or x).plan(ITEMS[:2])
    assert repr(list(sizes.queue)) == "[1, (3,), (8,)]" and sizes.unfinished_tasks == 3


def test_ordered_containers_end_as_after_the_loop():
    recent, by_length = [1, 2], collections.OrderedDict()

    def fn(x):
        recent.insert(0, len(x))
        by_length[len(x)] = True
        return x

    rs.map(fn).plan(ITEMS[:2])
    assert repr((recent, list(by_length))) == repr(([8, 3, 1, 2], [3, 8]))
