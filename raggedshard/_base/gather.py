"""Collect host arrays from every process, bit for bit, whatever JAX's default precision."""

import hashlib
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from raggedshard._base.errors import RaggedError


def _exchange(data: bytes) -> np.ndarray:
    """A row of bytes per process. All must send equally many."""
    own = np.frombuffer(data, np.uint8)
    if jax.process_count() == 1 or not data:
        return np.tile(own, (jax.process_count(), 1))
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.process_allgather(own))


def gather(read: Callable[[], dict[str, np.ndarray]]) -> list[np.ndarray]:
    """The named arrays that `read` gives, each stacked over the processes.

    If it raises in one process, or the processes' arrays differ in form, all raise, so that none waits for ever.
    """
    try:
        arrays = read()
    except Exception:
        _exchange(hashlib.sha256().digest())
        raise
    form = "[" + ", ".join(f"{name}: {x.dtype.name}{list(x.shape)}" for name, x in arrays.items()) + "]"
    digests = _exchange(hashlib.sha256(form.encode()).digest())
    others = np.flatnonzero((digests != digests[jax.process_index()]).any(axis=1))
    if len(others):
        raise RaggedError(
            f"Process {others[0]} failed, or passed other leaves than process {jax.process_index()}, which has "
            f"{form}. Every process must pass the same structure, shapes and dtypes."
        )
    rows = _exchange(b"".join(x.tobytes() for x in arrays.values()))
    ends = np.cumsum([x.nbytes for x in arrays.values()], dtype=np.int64)
    return [
        np.frombuffer(bytearray(rows[:, end - x.nbytes : end].tobytes()), x.dtype).reshape(len(rows), *x.shape)
        for x, end in zip(arrays.values(), ends)
    ]
