"""Inverse fourth roots of 40 matrices from 8 to 1,024 wide, as Shampoo needs them: `python -m bench.roots`."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.harness.flags import parse_study
from bench.harness.measure import warm

_NEWTON_STEPS = 10  # Enough for the condition of these matrices, which is at most about 5.
_TOLERANCE = 1e-4
_LOOP = "loop"


@jax.jit
def newton(a: jax.Array) -> jax.Array:
    """The coupled iteration, in which `residual` tends to the identity. It is all matrix products."""
    identity, scale = jnp.eye(a.shape[0], dtype=a.dtype), jnp.abs(a).sum(axis=1).max()

    def step(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        root, residual = state
        factor = (5 * identity - residual) / 4
        square = factor @ factor
        return root @ factor, square @ square @ residual

    return jax.lax.fori_loop(0, _NEWTON_STEPS, step, (identity * scale**-0.25, a / scale))[0]


@jax.jit
def eigh(a: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(a)
    return vectors * values**-0.25 @ vectors.T


def make_matrices(widths: list[int]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    samples = [rng.standard_normal((n, n), np.float32) for n in widths]
    return [x @ x.T / len(x) + np.eye(len(x), dtype=np.float32) for x in samples]


def contenders(root: Any, matrices: list[np.ndarray], mesh: Mesh) -> dict[str, Callable[[list[Any]], Any]]:
    """Each takes the matrices from the host, narrowest first, and returns when their roots are back there."""
    devices, count = list(mesh.devices.flat), len(matrices)
    # Round-robin gives each device the same number of matrices. Which ones depends on the order that they come in.
    rank = np.arange(count)[::-1]
    owners = {"spread": rank % len(devices), "large together": rank // -(-count // len(devices))}

    def round_robin(owners: np.ndarray, matrices: list[Any]) -> Any:
        return jax.device_get([root(jax.device_put(a, devices[owner])) for a, owner in zip(matrices, owners)])

    return {
        "rs.tree_map": lambda matrices: rs.tree_map(root, matrices, mesh=mesh, padding="none"),
        "rs.distribute": lambda ms: jax.device_get(rs.distribute([partial(root, a) for a in ms], mesh=mesh)),
        _LOOP: lambda matrices: jax.device_get([root(a) for a in matrices]),
        **{f"round-robin, {name}": partial(round_robin, found) for name, found in owners.items()},
    }


def measure(root: Any, matrices: list[np.ndarray], mesh: Mesh, repeats: int) -> list[dict[str, Any]]:
    runners = contenders(root, matrices, mesh)
    results = warm(runners, runners[_LOOP], [matrices], repeats, _TOLERANCE)
    medians = {name: statistics.median(result.seconds) for name, result in results.items()}
    return [
        {
            "method": root.__name__,
            "contender": name,
            "seconds": result.seconds,
            "median_seconds": medians[name],
            "speed_over_loop": medians[_LOOP] / medians[name],
            "speed_over_round_robin": medians["round-robin, large together"] / medians[name],
            "compiles": result.compiles,
            "error": result.error,
        }
        for name, result in results.items()
    ]


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        ("method", "contender", "median ms", "min to max", "speed / loop", "/ large together", "compiles", "error")
    ]
    lines += [
        (
            row["method"],
            row["contender"],
            f"{1e3 * row['median_seconds']:.1f}",
            f"{1e3 * min(row['seconds']):.1f} to {1e3 * max(row['seconds']):.1f}",
            f"{row['speed_over_loop']:.2f}",
            f"{row['speed_over_round_robin']:.2f}",
            str(row["compiles"]),
            f"{row['error']:.0e}",
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join([*map(str.ljust, line[:2], widths), *map(str.rjust, line[2:], widths[2:])]) for line in lines
    )


def parse(arguments: list[str]) -> argparse.Namespace:
    return parse_study(
        arguments, "roots", __doc__, repeats=5, of="timed passes", quick="one pass over 3 small matrices"
    )


def run(options: argparse.Namespace) -> None:
    devices = jax.devices()[: options.devices]
    if len(devices) < options.devices:
        raise BenchError(f"asked for {options.devices} devices but found {len(devices)}: pass --devices {len(devices)}")
    widths = [8, 8, 8] if options.quick else np.geomspace(8, 1024, 40).round().astype(int).tolist()
    matrices, mesh = make_matrices(widths), Mesh(np.array(devices), ("data",))
    rows = [row for root in (newton, eigh) for row in measure(root, matrices, mesh, options.repeats)]
    setting = {"jax": jax.__version__, "devices": len(devices), "kind": devices[0].device_kind, "cores": os.cpu_count()}
    print(
        f"Warm, {len(widths)} matrices from {widths[0]} to {widths[-1]:,} wide, JAX {setting['jax']}, "
        f"{setting['devices']} x {setting['kind']}, {setting['cores']} cores\n\n{table(rows)}"
    )
    if options.json:
        options.json.write_text(json.dumps({**setting, "widths": widths, "rows": rows}, indent=2))


if __name__ == "__main__":
    chosen = parse(sys.argv[1:])
    jax.config.update("jax_num_cpu_devices", chosen.devices)
    try:
        run(chosen)
    except BenchError as error:
        sys.exit(f"error: {error}")
