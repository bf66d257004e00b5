"""Large sharded arrays on their way through a mapping: which stay in shards, and which results get their splits."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from raggedshard._core.leaves import Leaf, is_key
from raggedshard._core.mesh import DataMesh, axes_of, entered, with_auto_axes
from raggedshard._core.sizes import Size
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array, PyTreeDef
from raggedshard._sharded import layouts
from raggedshard._sharded.array import is_sharded
from raggedshard._sharded.shard import as_stored, cut, wrapped
from raggedshard._sharded.split import Split, Stored

Splits: TypeAlias = tuple[tuple[int, Split], ...]  # Each with the position of its array.

_FEWEST = 2**18  # Elements. A smaller model is gathered whole.
_SMALL_SHARE = 1 / 100  # So are the smallest arrays of a larger one, up to this share. Each gather has a fixed cost.


def large_splits(arrays: Sequence[Array], data_mesh: DataMesh) -> Splits:
    """Of the arrays that are worth keeping in shards. Under `rs.jit`, one is split as an argument of its shape is."""
    splits = dict(as_stored(arrays).splits)
    if layouts.is_recording():
        traced = {i: Leaf(x.shape, x.dtype) for i, x in enumerate(arrays) if isinstance(x, compat.Tracer)}
        for position, guess in zip(traced, by_shape(layouts.all_recorded(), traced.values())):
            if split := layouts.recorded(arrays[position]) or guess:
                splits[position] = split
    found = {
        position: split
        for position, split in sorted(splits.items())
        if split.mesh == data_mesh.mesh and any(data_axes(split, data_mesh)) and _is_number(arrays[position].dtype)
    }
    by_size: dict[int, int] = collections.Counter()
    for split in found.values():
        by_size[math.prod(split.shape)] += math.prod(split.shape)
    total = sum(by_size.values())
    if total < _FEWEST:
        return ()
    sizes = sorted(by_size)
    up_to = itertools.accumulate(by_size[size] for size in sizes)
    least = next(size for size, elements in zip(sizes, up_to) if elements > total * _SMALL_SHARE)
    return tuple((position, split) for position, split in found.items() if math.prod(split.shape) >= least)


def _is_number(dtype: np.dtype) -> bool:
    return not is_key(dtype) and jnp.issubdtype(dtype, np.number)


def data_axes(split: Split, data_mesh: DataMesh) -> tuple[tuple[str, ...], ...]:
    """For each of the array's axes, the mesh axes that split both it and the items."""
    names = [name for name in data_mesh.axes if data_mesh.mesh.shape[name] > 1]
    return tuple(tuple(name for name in axes_of(entry) if name in names) for entry in split.spec)


def by_shape(splits: Iterable[Split], leaves: Iterable[Leaf]) -> list[Split | None]:
    """For each leaf, a split of its shape. Of several, the first leaf takes the first, as a model's gradients would.

    A wrong guess moves data, and changes no value.
    """
    known: dict[tuple[Size, ...], list[Split]] = collections.defaultdict(list)
    for split in splits:
        known[split.shape].append(split)
    turns = {shape: itertools.cycle(own) for shape, own in known.items()}
    return [next(turns[leaf.dims]) if leaf.dims in turns and _is_number(leaf.dtype) else None for leaf in leaves]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredTree:
    """A pytree with sharded arrays, as it enters or leaves a program."""

    treedef: PyTreeDef = dataclasses.field(metadata={"static": True})
    stored: Stored

    @classmethod
    def like(cls, splits: Iterable[Split], tree: object) -> "StoredTree":
        """Under `jit`, on Auto axes. The arrays that have the shape of one of the `splits` are padded for it."""
        arrays, treedef = jax.tree.flatten(tree)
        own = by_shape(splits, (Leaf(x.shape, x.dtype) for x in arrays))
        data = [split.pad(array) if split else array for array, split in zip(arrays, own)]
        return cls(treedef, Stored(data, tuple((position, split) for position, split in enumerate(own) if split)))

    @property
    def specs(self) -> list[PartitionSpec]:
        splits = dict(self.stored.splits)
        return [splits[i].spec if i in splits else PartitionSpec() for i in range(len(self.stored.leaves))]

    def tree(self) -> Any:
        return self.treedef.unflatten(wrapped(self.stored))


def without_padding(arrays: Sequence[jax.Array], splits: Splits) -> list[jax.Array]:
    """Under `jit`, on Auto axes. Those that come as padded data are cut, and stay distributed."""
    own = dict(splits)
    return [own[i].cut(x) if i in own and x.shape != own[i].shape else x for i, x in enumerate(arrays)]


def plain_but_for_gradients(terms: tuple[Any, ...], params: object) -> tuple[Any, ...]:
    """Totals are split by their shapes alone. Only the first term stays so, if it has gradients of sharded `params`."""
    kept = any(is_sharded(leaf) or layouts.recorded(leaf) for leaf in jax.tree.leaves(params))
    leaves, treedef = jax.tree.flatten(terms[kept:])
    whole = cut(as_stored(leaves), lambda _: PartitionSpec())
    return *terms[:kept], *treedef.unflatten(jnp.copy(x) if layouts.recorded(x) else x for x in whole)


def keeping_shards(fn: Callable[[Any], object], tree: object) -> Any:
    """`fn(tree)`, where results of a sharded array's shape are sharded alike, and nothing is gathered."""
    leaves, treedef = jax.tree.flatten(tree)
    stored = as_stored(leaves)
    if not stored.splits:
        return fn(tree)
    with entered(stored.splits[0][1].mesh):
        return _on_shards(fn, StoredTree(treedef, stored)).tree()


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=0)
def _on_shards(fn: Callable[[Any], object], given: StoredTree) -> StoredTree:
    splits = [split for _, split in given.stored.splits]
    specs: list[PartitionSpec] = []  # Filled in before `with_auto_axes` reads it.
    forms: list[PyTreeDef] = []

    def run(data: list[jax.Array]) -> list[jax.Array]:
        result = StoredTree.like(splits, fn(given.treedef.unflatten(without_padding(data, given.stored.splits))))
        specs.extend(result.specs)
        forms.append(jax.tree.structure(result))
        return result.stored.leaves

    data = with_auto_axes(run, splits[0].mesh, specs)(given.stored.leaves)
    return forms[0].unflatten(data)
