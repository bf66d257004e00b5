"""Functions of JAX that insist on integer sizes and need not. While a trace is observed, these take their place.

Each is optional. If JAX has moved the original, a function that uses it merely runs at exact shapes.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from raggedshard._jax import fourier, origins, patches, private
from raggedshard._jax.compat import is_symbolic
from raggedshard._jax.patches import SizeObserver, replace
from raggedshard._jax.types import Length

T = TypeVar("T")
Original = Callable[..., jax.Array]
Arrays = Sequence[jax.Array]

# They ask for a plain integer, and then only compare it and make an iota of it.
_TAKE_SIZES = {"diag_indices", "indices", "bartlett", "blackman", "hamming", "hanning", "kaiser"}
_COMPARATORS = {"left": "_sort_le_comparator", "right": "_sort_lt_comparator"}


def _marked(substitute: Callable[..., T]) -> Callable[..., T]:
    """For one whose equations are not those of the original."""

    def marked(*args: object, **kwargs: object) -> T:
        with jax.named_scope(origins.SUBSTITUTE):
            return substitute(*args, **kwargs)

    return marked


def _observer() -> SizeObserver:
    observer = patches.observer()
    assert observer is not None
    return observer


def _is_ragged(*arrays: jax.Array) -> bool:
    return any(is_symbolic(dim) for array in arrays for dim in getattr(array, "shape", ()))


def _concrete(original: Callable[..., T], force: object, val: object, *context: str, **named: str) -> T | Length:
    if is_symbolic(val) and sys._getframe(2).f_code.co_qualname.partition(".")[0] in _TAKE_SIZES:
        return val
    return original(force, val, *context, **named)


def _constant(original: Original, example: ArrayLike, val: object) -> ArrayLike | Length:
    """For the size of a `vmap`, in `psum` and `pmean`."""
    if not is_symbolic(val):
        return original(example, val)
    if type(example) is int or type(example) is float:
        return val * type(example)(1)
    return jnp.asarray(val, jnp.result_type(example))


@_marked
def _shuffle(original: Original, key: jax.Array, x: jax.Array, axis: int, **sharding: object) -> jax.Array:
    """As JAX does it: by sorting random bits, often enough that ties are unlikely to last."""
    if not _is_ragged(x) or any(value is not None for value in sharding.values()):
        return original(key, x, axis, **sharding)
    for _ in range(int(np.ceil(3 * np.log(max(1, x.size)) / np.log(2**32 - 1)))):
        key, own = jax.random.split(key)
        _, x = lax.sort_key_val(jax.random.bits(own, x.shape, np.uint32), x, axis)
    return x


def _squeeze(original: Original, x: jax.Array, axes: Sequence[int] | None) -> jax.Array:
    if axes is None and _is_ragged(x):
        # Unlike `==` in this library's code, an order always becomes a guard.
        axes = tuple(axis for axis, length in enumerate(x.shape) if 0 < length < 2)
    return original(x, axes)


def _arange(original: Original, start: float, stop: float, step: float, dtype: DTypeLike) -> jax.Array:
    """With fractions, as for the times of an STFT's frames."""
    if all(is_symbolic(x) or isinstance(x, (int, np.integer)) for x in (start, stop, step)):
        return original(start, stop, step, dtype)
    count = _observer().steps_between(start, stop, step)
    if count is None or dtype not in (np.float32, np.float64):
        return original(start, stop, step, dtype)
    return jnp.asarray(start, dtype) + jnp.asarray(step, dtype) * lax.broadcasted_iota(dtype, (count,), 0)


@_marked
def _split(original: Callable[..., Arrays], name: str, array: jax.Array, sections: object, axis: int = 0) -> Arrays:
    """Into parts that differ by at most one, whatever the remainder."""
    if name != "array_split" or type(sections) is not int or sections < 1 or not is_symbolic(np.shape(array)[axis]):
        return original(name, array, sections, axis)
    lengths = [(array.shape[axis] + later) // sections for later in reversed(range(sections))]
    starts = itertools.accumulate(lengths, initial=0)
    widths = [(-at, at + n - array.shape[axis], 0) for at, n in zip(starts, lengths)]
    return [_pad(array, axis % array.ndim, width, jnp.zeros_like(array, shape=())) for width in widths]


@_marked
def _search(
    original: Original, table: jax.Array, query: jax.Array, /, *, side: str = "left", **options: DTypeLike
) -> jax.Array:
    """Bisection. Once it has closed in on a position, further steps change nothing."""
    goes_left = private.find("lax.lax", _COMPARATORS.get(side, "?"))
    bisects = options.get("method", "scan") in ("scan", "scan_unrolled") and table.dtype == query.dtype
    if not (goes_left and bisects and table.ndim == 1 and _is_ragged(table) and table.shape[0] > 0):
        return original(table, query, side=side, **options)
    (count,) = table.shape
    table, query = lax.stop_gradient((table, query))

    def halve(ends: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], None]:
        low, high = ends
        middle = low + lax.shift_right_logical(high - low, np.int32(1))
        left = goes_left(query, table.at[middle].get(mode="clip"))
        return (lax.select(left, low, middle), lax.select(left, middle, high)), None

    ends = jnp.zeros(query.shape, np.int32), jnp.full(query.shape, count, np.int32)
    (_, found), _ = lax.scan(halve, ends, length=_observer().halvings(count))
    return found.astype(options.get("dtype", np.int32))


