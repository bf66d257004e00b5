"""A `Batch` is packed with real lists, until a function maps over one of them."""

from collections.abc import Hashable

from raggedshard._batch.batch import Batch, fold_if_wanted, frame_of, placement_of
from raggedshard._batch.folding import Lineage, fold
from raggedshard._batch.nested import blank_items
from raggedshard._batch.repack import UnfoldedBatchError, can_repack
from raggedshard._core.cache import Cache
from raggedshard._jax import compat
from raggedshard._map.nested.lists import NeedsList
from raggedshard._map.nested.nest import refusing
from raggedshard._map.nested.survey import survey
from raggedshard._run.function import Function, Shared

_found: Cache[dict[Hashable, bool]] = Cache(64)  # By function, and then by lineage.
compat.clear_with_jax(_found)


def folded_for(call: Shared, function: Function, axis_name: Hashable, batch: Batch) -> Batch | None:
    """`None` unless the function maps over the batch's lists. If it does, all like batches are folded from now on."""
    foldable = frame_of(batch).foldable
    if foldable is None or foldable.lineage.is_looped_over:
        return None
    lineage = foldable.lineage
    found = _found.get((function, axis_name, compat.trace_settings()), dict)
    if lineage not in found:
        maps = _maps_lists(call, function.positions, axis_name, batch, lineage)
        if maps is None:
            return None
        found[lineage] = maps
    if not found[lineage]:
        return None
    was_wanted = lineage.is_wanted
    lineage.is_wanted = True
    fold_if_wanted(batch)
    if frame_of(batch).lineage:
        return batch
    if placement_of(batch) is None and can_repack() and not was_wanted:
        raise UnfoldedBatchError
    folded = foldable.fold(batch)
    foldable.is_traced |= folded is not None
    return folded


def _maps_lists(
    call: Shared, positions: tuple[int, ...], axis_name: Hashable, batch: Batch, lineage: Lineage
) -> bool | None:
    """`None` if this batch cannot tell."""
    is_uniform = len({cell.signature.structure for cell in frame_of(batch).layout.cells}) == 1
    level = fold(blank_items(batch), lineage) if lineage.forms or not is_uniform else None
    if level is None:
        return None if is_uniform or lineage.forms else False
    try:
        with refusing():
            return survey(call, positions, level, axis_name).maps_lists
    except NeedsList:
        return False
