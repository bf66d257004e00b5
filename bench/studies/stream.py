"""`python -m bench.stream`: `.stream` over a million small items against one call on their list, and its memory."""

import argparse
import collections
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from bench.harness import measure, resident_memory
from bench.harness.errors import BenchError

LEAST_SPEED = 0.85
MOST_GROWTH = 1.1  # Of the resident peak, from the second quarter of a stream to its last.
PARTS = 4


def _mapping() -> Any:
    """Each has a function of its own, so that no contender runs in a layout that was fitted to another."""
    return rs.map(lambda x: jnp.sum(x * x), fallback="error")


def make_items(count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Arrays of 1 to 19 numbers, and the right answer for each."""
    rng = np.random.default_rng(0)
    ends = rng.integers(1, 20, count).cumsum()
    values = rng.random(ends[-1], np.float32)
    return np.split(values, ends[:-1]), np.add.reduceat(np.square(values, dtype=float), np.append(0, ends[:-1]))


def _check(who: str, results: Iterator[Any], expected: np.ndarray) -> None:
    answers = np.fromiter(results, np.float32)
    if answers.shape != expected.shape or not np.allclose(answers, expected, rtol=1e-5, atol=0):
        raise BenchError(f"{who} gives wrong answers")


def _drain(results: Iterator[Any]) -> None:
    collections.deque(results, maxlen=0)


def speed(items: list[np.ndarray], expected: np.ndarray, repeats: int) -> str:
    """Both hand every result to a consumer that drops it. The stream gets a generator, and does not know its length."""
    whole, streamed = _mapping(), _mapping()
    runners: dict[str, Callable[[], Iterator[Any]]] = {
        "list": lambda: iter(whole(items)),
        "stream": lambda: streamed.stream(item for item in items),
    }
    compiled = {}
    for name, run in runners.items():
        with measure.count_compiles() as compiles:
            for _ in range(2):
                _check(f"the {name}", run(), expected)
        compiled[name] = len(compiles)
    wall, processor = ({name: [] for name in runners} for _ in range(2))
    with measure.count_compiles() as compiles:
        for repeat in range(repeats):
            for name in sorted(runners, reverse=repeat % 2 == 1):
                start = time.perf_counter(), time.process_time()
                _drain(runners[name]())
                wall[name].append(time.perf_counter() - start[0])
                processor[name].append(time.process_time() - start[1])
    lines = [f"{len(items):,} items on {jax.device_count()} {jax.default_backend()} devices, median of {repeats}:"]
    for name in runners:
        seconds, busy = statistics.median(wall[name]), statistics.median(processor[name])
        lines.append(f"  {name}: {seconds:.3f} s, {busy:.3f} s of processor time, {compiled[name]} compile(s) before")
    for clock, times in {"the clock": wall, "processor time": processor}.items():
        ratios = [a / b for a, b in zip(times["list"], times["stream"])]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append(f"  The stream's speed over the list's, by {clock}: {spread}; the target is {LEAST_SPEED}")
    return "\n".join([*lines, f"  Compiles while timing: {len(compiles)}"])


def memory(items: list[np.ndarray], expected: np.ndarray, count: int) -> str:
    """Each of `count` items is a fresh copy of one of the few `items`, so whatever is kept shows."""

    def source() -> Iterator[np.ndarray]:
        return map(np.copy, itertools.islice(itertools.cycle(items), count))

    resident_memory.return_freed_memory()
    mapped = _mapping()
    _check("the stream", mapped.stream(source()), np.resize(expected, count))
    before, results = resident_memory.now(), mapped.stream(source())
    peaks = [
        resident_memory.peak_of(lambda: _drain(itertools.islice(results, count // PARTS)))[1] for _ in range(PARTS)
    ]
    results.close()
    _drain(iter(mapped(list(source()))))
    before_list = resident_memory.now()
    _, listed = resident_memory.peak_of(lambda: _drain(iter(mapped(list(source())))))
    return (
        f"Peak resident MiB in each quarter of a stream of {count:,} items, from {before / 2**20:.0f}: "
        f"{', '.join(f'{peak / 2**20:.0f}' for peak in peaks)}\n"
        f"  The last over the second: {peaks[-1] / peaks[1]:.2f}; the target is at most {MOST_GROWTH}\n"
        f"  The stream adds {(max(peaks) - before) / 2**20:.0f} MiB, and the list {(listed - before_list) / 2**20:.0f}"
    )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.stream", description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="a smoke test on a few items")
    options = parser.parse_args(arguments)
    jax.config.update("jax_num_cpu_devices", 2)
    count, repeats = (1000, 1) if options.quick else (10**6, 9)
    try:
        print(speed(*make_items(count), repeats), flush=True)
        print(memory(*make_items(count // 100), count))
    except BenchError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
