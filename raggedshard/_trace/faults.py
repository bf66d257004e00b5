"""Keep the faults that `_jax/xla_bugs.py` lists out of what is compiled for a CPU."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.typing import ArrayLike, DTypeLike

from raggedshard._jax import compat, origins, xla_bugs
from raggedshard._jax.calls import as_call
from raggedshard._jax.types import ClosedJaxpr
from raggedshard._trace.race import is_large, without_race
from raggedshard._trace.walk import Rewrites, dtype_of, is_ragged, rewrite, rewrite_inside, shape_of

T = TypeVar("T")


def without_faults(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, to be called under `jit`. Its derivatives are unchanged, and leaves that are no arrays pass through."""

    def mended(jaxpr: ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        done: Rewrites = {}

        def throughout(eqn: JaxprEqn) -> JaxprEqn:
            return eqn if eqn.primitive.name == "pallas_call" else _restated(rewrite_inside(eqn, throughout, done))

        return without_race(rewrite(jaxpr, throughout, done))

    return _changed(fn, mended) if xla_bugs.SKIPS_NAN or xla_bugs.OVERWRITES_UNREAD_ROWS else race_free(fn)


def race_free(fn: Callable[..., T]) -> Callable[..., T]:
    """As `without_faults`, for code from the interpreter, which avoids the other faults as it emits each equation."""
    return _changed(fn, without_race) if xla_bugs.RACES_IN_SUMS else fn


def _changed(fn: Callable[..., T], change: Callable[[ClosedJaxpr], Jaxpr | ClosedJaxpr]) -> Callable[..., T]:
    """`fn`, to be called under `jit`, with `change` applied to its jaxpr."""

    @functools.wraps(fn, updated=())
    def wrapped(*args: object) -> T:
        if not compat.tracing() or jax.config.values["jax_disable_jit"]:  # `debug_nans` reruns eagerly.
            return fn(*args)
        traced, types, static = eqx.filter_make_jaxpr(fn)(*args)
        arrays = list(filter(eqx.is_array, jax.tree.leaves(args)))
        results = compat.eval_jaxpr(*compat.open_jaxpr(change(traced)), arrays)
        results = [x if eqx.is_array(x) else jnp.asarray(x) for x in results]  # A literal comes as a Python number.
        return eqx.combine(jax.tree.structure(types).unflatten(results), static)

    return wrapped


def skips_nan(name: str, dtype: DTypeLike) -> bool:
    """Whether the primitive of that name may, given enough elements."""
    floats = (np.float16, jnp.bfloat16, np.float32, np.float64)
    return xla_bugs.SKIPS_NAN and name in ("reduce_max", "reduce_min") and dtype in floats


def may_lose_nan(eqn: JaxprEqn) -> bool:
    """JAX's softmax and `logsumexp` keep their fast maximum, since the NaN reaches their sum anyway."""
    name = eqn.primitive.name
    return name.startswith("reduce_m") and skips_nan(name, dtype_of(eqn.invars[0])) and not origins.is_in_softmax(eqn)


def read_first(name: str, args: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    """The operands of the primitive `name`. If it writes one window, that is computed in full beforehand.

    Otherwise both halves of `x.at[1:].set(x[:-1])` may become one loop, which reads rows that it has overwritten.
    """
    at = _window_at(name, map(np.shape, args))
    if at is None:
        return args
    return [*args[:at], lax.platform_dependent(args[at], cpu=_stored, default=lambda x: x), *args[at + 1 :]]


def cropped_first(x: jax.Array, params: dict[str, Any]) -> tuple[jax.Array, dict[str, Any]]:
    """A convolution's input and parameters, with no negative padding before the input."""
    if not _crops(params):
        return x, params
    widths = [(0, 0, 0)] * x.ndim
    for axis, pair, spread in zip(params["dimension_numbers"].lhs_spec[2:], params["padding"], params["lhs_dilation"]):
        widths[axis] = (*pair, spread - 1)
    plain = {"padding": ((0, 0),) * (x.ndim - 2), "lhs_dilation": (1,) * (x.ndim - 2)}
    return lax.pad(x, np.zeros((), x.dtype), widths), params | plain


def _crops(params: dict[str, Any]) -> bool:
    return xla_bugs.MISREADS_CROPS and any(low < 0 for low, _ in params["padding"])


def _window_at(name: str, shapes: Iterable[tuple[int, ...]]) -> int | None:
    """Which operand is at risk."""
    if not (xla_bugs.OVERWRITES_UNREAD_ROWS and name.startswith(("scatter", "dynamic_update_slice"))):
        return None
    shapes = list(shapes)
    if name == "dynamic_update_slice":
        return 1 if math.prod(shapes[1]) > 1 else None
    return 2 if math.prod(shapes[1][:-1]) == 1 and math.prod(shapes[2]) > 1 else None


def _stored(update: jax.Array) -> jax.Array:
    """Through a branch that is always taken. A barrier alone is gone by the time the compiler fuses."""
    return lax.cond(lax.optimization_barrier(np.True_), lambda x: x, lambda x: lax.rev(x, range(x.ndim)), update)


def _restated(eqn: JaxprEqn) -> JaxprEqn:
    """An equation with symbolic sizes is left to the interpreter."""
    name = eqn.primitive.name
    if may_lose_nan(eqn) and not is_ragged(eqn) and is_large(eqn.invars[0]):
        return as_call(eqn, functools.partial(_keeping_nan, eqn))
    if name.startswith(("scatter", "dynamic")) and not is_ragged(eqn) and _window_at(name, map(shape_of, eqn.invars)):
        return as_call(eqn, lambda *args: compat.bind(eqn, read_first(name, args), eqn.params))
    if name == "conv_general_dilated" and not is_ragged(eqn) and _crops(eqn.params):
        return as_call(eqn, functools.partial(_convolved, eqn))
    return eqn


def _convolved(eqn: JaxprEqn, x: jax.Array, kernel: jax.Array) -> jax.Array:
    x, params = cropped_first(x, eqn.params)
    return compat.bind(eqn, [x, kernel], params)


def _keeping_nan(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    """The interpreter's general reduction will not do: it has another derivative, and cannot be split over devices."""

    def plain(x: jax.Array) -> jax.Array:
        return compat.bind(eqn, [x], eqn.params)

    def checked(x: jax.Array) -> jax.Array:
        is_clean = lax.reduce_and(x == x, eqn.params["axes"]).astype(x.dtype)
        return plain(x) * (is_clean / is_clean)

    return lax.platform_dependent(x, cpu=checked, default=plain)
