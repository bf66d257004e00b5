"""A `Batch` of items whose lists are folded: how it is packed, and how it becomes a plain one again."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp

from raggedshard._batch.batch import Batch, Host, inherit_indices, note_origin, placement_of, with_rows
from raggedshard._batch.folding import Level, Lineage
from raggedshard._batch.host_writer import write_table
from raggedshard._batch.items import Items, read_items
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.unpack import has_text, unpack_items
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import TextLeaf
from raggedshard._core.options import Options
from raggedshard._jax import compat

Packing = Callable[[Items, tuple[int, ...]], Batch]  # From one level's items, and the way from the first level to it.

_OTHER_SIZES = (
    "The function loops over a list in the items of a Batch, so it was traced for one batch's sizes, and has been "
    "given another's. Pass each batch to the jitted function as rs.pack or the Loader gives it, or use rs.jit."
)


def pack_levels(level: Level, lineage: Lineage, pack: Packing, way: tuple[int, ...] = ()) -> Batch:
    items = read_items(level.items)
    batch = pack(items._replace(on_device=items.on_device or level.on_device, is_folded=True), way)
    if not level.paths:
        return batch
    levels = tuple(pack_levels(inner, lineage, pack, (*way, i)) for i, inner in enumerate(level.levels))
    return Batch(batch.slabs, batch._table, dataclasses.replace(batch._frame, lineage=lineage), batch._host, levels)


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
    if placement is None:
        return Batch(plain.slabs, jnp.asarray(plain._table) + 0 * batch._table.ravel()[0], plain._frame)
    if placement.in_source is not None:
        note_origin(plain, placement.in_source, [], None)
    inherit_indices(plain, batch)
    return plain


def _at_sample(batch: Batch) -> Batch:
    """A traced batch, taken to have the sizes that it had on the host. That is checked at run time."""
    frame = batch._frame
    if frame.sample is None or not isinstance(batch._table, compat.Tracer):
        raise RaggedError(_OTHER_SIZES)
    differs = (batch._table != write_table(frame.layout, frame.sample)).any()
    slabs = eqx.error_if(batch.slabs, differs, _OTHER_SIZES)
    texts = None
    if has_text(frame.layout):  # A function cannot read them anyway.
        slots = (cell.signature.structure.slots for cell in frame.layout.cells)
        most = max(sum(isinstance(slot, TextLeaf) for slot in own) for own in slots)
        texts = dict.fromkeys(frame.sample.index.tolist(), [""] * most)
    host = Host(frame.sample, texts=texts)
    return Batch(slabs, batch._table, frame, host, tuple(map(_at_sample, batch._levels)))
