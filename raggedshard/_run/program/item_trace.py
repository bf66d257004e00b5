"""A user's function, traced for the items of one signature."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from raggedshard._core.leaves import Leaf, Structure
from raggedshard._core.sizes import Condition, Size
from raggedshard._lower.across.collectives import Collective
from raggedshard._lower.across.phases import PhasedTrace
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.tiling import Pace
from raggedshard._run.program.cuts import Cut
from raggedshard._trace.work import Work

_Form: TypeAlias = tuple[Structure, list[tuple[tuple[Size, ...], np.dtype]]]  # With each array's dims and dtype.


@dataclasses.dataclass(frozen=True, eq=False)
class ItemTrace:
    """The trace takes the shared arrays, an item's index, its lengths and its leaves.

    It gives the terms' arrays, then the per-item ones, then a true length for each of the `cuts`.
    """

    code: Any  # A `PaddedTrace`, or with collectives a `PhasedTrace`.
    terms: Structure
    summed: tuple[Leaf, ...]
    structure: Structure
    results: tuple[Leaf, ...]
    cuts: tuple[Cut, ...] = ()
    staged: StagedTrace | None = None  # Unless the whole function runs padded.
    common: Hashable = None  # How it computes the results that all items share.
    notes: tuple[str, ...] = ()  # For the plan: what was not packed or fused, and why.

    @property
    def phased(self) -> bool:
        return isinstance(self.code, PhasedTrace)

    @property
    def gathers(self) -> bool:
        """Whether it depends on the number of items."""
        return self.code.trace.origin.count is not None

    @property
    def collectives(self) -> list[Collective]:
        return self.code.collectives if self.phased else []

    @functools.cached_property
    def across_form(self) -> Hashable:
        """What the traces of one call must have in common, for their items to meet."""
        return tuple(one.form for one in self.collectives), self.phased, self.common

    @functools.cached_property
    def terms_form(self) -> _Form:
        return self.terms, [(leaf.dims, leaf.dtype) for leaf in self.summed]

    @functools.cached_property
    def results_form(self) -> _Form:
        return self.structure, [(leaf.dims, leaf.dtype) for leaf in self.results]

    @property
    def work(self) -> Work:
        """The part of an item's work that depends on its bucket."""
        return self.code.trace.work if self.staged is None else self.staged.padded_work

    @property
    def whole_work(self) -> Work:
        return self.code.trace.work

    @property
    def all_staged(self) -> list[StagedTrace]:
        """Its own stages, or those of its phases."""
        found = [phase.staged for phase in self.code.phases] if self.phased else [self.staged]
        return [staged for staged in found if staged is not None]

    @property
    def pace(self) -> Pace:
        return self.code.pace

    def cost(self, lengths: np.ndarray) -> np.ndarray:
        """All the work of items with these lengths."""
        return self.code.trace.work(lengths)

    @property
    def takes_dense(self) -> bool:
        """Whether its inputs need no padding. Ragged results have some, and their slabs are sized by the inputs'."""
        return self.staged is not None and not any(leaf.ragged for leaf in self.results)


class AlternativeTraces(NamedTuple):
    """The traces of one cell. An item runs the first whose conditions it meets."""

    options: tuple[tuple[ItemTrace, tuple[Condition, ...]], ...]
    results: tuple[Leaf, ...]  # What each gives, under its conditions.
