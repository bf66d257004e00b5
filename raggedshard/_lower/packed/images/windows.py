"""Convolutions, poolings, crops and their gradients, in terms of windows on pixels.

A rule is given an equation on images. It declines with `None`, or returns a function that computes the same from each
operand's `Image`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.typing import ArrayLike

from raggedshard._core.leaves import widened
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.packed.images.merged import grid_of
from raggedshard._lower.packed.images.primitives import Reach, window_p
from raggedshard._lower.packed.nodes import Int32
from raggedshard._lower.padded.cpu.transposed import skips_zeros
from raggedshard._lower.padded.extent import fenced, highest, lowest, ragged_axes
from raggedshard._trace.walk import dtype_of, shape_of


class Image(NamedTuple):
    """An operand, with its ragged axes merged into the first of them."""

    value: jax.Array
    source: jax.Array  # The value is this, with its pixels repeated.
    repeats: Sequence[int]  # Of each pixel, along each ragged axis.
    lengths: Sequence[Length]  # Of the source's ragged axes.

    def window(
        self, reaches: Sequence[Reach], *shifts: jax.Array, fill: ArrayLike = 0, combine: Primitive | None = None
    ) -> jax.Array:
        """Pixels first, and the fixed axes last."""
        x = self.value
        if all(reach.spread == reach.repeats == 1 for reach in reaches):
            x = self.source
            each = zip(reaches, self.lengths, self.repeats, strict=True)
            reaches = [reach._replace(source=length, repeats=times) for reach, length, times in each]
        return window_p.bind(x, *shifts, reaches=tuple(reaches), fill=fill, combine=combine)


Rewrite: TypeAlias = Callable[..., jax.Array]


def _placed(x: jax.Array, var: Atom) -> jax.Array:
    """From pixels first to the order of `var`'s axes."""
    return jnp.moveaxis(x, 0, ragged_axes(shape_of(var))[0])


def _in_order(x: jax.Array, *axes: int) -> jax.Array:
    """With its axes in this order. They are numbered as before the ragged ones were merged."""
    return x.transpose(np.argsort(np.argsort(axes)).tolist())


