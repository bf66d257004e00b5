"""Pytrees split into arrays, which are traced, and everything else, which is static."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.sizes import Shape, Size
from raggedshard._jax import compat
from raggedshard._jax.types import PyTreeDef


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic, jax.Array)) and not isinstance(value, (str, bytes))


def is_array_or_struct(value: object) -> bool:
    return is_array(value) or isinstance(value, jax.ShapeDtypeStruct)


def is_key(dtype: DTypeLike | None) -> bool:
    return not isinstance(dtype, np.dtype) and dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def stored_data(x: Any) -> Any:
    """The array itself, or the integers of an array of keys."""
    return jax.random.key_data(x) if is_key(x.dtype) else x


def weakened(x: Any) -> Any:
    """With a weak type. A scalar on the host becomes Python's."""
    if isinstance(x, np.ndarray) and not x.ndim:
        return x.item()
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, np.inexact)


def widened(dtype: DTypeLike, divided: bool = False) -> np.dtype:
    """The dtype in which to accumulate."""
    if is_inexact(dtype):
        return np.dtype(dtype if np.dtype(dtype).itemsize >= 4 else np.float32)
    whole = np.uint64 if np.dtype(dtype).kind == "u" else int
    return np.dtype(jax.dtypes.canonicalize_dtype(float if divided else whole))


@functools.lru_cache(256)
def _is_numeric(dtype: np.dtype) -> bool:
    """And no wider than JAX's widest."""
    numeric = dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, np.number))
    return numeric and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def jax_dtype(dtype: np.dtype, where: Callable[[], str]) -> np.dtype:
    """The dtype that JAX gives an array of this one."""
    if is_key(dtype):
        return dtype
    if not _is_numeric(dtype):
        raise RaggedError(
            f"{where()} has dtype {dtype}, which JAX cannot hold. Convert it to a numeric array; "
            "pass arrays of different sizes as a list, and text as Python strings."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("=")))


def check_fits(values: ArrayLike, dtype: np.dtype, where: Callable[[], str]) -> None:
    """Refuse integers that a conversion to `dtype` would change."""
    values = np.asarray(values)
    if values.size and dtype.kind in "iu" and values.dtype != dtype:
        for value in (int(values.min()), int(values.max())):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise RaggedError(
                    f"{where()} holds {value}, which would wrap around in {dtype}. "
                    'Use smaller values, or call jax.config.update("jax_enable_x64", True).'
                )


class Leaf(NamedTuple):
    """The type of an array whose shape may depend on an item's ragged lengths."""

    dims: tuple[Size, ...]
    dtype: np.dtype  # Or the dtype of a key.
    weak: bool = False

    def padded(self, bucket: Shape) -> Shape:
        return tuple(sizes.padded(dim, bucket) for dim in self.dims)

    @property
    def ragged(self) -> bool:
        return not all(isinstance(dim, int) for dim in self.dims)

    @property
    def stored(self) -> "Leaf":
        """The leaf as a slab holds it: a key as its data."""
        if is_key(self.dtype):
            return Leaf(self.dims + compat.key_shape(self.dtype), np.dtype(np.uint32))
        return self

    def elements(self, bucket: Shape) -> int:
        return math.prod(self.stored.padded(bucket))


def _spell_numbers(value: Any, found: list[str]) -> list[str]:
    """Python calls `1`, `1.0` and `True` equal, and `0.0` and `-0.0`, but they trace differently."""
    if isinstance(value, (int, float, complex, np.number, np.bool_)):
        found.append(repr(value))
    elif isinstance(value, (tuple, list)):
        for inner in value:
            if type(inner) in (int, float, bool):
                found.append(repr(inner))
            elif inner is not None and type(inner) not in (str, type):
                _spell_numbers(inner, found)
    elif isinstance(value, frozenset):
        found += sorted(_spell_numbers(tuple(value), []))
    elif isinstance(value, dict):
        _spell_numbers(tuple(value.items()), found)
    elif hasattr(type(value), "__dataclass_fields__") and type(value).__eq__ is not object.__eq__:
        _spell_numbers([getattr(value, f.name, None) for f in dataclasses.fields(value) if f.compare], found)
    return found


def _node_data(treedef: PyTreeDef) -> list[object]:
    data: list[object] = []
    treedef.walk(lambda _, own: data.append(own), bool, range(treedef.num_leaves))
    return data


def static_numbers(treedef: PyTreeDef) -> tuple[str, ...]:
    """Those in a tree's static fields and keys, spelled so that only like ones are equal."""
    return tuple(_spell_numbers(_node_data(treedef), []))


