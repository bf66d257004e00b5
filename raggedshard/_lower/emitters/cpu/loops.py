"""Emit the loops of one stage, for one pack."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_key, stored_data
from raggedshard._core.sizes import Shape, Size
from raggedshard._jax import compat
from raggedshard._lower.emitters.cpu.blocks import LoopBlock
from raggedshard._lower.emitters.cpu.geometry import Geometry, Span
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.flatten import unless_unused
from raggedshard._lower.packed.nodes import ITEMS, Block, Node, Pack, axis_of, domain_of, emit_node, row_shape
from raggedshard._lower.packed.records import RecordsOfItems, leaf_of_item
from raggedshard._lower.packed.rows import BlockValues
from raggedshard._lower.packed.stages import Stage
from raggedshard._lower.padded.extent import fenced, select
from raggedshard._trace.walk import FlatTrace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackArrays:
    """A `Pack` as a pytree, with lists in the order of the geometry's domains."""

    slots: Any
    ends: list[Any]  # For each span, how many of the pack's items are in it or before it.
    counts: list[Any]
    firsts: list[Any]
    owners: list[Any]
    sizes: Any  # A column for each of the trace's `sides`.
    records: RecordsOfItems


def _to_rows(x: Any) -> Any:
    x = stored_data(x)
    return lax.reshape(x, (len(x), math.prod(x.shape[1:])))


def _to_stored(x: Any, buffer: Any) -> Any:
    return lax.convert_element_type(_to_rows(x), buffer.dtype)


def _from_stored(rows: Any, var: Any, convert: bool = True) -> Any:
    dtype, shape = var.aval.dtype, (len(rows), *row_shape(var))
    if is_key(dtype):
        return compat.wrap_keys(lax.reshape(rows, (*shape, *compat.key_shape(dtype))), dtype)
    return lax.reshape(lax.convert_element_type(rows, dtype) if convert else rows, shape)


def _put(buffer: Any, rows: Any, first: Any) -> Any:
    return lax.dynamic_update_slice_in_dim(buffer, rows, first, 0, allow_negative_indices=False)


def run_stage(
    stage: Stage,
    staged: LoopedTrace,
    geometry: Geometry,
    backend: Backend,
    arrays: PackArrays,
    shared: list[Any],
    loaded: list[Any],
    state: Any,
) -> Any:
    """The `state`, which is returned, is the buffers that it stores, the totals that it adds to, and the slabs."""
    by_domain = (dict(zip(geometry.block, x)) for x in (arrays.counts, arrays.firsts, arrays.owners))
    sides = dict(zip(staged.sides, arrays.sizes))
    pack = Pack(arrays.slots, *by_domain, sizes=sides, longest=geometry.longest, on_cpu=True)
    given = dict(zip(stage.shared, shared)), dict(zip(stage.loads, loaded))
    loops = _Loops(stage, staged, geometry, backend, pack, arrays.records, *given, stage.nodes)
    return loops.items(arrays.ends, state) if stage.domain is None else loops.rows(stage.domain, state)


