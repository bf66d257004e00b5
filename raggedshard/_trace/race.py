"""Keep the CPU compiler from fusing a reduction with two products in a row, whose threads then race.

It fuses upwards from a reduction, across calls. So a walk goes the same way, and fences the second product that it
meets. That costs nothing where the two would have stayed apart, since the product then has a buffer anyway.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, Var

from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Atom, ClosedJaxpr
from raggedshard._trace.walk import inner_jaxprs, is_ragged, shape_of

# What a fusion that took in a value might hold already.
_NOTHING, _REDUCTION, _REDUCED_PRODUCT = range(3)
_Below: TypeAlias = tuple[int, ...]  # One of those for each of some values.
_Body: TypeAlias = Jaxpr | ClosedJaxpr

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_REDUCTIONS = {"reduce" + window + kind for window in ("", "_window") for kind in ("", "_sum", "_max", "_min")}
_NEVER_FUSED = {"optimization_barrier", "cpu_fence", "gather", "scatter", "scatter-add", "sort", "while", "psum"}


def without_race(jaxpr: _Body) -> _Body:
    """What needs no fence is returned as it is."""
    return _Walk().body(jaxpr, _NOTHING)[0] if xla_bugs.RACES_IN_SUMS else jaxpr


def is_large(atom: Atom) -> bool:
    """Whether the compiler would hand it to its library."""
    return math.prod(shape_of(atom)) >= xla_bugs.LIBRARY_ELEMENTS


class _Walk:
    def __init__(self) -> None:
        self._done: dict[tuple[_Body, int | _Below], tuple[_Body, _Below]] = {}

    def body(self, body: _Body, results: int | _Below) -> tuple[_Body, _Below]:
        """Given what lies below each of its results, or below all: the fenced body, and what lies below its inputs."""
        if (body, results) not in self._done:
            self._done[body, results] = self._fenced(body, results)
        return self._done[body, results]

    def _fenced(self, body: _Body, results: int | _Below) -> tuple[_Body, _Below]:
        jaxpr, _ = compat.open_jaxpr(body)
        below: dict[Var, int] = {}

        def note(atoms: Sequence[Atom], found: int | _Below) -> None:
            for position, atom in enumerate(atoms):
                depth = found if isinstance(found, int) else found[position]
                if depth and isinstance(atom, Var):
                    below[atom] = max(depth, below.get(atom, _NOTHING))

        note(jaxpr.outvars, results)
        eqns: list[JaxprEqn] = []
        for eqn in reversed(jaxpr.eqns):
            new, operands = self._equation(eqn, tuple(below.get(var, _NOTHING) for var in eqn.outvars))
            note(eqn.invars, operands)
            eqns += reversed(new)
        eqns.reverse()
        if any(new is not old for new, old in zip(eqns, jaxpr.eqns)):
            changed = jaxpr.replace(eqns=eqns)
            body = changed if jaxpr is body else body.replace(jaxpr=changed)
        return body, tuple(below.get(var, _NOTHING) for var in jaxpr.invars)

    def _equation(self, eqn: JaxprEqn, results: _Below) -> tuple[list[JaxprEqn], int | _Below]:
        """What takes its place, and what lies below its operands."""
        name = eqn.primitive.name
        deepest = max(results, default=_NOTHING)
        if name in _REDUCTIONS:
            return [eqn], max(deepest, _REDUCTION)
        if name in _PRODUCTS:
            if not deepest or is_ragged(eqn):  # With symbolic sizes, it is yet to be emitted.
                return [eqn], _NOTHING
            if deepest == _REDUCED_PRODUCT:
                return _with_fence(eqn), _NOTHING
            return [eqn], _REDUCED_PRODUCT if any(map(is_large, (*eqn.invars, *eqn.outvars))) else _REDUCTION
        if name == "pallas_call" or not any(True for _ in inner_jaxprs(eqn.params)):
            return [eqn], _NOTHING if name in _NEVER_FUSED else deepest
        if name == "while" or (name == "scan" and eqn.params["unroll"] == 1 and eqn.params["length"] != 1):
            return [self._inside(eqn, _NOTHING)[0]], _NOTHING
        new, operands = self._inside(eqn, results)
        if name == "scan" and any((*results, *operands)):  # Unrolled, a step's results are the next one's operands.
            new, operands = self._inside(eqn, _REDUCED_PRODUCT)
        return [new], operands

    def _inside(self, eqn: JaxprEqn, results: int | _Below) -> tuple[JaxprEqn, _Below]:
        """For a call, a branch or a loop. The inputs of a body stand for the last operands."""
        operands = [_NOTHING] * len(eqn.invars)

        def fenced(value: object) -> object:
            if isinstance(value, tuple):
                parts = list(map(fenced, value))
                return value if all(a is b for a, b in zip(parts, value)) else getattr(value, "_make", tuple)(parts)
            if not compat.is_jaxpr(value):
                return value
            fits = isinstance(results, int) or len(results) == len(compat.open_jaxpr(value)[0].outvars)
            body, inputs = self.body(value, results if fits else max(results, default=_NOTHING))
            for position, depth in zip(reversed(range(len(operands))), reversed(inputs)):
                operands[position] = max(operands[position], depth)
            return body

        params = {name: fenced(value) for name, value in eqn.params.items()}
        is_same = all(params[name] is eqn.params[name] for name in params)
        return eqn if is_same else eqn.replace(params=params), tuple(operands)


def _with_fence(eqn: JaxprEqn) -> list[JaxprEqn]:
    product = Var(eqn.outvars[0].aval)
    return [eqn.replace(outvars=[product]), eqn.replace(primitive=xla_bugs.cpu_fence_p, invars=[product], params={})]
