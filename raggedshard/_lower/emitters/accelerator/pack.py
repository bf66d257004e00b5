"""Where the items of one pack lie: in each domain's rows, and in the tiles. It is all worked out on the device."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core import sizes
from raggedshard._core.rungs import reach_of
from raggedshard._core.sizes import Size
from raggedshard._lower.emitters.accelerator.geometry import Geometry, Tile
from raggedshard._lower.emitters.accelerator.segments import WholeBlock
from raggedshard._lower.packed.nodes import ITEMS, Pack, take_rows


def rows_of(domain: Size, slots: jax.Array) -> jax.Array:
    """How many rows each item has in the domain."""
    return jnp.maximum(sizes.evaluate(domain, slots[:, 1:].T, jnp), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholePack:
    """Its lists are in the order of the geometry's domains, less `ITEMS`."""

    geometry: Geometry = dataclasses.field(metadata={"static": True})
    count: jax.Array  # Of real items, which come first.
    slots: jax.Array
    starts: list[jax.Array]  # Each item's first row, and then the end. Only real items have rows.
    owners: list[jax.Array]  # Each row's item.
    by_rank: jax.Array  # The items, longest first.
    ranks: jax.Array  # Each item's place in `by_rank`.

    @classmethod
    def of(cls, geometry: Geometry, slots: jax.Array, count: jax.Array) -> Self:
        places = lax.iota(np.int32, geometry.rows[ITEMS])
        real = places < count
        slots = jnp.where(real[:, None], slots[: len(places)], 1)
        starts = []
        owners = []
        for domain, rows in list(geometry.rows.items())[1:]:
            ends = jnp.cumsum(jnp.where(real, rows_of(domain, slots), 0), dtype=np.int32)
            opened = jnp.zeros(rows, np.int32).at[ends[:-1]].add(1, mode="drop", wrap_negative_indices=False)
            starts.append(jnp.pad(ends, (1, 0)))
            owners.append(jnp.cumsum(opened, dtype=np.int32))
        if len(geometry.tiles) == 1:
            return cls(geometry, count, slots, starts, owners, places, places)
        reach = jnp.where(real, reach_of(slots[:, 1:], geometry.weights), 0)
        by_rank = lax.sort((-reach, places))[1]
        ranks = jnp.zeros_like(places).at[by_rank].set(places, unique_indices=True)
        return cls(geometry, count, slots, starts, owners, by_rank, ranks)

    def _by_domain(self, columns: list[jax.Array]) -> dict[Size, jax.Array]:
        return dict(zip(list(self.geometry.rows)[1:], columns, strict=True))

    def starts_in(self, domain: Size) -> jax.Array:
        return self._by_domain(self.starts)[domain]

    def block(self, domain: Size) -> WholeBlock:
        starts = self._by_domain(self.starts)
        ends = {ITEMS: self.count} | {domain: column[-1] for domain, column in starts.items()}
        longest = self.geometry.longest(domain)
        pack = Pack(self.slots, ends, starts, self._by_domain(self.owners), sizes={}, longest=longest, on_cpu=False)
        return WholeBlock(pack, domain, np.int32(0), self.geometry.rows[domain])

    def items_of(self, tile: Tile) -> jax.Array:
        return self.by_rank[tile.first : tile.first + tile.items]

    def to_tile(self, tile: Tile, domain: Size, rows: jax.Array) -> jax.Array:
        """From a domain's rows to `(items, padded length, ...)`, with anything in the padding."""
        items = self.items_of(tile)
        if domain == ITEMS:
            return take_rows(rows, items)
        places = lax.iota(np.int32, sizes.padded(domain, tile.bucket))
        index = take_rows(self.starts_in(domain), items)[:, None] + places
        return take_rows(rows, index.ravel()).reshape(*index.shape, *rows.shape[1:])

    def from_tiles(self, domain: Size, parts: list[jax.Array]) -> jax.Array:
        """The inverse of `to_tile`, given every tile's part. Rows that are not live get zeros."""
        block = self.block(domain)
        if domain == ITEMS:
            return take_rows(lax.concatenate(parts, 0), self.ranks)
        lengths = np.repeat([part.shape[1] for part in parts], [len(part) for part in parts])
        firsts = jnp.asarray(lengths.cumsum() - lengths, np.int32)
        index = block.of_item(take_rows(firsts, self.ranks)) + block.position
        return block.only_live(take_rows(lax.concatenate([lax.collapse(part, 0, 2) for part in parts], 0), index))
