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
from typing import Any, NoReturn, Protocol

import jax
import numpy as np
from jax._src import config, core, dtypes, source_info_util, util
from jax._src import mesh as mesh_lib
from jax._src.export import shape_poly
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax._src.lax import convolution
from jax._src.lax import utils as lax_utils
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


def length_as_value(symbol: int, scope: Any) -> Any:
    return core.dimension_as_value(jax.export.symbolic_shape(f"n{symbol}", scope=scope)[0])


def scalar_type(dtype: Any, weak_type: bool) -> Any:
    return core.ShapedArray((), dtype, weak_type)


def register_scalar_type(kind: type) -> None:
    """JAX is to take its instances as it takes symbolic sizes, by their `aval` and `dimension_as_value`."""
    core.pytype_aval_mappings[kind] = operator.attrgetter("aval")
    dtypes.register_canonicalize_value_handler(kind, None)


def elementwise_primitive(name: str, lower: Callable[..., Any]) -> Any:
    """Of integer operands of one shape. Its parameters include the result's `dtype` and `weak_type`."""
    primitive = public.Primitive(name)

    def batched(axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, int | None]:
        if all(dim is None for dim in dims):
            return primitive.bind(*args, **params), None
        return primitive.bind(*(batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args, dims)), **params), 0

    primitive.def_impl(lower)
    primitive.def_abstract_eval(lambda x, *_, dtype, weak_type, **__: x.update(dtype=dtype, weak_type=weak_type))
    mlir.register_lowering(primitive, mlir.lower_fun(lower, multiple_results=False))
    batching.fancy_primitive_batchers[primitive] = batched
    return primitive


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

    def compute(self, operation: str, *operands: Any, by_numpy: bool = False) -> Any:
        """For arithmetic whose result is no size."""
        ...


# By NumPy's name, Python's.
OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
OPERATORS |= {"floor_divide": "floordiv", "remainder": "mod", "power": "pow"}

_observer: ContextVar[SizeObserver | None] = ContextVar("observer", default=None)
_installing = threading.Lock()


def observer() -> Any:
    return _observer.get()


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
        elif isinstance(other, jax.Array) or hasattr(other, "__array__") or hasattr(other, "__array_ufunc__"):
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
                defers = isinstance(other, jax.Array) or hasattr(other, "__jax_array__")
                return NotImplemented if defers else original(dim, other)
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

    def arithmetic(operation: str, reflected: bool) -> Callable[..., Any]:
        def handler(observer: SizeObserver, caller: FrameType, original: Any, dim: Any, other: Any, *rest: Any) -> Any:
            left, right = (other, dim) if reflected else (dim, other)
            if rest or isinstance(other, jax.Array):
                return original(dim, other, *rest)
            if is_symbolic(other) or core.is_constant_dim(other):
                divides = operation in ("floor_divide", "remainder")
                if divides and is_symbolic(right) and observer.is_zero(right, caller):
                    raise ZeroDivisionError("division by zero")
                if operation != "divide" and (operation != "power" or (not is_symbolic(right) and right >= 0)):
                    return original(dim, other)  # It is a size again.
            with scoped(_observer, observer):
                return observer.compute(operation, left, right)

        return handler

    def ufunc(operation: str) -> Callable[..., Any]:
        """NumPy calls the method of this name on an object that it does not know."""
        return lambda observer, _, __, dim: observer.compute(operation, dim, by_numpy=True)

    def unsupported(dim: Any) -> NoReturn:
        raise TypeError(f"NumPy cannot compute with the symbolic size '{dim}'.")

    def hashed(observer: SizeObserver, caller: FrameType, original: Any, dim: Any) -> int:
        observer.hashed(caller)
        return original(dim)

    def index(value: Any) -> Any:
        return value if _observer.get() is not None and is_symbolic(value) else operator.index(value)

    # The primitive takes symbolic padding, but `conv_general_dilated` insists on integers, and the
    # derivative of every strided convolution goes through it.
    if getattr(convolution, "operator", None) is operator:
        convolution.operator = types.SimpleNamespace(**{**vars(operator), "index": index})  # pyright: ignore

    def narrow(dim: Any) -> Any:
        return 1 if _observer.get() is not None and is_symbolic(dim) else dim

    # Under x64 JAX indexes a symbolic axis in 64 bits, and an axis of any length that a slab can hold in 32.
    for_dim, for_shape = lax_utils.int_dtype_for_dim, lax_utils.int_dtype_for_shape
    lax_utils.int_dtype_for_dim = lambda d, *, signed: for_dim(narrow(d), signed=signed)
    lax_utils.int_dtype_for_shape = lambda shape, *, signed: for_shape(tuple(map(narrow, shape)), signed=signed)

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
    for operation, name in OPERATORS.items():
        handlers |= {f"__{name}__": arithmetic(operation, False), f"__r{name}__": arithmetic(operation, True)}
    for name in ("sqrt", "exp", "log", "log2", "log10"):
        _hook(name, ufunc(name), unsupported)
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
