"""Functions of no arguments, traced into programs whose arguments are the arrays that they close over."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_array
from raggedshard._core.mesh import axes_of
from raggedshard._jax import compat
from raggedshard._jax.types import PyTreeDef
from raggedshard._trace.walk import equations

_SILENT = {"axis_index", "pvary"}  # They name an axis, but talk to no other device.


class Thunk(NamedTuple):
    jaxpr: Jaxpr  # With no constants of its own.
    operands: list[jax.Array]
    treedef: PyTreeDef
    leaves: list[object]  # Of the result, with `None` where an array belongs.

    def result(self, arrays: Iterable[jax.Array]) -> Any:
        remaining = iter(arrays)
        return self.treedef.unflatten([next(remaining) if leaf is None else leaf for leaf in self.leaves])


def trace_thunk(thunk: Callable[[], object], name: str) -> Thunk:
    """Always a new trace, since what the thunk closes over may have changed."""
    seen = []

    def flat() -> list[jax.Array]:
        leaves, treedef = jax.tree.flatten(thunk())
        traced = [is_array(leaf) and leaf.dtype != jax.dtypes.float0 for leaf in leaves]
        seen.extend([treedef, [None if flag else leaf for leaf, flag in zip(leaves, traced)]])
        return [leaf for leaf, flag in zip(leaves, traced) if flag]

    try:
        jaxpr, consts = compat.open_jaxpr(jax.make_jaxpr(flat)())
    except Exception as error:
        error.add_note(f"raggedshard: raised while tracing {name}.")
        raise
    if any(isinstance(const, jax.Ref) for const in consts):
        raise RaggedError(
            f"There is a jax.Ref in {name}, but one device alone runs it, so a write would be lost. "
            "Read ref[...] outside, and return the new value."
        )
    return Thunk(jaxpr.replace(constvars=[], invars=list(jaxpr.constvars)), list(consts), *seen)


def collective_in(jaxpr: Jaxpr, axes: Sequence[Hashable] | None) -> str | None:
    """The name of a primitive that needs other devices along `axes`. With `None`, all devices are taken."""
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        if name == "shard_map" and axes is None:
            return name
        named = (*axes_of(eqn.params.get("axis_name")), *axes_of(eqn.params.get("axes")))
        if name not in _SILENT and any(not isinstance(axis, int) and axis in (axes or ()) for axis in named):
            return name
    return None
