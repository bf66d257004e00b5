"""A stream's items between the source and their call. They are copies, since a source may fill one buffer again."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from raggedshard._batch.joined import Columns, Joined, offsets_of
from raggedshard._interop.sources.source_items import copied
from raggedshard._run.shortcut import MOST_ITEMS

SMALL = 2**10  # Bytes. The largest batch of such items is within one device's limit, so they are not weighed.


def weigh(tree: object) -> int:
    """About how many bytes it holds."""
    total = 0
    try:
        for leaf in jax.tree_util.default_registry.flatten(tree)[0]:
            total += int(getattr(leaf, "nbytes", 0)) or sys.getsizeof(leaf)
    except Exception:  # What is wrong with an item is for the call to say.
        pass
    return total


class Whole(NamedTuple):
    item: object
    nbytes: int


class Keeper:
    """Small arrays that differ from the first only in length are kept as bytes, which is four times as fast.

    The items of a source that is `in_memory` do not change, and need no copy.
    """

    def __init__(self, *, in_memory: bool) -> None:
        self._in_memory = in_memory
        self.dtype: np.dtype | None = None  # Of the first array,
        self.row: tuple[int, ...] = ()  # and its shape after the first axis.

    def keep(self, item: object) -> bytes | Whole:
        if type(item) is not np.ndarray:
            return Whole(item if self._in_memory else _copy(item), weigh(item))
        if self.dtype is None and item.ndim and item.size and item.dtype.isbuiltin and not item.dtype.hasobject:
            self.dtype = item.dtype
            self.row = item.shape[1:]
        if item.nbytes <= SMALL and item.dtype is self.dtype and item.ndim and item.shape[1:] == self.row:
            return item.tobytes()
        return Whole(item if self._in_memory else item.copy(), item.nbytes)

    def items(self, kept: list[bytes | Whole]) -> Sequence[object]:
        try:
            rows = self._rows(b"".join(cast(list[bytes], kept)))
        except TypeError:
            return [self._rows(one) if isinstance(one, bytes) else one.item for one in kept]
        offsets = offsets_of(np.fromiter(map(len, kept), np.int64, len(kept)))
        joined = Joined(rows, offsets // (rows.itemsize * math.prod(self.row)))
        return list(joined) if len(kept) <= MOST_ITEMS else Columns(jax.tree.structure(0), [joined])

    def _rows(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self.dtype).reshape(-1, *self.row)


def part(items: Sequence[object], start: int, stop: int) -> Sequence[object]:
    if isinstance(items, Columns):
        return Columns(items.treedef, [column[start:stop] for column in items.columns])
    return items[start:stop]


def _copy(item: object) -> object:
    try:
        return copied(item)
    except Exception:  # Again, the call says what is wrong.
        return item
