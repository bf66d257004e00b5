"""What progress bars add to a long scan: `python -m bench.progress`."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from bench.harness import measure
from bench.harness.errors import BenchError
from raggedshard import progress

STEP_SECONDS = 1e-4
WIDTH = 256


def _scanner(scan: Callable[..., Any], steps: int, devices: int) -> measure.Runner:
    """From a batch of the state and a count of rounds, to the state after a scan. A step does that many rounds."""

    def on_device(state: jax.Array, rounds: jax.Array) -> jax.Array:
        def step(state: jax.Array, _: None) -> tuple[jax.Array, None]:
            # The state drifts, so the answer tells how many steps ran.
            return state + 1e-3 * lax.fori_loop(0, rounds, lambda _, x: jnp.cos(x), state), None

        return scan(step, state, length=steps)[0]

    mesh, rows = Mesh(np.array(jax.devices()[:devices]), ("data",)), PartitionSpec("data")
    compiled = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows))

    def run(batch: list[Any]) -> Any:
        answer = jax.block_until_ready(compiled(*batch))
        jax.effects_barrier()
        return answer

    return run


def _rounds_per_step(state: np.ndarray) -> np.int32:
    """How many rounds take `STEP_SECONDS` on one device."""
    steps, rounds = 100, np.int32(100)
    run, seconds = _scanner(lax.scan, steps, 1), []
    for _ in range(6):
        start = time.perf_counter()
        run([state[:1], rounds])
        seconds.append(time.perf_counter() - start)
    return np.int32(max(1, round(int(rounds) * steps * STEP_SECONDS / min(seconds))))


def compare(steps: int, devices: int, repeats: int) -> str:
    """Time both scans in turns, check their answers, and describe the medians."""
    state = np.random.default_rng(0).random((devices, WIDTH), np.float32)
    runners = {"plain": _scanner(lax.scan, steps, devices), "bars": _scanner(progress.scan, steps, devices)}
    results = measure.warm(runners, runners["plain"], [[state, _rounds_per_step(state)]], repeats, 1e-6)
    plain, bars = (statistics.median(results[name].seconds) for name in runners)
    return (
        f"{steps} steps of {plain / steps * 1e3:.3f} ms on {devices} {jax.default_backend()} device(s), median of "
        f"{repeats}: lax.scan {plain:.3f} s, rs.progress.scan {bars:.3f} s, overhead {bars / plain - 1:+.1%}"
    )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.progress", description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="on CPU, at most one per core (default: 2)")
    parser.add_argument("--quick", action="store_true", help="one short run, to see that it works")
    options = parser.parse_args(arguments)
    if options.devices < 1:
        parser.error("--devices must be at least 1")
    jax.config.update("jax_num_cpu_devices", options.devices)
    steps, repeats = (500, 1) if options.quick else (10_000, 15)
    try:
        print(compare(steps, min(options.devices, jax.device_count()), repeats))
    except BenchError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
