"""What a run was made on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax


def versions() -> dict[str, str | None]:
    packages = ("raggedshard", "jax", "jaxlib", "equinox", "optax", "numpy", "torch")
    return {"python": platform.python_version()} | {name: _version(name) for name in packages}


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "system": platform.platform(),
        "cpu": named[1] if named else platform.machine(),
        "cores": cores(),
        "device_kind": jax.devices()[0].device_kind,
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # An optional package, or a checkout that is not installed.
        return None
