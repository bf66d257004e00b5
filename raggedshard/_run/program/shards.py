"""Which of a program's shared arrays and totals a device has only its block of."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._core.leaves import Leaf
from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Shape
from raggedshard._lower.packed.shards import Shard
from raggedshard._lower.packed.shared import Weight
from raggedshard._lower.packed.tally import Scattered
from raggedshard._sharded.keeping import by_shape, data_axes
from raggedshard._sharded.split import Split, cut_all, pad_all


class Sharding(NamedTuple):
    """Outside the devices' code, all arrays have their true shapes. `None` is for one that is whole on each."""

    data_mesh: DataMesh
    pool: list[Split | None]
    totals: list[Split | None]

    @classmethod
    def of(
        cls, data_mesh: DataMesh, splits: Sequence[Split], pool: Sequence[jax.Array], totals: Sequence[Leaf]
    ) -> "Sharding":
        return cls(data_mesh, by_shape(splits, (Leaf(x.shape, x.dtype) for x in pool)), by_shape(splits, totals))

    @property
    def pool_specs(self) -> list[PartitionSpec]:
        return list(map(self._spec, self.pool))

    @property
    def total_specs(self) -> list[PartitionSpec]:
        return list(map(self._spec, self.totals))

    def _spec(self, split: Split | None) -> PartitionSpec:
        return (
            PartitionSpec(*(names or None for names in data_axes(split, self.data_mesh))) if split else PartitionSpec()
        )

    def padded(self, pool: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            pad_all([x], (split,))[0] if split and split.padded != x.shape else x for x, split in zip(pool, self.pool)
        ]

    def cut(self, totals: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            cut_all([x], (split,), (split.even_spec,), False)[0] if split else x
            for x, split in zip(totals, self.totals)
        ]

    # On a device.

    def weights(self, pool: Sequence[jax.Array]) -> list[Weight]:
        return list(map(self._as_shard, pool, self.pool))

    def _as_shard(self, array: jax.Array, split: Split | None) -> Weight:
        return Shard(array, split.shape, data_axes(split, self.data_mesh)) if split else array

    def zeros(self, totals: Sequence[Leaf]) -> list[jax.Array]:
        return [
            jnp.zeros(self._block(split) if split else leaf.dims, leaf.dtype)
            for leaf, split in zip(totals, self.totals)
        ]

    def _block(self, split: Split) -> Shape:
        return tuple(
            size // lax.axis_size(names) for size, names in zip(split.padded, data_axes(split, self.data_mesh))
        )

    def scattered(self, totals: Sequence[jax.Array], adds: Sequence[int]) -> Scattered | None:
        """For a trace that `adds` to some of the totals."""
        if not any(self.pool):
            return None
        return Scattered(self.data_mesh.axes, [self._as_shard(jnp.zeros_like(totals[i]), self.totals[i]) for i in adds])

    def summed(self, totals: Sequence[jax.Array]) -> list[jax.Array]:
        """Over the devices. A block is already a sum over all."""
        sums = iter(lax.psum([total for total, split in zip(totals, self.totals) if not split], self.data_mesh.axes))
        return [total if split else next(sums) for total, split in zip(totals, self.totals)]
