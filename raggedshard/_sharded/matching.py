"""Which results of a jitted function have the form of a sharded argument, and so keep its layout."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax

from raggedshard._core.leaves import is_array, is_inexact
from raggedshard._sharded.array import ShardedArray
from raggedshard._sharded.shard import is_unit
from raggedshard._sharded.split import Split


class _Node(NamedTuple):
    """`form` is the types, keys and shapes on the way to its arrays. Gradients thus match their model."""

    form: Hashable
    splits: tuple[Split | None, ...]  # By array.
    children: tuple["_Node", ...]


def _describe(tree: Any, inexact_only: bool = False) -> _Node | None:
    if is_array(tree) or (isinstance(tree, ShardedArray) and tree.data is not None):
        if inexact_only and not is_inexact(tree.dtype):
            return None
        return _Node(tree.shape, (tree._split if isinstance(tree, ShardedArray) else None,), ())
    if is_unit(tree) or jax.tree_util.all_leaves([tree]):
        return None
    keyed = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    described = {path: _describe(child, inexact_only) for path, child in keyed}
    children = {path: node for path, node in described.items() if node}
    if not children:
        return None
    form = (type(tree), *((path, node.form) for path, node in children.items()))
    return _Node(form, sum((node.splits for node in children.values()), ()), tuple(children.values()))


def matching_splits(arguments: Iterable[object], result: object) -> list[Split | None]:
    """For each array and `ShardedArray` of `result`, in order, the split that it is to keep.

    A lone array matches only a whole argument: logits that happen to have a bias's shape stay plain.
    Of several arguments of one form, the first result takes the first, and so on.
    """
    known: dict[Hashable, list[tuple[Split | None, ...]]] = collections.defaultdict(list)

    def learn(node: _Node) -> None:
        if any(node.splits):
            known[node.form].append(node.splits)
            for child in node.children:
                if child.children:
                    learn(child)

    def match(node: _Node) -> tuple[Split | None, ...]:
        candidates = known.get(node.form)
        if candidates:
            return candidates.pop(0) if len(candidates) > 1 else candidates[0]
        return sum(map(match, node.children), ()) if node.children else (None,)

    for argument in arguments:
        # A gradient has the form of its model without the integer arrays.
        for node in filter(None, dict.fromkeys([_describe(argument), _describe(argument, inexact_only=True)])):
            learn(node)
    root = _describe(result)
    return list(match(root)) if root else []
