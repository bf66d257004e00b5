"""Reads a stream's items, one batch ahead. What it has read can be taken while the source blocks."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from raggedshard._core.errors import RaggedError
from raggedshard._core.worker import Job, Worker
from raggedshard._jax.settings import SettingsScope
from raggedshard._map.stream_items import SMALL, Keeper, Whole

_SILENCE = 0.1  # Seconds without an item, after which a batch leaves unfilled.
_LONGEST_WAIT = 1.0  # Seconds in all, after which it does so too.
_PATIENCE = 1.0  # Seconds for which closing a stream waits for its source.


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
        self,
        source: Iterator[object],
        keeper: Keeper,
        settings: SettingsScope,
        *,
        size: int,
        most_bytes: float,
        fewest: int,
    ) -> None:
        self._source = source
        self._keeper = keeper
        self._size = size
        self._most_bytes = most_bytes
        self._fewest = fewest
        self._items: list[bytes | Whole] = []  # The worker appends to it, and the caller takes from its front.
        self._read_bytes = 0  # In all. Only the worker changes it.
        self._full_at = most_bytes  # Beyond those that were taken.
        self._taken = 0
        self._worker = Worker("raggedshard-stream", settings)
        self._filling = Job(lambda: False).run()

    def take(self, *, wait: bool) -> Sequence[object]:
        """A batch that is full or is the last, or else nothing.

        With `wait`, a slow source gives a batch that is not full, and nothing means that the source has ended.
        """
        self._read_on()
        if wait:
            self._wait()
        elif not self._is_ready():
            return []
        read_bytes = self._read_bytes
        batch = self._items[: self._size]
        del self._items[: len(batch)]
        left = sum(kept.nbytes for kept in self._items[:] if isinstance(kept, Whole))
        self._full_at = read_bytes - left + self._most_bytes
        self._taken += len(batch)
        self._read_on()
        return self._keeper.items(batch) if batch else []

    def resize(self, size: int) -> None:
        self._size = size
        self._read_on()

    def raise_error(self) -> None:
        """The one that ended the source, if any. Call it once all the items have been taken."""
        error = self._filling.error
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
        return count >= self._size or (self._read_bytes >= self._full_at and count >= self._fewest)

    def _has_ended(self) -> bool:
        return self._filling.done and (self._filling.error is not None or self._filling.result())

    def _is_ready(self) -> bool:
        return self._has_ended() or self._is_full()

    def _read_on(self) -> None:
        if self._filling.done and not self._is_ready():
            self._filling = self._worker.submit(self._fill)

    def _wait(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not self._is_ready():
            self._read_on()
            count = len(self._items)
            if self._filling.wait(_SILENCE):
                continue
            if not count:
                deadline = time.monotonic() + _LONGEST_WAIT
            elif count == len(self._items) or time.monotonic() > deadline:
                return

    def _fill(self) -> bool:
        """On the worker's thread: read until a batch is full. Returns whether there is no more to read."""
        items = self._items
        worker = self._worker
        keeper = self._keeper
        ndarray = np.ndarray
        vectors = None  # Their dtype. For short ones, even a call to the keeper would take longer than their work.
        for item in self._source:
            if type(item) is ndarray and item.dtype is vectors and item.ndim == 1 and item.nbytes <= SMALL:
                items.append(item.tobytes())
            else:
                kept = keeper.keep(item)
                items.append(kept)
                vectors = None if keeper.row else keeper.dtype
                self._read_bytes += kept.nbytes if isinstance(kept, Whole) else 0
                if self._is_full():
                    return False
            if worker.stopped:
                break
            if len(items) >= self._size:
                return False
        return True
