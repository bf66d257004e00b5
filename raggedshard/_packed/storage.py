"""What passes from stage to stage: which values are stored, which are computed again, and in which buffers."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._base import sizes
from raggedshard._base.leaves import is_inexact, widened
from raggedshard._base.sizes import Size
from raggedshard._packed.flatten import variables
from raggedshard._packed.nodes import ITEMS, Node, domain_of, width
from raggedshard._packed.stages import Stage
from raggedshard._trace.trace import leaf_of

_MOST_REPEATED = 24  # Equations that may be computed again in place of one stored value,
_MOST_READ = 2.5  # and the bytes that they may read, over its own.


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


def fill_stages(nodes: Sequence[Node], stages: Sequence[Stage], homes: dict[Node, Stage], mixed: bool) -> list[Stage]:
    """Give each stage its nodes, loads and stores. Returns those that are left with something to do."""
    makers = {var: node for node in nodes for var in node.outvars}
    stored = _choose_stored(nodes, homes, makers, 4 if mixed else 1)
    order = {node: position for position, node in enumerate(nodes)}
    wanted: dict[Stage, dict[Any, None]] = collections.defaultdict(dict)
    for stage in reversed(stages):
        stage.stores = sorted(wanted[stage], key=lambda var: (order[makers[var]], makers[var].outvars.index(var)))
        sinks = [node for node, home in homes.items() if home is stage and node.role in ("sum", "write")]
        pending, run = [*sinks, *(makers[var] for var in stage.stores)], set()
        while pending:
            if (node := pending.pop()) not in run:
                run.add(node)
                pending += [makers[v] for v in variables(node.invars) if v not in stored or homes[makers[v]] is stage]
        ordered = sorted(run, key=order.__getitem__)
        stage.nodes = [node for node in ordered if node.role != "shared" or node.cheap]
        own = {var for node in stage.nodes for var in node.outvars}
        for var in dict.fromkeys(var for node in stage.nodes for var in variables(node.invars)):
            if var in own and (var not in stored or homes[makers[var]] is stage):
                continue
            if makers[var].role == "shared":
                stage.shared.append(var)
            else:
                stage.loads.append(var)
                wanted[homes[makers[var]]][var] = None
    return [stage for stage in stages if stage.nodes]


def _choose_stored(nodes: Sequence[Node], homes: dict[Node, Stage], makers: dict[Any, Node], word: int) -> set[Any]:
    """Of the values that cross from one stage to another, keep those that are not cheaper to compute again."""
    readers: dict[Any, set[Stage]] = collections.defaultdict(set)
    seen: set[tuple[Any, Stage]] = set()
    pending = [(var, stage) for node, stage in homes.items() for var in variables(node.invars)]
    while pending:
        if (pair := pending.pop()) not in seen:
            seen.add(pair)
            maker, stage = makers[pair[0]], pair[1]
            if maker not in homes or (domain_of(pair[0]) is None and homes[maker] is not stage):
                pending += [(var, stage) for var in variables(maker.invars)]
            elif homes[maker] is not stage:
                readers[pair[0]].add(stage)
    stored = {node.invars[0] for node in nodes if node.table or node.takes_over}

    def nbytes(some: Iterable[Any]) -> int:
        return sum(width(var) * max(word, var.aval.dtype.itemsize) for var in some)

    def sources(var: Any) -> set[Any] | None:
        """What it would be computed from, if that is cheap."""
        pending, passed, found = [var], set(), set()
        while pending and len(passed) <= _MOST_REPEATED:
            maker = makers[value := pending.pop()]
            if maker in homes and (value in stored or not maker.cheap):
                found.add(value)
            elif maker in homes and maker not in passed:
                passed.add(maker)
                pending += variables(maker.invars)
        return None if pending else found

    for var in (var for node in nodes for var in node.outvars if var in readers):
        found, own = sources(var), nbytes([var])
        # At equal bytes the source wins, as other values may follow from it; but an item stage is compiled by bucket.
        room = own - any(stage.domain is None for stage in readers[var])
        again = found is not None and nbytes(found - stored) <= room and nbytes(found) <= _MOST_READ * own
        stored |= found if found is not None and again else {var}
    return stored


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
