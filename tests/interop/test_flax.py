"""Flax: NNX objects change in place as under `nnx.jit`, and a Linen `TrainState` compiles once."""

import re
from pathlib import Path

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import raggedshard as rs
from tests.helpers import assert_same, compiles, mesh_of, randoms, roomy_bucket
from tests.optional import require

pytestmark = pytest.mark.slow

ROWS = randoms((4, 3), (2, 3), (5, 3))
MESH = mesh_of(2)
PADDED = {"buckets": roomy_bucket(ROWS), "mesh": MESH, "fallback": "error"}
SGD = optax.sgd(0.1, momentum=0.5)


@pytest.fixture
def nnx():
    return require("flax.nnx")


def fixed(_, shape, dtype):
    """An initialiser that compiles nothing."""
    return jnp.asarray(randoms(shape)[0] / 2, dtype)


def values(nnx, *objects):
    return jax.tree.leaves(nnx.state(rs.unshard(objects)))


def tied(nnx, **options):
    class Tied(nnx.Module, **options):
        def __init__(self):
            self.first, self.second = (nnx.Linear(3, 3, kernel_init=fixed, rngs=nnx.Rngs(0)) for _ in range(2))
            self.second.kernel, self.again = self.first.kernel, self.first
            self.frozen, self.calls = nnx.Variable(jnp.ones(3)), nnx.Variable(jnp.zeros((), int))
            self.raw = jnp.full(3, 2.0, jnp.float32)

        def loss(self, x):
            return ((self.again(self.second(jnp.tanh(self.first(x)))) * self.frozen - self.raw) ** 2).mean()

        def count(self):
            self.calls[...] += 1
            return self.first.bias.sum()

    return Tied()


@pytest.mark.parametrize(
    ("gradient", "sharded", "donate"),
    [("rs", False, False), ("rs", True, True), ("nnx", False, True), ("nnx of rs.map", True, False)],
)
def test_a_step_updates_its_model_and_optimiser_as_under_nnx_jit(nnx, gradient, sharded, donate):
    loss = lambda model, x: model.loss(x)
    looped = nnx.value_and_grad(lambda model, items: sum(loss(model, x) for x in items) / len(items))
    mapped = nnx.value_and_grad(lambda model, batch: rs.map(loss, in_axes=(None, 0), reduce="mean")(model, batch))

    def step(differentiate, model, optimizer, items):
        value, grads = differentiate(model, items)
        optimizer.update(model, grads)
        return value

    ours, theirs = ((model := tied(nnx), nnx.Optimizer(model, SGD, wrt=nnx.Param)) for _ in range(2))
    ours = rs.shard(ours, mesh=MESH) if sharded else ours
    items = ROWS if gradient == "nnx" else rs.pack(ROWS, buckets=1, mesh=MESH)
    differentiate = {"rs": rs.value_and_grad(loss), "nnx": looped, "nnx of rs.map": mapped}[gradient]
    jitted, oracle = rs.jit(step, donate=donate), nnx.jit(step, static_argnums=0)
    with compiles() as seen:
        losses = [jitted(differentiate, *ours, items) for _ in range(4)]
    assert len(seen) <= 2 and losses[-1] < losses[0]
    assert_same(losses, [oracle(looped, *theirs, ROWS) for _ in range(4)])
    assert_same(values(nnx, *ours), values(nnx, *theirs))
    assert ours[0].first.kernel is ours[0].second.kernel and ours[0].first is ours[0].again
    assert isinstance(ours[0].first.kernel.get_raw_value(), rs.ShardedArray) == sharded


@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_have_the_models_form_and_add_up_over_tied_weights(nnx, sharded):
    model, loss = tied(nnx), lambda model, x, teacher: model.loss(x) + teacher.loss(x)
    given = rs.shard(model, mesh=MESH) if sharded else model
    step = rs.value_and_grad(loss, reduce="sum", **PADDED)
    grads = step(given, ROWS, teacher=given) if sharded else step.totals(given, ROWS, teacher=given).result()
    grads = rs.unshard(grads[1])
    assert type(grads) is type(model) and grads.first.kernel is grads.second.kernel
    assert_same(nnx.state(grads, nnx.Param), nnx.jit(nnx.grad(lambda model: sum(map(model.loss, ROWS))))(model))


