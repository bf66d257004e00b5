"""A layout's recipe: from the items' lengths to a cell and a device for each, in a few NumPy calls."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.rungs import scattered_order
from raggedshard._plan import balance
from raggedshard._plan.bucketing import BucketSet
from raggedshard._plan.ladder import may_be_images, needs_rung
from raggedshard._plan.layout import Cell, Placement, Stretch
from raggedshard._plan.report import PartialPlan
from raggedshard._plan.settings import Settings
from raggedshard._plan.workload import MANY, Workload

_MOST_REMEMBERED = 2**16  # Counts by cell and device, over all the deals of tiles that a recipe remembers.


class Queue(NamedTuple):
    """A workload whose items are in the order of their cells."""

    workload: Workload
    cells: range
    members: Sequence[int]  # By cell of those, how many items it has.


class _Share(NamedTuple):
    """The items that one device has in one cell."""

    device: int
    cell: int
    workload: Workload
    rows: slice


class Recipe:
    """The cells of some bucket sets, and what follows from them for every call."""

    def __init__(self, bucket_sets: dict[Hashable, BucketSet]) -> None:
        self.bucket_sets = bucket_sets
        sets = bucket_sets.values()
        self.cells = tuple(cell for one in sets for cell in one.cells)
        self.traces = tuple(one.workload.trace for one in sets for _ in one.cells)
        self.tiles = np.array([cell.tile for cell in self.cells], np.int64)
        self.costs = np.concatenate([np.zeros(0), *(one.costs for one in sets)])  # Of one padded item.
        firsts = itertools.accumulate((len(one.cells) for one in sets), initial=0)
        self.ranges = dict(zip(bucket_sets, itertools.starmap(range, itertools.pairwise(firsts))))
        self._tile_deals: dict[Hashable, tuple[list[list[int]], tuple[float, ...]]] = {}

    def queues(self, workloads: Sequence[Workload]) -> list[Queue] | None:
        """`None` if an item fits no cell."""
        queues = []
        for workload in workloads:
            bucket_set = self.bucket_sets.get(workload.key)
            if bucket_set is None or not bucket_set.serves(workload):
                return None
            found = bucket_set.sort(workload)
            if found is None:
                return None
            queues.append(Queue(found[0], self.ranges[workload.key], found[1]))
        return queues

    def deal(self, queues: Sequence[Queue], settings: Settings, loads: Sequence[float]) -> "Deal":
        """`loads` is what each device already has to do."""
        shares: list[_Share] = []
        queues = sorted(queues, key=lambda queue: queue.cells.start)
        for own, devices in _by_process(queues, settings):
            start = tuple(loads[device] for device in devices)
            for queue, held in self._deal_among(own, start, settings):
                shares += _shares(queue, held, devices)
        shares.sort()
        return Deal(self, shares, _placement(shares, self.cells, settings.devices))

    def _deal_among(
        self, queues: Sequence[Queue], start: tuple[float, ...], settings: Settings
    ) -> list[tuple[Queue, list[list[int]]]]:
        """Each queue, perhaps reordered, and by cell how many of its next items each device takes."""
        if len(start) == 1:
            return [(queue, [[count] for count in queue.members]) for queue in queues]
        tiled: list[Queue] = []
        weighed: list[Queue] = []
        for queue in queues:
            (weighed if queue.workload.stages or _is_straight(queue, settings) else tiled).append(queue)
        dealt = []
        if tiled:
            held, start = self._deal_tiles(tiled, start, settings.kept)
            dealt = [(queue, held[queue.cells.start : queue.cells.stop]) for queue in tiled]
        if weighed:
            dealt += self._deal_items(weighed, np.array(start), settings)
        return dealt

    def _deal_tiles(
        self, queues: Sequence[Queue], start: tuple[float, ...], thorough: bool
    ) -> tuple[list[list[int]], tuple[float, ...]]:
        """By cell and device, how many items; and the loads with them. Small calls often have the same counts."""
        members = [0] * len(self.cells)
        for queue in queues:
            members[queue.cells.start : queue.cells.stop] = queue.members
        key = (*members, *start, thorough)
        found = self._tile_deals.get(key)
        if found is None:
            held, loads = balance.deal_tiles(np.array(members), self.tiles, self.costs, np.array(start), thorough)
            found = held.T.tolist(), tuple(loads.tolist())
            if len(self._tile_deals) * held.size > _MOST_REMEMBERED:
                self._tile_deals.clear()
            self._tile_deals[key] = found
        return found

    def _deal_items(
        self, queues: Sequence[Queue], start: np.ndarray, settings: Settings
    ) -> list[tuple[Queue, list[list[int]]]]:
        """For items that each have work of their own. If they stay in order, they are copied in bulk."""
        by_block = [self._weights(queue, settings) for queue in queues]
        is_straight = any(_is_straight(queue, settings) for queue in queues)
        if not is_straight and not any(map(_has_dear_tiles, queues)):
            totals = [own * queue.workload.block for queue, own in zip(queues, by_block)]
            if cuts := balance.even_cuts(_joined(totals), start):
                firsts = itertools.accumulate(map(len, totals), initial=0)
                return [(queue, _between_cuts(queue, first, cuts)) for queue, first in zip(queues, firsts)]
        weights = _joined([queue.workload.by_item(own) for queue, own in zip(queues, by_block)])
        # All devices share a straight line's tiles, so each needs its part of the long and the short items.
        order = scattered_order(len(weights)) if is_straight else slice(None)
        device = np.empty(len(weights), np.int64)
        device[order] = balance.deal_items(weights[order], start)
        ends = list(itertools.accumulate(len(queue.workload.index) for queue in queues))
        dealt = []
        for queue, own, costs in zip(queues, np.split(device, ends), np.split(weights, ends)):
            if _has_dear_tiles(queue) and not is_straight:
                own = self._in_fewest_tiles(queue, own, costs, len(start))
            dealt.append(_by_device(queue, own, len(start)))
        return dealt

    def _in_fewest_tiles(self, queue: Queue, device: np.ndarray, costs: np.ndarray, devices: int) -> np.ndarray:
        ends = np.cumsum(queue.members)
        by_cell = zip(queue.cells, np.split(device, ends), np.split(costs, ends))
        return _joined([balance.in_fewest_tiles(own, of, self.cells[cell].tile, devices) for cell, own, of in by_cell])

    def _weights(self, queue: Queue, settings: Settings) -> np.ndarray:
        """By block, the work of an item."""
        workload = queue.workload
        is_straight = _is_straight(queue, settings)
        if is_straight and (workload.stages or settings.dense):  # Its tiles are not those of its cells.
            return workload.packed_cost + workload.true_cost[:: workload.block] + 1
        costs = self.costs[queue.cells.start : queue.cells.stop]
        padded = float(costs[0]) if len(costs) == 1 else costs.repeat(queue.members)[:: workload.block]
        return workload.packed_cost + (padded + is_straight)


@dataclasses.dataclass(eq=False)
class Deal:
    """Where a recipe put the items of one call."""

    recipe: Recipe
    shares: list[_Share]
    placement: Placement

    @functools.cached_property
    def report(self) -> PartialPlan:
        recipe = self.recipe
        placement = self.placement
        cost = [share.workload.true_cost[share.rows] for share in self.shares]
        by_item = functools.cache(lambda workload: workload.by_item(workload.packed_cost))
        packed = np.concatenate([np.zeros(0), *(by_item(share.workload)[share.rows] for share in self.shares)])
        return PartialPlan(
            index=placement.index,
            device=placement.device,
            cell=placement.cell,
            cost=np.concatenate([np.zeros(0), *cost]),
            cells=recipe.cells,
            work=-(-placement.counts // recipe.tiles) * recipe.tiles * recipe.costs,
            packed=packed if packed.any() else None,
        )


def _is_straight(queue: Queue, settings: Settings) -> bool:
    return settings.backend.straight and needs_rung(queue.workload, settings) and not may_be_images(queue.workload)


def _has_dear_tiles(queue: Queue) -> bool:
    """A tile whose loops read weights takes nearly as long for a few items as for many."""
    stages = queue.workload.stages
    return stages is not None and stages.steps_over_weights


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _cell_of(queue: Queue) -> np.ndarray:
    """By item, counted from the queue's first cell."""
    return np.arange(len(queue.members)).repeat(queue.members)


