"""The static sizes of a staged program: its blocks, its packs, and the buckets of its item stages."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raggedshard._base import sizes
from raggedshard._base.backend import Backend
from raggedshard._base.sizes import Shape, Size, power_of_two_below
from raggedshard._packed.nodes import ITEMS, width
from raggedshard._packed.staged import StagedTrace

_FEWEST_TILED = 4  # With fewer items to a step, gathering and scattering them costs more than the steps do.
_LEAST_SAVING = 0.015  # Of the work. A bucket that saves less is run as the next.


class Span(NamedTuple):
    """Consecutive cells whose item stages run at one bucket."""

    cells: int
    bucket: Shape
    tile: int


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """By domain: a pack takes items while their rows `fill` no more, and their padding stays within its `room`."""

    block: dict[Size, int]
    tail: dict[Size, int]  # A smaller block, for a pack's last rows, in the stages that have products with weights.
    fill: dict[Size, int]
    room: dict[Size, int]
    spans: tuple[Span, ...]
    pads: bool  # Whether there is an item stage.

    @property
    def longest(self) -> int:
        return max(sizes.padded(domain, span.bucket) for domain in self.block for span in self.spans)

    def reach(self, domain: Size) -> list[int]:
        """By cell, how many rows an item stage reads for an item."""
        return [self.pads * sizes.padded(domain, span.bucket) for span in self.spans for _ in range(span.cells)]

    def fits(self, starts: dict[Size, Any], lengths: dict[Size, Any], reach: dict[Size, Any]) -> Any:
        """For items that would start at these rows, whether each fits the pack."""
        fits = np.True_
        for d, start in starts.items():
            fits = (lengths[d] <= self.fill[d] - start) & (reach[d] <= self.room[d] - start) & fits
        return fits

    def trips(self, domain: Size, rows: Any, heavy: bool) -> list[tuple[int, Any]]:
        """Each size of block that a stage runs for that many rows, and how often. Small ones are slower by the row."""
        size, small = self.block[domain], self.tail.get(domain) if heavy else None
        if small is None:
            return [(size, (rows + (size - 1)) // size)]
        large = (rows + (small - 1)) // size
        left = rows - large * size
        return [(size, large), (small, (left > 0) * (left + (small - 1)) // small)]

    def filler_work(self, staged: StagedTrace, lengths: np.ndarray, cell: np.ndarray) -> float:
        """The work on rows past the end of a pack, when a device runs these items in this order."""
        domains = [domain for domain in self.block if domain != ITEMS]
        rows = dict(zip(domains, np.maximum(sizes.tabulate(domains, lengths), 0).T))
        reach = {domain: np.array(self.reach(domain))[cell] for domain in domains}
        firsts = [0]
        while (first := firsts[-1]) < len(lengths):
            some = slice(first, min(first + self.room[ITEMS], len(lengths)))
            own, padded = ({domain: column[some] for domain, column in x.items()} for x in (rows, reach))
            fits = self.fits({domain: column.cumsum() - column for domain, column in own.items()}, own, padded)
            firsts.append(first + max(1, int(np.append(np.broadcast_to(fits, some.stop - first), False).argmin())))
        held = {ITEMS: np.diff(firsts)} | {domain: np.add.reduceat(rows[domain], firsts[:-1]) for domain in domains}
        work = 0.0
        for stage, each in staged.stage_work.items():
            if stage.domain is not None and (real := held[stage.domain]).any():
                run = sum(size * trips.sum() for size, trips in self.trips(stage.domain, real, stage.has_products))
                work += each(lengths).sum() * (run / real.sum() - 1)
        return work


def _rounded(value: float, multiple: int) -> int:
    return max(1, -(-int(value) // multiple)) * multiple


def _merged(staged: StagedTrace, spans: list[Span]) -> list[Span]:
    """Join neighbours while that costs little, supposing that every cell has the same share of the work."""
    buckets = np.array([span.bucket for span in spans], np.int64)
    padded = staged.padded_work(buckets)
    whole = padded + staged.packed_work(buckets)

    def excess(first: int, span: Span) -> float:
        members = slice(first, first + span.cells)
        return float(((staged.padded_work(np.array([span.bucket])) - padded[members]) / whole[members]).sum())

    while len(spans) > 1:
        firsts, options = np.cumsum([0] + [span.cells for span in spans]).tolist(), []
        for i, (a, b) in enumerate(itertools.pairwise(spans)):
            joined = Span(a.cells + b.cells, tuple(map(max, a.bucket, b.bucket)), max(a.tile, b.tile))
            options.append((excess(firsts[i], joined) - excess(firsts[i], a) - excess(firsts[i + 1], b), i, joined))
        added, i, joined = min(options)
        if added > _LEAST_SAVING * len(buckets):
            break
        spans[i : i + 2] = [joined]
    return spans


def _tile(staged: StagedTrace, span: Span, backend: Backend) -> int:
    stages = max(1, staged.item_stages)
    work = staged.padded_work(np.array([span.bucket], np.int64))[0] / stages
    tile = power_of_two_below(min(span.tile, backend.tile_work / 4 / work))
    return 1 if staged.padded.alone or tile < _FEWEST_TILED else tile


def geometry_of(
    staged: StagedTrace,
    cells: Sequence[tuple[Shape, int]],
    most: Sequence[float],
    items: float,
    backend: Backend,
    merge: bool,
) -> Geometry:
    """For cells, each a bucket and a tile, of which a device could hold `most` items if it held no other.

    It holds at most `items` in all. With `merge`, item stages may run several cells at one bucket.
    """
    spans = [Span(1, bucket, tile) for bucket, tile in cells]
    spans = _merged(staged, spans) if merge else spans
    domains = [domain for domain in staged.domains if domain != ITEMS]
    held = {d: max(count * sizes.padded(d, bucket) for count, (bucket, _) in zip(most, cells)) for d in domains}
    held[ITEMS] = items
    blocks = {domain: _blocks(staged, domain, cells[0][0], held[domain], backend) for domain in staged.domains}
    block = {domain: found[0] for domain, found in blocks.items()}

    nbytes = {domain: _row_bytes(staged, domain) for domain in staged.domains}
    # Every domain gets room for the same share of the items.
    heavy = [domain for domain in domains if _is_heavy(staged, domain, cells[0][0], backend)]
    shares = [backend.pack_blocks * blocks[d][-1 if d in heavy else 0] / held[d] for d in domains]
    # Cheap rows do best in packs that stay in the cache.
    budget = backend.pack_bytes / (1 if heavy else 12)
    share = min(1, max(shares, default=1), budget / max(1, sum(held[d] * nbytes[d] for d in domains)))
    reach = {domain: max(sizes.padded(domain, span.bucket) for span in spans) for domain in domains}
    fill = {d: max(_rounded(reach[d], block[d]), int(share * held[d]) // block[d] * block[d]) for d in domains}
    # That of the most bytes sets the pace: no other may end a pack before its blocks are full.
    for leader in sorted(domains, key=lambda domain: held[domain] * nbytes[domain])[-1:]:
        for domain in set(domains) - {leader}:
            fill[domain] = max(fill[domain], _rounded(1.25 * fill[leader] * held[domain] / held[leader], block[domain]))
    room = {d: fill[d] + bool(staged.item_stages) * min(reach[d], fill[d] // 4) for d in domains}
    items = min(held[ITEMS], *(rows / 4 for rows in fill.values()), backend.pack_bytes / nbytes[ITEMS])
    block[ITEMS] = min(block[ITEMS], power_of_two_below(items))
    room[ITEMS] = _rounded(items, block[ITEMS])
    tail = {domain: found[1] for domain, found in blocks.items() if len(found) > 1}
    spans = tuple(span._replace(tile=min(_tile(staged, span, backend), room[ITEMS])) for span in spans)
    return Geometry(block=block, tail=tail, fill=fill, room=room, spans=spans, pads=bool(staged.item_stages))


def _row_bytes(staged: StagedTrace, domain: Size) -> int:
    return sum(buffer.nbytes for buffer in staged.buffers if buffer.domain == domain) + 4


def _row_work(staged: StagedTrace, domain: Size, bucket: Shape) -> float:
    work = sum(each(np.array([bucket]))[0] for stage, each in staged.stage_work.items() if stage.domain == domain)
    return 1 + work / sizes.padded(domain, bucket)


def _is_heavy(staged: StagedTrace, domain: Size, bucket: Shape, backend: Backend) -> bool:
    """Whether a block takes long enough that the speed of its products is all that counts."""
    takes_long = _row_work(staged, domain, bucket) * backend.block_rows > 16 * backend.tile_work
    return backend.always_packs or (domain != ITEMS and takes_long)


def _blocks(staged: StagedTrace, domain: Size, bucket: Shape, held: float, backend: Backend) -> list[int]:
    """The rows of a block, and of a smaller one if a pack's last would waste much. A device holds up to `held` rows."""
    nodes = [node for stage in staged.stages if stage.domain == domain for node in stage.nodes]
    widest = max((width(var) for node in nodes if node.role in ("row", "leaf") for var in node.outvars), default=1)
    work = _row_work(staged, domain, bucket)
    rows, least = backend.block_rows, backend.block_rows // 16
    if _is_heavy(staged, domain, bucket, backend):
        if rows * _row_bytes(staged, domain) > backend.pack_bytes and not backend.always_packs:
            return [min(rows // 2, max(least, int(held / 2)))]  # As in training. Packs are short, and nearly all full.
        return [rows, rows // 4] if held > rows / 2 or backend.always_packs else [max(least, int(held / 2), 1)]
    wanted = min(backend.block_elements / widest, 16 * backend.tile_work / work, backend.block_elements / 16, held / 32)
    rows = power_of_two_below(min(max(wanted, least), backend.pack_bytes / 4 / widest))
    # Where buckets take the time to compile, a second size of block is not worth more of it.
    wasteful = domain != ITEMS and rows >= 4 * least and 128 * rows > held
    return [rows, rows // 4] if wasteful and not staged.item_stages else [rows]
