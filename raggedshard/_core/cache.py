"""A bounded cache, so that fresh functions and shapes cannot leak programs."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


@dataclasses.dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    last_use: int


class Cache(Generic[V]):
    """Keeps the `size` most recently used values. Safe to share between threads.

    A key may be as large as a model's structure, so a hit hashes and compares it only once.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, _Entry[V]] = {}
        self._uses = itertools.count()
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        """`make` runs with no lock held. If two threads race, both get the value that was made first."""
        with self._lock:
            entry = self._values.get(key)
            if entry is not None:
                entry.last_use = next(self._uses)
                return entry.value
        value = make()
        with self._lock:
            entry = self._values.setdefault(key, _Entry(value, next(self._uses)))
            if len(self._values) > self._size:
                oldest, _ = min(self._values.items(), key=lambda pair: pair[1].last_use)
                del self._values[oldest]
            return entry.value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def cache_clear(self) -> None:
        with self._lock:
            self._values.clear()
