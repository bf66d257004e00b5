"""What passes between two phases, other than sums: between a value for each item in a set, and one array for all."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._batch.batch import count_items
from raggedshard._core.leaves import Leaf, is_key
from raggedshard._jax import compat
from raggedshard._lower.padded.cpu import extremes
from raggedshard._lower.padded.extent import highest, lowest, resize, select, take
from raggedshard._plan.layout import Cell, Layout, split_table
from raggedshard._run.program.program import Program, Slabs


def with_count(layout: Layout) -> Layout:
    """The same records, with the number of items as every cell's last length."""

    def counted(cell: Cell) -> Cell:
        signature = dataclasses.replace(cell.signature, symbols=len(cell.bucket) + 1)
        return Cell(signature, (*cell.bucket, layout.capacity), cell.tile)

    return dataclasses.replace(layout, cells=tuple(map(counted, layout.cells)), rungs=())


def table_with_count(program: Program, table: jax.Array) -> jax.Array:
    """For the layout `with_count`."""
    layout = program.layout
    symbols = np.array([*(len(cell.bucket) for cell in layout.cells), 0])  # Spare slots come after the last cell.

    def widened(row: jax.Array, count: jax.Array) -> jax.Array:
        counts, slots = split_table(layout, row)
        cell = (jnp.arange(layout.slots)[:, None] >= jnp.cumsum(counts)).sum(axis=1)
        is_own = jnp.arange(layout.width + 1)[None] <= jnp.asarray(symbols)[cell, None]
        return jnp.concatenate([counts, jnp.where(is_own, jnp.pad(slots, ((0, 0), (0, 1))), count).ravel()])

    rows = PartitionSpec(program.data_mesh.axes)
    by_device = program.data_mesh.per_device(jax.vmap(widened, (0, None)), (rows, PartitionSpec()), rows)
    return by_device(table, count_items(layout, program.data_mesh, table))


def _by_slot(program: Program, leaf: Leaf, row: jax.Array, slab: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One device's values from a set that holds one for each item, and which of them are real."""
    slots = min(program.layout.slots, len(slab) // leaf.elements(()))
    values = slab[: slots * leaf.elements(())].reshape(slots, *leaf.stored.padded(()))
    return values, lax.iota(np.int32, slots) < split_table(program.layout, row)[0].sum(dtype=np.int32)


def _only(real: jax.Array, values: jax.Array, other: jax.typing.ArrayLike) -> jax.Array:
    return select(lax.broadcast_in_dim(real, values.shape, [0]), values, other)


def extreme(program: Program, name: str, leaf: Leaf, table: jax.Array, slabs: Slabs) -> jax.Array:
    """A `pmax` or a `pmin`."""
    if not leaf.elements(()):
        return jnp.zeros(leaf.padded(()), leaf.dtype)
    reduction, identity = ("reduce_max", lowest) if name == "pmax" else ("reduce_min", highest)

    def on_device(row: jax.Array, slab: jax.Array) -> jax.Array:
        values, real = _by_slot(program, leaf, row, slab)
        return extremes.reduce(reduction, _only(real, values, identity(leaf.dtype)), [0])

    combined = program.data_mesh.gathered(on_device, lambda each: extremes.reduce(reduction, each, [0]))
    return combined(table, *slabs.values())


def gathered(program: Program, leaf: Leaf, table: jax.Array, slabs: Slabs) -> jax.Array:
    """An `all_gather`, of the type `leaf`: the items' values in the input's order, and then zeros."""
    rows, *shape = leaf.padded(())
    own = leaf._replace(dims=tuple(shape))
    if not own.elements(()):
        return jnp.zeros((rows, *shape), leaf.dtype)

    def on_device(row: jax.Array, slab: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, real = _by_slot(program, own, row, slab)
        return values, select(real, split_table(program.layout, row)[1][: len(real), 0], rows)

    def in_order(found: tuple[jax.Array, jax.Array]) -> jax.Array:
        values, positions = (lax.collapse(x, 0, 2) for x in found)
        sources = jnp.full(rows, -1, np.int32).at[positions].set(lax.iota(np.int32, len(positions)), mode="drop")
        return _only(sources >= 0, take(values, 0, sources), 0)

    data = program.data_mesh.gathered(on_device, in_order)(table, *slabs.values())
    return compat.wrap_keys(data, leaf.dtype) if is_key(leaf.dtype) else data


def dealt(program: Program, total: jax.Array, table: jax.Array, length: int) -> jax.Array:
    """A slab of that `length`, in which each item has its own row of `total`."""

    def on_device(row: jax.Array, total: jax.Array) -> jax.Array:
        counts, slots = split_table(program.layout, row)
        real = lax.iota(np.int32, len(slots)) < counts.sum(dtype=np.int32)
        return resize(_only(real, take(total, 0, slots[:, 0]), 0).ravel(), [length])

    rows = PartitionSpec(program.data_mesh.axes)
    return program.data_mesh.per_device(jax.vmap(on_device, (0, None)), (rows, PartitionSpec()), rows)(table, total)
