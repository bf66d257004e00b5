"""The static sizes of a staged program: its blocks, its packs, and the buckets of its item stages."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.sizes import Shape, Size, power_of_two_below
from raggedshard._jax.types import Array
from raggedshard._lower.emitters.cpu.buffers import Buffer
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.images.primitives import MARGIN
from raggedshard._lower.packed.nodes import ITEMS, width
from raggedshard._lower.padded.tiling import Pace

_FEWEST_TILED = 4  # With fewer items to a step, gathering and scattering them costs more than the steps do.
_MANY_ITEMS = 2**15
_FEWEST_ALIGNED = 64
_STEPPED_BYTES = 2**30  # What a pack may hold, if its items step together over weights.
_LEAST_SAVING = 0.015  # Of the work. A bucket that saves less is run as the next.
_MOST_UNUSED = 0.04  # Of the work, the share that may go to the unused rows of a large block.


class Span(NamedTuple):
    """Consecutive cells whose item stages run at one bucket."""

    cells: int
    bucket: Shape
    tile: int
    lanes: int = 1  # The tile of the stages whose items step together.

    def tile_at(self, pace: Pace) -> int:
        if pace.alone:
            return 1
        return self.lanes if pace.loops else self.tile


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """Its dicts are by domain. A pack takes items while their rows stay within `fill`, and their padding in `room`."""

    block: dict[Size, int]
    tail: dict[Size, int]  # A smaller block, for a pack's last rows, in the stages that have products with weights.
    aligned: tuple[Size, ...]  # Where items are so long that each starts a block, and no row looks its item up.
    fill: dict[Size, int]
    room: dict[Size, int]
    margin: int  # Unused rows, before the first item's and after the room.
    spans: tuple[Span, ...]
    pads: bool  # Whether there is an item stage.

    @property
    def longest(self) -> int:
        return max(sizes.padded(domain, span.bucket) for domain in self.block for span in self.spans)

    @property
    def ragged(self) -> list[Size]:
        """The domains other than `ITEMS`."""
        return [domain for domain in self.block if domain != ITEMS]

    def first(self, domain: Size) -> int:
        """The row at which a pack starts."""
        return 0 if domain == ITEMS else self.margin

    def rows(self, domain: Size) -> int:
        """Of a buffer."""
        return self.room[domain] + 2 * self.first(domain)

    def shape(self, buffers: Sequence[Buffer]) -> Shape:
        """Of an array that can be reshaped to each of these."""
        elements = max(self.rows(buffer.domain) * buffer.width for buffer in buffers)
        return _rounded(elements, math.lcm(*(buffer.width for buffer in buffers))) // buffers[0].width, buffers[0].width

    def pack_bytes(self, staged: LoopedTrace) -> int:
        """What a pack's values take."""
        arrays = [*staged.arrays, *([buffer] for buffer in staged.of_repeats)]
        return sum(math.prod(self.shape(buffers)) * buffers[0].dtype.itemsize for buffers in arrays)

    def reach(self, domain: Size) -> list[int]:
        """By cell, how many rows an item stage reads for an item."""
        buckets = [span.bucket for span in self.spans for _ in range(span.cells)]
        return [sizes.padded(domain, bucket) if self.pads else 0 for bucket in buckets]

    def fits(
        self, starts: Mapping[Size, Array], lengths: Mapping[Size, Array], reach: Mapping[Size, Array]
    ) -> Array | np.bool_:
        """For items that would start at these rows, whether each fits the pack."""
        fits: Array | np.bool_ = np.True_
        for d, start in starts.items():
            fits = (lengths[d] <= self.fill[d] - start) & (reach[d] <= self.room[d] - start) & fits
        return fits

    def trips(self, domain: Size, rows: Array, heavy: bool) -> list[tuple[int, Array]]:
        """Each size of block that a stage runs for that many rows, and how often. Small ones are slower by the row."""
        size = self.block[domain]
        small = self.tail.get(domain) if heavy else None
        if small is None:
            return [(size, (rows + (size - 1)) // size)]
        large = (rows + (small - 1)) // size
        left = rows - large * size
        return [(size, large), (small, (left > 0) * (left + (small - 1)) // small)]

    def filler_work(self, staged: LoopedTrace, lengths: np.ndarray, cell: np.ndarray) -> float:
        """The work on rows past the end of a pack, when a device runs these items in this order."""
        domains = self.ragged
        rows = dict(zip(domains, np.maximum(sizes.tabulate(domains, lengths), 0).T))
        reach = {domain: np.array(self.reach(domain))[cell] for domain in domains}
        firsts = [0]
        while firsts[-1] < len(lengths):
            first = firsts[-1]
            some = slice(first, min(first + self.room[ITEMS], len(lengths)))
            own, padded = ({domain: column[some] for domain, column in x.items()} for x in (rows, reach))
            fits = self.fits({domain: column.cumsum() - column for domain, column in own.items()}, own, padded)
            firsts.append(first + max(1, int(np.append(np.broadcast_to(fits, some.stop - first), False).argmin())))
        held = {ITEMS: np.diff(firsts)} | {domain: np.add.reduceat(rows[domain], firsts[:-1]) for domain in domains}
        work = 0.0
        for stage, each in staged.stage_work.items():
            if stage.domain is not None and held[stage.domain].any():
                real = rows[stage.domain] if stage.domain in self.aligned else held[stage.domain]
                run = sum(size * trips.sum() for size, trips in self.trips(stage.domain, real, stage.has_products))
                work += each(lengths).sum() * (run / real.sum() - 1)
        return work


def _rounded(value: float, multiple: int) -> int:
    return max(1, -(-int(value) // multiple)) * multiple


def _merged(staged: LoopedTrace, spans: list[Span]) -> list[Span]:
    """Join neighbours while that costs little, supposing that every cell has the same share of the work."""
    buckets = np.array([span.bucket for span in spans], np.int64)
    padded = staged.padded_work(buckets)
    whole = padded + staged.packed_work(buckets)

    def excess(first: int, span: Span) -> float:
        members = slice(first, first + span.cells)
        return float(((staged.padded_work(np.array([span.bucket])) - padded[members]) / whole[members]).sum())

    while len(spans) > 1:
        firsts = np.cumsum([0] + [span.cells for span in spans]).tolist()
        options = []
        for i, (a, b) in enumerate(itertools.pairwise(spans)):
            joined = Span(a.cells + b.cells, tuple(map(max, a.bucket, b.bucket)), max(a.tile, b.tile))
            options.append((excess(firsts[i], joined) - excess(firsts[i], a) - excess(firsts[i + 1], b), i, joined))
        added, i, joined = min(options)
        if added > _LEAST_SAVING * len(buckets):
            break
        spans[i : i + 2] = [joined]
    return spans


def _tile(staged: LoopedTrace, span: Span, backend: Backend) -> int:
    stages = max(1, staged.item_stages)
    work = staged.padded_work(np.array([span.bucket], np.int64))[0] / stages
    tile = power_of_two_below(min(span.tile, staged.padded.tile_work(backend) / 4 / work))
    return 1 if tile < _FEWEST_TILED else tile


def _lanes(staged: LoopedTrace, span: Span, usual: float, backend: Backend) -> int:
    """For a span of which a device has about the `usual` number of items."""
    bucket = np.array(span.bucket, np.int64)
    widest = (
        loops.widest(bucket, staged.stage_work[stage](bucket[None])[0], backend)
        for stage, loops in staged.loops.items()
    )
    return max(1, int(min(usual, min(widest, default=1))))


def geometry_of(
    staged: LoopedTrace,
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
    if merge and staged.steps_over_weights:  # The cells were fitted without knowing what a further tile costs.
        spans = [
            Span(len(cells), tuple(np.max([bucket for bucket, _ in cells], axis=0).tolist()), math.ceil(items / 2))
        ]
    spans = _merged(staged, spans) if merge else spans
    domains = [domain for domain in staged.domains if domain != ITEMS]
    held = {d: max(count * sizes.padded(d, bucket) for count, (bucket, _) in zip(most, cells)) for d in domains}
    if staged.loops:  # A domain such as a cache's has more rows than the slabs suggest.
        held = {domain: max(rows, items * sizes.evaluate(domain, staged.usual) / 2) for domain, rows in held.items()}
    held[ITEMS] = items
    blocks = {domain: _blocks(staged, domain, cells[0][0], held[domain], backend) for domain in staged.domains}
    heavy = [domain for domain in domains if _is_heavy(staged, domain, cells[0][0], backend)]
    aligned = _aligned_blocks(staged, {d: blocks[d][0] for d in domains if backend.always_packs or d not in heavy})
    blocks |= {domain: [rows] for domain, rows in aligned.items()}
    block = {domain: found[0] for domain, found in blocks.items()}
    reach = {d: max(sizes.padded(d, span.bucket) for span in spans) for d in domains}
    whole = {d: _rounded(reach[d], block[d]) for d in domains}
    if staged.on_pixels:  # Packs are sized for usual images. Filling the largest bucket's room would be slow.
        usual_bytes = max(1, int(staged.stored_bytes(np.array(staged.usual, np.int64))))
        count = max(2, backend.pack_bytes / (1 if heavy else 4) / usual_bytes)
        fill = {d: _rounded(min(count * sizes.evaluate(d, staged.usual), held[d]), block[d]) for d in domains}
        items = 2 * count
    else:
        fill = _fill(staged, blocks, held, whole, heavy, backend)
        # A pack costs time for every item that it has room for. For many cheap items that matters, so it gets less.
        is_light = items >= _MANY_ITEMS and not heavy
        each = {d: max(4, sizes.evaluate(d, staged.usual)) if is_light else 4 for d in domains}
        items = min((rows / each[d] for d, rows in fill.items()), default=math.inf)
    room = {d: max(fill[d], whole[d]) + aligned.get(d, 0) for d in domains}
    if staged.item_stages:
        room = {d: rows + min(reach[d], rows // 4) for d, rows in room.items()}
    most_bytes = _STEPPED_BYTES if staged.steps_over_weights else backend.pack_bytes
    items = min(items, held[ITEMS], most_bytes / _row_bytes(staged, ITEMS))
    block[ITEMS] = min(block[ITEMS], power_of_two_below(items))
    room[ITEMS] = _rounded(items, block[ITEMS])
    tail = {domain: found[1] for domain, found in blocks.items() if len(found) > 1}
    spans = [span._replace(lanes=_lanes(staged, span, min(span.tile, room[ITEMS]), backend)) for span in spans]
    spans = tuple(span._replace(tile=min(_tile(staged, span, backend), room[ITEMS])) for span in spans)
    return Geometry(
        block=block,
        tail=tail,
        aligned=tuple(aligned),
        fill=fill,
        room=room,
        margin=MARGIN if staged.on_pixels else 0,
        spans=spans,
        pads=bool(staged.item_stages),
    )


def _fill(
    staged: LoopedTrace,
    blocks: dict[Size, list[int]],
    held: dict[Size, float],
    least: dict[Size, int],
    heavy: Sequence[Size],
    backend: Backend,
) -> dict[Size, int]:
    """Every domain gets rows for the same share of the items, and no fewer than its `least`."""
    block = {d: blocks[d][0] for d in least}
    nbytes = {d: held[d] * _row_bytes(staged, d) for d in least}
    shares = [backend.pack_blocks * blocks[d][-1 if d in heavy else 0] / held[d] for d in least]
    budget = backend.pack_bytes / (1 if heavy else 12)  # Cheap rows do best in packs that stay in the cache.
    share = min(1, max(shares, default=1), budget / max(1, sum(nbytes.values())))
    if staged.steps_over_weights and not backend.always_packs:  # Each further pack would read them at every step.
        share = min(1, _STEPPED_BYTES / max(1, sum(nbytes.values())))
        least = {d: max(rows, _rounded(share * held[d], block[d])) for d, rows in least.items()}
    fill = {d: max(least[d], int(share * held[d]) // block[d] * block[d]) for d in least}
    # The domain with the most bytes should fill first, so the others get a quarter more than their share.
    for leader in sorted(least, key=nbytes.__getitem__)[-1:]:
        for domain in set(least) - {leader}:
            fill[domain] = max(fill[domain], _rounded(1.25 * fill[leader] * held[domain] / held[leader], block[domain]))
    return fill


def _aligned_blocks(staged: LoopedTrace, blocks: dict[Size, int]) -> dict[Size, int]:
    """The levels at which a usual image fills several blocks that are still large enough, with the rows of those."""
    found = {d: min(rows, power_of_two_below(sizes.evaluate(d, staged.usual) / 4)) for d, rows in blocks.items()}
    return {d: rows for d, rows in found.items() if staged.on_pixels and rows >= min(blocks[d], _FEWEST_ALIGNED)}


def _row_bytes(staged: LoopedTrace, domain: Size) -> int:
    buffers = [*(first for first, *_ in staged.arrays), *staged.of_repeats]
    return sum(buffer.nbytes for buffer in buffers if buffer.domain == domain) + 4


def _row_work(staged: LoopedTrace, domain: Size, bucket: Shape) -> float:
    work = sum(each(np.array([bucket]))[0] for stage, each in staged.stage_work.items() if stage.domain == domain)
    return 1 + work / sizes.padded(domain, bucket)


def _is_heavy(staged: LoopedTrace, domain: Size, bucket: Shape, backend: Backend) -> bool:
    """Whether a block has so much work that it does not matter if its values stay in the cache."""
    takes_long = _row_work(staged, domain, bucket) * backend.block_rows > 16 * backend.tile_work
    return backend.always_packs or (domain != ITEMS and takes_long)


def _needs_tail(staged: LoopedTrace, domain: Size, held: float, backend: Backend) -> bool:
    """A pack's last block is half empty. Where buckets take long to compile, a smaller one must save much of that."""
    if backend.always_packs or staged.on_pixels or staged.sharded or not staged.item_stages:
        return True
    in_pack = min(held, backend.pack_blocks * backend.block_rows, backend.pack_bytes / _row_bytes(staged, domain))
    usual = np.array([staged.usual], np.int64)
    (packed,) = staged.packed_work(usual)
    return packed * backend.block_rows / 2 / in_pack > _MOST_UNUSED * (packed + staged.padded_work(usual)[0])


def _blocks(staged: LoopedTrace, domain: Size, bucket: Shape, held: float, backend: Backend) -> list[int]:
    """The rows of a block, and of a smaller one if a pack's last would waste much. A device holds up to `held` rows."""
    nodes = [node for stage in staged.stages if stage.domain == domain for node in stage.nodes]
    widest = max((width(var) for node in nodes if node.role in ("row", "leaf") for var in node.outvars), default=1)
    work = _row_work(staged, domain, bucket)
    rows = backend.block_rows
    least = rows // (96 if staged.sharded else 16)  # Where weights are sharded, a few rows' room counts.
    if _is_heavy(staged, domain, bucket, backend):
        if rows * _row_bytes(staged, domain) > backend.pack_bytes and not backend.always_packs:
            return [min(rows // 2, max(least, int(held / 2)))]  # As in training. Packs are short, and nearly all full.
        if held <= rows / 2 and not backend.always_packs:
            return [max(least, int(held / 2), 1)]
        return [rows, rows // 4] if _needs_tail(staged, domain, held, backend) else [rows]
    # A window's taps are written and read just once, so they may take more room.
    elements = backend.block_elements * (4 if staged.on_pixels else 1)
    least = rows if staged.on_pixels and widest >= 512 else least
    wanted = min(elements / widest, 16 * backend.tile_work / work, backend.block_elements / 16, held / 32)
    rows = power_of_two_below(min(max(wanted, least), backend.pack_bytes / 4 / widest))
    # Where buckets take the time to compile, a second size of block is not worth more of it.
    wasteful = domain != ITEMS and rows >= 4 * least and 128 * rows > held
    return [rows, rows // 4] if wasteful and not (staged.item_stages or staged.on_pixels) else [rows]
