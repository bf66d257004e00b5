"""Make `x * mask` a select, as XLA does for one item, so that a false mask gives 0 even for a NaN.

XLA looks for a product with converted booleans. Where items share the mask, or a stage has stored it, it finds none.
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from raggedshard._jax import compat
from raggedshard._jax.types import Atom
from raggedshard._lower.padded.registry import RULES
from raggedshard._lower.padded.rules.control import body_of, is_call
from raggedshard._trace.dims import to_size
from raggedshard._trace.walk import dtype_of, shape_of

# XLA converts "folded" booleans before it looks: constants, and those that are broadcast.
_Kind: TypeAlias = Literal["mask", "folded"] | None
_VIEWS = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "name", "stop_gradient"}


def with_selects(jaxpr: Jaxpr) -> Jaxpr:
    """It returns `jaxpr` itself if there is no such product."""
    return _Finder().rewrite(jaxpr, ())[0]


class _Finder:
    def __init__(self) -> None:
        self._done: dict[tuple[Jaxpr, tuple[_Kind, ...]], tuple[Jaxpr, list[_Kind]]] = {}

    def rewrite(self, given: Jaxpr, operands: tuple[_Kind, ...]) -> tuple[Jaxpr, list[_Kind]]:
        """Also tells the kinds of its results. It may be closed."""
        if (given, operands) not in self._done:
            jaxpr, _ = compat.open_jaxpr(given)
            kinds: dict[Var, _Kind] = dict.fromkeys(jaxpr.constvars, "folded")
            kinds.update(zip(jaxpr.invars, operands))
            eqns = [self._restated(eqn, kinds) for eqn in jaxpr.eqns]
            changed = given
            if any(new is not old for new, old in zip(eqns, jaxpr.eqns)):
                changed = jaxpr.replace(eqns=eqns) if jaxpr is given else given.replace(jaxpr=jaxpr.replace(eqns=eqns))
            self._done[given, operands] = changed, _kinds_of(jaxpr.outvars, kinds)
        return self._done[given, operands]

    def _restated(self, eqn: JaxprEqn, kinds: dict[Var, _Kind]) -> JaxprEqn:
        operands = _kinds_of(eqn.invars, kinds)
        if eqn.primitive.name == "mul":
            return _product(eqn, operands)
        if eqn.primitive.name not in RULES:
            return eqn
        if is_call(eqn):
            body = body_of(eqn.params)
            rewritten, results = self.rewrite(body, tuple(operands))
            kinds.update(zip(eqn.outvars, results))
            params = {name: rewritten if value is body else value for name, value in eqn.params.items()}
        else:
            if len(operands) == len(eqn.outvars) == 1:
                kinds[eqn.outvars[0]] = _kind_after(eqn, operands[0])
            params = {name: self._inside(value) for name, value in eqn.params.items()}
        return eqn if all(params[name] is eqn.params[name] for name in params) else eqn.replace(params=params)

    def _inside(self, value: object) -> object:
        if isinstance(value, tuple):
            parts = list(map(self._inside, value))
            return value if all(a is b for a, b in zip(parts, value)) else getattr(value, "_make", tuple)(parts)
        return self.rewrite(cast(Jaxpr, value), ())[0] if compat.is_jaxpr(value) else value


def _kinds_of(atoms: Sequence[Atom], kinds: dict[Var, _Kind]) -> list[_Kind]:
    return [kinds.get(atom) if isinstance(atom, Var) else "folded" for atom in atoms]


def _is_as_large(one: Atom, other: Atom) -> bool:
    """For all lengths. Asking `==` of symbolic sizes would add a guard."""
    return to_size(math.prod(shape_of(one))) == to_size(math.prod(shape_of(other)))


def _kind_after(eqn: JaxprEqn, kind: _Kind) -> _Kind:
    (x,) = eqn.invars
    (out,) = eqn.outvars
    name = eqn.primitive.name
    if name in _VIEWS and (kind == "mask" or dtype_of(x) == jnp.bool_):
        return kind if _is_as_large(x, out) else "folded"
    if name != "convert_element_type" or kind == "folded":
        return "folded" if kind == "folded" else None
    if dtype_of(x) == dtype_of(out):
        return kind
    is_widened = dtype_of(out) == jnp.bfloat16 and jax.default_backend() == "cpu"  # That too comes before it looks.
    return (
        "mask" if dtype_of(x) == jnp.bool_ and jnp.issubdtype(dtype_of(out), jnp.inexact) and not is_widened else None
    )


def _product(eqn: JaxprEqn, operands: Sequence[_Kind]) -> JaxprEqn:
    (out,) = eqn.outvars
    sides = [side for side in (0, 1) if operands[side] == "mask" and _is_as_large(eqn.invars[side], out)]
    if not sides or eqn.params.get("out_dtype") is not None:
        return eqn

    def select(*args: jax.Array) -> jax.Array:
        mask = args[sides[0]]
        x = jnp.broadcast_to(args[1 - sides[0]], mask.shape)
        return lax.select(mask != 0, x, lax.full_like(x, 0))

    with compat.annotated(eqn):
        body = jax.make_jaxpr(select)(*(compat.struct_of(atom.aval) for atom in eqn.invars))
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})
