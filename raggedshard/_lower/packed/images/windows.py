"""Convolutions, poolings, crops and their gradients, in terms of windows on pixels.

A rule is given an equation on images. It declines with `None`, or returns a function that computes the same from each
operand's `Pixels`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from raggedshard._jax import compat
from raggedshard._lower.packed.images.merged import grid_of
from raggedshard._lower.packed.images.primitives import Reach, window_p
from raggedshard._lower.padded.extent import fenced, highest, lowest, ragged_axes
from raggedshard._trace.walk import shape_of


class Pixels(NamedTuple):
    """An operand, with its ragged axes merged into the first of them."""

    value: Any
    source: Any  # What it is made of, by repeating each pixel along each ragged axis
    repeats: Sequence[int]  # this often,
    lengths: Sequence[Any]  # and the lengths of those axes.

    def window(self, reaches: Sequence[Reach], *shifts: Any, fill: Any = 0, combine: Any = None) -> Any:
        """Pixels first, and the fixed axes last."""
        x = self.value
        if all(reach.spread == reach.repeats == 1 for reach in reaches):
            each = zip(reaches, self.lengths, self.repeats, strict=True)
            x, reaches = self.source, [reach._replace(source=length, repeats=times) for reach, length, times in each]
        return window_p.bind(x, *shifts, reaches=tuple(reaches), fill=fill, combine=combine)


Rewrite: TypeAlias = Callable[..., Any]


def _placed(x: Any, var: Any) -> Any:
    """From pixels first to the order of `var`'s axes."""
    return jnp.moveaxis(x, 0, ragged_axes(shape_of(var))[0])


