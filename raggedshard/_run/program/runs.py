"""Which cells of a layout run together, and the sizes of their packs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.backend import Backend
from raggedshard._core.rungs import PackLayout
from raggedshard._lower.emitters.accelerator import geometry as straight
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.emitters.cpu import geometry as looped
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._plan.layout import Layout
from raggedshard._run.program.bounds import most_items


class Run(NamedTuple):
    """Consecutive cells that share a staged trace, or one cell that runs padded."""

    cells: range
    staged: StagedTrace | None = None
    rung: PackLayout | None = None  # For a straight line.


def runs_of(layout: Layout, staged: Sequence[StagedTrace | None]) -> list[Run]:
    """Given each cell's staged trace. A straight line needs a rung, and without one its cells run padded."""
    rungs = {cell: rung for rung in layout.rungs for cell in rung.cells}
    runs = []
    for (trace, rung), group in itertools.groupby(range(len(staged)), lambda cell: (staged[cell], rungs.get(cell))):
        members = list(group)
        cells = range(members[0], members[-1] + 1)
        singly = [range(cell, cell + 1) for cell in cells]
        if trace is None or (isinstance(trace, StraightTrace) and rung is None):
            runs += map(Run, singly)
        elif isinstance(trace, StraightTrace) and trace.item_stages and _are_crossed(layout, cells):
            runs += [Run(one, trace, rung) for one in singly]
        else:
            runs.append(Run(cells, trace, rung))
    return [_with_share(run, runs) for run in runs]


def _are_crossed(layout: Layout, cells: range) -> bool:
    """Whether a tile that holds all their items would be far larger than any of their buckets."""
    buckets = np.array([layout.cells[cell].bucket for cell in cells], np.float64)
    return bool(buckets.max(axis=0).prod() > 4 * buckets.prod(axis=1).max())


def _with_share(run: Run, runs: Sequence[Run]) -> Run:
    """Lines that have one rung between them take a part of it each."""
    sharing = sum(other.rung == run.rung for other in runs)
    return run if run.rung is None or sharing == 1 else run._replace(rung=run.rung.divided(sharing))


def line_geometry(layout: Layout, run: Run, backend: Backend) -> straight.Geometry:
    assert isinstance(run.staged, StraightTrace) and run.rung is not None
    return straight.geometry_of(run.staged, run.rung, [layout.cells[cell].bucket for cell in run.cells], backend)


def loop_geometry(layout: Layout, run: Run, backend: Backend, merges: bool) -> looped.Geometry:
    """The sizes of blocks and packs. They follow from the layout alone."""
    assert isinstance(run.staged, LoopedTrace)
    cells = [layout.cells[cell] for cell in run.cells]
    items = min(layout.slots, layout.capacity)
    most = [most_items(layout, cell) for cell in cells]
    buckets = [(cell.bucket, cell.tile) for cell in cells]
    return looped.geometry_of(run.staged, buckets, most, items if layout.dense else max(most), backend, merges)
