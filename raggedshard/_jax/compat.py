"""What differs between versions of JAX, or is private to it. It probes for features, never for versions.

A run at exact shapes needs nothing private: each such part has a public, slower substitute here.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import jax
import numpy as np
from jax import core
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import backend, source_info_util
from jax.extend import core as public
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.typing import ArrayLike, DTypeLike

from raggedshard._jax import private
from raggedshard._jax.types import Array, Atom, ClosedJaxpr, Dim, JaxTrace

if TYPE_CHECKING:
    from typing_extensions import TypeIs

T = TypeVar("T")

Tracer = core.Tracer
NO_MESH = jax.sharding.AbstractMesh((), ())

_state_is_clean = private.find("core", "trace_state_clean")
_trace_context = private.find("config", "trace_context")
_register_cache = private.find("util", "register_cache")
_concrete_mesh = private.find("mesh", "get_concrete_mesh")
_axis_env = private.find("core", "get_axis_env")
_linearizes = private.find("config", "use_direct_linearize")
_scan3 = private.find("config", "scan3")
_vjp3 = private.find("config", "custom_vjp3")
_check_vma = private.find("config", "_check_vma")
_filtering = private.find("config", "traceback_filtering")
_put = private.find("interpreters.pxla", "batched_device_put")
_dce = private.find("interpreters.partial_eval", "dce_jaxpr_consts")
_compute_on = private.find("compute_on", "extend_compute_type")
_lowerings = private.find("interpreters.mlir", "_lowerings")
_platform_lowerings = private.find("interpreters.mlir", "_platform_specific_lowerings")
_ordered = private.find("effects", "ordered_effects")
_JVP_TRACE = private.find("interpreters.ad", "JVPTrace") or ()
_JVP_TRACER = private.find("interpreters.ad", "JVPTracer") or ()
_STAGED_TRACER = private.find("interpreters.partial_eval", "DynamicJaxprTracer") or ()


def current_trace() -> JaxTrace | None:
    with public.take_current_trace() as trace:
        return trace


def tracing() -> bool:
    """Whether the caller is under `jit`, `grad` or another transformation."""
    if _state_is_clean is not None:
        return not _state_is_clean()
    current = current_trace()
    with eagerly():
        return current is not current_trace()


def trace_of(value: object) -> JaxTrace | None:
    """That of a tracer, as `current_trace` gives it; otherwise `None`."""
    return value._trace if isinstance(value, Tracer) else None


def in_forward_mode(tree: Any) -> bool:
    """Whether `jax.jvp` is being applied to any leaf. Reverse mode has a tracer of its own."""
    if not isinstance(current_trace(), _JVP_TRACE) or (_linearizes is not None and not _linearizes.value):
        return False
    return any(isinstance(leaf, _JVP_TRACER) for leaf in jax.tree.leaves(tree))


def uncommitted(x: T) -> T | jax.Array:
    """A replicated array on the default device, from where JAX is free to move it beside any other."""
    if _put is None or not isinstance(x, jax.Array) or not x.is_fully_replicated:
        return x
    if jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):
        return wrap_keys(uncommitted(jax.random.key_data(x)), x.dtype)
    home = jax.default_device.value
    if home is None or isinstance(home, str):
        home = jax.local_devices(backend=home)[0]
    own = jax.device_put(x.addressable_data(0), home)
    return _put(core.ShapedArray(x.shape, x.dtype), own.sharding, [own], [home], committed=False)


def in_manual_region() -> bool:
    """Whether the caller is inside a `shard_map` or a `pmap`, and so sees one device."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def checks_variance() -> bool:
    """Whether that `shard_map` has `check_vma`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return False
    index = jax.make_jaxpr(lambda: jax.lax.axis_index(axes))().out_avals[0]
    return isinstance(index, core.ShapedArray) and bool(index.manual_axis_type.varying)


def unchecked_variance() -> contextlib.AbstractContextManager[None]:
    """As inside a `shard_map` without `check_vma`."""
    return _check_vma(False) if _check_vma is not None else contextlib.nullcontext()


@contextlib.contextmanager
def scoped(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give the variable a value within a block, as JAX does with its settings."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Step out of every transformation."""
    return core.eval_context()


def where_made(value: Array) -> contextlib.AbstractContextManager[None]:
    """Emit operations on `value` alone beside it, which may be outside the loop that is being traced."""
    trace = trace_of(value) if isinstance(value, _STAGED_TRACER) else None
    if trace is not None and trace.is_valid():
        return public.set_current_trace(trace)
    return contextlib.nullcontext()


