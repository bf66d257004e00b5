"""Emit one stage of a straight line, on all the rows of a pack or on its static tiles."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_inexact, is_key, stored_data, widened
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._lower.deferred import deferred
from raggedshard._lower.emitters.accelerator.geometry import Tile
from raggedshard._lower.emitters.accelerator.pack import WholePack, rows_of
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.packed.attention import cudnn
from raggedshard._lower.packed.nodes import (
    ITEMS,
    Node,
    axis_of,
    domain_of,
    emit_node,
    known_domain,
    row_shape,
    take_rows,
)
from raggedshard._lower.packed.records import Outcome, RecordsOfItems, Slabs, leaf_of_item
from raggedshard._lower.packed.rows import BlockValues
from raggedshard._lower.packed.rules.reductions import with_terms
from raggedshard._lower.packed.stages import Stage
from raggedshard._lower.padded.extent import select
from raggedshard._lower.padded.lanes import in_step
from raggedshard._lower.padded.tiling import Pace
from raggedshard._trace.walk import dtype_of, variables


def run_stage(
    stage: Stage,
    staged: StraightTrace,
    backend: Backend,
    pack: WholePack,
    records: RecordsOfItems,
    shared: list[jax.Array],
    loaded: list[jax.Array],
    totals: list[jax.Array],
    slabs: Slabs,
) -> Outcome:
    """A value that passes between stages has a row for each of its domain's, with its other axes after."""
    emitter = _Emitter(stage, staged, backend, pack, records, shared, dict(zip(stage.loads, loaded)))
    if stage.kind == "row":
        return emitter.on_rows(totals, slabs)
    if stage.kind == "item" or staged.kernels[stage].kernel == "tiles":
        return emitter.on_tiles(totals, slabs)
    return Outcome(emitter.fused(), totals, slabs)


