"""`rs.map`, called inside a mapped function."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch.ragged import Ragged
from raggedshard._core.errors import RaggedError
from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._map.nested.lists import Elements, InnerList, Parts
from raggedshard._run.arguments import item_lists, mapped_positions
from raggedshard._run.function import Shared, Unchanged, for_item
from raggedshard._run.reduce import Sum, Weighted, term
from raggedshard._run.task import Task
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.results import split_result

_Function = Callable[[jax.Array, Sequence[object]], object]  # From an element's rank, and its value in each list.


def map_inside(task: Task, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    if task.axis_name is not None or task.out_axes or task.manual or task.options.out in ("numpy", "batch"):
        raise RaggedError(
            'A mapping inside a mapping takes no axis_name, out_axes or padding="manual", and its out is "stack" or '
            '"ragged". To combine its items, use reduce=, or stack them and compute on the stack.'
        )
    positions = mapped_positions(task, args, kwargs)
    shared = Shared.of(task.fn, args, kwargs, positions)

    def function(rank: jax.Array, values: Sequence[object]) -> object:
        given, named = for_item((shared.args, shared.kwargs), rank)
        unchanged = Unchanged(Shared(task.fn, given, named), skips_objects=False)
        own = dict(zip(positions, values))
        result = task.fn(*(own.get(position, arg) for position, arg in enumerate(given)), **named)
        unchanged.check()
        return term(result, task.reduce) if task.reduce else _traced(result)

    mapped = [args[position] for position in positions]
    is_whole = bool(task.reduce) or task.options.out == "stack"
    lists = [arg.opened() for arg in mapped if type(arg) is InnerList]
    elements = _zipped(function, mapped) if lists or is_whole else None
    if elements is not None and lists:
        holder = lists[0][0]
        holder.maps = True
        if any(other is not holder for other, _ in lists):
            holder.refuse(elements.paths[0])
        if task.options.out == "ragged":
            return TracedRagged(*holder.joined(elements), refuse=holder.refuse)
        if is_whole:
            return _finished(task, holder.stacked(elements), elements.count)
        results = InnerList(holder, holder.traced(elements))
        holder.unused.add(id(results))
        return results
    if elements is not None and (found := elements.side_by_side()):
        return _finished(task, *found, elements.count)
    return _one_by_one(task, function, [_as_list(args, position) for position in positions])


def _traced(tree: object) -> Any:
    """As `jit` hands it on."""
    structure, arrays = split_result(tree)
    return structure.build(arrays)


def _elements_of(value: object) -> Elements | None:
    """For a folded list, an array of rows, or a dict of those."""
    if type(value) is InnerList:
        return value.opened()[1]
    if not isinstance(value, (jax.Array, np.ndarray, dict)):
        return None
    rows, treedef = jax.tree.flatten(value)
    if not rows or not all(isinstance(x, (jax.Array, np.ndarray)) and x.ndim for x in rows):
        return None
    return Elements(rows[0].shape[0], lambda _, row, __: treedef.unflatten(row), list(map(jnp.asarray, rows)))


def _zipped(function: _Function, mapped: Sequence[object]) -> Elements | None:
    """The function's results. `None` if an argument is a real list, or two lie in different levels."""
    lists = [elements for elements in map(_elements_of, mapped) if elements is not None]
    listed = [elements for elements in lists if elements.level is not None]
    if len(lists) < len(mapped) or len({elements.level for elements in listed}) > 1:
        return None
    rows = [array for elements in lists for array in elements.rows]
    _check_counts([*(elements.count for elements in lists), *(array.shape[0] for array in rows)])

    def make(rank: jax.Array, row: Sequence[jax.Array], parts: Parts) -> object:
        remaining = iter(row)
        return function(
            rank, [one.make(rank, list(itertools.islice(remaining, len(one.rows))), parts) for one in lists]
        )

    return (listed or lists)[0]._replace(make=make, rows=rows, paths=sum((one.paths for one in lists), ()))


def _check_counts(counts: Sequence[Length], what: str = "arguments") -> None:
    if any(count != counts[0] for count in counts):
        raise RaggedError(
            f"In the inner mapping, the {what} differ in length: {counts}. Make them equally long. To share an "
            "argument, give it in_axes=None."
        )


def _finished(task: Task, stacked: object, count: Length) -> object:
    if not task.reduce:
        return stacked
    totals = jax.tree.map(lambda terms: terms.sum(axis=0, dtype=terms.dtype), stacked)
    return cast(Sum | Weighted, totals).finish(jnp.asarray(count))


def _as_list(args: Sequence[object], position: int) -> list[object]:
    value = args[position]
    if type(value) is InnerList or isinstance(value, compat.Tracer):
        return list(cast(Sequence[object], value))
    if isinstance(value, dict) and _elements_of(value):
        return [dict(zip(value, row)) for row in zip(*(_as_list([one], 0) for one in value.values()))]
    return list(item_lists(args, [position])[0])


def _one_by_one(task: Task, function: _Function, lists: Sequence[list[object]]) -> object:
    _check_counts(list(map(len, lists)))
    results = [function(jnp.int32(rank), _traced(values)) for rank, values in enumerate(zip(*lists))]
    out = task.options.out
    if out == "ragged":
        return _joined(results)
    if not (task.reduce or out == "stack"):
        return results
    if not results:
        return jnp.zeros(() if task.reduce else 0)
    return _finished(task, _combined(jnp.stack, results), len(results))


def _combined(combine: Callable[[Sequence[jax.Array]], jax.Array], results: Sequence[object]) -> object:
    (structure, *others), rows = zip(*map(split_result, results))
    try:
        if any(other != structure for other in others):
            raise ValueError("They differ in structure.")
        return structure.build(map(combine, zip(*rows)))
    except (TypeError, ValueError) as error:
        raise RaggedError(
            f"The results of the inner mapping cannot be combined: {error} Reduce their ragged axes in its function."
        ) from error


def _joined(results: Sequence[object]) -> Ragged:
    if not results:
        return Ragged(jnp.zeros(0), [0])
    values = _combined(jnp.concatenate, results)
    lengths = [[leaf.shape[0] for leaf in jax.tree.leaves(result)] for result in results]
    for own in lengths:
        _check_counts(own, "leaves of a result")
    offsets = list(itertools.accumulate((own[0] for own in lengths), initial=0))
    if not compat.is_symbolic(offsets[-1]):
        return Ragged(values, offsets)
    return TracedRagged(values, jnp.stack([jnp.asarray(own[0], jnp.int32) for own in lengths]), refuse=_needs_shapes)


def _needs_shapes() -> NoReturn:
    raise UnmaskableError('an inner mapping\'s out="ragged" is used for more than its values and its offsets')


class TracedRagged(Ragged):
    """It has its `values` and its `offsets`, which are traced. For any other use it calls `refuse`."""

    def __init__(self, values: object, lengths: jax.Array, refuse: Callable[[], NoReturn]) -> None:
        self._values = values
        self._lengths = lengths
        self._refuse = refuse

    @property
    def offsets(self) -> jax.Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        return jnp.cumulative_sum(self._lengths, include_initial=True)

    def _other_use(self, *_: object) -> NoReturn:
        self._refuse()

    def __getitem__(self, index: object) -> NoReturn:
        self._refuse()

    __len__ = __iter__ = __repr__ = _other_use


jax.tree_util.register_pytree_node(TracedRagged, TracedRagged._other_use, TracedRagged._other_use)
