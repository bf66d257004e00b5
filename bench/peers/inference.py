"""Contenders that map a model over a batch of host items, and return a list of host results."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import raggedshard as rs
from bench.harness.measure import Runner
from bench.peers import padding
from bench.workloads.catalogue import Domain
from bench.workloads.weights import Weights, flatten, on_each_device, replicate

TOLERANCE = 1e-4


def automatic(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    if domain.tree:
        return partial(rs.tree_map, replicate(model, mesh), mesh=mesh, fallback="error")
    return rs.map(replicate(model, mesh), mesh=mesh, fallback="error")


def apply_by_hand(domain: Domain, model: Any, item: Any) -> Any:
    """The hand-masked model, on an item whose leaves are `rs.Padded`."""
    leaves, structure = jax.tree.flatten(item, is_leaf=lambda leaf: isinstance(leaf, rs.Padded))
    shape = tuple(size for leaf in leaves for size in leaf.shape)
    result = domain.masked(model, jax.tree.unflatten(structure, [leaf.data for leaf in leaves]), shape)
    return rs.Padded(result, shape) if domain.tree else result


def by_hand(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    model = replicate(model, mesh)
    if domain.tree:
        return partial(rs.tree_map, lambda leaf: apply_by_hand(domain, model, leaf), padding="manual", mesh=mesh)
    mapped = rs.map(lambda *args: apply_by_hand(domain, *args), in_axes=(None, 0), padding="manual", mesh=mesh)
    return partial(mapped, model)


def loop(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """Items are dealt to the mesh's devices in turn: a program per shape and device. Nothing waits until the end."""
    weights, rebuild = flatten(model)
    # A call runs where its weights are, used or not. A model with none gets one to that end.
    copies = on_each_device(weights or [jax.numpy.zeros(())], mesh)
    apply = jax.jit(lambda copy, x: rebuild(copy[: len(weights)])(x), keep_unused=True)
    return lambda items: _fetch(list(map(apply, itertools.cycle(copies), items)))


def whole_tree(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """One program for all leaves, as an optimiser's update is usually compiled."""
    apply = jax.jit(lambda tree: jax.tree.map(model, tree))
    return lambda tree: _fetch(apply(tree))


def padded(rule: padding.Rule, model: Any, domain: Domain, mesh: Mesh) -> Runner:
    weights, rebuild = flatten(replicate(model, mesh))
    rows = PartitionSpec("data")

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows)
    def apply(weights: Weights, data: Any, shapes: jax.Array) -> jax.Array:
        return jax.vmap(partial(domain.masked, rebuild(weights)))(data, shapes)

    def run(items: list[Any]) -> list[np.ndarray]:
        pending = [
            (launch.indices, apply(weights, launch.data, launch.shapes))
            for launch in padding.launches(items, rule, domain, mesh)
        ]
        order = np.argsort(np.concatenate([indices for indices, _ in pending]))
        blocks = [np.asarray(out)[: len(indices)] for indices, out in pending]
        if not domain.tree:
            return list(np.concatenate(blocks)[order])
        results = [result for block in blocks for result in block]
        return [results[row][tuple(map(slice, item.shape))] for row, item in zip(order, items)]

    return run


def _fetch(results: list[jax.Array]) -> list[np.ndarray]:
    """On a CPU there is no copy for `device_get` to start early, and its bookkeeping would weigh on tiny items."""
    return list(map(np.asarray, results)) if jax.default_backend() == "cpu" else jax.device_get(results)


CONTENDERS: dict[str, Callable[[Any, Domain, Mesh], Runner]] = {
    "raggedshard": automatic,
    "by-hand": by_hand,
    "loop": loop,
    "round-robin": loop,
    "whole-tree": whole_tree,
    "batch-max": partial(padded, padding.batch_maximum),
    "powers-of-two": partial(padded, padding.powers_of_two),
}
