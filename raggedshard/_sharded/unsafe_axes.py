"""Keep the compiler from splitting an operation along the axes for which it gives wrong numbers, or aborts."""

from collections.abc import Collection, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from raggedshard._core.sizes import Shape
from raggedshard._jax.calls import as_call
from raggedshard._trace.walk import applied, is_ragged, shape_of

_WIDEST_WINDOW = 32  # Of a kernel for images or volumes.
_LONGEST_WINDOW = 256  # Of one for sequences, whose middle axis is channels in any library.
_AT_RISK = {
    *("conv_general_dilated", "fft", "pad"),
    *("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"),
    *("select_and_scatter_add", "select_and_gather_add"),
}


def safe_axes(shape: Shape) -> list[int]:
    """Those that we may choose to split, for code that we do not mend. Any other may be a kernel's window."""
    if len(shape) < 3:
        return list(range(len(shape)))
    limits = (_LONGEST_WINDOW, 1, _LONGEST_WINDOW) if len(shape) == 3 else (_WIDEST_WINDOW,) * len(shape)
    return [axis for axis, (size, limit) in enumerate(zip(shape, limits)) if size > limit]


def safely_split(eqn: JaxprEqn, mesh: AbstractMesh) -> JaxprEqn:
    if eqn.primitive.name not in _AT_RISK or not mesh.are_all_axes_auto or is_ragged(eqn):
        return eqn
    if eqn.primitive is lax.conv_general_dilated_p:
        unsafe = _of_convolution(eqn, mesh.size)
    else:
        unsafe = [_of_every_array(eqn)] * (len(eqn.invars) + len(eqn.outvars))
    if not any(unsafe):
        return eqn

    def whole(x: jax.Array, axes: Collection[int]) -> jax.Array:
        spec = (None if axis in axes else PartitionSpec.UNCONSTRAINED for axis in range(x.ndim))
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec))) if x.ndim else x

    def call(*operands: jax.Array) -> list[jax.Array]:
        return list(map(whole, applied(eqn, list(map(whole, operands, unsafe))), unsafe[len(operands) :]))

    return as_call(eqn, call)


def _of_every_array(eqn: JaxprEqn) -> set[int]:
    """The unsafe axes, which are the same for the operands and the results."""
    params = eqn.params
    match eqn.primitive.name:
        case "fft":
            return set(range(len(shape_of(eqn.invars[0])))[-len(params["fft_lengths"]) :])
        case "pad":
            return {axis for axis, (*ends, between) in enumerate(params["padding_config"]) if between and min(ends) < 0}
        case _:
            return _of_pooling(eqn)


def _of_pooling(eqn: JaxprEqn) -> set[int]:
    params = eqn.params
    spreads = [params[name] for name in ("base_dilation", "window_dilation") if name in params]
    if eqn.primitive.name.startswith("reduce_window") and _is_plain(spreads, params["padding"]):
        return set()
    by_axis = zip(params["padding"], params["window_dimensions"], params["window_strides"], *spreads)
    return {axis for axis, (padding, *steps) in enumerate(by_axis) if any(padding) or max(steps) > 1}


def _is_plain(spreads: Sequence[Sequence[int]], padding: Sequence[tuple[int, int]]) -> bool:
    """Whether nothing is dilated or cropped. Devices then exchange their borders rightly."""
    return all(step == 1 for steps in spreads for step in steps) and all(min(pair) >= 0 for pair in padding)


def _of_convolution(eqn: JaxprEqn, devices: int) -> list[set[int]]:
    """The unsafe axes of the input, the kernel and the result."""
    params = eqn.params
    image, kernel, result = params["dimension_numbers"]  # Each has its spatial axes from the third place on.
    groups = params["feature_group_count"] * params["batch_group_count"]
    spreads = params["lhs_dilation"], params["rhs_dilation"]
    is_plain = groups == 1 and _is_plain(spreads, params["padding"])
    unsafe = [set[int](() if is_plain else axes[2:]) for axes in (image, kernel, result)]
    if groups == 1:
        return unsafe
    by_features = params["feature_group_count"] > 1
    if by_features:
        unsafe[1].add(kernel[1])
    else:
        unsafe[2].add(result[0])
    if groups % devices:  # A device would hold part of a group.
        for axes, grouped in zip(unsafe, (image[1] if by_features else image[0], kernel[0], result[1])):
            axes.add(grouped)
    return unsafe
