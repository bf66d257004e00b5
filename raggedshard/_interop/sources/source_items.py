"""Items as a source gives them, from whichever library."""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from raggedshard._core.leaves import is_inexact

_SAMPLED = 16
_MOST_INTEGERS = 2**14  # Of one array, in a digest.
_MOST_FLOATS = 32
_UNCHANGING = {bool, int, float, str}


def comes_from(value: object, package: str) -> bool:
    """Without importing the package."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


class _Json(str):
    """Of a list of strings."""


@jax.tree_util.register_pytree_node_class
class Words(Sequence[object]):
    """A list of strings as one string leaf, so that its length makes no new kind. It is unpacked as a plain list."""

    def __init__(self, text: Any) -> None:
        self._text = text  # Their JSON, or whatever stands in a leaf's place.

    @classmethod
    def of(cls, words: Sequence[object]) -> "Words":
        return cls(_Json(json.dumps(words, default=list)))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __getitem__(self, index: int | slice) -> Any:
        return json.loads(self._text)[index]

    def __iter__(self) -> Iterator[object]:
        return iter(json.loads(self._text))

    def __eq__(self, other: object) -> bool:
        return list(self) == other

    def tree_flatten(self) -> tuple[tuple[object], None]:
        return (self._text,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[object]) -> "Words | list[object]":
        (text,) = children
        return json.loads(text) if type(text) is _Json else cls(text)


def copied(item: object) -> object:
    """A source may fill one buffer again for its next item, before this one is packed."""
    if type(item) is np.ndarray:
        return item.copy()
    if type(item) in _UNCHANGING:
        return item
    leaves, treedef = jax.tree.flatten(item, is_leaf=lambda node: type(node) is Words)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray):
            leaves[position] = leaf.copy()
        elif type(leaf) not in _UNCHANGING and hasattr(leaf, "__array__"):
            leaves[position] = _foreign_copy(leaf)
    return treedef.unflatten(leaves)


def _foreign_copy(array: Any) -> object:
    """An array of another library, such as a tensor or a Series, may be a view too."""
    if isinstance(array, (jax.Array, np.generic, type)):
        return array
    try:
        return np.asarray(array).copy()
    except Exception:  # Packing refuses it by name.
        return array


def _spelled(values: np.ndarray) -> list[object]:
    """Floats count roughly, as another machine may round them otherwise."""
    return [f"{x:.2g}" for x in values.tolist()] if is_inexact(values.dtype) else values.tolist()


def _leading(values: np.ndarray) -> object:
    return _spelled(values.flat[:4])


def _throughout(values: np.ndarray) -> object:
    if values.dtype.kind in "biu":
        return zlib.crc32(values.flat[:: 1 + values.size // _MOST_INTEGERS].astype("<i8").tobytes())
    return _spelled(values.flat[np.linspace(0, values.size - 1, min(values.size, _MOST_FLOATS)).astype(int)])


def digest(items: object, *, thorough: bool = False) -> int:
    """Of shapes, strings and leading values. If `thorough`, it tells apart arrays that begin alike, as prompts do."""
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
                facts.append((values.shape, (_throughout if thorough else _leading)(values)))
    return zlib.crc32(json.dumps(facts, default=str).encode())


def sampled(length: int) -> range:
    """The positions by which a sequence is recognised."""
    return range(0, length, -(-length // _SAMPLED) or 1)