def convolution(eqn: JaxprEqn) -> Rewrite | None:
    """A product of each window's taps with the kernel. If the kernel is an image too, this is a kernel's gradient."""
    params = eqn.params
    x_dims, kernel_dims, out_dims = map(shape_of, (*eqn.invars, *eqn.outvars))
    x_spec, kernel_spec, out_spec = params["dimension_numbers"]
    order = np.argsort(x_spec[2:]).tolist()
    x_axes, kernel_axes, out_axes = ([spec[2 + i] for i in order] for spec in params["dimension_numbers"])
    is_gradient = bool(ragged_axes(kernel_dims))
    wanted = [x_axes, kernel_axes if is_gradient else [], [] if is_gradient else out_axes]
    strides, gaps, spreads = (params[name] for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
    groups = params["feature_group_count"]
    batches = params["batch_group_count"]
    if not x_axes or list(map(ragged_axes, (x_dims, kernel_dims, out_dims))) != wanted:
        return None
    if ragged_axes((groups, batches, *strides, *gaps, *spreads)) or (groups if is_gradient else batches) != 1:
        return None
    lengths = [out_dims[axis] for axis in out_axes]
    taps = [kernel_dims[axis] for axis in kernel_axes]
    if is_gradient:
        lengths, taps = taps, lengths
        strides, gaps = gaps, strides
        groups = batches
    reaches = [
        Reach(x_dims[axis], length, count, strides[i], gaps[i], params["padding"][i][0], spreads[i])
        for i, axis, length, count in zip(order, x_axes, lengths, taps)
    ]
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    batch, channels = (x_dims[axis] for axis in x_spec[:2])
    features = out_dims[out_spec[1]]
    count = math.prod(taps)
    rows = math.prod(lengths)
    split = [groups] if groups > 1 else []  # An axis of length 1 would keep the compiler from folding a transpose.

    def patches(x: Image, outer: int, inner: int) -> jax.Array:
        """Pixels, the `outer` axis of the image, any groups, and the taps with a group's share of the `inner` axis."""
        found = lax.transpose(x.window(reaches), (0, 2, 1, 3) if x_spec[outer] < x_spec[inner] else (0, 3, 1, 2))
        found = found.reshape(rows, found.shape[1], count, groups, -1).transpose(0, 1, 3, 2, 4) if split else found
        return lax.reshape(found, (rows, found.shape[1], *split, count * x_dims[x_spec[inner]] // groups))

    def forward(x: Image, kernel: Image) -> jax.Array:
        inner = (*kernel_axes, kernel_spec[1])
        share = [*split, features // groups]
        if kernel_spec[0] == 0:  # The features stay on their side, as moving them across is slow.
            weights = kernel.value.transpose(0, *inner).reshape(*share, -1)
            summed, group = len(share), 0
        else:
            weights = kernel.value.transpose(*inner, kernel_spec[0]).reshape(-1, *share)
            summed, group = 0, 1
        numbers = ((2 + len(split),), (summed,)), ((2,) * len(split), (group,) * len(split))
        out = lax.dot_general(patches(x, 0, 1), fenced(weights), numbers, **options)  # Fenced, it is made only once.
        out = lax.reshape(out.transpose(1, 2, 0, 3) if split else out, (rows, batch, features))
        return lax.transpose(out, np.argsort([out_axes[0], *out_spec[:2]]).tolist())

    def gradient(x: Image, cotangent: Image) -> jax.Array:
        given = _in_order(cotangent.value, kernel_axes[0], *kernel_spec[1::-1])
        given = lax.reshape(given, (rows, channels, *split, features // groups))
        group = (2,) * len(split)
        out = lax.dot_general(patches(x, 1, 0), given, (((0, 1), (0, 1)), (group, group)), **options)
        out = (out.transpose(1, 0, 2) if split else out).reshape(*taps, batch // groups, features)
        return lax.transpose(out, np.argsort([*out_axes, *out_spec[:2]]).tolist())

    def spreading(x: Image, kernel: Image) -> jax.Array:
        """Each pixel is multiplied with all taps first, and a window then adds up the terms that are there."""
        weights = kernel.value.transpose(kernel_spec[1], *kernel_axes, kernel_spec[0])
        dtype = dtype_of(eqn.outvars[0])
        source = _in_order(x.value, x_axes[0], *x_spec[:2])
        pixels = source.shape[0]
        weights = weights.reshape(channels // groups, count, *split, features // groups)
        source = lax.reshape(source, (pixels, batch, *split, channels // groups))
        group = (2,) * len(split)
        numbers = ((source.ndim - 1,), (0,)), (group, group)
        terms = lax.dot_general(source, fenced(weights), numbers, params["precision"], widened(dtype))
        terms = terms.transpose(1, 2, 3, 0, 4) if split else terms
        terms = lax.reshape(terms, (pixels, batch, count, features)).transpose(0, 2, 1, 3)
        out = window_p.bind(terms, reaches=tuple(reaches), fill=0, combine=lax.add_p, by_tap=True)
        return lax.transpose(out.astype(dtype), np.argsort([out_axes[0], *out_spec[:2]]).tolist())

    def spreading_gradient(x: Image, cotangent: Image) -> jax.Array:
        """From each pixel of `x`, a window goes back to the cotangents. Where it finds none, both sides are zero."""
        back = tuple(
            Reach(one.length, one.source, one.taps, one.spread, -one.gap, -one.low, one.stride) for one in reaches
        )
        given = _in_order(cotangent.value, kernel_axes[0], *kernel_spec[1::-1])
        found = window_p.bind(given, reaches=back, fill=0, combine=None)
        is_there = window_p.bind(lax.full(given.shape[:1], True), reaches=back, fill=False, combine=None)
        shape = (*found.shape[:3], batch)
        source = lax.broadcast_in_dim(_in_order(x.value, x_axes[0], *x_spec[1::-1]), shape, (0, 2, 3))
        source = lax.select(lax.broadcast_in_dim(is_there, shape, (0, 1)), source, lax.full_like(source, 0))
        source, found = (lax.reshape(y, (*y.shape[:3], *split, y.shape[3] // groups)) for y in (source, found))
        kept = (1, 3) if split else (1,)
        out = lax.dot_general(source, found, (((0, 2), (0, 2)), (kept, kept)), **options)
        out = (out.transpose(0, 2, 1, 3) if split else out).reshape(*taps, batch // groups, features)
        return lax.transpose(out, np.argsort([*out_axes, *out_spec[:2]]).tolist())

    if skips_zeros(eqn):
        return spreading_gradient if is_gradient else spreading
    return gradient if is_gradient else forward


def _pooled(eqn: JaxprEqn, x: Atom, out: Atom) -> list[Reach] | None:
    """`None` unless the window has a fixed size, and moves along the ragged axes alone."""
    dims = shape_of(x)
    axes = ragged_axes(dims)
    names = "window_dimensions", "window_strides", "window_dilation", "base_dilation"
    taps, strides, gaps, spreads = (eqn.params.get(name, (1,) * len(dims)) for name in names)
    lows = [low for low, _ in eqn.params["padding"]]
    each = list(map(Reach, dims, shape_of(out), taps, strides, gaps, lows, spreads))
    if not axes or ragged_axes((*taps, *strides, *gaps, *spreads)) or ragged_axes(shape_of(out)) != axes:
        return None
    if any(reach != Reach(dim, dim) for reach, dim in zip(each, dims) if not compat.is_symbolic(dim)):
        return None
    return [each[axis] for axis in axes]


def pooling(eqn: JaxprEqn) -> Rewrite | None:
    kinds = {"sum": (lax.add_p, lambda _: 0), "max": (lax.max_p, lowest), "min": (lax.min_p, highest)}
    combine, identity = kinds[eqn.primitive.name[-3:]]
    (out,) = eqn.outvars
    reaches = _pooled(eqn, eqn.invars[0], out)
    if reaches is None:
        return None
    return lambda x: _placed(x.window(reaches, fill=identity(dtype_of(out)), combine=combine), out)


def unpooling(eqn: JaxprEqn) -> Rewrite | None:
    """The gradient of a maximum or minimum pooling. A pixel gets the cotangents of the windows that it won."""
    source, x = eqn.invars
    compare = eqn.params["select_prim"]
    reaches = _pooled(eqn, x, source)
    if reaches is None:
        return None
    never = (lowest if compare is lax.ge_p else highest)(dtype_of(x))
    back = [
        Reach(one.length, one.source, -(-one.taps // one.stride), gap=-one.stride, low=-one.low, repeats=one.stride)
        for one in reaches
    ]

    def rewrite(cotangent: Image, pixels: Image) -> jax.Array:
        winners = window_p.bind(pixels.value, reaches=tuple(reaches), fill=never, combine=compare)
        asked = window_p.bind(winners, reaches=tuple(back), fill=-1, combine=None)
        given = cotangent.window(back)
        won = lax.eq(asked, lax.broadcasted_iota(np.int32, asked.shape, 0))
        return _placed(lax.reduce_sum(lax.select(won, given, lax.full_like(given, 0)), [1]), x)

    return rewrite


def _same_fixed_axes(x: Atom, out: Atom) -> bool:
    before, after = ([None if compat.is_symbolic(dim) else dim for dim in shape_of(var)] for var in (x, out))
    return before == after and None in before


def _single(x: Image, out: Atom, reaches: Sequence[Reach], *shifts: jax.Array, fill: ArrayLike = 0) -> jax.Array:
    return _placed(lax.squeeze(x.window(reaches, *shifts, fill=fill), [1]), out)


def repeated(out: Atom, lengths: Sequence[Length], repeats: Sequence[int], source: jax.Array) -> jax.Array:
    """Repeat each pixel of a source whose ragged axes have these `lengths`."""
    reaches = tuple(Reach(old, new, repeats=times) for old, new, times in zip(lengths, grid_of(out), repeats))
    return _placed(lax.squeeze(window_p.bind(source, reaches=reaches, fill=0, combine=None), [1]), out)


def slicing(eqn: JaxprEqn) -> Rewrite | None:
    (x,) = eqn.invars
    (out,) = eqn.outvars
    dims = shape_of(x)
    starts = eqn.params["start_indices"]
    strides = eqn.params["strides"] or (1,) * len(starts)
    if not _same_fixed_axes(x, out) or ragged_axes(strides):
        return None
    reaches = [Reach(dims[a], shape_of(out)[a], stride=strides[a], low=-starts[a]) for a in ragged_axes(dims)]
    return lambda x: _single(x, out, reaches)


def padding(eqn: JaxprEqn) -> Rewrite | None:
    x, value = eqn.invars
    (out,) = eqn.outvars
    widths = eqn.params["padding_config"]
    dims = shape_of(x)
    axes = ragged_axes(dims)
    others = [tuple(width) for axis, width in enumerate(widths) if axis not in axes]
    if not (_same_fixed_axes(x, out) and isinstance(value, Literal)) or set(others) - {(0, 0, 0)}:
        return None
    if ragged_axes([holes for *_, holes in widths]):
        return None
    reaches = [Reach(dims[a], shape_of(out)[a], low=widths[a][0], spread=widths[a][2] + 1) for a in axes]
    return lambda x, _: _single(x, out, reaches, fill=np.asarray(value.val).item())


def _starts(eqn: JaxprEqn, whole: Atom, part: Atom) -> Callable[[jax.Array], list[Int32]] | None:
    """For a gather or a scatter of one crop: from its index, to where the crop starts along each ragged axis."""
    _, dropped, indexed, batched, _ = eqn.params["dimension_numbers"]
    axes = ragged_axes(shape_of(whole))
    index = eqn.invars[1]
    if dropped or batched or shape_of(index) != (len(indexed),) or not _same_fixed_axes(whole, part):
        return None
    if eqn.params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS or not set(indexed) <= set(axes):
        return None
    if dtype_of(index) != np.int32:
        return None
    return lambda index: [index[indexed.index(axis)] if axis in indexed else np.int32(0) for axis in axes]


def _int32(length: Length) -> jax.Array:
    return lax.convert_element_type(length, np.int32)  # pyright: ignore[reportArgumentType]


def _clamped(starts: Sequence[Int32], whole: Atom, part: Atom) -> list[jax.Array]:
    lasts = [_int32(a - b) for a, b in zip(grid_of(whole), grid_of(part))]
    return [lax.clamp(np.int32(0), start, last) for start, last in zip(starts, lasts)]


def crop(eqn: JaxprEqn) -> Rewrite | None:
    whole, _ = eqn.invars
    (part,) = eqn.outvars
    starts = _starts(eqn, whole, part)
    if starts is None:
        return None
    reaches = list(map(Reach, grid_of(whole), grid_of(part)))
    return lambda x, index: _single(x, part, reaches, *_clamped(starts(index.value), whole, part))


def uncrop(eqn: JaxprEqn) -> Rewrite | None:
    """A part that would overhang is dropped."""
    whole, _, part = eqn.invars
    starts = _starts(eqn, whole, part)
    if starts is None:
        return None
    reaches = list(map(Reach, grid_of(part), grid_of(whole)))

    def rewrite(x: Image, index: Image, update: Image) -> jax.Array:
        given = starts(index.value)
        each = zip(given, _clamped(given, whole, part), grid_of(part))
        shifts = [lax.select(start == inside, -inside, _int32(length)) for start, inside, length in each]
        return x.value + _single(update, whole, reaches, *shifts)

    return rewrite


def splitting(eqn: JaxprEqn) -> Rewrite | None:
    """A reshape that cuts one ragged axis into runs of a fixed length."""
    (x,) = eqn.invars
    (out,) = eqn.outvars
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


WINDOWS: dict[str, Callable[[JaxprEqn], Rewrite | None]] = {
    "conv_general_dilated": convolution,
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), pooling),
    "select_and_scatter_add": unpooling,
}
# With one ragged axis, these have rules of their own or are cheap in an item stage.
MOVES = {"slice": slicing, "pad": padding, "gather": crop, "scatter-add": uncrop, "reshape": splitting}
