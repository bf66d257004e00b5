"""Copy items into slabs with JAX operations, for tracers and for arrays that stay on devices."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._batch.arrays import Arrays
from raggedshard._batch.device_reader import elements_at, narrowed
from raggedshard._batch.host import to_devices
from raggedshard._batch.joined import Joined, offsets_of
from raggedshard._core.leaves import is_key
from raggedshard._core.mesh import DataMesh, anchor, constrained, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, LeafLayout, Placement

_Offsets: TypeAlias = dict[tuple[int, Shape | None], np.ndarray]  # By leaf and shape of its rows, among the sources.


def _padded(array: Array, shape: Shape) -> jax.Array:
    """With zeros at the end of each axis, or cut there."""
    return lax.pad(array, np.zeros((), array.dtype), [(0, new - old, 0) for new, old in zip(shape, array.shape)])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _write(
    layout: Layout, data_mesh: DataMesh, where: tuple[tuple[int, int], ...], arrays: list[list[jax.Array]]
) -> dict[str, jax.Array]:
    def build(arrays: list[list[jax.Array]]) -> dict[str, jax.Array]:
        rows = {name: [[] for _ in range(layout.devices)] for name, _ in layout.slabs}
        for (device, cell), leaves in zip(where, arrays):
            for field, leaf in zip(layout.cells[cell].record.fields, leaves):
                data = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf.astype(field.slab)
                rows[field.slab][device].append((data if layout.dense else _padded(data, field.shape)).ravel())
        slabs = {}
        for name, length in layout.slabs:
            filled = [[*row, jnp.zeros(length - sum(piece.size for piece in row), name)] for row in rows[name]]
            whole = jnp.concatenate([piece for row in filled for piece in row]).reshape(layout.devices, length)
            slabs[name] = constrained(whole, PartitionSpec(data_mesh.axes))
        return slabs

    return anchor(with_auto_axes(build, data_mesh.mesh, PartitionSpec(data_mesh.axes))(arrays), data_mesh.by_device)


class _Source(NamedTuple):
    """An array to copy spans from, and the shape to which it is padded first."""

    array: Array
    shape: Shape


def _pooled(column: Sequence[Array], dtype: str, row: Shape | None) -> tuple[list[_Source], np.ndarray]:
    """What holds the column's elements, and the offset of each item there. Joined items get rows of that shape."""
    if isinstance(column, Joined):
        shape = column.rows.shape
        shape = shape if row is None else (*shape[: len(shape) - len(row)], *row)
        return [_Source(column.rows, shape)], column.offsets * math.prod(shape[1:])
    flat = [x if isinstance(x, compat.Tracer) else np.asarray(x, dtype).ravel() for x in column]
    arrays = flat if any(isinstance(x, compat.Tracer) for x in flat) else [np.concatenate(flat)]
    return [_Source(x, x.shape) for x in arrays], offsets_of([x.size for x in flat])


def _row_of(field: LeafLayout, layout: Layout) -> Shape | None:
    """The shape of the leaf's rows in a record, if they may be padded."""
    return field.shape[1:] if field.has_ragged_rows and not layout.dense else None


def _sources(
    layout: Layout, placement: Placement, name: str, columns: Sequence[Sequence[Array]]
) -> tuple[list[_Source], _Offsets]:
    """For a slab. They serve all cells of the items' signatures, so that they do not depend on which are used."""
    signatures = {layout.cells[cell].signature for _, cell, _ in placement.runs}
    sources = [_Source(np.zeros(0, name), (0,))]
    offsets: _Offsets = {}
    for cell in (cell for cell in layout.cells if cell.signature in signatures):
        for leaf in cell.record.leaves.get(name, ()):
            row = _row_of(cell.record.fields[leaf], layout)
            if (leaf, row) not in offsets:
                own, bounds = _pooled(columns[leaf], name, row)
                offsets[leaf, row] = bounds + sum(math.prod(source.shape) for source in sources)
                sources += own
    return sources, offsets


