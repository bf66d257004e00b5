"""An epoch's order, and whose turn each place in it is. Stored states depend on both, so neither may change."""

import hashlib
from typing import NamedTuple

import numpy as np

_ROUNDS = 8


class Turn(NamedTuple):
    """Of every `period` places, a process takes those from `start` to `stop`."""

    start: int = 0
    stop: int = 1
    period: int = 1

    def first_from(self, place: int) -> int:
        within = place % self.period
        return place + (0 if self.start <= within < self.stop else (self.start - within) % self.period)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(places: list[int], length: int, seed: int, epoch: int) -> list[int]:
    """The items at those places of a random permutation.

    It is a Feistel cipher, applied until the value is in range. That takes no memory for a source of any
    length, and unlike NumPy's generators it is the same in every release.
    """
    keys = np.frombuffer(hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * _ROUNDS), "<u8")
    half = np.uint64(max(3, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = np.array(places, np.uint64)
    pending = np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= length]
    return values.tolist()