@pytest.mark.parametrize("pytree", [True, False])
def test_one_object_is_one_however_it_is_passed(nnx, pytree):
    model = tied(nnx, pytree=pytree)

    def twice(a, b, count):
        a.count(), b["model"].count(), count()
        return a, b["model"].first, a is b["model"]

    whole, part, same = rs.jit(twice)(model, {"model": model}, model.count)
    assert whole is model and part is model.first and same and model.calls[...] == 3
    bound, mapped = rs.jit(model.count), rs.map(model.loss, **PADDED)
    assert bound() == 0 and mapped(ROWS)
    model.first.bias[...] += 1
    with compiles() as seen:
        assert float(bound()) == 3 and int(model.calls[...]) == 5
        losses = mapped(ROWS)
    assert not seen
    assert_same(losses[1], nnx.jit(type(model).loss)(model, ROWS[1]))


def test_a_jitted_module_or_method_changes_itself(nnx):
    class Counter(nnx.Module):
        def __init__(self):
            self.total, self.old = nnx.Variable(jnp.zeros(3)), 1

        def __call__(self, x):
            self.total[...] += x

        @rs.jit
        def rearrange(self, x):
            self.seen = nnx.Intermediate((x,))
            self.total.set_metadata(tag="kept")
            self.same, self.mode = self.total, "eval"
            del self.old

    counter, x = Counter(), ROWS[0][0]
    jitted = rs.jit(counter, donate=True)
    jitted(x), jitted(x), counter.rearrange(x)
    assert_same([counter.total[...], counter.seen.get_value()], [2 * x, (x,)])
    assert counter.same is counter.total and (counter.total.tag, counter.mode) == ("kept", "eval")
    assert not hasattr(counter, "old")


def test_a_donated_model_stays_usable_unless_a_new_one_replaces_it(nnx):
    model = nnx.Dict(w=nnx.Param(jnp.ones(3)))
    assert rs.jit(lambda model: model["w"].sum(), donate=True)(model) == 3
    new = rs.jit(lambda model: jax.tree.map(jnp.negative, model), donate=True)(model)
    assert model["w"].is_deleted() and new["w"].sum() == -3


def test_a_counter_that_is_a_python_number_is_named(nnx):
    model, step = nnx.Dict(n=nnx.Variable(0)), rs.jit(lambda model: model["n"].set_value(model["n"].get_value() + 1))
    with pytest.warns(rs.FallbackWarning, match=r"each new value of model\.n\.value"):
        for _ in range(5):
            step(model)
    assert model["n"].get_value() == 5


def two_masks(dropout, x):
    return jnp.stack([dropout(jnp.ones(32)), dropout(jnp.ones(32))]) + 0 * x.sum()


def expected_masks(nnx, calls):
    """Item `i` has a stream of its own, whose key is the call's draw folded with `i`."""

    @jax.jit
    def masks(key, index):
        stream = nnx.RngStream(jax.random.fold_in(key, index), tag="dropout")
        return two_masks(lambda x: nnx.Dropout(0.5)(x, rngs=stream), ROWS[0])

    stream = nnx.Dropout(0.5, rngs=nnx.Rngs(0)).rngs
    return np.array([[masks(key, index) for index in range(3)] for key in [stream() for _ in range(calls)]])


@pytest.mark.filterwarnings("ignore:.*ordered effects")
@pytest.mark.parametrize("under", ["nothing", "rs.jit", "nnx.jit", "a gradient", "the last resort"])
def test_each_item_and_each_draw_has_its_own_mask(nnx, under):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    items = rs.pack(ROWS, capacity=len(ROWS), buckets=1, mesh=MESH) if "jit" in under else ROWS
    call = rs.map(two_masks, in_axes=(None, 0), out="stack" if "jit" in under else None, mesh=MESH, buckets=1)
    if under == "a gradient":
        loss = lambda w, x, dropout: (w * x.sum(), two_masks(dropout, x))
        differentiate = rs.value_and_grad(loss, has_aux=True, **PADDED)
        call = lambda dropout, items: differentiate(np.float32(1), items, dropout=dropout)[0][1]
    elif under == "the last resort":
        ordered = lambda dropout, x: jax.debug.callback(lambda: None, ordered=True) or two_masks(dropout, x[:1])
        call, items = rs.map(ordered, in_axes=(None, 0), mesh=MESH), [ROWS[0]] * 3
    elif "jit" in under:
        call = {"rs.jit": rs.jit, "nnx.jit": nnx.jit}[under](lambda *args, mapped=call: mapped(*args))
    masks = [call(dropout, items) for _ in range(2)]
    with compiles() as seen:
        masks.append(call(dropout, items))
    masks = np.array([np.asarray(one)[:3] for one in masks])
    assert not seen and dropout.rngs.count[...] == 3
    assert_same(masks, expected_masks(nnx, 3))
    assert len(np.unique(masks.reshape(-1, 32), axis=0)) == 18


