"""The array leaves of a call's items, kept in columns so that nothing is built for each item."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from raggedshard._batch.joined import Joined
from raggedshard._jax import compat
from raggedshard._jax.types import Array

_FEW = 32  # Items, which are sooner picked one by one.


class Column(NamedTuple):
    """One leaf of some items."""

    values: Sequence[Array]  # Python's numbers count as arrays.
    ready: bool  # Whether all are NumPy arrays that need no conversion.


class Arrays(NamedTuple):
    tables: list[list[Column]]  # For each set of like items, a column per leaf.
    size: int
    places: np.ndarray | None = None  # If there are several tables: by item, its table and its row there.
    first: int = 0  # The position of the first item, after those of other processes.

    @classmethod
    def of_tables(cls, tables: Sequence[tuple[np.ndarray, list[Column]]], size: int) -> Self:
        """Each table comes with the positions of its items."""
        if len(tables) == 1:
            return cls([tables[0][1]], size)
        places = np.empty((size, 2), np.int64)
        for number, (index, _) in enumerate(tables):
            places[index, 0] = number
            places[index, 1] = np.arange(len(index))
        return cls([columns for _, columns in tables], size, places)

    def on_host(self) -> Self:
        return self._replace(tables=[list(map(_on_host, columns)) for columns in self.tables])

    def take(self, index: np.ndarray) -> list[Column]:
        """The leaves of a run of items, which are of one kind."""
        rows = index - self.first if self.first else index
        if self.places is None:
            return _picked(self.tables[0], rows)
        tables, rows = self.places[rows].T
        if (tables == tables[0]).all():
            return _picked(self.tables[tables[0]], rows)
        leaves = [
            [values[row] for values, _ in self.tables[table]] for table, row in zip(tables.tolist(), rows.tolist())
        ]
        return [Column(values, False) for values in zip(*leaves)]

    def end_to_end(self, index: np.ndarray, leaf: int, elements: int) -> np.ndarray | None:
        """That leaf's `elements` in a run of items, if they already lie so. Empty items may lie between."""
        column = self.tables[0][leaf].values if self.places is None else None
        if not isinstance(column, Joined):
            return None
        start = column.offsets.item(index.item(0) - self.first)
        stop = column.offsets.item(index.item(-1) - self.first + 1)
        return np.ravel(column.rows[start:stop]) if (stop - start) * column.width == elements else None

    def of(self, index: int) -> list[Array]:
        row = index - self.first
        table, row = (0, row) if self.places is None else self.places[row].tolist()
        return [values[row] for values, _ in self.tables[table]]


def _on_host(column: Column) -> Column:
    values = column.values
    if column.ready or not isinstance(values, Joined) or isinstance(values.rows, compat.Tracer):
        return column
    return Column(values.on_host(), True)


def as_slice(rows: np.ndarray) -> slice | None:
    """For rows that rise, as those of a placement's run do. `None` unless they are consecutive."""
    first = rows.item(0)
    stop = rows.item(-1) + 1
    return slice(first, stop) if stop - first == len(rows) else None


def _picked(columns: Sequence[Column], rows: np.ndarray) -> list[Column]:
    if len(rows) <= _FEW:
        wanted = rows.tolist()
        return [Column([values[row] for row in wanted], ready) for values, ready in columns]
    span = as_slice(rows)
    if span is not None:
        return [Column(values[span], ready) for values, ready in columns]
    return [
        Column(values.take(rows) if isinstance(values, Joined) else operator.itemgetter(*rows.tolist())(values), ready)
        for values, ready in columns
    ]
