"""From items and their plan to a `Batch` on the devices."""

import jax

from raggedshard._batch import device_writer, host, host_writer
from raggedshard._batch.batch import Batch, Frame, Host
from raggedshard._batch.items import Items
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import Options
from raggedshard._jax import compat
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.planner import CallPlan, Planner
from raggedshard._plan.rehearsal import rehearsals
from raggedshard._plan.settings import Settings


def send(items: Items, layout: Layout, placement: Placement, data_mesh: DataMesh, plan: CallPlan) -> Batch:
    """Copy one launch's items into slabs, and each row of those to its device."""
    table = host_writer.write_table(layout, placement)
    if items.traced or items.resident:
        slabs = device_writer.write(layout, data_mesh, placement, items.arrays)
        sent = device_writer.constant(table, data_mesh)
    else:
        staged = host_writer.write(layout, placement, items.arrays, data_mesh.rows)
        own = table if len(data_mesh.rows) == len(table) else table[list(data_mesh.rows)]
        sent, *others = host.to_devices([own, *staged.values()], data_mesh)
        slabs = dict(zip(staged, others))
    known = Host(placement, plan, items.texts, not items.on_device, range(items.arrays.size), items.resident)
    return Batch(slabs, sent, Frame(layout, data_mesh, sample=placement), known)


def blank(layout: Layout, placement: Placement, data_mesh: DataMesh, plan: CallPlan) -> Batch:
    """A batch with a table and no slabs yet, for a program to fill."""
    rows = host_writer.write_table(layout, placement)
    table = (
        rows if compat.tracing() else jax.make_array_from_callback(rows.shape, data_mesh.by_device, rows.__getitem__)
    )
    return Batch({}, table, Frame(layout, data_mesh, sample=placement), Host(placement, plan))


def pack_with(planner: Planner, items: Items, data_mesh: DataMesh, settings: Settings) -> Batch:
    if items.is_folded:
        for groups in rehearsals(items.groups, set(planner.signatures), is_counted=settings.capacity is not None):
            planner.plan(groups, settings)
    return _only_launch(planner.plan(items.groups, settings), items, data_mesh)


def pack_leaves(items: Items, options: Options, data_mesh: DataMesh) -> Batch:
    """For the leaves of a tree."""
    planner = Planner(options, data_mesh)
    return _only_launch(planner.plan_tree(items.groups, planner.settings(items.shares)), items, data_mesh)


def _only_launch(plan: CallPlan, items: Items, data_mesh: DataMesh) -> Batch:
    (schedule,) = plan.schedules
    return send(items, schedule.layout, schedule.launches[0], data_mesh, plan)
