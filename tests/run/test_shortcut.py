"""Small warm calls, which skip the planner."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._run.engine import Engine
from raggedshard._run.shortcut import Shortcut
from tests.helpers import assert_same, compiles, loop, mesh_of, packing

pytestmark = pytest.mark.cpu_profile
W = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


@contextlib.contextmanager
def plans():
    """Yields a mock that counts the calls that were planned."""
    with mock.patch.object(Engine, "choose_layout", autospec=True, side_effect=Engine.choose_layout) as spy:
        yield spy


def the_long_way():
    return mock.patch.object(Shortcut, "run", return_value=None)


def rows(rng):
    return rng.standard_normal((rng.integers(1, 9), 3)).astype(np.float32)


def record(rng):
    n = rng.integers(0, 4)
    return {"x": rng.standard_normal((3, n + 1)).T, "ids": rng.integers(9, size=n), "label": np.int32(rng.integers(9))}


CASES = {
    "scalars": (lambda x: jnp.tanh(x).mean(), rows),
    "ragged results": (lambda x: (x - x.mean(0), {"gram": x @ x.T, "n": x.shape[0], "name": "kept"}), rows),
    "pooled": (lambda x: jnp.tanh(x @ W).mean(0), rows),
    "branches": (lambda x: x[:2].sum(0) if x.shape[0] > 3 else x.max(), rows),
    "records, some empty, to convert": (lambda r: ((r["x"] @ W).sum(0) * r["label"], r["ids"].sum()), record),
}


@pytest.mark.parametrize("name, packed", [*((name, False) for name in CASES), ("pooled", True), ("branches", True)])
def test_it_gives_the_bits_of_a_planned_call(name, packed):
    (fn, draw), rng = CASES[name], np.random.default_rng(0)
    with packing() if packed else contextlib.nullcontext():
        mapped = rs.map(fn, mesh=mesh_of(3), buckets=4, fallback="error")
        mapped([draw(rng) for _ in range(64)])
        calls = [[draw(rng) for _ in range(rng.integers(1, 40))] for _ in range(12)]
        with compiles() as seen, plans() as planned:
            got = list(map(mapped, calls))
        assert not seen and not planned.called
        with the_long_way():
            assert_same(got, list(map(mapped, calls)), tolerance=0)
    assert_same(jax.tree.leaves(got[0])[:1], jax.tree.leaves(loop(fn, calls[0][:1]))[:1])
    assert not any(x.flags.writeable for x in jax.tree.leaves(got) if isinstance(x, np.ndarray))


def test_gradients_keys_and_several_arguments_follow_each_call():
    def loss(w, x, y, key):
        return (x @ w).sum() * y * jax.random.normal(key), x.sum(0)

    rng, step = np.random.default_rng(0), rs.value_and_grad(loss, has_aux=True, mesh=mesh_of(2), buckets=2)
    xs, ys = [rows(rng) for _ in range(40)], list(rng.standard_normal(40).astype(np.float32))
    step(W, xs, ys, rs.PerItem(jax.random.key(0)))
    args = 2 * W, xs[::-3], ys[::-3], rs.PerItem(jax.random.key(1))
    with plans() as planned:
        got = step(*args)
    with the_long_way():
        assert_same(got, step(*args), tolerance=0)
    assert not planned.called


def test_anything_new_is_planned_and_bad_input_is_named():
    mapped, known = rs.map(lambda x: x.sum(), mesh=mesh_of(2), buckets=1), [np.arange(3), np.arange(8)]
    mapped(known)
    for items in ([np.arange(5)], [np.arange(3.0)], [jnp.arange(3)], known * 60, [np.arange(3), 7]):
        with plans() as planned:
            assert list(map(float, mapped(items))) == [np.sum(x) for x in items]
        assert planned.called
    mapped(known)
    with pytest.raises(rs.RaggedError, match="Item 1 holds 4294967296"):
        mapped([known[0], np.array([0, 2**32, 0])])
    with pytest.raises(rs.RaggedError, match="Item 0 is a masked array"):
        mapped([np.ma.masked_array(known[0])])
