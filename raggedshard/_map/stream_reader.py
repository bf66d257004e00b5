"""The thread that reads a stream's items, one batch ahead. What it has read can be taken while the source blocks."""

import atexit
import contextlib
import contextvars
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from raggedshard._core.errors import RaggedError

_STRIDE, _STRIDE_BYTES = 127, 2**20  # One item in a stride is weighed. A prime falls in with no pattern of sizes.
_SILENCE, _LONGEST_WAIT = 0.1, 1.0  # Seconds: without an item, and in all, before a batch leaves unfilled.
_PATIENCE = 1.0  # Seconds to wait for a source that is in the middle of an item. The thread ends after that item.


def weigh(tree: Any) -> int:
    """About how many bytes it holds."""
    if type(tree) is np.ndarray:
        return tree.nbytes
    with contextlib.suppress(Exception):  # What is wrong with an item is for the call to say.
        return sum(int(getattr(leaf, "nbytes", 0)) or sys.getsizeof(leaf) for leaf in jax.tree.leaves(tree))
    return 0


class _UnequalError(Exception):
    """Its arguments are the position of an argument that has ended, and of one that has not."""


def side_by_side(sources: dict[int, Iterator[Any]]) -> Iterator[Any]:
    """The items of the mapped arguments, which are given by position. With several, an item is the tuple of theirs."""
    leader, *others = sources
    if not others:
        return sources[leader]

    def ended(position: int) -> Iterator[Any]:
        if position != leader:
            raise _UnequalError(position, leader)
        for other in others:
            for _ in sources[other]:
                raise _UnequalError(leader, other)
        yield from ()

    return zip(*(itertools.chain(one, ended(position)) for position, one in sources.items()))


class Reader:
    """A batch is full at `size` items, or at `most_bytes` once it has `fewest`. The source is read `within()`."""

    def __init__(
        self, source: Iterator[Any], within: Callable[[], Any], *, size: int, most_bytes: float, fewest: int
    ) -> None:
        self.size, self._most_bytes, self._fewest = size, most_bytes, fewest
        self._items: list[Any] = []  # The thread appends without the lock.
        self._bytes = self._taken = 0
        self._ended = self._stopped = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._serve, source, within),
            name="raggedshard-stream",
            daemon=True,
        )
        self._thread.start()
        atexit.register(self.stop)

    def take(self, *, wait: bool) -> list[Any]:
        """A batch, if one is full or is the last. With `wait`, a slow source gives less, and only its end nothing."""
        with self._changed:
            if wait:
                self._wait()
            elif not self._is_ready():
                return []
            batch = self._items[: self.size]
            del self._items[: len(batch)]
            self._bytes = self._bytes * len(self._items) // max(1, len(self._items) + len(batch))
            self._taken += len(batch)
            self._changed.notify()
        return batch

    def resize(self, size: int) -> None:
        with self._changed:
            self.size = size
            self._changed.notify()

    def raise_error(self) -> None:
        """The one that ended the source, if any, once all its items have been taken."""
        error, self._error = self._error, None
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
        atexit.unregister(self.stop)
        with self._changed:
            self._stopped = True
            self._changed.notify()
        if self._thread is not threading.current_thread():  # The garbage collector may run on any.
            self._thread.join(_PATIENCE)

    def _is_ready(self) -> bool:
        count = len(self._items)
        return self._ended or count >= self.size or (self._bytes >= self._most_bytes and count >= self._fewest)

    def _wait(self) -> None:
        count, deadline = len(self._items), time.monotonic() + _LONGEST_WAIT
        while not self._changed.wait_for(self._is_ready, _SILENCE):
            if not count:
                deadline = time.monotonic() + _LONGEST_WAIT
            elif count == len(self._items) or time.monotonic() > deadline:
                return
            count = len(self._items)

    def _serve(self, source: Iterator[Any], within: Callable[[], Any]) -> None:
        try:
            with within():
                self._read(source)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _read(self, source: Iterator[Any]) -> None:
        items, stride, left = self._items, 1, 1
        for item in source:
            items.append(item)
            left -= 1
            if left and not self._stopped:
                continue
            each = weigh(item)
            with self._changed:
                self._bytes += each * stride
                while self._is_ready() and not self._stopped:
                    self._changed.notify()
                    self._changed.wait()
                stride = left = min(_STRIDE, self.size - len(items), 1 + _STRIDE_BYTES // (each + 1))
            if self._stopped:
                return
