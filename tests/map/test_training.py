"""Whole training runs, against the per-item loop on one device."""

import collections
import functools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import raggedshard as rs
from tests import zoo
from tests.helpers import compiles, mesh_of, padded_items

pytestmark = pytest.mark.slow

STEPS = 20
OPTIM = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(3e-3))
TASKS = {
    "cnn": (zoo.CNN, lambda seed: zoo.images([(9, 14), (12, 7), (5, 11)], seed)),
    "transformer": (zoo.Transformer, lambda seed: zoo.sentences([9, 4, 13], seed)),
}


def fresh_keys():
    """A step that donates its arguments deletes its key."""
    return list(jax.random.split(jax.random.key(1), STEPS))


def loss_of_one(model, item, key):
    return -jax.nn.log_softmax(model(item[0], key))[item[1]]


def examples(task, step):
    """From 3 to 6 items. They repeat three shapes, or the loop's compiles would take minutes."""
    inputs = (TASKS[task][1](step) + TASKS[task][1](step + STEPS))[: 6 - step % 4]
    return [(x, np.int32((i + step) % 3)) for i, x in enumerate(inputs)]


def start(task):
    model = TASKS[task][0](jax.random.key(0))
    return model, OPTIM.init(eqx.filter(model, eqx.is_array))


def update(model, state, grads):
    updates, state = OPTIM.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state


def step(model, state, batch, key):
    loss, grads = rs.value_and_grad(loss_of_one, fallback="error")(model, batch, rs.PerItem(key))
    return *update(model, state, grads), loss


@functools.cache
def reference(task):
    one = eqx.filter_jit(eqx.filter_value_and_grad(loss_of_one))
    (model, state), losses = start(task), []
    for number, key in enumerate(fresh_keys()):
        each = [one(model, item, jax.random.fold_in(key, i)) for i, item in enumerate(examples(task, number))]
        loss, grads = jax.tree.map(lambda *values: np.mean(values, 0), *each)
        model, state = eqx.filter_jit(update)(model, state, grads)
        losses.append(loss)
    return losses


def train(task, jitted, model, state, mesh, steps=range(STEPS), keys=None):
    keys = keys or fresh_keys()
    losses = []
    for number in steps:
        items = examples(task, number)
        batch = rs.pack(items, mesh=mesh, buckets=1)
        assert padded_items(batch.plan, items) >= 2
        model, state, loss = jitted(model, state, batch, keys[number])
        losses.append(float(loss))
    return model, state, losses


@pytest.mark.parametrize(
    ("task", "sharded", "devices"),
    [  # Every pair of these three choices occurs.
        (task, (i + j) % 2 == 0, devices) for i, task in enumerate(TASKS) for j, devices in enumerate([1, 3, 8, (4, 2)])
    ],
    ids=str,
)
def test_twenty_steps_give_the_loops_losses(task, sharded, devices):
    mesh = jax.make_mesh(devices, ("data", "model")) if devices == (4, 2) else mesh_of(devices)
    expected, initial, keys = reference(task), start(task), fresh_keys()
    with compiles() as seen:
        jitted = rs.jit(step, donate=True) if sharded else eqx.filter_jit(step)
        model, _, losses = train(task, jitted, *(rs.shard(initial, mesh=mesh) if sharded else initial), mesh, keys=keys)
    np.testing.assert_allclose(losses, expected, atol=1e-4, rtol=0)
    assert len(seen) <= (1 if sharded else 2)
    assert isinstance(model.head.weight, rs.ShardedArray) == sharded


def test_saved_on_eight_devices_and_resumed_on_three(tmp_path):
    *trained, first = train("cnn", rs.jit(step), *rs.shard(start("cnn"), mesh=mesh_of(8)), mesh_of(8), range(9))
    eqx.tree_serialise_leaves(tmp_path / "checkpoint.eqx", rs.unshard(tuple(trained)))
    loaded = rs.shard(eqx.tree_deserialise_leaves(tmp_path / "checkpoint.eqx", start("cnn")), mesh=mesh_of(3))
    *_, second = train("cnn", rs.jit(step), *loaded, mesh_of(3), range(9, STEPS))
    np.testing.assert_allclose(first + second, reference("cnn"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("devices", [3, 8])
def test_each_device_holds_its_even_share_between_steps(devices):
    model = eqx.nn.MLP(1001, 11, 1777, 3, key=jax.random.key(0), final_activation=lambda x: x)
    model = (model, eqx.nn.Linear(1201, 1601, key=jax.random.key(1)))
    whole = model, OPTIM.init(eqx.filter(model, eqx.is_array))
    assert sum(x.size for x in jax.tree.leaves(model) if eqx.is_array(x)) > 10**7

    def big_step(model, state, batch):
        _, grads = rs.value_and_grad(lambda model, x: jax.vmap(model[0])(x).mean())(model, batch)
        return update(model, state, grads)

    batch = rs.pack([np.ones((n, 1001), np.float32) for n in (1, 2)], mesh=mesh_of(devices), buckets=1)
    after = rs.jit(big_step, donate=True)(*rs.shard(whole, mesh=mesh_of(devices)), batch)
    held = collections.Counter()
    for array in filter(eqx.is_array, jax.tree.leaves(after)):
        stored = array.data if isinstance(array, rs.ShardedArray) else array
        held.update({shard.device: shard.data.nbytes for shard in stored.addressable_shards})
    even = sum(x.nbytes for x in jax.tree.leaves(whole) if eqx.is_array(x)) / devices
    assert len(held) == devices and max(held.values()) <= 1.1 * even
