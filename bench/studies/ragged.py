"""The sums of a million short lists, as an `rs.Ragged` and by hand: `python -m bench.ragged`."""

import argparse
import functools
import json
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.harness.flags import parse_study
from bench.harness.measure import say, warm

_OURS, _PEER = "raggedshard", "by hand"
_TOLERANCE = 1e-5
_TARGET = 0.8  # Of the peer's speed.

LENGTHS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "1 to 16": lambda rng, count: rng.integers(1, 17, count),
    "0 to 16": lambda rng, count: rng.integers(0, 17, count),
    "geometric": lambda rng, count: rng.geometric(1 / 8, count),
}


def make_lists(name: str, count: int, seed: int) -> list[np.ndarray]:
    """Values and offsets."""
    rng = np.random.default_rng(seed)
    offsets = np.append(0, LENGTHS[name](rng, count).cumsum())
    return [rng.standard_normal(offsets[-1], np.float32), offsets]


@functools.partial(jax.jit, static_argnums=2)
def _segment_sums(values: jax.Array, owners: jax.Array, count: int) -> jax.Array:
    return jax.ops.segment_sum(values, owners, count, indices_are_sorted=True)


def by_hand(lists: list[np.ndarray]) -> np.ndarray:
    """It compiles for each total length, which the timing leaves out."""
    values, offsets = lists
    owners = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    return np.asarray(_segment_sums(values, owners, len(offsets) - 1))


def reference(lists: list[np.ndarray]) -> np.ndarray:
    values, offsets = lists
    return np.diff(np.append(0, values.cumsum(dtype=np.float64))[offsets]).astype(np.float32)


def measure(name: str, count: int, batches: int, repeats: int) -> dict[str, Any]:
    """Each call starts from values and offsets on the host, and ends with the sums there."""
    say(f"lengths {name}")
    jax.clear_caches()
    mapped = rs.map(jnp.sum, out="stack")
    runners = {_PEER: by_hand, _OURS: lambda lists: np.asarray(mapped(rs.Ragged(*lists)))}
    found = warm(runners, reference, [make_lists(name, count, seed) for seed in range(batches)], repeats, _TOLERANCE)
    return {
        "lengths": name,
        "seconds": {who: [seconds / batches for seconds in one.seconds] for who, one in found.items()},
        "speeds": [theirs / ours for theirs, ours in zip(found[_PEER].seconds, found[_OURS].seconds)],
        "compiles": {who: one.compiles for who, one in found.items()},
        "error": found[_OURS].error,
    }


def report(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'lengths':10}{'by hand, ms':>13}{'ours, ms':>10}{'speed':>22}{'compiles':>10}{'error':>7}  {_TARGET}"]
    for row in rows:
        theirs, ours = (1e3 * statistics.median(row["seconds"][who]) for who in (_PEER, _OURS))
        speed = statistics.median(speeds := row["speeds"])
        spread = f"{speed:.2f} ({min(speeds):.2f} to {max(speeds):.2f})"
        lines.append(
            f"{row['lengths']:10}{theirs:13.1f}{ours:10.1f}{spread:>22}{row['compiles'][_OURS]:10}{row['error']:7.0e}"
            f"  {'met' if speed >= _TARGET else 'missed'}"
        )
    return "\n".join(lines)


def parse(arguments: list[str]) -> argparse.Namespace:
    return parse_study(
        arguments,
        "ragged",
        __doc__,
        repeats=9,
        of="timed passes over three sets of lists",
        quick="one pass over 40,000 lists",
    )


def run(options: argparse.Namespace) -> None:
    count, batches = (40_000, 1) if options.quick else (10**6, 3)
    jax.config.update("jax_num_cpu_devices", options.devices)
    rows = [measure(name, count, batches, options.repeats) for name in LENGTHS]
    devices = jax.devices()
    setting = {"jax": jax.__version__, "devices": len(devices), "kind": devices[0].device_kind, "cores": os.cpu_count()}
    print(
        f"{count:,} lists, JAX {setting['jax']}, {setting['devices']} x {setting['kind']}, {setting['cores']} cores"
        f"\n\n{report(rows)}"
    )
    if options.json:
        options.json.write_text(json.dumps({**setting, "lists": count, "rows": rows}, indent=2))


if __name__ == "__main__":
    try:
        run(parse(sys.argv[1:]))
    except BenchError as error:
        sys.exit(f"error: {error}")
