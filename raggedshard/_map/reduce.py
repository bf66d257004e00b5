"""Reductions over items: what each item adds to the totals, and the one division at the end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import Structure, is_inexact, is_key, widened
from raggedshard._map.manual import Padded
from raggedshard._trace.results import split_result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """A pytree that is added up over items, held in a wide dtype until `finish`."""

    values: list[Any]
    structure: Structure = dataclasses.field(metadata={"static": True})
    dtypes: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    mean: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any, mean: bool) -> "Sum":
        if any(isinstance(leaf, Padded) for leaf in jax.tree.leaves(tree, lambda node: isinstance(node, Padded))):
            raise RaggedError("An rs.Padded cannot be reduced over items. Reduce its ragged axes in the function.")
        structure, arrays = split_result(tree)
        if structure.has_text or any(is_key(array.dtype) for array in arrays):
            raise RaggedError("Strings and random keys cannot be reduced over items. Leave them out of the result.")
        values = [array.astype(widened(array.dtype, mean)) for array in arrays]
        dtypes = tuple(a.dtype if is_inexact(a.dtype) else value.dtype for a, value in zip(arrays, values))
        return cls(values, structure, dtypes, mean)

    def finish(self, divisor: Any) -> Any:
        values = [divide(value, divisor) if self.mean else value for value in self.values]
        return self.structure.build(value.astype(dtype) for value, dtype in zip(values, self.dtypes))


def divide(total: Any, divisor: Any) -> Any:
    """No items, or no weight, gives 0."""
    divisor = jnp.asarray(divisor).astype(total.dtype)
    return jnp.where(divisor == 0, 0, total / jnp.where(divisor == 0, 1, divisor))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    total: Sum
    weight: Any

    @classmethod
    def of(cls, pair: Any) -> "Weighted":
        total, weight = weighted_pair(pair)
        return cls(Sum.of(total, mean=True), weight)

    def finish(self, _: Any) -> Any:
        return self.total.finish(self.weight)


def weighted_pair(pair: Any) -> tuple[Any, Any]:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        structure, weights = split_result(pair[1])
        if jax.tree_util.treedef_is_leaf(structure.treedef) and len(weights) == 1 and weights[0].ndim == 0:
            return pair[0], weights[0].astype(widened(weights[0].dtype, divided=True))
    raise RaggedError(
        f'With reduce="weighted" the function must return (total, weight), with a scalar weight; got {pair!r}.'
    )


def term(result: Any, reduce: str) -> Any:
    """What one item's result adds to the totals."""
    return Weighted.of(result) if reduce == "weighted" else Sum.of(result, mean=reduce == "mean")
