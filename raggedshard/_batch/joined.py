"""Many small arrays, held as one."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_FEWEST = 32
_MOST_BYTES, _MOST_BYTES_EACH = 2**24, 2**12  # Beyond these, a second copy costs more than a Python call per array.


@dataclasses.dataclass(frozen=True, eq=False)
class Joined(Sequence[np.ndarray]):
    """The arrays `rows[offsets[i] : offsets[i + 1]]`."""

    rows: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Joined | None":
        """`None` unless they are many, small, and differ in nothing but length. NumPy checks that as it copies."""
        if len(arrays) < _FEWEST:
            return None
        try:
            offsets = np.zeros(len(arrays) + 1, np.int64)
            np.fromiter(map(len, arrays), np.int64, len(arrays)).cumsum(out=offsets[1:])
            row, dtype = arrays[0].shape[1:], arrays[0].dtype
            if offsets[-1] * dtype.itemsize * np.prod(row) > min(_MOST_BYTES, _MOST_BYTES_EACH * len(arrays)):
                return None
            return cls(np.concatenate(arrays, out=np.empty((offsets[-1], *row), dtype), casting="no"), offsets)
        except (TypeError, ValueError):
            return None

    @property
    def shapes(self) -> np.ndarray:
        shapes = np.empty((self.rows.ndim, len(self)), np.int64).T
        shapes[:, 0], shapes[:, 1:] = self.offsets[1:] - self.offsets[:-1], self.rows.shape[1:]
        return shapes

    @property
    def flat(self) -> np.ndarray:
        return self.rows[self.offsets[0] : self.offsets[-1]].ravel()

    def take(self, index: np.ndarray) -> "Joined":
        starts, offsets = self.offsets[index], np.zeros(len(index) + 1, np.int64)
        lengths = self.offsets[index + 1] - starts
        lengths.cumsum(out=offsets[1:])
        return Joined(self.rows.take(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]), 0), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.rows[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        """One array, or consecutive ones."""
        at = range(len(self))[index]
        if isinstance(at, range):
            return Joined(self.rows, self.offsets[at.start : at.stop + 1])
        return self.rows[self.offsets[at] : self.offsets[at + 1]]
