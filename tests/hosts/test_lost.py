"""One of two processes is lost. Each way of losing it takes a pair of its own."""

import atexit
import functools
import os
import signal
import sys
import threading
import types

import jax
import pytest

import raggedshard as rs
from raggedshard._hosts import liveness
from raggedshard._jax import private
from tests.feed.common import loader_threads, numbered
from tests.hosts.launch import run_cluster

pytestmark = pytest.mark.slow


def survive(leave):
    items, total = numbered(8), rs.map(lambda x: x.sum(), reduce="sum")
    loader = rs.Loader(items, batch_size=1)
    batches = iter(loader)
    batch = next(batches)
    if jax.process_index() == 1:
        leave()
    errors = []
    for call in (
        lambda: rs.parallel.host_sum(1),
        lambda: next(batches),
        lambda: total(items),
        lambda: total(batch),
        lambda: next(iter(loader)),
    ):
        with pytest.raises(rs.RaggedError) as caught:
            call()
        errors.append((str(caught.value), str(caught.value.__cause__)))
    return errors, loader.state(), len(loader_threads()), batch.indices.tolist()


def killed_one():
    atexit.register(os._exit, 0)  # JAX would wait for the other's heartbeat to fail, and then abort.
    return survive(lambda: os.kill(os.getpid(), signal.SIGKILL))


def exited_one():
    return survive(functools.partial(sys.exit, 3))


@pytest.mark.parametrize(
    ("how", "code", "message", "cause"),
    [("killed", -signal.SIGKILL, "has been killed", "Gloo"), ("exited", 3, "process 1 has exited", "None")],
)
def test_the_survivor_is_told_and_keeps_its_state(how, code, message, cause):
    ((errors, state, threads, seen),) = run_cluster(__name__, timeout=120, prefix=f"{how}_", codes=(0, code))["one"]
    for text, found in errors:
        assert text.startswith("A process was lost") and message in text and "start all processes again" in text
        assert cause in found
    resumed = rs.Loader(numbered(8), batch_size=2)
    resumed.restore(state)
    assert (seen, threads, next(iter(resumed)).indices.tolist()) == ([0], 0, [2, 3])


@pytest.mark.parametrize("text", ["RESOURCE_EXHAUSTED: Out of memory", "CpuCallback error: Connection reset by peer"])
def test_no_other_error_passes_for_a_loss(text):
    with pytest.raises(jax.errors.JaxRuntimeError), liveness.explaining_loss():
        raise jax.errors.JaxRuntimeError(text)


def test_a_process_that_is_no_neighbour_of_the_lost_one_is_told_by_those_that_are(monkeypatch):
    """It takes four processes to have one, so here two lines share a dict in place of the service."""
    store, over = {}, threading.Event()
    client = types.SimpleNamespace(key_value_set=store.__setitem__, key_value_dir_get=lambda _: list(store.items()))
    monkeypatch.setattr(private, "find", lambda *_: client)

    def fail():
        with liveness.explaining_loss():
            raise ValueError("Gloo AllGather failed: Connection closed by peer")

    for collective in (fail, lambda: over.wait(30)):
        with pytest.raises(rs.RaggedError, match="A process was lost") as caught:
            liveness._Line((0, 1, 2, 3)).run(collective)
        assert "closed by peer" in str(caught.value.__cause__)
    over.set()
