"""Which cells of a layout share a loop over packs, and the sizes of that loop."""

import itertools
from collections.abc import Sequence
from typing import Any

from raggedshard._base.backend import Backend
from raggedshard._packed.geometry import geometry_of
from raggedshard._packed.staged import StagedTrace
from raggedshard._plan.layout import Layout


def runs_of(staged: Sequence[StagedTrace | None]) -> list[range]:
    """The cells of each loop, given each cell's staged trace. One without has a loop to itself."""
    groups = itertools.groupby(range(len(staged)), lambda cell: staged[cell] or cell)
    return [range(cells[0], cells[-1] + 1) for cells in (list(group) for _, group in groups)]


def geometry_for(layout: Layout, run: range, staged: StagedTrace, backend: Backend, merges: bool) -> Any:
    """The sizes of blocks and packs for those cells. They follow from the layout alone."""
    cells, lengths, items = layout.cells[run.start : run.stop], dict(layout.slabs), min(layout.slots, layout.capacity)
    most = [min(items, *(lengths[name] / size for name, size in cell.record.sizes.items())) for cell in cells]
    buckets = [(cell.bucket, cell.tile) for cell in cells]
    return geometry_of(staged, buckets, most, items if layout.dense else max(most), backend, merges)
