"""Equations that treat an image's pixels alike, with its ragged axes merged into the first of them."""

import itertools
import math
from collections.abc import Iterable, Sequence

from jax import lax
from jax.extend.core import JaxprEqn

from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.padded.extent import Dims, ragged_axes
from raggedshard._lower.padded.registry import RULES
from raggedshard._lower.padded.rules.elementwise import unchanged
from raggedshard._lower.padded.rules.indexing import dropped_axes
from raggedshard._trace.walk import shape_of


def grid_of(var: Atom) -> tuple[Length, ...]:
    return tuple(dim for dim in shape_of(var) if compat.is_symbolic(dim))


def merged(dims: Dims, axes: Sequence[int] | None = None) -> tuple[Length, ...]:
    """The shape in which `axes`, by default the ragged ones, are one."""
    axes = ragged_axes(dims) if axes is None else axes
    pixels = math.prod(dims[axis] for axis in axes)
    return tuple(pixels if axis in axes else dim for axis, dim in enumerate(dims) if axis not in axes[1:])


def _places(var: Atom, named: Iterable[int]) -> tuple[int, ...] | None:
    """Where those axes lie once merged. `None` unless they have all ragged axes, in order, or none."""
    axes = ragged_axes(shape_of(var))
    named = list(map(int, named))
    if [axis for axis in named if axis in axes] not in ([], axes):
        return None
    return tuple(axis - sum(gone < axis for gone in axes[1:]) for axis in named if axis not in axes[1:])


def _between(dims: Dims) -> list[Length]:
    """The elements of the fixed axes before, between and after the ragged ones."""
    cuts = [-1, *ragged_axes(dims), len(dims)]
    return [math.prod(dims[start + 1 : stop]) for start, stop in itertools.pairwise(cuts)]


def on_pixels(eqn: JaxprEqn) -> tuple[JaxprEqn, Sequence[Dims]] | None:
    """The equation to apply to pixels, and the shape that each operand must have. `None` if it mixes pixels."""
    name = eqn.primitive.name
    params = eqn.params
    out = eqn.outvars[0]
    flattens = name == "reshape" and _flattens(eqn)
    if len({grid_of(var) for var in (*eqn.invars, *eqn.outvars)} - {()}) != 1 and not flattens:
        return None
    x = eqn.invars[0] if eqn.invars else out
    dims = shape_of(out)
    axes = ragged_axes(dims)
    shapes = [merged(shape_of(var)) for var in eqn.invars]
    match name:
        case _ if name in RULES and RULES[name].apply is unchanged and not eqn.primitive.multiple_results:
            shapes = [shape_of(var) and merged(shape_of(var), axes) for var in eqn.invars]
            changes = {}
        case "broadcast_in_dim" if len(eqn.invars) == 1:
            given = list(map(int, params["broadcast_dimensions"]))
            kept = [(axis, dim) for axis, dim in zip(given, shape_of(x)) if grid_of(x) or axis not in axes]
            shapes = shapes if grid_of(x) else [tuple(dim for _, dim in kept)]
            changes = {"shape": merged(dims), "broadcast_dimensions": _places(out, [axis for axis, _ in kept])}
        case "transpose":
            changes = {"permutation": _places(x, params["permutation"])}
        case "reshape" if flattens or (not params["dimensions"] and _between(shape_of(x)) == _between(dims)):
            changes = {"new_sizes": merged(dims)}
        case "squeeze":
            changes = {"dimensions": _places(x, params["dimensions"])}
        case "reduce_sum" | "reduce_max" | "reduce_min" | "reduce_or" | "reduce_and":
            changes = {"axes": _places(x, sorted(params["axes"]))}
        case "argmax" | "argmin" if axes:
            changes = {"axes": _places(x, params["axes"])}
        case "concatenate" | "split" | "stack" | "unstack":
            key = "dimension" if name == "concatenate" else "axis"
            place = _places(out if name == "stack" else x, [params[key]])
            changes = {key: place and place[0]}
        case "slice" if params["strides"] is None and all(params["start_indices"][axis] == 0 for axis in axes):
            starts = merged(params["start_indices"], axes)
            changes = {"start_indices": starts, "limit_indices": tuple(map(sum, zip(starts, merged(dims))))}
        case "pad" if all(tuple(params["padding_config"][axis]) == (0, 0, 0) for axis in axes):
            changes = {"padding_config": tuple(w for a, w in enumerate(params["padding_config"]) if a not in axes[1:])}
        case "gather" if dropped := dropped_axes(eqn):
            return on_pixels(eqn.replace(primitive=lax.squeeze_p, invars=[x], params={"dimensions": dropped}))
        case "dot_general":
            changes = {"dimension_numbers": _product_numbers(eqn)}
        case "random_bits" if not grid_of(x) and set(_between(dims)[1:-1]) == {1}:
            changes = {"shape": merged(params["shape"])}
        case _:
            return None
    if any(value is None for value in changes.values()):
        return None
    return eqn.replace(params=params | changes | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})), shapes


def _flattens(eqn: JaxprEqn) -> bool:
    """Whether a reshape only counts the same pixels another way, as `x.reshape(channels, -1)` does."""
    before, after = (shape_of(var) for var in (*eqn.invars, *eqn.outvars))
    if eqn.params["dimensions"] is not None or not (ragged_axes(before) and ragged_axes(after)):
        return False
    apart = set(_between(before)[1:-1] + _between(after)[1:-1]) - {1}
    return not apart and _between(merged(before)) == _between(merged(after))


def _product_numbers(eqn: JaxprEqn) -> tuple[tuple[Shape | None, ...], ...] | None:
    """The result has the pixels of one operand, or of both side by side, or none if they are summed over."""
    numbers = [[_places(var, axes) for var, axes in zip(eqn.invars, pair)] for pair in eqn.params["dimension_numbers"]]
    return None if any(None in pair for pair in numbers) else tuple(map(tuple, numbers))
