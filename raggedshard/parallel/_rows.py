"""Arrays with a leading device axis, as `pmap` takes and returns them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_key
from raggedshard._core.mesh import choose_mesh, entered
from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._jax import compat
from raggedshard._jax.types import Array

T = TypeVar("T")


def mesh_for_rows(mesh: Mesh | None) -> Mesh:
    """The mesh that is named or set, or else this process's devices, over which `pmap` maps."""
    if mesh is None and compat.current_mesh() is None:
        return Mesh(np.array(jax.local_devices()), ("data",), axis_types=(AxisType.Auto,))
    return choose_mesh(mesh)


def _repeated(arrays: list[jax.Array], count: int) -> list[jax.Array]:
    return [jnp.broadcast_to(array, (count, *array.shape)) for array in arrays]


def _split(key: jax.Array, rows: tuple[int, ...], count: int) -> jax.Array:
    return jax.random.split(key, count)[np.array(rows)]


@functools.lru_cache(maxsize=64)
def _jitted(fn: Callable[..., T], mesh: Mesh, static: tuple[Hashable, ...]) -> Callable[[object], T]:
    return jax.jit(lambda x: fn(x, *static), out_shardings=NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def _everywhere(x: Array, mesh: Mesh) -> jax.Array:
    """`device_put`, also between one process's devices and those of all."""
    if isinstance(x, compat.Tracer) or (getattr(x, "is_fully_addressable", True) and not mesh.is_multi_process):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    return processes.replicate(x, mesh)


def _by_device(fn: Callable[..., T], mesh: Mesh, operand: object, *static: Hashable) -> T:
    """`fn(operand, *static)`, whose results have a row per device. Each device computes its own."""
    with entered(mesh):
        return _jitted(fn, mesh, static)(jax.tree.map(lambda x: _everywhere(x, mesh), operand))


def repeat(arrays: Sequence[ArrayLike], mesh: Mesh) -> list[jax.Array]:
    return _by_device(_repeated, mesh, arrays, mesh.size) if arrays else []


def split(key: Array, mesh: Mesh) -> jax.Array:
    """A key per device. Processes that each have a mesh of their own take different parts of one split."""
    count, process = (1, 0) if mesh.is_multi_process else (jax.process_count(), jax.process_index())
    rows = tuple(range(process * mesh.size, (process + 1) * mesh.size))
    return _by_device(_split, mesh, key, rows, count * mesh.size)


def row(array: Array, shape: Shape, index: int, where: str) -> Array:
    """The `index`-th of the rows that this process holds, left on its device. Beyond `shape`, the array is padding."""
    if is_key(array.dtype):
        data = jax.random.key_data(array)
        return compat.wrap_keys(row(data, shape + data.shape[len(shape) :], index, where), array.dtype)
    blocks = [(array, 0)] if isinstance(array, np.ndarray) else _blocks(array, where)
    count = sum(len(range(shape[0])[start : start + len(block)]) for block, start in blocks)
    if index >= count:
        raise RaggedError(f"{where} has {count} row(s) in this process, so index {index} is too large.")
    number, offset = divmod(index, len(blocks[0][0]))
    return _cut(blocks[number][0], offset, shape[1:])


def _blocks(array: jax.Array, where: str) -> list[tuple[jax.Array, int]]:
    """This process's shards in order, each with the position of its first row."""
    held = array.sharding.shard_shape(array.shape)
    if held != (1, *array.shape[1:]) and len(array.sharding.device_set) > 1:
        raise RaggedError(
            f"{where} has no leading device axis: it is stored with shape {array.shape}, of which a device holds "
            f"{held}. Pass what rs.parallel.replicate or pmap returned, or index it: x[index]."
        )
    shards = {shard.index[0].start or 0: shard.data for shard in reversed(array.addressable_shards)}
    return [(shards[start], start) for start in sorted(shards)]


def _cut(block: Array, offset: int, shape: Shape) -> Array:
    index = (offset, *map(slice, shape), ...)
    if not isinstance(block, jax.Array):
        return block[index]
    (device,) = block.devices()
    with jax.set_mesh(None):
        if device.platform != "cpu":
            return block[index]
        # Even a reshape would compile. A CPU device shares an aligned buffer with NumPy, in both directions.
        return jax.device_put(np.asarray(block)[index], device, may_alias=True)
