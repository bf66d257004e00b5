"""Sending items to their devices, in layouts that successive batches share."""

import threading
from collections.abc import Sequence

import jax

from raggedshard._batch import eager, traced
from raggedshard._batch.batch import Batch, Frame, Host
from raggedshard._batch.items import Items
from raggedshard._batch.remote import confirm
from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import Options
from raggedshard._jax import compat
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.planner import CallPlan, Planner
from raggedshard._plan.settings import Settings
from raggedshard._plan.signature import TELLING, Group, distinct_rows

_MOST_STREAMS = 8


def send(items: Items, layout: Layout, placement: Placement, data_mesh: DataMesh, plan: CallPlan) -> Batch:
    """Copy one launch's items into slabs, and each row of those to its device."""
    table = eager.write_table(layout, placement)
    if items.traced or items.resident:
        slabs = traced.write(layout, data_mesh, placement, items.arrays)
        sent = traced.constant(table, data_mesh)
    else:
        staged = eager.write(layout, placement, items.arrays, data_mesh.rows)
        own = table if len(data_mesh.rows) == len(table) else table[list(data_mesh.rows)]
        sent, *others = eager.to_devices([own, *staged.values()], data_mesh)
        slabs = dict(zip(staged, others))
    known = Host(placement, plan, items.texts, not items.on_device, range(items.arrays.size), items.resident)
    return Batch(slabs, sent, Frame(layout, data_mesh, sample=placement), known)


def blank(layout: Layout, placement: Placement, data_mesh: DataMesh, plan: CallPlan) -> Batch:
    """A batch with a table and no slabs yet, for a program to fill."""
    rows = eager.write_table(layout, placement)
    table = (
        rows if compat.tracing() else jax.make_array_from_callback(rows.shape, data_mesh.by_device, rows.__getitem__)
    )
    return Batch({}, table, Frame(layout, data_mesh, sample=placement), Host(placement, plan))


def pack_with(planner: Planner, items: Items, data_mesh: DataMesh, settings: Settings) -> Batch:
    return _only_launch(planner.plan(items.groups, settings), items, data_mesh)


def pack_leaves(items: Items, options: Options, data_mesh: DataMesh) -> Batch:
    """For the leaves of a tree."""
    planner = Planner(options, data_mesh)
    return _only_launch(planner.plan_tree(items.groups, planner.settings(items.shares)), items, data_mesh)


def _only_launch(plan: CallPlan, items: Items, data_mesh: DataMesh) -> Batch:
    (schedule,) = plan.schedules
    return send(items, schedule.layout, schedule.launches[0], data_mesh, plan)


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


def _stream_for(groups: Sequence[Group], options: Options, data_mesh: DataMesh, capacity: int | None) -> Planner:
    streams = _streams.get((options, data_mesh, capacity), list)
    likely = [stream for stream in streams if _continues(stream, groups)]
    chosen = next(
        (stream for stream in likely if _fits(stream, groups)), likely[0] if likely else Planner(options, data_mesh)
    )
    streams[:] = [chosen, *(stream for stream in streams if stream is not chosen)][:_MOST_STREAMS]
    return chosen


def pack_in_stream(items: Items, options: Options, data_mesh: DataMesh, capacity: int | None) -> Batch:
    """`rs.pack` has no object to remember a layout in, so it finds the stream that the items belong to."""
    padded = options.padding != "none"
    with _packing:
        stream = _stream_for(items.groups, options, data_mesh, capacity) if padded else Planner(options, data_mesh)
        batch = pack_with(stream, items, data_mesh, stream.settings(items.shares, spare=padded, capacity=capacity))
    confirm(data_mesh, lambda: [batch._frame.layout])
    return batch
