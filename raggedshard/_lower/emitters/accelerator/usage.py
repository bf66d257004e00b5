"""What a straight line does with a device's items, worked out on the host for the plan."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.rungs import reach_of, scattered_order
from raggedshard._lower.emitters.accelerator.geometry import Geometry
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.packed.nodes import ITEMS


class CountedPack(NamedTuple):
    by_rank: np.ndarray  # Its items, longest first.
    filler_work: float  # On rows that no item has.


def packs_of(staged: StraightTrace, geometry: Geometry, lengths: np.ndarray, may_idle: bool) -> Iterator[CountedPack]:
    if not geometry.spills:
        if len(lengths) or not may_idle:
            yield _counted(staged, geometry, lengths, np.arange(len(lengths)))
        return
    waiting = scattered_order(len(lengths))
    while len(waiting):
        taken = max(1, int(geometry.fits(lengths[waiting[: geometry.rows[ITEMS]]], np).sum()))
        yield _counted(staged, geometry, lengths, waiting[:taken])
        waiting = waiting[taken:]


def _counted(staged: StraightTrace, geometry: Geometry, lengths: np.ndarray, items: np.ndarray) -> CountedPack:
    usual = np.array([staged.usual], np.int64)
    filler = 0.0
    for stage in staged.stages:
        domain = stage.domain
        if stage.kind != "row" or domain is None:
            continue
        used = sizes.tabulate([domain], lengths[items]).clip(0).sum()
        row_work = staged.stage_work[stage](usual)[0] / max(1, sizes.tabulate([domain], usual).item())
        filler += row_work * (geometry.rows[domain] - used)
    reach = reach_of(lengths[items], geometry.weights)
    return CountedPack(items[np.argsort(-reach, kind="stable")], filler)
