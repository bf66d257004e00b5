"""`map` and `tree_map`."""

import dataclasses
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, Literal, Unpack

import jax

from raggedshard._batch.batch import Batch
from raggedshard._batch.pack import layout_options
from raggedshard._batch.tree import TreeItems, as_tree
from raggedshard._batch.unpack import unpack
from raggedshard._core.errors import RaggedError
from raggedshard._core.options import RunOptions, check_choice
from raggedshard._map import check
from raggedshard._map.methods import as_it_is_now
from raggedshard._map.nested.choice import run_folded
from raggedshard._map.nested.inner import map_inside
from raggedshard._map.nested.nest import Nest
from raggedshard._map.stream import stream
from raggedshard._plan.report import Plan
from raggedshard._run.arguments import check_in_axes
from raggedshard._run.function import PerItem
from raggedshard._run.invocation import Invocation
from raggedshard._run.out_axes import OutAxes
from raggedshard._run.task import Task
from raggedshard._sharded.shard import gathered
from raggedshard._trace.trace import is_tracing_item


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise RaggedError(f"The first argument must be the function to run; got a {type(fn).__name__}.")


def check_axis_name(axis_name: object) -> Hashable:
    if isinstance(axis_name, (int, tuple)) or not isinstance(axis_name, Hashable):
        raise RaggedError(f'axis_name must be one name, such as "batch"; got {axis_name!r}.')
    return axis_name


def _task(
    fn: Callable[..., object],
    in_axes: object,
    out_axes: object,
    axis_name: object,
    reduce: str | None,
    given: RunOptions,
) -> Task:
    check_callable(fn)
    check_choice("reduce", reduce, (None, "sum", "mean", "weighted"))
    options = layout_options(given, RunOptions)
    if reduce is not None and options.out is not None:
        raise RaggedError(f"reduce={reduce!r} gives one result for all items, so it excludes out=. Pass only one.")
    return Task(
        as_it_is_now(fn),
        options,
        reduce=reduce,
        in_axes=check_in_axes(in_axes),
        keeps_items=reduce is None,
        axis_name=check_axis_name(axis_name),
        out_axes=OutAxes.parse(out_axes, options.out, reduce),
    )


