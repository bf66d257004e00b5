"""Contenders that take one Adam step on a batch of host items, and return the mean loss and gradients.

Every step starts from the same weights, so that all contenders and all repeats do the same work.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import raggedshard as rs
from bench.harness.measure import Runner
from bench.peers.batchings import BATCHINGS, MakeBatching
from bench.peers.inference import apply_by_hand
from bench.workloads.catalogue import Domain
from bench.workloads.weights import Weights, flatten, on_each_device, replicate

Answer = tuple[Any, Weights]  # A loss and its gradients.

# For the loss and the gradients. Rounding can flip a ReLU or the winner of a max pool, which leaves the
# loss alone but moves a gradient by about 1e-3.
TOLERANCE = (1e-4, 1e-2)

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def automatic(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    return _stepper(rs.value_and_grad(domain.loss, mesh=mesh, fallback="error"), replicate(model, mesh))


def by_hand(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    def masked_loss(model: Any, item: Any) -> jax.Array:
        if domain.own_loss:
            return apply_by_hand(domain, model, item)
        x, label = item
        return _cross_entropy(apply_by_hand(domain, model, x), label)

    return _stepper(rs.value_and_grad(masked_loss, padding="manual", mesh=mesh), replicate(model, mesh))


def loop(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """Items are dealt to the mesh's devices in turn. Each adds to its own donated sum, and the first adds those."""
    weights, rebuild = flatten(model)
    copies = on_each_device(weights, mesh)
    zeros = jax.jit(lambda weights: (jnp.zeros(()), [jnp.zeros_like(w) for w in weights]), keep_unused=True)
    mean = jax.jit(lambda totals, count: jax.tree.map(lambda *xs: sum(xs) / count, *totals))
    update = _updater(copies[0])

    @partial(jax.jit, donate_argnums=0)
    def add(total: Answer, weights: Weights, item: Any) -> Answer:
        answer = jax.value_and_grad(lambda weights: domain.loss(rebuild(weights), item))(weights)
        return jax.tree.map(jnp.add, total, answer)

    def run(items: list[Any]) -> Answer:
        totals = [zeros(copy) for copy in copies]
        for turn, item in zip(itertools.cycle(range(mesh.size)), items):
            totals[turn] = add(totals[turn], copies[turn], item)
        return update(mean([totals[0], *jax.device_put(totals[1:], mesh.devices.flat[0])], len(items)))

    return run


def plain_jit(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """The loss and gradients of the first item alone: the unit of start-up."""
    weights, rebuild = flatten(model)
    _updater(weights)  # It loads the compiler, which the contenders therefore do off the clock too.
    gradient = jax.jit(jax.value_and_grad(lambda weights, item: domain.loss(rebuild(weights), item)))
    return lambda items: jax.block_until_ready(gradient(weights, items[0]))


def batched(make: MakeBatching, model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """Each device adds to its own donated sum, and the devices meet once a batch."""
    batching = make(model, domain, mesh)
    weights, rebuild = flatten(replicate(model, mesh))
    rows, shared = PartitionSpec("data"), PartitionSpec()
    zeros = jax.jit(
        lambda: (jnp.zeros(mesh.size), [jnp.zeros((mesh.size, *w.shape)) for w in weights]),
        out_shardings=NamedSharding(mesh, rows),
    )
    mean = jax.jit(
        lambda total, count: jax.tree.map(lambda x: x.sum(axis=0) / count, total),
        out_shardings=NamedSharding(mesh, shared),
    )
    update = _updater(weights)

    def summed_loss(weights: Weights, data: Any, shapes: jax.Array, labels: jax.Array) -> jax.Array:
        results = batching.forward(rebuild(weights), data, shapes)
        losses = results if domain.own_loss else _cross_entropy(results, jnp.maximum(labels, 0))
        return jnp.sum(losses, where=labels >= 0)

    @partial(jax.jit, donate_argnums=0)
    @partial(jax.shard_map, mesh=mesh, in_specs=(rows, shared, rows), out_specs=rows, check_vma=False)
    def add(total: Answer, weights: Weights, batch: tuple[Any, jax.Array, jax.Array]) -> Answer:
        return jax.tree.map(lambda a, b: a + b[None], total, jax.value_and_grad(summed_loss)(weights, *batch))

    def run(items: list[Any]) -> Answer:
        total, (inputs, all_labels) = zeros(), split_labels(items, domain)
        for launch in batching.launches(inputs):
            labels = np.full(len(launch.shapes), -1, np.int32)  # -1 marks filler.
            labels[launch.slots] = all_labels[launch.indices]
            total = add(total, weights, (launch.data, launch.shapes, labels))
        return update(mean(total, len(items)))

    return run


def split_labels(items: list[Any], domain: Domain) -> tuple[list[Any], np.ndarray]:
    """The inputs and their labels, which are zeros where the loss needs none."""
    if domain.own_loss:
        return items, np.zeros(len(items), np.int32)
    return [x for x, _ in items], np.array([label for _, label in items])


def _stepper(value_and_grad: Callable[..., Any], model: Any) -> Runner:
    update = _updater(flatten(model)[0])

    def run(items: list[Any]) -> Answer:
        value, grads = value_and_grad(model, items)
        return update((value, jax.tree.leaves(grads)))

    return run


def _updater(weights: Weights) -> Callable[[Answer], Answer]:
    """A function that waits for the new weights and fetches the loss. Gradients stay on the devices.

    It is compiled here, off the clock: it is the same for every contender, and no part of anyone's start-up.
    """
    optimiser = optax.adam(1e-3)
    state = jax.jit(optimiser.init, keep_unused=True)(weights)

    @jax.jit
    def step(weights: Weights, state: Any, grads: Weights) -> Any:
        updates, state = optimiser.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    def update(answer: Answer) -> Answer:
        value, grads = answer
        jax.block_until_ready(step(weights, state, grads))
        return np.asarray(value), grads

    jax.block_until_ready(step(weights, state, weights))
    return update


CONTENDERS: dict[str, Callable[[Any, Domain, Mesh], Runner]] = {
    "raggedshard": automatic,
    "by-hand": by_hand,
    "loop": loop,
    "round-robin": loop,
    **{name: partial(batched, make) for name, make in BATCHINGS.items()},
}
