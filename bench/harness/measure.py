"""Checks runners against a reference, warms them up, and times them, all in this process."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from bench.harness.answers import Answer, compare
from bench.harness.errors import BenchError

Runner = Callable[[list[Any]], Any]  # Runs one batch of host items, and returns only when it is done.

PATIENCE = 10  # How many passes may compile before we give up.


@dataclass
class Result:
    """One contender on one workload."""

    compiles: int = 0  # In all passes. No pass that compiled is among `seconds`.
    error: float = 0.0  # The worst that `check` saw.
    seconds: list[float] = field(default_factory=list)  # Per repeat, summed over the batches.


def warm(
    runners: dict[str, Runner], reference: Runner, batches: list[list[Any]], repeats: int, tolerance: Any
) -> dict[str, Result]:
    """Times each runner once every shape is compiled. Runners take turns on each batch."""
    say("running the reference")
    with count_compiles() as compiles:
        expected = [jax.device_get(reference(batch)) for batch in batches]
    results = {name: Result(len(compiles) if run is reference else 0) for name, run in runners.items()}
    rng = np.random.default_rng(0)
    settle = partial(_settle, results=results, batches=batches, expected=expected, tolerance=tolerance, rng=rng)
    for name, run in runners.items():
        say(f"checking and warming {name}")
        settle({name: run})
    say("timing")
    for _ in range(repeats):
        for name, seconds in settle(runners).items():
            results[name].seconds.append(seconds)
    return results


def _settle(
    runners: dict[str, Runner],
    results: dict[str, Result],
    batches: list[list[Any]],
    expected: list[Any],
    tolerance: Any,
    rng: np.random.Generator,
) -> dict[str, float]:
    """The seconds of the first pass that compiles nothing. Every answer is checked, off the clock.

    The order is drawn anew for each batch, so that neither a slow spell nor a predecessor favours anyone.
    """
    compiling: list[str] = []
    for _ in range(PATIENCE):
        seconds, compiling = dict.fromkeys(runners, 0.0), []
        for number, (batch, wanted) in enumerate(zip(batches, expected)):
            for name in rng.permutation(list(runners)).tolist():
                with count_compiles() as compiles:
                    start = time.perf_counter()
                    answer = runners[name](batch)
                    seconds[name] += time.perf_counter() - start
                result = results[name]
                result.error = max(result.error, check(f"{name}, batch {number}", answer, wanted, tolerance))
                result.compiles += len(compiles)
                compiling += [name] * len(compiles)
        if not compiling:
            return seconds
    raise BenchError(f"{compiling[0]} still compiles after {PATIENCE} passes over the same batches")


def check(who: str, answer: Any, expected: Any, tolerance: Any) -> float:
    """The worst difference in any leaf, relative to that leaf's largest value.

    Raises above `tolerance`, which is a number or a prefix of the answer's tree.
    """
    return compare(who, Answer.of(answer), Answer.of(expected), tolerance)


@contextmanager
def count_compiles() -> Generator[list[float]]:
    """Yields a list that gains an entry for each program compiled."""
    compiles: list[float] = []

    def listen(event: str, duration_secs: float, **kwargs: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def say(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)
