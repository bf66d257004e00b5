"""Emit the loops of one stage, for one pack."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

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
from raggedshard._lower.emitters.cpu.geometry import Geometry
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.nodes import (
    ITEMS,
    Block,
    Int32,
    Node,
    Pack,
    axis_of,
    domain_of,
    emit_node,
    known_domain,
    row_shape,
)
from raggedshard._lower.packed.records import Outcome, RecordsOfItems, leaf_of_item
from raggedshard._lower.packed.rows import BlockValues
from raggedshard._lower.packed.rules.reductions import with_terms
from raggedshard._lower.packed.stages import Stage
from raggedshard._lower.padded.extent import fenced
from raggedshard._lower.padded.lanes import in_step
from raggedshard._trace.walk import dtype_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackArrays:
    """A `Pack` as a pytree. Its lists are in the order of the geometry's domains."""

    slots: jax.Array
    span_ends: list[jax.Array]  # For each span, how many of the pack's items are in it or before it.
    ends: list[jax.Array]
    starts: list[jax.Array]  # For the ragged domains.
    owners: list[jax.Array]  # For those of them that are not aligned.
    sizes: list[jax.Array]  # For each of the trace's `sides`.
    records: RecordsOfItems

    def pack(self, staged: LoopedTrace, geometry: Geometry) -> Pack:
        return Pack(
            self.slots,
            ends=dict(zip(geometry.block, self.ends)),
            starts=dict(zip(geometry.ragged, self.starts)),
            owners=dict(zip((domain for domain in geometry.ragged if domain not in geometry.aligned), self.owners)),
            sizes=dict(zip(staged.sides, self.sizes)),
            longest=geometry.longest,
            on_cpu=True,
        )


class Layer(NamedTuple):
    """A buffer that is one step's part of a stack. It is read and written there, so that it is never copied."""

    stack: jax.Array
    step: jax.Array

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


Rows: TypeAlias = jax.Array | Layer
Buffered = TypeVar("Buffered", jax.Array, Layer)


def rows_in(buffer: Rows) -> jax.Array:
    """Inside a stage's loop, the compiler fuses this slice with what reads it."""
    if isinstance(buffer, Layer):
        return lax.dynamic_index_in_dim(buffer.stack, buffer.step, keepdims=False, allow_negative_indices=False)
    return buffer


def _flat(x: jax.Array) -> jax.Array:
    x = stored_data(x)
    return lax.reshape(x, (len(x), math.prod(x.shape[1:])))


def _to_stored(x: jax.Array, buffer: Rows) -> jax.Array:
    return lax.convert_element_type(_flat(x), buffer.dtype)


def _from_stored(rows: jax.Array, var: Var, convert: bool = True) -> jax.Array:
    dtype = dtype_of(var)
    shape = (len(rows), *row_shape(var))
    if is_key(dtype):
        return compat.wrap_keys(lax.reshape(rows, (*shape, *compat.key_shape(dtype))), dtype)
    return lax.reshape(lax.convert_element_type(rows, dtype) if convert else rows, shape)


def _put(buffer: Buffered, rows: jax.Array, first: Int32) -> Buffered:
    if isinstance(buffer, Layer):
        start = buffer.step, first, np.int32(0)
        return buffer._replace(
            stack=lax.dynamic_update_slice(buffer.stack, rows[None], start, allow_negative_indices=False)
        )
    return lax.dynamic_update_slice_in_dim(buffer, rows, first, 0, allow_negative_indices=False)


def run_stage(
    stage: Stage,
    staged: LoopedTrace,
    geometry: Geometry,
    backend: Backend,
    arrays: PackArrays,
    shared: list[jax.Array],
    loaded: list[Rows | None],
    state: Outcome,
) -> Outcome:
    """A buffer that the stage takes over is in the `state`, and is `None` among the `loaded`."""
    pack = arrays.pack(staged, geometry)
    known = dict(zip(stage.shared, shared))
    buffers = {var: buffer for var, buffer in zip(stage.loads, loaded) if buffer is not None}
    loops = _Loops(stage, staged, geometry, backend, pack, arrays.records, known, buffers, stage.nodes)
    return loops.items(arrays.span_ends, state) if stage.domain is None else loops.rows(stage.domain, state)


