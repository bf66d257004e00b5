"""The rung that some items need, and one with room for the next items like them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.rungs import RANKS, PackLayout, reach_of
from raggedshard._core.sizes import INT32_MAX, Shape, Size, rounded_up
from raggedshard._plan.buckets import allowance
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.settings import Settings
from raggedshard._plan.spares import SHORT
from raggedshard._plan.workload import Workload

_RANK_SIGMAS = 3  # At least. Ranks are many, and any one can overflow. Their room is also cheaper than that of rows.
_ITEM_SIGMAS = 5  # That of a short item more is cheaper still.
_LONGER = 3  # Than any of a sample, an item may be, if the layout holds it.
_UNCOUNTED_PADDED = 1 / 8  # Of an unknown function's work, the share that is taken to run in tiles.
_FREE_ROWS = 256  # They take a tenth as long as launching the kernels of a mid-sized model.
_FREE_SHARE = 0.1  # Of the price of the launches, where the function is known,
_FREE_ELEMENTS = 2**18  # and no more than adds these to its largest array.
_FREE_GROWTH = (16, 4, 2, 1.5, 1.25, 1.125)


@dataclasses.dataclass(frozen=True, eq=False)
class Gauge:
    """How one workload's items, in some cells of a layout, are measured and priced."""

    workload: Workload
    layout: Layout
    cells: range
    sizes: tuple[Size, ...]  # Those whose sums a rung bounds.
    weights: Shape
    settings: Settings
    usual: np.ndarray  # Each size's mean.
    item_work: float  # On packed rows, for an item of those sizes.

    @classmethod
    def of(cls, workload: Workload, layout: Layout, cells: range, settings: Settings) -> Self:
        signature = workload.signature
        found = [sizes.symbol(index) for index in range(signature.symbols)]
        for leaf in signature.leaves:
            found.append(functools.reduce(sizes.mul, [dim for dim in leaf.dims if not isinstance(dim, int)], 1))
        if workload.trace is not None:
            found += [domain for staged in workload.trace.all_staged for domain in staged.domains]
        tracked = tuple(size for size in dict.fromkeys(found) if not isinstance(size, int))
        usual = np.maximum(_columns(tracked, workload.lengths).mean(axis=0), 1)
        means = usual[: signature.symbols]
        top = np.max([layout.cells[cell].bucket for cell in cells], axis=0)
        weights = np.minimum(np.round(means.max() / means), INT32_MAX // (top + 1)).clip(1).astype(int)
        work = workload.usual_packed or float(workload.true_cost.mean())
        return cls(workload.take([0]), layout, cells, tracked, tuple(weights.tolist()), settings, usual, work)

    @functools.cached_property
    def _top(self) -> np.ndarray:
        return np.max([self.layout.cells[cell].bucket for cell in self.cells], axis=0)

    @functools.cached_property
    def _top_reach(self) -> int:
        return int(reach_of(self._top[None], self.weights)[0])

    @functools.cached_property
    def _is_ranked(self) -> bool:
        """A dense layout runs only the trace that it was planned for, which may have no tiles."""
        trace = self.workload.trace
        return not (self.layout.dense and trace and trace.staged and not trace.staged.item_stages)

    def rung(self, items: int, rows: Sequence[float], reaches: Sequence[int]) -> PackLayout:
        given = self.settings.buckets
        totals = tuple((size, min(math.ceil(total), INT32_MAX)) for size, total in zip(self.sizes, rows, strict=True))
        buckets = allowance(given) if isinstance(given, int) else 0
        return PackLayout(self.cells, items, totals, self.weights, tuple(map(int, reaches)), buckets)

    def need(self, launches: Sequence[Placement]) -> PackLayout:
        """The least that holds each device's items in each launch."""
        needs = []
        for launch in launches:
            spans: dict[int, slice] = {}  # By device. Its items in consecutive cells are consecutive.
            for device, cell, run in launch.runs:
                if cell in self.cells:
                    spans[device] = slice(spans.get(device, run).start, run.stop)
            needs += [self._need_of(launch, span) for span in spans.values()]
        return functools.reduce(PackLayout.joined, needs) if needs else self.rung(0, [0] * len(self.sizes), [])

    def _need_of(self, launch: Placement, span: slice) -> PackLayout:
        lengths = launch.lengths[span]
        reach = reach_of(lengths, self.weights).astype(np.int32)  # They sort faster.
        reach.sort()
        reaches = reach[_from_the_end(len(reach))] if self._is_ranked else reach[-1:]
        rows = [launch.rows((size,), span) for size in self.sizes[: len(self.weights)]]  # The symbols come first.
        rows += [int(np.maximum(sizes.evaluate(size, lengths.T), 0).sum()) for size in self.sizes[len(rows) :]]
        return self.rung(len(lengths), rows, reaches.tolist())

    def expected(self, sample: np.ndarray, items: float) -> PackLayout:
        """The need of that many average items."""
        return self.rung(math.ceil(items), (items * _columns(self.sizes, sample).mean(axis=0)).tolist(), [1])

    def spilling(self, rung: PackLayout) -> PackLayout:
        """The same, but such that it takes whatever the layout holds."""
        return rung._replace(reaches=(self._top_reach, *rung.reaches[1:]), spills=True)

    def price(self, rung: PackLayout) -> float:
        """The work of running it, however few of its rows are used."""
        shares = [total / usual for (_, total), usual in zip(rung.rows, self.usual.tolist())]
        packed = self.item_work * sum(shares) / len(shares)
        firsts = [min(rank, rung.items) for rank in RANKS[: len(rung.reaches)].tolist()]
        counts = [stop - start for start, stop in itertools.pairwise([*firsts, rung.items])]
        buckets = np.minimum(np.maximum(np.array(rung.reaches)[:, None] // self.weights, 1), self._top)
        padded = self.workload.cost.of(buckets).dot(counts)
        return float(packed + (_UNCOUNTED_PADDED if self.workload.stages is None else 1) * padded)

    def with_room(
        self,
        need: PackLayout,
        sample: np.ndarray,
        sigmas: float,
        growth: float,
        share: float,
        call: np.ndarray | None = None,
        lengthening: float = 1,
    ) -> PackLayout:
        """For calls that are `growth` times as large, with items `lengthening` times as long, and `sigmas` of chance.

        The `sample` has lengths of the workload's items, which are that `share` of a call's. Given those of the `call`
        that has this need, its own luck is discounted.
        """
        spreads = self._spreads(sample, need.items, share)
        margins = 1 + np.array([_ITEM_SIGMAS, *[sigmas] * len(self.sizes)]) * spreads
        if call is not None and not self.settings.budget:
            usual, own = (np.maximum(_columns(self.sizes, lengths).mean(axis=0), 1) for lengths in (sample, call))
            margins[1:] = np.clip(margins[1:] * usual / own, 1 + spreads[1:] / 2, margins[1:] ** 2)
        # With a budget the rows never overflow, and so one rung can do for good.
        rank_sigmas = _ITEM_SIGMAS if self.settings.budget else max(_RANK_SIGMAS, 2 * sigmas)
        scaled = functools.partial(self._scaled, need, sample, margins, rank_sigmas, lengthening)
        fitted = scaled(growth)
        limit = self.price(fitted) + self._free_work
        whole = scaled(2**31)._replace(reaches=(self._top_reach,))
        roomier = itertools.chain([whole], (scaled(growth * factor) for factor in _FREE_GROWTH))
        return next((rung for rung in roomier if self.price(rung) <= limit), fitted)

    @functools.cached_property
    def _free_work(self) -> float:
        """What takes too little time to notice, beside that of launching the kernels."""
        if not self.workload.cost.step_price:
            return _FREE_ROWS * self.item_work / self.usual.max()
        lengths = self.usual[None, : len(self.weights)]
        whole = self.workload.whole_work
        (work,) = whole(lengths)
        (elements,) = whole.largest(lengths)
        return min(
            _FREE_SHARE * self.settings.backend.step_price(whole.operations), work * _FREE_ELEMENTS / max(1, elements)
        )

    def _spreads(self, sample: np.ndarray, items: int, share: float) -> np.ndarray:
        """By how much of itself a device's sum varies from call to call: for the items, and then for each size."""
        columns = np.column_stack([np.ones(len(sample)), _columns(self.sizes, sample)])
        columns /= np.maximum(columns.mean(axis=0), 1e-9)
        devices = self.settings.devices
        beside_cost = np.zeros(columns.shape[1])  # What is left to vary where the sum of the costs is fixed.
        if self.settings.budget or devices > 1:
            cost = self.workload.cost.of(sample) if self.workload.stages is None else self.workload.whole_work(sample)
            beside_cost = (columns - (cost / max(cost.mean(), 1e-9))[:, None]).var(axis=0)
        of_call = (beside_cost if self.settings.budget else columns.var(axis=0)) + 1 - share
        return np.sqrt((of_call / devices + beside_cost * (1 - 1 / devices)) / max(1, items))

    def _scaled(
        self,
        need: PackLayout,
        sample: np.ndarray,
        margins: np.ndarray,
        rank_sigmas: float,
        lengthening: float,
        growth: float,
    ) -> PackLayout:
        """It has room for a long item, and none for more than the layout can bring."""
        layout = self.layout
        margins = growth * margins
        items = max(need.items, min(math.ceil(need.items * margins[0]), layout.slots, layout.capacity))
        ceiling = min(self._top_reach, _LONGER * int(reach_of(sample, self.weights).max()))
        (longest,) = _columns(self.sizes, np.clip(ceiling // np.array([self.weights]), 1, self._top))
        long = np.sqrt(longest * _columns(self.sizes, sample).max(axis=0))
        rows = np.maximum([total for _, total in need.rows] * margins[1:], long)
        rows = np.minimum(rows, np.minimum(items * self._most_of_item, self._most_in_slabs))
        usual = min(items, need.items * growth)
        fitted = self.rung(items, rows.tolist(), self._reaches(sample, usual, items, ceiling, rank_sigmas))
        # Where lengths keep growing, as in a sorted data set, the sample lags behind them.
        longer = tuple(min(self._top_reach, math.ceil(reach * lengthening)) for reach in need.reaches)
        return fitted.joined(need._replace(reaches=longer))

    @functools.cached_property
    def _most_of_item(self) -> np.ndarray:
        return np.array([sizes.padded(size, tuple(self._top.tolist())) for size in self.sizes], np.float64)

    @functools.cached_property
    def _most_in_slabs(self) -> np.ndarray:
        """For each size, the sum at which a leaf that has it would fill its slab."""
        most = dict.fromkeys(self.sizes, math.inf)
        for leaf in (leaf.stored for leaf in self.workload.signature.leaves):
            ragged = [dim for dim in leaf.dims if not isinstance(dim, int)]
            width = math.prod(dim for dim in leaf.dims if isinstance(dim, int))
            for size in most.keys() & {*ragged, functools.reduce(sizes.mul, ragged, 1)}:
                most[size] = min(most[size], dict(self.layout.slabs)[leaf.dtype.name] / width if width else math.inf)
        return np.array(list(most.values()))

    def _reaches(self, sample: np.ndarray, usual: float, items: int, ceiling: int, sigmas: float) -> list[int]:
        """For each rank `r`, a reach that more than `r` of a device's `usual` number of items are unlikely to pass."""
        if not self._is_ranked:
            return [ceiling]
        ranks: np.ndarray = RANKS[RANKS < items]
        reach: np.ndarray = np.sort(reach_of(sample, self.weights))[::-1].astype(np.float64)
        # Wilson's bound on the share of such items. The sample too tells that share only roughly.
        passing: np.ndarray = np.minimum((ranks + 1) / usual, 1)
        spread = sigmas**2 * (1 / usual + 1 / len(sample))
        margin: np.ndarray = np.sqrt(spread * passing * (1 - passing) + spread**2 / 4)
        share: np.ndarray = (passing + spread / 2 - margin) / (1 + spread)
        logs: np.ndarray = np.interp(share * len(sample), np.arange(len(reach) + 1), np.log([ceiling, *reach]))
        # A lone long item is no reason to keep room for several.
        places: np.ndarray = np.ceil(ranks * min(1, (len(reach) - 1) / items))
        short = SHORT * self._top_reach / float(self._most_of_item.max())
        most: np.ndarray = np.maximum(_LONGER * reach[places.astype(np.int64)], short)
        likely: np.ndarray = np.ceil(np.minimum(np.exp(logs), most))
        found = rounded_up(likely.astype(np.int64), self.settings.backend.multiples)
        return [ceiling, *np.minimum(found[1:], ceiling).tolist()]


@functools.lru_cache(1024)
def _from_the_end(count: int) -> np.ndarray:
    """Where each of `RANKS` lies among so many items in rising order."""
    return count - 1 - RANKS[RANKS < count]


def _columns(tracked: Sequence[Size], lengths: np.ndarray) -> np.ndarray:
    return np.maximum(sizes.tabulate(tracked, lengths), 0)