def convolution(eqn: Any) -> Rewrite | None:
    """A product of each window's taps with the kernel. If the kernel is an image too, this is a kernel's gradient."""
    params, (x_dims, kernel_dims, out_dims) = eqn.params, map(shape_of, (*eqn.invars, *eqn.outvars))
    x_spec, kernel_spec, out_spec = params["dimension_numbers"]
    order = np.argsort(x_spec[2:]).tolist()
    x_axes, kernel_axes, out_axes = ([spec[2 + i] for i in order] for spec in params["dimension_numbers"])
    is_gradient = bool(ragged_axes(kernel_dims))
    wanted = [x_axes, kernel_axes if is_gradient else [], [] if is_gradient else out_axes]
    steps = [params[name] for name in ("window_strides", "rhs_dilation", "lhs_dilation")]
    groups, batches = params["feature_group_count"], params["batch_group_count"]
    if not x_axes or list(map(ragged_axes, (x_dims, kernel_dims, out_dims))) != wanted:
        return None
    if ragged_axes((groups, batches, *sum(steps, ()))) or (groups if is_gradient else batches) != 1:
        return None
    lengths, taps = [out_dims[axis] for axis in out_axes], [kernel_dims[axis] for axis in kernel_axes]
    if is_gradient:
        lengths, taps, steps, groups = taps, lengths, [steps[1], steps[0], steps[2]], batches
    reaches = [
        Reach(x_dims[axis], length, count, steps[0][i], steps[1][i], params["padding"][i][0], steps[2][i])
        for i, axis, length, count in zip(order, x_axes, lengths, taps)
    ]
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    batch, channels, features, count = x_dims[x_spec[0]], x_dims[x_spec[1]], out_dims[out_spec[1]], math.prod(taps)
    rows = math.prod(lengths)

    split = [groups] * (groups > 1)  # An axis of length 1 here would keep the compiler from folding a transpose.

    def patches(x: Pixels, outer: int, inner: int) -> Any:
        """Pixels, the `outer` axis of the image, any groups, and the taps with a group's share of the `inner` axis."""
        found = lax.transpose(x.window(reaches), (0, 2, 1, 3) if x_spec[outer] < x_spec[inner] else (0, 3, 1, 2))
        found = found.reshape(rows, found.shape[1], count, groups, -1).transpose(0, 1, 3, 2, 4) if split else found
        return lax.reshape(found, (rows, found.shape[1], *split, count * x_dims[x_spec[inner]] // groups))

    def forward(x: Pixels, kernel: Pixels) -> Any:
        inner, share = (*kernel_axes, kernel_spec[1]), [*split, features // groups]
        if kernel_spec[0] == 0:  # The features stay on their side, as moving them across is slow.
            weights, summed, group = kernel.value.transpose(0, *inner).reshape(*share, -1), len(share), 0
        else:
            weights, summed, group = kernel.value.transpose(*inner, kernel_spec[0]).reshape(-1, *share), 0, 1
        numbers = ((2 + len(split),), (summed,)), ((2,) * len(split), (group,) * len(split))
        out = lax.dot_general(patches(x, 0, 1), fenced(weights), numbers, **options)  # Fenced, it is made only once.
        out = lax.reshape(out.transpose(1, 2, 0, 3) if split else out, (rows, batch, features))
        return lax.transpose(out, np.argsort([out_axes[0], *out_spec[:2]]).tolist())

    def gradient(x: Pixels, cotangent: Pixels) -> Any:
        given = cotangent.value.transpose(np.argsort(np.argsort([kernel_axes[0], *kernel_spec[1::-1]])).tolist())
        given = lax.reshape(given, (rows, channels, *split, features // groups))
        group = (2,) * len(split)
        out = lax.dot_general(patches(x, 1, 0), given, (((0, 1), (0, 1)), (group, group)), **options)
        out = (out.transpose(1, 0, 2) if split else out).reshape(*taps, batch // groups, features)
        return lax.transpose(out, np.argsort([*out_axes, *out_spec[:2]]).tolist())

    return gradient if is_gradient else forward


def _pooled(params: dict[str, Any], x: Any, out: Any) -> list[Reach] | None:
    """`None` unless the window has a fixed size, and moves along the ragged axes alone."""
    dims, ones = shape_of(x), (1,) * len(shape_of(x))
    names = "window_dimensions", "window_strides", "window_dilation", "base_dilation"
    taps, strides, gaps, spreads = (params.get(name, ones) for name in names)
    lows, axes = [low for low, _ in params["padding"]], ragged_axes(dims)
    each = list(map(Reach, dims, shape_of(out), taps, strides, gaps, lows, spreads))
    if not axes or ragged_axes((*taps, *strides, *gaps, *spreads)) or ragged_axes(shape_of(out)) != axes:
        return None
    if any(reach != Reach(dim, dim) for reach, dim in zip(each, dims) if not compat.is_symbolic(dim)):
        return None
    return [each[axis] for axis in axes]


def pooling(eqn: Any) -> Rewrite | None:
    kinds = {"sum": (lax.add_p, lambda _: 0), "max": (lax.max_p, lowest), "min": (lax.min_p, highest)}
    (combine, identity), (x,), (out,) = kinds[eqn.primitive.name[-3:]], eqn.invars, eqn.outvars
    if (reaches := _pooled(eqn.params, x, out)) is None:
        return None
    return lambda x: _placed(x.window(reaches, fill=identity(out.aval.dtype), combine=combine), out)


def unpooling(eqn: Any) -> Rewrite | None:
    """Each pixel asks the few windows that cover it whether it won them."""
    (source, x), compare = eqn.invars, eqn.params["select_prim"]
    if (reaches := _pooled(eqn.params, x, source)) is None:
        return None
    never = (lowest if compare is lax.ge_p else highest)(x.aval.dtype)
    back = [
        Reach(one.length, one.source, -(-one.taps // one.stride), gap=-one.stride, low=-one.low, repeats=one.stride)
        for one in reaches
    ]

    def rewrite(cotangent: Pixels, pixels: Pixels) -> Any:
        winners = window_p.bind(pixels.value, reaches=tuple(reaches), fill=never, combine=compare)
        asked = window_p.bind(winners, reaches=tuple(back), fill=-1, combine=None)
        given = cotangent.window(back)
        won = lax.eq(asked, lax.broadcasted_iota(np.int32, asked.shape, 0))
        return _placed(lax.reduce_sum(lax.select(won, given, lax.full_like(given, 0)), [1]), x)

    return rewrite


def _same_fixed_axes(x: Any, out: Any) -> bool:
    x, out = ([None if compat.is_symbolic(dim) else dim for dim in shape_of(var)] for var in (x, out))
    return x == out and None in x


def _single(x: Pixels, out: Any, reaches: Sequence[Reach], *shifts: Any, fill: Any = 0) -> Any:
    return _placed(lax.squeeze(x.window(reaches, *shifts, fill=fill), [1]), out)


def repeated(out: Any, x: Pixels) -> Any:
    """The value of `x`, from its source."""
    return _single(x, out, [Reach(dim, dim) for dim in grid_of(out)])


def slicing(eqn: Any) -> Rewrite | None:
    (x,), (out,), starts = eqn.invars, eqn.outvars, eqn.params["start_indices"]
    strides, dims = eqn.params["strides"] or (1,) * len(starts), shape_of(x)
    if not _same_fixed_axes(x, out) or ragged_axes(strides):
        return None
    reaches = [Reach(dims[a], shape_of(out)[a], stride=strides[a], low=-starts[a]) for a in ragged_axes(dims)]
    return lambda x: _single(x, out, reaches)


def padding(eqn: Any) -> Rewrite | None:
    (x, value), (out,), widths = eqn.invars, eqn.outvars, eqn.params["padding_config"]
    dims, axes = shape_of(x), ragged_axes(shape_of(x))
    others = [tuple(width) for axis, width in enumerate(widths) if axis not in axes]
    if not (_same_fixed_axes(x, out) and isinstance(value, Literal)) or set(others) - {(0, 0, 0)}:
        return None
    if ragged_axes([holes for *_, holes in widths]):
        return None
    reaches = [Reach(dims[a], shape_of(out)[a], low=widths[a][0], spread=widths[a][2] + 1) for a in axes]
    return lambda x, _: _single(x, out, reaches, fill=np.asarray(value.val).item())


def _starts(eqn: Any, whole: Any, part: Any) -> Callable[[Any], list[Any]] | None:
    """For a gather or a scatter of one crop: from its index, to where the crop starts along each ragged axis."""
    _, dropped, indexed, batched, _ = eqn.params["dimension_numbers"]
    axes, index = ragged_axes(shape_of(whole)), eqn.invars[1]
    if dropped or batched or shape_of(index) != (len(indexed),) or not _same_fixed_axes(whole, part):
        return None
    if eqn.params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS or not set(indexed) <= set(axes):
        return None
    if index.aval.dtype != np.int32:
        return None
    return lambda index: [index[indexed.index(axis)] if axis in indexed else np.int32(0) for axis in axes]


def _clamped(starts: Sequence[Any], whole: Any, part: Any) -> list[Any]:
    lasts = [lax.convert_element_type(a - b, np.int32) for a, b in zip(grid_of(whole), grid_of(part))]
    return [lax.clamp(np.int32(0), start, last) for start, last in zip(starts, lasts)]


def crop(eqn: Any) -> Rewrite | None:
    (whole, _), (part,) = eqn.invars, eqn.outvars
    if (starts := _starts(eqn, whole, part)) is None:
        return None
    reaches = list(map(Reach, grid_of(whole), grid_of(part)))
    return lambda x, index: _single(x, part, reaches, *_clamped(starts(index.value), whole, part))


def uncrop(eqn: Any) -> Rewrite | None:
    """A part that would overhang is dropped."""
    whole, _, part = eqn.invars
    if (starts := _starts(eqn, whole, part)) is None:
        return None
    reaches = list(map(Reach, grid_of(part), grid_of(whole)))

    def rewrite(x: Pixels, index: Pixels, update: Pixels) -> Any:
        given = starts(index.value)
        each = zip(given, _clamped(given, whole, part), grid_of(part))
        shifts = [
            lax.select(start == inside, -inside, lax.convert_element_type(n, np.int32)) for start, inside, n in each
        ]
        return x.value + _single(update, whole, reaches, *shifts)

    return rewrite


def splitting(eqn: Any) -> Rewrite | None:
    """A reshape that cuts one ragged axis into runs of a fixed length."""
    (x,), (out,) = eqn.invars, eqn.outvars
    old, new = shape_of(x), shape_of(out)
    axis = next((axis for axis, (a, b) in enumerate(zip(old, new)) if a != b), None)
    if axis is None or eqn.params["dimensions"] is not None or ragged_axes(new[axis : axis + 2]) != [0]:
        return None
    if old != (*new[:axis], math.prod(new[axis : axis + 2]), *new[axis + 2 :]) or len(new) != len(old) + 1:
        return None
    runs = [new[axis + 1] if other == axis else 1 for other in ragged_axes(old)]
    reaches = list(map(Reach, grid_of(x), grid_of(out), runs, runs))
    place = 1 + axis - len(ragged_axes(old[:axis]))
    return lambda x: _placed(jnp.moveaxis(x.window(reaches), 1, place), out)


WINDOWS: dict[str, Callable[[Any], Rewrite | None]] = {
    "conv_general_dilated": convolution,
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), pooling),
    "select_and_scatter_add": unpooling,
}
# With one ragged axis, these have rules of their own or are cheap in an item stage.
MOVES = {"slice": slicing, "pad": padding, "gather": crop, "scatter-add": uncrop, "reshape": splitting}
