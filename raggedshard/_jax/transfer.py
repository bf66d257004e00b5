"""Rows between the host and their devices, with less Python than JAX's public functions take."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding

from raggedshard._jax import private
from raggedshard._jax.types import Device

ConcreteArray = private.find("array", "ArrayImpl")  # Testing for it is far faster than for any `jax.Array`.
_put = private.find("lib", "xla_client.batched_device_put")
_with_sharding = private.find("core", "update_aval_with_sharding")


def maybe_elsewhere(arrays: Sequence[object], mesh: Mesh) -> list[int]:
    """The positions of those that are not plainly on the `mesh`. A model has many arrays, and `.sharding` is slow."""
    shardings = [getattr(x, "_sharding", None) if type(x) is ConcreteArray else None for x in arrays]
    return [position for position, own in enumerate(shardings) if getattr(own, "mesh", None) is not mesh]


@functools.lru_cache(256)
def _destination(
    shape: tuple[int, int], dtype: np.dtype, sharding: NamedSharding
) -> tuple[ShapedArray, list[Device], list[int]]:
    """The array's type, this process's devices, and the row that each of them gets."""
    places = sharding.addressable_devices_indices_map(shape)
    rows = [(index[0].start or 0) if index else 0 for index in places.values()]
    return _with_sharding(ShapedArray(shape, dtype), sharding), list(places), rows


def put_rows(rows: np.ndarray, numbers: Sequence[int], count: int, sharding: NamedSharding) -> jax.Array:
    """An array of `count` rows, one to a device. This process has the `rows` with those `numbers`."""
    shape = (count, rows.shape[1])
    own = {number: rows[place : place + 1] for place, number in enumerate(numbers)}
    if _put is None or _with_sharding is None:
        return jax.make_array_from_callback(shape, sharding, lambda index: own[index[0].start or 0 if index else 0])
    aval, devices, wanted = _destination(shape, rows.dtype, sharding)
    return _put(aval, sharding, [own[number] for number in wanted], devices, True)


@functools.lru_cache(256)
def _rows_held(shape: tuple[int, ...], sharding: jax.sharding.Sharding) -> list[int] | None:
    if sharding.shard_shape(shape) != (1, shape[1]):
        return None
    return [(index[0].start or 0) if index else 0 for index in sharding.addressable_devices_indices_map(shape).values()]


def get_rows(array: jax.Array) -> dict[int, np.ndarray] | None:
    """By number, the rows that this process's devices hold. `None` unless each holds just one."""
    numbers = _rows_held(array.shape, array.sharding)
    shards: Sequence[jax.Array] | None = getattr(array, "_arrays", None)
    if numbers is None or shards is None:
        return None
    for shard in shards[1:]:  # While the first is waited for.
        shard.copy_to_host_async()
    return {number: np.asarray(shard)[0] for number, shard in zip(numbers, shards, strict=True)}