@dataclasses.dataclass(eq=False)
class _Loops:
    stage: Stage
    staged: LoopedTrace
    geometry: Geometry
    backend: Backend
    pack: Pack
    records: RecordsOfItems
    shared: dict[Any, Any]
    loaded: dict[Any, Any]
    nodes: list[Node]  # Those of the stage that run in its loop.

    def rows(self, domain: Size, state: Any) -> Any:
        makers, first = (
            {var: node for node in self.stage.nodes for var in node.outvars},
            np.int32(self.geometry.first(domain)),
        )
        starting = [makers[var].identity for var in self.stage.stores]
        state = [x if value is None else lax.full_like(x, value) for x, value in zip(state[0], starting)], *state[1:]
        if domain != ITEMS and self.staged.on_pixels:
            self._hoist()
        if domain in self.geometry.aligned:
            return self._item_by_item(domain, state)
        for size, trips in self.geometry.trips(domain, self.pack.rows[domain] - first, self.stage.has_products):

            def body(number: Any, state: Any, size: int = size, first: Any = first) -> Any:
                return self._block(LoopBlock(self.pack, domain, first + number * np.int32(size), size), *state)

            state, first = lax.fori_loop(np.int32(0), trips, body, state), first + trips * np.int32(size)
        return state

    def _item_by_item(self, domain: Size, state: Any) -> Any:
        """Each item starts a block. What its last one writes past its rows is overwritten by the next item."""
        size = np.int32(self.geometry.block[domain])

        def body(carry: Any) -> Any:
            (item, first), state = carry
            block = LoopBlock(self.pack, domain, first, int(size), item)
            return [item + (first + size >= block.end), lax.min(first + size, block.end)], self._block(block, *state)

        start = [np.int32(0), np.int32(self.geometry.first(domain))]
        return lax.while_loop(lambda carry: carry[0][0] < self.pack.rows[ITEMS], body, (start, state))[1]

    def _hoist(self) -> None:
        """Compute what follows from the item alone before the loop, once for each item and not for each of its rows."""
        values = self._values(LoopBlock(self.pack, ITEMS, np.int32(0), self.geometry.room[ITEMS]))
        early = [n for n in self.nodes if n.role in ("row", "leaf", "shared") and domain_of(n.outvars[0]) == ITEMS]
        for node in early:
            values.compute(node)
            for var in node.outvars:
                if node.role == "shared":
                    self.shared[var] = values.known[var]
                else:
                    self.loaded[var] = fenced(_to_rows(values.known[var]))
        self.nodes = [node for node in self.nodes if node not in early]

    def _values(self, block: Block) -> BlockValues:
        def load_rows(var: Var) -> jax.Array:
            take = block.of_item if domain_of(var) == ITEMS else block.cut
            return _from_stored(take(self.loaded[var]), var)

        def load_whole(node: Node) -> jax.Array:
            return _from_stored(self.loaded[node.invars[0]], node.invars[0], convert=not node.rows_only)

        return BlockValues(block, self.records, dict(self.shared), load_rows, load_whole)

    def _block(self, block: Block, buffers: list[Any], totals: list[Any], slabs: Any) -> Any:
        values, stored, sums, added = self._values(block), dict(zip(self.stage.stores, buffers)), iter(totals), []
        for node in self.nodes:
            if node.role == "segment":
                out = node.outvars[0]
                operands = map(values.read, node.invars[node.takes_over :])
                whole = emit_node(node, block, _from_stored(stored[out], out, convert=False), *operands)
                stored[out] = lax.reshape(whole, stored[out].shape)
            elif node.role == "sum":
                added.append(emit_node(node, block, next(sums), *map(values.read, node.invars)))
            elif node.role == "write":
                slabs = values.write(node, slabs, self.staged.common)
            else:
                values.compute(node)
        for var in self.stage.stores:
            if var in values.known:
                stored[var] = _put(stored[var], _to_stored(values.known[var], stored[var]), block.first)
        return list(stored.values()), added, slabs

    def items(self, ends: Any, state: Any) -> Any:
        """Items run in the order of their rows, so the padding that one writes is overwritten by the next."""
        jaxpr, first = self.stage.of_one_item, np.int32(0)
        leaves, sinks = self.stage.with_roles("leaf"), self.stage.with_roles("sum", "write")
        for span, end in zip(self.geometry.spans, ends):

            def body(step: Any, state: Any, span: Span = span, first: Any = first, end: Any = end) -> Any:
                def one(item: Any) -> list[Any]:
                    return self._item(jaxpr, leaves, span.bucket, item)

                item = first + step * np.int32(span.tile)
                if span.tile == 1:
                    return self._keep(sinks, item[None], None, [x[None] for x in one(item)], *state)
                items = item + lax.iota(np.int32, span.tile)
                return self._keep(sinks, items, items < end, jax.vmap(one)(items), *state)

            trips = lax.div(end - first + np.int32(span.tile - 1), np.int32(span.tile))
            state, first = lax.fori_loop(np.int32(0), trips, body, state), end
        return state

    def _item(self, jaxpr: FlatTrace, leaves: Sequence[Node], bucket: Shape, item: Any) -> list[Any]:
        def at(array: Any, first: Any, count: int = 1) -> Any:
            return lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False)

        slot = fenced(at(self.pack.slots, item))[0]
        args = list(self.shared.values())
        for var, buffer in self.loaded.items():
            if (axis := axis_of(var)) is None:
                args.append(_from_stored(fenced(at(buffer, item)), var)[0])
            else:
                first = at(self.pack.starts[domain_of(var) or 0], item)[0]
                rows = at(buffer, first, sizes.padded(domain_of(var) or 0, bucket))
                args.append(jnp.moveaxis(_from_stored(rows, var), 0, axis))
        args += [leaf_of_item(node, item, slot, bucket, self.records) for node in leaves]
        lengths = [slot[1 + i] for i in range(len(bucket))]
        return self.staged.padded.run_part(jaxpr, args, bucket, lengths, self.backend)

    def _keep(
        self, sinks: Sequence[Node], items: Any, real: Any, results: list[Any], buffers: Any, totals: Any, slabs: Any
    ) -> Any:
        """Store, add up and write the results of a tile's `items`. With several, only some may be `real`."""
        found, stored, added = iter(results), [], []
        for var, buffer, x in zip(self.stage.stores, buffers, found):
            domain, axis = domain_of(var) or 0, axis_of(var)
            x = x[:, None] if axis is None else jnp.moveaxis(x, 1 + axis, 1)
            rows = _to_stored(lax.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), buffer)
            firsts = items if domain == ITEMS else self.pack.starts[domain].at[items].get(mode="clip")
            if real is None:
                stored.append(_put(buffer, rows, firsts[0]))
                continue
            lengths = sizes.evaluate(domain, self.pack.slots.at[items].get(mode="clip")[:, 1:].T, jnp)
            position = lax.iota(np.int32, x.shape[1])
            kept = real[:, None] & (position < jnp.reshape(lengths, (-1, 1)))
            index = jnp.where(kept, firsts[:, None] + position, len(buffer)).ravel()
            stored.append(buffer.at[index].set(rows, mode="drop", wrap_negative_indices=False))
        for node in sinks:
            x, *used = (next(found) for _ in node.invars)
            if node.role == "write":
                slabs = self.records.write_items(slabs, node.eqn.params["position"], items, real, x)
                continue
            x = unless_unused(x, lax.broadcast_in_dim(used[0], x.shape, [0])) if used else x
            x = x if real is None else select(lax.broadcast_in_dim(real, x.shape, [0]), x, 0)
            added.append(totals[len(added)] + lax.reduce_sum(x.astype(totals[len(added)].dtype), [0]))
        return stored, added, slabs
