"""`Plan`: what goes where, for people to read."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raggedshard._core import sizes
from raggedshard._plan import picture
from raggedshard._plan.costs import element_count
from raggedshard._plan.layout import Cell, Layout, Placement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PACKED = "packed rows"


@dataclasses.dataclass(frozen=True, eq=False)
class PartialPlan:
    """The share of a plan that one layout carries. The first four arrays have an entry per item."""

    index: np.ndarray
    device: np.ndarray
    cell: np.ndarray
    cost: np.ndarray
    cells: tuple[Cell, ...]
    work: np.ndarray  # (devices, cells): the padded cost, filler included.
    packed: np.ndarray | None = None  # By item, its work on packed rows, which is not in `cost`.
    filler: np.ndarray | None = None  # By device, the work on rows past the end of a pack.
    unpadded: np.ndarray | None = None  # By item, its lengths if nothing of it is padded, and else zeros.
    packs: int = 1  # The most that a straight line runs on a device, in one launch.

    @property
    def packed_loads(self) -> tuple[np.ndarray, np.ndarray]:
        """By device, the real work on packed rows, and that with the filler."""
        real = (
            np.zeros(len(self.work)) if self.packed is None else np.bincount(self.device, self.packed, len(self.work))
        )
        return real, real + (0 if self.filler is None else self.filler)

    @property
    def loads(self) -> np.ndarray:
        return self.work.sum(axis=1) + self.packed_loads[1]

    @property
    def padded_cells(self) -> list[int]:
        """Those that have items, unless all their work is on packed rows."""
        return [cell for cell in np.unique(self.cell).tolist() if self.packed is None or self.work[:, cell].any()]

    def in_cells(self, cells: range) -> "PartialPlan":
        """For a layout of just those."""
        rows = (cells.start <= self.cell) & (self.cell < cells.stop)
        return PartialPlan(
            index=self.index[rows],
            device=self.device[rows],
            cell=self.cell[rows] - cells.start,
            cost=self.cost[rows],
            cells=self.cells[cells.start : cells.stop],
            work=self.work[:, cells.start : cells.stop],
            packed=None if self.packed is None else self.packed[rows],
        )


def _padded_shapes(cell: Cell) -> object:
    return cell.signature.shapes([sizes.padded(dim, cell.bucket) for dim in cell.signature.dims])


class Plan:
    """Which device runs each item, and at which padded shape.

    >>> plan = rs.plan([(8,), (4,), (4,), (4,), (4,)], devices=2, cost=lambda shape: shape[0] ** 2)
    >>> plan.device_of, plan.efficiency
    ([0, 1, 1, 1, 1], 1.0)
    >>> print(plan)
    5 items in 2 buckets on 2 devices, efficiency 1.00
    bucket  items  tile  work  padding
    (4,)        4     1   50%       0%
    (8,)        1     1   50%       0%
    device  items  load
    0           1    64
    1           4    64
    """

    __module__ = "raggedshard"

    def __init__(self, parts: Sequence[PartialPlan], devices: int, notes: Sequence[str] = ()) -> None:
        self._notes = tuple(notes)
        self._parts = tuple(parts)
        self._devices = devices

    def __len__(self) -> int:
        return sum(len(part.index) for part in self._parts)

    @property
    def device_of(self) -> list[int]:
        """For each item, its device's position along the data axis."""
        devices = np.zeros(len(self), np.int64)
        for part in self._parts:
            devices[part.index] = part.device
        return devices.tolist()

    @property
    def padded_shapes(self) -> list[Any]:
        """For each item, the shape at which what is padded runs, or else its own; a pytree for a pytree item."""
        shapes: list[object] = [None] * len(self)
        for part in self._parts:
            options = [_padded_shapes(cell) for cell in part.cells]
            own = itertools.repeat(()) if part.unpadded is None else part.unpadded.tolist()
            for index, cell, lengths in zip(part.index.tolist(), part.cell.tolist(), own):
                signature = part.cells[cell].signature
                dims = (int(sizes.evaluate(dim, lengths)) for dim in signature.dims)
                shapes[index] = signature.shapes(list(dims)) if any(lengths) else options[cell]
        return shapes

    @functools.cached_property
    def _loads(self) -> np.ndarray:
        return sum((part.loads for part in self._parts), np.zeros(self._devices))

    @functools.cached_property
    def _packed(self) -> tuple[int, np.ndarray, np.ndarray]:
        """How many items have rows that run packed; and by device, the real work on those and all of it."""
        real, run = sum((np.array(part.packed_loads) for part in self._parts), np.zeros((2, self._devices)))
        return sum(int(np.count_nonzero(part.packed)) for part in self._parts if part.packed is not None), real, run

    @property
    def efficiency(self) -> float:
        """The items' true cost, over the devices times the padded cost of the busiest one."""
        true = sum(float(part.cost.sum() + part.packed_loads[0].sum()) for part in self._parts)
        return true / (self._devices * float(self._loads.max())) if self._loads.any() else 1.0

    def plot(self) -> "Figure":
        """A Matplotlib figure with a row per device: real work against padding and idle time, by bucket.

        >>> figure = rs.plan([(8,), (5,), (4,)], devices=2, buckets=1).plot()
        >>> figure.axes[0].get_ylabel()
        'device'

        Keep it with `figure.savefig("plan.png")`. A notebook shows a plan as this picture, without Matplotlib.
        """
        return picture.figure(self._chart())

    def _repr_html_(self) -> str:
        return picture.svg(self._chart())

    def _chart(self) -> picture.Chart:
        buckets = [picture.Bucket(_PACKED, *self._packed[1:])] if self._packed[0] else []
        for part in self._parts:
            real = np.zeros(part.work.shape)
            np.add.at(real, (part.device, part.cell), part.cost)
            for cell in part.padded_cells:
                buckets.append(picture.Bucket(str(_padded_shapes(part.cells[cell])), real[:, cell], part.work[:, cell]))
        return picture.chart(self._summary(), buckets, self._devices)

    def __repr__(self) -> str:
        return f"<Plan: {self._summary()}>"

    def _summary(self) -> str:
        buckets = sum(len(part.padded_cells) for part in self._parts)
        counts = [(len(self), "item"), (buckets, "bucket"), (self._devices, "device")]
        items, used, devices = (f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s" for n, noun in counts)
        if self._packed[0]:
            used = f"{_PACKED} and {used}" if buckets else _PACKED
        return f"{items} in {used} on {devices}, efficiency {self.efficiency:.2f}"

    def __str__(self) -> str:
        buckets = []
        items, real, run = self._packed
        if items:
            buckets.append(
                (_PACKED, items, "", f"{run.sum() / self._loads.sum():.0%}", f"{1 - real.sum() / run.sum():.0%}")
            )
        for part in self._parts:
            for position in part.padded_cells:
                members = part.cell == position
                work = part.work[:, position].sum()
                share = work / self._loads.sum() if work else 0
                padding = max(0, 1 - part.cost[members].sum() / work) if work else 0
                cell = part.cells[position]
                buckets.append((_padded_shapes(cell), members.sum(), cell.tile, f"{share:.0%}", f"{padding:.0%}"))
        held = np.bincount(np.array(self.device_of, np.int64), minlength=self._devices)
        devices = [(device, held[device], f"{load:.4g}") for device, load in enumerate(self._loads)]
        tables = _table(("bucket", "items", "tile", "work", "padding"), buckets)
        packs = max((part.packs for part in self._parts), default=1)
        notes = [*self._notes, *([f"The items run in {packs} packs, one after another."] if packs > 1 else [])]
        return "\n".join([self._summary(), *tables, *_table(("device", "items", "load"), devices), *notes])


def with_notes(plan: Plan, notes: Sequence[str]) -> Plan:
    """They come before its own."""
    return Plan(plan._parts, plan._devices, [*notes, *plan._notes])


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], most: int = 32) -> list[str]:
    text = [[str(value) for value in row] for row in [header, *rows[:most]]]
    widths = [max(map(len, column)) for column in zip(*text)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in text]
    return [*lines, f"... and {len(rows) - most} more"] if len(rows) > most else lines


def rebuild_plan(layout: Layout, placement: Placement) -> Plan:
    cost = np.zeros(len(placement.index))
    work = np.zeros(placement.counts.shape)
    for device, position, run in placement.runs:
        cell = layout.cells[position]
        cost[run] = element_count(cell.signature, placement.lengths[run])
        held = -(-(run.stop - run.start) // cell.tile) * cell.tile
        work[device, position] = held * element_count(cell.signature, np.array([cell.bucket], np.int64))[0]
    part = PartialPlan(placement.index, placement.device, placement.cell, cost=cost, cells=layout.cells, work=work)
    return Plan([part], layout.devices)
