"""Equations that only move a value's axes about."""

from jax.extend.core import JaxprEqn

from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._trace.dims import to_size
from raggedshard._trace.walk import shape_of

_VIEWS = {"copy", "name", "transpose", "broadcast_in_dim", "reshape", "squeeze"}


def is_unit(dim: Length) -> bool:
    return not compat.is_symbolic(dim) and dim == 1


def same_size(one: Length, other: Length) -> bool:
    """Whether they are equal for all lengths. Asking `==` of symbolic sizes would add a guard."""
    return to_size(one) == to_size(other)


def moved_axes(eqn: JaxprEqn) -> dict[int, int] | None:
    """Where each of the operand's axes goes, but for those of length one. `None` unless they all stay whole."""
    name = eqn.primitive.name
    if name not in _VIEWS or (name == "reshape" and eqn.params["dimensions"]):
        return None
    before = shape_of(eqn.invars[0])
    after = shape_of(eqn.outvars[0])
    axes = [axis for axis, dim in enumerate(before) if not is_unit(dim)]
    if name == "transpose":
        return {axis: list(eqn.params["permutation"]).index(axis) for axis in axes}
    if name == "broadcast_in_dim":
        return {axis: int(eqn.params["broadcast_dimensions"][axis]) for axis in axes}
    targets = [axis for axis, dim in enumerate(after) if not is_unit(dim)]
    is_whole = len(axes) == len(targets) and all(same_size(before[a], after[b]) for a, b in zip(axes, targets))
    return dict(zip(axes, targets)) if is_whole else None