def test_streams_advance_only_if_they_are_drawn_from(nnx):
    dropout, rngs = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Rngs(used=1, unused=2)
    mapped = rs.map(dropout, **PADDED)
    mapped.check(ROWS), mapped.plan(ROWS)
    assert dropout.rngs.count[...] == 0
    mapped(ROWS)
    assert dropout.rngs.count[...] == 1
    draw = lambda x, a, b: jnp.stack([a.used.uniform(), b.used.uniform()])
    assert len(np.unique(rs.map(draw, in_axes=(0, None), **PADDED)(ROWS, rngs, rngs))) == 6
    assert (rngs.used.count[...], rngs.unused.count[...]) == (1, 0)


def test_a_clone_draws_for_its_item(nnx):
    cloned = rs.map(lambda dropout, x: two_masks(nnx.clone(dropout), x), in_axes=(None, 0), **PADDED)
    assert_same(np.array(cloned(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), ROWS)), expected_masks(nnx, 1)[0])


def test_a_sharded_stack_of_streams(nnx):
    stream = rs.shard(nnx.Rngs(0).default.split(3), mesh=MESH)
    mapped = rs.map(lambda x, stream: nnx.vmap(lambda one: one.uniform())(stream), in_axes=(0, None), **PADDED)
    assert len(np.unique([mapped(ROWS, stream), mapped(ROWS, stream)])) == 18
    assert np.asarray(stream.count.get_raw_value()).tolist() == [2, 2, 2]


def test_an_rnn_runs_padded_after_eval(nnx):
    rnn = nnx.RNN(nnx.GRUCell(3, 2, kernel_init=fixed, recurrent_kernel_init=fixed, rngs=nnx.Rngs(0)))
    rnn.eval()
    got = rs.map(rnn, **PADDED)(ROWS)
    whole = nnx.jit(jax.vmap(lambda x: nnx.clone(rnn)(x)))(np.stack([np.resize(x, (5, 3)) for x in ROWS]))
    assert_same(got, [np.asarray(row)[: len(x)] for row, x in zip(whole, ROWS)])


def test_a_variable_that_a_transformation_passes_on_is_unchanged(nnx):
    layers = nnx.Dict(w=nnx.Param(jnp.asarray(randoms((2, 3, 3))[0])))
    layer = nnx.remat(nnx.jit(lambda layer, x: jnp.tanh(x @ layer["w"][...])))
    loss = lambda layers, x: nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layers, x).sum()
    w = layers["w"][...]
    value, grads = rs.value_and_grad(loss, reduce="sum", **PADDED)(layers, ROWS)
    plain = jax.value_and_grad(lambda w: jnp.tanh(jnp.tanh(np.concatenate(ROWS) @ w[0]) @ w[1]).sum())
    assert layers["w"][...] is w
    assert_same((value, grads["w"][...]), jax.jit(plain)(w))


@pytest.mark.parametrize("sharded", [False, True])
def test_running_statistics_are_set_for_the_caller_unless_there_are_no_items(nnx, sharded):
    norm = nnx.BatchNorm(3, momentum=0.5, axis_name="batch", rngs=nnx.Rngs(0))
    norm = rs.shard(norm, mesh=MESH) if sharded else norm
    mapped, mean = rs.map(norm, axis_name="batch", **PADDED), np.mean([x.mean(axis=0) for x in ROWS], axis=0)
    mapped(ROWS), mapped(ROWS), mapped([])
    with compiles() as seen:
        mapped(ROWS)
    assert not seen and isinstance(norm.mean.get_raw_value(), rs.ShardedArray) == sharded
    step = rs.jit(lambda norm, batch: rs.map(norm, axis_name="batch")(batch))
    step(norm, batch := rs.pack(ROWS, buckets=1, mesh=MESH))
    step(norm, jax.tree.map(lambda x: jax.device_put(np.zeros_like(x), x.sharding), batch))
    assert_same(np.asarray(norm.mean.get_raw_value()), mean * 15 / 16)


def test_an_attribute_that_a_mapped_function_sets_is_named(nnx):
    with pytest.raises(rs.RaggedError, match=r"attribute of the shared \.args\[1\] \(deterministic\)"):
        rs.map(lambda x, dropout: dropout.eval(), in_axes=(0, None))(ROWS, nnx.Dropout(0.5))


