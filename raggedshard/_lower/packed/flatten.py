"""A jaxpr as one list of equations: calls are inlined, scans over layers unrolled, and dead code is dropped."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Var

from raggedshard._jax import compat
from raggedshard._lower.padded.rules.control import body_of, is_call
from raggedshard._trace import blame
from raggedshard._trace.walk import FlatTrace, equations, is_ragged, shape_of, var_like

_MOST_UNROLLED = 20_000  # Equations. A longer scan stays a loop, inside an item stage.
_IDENTITIES = {"name", "stop_gradient", "copy", "device_put", "reshard"}


@jax.jit
def unless_unused(gradient: Any, used: Any) -> Any:
    """An item whose result went unused adds nothing, even where its own gradient is not finite."""
    return jnp.where(used | jnp.isfinite(gradient), gradient, 0)


def is_gate(eqn: Any) -> bool:
    """Whether it is `unless_unused`, which stays whole so that it can be applied to a product's operands instead."""
    return eqn.primitive.name == "jit" and eqn.params["name"] == "unless_unused" and not is_ragged(eqn)


def flatten(jaxpr: Any, *, fences: bool = False) -> FlatTrace:
    """The constants of inlined calls follow the jaxpr's own.

    What a checkpoint computes again needs `fences` on a straight line, where the compiler would merge it with the first
    computation. Among loops it lands in a later one.
    """
    inliner = InlinedTrace(fences)
    results = inliner.inline(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
    eqns = needed_for(results, inliner.eqns)
    return FlatTrace([*jaxpr.constvars, *inliner.consts], jaxpr.invars, eqns, results, [*inliner.consts.values()])


def needed_for(results: Sequence[Any], eqns: Sequence[Any]) -> list[Any]:
    live, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


class InlinedTrace:
    def __init__(self, fences: bool = False) -> None:
        self._fences = fences
        self.eqns: list[Any] = []
        self.consts: dict[Any, Any] = {}
        self._steps: dict[Any, list[Any]] = {}  # For what an unrolled scan stacked, each step's value.

    def inline(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.rewrite(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def call(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        body, consts = compat.open_jaxpr(closed)
        own = {Var(var.aval): const for var, const in zip(body.constvars, consts)}
        self.consts |= own
        return self.inline(body, [*own, *args])

    def rewrite(self, eqn: Any, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in _IDENTITIES:
            return args
        if _is_checkpoint_barrier(eqn):
            return self._fenced(eqn, args)
        if name == "remat2" and eqn.params["differentiated"]:
            args = self._fenced(eqn, args)
        if name == "remat2" or (is_call(eqn) and not is_gate(eqn)):
            return self.call(body_of(eqn.params), args)
        if name == "scan" and _is_over_layers(eqn):
            return self.unroll(eqn, args)
        return self.emit(eqn.replace(invars=args, outvars=[Var(var.aval) for var in eqn.outvars]))

    def _fenced(self, eqn: Any, args: list[Any]) -> list[Any]:
        """A barrier on each that has rows, so that each stays in its own stage."""
        return [
            self.add(eqn, lax.optimization_barrier_p, [x], shape_of(x))
            if self._fences and sum(map(compat.is_symbolic, shape_of(x))) == 1
            else x
            for x in args
        ]

    def emit(self, eqn: Any) -> list[Any]:
        self.eqns.append(eqn)
        return eqn.outvars

    def unroll(self, eqn: Any, args: list[Any]) -> list[Any]:
        shared, carried = compat.scan_arity(eqn.params)
        consts, carry, xs = args[:shared], args[shared : shared + carried], args[shared + carried :]
        ys: list[list[Any]] = [[] for _ in range(eqn.params["length"])]
        for step in range(len(ys))[:: -1 if eqn.params["reverse"] else 1]:
            results = self.call(eqn.params["jaxpr"], [*consts, *carry, *(self._step(eqn, x, step) for x in xs)])
            carry, ys[step] = results[:carried], results[carried:]
        return [*carry, *(self._stack(eqn, list(steps)) for steps in zip(*ys))]

    def add(self, eqn: Any, primitive: Any, args: list[Any], dims: Sequence[Any], /, **params: Any) -> Any:
        changes = {"primitive": primitive, "params": params, "effects": frozenset()}
        return self.emit(eqn.replace(invars=args, outvars=[var_like(args[0], dims)], **changes))[0]

    def _step(self, eqn: Any, x: Any, step: int) -> Any:
        if not isinstance(x, Literal) and x in self._steps:
            return self._steps[x][step]
        rest = shape_of(x)[1:]
        limits = {"start_indices": (step, *[0] * len(rest)), "limit_indices": (step + 1, *rest), "strides": None}
        one = self.add(eqn, lax.slice_p, [x], (1, *rest), **limits)
        return self.add(eqn, lax.squeeze_p, [one], rest, dimensions=(0,))

    def _stack(self, eqn: Any, steps: list[Any]) -> Any:
        dims = shape_of(steps[0])
        params = {"shape": (1, *dims), "broadcast_dimensions": tuple(range(1, len(dims) + 1)), "sharding": None}
        rows = [self.add(eqn, lax.broadcast_in_dim_p, [y], (1, *dims), **params) for y in steps]
        stacked = self.add(eqn, lax.concatenate_p, rows, (len(steps), *dims), dimension=0)
        self._steps[stacked] = steps
        return stacked


def _is_checkpoint_barrier(eqn: Any) -> bool:
    """Whether it is a barrier that `jax.checkpoint` made, as it does under `jax_remat3`, and not one of the user's."""
    if eqn.primitive.name != "optimization_barrier":
        return False
    inside_jax = itertools.takewhile(lambda frame: frame[0].startswith(blame.JAX), compat.frames_of(eqn))
    return any(file.endswith("ad_checkpoint.py") for file, _ in inside_jax)


def _is_over_layers(eqn: Any) -> bool:
    """Whether a scan takes a fixed number of steps, with products on ragged values."""
    length, inner = eqn.params["length"], list(equations(eqn.params["jaxpr"]))
    if compat.is_symbolic(length) or not 0 < length * len(inner) <= _MOST_UNROLLED:
        return False
    return any(one.primitive.name.startswith(("dot_general", "attention")) and is_ragged(one) for one in inner)
