"""`unpack`: from slabs back to items, in input order."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch import device_reader, host_reader
from raggedshard._batch.assemble import join_items, join_runs, read_runs, stack_runs, unequal_results
from raggedshard._batch.batch import Batch, own_placement, placement_of
from raggedshard._batch.folding import unfold
from raggedshard._batch.host import is_traced
from raggedshard._batch.stack import stack_batch
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_key, split, weakened
from raggedshard._core.options import Out, check_choice
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, Placement

T = TypeVar("T")

NO_NUMPY = 'Under jit or grad the results are traced, so out="numpy" is impossible. Leave it out.'
_MANY = 256  # Items, which are sooner put in their places than sorted.


def read_leaves(batch: Batch, placement: Placement, as_jax: bool, copy: bool = False) -> list[list[list[Array]]]:
    """By run of items and by leaf, their arrays."""
    layout = batch._frame.layout
    data_mesh = batch._frame.data_mesh
    if is_traced(batch.slabs):
        if not as_jax:
            raise RaggedError(NO_NUMPY)
        if layout.owned:
            raise RaggedError(
                "With several processes a list holds each one's own results, but traced values are common to all. "
                'Use reduce= or out="stack".'
            )
        runs = device_reader.read(layout, data_mesh, placement, batch.slabs, is_tree=batch._frame.tree is not None)
    elif as_jax and batch._host.resident == "arrays" and not compat.tracing():
        runs = jax.tree.map(compat.uncommitted, device_reader.read(layout, data_mesh, placement, batch.slabs))
    else:
        runs = host_reader.read(layout, placement, batch.slabs, copy)
        if as_jax:
            with compat.eagerly():
                runs = jax.device_put(runs)
    for (_, cell, _), columns in zip(placement.runs, runs):
        for position, leaf in enumerate(layout.cells[cell].signature.leaves):
            if is_key(leaf.dtype):
                columns[position] = [compat.wrap_keys(data, leaf.dtype) for data in columns[position]]
    return runs


def build_items(
    layout: Layout, placement: Placement, runs: Iterable[list[list[Array]]], texts: dict[int, list[str]] | None
) -> list[object]:
    """In the placement's order."""
    built: list[object] = []
    for (_, cell, run), columns in zip(placement.runs, runs):
        structure = layout.cells[cell].signature.structure
        rows = zip(*columns) if columns else [()] * (run.stop - run.start)
        if len(columns) == len(structure.slots):  # Every leaf is an array.
            is_lone_array = len(columns) == structure.treedef.num_nodes == 1
            built += columns[0] if is_lone_array else map(structure.treedef.unflatten, rows)
            continue
        if structure.has_text and texts is None:
            raise RaggedError(
                "This Batch has been through jit or another pytree operation, and its strings stayed behind on "
                "the host. Take them from the original batch, or leave them out of the result."
            )
        for index, row in zip(placement.index[run].tolist(), rows):
            built.append(structure.build(row, texts.get(index) if texts else None))
    return built


def in_input_order(items: list[T], placements: Sequence[Placement]) -> list[T]:
    """From that of the `placements`. With several processes, their positions start after the others' items."""
    if sum(len(placement.runs) for placement in placements) < 2:
        return items
    index = np.concatenate([placement.index for placement in placements])
    if not np.count_nonzero(index[:-1] > index[1:]):
        return items
    if len(items) < _MANY:
        order = index.argsort()
    else:
        order = np.empty_like(index)
        order[index - index.min()] = np.arange(len(index))
    return list(operator.itemgetter(*order.tolist())(items))


def stack_items(items: Sequence[object]) -> object:
    """One array per leaf, with a row per item."""
    if not items:
        return jnp.zeros(0)
    structures, rows = zip(*(split(item, "A result") for item in items))
    types = [[(leaf.shape, leaf.dtype) for leaf in row] for row in rows]
    for index, (structure, row) in enumerate(zip(structures, types)):
        if structure != structures[0] or row != types[0]:
            raise unequal_results('out="stack"', (0, structures[0], types[0]), (index, structure, row))
    if is_traced(rows) or any(is_key(dtype) for _, dtype in types[0]):
        return structures[0].build(map(jnp.stack, zip(*rows)))
    return structures[0].build(jax.device_put([np.stack(column) for column in zip(*rows)]))


def has_text(layout: Layout) -> bool:
    return any(cell.signature.structure.has_text for cell in layout.cells)


def unpack(batch: Batch, *, out: Out = None) -> Any:
    """The list of items, or the tree, that a `Batch` holds: bit for bit, after JAX's dtype conversion.

    >>> rs.unpack(rs.pack([np.arange(2), np.arange(3)]))
    [array([0, 1], dtype=int32), array([0, 1, 2], dtype=int32)]

    Args:
        batch: From `rs.pack`, `rs.pack_tree` or a mapping.
        out: `"numpy"` for read-only arrays, `"jax"` for JAX arrays, `"stack"` for one array per leaf, or
            `"ragged"` for a `Ragged`. By default NumPy, if the batch was packed from NumPy items and has not been
            through `jit`.
    """
    if not isinstance(batch, Batch):
        raise RaggedError(f"unpack takes a Batch, as rs.pack returns; got a {type(batch).__name__}.")
    check_choice("out", out, (None, "numpy", "jax", "batch", "stack", "ragged"))
    if out == "batch":
        return batch
    if batch._frame.lineage is not None and out in ("stack", "ragged"):
        items = unpack_items(batch, "numpy")
        return stack_items(items) if out == "stack" else join_items(items, not batch._host.from_numpy)
    if out == "stack" and is_traced(batch._table) and placement_of(batch) is None:
        return stack_batch(batch._frame.layout, [batch])
    layout = batch._frame.layout
    if out == "ragged" or (out == "stack" and not has_text(layout) and not is_traced(batch.slabs)):
        runs = read_runs(layout, own_placement(batch, f'out="{out}"'), [batch])
        return stack_runs(runs) if out == "stack" else join_runs(runs, not batch._host.from_numpy)
    items = unpack_items(batch, "numpy" if out == "stack" and not is_traced(batch.slabs) else out)
    if out == "stack":
        return stack_items(items)
    return items if batch._frame.tree is None else batch._frame.tree.structure.build(items)


def unpack_items(batch: Batch, out: Out, *, weak: bool = False) -> list[object]:
    """With `weak`, they keep their weak types, as they must if they are to be mapped."""
    placement = own_placement(batch, "a list of items")
    as_jax = out != "numpy" if out else is_traced(batch.slabs) or not batch._host.from_numpy
    layout = batch._frame.layout
    runs = read_leaves(batch, placement, as_jax)
    for (_, cell, _), columns in zip(placement.runs, runs) if weak else ():
        for position, leaf in enumerate(layout.cells[cell].signature.leaves):
            if leaf.weak:
                columns[position] = list(map(weakened, columns[position]))
    items = in_input_order(build_items(layout, placement, runs, batch._host.texts), [placement])
    if batch._frame.lineage is None:
        return items
    levels = [unpack_items(level, "jax" if as_jax else "numpy", weak=weak) for level in batch._levels]
    return unfold(items, levels, weak=weak)
