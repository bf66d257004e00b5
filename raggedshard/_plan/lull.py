"""Notice a layout that has become far too large for its stream, and say when a smaller one is worth a compile."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._plan.bucketing import BucketSet, Settings, remember
from raggedshard._plan.buckets import Buckets
from raggedshard._plan.costs import element_count
from raggedshard._plan.layout import Layout
from raggedshard._plan.workload import Workload

_EMPTY = 1 / 16  # The share of a layout below which a call leaves it nearly empty.
_SAMPLE = 2**14
_FEWEST_CALLS = 4
_SMALL_BYTES = 2**20
_UNCOUNTED_BYTES = 2**30  # Those that cost as much as a compile, where the function is not known.


def _elements(workload: Workload) -> float:
    """Of many items, by a sample."""
    sample = workload.lengths[:: 1 + len(workload.lengths) // _SAMPLE]
    return element_count(workload.signature, sample).sum() * len(workload.lengths) / len(sample)


class Lull(NamedTuple):
    """The latest calls, all of which left the layout nearly empty."""

    calls: int
    idle_bytes: float
    lengths: dict[Hashable, np.ndarray]  # By workload.

    def after(self, workloads: Sequence[Workload], layout: Layout, settings: Settings) -> "Lull":
        count = sum(len(workload.index) for workload in workloads)
        if not (settings.refit and count and layout.nbytes > _SMALL_BYTES):
            return NO_LULL
        used = sum(_elements(workload) for workload in workloads) / settings.devices
        if used * (settings.capacity or count) / count > _EMPTY * sum(length for _, length in layout.slabs):
            return NO_LULL
        lengths = {d.key: remember(self.lengths.get(d.key, d.lengths[:0]), d.lengths) for d in workloads}
        return Lull(self.calls + 1, self.idle_bytes + layout.nbytes, self.lengths | lengths)

    def is_costly(self, bucket_sets: dict[Hashable, BucketSet], settings: Settings) -> bool:
        """Whether the idle room has cost as much as a compile would."""
        if self.calls < _FEWEST_CALLS:
            return False
        counted = [own.price for own in bucket_sets.values() if own.workload.cost.compile_price is not None]
        return self.idle_bytes > (sum(counted) / settings.backend.byte_work or _UNCOUNTED_BYTES)

    def recalled(self, bucket_sets: dict[Hashable, BucketSet], settings: Settings) -> dict[Hashable, BucketSet]:
        """The bucket sets, with all before the lull forgotten."""
        if isinstance(settings.buckets, Buckets):  # They follow from no history.
            return {}
        return {
            key: dataclasses.replace(bucket_sets[key], history=lengths, spent=0.0, wasted=0.0)
            for key, lengths in self.lengths.items()
        }


NO_LULL = Lull(0, 0.0, {})
