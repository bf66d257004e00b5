"""Writing a `ShardedArray` with its true shape. Orbax's own writer takes only shards of equal size."""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint.future import CommitFutureAwaitingContractedSignals, Future
from orbax.checkpoint.type_handlers import ParamInfo

from raggedshard._core.leaves import is_key
from raggedshard._core.mesh import entered
from raggedshard._core.sizes import Shape
from raggedshard._sharded.array import ShardedArray, split_of


@dataclasses.dataclass(frozen=True)
class Whole:
    """Hides a `ShardedArray` from Orbax, which would take it for a plain array and gather it."""

    array: ShardedArray


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """On the host, the real parts of the shards that this process writes."""

    shape: Shape
    shard_shape: Shape
    dtype: np.dtype
    parts: list[tuple[tuple[slice, ...], np.ndarray]]


def real_index(shard: jax.Shard, shape: Shape) -> tuple[slice, ...]:
    """Where a shard's real elements lie in an array of the true shape. They are at the shard's front."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(shard.index, shape))


def front(index: tuple[slice, ...]) -> tuple[slice, ...]:
    return tuple(slice(part.stop - part.start) for part in index)


def _fetch(array: ShardedArray) -> _Blocks:
    with entered(split_of(array).mesh):
        data = jax.random.key_data(array.data) if is_key(array.dtype) else array.data
    shape = array.shape + data.shape[len(array.shape) :]
    shards = [shard for shard in data.addressable_shards if shard.replica_id == 0]
    for shard in shards:
        shard.data.copy_to_host_async()
    indices = [real_index(shard, shape) for shard in shards]
    parts = [(index, np.asarray(shard.data)[front(index)]) for index, shard in zip(indices, shards)]
    return _Blocks(shape, data.sharding.shard_shape(data.shape), data.dtype, [part for part in parts if part[1].size])


async def _write(blocks: _Blocks, info: ParamInfo) -> None:
    await info.await_path_creation()
    process = ocp.multihost.process_index()
    # Chunks tile a shard, so no two processes write to the same one. Zarr lets the last ones overhang.
    spec = ocp.type_handlers.get_json_tspec_write(
        info, bool(info.is_ocdbt_checkpoint), blocks.shape, blocks.shard_shape, blocks.dtype, process_index=process
    )
    first = process == 0  # It alone writes the array's description.
    store = await tensorstore.open(spec, open=True, create=first, assume_metadata=not first, context=info.ts_context)
    await asyncio.gather(
        *(store[index].write(part, can_reference_source_data_indefinitely=True) for index, part in blocks.parts)
    )


class WholeHandler(ocp.type_handlers.NumpyHandler):
    """What it writes is to Orbax a NumPy array, which names no devices and can be read with any sharding."""

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[ParamInfo], args: Sequence[ocp.SaveArgs] | None = None
    ) -> Sequence[Future]:
        fetched = [_fetch(value.array) for value in values]  # Before returning, as the next step may donate them.

        async def write_all() -> None:
            await asyncio.gather(*map(_write, fetched, infos))

        return [CommitFutureAwaitingContractedSignals(write_all(), name="raggedshard")]