def _by_process(queues: Sequence[Queue], settings: Settings) -> Iterator[tuple[Sequence[Queue], Sequence[int]]]:
    """Each process's items, with the devices that may run them."""
    if not settings.shares:
        yield queues, range(settings.devices)
        return
    ends = np.cumsum(settings.shares)
    ranks = [ends.searchsorted(queue.workload.index, "right") for queue in queues]
    for rank in range(len(ends)):
        own = []
        for queue, of_item in zip(queues, ranks):
            (rows,) = np.nonzero(of_item == rank)
            members = np.bincount(_cell_of(queue)[rows], minlength=len(queue.cells)).tolist()
            if len(rows):
                own.append(Queue(queue.workload.take(rows), queue.cells, members))
        yield own, [device for device, owner in enumerate(settings.owners) if owner == rank]


def _between_cuts(queue: Queue, first: int, cuts: list[int]) -> list[list[int]]:
    """By cell and device, how many items, if the queue starts at block `first` and each device's part at its cut."""
    block = queue.workload.block
    cuts = [(cut - first) * block for cut in cuts]
    held = []
    for start, stop in itertools.pairwise(itertools.accumulate(queue.members, initial=0)):
        counts = [0] * (len(cuts) - 1)
        for device in range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop)):
            counts[device] = min(stop, cuts[device + 1]) - max(start, cuts[device])
        held.append(counts)
    return held


