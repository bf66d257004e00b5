"""What a traced function returns, split into arrays and static structure."""

from typing import Any

import jax
import jax.numpy as jnp

from raggedshard._core.leaves import Structure, is_array, outside_modules, split
from raggedshard._trace.numbers import is_of_sizes


def split_result(result: Any) -> tuple[Structure, list[jax.Array]]:
    """As under `jit`, a Python number or a size becomes an array, except inside an Equinox module."""
    leaves, treedef = jax.tree.flatten(result)
    converted = [
        jnp.asarray(leaf)
        if is_array(leaf) or is_of_sizes(leaf) or (is_data and type(leaf) in (bool, int, float, complex))
        else leaf
        for leaf, is_data in zip(leaves, outside_modules(treedef))
    ]
    return split(treedef.unflatten(converted), "The function's result")
