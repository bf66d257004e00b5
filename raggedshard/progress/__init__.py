"""`lax.scan` and `lax.fori_loop`, with a progress bar per device."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from raggedshard._core.axes import AxisName, mapped_axes
from raggedshard._core.errors import RaggedError
from raggedshard.progress._bars import Bars
from raggedshard.progress._meter import UNTOLD, Meter, device_axes

__all__ = ["fori_loop", "scan"]

_nested = contextvars.ContextVar("nested", default=False)
_loops: weakref.WeakKeyDictionary[Callable[..., object], dict[Hashable, "_Loop"]] = weakref.WeakKeyDictionary()


class _Count(NamedTuple):
    """Carried beside the caller's own state."""

    told: jax.Array
    done: jax.Array
    total: jax.Array

    @classmethod
    def of(cls, total: ArrayLike) -> "_Count":
        total = jnp.asarray(total, int)
        zero = total * 0  # Inside `shard_map`, it varies over the same axes as the total.
        return cls(zero + UNTOLD, zero, total)


class _Loop:
    """A body that counts its steps. A step is reported when the next begins, and the last when the loop ends."""

    def __init__(self, body: Callable[[], Any], meter: Meter) -> None:
        self.body = body  # Gives the caller's function, to which it may refer weakly.
        self._meter = meter
        self._inner = _nested.get()

        def scan_step(carry: tuple[_Count, object], x: object) -> tuple[tuple[_Count, object], object]:
            count, result = self._step(carry[0], carry[1], x)
            if not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError(f"scan body output must be a pair, got {result!r}.")
            return (count, result[0]), result[1]

        self.scan_step = scan_step
        self.fori_step = lambda i, carry: self._step(carry[0], i, carry[1])
        self.end = jax.jit(lambda count: meter.flush(*count))

    def _step(self, count: _Count, *args: object) -> tuple[_Count, object]:
        # Only an inner loop is tied to its state: a loop over tangents could not be transposed if it were.
        told = self._meter.advance(*count, args if self._inner else None)
        token = _nested.set(True)
        try:
            return _Count(told, count.done + 1, count.total), self.body()(*args)
        finally:
            _nested.reset(token)


def _loop_for(body: Callable[..., object], desc: str | None, axis_name: AxisName) -> _Loop:
    """The same for as long as `body` lives, so that `lax` compiles no more often than it would for `body`."""
    if not callable(body):
        raise TypeError(f"The loop's body must be callable; got a {type(body).__name__}.")
    if desc is not None and not isinstance(desc, str):
        raise RaggedError(f"desc must be a string or None; got {desc!r}.")
    axes = device_axes() if axis_name is None else mapped_axes(axis_name)
    meter = Meter(Bars(desc, "step", numbered=bool(axes), leave=not _nested.get()), axes)
    with contextlib.suppress(TypeError):  # It cannot be hashed, or weakly referred to.
        loop = _loops.setdefault(body, {}).setdefault((desc, axes, _nested.get()), _Loop(weakref.ref(body), meter))
        if loop.body() is body:  # Bound methods are equal without being one, and another may not live long enough.
            return loop
    return _Loop(lambda: body, meter)


def _length(xs: object, length: int | None) -> int | None:
    """`None` if the arguments give none, or disagree."""
    lengths = [np.shape(x)[0] if np.ndim(x) else None for x in jax.tree.leaves(xs)]
    if length is not None:
        lengths.append(length)
    return lengths[0] if lengths and all(other == lengths[0] for other in lengths[1:]) else None


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    desc: str | None = None,
    axis_name: AxisName = None,
) -> tuple[Any, Any]:
    """`lax.scan`, with a progress bar per device on stderr.

    >>> total, before = rs.progress.scan(lambda total, x: (total + x, total), 0, jnp.arange(4), desc="adding")
    >>> int(total), before.tolist()
    (6, [0, 0, 1, 3])

    It works under `jit`, `grad`, `shard_map`, `pmap` and `vmap`. The other arguments are those of `lax.scan`.

    Args:
        desc: The bars' label.
        axis_name: A mapped axis, or a tuple of them, along which each position gets a bar. By default, all the
            axes of the enclosing `shard_map` or `pmap`.
    """
    loop = _loop_for(f, desc, axis_name)
    total = _length(xs, length)
    if total is None:  # Let `lax` say what is wrong.
        return lax.scan(f, init, xs, length, reverse, unroll, _split_transpose)
    (count, last), ys = lax.scan(
        loop.scan_step, (_Count.of(total), init), xs, length, reverse, unroll, _split_transpose
    )
    loop.end(count)
    return last, ys


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
    desc: str | None = None,
    axis_name: AxisName = None,
) -> Any:
    """`lax.fori_loop`, with a progress bar per device on stderr.

    >>> int(rs.progress.fori_loop(1, 5, lambda i, product: product * i, 1, desc="multiplying"))
    24

    The bounds may be traced, and may differ between devices. Where they differ under `vmap`, the bar follows the
    longest loop. `desc` and `axis_name` are as for `scan`, and the other arguments are those of `lax.fori_loop`.
    """
    loop = _loop_for(body_fun, desc, axis_name)
    if np.ndim(lower) or np.ndim(upper):
        raise RaggedError(f"The bounds must be scalars, but their shapes are {np.shape(lower)} and {np.shape(upper)}.")
    total = jnp.maximum(jnp.asarray(upper, int) - jnp.asarray(lower, int), 0)
    count, last = lax.fori_loop(lower, upper, loop.fori_step, (_Count.of(total), init_val), unroll=unroll)
    loop.end(count)
    return last