@dataclasses.dataclass(eq=False)
class _Loops:
    stage: Stage
    staged: LoopedTrace
    geometry: Geometry
    backend: Backend
    pack: Pack
    records: RecordsOfItems
    shared: dict[Var, jax.Array]
    loaded: dict[Var, Rows]
    nodes: list[Node]  # Those of the stage that run in its loop.

    def rows(self, domain: Size, state: Outcome) -> Outcome:
        identities = {var: node.identity for node in self.stage.nodes for var in node.outvars}
        starting = zip(state.stored, (identities[var] for var in self.stage.stores))
        state = state._replace(stored=[x if value is None else lax.full_like(x, value) for x, value in starting])
        if domain != ITEMS and self.staged.on_pixels:
            self._hoist()
        if domain in self.geometry.aligned:
            return self._item_by_item(domain, state)
        first = np.int32(self.geometry.first(domain))
        for size, trips in self.geometry.trips(domain, self.pack.ends[domain] - first, self.stage.has_products):

            def body(number: jax.Array, state: Outcome, size: int = size, first: Int32 = first) -> Outcome:
                return self._block(LoopBlock(self.pack, domain, first + number * np.int32(size), size), state)

            state = lax.fori_loop(np.int32(0), trips, body, state)
            first = jnp.asarray(first + trips * np.int32(size))
        return state

    def _item_by_item(self, domain: Size, state: Outcome) -> Outcome:
        """Each item starts a block. What its last one writes past its rows is overwritten by the next item."""
        size = np.int32(self.geometry.block[domain])

        def body(carry: tuple[Int32, Int32, Outcome]) -> tuple[Int32, Int32, Outcome]:
            item, first, state = carry
            block = LoopBlock(self.pack, domain, first, int(size), item)
            return jnp.add(item, first + size >= block.end), lax.min(first + size, block.end), self._block(block, state)

        start = np.int32(0), np.int32(self.geometry.first(domain)), state
        return lax.while_loop(lambda carry: carry[0] < self.pack.ends[ITEMS], body, start)[2]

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
                    self.loaded[var] = fenced(_flat(values.known[var]))
        self.nodes = [node for node in self.nodes if node not in early]

    def _values(self, block: Block) -> BlockValues:
        def load_rows(var: Var) -> jax.Array:
            take = block.of_item if domain_of(var) == ITEMS else block.cut
            return _from_stored(take(rows_in(self.loaded[var])), var)

        def load_whole(node: Node) -> jax.Array:
            return _from_stored(rows_in(self.loaded[node.buffered]), node.buffered, convert=not node.rows_only)

        return BlockValues(block, self.records, dict(self.shared), load_rows, load_whole)

    def _block(self, block: Block, state: Outcome) -> Outcome:
        values = self._values(block)
        stored = dict(zip(self.stage.stores, state.stored))
        slabs = state.slabs
        added = []
        for node in self.nodes:
            if node.role == "segment":
                out = node.outvars[0]
                operands = map(values.read, node.invars[node.takes_over :])
                (whole,) = emit_node(node, block, _from_stored(stored[out], out, convert=False), *operands)
                stored[out] = lax.reshape(whole, stored[out].shape)
            elif node.role == "sum":
                added += emit_node(node, block, state.totals[len(added)], *map(values.read, node.invars))
            elif node.role == "write":
                slabs = values.write(node, slabs, self.staged.common)
            else:
                values.compute(node)
        for var in self.stage.stores:
            if var in values.known:
                stored[var] = _put(stored[var], _to_stored(values.known[var], stored[var]), block.first)
        return Outcome(list(stored.values()), added, slabs)

    def items(self, ends: Sequence[jax.Array], state: Outcome) -> Outcome:
        """Items that run alone do so in the order of their rows, so the next overwrites the padding that one writes."""
        pace = self.staged.paces[self.stage]
        for span, first, end in zip(self.geometry.spans, [np.int32(0), *ends], ends):
            tile = span.tile_at(pace)
            order = self._longest_first(first, end, tile) if pace.steps_together and tile > 1 else None
            run = functools.partial(self._tile, span.bucket, tile, first, end, order)
            state = lax.fori_loop(np.int32(0), lax.div(end - first + np.int32(tile - 1), np.int32(tile)), run, state)
        return state

    def _longest_first(self, first: Int32, end: jax.Array, tile: int) -> jax.Array:
        """So that the items of a tile take alike many steps. Those of other spans follow, and a tile of filler."""
        places = lax.iota(np.int32, self.geometry.room[ITEMS])
        lengths = self.pack.slots[: len(places), 1:].max(axis=1, initial=0)
        return jnp.pad(lax.sort((jnp.where((first <= places) & (places < end), -lengths, 1), places))[1], (0, tile))

    def _tile(
        self,
        bucket: Shape,
        tile: int,
        first: Int32,
        end: jax.Array,
        order: jax.Array | None,
        step: jax.Array,
        state: Outcome,
    ) -> Outcome:
        one = functools.partial(self._item, bucket)
        done = step * np.int32(tile)
        item = jnp.asarray(first + done)
        if tile == 1:
            return self._keep(item[None], None, [x[None] for x in one(item)], state)
        items = item + lax.iota(np.int32, tile)
        real = items < end
        if order is None:
            return self._keep(items, real, jax.vmap(one)(items), state)
        items = lax.dynamic_slice_in_dim(order, done, tile, allow_negative_indices=False)
        return self._keep(items, real, in_step(one, real, self.backend)(items), state)

    def _item(self, bucket: Shape, item: jax.Array) -> list[jax.Array]:
        def at(array: jax.Array, first: jax.Array, count: int = 1) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False)

        slot = fenced(at(self.pack.slots, item))[0]
        args = list(self.shared.values())
        for var, buffer in zip(self.loaded, map(rows_in, self.loaded.values())):
            axis = axis_of(var)
            if axis is None:
                args.append(_from_stored(fenced(at(buffer, item)), var)[0])
            else:
                first = at(self.pack.starts[known_domain(var)], item)[0]
                rows = at(buffer, first, sizes.padded(known_domain(var), bucket))
                args.append(jnp.moveaxis(_from_stored(rows, var), 0, axis))
        args += [leaf_of_item(node, item, slot, bucket, self.records) for node in self.stage.with_roles("leaf")]
        lengths = [slot[1 + i] for i in range(len(bucket))]
        pace = self.staged.paces[self.stage]
        return self.staged.padded.run_part(self.stage.of_one_item, pace, args, bucket, lengths, self.backend)

    def _keep(self, items: jax.Array, real: jax.Array | None, results: list[jax.Array], state: Outcome) -> Outcome:
        """Store, add up and write the results of a tile's `items`. With several, only some may be `real`."""
        remaining = iter(results)
        stored = [self._store(items, real, *one) for one in zip(self.stage.stores, state.stored, remaining)]
        added = []
        for node, total in zip(self.stage.with_roles("sum"), state.totals):
            added.append(with_terms(total, real, *(next(remaining) for _ in node.invars)))
        slabs = state.slabs
        for node, result in zip(self.stage.with_roles("write"), remaining):
            slabs = self.records.write_items(slabs, node.eqn.params["position"], items, real, result)
        return Outcome(stored, added, slabs)

    def _store(self, items: jax.Array, real: jax.Array | None, var: Var, buffer: jax.Array, x: jax.Array) -> jax.Array:
        domain = known_domain(var)
        axis = axis_of(var)
        x = x[:, None] if axis is None else jnp.moveaxis(x, 1 + axis, 1)
        rows = _to_stored(lax.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), buffer)
        firsts = items if domain == ITEMS else self.pack.starts[domain].at[items].get(mode="clip")
        if real is None:
            return _put(buffer, rows, firsts[0])
        lengths = sizes.evaluate(domain, self.pack.slots.at[items].get(mode="clip")[:, 1:].T, jnp)
        position = lax.iota(np.int32, x.shape[1])
        kept = real[:, None] & (position < jnp.reshape(lengths, (-1, 1)))
        index = jnp.where(kept, firsts[:, None] + position, len(buffer)).ravel()
        numbers = lax.ScatterDimensionNumbers(
            (1, 2), (), (0,)
        )  # In any other form, the compiler copies the rows first.
        return lax.scatter(buffer, index[:, None], rows[:, None], numbers, mode="drop")
