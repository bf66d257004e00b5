"""Run a call's inner mappings, level by level, so that its last phase can look up their results."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch.batch import Batch, frame_of, levels_of, with_rows
from raggedshard._batch.folding import Level, skeleton_of
from raggedshard._batch.nested import alone
from raggedshard._batch.rows import joined_rows, rows_of
from raggedshard._core.options import Options, Out
from raggedshard._jax import compat
from raggedshard._map.nested.lists import NeedsList
from raggedshard._map.nested.phases import Before, Inner, Outer
from raggedshard._map.nested.survey import Survey, paths_in, survey
from raggedshard._map.nested.visit import Results
from raggedshard._run.function import Position, Shared
from raggedshard._run.invocation import Invocation
from raggedshard._run.task import Task

Way: TypeAlias = tuple[int, ...]  # To a function: by level, the number of the inner mapping.


def level_of(batch: Batch) -> Level:
    frame = frame_of(batch)
    structures = {cell.signature.structure for cell in frame.layout.cells if frame.lineage}
    paths = {path for structure in structures for path in paths_in(structure)}
    return Level(cast(Sequence[object], alone(batch)), tuple(map(level_of, levels_of(batch))), tuple(paths))


class Records:
    """What stays the same from call to call, so that they share their programs."""

    def __init__(self) -> None:
        self.surveys: dict[Hashable, Survey] = {}
        self._room: dict[Way, int] = {}

    def room(self, way: Way, count: int) -> int:
        """The rows of a stack of that many results."""
        if not count <= self._room.get(way, 0) <= max(16 * count, 2**12):
            self._room[way] = count + max(count // 4, min(3 * count, 2**10), 64)
        return self._room[way]


class Nest(NamedTuple):
    """A call on items whose lists are folded."""

    task: Task  # Without its function.
    outer: Outer
    level: Level
    records: Records
    way: Way
    uses_lists: bool

    @classmethod
    def of(
        cls, task: Task, call: Shared, positions: tuple[int, ...], level: Level, records: Records, way: Way = ()
    ) -> "Nest":
        key = way, _form(level)
        if key not in records.surveys:
            with refusing():
                records.surveys[key] = survey(call, positions, level, task.axis_name)
        samples, mappings, uses_lists, _ = records.surveys[key]
        return cls(task, Outer(call, positions, samples, mappings), level, records, way, uses_lists)

    @property
    def arguments(self) -> list[object]:
        """Of every phase."""
        return [self.level.items, Position()]

    def stacks(self, call: Shared) -> list[list[jax.Array]]:
        """The results of each inner mapping, with a row for each element of its level."""
        stacks: list[list[jax.Array]] = []
        with refusing():
            for number, (address, results, closes) in enumerate(self.outer.mappings):
                outer = dataclasses.replace(self.outer, call=call).with_stacks(stacks)
                closure = rows_of(self._map(Before(outer), self.level, "batch")) if closes else []
                level = self.level.levels[address.level]
                way = *self.way, number
                fn = self._with_levels(Inner(outer, closure), level, way)
                joins = results.share is not None
                stacks.append(
                    joined_rows(rows_of(self._map(fn, level, "batch"))) if joins else self._stack(fn, level, way)
                )
        return stacks

    def blank_stacks(self) -> list[list[jax.Array]]:
        """Of the right types, for a plan."""

        def blank(results: Results) -> list[jax.Array]:
            leaves = (leaf.stored for leaf in results.leaves)
            tables = [jnp.zeros((1, *leaf.dims), leaf.dtype) for leaf in leaves]
            return tables if results.share is None else tables + [jnp.zeros(1, jnp.int32)] * (len(tables) + 1)

        return [blank(mapping.results) for mapping in self.outer.mappings]

    def _with_levels(self, inner: Inner, level: Level, way: Way) -> Callable[..., object]:
        """If the elements hold lists too, the inner mappings over those run now."""
        if not level.paths:
            return inner
        task = Task(no_function, self._options("stack"))
        nest = Nest.of(task, Shared(inner, (None, Position()), {}), (0,), level, self.records, way)
        return nest.outer.with_stacks(nest.stacks(nest.outer.call))

    def _stack(self, fn: Callable[..., object], level: Level, way: Way) -> list[jax.Array]:
        if isinstance(level.items, Batch):
            return self._map(fn, level._replace(items=with_rows(level.items, level.items.capacity)), "stack")
        room = self.records.room(way, len(level.items))
        return [_padded(stack, room) for stack in self._map(fn, level, "stack")]

    def _options(self, out: Out) -> Options:
        return dataclasses.replace(self.task.options, out=out, progress=False)

    def _map(self, fn: Callable[..., object], level: Level, out: Out) -> Any:
        task = Task(fn, self._options(out), in_axes=(0, None))
        return Invocation(task, [level.items, Position()], {}).run()[1]


def no_function() -> None:
    """In the place of a task's function, which may hold arrays."""


def _form(level: Level) -> Hashable:
    if isinstance(level.items, Batch):
        own: Hashable = frozenset(cell.signature.structure for cell in frame_of(level.items).layout.cells)
    else:
        own = skeleton_of(level.items)
    return own, tuple(map(_form, level.levels))


def _padded(stack: jax.Array, rows: int) -> Any:
    """On the host if possible, where another number of rows compiles nothing."""
    widths = [(0, rows - len(stack))] + [(0, 0)] * (stack.ndim - 1)
    return jnp.pad(stack, widths) if isinstance(stack, compat.Tracer) else np.pad(np.asarray(stack), widths)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Whatever fails before the last phase is left to real lists. If it is the user's error, it comes again there."""
    try:
        yield
    except Exception as error:
        raise NeedsList from error
