"""The command line: flags, and the run that they ask for."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from bench import inference, measure, report, size_file, training
from bench.errors import BenchError
from bench.workloads import WORKLOADS, Workload

_OURS = "raggedshard"
_REFERENCE = "loop"
_PEERS = [name for name in inference.CONTENDERS | training.CONTENDERS if name != _OURS]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time raggedshard and its peers on batches of 64 items of mixed sizes.",
        allow_abbrev=False,
    )
    add, count = parser.add_argument, _at_least(1)
    add("--workload", nargs="+", choices=WORKLOADS, help="default: all, or all that suit --sizes")
    add("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="whom to compare with (default: all)")
    add("--devices", type=count, default=2, metavar="N", help="virtual if on a CPU (default: 2)")
    add("--sizes", type=Path, metavar="FILE", help="CSV headed 'length' or 'height,width' (divided by 4)")
    add("--batches", type=count, metavar="N", help="batches in a pass (default: 8)")
    add("--repeats", type=count, metavar="N", help="timed passes (default: 5)")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="for sizes, data and weights (default: 0)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--quick", action="store_true", help="a smoke test: one pass over one batch of 3 items")
    options = parser.parse_args(arguments)
    options.batch_size = 3 if options.quick else 64
    options.batches = options.batches or (1 if options.quick else 8)
    options.repeats = options.repeats or (1 if options.quick else 5)
    return options


def run(options: argparse.Namespace) -> None:
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise BenchError(f"cannot write {options.json}: --json needs a file name in a folder that exists")
    names, file_sizes = _choose_workloads(options)
    mesh = _mesh(options.devices)
    rows = []
    for name in names:
        print(name, file=sys.stderr)
        rows += report.rows(name, _measure(WORKLOADS[name], file_sizes, mesh, options), _OURS)
        jax.clear_caches()  # The loop leaves hundreds of programs behind.
    hardware = report.hardware(mesh)
    print(
        f"Warm, {options.batches} x {options.batch_size} items, seed {options.seed}, JAX {jax.__version__}, "
        f"{mesh.size} x {hardware['device_kind']}, {hardware['cores']} cores of {hardware['cpu']}\n"
    )
    print(report.table(rows))
    if options.json:
        settings = {key: getattr(options, key) for key in ("seed", "batches", "batch_size", "repeats")}
        settings["sizes"] = options.sizes.name if options.sizes else None
        document = {"versions": report.versions(), "hardware": hardware, "settings": settings, "rows": rows}
        options.json.write_text(json.dumps(document, indent=2) + "\n")


def _measure(
    workload: Workload, file_sizes: np.ndarray | None, mesh: Mesh, options: argparse.Namespace
) -> dict[str, measure.Result]:
    model, batches = workload.build(options.seed, options.batches, options.batch_size, file_sizes)
    task = training if workload.training else inference
    runners = {
        name: make(model, workload.domain, mesh)
        for name, make in task.CONTENDERS.items()
        if name == _OURS or name in options.peers
    }
    reference = runners.get(_REFERENCE) or task.CONTENDERS[_REFERENCE](model, workload.domain, mesh)
    return measure.warm(runners, reference, batches, options.repeats, task.TOLERANCE)


def _choose_workloads(options: argparse.Namespace) -> tuple[list[str], np.ndarray | None]:
    asked: list[str] = list(dict.fromkeys(options.workload or ()))
    if options.sizes is None:
        return asked or list(WORKLOADS), None
    columns, sizes = size_file.read(options.sizes)
    suitable = [name for name, workload in WORKLOADS.items() if workload.domain.columns == columns]
    if not suitable:
        raise BenchError(f"{options.sizes} lists {','.join(columns)}, which suits no workload")
    for name in asked:
        if name not in suitable:
            raise BenchError(
                f"{options.sizes} lists {','.join(columns)}, which suits {' and '.join(suitable)}, not {name}"
            )
    return asked or suitable, sizes


def _mesh(count: int) -> Mesh:
    devices = jax.devices()
    if len(devices) < count:
        raise BenchError(f"asked for {count} devices but found {len(devices)}: pass --devices {len(devices)}")
    return Mesh(np.array(devices[:count]), ("data",))


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer
