"""Deal tiles to devices so that the busiest one has as little as possible to do."""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

_CLOSE_ENOUGH = 1.002
_PROMISE = 1.05  # The busiest device's load, over the least that it could be.
_STEPS = 200_000
_GRAIN = 0.02  # Of a device's load. Items this small unbalance it by at most half as much.


def balance(tiles: np.ndarray, costs: np.ndarray, start: np.ndarray, thorough: bool = False) -> np.ndarray:
    """How many tiles of each cell each device runs, as `(devices, cells)`.

    Cell `c` has `tiles[c]` tiles of cost `costs[c]`, and device `d` already has `start[d]` to do.
    The largest go first, each to the least loaded device; moves and swaps then refine that.
    For a plan that is kept, `thorough` goes on to search while the result may be more than 5% from the best.
    """
    if len(start) == 1:
        return tiles[None, :].copy()
    dealt = _deal(tiles, costs, start, np.zeros((len(start), len(tiles)), np.int64))
    if not thorough:
        return dealt
    steps = _STEPS
    mean = (start.sum() + tiles @ costs) / len(start)
    floor = max(mean, start.max(), start.min() + costs[tiles > 0].max(initial=0))
    # Added last to the least loaded device, a smaller tile cannot break the promise.
    large = np.repeat(np.arange(len(tiles)), tiles * (costs > (_PROMISE - 1) * floor))
    large = large[np.argsort(-costs[large], kind="stable")]
    while len(large) <= steps and (limit := (start + dealt @ costs).max() / _PROMISE) > floor:
        owners, steps = _search(costs[large].tolist(), start.tolist(), limit, steps)
        if owners is None:
            break
        placed = np.zeros_like(dealt)
        np.add.at(placed, (np.array(owners, np.int64), large), 1)
        dealt = _deal(tiles - placed.sum(axis=0), costs, start, placed)
    return dealt


def owners_of(costs: Sequence[float], devices: int) -> tuple[int, ...]:
    """The device of each of some single jobs."""
    dealt = balance(np.ones(len(costs), np.int64), np.array(costs, np.float64), np.zeros(devices), thorough=True)
    return tuple(dealt.argmax(axis=0).tolist())


def _deal(tiles: np.ndarray, costs: np.ndarray, start: np.ndarray, dealt: np.ndarray) -> np.ndarray:
    """Add `tiles` to those that are `dealt` already."""
    devices = len(start)
    heap = [(load, 0, device) for device, load in enumerate((start + dealt @ costs).tolist())]
    heapq.heapify(heap)
    for cell in np.argsort(-costs, kind="stable").tolist():
        cost = float(costs[cell])
        column = [0] * devices
        for _ in range(tiles[cell]):
            load, held, device = heap[0]
            heapq.heapreplace(heap, (load + cost, held + 1, device))
            column[device] += 1
        dealt[:, cell] += column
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


def _search(costs: list[float], loads: list[float], limit: float, steps: int) -> tuple[list[int] | None, int]:
    """A device for each cost, largest first, such that no load exceeds `limit`; and the steps that are left."""
    spare = limit * len(loads) - sum(loads) - sum(costs)
    owners: list[int] = []
    earlier: list[list[float]] = []  # The loads before each choice.
    untried: list[list[int]] = []
    seen: set[tuple[float, ...]] = set()
    while len(owners) < len(costs):
        if len(untried) == len(owners):
            steps -= 1 + len(loads) // 16
            cost = costs[len(owners)]
            state = (len(owners), *sorted(loads))
            # Room that not even the smallest cost fits in is lost. Devices with equal loads are interchangeable.
            hopeless = state in seen or sum(limit - load for load in loads if load + costs[-1] > limit) > spare
            fitting = {} if hopeless else {load: device for device, load in enumerate(loads) if load + cost <= limit}
            untried.append([fitting[load] for load in sorted(fitting)])
            seen.add(state)
        if steps < 0 or not (untried[-1] or owners):
            return None, steps
        if untried[-1]:
            owners.append(untried[-1].pop())
            earlier.append(loads.copy())
            loads[owners[-1]] += costs[len(owners) - 1]
        else:
            untried.pop()
            owners.pop()
            loads = earlier.pop()
    return owners, steps


