"""Emit the loops of one stage, for one pack."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._base import compat, sizes
from raggedshard._base.backend import Backend
from raggedshard._base.leaves import is_key, stored_data
from raggedshard._base.sizes import Shape, Size
from raggedshard._packed.flatten import unless_unused, variables
from raggedshard._packed.geometry import Geometry, Span
from raggedshard._packed.images.primitives import pixels_p
from raggedshard._packed.nodes import ITEMS, Block, Node, Pack, axis_of, domain_of, row_shape
from raggedshard._packed.staged import StagedTrace
from raggedshard._packed.stages import Stage
from raggedshard._padded.extent import fenced, select
from raggedshard._padded.registry import rebind
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.walk import FlatTrace, shape_of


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
    records: Any  # Reads and writes the items' leaves.


def stage_key(stage: Stage) -> Hashable:
    """Equal for stages that do the same to other weights and buffers, as a model's layers do."""
    gates = [node.gate for node in stage.nodes if node.gate is not None]
    jaxpr = FlatTrace(
        [], [*stage.shared, *stage.loads], [node.eqn for node in stage.nodes], [*stage.stores, *gates], []
    )
    return (
        stage.domain,
        len(stage.shared),
        tuple((n.role, n.pinned, n.gate is None) for n in stage.nodes),
        fingerprint(jaxpr),
    )


def _emit(node: Node, block: Block, *operands: Any) -> Any:
    with compat.annotated(node.eqn):
        return cast(Callable[..., Any], node.emit)(block, *operands)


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
    staged: StagedTrace,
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
    pack = Pack(arrays.slots, *by_domain, sizes=sides, longest=geometry.longest, on_cpu=backend.cpu_rewrites)
    given = dict(zip(stage.shared, shared)), dict(zip(stage.loads, loaded))
    loops = _Loops(stage, staged, geometry, backend, pack, arrays.records, *given, stage.nodes)
    return loops.items(arrays.ends, state) if stage.domain is None else loops.rows(stage.domain, state)


@dataclasses.dataclass(eq=False)
class _Loops:
    stage: Stage
    staged: StagedTrace
    geometry: Geometry
    backend: Backend
    pack: Pack
    records: Any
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
                return self._block(Block(self.pack, domain, first + number * np.int32(size), size), *state)

            state, first = lax.fori_loop(np.int32(0), trips, body, state), first + trips * np.int32(size)
        return state

    def _item_by_item(self, domain: Size, state: Any) -> Any:
        """Each item starts a block. What its last one writes past its rows is overwritten by the next item."""
        size = np.int32(self.geometry.block[domain])

        def body(carry: Any) -> Any:
            (item, first), state = carry
            block = Block(self.pack, domain, first, int(size), item)
            return [item + (first + size >= block.end), lax.min(first + size, block.end)], self._block(block, *state)

        start = [np.int32(0), np.int32(self.geometry.first(domain))]
        return lax.while_loop(lambda carry: carry[0][0] < self.pack.rows[ITEMS], body, (start, state))[1]

    def _hoist(self) -> None:
        """Compute what follows from the item alone before the loop, once for each item and not for each of its rows."""
        block, values = Block(self.pack, ITEMS, np.int32(0), self.geometry.room[ITEMS]), dict(self.shared)
        early = [n for n in self.nodes if n.role in ("row", "leaf", "shared") and domain_of(n.outvars[0]) == ITEMS]
        for node in early:
            self._compute(block, node, values)
            for var in node.outvars:
                if node.role == "shared":
                    self.shared[var] = values[var]
                else:
                    self.loaded[var] = fenced(_to_rows(values[var]))
        self.nodes = [node for node in self.nodes if node not in early]

    def _block(self, block: Block, buffers: list[Any], totals: list[Any], slabs: Any) -> Any:
        values, stored, sums, added = dict(self.shared), dict(zip(self.stage.stores, buffers)), iter(totals), []
        read = functools.partial(self._read, block, values)
        for node in self.nodes:
            out = node.outvars[0] if node.outvars else None
            if node.role == "segment":
                operands = map(read, node.invars[node.takes_over :])
                whole = _emit(node, block, _from_stored(stored[out], out, convert=False), *operands)
                stored[out] = lax.reshape(whole, stored[out].shape)
            elif node.role == "sum":
                added.append(_emit(node, block, next(sums), *map(read, node.invars)))
            elif node.role == "write":
                (x,), position = node.invars, node.eqn.params["position"]
                rows = read(x) if variables([x]) and x not in self.staged.common else block.repeated(read(x))
                slabs = self.records.write_rows(slabs, position, block, rows)
            else:
                self._compute(block, node, values)
        for var in self.stage.stores:
            if var in values:
                stored[var] = _put(stored[var], _to_stored(values[var], stored[var]), block.first)
        return list(stored.values()), added, slabs

    def _read(self, block: Block, values: dict[Any, Any], atom: Any) -> Any:
        if not variables([atom]):
            return np.asarray(atom.val, atom.aval.dtype)
        if atom not in values:
            take = block.of_item if domain_of(atom) == ITEMS else block.cut
            values[atom] = _from_stored(take(self.loaded[atom]), atom)
        return values[atom]

    def _compute(self, block: Block, node: Node, values: dict[Any, Any]) -> None:
        operands = [self._read(block, values, atom) for atom in node.invars[node.table :]]
        if node.role == "leaf" or node.eqn.primitive is pixels_p:
            results = self._leaf(block, node)
        elif node.role == "shared":
            results = rebind(node.eqn, operands)
        else:
            table = [_from_stored(self.loaded[x], x, convert=not node.rows_only) for x in node.invars[: node.table]]
            results = _emit(node, block, *table, *operands)
            results = fenced(results) if node.pinned else results
        values |= zip(node.outvars, results if isinstance(results, (list, tuple)) else [results], strict=True)

    def _leaf(self, block: Block, node: Node) -> Any:
        """The first two inputs are the item's position in the call, and its lengths."""
        position = node.eqn.params["position"]
        if position >= 2:
            return self.records.read_rows(position - 2, block)
        slots = block.of_item(self.pack.slots)
        return slots[:, 0] if position == 0 else slots[:, 1 : 1 + shape_of(node.outvars[0])[0]]

    def items(self, ends: Any, state: Any) -> Any:
        """Items run in the order of their rows, so the padding that one writes is overwritten by the next."""
        stage, first = self.stage, np.int32(0)
        leaves = [node for node in stage.nodes if node.role == "leaf"]
        sinks = [node for role in ("sum", "write") for node in stage.nodes if node.role == role]
        jaxpr = FlatTrace(
            [],
            [*stage.shared, *stage.loads, *(node.outvars[0] for node in leaves)],
            [node.eqn for node in stage.nodes if node.role not in ("leaf", "sum", "write")],
            [*stage.stores, *(var for node in sinks for var in node.invars)],
            [],
        )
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
        for node in leaves:
            position = node.eqn.params["position"]
            own = [slot[0], slot[1 : 1 + len(bucket)]]
            args.append(own[position] if position < 2 else self.records.read_item(position - 2, item, bucket))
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