@_marked
def _associative_scan(
    original: Original, fn: Original, array: jax.Array, reverse: bool = False, axis: int = 0
) -> jax.Array:
    """It combines the same pairs as JAX, and so rounds alike. For a short item, the upper levels are empty."""
    if not (isinstance(array, jax.Array) and is_symbolic(array.shape[axis])):
        return original(fn, array, reverse, axis)
    axis %= array.ndim
    length: int = array.shape[axis]
    if jax.typeof(array).weak_type and length < 2:
        return array  # Longer ones lose their weak type.
    levels = _observer().halvings(length)

    def cut(x: jax.Array, first: int, count: int) -> jax.Array:
        return _pad(x, axis, (-first, first + count - x.shape[axis], 0))

    def with_lengths(x: jax.Array, *lengths: int, replaced: int = 1) -> jax.Array:
        return lax.reshape(x, (*x.shape[:axis], *lengths, *x.shape[axis + replaced :]))

    def alternate(x: jax.Array, first: int, count: int) -> jax.Array:
        return lax.index_in_dim(with_lengths(cut(x, first, 2 * count), count, 2), 0, axis + 1, keepdims=False)

    def interleave(x: jax.Array, even: jax.Array, odd: jax.Array) -> jax.Array:
        count = odd.shape[axis]
        pairs = with_lengths(jnp.stack([odd, cut(even, 0, count)], axis + 1), 2 * count, replaced=2)
        merged = cut(lax.concatenate([cut(x, 0, 1), pairs], axis), 0, x.shape[axis])
        if not jnp.issubdtype(x.dtype, np.inexact):
            return merged
        zero = np.zeros((), x.dtype)  # JAX interleaves by adding zeros, which makes negative zeros positive.
        return lax.add(merged, lax.select(jnp.asarray(x.shape[axis]) > 1, zero, -zero))

    def prefixes(x: jax.Array, span: int) -> jax.Array:
        """Of elements that each combine `span` of the original ones."""
        if 2 * span == 2**levels:
            return x
        pairs, rest = (jax.core.max_dim(0, (length - before) // (2 * span)) for before in (0, span))
        odd = prefixes(fn(alternate(x, 0, pairs), alternate(x, 1, pairs)), 2 * span)
        return interleave(x, fn(cut(odd, 0, rest), alternate(x, 2, rest)), odd)

    return lax.rev(prefixes(lax.rev(array, [axis]), 1), [axis]) if reverse else prefixes(array, 1)


def _cumulative_jvp(
    combine: Original,
    original: Callable[..., Arrays],
    primals: Arrays,
    tangents: Arrays,
    *,
    axis: int,
    reverse: bool,
) -> Arrays:
    """For `cumprod` and its like, which JAX differentiates as an associative scan."""
    if not is_symbolic(primals[0].shape[axis]):
        return original(primals, tangents, axis=axis, reverse=reverse)
    return jax.jvp(lambda x: _associative_scan(lax.associative_scan, combine, x, reverse, axis), primals, tangents)


@_marked
def _reduction_jvp(
    original: Callable[..., tuple[Arrays, Arrays]],
    combine: Callable[..., Arrays],
    initial: Arrays,
    primals: Arrays,
    tangents: Arrays,
    axes: Sequence[int],
) -> tuple[Arrays, Arrays]:
    """For `prod` and `lax.reduce`. Each step combines the two halves of what is left."""
    if not _is_ragged(*primals):
        return original(combine, initial, primals, tangents, axes)
    shape = primals[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    total = math.prod(shape[axis] for axis in axes)
    steps = _observer().halvings(total) if is_symbolic(total) else int(total).bit_length()
    for _ in range(1 + len(kept)):
        combine = jax.vmap(combine)

    def window(xs: Arrays, first: int, count: int) -> Arrays:
        return [_pad(x, 0, (-first, first + count - x.shape[0], 0), value) for x, value in zip(xs, initial)]

    def reduce(*xs: jax.Array) -> Arrays:
        xs = tuple(lax.reshape(x, (total, *(shape[axis] for axis in kept)), (*axes, *kept)) for x in xs)
        for step in range(1, steps + 1):
            half = (total + 2**step - 1) // 2**step
            several = jnp.asarray(xs[0].shape[0]) > 1
            left = window(xs, 0, half)
            xs = tuple(lax.select(several, *pair) for pair in zip(combine(*left, *window(xs, half, half)), left))
        return tuple(lax.squeeze(x, [0]) for x in window(xs, 0, 1))

    return jax.jvp(reduce, tuple(primals), tuple(tangents))


@_marked
def _window_mask(original: Original, queries: int, keys: int, window: tuple[int, int]) -> jax.Array:
    """For the `local_window_size` of `jax.nn.dot_product_attention`."""
    if not (is_symbolic(queries) or is_symbolic(keys)):
        return original(queries, keys, window)
    query, key = (lax.broadcasted_iota(np.int32, (1, 1, queries, keys), axis) for axis in (2, 3))
    return (query - key <= window[0]) & (key - query <= window[1])


def _at_even_lengths(
    original: Callable[..., T], query: jax.Array, key: jax.Array, value: jax.Array, *args: object, **kwargs: object
) -> T:
    """cuDNN's checks, for lengths such as the kernel will be given: its masking rule pads them to even ones."""
    shapes = ([2 if is_symbolic(dim) else dim for dim in x.shape] for x in (query, key, value))
    return original(*(jax.ShapeDtypeStruct(shape, query.dtype) for shape in shapes), *args, **kwargs)


def _pad(x: jax.Array, axis: int, width: tuple[int, int, int], value: ArrayLike | None = None) -> jax.Array:
    value = np.zeros((), x.dtype) if value is None else value
    return lax.pad(x, value, [width if other == axis else (0, 0, 0) for other in range(x.ndim)])


def _index_dtype(original: Callable[..., T], lengths: Length | Sequence[Length], **options: object) -> T:
    """Under x64 JAX indexes a symbolic axis in 64 bits, and an axis of any length that a slab can hold in 32."""
    if isinstance(lengths, Sequence):
        return original(tuple(1 if is_symbolic(dim) else dim for dim in lengths), **options)
    return original(1 if is_symbolic(lengths) else lengths, **options)


def _index(original: Callable[[object], int], value: object) -> Length:
    """The primitive takes symbolic padding, but `conv_general_dilated` insists on integers. So does an FFT's `n`."""
    return value if is_symbolic(value) else original(value)


def _parse_indices(original: Callable[..., T], indices: tuple[object, ...], shape: tuple[Length, ...]) -> T:
    """JAX takes a symbolic size as the bound of a slice, but not in `x[n - 1]`."""
    return original(tuple(jnp.asarray(index) if is_symbolic(index) else index for index in indices), shape)


def _scan_length(original: Callable[..., Length], xs: Arrays, types: Sequence[object], length: Length | None) -> Length:
    """JAX makes a plain integer of the `length` that `scan` is given."""
    if length is None or not (is_symbolic(length) or _is_ragged(*xs)):
        return original(xs, types, length)
    found = original(xs, types, None) if xs else length
    return found if 0 <= length <= found <= length else original(xs, types, length)  # An order becomes a guard.


def install() -> None:
    replace("lax.lax", "_const", _constant)
    replace("lax.lax", "_reduce_jvp", _reduction_jvp)
    replace("lax.control_flow", "associative_scan", _associative_scan)  # As `ufunc.accumulate` calls it.
    replace("lax.control_flow.loops", "_infer_scan_length", _scan_length)
    replace("lax.utils", "int_dtype_for_dim", _index_dtype, for_guards=True)
    replace("lax.utils", "int_dtype_for_shape", _index_dtype, for_guards=True)
    replace("lax.fft", "_rfft_transpose", _marked(fourier.rfft_transpose))
    replace("lax.fft", "_irfft_transpose", _marked(fourier.irfft_transpose))
    replace("random.core", "_shuffle", _shuffle)
    replace("numpy.indexing", "_parse_indices", _parse_indices)
    replace("numpy.lax_numpy", "_squeeze", _squeeze)
    replace("numpy.lax_numpy", "_arange_dynamic", _arange)
    replace("numpy.lax_numpy", "_split", _split)
    replace("numpy.hijax", "searchsorted", _search)
    replace("numpy.hijax", "searchsorted_via_expand", _search)
    replace("nn.functions", "_get_window_mask", _window_mask)
    replace("cudnn.fused_attention_stablehlo", "check_is_flash_attention", _at_even_lengths)
    patches.replace_for("numpy.lax_numpy", "core", "concrete_or_error", _concrete)
    patches.replace_for("numpy.window_functions", "core", "concrete_or_error", _concrete)
    patches.replace_for("lax.convolution", "operator", "index", _index)
    patches.replace_for("numpy.fft", "operator", "index", _index)
    for primitive in (lax.cumprod_p, lax.cummax_p, lax.cummin_p, lax.cumlogsumexp_p):
        rule = private.ad.primitive_jvps[primitive]
        if isinstance(rule, functools.partial) and "combine_fn" in rule.keywords:
            substitute = functools.partial(_cumulative_jvp, rule.keywords["combine_fn"])
            private.ad.primitive_jvps[primitive] = patches.when_observed(substitute, rule)
