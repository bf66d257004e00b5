"""Under `rs.jit` a sharded array is a plain tracer. This remembers its split, and finds the results that inherit it."""

import collections
import contextlib
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from raggedshard._batch.batch import Batch
from raggedshard._core.leaves import is_array, is_inexact
from raggedshard._jax import compat
from raggedshard._sharded.split import Split

Tree = TypeVar("Tree")


class Record(NamedTuple):
    """If `rs.jit`'s function returns this very array, the caller gets a `ShardedArray` of `data`."""

    array: jax.Array  # It is held, so that its id stays its own.
    data: jax.Array
    split: Split


Known: TypeAlias = dict[int, Record]  # By the arrays' ids.

_known: ContextVar[Known | None] = ContextVar("layouts", default=None)


def recording(known: Known) -> contextlib.AbstractContextManager[None]:
    return compat.scoped(_known, known)


def is_recording() -> bool:
    return _known.get() is not None


def record(array: jax.Array, data: jax.Array, split: Split) -> None:
    known = _known.get()
    if known is not None:
        known[id(array)] = Record(array, data, split)


def recorded(leaf: object) -> Split | None:
    entry = (_known.get() or {}).get(id(leaf))
    return entry.split if entry else None


def all_recorded() -> list[Split]:
    return [entry.split for entry in (_known.get() or {}).values()]


def is_batch(node: object) -> bool:
    return isinstance(node, Batch)


def _given(leaf: jax.Array, split: Split | None) -> jax.Array:
    """The leaf with that split, unless it has its own."""
    if split is None or recorded(leaf):
        return leaf
    copy = jnp.copy(leaf)  # The function may return the same array elsewhere, in another layout.
    record(copy, split.pad(leaf), split)
    return copy


class _Node(NamedTuple):
    """`form` is the types, keys and shapes on the way to its arrays. Gradients thus match their model."""

    form: Hashable
    splits: tuple[Split | None, ...]  # By array.
    children: tuple["_Node", ...]


def _describe(tree: Any, inexact_only: bool = False) -> _Node | None:
    if is_array(tree):
        return None if inexact_only and not is_inexact(tree.dtype) else _Node(tree.shape, (recorded(tree),), ())
    if is_batch(tree) or jax.tree_util.all_leaves([tree]):
        return None
    keyed = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    described = {path: _describe(child, inexact_only) for path, child in keyed}
    children = {path: node for path, node in described.items() if node}
    if not children:
        return None
    form = (type(tree), *((path, node.form) for path, node in children.items()))
    return _Node(form, sum((node.splits for node in children.values()), ()), tuple(children.values()))


def like(arguments: Iterable[object], result: Tree) -> Tree:
    """`result`, in which each part that has the form of an argument, or of a subtree of one, has its splits.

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
    root = _describe(result) if known else None
    if root is None:
        return result
    splits = iter(match(root))
    return jax.tree.map(lambda leaf: _given(leaf, next(splits)) if is_array(leaf) else leaf, result, is_leaf=is_batch)
