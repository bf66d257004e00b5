"""Decide whether a call runs with its items' lists folded, and remember that for its function."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from raggedshard._batch.batch import (
    Batch,
    UncountedBatchError,
    UnsuitableBatchError,
    fold_if_wanted,
    frame_of,
    levels_of,
    placement_of,
    reunited,
)
from raggedshard._batch.containers import is_nested_container
from raggedshard._batch.folding import Level, Lineage, allows_folding, fold, holds_lists, skeleton_of
from raggedshard._batch.joined import Columns, zipped
from raggedshard._batch.nested import pack_levels
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.unpack import unpack
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh, default_mesh
from raggedshard._core.options import Options, Out
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._map.nested.batch_folding import folded_for
from raggedshard._map.nested.lists import NeedsList, NeedsOwners, NeedsTotals
from raggedshard._map.nested.nest import Nest, Records, level_of, no_function
from raggedshard._plan.report import with_notes
from raggedshard._run.arguments import item_lists, mapped_positions
from raggedshard._run.function import ByItem, Function, Shared, take_apart
from raggedshard._run.invocation import Invocation
from raggedshard._run.task import Task
from raggedshard._sharded.jit import jit
from raggedshard._sharded.shard import UNITS, mesh_of
from raggedshard._trace.state import Watch
from raggedshard._trace.trace import is_tracing_item

Action: TypeAlias = Literal["run", "plan", "lower"]


class Finish(Protocol):
    """What a kind of mapping does with a call's phases. Equal ones share their programs."""

    def last_phase(self, nest: Nest, stacks: list[list[jax.Array]], /) -> tuple[Task, list[object]]:
        """With its arguments."""
        ...

    def run(self, nest: Nest, /) -> object: ...


class _Choice:
    """What is remembered about one task on one form of item."""

    def __init__(self, task: Task, function: Function, finish: Finish, is_columnar: bool) -> None:
        self.lineage = Lineage(every_list=True)
        self.lineage.has_owners = not is_columnar
        self.needs_lists = False
        self.has_run = False
        self.watch = Watch()
        self._task = task
        self._function = function
        self._finish = finish
        self._records = Records()
        self._compiled = jit(self._on_batch)

    def run(self, call: Shared, items: Sequence[object] | Batch, data_mesh: DataMesh, action: Action) -> object:
        options = self._task.options
        if isinstance(items, Batch):
            if placement_of(items) is None or not levels_of(items) or action != "run":
                return self._phases(self._nest(self._task, call, level_of(items)), action)
            return self._in_one_program(call, items, options.out or "batch")
        level = fold(items, self.lineage)
        if level is None:
            raise _NothingFolded
        out = options.out or ("jax" if level.on_device and self._task.keeps_items else None)
        nest = self._nest(self._task._replace(options=dataclasses.replace(options, out=out)), call, level)
        if not nest.uses_lists:
            raise NeedsList
        if not (self._task.divided and nest.outer.mappings and action == "run"):
            return self._phases(nest, action)
        layout = Options(buckets=options.buckets)
        batch = pack_levels(level, self.lineage, lambda own, _: pack_like_before(own, layout, data_mesh, None))
        return self._in_one_program(call, batch, out)

    def _nest(self, task: Task, call: Shared, level: Level) -> Nest:
        return Nest.of(task, call, self._function.positions, level, self._records)

    def _phases(self, nest: Nest, action: Action = "run") -> object:
        try:
            if action == "run":
                return self._finish.run(nest)
            last = Invocation(*self._finish.last_phase(nest, nest.blank_stacks()), {}, abstract=True)
            return with_notes(last.plan(), _notes(nest)) if action == "plan" else _lowered(nest, last)
        except UncountedBatchError:
            raise
        except UnsuitableBatchError as error:
            raise NeedsList from error

    def _on_batch(self, call: Shared, batch: Batch) -> object:
        options = dataclasses.replace(self._task.options, out="batch" if self._task.keeps_items else None)
        with self.watch.tracing(self._function.structure.statics()):
            return self._phases(self._nest(self._task._replace(options=options), call, level_of(batch)))

    def _in_one_program(self, call: Shared, batch: Batch, out: Out) -> object:
        """A derivative passes through all phases, which one at a time would compile anew for each call."""

        def as_asked(node: object) -> object:
            return unpack(reunited(node, batch), out=out) if isinstance(node, Batch) else node

        result = self._compiled(call, batch)
        if not self._task.keeps_items:
            return result
        return jax.tree.map(as_asked, result, is_leaf=lambda node: isinstance(node, (Batch, *UNITS)))


