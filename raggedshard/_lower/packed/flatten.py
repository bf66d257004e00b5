"""A jaxpr as one list of equations: calls are inlined, scans over layers unrolled, and dead code is dropped."""

import itertools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from raggedshard._jax import compat
from raggedshard._jax.types import Array, Atom, ClosedJaxpr, Length
from raggedshard._lower.padded.rules.control import body_of, is_call
from raggedshard._trace import blame
from raggedshard._trace.walk import FlatTrace, equations, is_ragged, shape_of, var_like, variables

_MOST_UNROLLED = 20_000  # Equations. A longer scan is left to an item stage.
_MOSTLY = 4  # All of a layer's weights may be this many times those that multiply rows,
_FEW_WEIGHTS = 2**12  # and this many elements more.
_IDENTITIES = {"name", "stop_gradient", "copy", "device_put", "reshard"}


@jax.jit
def unless_unused(gradient: jax.Array, used: jax.Array) -> jax.Array:
    """An item whose result went unused adds nothing, even where its own gradient is not finite."""
    return jnp.where(used | jnp.isfinite(gradient), gradient, 0)


def is_gate(eqn: JaxprEqn) -> bool:
    """Whether it is `unless_unused`, which stays whole so that it can be applied to a product's operands instead."""
    return eqn.primitive.name == "jit" and eqn.params["name"] == "unless_unused" and not is_ragged(eqn)


