"""Planning proper: a pure function from workloads and the previous layout to launches and a layout."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._core.errors import RaggedError
from raggedshard._core.rungs import scattered_order
from raggedshard._core.sizes import INT32_MAX
from raggedshard._plan.balance import deal, deal_mixed
from raggedshard._plan.bucketing import BucketSet, Settings, fit_bucket_set
from raggedshard._plan.crowd import CROWD, place_in_order
from raggedshard._plan.fit import choose
from raggedshard._plan.ladder import Ladder, may_be_images, needs_rung
from raggedshard._plan.layout import Cell, Layout, Placement, extent, record_sizes, slab_length
from raggedshard._plan.lull import NO_LULL, Lull
from raggedshard._plan.report import PartialPlan
from raggedshard._plan.room import Gauge
from raggedshard._plan.workload import Workload

_MOST_IDLE_CELLS = 48  # Buckets of kinds absent from a call that are still compiled, in case they return.


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Successive calls on like data, which keep one layout for as long as they can."""

    bucket_sets: dict[Hashable, BucketSet]
    layout: Layout | None = None  # Without rungs.
    lull: Lull = NO_LULL
    ladders: dict[Hashable, Ladder] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def latest(self) -> Layout:
        """The layout of the latest call."""
        assert self.layout is not None
        rungs = tuple(ladder.current for ladder in self.ladders.values())
        return self.layout.with_rungs(rungs) if rungs else self.layout

    @functools.cached_property
    def ranges(self) -> dict[Hashable, range]:
        """The cells of each bucket set."""
        firsts = itertools.accumulate((len(one.cells) for one in self.bucket_sets.values()), initial=0)
        return dict(zip(self.bucket_sets, itertools.starmap(range, itertools.pairwise(firsts))))

    @functools.cached_property
    def cells(self) -> tuple[Cell, ...]:
        return tuple(cell for bucket_set in self.bucket_sets.values() for cell in bucket_set.cells)

    @functools.cached_property
    def costs(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(bucket_set.costs for bucket_set in self.bucket_sets.values())])

    @functools.cached_property
    def traces(self) -> tuple[Any, ...]:
        return tuple(bucket_set.workload.trace for bucket_set in self.bucket_sets.values() for _ in bucket_set.cells)


class LayoutPlan(NamedTuple):
    """The items of a call that run in one layout."""

    layout: Layout
    traces: tuple[Any, ...]  # By cell,
    costs: np.ndarray  # as is the work of one padded item.
    launches: list[Placement]
    report: PartialPlan


def arrange(
    workloads: Sequence[Workload], stream: Stream | None, settings: Settings, loads: np.ndarray
) -> tuple[LayoutPlan, Stream]:
    """Plan a call, in the remembered layout if it will do. `loads` is what the devices already have to do.

    Any change of layout costs a compile, so a change for one reason refits everything.
    """
    count = sum(len(workload.index) for workload in workloads)
    if (settings.capacity or 0) > INT32_MAX:
        raise RaggedError(f"capacity is {settings.capacity:,}, but a batch holds at most {INT32_MAX:,}. Lower it.")
    if settings.capacity is not None and count > settings.capacity:
        raise RaggedError(f"There are {count} items, but capacity is {settings.capacity}. Raise capacity.")
    current = stream and _still_good(workloads, stream, settings)
    if not (stream and stream.layout and current) or (chosen := _choose(workloads, current)) is None:
        return _refit(workloads, stream, settings, loads)
    launches, report, bucket_sets = _place(workloads, chosen, current, settings, loads)
    if not _holds(layout := stream.layout, launches):
        return _refit(workloads, stream, settings, loads)
    lull = stream.lull.after(workloads, layout, settings)
    if lull.is_costly(bucket_sets, settings):
        smaller, lull = _refit(workloads, Stream(lull.recalled(bucket_sets, settings)), settings, loads), NO_LULL
        if 4 * smaller[0].layout.nbytes <= layout.nbytes:
            return smaller
    after = _climbed(Stream(bucket_sets, layout, lull, stream.ladders), workloads, launches, settings)
    return LayoutPlan(after.latest, stream.traces, stream.costs, launches, report), after


