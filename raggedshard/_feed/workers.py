"""A thread that runs jobs in order. Unlike an executor's, it cannot keep the interpreter from exiting."""

import inspect
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def _settle(future: Future[Any], job: Callable[[], Any], caught: type[BaseException]) -> None:
    try:
        future.set_result(job())
    except caught as error:
        future.set_exception(error)


def run_here(job: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    _settle(future, job, Exception)
    return future


def has_workers(source: Any) -> bool:
    """Whether it is a PyTorch `DataLoader` with worker processes, or an object or a generator that names one."""
    if (data := sys.modules.get("torch.utils.data")) is None:
        return False
    named = [source, *getattr(source, "__dict__", {}).values()]
    if inspect.isgenerator(source) and (frame := source.gi_frame) is not None:
        named += [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    return any(isinstance(value, data.DataLoader) and value.num_workers > 0 for value in named)


class Worker:
    """Without `background`, a job runs at once on the calling thread."""

    def __init__(self, name: str, background: bool, stopped: threading.Event) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any] | None, Callable[[], Any]]] = queue.SimpleQueue()
        self._stopped = stopped
        self._x64 = jax.dtypes.canonicalize_dtype(float).itemsize == 8  # The caller's may be set for its thread alone.
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True) if background else None
        if self._thread:
            self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if not self._thread:
            return run_here(job)
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def finish(self, last: Callable[[], Any] = lambda: None) -> None:
        """Once `stopped` is set: drop the waiting jobs, and end with `last`."""
        if self._thread:
            self._jobs.put((None, last))
        else:
            last()

    def join(self, timeout: float | None) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _serve(self) -> None:
        with jax.enable_x64(self._x64):
            while self._serve_one():
                pass

    def _serve_one(self) -> bool:
        future, job = self._jobs.get()
        if future is None:
            job()
        elif self._stopped.is_set():
            future.cancel()
        else:
            _settle(future, job, BaseException)
        return future is not None
