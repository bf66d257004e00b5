"""Collectives across items, and results that all items share."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, mesh_of, packing, randoms, roomy_bucket

ROWS = randoms((3, 2), (7, 2), (1, 2), (5, 2), (4, 2))
(W,) = randoms((2, 2), seed=1)


def moments(x):
    count = lax.psum(x.shape[0], "b")
    mean = lax.psum(x.sum(axis=0), "b") / count
    return mean, lax.psum(((x - mean) ** 2).sum(axis=0), "b") / count


def normalised(w, x):
    mean, variance = moments(x := x @ w)
    return jnp.tanh((x - mean) / jnp.sqrt(variance + 0.1)), mean


def loss(w, x):
    y, mean = normalised(w, x)
    return (y[:, 0] * y[:, 1]).sum(), mean


def joined(w, rows):
    """All rows as one item, which is what sums and counts stand for."""
    return jax.tree.map(lambda x: x[0], jax.vmap(loss, (None, 0), axis_name="b")(w, jnp.concatenate(rows)[None]))


def test_sums_and_counts_weigh_rows_and_means_weigh_items():
    fn = lambda x: (*moments(x), lax.pmean(x.mean(), "b"))
    got = rs.map(fn, axis_name="b", out_axes=None)([floats(1, 3), floats(5, 7, 9, 11)])
    assert_same(got, tuple(floats(6, 35 / 3, 5)))


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_mixed_sizes_have_the_statistics_and_gradients_of_the_joined_data(devices):
    options = {"buckets": roomy_bucket(ROWS), "mesh": mesh_of(devices), "fallback": "error"}
    step = rs.value_and_grad(loss, reduce="sum", has_aux=True, axis_name="b", out_axes=None, **options)
    with packing() if devices == 3 else contextlib.nullcontext():
        assert_same(step(W, ROWS), jax.value_and_grad(joined, has_aux=True)(W, ROWS), 1e-4)


def every_collective(w, x):
    y = (x @ w).astype(jnp.bfloat16)
    own = lax.axis_index("b"), jax.vmap(lambda row: lax.psum(row, ("b", "rows")), axis_name="rows")(x)
    extremes = lax.pmax(x.max(axis=0), "b"), lax.pmin(x.argmin(), "b")
    counts = jnp.asarray(lax.axis_size("b")), lax.psum(x[0, 0] > 0, "b"), lax.psum(0.5, "b") * y[0, 0] * 0
    layers = lax.scan(lambda x, scale: (x - scale * lax.pmean(x.mean(), "b"), None), x, floats(1, 2))[0]
    chosen = lax.cond(w[0, 0] > 0, lambda: lax.pmean(x.sum(), "b"), lambda: x.max() - lax.pmax(x.max(), "b"))
    return own, extremes, counts, jax.checkpoint(lambda x: x * lax.psum(x.sum(), "b"))(layers), chosen


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_items_of_one_size_equal_vmap(devices):
    items = np.stack(randoms(*[(4, 2)] * 5))
    mapped = rs.map(every_collective, in_axes=(None, 0), axis_name="b", out="stack", mesh=mesh_of(devices))
    for w in (W, -W):
        assert_same(mapped(w, items), jax.vmap(every_collective, (None, 0), axis_name="b")(w, items))


def test_grad_around_a_mapping_reaches_the_weights_and_the_items():
    fn = lambda w, x: loss(w, x)[0] + lax.pmax(x.max(), "b") / lax.axis_size("b")
    mapped = rs.map(fn, in_axes=(None, 0), reduce="sum", axis_name="b", buckets=1, mesh=mesh_of(3))
    whole = lambda w, rows: joined(w, rows)[0] + jnp.concatenate(rows).max()
    rows = list(map(jnp.asarray, ROWS))
    assert_same(jax.grad(mapped, (0, 1))(W, rows), jax.grad(whole, (0, 1))(W, rows), 1e-4)


def test_a_short_last_batch_takes_no_other_compile():
    grad = rs.value_and_grad(loss, reduce="sum", has_aux=True, axis_name="b", out_axes=None)
    step, loader = jax.jit(grad), rs.Loader(ROWS, batch_size=3, shapes=ROWS, buckets=1, mesh=mesh_of(3))
    with compiles() as seen:
        got = [step(W, batch) for batch in loader]
    assert len(seen) == 1
    assert_same(got, [jax.value_and_grad(joined, has_aux=True)(W, rows) for rows in (ROWS[:3], ROWS[3:])], 1e-4)


@pytest.mark.parametrize("padding", ["auto", "none"])
def test_items_meet_across_kinds_branches_and_max_bytes(padding):
    items = [np.arange(3), floats(1, 2), floats(4, 5, 6), np.ones((2, 5), np.float32), floats()]
    fn = lambda x: (-x if x.size % 2 else x) + lax.psum(x.sum() * 1.0, "b") / lax.psum(x.size, "b")
    got = rs.map(fn, axis_name="b", padding=padding, max_bytes=8, mesh=mesh_of(2))(items)
    assert_same(got, [jnp.asarray(-x if x.size % 2 else x) + jnp.float32(31 / 18) for x in items])


def test_out_axes_is_a_prefix_whatever_the_form_of_the_results():
    key = jax.random.key(0)
    fn = lambda x: {"sum": x.sum(), "shared": (jax.random.split(key), W > 0, "text"), "size": x.size}
    axes, shared = {"sum": 0, "shared": None, "size": 0}, (jax.random.split(key), W > 0, "text")
    sums, sizes = [x.sum() for x in ROWS], [np.int32(x.size) for x in ROWS]
    assert_same(rs.map(fn, out_axes=axes)(ROWS), {"sum": sums, "shared": shared, "size": sizes})
    total = {"sum": np.sum(sums), "shared": shared, "size": np.int32(40)}
    assert_same(rs.map(fn, out_axes=axes, reduce="sum")(ROWS), total)
    tree, top = rs.tree_map(
        lambda x: (x / (top := lax.pmax(x.max(), "b")), top),
        {"a": floats(1, 2), "b": floats(4), "name": "x"},
        axis_name="b",
        out_axes=(0, None),
    )
    assert_same((tree, top), ({"a": floats(0.25, 0.5), "b": floats(1), "name": "x"}, np.float32(4)))


def test_effects_happen_once_between_collectives():
    seen = []

    def fn(x):
        centred = x.sum() - lax.pmean(x.sum(), "b")
        jax.debug.callback(seen.append, centred)
        return lax.psum(centred**2, "b") + centred

    rs.map(fn, axis_name="b", mesh=mesh_of(2))([floats(1), floats(2, 3)])
    jax.effects_barrier()
    assert sorted(seen) == [-2, 2]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: lax.psum(x, "b").sum(), r"Item 0 comes to a psum of float32\[3, 2\]"),
        (lambda x: lax.psum(1.0, "b") if len(x) > 3 else 1.0, "Item 0 comes to its end, where item 1 comes to a psum"),
        (lambda x: lax.cond(x.sum() > 0, lambda: lax.psum(1.0, "b"), lambda: 1.0), "lies in a cond that may differ"),
        (lambda x: lax.while_loop(lambda s: s < 1, lambda s: lax.psum(s, "b"), x.sum()), "lies in a while"),
        (lambda x: lax.psum(x.sum(), "c"), "nothing binds.*axis_name is 'b'"),
        (lambda x: lax.ppermute(x.sum(), "b", [(0, 1)]), "ppermute.* is not supported"),
        (lambda x: lax.all_gather(x, "b").sum(), r"Item 0 comes to an all_gather of float32\[3, 2\]"),
        (lambda x: lax.all_gather(x[0], "b", axis_index_groups=[[0], [1]]).sum(), "must be over all items"),
        (lambda x: lax.psum(x.sum(), "b") + x[0, 0], "same for all items, but what is computed"),
        (lambda x: lax.psum(x.sum(), "b") / x.size, "same for all items, but what is computed"),
    ],
)
def test_bad_input_names_the_line(fn, message):
    with pytest.raises(rs.RaggedError, match=message) as caught:
        rs.map(fn, axis_name="b", out_axes=None)(ROWS[:2])
    assert f"test_across.py:{fn.__code__.co_firstlineno} " in str(caught.value)


def test_a_shared_result_that_differs_between_exact_shapes_is_refused():
    with pytest.raises(rs.RaggedError, match="Items 0 and 1 compute in different ways"):
        rs.map(lambda x: x.size, out_axes=None, padding="none")(ROWS)


def test_a_custom_derivative_around_a_collective_is_not_dropped():
    total = jax.custom_vjp(lambda x: lax.psum(x, "b"))
    total.defvjp(lambda x: (total(x), None), lambda _, g: (7 * g,))
    fn = lambda w, x: total(w * x.sum())
    assert rs.value_and_grad(fn, reduce="sum", axis_name="b")(floats(1)[0], [floats(1), floats(2, 3)])[1] == 42
    with pytest.raises(rs.RaggedError, match=r"Use rs\.value_and_grad"):
        jax.grad(rs.map(fn, in_axes=(None, 0), reduce="sum", axis_name="b"))(1.0, [floats(1), floats(2, 3)])


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_equinox_batch_norm_equals_vmap_and_weighs_items_equally(devices):
    def fn(model, x, state):
        y, state = model(x, state)
        return jnp.sin(y).mean(), state

    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "b", momentum=0.5, mode="batch")
    options = {"axis_name": "b", "out_axes": None, "buckets": rs.Buckets([(2, 13)]), "mesh": mesh_of(devices)}
    step = rs.value_and_grad(fn, in_axes=(None, 0, None), has_aux=True, **options)

    def by_vmap(model, items):
        losses, after = jax.vmap(fn, (None, 0, None), (0, None), axis_name="b")(model, items, state)
        return losses.mean(), after

    items = np.stack(randoms(*[(2, 4)] * 3))
    assert_same(
        step(model, items, state), eqx.filter_jit(eqx.filter_value_and_grad(by_vmap, has_aux=True))(model, items)
    )
    mixed = [items[0], np.tile(items[1], 3), items[2]]
    assert_same(step(model, mixed, state), step(model, items, state))


def test_branches_that_differentiate_other_collectives_are_refused():
    def uses_one(w, x):
        a, b = lax.psum(w * x.sum(), "b"), lax.psum(w * w * x.max(), "b")
        return 2 * a if len(x) > 2 else 3 * b

    def moves_one(w, x):
        u, v = (w, 1) if len(x) > 2 else (1, w)
        return lax.psum(u * x.sum(), "b") * lax.psum(v * x.max(), "b")

    def uses_alike(w, x):
        a = lax.psum(w * x.sum(), "b")
        return w * a if len(x) > 2 else 3 * a

    grad = lambda fn: rs.value_and_grad(fn, reduce="sum", axis_name="b")(floats(2)[0], [floats(1, 2), floats(3, 4, 5)])
    for fn, message in ((uses_one, "loss has no derivative"), (moves_one, "nothing that has a gradient")):
        with pytest.raises(rs.RaggedError, match=message):
            grad(fn)
    assert grad(uses_alike) == (150, 105)


def test_a_branch_that_is_not_taken_leaves_no_nan_in_the_gradient():
    def fn(w, x):
        return lax.cond(w > 0, lambda: lax.psum(jnp.sqrt(w * x).sum(), "b"), lambda: w * lax.psum(x.sum(), "b"))

    mapped = rs.map(fn, in_axes=(None, 0), reduce="mean", axis_name="b", buckets=1, mesh=mesh_of(2))
    assert_same([jax.grad(mapped)(w, [floats(1), floats(4, 9)]) for w in floats(-1, 1)], list(floats(14, 3)))


def test_an_empty_extreme_and_a_scan_of_no_steps_equal_vmap():
    def fn(x):
        layers = lax.scan(lambda x, scale: (x - scale * lax.pmean(x.mean(), "b"), x.sum()), x, floats())
        return layers, lax.pmax(x[0, :0], "b")

    items = np.stack(randoms(*[(4, 2)] * 3))
    assert_same(rs.map(fn, axis_name="b", out="stack")(items), jax.vmap(fn, axis_name="b")(items))


@pytest.mark.parametrize("name", ["b", "data"])
def test_a_collective_in_a_backward_rule_alone(name):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (lax.pmean(g, name),))
    fn, items = lambda w, x: same(w * x.sum()) * x.sum(), [floats(1), floats(2, 3)]
    options = {"in_axes": (None, 0), "reduce": "sum", "axis_name": name, "mesh": mesh_of(2)}
    assert rs.value_and_grad(fn, **options)(floats(1)[0], items)[1] == 18
    with pytest.raises(rs.RaggedError, match=r"test_across\.py.*Use rs\.value_and_grad"):
        jax.grad(rs.map(fn, **options))(1.0, items)


def test_a_name_error_of_a_backward_rule_is_not_taken_for_a_collective():
    def backward(_, g):
        raise NameError("unbound axis name, says the rule itself")

    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), backward)
    total = rs.map(lambda w, x: same(w * x.sum()), in_axes=(None, 0), reduce="sum", mesh=mesh_of(2))
    with pytest.raises(NameError, match="says the rule itself"):
        jax.grad(total)(1.0, [floats(1), floats(2, 3)])


def test_collectives_that_differ_only_in_what_they_wait_for_are_told_apart():
    def fn(x):
        total = lax.psum(x.sum(), "b")
        return lax.psum(total if len(x) > 3 else x.max(), "b")

    with pytest.raises(rs.RaggedError, match=r"where item 1 comes to a psum .* that waits for 1 more"):
        rs.map(fn, axis_name="b")(ROWS[:2])


def test_branches_that_share_different_collectives_are_refused():
    fn = lambda x: (lax.psum(x.sum(), "b"), lax.psum(x.max(), "b"))[len(x) % 2]
    with pytest.raises(rs.RaggedError, match="compute in different ways"):
        rs.map(fn, axis_name="b", out_axes=None)([floats(1), floats(2, 3)])


@pytest.mark.parametrize("total", [lambda x: lax.psum(x, "b"), lambda x: lax.all_gather(x, "b").sum()])
def test_an_inner_gradient_does_not_pair_the_backward_sums_of_different_collectives(total):
    def fn(w, x):
        a, b = total(w * x.sum()), total(w * w * x.max())
        return 2 * a if len(x) > 2 else 3 * b

    with pytest.raises(rs.RaggedError, match="All items must pass the same collectives"):
        rs.map(jax.grad(fn), in_axes=(None, 0), axis_name="b")(jnp.float32(2), [floats(1, 2), floats(3, 4, 5)])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_an_inner_gradient_tells_the_collectives_of_one_line_apart(wrap):
    total = wrap(lambda x: lax.psum(x, "b"))
    w = jnp.float32(2)
    items = [floats(1, 2), floats(3, 4, 5)]

    def one(w, x):
        a, b = [total(y) for y in (w * x.sum(), w * w * x.max())]
        return 2 * a if len(x) > 2 else 3 * b

    with pytest.raises(rs.RaggedError, match="All items must pass the same collectives"):
        rs.map(jax.grad(one), in_axes=(None, 0), axis_name="b")(w, items)

    def both(w, x):
        a, b = [total(y) for y in (w * x.sum(), w * w * x.max())]
        return (2 if len(x) > 2 else 3) * (a + b)

    assert rs.map(jax.grad(both), in_axes=(None, 0), axis_name="b", reduce="sum")(w, items) == 5 * (15 + 4 * 7)
