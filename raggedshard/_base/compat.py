"""The only module that touches unstable parts of JAX. It probes for features, never for versions."""

import contextlib
import functools
import math
import operator
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import config, core, source_info_util, util
from jax._src import mesh as mesh_lib
from jax._src.export import shape_poly
from jax._src.interpreters import ad, partial_eval
from jax._src.lax import convolution
from jax._src.nn import initializers
from jax.extend import backend
from jax.extend import core as public

from raggedshard._base import sizes
from raggedshard._base.sizes import Size

_Dim: Any = shape_poly._DimExpr
Tracer = core.Tracer
NO_MESH = jax.sharding.AbstractMesh((), ())
Jaxpr, ClosedJaxpr = public.Jaxpr, vars(public).get("ClosedJaxpr", public.Jaxpr)


def tracing() -> bool:
    """Whether the caller is under `jit`, `grad` or another transformation."""
    return not core.trace_state_clean()


def in_forward_mode(tree: Any) -> bool:
    """Whether `jax.jvp` is being applied to any leaf. Reverse mode has a tracer of its own."""
    direct = getattr(config, "use_direct_linearize", None)
    if not isinstance(core.trace_ctx.trace, ad.JVPTrace) or (direct is not None and not direct.value):
        return False
    return any(isinstance(leaf, ad.JVPTracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def scoped(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give the variable a value within a block, as JAX does with its settings."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Step out of every transformation."""
    return core.eval_context()


def where_made(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Emit operations on `value` alone beside it, which may be outside the loop that is being traced."""
    if isinstance(value, partial_eval.DynamicJaxprTracer) and value._trace.is_valid():
        return core.set_current_trace(value._trace)
    return contextlib.nullcontext()


def trace_settings() -> Hashable:
    """All that `jit` keys its traces on, but the mesh in scope: ours are made without it."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return config.trace_context()


def clear_with_jax(cache: Any) -> None:
    """Have `jax.clear_caches()` call its `cache_clear`."""
    util.register_cache(cache, "raggedshard")


def current_mesh() -> jax.sharding.Mesh | None:
    """The mesh of `jax.set_mesh`. The public getter refuses to answer under `jit`."""
    mesh = mesh_lib.get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


def key_shape(dtype: Any) -> tuple[int, ...]:
    """The trailing shape of the `uint32` data behind keys of this dtype."""
    return tuple(dtype._impl.key_shape)


def wrap_keys(data: Any, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=dtype._impl)


def _partitionable(eqn: Any) -> bool:
    """The setting under which the equation was traced, which the function itself may have changed."""
    with eqn.ctx.manager:
        return config.threefry_partitionable.value


def has_positional_bits(eqn: Any) -> bool:
    """Whether the equation's keys give bits that depend on an element's linear index alone."""
    return eqn.invars[0].aval.dtype._impl.name == "threefry2x32" and _partitionable(eqn)


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Newer JAX has no separate closed type."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (Jaxpr, ClosedJaxpr))


def eval_jaxpr(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    return core.eval_jaxpr(jaxpr, consts, *args)


def bind(eqn: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Apply an equation's primitive to new operands, keeping the user's line for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    line = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with line, config.threefry_partitionable(_partitionable(eqn)):
        return eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))


def struct_of(aval: Any) -> jax.ShapeDtypeStruct:
    """What to trace with to get this type again."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def expand(eqn: Any) -> Any:
    """The jaxpr of ordinary primitives that a high-level one, such as `searchsorted`, stands for."""
    avals = [struct_of(var.aval) for var in eqn.invars]
    return jax.make_jaxpr(lambda *args: eqn.primitive.to_lojax(*args, **eqn.params))(*avals)


def frames_of(eqn: Any) -> list[tuple[str, int]]:
    """The file and line of each call that led to an equation, innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_equinox_error(callback: Any) -> bool:
    """Whether a `pure_callback` is the one with which `eqx.error_if` raises."""
    return getattr(getattr(callback, "callback_func", None), "__module__", None) == "equinox._errors"


def is_symbolic(dim: Any) -> bool:
    return isinstance(dim, _Dim)


def symbolic_lengths(count: int) -> tuple[Any, ...]:
    """Fresh symbolic sizes, in a scope of their own."""
    return tuple(jax.export.symbolic_shape(",".join(f"n{i}" for i in range(count)))) if count else ()


class SymbolicMath:
    """What `sizes.evaluate` needs of NumPy, for symbolic sizes."""

    maximum = staticmethod(core.max_dim)
    minimum = staticmethod(core.min_dim)


def to_size(dim: Any) -> Size:
    """Translate an integer, or an expression over `symbolic_lengths`."""
    if not isinstance(dim, _Dim):
        return int(dim)
    total: Size = 0
    for term, coefficient in dim._sorted_terms:
        product: Size = int(coefficient)
        for factor, exponent in term._factors:
            if factor.var is not None:
                base = sizes.symbol(int(factor.var[1:]))
            else:
                base = (factor.operation, *map(to_size, factor.operands))
            for _ in range(exponent):
                product = sizes.mul(product, base)
        total = sizes.add(total, product)
    return total


class SizeObserver(Protocol):
    """Answers the questions about symbolic sizes that JAX cannot, or answers wrongly."""

    scope: Any

    def is_zero(self, dim: Any, caller: FrameType) -> bool | None:
        """`None` leaves the answer to JAX."""
        ...

    def is_nonnegative(self, dim: Any) -> bool: ...

    def settles_extremes(self) -> bool: ...

    def hashed(self, caller: FrameType) -> None: ...

    def made_float(self, value: Any, operation: str, other: Any) -> Any: ...


_observer: ContextVar[SizeObserver | None] = ContextVar("observer", default=None)
_installing = threading.Lock()


def observing(observer: SizeObserver | None) -> contextlib.AbstractContextManager[None]:
    """Send this thread's questions about sizes in `observer.scope` to `observer`."""
    if observer is not None:
        with _installing:
            _install_hooks()
    return scoped(_observer, observer)


def _hook(name: str, handler: Callable[..., Any], original: Callable[..., Any]) -> None:
    def method(self: Any, *args: Any) -> Any:
        observer = _observer.get()
        if observer is None or self.scope is not observer.scope:
            return original(self, *args)
        with scoped(_observer, None):  # JAX's own reasoning about sizes is not observed.
            return handler(observer, sys._getframe(1), original, self, *args)

    setattr(_Dim, name, method)


def _stop_folding() -> None:
    # Under `ensure_compile_time_eval`, an operation that involves a symbolic size cannot be evaluated.
    # The context manager restores the setting when its block ends.
    if config.eager_constant_folding.value:
        config.eager_constant_folding.set_local(False)


class _Fan:
    """An initialiser's fan: a float made from symbolic sizes, so traced, but known to be positive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __add__(self, other: "_Fan") -> "_Fan":
        return _Fan(self.value + other.value)

    def __mul__(self, other: "_Fan") -> "_Fan":
        return _Fan(self.value * other.value)

    def __truediv__(self, other: float) -> "_Fan":
        return _Fan(self.value / other)

    def __pow__(self, other: float) -> "_Fan":
        return _Fan(self.value**other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / self.value

    def __ne__(self, other: Any) -> Any:
        return other == 0 or self.value != other


def _positive_fans(original: Callable[..., Any], shape: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """`variance_scaling` asks whether a fan is 0, which a plain tracer cannot answer."""
    fans = original(shape, *args, **kwargs)
    positive = _observer.get() is not None and all(is_symbolic(dim) or dim > 0 for dim in shape)
    return tuple(map(_Fan, fans)) if positive and any(isinstance(fan, Tracer) for fan in fans) else fans


@functools.cache
def _install_hooks() -> None:
    """Wrap the size type's methods, once. They behave as before for anything that is not observed."""

    def equal(observer: SizeObserver, caller: FrameType, original: Any, dim: Any, other: Any) -> Any:
        if isinstance(other, (float, np.floating)) and float(other).is_integer():
            other = int(other)
        if core.is_constant_dim(other) or (is_symbolic(other) and getattr(other, "scope", None) is dim.scope):
            difference = dim - other
            answer = observer.is_zero(difference, caller) if is_symbolic(difference) else None
            if answer is not None:
                return answer
        elif isinstance(other, jax.Array) or hasattr(other, "__array__"):
            # JAX would answer False whatever the array holds; Python then asks the array.
            return NotImplemented if observer.is_zero(0, caller) is not None else False
        return original(dim, other)

    def unequal(observer: SizeObserver, caller: FrameType, _: Any, dim: Any, other: Any) -> Any:
        answer = equal(observer, caller, plain_equal, dim, other)
        return answer if answer is NotImplemented else not answer

    def truth(observer: SizeObserver, caller: FrameType, _: Any, dim: Any) -> bool:
        return not observer.is_zero(dim, caller)

    def order(gap: Callable[[Any, Any], Any], to_integer: Callable[[float], int]) -> Callable[..., Any]:
        def handler(observer: SizeObserver, _: FrameType, original: Any, dim: Any, other: Any) -> Any:
            if isinstance(other, float) and math.isfinite(other):
                other = to_integer(other)
            if not (core.is_constant_dim(other) or is_symbolic(other)):
                return NotImplemented if isinstance(other, jax.Array) else original(dim, other)
            _stop_folding()
            try:
                return original(dim, other)
            except core.InconclusiveDimensionOperation:
                return observer.is_nonnegative(gap(dim, other))

        return handler

    def extreme(sign: int) -> Callable[..., Any]:
        def handler(observer: SizeObserver, _: FrameType, original: Any, dim: Any, other: Any) -> Any:
            _stop_folding()
            result = original(dim, other)
            if not observer.settles_extremes() or result == dim or result == other:
                return result
            return dim if observer.is_nonnegative(sign * (dim - other)) else other

        return handler

    def arithmetic(operation: str) -> Callable[..., Any]:
        def handler(observer: SizeObserver, caller: FrameType, original: Any, dim: Any, other: Any, *rest: Any) -> Any:
            if not (isinstance(other, (int, float)) or is_symbolic(other)):
                return original(dim, other, *rest)
            divisor = dim if operation.startswith("r") else other
            if operation.endswith(("div", "mod")) and is_symbolic(divisor) and observer.is_zero(divisor, caller):
                raise ZeroDivisionError("division by zero")
            if operation == "pow" and not is_symbolic(other) and (isinstance(other, float) or other < 0):
                result = (dim * 1.0) ** other
            else:
                result = original(dim, other, *rest)
            return observer.made_float(result, operation, other) if isinstance(result, Tracer) else result

        return handler

    def hashed(observer: SizeObserver, caller: FrameType, original: Any, dim: Any) -> int:
        observer.hashed(caller)
        return original(dim)

    def index(value: Any) -> Any:
        return value if _observer.get() is not None and is_symbolic(value) else operator.index(value)

    # The primitive takes symbolic padding, but `conv_general_dilated` insists on integers, and the
    # derivative of every strided convolution goes through it.
    if getattr(convolution, "operator", None) is operator:
        convolution.operator = types.SimpleNamespace(**{**vars(operator), "index": index})  # pyright: ignore

    if hasattr(initializers, "_compute_fans"):
        initializers._compute_fans = functools.partial(_positive_fans, initializers._compute_fans)

    plain_equal = _Dim.__eq__
    handlers = {
        "__hash__": hashed,
        "__eq__": equal,
        "__ne__": unequal,
        "__ge__": order(lambda a, b: a - b, math.ceil),
        "__le__": order(lambda a, b: b - a, math.floor),
        "__gt__": order(lambda a, b: a - b - 1, math.floor),
        "__lt__": order(lambda a, b: b - a - 1, math.ceil),
        "max": extreme(1),
        "rmax": extreme(1),
        "min": extreme(-1),
        "rmin": extreme(-1),
    }
    for operation in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        handlers |= {f"__{name}__": arithmetic(name) for name in (operation, f"r{operation}")}
    for name, handler in handlers.items():
        _hook(name, handler, getattr(_Dim, name))
    _hook("__bool__", truth, getattr(_Dim, "__bool__", lambda _: True))


def bound_axes() -> tuple[Hashable, ...]:
    """The axis names that enclosing `shard_map`s, `pmap`s and `vmap`s have bound."""
    return tuple(core.get_axis_env().axis_sizes)


def runs_on_cpu(fn: Callable[[], Any]) -> bool:
    """Whether a small program compiles and runs. It bypasses JAX's caches and counts of compiles."""
    try:
        with eagerly(), jax.sharding.use_abstract_mesh(NO_MESH):
            module = jax.jit(fn).trace().lower(lowering_platforms=("cpu",)).as_text()
        device = jax.local_devices(backend="cpu")[0]
        options = backend.get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
        jax.block_until_ready(device.client.compile_and_load(module, [device], options).execute([]))
    except Exception:
        return False
    return True
