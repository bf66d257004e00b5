"""Runs one contender in a process of its own.

JAX fixes its device count, and with it the size of its thread pool, once per process. A process each also gives every
contender a cold start, its own compiled programs and its own allowance of memory maps.
"""

import contextlib
import gc
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental.compilation_cache import compilation_cache

from bench.harness import measure
from bench.harness.answers import Answer
from bench.harness.errors import BenchError, Exhausted
from bench.harness.processes import CONTEXT
from bench.peers import contenders
from bench.peers.contenders import Contender
from bench.workloads.catalogue import WORKLOADS

_SPARE_MEMORY = 0.08  # The share of the machine's memory that must stay free.
_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")


class Job(NamedTuple):
    """All that a process needs to build the same model and batches as the others."""

    workload: str
    seed: int
    sizes: list[np.ndarray]  # By batch.
    miniature: bool


class Turn(NamedTuple):
    """One contender on one batch."""

    seconds: float
    compiles: int
    answer: Answer


class Worker:
    """The handle on a process. It starts with its first turn, and again with the first after `close`."""

    def __init__(self, contender: Contender, job: Job) -> None:
        self.contender, self._job = contender, job
        self.cache: Path | None = None  # The persistent compile cache for the turns to come.
        self._process: Any = None
        self._pipe: Any = None

    def run(self, number: int, only: Sequence[int] | None = None) -> Turn:
        """Batch `number`, or `only` those of its items. The process is idle again when this returns."""
        if self._process is None:
            self._pipe, theirs = CONTEXT.Pipe()
            self._process = CONTEXT.Process(target=_serve, args=(theirs, self.contender, self._job), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((number, only, self.cache))
            while not self._pipe.poll(0.2):
                memory = psutil.virtual_memory()
                if memory.available < _SPARE_MEMORY * memory.total:
                    self.close()
                    raise Exhausted("out of memory")
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise BenchError(f"{self.contender} died on batch {number}, with code {self._process.exitcode}") from None
        if isinstance(reply, BenchError):
            raise reply
        return reply

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


class _Stage:
    """The inside of a worker."""

    def __init__(self, contender: Contender, job: Job) -> None:
        jax.config.update("jax_num_cpu_devices", contender.devices or 1)
        jax.config.update("jax_compilation_cache_dir", None)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        gc.freeze()  # The collector need not walk what the server imported.
        self._job, self._workload = job, WORKLOADS[job.workload]
        if job.miniature:
            self._workload = self._workload.miniature()
        model = self._workload.model(job.seed, np.concatenate(job.sizes))
        self._run = contenders.make(contender, self._workload, model)
        self._cache: Path | None = None
        self._seen: set[int] = set()
        self._maps, self._growth = _count_maps(), 0

    def turn(self, number: int, only: Sequence[int] | None, cache: Path | None) -> Turn:
        if cache != self._cache:
            compilation_cache.reset_cache()
            jax.config.update("jax_compilation_cache_dir", cache and str(cache))
            self._cache = cache
        if number not in self._seen and self._growth and self._maps + 1.5 * self._growth > int(_MAP_LIMIT.read_text()):
            raise Exhausted("out of memory maps")
        items = self._workload.items(self._job.seed, number, self._job.sizes[number])
        if only is None:
            self._seen.add(number)
        else:
            items = [items[index] for index in only]
        with measure.count_compiles() as compiles:
            start = time.perf_counter()
            answer = self._run(items)
            seconds = time.perf_counter() - start
        if compiles:
            before, self._maps = self._maps, _count_maps()
            self._growth = max(self._growth, self._maps - before)
        turn = Turn(seconds, len(compiles), Answer.of(answer))
        wait_until_idle()
        return turn


def _serve(pipe: Any, contender: Contender, job: Job) -> None:
    stage = None
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while request := pipe.recv():
            try:
                stage = stage or _Stage(contender, job)
                pipe.send(stage.turn(*request))
            except BenchError as error:
                pipe.send(error)
            except Exception:
                pipe.send(BenchError(f"{contender} failed on batch {request[0]}:\n{traceback.format_exc()}"))


def wait_until_idle() -> None:
    """OpenMP's threads, and XLA's, spin for a while after their work. They would slow whoever is timed next."""
    for _ in range(400):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return
    raise BenchError("a contender's threads keep spinning between its turns: unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")


def _count_maps() -> int:
    """Each compiled program holds dozens, and Linux limits them. Elsewhere, 0."""
    return Path("/proc/self/maps").read_bytes().count(b"\n") if _MAP_LIMIT.exists() else 0
