"""The buffers in which values pass from one stage's loop to another's."""

import collections
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from raggedshard._core import sizes
from raggedshard._core.leaves import is_inexact, widened
from raggedshard._core.sizes import Size
from raggedshard._lower.packed.nodes import ITEMS, Node, Repeat, known_domain
from raggedshard._lower.packed.stages import Stage
from raggedshard._trace.trace import leaf_of


class Buffer(NamedTuple):
    """A row for each of its domain's, with each row's elements flat."""

    domain: Size
    width: int
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize

    def usual_bytes(self, lengths: Sequence[int]) -> float:
        return float(sizes.evaluate(self.domain, lengths)) * self.nbytes


def buffer_for(var: Var) -> Buffer:
    stored = leaf_of(var.aval).stored
    width = math.prod(dim for dim in stored.dims if isinstance(dim, int))
    return Buffer(known_domain(var), width, np.dtype(stored.dtype))


def _buffer(var: Var, maker: Node, whole_words: bool) -> Buffer:
    buffer = buffer_for(var)
    dtype = buffer.dtype
    if (maker.identity is not None or whole_words) and is_inexact(dtype):
        dtype = widened(dtype)
    if whole_words and dtype.itemsize < 4:
        dtype = np.dtype(np.int32)
    return buffer._replace(dtype=dtype)


def _last_readers(stages: Sequence[Stage], kept: Mapping[Var, Repeat]) -> dict[Var, Stage]:
    """What a repeat reads from outside must last for all its steps. What it keeps is copied as each step ends."""
    ends = {stage.repeat: stage for stage in stages if stage.kind == "leave"}
    makers = {var: stage.repeat for stage in stages for var in stage.stores}
    last = {}
    for stage in stages:
        for var in stage.loads:
            is_outside = stage.repeat and stage.kind != "enter" and makers[var] is None
            last[var] = ends[stage.repeat] if is_outside else stage
    return last | {var: ends[repeat] for var, repeat in kept.items()}


def assign_buffers(
    stages: Sequence[Stage], kept: Mapping[Var, Repeat], elsewhere: Collection[Var], usual: Sequence[int], mixed: bool
) -> dict[Var, tuple[int, Buffer]]:
    """For each stored value, the number of its array and its form there. One that no later stage reads is used again.

    If `mixed`, an array takes rows of any domain and width in turn, as those of a network's levels, and narrow
    dtypes are widened to share one. Values that lie `elsewhere` get none.
    """
    ending: dict[Stage, list[Var]] = collections.defaultdict(list)
    for var, stage in _last_readers(stages, kept).items():
        ending[stage].append(var)
    scattered = {node.buffered for stage in stages for node in stage.nodes if node.takes_over}
    held: dict[Var, tuple[int, Buffer]] = {}
    spare: dict[Hashable, list[int]] = collections.defaultdict(list)
    used: list[float] = []  # By array, the most bytes that a usual item takes of it.

    def sort(buffer: Buffer) -> Hashable:
        return buffer.dtype if mixed and buffer.domain != ITEMS else buffer

    for stage in stages:
        makers = {var: node for node in stage.nodes for var in node.outvars}
        taken = set()
        for var in () if stage.is_boundary else (var for var in stage.stores if var not in elsewhere):
            maker = makers[var]
            if maker.takes_over:
                held[var] = held[maker.buffered]
                taken.add(maker.buffered)
                continue
            buffer = _buffer(var, maker, mixed and var not in scattered and maker.role != "segment")
            free = spare[sort(buffer)]
            need = buffer.usual_bytes(usual)
            if not free:
                free.append(len(used))
                used.append(need)
            number = min(reversed(free), key=lambda number: (max(0, need - used[number]), used[number]))
            free.remove(number)
            held[var] = number, buffer
            used[number] = max(used[number], need)
        for var in ending[stage]:
            if var in held and var not in taken:
                spare[sort(held[var][1])].append(held[var][0])
    return held
