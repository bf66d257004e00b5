"""Workloads at a GPU's size, against an expert's ways: `python -m bench.accelerator`.

With `--compile-only` it needs no GPU, and estimates from the programs that XLA makes for an H100.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from bench.accelerators import estimates, h100, timings, transformer
from bench.harness.errors import BenchError
from bench.harness.flags import json_file
from bench.harness.measure import say

_WORKLOADS = [*transformer.WORKLOADS, *timings.OTHER_WORKLOADS]
# By key, a column's title and the format of its figures.
_TIMED = {"first_call_s": ("first s", ".1f"), "compiles": ("compiles", "d"), "warm_s": ("warm s", ".4f")}
_COUNTED = {
    "kernels": ("kernels", ".0f"),
    "teraflops": ("TFLOP", ".2f"),
    "gigabytes": ("GB moved", ".1f"),
    "waits": ("waits", ".0f"),
    "temporary_gigabytes": ("temp GB", ".2f"),
    "plain_compiles": ("compile", ".1f"),
    "programs": ("programs", "d"),
    "useful": ("useful", ".2f"),
    "milliseconds": ("ms", ".2f"),
}


def _estimated(name: str, dtype: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    if name in timings.OTHER_WORKLOADS:
        found = [estimates.of_model(timings.OTHER_WORKLOADS[name][0], dtype, options.seed, small=options.quick)]
    else:
        found = list(estimates.of_text(transformer.WORKLOADS[name], dtype, options.seed, small=options.quick))
    rows = [one._asdict() | one.counts._asdict() for one in found]
    for row in rows:
        del row["counts"]
        row["time_over_ours"] = row["milliseconds"] / rows[0]["milliseconds"]
    return rows


def report(rows: Sequence[dict[str, Any]], columns: dict[str, tuple[str, str]]) -> str:
    columns = columns | {"time_over_ours": ("over ours", ".2f")}
    lines = [f"{'workload':12}{'dtype':10}{'contender':14}" + "".join(f"{title:>10}" for title, _ in columns.values())]
    for row in rows:
        figures = f"  {row.get('note') or 'it compiled in every pass'}"
        if "time_over_ours" in row:
            shown = ("" if row[key] is None else format(row[key], form) for key, (_, form) in columns.items())
            figures = "".join(f"{figure:>10}" for figure in shown)
        lines.append(f"{row['workload']:12}{row['dtype']:10}{row['contender']:14}{figures}")
    return "\n".join(lines)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accelerator", description=__doc__, allow_abbrev=False)
    add, dtypes = parser.add_argument, ["bfloat16", "float32"]
    add("--compile-only", action="store_true", help="estimate for an H100; it needs jax[cuda13], and no GPU")
    add("--workload", nargs="+", choices=_WORKLOADS, default=_WORKLOADS, help="(default: all)")
    add("--dtype", nargs="+", choices=dtypes, default=dtypes, help="(default: both)")
    add("--devices", type=int, default=1, metavar="N", help="how many of the devices to use (default: 1)")
    add("--batches", type=int, default=7, metavar="N", help="that are timed, each with fresh sizes (default: 7)")
    add("--seed", type=int, default=0, metavar="N", help="for the sizes of the estimates (default: 0)")
    add("--minutes", type=float, default=6.5, metavar="M", help="time no contender later (default: 6.5)")
    add("--json", type=json_file, default=Path("accelerator.json"), metavar="FILE", help="(default: accelerator.json)")
    add("--quick", action="store_true", help="a smoke test, with tiny models, which a CPU can run")
    options = parser.parse_args(arguments)
    if min(options.devices, options.batches) < 1 or not options.minutes > 0:
        parser.error("--devices, --batches and --minutes must be positive")
    if options.compile_only and options.devices > 1:
        parser.error("--compile-only estimates one device")
    return options


def _device_kind(options: argparse.Namespace) -> str:
    if options.compile_only:
        jax.config.update("jax_platforms", "cpu")
        try:
            return h100.mesh().devices.flat[0].device_kind
        except Exception as error:
            raise BenchError(f'XLA cannot compile for an H100 ({error}). Run: pip install "jax[cuda13]"') from error
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    devices = jax.devices()
    if devices[0].platform == "cpu" and not options.quick:
        raise BenchError(
            "JAX sees no accelerator, and these sizes take hours on a CPU. Install its plugin, or pass --compile-only "
            "or --quick"
        )
    if len(devices) < options.devices:
        raise BenchError(f"asked for {options.devices} devices but found {len(devices)}")
    return devices[0].device_kind


def run(options: argparse.Namespace) -> None:
    """The file is written after each workload, so a run that is stopped leaves its figures."""
    deadline = time.monotonic() + 60 * options.minutes
    setting = {"jax": jax.__version__, "kind": _device_kind(options), "devices": options.devices}
    setting |= {"quick": options.quick, "estimated": options.compile_only}
    rows: list[dict[str, Any]] = []
    for dtype in options.dtype:
        for name in options.workload:
            say(f"{name} in {dtype}")
            if options.compile_only:
                found = _estimated(name, dtype, options)
            else:
                contest = timings.contest(name, dtype, options.batches, options.devices, options.quick)
                found = timings.measure(contest, dtype, lambda: time.monotonic() < deadline)
            rows += [{"workload": name, "dtype": dtype, **row} for row in found]
            options.json.write_text(json.dumps({**setting, "rows": rows}, indent=2))
            jax.clear_caches()
    method = ", estimated by roofline" if options.compile_only else ""
    print(f"JAX {setting['jax']}, {options.devices} x {setting['kind']}{method}\n")
    print(report(rows, _COUNTED if options.compile_only else _TIMED))
    if any(row.get("wrong") for row in rows):
        raise BenchError("some answers differ, and those contenders were not timed")


if __name__ == "__main__":
    try:
        run(parse(sys.argv[1:]))
    except BenchError as error:
        sys.exit(f"error: {error}")
