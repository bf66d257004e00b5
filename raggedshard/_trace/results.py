"""What a traced function returns, split into arrays and static structure."""

from typing import Any

import jax
import jax.numpy as jnp

from raggedshard._core.leaves import Structure, is_array, outside_modules, split
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.numbers import is_of_sizes


def split_result(result: Any) -> tuple[Structure, list[jax.Array]]:
    """As under `jit`, a Python number or a size becomes an array, except inside an Equinox module."""
    leaves, treedef = jax.tree.flatten(result)
    are_data = outside_modules(treedef)
    if any(is_of_sizes(leaf) and not is_data for leaf, is_data in zip(leaves, are_data)):
        raise UnmaskableError("a size stays static in an Equinox module of the result; give it jnp.asarray of the size")
    converted = [
        jnp.asarray(leaf)
        if is_array(leaf) or is_of_sizes(leaf) or (is_data and type(leaf) in (bool, int, float, complex))
        else leaf
        for leaf, is_data in zip(leaves, are_data)
    ]
    return split(treedef.unflatten(converted), "The function's result")
