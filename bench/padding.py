"""The host side of the padding peers: groups items by padded shape and sends them to the devices."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bench.workloads import Domain, Shape

Rule = Callable[[np.ndarray], np.ndarray]  # From true shapes to padded ones, a row per item.

# The largest activation that one launch may hold on a device, unless a single item needs more. On a CPU
# it is tuned for speed, since small launches stay in cache. Elsewhere it only bounds memory.
_CPU_FLOATS = 2**20
_ACCELERATOR_FLOATS = 2**28


class Launch(NamedTuple):
    """Items of one padded shape. Rows past `len(indices)` are filler."""

    indices: list[int]
    data: jax.Array
    shapes: jax.Array


def batch_maximum(shapes: np.ndarray) -> np.ndarray:
    return np.broadcast_to(shapes.max(axis=0), shapes.shape)


def powers_of_two(shapes: np.ndarray) -> np.ndarray:
    """Axes on which all items agree, such as channels, stay as they are."""
    rounded = 2 ** np.ceil(np.log2(shapes)).astype(int)
    return np.where((shapes == shapes[0]).all(axis=0), shapes, rounded)


def launches(items: Sequence[np.ndarray], rule: Rule, domain: Domain, mesh: Mesh) -> Iterator[Launch]:
    """Lazy, so that the next launch is padded while the last one runs.

    Rows per device are a power of two, which keeps compiles few. A group is split into such launches
    (13 = 8 + 4 + 1), not rounded up to one, so it has fewer filler rows than there are devices.
    """
    groups: dict[Shape, list[int]] = defaultdict(list)
    for index, shape in enumerate(rule(np.array([item.shape for item in items])).tolist()):
        groups[tuple(shape)].append(index)
    budget = _CPU_FLOATS if mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR_FLOATS
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    for shape, waiting in groups.items():
        most = max(1, budget // domain.peak_floats(shape))
        while waiting:
            per_device = min(most, -(-len(waiting) // mesh.size))
            rows = mesh.size * 2 ** (per_device.bit_length() - 1)
            indices, waiting = waiting[:rows], waiting[rows:]
            yield Launch(indices, *jax.device_put(_pad([items[i] for i in indices], rows, shape), sharding))


def _pad(items: list[np.ndarray], rows: int, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    data = _aligned_zeros((rows, *shape), items[0].dtype)
    shapes = np.full((rows, len(shape)), shape, np.int32)
    for row, item in enumerate(items):
        data[row][tuple(map(slice, item.shape))] = item
        shapes[row] = item.shape
    return data, shapes


def _aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A CPU device takes a buffer aligned to 64 bytes without copying it."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
