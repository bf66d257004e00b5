"""The static sizes of a straight line: the rows of each domain, and the tiles of its item stages."""

import collections
import dataclasses
import fractions
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.rungs import RANKS, Lengths, PackLayout, reach_of
from raggedshard._core.sizes import INT32_MAX, Shape, Size, rounded_up
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.packed.nodes import ITEMS, domain_of, known_domain, row_bytes, row_shape, width
from raggedshard._lower.packed.stages import Stage

_ELEMENT_WORK = 3000  # What the device could do while an element of an item stage's largest array is moved about.
_ATTENTION_OPERATIONS = 30  # Of plain attention, which the trace counts as one.
_LEAST_SAVING = 0.015  # Of the work. A tile that saves less is not worth its compile, and joins its neighbour.
_MOST_FUSED_ITEMS = 2**15  # cuDNN's grid has a block for each.
_TILE_COPIES = 5  # How many arrays like its largest an item stage holds at once.


class Tile(NamedTuple):
    """The items of some consecutive ranks, which run side by side at one bucket."""

    first: int
    items: int
    bucket: Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    rows: dict[Size, int]  # By domain, `ITEMS` among them.
    tiles: tuple[Tile, ...]  # The first one's bucket holds every item.
    weights: Shape  # By which items are ranked.
    folds: int  # Fused attention views each of its domains as this many sequences, none shorter than an item.
    spills: bool  # Whether there may be several packs.
    kept: int = 0  # How many of attention's gradients in tiles keep their weights. The rest compute them again.

    def longest(self, domain: Size) -> int:
        return sizes.padded(domain, self.tiles[0].bucket)

    def fits(self, lengths: Lengths, xp: ModuleType) -> Lengths:
        """For each item, whether a pack holds it and all before it. `xp` is `numpy` or `jax.numpy`."""
        fits = xp.ones(len(lengths), bool)
        for domain, rows in list(self.rows.items())[1:]:
            fits &= xp.cumsum(xp.maximum(sizes.evaluate(domain, lengths.T, xp), 0), dtype=np.int32) <= rows
        reach = reach_of(lengths, self.weights)
        for tile in self.tiles[1:]:
            sides = zip(tile.bucket, self.tiles[0].bucket, self.weights)
            too_long = [(length + 1) * weight for length, most, weight in sides if length < most]
            if too_long:
                fits &= xp.cumsum(reach >= min(too_long), dtype=np.int32) <= tile.first
        return fits


def geometry_of(staged: StraightTrace, rung: PackLayout, buckets: Sequence[Shape], backend: Backend) -> Geometry:
    """For the cells that have these `buckets`. If one pack would not fit in memory, the rung is divided among several.

    A pack always has room for the longest item. If that alone is too large, dividing further saves nothing.
    """

    def measured(parts: float) -> tuple[Geometry, float]:
        geometry = _geometry(staged, rung.divided(parts) if parts > 1 else rung, buckets, backend)
        options = (dataclasses.replace(geometry, kept=kept) for kept in range(len(staged.tiled_gradients), 0, -1))
        geometry = next((one for one in options if _excess(staged, one, backend) <= 1), geometry)
        return geometry, _excess(staged, geometry, backend)

    parts = 1.0
    geometry, excess = measured(parts)
    allowed = max(1, 1.5 * measured(rung.items)[1]) if excess > 1 else 1
    while excess > allowed and geometry.rows[ITEMS] > 1:
        parts *= min(2, max(1.25, excess / allowed))
        geometry, excess = measured(parts)
    return geometry


