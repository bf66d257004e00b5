"""Deal tiles to devices so that the busiest one has as little as possible to do."""

import heapq

import numpy as np

_CLOSE_ENOUGH = 1.002


def balance(tiles: np.ndarray, costs: np.ndarray, start: np.ndarray) -> np.ndarray:
    """How many tiles of each cell each device runs, as `(devices, cells)`.

    Cell `c` has `tiles[c]` tiles of cost `costs[c]`, and device `d` already has `start[d]` to do.
    The largest go first, each to the least loaded device; moves and swaps then refine that.
    """
    devices = len(start)
    if devices == 1:
        return tiles[None, :].copy()
    dealt = np.zeros((devices, len(tiles)), np.int64)
    heap = [(load, 0, device) for device, load in enumerate(start.tolist())]
    heapq.heapify(heap)
    for cell in np.argsort(-costs, kind="stable").tolist():
        cost, column = float(costs[cell]), [0] * devices
        for _ in range(tiles[cell]):
            load, held, device = heap[0]
            heapq.heapreplace(heap, (load + cost, held + 1, device))
            column[device] += 1
        dealt[:, cell] = column
    _refine(dealt, costs, start + dealt @ costs)
    return dealt


def _refine(dealt: np.ndarray, costs: np.ndarray, loads: np.ndarray) -> None:
    floor = _CLOSE_ENOUGH * max(loads.mean(), costs[dealt.any(axis=0)].max(initial=0))
    returned = np.append(costs, 0.0)  # The last choice, nothing in return, is a plain move.
    for _ in range(min(4 * len(loads), 256)):
        busiest = int(loads.argmax())
        if loads[busiest] <= floor:
            return
        given = np.flatnonzero(dealt[busiest])
        partners = np.argsort(loads, kind="stable")[:32]
        offered = np.column_stack([dealt[partners] > 0, np.ones(len(partners), bool)])
        partner, taken = np.nonzero(offered)
        shift = costs[given][:, None] - returned[taken][None, :]
        peak = np.maximum(loads[busiest] - shift, loads[partners[partner]] + shift)
        if not peak.size or peak.min() >= loads[busiest] * (1 - 1e-9):
            return
        row, column = np.unravel_index(peak.argmin(), peak.shape)
        other = partners[partner[column]]
        dealt[busiest, given[row]] -= 1
        dealt[other, given[row]] += 1
        if taken[column] < len(costs):
            dealt[other, taken[column]] -= 1
            dealt[busiest, taken[column]] += 1
        loads[busiest] -= shift[row, column]
        loads[other] += shift[row, column]
