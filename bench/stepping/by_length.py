"""A peer for functions whose result at each step ignores the later ones, so that padding needs no mask."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bench.harness.measure import Runner
from bench.peers import padding


def sorted_launches(fn: Callable[[Any, Any], jax.Array], rows: int, weights: Any, mesh: Mesh) -> Runner:
    """Sorts by length, pads each `rows` items to their longest, and gives them to the device with the least to do.

    An item's first leaf is the one whose length varies, and the result is as long.
    """
    program = jax.jit(jax.vmap(fn, in_axes=(None, 0)))
    devices = list(mesh.devices.flat)
    copies = [jax.device_put(weights, device) for device in devices]

    def run(items: list[Any]) -> list[np.ndarray]:
        structure = jax.tree.structure(items[0])
        leaves = [jax.tree.leaves(item) for item in items]
        lengths = padding.lengths_of([own[0] for own in leaves])
        order = np.argsort(-lengths, kind="stable")
        loads = np.zeros(len(devices))
        launched = []
        for start in range(0, len(order), rows):
            indices = order[start : start + rows].tolist()
            sequences, *others = zip(*(leaves[index] for index in indices))
            data = jax.tree.unflatten(structure, [_padded(sequences), *map(np.array, others)])
            turn = int(loads.argmin())
            loads[turn] += len(indices) * len(sequences[0])
            launched.append((indices, program(copies[turn], jax.device_put(data, devices[turn]))))
        found = {index: row for indices, result in launched for index, row in zip(indices, np.asarray(result))}
        return [found[index][:length] for index, length in enumerate(lengths.tolist())]

    return run


def _padded(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """To the first's length, by repeating each one's end. A solver's times then stay in order."""
    data = padding.aligned_zeros((len(sequences), *sequences[0].shape), sequences[0].dtype)
    for row, sequence in zip(data, sequences):
        row[: len(sequence)] = sequence
        row[len(sequence) :] = sequence[-1]
    return data