def _geometry(staged: StraightTrace, rung: PackLayout, buckets: Sequence[Shape], backend: Backend) -> Geometry:
    ranks = _ranks(rung, buckets, backend)
    top = ranks[0].bucket
    rows = {domain: _capacity(domain, rung, ranks) for domain in staged.domains if domain != ITEMS}
    fused = _fused_domains(staged)
    folds = max(1, min([rung.items // 2, *(rows[domain] // sizes.padded(domain, top) for domain in fused)]))
    for domain, count in rows.items():
        fold = max(sizes.padded(domain, top), -(-count // folds))
        rows[domain] = folds * _multiple(fold, 8) if domain in fused else _multiple(count, min(128, count))
    tiles = _merged(staged, ranks, rung.buckets or len(buckets), backend)
    return Geometry({ITEMS: rung.items, **rows}, tuple(tiles), rung.weights, folds, rung.spills)


def _multiple(count: int, step: int) -> int:
    step = sizes.power_of_two_below(step)
    return -(-count // step) * step


def _fused_domains(staged: StraightTrace) -> set[Size]:
    fused = [stage for stage in staged.kernels if stage not in staged.padded_stages]
    return {known_domain(var) for stage in fused for var in stage.loads}


def _ranks(rung: PackLayout, buckets: Sequence[Shape], backend: Backend) -> list[Tile]:
    """A tile for each of the rung's ranges of ranks."""
    given = np.array(buckets, np.int64)
    top = given.max(axis=0)
    firsts = RANKS[: len(rung.reaches)]
    firsts = firsts[firsts < rung.items].tolist()
    found = []
    for first, stop, reach in zip(firsts, [*firsts[1:], rung.items], rung.reaches):
        bucket = np.clip(reach // np.array(rung.weights), 1, top)
        if rung.buckets:
            bucket = np.minimum(rounded_up(bucket, backend.multiples), top)
        else:
            bucket = min([*given[(bucket <= given).all(axis=1)], top], key=math.prod)
        found.append(Tile(first, stop - first, tuple(bucket.tolist())))
    return found


def _capacity(domain: Size, rung: PackLayout, ranks: Sequence[Tile]) -> int:
    """The most rows that the rung's items can have in a domain. It need not be one that the rung knows."""
    top = ranks[0].bucket
    found = sum(tile.items * sizes.padded(domain, tile.bucket) for tile in ranks)
    for size, room in rung.rows:
        slope, offset = _linear_bound(domain, size, top)
        found = min(found, math.floor(slope * room + max(0, offset) * rung.items))
    return max(found, sizes.padded(domain, top) if rung.spills else 1)


def _linear_bound(domain: Size, size: Size, top: Shape) -> tuple[fractions.Fraction, fractions.Fraction]:
    """A slope and an offset such that `domain <= slope * size + offset` for all that fits `top`."""
    if domain == size:
        return fractions.Fraction(1), fractions.Fraction(0)
    ours, theirs = sizes.affine(domain), sizes.affine(size)
    if ours and theirs and ours[0] == theirs[0]:
        slope = fractions.Fraction(ours[1], theirs[1])
        return slope, ours[2] - slope * theirs[2]
    slope = fractions.Fraction(sizes.padded(domain, top), sizes.padded(size, top)).limit_denominator(64)
    gap = sizes.sub(sizes.mul(slope.denominator, domain), sizes.mul(slope.numerator, size))
    return slope, fractions.Fraction(sizes.bounds(gap, top)[1], slope.denominator)


def _merged(staged: StraightTrace, tiles: list[Tile], most: int, backend: Backend) -> list[Tile]:
    """Join neighbours while the padding costs less than the launches, or while there are more than `most`."""
    stages = [
        stage for stage in staged.stages if stage.kind in ("item", "attention")
    ]  # An export runs all attention in tiles.
    buckets = np.array([tile.bucket for tile in tiles], np.int64)
    each = np.zeros(len(tiles))
    launches = 0.0
    for stage in stages:
        work = staged.stage_work[stage]
        each += work(buckets) + _ELEMENT_WORK * work.largest(buckets)
        extra = _ATTENTION_OPERATIONS if stage.kind == "attention" else 0
        launches += stage.steps * backend.step_price(work.operations + extra)
    costs = {tile.bucket: cost for tile, cost in zip(tiles, each.tolist())}
    whole = np.array([tile.items for tile in tiles]) @ (each + staged.packed_work(buckets))
    toll = launches + _LEAST_SAVING * whole + staged.toll(buckets[:1], backend)[0]
    while len(tiles) > 1:
        added = [(costs[long.bucket] - costs[short.bucket]) * short.items for long, short in itertools.pairwise(tiles)]
        cheapest = int(np.argmin(added))
        if added[cheapest] > toll and len(tiles) <= most:
            break
        long, short = tiles[cheapest : cheapest + 2]
        tiles[cheapest : cheapest + 2] = [long._replace(items=long.items + short.items)]
    return tiles


def _excess(staged: StraightTrace, geometry: Geometry, backend: Backend) -> float:
    """The pack's size over the most that memory and 32-bit offsets allow."""
    largest = max((_widest(stage, geometry) for stage in staged.stages), default=0)
    fused_items = geometry.rows[ITEMS] if _fused_domains(staged) else 0
    return max(pack_bytes(staged, geometry) / backend.pack_bytes, largest / INT32_MAX, fused_items / _MOST_FUSED_ITEMS)


def pack_bytes(staged: StraightTrace, geometry: Geometry) -> float:
    """About the most that a pack's values take at once."""

    def size(var: Var) -> int:
        return geometry.rows[known_domain(var)] * row_bytes(var) * staged.copies(var)

    ends = {stage.repeat: stage for stage in staged.stages if stage.kind == "leave"}
    last_reader = {
        var: ends[stage.repeat] if var in staged.kept else stage for stage in staged.stages for var in stage.loads
    }
    freed: dict[Stage, int] = collections.Counter()
    for var, stage in last_reader.items():
        freed[stage] += size(var)
    held = peak = 0.0
    for stage in staged.stages:
        held += sum(map(size, stage.stores))
        peak = max(peak, held + 4 * _widest(stage, geometry) + _workspace(staged, stage, geometry))
        held -= freed[stage]
    return peak


def _widest(stage: Stage, geometry: Geometry) -> int:
    made = (var for node in stage.nodes if node.role not in ("shared", "sum") for var in node.outvars)
    return max((geometry.rows.get(domain_of(var) or 0, 0) * width(var) for var in made), default=0)


def _workspace(staged: StraightTrace, stage: Stage, geometry: Geometry) -> float:
    """The bytes that a stage needs only while it runs."""
    if stage.kind not in ("item", "attention"):
        return 0
    if stage not in staged.padded_stages:  # cuDNN gives every item the room of a whole fold, in float32.
        queries = stage.nodes[-1].invars[0]
        row = width(queries) if staged.trains else row_shape(queries)[0]
        return 4 * row * geometry.rows[ITEMS] * geometry.rows[stage.domain or 0] / geometry.folds
    buckets = np.array([tile.bucket for tile in geometry.tiles], np.int64)
    counts = np.array([1 if stage in staged.alone else tile.items for tile in geometry.tiles])
    elements = float(counts @ staged.stage_work[stage].largest(buckets))
    kept_for_gradient = geometry.kept if stage.kind == "attention" else 0
    return 4 * elements * (_TILE_COPIES + kept_for_gradient)
