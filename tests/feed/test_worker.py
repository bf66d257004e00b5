"""The thread behind a `Loader` and a stream."""

import contextlib
import contextvars
import threading
from concurrent.futures import CancelledError

import pytest

from raggedshard._core.worker import Worker

WAIT = 60  # Seconds after which a test that hangs fails.


@pytest.mark.parametrize("background", [True, False])
def test_jobs_run_in_order_in_the_makers_context_and_the_last_runs_once(background):
    variable = contextvars.ContextVar("variable")
    variable.set("set")
    seen = []
    worker = Worker("test", contextlib.nullcontext, background, last=lambda: seen.append("last"))
    worker.submit(lambda: seen.append(variable.get()))
    failed = worker.submit(lambda: 1 / 0)
    assert (worker.submit(threading.current_thread).result() is not threading.current_thread()) == background
    assert isinstance(failed.error, ZeroDivisionError)
    for _ in range(2):
        worker.stop(WAIT)
    assert seen == ["set", "last"]


def test_stopping_cancels_what_waits_and_does_not_wait_long_for_what_runs():
    begun, released = threading.Event(), threading.Event()
    worker = Worker("test", contextlib.nullcontext)
    running = worker.submit(lambda: begun.set() or released.wait(WAIT))
    waiting = worker.submit(lambda: None)
    assert begun.wait(WAIT)
    worker.stop(patience=0)
    assert not running.done
    released.set()
    worker.stop(WAIT)
    assert running.result() and isinstance(waiting.error, CancelledError)
