"""Padded and true sizes at one bucket, and the few array operations from which the rules are made.

The invariant: real data is at the front of each axis, and the padding behind it may hold anything.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._core import sizes
from raggedshard._core.leaves import is_key
from raggedshard._core.sizes import Condition, Shape, Size
from raggedshard._jax import compat
from raggedshard._jax.types import Array, Length
from raggedshard._trace.dims import to_size

if TYPE_CHECKING:
    from raggedshard._lower.padded.softmax import NotedValue

Dims: TypeAlias = Sequence[Length]
Scalar: TypeAlias = jax.Array | int  # A true length: a traced int32, unless it is the same for all items.
_Arrays = TypeVar("_Arrays")

# The compiler repeats a size's arithmetic in every fusion that masks, so it is kept to one instruction a step.
_OPERATIONS = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min, "floordiv": lax.div, "mod": lax.rem}
_SIGNED = {"floordiv": jnp.floor_divide, "mod": jnp.mod}


def ragged_axes(dims: Dims, among: Iterable[int] | None = None) -> list[int]:
    axes = range(len(dims)) if among is None else among
    return [axis for axis in axes if compat.is_symbolic(dims[axis])]


def lowest(dtype: np.dtype) -> ArrayLike:
    """The identity of `max`."""
    return _limit(dtype, -1)


def highest(dtype: np.dtype) -> ArrayLike:
    """The identity of `min`."""
    return _limit(dtype, 1)


def _limit(dtype: np.dtype, sign: int) -> ArrayLike:
    if dtype == np.bool_:
        return sign > 0
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(sign * np.inf, sign * np.inf)
    if jnp.issubdtype(dtype, np.floating) and np.isinf(np.array(np.inf).astype(dtype).astype(np.float32)):
        return sign * np.inf
    info = jnp.iinfo(dtype) if jnp.issubdtype(dtype, np.integer) else jnp.finfo(dtype)
    return info.max if sign > 0 else info.min


def _as_array(value: ArrayLike, dtype: np.dtype) -> Array:
    return value if isinstance(value, jax.Array) else np.asarray(value, dtype)


def pad(x: jax.Array, widths: Sequence[tuple[int, int, int]], value: ArrayLike = 0) -> jax.Array:
    """`lax.pad`, which also takes keys, and does nothing where there is nothing to do."""
    if not any(any(width) for width in widths):
        return x
    if is_key(x.dtype):
        data = jax.random.key_data(x)
        return compat.wrap_keys(pad(data, [*widths, *[(0, 0, 0)] * (data.ndim - x.ndim)]), x.dtype)
    if all(low == 0 and high <= 0 and not interior for low, high, interior in widths):
        return lax.slice(x, [0] * x.ndim, [size + high for size, (_, high, _) in zip(x.shape, widths)])
    return lax.pad(x, _as_array(value, x.dtype), widths)


def pad_axis(x: jax.Array, axis: int, width: tuple[int, int, int], value: ArrayLike = 0) -> jax.Array:
    return pad(x, [width if other == axis else (0, 0, 0) for other in range(x.ndim)], value)


def resize(x: jax.Array, shape: Sequence[int], value: ArrayLike = 0) -> jax.Array:
    """Cut or extend each axis at its end."""
    return pad(x, [(0, new - old, 0) for new, old in zip(shape, np.shape(x))], value)


def resize_axis(x: jax.Array, axis: int, size: int, value: ArrayLike = 0) -> jax.Array:
    return pad_axis(x, axis, (0, size - x.shape[axis], 0), value)


def select(mask: ArrayLike, x: jax.Array, other: ArrayLike) -> jax.Array:
    """`x` where `mask`, and elsewhere `other`, which may be a scalar."""
    if not np.ndim(other):
        other = lax.broadcast(_as_array(other, x.dtype), x.shape)
    return lax.select(mask, x, other)


def fenced(x: _Arrays) -> _Arrays:
    """Keep the compiler from fusing what makes these arrays with what reads them.

    A slice at a traced offset needs it. The XLA of JAX 0.10 merges two slices into one and loses the inner clamp,
    so that an index out of range reads whatever lies beyond.
    """
    return lax.optimization_barrier(x)


def take(x: jax.Array, axis: int, index: jax.Array) -> jax.Array:
    """Gather along an axis. An index out of range, as padding may compute, is clamped."""
    return jnp.take(x, index, axis=axis, mode="clip")


class _Transposed(NamedTuple):
    result: jax.Array  # Held, so that its `id` is not reused.
    source: jax.Array
    order: Sequence[int]


class Extent:
    """Turns a symbolic size into its length in a bucket, and into an item's true, traced length.

    An item that `takes_own_steps` is under no plain `vmap`, so its scans can end where it does.
    """

    def __init__(
        self, bucket: Shape, lengths: Sequence[jax.Array], on_cpu: bool, takes_own_steps: bool = False
    ) -> None:
        self.bucket = bucket
        self.lengths = lengths
        self.on_cpu = on_cpu
        self.takes_own_steps = takes_own_steps
        self.zeroed: dict[int, tuple[jax.Array, Dims]] = {}  # By `id`, arrays with zeros in all their padding.
        self.needs: dict[Condition, str] = {}  # What must hold of the true sizes, and what breaks otherwise.
        self.softmax_values: dict[int, NotedValue] = {}  # By `id`.
        self._transposed: dict[int, _Transposed] = {}  # By the result's `id`.
        self._sizes: Callable[[Length], Size] = functools.cache(to_size)
        self._true: dict[Size, Scalar] = {}

    def nested(self, lengths: Sequence[jax.Array] | None = None) -> "Extent":
        """For a body whose traced values must not escape it. Given `lengths`, it reads none from outside either."""
        inner = Extent(self.bucket, self.lengths if lengths is None else lengths, self.on_cpu, self.takes_own_steps)
        inner.needs = self.needs
        inner._sizes = self._sizes
        if lengths is None:
            inner._true = dict(self._true)
            inner.zeroed = dict(self.zeroed)
        return inner

    def note_transpose(self, result: jax.Array, source: jax.Array, order: Sequence[int]) -> None:
        self._transposed[id(result)] = _Transposed(result, source, order)

    def note_zeroed(self, x: jax.Array, dims: Dims) -> None:
        self.zeroed[id(x)] = x, dims

    def is_zeroed(self, x: jax.Array, dims: Dims) -> bool:
        """A slice may return its very operand, with a shorter true length."""
        return id(x) in self.zeroed and self.are_equal(self.zeroed[id(x)][1], dims)

    def are_equal(self, dims: Dims, others: Dims) -> bool:
        """For all items. Unlike `==`, it adds no guard."""
        return list(map(self._sizes, dims)) == list(map(self._sizes, others))

    def require(self, dim: Length, relation: Literal["==", ">="], otherwise: str) -> None:
        """Items for which `dim <relation> 0` is false are not to be run padded."""
        condition = Condition(self._sizes(dim), relation)
        if sizes.symbols_in(condition.size) or not condition.holds(()):
            self.needs[condition] = otherwise

    def padded(self, dim: Length) -> int:
        return sizes.padded(self._sizes(dim), self.bucket)

    def shape(self, dims: Dims) -> Shape:
        return tuple(map(self.padded, dims))

    def bounds(self, dim: Length) -> tuple[int, int]:
        return sizes.bounds(self._sizes(dim), self.bucket)

    def true(self, dim: Length) -> Scalar:
        """An int32 scalar, or a plain integer if `dim` is one."""
        return self._evaluate(self._sizes(dim))

    def _evaluate(self, size: Size) -> Scalar:
        if isinstance(size, int) or size[0] == "sym":
            return sizes.evaluate(size, self.lengths)
        if size in self._true:
            return self._true[size]
        operation = size[0]
        if isinstance(operation, sizes.Function):
            self._true[size] = sizes.evaluate(size, self.lengths, jnp)
        else:
            left, right = map(self._evaluate, size[1:])
            if operation == "mul":
                self._require_int32(size)
            signed = operation in ("floordiv", "mod") and (self._least(size[1]) < 0 or self._least(size[2]) < 1)
            operands = (np.int32(value) if isinstance(value, int) else value for value in (left, right))
            self._true[size] = (_SIGNED if signed else _OPERATIONS)[operation](*operands)
        return self._true[size]

    def _require_int32(self, size: Size) -> None:
        room = sizes.sub(sizes.INT32_MAX, ("max", size, sizes.mul(-1, size)))
        cause = f"a size computed from others overflows int32 ({sizes.spell(size)[:80]})"
        self.needs[Condition(room, ">=")] = f"{cause}; compute it in floating point, from n * 1.0"

    def number(self, dim: Length) -> Scalar:
        """As `true`, for a size used as a value. No array's length bounds it, so its sums may overflow too."""
        for part in sizes.parts(self._sizes(dim)):
            if part[0] == "add":
                self._require_int32(part)
        return self.true(dim)

    def _least(self, size: Size) -> int:
        return sizes.bounds(size, self.bucket)[0]

    def index(self, dim: Length) -> jax.Array:
        return jnp.asarray(self.true(dim), np.int32)

    def mask(self, shape: Shape, dims: Dims, axes: Iterable[int] | None = None) -> jax.Array | None:
        """`True` where an array is real along `axes`; `None` if none of them is ragged."""
        ragged = sorted(ragged_axes(dims, axes))
        if not ragged:
            return None
        # One comparison with a limit per row. With an `and` of a mask per axis, a CPU can take six times as long.
        *outer, inner = ragged
        rows = [shape[axis] for axis in outer]
        limit = lax.broadcast(self.true(dims[inner]), rows)
        for position, axis in enumerate(outer):
            limit = select(lax.lt(lax.broadcasted_iota(np.int32, rows, position), self.true(dims[axis])), limit, 0)
        return lax.lt(lax.broadcasted_iota(np.int32, shape, inner), lax.broadcast_in_dim(limit, shape, outer))

    def fill(self, x: jax.Array, dims: Dims, value: ArrayLike, axes: Iterable[int] | None = None) -> jax.Array:
        """Overwrite the padding along `axes`, by default all of them."""
        if isinstance(value, int) and value == 0 and self.is_zeroed(x, dims):
            return x
        if id(x) in self._transposed and ragged_axes(dims, axes):
            # Masked at its source, so that the compiler can still fold the transpose into what reads it.
            _, source, order = self._transposed[id(x)]
            among = None if axes is None else [order[axis] for axis in axes]
            before = [dims[order.index(axis)] for axis in range(len(order))]
            return lax.transpose(self.fill(source, before, value, among), order)
        real = self.mask(np.shape(x), dims, axes)
        return x if real is None else select(real, x, value)

    def shift(self, x: jax.Array, axis: int, start: Length, size: int, value: ArrayLike = 0) -> jax.Array:
        """`size` elements from the symbolic `start` on, with `value` wherever that is outside `x`."""
        low, high = self.bounds(start)
        if low == high:
            return pad_axis(x, axis, (-low, low + size - x.shape[axis], 0), value)
        # More than `size` elements beyond either end of `x`, all is `value` anyway.
        before = max(0, min(-low, size))
        after = max(0, min(high - x.shape[axis], 0) + size)
        x = pad_axis(x, axis, (before, after, 0), value)
        offset = jnp.maximum(self.true(start) + before, 0)
        return fenced(lax.dynamic_slice_in_dim(x, offset, size, axis, allow_negative_indices=False))
