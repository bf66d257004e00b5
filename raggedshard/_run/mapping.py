"""What `map`, `tree_map` and `value_and_grad` share: sort out the arguments, find the engine, run."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._base import compat
from raggedshard._base.cache import Cache
from raggedshard._base.errors import RaggedError
from raggedshard._base.mesh import Site, default_mesh, entered
from raggedshard._base.options import Options
from raggedshard._mask.trace import is_tracing_item
from raggedshard._plan.report import Plan
from raggedshard._run import collect
from raggedshard._run.batches import recipe_for, run_batch
from raggedshard._run.call import PerItem, Rows, Shared, check_key, take_apart
from raggedshard._run.engine import Engine, Prepared
from raggedshard._run.kernel import Job
from raggedshard._run.retraces import note_new_function
from raggedshard._slab.across import pooled
from raggedshard._slab.batch import Batch, placement_of
from raggedshard._slab.items import Items, as_list, is_plain, number_item, read_items
from raggedshard._slab.suit import Unsuitable
from raggedshard._slab.tree import as_tree
from raggedshard._slab.unpack import unpack_items
from raggedshard._uneven.shard import sharded_leaves, true_arrays, unshard

_engines: Cache[Engine] = Cache(64)


class Task(NamedTuple):
    """A mapping, before it has arguments."""

    fn: Callable[..., Any]
    in_axes: tuple[int | None, ...]
    divide: Callable[[Any], tuple[tuple[Any, ...], Any]]  # See `Job`. Equal ones share traces.
    options: Options
    keeps_items: bool = True  # Whether there is a per-item part.
    name: Callable[[int], str] | None = None  # For the leaves of a tree, whose shapes are fixed.


def check_in_axes(in_axes: Any) -> tuple[int | None, ...]:
    axes = tuple(in_axes) if isinstance(in_axes, (tuple, list)) else (in_axes,)
    if not axes or not all(axis is None or (type(axis) is int and axis == 0) for axis in axes):
        raise RaggedError(
            f"in_axes must be 0 (mapped), None (shared) or a tuple of those, one per argument; got {in_axes!r}."
        )
    return axes


def mapped_positions(task: Task, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, PerItem):
            check_key(arg)
    axes = task.in_axes
    positions = [i for i, arg in enumerate(args) if axes[min(i, len(axes) - 1)] == 0 and not isinstance(arg, PerItem)]
    if not positions:
        raise RaggedError(
            f"None of the {len(args)} positional argument(s) is mapped by in_axes={axes}. Pass the items by "
            "position, where in_axes has a 0; keyword arguments are shared."
        )
    return positions


def _items_of(arg: Any, what: str) -> Sequence[Any]:
    if isinstance(arg, Batch):
        return unpack_items(arg, None)
    return as_list(arg if is_plain(arg) else unshard(arg), what)


def item_lists(args: Sequence[Any], positions: Sequence[int]) -> list[Sequence[Any]]:
    lists = [_items_of(args[i], f"Argument {i}") for i in positions]
    for position, items in zip(positions, lists):
        if len(items) != len(lists[0]):
            raise RaggedError(
                f"The mapped arguments differ in length: argument {positions[0]} has {len(lists[0])} items and "
                f"argument {position} has {len(items)}, so item {min(len(items), len(lists[0]))} has no partner. "
                "Give each one entry per item, or share an argument with in_axes=None."
            )
    return lists


class Invocation:
    """A task with its arguments."""

    def __init__(self, task: Task, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if is_tracing_item() or jax.sharding.get_abstract_mesh().manual_axes:
            raise RaggedError(
                "A mapping cannot run inside another mapping or inside shard_map, since it takes all the devices "
                "itself. Use a Python loop or jax.vmap for the inner one."
            )
        if compat.in_forward_mode((task.fn, args, kwargs)):
            raise RaggedError(
                "Forward-mode derivatives (jax.jvp, jax.jacfwd) cannot pass through a mapping. Use jax.grad, "
                "jax.vjp or jax.jacrev around it, or take the forward derivative inside the mapped function."
            )
        self._task, self._args = task, list(args)
        self._positions = mapped_positions(task, args, kwargs)
        batches = [args[i] for i in self._positions if isinstance(args[i], Batch)]
        self._source: Batch | None = batches[0] if batches else None
        if len(self._positions) > 1 and any(placement_of(batch) is None for batch in batches):
            self._read_rows_by_index()
        out = task.options.out or ("batch" if batches else None)
        self._out = out if task.keeps_items else "numpy"
        self._apart = compat.tracing() and self._out != "batch"
        whole = Shared.of(task.fn, self._args, kwargs, self._positions)
        leaves, _, splits = sharded_leaves(whole, "The call")
        with default_mesh(next((split.mesh for split in splits.values()), None)):
            site = self._site()
        if splits and (other := leaves[min(splits)]._split.mesh) != site.mesh:
            raise RaggedError(
                f"The shared arrays are sharded on {other}, but the items are on {site.mesh}. Use one mesh."
            )
        with entered(site.mesh):
            function, self._shared = take_apart(true_arrays(whole) if splits else whole, self._positions)
        job = Job(function, task.divide, task.options.padding == "manual", self._out == "stack")
        options = dataclasses.replace(task.options, out=None, fallback="warn", mesh=None, data_axis=None)
        self._key: Hashable = (job, options, site, compat.trace_settings())
        self._is_new = False

        def make() -> Engine:
            self._is_new = True
            return Engine(job, options, site)

        self._engine = _engines.get(self._key, make)

    def _site(self) -> Site:
        """A batch brings its own, unless the options name another."""
        options = self._task.options
        if self._source is None:
            return options.site()
        own = self._source._frame.site
        if options.mesh in (None, own.mesh):
            return own if options.data_axis is None else Options(mesh=own.mesh, data_axis=options.data_axis).site()
        return options.site()

    def _read_rows_by_index(self) -> None:
        """Beside a traced batch, an array with `capacity` rows is shared, and indexed by each item."""
        (position, *more) = [i for i in self._positions if isinstance(self._args[i], Batch)]
        capacity, owned = self._args[position].capacity, self._args[position]._frame.layout.owned
        for other in self._positions:
            value = self._args[other]
            if other != position:
                if more or not isinstance(value, (np.ndarray, jax.Array)) or value.shape[:1] != (capacity,):
                    raise RaggedError(
                        f"Under jit, argument {other} cannot be matched to the items of the Batch. Pack the "
                        f"arguments together, as rs.pack(list(zip(xs, ys))), or pass an array of {capacity} rows, "
                        "the batch's capacity."
                        + " Those are the global batch's rows, the same in all processes."
                        * owned
                    )
                self._args[other] = Rows(value)
        self._positions = [position]

    def _whole_batch(self) -> Batch | None:
        """The batch, if it is the only mapped argument and lies on the right devices."""
        batch = self._source
        return (
            batch
            if batch is not None and len(self._positions) == 1 and batch._frame.site == self._engine.site
            else None
        )

    def _prepare(self) -> tuple[Items, Prepared]:
        task, engine = self._task, self._engine
        single, tree = self._out == "batch", task.name is not None
        owned = not tree and (self._source is None or self._source._frame.layout.owned)

        def read(hide_text: bool) -> Items:
            lists = item_lists(self._args, self._positions)
            values = lists[0] if len(lists) == 1 else list(zip(*lists))
            return read_items(values, hide_text=hide_text, name=task.name or number_item)

        items = pooled(lambda: read(not engine.reads_text), engine.site, owned=owned)
        try:
            return items, engine.prepare(items, single=single, tree=tree)
        except Exception:
            if not any(group.kind.structure.has_text for group in items.groups):
                raise
        # Perhaps the function reads a string. Then each distinct one is a kind of its own.
        items = pooled(lambda: read(False), engine.site, owned=owned)
        prepared = engine.prepare(items, single=single, tree=tree)
        engine.reads_text = True
        return items, prepared

    def plan(self) -> Plan:
        try:
            batch = self._whole_batch()
            with self._engine.lock:
                if batch is not None and recipe_for(self._engine, batch, self._apart):
                    return batch.plan
            _, prepared = self._prepare()
            self._engine.report(prepared.fallbacks, self._task.options.fallback, warn=False)
            return prepared.plan
        finally:
            self._forget_tracers()

    def run(self) -> tuple[tuple[Any, ...] | None, Any]:
        """The finished terms, if any item was traced, and the per-item results."""
        try:
            with entered(self._engine.site.mesh):
                return self._run()
        except Unsuitable as error:
            # An enclosing `rs.jit` would repack the batch, which is a fallback.
            raise (RaggedError(*error.args) if self._task.options.fallback == "error" else error) from None
        finally:
            self._forget_tracers()

    def _run(self) -> tuple[tuple[Any, ...] | None, Any]:
        engine, batch, out = self._engine, self._whole_batch(), self._out
        outcome = None if batch is None else run_batch(engine, batch, self._shared, self._apart)
        if outcome is not None:
            outcomes, terms, large = [outcome], None, False
        else:
            items, prepared = self._prepare()
            engine.report(prepared.fallbacks, self._task.options.fallback)
            if self._is_new and not compat.tracing():
                kinds = tuple(group.kind for group in items.groups)
                note_new_function(
                    engine.job.function.structure, (engine.options, engine.site, engine.job.divide, kinds)
                )
            outcomes = engine.run(prepared, items, self._shared, self._apart)
            terms = prepared.example and prepared.example.terms
            large = any(len(schedule.launches) > 1 for schedule in prepared.schedules)
            out = out or ("jax" if items.on_device or compat.tracing() else "numpy")
        finished, results = collect.gather(outcomes, terms, out if self._task.keeps_items else None, copy=large)
        if self._source is not None and isinstance(results, Batch):
            results._host = results._host._replace(indices=self._source._host.indices)
            if self._source._frame.tree is not None:
                results = as_tree(results, self._source._frame.tree.structure)
        return finished, results

    def _forget_tracers(self) -> None:
        if self._engine.holds_tracers:
            _engines.discard(self._key)