class StaticLeaf:
    """A leaf that is no array. Unlike Python, it tells `1` from `1.0` from `True`, and `0.0` from `-0.0`."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        is_float = isinstance(value, (float, complex))  # NaN is not equal to itself.
        self._key: Hashable = (type(value), None if is_float else value, *_spell_numbers(value, []))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticLeaf) and self._key == other._key

    def __reduce__(self) -> tuple[type["StaticLeaf"], tuple[object]]:
        return StaticLeaf, (self.value,)  # A function can be pickled, but not its type.


def static(value: object, where: Callable[[], str]) -> StaticLeaf:
    wrapped = StaticLeaf(value)
    try:
        hash(wrapped)
    except TypeError:
        raise RaggedError(
            f"{where()} is a {type(value).__name__}, which is neither an array nor hashable. Convert it to "
            "an array or to a hashable value (a tuple, a frozenset), or register its type as a pytree."
        ) from None
    return wrapped


class TextLeaf(NamedTuple):
    """Marks the place of an item's `position`-th string, which stays on the host."""

    position: int


class TextRead(RaggedError):
    """A function looked at a string that stayed on the host."""

    def __str__(self) -> str:
        return (
            "The function reads a string leaf, but a Batch keeps its strings on the host. "
            "Map over the list of items, or encode the string as a number."
        )


class UnreadableText:
    """What a traced function sees for a `TextLeaf`: it may be ignored or returned, and any other use raises."""

    def __init__(self, text: TextLeaf) -> None:
        self._text = text
        self.was_read = False  # The function may catch the error.

    def _refuse(self, *_: object) -> NoReturn:
        self.was_read = True
        raise TextRead

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = __len__ = _refuse
    __str__ = __repr__ = __format__ = __iter__ = __contains__ = __getitem__ = __add__ = __radd__ = _refuse
    __class__ = property(lambda _: str)  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(str, name):
            self._refuse()
        raise AttributeError(name)


class Structure(NamedTuple):
    """A pytree without its arrays. `slots` has `None` where an array belongs."""

    treedef: PyTreeDef
    slots: tuple[StaticLeaf | TextLeaf | None, ...]
    numbers: tuple[str, ...]

    @classmethod
    def of(cls, treedef: PyTreeDef, slots: Iterable[StaticLeaf | TextLeaf | None]) -> "Structure":
        return cls(treedef, tuple(slots), static_numbers(treedef))

    def build(self, arrays: Iterable[object], texts: Sequence[str] | Mapping[int, object] | None = None) -> Any:
        remaining = iter(arrays)
        leaves = []
        for slot in self.slots:
            if isinstance(slot, TextLeaf):
                leaves.append(UnreadableText(slot) if texts is None else texts[slot.position])
            else:
                leaves.append(next(remaining) if slot is None else slot.value)
        return self.treedef.unflatten(leaves)

    def statics(self) -> list[object]:
        """The static fields, keys and leaves, with a `TextLeaf` for each string that stays on the host."""
        leaves = [slot.value if isinstance(slot, StaticLeaf) else slot for slot in self.slots if slot is not None]
        return _node_data(self.treedef) + leaves

    @property
    def has_text(self) -> bool:
        return any(isinstance(slot, TextLeaf) for slot in self.slots)

    def array_paths(self) -> list[str]:
        return [path for path, slot in zip(paths_of(self.treedef), self.slots) if slot is None]


def paths_of(treedef: PyTreeDef) -> list[str]:
    """The path of each leaf, such as `['image']` or `.layers[0].weight`."""
    numbered = treedef.unflatten(range(treedef.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]


def locate(owner: str, path: str) -> str:
    """The start of an error message: "Item 3" or "Item 3, leaf ['image'],"."""
    return f"{owner}, leaf {path}," if path else owner


def split(tree: Any, owner: str, traced: Callable[[object], bool] = is_array) -> tuple[Structure, list[Any]]:
    """Separate the leaves that are `traced` from the rest."""
    leaves, treedef = jax.tree.flatten(tree)
    slots: list[StaticLeaf | TextLeaf | None] = []
    arrays = []
    for index, leaf in enumerate(leaves):
        if type(leaf) is UnreadableText:
            slots.append(leaf._text)
        elif traced(leaf):
            slots.append(None)
            arrays.append(leaf)
        else:
            slots.append(static(leaf, lambda index=index: locate(owner, paths_of(treedef)[index])))
    return Structure.of(treedef, slots), arrays


def outside_modules(treedef: PyTreeDef) -> list[bool]:
    """For each leaf, whether no Equinox module contains it. Only there is a Python number data."""
    node = treedef.node_data()
    if node is None:
        return [True]
    if isinstance(node[0], type) and issubclass(node[0], eqx.Module):
        return [False] * treedef.num_leaves
    return [flag for child in treedef.children() for flag in outside_modules(child)]
