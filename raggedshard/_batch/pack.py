"""`pack`."""

import dataclasses
from collections.abc import Mapping
from typing import Unpack

from raggedshard._batch.batch import Batch, with_rows
from raggedshard._batch.containers import as_list
from raggedshard._batch.items import read_items
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.remote import pooled
from raggedshard._core.options import LayoutOptions, Options, check_count
from raggedshard._plan.buckets import check_buckets


def layout_options(given: Mapping[str, object], allowed: type = LayoutOptions) -> Options:
    options = Options.parse(given, allowed)
    return dataclasses.replace(options, buckets=check_buckets(options.buckets))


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
    read = pooled(lambda: read_items(as_list(items, "The argument of pack")), data_mesh, owned=True)
    batch = pack_like_before(read, parsed, data_mesh, capacity)
    if capacity is None and parsed.padding == "none":
        capacity = batch.count  # Its layout holds no more.
    return batch if capacity is None else with_rows(batch, capacity)
