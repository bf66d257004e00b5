"""From the sums that launches give to the reduced result."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from raggedshard._core.leaves import Structure
from raggedshard._jax import xla_bugs
from raggedshard._jax.types import Array
from raggedshard._sharded.keeping import keeping_shards
from raggedshard._trace.results import split_result

Terms: TypeAlias = tuple[Any, ...]  # What a call has reduced: a pytree of the user's for each term.
LaunchTotals: TypeAlias = tuple[Sequence[Array], Array]  # With the number of its items. Both may have a row per device.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Finished:
    """A reduced pytree, in a form that can leave `jit` whatever its leaves are."""

    arrays: Sequence[Array]
    structure: Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: object) -> "Finished":
        structure, arrays = split_result(tree)
        return cls(arrays, structure)

    def value(self) -> Terms:
        return self.structure.build(self.arrays)


def finish(structure: Structure, totals: Sequence[Array], count: Array) -> Finished:
    """`structure` is that of a tuple of terms, each with a `finish` method."""
    return Finished.of(tuple(part.finish(count) for part in structure.build(totals)))


def combine(structure: Structure, launches: Sequence[LaunchTotals]) -> Finished:
    """`finish`, for the totals and the counts of several launches."""
    return keeping_shards(_combined, _Launches(structure, launches))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Launches:
    structure: Structure = dataclasses.field(metadata={"static": True})
    totals: Sequence[LaunchTotals]


@xla_bugs.never_queued
@jax.jit
def _combined(launches: _Launches) -> Finished:
    totals, count = jax.tree.map(lambda *values: sum(values[1:], values[0]), *launches.totals)
    if count.ndim:
        totals, count = jax.tree.map(lambda rows: rows.sum(axis=0, dtype=rows.dtype), (totals, count))
    return finish(launches.structure, totals, count)