@jax.tree_util.register_static
class _Edition:
    """Equal only to itself."""


_edition = jax.jit(lambda: _Edition())  # A new one whenever `jit` would trace again.


def trace_settings() -> Hashable:
    """All that `jit` keys its traces on, but the mesh in scope: ours are made without it."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return _trace_context() if _trace_context and _register_cache else _edition.eval_shape()


class _Clearable(Protocol):
    def cache_clear(self) -> None: ...


def clear_with_jax(cache: _Clearable) -> None:
    """Have `jax.clear_caches()` call its `cache_clear`."""
    if _register_cache is not None:
        _register_cache(cache, "raggedshard")


def current_mesh() -> jax.sharding.Mesh | None:
    """The mesh of `jax.set_mesh`. The public getter refuses to answer under `jit`."""
    if _concrete_mesh is not None:
        mesh = _concrete_mesh()
    else:
        mesh = None if tracing() else jax.sharding.get_mesh()
    return None if mesh is None or mesh.empty else mesh


@functools.cache
def _generator(dtype: DTypeLike) -> tuple[str, tuple[int, ...]]:
    """The generator of keys of this dtype, and the shape of one key's data."""
    found = []
    with eagerly(), jax.sharding.use_abstract_mesh(NO_MESH):
        jax.eval_shape(
            lambda key: found.append((jax.random.key_impl(key), jax.random.key_data(key).shape)),
            jax.ShapeDtypeStruct((), dtype),
        )
    return found[0]


def key_shape(dtype: DTypeLike) -> tuple[int, ...]:
    """The trailing shape of the `uint32` data behind keys of this dtype."""
    return _generator(dtype)[1]


def wrap_keys(data: Any, dtype: DTypeLike) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=_generator(dtype)[0])


def _partitionable(eqn: JaxprEqn) -> bool:
    """The setting under which the equation was traced, which the function itself may have changed."""
    with eqn.ctx.manager:
        return jax.threefry_partitionable.value


def has_positional_bits(eqn: JaxprEqn) -> bool:
    """Whether the equation's keys give bits that depend on an element's linear index alone."""
    return _generator(aval_of(eqn.invars[0]).dtype)[0] == "threefry2x32" and _partitionable(eqn)


def aval_of(atom: Atom) -> core.ShapedArray:
    """Its type. JAX declares only `AbstractValue`, which has no shape or dtype."""
    return atom.aval  # pyright: ignore[reportReturnType]


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants. Newer JAX has no separate closed type."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def is_jaxpr(value: object) -> "TypeIs[Jaxpr | ClosedJaxpr]":
    return issubclass(type(value), (Jaxpr, ClosedJaxpr))  # `isinstance` would raise for a dead `weakref.proxy`.


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[ArrayLike], args: Sequence[object]) -> list[jax.Array]:
    return core.eval_jaxpr(jaxpr, consts, *args)


def inputs_of(jaxpr: Jaxpr, result: int) -> list[bool]:
    """For each constant and each argument, whether that result is known to be computed from it."""
    if _dce is None:
        return []
    _, consts, args = _dce(jaxpr, [position == result for position in range(len(jaxpr.outvars))])
    return [*consts, *args]


def bind(eqn: JaxprEqn, args: Sequence[ArrayLike], params: Mapping[str, object]) -> Any:
    """Apply an equation's primitive to new operands, keeping the user's line for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    line = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with line, annotated(eqn), jax.threefry_partitionable(_partitionable(eqn)):
        return eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(dict(params)))


def annotated(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """What is emitted within it has the equation's XLA metadata and its `compute_on`."""
    metadata = getattr(eqn.ctx, "xla_metadata", None)
    where = getattr(eqn.ctx, "compute_type", None)
    return _annotated(metadata or {}, where) if metadata or where else contextlib.nullcontext()


@contextlib.contextmanager
def _annotated(metadata: Mapping[str, object], where: str | None) -> Iterator[None]:
    with set_xla_metadata(**metadata), _compute_on(where) if _compute_on else contextlib.nullcontext():
        yield


def plain_scans() -> contextlib.AbstractContextManager[None]:
    """Turn `jax_scan3` off. That scan has no gradient and no rule for `vmap`, and ignores `reverse`."""
    return _scan3(False) if _scan3 is not None else contextlib.nullcontext()


def whole_tracebacks() -> contextlib.AbstractContextManager[None]:
    """Errors keep JAX's own frames, and so tell where they were raised."""
    return _filtering("off") if _filtering is not None else contextlib.nullcontext()


