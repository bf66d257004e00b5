"""Groups items by padded shape and sends them to the devices, in launches. Other ways to batch build on this."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bench.workloads.catalogue import Domain, Shape

Rule = Callable[[np.ndarray], np.ndarray]  # From true shapes to padded ones, a row per item.

# The largest activation that one launch may hold on a device, unless a single item needs more. On a CPU
# it is tuned for speed, since small launches stay in cache. Elsewhere it only bounds memory.
_CPU_FLOATS = 2**20
_ACCELERATOR_FLOATS = 2**28
_ACCELERATOR_FACTOR = 16  # Not tuned.


class Launch(NamedTuple):
    """Some of a batch's items, in arrays whose first axis is sharded over the devices."""

    indices: np.ndarray  # In the batch.
    data: Any
    shapes: jax.Array  # The true size for each slot, which is a row of the result.
    slots: np.ndarray  # Those of the items. The rest are filler.


class Batching(NamedTuple):
    """A way to run many items at once."""

    launches: Callable[[Sequence[Any]], Iterator[Launch]]
    forward: Callable[[Any, Any, jax.Array], jax.Array]  # From the model, and one device's data and shapes.


def batching(rule: Rule, model: Any, domain: Domain, mesh: Mesh) -> Batching:
    return Batching(lambda items: launches(items, rule, domain, mesh), each_row(domain))


def each_row(domain: Domain) -> Callable[[Any, Any, jax.Array], jax.Array]:
    """The forward pass where each row is one padded item."""
    return lambda model, data, shapes: jax.vmap(partial(domain.masked, model))(data, shapes)


def batch_maximum(shapes: np.ndarray) -> np.ndarray:
    return np.broadcast_to(shapes.max(axis=0), shapes.shape)


def powers_of_two(shapes: np.ndarray) -> np.ndarray:
    """Axes on which all items agree, such as channels, stay as they are."""
    rounded = 2 ** np.ceil(np.log2(shapes)).astype(int)
    return np.where((shapes == shapes[0]).all(axis=0), shapes, rounded)


def launches(items: Sequence[Any], rule: Rule, domain: Domain, mesh: Mesh) -> Iterator[Launch]:
    """Lazy, so that the next launch is padded while the last one runs. An item is an array or a tuple of them.

    Rows per device are a power of two, which keeps compiles few. A group is split into such launches
    (13 = 8 + 4 + 1), not rounded up to one, so it has fewer filler rows than the smallest launch holds.
    """
    structure = jax.tree.structure(items[0])
    columns = list(zip(*items)) if isinstance(items[0], tuple) else [items]
    true = [_shapes(column, domain) for column in columns]
    padded = [rule(shapes) for shapes in true]
    all_true, all_padded = np.hstack(true), np.hstack(padded)
    budget = _CPU_FLOATS if mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR_FLOATS
    pad = pad_lengths if domain.only_length_varies else _pad_each
    for waiting in _groups(all_padded):
        shape = tuple(all_padded[waiting[0]].tolist())
        most = max(1, budget // domain.peak_floats(shape))
        while len(waiting):
            per_device = min(most, -(-max(len(waiting), domain.fewest_rows) // mesh.size))
            rows = mesh.size * 2 ** (per_device.bit_length() - 1)
            indices, waiting = waiting[:rows], waiting[rows:]
            data = []
            for column, shapes, targets in zip(columns, true, padded):
                data.append(aligned_zeros((rows, *targets[indices[0]].tolist()), column[0].dtype))
                pad(data[-1], [column[i] for i in indices.tolist()], shapes[indices])
            shapes = np.full((rows, len(shape)), shape, np.int32)
            shapes[: len(indices)] = all_true[indices]
            arrays = shard((jax.tree.unflatten(structure, data), shapes), mesh)
            yield Launch(indices, *arrays, slots=np.arange(len(indices)))


def shard(arrays: tuple[Any, np.ndarray], mesh: Mesh) -> tuple[Any, jax.Array]:
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("data")))


def launch_size(on_cpu: int, mesh: Mesh) -> int:
    """An accelerator needs more work at once than suits a CPU."""
    return on_cpu if mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR_FACTOR * on_cpu


def round_up(size: int, steps: int, least_step: int) -> int:
    """To one of `steps` sizes between two powers of two, or fewer if they would be closer than `least_step`."""
    step = max(least_step, 2 ** (size.bit_length() - 1) // steps)
    return -(-size // step) * step


def lengths_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(len, arrays), int, len(arrays))


def _shapes(arrays: Sequence[np.ndarray], domain: Domain) -> np.ndarray:
    if not domain.only_length_varies:
        return np.array([array.shape for array in arrays])
    shapes = np.tile(arrays[0].shape, (len(arrays), 1))
    shapes[:, 0] = lengths_of(arrays)
    return shapes


def _groups(shapes: np.ndarray) -> list[np.ndarray]:
    """The indices of equal rows. The largest go first, and keep the devices busy while the rest are padded."""
    keys = -np.asarray(np.ravel_multi_index(tuple(shapes.T), tuple(shapes.max(axis=0) + 1)))
    order = np.argsort(keys, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(keys[order])) + 1), len(order)]
    return [order[start:stop] for start, stop in itertools.pairwise(edges)]


def _pad_each(data: np.ndarray, arrays: list[np.ndarray], shapes: np.ndarray) -> None:
    for row, array in zip(data, arrays):
        row[tuple(map(slice, array.shape))] = array


def pad_lengths(data: np.ndarray, arrays: list[np.ndarray], shapes: np.ndarray) -> None:
    """With no Python per item: one join of the arrays, which are contiguous, and one masked copy of whole rows."""
    row = np.dtype((np.void, data.strides[1]))
    real = np.arange(data.shape[1]) < shapes[:, :1]
    data[: len(arrays)].reshape(len(arrays), -1).view(row)[real] = joined(arrays).view(row)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The elements of contiguous arrays, end to end. Joining bytes is fastest, but NumPy gives out none of bfloat16."""
    if arrays[0].dtype.kind == "V":
        return np.concatenate(arrays, axis=None)
    return np.frombuffer(b"".join(arrays), arrays[0].dtype)  # pyright: ignore


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A CPU device takes a buffer aligned to 64 bytes without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
