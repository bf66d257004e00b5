"""Contenders that map a model over a batch of host items, and return a list of host results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import raggedshard as rs
from bench import padding
from bench.measure import Runner
from bench.weights import Weights, flatten, replicate
from bench.workloads import Domain

TOLERANCE = 1e-4


def automatic(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    return rs.map(replicate(model, mesh), mesh=mesh, fallback="error")


def by_hand(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    def apply(model: Any, item: rs.Padded) -> jax.Array:
        return domain.masked(model, item.data, item.shape)

    mapped = rs.map(apply, in_axes=(None, 0), padding="manual", mesh=mesh)
    return partial(mapped, replicate(model, mesh))


def loop(model: Any, domain: Domain, mesh: Mesh) -> Runner:
    """One program per shape, on one device. Nothing waits until every item is dispatched."""
    weights, rebuild = flatten(model)
    apply = jax.jit(lambda weights, x: rebuild(weights)(x))
    return lambda items: jax.device_get([apply(weights, x) for x in items])


def padded(rule: padding.Rule, model: Any, domain: Domain, mesh: Mesh) -> Runner:
    weights, rebuild = flatten(replicate(model, mesh))
    rows = PartitionSpec("data")

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows)
    def apply(weights: Weights, data: jax.Array, shapes: jax.Array) -> jax.Array:
        return jax.vmap(partial(domain.masked, rebuild(weights)))(data, shapes)

    def run(items: list[np.ndarray]) -> list[np.ndarray]:
        pending = [
            (launch.indices, apply(weights, launch.data, launch.shapes))
            for launch in padding.launches(items, rule, domain, mesh)
        ]
        results = {index: row for indices, out in pending for index, row in zip(indices, np.asarray(out))}
        return [results[index] for index in range(len(items))]

    return run


CONTENDERS: dict[str, Callable[[Any, Domain, Mesh], Runner]] = {
    "raggedshard": automatic,
    "by-hand": by_hand,
    "loop": loop,
    "batch-max": partial(padded, padding.batch_maximum),
    "powers-of-two": partial(padded, padding.powers_of_two),
}
