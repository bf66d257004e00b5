"""A primitive for a function that is traced only when it is lowered, run or differentiated.

By then it is known whether a linear map was transposed, and whether the program is being exported.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from raggedshard._core.errors import RaggedError
from raggedshard._jax.private import ad, batching, mlir


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    name: str
    apply: Callable[..., Sequence[Any]]
    types: tuple[Any, ...]
    exported: Callable[..., Sequence[Any]] | None = None  # What `jax.export` gets in its place.
    # If `apply` is linear in all but its first `fixed` arguments: from a list of those and one of cotangents,
    # to a list of the other arguments' cotangents. `None` stands for zero.
    transpose: Callable[[list[Any], list[Any]], list[Any]] | None = None
    fixed: int = 0

    def __call__(self, *args: Any) -> list[Any]:
        return _deferred.bind(*args, fn=self)

    def __repr__(self) -> str:
        return self.name


def deferred(name: str, apply: Callable[..., Sequence[Any]], types: Sequence[Any], **rules: Any) -> Callable[..., Any]:
    """`apply`, which maps flat arrays to flat arrays of these `types`. For the `rules`, see `_Function`."""
    return _Function(name, apply, tuple(types), **rules)


def _lower(ctx: Any, *args: Any, fn: _Function) -> Any:
    exported = ctx.module_context.lowering_parameters.for_export and fn.exported
    return mlir.lower_fun(exported or fn.apply)(ctx, *args)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, fn: _Function) -> Any:
    moving = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def moved(*values: Any) -> list[Any]:
        new = dict(zip(moving, values))
        return list(fn.apply(*(new.get(position, primal) for position, primal in enumerate(primals))))

    return jax.jvp(moved, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Sequence[Any], *args: Any, fn: _Function) -> list[Any]:
    if fn.transpose is None:
        raise RaggedError(
            "A mapping cannot be transposed, as jax.linear_transpose and the solvers for matrices that are not "
            "symmetric would. For a linear mapping, jax.vjp gives the transpose."
        )
    found = fn.transpose(list(args[: fn.fixed]), [None if type(one) is ad.Zero else one for one in cotangents])
    linear = zip(args[fn.fixed :], found, strict=True)
    return [*[None] * fn.fixed, *(cotangent if ad.is_undefined_primal(arg) else None for arg, cotangent in linear)]


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, fn: _Function) -> Any:
    if all(dim is None for dim in dims):
        return fn(*args), [None] * len(fn.types)
    args = [x if dim is None else batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args, dims)]
    dims = tuple(None if dim is None else 0 for dim in dims)

    def lifted(one: Any, in_axes: Any) -> Any:
        return one and jax.vmap(one, in_axes, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def transpose(fixed: list[Any], cotangents: list[Any]) -> list[Any]:
        found = lifted(fn.transpose, (list(dims[: fn.fixed]), 0))(fixed, cotangents)
        return [x.sum(0) if dim is None and x is not None else x for x, dim in zip(found, dims[fn.fixed :])]

    batched = dataclasses.replace(
        fn,
        apply=lifted(fn.apply, dims),
        types=tuple(core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis) for aval in fn.types),
        exported=lifted(fn.exported, dims),
        transpose=fn.transpose and transpose,
    )
    return batched(*args), [0] * len(fn.types)


_deferred = core.Primitive("deferred")
_deferred.multiple_results = True
_deferred.def_impl(lambda *args, fn: fn.apply(*args))
_deferred.def_abstract_eval(lambda *_, fn: fn.types)
mlir.register_lowering(_deferred, _lower)
ad.primitive_jvps[_deferred] = _jvp
ad.primitive_transposes[_deferred] = _transpose
batching.fancy_primitive_batchers[_deferred] = _batch
