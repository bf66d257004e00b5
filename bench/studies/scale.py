"""`python -m bench.scale`: how time, memory and planning grow with the size of a call."""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from bench.harness import cli, machine, measure, processes, report, resident_memory
from bench.harness.errors import BenchError
from bench.studies import host_share
from bench.workloads import sizes
from bench.workloads.catalogue import WORKLOADS

_MIB = 2**20
_MOST_GROWTH = 12  # In time, for ten times the items or leaves.
_MOST_SLABS = 1.5
_MOST_AFTER_OUTLIER = 1.5
_MOST_OVER_LOOP = 4
_MOST_OVER_HAND = 1.67
_LAUNCHES_HELD = 2  # One runs while the next is packed.
_MOST_LEAK = 0.02  # The share by which resident memory may grow over the later half of the calls.


class Line(NamedTuple):
    """One finding, and the limit on it if there is one."""

    what: str
    value: float
    most: float | None = None

    @property
    def verdict(self) -> str:
        return "" if self.most is None else "met" if self.value <= self.most else "missed"


def time_by_items(quick: bool) -> list[Line]:
    workload, medians, lengths, lines = WORKLOADS["tiny"], {}, [], []
    for count in (100, 1000) if quick else (10**4, 10**5, 10**6):
        (drawn,) = workload.draw_sizes(0, 1, count, None)
        model, items = workload.model(0, drawn), workload.items(0, 0, drawn)
        mapped = rs.map(model, fallback="error")
        medians[count] = _time(f"{count:,} items", partial(mapped, items), items, model, lines)
        program = jax.jit(lambda batch, mapped=mapped: mapped(batch)).lower(rs.pack(items))
        lengths.append(program.as_text().count("\n"))
        lines.append(Line(f"{count:,} items: lines in the program", lengths[-1]))
    growth = Line("the last program's lines over the first's", lengths[-1] / lengths[0], 1.5)
    return [*lines, *_growth(medians, "items"), growth]


def time_by_leaves(quick: bool) -> list[Line]:
    def normalise(x: jax.Array) -> jax.Array:
        return x / jnp.linalg.norm(x)

    rng, medians, lines = np.random.default_rng(0), {}, []
    for count in (4, 40) if quick else (200, 2000, 20_000):
        shapes = rng.integers(4, 6 if quick else 65, size=(count, 2)).tolist()
        leaves = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
        tree = {f"{index:05}": leaf for index, leaf in enumerate(leaves)}
        call = partial(rs.tree_map, normalise, tree, fallback="error")
        medians[count] = _time(f"{count:,} leaves", call, leaves, normalise, lines)
    return [*lines, *_growth(medians, "leaves")]


