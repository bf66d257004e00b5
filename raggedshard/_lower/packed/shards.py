"""A device's block of a sharded weight or gradient, and the collectives that take it to and from the whole."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from raggedshard._core.sizes import Shape
from raggedshard._lower.packed.nodes import Int32
from raggedshard._lower.padded.registry import rebind
from raggedshard._trace.walk import shape_of

Entry = TypeVar("Entry")
MeshAxes: TypeAlias = tuple[str, ...]


class Part(NamedTuple):
    """What is to be added to an array. With an `axis`, it is only that `layer` along it."""

    value: jax.Array
    axis: int | None = None
    layer: Int32 = np.int32(0)

    def added_to(self, array: jax.Array) -> jax.Array:
        if self.axis is None:
            return array + self.value
        layer = lax.dynamic_slice_in_dim(array, self.layer, 1, self.axis, allow_negative_indices=False)
        return lax.dynamic_update_slice_in_dim(
            array, layer + self.value, self.layer, self.axis, allow_negative_indices=False
        )


class Shard(NamedTuple):
    """An axis that does not divide evenly is padded at its end."""

    block: jax.Array
    shape: Shape  # Of the whole.
    axes: tuple[MeshAxes, ...]  # For each of its axes, those of the mesh that split it.

    def whole(self) -> jax.Array:
        """Blocks are gathered along a new axis. Along their own, the compiler would transpose a whole stack first."""
        array = self.block
        for axis, names in enumerate(self.axes):
            if names:
                array = lax.collapse(jnp.moveaxis(lax.all_gather(array, names), 0, axis), axis, axis + 2)
        return lax.slice(array, [0] * len(self.shape), self.shape)

    def layer(self, axis: int, index: Int32) -> "Shard":
        """The part at one index along an axis, which it keeps. If that axis is split, its owner sends it to all."""
        own, is_owner = self._locate(axis, index)
        block = lax.dynamic_slice_in_dim(self.block, own, 1, axis, allow_negative_indices=False)
        if self.axes[axis]:  # Adding -0.0 changes no float, not even a zero's sign.
            block = lax.psum(jnp.where(is_owner, block, np.array(-0.0).astype(block.dtype)), self.axes[axis])
        return Shard(block, _replaced(self.shape, axis, 1), _replaced(self.axes, axis, ()))

    def without(self, dropped: Sequence[int]) -> "Shard":
        """Less these axes, each of length 1."""
        shard = self
        for axis in dropped:
            shard = shard.layer(axis, np.int32(0))
        kept = [axis for axis in range(len(self.shape)) if axis not in dropped]
        return shard._with_axes(lax.squeeze(shard.block, dropped), kept)

    def _with_axes(self, block: jax.Array, order: Sequence[int]) -> "Shard":
        return Shard(block, tuple(self.shape[axis] for axis in order), tuple(self.axes[axis] for axis in order))

    def plus(self, part: Part, devices: MeshAxes) -> "Shard":
        """With the sum of the parts that all the `devices` give."""
        lengths = (size * lax.axis_size(names) for size, names in zip(self.block.shape, self.axes))
        widths = [(0, 0 if axis == part.axis else n - part.value.shape[axis], 0) for axis, n in enumerate(lengths)]
        value = lax.pad(part.value, np.zeros((), part.value.dtype), widths) if np.any(widths) else part.value
        unsummed = list(devices)
        for axis, names in enumerate(self.axes):
            if names and axis != part.axis:
                blocks = value.reshape(*value.shape[:axis], -1, self.block.shape[axis], *value.shape[axis + 1 :])
                value = lax.psum_scatter(jnp.moveaxis(blocks, axis, 0), names)
                unsummed = [name for name in unsummed if name not in names]
        part = part._replace(value=lax.psum(value, tuple(unsummed)) if unsummed else value)
        if part.axis is not None:
            own, is_owner = self._locate(part.axis, part.layer)
            part = Part(jnp.where(is_owner, part.value, 0), part.axis, own)
        return self._replace(block=part.added_to(self.block))

    def _locate(self, axis: int, index: Int32) -> tuple[Int32, jax.Array | bool]:
        """Where an index lies in its owner's block, and whether that is this device's. It is clamped first."""
        index = lax.clamp(np.int32(0), lax.convert_element_type(index, np.int32), np.int32(self.shape[axis] - 1))
        if not self.axes[axis]:
            return index, True
        size = np.int32(self.block.shape[axis])
        return lax.rem(index, size), lax.div(index, size) == lax.axis_index(self.axes[axis])

    def through(self, eqn: JaxprEqn, result: Var, indices: Sequence[jax.Array]) -> "Shard":
        """One result of an equation that `keeps_shards`, of which this is the first operand."""
        params = eqn.params
        match eqn.primitive.name:
            case "convert_element_type":
                return self._replace(block=rebind(eqn, [self.block]))
            case "transpose":
                return self._with_axes(rebind(eqn, [self.block]), params["permutation"])
            case "squeeze":
                return self.without(params["dimensions"])
            case "unstack":
                return self.layer(params["axis"], np.int32(eqn.outvars.index(result))).without([params["axis"]])
        axis = layer_axis(self.shape, shape_of(result))
        assert axis is not None
        return self.layer(axis, indices[axis] if indices else np.int32(params["start_indices"][axis]))


def _replaced(values: tuple[Entry, ...], position: int, value: Entry) -> tuple[Entry, ...]:
    return *values[:position], value, *values[position + 1 :]


def layer_axis(stack: Shape, layer: Shape) -> int | None:
    """The one axis along which the shapes differ, if the `layer` has length 1 there."""
    axes = [axis for axis, (whole, own) in enumerate(zip(stack, layer)) if whole != own]
    return axes[0] if len(axes) == 1 and layer[axes[0]] == 1 else None


def keeps_shards(eqn: JaxprEqn) -> bool:
    """Whether it can be applied before its first operand is gathered: it casts, transposes or picks a layer."""
    if eqn.primitive.name in ("slice", "dynamic_slice"):
        return layer_axis(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])) is not None
    if eqn.primitive.name == "convert_element_type":
        return jnp.issubdtype(eqn.params["new_dtype"], np.number)
    return eqn.primitive.name in ("transpose", "squeeze", "unstack")
