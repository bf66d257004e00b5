"""A crowd: so many items on packed rows that weighing and dealing each would take longer than running it.

They are weighed in blocks, and each device takes a stretch of them, so that rows which lie end to end stay so.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from raggedshard._plan.balance import GRAIN, pour
from raggedshard._plan.layout import Cell, Placement
from raggedshard._plan.report import PartialPlan
from raggedshard._plan.workload import Workload

CROWD = 2**15
_BLOCK = 128

_Work: TypeAlias = Callable[[np.ndarray], np.ndarray]


def edges(count: int) -> np.ndarray:
    """The positions at which blocks start, and then the end."""
    return np.append(np.arange(0, count, _BLOCK), count)


def weigh(lengths: np.ndarray, *works: _Work) -> list[np.ndarray]:
    """Each item's work, as that of its block's mean lengths. On packed rows, work is about linear in those."""
    members = np.diff(starts := edges(len(lengths)))
    means = np.add.reduceat(lengths, starts[:-1]) / members[:, None]
    return [each.astype(np.float32).repeat(members) for each in (work(means) for work in works)]


def cut(edges: np.ndarray, rows: np.ndarray, work: _Work, loads: np.ndarray) -> np.ndarray | None:
    """Where each device's stretch starts, and then the end, for blocks whose lengths add up to `rows`.

    `None` if a block is too much of a device's work.
    """
    each = work(rows / np.diff(edges)[:, None]) * np.diff(edges)
    if each.max() > GRAIN * each.sum() / len(loads):
        return None
    return edges[pour(each, loads).searchsorted(np.arange(len(loads) + 1))]


def place_in_order(
    workloads: Sequence[Workload], homes: Sequence[int], cells: tuple[Cell, ...], costs: np.ndarray, loads: np.ndarray
) -> tuple[Placement, PartialPlan] | None:
    """For workloads that have one cell each, their `homes`. `None` unless one is a crowd, and the rest are empty."""
    ragged = [workload for workload in workloads if 0 not in workload.signature.dims]
    if len(ragged) != 1 or (crowd := ragged[0]).item_stages or crowd.packed_cost is None:
        return None
    starts = edges(max(int(workload.index[-1]) for workload in workloads) + 1)
    firsts = crowd.index.searchsorted(starts)
    rows, has_items = np.zeros((len(starts) - 1, crowd.signature.symbols), np.int64), firsts[:-1] < firsts[1:]
    rows[has_items] = np.add.reduceat(crowd.lengths, firsts[:-1][has_items])
    if (cuts := cut(starts, rows, crowd.trace.staged.packed_work, loads)) is None:
        return None
    counts, stretches = np.zeros((len(loads), len(cells)), np.int64), {}
    for workload, home in zip(workloads, homes):
        counts[:, home] = np.diff(own := workload.index.searchsorted(cuts))
        stretches |= {(device, home): (workload, slice(*span)) for device, span in enumerate(itertools.pairwise(own))}
    runs = [(crowd, slice(None))] if len(workloads) == 1 else [stretches[key] for key in sorted(stretches)]
    symbols = max(len(cell.bucket) for cell in cells)

    def joined(column: Callable[[Workload], np.ndarray], dtype: Any = np.int64) -> np.ndarray:
        parts = [column(workload)[rows] for workload, rows in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=dtype)

    @functools.cache
    def lengths(workload: Workload) -> np.ndarray:
        own, missing = workload.lengths, symbols - workload.signature.symbols
        return np.hstack([own, np.ones((len(own), missing), np.int64)]) if missing else own

    placement = Placement(counts, joined(lambda workload: workload.index), joined(lengths))
    device, cell = (
        column.astype(np.min_scalar_type(counts.size)).repeat(counts.ravel()) for column in np.indices(counts.shape)
    )
    tiles = np.array([one.tile for one in cells])
    return placement, PartialPlan(
        index=placement.index,
        device=device,
        cell=cell,
        cost=joined(lambda workload: workload.true_cost, np.float32),
        cells=cells,
        work=-(-counts // tiles) * tiles * costs,
        packed=joined(lambda d: 0 * d.true_cost if d.packed_cost is None else d.packed_cost, np.float32),
    )