def resnet(nnx, rate):
    class ResNet(nnx.Module):
        def __init__(self, rngs):
            conv = lambda n: nnx.Conv(n, 4, (3, 3), use_bias=False, kernel_init=fixed, rngs=rngs)
            self.convs = nnx.List([conv(1), conv(4), conv(4)])
            self.norms = nnx.List([nnx.BatchNorm(4, momentum=0.9, axis_name="batch", rngs=rngs) for _ in range(3)])
            self.dropout, self.head = nnx.Dropout(rate, rngs=rngs), nnx.Linear(4, 2, kernel_init=fixed, rngs=rngs)

        def __call__(self, example):
            layer = lambda number, x: self.norms[number](self.convs[number](x))
            x = nnx.relu(layer(0, example[0]))
            x = nnx.relu(x + layer(2, nnx.relu(layer(1, x))))
            return -nnx.log_softmax(self.head(self.dropout(x).mean(axis=(0, 1))))[example[1]]

    return ResNet(nnx.Rngs(0))


def labelled(shapes):
    return [(image + 2 * (i % 2), np.int32(i % 2)) for i, image in enumerate(randoms(*shapes))]


def test_a_resnet_trains_from_a_loader(nnx):
    @rs.jit
    def step(model, optimizer, batch):
        loss, grads = rs.value_and_grad(lambda model, example: model(example), axis_name="batch")(model, batch)
        optimizer.update(model, grads)
        return loss

    model, shapes = resnet(nnx, 0.1), [(3 + i % 3, 6 - i % 4, 1) for i in range(16)]
    model, optimizer = rs.shard((model, nnx.Optimizer(model, SGD, wrt=nnx.Param)), mesh=MESH)
    loader = rs.Loader(labelled(shapes), batch_size=4, shapes=shapes, buckets=1, mesh=MESH)
    with compiles() as seen:
        losses = np.array([step(model, optimizer, batch) for _ in range(5) for batch in loader])
    assert len(seen) <= 2 and losses[-4:].mean() < losses[:4].mean() / 2
    assert optimizer.step[...] == model.dropout.rngs.count[...] == 20
    assert np.asarray(model.norms[2].mean.get_raw_value()).all()


@pytest.mark.parametrize("gradient", ["rs.value_and_grad", "nnx.value_and_grad"])
def test_a_resnet_on_items_of_one_size_is_as_under_vmap(nnx, gradient):
    ours, theirs, examples = resnet(nnx, 0), resnet(nnx, 0), labelled([(4, 3, 1)] * 3)
    call, options = lambda model, example: model(example), {"axis_name": "batch", "mesh": MESH}
    if gradient == "rs.value_and_grad":
        loss, grads = rs.value_and_grad(call, **options)(ours, examples)
    else:
        loss, grads = nnx.value_and_grad(rs.map(call, in_axes=(None, 0), reduce="mean", **options))(ours, examples)
    mean = lambda *args: nnx.vmap(call, in_axes=(None, 0), axis_name="batch")(*args).mean()
    expected = nnx.jit(nnx.value_and_grad(mean))(theirs, tuple(map(np.stack, zip(*examples))))
    assert_same((loss, nnx.state(grads, nnx.Param)), expected)
    assert_same(values(nnx, ours), values(nnx, theirs))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_linen_train_state_compiles_at_most_twice(sharded):
    dense = linen.Dense(2, kernel_init=fixed)
    start = TrainState.create(apply_fn=dense.apply, params=dense.init(jax.random.key(0), ROWS[0]), tx=SGD)
    loss = lambda params, x: (dense.apply(params, x) ** 2).mean()
    step = rs.jit(lambda state, batch: state.apply_gradients(grads=rs.value_and_grad(loss)(state.params, batch)[1]))
    oracle = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(lambda p: sum(loss(p, x) for x in ROWS) / 3)(s.params)))
    state, batch = rs.shard(start, mesh=MESH) if sharded else start, rs.pack(ROWS, buckets=1, mesh=MESH)
    with compiles() as seen:
        for _ in range(5):
            state = step(state, batch)
    for _ in range(5):
        start = oracle(start)
    assert len(seen) <= 2
    assert_same(rs.unshard(state), start)


def test_flax_is_not_imported():
    for path in Path(rs.__file__).parent.rglob("*.py"):
        assert not re.search(r"^ *(from|import) flax", path.read_text(encoding="utf-8"), re.MULTILINE), path
