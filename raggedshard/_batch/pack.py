"""`pack`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Unpack

from raggedshard._batch.batch import Batch, with_rows
from raggedshard._batch.containers import as_list
from raggedshard._batch.folding import Lineage, allows_folding, fold, holds_lists, skeleton_of
from raggedshard._batch.items import Items, read_items
from raggedshard._batch.joined import Columns
from raggedshard._batch.nested import foldable, pack_levels
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.remote import pooled
from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import LayoutOptions, Options, check_count
from raggedshard._jax import compat
from raggedshard._plan.buckets import check_buckets

_lineages: Cache[Lineage] = Cache(32)
compat.clear_with_jax(_lineages)


def layout_options(given: Mapping[str, object], allowed: type = LayoutOptions) -> Options:
    options = Options.parse(given, allowed)
    return dataclasses.replace(options, buckets=check_buckets(options.buckets))


def _pack_with_lists(items: Sequence[object], options: Options, data_mesh: DataMesh, capacity: int | None) -> Batch:
    def pack_level(own: Items, way: tuple[int, ...]) -> Batch:
        return pack_like_before(own, options, data_mesh, None if way else capacity)

    is_columnar = isinstance(items, Columns)
    lineage = _lineages.get((skeleton_of(items), is_columnar), lambda: Lineage(remembers=False, is_wanted=is_columnar))
    if lineage.is_wanted and (level := fold(items, lineage)):
        return pack_levels(level, lineage, pack_level)
    read = read_items(items)
    batch = pack_level(read, ())
    return batch if read.traced else foldable(batch, lineage, pack_level)


def pack(items: object, *, capacity: int | None = None, **options: Unpack[LayoutOptions]) -> Batch:
    """Pad a list of pytrees into buckets, and place them in contiguous slabs, balanced over devices.

    >>> batch = rs.pack([{"x": np.arange(3), "name": "a"}, {"x": np.arange(5), "name": "b"}])
    >>> rs.unpack(batch)[0]
    {'name': 'a', 'x': array([0, 1, 2], dtype=int32)}

    Later calls on like data reuse the layout, so a jitted function that takes the batch rarely recompiles.

    Args:
        items: A list or tuple of pytrees, an array of rows, or a `Ragged` or the like. They are copied.
        capacity: The most items of any batch in this layout, over all processes. Under `jit`, `out="stack"` then has
            that many rows, and `.valid` says which are items.
        **options: `padding`, `pattern`, `buckets`, `cost`, `mesh` and `data_axis`, as for `rs.map`.
    """
    parsed = layout_options(options)
    capacity = None if capacity is None else check_count("capacity", capacity)
    data_mesh = parsed.data_mesh()
    listed = functools.cache(lambda: as_list(items, "The argument of pack"))
    if len(data_mesh.processes) == 1 and allows_folding(parsed) and holds_lists(listed()):
        batch = _pack_with_lists(listed(), parsed, data_mesh, capacity)
    else:
        read = pooled(lambda: read_items(listed()), data_mesh, owned=True)
        batch = pack_like_before(read, parsed, data_mesh, capacity)
    if capacity is None and parsed.padding == "none":
        capacity = batch.count  # Its layout holds no more.
    return batch if capacity is None else with_rows(batch, capacity)