def plain_vjp(fn: Callable[..., T], nondiff_argnums: Sequence[int]) -> "jax.custom_vjp[T]":
    """`jax.custom_vjp` with `jax_custom_vjp3` off, under which JAX 0.10 cannot take a static argument."""
    with _vjp3(False) if _vjp3 is not None else contextlib.nullcontext():
        return jax.custom_vjp(fn, nondiff_argnums=nondiff_argnums)  # pyright: ignore[reportReturnType]


def struct_of(aval: core.AbstractValue) -> jax.ShapeDtypeStruct:
    """What to trace with to get this type again."""
    if not isinstance(aval, core.ShapedArray):
        raise TypeError(f"{aval} is not the type of an array.")
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def expand(eqn: JaxprEqn) -> ClosedJaxpr:
    """The jaxpr of ordinary primitives that a high-level one, such as `searchsorted`, stands for."""
    avals = [struct_of(var.aval) for var in eqn.invars]
    return jax.make_jaxpr(lambda *args: eqn.primitive.to_lojax(*args, **eqn.params))(*avals)


def lowerings(primitive: Primitive) -> dict[str | None, tuple[Callable[..., Any], bool]]:
    """By platform, or `None` for any: the function that lowers it, and whether `lower_fun` merely traces that."""
    if _lowerings is None or _platform_lowerings is None:
        return {}
    found = {}
    for platform, table in [(None, _lowerings), *_platform_lowerings.items()]:
        if primitive in table:
            rule = getattr(table[primitive], "rule", None)
            wraps = getattr(rule, "__code__", None) is private.mlir.lower_fun(id).__code__
            function = inspect.getclosurevars(rule).nonlocals.get("fun") if rule and wraps else None
            found[platform] = (rule, False) if function is None else (function, True)
    return found


def ordered_effects(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether it has any."""
    if _ordered is None:
        return any(type(effect).__name__.startswith("Ordered") for effect in jaxpr.effects)
    return bool(_ordered.filter_in(jaxpr.effects))


def frames_of(eqn: JaxprEqn) -> list[tuple[str, int]]:
    """The file and line of each call that led to an equation, innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_equinox_error(callback: object) -> bool:
    """Whether a `pure_callback` is the one with which `eqx.error_if` raises."""
    return getattr(getattr(callback, "callback_func", None), "__module__", None) == "equinox._errors"


def is_symbolic(dim: object) -> "TypeIs[Dim]":
    return isinstance(dim, Dim)


def scalar_type(dtype: np.dtype, weak_type: bool) -> core.ShapedArray:
    return core.ShapedArray((), dtype, weak_type)


def register_scalar_type(kind: type) -> None:
    """JAX is to take its instances as it takes symbolic sizes, by their `aval` and `dimension_as_value`."""
    if add_type := private.find("core", "pytype_aval_mappings.update", for_guards=True):
        add_type({kind: operator.attrgetter("aval")})
    if add_handler := private.find("dtypes", "register_canonicalize_value_handler", for_guards=True):
        add_handler(kind, None)


class _MappedAxis(Protocol):
    size: int


def elementwise_primitive(name: str, lower: Callable[..., jax.Array]) -> Primitive:
    """Of integer operands of one shape. Its parameters include the result's `dtype` and `weak_type`."""
    primitive = Primitive(name)

    def batched(
        axis: _MappedAxis, args: Sequence[jax.Array], dims: Sequence[int | None], **params: object
    ) -> tuple[jax.Array, int | None]:
        if all(dim is None for dim in dims):
            return primitive.bind(*args, **params), None
        fronted = [private.batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args, dims)]
        return primitive.bind(*fronted, **params), 0

    primitive.def_impl(lower)
    primitive.def_abstract_eval(lambda x, *_, dtype, weak_type, **__: x.update(dtype=dtype, weak_type=weak_type))
    private.mlir.register_lowering(primitive, private.mlir.lower_fun(lower, multiple_results=False))
    private.batching.fancy_primitive_batchers[primitive] = batched
    return primitive


def bound_axes() -> tuple[Hashable, ...]:
    """The axis names that enclosing `shard_map`s, `pmap`s and `vmap`s have bound."""
    return tuple(_axis_env().axis_sizes if _axis_env else vars(public)["unsafe_get_axis_names_DO_NOT_USE"]())


def runs_on_cpu(fn: Callable[[], object]) -> bool:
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
