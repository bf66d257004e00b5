"""Reductions over items: what each item adds to the totals, and the one division at the end."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure, is_inexact, is_key, stored_data, widened
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._run.manual import holds_padded
from raggedshard._trace.results import split_result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """A pytree that is added up over items, held in a wide dtype until `finish`."""

    values: list[jax.Array]
    structure: Structure = dataclasses.field(metadata={"static": True})
    dtypes: tuple[np.dtype, ...] = dataclasses.field(metadata={"static": True})
    mean: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: object, mean: bool) -> "Sum":
        if holds_padded(tree):
            raise RaggedError("An rs.Padded cannot be reduced over items. Reduce its ragged axes in the function.")
        structure, arrays = split_result(tree)
        if structure.has_text or any(is_key(array.dtype) for array in arrays):
            raise RaggedError("Strings and random keys cannot be reduced over items. Leave them out of the result.")
        values = [array.astype(widened(array.dtype, mean)) for array in arrays]
        dtypes = tuple(a.dtype if is_inexact(a.dtype) else value.dtype for a, value in zip(arrays, values))
        return cls(values, structure, dtypes, mean)

    def finish(self, divisor: Array) -> object:
        values = [divide(value, divisor) if self.mean else value for value in self.values]
        return self.structure.build(value.astype(dtype) for value, dtype in zip(values, self.dtypes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Once:
    """A pytree that is the same for all items. It is a sum to which only the first adds anything."""

    values: list[jax.Array]
    structure: Structure = dataclasses.field(metadata={"static": True})
    dtypes: tuple[np.dtype, ...] = dataclasses.field(metadata={"static": True})
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})  # Of the arrays, for errors.

    @classmethod
    def of(cls, tree: object, name: Callable[[str], str]) -> "Once":
        """`name` makes words of an array's path."""
        structure, arrays = split_result(tree)
        return cls(arrays, structure, tuple(x.dtype for x in arrays), tuple(map(name, structure.array_paths())))

    def of_item(self, index: Array) -> "Once":
        stored = [stored_data(x) for x in self.values]
        stored = [x.astype(np.uint8) if x.dtype == np.bool_ else x for x in stored]
        return dataclasses.replace(self, values=[lax.select(index == 0, x, jnp.zeros_like(x)) for x in stored])

    def finish(self, _: Array) -> object:
        typed = zip(self.values, self.dtypes)
        return self.structure.build(
            compat.wrap_keys(x, dtype) if is_key(dtype) else x.astype(dtype) for x, dtype in typed
        )


def divide(total: jax.Array, divisor: Array) -> jax.Array:
    """No items, or no weight, gives 0."""
    divisor = jnp.asarray(divisor).astype(total.dtype)
    return jnp.where(divisor == 0, 0, total / jnp.where(divisor == 0, 1, divisor))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    total: Sum
    weight: jax.Array

    @classmethod
    def of(cls, pair: object) -> "Weighted":
        total, weight = weighted_pair(pair)
        return cls(Sum.of(total, mean=True), weight)

    def finish(self, _: Array) -> object:
        return self.total.finish(self.weight)


def weighted_pair(pair: object) -> tuple[object, jax.Array]:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        structure, weights = split_result(pair[1])
        if jax.tree_util.treedef_is_leaf(structure.treedef) and len(weights) == 1 and weights[0].ndim == 0:
            return pair[0], weights[0].astype(widened(weights[0].dtype, divided=True))
    raise RaggedError(
        f'With reduce="weighted" the function must return (total, weight), with a scalar weight; got {pair!r}.'
    )


def term(result: object, reduce: str) -> Sum | Weighted:
    """What one item's result adds to the totals."""
    return Weighted.of(result) if reduce == "weighted" else Sum.of(result, mean=reduce == "mean")
