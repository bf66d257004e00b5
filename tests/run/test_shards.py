"""Sharded weights are gathered where they are used, and their gradients go straight to their shards."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from raggedshard._run.program import program, runs
from raggedshard._sharded import keeping
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, profile, randoms

pytestmark = pytest.mark.slow

NAMES = "table", "stack", "gains"
WEIGHTS = {name: w / 2 for name, w in zip(NAMES, randoms((7, 5), (3, 5, 5), (3, 5)))}
ITEMS = [np.arange(n, dtype=np.int32) * (first + 1) % 7 for first, n in enumerate((3, 6, 6))]


def layer(x, own):
    return x + jnp.tanh(x @ own[0]) * own[1] + x.mean(0)


def scanned(w, x):
    return lax.scan(lambda x, own: (jax.checkpoint(layer)(x, own), None), x, (w["stack"], w["gains"]))[0]


def listed(w, x):
    return functools.reduce(layer, zip(w["stack"], w["gains"]), x)


def by_index(w, x):
    return lax.fori_loop(0, 3, lambda i, x: layer(x, (w["stack"][i].T, w["gains"][i])), x)


def loss_of(layers):
    """The table is tied: it embeds the tokens, and scores them."""
    return lambda w, tokens: jax.nn.logsumexp(layers(w, w["table"][tokens]) @ w["table"].T, 1).mean()


LOSS = loss_of(scanned)


def expected(loss=LOSS, items=ITEMS):
    each = loop(jax.value_and_grad(loss), [WEIGHTS] * len(items), items)
    return jax.tree.map(lambda *terms: sum(terms) / len(terms), *each)


@pytest.fixture
def by_stage(monkeypatch):
    """Any model counts as large. Fails unless some program gathered it stage by stage."""
    monkeypatch.setattr(keeping, "_FEWEST", 1)
    monkeypatch.setattr(runs, "_MOST_MEMORY", np.inf)
    seen = []
    execute = program.Common
    monkeypatch.setattr(program, "Common", lambda *args: seen.append(args[-1]) or execute(*args))
    yield
    assert seen and all(seen)


def assert_sharded_alike(grads, weights):
    for grad, weight in zip(jax.tree.leaves(grads), jax.tree.leaves(weights), strict=True):
        assert isinstance(grad, rs.ShardedArray)
        assert grad.data.sharding.is_equivalent_to(weight.data.sharding, grad.ndim)
        assert not np.asarray(grad.data)[~np.asarray(grad.mask)].any()


@pytest.mark.parametrize(
    ("layers", "spec", "emitter"),
    [
        (scanned, None, "cpu"),
        (scanned, P("data"), "gpu"),  # Each layer has one owner.
        (listed, P("data"), "cpu"),
        (listed, P(None, "data"), "gpu"),
        (by_index, P("data"), "cpu"),
    ],
)
def test_gradients_of_uneven_weights_with_an_idle_device(by_stage, layers, spec, emitter):
    weights = rs.shard(WEIGHTS, spec, mesh=mesh_of(4))
    with profile("gpu") if emitter == "gpu" else contextlib.nullcontext(), packing():
        got = rs.value_and_grad(loss_of(layers))(weights, ITEMS)
    assert_sharded_alike(got[1], weights)
    assert_same(rs.unshard(got), expected(loss_of(layers)))


@pytest.mark.parametrize(
    ("spec", "data_axis", "kind"),
    [
        (None, "data", AxisType.Explicit),
        (P("model", "data"), "data", AxisType.Auto),
        (P(None, "model"), ("data", "model"), AxisType.Auto),
    ],
)
def test_a_data_by_model_mesh(by_stage, spec, data_axis, kind):
    weights = rs.shard(WEIGHTS, spec, mesh=jax.make_mesh((2, 2), ("data", "model"), (kind, kind)))
    got = rs.value_and_grad(LOSS, data_axis=data_axis)(weights, ITEMS)
    assert_sharded_alike(got[1], weights)
    assert_same(rs.unshard(got), expected())


@pytest.mark.parametrize("emitter", ["cpu", "gpu"])
def test_devices_with_fewer_packs_keep_step(by_stage, emitter):
    items = ITEMS[:1] * 30 + [np.arange(90, dtype=np.int32) % 7]
    with profile("gpu") if emitter == "gpu" else contextlib.nullcontext(), packing(pack_bytes=8, pack_blocks=1):
        got = rs.value_and_grad(LOSS)(rs.shard(WEIGHTS, mesh=mesh_of(2)), items)
    assert_same(rs.unshard(got), expected(items=items))


def test_a_training_step_casts_its_weights_and_compiles_once(by_stage):
    optimiser = optax.adam(0.1)

    def step(weights, state, batch):
        _, grads = rs.value_and_grad(LOSS)(jax.tree.map(lambda w: w * 1, weights), batch)
        updates, state = optimiser.update(grads, state)
        return optax.apply_updates(weights, updates), state, grads

    weights = rs.shard(WEIGHTS, mesh=mesh_of(3))
    batch = rs.pack(ITEMS, mesh=mesh_of(3))
    jitted = rs.jit(step)
    new, state, grads = jitted(weights, rs.shard(optimiser.init(WEIGHTS), mesh=mesh_of(3)), batch)
    assert_sharded_alike(grads, weights)
    assert_same(rs.unshard(grads), expected()[1])
    with compiles() as seen:
        jitted(new, state, batch)
    assert not seen


def test_inference_and_a_gradient_around_it(by_stage):
    def total(mapped):
        return lambda w: sum((rows**2).sum() for rows in mapped(w))

    def embed(w, tokens):
        return scanned(w, w["table"][tokens])

    mapped = rs.map(embed, in_axes=(None, 0))
    got = rs.jit(jax.value_and_grad(total(lambda w: mapped(w, ITEMS))))(rs.shard(WEIGHTS, mesh=mesh_of(2)))
    want = jax.jit(jax.value_and_grad(total(lambda w: [embed(w, tokens) for tokens in ITEMS])))(WEIGHTS)
    assert_same(rs.unshard(got), want)


def test_adapters_on_a_frozen_base(by_stage):
    def loss(adapters, base, tokens):
        return LOSS(base | {"stack": base["stack"] + adapters[0] @ adapters[1]}, tokens)

    adapters = randoms((3, 5, 1), (3, 1, 5))
    got = rs.value_and_grad(loss, in_axes=(None, None, 0), reduce="sum")(
        adapters, rs.shard(WEIGHTS, mesh=mesh_of(2)), ITEMS
    )
    want = jax.jit(jax.value_and_grad(lambda own: sum(loss(own, WEIGHTS, tokens) for tokens in ITEMS)))(adapters)
    assert_same(got, want)


def test_micro_batches_and_several_launches_add_up_in_shards(by_stage):
    weights = rs.shard(WEIGHTS, mesh=mesh_of(2))
    step = rs.value_and_grad(LOSS, max_bytes=24)
    got = (step.totals(weights, ITEMS * 2) + step.totals(weights, ITEMS)).result()
    assert_sharded_alike(got[1], weights)
    assert_same(rs.unshard(got), expected())


@pytest.mark.parametrize("emitter", ["cpu", "gpu"])
def test_items_of_one_shape(by_stage, emitter):
    items = [*ITEMS[1:] * 4, ITEMS[1]]
    with profile("gpu") if emitter == "gpu" else contextlib.nullcontext(), packing():
        got = rs.value_and_grad(LOSS)(rs.shard(WEIGHTS, mesh=mesh_of(2)), items)
    assert_same(rs.unshard(got), expected(items=items))


@pytest.mark.parametrize("emitter", ["cpu", "gpu"])
def test_an_empty_item_does_not_have_the_weights_gathered_whole(by_stage, emitter):
    def loss(w, tokens):
        return jnp.tanh(scanned(w, w["table"][tokens])).sum() + (w["gains"] ** 2).sum()

    items = [*ITEMS, ITEMS[0][:0]]
    with profile("gpu") if emitter == "gpu" else contextlib.nullcontext(), packing():
        got = rs.value_and_grad(loss)(rs.shard(WEIGHTS, mesh=mesh_of(2)), items)
    assert_same(rs.unshard(got), expected(loss, items))


def test_other_totals_of_a_sharded_weights_shape_are_plain(by_stage):
    def loss(own, frozen, tokens):
        return ((own[tokens] - frozen[tokens]) ** 2).sum(), own * len(tokens)

    step = rs.value_and_grad(loss, in_axes=(None, None, 0), has_aux=True, aux_reduce="mean")
    table = WEIGHTS["table"]
    frozen = rs.shard(2 * table, mesh=mesh_of(2))
    with packing():
        (_, aux), grad = step(table, frozen, ITEMS)
        (_, traced), _ = rs.jit(lambda model: step(table, model["table"], ITEMS))({"table": frozen})
    assert_same([aux, traced], [5 * table] * 2)
    assert not isinstance(traced, rs.ShardedArray)
    assert all(not isinstance(x, rs.ShardedArray) and x.is_fully_replicated for x in (aux, grad))


def test_what_cannot_keep_step_gathers_once(monkeypatch):
    def loss(w, tokens):
        jax.debug.callback(lambda: None)
        return LOSS(w, tokens)

    monkeypatch.setattr(keeping, "_FEWEST", 1)
    weights = rs.shard(WEIGHTS, mesh=mesh_of(2))
    got = rs.value_and_grad(loss)(weights, ITEMS)
    assert_sharded_alike(got[1], weights)
    assert_same(rs.unshard(got), expected())


@pytest.mark.cpu_profile
@pytest.mark.parametrize("stacked", [True, False])
def test_a_deep_model_is_never_whole(stacked):
    def loss(layers, x):
        def one(x, w):
            return x + jnp.tanh(x @ w)

        x = lax.scan(lambda x, w: (one(x, w), None), x, layers)[0] if stacked else functools.reduce(one, layers, x)
        return (x**2).mean()

    stack = jax.ShapeDtypeStruct((24, 512, 512), np.float32)
    layers = rs.shard(stack if stacked else [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype)] * 24)
    compiled = rs.value_and_grad(loss).lower(layers, randoms(*((n, 512) for n in range(3, 19)))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.3 * 4 * stack.size
