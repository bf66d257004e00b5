"""Room for what the data has not shown yet: buckets above its largest items, and sizes near its rare ones."""

import numpy as np

from raggedshard._core import sizes
from raggedshard._plan.costs import element_count
from raggedshard._plan.layout import LONGEST_SLAB
from raggedshard._plan.signature import Signature
from raggedshard._plan.workload import Workload

SHORT = 512  # Rows, up to which room for an item is cheap.
_CROSSED = 8  # A shape that holds all items, and is this many times the largest, is like none of them.
_FREE = 2**22  # Elements by which any array may grow.
_HEADS = 8
_LONGEST_ATTENDED = 2**13  # Beyond it, the scores would hardly fit in memory.


def _made(lengths: np.ndarray, workload: Workload) -> np.ndarray:
    """The elements of the largest array that the function makes. Its buffers count as eight arrays of float32."""
    if workload.trace is None:
        return _attention_scores(lengths, workload.signature)
    work, staged = workload.trace.work, workload.trace.staged
    made = work.largest(lengths) if work else np.zeros(len(lengths))
    return np.maximum(made, staged.stored_bytes(lengths.T.astype(np.float64)) / 32) if staged else made


def _attention_scores(lengths: np.ndarray, signature: Signature) -> np.ndarray:
    """A `Batch` is packed before its function is known. If its items are sequences, that may well be attention."""
    filled = (leaf for leaf in signature.leaves if 0 not in leaf.dims)
    ragged = [[dim for dim in leaf.dims if not isinstance(dim, int)] for leaf in filled]
    if max(map(len, ragged), default=0) != 1:
        return np.zeros(len(lengths))
    longest = sizes.tabulate([dims[0] for dims in ragged if dims], lengths).max(axis=1).astype(np.float64)
    return _HEADS * longest**2 if longest.min() <= _LONGEST_ATTENDED else np.zeros(len(lengths))


def scaled(top: np.ndarray, factor: float, workload: Workload, most_growth: float, free: int = _FREE) -> np.ndarray:
    """`top` times `factor`, or less where that would multiply its size by more than `most_growth`.

    Every device has room for the largest bucket and for what the function makes of it, so a huge one grows by less.
    An unknown function may have as much room as the call's other items would take together.
    """
    staged = workload.trace.staged if workload.trace else None
    if staged and staged.sharded:  # The user is short of memory, so buffers grow freely by a small part of the model.
        free = min(free, staged.sharded_bytes // 2**10)
    others = np.sort(_made(workload.lengths, workload))[:-1].sum() if workload.trace is None else 0
    for _ in range(16):
        both = np.vstack([top, np.ceil(top * factor).astype(np.int64)])
        before, after = element_count(workload.signature, both)
        made, would_make = _made(both, workload)
        fits = after <= max(2**12, min(most_growth * before, max(2 * before, before + free)))
        if fits and would_make <= max(made, min(LONGEST_SLAB, max(1.5 * made, made + free, others))):
            return both[1]
        factor **= 0.8
    return top


def _reach(sample: np.ndarray) -> np.ndarray:
    """The largest lengths. Axes of like length may swap in a later item, as a photo's sides do."""
    top = sample.max(axis=0)
    return np.full_like(top, top.max()) if top.max() <= 2 * top.min() else top


def tops(sample: np.ndarray, workload: Workload) -> np.ndarray:
    """What to grow from: one shape that holds the sample, or else its longest item along each axis."""
    reach = _reach(sample)[None]

    def size(lengths: np.ndarray) -> float:
        return np.maximum(element_count(workload.signature, lengths), _made(lengths, workload)).max()

    if sample.shape[1] == 1 or size(reach) <= max(2**16, min(_CROSSED * size(sample), 1.5 * size(sample) + _FREE)):
        return reach
    return np.unique(sample[sample.argmax(axis=0)], axis=0)


def spare_buckets(sample: np.ndarray, count: int, workload: Workload, dense: bool, straight: bool) -> np.ndarray:
    """Of `count` buckets, those above the sample."""
    if count < 4 or (len(sample) >= 1000 and (sample == sample.max(axis=0)).sum(axis=0).min() >= 32):
        return sample[:0]  # So many items at the very top show that there is a cap.
    # Each one's factor on the lengths, and its limit on the size's.
    steps = [(1.5, 2.5), (3.0, 10.0)] if count >= 8 else [(2.0, 5.0)]
    if count >= 12 and sample.shape[1] > 1:
        steps = [(1.4, 2.0), (2.1, 5.0), (3.2, 11.0)]
    if len(starts := tops(sample, workload)) > 1:
        return np.array([scaled(top, 2.0, workload, 4.0) for top in starts[: len(steps)]])
    if dense and workload.has_free_room:
        return scaled(starts[0], 16.0, workload, 256.0, 2 * _FREE)[None]
    if workload.usual_packed and straight and sample.max() >= SHORT:  # Only its first tile is as long as the spare.
        steps = [(2.0, 5.0)]
    elif workload.usual_packed:  # Little is padded, so one will do. A pack is as long as it, so a long one is modest.
        steps = steps[-1:] if sample.max() < SHORT else steps[:1]
    found = np.array([scaled(starts[0], factor, workload, most) for factor, most in steps])
    elements = element_count(workload.signature, found)
    return found[np.append(1.15 * elements[:-1] < elements[1:], True)]  # Limits on memory can leave some alike.


def hedged(sample: np.ndarray, workload: Workload) -> np.ndarray:
    """Mix in sizes like those seen only once, or buckets would fit a small sample and nothing near it."""
    if sample.shape[1] < 2 or not 32 <= len(sample) <= 1024:  # A handful of items is not worth more buckets.
        return sample
    if len(tops(sample, workload)) > 1:  # Sizes near crossed ones would lead to buckets that are long both ways.
        return sample
    points, counts = np.unique(sample, axis=0, return_counts=True)
    rare = np.repeat(points[counts == 1], 8, axis=0)
    rng = np.random.default_rng(0)
    aspect, scale = rng.lognormal(0, 0.2, rare.shape), rng.lognormal(0, 0.5, (len(rare), 1))
    near = np.ceil(np.minimum(rare * aspect * scale, _reach(sample))).astype(np.int64)
    return np.vstack([np.repeat(sample, 16, axis=0), near])
