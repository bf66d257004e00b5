"""Flax NNX in a mapping: each item has random streams of its own, and what all items set is set for the caller."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from raggedshard._core.errors import RaggedError
from raggedshard._core.sizes import Shape
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._jax.types import PyTreeDef
from raggedshard._run.reduce import Once
from raggedshard._sharded.shard import UNITS, shard_like, true_arrays


class Drawn:
    """The random streams that a function's traces have drawn from, by the numbers of their counts in the graph.

    Any two are equal, since tracing fills this in, and it must not change the key under which traces are kept.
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
    values: dict[int, object]  # By the variables' numbers.
    has_items: jax.Array  # False in a call with no items, where a `Once` is all zeros.


def _form(tree: object) -> tuple[PyTreeDef, list[Shape | None]]:
    leaves, treedef = jax.tree.flatten(tree, lambda node: isinstance(node, UNITS))
    return treedef, [getattr(leaf, "shape", None) for leaf in leaves]


def write_back(graph: flax.Graph, drawn: Drawn, terms: Sequence[object] | None, *, may_be_empty: bool) -> None:
    """After a call, advance the caller's random streams, and set the variables that its finished `terms` hold."""
    last = terms[-1] if terms else None
    values, has_items = last if isinstance(last, _Values) else ({}, True)
    is_unknown = may_be_empty and isinstance(has_items, compat.Tracer)
    if may_be_empty and not is_unknown and not np.asarray(has_items):
        return
    for number, new in values.items():
        old = graph.objects[number].get_raw_value()
        if _form(old) == _form(new):
            if is_unknown:
                new = jax.tree.map(lambda a, b: jnp.where(has_items, a, b), new, true_arrays(old))
            new = shard_like(new, old)
        graph.objects[number].set_raw_value(new)
    for number in drawn.numbers:
        count = graph.objects[number].get_raw_value()
        graph.objects[number].set_raw_value(shard_like(true_arrays(count) + 1, count))


def _fold(key: jax.Array, data: ArrayLike) -> jax.Array:
    """A random stream may hold a key for each of several layers."""
    fold: Callable[..., jax.Array] = jax.random.fold_in
    for _ in key.shape:
        fold = jax.vmap(fold)
    return fold(key, jnp.broadcast_to(data, key.shape))


class ItemVariables:
    """The shared arguments while one item runs, tied as `tree`."""

    def __init__(self, untied: Any, index: ArrayLike, drawn: Drawn) -> None:
        graph = self._graph = flax.Graph()
        self.tree = graph.tie(untied)
        self._drawn = drawn
        self._counts: set[int] = set()
        self._keys: set[int] = set()
        counts = {graph.paths[n][:-1]: n for n, one in enumerate(graph.objects) if flax.is_a(one, "RngCount")}
        for number, variable in enumerate(graph.objects):
            key = variable.get_raw_value() if flax.is_a(variable, "RngKey") else None
            if not isinstance(key, jax.Array):
                continue
            beside = counts.get(graph.paths[number][:-1])
            if beside is not None:
                count = graph.objects[beside]
                key = _fold(key, count.get_raw_value())
                count.set_raw_value(jnp.zeros_like(count.get_raw_value()))
                self._counts.add(beside)
            variable.set_raw_value(_fold(key, index))
            self._keys.add(number)
        self._watch = flax.Watch(graph)

    def finish(self, result: object) -> object:
        """Note the random streams that were drawn from. If other variables were set, the result is a `Changed`."""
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
        self._outer = flax.Graph()
        self._watch = flax.Watch(flax.Graph())
        untied = self._outer.untie(params, opens=False)
        self._outer.part_from_parameters()
        untied = untied, self._outer.untie(others)
        self.params, self._others = untied if self._outer.objects else (params, others)

    def enter(self, params: object) -> tuple[Any, Any]:
        """Inside: both, with objects that may be changed there."""
        if not self._outer.objects:
            return params, self._others
        inner = flax.Graph()
        tied = inner.tie((params, self._others))
        self._watch = flax.Watch(inner)
        return tied

    def changes(self) -> flax.Changes:
        """Inside: what is to be returned, and given to `leave`."""
        return self._watch.changes()

    def leave(self, changes: flax.Changes) -> None:
        self._outer.apply(changes)

    def with_aliases(self, grads: object) -> Any:
        """A gradient with respect to `params`, in a form that can be tied like them."""
        if not self._outer.has_stand_ins:
            return grads
        return eqx.combine(grads, eqx.filter(self.params, lambda leaf: type(leaf) is flax.Alias))
