"""Reads a stream's items, one batch ahead. What it has read can be taken while the source blocks."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from concurrent import futures

import jax
import numpy as np

from raggedshard._core import worker
from raggedshard._core.errors import RaggedError
from raggedshard._jax.settings import SettingsScope

_STRIDE = 127  # One item in this many is weighed. It is prime, so that it does not follow a pattern in their sizes.
_STRIDE_BYTES = 2**20  # Large items are weighed at least once in this many bytes.
_SILENCE = 0.1  # Seconds without an item, after which a batch leaves unfilled.
_LONGEST_WAIT = 1.0  # Seconds in all, after which it does so too.
_PATIENCE = 1.0  # Seconds for which closing a stream waits for its source.


def weigh(tree: object) -> int:
    """About how many bytes it holds."""
    if type(tree) is np.ndarray:
        return tree.nbytes
    with contextlib.suppress(Exception):  # What is wrong with an item is for the call to say.
        return sum(int(getattr(leaf, "nbytes", 0)) or sys.getsizeof(leaf) for leaf in jax.tree.leaves(tree))
    return 0


class _UnequalError(Exception):
    """Its arguments are the position of an argument that has ended, and of one that has not."""


def side_by_side(sources: dict[int, Iterator[object]]) -> Iterator[object]:
    """The items of the mapped arguments, which are given by position. With several, an item is the tuple of theirs."""
    leader, *others = sources
    if not others:
        return sources[leader]

    def ended(position: int) -> Iterator[object]:
        if position != leader:
            raise _UnequalError(position, leader)
        for other in others:
            for _ in sources[other]:
                raise _UnequalError(leader, other)
        yield from ()

    return zip(*(itertools.chain(one, ended(position)) for position, one in sources.items()))


class Reader:
    """A batch is full at `size` items, or at `most_bytes` once it has `fewest`. Each job of the worker fills one."""

    def __init__(
        self, source: Iterator[object], settings: SettingsScope, *, size: int, most_bytes: float, fewest: int
    ) -> None:
        self._source = source
        self._size = size
        self._most_bytes = most_bytes
        self._fewest = fewest
        self._items: list[object] = []  # The worker appends without the lock.
        self._bytes = 0
        self._taken = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._worker = worker.Worker("raggedshard-stream", settings, self._stopped)
        self._filling = self._worker.submit(self._fill)

    def take(self, *, wait: bool) -> list[object]:
        """A batch that is full or is the last, or else nothing.

        With `wait`, a slow source gives a batch that is not full, and nothing means that the source has ended.
        """
        self._read_on()
        if wait:
            self._wait()
        elif not self._is_ready():
            return []
        with self._lock:
            batch = self._items[: self._size]
            del self._items[: len(batch)]
            self._bytes = self._bytes * len(self._items) // max(1, len(self._items) + len(batch))
        self._taken += len(batch)
        self._read_on()
        return batch

    def resize(self, size: int) -> None:
        with self._lock:
            self._size = size
        self._read_on()

    def raise_error(self) -> None:
        """The one that ended the source, if any. Call it once all the items have been taken."""
        error = self._filling.exception()
        if isinstance(error, _UnequalError):
            short, long = error.args
            raise RaggedError(
                f"The mapped arguments differ in length: argument {short} ends after {self._taken} items and argument "
                f"{long} goes on, so item {self._taken} has no partner. Give each one entry per item, cut the longer "
                "with itertools.islice, or share an argument with in_axes=None."
            )
        if error is not None:
            error.add_note(f"raggedshard: raised by the source for item {self._taken}.")
            raise error

    def stop(self) -> None:
        self._worker.stop(_PATIENCE)

    def _is_full(self) -> bool:
        count = len(self._items)
        return count >= self._size or (self._bytes >= self._most_bytes and count >= self._fewest)

    def _has_ended(self) -> bool:
        return self._filling.done() and (self._filling.exception() is not None or self._filling.result())

    def _is_ready(self) -> bool:
        return self._has_ended() or self._is_full()

    def _read_on(self) -> None:
        if self._filling.done() and not self._is_ready():
            self._filling = self._worker.submit(self._fill)

    def _wait(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not self._is_ready():
            self._read_on()
            count = len(self._items)
            if futures.wait([self._filling], _SILENCE).done:
                continue
            if not count:
                deadline = time.monotonic() + _LONGEST_WAIT
            elif count == len(self._items) or time.monotonic() > deadline:
                return

    def _fill(self) -> bool:
        """On the worker's thread: read until a batch is full. Returns whether there is no more to read."""
        items = self._items
        is_stopped = self._stopped.is_set
        stride = left = 1
        for item in self._source:
            items.append(item)
            if is_stopped():
                break
            left -= 1
            if left:
                continue
            each = weigh(item)
            with self._lock:
                self._bytes += each * stride
                if self._is_full():
                    return False
                stride = left = min(_STRIDE, self._size - len(items), 1 + _STRIDE_BYTES // (each + 1))
        return True
