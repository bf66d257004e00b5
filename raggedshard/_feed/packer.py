"""Pack a loader's batches, in one layout for as long as possible."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from raggedshard._base.mesh import Site
from raggedshard._base.options import Options
from raggedshard._plan.demands import demand_of, sign
from raggedshard._plan.forecast import Draw, foresee, like
from raggedshard._plan.signature import Group
from raggedshard._slab.batch import Batch
from raggedshard._slab.items import Items
from raggedshard._slab.streams import Stream

_MOST_EXACT_SHAPES = 64  # With more, one program for them all would take too long to compile.


class Forecast(NamedTuple):
    """The shapes of all items, and how each process draws from them."""

    groups: list[Group]
    draws: list[Draw]


@dataclasses.dataclass
class Packer:
    options: Options
    site: Site
    capacity: int | None
    forecast: Forecast | None
    examples: tuple[Group, ...] = ()  # Of each kind seen. Shapes alone tell neither structure nor dtypes.
    stream: Stream = dataclasses.field(default_factory=Stream)
    foreseen: bool = False
    outgrown: bool = False  # Whether the foreseen layout has had to change.

    def copy(self) -> "Packer":
        """Batches that were packed ahead and never used must leave no trace, as processes differ in those."""
        return dataclasses.replace(self, stream=Stream(dict(self.stream.signatures), self.stream.memory))

    def pack(self, items: Items, positions: Sequence[int], refit: bool) -> Batch:
        known = {*self.stream.signatures, *(group.kind for group in self.examples)}
        if self.forecast is not None and (new := [group for group in items.groups if group.kind not in known]):
            self.examples += tuple(new)
            self._foresee(self.forecast, items)
        before = self.stream.memory and self.stream.memory.layout
        refit &= not self.foreseen
        batch = self.stream.pack(items, self.options, self.site, spare=True, capacity=self.capacity, refit=refit)
        self.outgrown |= self.foreseen and batch._frame.layout != before
        batch._host = batch._host._replace(indices=np.array(positions, np.int64))
        jax.block_until_ready(batch)
        return batch

    def _foresee(self, forecast: Forecast, items: Items) -> None:
        options, signatures = self.options, {}
        signed = sign(like(forecast.groups, self.examples), options, signatures)
        if options.padding != "none" or len(signed) <= _MOST_EXACT_SHAPES:
            settings = items.settings(self.site, options.buckets, capacity=self.capacity)
            memory = foresee([demand_of(*one, options) for one in signed], forecast.draws, settings)
            self.stream, self.foreseen = Stream(signatures, memory), True