def _by_device(queue: Queue, device: np.ndarray, devices: int) -> tuple[Queue, list[list[int]]]:
    """The queue with each cell's items in the order of their devices, and how many each of those takes."""
    places = _cell_of(queue) * devices + device
    held = np.bincount(places, minlength=len(queue.cells) * devices).reshape(-1, devices)
    workload = queue.workload.take(balance.stable_order(places, held.size))
    return queue._replace(workload=workload), held.tolist()


def _shares(queue: Queue, held: Sequence[Sequence[int]], devices: Sequence[int]) -> Iterator[_Share]:
    start = 0
    for cell, members, counts in zip(queue.cells, queue.members, held):
        for device, count in zip(devices, counts if members else ()):
            if count:
                yield _Share(device, cell, queue.workload, slice(start, start + count))
                start += count


def _placement(shares: Sequence[_Share], cells: Sequence[Cell], devices: int) -> Placement:
    counts = np.zeros((devices, len(cells)), np.int64)
    spans: list[tuple[Workload, slice]] = []  # Shares that follow one another in a workload are one span.
    for device, cell, workload, rows in shares:
        counts[device, cell] = rows.stop - rows.start
        if spans and spans[-1][0] is workload and spans[-1][1].stop == rows.start:
            rows = slice(spans.pop()[1].start, rows.stop)
        spans.append((workload, rows))
    symbols = max((len(cell.bucket) for cell in cells), default=0)
    if not spans:
        return Placement.of(counts, np.zeros(0, np.int64), np.zeros((0, symbols), np.int64))
    stretches = [Stretch(workload.index[rows], _widened(workload.lengths[rows], symbols)) for workload, rows in spans]
    are_few = sum(rows.stop - rows.start for _, rows in spans) < MANY
    return Placement(counts, [Stretch.joined(stretches)] if are_few else stretches)


def _widened(lengths: np.ndarray, symbols: int) -> np.ndarray:
    missing = symbols - lengths.shape[1]
    return np.hstack([lengths, np.ones((len(lengths), missing), np.int64)]) if missing else lengths
