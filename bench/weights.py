"""Puts a model's weights on the devices once, in the form that is cheapest to pass to `jax.jit`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Weights = list[jax.Array]


def replicate(tree: Any, mesh: Mesh) -> Any:
    """The tree, with a copy of each array on every device."""
    arrays, static = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.device_put(arrays, NamedSharding(mesh, PartitionSpec())), static)


def flatten(model: Any) -> tuple[Weights, Callable[[Weights], Any]]:
    """A flat list of arrays, which `jax.jit` dispatches without running Python, and the way back."""
    arrays, static = eqx.partition(model, eqx.is_array)
    weights, structure = jax.tree.flatten(arrays)
    return weights, lambda weights: eqx.combine(jax.tree.unflatten(structure, weights), static)
