"""A `Ragged` or an array of rows that is on an accelerator stays there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, randoms
from tests.lower.emitters.test_resident import as_on_a_gpu, centre, no_host  # noqa: F401

pytestmark = pytest.mark.slow

(W,) = randoms((3, 64))
CUTS = [[0, 9, 9, 20, 23, 40], [0, 0, 17, 21, 30, 40], [0, 8, 12, 12, 27, 40]]


def pooled(item, label):
    return jnp.tanh(item["x"] @ W).sum(axis=0) * label + item["id"].sum() + item["y"].sum()


def padded(item, label):
    return jnp.sort(item["x"], axis=0)[::-1].cumsum(axis=0).sum(axis=0) * label + item["id"] @ item["y"]


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


@pytest.mark.parametrize("fn", [pooled, padded])
@pytest.mark.parametrize("devices", [1, 3])
def test_fresh_offsets_compile_nothing(fn, devices):
    x, y = randoms((40, 3), (40,))
    values = jax.device_put({"x": x, "y": y, "id": np.arange(40, dtype=np.int32)})
    labels = jnp.arange(5.0)
    mapped = rs.map(fn, out="stack", mesh=mesh_of(devices), buckets=rs.Buckets([[(24,), (24, 3), (24,)]]))
    for number, offsets in enumerate(CUTS):
        items = rs.Ragged(values, offsets)
        with no_host(), compiles() as seen:
            got = mapped(items, labels)
        assert not (number and seen)
        assert_same(got, np.stack(loop(fn, on_host(items), on_host(labels))))


@pytest.mark.parametrize("out", [None, "ragged"])
def test_ragged_results_follow_fresh_offsets(out):
    values = jnp.asarray(*randoms((40, 3)))
    mapped = rs.map(centre, out=out, mesh=mesh_of(2), buckets=rs.Buckets([(24, 3)]))
    mapped(rs.Ragged(values, CUTS[0]))
    items = rs.Ragged(values, CUTS[1])
    with compiles() as seen:
        got = mapped(items)
    assert not seen and all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(got))
    assert_same(list(on_host(got)), loop(centre, on_host(items)))
    if out:
        with no_host():
            assert_same(mapped(items), got, 0)


def test_an_array_of_rows_and_a_slice_of_a_ragged():
    rows = jnp.asarray(*randoms((7, 4, 3)))
    sliced = rs.Ragged(rows, [0, 2, 3, 7])[1:]
    mapped = rs.map(lambda x: (x**2).sum(), out="stack", mesh=mesh_of(2))
    with no_host():
        got = mapped(rows), mapped(sliced)
    squares = (np.asarray(rows) ** 2).sum(axis=(1, 2))
    assert_same(got, (squares, np.array([squares[2], squares[3:].sum()])))


def test_values_whose_shape_keeps_changing_soon_compile_nothing():
    mapped = rs.map(lambda x: x.sum(), out="stack", mesh=mesh_of(2), buckets=rs.Buckets([(32,)]))
    for total in range(16, 9, -1):
        items = rs.Ragged(jax.device_put(np.ones(total, np.float32)), [0, 3, total])
        with compiles() as seen:
            assert mapped(items).tolist() == [3, total - 3]
        assert total > 12 or not seen


@pytest.mark.parametrize("traced", [False, True])
def test_rows_whose_width_differs_from_call_to_call_are_padded_there(traced):
    mapped = rs.map(lambda x: jnp.sort(x, axis=1)[:, -1].sum(), out="stack", mesh=mesh_of(2))
    for width in (9, 4, 6):
        items = rs.Ragged(jnp.asarray(*randoms((40, width))), CUTS[0])
        with no_host():
            got = (jax.jit(mapped) if traced else mapped)(items)
        assert_same(got, np.array([x.max(axis=1).sum() for x in on_host(items)]))
