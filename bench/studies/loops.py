"""Decoding, an LSTM and ODE solves, against `vmap` padded by hand: `python -m bench.loops`."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

import raggedshard as rs
from bench.accelerators import h100
from bench.harness import processes
from bench.harness.errors import BenchError
from bench.harness.flags import json_file
from bench.harness.measure import PATIENCE, Runner, check, count_compiles, say, warm
from bench.peers.contenders import OURS
from bench.stepping import decode_loops, decoding, gpt2, recurrent, solves
from bench.stepping.contest import Contest
from bench.workloads.weights import replicate

_MOST_START_UP = 8
_PLAIN_PROCESSES = 3
_QUICK_ITEMS = 4
_QUICK_PARTS = ("stopping", "lstm")  # Diffrax takes long to trace.
_H100, _H100_PROMPTS = "h100", 64

Row = dict[str, Any]


class Part(NamedTuple):
    contest: Callable[[np.random.Generator, int, bool], Contest]
    items: int
    target: float  # The fastest peer's time over ours.


_PARTS = {
    "decoding": Part(partial(decoding.contest, stopping=False), decoding.ITEMS, 1.0),
    "stopping": Part(partial(decoding.contest, stopping=True), decoding.ITEMS, 1.3),
    "lstm": Part(recurrent.contest, recurrent.ITEMS, 1.0),
    "solves": Part(solves.contest, solves.ITEMS, 1.0),
}


def _contest(name: str, options: argparse.Namespace) -> Contest:
    part = _PARTS[name]
    count = options.items or (_QUICK_ITEMS if options.quick else part.items)
    return part.contest(np.random.default_rng(options.seed), count, options.quick)


def _mesh(devices: int) -> Mesh:
    if jax.device_count() < devices:
        raise BenchError(f"asked for {devices} devices but found {jax.device_count()}")
    return Mesh(np.array(jax.devices()[:devices]), ("data",))


def _ours(contest: Contest, mesh: Mesh) -> Runner:
    weights = jax.block_until_ready(replicate(contest.weights, mesh))
    return partial(rs.map(contest.fn, in_axes=(None, 0), mesh=mesh, fallback="error"), weights)


def _loop(contest: Contest) -> Runner:
    weights = jax.block_until_ready(jax.device_put(contest.weights))
    jitted = jax.jit(contest.fn)
    return lambda items: jax.device_get([jitted(weights, item) for item in items])


def _timed(run: Runner, items: list[Any]) -> tuple[float, int]:
    """Its seconds and its compiles."""
    with count_compiles() as compiles:
        start = time.perf_counter()
        run(items)
        return time.perf_counter() - start, len(compiles)


def plain_seconds(name: str, options: argparse.Namespace) -> float:
    """The first call of plain `jit` on one item."""
    contest = _contest(name, options)
    return _timed(_loop(contest), contest.items[:1])[0]


def extra_seconds(name: str, options: argparse.Namespace) -> float:
    """Our first call, less the next that compiles nothing."""
    jax.config.update("jax_num_cpu_devices", options.devices)
    contest = _contest(name, options)
    run = _ours(contest, _mesh(options.devices))
    first, _ = _timed(run, contest.items)
    for _ in range(PATIENCE):
        seconds, compiles = _timed(run, contest.items)
        if not compiles:
            return max(0.0, first - seconds)
    raise BenchError(f"{OURS} still compiles after {PATIENCE} calls on the same batch")


def start_up(name: str, options: argparse.Namespace) -> Row:
    """Each first call has a new process."""
    say("start-up")

    def afresh(seconds: Callable[[str, argparse.Namespace], float]) -> float:
        with ProcessPoolExecutor(1, processes.CONTEXT, _use_no_cache) as process:
            return process.submit(seconds, name, options).result()

    plain = statistics.median(afresh(plain_seconds) for _ in range(min(_PLAIN_PROCESSES, options.repeats)))
    extra = afresh(extra_seconds)
    return {"start_up_seconds": extra, "start_up": extra / plain}


def _use_no_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)


def measure(name: str, options: argparse.Namespace) -> Row:
    """The plain loop would compile for each length, so it checks two items. The first peer checks them all."""
    contest = _contest(name, options)
    mesh = _mesh(options.devices)
    chosen = options.peers or list(contest.peers)[: 1 if options.quick else None]
    peers = {peer: make(contest.weights, mesh) for peer, make in contest.peers.items() if peer in chosen}
    if not peers:
        raise BenchError(f"{name} has none of those peers: choose among {', '.join(contest.peers)}")
    first = next(iter(peers))
    expected = peers[first](contest.items)
    if not options.quick:
        looped = _loop(contest)([contest.items[0], contest.items[-1]])
        check(first, [expected[0], expected[-1]], looped, contest.tolerance)

    runners = {OURS: _ours(contest, mesh), **peers}
    results = warm(runners, lambda _: expected, [contest.items], options.repeats, contest.tolerance)
    medians = {who: statistics.median(result.seconds) for who, result in results.items()}
    return {
        "part": name,
        "items": len(contest.items),
        "seconds": {who: result.seconds for who, result in results.items()},
        "time_over_ours": min(medians[peer] for peer in peers) / medians[OURS],
    }


def _verdict(met: bool) -> str:
    return "met" if met else "missed"


def report(row: Row) -> str:
    lines = [f"\n{row['part']}, {row['items']} items"]
    for who, seconds in row["seconds"].items():
        lines.append(f"  {who:12}{statistics.median(seconds):9.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
    ratio = row["time_over_ours"]
    target = _PARTS[row["part"]].target
    lines.append(f"  The fastest peer's time over ours is {ratio:.2f}. At least {target}: {_verdict(ratio >= target)}")
    if "start_up" in row:
        found = f"{row['start_up']:.1f} plain compiles ({row['start_up_seconds']:.1f} s)"
        lines.append(f"  Start-up is {found}. At most {_MOST_START_UP}: {_verdict(row['start_up'] <= _MOST_START_UP)}")
    return "\n".join(lines)


def on_an_h100(options: argparse.Namespace) -> Row:
    try:
        h100.mesh()
    except Exception as error:
        raise BenchError(f'XLA cannot compile for an H100 ({error}). Run: pip install "jax[cuda13]"') from error
    count = options.items or _H100_PROMPTS
    loops = decode_loops.of_mapping(gpt2.SMALL if options.quick else gpt2.DISTILGPT2, count)
    return {"part": _H100, "items": count, "loops": [loop._asdict() for loop in loops]}


def report_h100(row: Row) -> str:
    loops = row["loops"]
    lines = [f"\n{row['items']} prompts, compiled for an H100"]
    for loop in loops:
        lines.append(f"  A loop over {loop['items']} items, whose step copies a cache {len(loop['copies'])} times")
    met = len(loops) == 1 and loops[0]["items"] >= row["items"] and not loops[0]["copies"]
    return "\n".join([*lines, f"  One loop for all, and no copy: {_verdict(met)}"])


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.loops", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    parts = "(default: all but h100, which needs jax[cuda13] and no GPU)"
    add("--part", nargs="+", choices=[*_PARTS, _H100], help=parts)
    add("--items", type=int, metavar="N", help="in a batch (default: 128, but 512 solves, and 64 prompts for h100)")
    add("--peers", nargs="+", metavar="NAME", help="(default: all)")
    add("--devices", type=int, default=2, metavar="N", help="virtual if on a CPU (default: 2)")
    add("--repeats", type=int, metavar="N", help="timed passes (default: 5)")
    add("--seed", type=int, default=0, metavar="N", help="for sizes, data and weights (default: 0)")
    add("--no-start-up", action="store_true", help="measure only the warm times")
    add("--json", type=json_file, metavar="FILE", help="also write the results here")
    add("--quick", action="store_true", help="a smoke test: one warm pass of a tiny decoder and LSTM")
    options = parser.parse_args(arguments)
    if options.repeats is None:
        options.repeats = 1 if options.quick else 5
    if options.part is None:
        options.part = _QUICK_PARTS if options.quick else list(_PARTS)
    if any(count is not None and count < 1 for count in (options.devices, options.repeats, options.items)):
        parser.error("--devices, --repeats and --items must be at least 1")
    return options


def run(options: argparse.Namespace) -> None:
    processes.preload("jax", "raggedshard", "diffrax")
    kind = jax.devices()[0].device_kind
    setting = {"jax": jax.__version__, "devices": options.devices, "kind": kind, "cores": os.cpu_count()}
    print(f"JAX {jax.__version__}, {options.devices} x {kind}, {setting['cores']} cores", flush=True)
    rows = []
    for name in options.part:
        say(name)
        if name == _H100:
            rows.append(on_an_h100(options))
            print(report_h100(rows[-1]), flush=True)
        else:
            rows.append(measure(name, options))
            if not (options.no_start_up or options.quick):
                rows[-1] |= start_up(name, options)
            print(report(rows[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps({**setting, "rows": rows}, indent=2))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share an accelerator.
    chosen = parse(sys.argv[1:])
    if chosen.quick:  # Its time goes into compiling.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if chosen.part == [_H100]:  # Without a GPU, the CUDA plugin loads only if JAX does not try to run on it.
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", chosen.devices)
    try:
        run(chosen)
    except BenchError as error:
        sys.exit(f"error: {error}")
