"""Turns measurements into JSON-ready rows and a table."""

import os
import platform
import re
import statistics
from importlib import metadata
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from bench.measure import Result


def rows(workload: str, results: dict[str, Result], ours: str) -> list[dict[str, Any]]:
    baseline = statistics.median(results[ours].seconds)
    return [
        {
            "workload": workload,
            "regime": "warm",
            "contender": name,
            "seconds": result.seconds,
            "median_seconds": statistics.median(result.seconds),
            "time_over_ours": statistics.median(result.seconds) / baseline,
            "compiles": result.compiles,
            "error": result.error,
        }
        for name, result in results.items()
    ]


def table(rows: list[dict[str, Any]]) -> str:
    lines = [("workload", "contender", "median ms", "min to max", "time / ours", "compiles", "error")]
    lines += [
        (
            row["workload"],
            row["contender"],
            f"{1e3 * row['median_seconds']:.1f}",
            f"{1e3 * min(row['seconds']):.1f} to {1e3 * max(row['seconds']):.1f}",
            f"{row['time_over_ours']:.2f}",
            str(row["compiles"]),
            f"{row['error']:.0e}",
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>>>>", widths)) for line in lines
    )


def versions() -> dict[str, str | None]:
    packages = ("raggedshard", "jax", "jaxlib", "equinox", "optax", "numpy")
    return {"python": platform.python_version()} | {name: _version(name) for name in packages}


def hardware(mesh: Mesh) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "system": platform.platform(),
        "cpu": named[1] if named else platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "device_kind": mesh.devices.flat[0].device_kind,
        "devices": mesh.size,
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # Run from a checkout that is not installed.
        return None
