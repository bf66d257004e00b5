"""This process's resident memory, on Linux with glibc."""

import ctypes
import gc
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from bench.harness.errors import BenchError

T = TypeVar("T")

_M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """From now on, large blocks go back to the system when freed, so that resident memory is memory in use."""
    if platform.libc_ver()[0] != "glibc":
        raise BenchError("measuring memory needs Linux with glibc: leave out the parts that measure it")
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)


def now() -> int:
    """In bytes, once garbage is collected and handed back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_of(call: Callable[[], T]) -> tuple[T, int]:
    """The result, and the most bytes that were resident during the call, by the kernel's own account."""
    now()
    Path("/proc/self/clear_refs").write_text("5")
    return call(), _status("VmHWM")


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
