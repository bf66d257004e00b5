"""Items as a source gives them, from whichever library."""

import json
import zlib
from typing import Any

import jax
import numpy as np

from raggedshard._base.leaves import is_inexact


def comes_from(value: Any, package: str) -> bool:
    """Without importing the package."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def copied(item: Any) -> Any:
    """A source may fill one buffer again for its next item, before this one is packed."""
    if type(item) is np.ndarray:
        return item.copy()
    leaves, treedef = jax.tree.flatten(item)
    return treedef.unflatten(
        leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone() if comes_from(leaf, "torch") else leaf
        for leaf in leaves
    )


def digest(items: Any) -> int:
    """Of shapes, strings and leading values. Floats count roughly, as another machine may round them otherwise."""
    facts = []
    for leaf in jax.tree.leaves(items):
        if isinstance(leaf, str):
            facts.append(str(leaf))
        elif isinstance(leaf, (int, float)) or hasattr(leaf, "__array__"):
            try:
                values = np.asarray(leaf)
            except (TypeError, RuntimeError):  # A key, or a leaf that packing will refuse by name.
                continue
            if values.dtype.kind != "O":
                first = values.flat[:4].tolist()
                facts.append((values.shape, [f"{x:.2g}" for x in first] if is_inexact(values.dtype) else first))
    return zlib.crc32(json.dumps(facts, default=str).encode())
