"""Work on other threads: ahead of a `Loader` or a stream, or shared among the cores.

Unlike an executor's, these threads cannot keep Python from exiting.

Ctrl-C may strike the caller anywhere, and so can leave the lock of a `Future` or an `Event` held. We use neither.
"""

import _thread
import atexit
import collections
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Generic, TypeVar

from raggedshard._jax.settings import SettingsScope

T = TypeVar("T")
Part = TypeVar("Part")

PATIENCE = 2.0  # Seconds to wait for a job whose source is in the middle of an item. The thread ends after that item.
_BYTES_A_THREAD = 2**22
_CORES = os.cpu_count() or 1


class Job(Generic[T]):
    """Work, and then its outcome, for which one thread may wait."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._work = work
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self, caught: type[BaseException] = Exception) -> "Job[T]":
        try:
            self._value = self._work()
        except caught as error:
            self.error = error
        self._finish()
        return self

    def cancel(self) -> None:
        self.error = CancelledError()
        self._finish()

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether it is done."""
        if not self.done:
            with contextlib.suppress(queue.Empty):
                self._finished.get(timeout=seconds)
        return self.done

    def result(self) -> T:
        self.wait()
        if self.error is not None:
            raise self.error
        return self._value

    def _finish(self) -> None:
        del self._work  # It may hold the batch before.
        self.done = True
        self._finished.put(None)


def map_on_cores(work: Callable[[Part], T], parts: Sequence[Part], nbytes: int) -> list[T]:
    """`list(map(work, parts))`, for NumPy's passes over about `nbytes` in all, which free the interpreter's lock.

    The caller works too, and never waits for a thread to start. So it loses little if the other cores are busy.
    """
    threads = min(nbytes // _BYTES_A_THREAD, len(parts), _CORES)
    if threads < 2:
        return list(map(work, parts))
    jobs = [Job(functools.partial(work, part)) for part in parts]
    waiting = collections.deque(jobs)

    def take_turns() -> None:
        with contextlib.suppress(IndexError):
            while True:
                waiting.popleft().run()

    for _ in range(threads - 1):
        _thread.start_new_thread(take_turns, ())
    take_turns()
    return [job.result() for job in jobs]


class Worker:
    """Runs jobs in order, under `settings` and with its maker's context variables. The first job starts the thread.

    Once it is `stopped`, the waiting jobs are cancelled, and a long job should return. `last` runs after all jobs, on
    their thread. Without `background`, a job runs at once on the calling thread.
    """

    def __init__(
        self, name: str, settings: SettingsScope, background: bool = True, *, last: Callable[[], None] = lambda: None
    ) -> None:
        self.stopped = False
        self._background = background
        self._started = False
        self._exited = False
        self._last = contextlib.ExitStack()  # Closing it again does nothing.
        self._last.callback(last)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._serve, settings), name=name, daemon=True)
        atexit.register(self._stop_for_good)

    def submit(self, work: Callable[[], T]) -> Job[T]:
        job = Job(work)
        if not self._background:
            return job.run()
        self._jobs.put(job)
        if not self._started:
            self._started = True
            starting = Job(self._thread.start)  # It waits for an `Event`, so it runs out of Ctrl-C's reach.
            _thread.start_new_thread(starting.run, ())
            starting.result()
        return job

    def stop(self, patience: float | None = PATIENCE) -> None:
        """Wait at most `patience` seconds for the thread to end. It may be called again, and from any thread."""
        if self._exited:
            return
        self.stopped = True
        self._jobs.put(None)
        atexit.unregister(self._stop_for_good)
        if not self._started:
            self._last.close()
        elif self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(patience)

    def _stop_for_good(self) -> None:
        """An open generator would stop us again, when Python closes it and the modules are half gone."""
        self.stop()
        self._exited = True

    def _serve(self, settings: SettingsScope) -> None:
        with settings(), self._last:
            for job in iter(self._jobs.get, None):
                if self.stopped:
                    job.cancel()
                else:
                    job.run(BaseException)
                del job  # It holds its result, which the consumer may be about to drop.