def _notes(nest: Nest) -> list[str]:
    levels = (nest.level.levels[mapping.address.level] for mapping in nest.outer.mappings)
    return [f"An inner mapping runs first, on the {len(level.items):,} elements of all lists." for level in levels]


def _lowered(nest: Nest, last: Invocation) -> jax.stages.Lowered:
    if nest.outer.mappings:
        raise RaggedError("With an inner mapping the call is several programs. Lower an rs.jit of it, on a Batch.")
    return last.lower()


class _NothingFolded(Exception):
    """These items have no list that can be folded, though the next may."""


_choices: Cache[_Choice] = Cache(64)
compat.clear_with_jax(_choices)


class Done(NamedTuple):
    result: Any


def run_folded(
    task: Task, args: Sequence[object], kwargs: dict[str, object], finish: Finish, action: Action = "run"
) -> Done | None:
    """`None` if the items hold no lists, or the function needs them as they are."""
    axes = task.in_axes
    mapped = args if None not in axes else [arg for arg, axis in zip(args, axes + axes[-1:] * len(args)) if axis == 0]
    if is_tracing_item() or not any(map(_may_hold_lists, mapped)) or not allows_folding(task.options):
        return None
    found = _items_of(task, args, kwargs)
    if found is None:
        return None
    items, args, positions = found
    call = Shared.of(task.fn, args, kwargs, positions)
    task = task._replace(fn=no_function)
    graph = flax.Graph()
    leaves, _ = graph.flatten(call, UNITS)
    if isinstance(items, Batch):
        data_mesh = frame_of(items).data_mesh
    else:
        with default_mesh(mesh_of(leaves)):
            data_mesh = task.options.data_mesh()
    if graph.objects or len(data_mesh.processes) > 1 or compat.in_manual_region():
        return None
    function, _ = take_apart(*jax.tree.flatten(call), positions, abstract=action != "run")
    if isinstance(items, Batch) and frame_of(items).lineage is None:
        items = folded_for(call, function, task.axis_name, items)
        if items is None:
            return None
    form = frame_of(items).lineage if isinstance(items, Batch) else skeleton_of(items)
    key = task, function, finish, form, data_mesh, compat.trace_settings()
    while True:
        choice = _choices.get(key, functools.partial(_Choice, task, function, finish, isinstance(items, Columns)))
        if choice.watch.change():
            _choices.discard(key)
            continue
        if choice.needs_lists:
            return None
        try:
            result = choice.run(call, items, data_mesh, action)
        except _NothingFolded:
            choice.needs_lists = set(choice.lineage.forms.values()) == {"plain"}
            return None
        except NeedsList as refusal:
            if isinstance(refusal, NeedsTotals) and not choice.lineage.has_totals:
                choice.lineage.has_totals = True
            elif isinstance(refusal, NeedsOwners) and not choice.lineage.has_owners:
                choice.lineage.has_owners = True
            elif refusal.path and choice.lineage.forms.get(refusal.path, "plain") != "plain":
                choice.lineage.forms[refusal.path] = "plain"
            elif choice.has_run:  # What it found for earlier items may not hold for these.
                _choices.discard(key)
            else:
                choice.needs_lists = True
            continue
        choice.has_run |= action == "run"
        return Done(result)


def _may_hold_lists(arg: object) -> bool:
    if isinstance(arg, Batch):
        fold_if_wanted(arg)
        return bool(frame_of(arg).lineage or frame_of(arg).foldable)
    return holds_lists(arg) if isinstance(arg, (list, tuple)) else is_nested_container(arg)


def _items_of(
    task: Task, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Sequence[object] | Batch, list[object], list[int]] | None:
    """With the arguments and the mapped positions. Arrays beside a traced batch become shared."""
    positions = mapped_positions(task, args, kwargs)
    batches = [(position, arg) for position in positions if isinstance(arg := args[position], Batch)]
    if not batches:
        if not any(_may_hold_lists(args[position]) for position in positions):
            return None
        items = zipped(item_lists(args, positions))
        return (items, list(args), positions) if len(items) and holds_lists(items) else None
    position, batch = batches[0]
    others = {other: args[other] for other in positions if other != position}
    rows = {
        other: ByItem(arg)
        for other, arg in others.items()
        if isinstance(arg, (np.ndarray, jax.Array)) and arg.shape[:1] == (batch.capacity,)
    }
    if not _may_hold_lists(batch) or len(rows) < len(others) or (rows and placement_of(batch)):
        return None
    if task.options.mesh not in (None, frame_of(batch).data_mesh.mesh) or task.options.data_axis is not None:
        return None
    return batch, [rows.get(other, arg) for other, arg in enumerate(args)], [position]
