"""How much a layout holds: how its room is sized, how a call is cut to fit, and when the room has become too large."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.rungs import scattered_order
from raggedshard._plan.bucketing import BucketSet, Usage
from raggedshard._plan.costs import element_count
from raggedshard._plan.layout import LONGEST_SLAB, Cell, Layout, Placement, record_sizes, slab_length, tiles_at_once
from raggedshard._plan.settings import Settings
from raggedshard._plan.workload import MANY, Workload

_NEARLY_EMPTY = 1 / 16  # Of a layout's slabs.
_SAMPLE = 2**14
_FEWEST_CALLS = 4
_SMALL_BYTES = 2**20  # A layout is never too large with less.
_UNCOUNTED_BYTES = 2**30  # Those that cost as much as a compile, where the function is not known.


def launches_of(whole: Placement, cells: Sequence[Cell], settings: Settings) -> list[Placement]:
    """Split each device's items, in order, into launches of at most `max_bytes`, or of a single item."""
    max_bytes = settings.max_bytes
    if max_bytes is None:
        return [whole]
    padded_bytes = [0] * settings.devices
    for device, cell, rows in whole.runs:
        padded_bytes[device] += (rows.stop - rows.start) * cells[cell].record.nbytes
    if max(padded_bytes) <= max_bytes:
        return [whole]
    if not settings.dense:
        nbytes = np.array([cell.record.nbytes for cell in cells], np.int64)[whole.cell]
    elif sum(n * np.dtype(name).itemsize for name, n in whole.reach(cells, True).items()) > max_bytes:
        nbytes = np.sum([n * np.dtype(name).itemsize for name, n in whole.elements(cells).items()], axis=0)
    else:
        return [whole]
    launch = np.zeros(len(whole.index), np.int64)
    for device in np.unique(whole.device):
        (rows,) = np.nonzero(whole.device == device)
        limit = max_bytes
        if settings.backend.straight:  # Launches share a rung, so they get alike shares of all sizes.
            rows = rows[scattered_order(len(rows))]
            total = int(nbytes[rows].sum())
            limit = min(max_bytes, total / max(1, -(-total // max_bytes)) + nbytes[rows].max())
        launch[rows] = _numbered(nbytes[rows], limit)
    return [whole.where(launch == number) for number in range(launch.max() + 1)]


def _numbered(nbytes: np.ndarray, limit: float) -> np.ndarray:
    """By item, the number of its launch."""
    before = np.concatenate([[0], np.cumsum(nbytes)])
    starts = [0]
    while starts[-1] < len(nbytes):
        stop = int(before.searchsorted(before[starts[-1]] + limit, "right")) - 1
        starts.append(max(starts[-1] + 1, stop))
    return np.arange(len(starts) - 1).repeat(np.diff(starts))


def holds(layout: Layout, launch: Placement) -> bool:
    if launch.size > layout.capacity or launch.slots(layout.cells) > layout.slots:
        return False
    reach = launch.reach(layout.cells, layout.dense)
    return all(reach.get(name, 0) <= length for name, length in layout.slabs)


def sized_layout(
    cells: tuple[Cell, ...], launches: Sequence[Placement], previous: Layout | None, settings: Settings
) -> Layout:
    """Capacities for these launches. With `spare` they leave geometric headroom, and keep the `previous` room."""
    largest_tile = max((cell.tile for cell in cells), default=0)
    count = max(launch.size for launch in launches)
    slots = max(launch.slots(cells) for launch in launches)
    capacity = count
    if settings.spare:
        capacity = max(1 << (count + count // 4).bit_length(), previous.capacity if previous else 0)
    capacity = settings.capacity or capacity
    if settings.spare:
        # One outlier can fill a device, and leave all the other items to the rest.
        roomy = min(capacity, max(256, 2 * slots, 2 * capacity // settings.devices))
        if settings.dense:  # The program passes over all its slots, which for very many items is much of its work.
            roomy = min(roomy, slots + slots // 4 + MANY)
        slots = max(slots, roomy + largest_tile, previous.slots if previous else 0)
    return Layout(
        cells,
        settings.devices,
        _sized_slabs(cells, launches, dict(previous.slabs) if previous else {}, settings),
        slots=max(slots, largest_tile, 1),
        capacity=capacity,
        owned=bool(settings.shares),
        dense=settings.dense,
    )


def _sized_slabs(
    cells: tuple[Cell, ...], launches: Sequence[Placement], previous: dict[str, int], settings: Settings
) -> tuple[tuple[str, int], ...]:
    tiles = tiles_at_once(cells, settings.dense)
    count = max(launch.size for launch in launches)
    fullness = settings.capacity / count if settings.capacity and count else 1
    reaches = [launch.reach(cells, settings.dense) for launch in launches]
    slabs = []
    for name, sizes in record_sizes([cell.record for cell in cells]).items():
        need = max(reach.get(name, 0) for reach in reaches)
        length = largest = int((tiles * sizes).max())
        if settings.spare:
            held = 0 if settings.dense else max(int((launch.counts @ sizes).sum()) for launch in launches)
            usual = max(need, held * fullness / settings.devices)
            length = int(min(2 * usual, 1.125 * usual + 2**22)) + largest
            if settings.max_bytes is not None:
                length = min(length, settings.max_bytes // np.dtype(name).itemsize + largest)
            length = min(max(length, previous.get(name, 0)), LONGEST_SLAB)
        slabs.append((name, slab_length(name, max(need, length, largest))))
    return tuple(slabs)


class IdleRoom(NamedTuple):
    """The latest calls, if all of them left the layout nearly empty."""

    calls: int
    nbytes: float  # Of their slabs.
    usage: dict[Hashable, Usage]  # By workload, the lengths that they had.

    def after(self, workloads: Sequence[Workload], layout: Layout, settings: Settings) -> "IdleRoom":
        if not (settings.refit and workloads and layout.nbytes > _SMALL_BYTES):
            return NO_IDLE_ROOM
        count = sum(len(workload.index) for workload in workloads)
        used = sum(map(_elements, workloads)) / settings.devices
        if used * (settings.capacity or count) / count > _NEARLY_EMPTY * sum(length for _, length in layout.slabs):
            return NO_IDLE_ROOM
        seen = {one.key: self.usage.get(one.key, Usage()).after(one.lengths) for one in workloads}
        return IdleRoom(self.calls + 1, self.nbytes + layout.nbytes, self.usage | seen)

    def is_costly(self, bucket_sets: dict[Hashable, BucketSet], settings: Settings) -> bool:
        """Whether it has cost as much as a compile would."""
        if self.calls < _FEWEST_CALLS:
            return False
        counted = [own.price for own in bucket_sets.values() if own.workload.cost.compile_price is not None]
        return self.nbytes > (sum(counted) / settings.backend.byte_work or _UNCOUNTED_BYTES)


NO_IDLE_ROOM = IdleRoom(0, 0.0, {})


def _elements(workload: Workload) -> float:
    """Of many items, by a sample."""
    sample = workload.lengths[:: 1 + len(workload.lengths) // _SAMPLE]
    return element_count(workload.signature, sample).sum() * len(workload.lengths) / len(sample)
