"""Items that run apart. A program has room for its largest item, and that room costs time and memory in every call."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from raggedshard._core import sizes
from raggedshard._plan.bucketing import Settings
from raggedshard._plan.buckets import Buckets, dims_for
from raggedshard._plan.costs import element_count
from raggedshard._plan.fit import choose
from raggedshard._plan.schedule import Stream
from raggedshard._plan.workload import Workload

USUAL = "usual"
_LARGE = 2**18  # Elements, up to which no item is an outlier.
_TIMES_USUAL = 256  # The largest of ImageNet's photos has about a hundred times the pixels of a usual one.
_LONG = 2**13  # Packed rows, from which the buffers between stages outgrow their budget.
_SPAN = 16  # Outliers within this factor share a program.


def set_apart(
    workloads: Sequence[Workload], streams: Sequence[Stream], settings: Settings
) -> dict[Hashable, list[Workload]]:
    """The `USUAL` lot, whose past the `streams` have, and a lot for each class of outliers."""
    lots: dict[Hashable, list[Workload]] = {USUAL: []}
    for workload in workloads:
        if (classes := _classes(workload, streams, settings)) is None:
            lots[USUAL].append(workload)
            continue
        for number in np.unique(classes).tolist():
            lots.setdefault(f"outliers {number}" if number else USUAL, []).append(workload.take(classes == number))
    return lots


def _classes(workload: Workload, streams: Sequence[Stream], settings: Settings) -> np.ndarray | None:
    """By item, 0 or its class of size. `None` if all are usual."""
    signature, lengths, top = workload.signature, workload.lengths, workload.top.tolist()
    buckets = settings.buckets
    has_buffers = workload.packed_cost is not None and not (settings.backend.straight or workload.has_free_room)
    long = has_buffers and max(top) >= _LONG
    if not long and sum(math.prod(sizes.evaluate(d, top) for d in leaf.dims) for leaf in signature.leaves) <= _LARGE:
        return None
    known = [own for stream in streams if (own := stream.bucket_sets.get(workload.key)) and own.serves(workload)]
    elements = element_count(signature, lengths)
    usual = np.median(np.concatenate([elements, *(element_count(signature, own.history) for own in known)]))
    apart = elements > max(_LARGE, _TIMES_USUAL * usual)
    if isinstance(buckets, Buckets) and len(given := dims_for(buckets, signature.ranks)):
        apart &= choose(lengths, signature.solve(given)) < 0
    if long:
        apart |= lengths.max(axis=1) >= _LONG
    return apart * (1 + np.log(np.maximum(elements, 1)) // np.log(_SPAN)).astype(int) if apart.any() else None