def _climbed(
    stream: Stream,
    workloads: Sequence[Workload],
    launches: Sequence[Placement],
    settings: Settings,
    earlier: Stream | None = None,
) -> Stream:
    """With a rung for each workload that needs one. If its layout is new, it follows an `earlier` stream."""
    assert stream.layout is not None
    ladders = dict(stream.ladders)
    for workload in (workload for workload in workloads if needs_rung(workload, settings)):
        sample = stream.bucket_sets[workload.key].history
        if workload.key in ladders:
            ladders[workload.key] = ladders[workload.key].climbed(workload, launches, sample, settings.refit)
        else:
            gauge = Gauge.of(workload, stream.layout, stream.ranges[workload.key], settings)
            ladders[workload.key] = Ladder.start(
                workload, gauge, launches, sample, earlier and earlier.ladders.get(workload.key)
            )
    return dataclasses.replace(stream, ladders=ladders) if ladders else stream


def _refit(
    workloads: Sequence[Workload], stream: Stream | None, settings: Settings, loads: np.ndarray
) -> tuple[LayoutPlan, Stream]:
    old = {} if stream is None else stream.bucket_sets
    share = sum(float(workload.true_cost.sum()) for workload in workloads) / settings.devices
    bucket_sets = {}
    for workload in workloads:
        previous = old.get(workload.key)
        bucket_sets[workload.key] = fit_bucket_set(
            workload, previous if previous and previous.serves(workload) else None, share, settings
        )
    room = _MOST_IDLE_CELLS
    for key, bucket_set in old.items():
        if key not in bucket_sets and (room := room - len(bucket_set.cells)) >= 0:
            bucket_sets[key] = bucket_set
    fresh = Stream(bucket_sets)
    launches, report, bucket_sets = _place(workloads, _choose(workloads, fresh) or [], fresh, settings, loads)
    layout = _size_layout(fresh.cells, launches, stream and stream.layout, settings)
    after = _climbed(Stream(bucket_sets, layout), workloads, launches, settings, stream)
    return LayoutPlan(after.latest, fresh.traces, fresh.costs, launches, report), after


def arrange_together(lots: Sequence[Sequence[Workload]], settings: Settings) -> list[LayoutPlan]:
    """A schedule per lot, balanced as one. Lot by lot, the first would not know what the later ones bring."""
    workloads = [workload for lot in lots for workload in lot]
    share = sum(float(workload.true_cost.sum()) for workload in workloads) / settings.devices
    stream = Stream({workload.key: fit_bucket_set(workload, None, share, settings) for workload in workloads})
    chosen, loads = _choose(workloads, stream) or [], np.zeros(settings.devices)
    (whole,), report, bucket_sets = _place(workloads, chosen, stream, settings._replace(max_bytes=None), loads)
    schedules, stop = [], 0
    for lot in filter(None, lots):
        start, stop = stop, stop + sum(len(stream.bucket_sets[workload.key].cells) for workload in lot)
        cells = stream.cells[start:stop]
        kept = (start <= whole.cell) & (whole.cell < stop)
        placement = Placement(whole.counts[:, start:stop], whole.index[kept], whole.lengths[kept])
        launches = _cut(placement, cells, settings)
        alone = Stream({one.key: bucket_sets[one.key] for one in lot}, _size_layout(cells, launches, None, settings))
        layout, own = _climbed(alone, lot, launches, settings).latest, slice(start, stop)
        schedules.append(LayoutPlan(layout, stream.traces[own], stream.costs[own], launches, report.among(start, stop)))
    return schedules


def _still_good(workloads: Sequence[Workload], stream: Stream, settings: Settings) -> Stream | None:
    bucket_sets = dict(stream.bucket_sets)
    for workload in workloads:
        bucket_set = bucket_sets.get(workload.key)
        if bucket_set is None or not bucket_set.serves(workload):
            return None
        if (reviewed := bucket_set.review(settings)) is None:
            return None
        bucket_sets[workload.key] = reviewed
    return Stream(bucket_sets)


def _choose(workloads: Sequence[Workload], stream: Stream) -> list[np.ndarray] | None:
    """By workload, each item's bucket; `None` if one has none."""
    chosen = [_choose_for(workload, stream.bucket_sets[workload.key].buckets) for workload in workloads]
    return None if any(own.min() < 0 for own in chosen) else chosen


