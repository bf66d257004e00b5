"""Inside the caller's `shard_map`, a value's type may say along which axes it varies. Our programs say nothing."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend import core

from raggedshard._jax import compat
from raggedshard._jax.private import ad, batching, mlir

Tree = TypeVar("Tree")


def _varying(value: object) -> frozenset[Hashable]:
    return jax.typeof(value).manual_axis_type.varying if isinstance(value, compat.Tracer) else frozenset()


def varying_in(tree: Any) -> frozenset[Hashable]:
    """The axes along which any leaf varies."""
    return frozenset().union(*map(_varying, jax.tree.leaves(tree)))


def varied(tree: Tree, axes: frozenset[Hashable]) -> Tree:
    """With every leaf marked as varying along `axes`."""
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), tree) if axes else tree


def call_untyped(fn: Callable[..., Tree], *args: Any) -> Tree:
    """Call a function of each device's own values. Its results vary along every axis that any argument does."""
    if not compat.in_manual_region():
        return fn(*args)
    axes = varying_in(args)
    # They are made to vary first, so that the gradient of a value which devices share is added up over them.
    args = jax.tree.map(lambda x: _retype.bind(x, axes=frozenset()), varied(args, axes)) if axes else args
    with compat.unchecked_variance():
        results = fn(*args)
    return jax.tree.map(lambda x: _retype.bind(x, axes=axes), results) if axes else results


def _retyped(aval: ShapedArray, *, axes: frozenset[Hashable]) -> ShapedArray:
    mesh = jax.sharding.get_abstract_mesh()
    return aval.update(
        sharding=aval.sharding.update(mesh=mesh), manual_axis_type=jax.sharding.ManualAxisType(varying=axes)
    )


_retype = core.Primitive("retype")
_retype.def_impl(lambda x, axes: x)
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda _, x, axes: [x])
ad.deflinear2(_retype, lambda cotangent, x, axes: [_retype.bind(cotangent, axes=x.aval.manual_axis_type.varying)])
batching.defvectorized(_retype)
