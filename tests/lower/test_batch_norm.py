"""A small ResNet with live batch statistics and dropout, in Equinox and in Linen. `test_flax.py` has NNX's."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, mesh_of, randoms
from tests.optional import require

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
IMAGES = randoms(*((1, 3 + i % 4, 4 + i % 3) for i in range(10)))
EXAMPLES = [(image + i % 2, np.int32(i % 2)) for i, image in enumerate(IMAGES)]
ALIKE = [(image, np.int32(i % 2)) for i, image in enumerate(randoms(*[(1, 4, 4)] * 3))]
ACROSS = {"has_aux": True, "axis_name": "batch", "out_axes": None}


def twenty_steps(step, state):
    """Half the batches are short."""
    shapes, losses = [x.shape for x in IMAGES], []
    loader = rs.Loader(EXAMPLES, batch_size=6, shuffle=True, shapes=shapes, buckets=1, mesh=mesh_of(3))
    keys = [jax.random.fold_in(KEY, number) for number in range(20)]
    with compiles() as seen:
        for key, batch in zip(keys, (batch for _ in range(10) for batch in loader), strict=True):
            state, loss = step(state, batch, key)
            losses.append(float(loss))
    assert len(seen) <= 2 and np.mean(losses[-4:]) < 0.6 * np.mean(losses[:4])


class ResNet(eqx.Module):
    stem: eqx.nn.Conv2d
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self):
        self.stem, self.conv = eqx.nn.Conv2d(1, 4, 1, key=KEY), eqx.nn.Conv2d(4, 4, 3, padding=1, key=KEY)
        self.norm, self.head = eqx.nn.BatchNorm(4, "batch", mode="batch"), eqx.nn.Linear(4, 2, key=KEY)

    def __call__(self, x, state, key):
        y, state = self.norm(self.conv(x := self.stem(x)), state)
        return self.head(eqx.nn.Dropout(0.1)(jax.nn.relu(x + y).mean(axis=(1, 2)), key=key)), state


def test_equinox():
    def loss(model, example, state, key):
        logits, state = model(example[0], state, key)
        return -jax.nn.log_softmax(logits)[example[1]], state

    @rs.jit
    def step(carry, batch, key):
        model, state, moments = carry
        gradient = rs.value_and_grad(loss, in_axes=(None, 0, None), **ACROSS)
        (value, state), grads = gradient(model, batch, state, rs.PerItem(key))
        updates, moments = optimiser.update(grads, moments)
        return (eqx.apply_updates(model, updates), state, moments), value

    (model, state), optimiser = eqx.nn.make_with_state(ResNet)(), optax.adam(0.05)
    twenty_steps(step, (model, state, optimiser.init(eqx.filter(model, eqx.is_array))))


def test_linen():
    nn, train_state = require("flax.linen"), require("flax.training.train_state")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Conv(4, (1, 1))(x.transpose(1, 2, 0))
            y = nn.BatchNorm(use_running_average=not train, axis_name="batch")(nn.Conv(4, (3, 3), use_bias=False)(x))
            return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x + y).mean(axis=(0, 1))))

    class State(train_state.TrainState):
        batch_stats: dict

    def loss(params, example, stats, key):
        variables = {"params": params, "batch_stats": stats}
        logits, new = Net().apply(variables, example[0], True, rngs={"dropout": key}, mutable=["batch_stats"])
        return -jax.nn.log_softmax(logits)[example[1]], new["batch_stats"]

    gradient = rs.value_and_grad(loss, in_axes=(None, 0, None), **ACROSS)

    @rs.jit
    def step(state, batch, key):
        (value, stats), grads = gradient(state.params, batch, state.batch_stats, rs.PerItem(key))
        return state.apply_gradients(grads=grads, batch_stats=stats), value

    variables = jax.jit(lambda: Net().init(KEY, IMAGES[0], False))()
    twenty_steps(step, State.create(apply_fn=None, tx=optax.adam(0.05), **variables))

    def by_vmap(params):
        keys, stacked = jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.arange(3)), tuple(map(np.stack, zip(*ALIKE)))
        mapped = jax.vmap(loss, (None, 0, None, 0), (0, None), axis_name="batch")
        losses, stats = mapped(params, stacked, variables["batch_stats"], keys)
        return losses.mean(), stats

    got = gradient(variables["params"], ALIKE, variables["batch_stats"], rs.PerItem(KEY))
    assert_same(got, jax.jit(jax.value_and_grad(by_vmap, has_aux=True))(variables["params"]))
