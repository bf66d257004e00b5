"""Compares answers. They are kept flat, so that 10,000 results are cheap to send and to compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bench.harness.errors import BenchError


@dataclass(frozen=True)
class Answer:
    """A pytree of arrays."""

    structure: Any
    forms: list[tuple[np.dtype, tuple[int, ...]]]  # Each leaf's dtype and shape.
    values: np.ndarray  # All leaves, end to end.
    edges: np.ndarray  # Where each leaf starts, and where the last one ends.

    @classmethod
    def of(cls, tree: Any) -> "Answer":
        leaves, structure = jax.tree.flatten(tree)
        leaves = [np.asarray(leaf) for leaf in leaves]
        values = np.concatenate([np.zeros(0, np.float32), *leaves], axis=None)
        edges = np.cumsum([0, *(leaf.size for leaf in leaves)])
        return cls(structure, [(leaf.dtype, leaf.shape) for leaf in leaves], values, edges)

    def take(self, indices: Sequence[int]) -> "Answer":
        """The list of these leaves."""
        pieces = [(self.values[self.edges[i] : self.edges[i + 1]], *self.forms[i]) for i in indices]
        return Answer.of([values.astype(dtype).reshape(shape) for values, dtype, shape in pieces])


def compare(who: str, answer: Answer, expected: Answer, tolerance: Any, whose: str = "the loop") -> float:
    """The worst difference in any leaf, relative to that leaf's largest value.

    Raises above `tolerance`, which is a number or a prefix of the answer's tree.
    """
    if answer.structure != expected.structure:
        raise BenchError(f"{who}: the answer's structure differs from {whose}'s")
    numbered = jax.tree.unflatten(expected.structure, range(len(expected.forms)))

    def where(leaf: int) -> str:
        return f"{who}: answer{jax.tree_util.keystr(jax.tree.leaves_with_path(numbered)[leaf][0])}"

    for leaf, (got, wanted) in enumerate(zip(answer.forms, expected.forms)):
        if got != wanted:
            raise BenchError(f"{where(leaf)} is {got[0]}{got[1]}, {whose}'s {wanted[0]}{wanted[1]}")
    filled = np.flatnonzero(np.diff(expected.edges))
    difference = np.maximum.reduceat(np.abs(answer.values - expected.values), expected.edges[filled])
    errors = difference / np.maximum(np.maximum.reduceat(np.abs(expected.values), expected.edges[filled]), 1e-6)
    # Accelerators multiply float32 matrices at a lower precision.
    floor = 0 if jax.default_backend() == "cpu" else 2e-2
    limits = np.maximum(jax.tree.leaves(jax.tree.broadcast(tolerance, numbered)), floor)[filled]
    if (wrong := np.flatnonzero(~(errors <= limits))).size:  # NaN fails too.
        error, limit = errors[wrong[0]], limits[wrong[0]]
        raise BenchError(f"{where(int(filled[wrong[0]]))} differs from {whose}'s by {error:.1e}, more than {limit:.0e}")
    return float(errors.max(initial=0))
