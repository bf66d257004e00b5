"""Planning proper: a pure function from workloads and the history of earlier calls to a schedule."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from raggedshard._core.errors import RaggedError
from raggedshard._core.sizes import INT32_MAX
from raggedshard._plan.bucketing import BucketSet, Usage, fit_bucket_set
from raggedshard._plan.buckets import Buckets
from raggedshard._plan.capacity import NO_IDLE_ROOM, IdleRoom, holds, launches_of, sized_layout
from raggedshard._plan.ladder import Ladder, needs_rung
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.recipe import Deal, Queue, Recipe
from raggedshard._plan.report import PartialPlan
from raggedshard._plan.room import Gauge
from raggedshard._plan.settings import Settings
from raggedshard._plan.traces import PlannedTrace
from raggedshard._plan.workload import Workload

_MOST_IDLE_CELLS = 48  # Buckets of kinds absent from a call that are still compiled, in case they return.


class History(NamedTuple):
    """What is remembered of successive calls on like data, which keep one layout for as long as they can."""

    recipe: Recipe
    layout: Layout  # Without rungs.
    usage: dict[Hashable, Usage]  # By workload,
    ladders: dict[Hashable, Ladder]  # as are these.
    idle_room: IdleRoom = NO_IDLE_ROOM

    @property
    def latest(self) -> Layout:
        """The layout of the latest call."""
        if not self.ladders:
            return self.layout
        return self.layout.with_rungs(tuple(ladder.current for ladder in self.ladders.values()))


class Schedule(NamedTuple):
    """The items of a call that run in one layout."""

    layout: Layout
    traces: tuple[PlannedTrace | None, ...]  # By cell.
    launches: list[Placement]
    account: Deal | PartialPlan  # Most calls' plans are never looked at, so a deal works out its own only if asked.

    @property
    def report(self) -> PartialPlan:
        return self.account.report if isinstance(self.account, Deal) else self.account


def arrange(
    workloads: Sequence[Workload], history: History | None, settings: Settings, loads: Sequence[float]
) -> tuple[Schedule, History]:
    """Plan a call, in the remembered layout if it will do. `loads` is what the devices already have to do.

    Any change of layout costs a compile, so a change for one reason refits everything.
    """
    if settings.capacity is not None:
        _check_capacity(settings.capacity, sum(len(workload.index) for workload in workloads))
    if history is None:
        return _refit(workloads, {}, {}, None, settings, loads)
    return _reuse(workloads, history, settings, loads) or _refit(
        workloads, history.recipe.bucket_sets, history.usage, history, settings, loads
    )


def _check_capacity(capacity: int, count: int) -> None:
    if capacity > INT32_MAX:
        raise RaggedError(f"capacity is {capacity:,}, but a batch holds at most {INT32_MAX:,}. Lower it.")
    if count > capacity:
        raise RaggedError(f"There are {count} items, but capacity is {capacity}. Raise capacity.")


def _reuse(
    workloads: Sequence[Workload], history: History, settings: Settings, loads: Sequence[float]
) -> tuple[Schedule, History] | None:
    """`None` if the layout does not hold the items, or its buckets have wasted more than a compile."""
    recipe = history.recipe
    queues = recipe.queues(workloads)
    if queues is None:
        return None
    usage = dict(history.usage)
    for workload, queue in zip(workloads, queues):
        bucket_set = recipe.bucket_sets[workload.key]
        reviewed = bucket_set.review(usage[workload.key], settings)
        if reviewed is None:
            return None
        usage[workload.key] = bucket_set.record(reviewed, workload, queue.members, settings)
    deal = recipe.deal(queues, settings, loads)
    launches = launches_of(deal.placement, recipe.cells, settings)
    if not all(holds(history.layout, launch) for launch in launches):
        return None
    idle_room = history.idle_room.after(workloads, history.layout, settings)
    if idle_room.is_costly(recipe.bucket_sets, settings):
        if smaller := _shrunk(workloads, history, idle_room, settings, loads):
            return smaller
        idle_room = NO_IDLE_ROOM
    after = History(recipe, history.layout, usage, history.ladders, idle_room)
    after = _climbed(after, workloads, launches, settings)
    return Schedule(after.latest, recipe.traces, launches, deal), after


def _shrunk(
    workloads: Sequence[Workload], history: History, idle_room: IdleRoom, settings: Settings, loads: Sequence[float]
) -> tuple[Schedule, History] | None:
    """A layout for the nearly empty calls alone, if it is much smaller."""
    recalled = {} if isinstance(settings.buckets, Buckets) else idle_room.usage  # Given ones follow from no history.
    bucket_sets = {key: history.recipe.bucket_sets[key] for key in recalled}
    schedule, after = _refit(workloads, bucket_sets, recalled, None, settings, loads)
    return (schedule, after) if 4 * schedule.layout.nbytes <= history.layout.nbytes else None


def _refit(
    workloads: Sequence[Workload],
    old_sets: dict[Hashable, BucketSet],
    old_usage: dict[Hashable, Usage],
    earlier: History | None,
    settings: Settings,
    loads: Sequence[float],
) -> tuple[Schedule, History]:
    """New buckets for the items and those seen before. The layout keeps the room of the `earlier` one."""
    share = _share(workloads, settings)
    bucket_sets: dict[Hashable, BucketSet] = {}
    usage: dict[Hashable, Usage] = {}
    for workload in workloads:
        previous = old_sets.get(workload.key)
        if previous is not None and previous.serves(workload):
            past = old_usage[workload.key]
        else:
            previous, past = None, Usage()
        bucket_sets[workload.key] = fit_bucket_set(workload, share, settings, previous, past)
        usage[workload.key] = Usage(past.samples)
    room = _MOST_IDLE_CELLS
    for key, bucket_set in old_sets.items():
        if key not in bucket_sets:
            room -= len(bucket_set.cells)
            if room >= 0:
                bucket_sets[key] = bucket_set
                usage[key] = old_usage[key]

    recipe = Recipe(bucket_sets)
    queues = _queues(recipe, workloads)
    for workload, queue in zip(workloads, queues):
        usage[workload.key] = bucket_sets[workload.key].record(usage[workload.key], workload, queue.members, settings)
    deal = recipe.deal(queues, settings, loads)
    launches = launches_of(deal.placement, recipe.cells, settings)
    layout = sized_layout(recipe.cells, launches, earlier.layout if earlier else None, settings)
    after = _climbed(History(recipe, layout, usage, {}), workloads, launches, settings, earlier)
    return Schedule(after.latest, recipe.traces, launches, deal), after


def arrange_together(lots: Sequence[Sequence[Workload]], settings: Settings) -> list[Schedule]:
    """A schedule per lot, balanced as one. Lot by lot, the first would not know what the later ones bring."""
    workloads = [workload for lot in lots for workload in lot]
    share = _share(workloads, settings)
    whole = Recipe({workload.key: fit_bucket_set(workload, share, settings) for workload in workloads})
    deal = whole.deal(_queues(whole, workloads), settings, [0.0] * settings.devices)
    schedules = []
    for lot in filter(None, lots):
        recipe = Recipe({workload.key: whole.bucket_sets[workload.key] for workload in lot})
        cells = range(whole.ranges[lot[0].key].start, whole.ranges[lot[-1].key].stop)
        launches = launches_of(deal.placement.in_cells(cells), recipe.cells, settings)
        usage = {workload.key: Usage().after(workload.lengths) for workload in lot}
        alone = History(recipe, sized_layout(recipe.cells, launches, None, settings), usage, {})
        layout = _climbed(alone, lot, launches, settings).latest
        schedules.append(Schedule(layout, recipe.traces, launches, deal.report.in_cells(cells)))
    return schedules


def _share(workloads: Sequence[Workload], settings: Settings) -> float:
    """One device's part of the work."""
    return sum(float(workload.true_cost.sum()) for workload in workloads) / settings.devices


def _queues(recipe: Recipe, workloads: Sequence[Workload]) -> list[Queue]:
    queues = recipe.queues(workloads)
    assert queues is not None, "Buckets hold the items that they were fitted to."
    return queues


def _climbed(
    history: History,
    workloads: Sequence[Workload],
    launches: Sequence[Placement],
    settings: Settings,
    earlier: History | None = None,
) -> History:
    """With a rung for each workload that needs one. If its layout is new, it follows an `earlier` history."""
    if not settings.backend.straight:
        return history
    ladders = dict(history.ladders)
    for workload in workloads:
        key = workload.key
        if key in ladders:
            ladders[key] = ladders[key].climbed(workload, launches, history.usage[key], settings.refit)
        elif needs_rung(workload, settings):
            gauge = Gauge.of(workload, history.layout, history.recipe.ranges[key], settings)
            before = earlier.ladders.get(key) if earlier else None
            ladders[key] = Ladder.start(workload, gauge, launches, history.usage[key].sample, before)
    return history._replace(ladders=ladders)
