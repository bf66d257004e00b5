"""The values of one row stage, on one block of rows."""

import dataclasses
from collections.abc import Callable, Collection

import jax
import numpy as np
from jax.extend.core import Literal, Var

from raggedshard._jax.types import Atom
from raggedshard._lower.packed.flatten import is_shared
from raggedshard._lower.packed.images.primitives import pixels_p
from raggedshard._lower.packed.nodes import Block, Node, emit_node
from raggedshard._lower.packed.records import RecordsOfItems, Slabs, leaf_rows
from raggedshard._lower.padded.extent import fenced
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import dtype_of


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
            return np.asarray(atom.val, dtype_of(atom))  # pyright: ignore[reportReturnType]
        if atom not in self.known:
            self.known[atom] = self.load_rows(atom)
        return self.known[atom]

    def compute(self, node: Node) -> None:
        operands = [self.read(atom) for atom in node.invars[node.table :]]
        if node.role == "leaf" or node.eqn.primitive is pixels_p:
            results = [leaf_rows(node, self.block, self.records)]
        elif node.role == "shared":
            results = jax.tree.leaves(rebind(node.eqn, operands))
        else:
            table = [self.load_whole(node)] if node.table else []
            results = emit_node(node, self.block, *table, *operands)
        if node.zeroed:
            results = [self.block.only_live(result) for result in results]
        if node.pinned and node.role == "row":
            results = fenced(results)
        self.known |= zip(node.outvars, results, strict=True)

    def write(self, node: Node, slabs: Slabs, common: Collection[Var]) -> Slabs:
        """A result that is `common` to all items is written for each."""
        (result,) = node.invars
        rows = self.read(result)
        if is_shared(result, common):
            rows = self.block.repeated(rows)
        return self.records.write_rows(slabs, node.eqn.params["position"], self.block, rows)
