"""Gathers, scatters and dynamic slices: indices are clamped, filled or dropped by the true bounds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from raggedshard._core.leaves import is_key
from raggedshard._core.sizes import INT32_MAX
from raggedshard._jax.types import Array
from raggedshard._lower.padded.extent import Dims, fenced, highest, lowest, ragged_axes, resize, select
from raggedshard._lower.padded.registry import Op, rule
from raggedshard._trace.walk import shape_of

_Mode = lax.GatherScatterMode
# Padding breaks any promise that was made about the real indices.
NO_PROMISES = {"unique_indices": False, "indices_are_sorted": False}


def as_int32(index: jax.Array) -> jax.Array:
    info = jnp.iinfo(index.dtype)
    if info.max > INT32_MAX:
        index = jnp.clip(index, np.array(max(info.min, -1), index.dtype), np.array(INT32_MAX, index.dtype))
    return lax.convert_element_type(index, np.int32)


def _last_starts(op: Op, window: Dims, axes: Sequence[int]) -> Array:
    """Along each of `axes`, the last index at which a window lies inside the real operand."""
    dims = op.dims[0]
    for axis in axes:
        op.extent.require(dims[axis] - window[axis], ">=", "an index reads an empty or too short axis")
    return jnp.stack([op.extent.index(dims[axis] - window[axis]) for axis in axes]) if axes else np.zeros(0, "int32")


def _with_room(op: Op, window: Dims, axes: Sequence[int]) -> jax.Array:
    """The operand, extended so that a padded window fits at every start where a true one does."""
    reach = list(op.extent.shape(window))
    for axis in axes:
        _, last_start = op.extent.bounds(op.dims[0][axis] - window[axis])
        reach[axis] += max(0, last_start)
    return resize(op.args[0], np.maximum(op.args[0].shape, reach).tolist())


def _clamped_starts(op: Op, window: Dims, starts: Sequence[jax.Array]) -> list[jax.Array]:
    last = _last_starts(op, window, range(len(window)))
    return [jnp.clip(as_int32(jnp.asarray(start)), 0, last[axis]) for axis, start in enumerate(starts)]


@rule("Indexing", "dynamic_slice")
def dynamic_slice(op: Op) -> jax.Array:
    window = op.params["slice_sizes"]
    x = _with_room(op, window, range(len(window)))
    return fenced(op.bind(x, *_clamped_starts(op, window, op.args[1:]), slice_sizes=op.out_shape))


@rule("Indexing", "dynamic_update_slice")
def dynamic_update_slice(op: Op) -> jax.Array:
    _, update, *starts = op.args
    window = op.dims[1]
    x = _with_room(op, window, range(len(window)))
    starts = _clamped_starts(op, window, starts)
    real = op.extent.mask(update.shape, window, _partial_axes(op, window))
    if real is not None:
        update = select(real, update, lax.dynamic_slice(x, starts, update.shape))
    return op.bind(x, update, *starts)


def _partial_axes(op: Op, window: Dims) -> list[int]:
    """The axes along which a window's padding may lie over the operand's real data."""
    return [axis for axis in ragged_axes(window) if window[axis] != op.dims[0][axis]]


def _starts_at_zero(op: Op) -> bool:
    """Whether the gather is `x[:n]` or `x[0]`: one window, at a literal zero."""
    if len(op.dims[1]) != 1:
        return False
    maker = next((eqn for eqn in op.siblings if eqn.outvars and eqn.outvars[0] is op.eqn.invars[1]), None)
    if maker is None or maker.primitive.name != "broadcast_in_dim":
        return False
    start = maker.invars[0]
    return isinstance(start, Literal) and not np.any(start.val)


def dropped_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    """Those that a gather drops, if that is all it does, as for the `x[0]` that undoes `x[None]`."""
    params = eqn.params
    x, index = eqn.invars
    whole = len(shape_of(index)) == 1 and tuple(params["slice_sizes"]) == shape_of(x)
    return params["dimension_numbers"].collapsed_slice_dims if whole and params["mode"] != _Mode.FILL_OR_DROP else ()


@rule("Indexing", "gather")
def gather(op: Op) -> jax.Array:
    numbers = op.params["dimension_numbers"]
    window = op.params["slice_sizes"]
    if not ragged_axes((*op.dims[0], *window)):  # A look-up in a table: any index is safe.
        return op.bind(*op.args, **NO_PROMISES)
    axes = numbers.start_index_map
    index = as_int32(op.args[1])
    last = _last_starts(op, window, axes)
    if _starts_at_zero(op):  # It needs no room, which for a table of weights would be a copy per bucket in every call.
        return lax.squeeze(resize(op.args[0], op.extent.shape(window)), numbers.collapsed_slice_dims)
    clamped = jnp.clip(index, 0, lax.broadcast(last, index.shape[:-1]))
    changes = {"slice_sizes": op.extent.shape(window), "mode": _Mode.PROMISE_IN_BOUNDS, **NO_PROMISES}
    out = fenced(op.bind(_with_room(op, window, axes), clamped, **changes))
    if op.params["mode"] != _Mode.FILL_OR_DROP:
        return out
    if is_key(out.dtype):
        op.refuse("that fills keys")
    batch = [axis for axis in range(out.ndim) if axis not in numbers.offset_dims]
    inside = lax.broadcast_in_dim((clamped == index).all(axis=-1), out.shape, batch)
    return select(inside, out, op.params["fill_value"])


_IDENTITIES = {"add": lambda _: 0, "sub": lambda _: 0, "mul": lambda _: 1, "min": highest, "max": lowest}


@rule("Indexing", "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def scatter(op: Op) -> jax.Array:
    """An index that is padding, or out of the true bounds, is sent out of range and dropped."""
    numbers = op.params["dimension_numbers"]
    dims, index_dims, update_dims = op.dims
    axes = numbers.scatter_dims_to_operand_dims
    updates = op.args[2]
    unsliced = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    update_axis = dict(zip((axis for axis in range(len(dims)) if axis not in unsliced), numbers.update_window_dims))
    window = [update_dims[update_axis[axis]] if axis in update_axis else 1 for axis in range(len(dims))]

    index = as_int32(op.args[1])
    clamped = jnp.clip(index, 0, lax.broadcast(_last_starts(op, window, axes), index.shape[:-1]))
    kept = (clamped == index).all(axis=-1) | (op.params["mode"] == _Mode.CLIP)
    real_batch = [axis for axis in range(kept.ndim) if axis not in numbers.scatter_indices_batching_dims]
    kept = op.extent.fill(kept, index_dims[:-1], False, real_batch)
    x = _with_room(op, window, axes)
    partial = [update_axis[axis] for axis in _partial_axes(op, window)]
    identity = _IDENTITIES.get(op.name.removeprefix("scatter-"))
    changes = {"mode": _Mode.FILL_OR_DROP, **NO_PROMISES}
    if axes and (identity or not partial):
        updates = op.filled(2, identity(updates.dtype), partial) if identity else updates
        return op.bind(x, jnp.where(kept[..., None], clamped, -1), updates, **changes)

    # The update's padding cannot be made harmless by its value. So each element gets an index, and those are dropped.
    batch = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    position = [lax.broadcasted_iota(np.int32, updates.shape, axis) for axis in range(updates.ndim)]
    coordinates = [
        position[update_axis[a]] if a in update_axis else lax.full_like(position[0], 0) for a in range(x.ndim)
    ]
    for component, axis in enumerate(axes):
        coordinates[axis] += lax.broadcast_in_dim(clamped[..., component], updates.shape, batch)
    for axis, index_axis in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
        coordinates[axis] = position[batch[index_axis]]
    kept = op.extent.fill(lax.broadcast_in_dim(kept, updates.shape, batch), update_dims, False)
    every_axis = tuple(range(x.ndim))
    pointwise = lax.ScatterDimensionNumbers((), every_axis, every_axis)
    index = jnp.where(kept[..., None], jnp.stack(coordinates, axis=-1), -1)
    return op.bind(x, index, updates, dimension_numbers=pointwise, **changes)
