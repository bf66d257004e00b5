"""What is to be planned."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._plan.balance import BLOCK, MANY
from raggedshard._plan.costs import Cost
from raggedshard._plan.signature import Signature
from raggedshard._plan.traces import PlannedTrace
from raggedshard._trace.work import Work


@dataclasses.dataclass(eq=False)
class Workload:
    """Items of one signature that run the same trace. `key` follows them from call to call."""

    key: Hashable
    signature: Signature
    index: np.ndarray
    lengths: np.ndarray
    cost: Cost  # With `stages`, only that of the part which is padded.
    trace: PlannedTrace | None = None
    stages: StagedTrace | None = None  # If its work on packed rows is counted apart.
    rivals: int = 1  # How many workloads share the allowance of buckets.
    given_cost: np.ndarray | None = None  # By item, what the user's `cost` said.

    @functools.cached_property
    def true_cost(self) -> np.ndarray:
        """By item, its `cost` with no padding."""
        return self._each(self.cost.of) if self.given_cost is None else self.given_cost

    @functools.cached_property
    def packed_cost(self) -> np.ndarray:
        """By item, its work on packed rows."""
        return self._each(self.stages.packed_work) if self.stages else np.zeros(len(self.index))

    def _each(self, work: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Where nothing is padded, work is about linear in the lengths. So very many items are weighed in blocks."""
        count = len(self.lengths)
        if count < MANY or self.item_stages:
            return work(self.lengths)
        starts = np.arange(0, count, BLOCK)
        members = np.diff(starts, append=count)
        means = np.add.reduceat(self.lengths, starts) / members[:, None]
        return work(means).astype(np.float32).repeat(members)

    @property
    def whole_work(self) -> Work:
        """That of its function, padded and packed parts together. It must have been counted."""
        assert self.trace is not None and self.trace.whole_work is not None
        return self.trace.whole_work

    @property
    def item_stages(self) -> int:
        """A function that is not cut into stages is one item stage."""
        return self.stages.item_stages if self.stages else 1

    @functools.cached_property
    def top(self) -> list[int]:
        """The largest of each length."""
        return np.maximum.reduce(self.lengths).tolist()

    @functools.cached_property
    def usual_packed(self) -> float:
        return float(self.packed_cost.mean()) if self.stages else 0.0

    @property
    def has_free_room(self) -> bool:
        """Whether all runs on packed pixels, for which a program's room costs nothing until it is used."""
        return self.stages is not None and self.stages.on_pixels and not self.item_stages

    def take(self, rows: np.ndarray | slice | Sequence[int]) -> "Workload":
        index = self.index[rows]
        lengths = self.lengths[rows]
        given = None if self.given_cost is None else self.given_cost[rows]
        return Workload(
            self.key, self.signature, index, lengths, self.cost, self.trace, self.stages, self.rivals, given
        )
