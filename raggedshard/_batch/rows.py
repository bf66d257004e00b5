"""A `Batch`'s leaves as tables of rows that every device holds, so that the items of another batch can look them up."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._batch.batch import Batch, frame_of, table_of
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh, entered
from raggedshard._core.sizes import Shape
from raggedshard._jax.types import Array, Length
from raggedshard._plan.layout import Layout, LeafLayout, split_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """One leaf of all items. A row holds its last axes, as far as they are the same in every item."""

    values: jax.Array
    starts: jax.Array  # By item, its first row,
    strides: jax.Array  # and the step along each other axis.

    def of_item(self, item: jax.Array, shape: Sequence[Length]) -> jax.Array:
        outer = tuple(shape[: self.strides.shape[1]])
        strides = self.strides[item]
        rows = jnp.broadcast_to(self.starts[item], outer)
        for axis in range(len(outer)):
            rows += lax.broadcasted_iota(np.int32, outer, axis) * strides[axis]
        return self.values.at[rows].get(mode="clip", wrap_negative_indices=False).reshape(shape)


@jax.jit
def joined_rows(leaves: Sequence[Rows]) -> list[jax.Array]:
    """For arrays that differ only in their first axis, and then their lengths: the rows, the starts and the lengths."""
    *arrays, lengths = leaves
    if any(rows.strides.shape[1] > 1 for rows in arrays):
        raise RaggedError("The items differ in more than their first axis.")
    tables = [rows.values if rows.strides.shape[1] else lax.collapse(rows.values, 0, 2) for rows in arrays]
    starts = [rows.starts * (len(table) // len(rows.values)) for rows, table in zip(arrays, tables)]
    return [*tables, *starts, lengths.values[lengths.starts]]


def rows_of(batch: Batch) -> list[Rows]:
    """By leaf. Items may have no leaves at all, and the others must agree in their ranks and dtypes."""
    frame = frame_of(batch)
    with entered(frame.data_mesh.mesh):
        return _rows(frame.layout, frame.data_mesh, table_of(batch), batch.slabs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rows(layout: Layout, data_mesh: DataMesh, table: Array, slabs: dict[str, Array]) -> list[Rows]:
    records = [cell.record.fields for cell in layout.cells]
    forms = {tuple((field.slab, len(field.shape)) for field in fields) for fields in records if fields}
    if len(forms) > 1:
        raise RaggedError("The items' leaves differ in number, rank or dtype.")
    leaves = [[fields[i] if fields else None for fields in records] for form in forms for i in range(len(form))]

    def on_device(table: jax.Array, slabs: dict[str, jax.Array]) -> tuple[jax.Array, list[Rows]]:
        counts, slots = split_table(layout, table)
        positions = jnp.where(jnp.arange(layout.slots) < counts.sum(), slots[:, 0], layout.capacity)
        return positions, [_own_rows(layout, fields, counts, slabs) for fields in leaves]

    def together(found: tuple[jax.Array, list[Rows]]) -> list[Rows]:
        positions, leaves = found

        def by_item(by_slot: jax.Array) -> jax.Array:
            blank = jnp.zeros((layout.capacity, *by_slot.shape[2:]), np.int32)
            return blank.at[positions].set(by_slot, mode="drop")

        def joined(rows: Rows) -> Rows:
            devices, length, *window = rows.values.shape
            starts = rows.starts + length * jnp.arange(devices, dtype=np.int32)[:, None]
            return Rows(rows.values.reshape(devices * length, *window), by_item(starts), by_item(rows.strides))

        return list(map(joined, leaves))

    return data_mesh.gathered(on_device, together)(table, slabs)


def _window(fields: Sequence[LeafLayout]) -> Shape:
    """The last axes, as far as they are fixed and equal."""
    window: list[int] = []
    for first, *others in zip(*(field.leaf.dims[::-1] for field in fields)):
        if not isinstance(first, int) or any(other != first for other in others):
            break
        window.insert(0, first)
    return tuple(window)


def _own_rows(
    layout: Layout, fields: Sequence[LeafLayout | None], counts: jax.Array, slabs: dict[str, jax.Array]
) -> Rows:
    """One device's rows, with those of the padding, and its starts and strides by slot. `fields` are by cell."""
    present = [field for field in fields if field]
    slab = slabs[present[0].slab]
    window = _window(present)
    width = math.prod(window)
    rank = len(present[0].shape) - len(window)
    outer = [field.shape[:rank] if field else (0,) * rank for field in fields]
    rows = np.array([math.prod(shape) if field else 0 for shape, field in zip(outer, fields)], np.int32)
    strides = np.array([[math.prod(shape[axis + 1 :]) for axis in range(rank)] for shape in outer], np.int32)
    records = layout.record_sizes[present[0].slab].astype(np.int32)
    within_record = np.array([field.start if field else 0 for field in fields], np.int32)
    most_items = np.minimum(layout.slots, len(slab) / np.maximum(records, 1))
    length = max(1, math.ceil((most_items * rows).max()))

    def locate(places: jax.Array, each: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
        """If an item takes `each` places by cell: a place's cell, its item there, and its place in the item."""
        stops = jnp.cumsum(counts * each, dtype=np.int32)
        cell = (places[:, None] >= stops[:-1]).sum(axis=1, dtype=np.int32)
        item, within = jnp.divmod(places - (stops - counts * each)[cell], jnp.maximum(each, 1)[cell])
        return cell, item, within

    def starts(each: np.ndarray, cell: jax.Array, item: jax.Array) -> jax.Array:
        return (jnp.cumsum(counts * each, dtype=np.int32) - counts * each)[cell] + item * jnp.asarray(each)[cell]

    cell, item, within = locate(jnp.arange(length, dtype=np.int32), rows)
    addresses = starts(records, cell, item) + jnp.asarray(within_record)[cell] + within * width
    values = lax.gather(slab, addresses[:, None], lax.GatherDimensionNumbers((1,), (), (0,)), (width,), mode="clip")
    cell, item, _ = locate(jnp.arange(layout.slots, dtype=np.int32), np.ones_like(rows))
    return Rows(values.reshape(length, *window), starts(rows, cell, item), jnp.asarray(strides)[cell])
