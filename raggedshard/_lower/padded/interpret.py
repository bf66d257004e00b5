"""Walk a symbolic jaxpr, and emit each equation at a bucket's padded shapes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal

import raggedshard._lower.padded.rules  # noqa: F401  Registers them.
from raggedshard._jax import compat
from raggedshard._lower.padded import softmax
from raggedshard._lower.padded.extent import Extent, resize
from raggedshard._lower.padded.registry import RULES, Op, Rule
from raggedshard._lower.padded.rules.elementwise import is_offloaded, unchanged
from raggedshard._trace import blame
from raggedshard._trace.walk import is_ragged, shape_of


def interpret(jaxpr: Any, args: Sequence[Any], extent: Extent, consts: Sequence[Any] | None = None) -> list[Any]:
    """Evaluate `jaxpr`. The result is never differentiated: gradients are traced first, then masked."""
    with compat.plain_scans():
        return list(map(_on_device, _walk(jaxpr, args, extent, consts)))


def _on_device(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Device) if isinstance(x, jax.Array) and is_offloaded(jax.typeof(x)) else x


def _in_space_of(var: Any, x: Any) -> Any:
    moves = is_offloaded(var.aval) and not is_offloaded(jax.typeof(x))
    return jax.device_put(x, var.aval.memory_space) if moves else x


def _walk(jaxpr: Any, args: Sequence[Any], extent: Extent, consts: Sequence[Any] | None = None) -> list[Any]:
    jaxpr, own = compat.open_jaxpr(jaxpr)
    given = zip(jaxpr.constvars, own if consts is None else consts, strict=True)
    values = {var: _in_space_of(var, const) for var, const in given}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def write(variables: Sequence[Any], results: Sequence[Any], ragged: bool) -> None:
        for var, value in zip(variables, results, strict=True):
            if not isinstance(var, Literal):
                values[var] = _in_space_of(var, resize(value, extent.shape(shape_of(var))) if ragged else value)

    write(jaxpr.invars, args, True)
    for eqn in jaxpr.eqns:
        op = Op(eqn, [read(atom) for atom in eqn.invars], extent, _walk, jaxpr)
        ragged = bool(extent.bucket) and is_ragged(eqn)
        found = RULES.get(eqn.primitive.name)
        if ragged and found is not None and not found.always and found.apply is not unchanged:
            # Masks are made in the device's own memory.
            op.args = [_on_device(x) if is_offloaded(var.aval) else x for x, var in zip(op.args, eqn.invars)]
        note = softmax.prepare(op) if extent.bucket else None
        if found is not None and (ragged or found.always):
            with compat.annotated(eqn):
                result = _apply(found, op) if extent.bucket else found.apply(op)
        else:
            result = op.refuse() if ragged else op.bind(*op.args)
        softmax.record(op, result, note)
        write(eqn.outvars, result if eqn.primitive.multiple_results else [result], ragged)
    return [read(atom) for atom in jaxpr.outvars]


def _apply(found: Rule, op: Op) -> Any:
    """A rule that breaks, as on a form of its primitive that a new JAX brings, costs speed and not the result."""
    try:
        return found.apply(op)
    except blame.UnmaskableError as refusal:
        refusal.frames += compat.frames_of(op.eqn)
        raise
    except Exception as error:
        op.refuse(f"in this form ({blame.summary(error)})")


def evaluate(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    """For a jaxpr with no symbolic sizes, which is to run inside a device's loop or branch."""
    return interpret(jaxpr, args, Extent((), [], on_cpu=False))
