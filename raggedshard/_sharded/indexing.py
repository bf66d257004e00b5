"""An index, as a static form and the arrays that fill it, so that other positions reuse the program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._jax import compat
from raggedshard._sharded.moving import look_up
from raggedshard._sharded.split import Split

Form = tuple[tuple[Any, ...], ...]  # For each part of the index: its kind, and what is static of it.


def _as_array(part: Any) -> Any:
    """A mask comes to the host, since the result's shape depends on it."""
    if isinstance(part, jax.Array) and part.ndim and part.dtype != bool:
        return part
    if isinstance(part, compat.Tracer):
        if part.dtype == bool:
            raise IndexError("A traced mask cannot select, since the shape would depend on it. Use jnp.where.")
        return part
    array = processes.to_host(part)
    return array.astype(int) if isinstance(part, (list, tuple, range)) and not array.size else array


def _within(positions: Any, axis: int, size: int) -> Any:
    """Positions on the host are checked, as by NumPy. Those on a device are clamped, as by JAX."""
    if not jnp.issubdtype(positions.dtype, np.integer):
        raise IndexError(f"An index must be an integer, a slice, None, ... or a mask; got one of {positions.dtype}.")
    if isinstance(positions, np.ndarray) and positions.size:
        for position in (int(positions.min()), int(positions.max())):
            if not -size <= position < size:
                raise IndexError(f"Index {position} is out of bounds for axis {axis} with size {size}.")
        return positions.astype(int)
    return positions


def _bounds(part: slice, size: int) -> tuple[int | None, ...]:
    span = range(size)[part]
    return (span.start, None if span.stop < 0 else span.stop, span.step) if span else (0, 0)


def take_apart(index: tuple[Any, ...], shape: Shape) -> tuple[Form, list[Any]]:
    parts: list[Any] = [
        part if part is None or part is ... or isinstance(part, slice) else _as_array(part) for part in index
    ]
    is_mask = [getattr(part, "dtype", None) == np.dtype(bool) for part in parts]
    widths = [part.ndim if mask else int(part is not None and part is not ...) for part, mask in zip(parts, is_mask)]
    if sum(widths) > len(shape) or sum(part is ... for part in parts) > 1:
        raise IndexError(f"Too many indices, or more than one ellipsis, for an array of shape {shape}.")
    form, arrays, axis = [], [], 0
    for part, mask, width in zip(parts, is_mask, widths):
        if part is None or part is ...:
            form.append(("fixed", part))
            axis += (len(shape) - sum(widths)) * (part is ...)
        elif isinstance(part, slice):
            form.append(("slice", *_bounds(part, shape[axis])))
        elif mask and not width:
            form.append(("fixed", bool(part)))
        elif mask:
            if part.shape != shape[axis : axis + width]:
                raise IndexError(f"A mask of shape {part.shape} does not fit shape {shape} at axis {axis}.")
            form += [("array", axis + offset) for offset in range(width)]
            arrays += np.nonzero(part)
        else:
            form.append(("array", axis))
            arrays.append(_within(part, axis, shape[axis]))
        axis += width
    return tuple(form), arrays


def select(x: jax.Array, arrays: list[Any], form: Form, split: Split | None) -> jax.Array:
    """`x[index]`, for the index that was taken apart. `split` is that of `x`, unless it is on one device."""
    index, remaining, listed, crosses_devices = [], iter(arrays), {}, False
    for kind, *static in form:
        if kind != "array":
            index.append(slice(*static) if kind == "slice" else static[0])
        elif (positions := next(remaining)).ndim:
            listed[len(index)] = positions
            crosses_devices |= split is not None and split.pieces[static[0]] > 1
            index.append(None)
        else:  # As a dynamic slice, it would bring the whole axis to every device.
            x = x.at[(*[slice(None)] * static[0], positions[None])].get(mode="clip")
            index.append(0)

    def read(positions: list[Any]) -> jax.Array:
        filled = dict(zip(listed, positions))
        return x.at[tuple(filled.get(place, part) for place, part in enumerate(index))].get(mode="clip")

    return look_up(read, [*listed.values()], split) if split and crosses_devices else read([*listed.values()])
