"""Which leaves of a tree a checkpoint holds, and under which names."""

import enum
import functools
import gc
import posixpath
import types
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, SequenceKey

from raggedshard._batch.batch import Batch
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_array, is_key, locate
from raggedshard._jax.types import PyTreeDef
from raggedshard._sharded.array import is_abstract

_NO_DATA = (types.ModuleType, types.FrameType, enum.Enum, jax.sharding.Mesh, jax.sharding.Sharding)


def name(path: KeyPath) -> str:
    return locate("The tree", jax.tree_util.keystr(path))


def address(path: KeyPath) -> tuple[str, ...]:
    """A path as Orbax stores it, which does not tell an attribute from a key."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def is_plain(leaf: object) -> bool:
    """Whether it is a Python value that is stored."""
    kinds = int, float, complex, str, bytes, bytearray
    return isinstance(leaf, kinds) and not isinstance(leaf, (enum.Enum, np.number))


def is_stored(leaf: object) -> bool:
    return is_plain(leaf) or is_array(leaf) or is_abstract(leaf)


def _is_function(value: object) -> bool:
    kinds = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
    return isinstance(value, kinds) or (callable(value) and hasattr(value, "__wrapped__"))


def hides_arrays(leaf: object) -> bool:
    """Whether it is data that holds some, as a plain dataclass may. A function's arrays are part of the function."""
    waiting = [leaf]
    seen = set()
    while waiting:
        value = waiting.pop()
        is_any_array = hasattr(type(value), "__array__") and not isinstance(value, np.generic)
        if is_any_array or isinstance(value, jax.Ref):
            return True
        if id(value) not in seen and not (_is_function(value) or isinstance(value, _NO_DATA)):
            seen.add(id(value))
            waiting += gc.get_referents(value)
    return False


def _children(node: object) -> list[tuple[KeyPath, object]]:
    return jax.tree.leaves_with_path(node, lambda child: child is not node)


def _has_mixed_keys(node: object) -> bool:
    return len({isinstance(path[0], SequenceKey) for path, _ in _children(node) if path}) > 1


def without_mixed_keys(tree: object) -> object:
    """Orbax saves a node with both positions and names, such as `nnx.List`, but cannot read it. It becomes a dict."""

    def as_dict(node: object) -> object:
        if not _has_mixed_keys(node):
            return node
        return {address(path)[0]: without_mixed_keys(child) for path, child in _children(node)}

    return jax.tree.map(as_dict, tree, is_leaf=_has_mixed_keys)


def generators(tree: Any) -> dict[str, str]:
    """The dtypes of its random keys, by name. Their data does not tell."""
    arrays = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf) or is_abstract(leaf)]
    return {".".join(address(path)): str(leaf.dtype) for path, leaf in arrays if is_key(leaf.dtype)}


def leaves_of(tree: object) -> tuple[list[tuple[KeyPath, object]], PyTreeDef]:
    """The leaves with their paths, and the structure."""
    keyed, treedef = jax.tree.flatten_with_path(tree, lambda node: isinstance(node, Batch))
    places: dict[str, KeyPath] = {}
    for path, leaf in keyed:
        if isinstance(leaf, Batch):
            raise RaggedError(f"{name(path)} is a Batch, whose layout suits only its own devices. Use rs.unpack first.")
        if type(leaf).__name__ == "Loader" and hasattr(leaf, "state"):  # Its place would be lost in silence.
            raise RaggedError(f"{name(path)} is a Loader. Save ocp.args.JsonSave(loader.state()) beside the tree.")
        if is_stored(leaf):
            place = posixpath.normpath(".".join(address(path))).lstrip("/")  # Orbax makes a file name of it.
            if place in places:
                raise RaggedError(
                    f"{name(path)} and the leaf {jax.tree_util.keystr(places[place])} both have the name {place!r} "
                    "in Orbax, which would keep only one of them. Rename a key."
                )
            places[place] = path
    return keyed, treedef
