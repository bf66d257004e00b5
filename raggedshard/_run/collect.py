"""From the results of launches to what the caller asked for."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch.assemble import ResultRun, join_items, join_runs, read_runs, stack_runs
from raggedshard._batch.batch import host_of, own_placement, placement_of, table_of
from raggedshard._batch.host import is_traced
from raggedshard._batch.items import number_item
from raggedshard._batch.stack import stack_batch, stackable
from raggedshard._batch.unpack import NO_NUMPY, build_items, has_text, in_input_order, read_leaves, stack_items
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure
from raggedshard._hosts import processes
from raggedshard._jax import compat, xla_bugs
from raggedshard._lower.failures import raise_first
from raggedshard._plan.layout import Placement
from raggedshard._run.program.executable import ResultBatches
from raggedshard._run.program.totals import Finished, LaunchTotals, Terms, combine
from raggedshard._trace.results import split_result


class Collector:
    """Takes the launches' results as they come. With `out=None`, it keeps no per-item part.

    With `copy`, results are no views of their launch's slabs, which are freed before the next launch is packed.
    Errors call an item by its `name`, or else as its batch does.
    """

    def __init__(
        self, out: str | None, *, launches: int, copy: bool, as_jax: bool, name: Callable[[int], str] | None = None
    ) -> None:
        self._name = name
        self._out = out
        self._only = launches == 1
        self._copy = copy
        self._as_jax = as_jax
        self._reduced: list[Finished | LaunchTotals | None] = []
        self._whole: list[object] = []  # The results in their final form, if one launch gave it.
        self._runs: list[ResultRun] = []  # Or else those that are to be joined,
        self._items: list[object] = []  # or listed,
        self._placements: list[Placement] = []  # in the order of these.

    def add(self, results: ResultBatches) -> None:
        if results.is_uneven:
            self._wait(results)
        xla_bugs.keep_queue_short((results.reduced, results.parts[0].slabs))
        self._reduced.append(results.reduced)
        out = self._out
        first = results.parts[0]
        traced_stack = out == "stack" and compat.tracing()
        if out == "batch":
            self._whole.append(first)
        elif results.cut_from and is_traced(table_of(first)):
            raise RaggedError(
                "The function returns an rs.Padded whose shape is traced, as under jit or vmap, and only a Batch can "
                'hold such results. Pass out="batch" and unpack it outside, or return the data and the lengths apart.'
            )
        elif traced_stack and self._only and (placement_of(first) is None or stackable(results.layout)):
            self._whole.append(_stacked(results))
        elif out == "stack" and host_of(first).resident and self._only and _stacks_on_devices(results):
            self._whole.append(jax.tree.map(compat.uncommitted, _stacked(results)))
        elif out == "ragged" or (out == "stack" and not self._items and self._stacks_whole(results)):
            placement = own_placement(first, f'out="{out}"')
            stay = compat.tracing() or (out == "ragged" and host_of(first).resident == "columns")
            self._runs += read_runs(results.layout, placement, results.parts, copy=self._copy, on_devices=stay)
        elif out is not None:
            placement = own_placement(first, "a list of results")
            self._items += _items(results, placement, out == "jax" or traced_stack, self._copy)
            self._placements.append(placement)

    def _wait(self, results: ResultBatches) -> None:
        jax.block_until_ready((results.reduced, [part.slabs for part in results.parts], results.failures))
        if results.failures is not None:
            host = results.cut_from or host_of(results.parts[0])
            name = self._name or functools.partial(_name_in, host.placement)
            raise_first(processes.to_host(results.failures), name)

    def _stacks_whole(self, results: ResultBatches) -> bool:
        """Strings are compared one by one."""
        return bool(self._runs) or not has_text(results.layout)

    def terms(self, structure: Structure | None) -> Terms | None:
        """The finished terms, if a function was traced."""
        first = self._reduced[0] if self._reduced else None
        if first is None:
            return None
        if isinstance(first, Finished):
            return first.value()
        assert structure is not None
        return combine(structure, cast(list[LaunchTotals], self._reduced)).value()

    def each(self) -> object:
        if self._whole or self._out is None:
            return self._whole[0] if self._whole else None
        if self._out == "ragged":
            return join_runs(self._runs, self._as_jax)
        if self._runs:
            return stack_runs(self._runs)
        items = in_input_order(self._items, self._placements)
        return stack_items(items) if self._out == "stack" else items


class Zeros:
    """The terms of a call with no items. Nothing is traced for it, so they take their form from an earlier call."""

    def __init__(self) -> None:
        self._forms: list[tuple[Structure, list[jax.ShapeDtypeStruct]]] = []

    def learn(self, terms: Sequence[object] | None) -> None:
        if terms and not self._forms:
            self._forms = [
                (structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])
                for structure, arrays in map(split_result, terms)
            ]

    def term(self, position: int) -> object:
        if not self._forms:
            return jnp.zeros(())
        structure, types = self._forms[position]
        return structure.build(jnp.zeros(one.shape, one.dtype) for one in types)


def as_asked(results: list[object], out: str, as_jax: bool) -> object:
    """For a list of results whose arrays are on the host, or are traced."""
    if out == "stack":
        return stack_items(results)
    if out == "ragged":
        return join_items(results, as_jax)
    if out == "numpy":
        if is_traced(results):
            raise RaggedError(NO_NUMPY)
        return results
    with compat.eagerly():
        return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, results)


def _name_in(placement: Placement | None, index: int) -> str:
    """An item from a `Loader` goes by its position in the source."""
    return number_item(index if placement is None or placement.in_source is None else placement.in_source.item(index))


def _items(results: ResultBatches, placement: Placement, as_jax: bool, copy: bool) -> list[object]:
    runs, *others = [read_leaves(part, placement, as_jax, copy) for part in results.parts]
    for more in others:
        runs = [columns + further for columns, further in zip(runs, more)]
    return build_items(results.layout, placement, runs, host_of(results.parts[0]).texts)


def _stacks_on_devices(results: ResultBatches) -> bool:
    return stackable(results.layout) and not has_text(results.layout)


def _stacked(results: ResultBatches) -> object:
    """Results stacked on the devices, straight from the slabs."""
    stacked = stack_batch(results.layout, results.parts)
    placement = placement_of(results.parts[0])
    if placement is None:
        return stacked
    return jax.tree.map(lambda x: x[: len(placement.index)] if isinstance(x, jax.Array) else x, stacked)
