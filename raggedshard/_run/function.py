"""One call of a mapped function, taken apart: what is mapped, what is shared and what is static."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
from jax.core import ShapedArray

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import (
    Leaf,
    StaticLeaf,
    Structure,
    check_fits,
    is_array,
    is_key,
    jax_dtype,
    locate,
    paths_of,
    static,
)
from raggedshard._interop import flax
from raggedshard._jax.transfer import ConcreteArray
from raggedshard._jax.types import Array, PyTreeDef
from raggedshard._run.variables import Drawn, ItemVariables

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerItem:
    """As any argument, gives item `i` the key `jax.random.fold_in(key, i)`, on any device count.

    >>> key = jax.random.key(0)
    >>> noisy = rs.map(lambda x, key: x + jax.random.normal(key))([0.0, 0.0], rs.PerItem(key))
    >>> bool(np.isclose(noisy[1], jax.random.normal(jax.random.fold_in(key, 1))))
    True
    """

    __module__ = "raggedshard"

    key: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByItem:
    """A mapped array beside a traced `Batch`: it is shared, and item `i` reads row `i`."""

    array: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Position:
    """As any argument, gives each item its index."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Continued:
    """In the place of `fn`, for a batch of a stream: its items draw their random keys from position `first` on."""

    fn: Callable[..., object]
    first: Array | np.uint32


class Shared(NamedTuple):
    """The fields name the roots of the paths in error messages."""

    fn: Callable[..., object]
    args: tuple[object, ...]  # With `None` for each mapped argument.
    kwargs: dict[str, object]

    @classmethod
    def of(
        cls, fn: Callable[..., object], args: Sequence[object], kwargs: dict[str, object], positions: Sequence[int]
    ) -> "Shared":
        return cls(fn, tuple(None if i in positions else arg for i, arg in enumerate(args)), kwargs)


def _is_indexed(value: object) -> bool:
    return isinstance(value, (PerItem, ByItem, Position))


def _for_item(value: object, index: Array) -> object:
    if isinstance(value, PerItem):
        return jax.random.fold_in(value.key, index)
    if isinstance(value, Position):
        return index
    return value.array[index] if isinstance(value, ByItem) else value


def for_item(shared: T, index: Array) -> T:
    """The shared arguments as that item gets them."""
    if not any(map(_is_indexed, jax.tree.leaves(shared, _is_indexed))):
        return shared
    return jax.tree.map(lambda x: _for_item(x, index), shared, is_leaf=_is_indexed)


class Function(NamedTuple):
    """All that is static about a call. Equal functions share their traces and programs."""

    structure: Structure
    types: tuple[Leaf, ...]
    positions: tuple[int, ...]  # Of the mapped arguments. With several, an item is the tuple of theirs.
    drawn: Drawn | None = None  # If there are NNX objects, which are then untied.

    def __call__(self, shared: Sequence[Array], item: Any, index: Array) -> object:
        whole: Shared = self.structure.build(shared)
        fn, args, kwargs = whole
        if isinstance(fn, Continued):
            fn, index = fn.fn, fn.first + index.astype(np.uint32)
        whole = Shared(fn, *for_item((args, kwargs), index))
        variables = self.drawn and ItemVariables(whole, index, self.drawn)
        whole = variables.tree if variables else whole
        shared_values = Unchanged(whole, skips_objects=bool(variables))
        filled = list(whole.args)
        for position, value in zip(self.positions, item if len(self.positions) > 1 else [item]):
            filled[position] = value
        result = whole.fn(*filled, **whole.kwargs)
        shared_values.check()
        return variables.finish(result) if variables else result


def _is_state(value: object) -> bool:
    """Equinox uses one up in making the next, and itself refuses a second use."""
    return isinstance(value, eqx.nn.State)


class Unchanged:
    """Watches shared values for a mutation, which would be lost."""

    def __init__(self, shared: object, *, skips_objects: bool) -> None:
        self._shared = shared
        self._is_leaf = lambda x: _is_state(x) or (skips_objects and flax.is_object(x))
        self._leaves, self._treedef = jax.tree.flatten(shared, self._is_leaf)

    def check(self) -> None:
        leaves, treedef = jax.tree.flatten(self._shared, self._is_leaf)
        changed = [i for i, (a, b) in enumerate(zip(self._leaves, leaves)) if a is not b]
        if treedef == self._treedef and not changed:
            return
        where = f"the shared leaf {paths_of(treedef)[changed[0]]}" if treedef == self._treedef else "a shared argument"
        raise RaggedError(
            f"The function changes {where}, but items do not see each other, so the change would be lost. Return the "
            "new value instead; put layers with running statistics in inference mode, and draw keys from rs.PerItem."
        )


@functools.lru_cache(1024)
def _type_of(aval: ShapedArray) -> Leaf:
    """A model has many arrays, of few types."""
    return Leaf(aval.shape, aval.dtype, aval.weak_type)


def take_apart(
    leaves: Sequence[object],
    treedef: PyTreeDef,
    positions: Sequence[int],
    graph: flax.Graph | None = None,
    *,
    abstract: bool = False,
) -> tuple[Function, list[Array]]:
    """From a flattened `Shared`, the static function and the arrays that all items share. `graph` has untied it.

    If the call is `abstract`, a `ShapeDtypeStruct` counts as an array.
    """

    def where(position: int) -> str:
        return locate("The call", paths_of(treedef)[position])

    slots: list[StaticLeaf | None] = []
    arrays = []
    types = []
    for position, leaf in enumerate(leaves):
        if type(leaf) is ConcreteArray:
            types.append(_type_of(cast(jax.Array, leaf).aval))
            arrays.append(leaf)
        elif isinstance(leaf, jax.Array) or (abstract and isinstance(leaf, jax.ShapeDtypeStruct)):
            own = getattr(leaf, "aval", leaf)
            types.append(Leaf(own.shape, own.dtype, own.weak_type))
            arrays.append(leaf)
        elif is_array(leaf):
            host = np.asarray(leaf)
            dtype = jax_dtype(host.dtype, functools.partial(where, position))
            check_fits(host, dtype, functools.partial(where, position))
            types.append(Leaf(host.shape, dtype))
            arrays.append(np.asarray(host, dtype))
        else:
            slots.append(static(leaf, functools.partial(where, position)))
            continue
        slots.append(None)
    drawn = Drawn() if graph and graph.objects else None
    return Function(Structure.of(treedef, slots), tuple(types), tuple(positions), drawn), arrays


def check_key(value: PerItem) -> None:
    key = value.key
    dtype = getattr(key, "dtype", None)
    rank = len(getattr(key, "shape", ()))
    is_raw = dtype is not None and not is_key(dtype) and dtype == np.uint32
    if not ((is_key(dtype) and rank == 0) or (is_raw and rank == 1)):
        raise RaggedError(f"rs.PerItem takes a single random key, such as jax.random.key(0); got {key!r}.")
