"""Items that run apart. A program has room for its largest item, and that room costs time and memory in every call."""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.sizes import Shape
from raggedshard._plan.buckets import Buckets, dims_for
from raggedshard._plan.costs import element_count
from raggedshard._plan.fit import choose
from raggedshard._plan.schedule import History
from raggedshard._plan.settings import Settings
from raggedshard._plan.signature import Signature
from raggedshard._plan.workload import Workload

USUAL = "usual"
_LARGE = 2**18  # Elements, up to which no item is an outlier.
_TIMES_USUAL = 256  # The largest of ImageNet's photos has about a hundred times the pixels of a usual one.
_LONG = 2**13  # Packed rows, from which the buffers between stages outgrow their budget.
_SPAN = 16  # Outliers within this factor share a program.


def set_apart(
    workloads: Sequence[Workload], histories: Sequence[History], settings: Settings
) -> dict[Hashable, list[Workload]]:
    """The `USUAL` lot, whose past the `histories` have, and a lot for each class of outliers."""
    lots: dict[Hashable, list[Workload]] = {USUAL: []}
    for workload in workloads:
        classes = _classes(workload, histories, settings)
        if classes is None:
            lots[USUAL].append(workload)
            continue
        for number in np.unique(classes).tolist():
            lots.setdefault(f"outliers {number}" if number else USUAL, []).append(workload.take(classes == number))
    return lots


@functools.lru_cache(1024)
def _elements(signature: Signature, lengths: Shape) -> int:
    return sum(math.prod(sizes.evaluate(dim, lengths) for dim in leaf.dims) for leaf in signature.leaves)


def _classes(workload: Workload, histories: Sequence[History], settings: Settings) -> np.ndarray | None:
    """By item, 0 or its class of size. `None` if all are usual."""
    signature = workload.signature
    top = workload.top
    has_buffers = workload.stages is not None and not (settings.backend.straight or workload.has_free_room)
    long = has_buffers and max(top, default=0) >= _LONG
    if not long and _elements(signature, tuple(top)) <= _LARGE:
        return None
    lengths = workload.lengths
    buckets = settings.buckets
    elements = element_count(signature, lengths)
    seen = [elements]
    for history in histories:
        bucket_set = history.recipe.bucket_sets.get(workload.key)
        if bucket_set and bucket_set.serves(workload):
            seen.append(element_count(signature, history.usage[workload.key].sample))
    usual = np.median(np.concatenate(seen))
    apart = elements > max(_LARGE, _TIMES_USUAL * usual)
    if isinstance(buckets, Buckets) and len(given := dims_for(buckets, signature.ranks)):
        apart &= choose(lengths, signature.solve(given)) < 0
    if long:
        apart |= lengths.max(axis=1) >= _LONG
    return apart * (1 + np.log(np.maximum(elements, 1)) // np.log(_SPAN)).astype(int) if apart.any() else None
