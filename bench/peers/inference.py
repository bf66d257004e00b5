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
from bench.peers.batchings import BATCHINGS, MakeBatching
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


def plain_jit(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """The first item alone: the unit of start-up."""
    weights, rebuild = flatten(model)
    apply = jax.jit(lambda weights, x: rebuild(weights)(x))
    return lambda items: np.asarray(apply(weights, items[0]))


def whole_tree(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """One program for all leaves, as an optimiser's update is usually compiled."""
    apply = jax.jit(lambda tree: jax.tree.map(model, tree))
    return lambda tree: _fetch(apply(tree))


def batched(make: MakeBatching, model: Any, domain: Domain, mesh: Mesh) -> Runner:
    batching = make(model, domain, mesh)
    weights, rebuild = flatten(replicate(model, mesh))
    sharded = PartitionSpec("data")

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(PartitionSpec(), sharded, sharded), out_specs=sharded)
    def apply(weights: Weights, data: Any, shapes: jax.Array) -> jax.Array:
        return batching.forward(rebuild(weights), data, shapes)

    def run(items: list[Any]) -> list[np.ndarray]:
        pending = [
            (launch.indices, launch.slots, apply(weights, launch.data, launch.shapes))
            for launch in batching.launches(items)
        ]
        rows, first = np.empty(len(items), int), 0  # Where each item's result is, among those of all launches.
        for indices, slots, out in pending:
            rows[indices] = first + slots
            first += len(out)
        blocks = [np.asarray(out) for _, _, out in pending]
        if not domain.tree:
            return list(np.concatenate(blocks).take(rows, axis=0))
        results = [result for block in blocks for result in block]
        return [results[row][tuple(map(slice, item.shape))] for row, item in zip(rows, items)]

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
    **{name: partial(batched, make) for name, make in BATCHINGS.items()},
}
