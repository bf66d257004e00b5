"""Four workloads at a GPU's size, against an expert's ways, in one process: `python -m bench.accelerator`."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from bench.harness.errors import BenchError
from bench.harness.flags import json_file
from bench.harness.measure import Runner, check, count_compiles, say
from bench.peers import contenders
from bench.peers.contenders import LOOP, OURS, Contender
from bench.workloads import catalogue
from bench.workloads.catalogue import Workload
from bench.workloads.language_models import BERT, Decoder, Encoder

_CHECKED = 2  # Items that the loop runs, for a compile each.
_BFLOAT16_TOLERANCE = 0.1  # It has 8 bits, and the contenders round in different places.


class Case(NamedTuple):
    workload: Workload
    peers: tuple[str, ...]  # The likely best first, since time may run out.


_SENTENCES = replace(catalogue.SENTENCES, make_model=lambda key, longest: Encoder(key, max(512, longest), BERT))
_TRAINING = replace(catalogue.NEXT_TOKENS, make_model=lambda key, _: Decoder(key, BERT._replace(layers=4)))
_PHOTOS = replace(catalogue.RESNET, make_item=lambda rng, size: rng.standard_normal((3, *size), dtype=np.float32))
CASES = {
    "sentences": Case(Workload(_SENTENCES, 1024), ("packed", "batch-max", "sorted")),
    "training": Case(Workload(_TRAINING, 512, training=True), ("packed", "batch-max", "sorted")),
    "resnet": Case(Workload(_PHOTOS, 64), ("powers-of-two", "batch-max")),
    "graphs": Case(Workload(catalogue.GRAPHS, 4096), ("joined", "batch-max")),
}


def _as(dtype: Any, tree: Any) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype) if eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def _inputs(workload: Workload, dtype: str, quick: bool) -> tuple[Any, list[Any]]:
    """The model and one batch. Its sizes are the same in every pass, which spares the peers their later compiles."""
    table = np.array(workload.domain.quick_sizes) if quick else None
    (sizes,) = workload.draw_sizes(0, 1, 6 if quick else workload.batch_size, table)
    return _as(dtype, workload.model(0, sizes)), _as(jnp.dtype(dtype), workload.items(0, 0, sizes))


def _timed(run: Runner, items: list[Any]) -> tuple[Any, float, int]:
    with count_compiles() as compiles:
        start = time.perf_counter()
        answer = run(items)
        return answer, time.perf_counter() - start, len(compiles)


def measure(name: str, dtype: str, options: argparse.Namespace, has_time: Callable[[], bool]) -> list[dict[str, Any]]:
    """A row for each contender. Ours is checked against the loop on a few items, and the peers against ours on all."""
    workload, peers = CASES[name]
    workload = workload.miniature() if options.quick else workload
    model, items = _inputs(workload, dtype, options.quick)
    tolerance = contenders.tolerance(workload) if dtype == "float32" else _BFLOAT16_TOLERANCE

    def on_host(answer: Any) -> Any:
        return _as(np.float32, jax.device_get(answer))

    rows: dict[str, dict[str, Any]] = {who: {"contender": who, "note": "out of time"} for who in (OURS, *peers)}
    runners, expected = {}, None
    for who in rows:
        if not has_time():
            break
        say(f"{name} in {dtype}: {who}")
        run = contenders.make(Contender(who, options.devices), workload, model)
        answer, seconds, compiles = _timed(run, items)
        try:
            if who == OURS:
                expected, few = on_host(answer), items[:_CHECKED]
                ours = on_host(run(few)) if workload.training else expected[:_CHECKED]
                error = check(who, ours, on_host(contenders.make(LOOP, workload, model)(few)), tolerance)
            else:
                error = check(f"{who}, against {OURS}", on_host(answer), expected, tolerance)
        except BenchError as wrong:  # The other workloads still run, since a GPU's time is scarce.
            rows[who] |= {"note": str(wrong), "wrong": True}
            continue
        runners[who] = run
        rows[who] |= {"note": "", "first_call_s": seconds, "compiles": compiles, "error": error, "seconds": []}
    for repeat in range(options.repeats):
        for who in list(runners)[:: -1 if repeat % 2 else 1]:
            _, seconds, compiles = _timed(runners[who], items)
            rows[who]["compiles"] += compiles
            rows[who]["seconds"] += [] if compiles else [seconds]
    warm = {who: statistics.median(row["seconds"]) for who, row in rows.items() if row.get("seconds")}
    for who, seconds in warm.items():
        rows[who] |= {"warm_s": seconds, "time_over_ours": seconds / warm.get(OURS, np.nan)}
    return [{"workload": name, "dtype": dtype, **row} for row in rows.values()]


def report(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"{'workload':11}{'dtype':10}{'contender':15}{'first s':>9}{'compiles':>9}{'warm ms':>10}{'over ours':>10}"
    ]
    for row in rows:
        figures = f"  {row['note'] or 'it compiled in every pass'}"
        if "warm_s" in row:
            figures = f"{row['first_call_s']:9.1f}{row['compiles']:9}{1e3 * row['warm_s']:10.1f}"
            figures += f"{row['time_over_ours']:10.2f}"
        lines.append(f"{row['workload']:11}{row['dtype']:10}{row['contender']:15}{figures}")
    return "\n".join(lines)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accelerator", description=__doc__, allow_abbrev=False)
    add, dtypes = parser.add_argument, ["bfloat16", "float32"]
    add("--workload", nargs="+", choices=list(CASES), default=list(CASES), help="(default: all)")
    add("--dtype", nargs="+", choices=dtypes, default=dtypes, help="(default: both)")
    add("--devices", type=int, default=1, metavar="N", help="how many of the devices to use (default: 1)")
    add("--repeats", type=int, default=7, metavar="N", help="timed passes (default: 7)")
    add("--minutes", type=float, default=6.5, metavar="M", help="start no contender later (default: 6.5)")
    add("--json", type=json_file, default=Path("accelerator.json"), metavar="FILE", help="(default: accelerator.json)")
    add("--quick", action="store_true", help="a smoke test, with tiny models, which a CPU can run")
    options = parser.parse_args(arguments)
    if min(options.devices, options.repeats) < 1 or not options.minutes > 0:
        parser.error("--devices, --repeats and --minutes must be positive")
    return options


def run(options: argparse.Namespace) -> None:
    """The file is written after each workload, so a run that is stopped leaves its figures."""
    deadline, device = time.monotonic() + 60 * options.minutes, jax.devices()[0]
    if device.platform == "cpu" and not options.quick:
        raise BenchError(
            "JAX sees no accelerator, and these sizes take hours on a CPU. Install its plugin, or pass --quick"
        )
    setting = {"jax": jax.__version__, "kind": device.device_kind, "devices": options.devices, "quick": options.quick}
    rows: list[dict[str, Any]] = []
    for dtype in options.dtype:
        for name in options.workload:
            rows += measure(name, dtype, options, lambda: time.monotonic() < deadline)
            options.json.write_text(json.dumps({**setting, "rows": rows}, indent=2))
            jax.clear_caches()
    print(f"JAX {setting['jax']}, {options.devices} x {setting['kind']}\n\n{report(rows)}")
    if any(row.get("wrong") for row in rows):
        raise BenchError("some answers differ, and those contenders were not timed")


if __name__ == "__main__":
    try:
        run(parse(sys.argv[1:]))
    except BenchError as error:
        sys.exit(f"error: {error}")
