"""Agreement between the processes of a mesh. Every one of them must make these calls, in the same order."""

import contextlib
import functools
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_key, stored_data
from raggedshard._core.mesh import entered, processes_of
from raggedshard._hosts import liveness
from raggedshard._jax import compat

T = TypeVar("T")

_FIRST_ROUND = 2**13  # Bytes. A longer message takes a second round.


@functools.lru_cache(maxsize=64)
def _replicator(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


def to_host(array: object) -> np.ndarray:
    """All of an array, even if other processes hold parts of it. A key comes as its data."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    with compat.eagerly(), liveness.explaining_loss():
        if not (array.is_fully_addressable or array.is_fully_replicated):
            mesh = getattr(array.sharding, "mesh")  # noqa: B009
            with entered(mesh):
                array = _replicator(mesh)(array)
        return jax.device_get(stored_data(array))


def replicate(array: object, mesh: Mesh) -> jax.Array:
    """This process's value, on its own devices of the mesh. Unlike `device_put`, it sends nothing to others."""
    host = to_host(array).copy()
    placed = jax.make_array_from_callback(host.shape, NamedSharding(mesh, PartitionSpec()), lambda _: host)
    return compat.wrap_keys(placed, array.dtype) if isinstance(array, jax.Array) and is_key(array.dtype) else placed


@functools.lru_cache(maxsize=64)
def _one_device_each(mesh: Mesh) -> NamedSharding:
    devices = {device.process_index: device for device in mesh.devices.flat}
    line = Mesh(np.array([devices[process] for process in processes_of(mesh)]), ("process",))
    return NamedSharding(line, PartitionSpec("process"))


def _all_rows(sharding: NamedSharding, row: np.ndarray) -> np.ndarray:
    with compat.eagerly():
        return to_host(jax.make_array_from_callback((sharding.num_devices, len(row)), sharding, lambda _: row[None]))


def _gather(mesh: Mesh, message: bytes) -> list[bytes]:
    sharding = _one_device_each(mesh)
    room = _FIRST_ROUND
    framed = len(message).to_bytes(8, "little") + message
    while True:
        row = np.frombuffer(framed[:room].ljust(room, b"\0"), np.uint8)
        rows = liveness.exchange(processes_of(mesh), functools.partial(_all_rows, sharding, row))
        ends = [8 + int.from_bytes(row[:8].tobytes(), "little") for row in rows]
        if max(ends) <= room:
            return [row[8:end].tobytes() for row, end in zip(rows, ends)]
        room = 1 << max(ends).bit_length()


class _Failure(NamedTuple):
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        with contextlib.suppress(Exception):
            return cls(text, pickle.dumps(error))
        return cls(text, b"")

    def error(self, process: int) -> Exception:
        error: Exception = RaggedError(self.text)
        with contextlib.suppress(Exception):  # Not every exception can be built again from its arguments.
            error = pickle.loads(self.pickled)
        error.add_note(f"raggedshard: raised in process {process}.")
        return error


def agree(mesh: Mesh, make: Callable[[], T]) -> list[T]:
    """What `make` returns in each process. If it raises in any, it raises in all, so that none is left waiting."""
    processes = processes_of(mesh)
    if len(processes) == 1:
        return [make()]
    try:
        message = pickle.dumps(make())
    except Exception as error:
        _gather(mesh, pickle.dumps(_Failure.of(error)))
        raise
    values = [pickle.loads(message) for message in _gather(mesh, message)]
    for process, value in zip(processes, values):
        if isinstance(value, _Failure):
            raise value.error(process)
    return values


def require_same(mesh: Mesh, named: Iterable[tuple[str, object]], fix: str) -> None:
    """Refuse arrays that differ between processes. `named` is not read if there is only one."""

    def fingerprint(array: object) -> Hashable:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return array.shape
        host = to_host(array)
        return host.shape, zlib.crc32(np.ascontiguousarray(host).reshape(-1).view(np.uint8).data)

    processes = processes_of(mesh)
    if len(processes) > 1:
        first, *others = agree(mesh, lambda: [(name, fingerprint(array)) for name, array in named])
        for process, other in zip(processes[1:], others):
            if other != first:
                name = next((a[0] for a, b in zip(first, other) if a != b), "The number of arrays")
                raise RaggedError(f"{name} differs between processes {processes[0]} and {process}. {fix}")
