"""The thread that works ahead for a `Loader` or a stream. Unlike an executor's, it cannot keep Python from exiting."""

import atexit
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from raggedshard._jax.settings import SettingsScope

T = TypeVar("T")

PATIENCE = 2.0  # Seconds to wait for a job whose source is in the middle of an item. The thread ends after that item.


def run_here(job: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
    return future


class Worker:
    """Runs jobs in order, under `settings` and with its maker's context variables.

    Once `stopped` is set, the waiting jobs are cancelled, and a long job should return. Workers may share that event.
    `last` runs after all jobs, on their thread. Without `background`, a job runs at once on the calling thread.
    """

    def __init__(
        self,
        name: str,
        settings: SettingsScope,
        stopped: threading.Event,
        background: bool = True,
        *,
        last: Callable[[], None] = lambda: None,
    ) -> None:
        self._stopped = stopped
        self._last = contextlib.ExitStack()  # Closing it again does nothing.
        self._last.callback(last)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        if background:
            context = contextvars.copy_context()
            self._thread = threading.Thread(target=context.run, args=(self._serve, settings), name=name, daemon=True)
            self._thread.start()
        atexit.register(self.stop)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._thread is None:
            return run_here(job)
        future: Future[T] = Future()
        self._jobs.put(functools.partial(self._settle, future, job))
        return future

    def stop(self, patience: float | None = PATIENCE) -> None:
        """Wait at most `patience` seconds for the thread to end."""
        self._stopped.set()
        atexit.unregister(self.stop)
        if self._thread is None:
            self._last.close()
            return
        self._jobs.put(None)
        if self._thread is not threading.current_thread():  # The garbage collector may call this on any thread.
            self._thread.join(patience)

    def _serve(self, settings: SettingsScope) -> None:
        with settings(), self._last:
            for job in iter(self._jobs.get, None):
                job()
                del job  # It holds its result, which the consumer may be about to drop.

    def _settle(self, future: Future[T], job: Callable[[], T]) -> None:
        if self._stopped.is_set():
            future.cancel()
            return
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