def deal_tiles(
    members: np.ndarray, tiles: np.ndarray, costs: np.ndarray, start: np.ndarray, thorough: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How many of each cell's `members` each device holds, in whole `tiles` but for one; and the loads then."""
    dealt = balance(-(-members // tiles), costs * tiles, start, thorough)
    held = dealt * tiles
    held[held.argmax(axis=0), np.arange(len(tiles))] -= held.sum(axis=0) - members  # The short tile.
    return held, start + dealt @ (costs * tiles)


def deal_items(costs: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The device of each item, where each has a cost of its own."""
    devices = np.arange(len(start))
    cuts = even_cuts(costs, start)
    if cuts is not None:
        return devices.repeat(np.diff(cuts))
    small = costs <= (start.sum() + costs.sum()) / len(start) * _GRAIN
    (large,) = np.nonzero(~small)
    values, which, counts = np.unique(costs[large], return_inverse=True, return_counts=True)
    dealt = balance(counts, values, start)
    device = np.empty(len(costs), np.int64)
    device[large[np.argsort(which, kind="stable")]] = np.tile(devices, len(values)).repeat(dealt.T.ravel())
    cuts, _ = _pour(costs[small], (start + dealt @ values).tolist())
    device[small] = devices.repeat(np.diff(cuts))
    return device


def in_fewest_tiles(device: np.ndarray, costs: np.ndarray, tile: int, devices: int) -> np.ndarray:
    """The `device` of each item, once the cheapest have left any device that would need an extra tile for them."""
    room = -(-len(device) // (devices * tile)) * tile
    held = np.bincount(device, minlength=devices)
    if held.max() <= room:
        return device
    dearest_first = np.lexsort((-costs, device))
    place = np.arange(len(device)) - (held.cumsum() - held).repeat(held)
    moved = dearest_first[place >= room]
    _, free = np.nonzero(np.arange(room)[:, None] >= held)  # A device for each free place, the emptiest first.
    device = device.copy()
    device[moved] = free[: len(moved)]
    return device


def even_cuts(costs: np.ndarray, start: np.ndarray) -> list[int] | None:
    """Where each device's consecutive items begin, and then the end. `None` if that would be uneven."""
    cuts, loads = _pour(costs, start.tolist())
    return cuts if max(loads) <= sum(loads) / len(loads) * (1 + _GRAIN / 2) else None


def _pour(costs: np.ndarray, start: list[float]) -> tuple[list[int], list[float]]:
    """Fill the devices in turn, to one level. Returns where each begins, with the end, and their loads."""
    before = np.zeros(len(costs) + 1)
    np.add.accumulate(costs, dtype=np.float64, out=before[1:])
    total = before.item(-1)
    level = min((total + loads) / count for count, loads in enumerate(itertools.accumulate(sorted(start)), 1))
    cuts = [0]
    for wanted in itertools.accumulate(max(level - load, 0) for load in start[:-1]):
        cut = int(before.searchsorted(wanted, "right")) - 1
        if cut < len(costs) and before.item(cut) + costs.item(cut) / 2 <= wanted:  # Most of the next one fits too.
            cut += 1
        cuts.append(cut)
    cuts.append(len(costs))
    poured = (before.item(stop) - before.item(first) for first, stop in itertools.pairwise(cuts))
    return cuts, [load + more for load, more in zip(start, poured)]


def stable_order(keys: np.ndarray, bound: int) -> np.ndarray:
    """Of keys below `bound`. On 16 bits NumPy takes linear time."""
    return (keys.astype(np.uint16) if bound <= 2**16 and len(keys) > 64 else keys).argsort(kind="stable")
