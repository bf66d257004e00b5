"""The leaves of a tree as items: `pack_tree`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from raggedshard._batch import host_writer
from raggedshard._batch.batch import Batch, Tree, known_placement
from raggedshard._batch.items import read_items
from raggedshard._batch.pack import layout_options
from raggedshard._batch.remote import pooled
from raggedshard._batch.send import pack_leaves
from raggedshard._core.leaves import Structure, is_array, locate, paths_of, static
from raggedshard._core.options import LayoutOptions
from raggedshard._jax.types import PyTreeDef


class TreeItems(NamedTuple):
    """A tree taken apart: the leaves that hold arrays are its items."""

    treedef: PyTreeDef
    leaves: list[object]
    positions: list[int]

    @classmethod
    def of(cls, tree: object, is_leaf: Callable[[Any], bool] | None) -> "TreeItems":
        leaves, treedef = jax.tree.flatten(tree, is_leaf)
        has_array = [is_array(leaf) or any(map(is_array, jax.tree.leaves(leaf))) for leaf in leaves]
        return cls(treedef, leaves, np.flatnonzero(has_array).tolist())

    @property
    def items(self) -> list[object]:
        return [self.leaves[position] for position in self.positions]

    def name(self, index: int) -> str:
        return f"Item {index} (tree{paths_of(self.treedef)[self.positions[index]]})"

    def rebuild(self, results: Sequence[object]) -> object:
        leaves = list(self.leaves)
        for position, result in zip(self.positions, results):
            leaves[position] = result
        return self.treedef.unflatten(leaves)

    def structure(self) -> Structure:
        items = set(self.positions)
        slots = (
            None if i in items else static(leaf, lambda i=i: locate("The tree", paths_of(self.treedef)[i]))
            for i, leaf in enumerate(self.leaves)
        )
        return Structure.of(self.treedef, slots)


def as_tree(batch: Batch, structure: Structure) -> Batch:
    table = host_writer.write_table(batch._frame.layout, known_placement(batch, "a tree"))
    frame = dataclasses.replace(batch._frame, tree=Tree(structure, table.tobytes()), unserved=frozenset())
    return Batch(batch.slabs, batch._table, frame, batch._host)


def pack_tree(tree: object, *, is_leaf: Callable[[Any], bool] | None = None, **options: Unpack[LayoutOptions]) -> Batch:
    """Pack each array leaf of a tree as an item. `rs.unpack` gives the tree back, also under `jit`.

    >>> batch = rs.pack_tree({"w": np.ones((4, 3)), "b": np.ones(3), "act": "relu"})
    >>> jax.tree.map(np.shape, rs.unpack(batch))
    {'act': (), 'b': (3,), 'w': (4, 3)}

    Nothing is padded while the tree has no more distinct shapes than `buckets`.

    Args:
        tree: Any pytree. Leaves that are not arrays come back unchanged.
        is_leaf: Marks subtrees that are to be single items.
        **options: As for `rs.pack`.
    """
    parsed = layout_options(options)
    data_mesh, leaves = parsed.data_mesh(), TreeItems.of(tree, is_leaf)
    items = pooled(lambda: read_items(leaves.items, hide_text=False, name=leaves.name), data_mesh, owned=False)
    return as_tree(pack_leaves(items, parsed, data_mesh), leaves.structure())
