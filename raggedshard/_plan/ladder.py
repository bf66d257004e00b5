"""On an accelerator a program's room is paid for in every call. So successive calls keep a ladder of rungs.

A call takes the cheapest rung that holds it. One is added above when none does, and below when it would have paid for
its compile. All this follows from counts, so runs and processes agree.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from raggedshard._core.rungs import PackLayout, reach_of
from raggedshard._plan.bucketing import Usage
from raggedshard._plan.layout import Placement
from raggedshard._plan.room import Gauge
from raggedshard._plan.settings import Settings
from raggedshard._plan.workload import Workload

# For each time that calls have outgrown their ladder: the room for chance, in standard deviations, and for a trend.
_STEPS = ((1, 1), (2.5, 1), (3.5, 1), (3.5, 1.125), (3.5, 1.25), (3.5, 1.5), (3.5, 2))
_FIRST_FOR_TREND = 4
_SOON = 2  # Calls.
_FORESEEN_SIGMAS = 2.5
_LOWER_SIGMAS = 0.5
_MOST_RUNGS = 8
_RECENT = 32  # Calls, by which a lower rung is judged.
_FEWEST_CALLS = 4
_LEAST_SAVING = 0.04
_UNCOUNTED_CALLS = 100  # They take as long as a compile, where the function is unknown.


def needs_rung(workload: Workload, settings: Settings) -> bool:
    """Whether the items may run as a straight line."""
    is_staged = workload.trace is None or bool(workload.trace.all_staged)
    return settings.backend.straight and workload.signature.symbols > 0 and is_staged


def may_be_images(workload: Workload) -> bool:
    """Their function is unknown but likely to run padded, so that a new rung would be compiled for nothing."""
    ragged = ({dim for dim in leaf.dims if not isinstance(dim, int)} for leaf in workload.signature.leaves)
    return workload.trace is None and any(len(dims) > 1 for dims in ragged)


class Ladder(NamedTuple):
    """For one workload in one layout."""

    gauge: Gauge
    rungs: dict[PackLayout, float]  # With their prices, cheapest first.
    current: PackLayout  # That of the latest call.
    outgrown: int = 0
    calm: int = 0  # The calls since it last was.
    most: int = 0  # The items of its largest call.
    recent: tuple[tuple[PackLayout, float], ...] = ()  # Each call's need, and the price that it paid.
    spent: float = 0  # Since a lower rung was last added,
    unreviewed: float = 0  # and since one was last considered.

    @classmethod
    def start(
        cls,
        workload: Workload,
        gauge: Gauge,
        launches: Sequence[Placement],
        sample: np.ndarray,
        earlier: "Ladder | None",
    ) -> Self:
        """The workload may have had an `earlier` one, in a layout that it has left."""
        rung = gauge.need(launches)
        has_grown = earlier is not None and rung.rows[0][1] > max(old.rows[0][1] for old in earlier.rungs)
        step = 0 if earlier is None else earlier.next_step(workload) - (not has_grown)
        if gauge.settings.spare:  # This rung is the only one, and so is a step less roomy.
            rung = _above(workload, gauge, launches, sample, max(0, step - 1))
            rung = gauge.spilling(rung) if may_be_images(workload) else rung
        return cls(gauge, {rung: gauge.price(rung)}, rung, step, most=len(workload.index))

    @classmethod
    def foreseen(cls, workload: Workload, gauge: Gauge, items: float, share: float) -> Self:
        """One rung for a whole data set, of which a device has that many `items`. A rare batch spills."""
        rung = gauge.with_room(gauge.expected(workload.lengths, items), workload.lengths, _FORESEEN_SIGMAS, 1, share)
        rung = gauge.spilling(rung)
        return cls(gauge, {rung: gauge.price(rung)}, rung)

    def climbed(self, workload: Workload, launches: Sequence[Placement], usage: Usage, refit: bool) -> Self:
        """After one more call, whose rung is then the `current` one."""
        if self.current.spills:
            return self
        need = self.gauge.need(launches)
        ladder = self
        rung = self._cheapest(need)
        if rung is None:
            step = self.next_step(workload)
            higher = _above(workload, self.gauge, launches, usage.sample, step).joined([*self.rungs][-1])
            ladder = self._with(higher)._replace(outgrown=step, calm=0)
        elif len(self.recent) >= _FEWEST_CALLS and self.unreviewed > self._compile_price:
            ladder = self._replace(unreviewed=0)
            if refit and (lower := self._worth_adding(usage)):
                ladder = ladder._with(lower)._replace(spent=0, recent=())
        if ladder is not self:
            rung = ladder._cheapest(need)
        assert rung is not None
        price = ladder.rungs[rung]
        return ladder._replace(
            current=rung,
            calm=ladder.calm + 1,
            most=max(ladder.most, len(workload.index)),
            recent=(*ladder.recent, (need, price))[-_RECENT:],
            spent=ladder.spent + price,
            unreviewed=ladder.unreviewed + price,
        )

    def _cheapest(self, need: PackLayout) -> PackLayout | None:
        return next((rung for rung in self.rungs if rung.holds(need)), None)

    def next_step(self, workload: Workload) -> int:
        """Which of `_STEPS` to take if it is outgrown now. More items, or a second time so soon, speak for a trend."""
        step = max(1, min(self.outgrown, len(_STEPS)) - 1) if self.calm >= _RECENT else self.outgrown + 1
        has_more = len(workload.index) > self.most and not self.gauge.settings.budget
        is_soon = self.outgrown > 0 and self.calm <= _SOON
        return max(step, _FIRST_FOR_TREND) if has_more or is_soon else step

    def _with(self, rung: PackLayout) -> Self:
        """Past the most, the cheapest of the others makes way."""
        rungs = sorted((self.rungs | {rung: self.gauge.price(rung)}).items(), key=lambda pair: pair[1])
        if len(rungs) > _MOST_RUNGS:
            del rungs[next(place for place, (old, _) in enumerate(rungs) if old != rung)]
        return self._replace(rungs=dict(rungs))

    @property
    def _compile_price(self) -> float:
        gauge = self.gauge
        if gauge.workload.cost.compile_price is not None:
            return gauge.settings.backend.compile_price(gauge.workload.whole_work.operations)
        rows = np.mean([need.rows[0][1] for need, _ in self.recent])
        return float(_UNCOUNTED_CALLS * gauge.item_work * rows / gauge.usual[0])

    def _worth_adding(self, usage: Usage) -> PackLayout | None:
        """A rung for the smallest of the recent calls, if it would have saved a compile by now."""
        needs = sorted((need for need, _ in self.recent), key=self.gauge.price)
        sample = usage.sample
        savings = {}
        for share in (0.25, 0.5, 0.75, 1):
            covered = functools.reduce(PackLayout.joined, needs[: math.ceil(share * len(needs))])
            alike = sample[reach_of(sample, covered.weights) <= covered.reaches[0]]
            rung = self.gauge.with_room(covered, alike if len(alike) else sample, _LOWER_SIGMAS, 1, 1)
            price = self.gauge.price(rung)
            savings[rung] = sum(max(0, paid - price) for need, paid in self.recent if rung.holds(need))
        best = max(savings, key=savings.__getitem__)
        saving = savings[best] / sum(paid for _, paid in self.recent)
        return best if saving >= _LEAST_SAVING and saving * self.spent > self._compile_price else None


def _above(
    workload: Workload, gauge: Gauge, launches: Sequence[Placement], sample: np.ndarray, outgrown: int
) -> PackLayout:
    """A rung for this call, were it as full as the user has said that one may be."""
    settings = gauge.settings
    count = sum(len(launch.index) for launch in launches)
    share = len(workload.index) / count
    sigmas, trend = _STEPS[min(outgrown, len(_STEPS) - 1)]
    growth = trend
    if settings.budget:
        growth *= max(1, settings.budget * share / max(float(workload.true_cost.sum()), 1e-9))
    elif settings.capacity:
        growth *= settings.capacity / count
    return gauge.with_room(gauge.need(launches), sample, sigmas, growth, share, workload.lengths, lengthening=trend)
