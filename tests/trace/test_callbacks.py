"""A callback runs after the trace, so it must hold no symbol."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import raggedshard as rs
from tests.helpers import assert_same, floats, mesh_of, randoms

ITEMS = randoms(3, 5, 8)
SCALAR = jax.ShapeDtypeStruct((), np.float32)


def closing_over_a_size(call, x):
    n = len(x)
    return call(lambda _: np.float32(n == 5), SCALAR, x.sum())


def closing_over_the_item(call, x):
    return call(lambda _: np.float32(x.shape == (5,)), SCALAR, x.sum())


def inside_a_branch(call, x):
    return jax.lax.cond(x[0] < 99, lambda: closing_over_a_size(call, x), x.sum)


@pytest.mark.parametrize("call", [jax.pure_callback, io_callback])
@pytest.mark.parametrize("fn", [closing_over_a_size, closing_over_the_item, inside_a_branch])
def test_it_sees_each_item_s_own_size(fn, call):
    with pytest.warns(rs.FallbackWarning, match=r"a callback closes over a size.*test_callbacks\.py"):
        assert_same(rs.map(lambda x: fn(call, x), mesh=mesh_of(2))(ITEMS), list(floats(0, 1, 0)))


def in_a_local_class(n):
    class Host:
        def __call__(self, _):
            return np.float32(n == 5)

    return Host()


HOLDERS = {
    "a default": lambda n: lambda _, *, n=n: np.float32(n == 5),
    "a partial": lambda n: functools.partial(lambda n, _: np.float32(n == 5), n),
    "beside much else": lambda n: lambda _, log=[0] * 10**5, held=[[[n]]]: np.float32(held[0][0][0] == 5),
    "a class": in_a_local_class,
    "NumPy's wrapper": lambda n: np.vectorize(lambda _: np.float32(n == 5)),
    "jit": lambda n: jax.jit(lambda _: np.float32(n == 5)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_size_is_found_in_any_holder(name):
    fn = lambda x: jax.pure_callback(HOLDERS[name](len(x)), SCALAR, x.sum())
    with pytest.warns(rs.FallbackWarning, match="closes over"):
        assert_same(rs.map(fn, mesh=mesh_of(2))(ITEMS), list(floats(0, 1, 0)))


def test_a_debug_callback_does_too():
    seen = []
    with pytest.warns(rs.FallbackWarning, match="closes over"):
        rs.map(lambda x: jax.debug.callback(lambda: seen.append(x.shape)), mesh=mesh_of(2))(ITEMS)
    jax.effects_barrier()
    assert sorted(seen) == [(3,), (5,), (8,)]


def test_a_size_that_is_an_operand_stays_padded():
    fn = lambda x: jax.pure_callback(lambda n: np.float32(n == 5), SCALAR, len(x))
    assert_same(rs.map(fn, fallback="error", mesh=mesh_of(2))(ITEMS), list(floats(0, 1, 0)))
