"""Draws a model's weights, and puts them on the devices once, in the form that is cheapest to pass to `jax.jit`."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Weights = list[jax.Array]


def draw(make: Callable[[jax.Array], Any], seed: int) -> Any:
    """`make`'s model, with weights from NumPy: its own initialisers would take seconds to compile in each process."""
    rng = np.random.default_rng(seed)

    def fill(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        noise = rng.standard_normal(leaf.shape, dtype=np.float32)
        if path[-1].name == "bias":
            return jax.device_put(0.1 * noise)
        return jax.device_put(1 + 0.1 * noise if leaf.ndim == 1 else noise / math.sqrt(noise[0].size))

    return jax.tree.map_with_path(fill, eqx.filter_eval_shape(lambda: make(jax.random.key(0))))


def in_dtype(dtype: np.dtype, tree: Any) -> Any:
    """With its floating-point arrays converted."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """The tree, with a copy of each array on every device."""
    arrays, static = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.device_put(arrays, NamedSharding(mesh, PartitionSpec())), static)


def on_each_device(weights: Weights, mesh: Mesh) -> list[Weights]:
    """A call with one of these lists runs on that list's device."""
    return [jax.device_put(weights, device) for device in mesh.devices.flat]


def flatten(model: Any) -> tuple[Weights, Callable[[Weights], Any]]:
    """A flat list of arrays, which `jax.jit` dispatches without running Python, and the way back."""
    arrays, static = eqx.partition(model, eqx.is_array)
    weights, structure = jax.tree.flatten(arrays)
    return weights, lambda weights: eqx.combine(jax.tree.unflatten(structure, weights), static)