def flatten(jaxpr: Jaxpr, *, fences: bool = False) -> FlatTrace:
    """The constants of inlined calls follow the jaxpr's own.

    With `fences`, barriers keep the compiler from merging what a checkpoint computes again with its first computation.
    Only a straight line needs them. On a CPU the two are in different loops.
    """
    inliner = InlinedTrace(fences)
    results = inliner.inline(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
    eqns = needed_for(results, inliner.eqns)
    consts = list(inliner.consts.values())
    return FlatTrace([*jaxpr.constvars, *inliner.consts], jaxpr.invars, eqns, results, consts)


def needed_for(results: Sequence[Atom], eqns: Sequence[JaxprEqn], *, keep_effects: bool = False) -> list[JaxprEqn]:
    live = set(variables(results))
    kept = []
    for eqn in reversed(eqns):
        if (keep_effects and eqn.effects) or not live.isdisjoint(eqn.outvars):
            live.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def is_shared(atom: Atom, shared: Collection[Var]) -> bool:
    """Whether it is the same for all items."""
    return isinstance(atom, Literal) or atom in shared


class InlinedTrace:
    def __init__(self, fences: bool = False) -> None:
        self._fences = fences
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Array] = {}
        self._steps: dict[Var, list[Atom]] = {}  # For what an unrolled scan stacked, each step's value.

    def inline(self, jaxpr: Jaxpr | FlatTrace, inputs: Sequence[Atom]) -> list[Atom]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.rewrite(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def call(self, closed: Jaxpr | ClosedJaxpr, args: Sequence[Atom]) -> list[Atom]:
        body, consts = compat.open_jaxpr(closed)
        own = {Var(var.aval): const for var, const in zip(body.constvars, consts)}
        self.consts |= own
        return self.inline(body, [*own, *args])

    def rewrite(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        name = eqn.primitive.name
        if name in _IDENTITIES:
            return args
        if _is_checkpoint_barrier(eqn):
            return self._fenced(eqn, args)
        if name == "remat2" and eqn.params["differentiated"]:
            args = self._fenced(eqn, args)
        if name == "remat2" or (is_call(eqn) and not is_gate(eqn)):
            return self.call(body_of(eqn.params), args)
        if name == "scan" and is_over_layers(eqn) and _is_short(eqn):
            return self.unroll(eqn, args)
        return self.emit(eqn.replace(invars=args, outvars=[Var(var.aval) for var in eqn.outvars]))

    def _fenced(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        """Each operand with one ragged axis gets its own barrier. A joint one would tie them to one stage."""
        return [
            self.add(eqn, lax.optimization_barrier_p, [x], shape_of(x))
            if self._fences and sum(map(compat.is_symbolic, shape_of(x))) == 1
            else x
            for x in args
        ]

    def emit(self, eqn: JaxprEqn) -> list[Atom]:
        self.eqns.append(eqn)
        return list(eqn.outvars)

    def unroll(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        shared, carried = compat.scan_arity(eqn.params)
        consts = args[:shared]
        carry = args[shared : shared + carried]
        xs = args[shared + carried :]
        ys: list[list[Atom]] = [[] for _ in range(eqn.params["length"])]
        for step in range(len(ys))[:: -1 if eqn.params["reverse"] else 1]:
            results = self.call(eqn.params["jaxpr"], [*consts, *carry, *(self._step(eqn, x, step) for x in xs)])
            carry = results[:carried]
            ys[step] = results[carried:]
        return [*carry, *(self._stack(eqn, list(steps)) for steps in zip(*ys))]

    def add(
        self, eqn: JaxprEqn, primitive: Primitive, args: Sequence[Atom], dims: Sequence[Length], /, **params: object
    ) -> Var:
        """Emit a new equation, with the source line of `eqn` and the dtype of its first operand."""
        result = var_like(args[0], dims)
        self.emit(eqn.replace(list(args), [result], primitive, params, frozenset()))
        return result

    def _step(self, eqn: JaxprEqn, x: Atom, step: int) -> Atom:
        if not isinstance(x, Literal) and x in self._steps:
            return self._steps[x][step]
        rest = shape_of(x)[1:]
        limits = {"start_indices": (step, *[0] * len(rest)), "limit_indices": (step + 1, *rest), "strides": None}
        one = self.add(eqn, lax.slice_p, [x], (1, *rest), **limits)
        return self.add(eqn, lax.squeeze_p, [one], rest, dimensions=(0,))

    def _stack(self, eqn: JaxprEqn, steps: list[Atom]) -> Var:
        dims = shape_of(steps[0])
        params = {"shape": (1, *dims), "broadcast_dimensions": tuple(range(1, len(dims) + 1)), "sharding": None}
        layers = [self.add(eqn, lax.broadcast_in_dim_p, [y], (1, *dims), **params) for y in steps]
        stacked = self.add(eqn, lax.concatenate_p, layers, (len(steps), *dims), dimension=0)
        self._steps[stacked] = steps
        return stacked


def _is_checkpoint_barrier(eqn: JaxprEqn) -> bool:
    """Whether it is a barrier that `jax.checkpoint` made, as it does under `jax_remat3`, and not one of the user's."""
    if eqn.primitive.name != "optimization_barrier":
        return False
    inside_jax = itertools.takewhile(lambda frame: frame[0].startswith(blame.JAX), compat.frames_of(eqn))
    return any(file.endswith("ad_checkpoint.py") for file, _ in inside_jax)


def is_over_layers(eqn: JaxprEqn) -> bool:
    """Whether a scan takes a fixed number of steps, whose weights mostly multiply ragged rows.

    In a decoding step they multiply one row of each item, and only the cache is ragged.
    """
    if compat.is_symbolic(eqn.params["length"]):
        return False
    inner = equations(eqn.params["jaxpr"])
    products = [one for one in inner if one.primitive.name.startswith(("dot_general", "attention"))]
    on_rows = [_largest_fixed(one) for one in products if is_ragged(one)]
    return bool(on_rows) and sum(map(_largest_fixed, products)) <= _MOSTLY * sum(on_rows) + _FEW_WEIGHTS


def _largest_fixed(eqn: JaxprEqn) -> int:
    """The elements of its largest operand that has no ragged axis."""
    shapes = (shape for shape in map(shape_of, eqn.invars) if not any(map(compat.is_symbolic, shape)))
    return max(map(math.prod, shapes), default=0)


def _is_short(scan: JaxprEqn) -> bool:
    return 0 < scan.params["length"] * len(list(equations(scan.params["jaxpr"]))) <= _MOST_UNROLLED