def memory(quick: bool, *, mebibytes: int, max_bytes: int | None, keeps_size: bool) -> list[Line]:
    """The peak of a call whose program is compiled. What an earlier call has kept hold of counts too."""
    resident_memory.return_freed_memory()
    shrink, devices = 16 if quick else 1, jax.device_count()
    rng = np.random.default_rng(0)
    items = [np.ones((rows, 64), np.float32) for rows in rng.integers(256, 1793, size=4 * mebibytes // shrink)]
    options: Any = {"max_bytes": max_bytes // shrink} if max_bytes else {"max_bytes": 2**32}
    mapped = rs.map(jnp.tanh if keeps_size else lambda x: jnp.tanh(x).sum(axis=0), buckets=4, **options)
    padded = [4 * rows * columns for rows, columns in mapped.plan(items).padded_shapes]
    rs.map(lambda x: x.sum(axis=0), buckets=1)(items[:devices])  # Loads the compiler.
    before = resident_memory.now()
    mapped(items)
    results, peak = resident_memory.peak_of(lambda: mapped(items))
    tiles = 2 * devices * max(padded)  # A tile is one item here: its copy out of the slab, and its tanh.
    extra = peak - before - sum(result.nbytes for result in results) - tiles
    name = f"{mebibytes // shrink} MiB in, {'as much' if keeps_size else 'little'} out"
    if max_bytes:
        name += f", max_bytes {options['max_bytes'] / _MIB:g} MiB"
        ratio = Line(
            f"{name}: over max_bytes a device", extra / devices / options["max_bytes"], _LAUNCHES_HELD * _MOST_SLABS
        )
    else:
        ratio = Line(f"{name}: over the plan's slabs", extra / sum(padded), _MOST_SLABS)
    return [Line(f"{name}: extra MiB", extra / _MIB), ratio]


def results(quick: bool) -> list[Line]:
    """The peak of a warm call whose results are quadratic in the lengths, of which one is far above the rest."""
    resident_memory.return_freed_memory()
    items = [np.ones(n, np.float32) for n in (400 if quick else 4000, 100, 200, 300)]
    mapped = rs.map(lambda x: jnp.abs(x[:, None] - x))
    mapped(items)
    before = resident_memory.now()
    found, peak = resident_memory.peak_of(lambda: mapped(items))
    return [Line("the peak over the results", (peak - before) / sum(one.nbytes for one in found), _MOST_SLABS)]


def leaks(quick: bool) -> list[Line]:
    """Each function has a constant of its own, so each is a new program. Caches may fill in the earlier half."""
    resident_memory.return_freed_memory()
    calls, marks = (4, 2) if quick else (1000, 10)
    items, samples, lines = [np.ones(n, np.float32) for n in (3, 5, 8)], [], []
    for call in range(1, calls + 1):
        answer = rs.map(lambda x, call=call: x.sum() * call, buckets=1)(items)
        measure.check(f"call {call}", answer, [np.float32(len(item) * call) for item in items], 0)
        if call % (calls // marks) == 0:
            samples.append((resident_memory.now(), len(jax.devices()[0].client.live_executables())))
            lines.append(Line(f"after {call:,} calls: resident MiB", samples[-1][0] / _MIB))
            lines.append(Line(f"after {call:,} calls: live executables", samples[-1][1]))
    (halfway, programs), (end, final_programs) = samples[marks // 2 - 1], samples[-1]
    lines.append(Line("later half: resident memory's growth, as a share", end / halfway - 1, _MOST_LEAK))
    return [*lines, Line("later half: executables gained", final_programs - programs, 0)]


def outlier(quick: bool) -> list[Line]:
    """Twenty calls after one that also has an item of 50,000 times the usual size, against twenty before it."""
    resident_memory.return_freed_memory()
    rng, mapped = np.random.default_rng(0), rs.map(lambda x: x - x.mean())

    def draw() -> list[np.ndarray]:
        return [rng.standard_normal(n, dtype=np.float32) for n in rng.integers(5, 200, 32)]

    def twenty() -> tuple[float, int]:
        return statistics.median(_seconds(mapped, draw()) for _ in range(20)), resident_memory.now()

    *_, before = (twenty() for _ in range(1 if quick else 5))
    mapped([*draw(), np.ones(100 * (5000 if quick else 50_000), np.float32)])
    after = twenty()
    return [
        Line("before the outlier: ms a call", 1e3 * before[0]),
        Line("before the outlier: resident MiB", before[1] / _MIB),
        Line("time a call, after over before", after[0] / before[0], _MOST_AFTER_OUTLIER),
        Line("resident memory, after over before", after[1] / before[1], _MOST_AFTER_OUTLIER),
    ]


def small_calls(quick: bool) -> list[Line]:
    """Eight fresh items of 3 to 12 numbers, in turns with the jitted loop. Each makes a hundred calls in a turn."""

    def fn(x: jax.Array) -> jax.Array:
        return jnp.tanh(x).mean()

    rng, single = np.random.default_rng(0), jax.jit(fn)
    ways = {"ours": rs.map(fn), "the loop": lambda items: list(map(np.asarray, list(map(single, items))))}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 if quick else 30):
        calls = [[rng.standard_normal(n, dtype=np.float32) for n in rng.integers(3, 13, 8)] for _ in range(100)]
        for name, way in ways.items():
            seconds[name] += [_seconds(way, items) for items in calls]
        measure.check("a small call", ways["ours"](calls[0]), ways["the loop"](calls[0]), 1e-4)
    ours, loop = map(statistics.median, seconds.values())
    return [
        Line("ours: microseconds a call", 1e6 * ours),
        Line("the loop: microseconds a call", 1e6 * loop),
        Line("our time over the loop's", ours / loop, _MOST_OVER_LOOP),
    ]


def host(quick: bool) -> list[Line]:
    ours, by_hand = host_share.seconds(quick)
    return [
        Line("ours: microseconds a call", 1e6 * ours),
        Line("packed by hand: microseconds a call", 1e6 * by_hand),
        Line("our time over that", ours / by_hand, _MOST_OVER_HAND),
    ]


def _seconds(call: Callable[[Any], Any], items: Any) -> float:
    start = time.perf_counter()
    call(items)
    return time.perf_counter() - start


def planning(quick: bool) -> list[Line]:
    """With the default cost, an item's size."""
    lines = []
    for name, draw in (("images", sizes.imagenet), ("text", sizes.imdb)):
        for each in (2,) if quick else (8, 64, 256):
            shapes = draw(np.random.default_rng(0), 1024 * each)
            start = time.perf_counter()
            efficiency = rs.plan(shapes, devices=1024).efficiency
            seconds, work = time.perf_counter() - start, shapes.prod(axis=1)
            what = f"{name}, {each:,} items for each of 1,024 devices"
            lines += [Line(f"{what}: ms", 1e3 * seconds), Line(f"{what}: efficiency", efficiency)]
            lines.append(Line(f"{what}: the most that its largest item allows", min(1, work.sum() / 1024 / work.max())))
    return lines


def _time(name: str, call: Callable[[], Any], items: list[Any], fn: Any, lines: list[Line]) -> float:
    """The median of five calls that compile nothing. Adds to `lines`, and checks the first and last results."""
    seconds: list[float] = []
    for _ in range(5 + measure.PATIENCE):
        with measure.count_compiles() as compiles:
            start = time.perf_counter()
            answer = call()
            elapsed = time.perf_counter() - start
        seconds += [elapsed] * (not compiles)
        if len(seconds) == 5:
            results, single = jax.tree.leaves(answer), jax.jit(lambda x: fn(x))
            measure.check(name, [results[0], results[-1]], [single(items[0]), single(items[-1])], 1e-4)
            spread = {"median": statistics.median, "least": min, "most": max}
            lines += [Line(f"{name}: {which} ms", 1e3 * pick(seconds)) for which, pick in spread.items()]
            return statistics.median(seconds)
        del answer
    raise BenchError(f"{name}: the same call keeps compiling")


def _growth(medians: dict[int, float], noun: str) -> list[Line]:
    return [
        Line(f"time for {large:,} {noun} over {small:,}", medians[large] / medians[small], _MOST_GROWTH)
        for small, large in itertools.pairwise(medians)
    ]


# Each function runs in a fresh process.
PARTS: dict[str, list[Callable[[bool], list[Line]]]] = {
    "items": [time_by_items],
    "leaves": [time_by_leaves],
    "memory": [
        partial(memory, mebibytes=mebibytes, max_bytes=max_bytes, keeps_size=keeps_size)
        for mebibytes, max_bytes in ((256, None), (256, 16 * _MIB), (1024, 16 * _MIB))
        for keeps_size in (False, True)
    ],
    "results": [results],
    "leaks": [leaks],
    "outlier": [outlier],
    "small": [small_calls],
    "host": [host],
    "planning": [planning],
}


def _on_devices(devices: int, function: Callable[[bool], list[Line]], quick: bool) -> list[Line]:
    jax.config.update("jax_platforms", "cpu")  # Resident memory says nothing of an accelerator's.
    jax.config.update("jax_num_cpu_devices", devices)
    return function(quick)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__, allow_abbrev=False)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--devices", type=cli.at_least(1), default=2, metavar="N", help="on the CPU (default: 2)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--quick", action="store_true", help="a smoke test, too small to judge by")
    options = parser.parse_args(arguments)
    cli.check_output("--json", options.json)
    processes.preload("bench.harness.cli")
    document = {"versions": machine.versions(), "hardware": machine.hardware(), "devices": options.devices}
    document |= {"quick": options.quick, "parts": (parts := {})}
    for part in dict.fromkeys(options.part):
        lines: list[Line] = []
        for function in PARTS[part]:
            with ProcessPoolExecutor(1, processes.CONTEXT) as pool:
                lines += pool.submit(_on_devices, options.devices, function, options.quick).result()
        lines = [line._replace(most=None) for line in lines] if options.quick else lines
        cells = [(line.what, f"{line.value:,.2f}", line.most if line.verdict else "", line.verdict) for line in lines]
        print(report.table([(part, "value", "at most", "verdict"), *cells], "<>><"), end="\n\n", flush=True)
        parts[part] = [line._asdict() | {"verdict": line.verdict} for line in lines]
        if options.json:
            options.json.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BenchError as error:
        sys.exit(f"error: {error}")
