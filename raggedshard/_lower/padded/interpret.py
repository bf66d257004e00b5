"""Walk a symbolic jaxpr, and emit each equation at a bucket's padded shapes."""

from collections.abc import Sequence
from typing import cast

import jax
from jax.extend.core import Jaxpr, Literal, Var
from jax.typing import ArrayLike

import raggedshard._lower.padded.rules  # noqa: F401  Registers them.
from raggedshard._jax import compat
from raggedshard._jax.types import Atom
from raggedshard._lower.padded import softmax, zeros
from raggedshard._lower.padded.extent import Extent, resize
from raggedshard._lower.padded.registry import RULES, Op, Results, Rule
from raggedshard._lower.padded.rules.elementwise import is_offloaded, unchanged
from raggedshard._trace import blame
from raggedshard._trace.walk import FlatTrace, is_ragged, shape_of


def interpret(
    jaxpr: Jaxpr | FlatTrace, args: Sequence[ArrayLike], extent: Extent, consts: Sequence[ArrayLike] | None = None
) -> list[jax.Array]:
    """Evaluate `jaxpr`. The result is never differentiated: gradients are traced first, then masked."""
    with compat.plain_scans():
        return list(map(_on_device, _walk(jaxpr, args, extent, consts)))


def _on_device(x: jax.Array) -> jax.Array:
    return jax.device_put(x, jax.memory.Space.Device) if isinstance(x, jax.Array) and is_offloaded(jax.typeof(x)) else x


def _in_space_of(var: Atom, x: jax.Array) -> jax.Array:
    moves = is_offloaded(var.aval) and not is_offloaded(jax.typeof(x))
    return jax.device_put(x, jax.memory.Space.Host) if moves else x


def _walk(
    closed: Jaxpr | FlatTrace, args: Sequence[ArrayLike], extent: Extent, consts: Sequence[ArrayLike] | None = None
) -> list[jax.Array]:
    jaxpr, own = (closed, ()) if isinstance(closed, FlatTrace) else compat.open_jaxpr(closed)
    values: dict[Var, jax.Array] = {}

    def read(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def write(variables: Sequence[Atom], results: Sequence[ArrayLike], ragged: bool) -> None:
        # The rules take NumPy's arrays and Python's numbers as they take JAX's arrays.
        for var, value in zip(variables, cast(Sequence[jax.Array], results), strict=True):
            if not isinstance(var, Literal):
                values[var] = _in_space_of(var, resize(value, extent.shape(shape_of(var))) if ragged else value)

    write(jaxpr.constvars, own if consts is None else consts, ragged=False)
    write(jaxpr.invars, args, ragged=True)
    for eqn in jaxpr.eqns:
        op = Op(eqn, [read(atom) for atom in eqn.invars], extent, _walk, jaxpr.eqns)
        ragged = bool(extent.bucket) and is_ragged(eqn)
        write(eqn.outvars, _emit(op, ragged), ragged)
        if extent.zeroed:
            zeros.follow(op, list(map(read, eqn.outvars)))
    return [read(atom) for atom in jaxpr.outvars]


def _emit(op: Op, ragged: bool) -> Sequence[jax.Array]:
    found = RULES.get(op.name)
    if ragged and found is not None and not found.always and found.apply is not unchanged:
        # Masks are made in the device's own memory.
        op.args = [_on_device(x) if is_offloaded(var.aval) else x for x, var in zip(op.args, op.eqn.invars)]
    note = softmax.prepare(op) if op.extent.bucket else None
    if found is not None and (ragged or found.always):
        with compat.annotated(op.eqn):
            result = _apply(found, op) if op.extent.bucket else found.apply(op)
    else:
        result = op.refuse() if ragged else op.bind(*op.args)
    results = result if isinstance(result, (list, tuple)) else [result]
    if note is not None:
        softmax.record(op, results[0], note)
    return results


def _apply(found: Rule, op: Op) -> Results:
    """A rule that breaks, as on a form of its primitive that a new JAX brings, costs speed and not the result."""
    try:
        return found.apply(op)
    except blame.UnmaskableError as refusal:
        refusal.frames += compat.frames_of(op.eqn)
        raise
    except Exception as error:
        op.refuse(f"in this form ({blame.summary(error)})")


def evaluate(jaxpr: Jaxpr | FlatTrace, args: Sequence[ArrayLike]) -> list[jax.Array]:
    """For a jaxpr with no symbolic sizes, which is to run inside a device's loop or branch."""
    return interpret(jaxpr, args, Extent((), [], on_cpu=False))
