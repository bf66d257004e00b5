"""Which cells of a layout run together, the sizes of their packs, and when sharded weights are gathered."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.backend import Backend
from raggedshard._core.rungs import PackLayout
from raggedshard._lower.emitters.accelerator import geometry as straight
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.emitters.cpu import geometry as looped
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.nodes import row_bytes
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._plan.layout import Layout
from raggedshard._run.program.bounds import most_items
from raggedshard._trace.walk import equations, shape_of

_WEIGHT_COPIES = 5  # Arrays of each weight's size: itself, its gradient and an optimiser's state.
_BLOCKS_A_GATHER = 3
_BESIDE_WHOLE = 4  # Times a model that is gathered once, its packs may take.
_USUAL_FULLNESS = 0.6  # A layout has room for twice its calls. Of few rows, a fuller one runs another pack.
_GATHERED_BYTES = 8  # For each element of a stage's weights and gradients. Most are copied once, as to transpose them.
_MOST_MEMORY = 0.75  # Of what gathering once takes.


class Run(NamedTuple):
    """Consecutive cells that share a staged trace, or one cell that runs padded."""

    cells: range
    staged: StagedTrace | None = None
    rung: PackLayout | None = None  # For a straight line.


def runs_of(layout: Layout, staged: Sequence[StagedTrace | None]) -> list[Run]:
    """Given each cell's staged trace. A straight line needs a rung, and without one its cells run padded.

    Items of one shape have no ladder, and run a tile to a pack.
    """
    rungs = {cell: rung for rung in layout.rungs for cell in rung.cells}
    for position, cell in enumerate(layout.cells):
        if isinstance(staged[position], StraightTrace) and not cell.bucket:
            rungs[position] = PackLayout(range(position, position + 1), cell.tile, (), (), (1,), 0, spills=True)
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


class Setting(NamedTuple):
    """A program's runs, and all that their sizes follow from."""

    layout: Layout
    runs: list[Run]
    backend: Backend
    merges: bool  # Whether item stages may run several cells at one bucket.
    by_stage: bool = False  # Whether sharded weights are gathered stage by stage, and not once.
    why_once: str = ""  # For the plan.

    def line_geometry(self, run: Run) -> straight.Geometry:
        """A pack gets the memory that the weights leave."""
        staged = run.staged
        assert isinstance(staged, StraightTrace) and run.rung is not None
        sharded = staged.sharded_bytes
        own = sum(map(row_bytes, staged.inputs)) - sharded + sharded / self.layout.devices
        taken = _WEIGHT_COPIES * own + (0 if self.by_stage else 2 * sharded)
        room = max(self.backend.pack_bytes - taken, self.backend.pack_bytes / 8)
        buckets = [self.layout.cells[cell].bucket for cell in run.cells]
        return straight.geometry_of(staged, run.rung, buckets, self.backend._replace(pack_bytes=int(room)))

    def loop_geometry(self, run: Run) -> looped.Geometry:
        """The sizes of blocks and packs. If every pack gathers the weights, it needs enough rows to pay for that."""
        layout = self.layout
        backend = self.backend
        assert isinstance(run.staged, LoopedTrace)
        if run.staged.sharded:
            rows = np.full(len(run.staged.usual), _BLOCKS_A_GATHER * backend.block_rows, np.int64)
            wanted = min(
                run.staged.stored_bytes(rows), math.inf if self.by_stage else _BESIDE_WHOLE * run.staged.sharded_bytes
            )
            backend = backend._replace(pack_bytes=max(backend.pack_bytes, int(wanted)))
        cells = [layout.cells[cell] for cell in run.cells]
        items = min(layout.slots, layout.capacity)
        most = [most_items(layout, cell) for cell in cells]
        if (
            self.by_stage
            and max(count * max(cell.bucket, default=1) for count, cell in zip(most, cells)) < backend.block_rows
        ):
            most = [count * _USUAL_FULLNESS for count in most]
        buckets = [(cell.bucket, cell.tile) for cell in cells]
        items = items if layout.dense else max(most)
        return looped.geometry_of(run.staged, buckets, most, items, backend, self.merges)

    def pack_bytes(self, run: Run) -> float:
        """What the values between a staged run's stages take."""
        if isinstance(run.staged, StraightTrace):
            return straight.pack_bytes(run.staged, self.line_geometry(run))
        assert isinstance(run.staged, LoopedTrace)
        return self.loop_geometry(run).pack_bytes(run.staged)

    def gathered_bytes(self, staged: StagedTrace) -> float:
        """What whole copies of sharded weights, and whole gradients of them, take at once."""
        if self.by_stage:
            return _GATHERED_BYTES * max((stage.weights for stage in staged.stages), default=0)
        gradients = (total for total in staged.totals.results if shape_of(total) in staged.sharded_shapes)
        return staged.sharded_bytes + sum(map(row_bytes, gradients))

    def sparing_memory(self, runs: Sequence[Run]) -> "Setting":
        """With sharded weights gathered stage by stage, if that saves much. `runs` are those that have a trace.

        All devices then keep step. A CPU aborts after a minute of waiting, which a `while_loop` might take.
        """
        staged = [run.staged for run in runs if run.staged]
        unstaged = [self.layout.cells[run.cells.start] for run in runs if not run.staged]
        if unstaged:
            form = "padded" if any(cell.bucket for cell in unstaged) else "at exact shapes"
            return self._replace(why_once=f"the function runs {form}")
        if not any(one.sharded for one in staged):
            return self._replace(why_once="no stage reads a large one")
        loops = (eqn.primitive.name == "while" for one in staged for eqn in equations(one.flat))
        if self.backend.shares_host_memory and any(loops):
            return self._replace(why_once="the function has a while_loop, and a CPU cannot wait long for the others")

        def need(setting: Setting) -> float:
            return max(setting.pack_bytes(run) + setting.gathered_bytes(one) for run, one in zip(runs, staged))

        by_stage = self._replace(by_stage=True)
        if need(by_stage) < _MOST_MEMORY * need(self):
            return by_stage
        return self._replace(why_once="the model is small beside its activations, or one stage reads much of it")
