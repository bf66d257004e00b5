"""Keep the compiler from the operations that it gets wrong on split arrays."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import AbstractMesh, AxisType, Mesh

from raggedshard._core.sizes import INT32_MAX
from raggedshard._jax import compat, origins, xla_bugs
from raggedshard._jax.calls import as_call
from raggedshard._jax.late import OnSeveralDevices
from raggedshard._jax.types import ClosedJaxpr
from raggedshard._lower.padded import foreign
from raggedshard._sharded.raising import raising_everywhere
from raggedshard._sharded.unsafe_axes import safely_split
from raggedshard._trace.strides import without_idle_strides
from raggedshard._trace.walk import (
    Rewrites,
    dtype_of,
    equations,
    is_ragged,
    rewrite,
    rewrite_inside,
    shape_of,
)

_EXTREMES = (lax.reduce_max_p, lax.reduce_min_p, lax.scatter_max_p, lax.scatter_min_p)


def _has_nan(eqn: JaxprEqn, x: jax.Array, *scattered: jax.Array) -> jax.Array:
    """For each element of an extreme's result, whether a NaN went into it."""
    if not scattered:
        return jnp.isnan(x).any(eqn.params["axes"])
    indices, updates = scattered
    old, new = (jnp.isnan(values).astype(jnp.uint8) for values in (x, updates))
    return lax.scatter_max(old, indices, new, eqn.params["dimension_numbers"], mode=eqn.params["mode"]) > 0


def _keeping_nan(eqn: JaxprEqn) -> JaxprEqn:
    """The collective that joins the devices' extremes skips NaN. In a softmax the NaN reaches the sum anyway."""
    if eqn.primitive not in _EXTREMES or origins.is_in_softmax(eqn):
        return eqn
    types = [compat.aval_of(operand) for operand in eqn.invars]
    if not jnp.issubdtype(types[0].dtype, jnp.floating):
        return eqn

    @jax.jit
    def extreme(*operands: jax.Array) -> jax.Array:
        return jnp.where(_has_nan(eqn, *operands), jnp.nan, eqn.primitive.bind(*operands, **eqn.params))

    with eqn.ctx.manager, jax.disable_jit(False):
        (call,) = jax.make_jaxpr(extreme)(*types).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _clamping_starts(eqn: JaxprEqn) -> JaxprEqn:
    """On a split axis, XLA takes a constant start of an update as it is. A slice's gradient is such an update."""
    if eqn.primitive not in (lax.dynamic_slice_p, lax.dynamic_update_slice_p) or is_ragged(eqn):
        return eqn
    shape = shape_of(eqn.invars[0])
    first = len(eqn.invars) - len(shape)
    window = eqn.params.get("slice_sizes") or shape_of(eqn.invars[first - 1])
    lasts = [size - own for size, own in zip(shape, window)]
    if all(isinstance(x, Literal) and 0 <= x.val <= last for x, last in zip(eqn.invars[first:], lasts)):
        return eqn

    def clamped(*operands: jax.Array) -> jax.Array:
        starts = [jnp.clip(x, 0, min(last, jnp.iinfo(x.dtype).max)) for x, last in zip(operands[first:], lasts)]
        return compat.bind(eqn, [*operands[:first], *starts], eqn.params)

    return as_call(eqn, clamped)


def _with_usual_indices(eqn: JaxprEqn) -> JaxprEqn:
    """The gradient of a sort has unsigned ones."""
    if not (xla_bugs.ABORTS_ON_ODD_INDICES and eqn.primitive.name.startswith(("gather", "scatter"))) or is_ragged(eqn):
        return eqn
    dtype = dtype_of(eqn.invars[1])
    if dtype == np.int32 or dtype.itemsize > 4:
        return eqn

    def indexed(array: jax.Array, indices: jax.Array, *updates: jax.Array) -> jax.Array:
        usual = jnp.minimum(indices, min(jnp.iinfo(dtype).max, INT32_MAX)).astype(np.int32)
        return compat.bind(eqn, [array, usual, *updates], eqn.params)

    return rewrite_inside(as_call(eqn, indexed), _keeping_nan, {})


def _mesh_in(closed: ClosedJaxpr, devices: int) -> AbstractMesh:
    """That of an argument, or one over which it splits an array or runs a mapping, or else a line of the devices."""
    jaxpr, _ = compat.open_jaxpr(closed)
    given = (getattr(var.aval, "sharding", None) for var in (*jaxpr.constvars, *jaxpr.invars))
    named = (eqn.params.get("sharding", eqn.params.get("mesh")) for eqn in equations(jaxpr))
    places = (getattr(place, "mesh", place) for place in itertools.chain(given, named))
    meshes = (one.abstract_mesh for one in places if isinstance(one, (Mesh, AbstractMesh)) and one.size == devices)
    return next(meshes, AbstractMesh((devices,), ("devices",), (AxisType.Auto,)))


def _mend_all(jaxpr: ClosedJaxpr, devices: int) -> ClosedJaxpr:
    """No derivative will need other libraries' primitives any more, so their definitions are mended too."""
    found = functools.cache(lambda: _mesh_in(jaxpr, devices))
    done: Rewrites = {}

    def mend(eqn: JaxprEqn) -> JaxprEqn:
        if _mending.is_applied_to(eqn):
            return eqn
        with eqn.ctx.manager:
            own = jax.sharding.get_abstract_mesh()
        if own.manual_axes:  # The others make calls, which cannot be traced apart from the `shard_map`.
            return without_idle_strides(rewrite_inside(eqn, mend, done))
        if definition := foreign.flat_definition(eqn):
            eqn = as_call(eqn, definition)
        eqn = without_idle_strides(rewrite_inside(eqn, mend, done))
        eqn = _clamping_starts(_keeping_nan(_with_usual_indices(eqn)))
        mesh = found() if own.empty else own
        return eqn if mesh.size < 2 else raising_everywhere(safely_split(eqn, mesh), mesh)

    return rewrite(jaxpr, mend, done)


_mending = OnSeveralDevices("raggedshard_mended", _mend_all)
mended = _mending.applied_to
