"""`value_and_grad`, and `jax.grad` through the mappings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, loop, mesh_of, randoms, unmaskable
from tests.optional import require

ONE = jnp.float32(1)
ROWS = randoms(*((n, 3) for n in (5, 2, 9, 4, 2)))
(W,) = jax.device_put(randoms((3, 3), seed=1))
PADDED = {"buckets": rs.Buckets([(11, 3)]), "mesh": mesh_of(3), "fallback": "error"}


def in_bucket(size):
    return {**PADDED, "buckets": rs.Buckets([size])}


def risky(w, x):
    """Its derivative on zeroed padding is zero times infinity."""
    return (jnp.log((x @ w) ** 2 + x * x) / (1 + x.std())).mean()


def test_entropy_has_a_finite_gradient():
    entropy = lambda x: -(jax.nn.softmax(x) * jnp.log(jax.nn.softmax(x))).sum()
    mapped = rs.map(entropy, reduce="sum", **in_bucket(5))
    items = [floats(0, np.log(3))]
    assert mapped.plan(items).padded_shapes == [(5,)]
    assert_same(jax.value_and_grad(mapped)(items), (np.float32(0.5623), [floats(0.2060, -0.2060)]), 1e-4)


def test_padded_look_ups_add_to_no_row():
    loss = lambda params, ids: params["s"] * (params["table"][ids] ** 2).sum()
    params = {"s": ONE, "table": jnp.array([1.0, 2, 4])}
    got = rs.value_and_grad(loss, reduce="sum", **in_bucket(4))(params, [np.int32([0, 1]), np.int32([2])])
    assert_same(got, (np.float32(21), {"s": np.float32(21), "table": floats(2, 4, 8)}))


def test_the_program_does_not_grow_with_the_items():
    gradient, operations = rs.value_and_grad(lambda w, x: (w * x.sum()) ** 2, **in_bucket(6)), []
    for copies in (10, 1000, 1):
        groups = [np.ones(n, np.float32) for n in (1, 2, 5)] * copies
        assert_same(gradient(ONE, groups), (np.float32(10), np.float32(20)))
        batch = rs.pack(groups, buckets=rs.Buckets([6]), mesh=mesh_of(3), capacity=len(groups))
        operations.append(jax.jit(gradient).lower(ONE, batch).as_text().count("stablehlo."))
    assert max(operations) < 1.25 * min(operations)


def test_weighting_by_tokens():
    loss = lambda w, x: ((w * x).sum(), x.shape[0])
    got = rs.value_and_grad(loss, reduce="weighted", **in_bucket(6))(ONE, [floats(10), floats(1, 1, 1, 1)])
    assert_same(got, (np.float32(2.8), np.float32(2.8)))


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_a_mapped_gradient_is_each_items_own(devices):
    rows = floats([1, 0], [0, 2], [3, 3], [5, 1])
    mapped = rs.map(jax.grad(jnp.dot), in_axes=(None, 0), out="stack", mesh=mesh_of(devices))
    assert_same(mapped(floats(3, -1), rows), rows)


@pytest.mark.parametrize("reduce", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("aux_reduce", [None, "sum", "mean"])
def test_every_reduction_with_aux(reduce, aux_reduce):
    weight = lambda w, x: jnp.abs(x @ w).sum()  # It has a gradient too.
    aux = lambda x: {"mean": x.mean(0), "rows": x.shape[0]}
    loss = lambda w, x: ((risky(w, x), weight(w, x)) if reduce == "weighted" else risky(w, x), aux(x))

    def plain(w):
        divisor = {"sum": 1, "mean": len(ROWS), "weighted": sum(weight(w, x) for x in ROWS)}[reduce]
        return sum(risky(w, x) for x in ROWS) / divisor

    (value, got), grad = rs.value_and_grad(loss, reduce=reduce, has_aux=True, aux_reduce=aux_reduce, **PADDED)(W, ROWS)
    assert_same((value, grad), jax.jit(jax.value_and_grad(plain))(W))
    expected = [jax.tree.map(jax.device_put, aux(x)) for x in ROWS]
    if aux_reduce:
        expected = jax.tree.map(lambda *each: getattr(jnp, aux_reduce)(jnp.stack(each), 0), *expected)
    assert_same(got, expected)


@pytest.mark.parametrize("options", [{"max_bytes": 140, "mesh": mesh_of(2)}, {"padding": "none", "buckets": 2}])
def test_several_launches_and_exact_shapes(options):
    expected = jax.jit(jax.value_and_grad(lambda w: sum(risky(w, x) for x in ROWS) / 5))(W)
    options = {**PADDED, **options}
    assert_same(rs.value_and_grad(risky, **options)(W, ROWS), expected)
    assert_same(jax.value_and_grad(rs.map(risky, in_axes=(None, 0), reduce="mean", **options))(W, ROWS), expected)


def test_manual_padding():
    by_hand = lambda w, x: ((x.data @ w) ** 2).sum() / x.shape[0]
    expected = jax.grad(lambda w, rows: sum(((x @ w) ** 2).sum() / len(x) for x in rows), (0, 1))(W, ROWS)
    assert_same(rs.value_and_grad(by_hand, reduce="sum", padding="manual", **PADDED)(W, ROWS)[1], expected[0])
    mapped = rs.map(by_hand, in_axes=(None, 0), reduce="sum", padding="manual", **PADDED)
    assert_same(jax.grad(mapped, (0, 1))(W, ROWS), expected)


def test_gradients_are_filtered_and_keep_their_dtype():
    params = {"w": W.astype(jnp.bfloat16), "steps": jnp.int32(3), "name": "x", "rate": 0.5}
    loss = lambda p, x: (x @ p["w"]).sum() * p["rate"] * p["steps"]
    _, grads = rs.value_and_grad(loss, **PADDED)(params, ROWS)
    assert_same(grads, eqx.filter_grad(lambda p: sum(loss(p, x) for x in ROWS) / 5)(params), 1e-2)
    assert_same(rs.value_and_grad(loss)(params, []), (jnp.zeros(()), jax.tree.map(jnp.zeros_like, grads)))


@pytest.mark.parametrize(
    "transform", [jax.grad, lambda *a: jax.jit(jax.grad(*a)), lambda f, at: jax.grad(jax.jit(f), at)]
)
def test_grad_reaches_shared_values_closures_and_items(transform):
    def total(mapping, w, scale, rows):
        results = mapping(lambda w, x: (jnp.tanh(x @ w) * scale, risky(w, x)), w, rows)
        return sum(jnp.sin(y).sum() + i * z for i, (y, z) in enumerate(results))

    ours = lambda *args: total(lambda fn, w, rows: rs.map(fn, in_axes=(None, 0), **PADDED)(w, rows), *args)
    plain = lambda *args: total(lambda fn, w, rows: [fn(w, x) for x in rows], *args)
    assert_same(transform(ours, (0, 1, 2))(W, ONE, ROWS), jax.jit(jax.grad(plain, (0, 1, 2)))(W, ONE, ROWS))


def test_jacrev_and_second_derivatives():
    fn = lambda w, x: jnp.tanh(x @ w).mean(0)
    ours = lambda w: rs.map(fn, in_axes=(None, 0), out="stack", **PADDED)(w, ROWS)
    plain = lambda w: jnp.stack([fn(w, x) for x in ROWS])
    assert_same(jax.jacrev(ours)(W), jax.jit(jax.jacrev(plain))(W))
    penalty = lambda f: jax.grad(lambda w: (jax.grad(lambda w: (f(w) ** 2).sum())(w) ** 2).sum())
    assert_same(penalty(ours)(W), jax.jit(penalty(plain))(W))


def test_grad_through_tree_map():
    tree, fn = {"a": ROWS[0], "b": ROWS[2], "c": ROWS[1][0]}, lambda x: x / jnp.linalg.norm(x)
    total = lambda mapping: lambda tree: sum(jnp.sin(x).sum() for x in jax.tree.leaves(mapping(fn, tree)))
    expected = jax.jit(jax.grad(total(jax.tree.map)))(tree)
    for buckets in (16, 1):
        assert_same(jax.grad(total(lambda *args, n=buckets: rs.tree_map(*args, buckets=n)))(tree), expected)


def test_unused_results_add_nothing_even_where_their_gradient_is_not_finite():
    items = [floats(0, 0), floats(1, 2, 3)]
    mapped = rs.map(lambda w, x: ((w * x).sum(), jnp.sqrt((w * x).sum())), in_axes=(None, 0), **in_bucket(4))
    assert jax.grad(lambda w: sum(total for total, _ in mapped(w, items)))(ONE) == 6
    assert np.isclose(jax.grad(lambda w: mapped(w, items)[1][1])(ONE), 6**0.5 / 2)


def two_heads(w, x):
    rows = jnp.tanh(x @ w)
    return rows.sum(), jnp.sqrt((rows * rows).sum(1))


def stepping(w, x):
    def step(carry, row):
        hidden, lengths = carry
        hidden = jnp.tanh((hidden + row) @ w)
        return (hidden, lengths + jnp.sqrt(hidden @ hidden)), jnp.sqrt(hidden @ hidden)

    (hidden, lengths), each = jax.lax.scan(step, (jnp.zeros(3), 0.0), x)
    return hidden.sum(), each + lengths


def branching(w, x):
    return jax.lax.cond(x.sum() < 99, two_heads, lambda w, x: (x.sum(), x[:, 0]), w, x)


@pytest.mark.parametrize("fn", [jax.jit(two_heads), jax.checkpoint(two_heads), stepping, branching])
def test_a_result_that_is_ignored_for_one_item_adds_nothing_beside_one_that_is_used(fn):
    items = [np.zeros((2, 3), np.float32), ROWS[3]]  # The first's second result is `sqrt(0)`.

    def gradients(run):
        def loss(w, items):
            (first, _), (second, roots) = run(w, items)
            return first + second + roots.sum()

        return jax.jit(jax.grad(loss, (0, 1)))(W, items)

    expected = gradients(lambda w, items: [fn(w, x) for x in items])
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(expected))
    assert_same(gradients(rs.map(fn, in_axes=(None, 0), **PADDED)), expected)


def test_an_ignored_result_adds_nothing_in_a_batch_or_beside_a_shared_one():
    items = [floats(0, 0), floats(1, 3, 5)]
    both = rs.map(lambda w, x: (jnp.sqrt(w * x.sum()), w * x.size), in_axes=(None, 0), out="batch", **in_bucket(4))
    second = rs.map(lambda pair: pair[1], reduce="sum")
    assert jax.grad(lambda w: second(both(w, items)))(ONE) == 5

    fn = lambda w, x: (jnp.sqrt(w * x.sum()), jax.lax.psum(w * x.size, "b"))
    across = rs.map(fn, in_axes=(None, 0), axis_name="b", out_axes=(0, None), **in_bucket(4))

    def loss(w):
        roots, size = across(w, items)
        return roots[1] + size

    assert np.isclose(jax.grad(loss)(ONE), 1.5 + 5)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_no_items_after_some_give_the_same_tree_of_zeros(reduce):
    model = {"w": W, "b": jnp.ones(3, jnp.bfloat16)}
    loss = lambda model, x: ((x @ model["w"] + model["b"]).sum(), {"rows": len(x), "mean": x.mean(0)})
    gradients = rs.map(jax.grad(loss, has_aux=True), in_axes=(None, 0), reduce=reduce, **PADDED)
    step = rs.value_and_grad(loss, has_aux=True, reduce=reduce, aux_reduce=reduce, **PADDED)
    for call in (gradients, step):
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(call, model, ROWS))
        assert_same(call(model, []), zeros)
        assert_same(jax.jit(call)(model, []), zeros)
    columns = rs.map(lambda x: {"sum": x.sum(0)}, reduce=reduce, **PADDED)
    jax.eval_shape(lambda: columns(rs.Ragged(ROWS[0], [0, 2, 5])))
    assert_same(columns([]), {"sum": jnp.zeros(3)})


def test_a_custom_derivative_is_kept():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))
    loss = lambda w, x: (clipped(x @ w) ** 2).sum()
    expected = jax.jit(jax.grad(lambda w: sum(loss(w, x) for x in ROWS)))(W)
    assert_same(rs.value_and_grad(loss, reduce="sum", **PADDED)(W, ROWS)[1], expected)
    assert_same(jax.grad(rs.map(loss, in_axes=(None, 0), reduce="sum", **PADDED))(W, ROWS), expected)


def test_a_contrastive_loss_across_items():
    pairs = list(zip(randoms((4, 5, 3), (2, 7, 3), (6, 3, 3), (3, 3, 3)), ROWS))
    embed = lambda w, pair: (jnp.tanh(pair[0] @ w).mean((0, 1)), (pair[1] @ w.T).max(0))

    def contrast(images, texts, valid, count):
        logits = jnp.where(valid, images @ texts.T, -1e9)
        return -jnp.where(valid, jnp.diagonal(jax.nn.log_softmax(logits)), 0).sum() / count

    @jax.jit
    @jax.value_and_grad
    def ours(w, batch):
        return contrast(*rs.map(embed, in_axes=(None, 0), out="stack")(w, batch), batch.valid, batch.count)

    for some in (pairs, pairs[:3]):
        plain = lambda w, some=some: contrast(*map(jnp.stack, zip(*(embed(w, p) for p in some))), True, len(some))
        batch = rs.pack(some, capacity=6, buckets=1, mesh=mesh_of(3))
        assert_same(ours(W, batch), jax.jit(jax.value_and_grad(plain))(W))


def test_gradients_cross_devices_once_and_outside_the_loops():
    batch = rs.pack(ROWS, buckets=3, mesh=mesh_of(3))
    text = jax.jit(rs.value_and_grad(risky, reduce="sum")).lower(W, batch).compile().as_text()
    (entry,) = [part for part in text.split("\n\n") if part.startswith("ENTRY")]
    assert text.count(" all-reduce(") == entry.count(" all-reduce(") == 1


def test_what_cannot_be_differentiated_says_what_to_do():
    with pytest.raises(rs.RaggedError, match=r"scalar, but it is float32\[5, 3\]"):
        rs.value_and_grad(lambda w, x: x @ w)(W, ROWS)
    with pytest.raises(rs.RaggedError, match=r"must return \(loss, aux\)"):
        rs.value_and_grad(risky, has_aux=True)(W, ROWS)
    with pytest.raises(rs.RaggedError, match="Start it with None"):
        rs.value_and_grad(risky, in_axes=(0, 0))


def test_a_derivative_that_cannot_be_padded():
    total = jax.custom_jvp(lambda x: x.sum())
    total.defjvp(lambda x, dx: (total(*x), unmaskable(dx[0]).sum() / 2))
    product = lambda w, x: total(x @ w)
    expected = jax.jit(jax.grad(lambda w: sum(product(w, x) for x in ROWS)))(W)
    with pytest.warns(rs.FallbackWarning):
        assert_same(rs.value_and_grad(product, reduce="sum")(W, ROWS)[1], expected)
    with pytest.raises(rs.RaggedError, match='padding="none"'):
        jax.grad(rs.map(product, in_axes=(None, 0), reduce="sum", **PADDED))(W, ROWS)


def test_a_model_that_updates_itself_is_refused():
    nnx = require("flax.nnx")
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    for call in (lambda: rs.map(norm)(ROWS), lambda: rs.value_and_grad(lambda m, x: m(x).sum())(norm, ROWS)):
        with pytest.raises(rs.RaggedError, match=r"variable .*\.mean is to be the same.*axis_name"):
            call()


def test_a_second_derivative_at_a_zero_cotangent():
    items = [floats(1, 2), floats(1, 2, 3), floats(4, 5)]
    mapped = rs.map(lambda w, x: (w * x).sum(), in_axes=(None, 0), out="stack", **in_bucket(4))
    assert jax.grad(jax.grad(lambda w: ((mapped(w, items) - floats(3, 6, 9)) ** 2).sum()))(ONE) == 252


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 2), (8, 1)])
@pytest.mark.cpu_only
def test_closures_and_sharded_parameters_on_an_explicit_mesh(shape):
    fn, (wide,) = lambda w, x: jnp.tanh(x @ w).mean(), randoms((3, 4))
    expected = jax.grad(lambda w: sum(fn(w, x) for x in ROWS))(wide)
    with jax.set_mesh(jax.make_mesh(shape, ("data", "model"))):
        closed = jax.grad(lambda w: rs.map(lambda x: fn(w, x), reduce="sum", buckets=1)(ROWS))(jnp.asarray(wide) + 0)
        sharded = jax.device_put(wide, jax.P(None, "model"))
        shared = jax.grad(rs.map(fn, in_axes=(None, 0), reduce="sum", buckets=1))(sharded, ROWS)
        elsewhere = rs.value_and_grad(fn, reduce="sum", **PADDED)(wide, ROWS)[1]
    assert_same([closed, shared, elsewhere], [expected] * 3)


@pytest.mark.parametrize("weight", [lambda w, x: x.size, lambda w, x: w * x.size + x.sum()])
def test_micro_batches_accumulate_to_the_whole_batch(weight):
    step = rs.value_and_grad(lambda w, x: ((w * x).sum(), weight(w, x)), reduce="weighted")
    w, first, second = jnp.float32(1), [np.ones(2, np.float32)], [np.full(18, 3, np.float32)]
    totals = step.totals(w, []) + step.totals(w, first) + jax.jit(step.totals)(w, rs.pack(second))
    whole = lambda w: 56 * w / (weight(w, first[0]) + weight(w, second[0]))
    assert_same(totals.result(), jax.value_and_grad(whole)(w))
    assert weight(1, first[0]) != 2 or np.isclose(totals.result()[1], 2.8)


def test_value_and_grad_plans_and_checks_its_gradients():
    factors = [1]

    def loss(w, x):
        scaled = jax.custom_vjp(lambda w: w)
        scaled.defvjp(lambda w: (w, None), lambda _, g: (factors[-1] * g,))
        return ((x @ w["good"]) ** 2).sum() + scaled(w["bad"]).sum() * x.sum()

    step, params = rs.value_and_grad(loss, buckets=1), {"good": W, "bad": W}
    with compiles() as seen:
        assert len(step.plan(params, ROWS).device_of) == len(ROWS) and not seen
    factors.append(2)  # The trace is now stale.
    with pytest.raises(rs.RaggedError, match=r"The gradient.*\['bad'\].* differs from the plain loop"):
        step.check(params, ROWS[:2])
    rs.value_and_grad(loss, padding="none").check(params, ROWS[:2])


@pytest.mark.parametrize("wrap", [eqx.filter_jit, jax.jit, lambda fn: eqx.filter_jit(rs.jit(fn))])
def test_the_callable_can_be_jitted_directly(wrap):
    gradient = wrap(rs.value_and_grad(lambda w, x: w * x.sum(), reduce="sum"))
    assert gradient(jnp.float32(2), rs.pack([np.ones(2), np.ones(3)])) == (10, 5)


def test_the_gradient_through_an_assigned_element_runs_padded():
    slope = jax.grad(lambda x: x @ x.at[x.argmax()].set(x[0]))
    items = randoms(3, 5)
    assert_same(rs.map(slope, buckets=1, fallback="error")(items), loop(slope, items))
