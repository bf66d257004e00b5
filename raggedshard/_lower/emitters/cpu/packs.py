"""The loop over packs of whole items, which bounds a staged program's memory. Their bounds are found on the device."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.leaves import widened
from raggedshard._lower import memory
from raggedshard._lower.emitters.cpu.geometry import Geometry
from raggedshard._lower.emitters.cpu.loops import PackArrays, run_stage
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.nodes import ITEMS
from raggedshard._lower.padded.extent import fenced
from raggedshard._trace.walk import shape_of


def run_packs(
    staged: LoopedTrace,
    geometry: Geometry,
    backend: Backend,
    *,
    common: tuple[Sequence[Any], Sequence[Any]],
    slots: Any,
    first: Any,
    counts: Any,
    advance: Callable[..., Any],
    state: tuple[Any, Any, Any],
) -> tuple[list[Any], tuple[Any, Any, Any]]:
    """Run a device's items from slot `first` on, of which each cell has `counts`. Returns the totals and the state.

    `common` has the trace's constants and shared arguments. The `state` is what reads and writes the items' records,
    the result slabs, and what a progress bar was told, which each pack lets `advance`.
    """
    shared = staged.shared_values(*common)
    equal: dict[Hashable, Any] = {}  # Equal stages are traced and lowered once.
    loops = [
        equal.setdefault(stage.key, jax.jit(functools.partial(run_stage, stage, staged, geometry, backend)))
        for stage in staged.stages
    ]
    ends = list(itertools.accumulate(counts, initial=first))[1:]
    slots = jnp.pad(slots, [(0, geometry.room[ITEMS] + 1), (0, 0)])
    order = [node.outvars[0] for node in staged.totals.sums]

    def one_pack(carry: Any) -> Any:
        first, arrays, totals, (records, slabs, told) = carry
        pack, count = _next_pack(staged, geometry, slots, first, ends, records)
        arrays, totals = dict(enumerate(arrays)), dict(zip(order, totals))

        def buffer(var: Any) -> Any:
            number, form = staged.held[var]
            return arrays[number].reshape(-1, form.width)

        for stage, loop in zip(staged.stages, loops):
            # A stage is given only what it touches, so that the compiler can tell that the rest stays in place.
            stores = [staged.held[var][0] for var in stage.stores]
            sums = [node.outvars[0] for node in stage.nodes if node.role == "sum"]
            writes = any(node.role == "write" for node in stage.nodes)
            loaded = [None if staged.held[var][0] in stores else buffer(var) for var in stage.loads]
            own = list(map(buffer, stage.stores)), [totals[var] for var in sums], slabs if writes else None
            stored, summed, written = loop(pack, [shared[var] for var in stage.shared], loaded, own)
            arrays |= {number: x.reshape(arrays[number].shape) for number, x in zip(stores, stored)}
            totals |= zip(sums, summed)
            slabs = written if writes else slabs
        state = pack.records.after(count), slabs, advance(told, first)
        return first + count, list(arrays.values()), list(totals.values()), state

    arrays = memory.unwritten([(geometry.shape(buffers), buffers[0].dtype) for buffers in staged.arrays], backend)
    totals = [jnp.zeros(shape_of(var), widened(var.aval.dtype)) for var in order]
    carry = jnp.asarray(first, np.int32), arrays, totals, state
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        _, _, totals, state = lax.while_loop(lambda carry: carry[0] < ends[-1], one_pack, carry)
        return staged.totals.finish(dict(zip(order, totals)), shared, ends[-1] - first), state


def _running_sum(x: Any, rows: Any) -> Any:
    """Of at least the first `rows`. A CPU compiles this loop to one kernel, and `cumsum` to about eight."""

    def step(row: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        total = state[0] + lax.dynamic_slice_in_dim(x, row, 1, allow_negative_indices=False)
        return total, lax.dynamic_update_slice_in_dim(state[1], total, row, 0, allow_negative_indices=False)

    return lax.fori_loop(np.int32(0), rows, step, (jnp.zeros_like(x[:1]), x))[1]


def _owners(opening: Any, room: int, rows: Any, distinct: bool) -> Any:
    """For at least the first `rows`, how many items open at or before each.

    If no two open at one row, a bit marks each. A CPU counts bits many rows at a time, and sums only row by row.
    """

    def added(length: int, index: Any, amounts: Any) -> Any:
        return jnp.zeros(length, amounts.dtype).at[index].add(amounts, mode="drop", wrap_negative_indices=False)

    def ones_in(bits: Any) -> Any:
        return lax.population_count(bits).astype(np.int32)

    if not distinct:
        return _running_sum(added(room, opening, np.int32(1)), rows)
    words = added(-(-room // 32), opening >> 5, np.uint32(1) << (opening & 31).astype(np.uint32))
    before = _running_sum(ones_in(words), (rows + 31) >> 5) - ones_in(words)
    return fenced(before[:, None] + ones_in(words[:, None] << (31 - lax.iota(np.uint32, 32)))).ravel()[:room]


def _next_pack(
    staged: LoopedTrace, geometry: Geometry, slots: Any, first: Any, ends: Any, records: Any
) -> tuple[PackArrays, Any]:
    """As many items from slot `first` on as fit, and their number. Each cell's slots stop at its entry of `ends`."""
    places = lax.iota(np.int32, geometry.room[ITEMS] + 1)  # One more, which tells where the next pack's records start.
    slots = fenced(lax.dynamic_slice_in_dim(slots, first, len(places), allow_negative_indices=False))
    cell = sum((first + places >= end for end in ends[:-1]), jnp.zeros_like(places))
    domains = [domain for domain in geometry.block if domain != ITEMS]
    values = sizes.evaluator(list(slots[:, 1:].T), jnp)
    lengths = {domain: jnp.maximum(values(domain), 0) for domain in domains}
    amounts = records.lengths(cell, slots) | {("size", domain): length for domain, length in lengths.items()}
    columns = jnp.stack([*amounts.values()] or [places], axis=1)
    sums = _running_sum(columns, jnp.minimum(ends[-1] - first + 1, len(places))) - columns
    before = dict(zip(amounts, sums.T))
    sides = list(fenced(jnp.stack(list(map(values, staged.sides))))) if staged.sides else []
    starts = {domain: before["size", domain] for domain in domains}
    reach = {domain: jnp.asarray(geometry.reach(domain), np.int32)[cell] for domain in domains}
    stops = ~geometry.fits(starts, lengths, reach) | (first + places >= ends[-1]) | (places == len(places) - 1)
    count = lax.reduce_min(jnp.where(stops & (places > 0), places, np.int32(len(places))), [0])
    starts = {domain: start + geometry.margin for domain, start in starts.items()}
    rows, owners = {ITEMS: count}, {}
    for domain in domains:
        rows[domain] = lax.dynamic_index_in_dim(starts[domain], count, keepdims=False, allow_negative_indices=False)
        if domain in geometry.aligned:
            continue
        opening = jnp.where((places > 0) & (places < count), starts[domain], geometry.rows(domain))
        never_empty = all(sizes.bounds(domain, span.bucket)[0] > 0 for span in geometry.spans)
        owners[domain] = _owners(opening, geometry.rows(domain), rows[domain], never_empty)
    lasts = np.cumsum([span.cells for span in geometry.spans]) - 1
    counts, firsts, items = ([found.get(domain) for domain in geometry.block] for found in (rows, starts, owners))
    spans = [jnp.clip(ends[last] - first, 0, count) for last in lasts]
    records = records.of_pack(cell, slots, before)
    return PackArrays(
        slots=slots, ends=spans, counts=counts, firsts=firsts, owners=items, sizes=sides, records=records
    ), count
