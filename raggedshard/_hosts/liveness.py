"""Notice that another process is gone, and say so in place of a transport's error or an endless wait.

A process that is killed closes its connections, which only its neighbours in a collective notice. One that exits in
order keeps them open, while JAX waits for all the others to exit too. So those neighbours, and a process that exits,
post a notice with JAX's coordination service.
"""

import atexit
import contextlib
import json
import queue
import re
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import jax

from raggedshard._core.errors import RaggedError
from raggedshard._jax import coordination

T = TypeVar("T")

_FOLDER = "raggedshard/notices/"
_LOOK_EVERY = 0.5  # Seconds.
_LAST_WAIT = 30.0
# XLA raises one type of error for every failure, so only its text tells that a connection broke.
_TRANSPORT = re.compile(
    r"(gloo|nccl).*(by peer|broken pipe|connection refused|socket.*closed|timed out|timeout|remote process exited)",
    re.IGNORECASE | re.DOTALL,
)


def _lost(how: str) -> RaggedError:
    return RaggedError(
        f"A process was lost: {how}, and the others cannot go on without it. Look for the cause in its log, and start "
        "all processes again from the last checkpoint and Loader state."
    )


@contextlib.contextmanager
def explaining_loss() -> Iterator[None]:
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:  # The former, if the launch was not asynchronous.
        if isinstance(error, RaggedError) or not _TRANSPORT.search(str(error)):
            raise
        raise _lost(f"one has been killed or no longer answers process {jax.process_index()}") from error


class _Line:
    """Runs the exchanges of one set of processes. Nothing can interrupt one, so a thread does the waiting."""

    def __init__(self, processes: tuple[int, ...]) -> None:
        self.processes = processes
        self.joined = 0  # How many exchanges this process has begun.
        self.latest: futures.Future[Any] = futures.Future()
        self._loss: tuple[str, Exception | None] | None = None  # How, and its cause.
        self._jobs: queue.SimpleQueue[tuple[futures.Future[object], Callable[[], object]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="exchanges of raggedshard", daemon=True).start()

    def _serve(self) -> None:
        while True:
            outcome, job = self._jobs.get()
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)

    def run(self, job: Callable[[], T]) -> T:
        if self._loss is None:
            self.latest = futures.Future()
            self.joined += 1
            self._jobs.put((self.latest, job))
        while self._loss is None:
            if futures.wait([self.latest], _LOOK_EVERY).done:
                error = self.latest.exception()
                if isinstance(error, RaggedError):
                    _post(f"failed {self.processes} {self.joined}", str(error.__cause__))
                return self.latest.result()
            self._loss = self._reported_loss()
        how, cause = self._loss
        raise _lost(how) from cause

    def _reported_loss(self) -> tuple[str, Exception | None] | None:
        notices = {key.rpartition("/")[2]: json.loads(text) for key, text in coordination.posted(_FOLDER)}
        for process in self.processes:
            joined = notices.get(f"exited {process}")
            if joined is not None and joined.get(str(self.processes), 0) < self.joined:
                return f"process {process} has exited", None
        text = notices.get(f"failed {self.processes} {self.joined}")
        if text is not None:
            return "one has been killed or no longer answers its neighbours", jax.errors.JaxRuntimeError(text)
        return None


_lines: dict[tuple[int, ...], _Line] = {}


def exchange(processes: tuple[int, ...], collective: Callable[[], T]) -> T:
    """Run a collective of these processes to its end, unless one of them exits without joining it."""
    if processes not in _lines:
        _lines[processes] = _Line(processes)
    return _lines[processes].run(collective)


def _post(subject: str, content: object) -> None:
    coordination.post(_FOLDER + subject, json.dumps(content))


@atexit.register  # After JAX's own, and so it runs first.
def _leave() -> None:
    if not jax.distributed.is_initialized():
        return
    own = coordination.process_id()
    _post(f"exited {own}", {str(processes): line.joined for processes, line in _lines.items()})
    # An exchange that was left waiting ends when the other process does. In a dying interpreter, that would abort.
    if waiting := [line.latest for line in _lines.values() if not line.latest.done()]:
        jax.distributed.shutdown()
        futures.wait(waiting, _LAST_WAIT)
