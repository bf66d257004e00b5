"""Flax under `rs.jit`: NNX objects are changed for the caller, and a Linen `TrainState`'s step is traced."""

from typing import Any, NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath

from raggedshard._core.leaves import is_array
from raggedshard._interop import flax
from raggedshard._jax.types import PyTreeDef
from raggedshard._sharded.array import ShardedArray
from raggedshard._sharded.contents import Call
from raggedshard._sharded.notices import Notices
from raggedshard._sharded.shard import UNITS, is_unit

Tree = TypeVar("Tree")


def with_traced_steps(leaves: list[object], treedef: PyTreeDef) -> list[object]:
    """`TrainState.create` starts the step as the Python 0, which would stay a number and compile at every step."""
    if int not in map(type, leaves):
        return leaves
    leaves = list(leaves)
    for node in jax.tree.leaves(treedef.unflatten(range(len(leaves))), flax.is_train_state):
        if flax.is_train_state(node) and type(node.step) is int and type(leaves[node.step]) is int:
            leaves[node.step] = jax.device_put(leaves[node.step])
    return leaves


class Updated(NamedTuple):
    """A result, with what the function did to NNX objects. Both are untied."""

    changes: flax.Changes
    result: object

    def deliver(self, graph: flax.Graph) -> object:
        """Change the caller's objects, and return the result, which may refer to them."""
        result, edits = graph.tie((self.result, self.changes.edits), UNITS)
        graph.apply(self.changes._replace(edits=edits))
        return result


def _in_layout_of(old: object, new: Tree) -> Tree:
    """`new`, sharded wherever `old` has a `ShardedArray` of the same shape."""
    splits = {path: leaf._split for path, leaf in jax.tree.leaves_with_path(old, is_unit) if type(leaf) is ShardedArray}

    def place(path: KeyPath, leaf: Any) -> object:
        split = splits.get(path)
        return ShardedArray(split.pad(leaf), split) if split and is_array(leaf) and leaf.shape == split.shape else leaf

    return jax.tree.map_with_path(place, new, is_leaf=is_unit) if splits else new


def call_in_place(plain: Call, stored: Call, donated: bool, notices: Notices) -> object:
    """Under `jit`, make the untied call `plain`, which is `stored` with true arrays.

    Returns the result, as an `Updated` if the caller has work to do. Objects that were `donated` get all their arrays.
    """
    graph = flax.Graph()
    fn = graph.tie(plain[0], UNITS)
    own = len(graph.objects)
    args, kwargs = graph.tie(plain[1:], UNITS)
    given = len(graph.objects)
    watch = flax.Watch(graph)
    with notices.watching((fn, args, kwargs)):
        result = fn(*args, **kwargs)
    untied = graph.untie(result, UNITS)
    is_functional = len(graph.objects) > given and not any(watch.changes())  # New objects take the old ones' memory.
    values, edits, deleted = watch.changes(range(own, given) if donated and not is_functional else ())
    edits = graph.untie(edits, UNITS)
    if not (values or edits or graph.has_stand_ins):
        return result
    if stored is not plain:
        old = flax.Graph()
        old.tie(stored, UNITS)
        values = {n: _in_layout_of(old.objects[n].get_raw_value(), value) for n, value in values.items()}
        edits = {n: _in_layout_of(getattr(old.objects[n], "__dict__", None), edit) for n, edit in edits.items()}
    return Updated(flax.Changes(values, edits, deleted), untied)
