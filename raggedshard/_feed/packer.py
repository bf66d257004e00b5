"""Pack a loader's batches, in one layout for as long as possible."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from raggedshard._batch.batch import Batch, frame_of, note_origin, with_rows
from raggedshard._batch.coverage import ForeseenPlacement
from raggedshard._batch.folding import Level, Lineage, has_lists, skeleton_of
from raggedshard._batch.items import Items
from raggedshard._batch.nested import foldable, pack_levels
from raggedshard._batch.send import pack_with
from raggedshard._core.mesh import DataMesh
from raggedshard._feed.draws import Draw
from raggedshard._plan.forecast import place_all
from raggedshard._plan.planner import Planner
from raggedshard._plan.signature import Group


@contextlib.contextmanager
def by_position(
    groups: Sequence[Group], positions: ArrayLike, check: Callable[[list[Group]], object]
) -> Iterator[None]:
    """Errors name an item by its index in the batch. So `check` meets the fault again, with positions for indices."""
    try:
        yield
    except Exception as error:
        try:
            check([dataclasses.replace(group, index=np.asarray(positions)[group.index]) for group in groups])
        except Exception as named:
            if type(named) is type(error):
                raise named from named.__cause__
        raise


class Forecast(NamedTuple):
    """The shapes of all items, and how each process draws from them."""

    groups: list[Group]
    draws: list[Draw]


@dataclasses.dataclass
class Packer:
    planner: Planner
    data_mesh: DataMesh
    batch_size: int | None  # Over all processes.
    budget: float | None
    rows: int | None  # Of a stack under `jit`.
    forecast: Forecast | None
    lineage: Lineage | None  # Unless lists are never folded.
    levels: dict[Hashable, Planner] = dataclasses.field(default_factory=dict)  # For folded items, by level.
    folding: threading.Lock = dataclasses.field(default_factory=threading.Lock)  # Copies and batches share those.
    examples: tuple[Group, ...] = ()  # Of each kind seen. Shapes alone tell neither structure nor dtypes.
    foreseen: bool = False
    outgrown: bool = False  # Whether the foreseen layout has had to change.
    everything: ForeseenPlacement | None = None  # For the latest layout.

    def copy(self) -> "Packer":
        """Batches that were packed ahead and never used must leave no trace, as processes differ in those."""
        return dataclasses.replace(self, planner=self.planner.copy())

    def pack(self, items: Items | Level, positions: Sequence[Sequence[int]], refit: bool) -> Batch:
        """`positions` are those in the source, by process."""
        everyones = np.array([position for own in positions for position in own], np.int64)
        pack_level = functools.partial(self._pack_level, refit=refit)
        if isinstance(items, Level):
            assert self.lineage is not None
            batch = pack_levels(items, self.lineage, pack_level)
        else:
            batch = self._pack_plain(items, everyones, refit)
        note_origin(batch, everyones, positions[self.data_mesh.rank], self.everything)
        jax.block_until_ready(batch)
        if self.lineage and isinstance(items, Items) and has_lists(items.groups[0].kind.structure.treedef):
            batch = foldable(batch, self.lineage, pack_level)
        return batch if self.rows is None else with_rows(batch, self.rows)

    def _pack_level(self, items: Items, way: tuple[int, ...], refit: bool) -> Batch:
        treedef = items.groups[0].kind.structure.treedef
        key = way, skeleton_of([treedef.unflatten(range(treedef.num_leaves))])  # A layout holds one form of each list.
        with self.folding:
            if key not in self.levels:
                self.levels[key] = self.planner.afresh()
            planner = self.levels[key]
            settings = planner.settings(capacity=None if way else self.batch_size)
            return pack_with(planner, items, self.data_mesh, settings._replace(refit=refit))

    def _pack_plain(self, items: Items, everyones: np.ndarray, refit: bool) -> Batch:
        settings = self.planner.settings(items.shares, capacity=self.batch_size, budget=self.budget)
        known = {*self.planner.signatures, *(group.kind for group in self.examples)}
        if self.forecast is not None and (new := [group for group in items.groups if group.kind not in known]):
            self.examples = (*self.examples, *new)
            self.everything = None
            groups, draws = self.forecast
            self.foreseen |= self.planner.foresee(groups, self.examples, draws, settings)
        before = self.planner.layouts
        refit &= not self.foreseen

        def plan_again(groups: list[Group]) -> None:
            self.planner.copy().plan(groups, self.planner.settings())

        with by_position(items.groups, everyones, plan_again):
            batch = pack_with(self.planner, items, self.data_mesh, settings._replace(refit=refit))
        layout = frame_of(batch).layout
        self.outgrown |= self.foreseen and layout not in before
        if self.forecast is not None and self.foreseen:
            if self.everything is None or self.everything.layout != layout:
                place = functools.partial(place_all, self.forecast.groups, self.examples, layout)
                self.everything = ForeseenPlacement(layout, place)
        return batch