def _choose_for(workload: Workload, buckets: np.ndarray) -> np.ndarray:
    """With just one entry if a crowd's smallest and largest lengths agree, and so all between them."""
    if len(workload.index) >= CROWD:
        ends = choose(np.stack([workload.lengths.min(axis=0), workload.top]), buckets)
        if ends[0] == ends[1]:
            return ends[:1]
    return choose(workload.lengths, buckets)


def _place(
    workloads: Sequence[Workload], chosen: Sequence[np.ndarray], stream: Stream, settings: Settings, loads: np.ndarray
) -> tuple[list[Placement], PartialPlan, dict[Hashable, BucketSet]]:
    bucket_sets, cells = dict(stream.bucket_sets), stream.cells
    first = {key: own.start for key, own in stream.ranges.items()}
    count = sum(len(workload.index) for workload in workloads)
    for workload, own in zip(workloads, chosen, strict=True):
        bucket_sets[workload.key] = bucket_sets[workload.key].record(workload, own)
    if count >= CROWD and settings.dense and not settings.shares and all((own == own[0]).all() for own in chosen):
        homes = [first[workload.key] + int(own[0]) for workload, own in zip(workloads, chosen)]
        if placed := place_in_order(workloads, homes, cells, stream.costs, loads):
            return _cut(placed[0], cells, settings), placed[1], bucket_sets

    index, cell, cost = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count)
    lengths = np.ones((max((len(c.bucket) for c in cells), default=0), count), np.int64).T
    packed, start = np.zeros(count), 0
    lined = np.zeros(count)  # The work of those that run as a straight line.
    for workload, own in zip(workloads, chosen, strict=True):
        rows, start = slice(start, start + len(workload.index)), start + len(workload.index)
        index[rows], cell[rows], cost[rows] = workload.index, first[workload.key] + own, workload.true_cost
        lengths[rows, : workload.signature.symbols] = workload.lengths
        if workload.packed_cost is not None:
            packed[rows] = workload.packed_cost
        if needs_rung(workload, settings) and not may_be_images(workload):
            own_tiles = workload.packed_cost is not None or settings.dense
            lined[rows] = packed[rows] + (cost[rows] if own_tiles else stream.costs[cell[rows]]) + 1

    tiles, costs, device = np.array([c.tile for c in cells], np.int64), stream.costs, np.empty(count, np.int64)
    for team, devices in _teams(_sorting(cell), index, settings):
        if lined.any() and len(devices) > 1:
            device[team] = devices[deal_mixed(cell[team], lined[team], tiles, costs, loads[devices])]
        elif len(team):
            device[team] = devices[deal(cell[team], packed[team], tiles, costs, loads[devices], settings.kept)]

    places = device * len(cells) + cell
    counts = np.bincount(places, minlength=settings.devices * len(cells)).reshape(settings.devices, len(cells))
    order = _sorting(places)
    report = PartialPlan(
        index=index,
        device=device,
        cell=cell,
        cost=cost,
        cells=cells,
        work=-(-counts // tiles) * tiles * costs,
        packed=packed if packed.any() else None,
    )
    return _cut(Placement(counts, index[order], lengths.take(order, 0)), cells, settings), report, bucket_sets


def _sorting(keys: np.ndarray) -> np.ndarray:
    """A stable order. On 16 bits NumPy takes linear time."""
    if (keys[:-1] <= keys[1:]).all():
        return np.arange(len(keys))
    return np.argsort(keys.astype(np.uint16) if keys.max(initial=0) < 2**16 else keys, kind="stable")


def _teams(rows: np.ndarray, index: np.ndarray, settings: Settings) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows of each process's items, in their order, with the devices that may run them."""
    if not settings.shares:
        return [(rows, np.arange(settings.devices))]
    ends, owners = np.cumsum(settings.shares), np.array(settings.owners)
    process = np.searchsorted(ends, index[rows], "right")
    parts = np.split(rows[np.argsort(process, kind="stable")], np.bincount(process, minlength=len(ends)).cumsum()[:-1])
    return [(part, np.flatnonzero(owners == rank)) for rank, part in enumerate(parts)]


def _cut(whole: Placement, cells: Sequence[Cell], settings: Settings) -> list[Placement]:
    """Split each device's items, in order, into launches of at most `max_bytes`, or of a single item."""
    nbytes, max_bytes = np.array([cell.record.nbytes for cell in cells], np.int64), settings.max_bytes
    if max_bytes is None or (whole.counts @ nbytes).max(initial=0) <= max_bytes:
        return [whole]
    if settings.dense and sum(n * np.dtype(name).itemsize for name, n in whole.reach(cells, True).items()) <= max_bytes:
        return [whole]
    nbytes = nbytes[whole.cell]
    if settings.dense:
        nbytes = sum((n * np.dtype(name).itemsize for name, n in whole.elements(cells).items()), 0 * nbytes)
    launch = np.zeros(len(whole.index), np.int64)
    for device in range(len(whole.counts)):
        (rows,) = np.nonzero(whole.device == device)
        limit = max_bytes
        if settings.backend.straight and len(rows):  # Launches share a rung, so they get alike shares of all sizes.
            rows = rows[scattered_order(len(rows))]
            total = nbytes[rows].sum()
            limit = min(max_bytes, total / max(1, -(-total // max_bytes)) + nbytes[rows].max())
        ends = np.cumsum(nbytes[rows])
        start = number = 0
        while start < len(rows):
            stop = max(start + 1, np.searchsorted(ends, (ends[start - 1] if start else 0) + limit, "right"))
            launch[rows[start:stop]] = number
            start, number = stop, number + 1
    launches = []
    for number in range(launch.max(initial=0) + 1):
        kept = launch == number
        counts = np.bincount(whole.device[kept] * len(cells) + whole.cell[kept], minlength=whole.counts.size)
        counts = counts.reshape(whole.counts.shape)
        launches.append(Placement(counts, whole.index[kept], whole.lengths[kept]))
    return launches


def _holds(layout: Layout, launches: Sequence[Placement]) -> bool:
    tiles, room = np.array([cell.tile for cell in layout.cells], np.int64), dict(layout.slabs)
    return all(
        len(launch.index) <= layout.capacity
        and extent(launch.counts, tiles, np.ones_like(tiles)) <= layout.slots
        and all(n <= room[name] for name, n in launch.reach(layout.cells, layout.dense).items())
        for launch in launches
    )


def _size_layout(
    cells: tuple[Cell, ...], launches: Sequence[Placement], previous: Layout | None, settings: Settings
) -> Layout:
    """Capacities for these launches. With `spare` they leave geometric headroom, and keep the `previous` room."""
    tiles = np.array([cell.tile for cell in cells], np.int64)
    count = max(len(launch.index) for launch in launches)
    slots = max(extent(launch.counts, tiles, np.ones_like(tiles)) for launch in launches)
    capacity = count
    if settings.spare:
        capacity = max(1 << (count + count // 4).bit_length(), previous.capacity if previous else 0)
    capacity = settings.capacity or capacity
    if settings.spare:
        # One outlier can fill a device, and leave all the other items to the rest.
        roomy = min(capacity, max(256, 2 * slots, 2 * capacity // settings.devices))
        if settings.dense:  # The program passes over all its slots, which for a crowd is much of its work.
            roomy = min(roomy, slots + slots // 4 + CROWD)
        slots = max(slots, roomy + int(tiles.max(initial=0)), previous.slots if previous else 0)
    fullness = settings.capacity / count if settings.capacity and count else 1
    slabs, reaches = [], [launch.reach(cells, settings.dense) for launch in launches]
    for name, sizes in record_sizes([cell.record for cell in cells]).items():
        need = max(reach[name] for reach in reaches)
        length = largest = int((sizes if settings.dense else tiles * sizes).max())
        if settings.spare:
            held = 0 if settings.dense else max(int((launch.counts @ sizes).sum()) for launch in launches)
            usual = max(need, held * fullness / settings.devices)
            length = int(min(2 * usual, 1.125 * usual + 2**22)) + largest
            if settings.max_bytes is not None:
                length = min(length, settings.max_bytes // np.dtype(name).itemsize + largest)
            length = min(max(length, dict(previous.slabs).get(name, 0) if previous else 0), INT32_MAX - 63)
        slabs.append((name, slab_length(name, max(need, length, largest))))
    slots = max(slots, int(tiles.max(initial=1)))
    return Layout(
        cells,
        settings.devices,
        tuple(slabs),
        slots=slots,
        capacity=capacity,
        owned=bool(settings.shares),
        dense=settings.dense,
    )
