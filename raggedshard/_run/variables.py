"""Flax NNX in a mapping: each item has random streams of its own, and what all items set is set for the caller."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.errors import RaggedError
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._run.reduce import Once
from raggedshard._sharded.shard import UNITS, shard_like, true_arrays


class Drawn:
    """The counts, by their numbers in the graph, of the streams that a function's traces have drawn from.

    Any two are equal, since this is what tracing finds out and no part of what is traced.
    """

    def __init__(self) -> None:
        self.numbers: frozenset[int] = frozenset()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Drawn)

    def __hash__(self) -> int:
        return 0


class Changed(NamedTuple):
    """A function's result, and the `_Values` that it set, which are to be the last term."""

    result: Any
    term: Once


class _Values(NamedTuple):
    values: dict[int, Any]  # By the variables' numbers.
    has_items: Any  # With none, a `Once` is all zeros.


def _form(tree: Any) -> tuple[Any, list[Any]]:
    leaves, treedef = jax.tree.flatten(tree, lambda node: isinstance(node, UNITS))
    return treedef, [getattr(leaf, "shape", None) for leaf in leaves]


def write_back(graph: flax.Graph, drawn: Drawn, terms: Any, *, may_be_empty: bool) -> None:
    """After a call, advance the caller's streams, and set the variables that its finished `terms` hold."""
    values, has_items = terms[-1] if terms and type(terms[-1]) is _Values else ({}, True)
    is_unknown = may_be_empty and isinstance(has_items, compat.Tracer)
    if may_be_empty and not is_unknown and not np.asarray(has_items):
        return
    for number, new in values.items():
        if _form(old := graph.objects[number].get_raw_value()) == _form(new):
            if is_unknown:
                new = jax.tree.map(lambda a, b: jnp.where(has_items, a, b), new, true_arrays(old))
            new = shard_like(new, old)
        graph.objects[number].set_raw_value(new)
    for number in drawn.numbers:
        count = graph.objects[number].get_raw_value()
        graph.objects[number].set_raw_value(shard_like(true_arrays(count) + 1, count))


def _fold(key: Any, data: Any) -> Any:
    """A stream may hold a key for each of several layers."""
    fold: Callable[..., Any] = jax.random.fold_in
    for _ in key.shape:
        fold = jax.vmap(fold)
    return fold(key, jnp.broadcast_to(data, key.shape))


class ItemVariables:
    """The shared arguments while one item runs, tied as `tree`."""

    def __init__(self, untied: Any, index: Any, drawn: Drawn) -> None:
        graph = self._graph = flax.Graph()
        self.tree, self._drawn, self._counts, self._keys = graph.tie(untied), drawn, set(), set()
        counts = {graph.paths[n][:-1]: n for n, one in enumerate(graph.objects) if flax.is_a(one, "RngCount")}
        for number, variable in enumerate(graph.objects):
            if not (flax.is_a(variable, "RngKey") and isinstance(key := variable.get_raw_value(), jax.Array)):
                continue
            if (beside := counts.get(graph.paths[number][:-1])) is not None:
                count = graph.objects[beside]
                key = _fold(key, count.get_raw_value())
                count.set_raw_value(jnp.zeros_like(count.get_raw_value()))
                self._counts.add(beside)
            variable.set_raw_value(_fold(key, index))
            self._keys.add(number)
        self._watch = flax.Watch(graph)

    def finish(self, result: Any) -> Any:
        """Note the streams that were drawn from. With other variables that were set, the result is a `Changed`."""
        values, edits, _ = self._watch.changes()
        self._drawn.numbers |= self._counts & values.keys()
        names = [jax.tree_util.keystr(path) for path in self._graph.paths]
        for number in edits:
            raise RaggedError(
                f"The function sets an attribute of the shared {names[number]} ({', '.join(edits[number])}), but items "
                "do not see each other, so the change would be lost. Set it before the mapping, or return the value."
            )
        values = {number: value for number, value in values.items() if number not in self._counts | self._keys}
        if not values:
            return result

        def name(path: str) -> str:
            number = re.match(r"\.values\[(\d+)\]", path)
            return f"The new value of the variable {names[int(number[1])]}" if number else ""

        return Changed(result, Once.of(_Values(values, jnp.ones((), bool)), name))


class Crossing:
    """Carries parameters and other arguments into a transformation, and the changes to their objects back out.

    The others get parameters of their own, so that gradients flow through the first argument alone.
    """

    def __init__(self, params: Any, others: Any) -> None:
        self._outer, self._watch = flax.Graph(), flax.Watch(flax.Graph())
        untied = self._outer.untie(params, opens=False)
        self._outer.part_from_parameters()
        untied = untied, self._outer.untie(others)
        self.params, self._others = untied if self._outer.objects else (params, others)

    def enter(self, params: Any) -> tuple[Any, Any]:
        """Inside: both, with objects that may be changed there."""
        if not self._outer.objects:
            return params, self._others
        tied = (inner := flax.Graph()).tie((params, self._others))
        self._watch = flax.Watch(inner)
        return tied

    def changes(self) -> flax.Changes:
        """Inside: what is to be returned, and given to `leave`."""
        return self._watch.changes()

    def leave(self, changes: flax.Changes) -> None:
        self._outer.apply(changes)

    def with_aliases(self, grads: Any) -> Any:
        """A gradient with respect to `params`, in a form that can be tied like them."""
        if not self._outer.has_stand_ins:
            return grads
        return eqx.combine(grads, eqx.filter(self.params, lambda leaf: type(leaf) is flax.Alias))