def _run(task: Task, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    done = run_folded(task, args, kwargs, _PHASES)
    return done.result if done else _run_plain(task, args, kwargs)


class _Phases:
    def last_phase(self, nest: Nest, stacks: list[list[jax.Array]]) -> tuple[Task, list[object]]:
        return nest.task._replace(fn=nest.outer.with_stacks(stacks), in_axes=(0, None)), nest.arguments

    def run(self, nest: Nest) -> object:
        return _run_plain(*self.last_phase(nest, nest.stacks(nest.outer.call)), {})


_PHASES = _Phases()


def _run_plain(task: Task, args: Sequence[object], kwargs: dict[str, object], leaves: TreeItems | None = None) -> Any:
    """If the items are the `leaves` of a tree, so are their results."""
    listed = task.keeps_items and task.options.out != "stack"

    def as_given(results: Any) -> object:
        if leaves is None or not listed:
            return results
        return as_tree(results, leaves.structure()) if task.options.out == "batch" else leaves.rebuild(results)

    if is_tracing_item():
        return as_given(map_inside(task, args, kwargs))
    invocation = Invocation(task, args, kwargs, leaves and leaves.name)
    terms, results = invocation.run()
    own = results
    if not task.keeps_items:
        own = invocation.zeros.term(0) if terms is None else terms[0]
    if task.out_axes is None:
        return as_given(own)
    return task.out_axes.join(own, terms and terms[int(not task.keeps_items)], listed=listed, then=as_given)


class Mapped:
    """What `rs.map` returns."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return _run(self._task, args, kwargs)

    def stream(self, /, *args: object, batch_size: int | None = None, **kwargs: object) -> Generator[Any, None, None]:
        """Yield each item's result, in order and with bounded memory. Mapped arguments are iterables, perhaps endless.

        >>> import itertools
        >>> totals = rs.map(jnp.sum).stream(np.ones(n % 5 + 1) for n in itertools.count())
        >>> [int(total) for total in itertools.islice(totals, 7)]
        [1, 2, 3, 4, 5, 1, 2]

        A thread reads one batch ahead, until the generator ends, is closed or is dropped. If the source raises or an
        item is bad, the results before it come first.

        Args:
            *args: As in a call. `rs.PerItem` counts from the stream's start.
            batch_size: The most items that run together. By default it follows their size and the stream's pace.
            **kwargs: Shared, as in a call.
        """
        return stream(self._task, args, kwargs, batch_size)

    def plan(self, /, *args: object, **kwargs: object) -> Plan:
        """The plan of a call with these arguments. It traces the function, and runs nothing."""
        done = run_folded(self._task, args, kwargs, _PHASES, "plan")
        return done.result if done else Invocation(self._task, args, kwargs, abstract=True).plan()

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program of a call with these arguments, as `jax.jit`'s `.lower` gives it. Nothing is sent or run.

        Shared arguments may be `jax.ShapeDtypeStruct`s, and the mesh may be of compile-only devices.
        """
        done = run_folded(self._task, args, kwargs, _PHASES, "lower")
        return done.result if done else Invocation(self._task, args, kwargs, abstract=True).lower()

    def check(self, /, *args: object, **kwargs: object) -> None:
        """Compare each item's result with the plain loop's, and raise an error naming the worst item and leaf."""
        options = dataclasses.replace(self._task.options, out="numpy")
        task = self._task._replace(reduce=None, options=options, keeps_items=True, out_axes=None)
        check.compare(task, args, kwargs, _PHASES)


def map(
    fn: Callable[..., object],
    *,
    in_axes: int | tuple[int | None, ...] | None = 0,
    reduce: Literal["sum", "mean", "weighted"] | None = None,
    axis_name: Hashable = None,
    out_axes: object = 0,
    **options: Unpack[RunOptions],
) -> Mapped:
    """Run `fn` on each of many mixed-size items, on all devices, with few compiles.

    `rs.map(fn)(items)` equals `[jax.jit(fn)(item) for item in items]`.

    >>> rs.map(jnp.mean)([np.array([1.0, 3.0]), np.array([2.0, 4.0, 9.0])])
    [array(2., dtype=float32), array(5., dtype=float32)]
    >>> float(rs.map(jnp.dot, in_axes=(None, 0), reduce="sum")(2.0, [1.0, 2.0]))
    6.0

    The callable also has `.stream(*args)`, for iterables of any length, `.plan(*args)` and `.lower(*args)`, which
    run nothing, and `.check(*args)`, which compares with the loop.

    Args:
        fn: A function of one item. Its arrays are traced, as are those of shared arguments; the rest is static.
        in_axes: `0` (mapped) or `None` (shared), or a tuple by position whose last entry repeats. A mapped
            argument is a list or tuple of pytrees, an array of rows, a `Ragged` or the like, or a `Batch`.
            Keywords are shared.
        reduce: `"sum"` or `"mean"` over items, or `"weighted"`: `fn` returns `(total, weight)`, and the result
            is the sum of totals over the sum of weights.
        axis_name: As in `jax.vmap`: a name under which `psum`, `pmean`, `pmax`, `pmin`, `all_gather`,
            `psum_scatter`, `axis_index` and `axis_size` run over all the call's items.
        out_axes: A prefix of the result. `0` marks each item's own parts, and `None` those that all items share,
            which are returned once.
        padding: `"auto"` masks padding for you, `"none"` runs exact shapes, `"manual"` hands `fn` `Padded`s.
        pattern: Which axes vary, such as `"3, h, w"`, one per mapped argument or leaf. Inferred by default.
        buckets: The most padded shapes to compile per kind of item, or a `Buckets`.
        cost: From an item's shape to its work. Counted from `fn` by default.
        mesh: By default the mesh of `jax.set_mesh`, or else all devices.
        data_axis: The mesh axis, or axes, over which items are spread. By default the first.
        out: `"numpy"`, `"jax"`, `"batch"`, `"stack"`, or `"ragged"` for one `rs.Ragged` of all results. By default
            the results are like the items. NumPy results are read-only.
        fallback: If `fn` cannot be masked, `"warn"` runs exact shapes and `"error"` raises.
        max_bytes: The most input that one launch holds on a device (256 MiB). More runs as several launches.
        progress: Whether to show a bar per device on stderr, which counts its items. A stream has one bar.
    """
    return Mapped(_task(fn, in_axes, out_axes, axis_name, reduce, options))


def tree_map(
    fn: Callable[..., object],
    tree: object,
    *rest: object,
    is_leaf: Callable[[Any], bool] | None = None,
    reduce: Literal["sum", "mean", "weighted"] | None = None,
    axis_name: Hashable = None,
    out_axes: object = 0,
    **options: Unpack[RunOptions],
) -> Any:
    """Run `fn` on each array leaf of a tree, balanced over devices, and return the same tree.

    >>> rs.tree_map(jnp.sum, {"a": np.ones((4, 3, 2)), "b": np.ones((7, 5, 1)), "name": "x"})
    {'a': array(24., dtype=float32), 'b': array(35., dtype=float32), 'name': 'x'}

    Nothing is padded while the tree has no more distinct shapes than `buckets`.

    Args:
        fn: A function of one leaf, and of the matching subtree of each of `rest`.
        tree: Any pytree, or one packed by `rs.pack_tree`. Leaves that are not arrays come back untouched.
        *rest: Trees that have `tree` as a prefix, or `rs.PerItem`.
        is_leaf: Marks subtrees that are to be single items.
        reduce: As for `rs.map`.
        axis_name: As for `rs.map`.
        out_axes: As for `rs.map`.
        **options: As for `rs.map`.
    """
    task = _task(fn, 0, out_axes, axis_name, reduce, options)
    if isinstance(tree, Batch):
        if not rest and task.options.out in (None, "batch"):
            return _run(task, [tree], {})
        task = task._replace(options=dataclasses.replace(task.options, out=task.options.out or "batch"))
        tree = unpack(tree)
    leaves = TreeItems.of(gathered(tree), is_leaf)
    args: list[object] = [leaves.items]
    for number, other in enumerate(rest, 2):
        args.append(other if isinstance(other, PerItem) else _matching(leaves, other, number))
    return _run_plain(task, args, {}, leaves)


def _matching(leaves: TreeItems, other: object, number: int) -> list[object]:
    try:
        subtrees = leaves.treedef.flatten_up_to(unpack(other) if isinstance(other, Batch) else gathered(other))
    except (ValueError, TypeError) as error:
        raise RaggedError(f"Tree {number} does not have the structure of the first: {error}") from None
    return [subtrees[position] for position in leaves.positions]
