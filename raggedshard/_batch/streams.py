"""Sending items to their devices, in layouts that successive batches share."""

import threading
from collections.abc import Sequence
from typing import Any

import jax

from raggedshard._base import compat
from raggedshard._base.cache import Cache
from raggedshard._base.mesh import Site
from raggedshard._base.options import Options
from raggedshard._batch import eager, traced
from raggedshard._batch.batch import Batch, Frame, Host
from raggedshard._batch.items import Items
from raggedshard._batch.remote import confirm
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.planner import Planner
from raggedshard._plan.report import Plan
from raggedshard._plan.signature import TELLING, Group, distinct_rows

_MOST_STREAMS = 8


def send(items: Items, layout: Layout, placement: Placement, site: Site, plan: Plan | None = None) -> Batch:
    """Copy one launch's items into slabs, and each row of those to its device."""
    table = eager.write_table(layout, placement)
    if items.traced or items.resident:
        slabs, table = traced.write(layout, site, placement, items.arrays), traced.constant(table, site)
    else:
        slabs = eager.write(layout, placement, items.arrays, site.rows)
        own = table if len(site.rows) == len(table) else table[list(site.rows)]
        slabs, table = eager.to_devices((slabs, own), site)
    known = Host(placement, plan, items.texts, not items.on_device, range(items.arrays.size), items.resident)
    return Batch(slabs, table, Frame(layout, site, sample=placement), known)


def blank(layout: Layout, placement: Placement, site: Site, plan: Plan) -> Batch:
    """A batch with a table and no slabs yet, for a program to fill."""
    table: Any = eager.write_table(layout, placement)
    if not compat.tracing():
        table = jax.make_array_from_callback(table.shape, site.by_device, table.__getitem__)
    return Batch({}, table, Frame(layout, site, sample=placement), Host(placement, plan))


def pack_with(planner: Planner, items: Items, site: Site, **settings: Any) -> Batch:
    (part,), plan, _ = planner.plan(items.groups, shares=items.shares, **settings)
    return send(items, part.layout, part.launches[0], site, plan)


def _fixed_axes(group: Group) -> tuple[int | None, ...]:
    return tuple(int(column[0]) if (column == column[0]).all() else None for column in group.dims.T)


def _continues(stream: Planner, groups: Sequence[Group]) -> bool:
    """Whether these items look like more of the stream's data, rather than like another data set."""
    for group in groups:
        signature = stream.signatures.get(group.kind)
        if signature is None:
            continue
        shapes = len(distinct_rows(group.dims)[0])
        for dim, fixed in zip(signature.dims, _fixed_axes(group)):
            other_constant = isinstance(dim, int) and dim != fixed and signature.symbols and shapes > 1
            no_longer_varies = not isinstance(dim, int) and shapes >= TELLING
            if fixed is not None and (other_constant or no_longer_varies):
                return False
    return not groups or any(group.kind in stream.signatures for group in groups) or not stream.signatures


_streams: Cache[list[Planner]] = Cache(32)
_packing = threading.Lock()


def _fits(stream: Planner, groups: Sequence[Group]) -> bool:
    known = stream.signatures
    return all(group.kind in known and known[group.kind].fits(group.dims).all() for group in groups)


def _stream_for(groups: Sequence[Group], options: Options, site: Site, capacity: int | None) -> Planner:
    streams = _streams.get((options, site, capacity), list)
    likely = [stream for stream in streams if _continues(stream, groups)]
    chosen = next(
        (stream for stream in likely if _fits(stream, groups)), likely[0] if likely else Planner(options, site)
    )
    streams[:] = [chosen, *(stream for stream in streams if stream is not chosen)][:_MOST_STREAMS]
    return chosen


def pack_in_stream(items: Items, options: Options, site: Site, capacity: int | None) -> Batch:
    """`rs.pack` has no object to remember a layout in, so it finds the stream that the items belong to."""
    padded = options.padding != "none"
    with _packing:
        stream = _stream_for(items.groups, options, site, capacity) if padded else Planner(options, site)
        batch = pack_with(stream, items, site, spare=padded, capacity=capacity)
    confirm(site, lambda: [batch._frame.layout])
    return batch
