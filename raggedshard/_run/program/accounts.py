"""The plan of what executables really run, counted from their blocks, packs and tiles."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.emitters.accelerator.usage import packs_of
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.padded.tiling import Pace
from raggedshard._plan.layout import Cell, Placement
from raggedshard._plan.report import PartialPlan, Plan
from raggedshard._run.program.executable import Executable
from raggedshard._run.program.item_trace import ItemTrace
from raggedshard._run.program.runs import Run
from raggedshard._trace.work import Work


def counted_plan(launches: Sequence[tuple[Executable, Placement]], devices: int, fitted: bool) -> Plan:
    """The user's buckets are always shown. Those that were `fitted` are shown only if items are padded to them."""
    by_executable: dict[Executable, list[Placement]] = {}
    for executable, placement in launches:
        by_executable.setdefault(executable, []).append(placement)
    used = (executable.traces[cell] for executable, one in launches for cell in np.flatnonzero(one.counts.any(axis=0)))
    notes = (note for trace in used if trace for note in trace.notes)
    parts = [_Account(*pair, fitted).part() for pair in by_executable.items()]
    return Plan(parts, devices, list(dict.fromkeys(notes)))


class _Account:
    """Counts the work of one executable. Its arrays have an entry for each item of all its launches."""

    def __init__(self, executable: Executable, placements: Sequence[Placement], fitted: bool) -> None:
        self.executable = executable
        self.layout = executable.layout
        self.backend = executable.data_mesh.backend
        self.placements = placements
        self.fitted = fitted
        self.index, self.device, self.cell, self.lengths = (
            np.concatenate([getattr(one, name) for one in placements])
            for name in ("index", "device", "cell", "lengths")
        )
        self.launch = np.repeat(np.arange(len(placements)), [len(one.index) for one in placements])
        self.cost = np.zeros(len(self.index))
        self.packed = np.zeros(len(self.index))
        self.unpadded = np.zeros_like(self.lengths)
        self.filler = np.zeros(self.layout.devices)
        self.packs = 1
        self.cells = list(self.layout.cells)
        self.work = [np.zeros(self.layout.devices) for _ in self.cells]

    def part(self) -> PartialPlan:
        traces = self.executable.traces
        for run in self.executable.setting.runs:
            trace = traces[run.cells.start]
            if trace is not None:
                self._add(run, trace)
        return PartialPlan(
            self.index,
            self.device,
            self.cell,
            cost=self.cost,
            cells=tuple(self.cells),
            work=np.array(self.work).reshape(len(self.cells), self.layout.devices).T,
            packed=self.packed,
            filler=self.filler,
            unpadded=self.unpadded,
            packs=self.packs,
        )

    def _add(self, run: Run, trace: ItemTrace) -> None:
        (rows,) = np.nonzero((run.cells.start <= self.cell) & (self.cell < run.cells.stop))
        first = self.cells[run.cells.start]
        lengths = self.lengths[:, : first.signature.symbols]
        if run.staged is None:
            self.cost[rows] = trace.cost(lengths[rows])
            tile = trace.code.tile(first.tile, first.bucket, self.backend)
            self._add_span(run.cells, dataclasses.replace(first, tile=tile), trace, trace.whole_work)
            return
        self.packed[rows] = run.staged.packed_work(lengths[rows])
        if run.staged.item_stages:
            self.cost[rows] = trace.work(lengths[rows])
        elif self.fitted and self.layout.dense:
            self.unpadded[rows] = self.lengths[rows]
        if isinstance(run.staged, StraightTrace):
            self._add_line(run, run.staged, rows, lengths)
        else:
            self._add_loops(run, trace, rows, lengths)

    def _shares(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """For each launch and device, the device and its own among these rows."""
        for launch, device in itertools.product(range(len(self.placements)), range(self.layout.devices)):
            yield device, rows[(self.launch[rows] == launch) & (self.device[rows] == device)]

    def _add_loops(self, run: Run, trace: ItemTrace, rows: np.ndarray, lengths: np.ndarray) -> None:
        assert isinstance(run.staged, LoopedTrace)
        geometry = self.executable.setting.loop_geometry(run)
        for device, own in self._shares(rows):
            if len(own):
                self.filler[device] += geometry.filler_work(run.staged, lengths[own], self.cell[own] - run.cells.start)
        first = run.cells.start
        paces = list(run.staged.paces.values())
        pace = next((pace for pace in paces if not pace.is_plain), Pace())  # Its stage takes the longest.
        for span in geometry.spans if paces else []:
            members = range(first, first + span.cells)
            cell = dataclasses.replace(self.cells[members[-1]], bucket=span.bucket, tile=span.tile_at(pace))
            self._add_span(members, cell, trace, trace.work)
            first += span.cells

    def _add_span(self, members: range, cell: Cell, trace: ItemTrace, cost: Work) -> None:
        """These cells run as one. A loop's reading of its weights is work that no item asked for, as padding is."""
        bucket = np.array([cell.bucket], np.int64)
        loops = trace.pace.loops
        reading = loops.weights(bucket)[0] * self.backend.weight_work if loops else 0
        self.cells[members[-1]] = cell
        self.cell[np.isin(self.cell, members)] = members[-1]
        steps = sum(-(-one.counts[:, members].sum(axis=1) // cell.tile) for one in self.placements)
        self.work[members[-1]] += steps * (cell.tile * cost(bucket)[0] + reading)

    def _add_line(self, run: Run, staged: StraightTrace, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Its tiles are shown as further cells."""
        geometry = self.executable.setting.line_geometry(run)
        tiles = geometry.tiles if staged.item_stages else ()
        first = len(self.cells)
        signature = self.cells[run.cells.start].signature
        self.cells += [Cell(signature, tile.bucket, tile.items) for tile in tiles]
        self.work += [np.zeros(self.layout.devices) for _ in tiles]
        for device, own in self._shares(rows):
            packs = list(packs_of(staged, geometry, lengths[own], may_idle=len(self.layout.rungs) > 1))
            self.packs = max(self.packs, len(packs))
            for pack in packs:
                self.filler[device] += pack.filler_work
                for number, tile in enumerate(tiles, first):
                    self.cell[own[pack.by_rank[tile.first : tile.first + tile.items]]] = number
                    self.work[number][device] += tile.items * staged.padded_work(np.array([tile.bucket], np.int64))[0]
