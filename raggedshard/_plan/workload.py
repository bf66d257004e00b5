"""What is to be planned."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np

from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.tiling import Loops
from raggedshard._plan.costs import Cost
from raggedshard._plan.signature import Signature
from raggedshard._plan.traces import PlannedTrace
from raggedshard._trace.attention import PLAIN_FORMS
from raggedshard._trace.work import Work

MANY = 2**15  # With so many items, weighing and dealing each would take longer than running it.
_BLOCK = 128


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
        return self.by_item(self.cost.of(self.block_lengths)) if self.given_cost is None else self.given_cost

    @functools.cached_property
    def packed_cost(self) -> np.ndarray:
        """By block, an item's work on packed rows."""
        return self.stages.packed_work(self.block_lengths) if self.stages else np.zeros(len(self.block_lengths))

    @property
    def block(self) -> int:
        """How many consecutive items are weighed as one. Where nothing is padded, work is about linear in lengths."""
        return 1 if len(self.index) < MANY or self.item_stages else _BLOCK

    @functools.cached_property
    def block_lengths(self) -> np.ndarray:
        """By block, the mean lengths."""
        if self.block == 1:
            return self.lengths
        starts = np.arange(0, len(self.index), _BLOCK)
        return np.add.reduceat(self.lengths, starts) / np.minimum(len(self.index) - starts, _BLOCK)[:, None]

    def by_item(self, by_block: np.ndarray) -> np.ndarray:
        return by_block if self.block == 1 else by_block.repeat(_BLOCK)[: len(self.index)]

    @property
    def whole_work(self) -> Work:
        """That of its function, padded and packed parts together. It must have been counted."""
        assert self.trace is not None and self.trace.whole_work is not None
        return self.trace.whole_work

    @property
    def item_stages(self) -> int:
        """A function that is not cut into stages is one item stage."""
        return self.stages.item_stages if self.stages else 1

    @property
    def attention_passes(self) -> int:
        """How many of attention, its gradient and its tangent the item stages hold."""
        stages = self.stages.padded_stages if self.stages else []
        return len({node.eqn.primitive for stage in stages for node in stage.nodes} & PLAIN_FORMS.keys())

    @property
    def loops(self) -> Loops | None:
        """Those that its items step through together."""
        if self.trace is None or not self.trace.pace.steps_together or (self.stages and not self.stages.loops):
            return None
        return self.trace.pace.loops

    def step_price(self, lengths: np.ndarray) -> float:
        """The work that could be done in the time that any tile of such items takes, however few it has."""
        backend = self.cost.backend
        return self.cost.step_price + (float(self.loops.toll(lengths, backend).mean()) if self.loops and backend else 0)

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
