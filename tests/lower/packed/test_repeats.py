"""A scan over layers stays a loop, and still runs packed."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, packing, profile, randoms, staged_traces
from tests.optional import require

pytestmark = pytest.mark.slow

LAYERS = 3
STACK, OTHER, TIED, GAINS = randoms((LAYERS, 4, 4), (LAYERS, 4, 4), (4, 4), (LAYERS, 4), seed=1)
WEIGHTS = {"stack": STACK / 2, "other": OTHER / 2, "tied": TIED / 2, "gains": GAINS}
ITEMS = randoms((3, 4), (7, 4), (3, 4), (7, 4), (7, 4))


def attend(x, w):
    return x + jax.nn.dot_product_attention((x @ w)[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]


def over(layer, x, stacks, **options):
    return lax.scan(lambda x, own: (layer(x, own), None), x, stacks, **options)[0]


def with_outputs(w, x):
    """Each layer's rows are read after the loop, and a second loop scans over something made of them."""
    _, (rows, norms) = lax.scan(lambda x, w: (jnp.tanh(x @ w), (x, (x**2).mean())), x, w["stack"], reverse=True)
    return over(lambda y, own: jnp.tanh(y @ own[1] + own[0]), x * norms[0], (rows[::-1], w["other"]))


def with_state(w, x):
    """A key and a counter are the same for all items, and a scale is the item's own."""

    def layer(carry, own):
        x, key, count, scale = carry
        key, used = jax.random.split(key)
        x = jnp.tanh(x @ own + jax.random.normal(used, (4,))) * scale / count
        return (x, key, count + 1, scale + x.mean()), None

    x, _, count, scale = lax.scan(layer, (x, jax.random.key(0), 1, 1.0), w["stack"])[0]
    return x * count + scale


def with_memory(w, x):
    """Every layer reads what was made before the loop, and a mask with two ragged axes."""
    memory = jnp.tanh(x[1:] @ w["tied"])
    mask = jnp.tri(len(x), len(memory))
    return over(lambda x, own: x + (jnp.tanh(x @ own @ memory.T) * mask) @ memory, x, w["stack"])


def in_blocks(w, x):
    return over(lambda x, own: over(lambda x, gain: jnp.tanh(x @ own) * gain, x, w["gains"]), x, w["stack"])


FORMS = {
    "attention": lambda w, x: over(attend, x, w["stack"]),
    "checkpoint": lambda w, x: over(jax.checkpoint(attend), x, w["stack"]),
    "tied": lambda w, x: over(lambda x, gain: jnp.tanh(x @ w["tied"]) @ w["tied"].T * gain, x, w["gains"]),
    "by index": lambda w, x: lax.fori_loop(0, LAYERS, lambda i, x: jnp.tanh(x @ w["stack"][i]), x),
    "outputs": with_outputs,
    "state": with_state,
    "memory": with_memory,
    "blocks": in_blocks,
}


def loss_of(fn):
    return lambda w, x: (fn(w, x) ** 2).mean() + (w["other"] ** 2).sum() / 9


def mean_of(fn, weights, items=ITEMS):
    each = loop(eqx.filter_value_and_grad(fn), [weights] * len(items), items)
    return jax.tree.map(lambda *terms: sum(terms) / len(terms), *each)


def repeats_in(staged):
    return [stage.repeat.length for stage in staged.stages if stage.kind == "enter"]


@pytest.mark.parametrize("emitter", ["cpu", "gpu"])
@pytest.mark.parametrize("name", FORMS)
def test_a_scan_and_its_gradient_stay_loops(name, emitter):
    loss = loss_of(FORMS[name])
    with profile("gpu") if emitter == "gpu" else contextlib.nullcontext(), packing(), staged_traces() as staged:
        got = rs.value_and_grad(loss, mesh=mesh_of(2))(WEIGHTS, ITEMS)
    assert_same(got, mean_of(loss, WEIGHTS))
    assert repeats_in(staged[0]) == [LAYERS] * (4 if name == "outputs" else 2)


def test_results_and_derivatives_of_the_mapping_itself():
    def fn(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w + x @ TIED), x), x, w)

    def total(map_fn):
        return lambda w, items: sum((rows**2).sum() + last.sum() for last, rows in map_fn(w, items))

    mapped = rs.map(fn, in_axes=(None, 0), mesh=mesh_of(2))
    with packing(), staged_traces() as staged:
        got = jax.jit(jax.value_and_grad(total(mapped), (0, 1)))(STACK, ITEMS[:2])
    plain = total(lambda w, items: [fn(w, x) for x in items])
    assert_same(got, jax.jit(jax.value_and_grad(plain, (0, 1)))(STACK, ITEMS[:2]))
    assert [repeats_in(one) for one in staged] == [[LAYERS], [LAYERS] * 2]


