"""The values of one row stage, on one block of rows."""

import dataclasses
from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import numpy as np
from jax.extend.core import Literal, Var

from raggedshard._lower.packed.images.primitives import pixels_p
from raggedshard._lower.packed.nodes import Block, Node, emit_node
from raggedshard._lower.packed.records import RecordsOfItems, Slabs, leaf_rows
from raggedshard._lower.padded.extent import fenced
from raggedshard._lower.padded.registry import rebind

Atom: TypeAlias = Var | Literal


@dataclasses.dataclass(eq=False)
class BlockValues:
    """`known` starts with the shared values. The emitter says how to get at those of earlier stages."""

    block: Block
    records: RecordsOfItems
    known: dict[Var, jax.Array]
    load_rows: Callable[[Var], jax.Array]
    load_whole: Callable[[Node], jax.Array]  # For a node whose first operand is a table.

    def read(self, atom: Atom) -> jax.Array:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, atom.aval.dtype)  # pyright: ignore[reportReturnType, reportAttributeAccessIssue]
        if atom not in self.known:
            self.known[atom] = self.load_rows(atom)
        return self.known[atom]

    def compute(self, node: Node) -> None:
        operands = [self.read(atom) for atom in node.invars[node.table :]]
        if node.role == "leaf" or node.eqn.primitive is pixels_p:
            results = leaf_rows(node, self.block, self.records)
        elif node.role == "shared":
            results = rebind(node.eqn, operands)
        else:
            table = [self.load_whole(node)] if node.table else []
            results = emit_node(node, self.block, *table, *operands)
        results = results if isinstance(results, (list, tuple)) else [results]
        if node.zeroed:
            results = [self.block.only_live(result) for result in results]
        if node.pinned and node.role == "row":
            results = fenced(results)
        self.known |= zip(node.outvars, results, strict=True)

    def write(self, node: Node, slabs: Slabs, common: Collection[Var]) -> Slabs:
        """A result that is `common` to all items is written for each."""
        (result,) = node.invars
        rows = self.read(result)
        if isinstance(result, Literal) or result in common:
            rows = self.block.repeated(rows)
        return self.records.write_rows(slabs, node.eqn.params["position"], self.block, rows)
