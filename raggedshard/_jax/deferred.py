"""A primitive for a function that is traced only when it is lowered, run or differentiated.

By then it is known whether a linear map was transposed, and whether the program is being exported.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import jax
from jax.core import AbstractValue
from jax.experimental import checkify
from jax.extend import core

from raggedshard._jax import private
from raggedshard._jax.private import ad, batching, mlir

if TYPE_CHECKING:
    from jax._src.interpreters.batching import AxisData

FlatFunction: TypeAlias = Callable[..., Sequence[jax.Array]]
Cotangents: TypeAlias = list[jax.Array | None]  # `None` stands for zero.
# From the fixed arguments and the results' cotangents, to the other arguments' cotangents.
Transpose: TypeAlias = Callable[[list[jax.Array], Cotangents], Sequence[jax.Array | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    name: str
    apply: FlatFunction
    types: tuple[AbstractValue, ...]
    exported: FlatFunction
    transpose: Transpose
    fixed: int

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        return _deferred.bind(*args, fn=self)

    def __repr__(self) -> str:
        return self.name


def defer(
    name: str,
    apply: FlatFunction,
    types: Sequence[AbstractValue],
    exported: FlatFunction,
    transpose: Transpose,
    fixed: int,
) -> Callable[..., list[jax.Array]]:
    return _Function(name, apply, tuple(types), exported, transpose, fixed)


def _lower(ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, fn: _Function) -> Sequence[mlir.ir.Value]:
    for_export = ctx.module_context.lowering_parameters.for_export
    return mlir.lower_fun(fn.exported if for_export else fn.apply)(ctx, *args)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, fn: _Function) -> tuple[list[jax.Array], ...]:
    moving = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def moved(*values: jax.Array) -> list[jax.Array]:
        new = dict(zip(moving, values))
        return list(fn.apply(*(new.get(position, primal) for position, primal in enumerate(primals))))

    return jax.jvp(moved, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Sequence[jax.Array], *args: jax.Array, fn: _Function) -> Cotangents:
    found = fn.transpose(list(args[: fn.fixed]), [None if type(one) is ad.Zero else one for one in cotangents])
    linear = zip(args[fn.fixed :], found, strict=True)
    return [*[None] * fn.fixed, *(cotangent if ad.is_undefined_primal(arg) else None for arg, cotangent in linear)]


def _batch(
    axis: "AxisData", args: Sequence[jax.Array], dims: Sequence[int | None], *, fn: _Function
) -> tuple[list[jax.Array], Sequence[int | None]]:
    if all(dim is None for dim in dims):
        return fn(*args), [None] * len(fn.types)
    args = [x if dim is None else batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args, dims)]
    dims = tuple(None if dim is None else 0 for dim in dims)

    vmap = functools.partial(jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def transpose(fixed: list[jax.Array], cotangents: Cotangents) -> Cotangents:
        found = vmap(fn.transpose, (list(dims[: fn.fixed]), 0))(fixed, cotangents)
        return [x.sum(0) if dim is None and x is not None else x for x, dim in zip(found, dims[fn.fixed :])]

    batched = dataclasses.replace(
        fn,
        apply=vmap(fn.apply, dims),
        types=tuple(core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis) for aval in fn.types),
        exported=vmap(fn.exported, dims),
        transpose=transpose,
    )
    return batched(*args), [0] * len(fn.types)


def under_automatic_checks(refuse: Callable[[], NoReturn]) -> None:
    """It is to be called when `checkify` meets the primitive, and is looking for NaN or for indices out of bounds."""
    add_rule = private.find("checkify", "error_checks.update")
    plain_rule = private.find("checkify", "default_checkify_rule")

    def rule(*args: object, fn: _Function) -> object:
        enabled = next(arg for arg in args if isinstance(arg, (set, frozenset)))  # Its place differs by version.
        return refuse() if enabled & checkify.automatic_checks else plain_rule(_deferred, *args, fn=fn)

    if add_rule and plain_rule:
        add_rule({_deferred: rule})


_deferred = core.Primitive("deferred")
_deferred.multiple_results = True
_deferred.def_impl(lambda *args, fn: fn.apply(*args))
_deferred.def_abstract_eval(lambda *_, fn: fn.types)
mlir.register_lowering(_deferred, _lower)
ad.primitive_jvps[_deferred] = _jvp
ad.primitive_transposes[_deferred] = _transpose
batching.fancy_primitive_batchers[_deferred] = _batch
