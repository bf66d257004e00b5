"""What the examples share: setting JAX up, reading photos, and comparing with the plain loop."""

import importlib.resources
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from PIL import Image, ImageOps


def set_up_jax(cpu_devices: int = 4) -> None:
    """Call before JAX computes anything."""
    # With an accelerator, JAX uses that and these CPU devices stay idle.
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    # Accelerators multiply in reduced precision by default, which would swamp the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    print(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}")


def read_photo(path: Path) -> np.ndarray:
    """A (3, height, width) array of values from 0 to 1. Transparent parts become white."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # Pillow would clip these to 8 bits, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.ascontiguousarray(np.asarray(image)[..., :3].transpose(2, 0, 1), np.float32) / 255


def load_photos(folder: Path | None) -> dict[str, np.ndarray]:
    """The photos in `folder` by file name. By default, those that ship with scikit-image."""
    if folder is None:
        folder = Path(str(importlib.resources.files("skimage"))) / "data"
        paths = [*folder.glob("*.png"), *folder.glob("*.jpg")]
    elif folder.is_dir():
        paths = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    else:
        sys.exit(f"{folder} is not a folder. Name a folder of images, or none for the sample photos.")

    photos = {}
    for path in sorted(paths):
        try:
            photos[path.name] = read_photo(path)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"Skipping {path.name}: {error}", file=sys.stderr)
    if not photos:
        sys.exit(f"{folder} holds no readable images. Subfolders are not searched.")
    return photos


def measure(name: str, run: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    """Calls `run` twice, prints a row of its compiles and times, and returns its results."""
    compiles = []

    def count(event: str, duration_secs: float, **_: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(count)
    row, results = f"{name:<8}", []
    for _ in ("first", "warm"):
        compiles.clear()
        start = time.perf_counter()
        results = run()
        row += f"{time.perf_counter() - start:>10.2f} s{len(compiles):>10}"
    jax.monitoring.unregister_event_duration_listener(count)
    print(row)
    return results


def compare_with_loop(
    model: Callable[..., Any], mapped: Any, items: list[np.ndarray], *, tolerance: float
) -> list[np.ndarray]:
    """Returns `mapped(items)`, after printing its plan and timing it against a loop over `model`.

    Exits with an error if the two differ by more than `tolerance`.
    """
    print(f"\n{len(items)} items have {len({x.shape for x in items})} shapes.\n\n{mapped.plan(items)}\n")

    jitted = eqx.filter_jit(model)
    print(f"{'':<8}{'first call':>12}{'compiles':>10}{'warm call':>12}{'compiles':>10}")
    results = measure("rs.map", lambda: mapped(items))
    expected = measure("loop", lambda: jax.device_get([jitted(item) for item in items]))

    difference = np.max([np.abs(a - b).max() for a, b in zip(results, expected, strict=True)])
    print(f"\nLargest difference from the loop: {difference:.1e}")
    if not difference <= tolerance:  # NaN fails too.
        sys.exit(f"That is more than the tolerance of {tolerance:.0e}.")
    return results
