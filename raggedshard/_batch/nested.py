"""A `Batch` of items whose lists are folded: how it is packed, made from a plain one, and made plain again."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from raggedshard._batch.batch import Batch, Foldable, Frame, Host, inherit_indices, note_origin, placement_of, with_rows
from raggedshard._batch.folding import Level, Lineage, fold
from raggedshard._batch.host_writer import write_table
from raggedshard._batch.items import Items, read_items
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.unpack import has_text, unpack_items
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import TextLeaf
from raggedshard._core.options import Options
from raggedshard._jax import compat
from raggedshard._jax.types import Array

Packing = Callable[[Items, tuple[int, ...]], Batch]  # From one level's items, and the way from the first level to it.

_OTHER_SIZES = (
    "The items of a Batch hold lists, and the function was traced for one batch's sizes, but has been given "
    "another's. Pass each batch to the jitted function as rs.pack or the Loader gives it, or use rs.jit. "
    "In a scan over stacked batches, call rs.map on the lists instead of looping over them."
)


def pack_levels(level: Level, lineage: Lineage, pack: Packing, way: tuple[int, ...] = ()) -> Batch:
    items = read_items(level.items)
    batch = pack(items._replace(on_device=items.on_device or level.on_device, is_folded=True), way)
    if not level.paths:
        return batch
    levels = tuple(pack_levels(inner, lineage, pack, (*way, i)) for i, inner in enumerate(level.levels))
    return Batch(batch.slabs, batch._table, dataclasses.replace(batch._frame, lineage=lineage), batch._host, levels)


def foldable(batch: Batch, lineage: Lineage, pack: Packing) -> Batch:
    """A new batch with real lists, which is folded if a function turns out to map over them."""
    note = Foldable(lineage, batch._table, functools.partial(_folded, lineage, pack))
    return Batch(batch.slabs, batch._table, dataclasses.replace(batch._frame, foldable=note), batch._host)


def _folded(lineage: Lineage, pack: Packing, batch: Batch) -> Batch | None:
    placement = placement_of(batch)
    level = fold(unpack_items(batch if placement else _at_sample(batch), None, weak=True), lineage)
    if level is None:
        return None
    folded = with_rows(pack_levels(level, lineage, pack), batch._frame.rows, counted=batch._frame.counted)
    return _in_place_of(folded, batch)


def blank_items(batch: Batch) -> list[object]:
    """Zeros, in the shapes that the items had on the host."""
    layout = batch._frame.layout
    slabs: dict[str, Array] = {
        name: np.zeros((layout.devices, size), batch.slabs[name].dtype) for name, size in layout.slabs
    }
    host = _host_at_sample(batch._frame)
    with compat.eagerly():
        return unpack_items(Batch(slabs, batch._table, batch._frame, host), "numpy", weak=True)


def alone(batch: Batch) -> Batch:
    """The first level, whose items hold their lists folded."""
    return Batch(batch.slabs, batch._table, dataclasses.replace(batch._judged(), lineage=None), batch._host)


def unfolded(batch: Batch) -> Batch:
    """The same items with their lists, and so of a kind for each length."""
    frame = batch._frame
    placement = placement_of(batch)
    source = batch
    if placement is None:
        assert frame.lineage is not None
        frame.lineage.is_looped_over = True  # From now on `jit` tells its batches apart, and new ones are not folded.
        source = _at_sample(batch)
    items = read_items(unpack_items(source, None, weak=True))
    plain = with_rows(pack_like_before(items, Options(), frame.data_mesh, frame.rows), frame.rows)
    return _in_place_of(plain, batch)


def _in_place_of(new: Batch, old: Batch) -> Batch:
    """The same items in another form. They keep their indices, or their sizes stay traced."""
    placement = placement_of(old)
    if placement is None:
        levels = tuple(_in_place_of(level, old) for level in new._levels)
        return Batch(new.slabs, jnp.asarray(new._table) + 0 * old._table.ravel()[0], new._frame, None, levels)
    if placement.in_source is not None:
        note_origin(new, placement.in_source, [], None)
    inherit_indices(new, old)
    return new


def _at_sample(batch: Batch) -> Batch:
    """A traced batch, taken to have the sizes that it had on the host. That is checked at run time."""
    frame = batch._frame
    if frame.sample is None or not isinstance(batch._table, compat.Tracer):
        raise RaggedError(_OTHER_SIZES)
    if len(batch._table) != frame.layout.devices:
        raise RaggedError(
            "shard_map cannot split a Batch whose lists an inner mapping has had packed apart. Map over it outside "
            "shard_map, or give rs.pack or the Loader a cost, which keeps each item whole."
        )
    expected = write_table(frame.layout, frame.sample)

    def check(table: Array) -> Array:
        """On every device, so that none waits for one that has raised."""
        differs = jnp.any(table != expected)
        return eqx.error_if(~differs, differs, _OTHER_SIZES, on_error="raise")

    is_same = frame.data_mesh.gathered(lambda row: row, check, whole=True)(batch._table)
    slabs: dict[str, Array] = {
        name: jnp.where(is_same, slab, jnp.zeros_like(slab)) for name, slab in batch.slabs.items()
    }
    return Batch(slabs, batch._table, frame, _host_at_sample(frame), tuple(map(_at_sample, batch._levels)))


def _host_at_sample(frame: Frame) -> Host:
    assert frame.sample is not None
    texts = None
    if has_text(frame.layout):  # A function cannot read them anyway.
        slots = (cell.signature.structure.slots for cell in frame.layout.cells)
        most = max(sum(isinstance(slot, TextLeaf) for slot in own) for own in slots)
        texts = dict.fromkeys(frame.sample.index.tolist(), [""] * most)
    return Host(frame.sample, texts=texts)
