"""What the planner asks of a function's traces. The engine's `TraceTable` answers."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from raggedshard._core.leaves import Leaf
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.tiling import Pace
from raggedshard._plan.signature import Signature
from raggedshard._trace.work import Work


class PlannedTrace(Protocol):
    @property
    def work(self) -> Work | None:
        """The part of an item's work that depends on its bucket."""

    @property
    def whole_work(self) -> Work | None: ...

    @property
    def pace(self) -> Pace: ...

    @property
    def results(self) -> Sequence[Leaf]: ...

    @property
    def staged(self) -> StagedTrace | None: ...

    @property
    def all_staged(self) -> Sequence[StagedTrace]:
        """Its own stages, or those of its phases."""
        ...

    @property
    def takes_dense(self) -> bool:
        """Whether its inputs need no padding."""
        ...


class Outcome(Protocol):
    """The trace that some items run, or else the reason why there is none."""

    @property
    def trace(self) -> PlannedTrace | None: ...

    @property
    def reason(self) -> str: ...


class Traces(Protocol):
    arguments: int  # How many of the function's are mapped.

    def outcomes(
        self, signature: Signature, lengths: np.ndarray, name: Callable[[int], str]
    ) -> Sequence[tuple[int, Outcome, np.ndarray | slice]]:
        """Each that some rows of `lengths` have, with its number and those rows."""
        ...

    def takes(self, signature: Signature, lengths: np.ndarray) -> bool: ...

    def at_shape(self, signature: Signature, lengths: Sequence[int], name: Callable[[], str]) -> PlannedTrace: ...
