"""An index, as a static form and the arrays that fill it, so that other positions reuse the program."""

import dataclasses
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._jax.types import Array
from raggedshard._sharded.moving import look_up
from raggedshard._sharded.split import Split


class _Fixed(NamedTuple):
    """A part of an index that uses no axis: `None`, `...` or a boolean."""

    value: EllipsisType | bool | None


class _Slice(NamedTuple):
    """Unlike a `slice`, it can be hashed on every version of Python."""

    start: int
    stop: int | None
    step: int | None


@dataclasses.dataclass(frozen=True)
class _Positions:
    """The place of an array of positions along an axis."""

    axis: int


Form = tuple[_Fixed | _Slice | _Positions, ...]


def _as_array(part: Any) -> Array:
    """A mask comes to the host, since the result's shape depends on it."""
    if isinstance(part, jax.Array) and part.ndim and part.dtype != bool:
        return part
    array = processes.to_host(part)
    return array.astype(int) if isinstance(part, (list, tuple, range)) and not array.size else array


def _within(positions: Array, axis: int, size: int) -> Array:
    """Positions on the host are checked, as by NumPy. Those on a device are clamped, as by JAX."""
    if not jnp.issubdtype(positions.dtype, np.integer):
        raise IndexError(f"An index must be an integer, a slice, None, ... or a mask; got one of {positions.dtype}.")
    if isinstance(positions, np.ndarray) and positions.size:
        for position in (int(positions.min()), int(positions.max())):
            if not -size <= position < size:
                raise IndexError(f"Index {position} is out of bounds for axis {axis} with size {size}.")
        return positions.astype(int)
    return positions


def _bounds(part: slice, size: int) -> _Slice:
    span = range(size)[part]
    if not span:
        return _Slice(0, 0, None)
    return _Slice(span.start, None if span.stop < 0 else span.stop, span.step)


def _width(part: Array | slice | EllipsisType | None) -> int:
    """How many axes it uses up. An ellipsis takes those that are left."""
    if part is None or part is ...:
        return 0
    return part.ndim if not isinstance(part, slice) and part.dtype == bool else 1


def take_apart(index: tuple[object, ...], shape: Shape) -> tuple[Form, list[Array]]:
    parts = [part if part is None or isinstance(part, (slice, EllipsisType)) else _as_array(part) for part in index]
    widths = list(map(_width, parts))
    if sum(widths) > len(shape) or sum(part is ... for part in parts) > 1:
        raise IndexError(f"Too many indices, or more than one ellipsis, for an array of shape {shape}.")
    form: list[_Fixed | _Slice | _Positions] = []
    arrays: list[Array] = []
    axis = 0
    for part, width in zip(parts, widths):
        if part is None:
            form.append(_Fixed(None))
        elif part is ...:
            form.append(_Fixed(...))
            axis += len(shape) - sum(widths)
        elif isinstance(part, slice):
            form.append(_bounds(part, shape[axis]))
        elif part.dtype != bool:
            form.append(_Positions(axis))
            arrays.append(_within(part, axis, shape[axis]))
        elif not width:
            form.append(_Fixed(bool(part)))
        else:
            if part.shape != shape[axis : axis + width]:
                raise IndexError(f"A mask of shape {part.shape} does not fit shape {shape} at axis {axis}.")
            form += [_Positions(axis + offset) for offset in range(width)]
            arrays += np.nonzero(part)
        axis += width
    return tuple(form), arrays


def select(x: jax.Array, arrays: list[jax.Array], form: Form, split: Split) -> jax.Array:
    """`x[index]`, for the index that was taken apart. `split` is that of `x`."""
    index: list[int | slice | EllipsisType | None] = []
    listed: dict[int, jax.Array] = {}  # By their places in `index`.
    remaining = iter(arrays)
    crosses_devices = False
    for part in form:
        if not isinstance(part, _Positions):
            index.append(slice(*part) if isinstance(part, _Slice) else part.value)
            continue
        positions = next(remaining)
        if positions.ndim:
            listed[len(index)] = positions
            crosses_devices |= split.pieces[part.axis] > 1
            index.append(None)
        else:  # As a dynamic slice, it would bring the whole axis to every device.
            x = x.at[(*[slice(None)] * part.axis, positions[None])].get(mode="clip")
            index.append(0)

    def read(positions: list[jax.Array]) -> jax.Array:
        filled = dict(zip(listed, positions))
        return x.at[tuple(filled.get(place, part) for place, part in enumerate(index))].get(mode="clip")

    return look_up(read, [*listed.values()], split) if crosses_devices else read([*listed.values()])