def test_a_gradient_around_two_results_of_one_loop():
    def fn(w, x):
        y = over(lambda x, own: jnp.tanh(x @ own), x + jnp.tanh(x.mean(0) @ w["tied"]), w["stack"])
        return y, y.sum(0)

    def total(map_fn):
        return lambda w: sum((rows**2).sum() + pooled.max() for rows, pooled in map_fn(w, ITEMS[:2]))

    with packing(), staged_traces() as staged:
        got = jax.jit(jax.grad(total(rs.map(fn, in_axes=(None, 0), mesh=mesh_of(2)))))(WEIGHTS)
    assert_same(got, jax.jit(jax.grad(total(lambda w, items: [fn(w, x) for x in items])))(WEIGHTS))
    assert repeats_in(staged[1]) == [LAYERS] * 2


def test_real_weights_on_complex_rows():
    loss = loss_of(lambda w, x: over(lambda y, own: (y @ own) * 1j, x + 1j, w["stack"]).real)
    with packing():
        assert_same(rs.value_and_grad(loss, mesh=mesh_of(2))(WEIGHTS, ITEMS), mean_of(loss, WEIGHTS))


def test_each_items_own_gradient_of_a_tied_weight():
    fn = jax.grad(loss_of(FORMS["tied"]))
    with packing(), staged_traces() as staged:
        got = rs.map(fn, in_axes=(None, 0), mesh=mesh_of(2))(WEIGHTS, ITEMS)
    assert_same(got, loop(fn, [WEIGHTS] * len(ITEMS), ITEMS))
    assert repeats_in(staged[0]) == [LAYERS] * 2


def staged_for(fn, weights=WEIGHTS):
    with packing(), staged_traces() as staged:
        rs.value_and_grad(fn).plan(weights, ITEMS)
    return staged[0]


@pytest.mark.parametrize("layer", [lambda x, gain: (x @ TIED) * gain, lambda x, _: jnp.tanh(x @ TIED)[::-1]])
def test_a_scan_over_constants_that_scales_or_reverses_its_rows_stays_a_loop(layer):
    assert repeats_in(staged_for(lambda w, x: over(layer, x @ w["tied"], GAINS).sum())) == [LAYERS] * 2


def test_the_checkpoint_policy_decides_what_is_kept():
    def kept(transform):
        layer = transform(lambda x, w: jnp.sin(jnp.sin(x @ w) @ w.T) @ w)
        return len(staged_for(lambda w, x: over(layer, x, w["stack"]).sum()).kept)

    dots = jax.checkpoint_policies.dots_saveable
    assert kept(jax.checkpoint) == 1
    assert kept(lambda layer: jax.checkpoint(layer, policy=dots)) == 3


def test_depth_adds_no_stage_and_its_work_is_counted():
    shallow, deep = (staged_for(lambda w, x: over(attend, x, w).sum(), np.ones((n, 4, 4), "f")) for n in (4, 40))
    lengths = np.array([[7]])
    assert len(deep.stages) == len(shallow.stages)
    assert 8 < deep.packed_work(lengths) / shallow.packed_work(lengths) <= 10
    assert deep.padded_work(lengths) / shallow.padded_work(lengths) == pytest.approx(10, 0.01)


def test_attention_in_a_repeat_is_fused():
    with profile("gpu"):
        stages = staged_for(loss_of(FORMS["checkpoint"])).stages
    assert [stage.steps for stage in stages if stage.kind == "attention"] == [LAYERS] * 2


def test_a_scan_is_unrolled_if_it_asks_to_be_or_carries_two_ragged_axes():
    def square(w, x):
        def layer(carry, w):
            return (carry[1] @ carry[0] @ w, jnp.tanh(carry[0] @ carry[0].T)), None

        return lax.scan(layer, (x, jnp.tanh(x @ x.T)), w["stack"])[0][0].mean()

    assert not repeats_in(staged_for(lambda w, x: over(attend, x, w["stack"], unroll=True).sum()))
    with packing(), staged_traces() as staged:
        assert_same(rs.value_and_grad(square, mesh=mesh_of(2))(WEIGHTS, ITEMS), mean_of(square, WEIGHTS))
    assert not repeats_in(staged[0])


def test_equinox_layers():
    layers = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(jax.random.split(jax.random.key(0), LAYERS))

    def loss(layers, x):
        return over(eqx.filter_checkpoint(lambda x, layer: jnp.tanh(jax.vmap(layer)(x))), x, layers).sum()

    assert repeats_in(staged_for(loss, layers)) == [LAYERS] * 2


def test_linen_layers():
    linen = require("flax.linen")

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return jnp.tanh(linen.Dense(4)(x)), None

    model = linen.scan(linen.remat(Layer), variable_axes={"params": 1}, split_rngs={"params": True}, length=LAYERS)()
    weights = jax.eval_shape(model.init, jax.random.key(0), ITEMS[0], None)
    assert repeats_in(staged_for(lambda w, x: model.apply(w, x, None)[0].sum(), weights)) == [LAYERS] * 2


def test_nnx_layers():
    nnx = require("flax.nnx")
    layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), LAYERS))

    def loss(layers, x):
        return nnx.scan(lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, layers
        ).sum()

    assert repeats_in(staged_for(loss, layers)) == [LAYERS] * 2
