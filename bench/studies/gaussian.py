"""Gaussian-process likelihoods of 200 series of 39 lengths, and their gradients: `python -m bench.gaussian`."""

import argparse
import json
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from bench.harness import processes
from bench.harness.errors import BenchError
from bench.harness.flags import parse_study
from bench.harness.measure import check, count_compiles, say

_OURS, _LOOP = "raggedshard", "loop"
_TOLERANCE = 1e-3
_TARGET = 3  # How many times as fast as the loop, from cold.
_WARM_CALLS = 9

Series = tuple[np.ndarray, np.ndarray]


class Run(NamedTuple):
    """One contender in one fresh process."""

    cold_seconds: float
    warm_seconds: float  # The median of the later calls.
    compiles: int  # In all calls.
    answers: list[Any]  # Of the first call and the last.


def log_likelihood(parameters: jax.Array, series: Series) -> jax.Array:
    """With a squared-exponential kernel. The parameters are the logarithms of its amplitude, scale and noise."""
    times, values = series
    amplitude, scale, noise = jnp.exp(parameters)
    kernel = amplitude**2 * jnp.exp(-0.5 * ((times[:, None] - times) / scale) ** 2)
    factor = jnp.linalg.cholesky(kernel + noise**2 * jnp.eye(times.shape[0]))
    white = jax.scipy.linalg.solve_triangular(factor, values, lower=True)
    return -0.5 * white @ white - jnp.log(jnp.diag(factor)).sum() - 0.5 * times.shape[0] * np.log(2 * np.pi)


def make_series(lengths: list[int], count: int) -> list[Series]:
    """Noisy waves at random times. Each of `lengths` is about as common as the others."""
    rng = np.random.default_rng(0)
    times = [np.sort(10 * rng.random(n, np.float32)) for n in rng.permutation(np.resize(lengths, count))]
    return [(t, np.sin(t) + 0.3 * rng.standard_normal(len(t), np.float32)) for t in times]


def run_here(contender: str, series: list[Series], devices: int, warm_calls: int) -> Run:
    """Each call takes the series from the host, and returns when every value and gradient is back there."""
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_compilation_cache", False)
    parameters = jax.device_put(np.log(np.array([1.0, 1.5, 0.5], np.float32)))
    one = jax.value_and_grad(log_likelihood)
    jitted, mapped = jax.jit(one), rs.map(one, in_axes=(None, 0))
    seconds, answers = [], []
    with count_compiles() as compiles:
        for _ in range(1 + warm_calls):
            start = time.perf_counter()
            if contender == _OURS:
                answer = mapped(parameters, series)
            else:
                answer = jax.device_get([jitted(parameters, item) for item in series])
            seconds.append(time.perf_counter() - start)
            answers.append(answer)
    return Run(seconds[0], statistics.median(seconds[1:]), len(compiles), [answers[0], answers[-1]])


def measure(series: list[Series], devices: int, repeats: int, warm_calls: int) -> list[dict[str, Any]]:
    """The contenders take turns. A time counts only once its answers have matched the loop's first."""
    runs: dict[str, list[Run]] = {_LOOP: [], _OURS: []}
    errors = dict.fromkeys(runs, 0.0)
    for repeat in range(repeats):
        for name in list(runs)[:: -1 if repeat % 2 else 1]:
            say(f"{name}, run {repeat + 1} of {repeats}")
            with ProcessPoolExecutor(1, processes.CONTEXT) as fresh:
                found = fresh.submit(run_here, name, series, devices, warm_calls).result()
            expected = (runs[_LOOP] or [found])[0].answers[0]
            errors[name] = max(errors[name], *(check(name, answer, expected, _TOLERANCE) for answer in found.answers))
            runs[name].append(found)
    return [
        {
            "contender": name,
            "cold_seconds": [run.cold_seconds for run in found],
            "warm_seconds": [run.warm_seconds for run in found],
            "compiles": max(run.compiles for run in found),
            "error": errors[name],
        }
        for name, found in runs.items()
    ]


def report(loop: dict[str, Any], ours: dict[str, Any]) -> str:
    def spread(seconds: list[float], unit: float) -> str:
        return f"{unit * statistics.median(seconds):.2f} ({unit * min(seconds):.2f} to {unit * max(seconds):.2f})"

    lines = [f"{'contender':12}{'cold s':>26}{'warm ms':>28}{'compiles':>10}{'error':>7}"]
    for row in (loop, ours):
        times = f"{spread(row['cold_seconds'], 1):>26}{spread(row['warm_seconds'], 1e3):>28}"
        lines.append(f"{row['contender']:12}{times}{row['compiles']:10}{row['error']:7.0e}")
    cold, warm = (
        statistics.median(loop[key]) / statistics.median(ours[key]) for key in ("cold_seconds", "warm_seconds")
    )
    verdict = "met" if cold >= _TARGET and ours["compiles"] == 1 else "missed"
    lines.append(f"\nThe loop's time over ours: {cold:.2f} from cold, {warm:.2f} warm")
    lines.append(f"One compile, and {_TARGET} times as fast from cold: {verdict}")
    return "\n".join(lines)


def parse(arguments: list[str]) -> argparse.Namespace:
    return parse_study(
        arguments,
        "gaussian",
        __doc__,
        repeats=5,
        of="fresh processes for each contender",
        quick="one run on 6 series of 3 lengths",
    )


def run(options: argparse.Namespace) -> None:
    lengths, count = ([3, 4, 7], 6) if options.quick else (np.linspace(20, 120, 39).round().astype(int).tolist(), 200)
    jax.config.update("jax_num_cpu_devices", options.devices)
    processes.preload("jax", "raggedshard")
    rows = measure(make_series(lengths, count), options.devices, options.repeats, 1 if options.quick else _WARM_CALLS)
    devices = jax.devices()
    setting = {"jax": jax.__version__, "devices": len(devices), "kind": devices[0].device_kind, "cores": os.cpu_count()}
    print(
        f"{count} series of {len(lengths)} lengths from {lengths[0]} to {lengths[-1]}, JAX {setting['jax']}, "
        f"{setting['devices']} x {setting['kind']}, {setting['cores']} cores\n\n{report(*rows)}"
    )
    if options.json:
        options.json.write_text(json.dumps({**setting, "lengths": lengths, "rows": rows}, indent=2))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share an accelerator.
    try:
        run(parse(sys.argv[1:]))
    except BenchError as error:
        sys.exit(f"error: {error}")
