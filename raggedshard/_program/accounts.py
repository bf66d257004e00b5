"""The plan of what executables really run, counted from their blocks, packs and buckets."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from raggedshard._plan.layout import Placement
from raggedshard._plan.report import PartialPlan, Plan
from raggedshard._program.executable import Executable
from raggedshard._program.runs import geometry_for, runs_of


def counted_plan(launches: Sequence[tuple[Executable, Placement]], devices: int, fitted: bool) -> Plan:
    """Buckets that were `fitted` to the items are left out where nothing is padded to them. The user's are shown."""
    by_executable: dict[Executable, list[Placement]] = {}
    for executable, placement in launches:
        by_executable.setdefault(executable, []).append(placement)
    return Plan([_part(*pair, fitted) for pair in by_executable.items()], devices)


def _part(executable: Executable, placements: Sequence[Placement], fitted: bool) -> PartialPlan:
    layout, backend, cells = executable.layout, executable.site.backend, list(executable.layout.cells)
    index, device, cell, lengths = (
        np.concatenate([getattr(one, name) for one in placements]) for name in ("index", "device", "cell", "lengths")
    )
    launch = np.repeat(np.arange(len(placements)), [len(one.index) for one in placements])
    cost, packed, filler = np.zeros(len(index)), np.zeros(len(index)), np.zeros(layout.devices)
    work, unpadded = np.zeros((layout.devices, len(cells))), np.zeros_like(lengths)
    for run in runs_of([trace and trace.staged for trace in executable.traces]):
        if (trace := executable.traces[run.start]) is None:
            continue
        rows = (run.start <= cell) & (cell < run.stop)
        own = lengths[rows, : cells[run.start].signature.symbols]
        spans = [(1, cells[run.start].bucket, trace.code.tile(cells[run.start].tile, cells[run.start].bucket, backend))]
        if (staged := trace.staged) is not None:
            geometry = geometry_for(layout, run, staged, backend, executable.merges)
            spans, packed[rows] = geometry.spans, staged.packed_work(own)
            for number, one in {*zip(launch[rows].tolist(), device[rows].tolist())}:
                here = ((launch == number) & (device == one))[rows]
                filler[one] += geometry.filler_work(staged, own[here], cell[rows][here] - run.start)
            if not staged.item_stages:
                unpadded[rows] = lengths[rows] * (fitted and layout.dense)
                continue
        cost[rows], first = trace.work(own), run.start
        for count, bucket, tile in spans:
            members, first = range(first, first + count), first + count
            cells[members[-1]] = dataclasses.replace(cells[members[-1]], bucket=bucket, tile=tile)
            cell[np.isin(cell, members)] = members[-1]
            steps = sum(-(-one.counts[:, members].sum(axis=1) // tile) for one in placements)
            work[:, members[-1]] = steps * tile * trace.work(np.array([bucket], np.int64))[0]
    return PartialPlan(
        index, device, cell, cost=cost, cells=tuple(cells), work=work, packed=packed, filler=filler, unpadded=unpadded
    )