def _spans(layout: Layout, placement: Placement, name: str, offsets: _Offsets) -> np.ndarray:
    """By device, what to copy into a slab, in order: rows of a target, a source and a count."""
    leaves = max(len(cell.record.leaves.get(name, ())) for cell in layout.cells)
    spans = np.zeros((layout.devices, max(1, layout.slots * leaves), 3), np.int64)
    spans[..., 0] = dict(layout.slabs)[name]
    held = [0] * layout.devices
    for (device, cell, run), starts in zip(placement.runs, placement.starts(layout)):
        index = placement.index[run]
        record = layout.cells[cell].record
        positions = record.leaves.get(name, ())
        own = spans[device, held[device] : held[device] + len(index) * len(positions)]
        held[device] += len(own)
        for number, leaf in enumerate(positions):
            field = record.fields[leaf]
            bounds = offsets[leaf, _row_of(field, layout)]
            targets = starts[name] + np.arange(len(index)) * record.sizes[name] + field.start
            own[number :: len(positions)] = np.column_stack([targets, bounds[index], bounds[index + 1] - bounds[index]])
    if layout.dense:
        spans[..., 0] = spans[..., 2].cumsum(axis=1) - spans[..., 2]
    return spans


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _copy_spans(
    data_mesh: DataMesh, length: int, shapes: tuple[Shape, ...], sources: Sequence[Array], spans: Array
) -> jax.Array:
    """A slab of that `length`, with zeros between the spans. Their number is fixed, so new offsets compile nothing."""
    spec = PartitionSpec(data_mesh.axes)

    def addresses(spans: Array) -> jax.Array:
        target, source, count = jnp.unstack(spans, axis=1)
        span = jnp.zeros(length, np.int32).at[target].add(1, mode="drop").cumsum(dtype=np.int32) - 1
        within = jnp.arange(length, dtype=spans.dtype) - target[span]
        return jnp.where((span >= 0) & (within < count[span]), source[span] + within, sum(map(math.prod, shapes)))

    def copy(sources: Sequence[Array], spans: Array) -> jax.Array:
        spans = lax.optimization_barrier(constrained(spans, spec))  # The compiler is slow to fold them as constants.
        sources = [_padded(x, shape) for x, shape in zip(sources, shapes)]
        return constrained(elements_at(sources, jax.vmap(addresses)(spans)), spec)

    return anchor(with_auto_axes(copy, data_mesh.mesh, spec)(sources, spans), data_mesh.by_device)


def _write_columns(
    layout: Layout, data_mesh: DataMesh, placement: Placement, columns: Sequence[Sequence[Array]]
) -> dict[str, Array]:
    """One gather for each slab, however many items there are."""
    slabs: dict[str, Array] = {}
    for name, length in layout.slabs:
        sources, offsets = _sources(layout, placement, name, columns)
        arrays = [_reachable(source.array, data_mesh) for source in sources]
        spans = narrowed(_spans(layout, placement, name, offsets))
        slabs[name] = _copy_spans(data_mesh, length, tuple(source.shape for source in sources), arrays, spans)
    return slabs


def _is_one_span(field: LeafLayout, column: Sequence[Array], layout: Layout) -> bool:
    """Whether each item's elements lie together, both in the column and in a record."""
    return not is_key(field.leaf.dtype) and (isinstance(column, Joined) or _row_of(field, layout) is None)


def write(layout: Layout, data_mesh: DataMesh, placement: Placement, arrays: Arrays) -> dict[str, Array]:
    columns = [values for values, _ in arrays.tables[0]]
    if len(arrays.tables) == 1 and any(isinstance(column, Joined) for column in columns):
        cells = [layout.cells[cell] for _, cell, _ in placement.runs]
        if all(_is_one_span(*pair, layout) for cell in cells for pair in zip(cell.record.fields, columns)):
            return _write_columns(layout, data_mesh, placement, columns)
    where = tuple(zip(placement.device.tolist(), placement.cell.tolist()))
    leaves = [[_reachable(x, data_mesh) for x in arrays.of(index)] for index in placement.index.tolist()]
    return _write(layout, data_mesh, where, leaves)


def _reachable(x: Array, data_mesh: DataMesh) -> Array:
    """A program on the mesh cannot take an array that is committed elsewhere."""
    if compat.tracing() or isinstance(x, compat.Tracer) or not isinstance(x, jax.Array) or not x.committed:
        return x
    return x if getattr(x.sharding, "mesh", None) == data_mesh.mesh else jax.device_put(x, data_mesh.replicated)


def constant(table: np.ndarray, data_mesh: DataMesh) -> Array:
    """A table for traced slabs. A trace cannot close over an array that other processes hold parts of."""
    return table if len(data_mesh.processes) > 1 else to_devices([table], data_mesh)[0]
