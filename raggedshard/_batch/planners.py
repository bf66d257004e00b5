"""The planners behind `rs.pack`, so that successive batches of like data share a layout."""

import threading
from collections.abc import Sequence

from raggedshard._batch.batch import Batch
from raggedshard._batch.items import Items
from raggedshard._batch.remote import confirm
from raggedshard._batch.send import pack_with
from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import Options
from raggedshard._plan.planner import Planner
from raggedshard._plan.signature import TELLING, Group, distinct_rows

_MOST_PLANNERS = 8
_planners: Cache[list[Planner]] = Cache(32)
_packing = threading.Lock()


def _fixed_axes(group: Group) -> tuple[int | None, ...]:
    return tuple(int(column[0]) if (column == column[0]).all() else None for column in group.dims.T)


def _continues(planner: Planner, groups: Sequence[Group]) -> bool:
    """Whether these items look like more of the planner's data, rather than like another data set."""
    for group in groups:
        signature = planner.signatures.get(group.kind)
        if signature is None:
            continue
        shapes = len(distinct_rows(group.dims)[0])
        for dim, fixed in zip(signature.dims, _fixed_axes(group)):
            other_constant = isinstance(dim, int) and dim != fixed and signature.symbols and shapes > 1
            no_longer_varies = not isinstance(dim, int) and shapes >= TELLING
            if fixed is not None and (other_constant or no_longer_varies):
                return False
    return not groups or any(group.kind in planner.signatures for group in groups) or not planner.signatures


def _fits(planner: Planner, groups: Sequence[Group]) -> bool:
    known = planner.signatures
    return all(group.kind in known and known[group.kind].fits_all(group) for group in groups)


def _planner_for(groups: Sequence[Group], options: Options, data_mesh: DataMesh, capacity: int | None) -> Planner:
    planners = _planners.get((options, data_mesh, capacity), list)
    likely = [planner for planner in planners if _continues(planner, groups)]
    chosen = next(
        (planner for planner in likely if _fits(planner, groups)), likely[0] if likely else Planner(options, data_mesh)
    )
    planners[:] = [chosen, *(planner for planner in planners if planner is not chosen)][:_MOST_PLANNERS]
    return chosen


def pack_like_before(items: Items, options: Options, data_mesh: DataMesh, capacity: int | None) -> Batch:
    """`rs.pack` has no object to remember a layout in, so it finds the planner that has seen like items."""
    padded = options.padding != "none"
    with _packing:
        planner = _planner_for(items.groups, options, data_mesh, capacity) if padded else Planner(options, data_mesh)
        batch = pack_with(planner, items, data_mesh, planner.settings(items.shares, spare=padded, capacity=capacity))
    confirm(data_mesh, lambda: [batch._frame.layout])
    return batch
