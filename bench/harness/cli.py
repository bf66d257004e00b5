"""The command line: flags, and the run that they ask for."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bench.harness import machine, processes, regimes, report, results, start_up, targets
from bench.harness.errors import BenchError
from bench.harness.measure import say
from bench.harness.referee import Referee
from bench.harness.worker import Job, Worker
from bench.peers import contenders
from bench.peers.contenders import LOOP, PEERS, PLAIN_JIT, TORCH_PEERS
from bench.workloads import size_file
from bench.workloads.catalogue import WORKLOADS

_REGIMES = ("warm", "stream")
# PyTorch imports the later ones on first use, which would put seconds of importing on its clock.
_TORCH_MODULES = ("bench.peers.torch_peers", "torch._dynamo", "torch.nested._internal.ops")
_PLAIN_REPEATS = 3
_FULL = {"batches": None, "stream_batches": 30, "repeats": 5, "batch_size": None, "stop_at": 2.0}
_QUICK = {"batches": 1, "stream_batches": 2, "repeats": 1, "batch_size": 3, "stop_at": 100.0}


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time raggedshard and its peers on batches of items of mixed sizes.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    count: dict = {"type": at_least(1), "metavar": "N"}
    add("--workload", nargs="+", choices=WORKLOADS, help="default: all, or all that suit --sizes")
    add("--regime", nargs="+", choices=_REGIMES, default=_REGIMES, help="default: both")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="whom to compare with (default: all)")
    add("--devices", nargs="+", default=[2], help="one or more counts; virtual if on a CPU (default: 2)", **count)
    add("--sizes", type=Path, metavar="FILE", help=f"a table of real sizes, headed {size_file.HEADERS}")
    add("--batch-size", help="items in a batch (default: the workload's own)", **count)
    add("--batches", help="batches in a warm pass (default: 8, or 3 for the large models)", **count)
    add("--repeats", help="timed warm passes (default: 5)", **count)
    add("--warm-limit", type=_positive, default=30.0, metavar="S", help="a peer's seconds to warm up (default: 30)")
    add("--cache", type=Path, metavar="DIR", help="a persistent compile cache, for the warm regime only")
    add("--stream-batches", help="batches in the stream (default: 30)", **count)
    add("--stop-at", type=_positive, metavar="X", help="stop a peer's stream past X times our total (default: 2)")
    add("--stream-limit", type=_positive, default=60.0, metavar="S", help="or past these seconds (default: 60)")
    add("--no-start-up", dest="start_up", action="store_false", help="leave out that column, and its cold calls")
    add("--seed", type=at_least(0), default=0, metavar="N", help="for sizes, data and weights (default: 0)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")
    add("--quick", action="store_true", help="a smoke test: a batch or two of 3 small items, and small models")
    options = parser.parse_args(arguments)
    for name, default in (_QUICK if options.quick else _FULL).items():
        setattr(options, name, getattr(options, name) or default)
    options.devices = list(dict.fromkeys(options.devices))
    return options


def run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    names, table = _choose_workloads(options)
    absent = [] if find_spec("torch") else [name for name in options.peers if name in TORCH_PEERS]
    notes = [f"PyTorch is not installed, so these peers are left out: {', '.join(absent)}."] * bool(absent)
    peers = [name for name in options.peers if name not in absent]
    processes.preload("bench.harness.worker", *_TORCH_MODULES * any(name in TORCH_PEERS for name in peers))
    versions, hardware = machine.versions(), machine.hardware()
    title = f"JAX {versions['jax']} on {hardware['device_kind']}, {hardware['cores']} cores of {hardware['cpu']}"
    settings = {key: getattr(options, key) for key in ("seed", "quick", *_FULL, "warm_limit", "stream_limit")}
    settings |= {"sizes": options.sizes and options.sizes.name, "devices": options.devices}
    rows, verdicts, headlines, payoffs = [], [], [], []
    for found in _measure_all(names, table, peers, options):
        rows += found
        verdicts, headlines, payoffs = targets.judge(rows), targets.judge_headlines(rows), results.payoffs(rows)
        if options.json:  # After each workload, so that an interrupted run keeps what it has.
            document = {"versions": versions, "hardware": hardware, "settings": settings, "notes": notes}
            document |= {"rows": rows, "targets": verdicts, "headline_targets": headlines, "payoffs": payoffs}
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    tables = [(report.measurements, rows), (report.targets, verdicts), (report.headline_targets, headlines)]
    tables.append((report.payoffs, payoffs))
    print(f"{title}, seed {options.seed}", *(show(found) for show, found in tables if found), *notes, sep="\n\n")
    if options.chart:
        import_module("bench.harness.chart").draw(rows, title, options.chart)


def _measure_all(
    names: list[str], table: np.ndarray | None, peers: list[str], options: argparse.Namespace
) -> Iterator[list[results.Row]]:
    """One workload at a time, except in a smoke test, whose figures mean nothing."""
    one = partial(_measure, table=table, peers=peers, options=options)
    if options.quick:
        with ThreadPoolExecutor(machine.cores()) as pool:
            yield from pool.map(one, names)
    else:
        yield from map(one, names)


def _measure(name: str, table: np.ndarray | None, peers: list[str], options: argparse.Namespace) -> list[results.Row]:
    """The stream goes first, while all is cold. The warm regime reuses its first batches, and its programs."""
    print(name, file=sys.stderr)
    workload, start = WORKLOADS[name], time.perf_counter()
    if table is None and options.quick:  # A gradient is slow to compile, so it gets one size.
        table = np.array(workload.domain.quick_sizes[: 1 if workload.training else None])
    warm_batches = options.batches or workload.warm_batches
    batches = max(warm_batches, options.stream_batches)
    sizes = workload.draw_sizes(options.seed, batches, options.batch_size or workload.batch_size, table)
    job, referee = Job(name, options.seed, sizes, options.quick), Referee(contenders.tolerance(workload))
    workers = [Worker(contender, job) for contender in contenders.line_up(workload, peers, options.devices)]
    spare_loop = Worker(LOOP, job)  # The timed one may have no memory maps left.
    plain, records, extra, unit = Worker(PLAIN_JIT, job), {}, {}, None
    try:
        if "stream" in options.regime:
            limits = options.stop_at, options.stream_limit
            records["stream"] = regimes.stream(workers, referee, options.stream_batches, *limits)
        if options.start_up:  # Before any worker has the cache.
            extra = start_up.extra_seconds(workers, referee, records.get("stream"))
            unit = start_up.plain_seconds(plain, min(options.repeats, _PLAIN_REPEATS))
        for worker in [*workers, spare_loop]:
            worker.cache = options.cache
        if "warm" in options.regime:
            limits = options.warm_limit, machine.cores()
            records["warm"] = regimes.warm(workers, referee, warm_batches, options.repeats, *limits)
        referee.sample(spare_loop, workers[0], sizes, reduced=workload.training)
    finally:
        for worker in [*workers, spare_loop, plain]:
            worker.close()
    say(f"{name} took {time.perf_counter() - start:.0f} s")
    ran = [regime for regime in _REGIMES if regime in records]
    rows = [row for regime in ran for row in results.rows(name, regime, records[regime], referee.errors)]
    return results.with_start_up(rows, extra, unit)


def check_output(flag: str, path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise BenchError(f"cannot write {path}: {flag} needs a file name in a folder that exists")


def _check_outputs(options: argparse.Namespace) -> None:
    check_output("--json", options.json)
    check_output("--chart", options.chart)
    if options.chart and options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BenchError(f"cannot write {options.chart}: --chart needs a name that ends in .png, .svg or .pdf")
    if options.chart and not find_spec("matplotlib"):
        raise BenchError("--chart needs Matplotlib: pip install matplotlib")
    if options.cache:
        try:
            options.cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BenchError(f"cannot write {options.cache}: --cache needs a folder ({error.strerror})") from None


def _choose_workloads(options: argparse.Namespace) -> tuple[list[str], np.ndarray | None]:
    asked: list[str] = list(dict.fromkeys(options.workload or ()))
    if options.sizes is None:
        return asked or list(WORKLOADS), None
    columns, sizes = size_file.read(options.sizes)
    suitable = [name for name, workload in WORKLOADS.items() if workload.domain.columns == columns]
    for name in asked:
        if name not in suitable:
            raise BenchError(
                f"{options.sizes} lists {','.join(columns)}, which suits {' and '.join(suitable)}, not {name}"
            )
    return asked or suitable, sizes


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)
