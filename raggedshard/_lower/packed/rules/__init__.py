"""The rules for packed rows, one module per family. An equation that none accepts runs in an item stage."""

import collections
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from raggedshard._jax.compat import NO_MESH
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.images.primitives import pixels_p, window_p
from raggedshard._lower.packed.nodes import RULES, Block, Node, Pack, domain_of, row_shape
from raggedshard._lower.packed.rules import (
    indexing,  # noqa: F401
    products,  # noqa: F401
    random,  # noqa: F401
    reductions,  # noqa: F401
    rowwise,
    windows,
)
from raggedshard._lower.padded.tiling import resists_vmap
from raggedshard._trace.attention import attention_gradient_p, attention_p
from raggedshard._trace.blame import summary
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.walk import FlatTrace, dtype_of, variables

_ROWS = 3
_PLAIN = {"add", "sub", "mul", "div", "broadcast_in_dim", "transpose", "squeeze"}  # Too common and simple to rehearse.


class Rules:
    """Finds the nodes of one trace. Each form of equation is rehearsed once, so that none fails in a compile."""

    def __init__(self, symbols: int, block: type[Block], strict: bool) -> None:
        self.failures: dict[str, None] = {}  # Of rules that broke. Their equations run in item stages.
        self._symbols = symbols
        self._strict = strict
        self._block = block
        self._works: dict[Hashable, bool] = {}

    def node_for(self, eqn: JaxprEqn, shared: Sequence[bool]) -> Node:
        """How an equation that depends on the item is to run."""
        if self._block.attends and eqn.primitive in (attention_p, attention_gradient_p):
            return Node(eqn, "attention", domain_of(eqn.invars[0]), rows_only=True)
        if eqn.primitive is window_p:
            return windows.window(eqn)
        if eqn.primitive is pixels_p:
            return Node(eqn, "row", domain_of(eqn.outvars[0]), rows_only=True)
        if None in map(domain_of, (*eqn.invars, *eqn.outvars)) or resists_vmap(FlatTrace.of([eqn])):
            return Node(eqn, "item")
        offers = (apply(eqn, shared) for apply in (*RULES.get(eqn.primitive.name, ()), rowwise.per_item))
        node = next(filter(None, offers), None)
        return node if node and self._is_sound(node, shared) else Node(eqn, "item")

    def _is_sound(self, node: Node, shared: Sequence[bool]) -> bool:
        if node.eqn.primitive.name in _PLAIN and not self._strict:
            return True
        key = fingerprint(FlatTrace.of([node.eqn])._replace(invars=variables(node.invars))), *shared
        if key not in self._works:
            self._works[key] = self._rehearse(node, shared)
        return self._works[key]

    def _rehearse(self, node: Node, shared: Sequence[bool]) -> bool:
        def rows(var: Atom) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((_ROWS, *row_shape(var)), dtype_of(var))

        def emit(*args: jax.Array) -> list[jax.Array]:
            columns = collections.defaultdict(lambda: jnp.zeros(_ROWS, np.int32))
            ends = collections.defaultdict(lambda: jnp.zeros((), np.int32))
            slots = jnp.zeros((_ROWS, 1 + self._symbols), np.int32)
            pack = Pack(slots, ends, columns, columns, {}, longest=1, on_cpu=True)
            assert node.emit is not None and node.domain is not None
            return jax.tree.leaves(node.emit(self._block(pack, node.domain, np.int32(0), _ROWS), *args))

        types = [
            jax.ShapeDtypeStruct(row_shape(var), dtype_of(var)) if flag else rows(var)
            for var, flag in zip(node.invars, shared)
        ]
        if node.role == "segment":
            types = [rows(node.outvars[0]), *types[node.takes_over :]]
        try:
            with jax.sharding.use_abstract_mesh(NO_MESH), jax.numpy_rank_promotion("allow"):
                found = [(x.shape, x.dtype) for x in jax.eval_shape(emit, *types)]
            if found != [(x.shape, x.dtype) for x in map(rows, node.outvars)]:
                raise TypeError(f"The rule for '{node.eqn.primitive.name}' gives {found}.")
        except Exception as error:
            if self._strict:
                raise
            self.failures[f"'{node.eqn.primitive.name}' runs padded, as its rule failed ({summary(error)})."] = None
            return False
        return True
