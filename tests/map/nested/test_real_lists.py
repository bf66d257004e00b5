"""Any other use of a list in an item still works, and lists whose elements share a shape need no further level."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of
from tests.map.nested.documents import documents, folded
from tests.optional import require

pytestmark = pytest.mark.slow

LISTS = [[np.arange(n, dtype=np.float32) for n in lengths] for lengths in [(2, 3), (4,), (1, 5)]]


def sums(xs):
    return rs.map(jnp.sum)(xs)


def swallowing(xs):
    try:
        return xs[0].sum()
    except:  # noqa: E722
        return jnp.float32(-1)


@pytest.mark.parametrize(
    "fn",
    [
        sums,
        swallowing,
        lambda xs: sum(x.sum() for x in xs) if type(xs) is list else jnp.float32(0),
        lambda xs: jax.jit(lambda xs: rs.map(jnp.mean, reduce="sum")(xs))(xs),
        lambda xs: jax.lax.cond(len(xs) > 1, lambda: rs.map(jnp.max, reduce="sum")(xs), lambda: jnp.float32(7)),
        lambda xs: jax.grad(lambda w: rs.map(lambda x: (w * x).sum() ** 2, reduce="sum")(xs))(2.0),
        lambda xs: rs.map(jnp.cumsum, out="ragged")(xs).values,
    ],
)
def test_other_uses_equal_the_loop(fn):
    assert_same(rs.map(fn, mesh=mesh_of(2))(LISTS), loop(fn, LISTS))


def test_an_inner_effect_happens_once_for_each_element():
    seen = []
    rs.map(lambda xs: (rs.map(lambda x: jax.debug.callback(seen.append, x.sum()))(xs), 0)[1])(LISTS)
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 3, 6, 10]


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit, rs.jit])
def test_a_python_loop_runs_over_a_batch(jit):
    def total(item):
        half = item["text"].sum().astype(jnp.float16) * item["scale"]
        return sum((image.mean() for image in item["images"]), jnp.float32(half.dtype == jnp.float16)) + half

    items = [item | {"scale": 0.5, "name": "a"} for item in documents(12, most=1)]
    items[0]["images"] = items[4]["images"] = items[8]["images"] = [np.ones((2, 2, 3)), np.ones((3, 1, 3))]
    mapped = jit(rs.map(total, out="stack"))
    for batch in rs.Loader(items, batch_size=4, capacity=4, mesh=mesh_of(2), buckets=2):
        want = [total(jax.tree.map(np.asarray, items[i]) | {"scale": 0.5}) for i in batch.indices]
        np.testing.assert_allclose(mapped(batch), want, rtol=1e-3)


def test_nested_items_come_back_out_of_a_batch():
    boxes = [[{"box": np.full(4, i, np.float32), "label": i}] * i for i in range(5)]
    items = [item | {"objects": objects} for item, objects in zip(documents(5), boxes)]
    batch = rs.pack(items)
    assert_same(rs.unpack(batch), jax.tree.map(jnp.asarray, items), 0)
    assert_same(rs.unpack(jax.jit(lambda batch: batch)(batch)), jax.tree.map(jnp.asarray, items), 0)


@pytest.mark.parametrize("make", [jnp.stack, jnp.asarray, lambda rows: jnp.stack(rows, axis=-1)])
def test_a_stack_needs_no_trace_for_each_length(make):
    runs = []

    def spread(rows):
        runs.append(None)
        return make(rows) / len(rows)

    items = [[np.full(3, i, np.float32) for i in range(n)] for n in range(1, 41)]
    with folded():
        got = rs.map(spread, fallback="error")(items)
    assert len(runs) < 12
    assert_same(got[::13], loop(spread, items[::13]))


def test_stacked_python_numbers_keep_their_types():
    items = [[1.5, 2.5], [3.5]]
    for fn in (jnp.stack, jnp.asarray):
        scaled = lambda xs, fn=fn: fn(xs) * jnp.ones((), jnp.float16)
        assert_same(rs.map(scaled)(items), [jax.jit(scaled)(xs) for xs in items])


def test_a_hugging_face_list_of_dicts_compiles_once():
    datasets = require("datasets")
    counts = np.random.default_rng(0).integers(1, 9, 48)
    rows = [[{"box": [1.0, 2.0, 3.0, float(i)], "label": i} for i in range(count)] for count in counts]
    source = datasets.Dataset.from_dict({"objects": rows})
    area = rs.map(lambda entry: jnp.asarray(entry["box"]).prod() + entry["label"], reduce="sum")
    step = jax.jit(rs.map(lambda row: area(row["objects"]), reduce="sum"))
    with folded(), compiles() as count:
        totals = [step(batch) for batch in rs.Loader(source, batch_size=8)]
    assert len(count) == 1
    assert np.sum(totals) == sum(7 * i for count in counts for i in range(count))


def test_a_bad_element_is_named_with_its_item():
    with pytest.raises(rs.RaggedError, match=r"Item 1, leaf \[1\], has dtype"):
        rs.map(lambda xs: rs.map(jnp.sum, reduce="sum")(xs))([[np.ones(2)], [np.ones(3), np.array(["a"])]])


def test_elements_of_other_dtypes_and_ranks_equal_the_loop():
    def total(xs):
        return rs.map(lambda x: x.sum().astype(jnp.float32) * x.ndim, reduce="sum")(xs)

    items = [[np.ones(2, np.int32), np.ones((2, 3), np.float32)], [np.ones(5, np.float32)]]
    assert rs.map(total)(items) == [14, 5]


def test_lists_that_are_nested_very_deeply_still_run():
    def total(tree):
        return rs.map(total, reduce="sum")(tree) if isinstance(tree, list) else tree.sum()

    def tree(depth, width):
        return [tree(depth - 1, 1 + (width + i) % 2) for i in range(width)] if depth else np.ones(width + 1)

    items = [tree(4, 1), tree(4, 2)]
    assert rs.map(total, buckets=1)(items) == [sum(map(np.sum, jax.tree.leaves(item))) for item in items]
