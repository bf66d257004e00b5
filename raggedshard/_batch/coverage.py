"""Which sizes the traces of each layout serve, so that `jit` can trace again for a batch with others.

A trace that relies on a guard records a *coverage*. When `jit` flattens a batch, the coverages that its items
violate become part of its static side. A program was traced under a set that lacks its own coverage, so a batch
that violates that coverage never finds the program.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Shape, all_hold
from raggedshard._jax import compat
from raggedshard._plan.layout import Layout, Placement

Checks = Sequence[tuple[int, Any]]  # A cell, and a condition that must hold of its items.
Witness = tuple[int, Shape]  # An item's cell and lengths.

_MOST_LAYOUTS = 1024  # Those that are forgotten are left to the check at run time.
_MOST_COVERAGES = 64


class _Coverage(NamedTuple):
    number: int
    checks: frozenset[tuple[int, Any]]
    applies: dict[Any, np.ndarray]  # By condition, a flag per cell.
    witnesses: tuple[Witness, ...]  # An item of each outcome that is served.

    def serves(self, placement: Placement) -> bool:
        return all(
            all_hold([condition], placement.lengths[cells[placement.cell]]).all()
            for condition, cells in self.applies.items()
        )


class ForeseenPlacement:
    """All the items of a data set, each in the cell that it will come in.

    Its batches violate the coverages of other data all together or not at all, so that they share one program.
    """

    def __init__(self, layout: Layout, place: Callable[[], Placement]) -> None:
        self.layout, self._place = layout, place
        self.served: dict[int, bool] = {}  # By coverage. One that was traced for these items is left to each batch.

    @functools.cached_property
    def whole(self) -> Placement:
        return self._place()

    def is_served(self, coverage: _Coverage) -> bool:
        if coverage.number not in self.served:
            self.served[coverage.number] = coverage.serves(self.whole)
        return self.served[coverage.number]

    def violates(self, numbers: frozenset[int]) -> bool:
        """Whether the data set is known to violate each of these."""
        return not any(self.served.get(number, True) for number in numbers)


class _Record(NamedTuple):
    coverages: tuple[_Coverage, ...] = ()
    forgotten: frozenset[int] = frozenset()  # A number that every batch violates, in place of dropped coverages.


def key_of(layout: Layout, data_mesh: DataMesh) -> Hashable:
    """What a batch has in common with the results of mapping it."""
    return data_mesh, layout.slots, layout.capacity, tuple(cell.bucket for cell in layout.cells)


class _Coverages:
    """Only tracing changes it, which all processes do alike. Reading takes no lock."""

    def __init__(self) -> None:
        self.version = 0  # It changes whenever an answer may.
        self._records: dict[Hashable, _Record] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def record(
        self,
        key: Hashable,
        cells: int,
        checks: Checks,
        witnesses: Sequence[Witness],
        *,
        unserved: frozenset[int],
        foreseen: ForeseenPlacement | None,
    ) -> None:
        """For a trace of a batch that violates the coverages in `unserved`."""
        claimed, applies = frozenset(checks), {}
        for cell, condition in checks:
            applies.setdefault(condition, np.zeros(cells, bool))[cell] = True
        with self._lock:
            coverages, forgotten = self._records.get(key, _Record())
            if any(one.checks == claimed and one.number not in unserved for one in coverages):
                return
            if len(coverages) == _MOST_COVERAGES:
                coverages, forgotten = coverages[_MOST_COVERAGES // 2 :], frozenset([next(self._numbers)])
            number = next(self._numbers)
            if foreseen is not None:
                foreseen.served[number] = True
            self._records[key] = _Record((*coverages, _Coverage(number, claimed, applies, tuple(witnesses))), forgotten)
            if len(self._records) > _MOST_LAYOUTS:
                del self._records[next(iter(self._records))]
            self.version = number

    def violated(
        self, layout: Layout, data_mesh: DataMesh, placement: Placement, foreseen: ForeseenPlacement | None
    ) -> frozenset[int]:
        """The numbers of the coverages that do not serve these items, or their data set."""
        if not self._records or (record := self._records.get(key_of(layout, data_mesh))) is None:
            return frozenset()
        return record.forgotten.union(
            one.number
            for one in record.coverages
            if not ((foreseen is None or foreseen.is_served(one)) and one.serves(placement))
        )

    def witnesses(self, layout: Layout, data_mesh: DataMesh, numbers: frozenset[int]) -> list[Witness]:
        """Items that the newest of these coverages serves. It took over from those before it."""
        coverages = self._records.get(key_of(layout, data_mesh), _Record()).coverages
        return next((list(one.witnesses) for one in reversed(coverages) if one.number in numbers), [])

    def cache_clear(self) -> None:
        with self._lock:
            self._records.clear()
            self.version = next(self._numbers)


coverages = _Coverages()
compat.clear_with_jax(coverages)