@dataclasses.dataclass(eq=False)
class _Emitter:
    stage: Stage
    staged: StraightTrace
    backend: Backend
    pack: WholePack
    records: RecordsOfItems
    shared: list[jax.Array]
    loaded: dict[Var, jax.Array]

    def on_rows(self, totals: list[jax.Array], slabs: Slabs) -> Outcome:
        assert self.stage.domain is not None
        block = self.pack.block(self.stage.domain)

        def load_rows(var: Var) -> jax.Array:
            return block.of_item(self.loaded[var]) if domain_of(var) == ITEMS else self.loaded[var]

        known = dict(zip(self.stage.shared, self.shared))
        values = BlockValues(block, self.records, known, load_rows, lambda node: self.loaded[node.buffered])
        segments = {}
        added = []
        for node in self.stage.nodes:
            if node.role == "segment":
                operands = map(values.read, node.invars[node.takes_over :])
                (whole,) = emit_node(node, block, self._start_of(node), *operands)
                segments[node.outvars[0]] = whole.astype(dtype_of(node.outvars[0]))
            elif node.role == "sum":
                own = dataclasses.replace(block, is_zeroed=True) if node.zeroed else block
                added += emit_node(node, own, totals[len(added)], *map(values.read, node.invars))
            elif node.role == "write":
                slabs = values.write(node, slabs, self.staged.common)
            else:
                values.compute(node)
        made = values.known | segments
        return Outcome([made[var] for var in self.stage.stores], added, slabs)

    def _start_of(self, segment: Node) -> jax.Array:
        if segment.identity is None:
            return self.loaded[segment.buffered]
        (out,) = segment.outvars
        dtype = widened(dtype_of(out)) if is_inexact(dtype_of(out)) else dtype_of(out)
        return lax.full((self.pack.geometry.rows[known_domain(out)], *row_shape(out)), segment.identity, dtype)

    @jax.numpy_rank_promotion("allow")  # It may be traced when the program is lowered, under the caller's settings.
    def on_tiles(self, totals: list[jax.Array], slabs: Slabs) -> Outcome:
        parts = []
        for tile in self.pack.geometry.tiles:
            results = self._run_tile(tile)
            parts.append(results[: len(self.stage.stores)])
            totals, slabs = self._add_and_write(tile, results[len(self.stage.stores) :], totals, slabs)
        return Outcome(list(map(self._to_rows, self.stage.stores, zip(*parts))), totals, slabs)

    def _run_tile(self, tile: Tile) -> list[jax.Array]:
        items = self.pack.items_of(tile)
        loaded = [self.pack.to_tile(tile, known_domain(var), rows) for var, rows in self.loaded.items()]
        operands = items, take_rows(self.pack.slots, items), loaded
        run = functools.partial(self._run_item, tile.bucket)
        if self.stage in self.staged.alone:
            return _one_by_one(run, operands, jnp.clip(self.pack.count - tile.first, 0, tile.items))
        if self.stage in self.staged.loops:
            return in_step(run, items < self.pack.count, self.backend)(*operands)
        return jax.vmap(run)(*operands)

    def _run_item(self, bucket: Shape, item: jax.Array, slot: jax.Array, loaded: list[jax.Array]) -> list[jax.Array]:
        args = list(self.shared)
        args += [jnp.moveaxis(x, 0, axis) if axis else x for axis, x in zip(map(axis_of, self.loaded), loaded)]
        args += [leaf_of_item(node, item, slot, bucket, self.records) for node in self.stage.with_roles("leaf")]
        lengths = [slot[1 + symbol] for symbol in range(len(bucket))]
        pace = self.staged.paces.get(self.stage, Pace())  # An export runs fused attention in tiles too.
        return self.staged.padded.run_part(self.stage.of_one_item, pace, args, bucket, lengths, self.backend)

    def _to_rows(self, var: Var, parts: tuple[jax.Array, ...]) -> jax.Array:
        axis = axis_of(var)
        data = [jnp.moveaxis(stored_data(part), 1 + axis, 1) if axis else stored_data(part) for part in parts]
        rows = self.pack.from_tiles(known_domain(var), data)
        return compat.wrap_keys(rows, parts[0].dtype) if is_key(parts[0].dtype) else rows

    def _add_and_write(
        self, tile: Tile, results: list[jax.Array], totals: list[jax.Array], slabs: Slabs
    ) -> tuple[list[jax.Array], Slabs]:
        items = self.pack.items_of(tile)
        real = items < self.pack.count
        remaining = iter(results)
        added = []
        for node, total in zip(self.stage.with_roles("sum"), totals, strict=True):
            added.append(with_terms(total, real, *(next(remaining) for _ in node.invars)))
        for node, result in zip(self.stage.with_roles("write"), remaining, strict=True):
            slabs = self.records.write_items(slabs, node.eqn.params["position"], items, real, result)
        return added, slabs

    def fused(self) -> list[jax.Array]:
        """Attention by cuDNN. An export cannot hold the kernel, so it gets tiles. `vmap` runs the kernel in a loop."""
        arrays, structure = jax.tree.flatten((self.pack, list(self.loaded.values())))
        bare = dataclasses.replace(self, pack=None, records=None, loaded={})  # Outlives the trace: holds no tracer.

        def given(*arrays: jax.Array) -> "_Emitter":
            pack, loaded = structure.unflatten(arrays)
            return dataclasses.replace(bare, pack=pack, loaded=dict(zip(bare.stage.loads, loaded)))

        kernel = jax.custom_batching.sequential_vmap(lambda *arrays: given(*arrays)._run_kernel())
        types = jax.make_jaxpr(kernel)(*arrays).out_avals
        return deferred("attention", kernel, types, exported=lambda *x: given(*x).on_tiles([], []).stored)(*arrays)

    @jax.numpy_rank_promotion("allow")
    def _run_kernel(self) -> list[jax.Array]:
        node = self.stage.nodes[-1]
        by_offsets = self.staged.kernels[self.stage].kernel == "offsets"
        results = self._by_offsets(node) if by_offsets else self._by_lengths(node)
        queries, keys = (known_domain(var) for var in node.invars[:2])
        found = {}
        for var, rows in zip(node.outvars, results, strict=True):
            block = self.pack.block(known_domain(var))
            if queries != keys:  # The kernel leaves out an item that has no query or no key.
                meet = (block.size(queries) > 0) & (block.size(keys) > 0)
                rows = select(block.along(meet, rows.shape), rows, 0)
            found[var] = block.only_live(rows) if node.zeroed else rows
        return [found[var] for var in self.stage.stores]

    def _by_offsets(self, node: Node) -> list[jax.Array]:
        starts = [self.pack.starts_in(known_domain(var)) for var in node.invars[:2]]
        operands = [self.loaded[var] for var in variables(node.invars)]
        kind = node.eqn.params["kind"]
        return cudnn.by_offsets(kind, operands, starts, self.pack.geometry.folds, trains=self.staged.trains)

    def _by_lengths(self, node: Node) -> list[jax.Array]:
        parts = []
        for tile in self.pack.geometry.tiles:
            slots = take_rows(self.pack.slots, self.pack.items_of(tile))
            lengths = [rows_of(known_domain(var), slots) for var in node.invars[:2]]
            operands = [self.pack.to_tile(tile, known_domain(var), self.loaded[var]) for var in variables(node.invars)]
            parts.append(cudnn.by_lengths(node.eqn.params["kind"], operands, lengths, trains=self.staged.trains))
        return [self.pack.from_tiles(known_domain(var), list(own)) for var, own in zip(node.outvars, zip(*parts))]


def _one_by_one(
    run: Callable[..., list[jax.Array]], operands: tuple[jax.Array, jax.Array, list[jax.Array]], count: jax.Array
) -> list[jax.Array]:
    """As `vmap`, but only the first `count` run, and each by itself."""

    def result_of(number: jax.Array | np.int32) -> list[jax.Array]:
        return run(*jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, keepdims=False), operands))

    def step(number: jax.Array, stacks: list[jax.Array]) -> list[jax.Array]:
        return [lax.dynamic_update_index_in_dim(x, row, number, 0) for x, row in zip(stacks, traced(number))]

    traced = jax.jit(result_of)
    blank = [jnp.zeros((len(operands[0]), *one.shape), one.dtype) for one in traced.eval_shape(np.int32(0))]
    return lax.fori_loop(np.int32(0), count, step, blank)
