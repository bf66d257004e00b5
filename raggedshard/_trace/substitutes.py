"""Functions of JAX that insist on integer sizes and need not. While a trace is observed, these take their place.

Each is optional. If JAX has moved the original, a function that uses it merely runs at exact shapes.
"""

import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._jax import private
from raggedshard._jax.compat import is_symbolic
from raggedshard._trace import hooks, numbers

# They ask for a plain integer, and then only compare it and make an iota of it.
_TAKE_SIZES = {"diag_indices", "indices", "bartlett", "blackman", "hamming", "hanning", "kaiser"}
_COMPARATORS = {"left": "_sort_le_comparator", "right": "_sort_lt_comparator"}


def _when_observed(substitute: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`substitute` is given the original first."""

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if hooks.observer() is None else substitute(original, *args, **kwargs)

    return dispatch


def _replace(module: str, name: str, substitute: Callable[..., Any], *, for_guards: bool = False) -> None:
    if (original := private.find(module, name, for_guards=for_guards)) is not None:
        setattr(private.find(module), name, _when_observed(substitute, original))


def _is_ragged(*arrays: Any) -> bool:
    return any(is_symbolic(dim) for array in arrays for dim in getattr(array, "shape", ()))


def _concrete(original: Any, force: Any, val: Any, *context: Any, **named: Any) -> Any:
    if is_symbolic(val) and sys._getframe(2).f_code.co_qualname.partition(".")[0] in _TAKE_SIZES:
        return val
    return original(force, val, *context, **named)


def _constant(original: Any, example: Any, val: Any) -> Any:
    """For the size of a `vmap`, in `psum` and `pmean`."""
    if not is_symbolic(val):
        return original(example, val)
    return val * type(example)(1) if type(example) in (int, float) else jnp.asarray(val, jnp.result_type(example))


def _unchecked(original: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX's own code, without its refusal of symbolic sizes. Guards serve for what it goes on to ask."""
    if not _is_ragged(*args):
        return original(*args, **kwargs)
    plain = inspect.unwrap(original)
    checks = dict.fromkeys(("is_constant_dim", "is_constant_shape"), lambda _: True)
    space = plain.__globals__ | {"core": types.SimpleNamespace(**vars(plain.__globals__["core"]) | checks)}
    return types.FunctionType(plain.__code__, space, None, plain.__defaults__, plain.__closure__)(*args, **kwargs)


def _arange(original: Any, start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    """With fractions, as for the times of an STFT's frames."""
    if all(is_symbolic(x) or isinstance(x, (int, np.integer)) for x in (start, stop, step)):
        return original(start, stop, step, dtype)
    count = numbers.steps_between(start, stop, step)
    if count is None or dtype not in (np.float32, np.float64):
        return original(start, stop, step, dtype)
    return jnp.asarray(start, dtype) + jnp.asarray(step, dtype) * lax.iota(dtype, count)


def _split(original: Any, name: str, array: Any, sections: Any, axis: int = 0) -> Any:
    """Into parts that differ by at most one, whatever the remainder."""
    if name != "array_split" or type(sections) is not int or sections < 1 or not is_symbolic(np.shape(array)[axis]):
        return original(name, array, sections, axis)
    lengths = [(array.shape[axis] + later) // sections for later in reversed(range(sections))]
    starts = itertools.accumulate(lengths, initial=0)
    widths = [(-at, at + n - array.shape[axis], 0) for at, n in zip(starts, lengths)]
    return [_pad(array, axis % array.ndim, width, jnp.zeros_like(array, shape=())) for width in widths]


def _search(original: Any, table: Any, query: Any, /, *, side: str = "left", **options: Any) -> Any:
    """Bisection. Once it has closed in on a position, further steps change nothing."""
    goes_left = private.find("lax.lax", _COMPARATORS.get(side, "?"))
    bisects = options.get("method", "scan") in ("scan", "scan_unrolled") and table.dtype == query.dtype
    if not (goes_left and bisects and table.ndim == 1 and _is_ragged(table) and table.shape[0] > 0):
        return original(table, query, side=side, **options)
    (count,), table, query = table.shape, lax.stop_gradient(table), lax.stop_gradient(query)

    def halve(ends: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
        low, high = ends
        middle = low + lax.shift_right_logical(high - low, np.int32(1))
        left = goes_left(query, table.at[middle].get(mode="clip"))
        return (lax.select(left, low, middle), lax.select(left, middle, high)), None

    ends = jnp.zeros(query.shape, np.int32), jnp.full(query.shape, count, np.int32)
    return lax.scan(halve, ends, length=hooks.observer().halvings(count))[0][1].astype(options.get("dtype", np.int32))


def _associative_scan(original: Any, fn: Any, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """It combines the same pairs as JAX, and so rounds alike. For a short item, the upper levels are empty."""
    leaves = jax.tree.leaves(elems)
    if not any(is_symbolic(np.shape(leaf)[axis]) for leaf in leaves):
        return original(fn, elems, reverse, axis)
    axis, length = axis % leaves[0].ndim, leaves[0].shape[axis]
    if any(leaf.shape[axis] != length for leaf in leaves):
        raise ValueError("The arrays of an associative scan differ in length.")

    if any(jax.typeof(leaf).weak_type for leaf in leaves) and length < 2:
        return elems  # Longer ones lose their weak type.
    levels = hooks.observer().halvings(length)

    def cut(x: Any, first: int, count: Any) -> Any:
        return _pad(x, axis, (-first, first + count - x.shape[axis], 0))

    def with_lengths(x: Any, *lengths: Any, replaced: int = 1) -> Any:
        return lax.reshape(x, (*x.shape[:axis], *lengths, *x.shape[axis + replaced :]))

    def alternate(tree: Any, first: int, count: Any) -> Any:
        pairs = jax.tree.map(lambda x: with_lengths(cut(x, first, 2 * count), count, 2), tree)
        return jax.tree.map(lambda x: lax.index_in_dim(x, 0, axis + 1, keepdims=False), pairs)

    def interleave(x: Any, even: Any, odd: Any) -> Any:
        count = odd.shape[axis]
        pairs = with_lengths(jnp.stack([odd, cut(even, 0, count)], axis + 1), 2 * count, replaced=2)
        merged = cut(lax.concatenate([cut(x, 0, 1), pairs], axis), 0, x.shape[axis])
        if not jnp.issubdtype(x.dtype, np.inexact):
            return merged
        zero = np.zeros((), x.dtype)  # JAX interleaves by adding zeros, which makes negative zeros positive.
        return lax.add(merged, lax.select(jnp.asarray(x.shape[axis]) > 1, zero, -zero))

    def prefixes(tree: Any, span: int) -> Any:
        """Of elements that each combine `span` of the original ones."""
        if 2 * span == 2**levels:
            return tree
        pairs, rest = (jax.core.max_dim(0, (length - before) // (2 * span)) for before in (0, span))
        odd = prefixes(fn(alternate(tree, 0, pairs), alternate(tree, 1, pairs)), 2 * span)
        even = fn(jax.tree.map(lambda x: cut(x, 0, rest), odd), alternate(tree, 2, rest))
        return jax.tree.map(interleave, tree, even, odd)

    def flipped(tree: Any) -> Any:
        return jax.tree.map(lambda x: lax.rev(x, [axis]), tree) if reverse else tree

    return flipped(prefixes(flipped(elems), 1))


def _reduction_jvp(original: Any, combine: Any, initial: Any, primals: Any, tangents: Any, axes: Any) -> Any:
    """For `prod` and `lax.reduce`. Each step combines the two halves of what is left."""
    if not _is_ragged(*primals):
        return original(combine, initial, primals, tangents, axes)
    shape = primals[0].shape
    kept, total = [axis for axis in range(len(shape)) if axis not in axes], math.prod(shape[axis] for axis in axes)
    steps = hooks.observer().halvings(total) if is_symbolic(total) else int(total).bit_length()
    for _ in range(1 + len(kept)):
        combine = jax.vmap(combine)

    def window(xs: Any, first: Any, count: Any) -> list[Any]:
        return [_pad(x, 0, (-first, first + count - x.shape[0], 0), value) for x, value in zip(xs, initial)]

    def reduce(*xs: Any) -> tuple[Any, ...]:
        xs = tuple(lax.reshape(x, (total, *(shape[axis] for axis in kept)), (*axes, *kept)) for x in xs)
        for step in range(1, steps + 1):
            half, several = (total + 2**step - 1) // 2**step, jnp.asarray(xs[0].shape[0]) > 1
            left = window(xs, 0, half)
            xs = tuple(lax.select(several, *pair) for pair in zip(combine(*left, *window(xs, half, half)), left))
        return tuple(lax.squeeze(x, [0]) for x in window(xs, 0, 1))

    return jax.jvp(reduce, tuple(primals), tuple(tangents))


def _window_mask(original: Any, queries: Any, keys: Any, window: tuple[int, int]) -> Any:
    """For the `local_window_size` of `jax.nn.dot_product_attention`."""
    if not (is_symbolic(queries) or is_symbolic(keys)):
        return original(queries, keys, window)
    query, key = (lax.broadcasted_iota(np.int32, (1, 1, queries, keys), axis) for axis in (2, 3))
    return (query - key <= window[0]) & (key - query <= window[1])


def _at_even_lengths(original: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """cuDNN's checks, for lengths such as the kernel will be given: its masking rule pads them to even ones."""
    shapes = ([2 if is_symbolic(dim) else dim for dim in x.shape] for x in (query, key, value))
    return original(*(jax.ShapeDtypeStruct(shape, query.dtype) for shape in shapes), *args, **kwargs)


def _pad(x: Any, axis: int, width: tuple[Any, Any, int], value: Any = None) -> Any:
    value = np.zeros((), x.dtype) if value is None else value
    return lax.pad(x, value, [width if other == axis else (0, 0, 0) for other in range(x.ndim)])


def _narrow(dim: Any) -> Any:
    return 1 if is_symbolic(dim) else dim


def install() -> None:
    _replace("core", "concrete_or_error", _concrete)
    _replace("lax.lax", "_const", _constant)
    _replace("lax.lax", "_reduce_jvp", _reduction_jvp)
    _replace("random.core", "_shuffle", _unchecked)
    _replace("numpy.lax_numpy", "_squeeze", _unchecked)
    _replace("numpy.lax_numpy", "_arange_dynamic", _arange)
    _replace("numpy.lax_numpy", "_split", _split)
    _replace("nn.functions", "_get_window_mask", _window_mask)
    _replace("cudnn.fused_attention_stablehlo", "check_is_flash_attention", _at_even_lengths)
    for name in ("searchsorted", "searchsorted_via_expand"):
        _replace("numpy.hijax", name, _search)

    # Under x64 JAX indexes a symbolic axis in 64 bits, and an axis of any length that a slab can hold in 32.
    _replace("lax.utils", "int_dtype_for_dim", lambda f, d, **k: f(_narrow(d), **k), for_guards=True)
    _replace("lax.utils", "int_dtype_for_shape", lambda f, s, **k: f(tuple(map(_narrow, s)), **k), for_guards=True)

    # Modules import it by name, so it is replaced inside the wrapper that they all hold.
    for cell in getattr(lax.associative_scan, "__closure__", None) or ():
        if cell.cell_contents is getattr(lax.associative_scan, "__wrapped__", None):
            cell.cell_contents = _when_observed(_associative_scan, cell.cell_contents)

    # The primitive takes symbolic padding, but `conv_general_dilated` insists on integers, and the
    # derivative of every strided convolution goes through it.
    if private.find("lax.convolution", "operator") is operator:
        index = _when_observed(lambda original, value: value if is_symbolic(value) else original(value), operator.index)
        private.find("lax.convolution").operator = types.SimpleNamespace(**vars(operator) | {"index": index})
