"""A test of a size's exact type is heard, even where no witness would show it."""

import functools
import itertools
import operator
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, padded_items, randoms
from tests.optional import require

ITEMS = randoms(*((n,) for n in (3, 4, 5, 6, 7, 9)))  # 4 is never a witness.
TWO = {"mesh": mesh_of(2), "buckets": 1}


def is_int(n):
    return type(n) is int


@jax.custom_vjp
def doubling(x):
    return x


doubling.defvjp(lambda x: (x, None), lambda _, g: (g * (1 + is_int(g.size)),))
kind_of, wrapped_kind_of = type, functools.partial(type)
flipped = jax.jit(lambda x: -x if is_int(x.size) and x.size == 4 else x)
USES = {
    "with a length": lambda x: -x if type(x.size) is int and x.size == 4 else x,
    "of a new size": lambda x: -x if type(x.size + 1) in (int, float) and x.size == 4 else x,
    "of a fraction": lambda x: -x if type(x.size / 2) is float and x.size == 4 else x,
    "in a generator": lambda x: -x if all(type(n) is int for n in x.shape) and x.size == 4 else x,
    "mapped": lambda x: -x if set(map(type, x.shape)) == {int} and x.size == 4 else x,
    "mapped over a tree": lambda x: -x if jax.tree.map(type, x.shape) == (int,) and x.size == 4 else x,
    "by a global's name": lambda x: -x if kind_of(x.size) is int and x.size == 4 else x,
    "by an argument's name": lambda x, kind=type: -x if kind(x.size) is int and x.size == 4 else x,
    "in a partial": lambda x: -x if wrapped_kind_of(x.size) is int and x.size == 4 else x,
    "by operator.call": lambda x: -x if operator.call(type, x.size) is int and x.size == 4 else x,
    "in a jitted helper": flipped,
    "for an option": lambda x: jnp.einsum(("ij->j", "ij->i")[is_int(x.size)], jnp.outer(x, x + 1)),
}


@pytest.mark.parametrize("name", USES)
def test_it_is_not_padded(name):
    for _ in range(2):  # JAX may have cached a part of the first trace.
        with pytest.raises(rs.RaggedError, match=r"exact type at .*test_exact_types\.py.*isinstance"):
            rs.map(USES[name], fallback="error", **TWO).plan(ITEMS)


def test_it_gives_the_loop_s_answer():
    wanted = loop(flipped, ITEMS)
    with pytest.warns(rs.FallbackWarning, match="exact type"):
        assert_same(rs.map(flipped, mesh=mesh_of(2))(ITEMS), wanted)


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(1) as running:
        running.submit(int).result()
        yield running


QUESTIONS = {
    "as a key": lambda pool, n: next(itertools.groupby([n], key=type))[0] is int and n == 4,
    "on another thread": lambda pool, n: pool.submit(lambda: is_int(n) and n == 4).result(),
    "as another thread's job": lambda pool, n: pool.submit(type, n).result() is int and n == 4,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_out_of_hearing_it_gives_the_loop_s_answer(name, pool):
    fn = lambda x: -x if QUESTIONS[name](pool, x.size) else x
    with pytest.warns(rs.FallbackWarning):
        assert_same(rs.map(fn, **TWO)(ITEMS), [-x if x.size == 4 else x for x in ITEMS])


def test_a_doubt_that_comes_to_nothing_costs_no_compile(pool):
    def fn(x):
        groups = sum(1 for _ in itertools.groupby([1, 2, 3.0], key=type))
        return x * pool.submit(int, groups).result()

    with compiles() as seen:
        assert_same(rs.map(fn, fallback="error", **TWO)(ITEMS), [2 * x for x in ITEMS])
    assert len(seen) == 1


def test_a_class_that_is_compiled_from_a_string_is_heard():
    made = {}
    exec("class Flip:\n def __call__(self, x): return -x if type(x.size) is int and x.size == 4 else x", made)
    with pytest.raises(rs.RaggedError, match="exact type"):
        rs.map(made["Flip"](), fallback="error", **TWO).plan(ITEMS)


def test_an_installed_library_is_heard_too():
    library = {"WHOLE": {int}}
    exec(compile("is_whole = lambda n: type(n) in WHOLE", "/site-packages/tables/kinds.py", "exec"), library)
    fn = lambda x: -x if library["is_whole"](x.size) and x.size == 4 else x
    with pytest.warns(rs.FallbackWarning, match="exact type inside tables"):
        assert_same(rs.map(fn, **TWO)(ITEMS), loop(fn, ITEMS))


@pytest.mark.parametrize(("number", "true"), [(lambda n: n / 2, True), (lambda n: np.float64(0.5) * n, np.True_)])
def test_a_comparison_gives_a_true_boolean(number, true):
    fn = lambda x: -x if (number(x.size) == 2) is true else x
    wanted = [-x if x.size == 4 else x for x in ITEMS]
    assert_same(rs.map(fn, fallback="error", **TWO)(ITEMS), wanted)


def test_a_rule_under_an_outer_grad_is_refused_each_time():
    loss = lambda w, x: doubling(w * x).sum()
    padded, exact = (rs.map(loss, in_axes=(None, 0), reduce="sum", padding=way) for way in ("auto", "none"))
    for _ in range(2):
        with pytest.raises(rs.RaggedError, match=r'exact type.*padding="none"'):
            jax.grad(padded)(1.0, ITEMS[:2])
    assert_same(jax.grad(exact)(1.0, ITEMS[:2]), 2 * (ITEMS[0].sum() + ITEMS[1].sum()))


def test_the_types_of_other_values_cost_nothing():
    def fn(x):
        assert type(x.shape) is tuple and type(x.ndim) is int and type(x).__name__ and isinstance(x.size, int)
        return x.dtype.type(2) * x

    with compiles() as seen:
        assert_same(rs.map(fn, fallback="error", **TWO)(ITEMS), [2 * x for x in ITEMS])
    assert len(seen) == 1


def test_a_library_may_look_up_the_type_of_each_value():
    divided = require("flax.nnx").vmap(lambda row, n: row / n, in_axes=(0, None))
    assert padded_items(rs.map(lambda x: divided(x, len(x)), fallback="error", **TWO).plan(ITEMS), ITEMS) >= 5


def test_a_debugger_keeps_its_events_and_nothing_stays_behind():
    events = []

    def asks(x):
        return x * is_int(x.size)

    def debugger(frame, event, _):
        if frame.f_code is is_int.__code__:
            events.append(event)
            return debugger

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with pytest.raises(rs.RaggedError, match="Python asks for a size's exact type"):
            rs.map(asks, fallback="error").plan(ITEMS)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert events[:3] == ["call", "line", "return"]
    assert sys.version_info < (3, 12) or "raggedshard" not in map(sys.monitoring.get_tool, range(6))
