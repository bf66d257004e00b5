"""`Split`, and the conversions between a true array and the padded data that a split describes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from raggedshard._core.leaves import is_key, stored_data
from raggedshard._core.mesh import anchor, axes_of, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array
from raggedshard._sharded.unsafe_axes import safe_axes

SpecEntry: TypeAlias = str | tuple[str, ...] | None  # The mesh axes that a `PartitionSpec` names for one axis.


@dataclasses.dataclass(frozen=True)
class Split:
    """How an array of a true shape is divided over a mesh. `spec` has an entry per axis."""

    shape: Shape
    mesh: Mesh
    spec: PartitionSpec

    @functools.cached_property
    def pieces(self) -> Shape:
        return tuple(math.prod(self.mesh.shape[axis] for axis in axes_of(entry)) for entry in self.spec)

    @functools.cached_property
    def padded(self) -> Shape:
        return tuple(-(-size // pieces) * pieces for size, pieces in zip(self.shape, self.pieces))

    @property
    def block(self) -> Shape:
        """What one device holds, padding included."""
        return tuple(size // pieces for size, pieces in zip(self.padded, self.pieces))

    @property
    def even_spec(self) -> PartitionSpec:
        """The part of `spec` that an array of the true shape can have outside `jit`."""
        return PartitionSpec(*(e if n % k == 0 else None for e, n, k in zip(self.spec, self.shape, self.pieces)))

    @functools.cached_property
    def plain_spec(self) -> PartitionSpec:
        """For the true array in other code: what cannot split its own axis evenly splits another, if it can.

        On an Explicit mesh the array is whole, or ordinary operations would refuse it.
        """
        if AxisType.Explicit in self.mesh.axis_types:
            return PartitionSpec()
        spec = list(self.even_spec)
        for entry, even, pieces in zip(self.spec, self.even_spec, self.pieces):
            places = [axis for axis in safe_axes(self.shape) if not spec[axis] and self.shape[axis] % pieces == 0]
            if entry != even and places:
                spec[places[0]] = entry
        return PartitionSpec(*spec)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec)

    def transposed(self) -> "Split":
        return Split(self.shape[::-1], self.mesh, PartitionSpec(*self.spec[::-1]))

    def holdings(self) -> dict[str, list[int]]:
        """The ids of the devices that hold each part of the true array, which is spelled as an index."""
        found: dict[str, list[int]] = {}
        for device, index in self.sharding.devices_indices_map(self.padded).items():
            spans = [range(size)[part] for size, part in zip(self.shape, index)]
            parts = [f"{span.start}:{span.stop}" if k > 1 else ":" for span, k in zip(spans, self.pieces)]
            found.setdefault(f"[{', '.join(parts)}]" if all(spans) else "nothing", []).append(device.id)
        return found

    def cut(self, data: jax.Array) -> jax.Array:
        """Under `jit`, on Auto axes: the true array, still distributed, so that nothing is gathered."""
        return lax.with_sharding_constraint(lax.slice(data, [0] * len(self.shape), self.shape), self.spec)

    def pad(self, array: Array) -> jax.Array:
        """The inverse of `cut`."""
        if self.padded != self.shape:
            data = stored_data(array)
            widths = [(0, padded - size) for padded, size in zip(self.padded, self.shape)]
            data = jnp.pad(data, widths + [(0, 0)] * (data.ndim - len(widths)))
            array = compat.wrap_keys(data, array.dtype) if is_key(array.dtype) else data
        return lax.with_sharding_constraint(array, self.spec)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """Leaves as they enter or leave a program. Those whose positions are in `splits` are padded data."""

    leaves: list[Any]
    splits: tuple[tuple[int, Split], ...] = dataclasses.field(metadata={"static": True})


@functools.lru_cache(maxsize=256)
def _identity(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda data: data, out_shardings=sharding)


def pin(data: jax.Array, sharding: NamedSharding) -> jax.Array:
    """As `anchor`, but with no change of type. Under `vmap`, `anchor`'s `device_put` would split the wrong axes."""
    if jax.sharding.get_abstract_mesh().auto_axes or AxisType.Explicit not in sharding.mesh.axis_types:
        return anchor(data, sharding)
    return _identity(sharding)(data)


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=1)
def pad_all(arrays: Sequence[jax.Array], splits: tuple[Split, ...]) -> list[jax.Array]:
    """The data for each of the plain `arrays`. The splits share one mesh."""
    pad = with_auto_axes(
        lambda arrays: [split.pad(array) for split, array in zip(splits, arrays)],
        splits[0].mesh,
        [split.spec for split in splits],
    )
    return [pin(data, split.sharding) for data, split in zip(pad(list(arrays)), splits)]


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def cut_all(
    data: Sequence[jax.Array], splits: tuple[Split, ...], specs: tuple[PartitionSpec, ...], final: bool
) -> list[jax.Array]:
    """The true arrays, with the even `specs` as their types on Explicit axes, and on all axes if `final`."""

    def cut(data: list[jax.Array]) -> list[jax.Array]:
        arrays = [split.cut(array) for split, array in zip(splits, data)]
        return lax.with_sharding_constraint(arrays, list(specs)) if final else arrays

    pinned = [pin(array, split.sharding) for array, split in zip(data, splits)]
    return with_auto_axes(cut, splits[0].mesh, list(specs))(pinned)


def from_host(array: np.ndarray, split: Split, dtype: np.dtype | None = None) -> jax.Array:
    """Copy each device's block straight to it. Axes beyond those of `split`, a key's, stay whole."""
    shape = split.padded + array.shape[len(split.shape) :]

    def block(index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        padded = np.zeros([len(range(*part.indices(size))) for part, size in zip(index, shape)], dtype or array.dtype)
        real = array[index]
        padded[tuple(map(slice, real.shape))] = real
        return padded

    return jax.make_array_from_callback(shape, split.sharding, block)


def to_host(data: Array, shape: Shape) -> np.ndarray:
    """The true array, with no gaps, since some readers ignore strides. A key comes as its data."""
    return np.asarray(processes.to_host(data)[(*map(slice, shape), ...)], order="C")


def is_weak_scalar(data: Array) -> bool:
    return not data.ndim and getattr(data, "weak_type", False)


def plain_copy(data: Array, shape: Shape) -> jax.Array:
    """The true array, tied to no mesh."""
    host = to_host(data, shape)
    with compat.eagerly():
        copy = jax.device_put(host.item() if is_weak_scalar(data) else host.copy())
        return compat.wrap_keys(copy, data.dtype) if is_key(data.dtype) else copy
