"""Bad input: the error names the item, the leaf and the fix."""

import functools
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, loop, randoms

ITEMS = randoms((4, 3), (6, 3), (5, 3))
JSON = '{"format": "raggedshard.Buckets", "version": %s, "buckets": %s}'
total = rs.map(jnp.sum)

BAD = {
    r"argument 0 has 3 items and argument 1 has 2, so item 2.*in_axes=None": lambda: rs.map(jnp.add)(ITEMS, ITEMS[:2]),
    r"Item 2 has shape \(5, 3\), which contradicts the pattern '2\*n, 3'": lambda: rs.pack(ITEMS, pattern="2*n, 3"),
    r"Item 1, leaf \[1\], has shape \(5,\).*Correct the item": lambda: rs.map(jnp.dot, pattern=("n", "n"))(
        randoms((3,), (4,)), randoms((3,), (5,))
    ),
    r"Item 0 has shape \(4, 3\), which contradicts the pattern 'n'": lambda: rs.pack(ITEMS, pattern="n"),
    r"Cannot read the pattern 'n,, 3'": lambda: rs.pack(ITEMS, pattern="n,, 3"),
    r"does not determine 'h'": lambda: rs.pack(ITEMS, pattern="h*w, 3"),
    r"Item 1, leaf \['x'\], has dtype object.*numeric": lambda: total([{"x": ITEMS[0]}, {"x": np.array([None])}]),
    r"Item 1, leaf \[1\], is a set.*hashable value": lambda: rs.pack([ITEMS[0], (ITEMS[1], {1})]),
    r"leaf .kwargs\['axes'\], is a set": lambda: total(ITEMS, axes={0}),
    r"Item 1 holds 4294967296, which would wrap.*x64": lambda: total([np.arange(3), np.array([1, 2**32])]),
    r"Item 1 holds -2147483649": lambda: total([1, -(2**31) - 1]),
    r"leaf .args\[1\], holds 4294967296": lambda: rs.map(jnp.add, in_axes=(0, None))(ITEMS, np.int64(2**32)),
    r"Item 0 \(tree\['a'\]\) has dtype <U1": lambda: rs.tree_map(jnp.sum, {"a": np.array(["x"])}),
    r"Item 0 is a masked array": lambda: total([np.ma.ones(2)]),
    r"data_axis is 'batch', but the mesh has the axes \('data',\)": lambda: rs.pack(ITEMS, data_axis="batch"),
    r"cost of item 1, of shape \(6, 3\), is -1": lambda: rs.map(abs, cost=lambda shape: 5 - shape[0])(ITEMS),
    r"cost of item 0, of shape \(3,\), is nan": lambda: rs.plan([3], devices=1, cost=lambda _: float("nan")),
    r"bucket JSON cannot be read.*to_json": lambda: rs.Buckets.from_json(rs.Buckets([3]).to_json()[:-3]),
    r"has version 2.*Upgrade": lambda: rs.Buckets.from_json(JSON % (2, [])),
    r'has no "format"': lambda: rs.Buckets.from_json("[[3]]"),
    r"Bucket 1 has the shape \[-2\]": lambda: rs.Buckets.from_json(JSON % (1, [[[3]], [[-2]]])),
    r"Bucket 0 in the JSON is 'x'": lambda: rs.Buckets.from_json(JSON % (1, '["x"]')),
    r"Bucket 0 in the JSON is \[\[None, 3\]\]": lambda: rs.Buckets.from_json(JSON % (1, "[[[null, 3]]]")),
    r"Bucket 0 in the JSON is \[\[\[2\], 3\]\]": lambda: rs.Buckets.from_json(JSON % (1, "[[[[2], 3]]]")),
    r"Bucket 0 has the shape .* no axis can exceed": lambda: rs.Buckets([(10**30,)]),
    r"Item 0 has the shape .* no axis can exceed": lambda: rs.plan([2**63], devices=1),
    r"capacity is 1,000,000,000,000, but a batch holds at most": lambda: rs.pack(ITEMS, capacity=10**12),
    r"Item 1 is nested too deeply": lambda: total([1.0, functools.reduce(lambda x, _: [x], range(2000), 1.0)]),
    r"pattern has an entry \['b'\], but the arrays of item 0": lambda: rs.pack([{"a": ITEMS[0]}], pattern={"b": "n"}),
    r"pattern must be a string": lambda: rs.pack(ITEMS, pattern=3),
    r"No bucket in .* suits item 0": lambda: rs.pack(ITEMS, buckets=rs.Buckets([8])),
    r"buckets must be an integer of at least 1": lambda: rs.map(abs, buckets=0),
    r"There are 3 items, but capacity is 2": lambda: rs.pack(ITEMS, capacity=2),
    r"Argument 0 is a dict.*rs.tree_map": lambda: total({"a": ITEMS[0]}),
    r"in_axes must be 0": lambda: rs.map(abs, in_axes=1),
    r"padding must be one of": lambda: rs.map(abs, padding="zeros"),
    r"excludes out=": lambda: rs.map(abs, reduce="sum", out="stack"),
    r"single random key": lambda: rs.map(jnp.add)(ITEMS, rs.PerItem(3)),
    r'Item 1 gives float32\[6, 3\] and item 0 gives float32\[4, 3\], but out="stack"': lambda: rs.map(abs, out="stack")(
        ITEMS
    ),
    r"Item 1.* gives float32\[6, 3\].*but reduce needs": lambda: rs.map(abs, reduce="sum")(ITEMS),
    r"must return \(total, weight\)": lambda: rs.map(jnp.sum, reduce="weighted")(ITEMS),
    r"Padded cannot be reduced": lambda: rs.map(lambda x: x, padding="manual", reduce="sum")(ITEMS),
    r"collective.*reduce=": lambda: rs.map(lambda x: jax.lax.psum(x, "data"))(ITEMS),
    r"changes a shared argument": lambda: rs.map(lambda x, seen: seen.append(x), in_axes=(0, None))(ITEMS, []),
    r"Inside a mapped function, only": lambda: rs.map(lambda x: rs.value_and_grad(jnp.vdot)(x, [x]))(ITEMS),
    r"beyond the 2,147,483,647": lambda: rs.pack([np.broadcast_to(np.int8(0), (2**31 + 1,))]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(rs.RaggedError, match=message):
        BAD[message]()


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'buckets'"):
        rs.map(abs, bucket=3)


def test_an_error_in_the_function_surfaces_as_itself_with_its_line():
    def broken(x):
        return {}["missing"]

    with pytest.raises(KeyError, match="missing") as caught:
        rs.map(broken)(ITEMS)
    assert traceback.extract_tb(caught.tb)[-1].line == 'return {}["missing"]'
    assert caught.value.__context__ is None


def test_what_jit_refuses_raises():
    with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
        rs.map(lambda x: x[x > 0])(ITEMS)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda x: x.reshape(x.shape[0] // 4, 4), (4, 12, 8), 6),
        (lambda x: x.reshape(-1, 4), (4, 12, 8), 6),
        (lambda x: x + jnp.arange(10.0)[: x.shape[0]], (4, 9, 10), 11),
        (lambda x: x * (6 // (x.shape[0] - 1)), (4, 9, 5), 1),
        (lambda x: x.max(), (4, 9, 1), 0),
        (lambda x: x[3:].max(), (4, 9, 5), 3),
        (lambda x: x[2:][0], (4, 9, 5), 2),
        (lambda x: jax.lax.top_k(x, 4), (4, 9, 5), 3),
    ],
)
def test_where_the_loop_raises_for_an_item_so_do_we(fn, good, bad):
    items = randoms(*((n,) for n in (*good, bad)))
    with pytest.raises(Exception) as expected:
        loop(fn, items)
    mapped = rs.map(fn, buckets=1, fallback="error")
    with pytest.raises(expected.type) as caught:
        mapped(items)
    assert f"item 3, of shape ({bad},)" in caught.value.__notes__[-1]
    assert_same(mapped(items[:3]), loop(fn, items[:3]))


def test_batch_norm_in_training_mode_says_what_to_do():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, axis_name="batch", mode="batch")
    with pytest.raises(rs.RaggedError, match="inference_mode"):
        rs.map(lambda x, norm, state: norm(x.T, state)[0], in_axes=(0, None))(ITEMS, norm, state)


def test_a_mapped_key_is_told_of_per_item():
    with pytest.raises(rs.RaggedError, match=r"one random key.*rs\.PerItem"):
        rs.map(lambda x, key: x)([np.ones(2)], jax.random.key(0))


def test_a_python_list_of_numbers_is_told_to_be_an_array():
    items = [{"tokens": [3, 1, 2]}, {"tokens": [4, 4]}]
    with pytest.raises(AttributeError, match=r"np\.asarray"):
        rs.map(lambda item: item["tokens"].sum())(items)
    with pytest.raises(rs.RaggedError, match=r"shapes\[0\] is \(3,\)\..*np\.asarray"):
        next(iter(rs.Loader(items, batch_size=2, shapes=[(3,), (2,)])))


def test_a_plan_says_why_items_run_at_exact_shapes():
    items = [np.ones(n) for n in (5, 9, 12)]
    plan = rs.map(lambda x: x + np.arange(len(x))).plan(items)
    assert "exact shapes for item 0 and 2 more: Python makes a plain number of a size" in str(plan)
    assert "exact shapes" not in str(rs.map(lambda x: x + jnp.arange(len(x))).plan(items))


def test_a_batch_that_is_packed_again_warns_at_the_callers_line_with_a_way_out():
    step = rs.jit(lambda batch: rs.map(jnp.sum, reduce="sum", padding="none")(batch))
    with pytest.warns(rs.FallbackWarning, match='give padding="none" to the Loader') as caught:
        step(rs.pack([np.ones(5), np.ones(9)]))
    assert caught[0].filename == __file__
    assert step(rs.pack([np.ones(5), np.ones(9)], padding="none")) == 14
