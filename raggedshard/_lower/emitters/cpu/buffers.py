"""The buffers in which values pass from one stage's loop to another's."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.leaves import is_inexact, widened
from raggedshard._core.sizes import Size
from raggedshard._lower.packed.nodes import ITEMS, Node, domain_of
from raggedshard._lower.packed.stages import Stage
from raggedshard._trace.trace import leaf_of


class Buffer(NamedTuple):
    """A row for each of its domain's, with each row's elements flat."""

    domain: Size
    width: int
    dtype: Any

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize

    def usual_bytes(self, lengths: Sequence[int]) -> float:
        return float(sizes.evaluate(self.domain, lengths)) * self.nbytes


def _buffer(var: Any, maker: Node, whole_words: bool) -> Buffer:
    stored, dtype = leaf_of(var.aval).stored, var.aval.dtype
    wide = (maker.identity is not None or whole_words) and is_inexact(dtype)
    dtype = widened(dtype) if wide else np.dtype(stored.dtype)
    elements = int(np.prod([dim for dim in stored.dims if isinstance(dim, int)]))
    return Buffer(domain_of(var) or 0, elements, np.dtype(np.int32) if whole_words and dtype.itemsize < 4 else dtype)


def assign_buffers(stages: Sequence[Stage], usual: Sequence[int], mixed: bool) -> dict[Any, tuple[int, Buffer]]:
    """For each stored value, the number of its array and its form there. One that no later stage reads is used again.

    If `mixed`, an array takes rows of any domain and width in turn, as those of a network's levels, and narrow
    dtypes are widened to share one.
    """
    last = {var: stage for stage in stages for var in stage.loads}
    scattered = {node.invars[0] for stage in stages for node in stage.nodes if node.takes_over}
    held: dict[Any, tuple[int, Buffer]] = {}
    spare: dict[Hashable, list[int]] = collections.defaultdict(list)
    used: list[float] = []  # By array, the most bytes that a usual item takes of it.

    def sort(buffer: Buffer) -> Hashable:
        return buffer.dtype if mixed and buffer.domain != ITEMS else buffer

    for stage in stages:
        makers, taken = {var: node for node in stage.nodes for var in node.outvars}, set()
        for var in stage.stores:
            if (maker := makers[var]).takes_over:
                held[var] = held[maker.invars[0]]
                taken.add(maker.invars[0])
                continue
            buffer = _buffer(var, maker, mixed and var not in scattered and maker.role != "segment")
            free, need = spare[sort(buffer)], buffer.usual_bytes(usual)
            if not free:
                free.append(len(used))
                used.append(need)
            number = min(reversed(free), key=lambda number: (max(0, need - used[number]), used[number]))
            free.remove(number)
            held[var], used[number] = (number, buffer), max(used[number], need)
        for var in stage.loads:
            if last[var] is stage and var not in taken:
                spare[sort(held[var][1])].append(held[var][0])
    return held
