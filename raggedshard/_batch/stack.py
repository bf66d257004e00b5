"""One array per leaf, stacked on the devices from a `Batch`'s slabs and table."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from raggedshard._batch.batch import Batch, UncountedBatchError, placement_of
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_key
from raggedshard._core.mesh import DataMesh
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, split_table
from raggedshard._plan.signature import Signature


def stack_batch(layout: Layout, parts: Sequence[Batch]) -> object:
    """In input order, and zero after the last item. `parts` share out the leaves."""
    signatures = [cell.signature for cell in layout.cells if not cell.vacant]
    if not signatures:
        return jnp.zeros(_rows(parts[0]))
    if (odd := _odd_one(signatures)) is not None:
        raise RaggedError(
            f'out="stack" needs results of one shape and dtype, but some are {odd}'
            f"{'' if odd is signatures[0] else f' and others {signatures[0]}'}. "
            "Reduce the ragged axes inside the function."
        )
    if signatures[0].structure.has_text:
        raise RaggedError('out="stack" cannot stack strings. Leave them out of the result.')
    rows = _rows(parts[0])
    stacked = [_stack(part._frame.layout, part._frame.data_mesh, rows, part._table, part.slabs) for part in parts]
    return signatures[0].structure.build(leaf for leaves in stacked for leaf in leaves)


def _rows(batch: Batch) -> int:
    """Where the count is known, the caller cuts the stack to it. Elsewhere, spare rows must have been asked for."""
    frame = batch._frame
    if placement_of(batch) is not None:
        return frame.layout.capacity
    if frame.rows is not None:
        return frame.rows
    error = UncountedBatchError(
        'Under jit the number of items in this Batch is traced, so out="stack" would have spare rows, which would pass '
        "for items. Use reduce=; or make rs.jit the outermost jit, which compiles for each number; or take the batches "
        "from a Loader with batch_size and drop_last=True. To have spare rows of zeros, and mask them with "
        "batch.valid, give rs.pack or the Loader a capacity."
    )
    error.frame = frame
    raise error


def _odd_one(signatures: Sequence[Signature]) -> Signature | None:
    def form(signature: Signature) -> Hashable:
        return signature.structure, tuple((leaf.dims, leaf.dtype) for leaf in signature.leaves)

    return next((s for s in signatures if form(s) != form(signatures[0]) or any(x.ragged for x in s.leaves)), None)


def stackable(layout: Layout) -> bool:
    return _odd_one([cell.signature for cell in layout.cells if not cell.vacant]) is None


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _stack(layout: Layout, data_mesh: DataMesh, rows: int, table: Array, slabs: dict[str, Array]) -> list[jax.Array]:
    """Every cell has the same record, so a slab is simply a row per slot."""
    record = next(cell.record for cell in layout.cells if not cell.vacant)

    def on_device(table: jax.Array, slabs: dict[str, jax.Array]) -> dict[str, tuple[Array, Array]]:
        counts, slots = split_table(layout, table)
        found = {}
        for name, size in record.sizes.items():
            held = min(layout.slots, len(slabs[name]) // max(1, size))
            index = jnp.where(jnp.arange(held) < counts.sum(), slots[:held, 0], rows)
            found[name] = index, slabs[name][: held * size].reshape(held, size)
        return found

    def stack(found: dict[str, tuple[Array, Array]]) -> list[jax.Array]:
        records = {
            name: jnp.zeros((rows, own.shape[-1]), own.dtype).at[index].set(own, mode="drop")
            for name, (index, own) in found.items()
        }
        return [records[f.slab][:, f.start : f.stop].reshape(rows, *f.shape) for f in record.fields]

    stacked = data_mesh.gathered(on_device, stack)(table, slabs)
    return [compat.wrap_keys(x, f.leaf.dtype) if is_key(f.leaf.dtype) else x for x, f in zip(stacked, record.fields)]
