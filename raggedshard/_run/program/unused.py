"""An item's derivatives, in which what is unused for that item adds nothing, as in the plain loop.

A result that the loss ignores has zeros for its cotangent, and a leaf that does not move has zeros for its tangent.
Zero times an infinite slope is NaN. So each value is followed back to its *sources*, the tangents or cotangents that
it comes from. Where it joins a value with other sources, it is dropped unless one of its own was used.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from raggedshard._jax import compat
from raggedshard._jax.types import ClosedJaxpr
from raggedshard._lower.packed.flatten import unless_unused
from raggedshard._lower.padded.rules.control import body_of
from raggedshard._trace.walk import rewritten

_Arrays: TypeAlias = list[jax.Array]
_Flat: TypeAlias = Callable[[_Arrays], _Arrays]
_Sources: TypeAlias = frozenset[int]  # Positions among those that are the item's own.

_MOST_PASSES = 8
_SHARED = -1  # Stands for the sources that all items share, and so use.
_JOINS = {"add_any", "concatenate", "stack"}
_KEEP_ZEROS = {*_JOINS, "broadcast_in_dim", "convert_element_type", "pad", "reshape", "squeeze", "transpose"}


def pull_back(fn: _Flat, primals: _Arrays, shared: Sequence[jax.Array], own: Sequence[jax.Array]) -> _Arrays:
    """The gradients, given the cotangents of the totals and then those of the item's `own` results."""
    used = list(map(_is_used, own))  # Found first, so that no stage has to wait for them.
    _, backward = jax.vjp(fn, primals)
    if not own:
        return backward(list(shared))[0]
    if len(own) == 1 and not shared:
        return [unless_unused(gradient, used[0]) for gradient in backward(list(own))[0]]
    return _Follower(used, is_linear=False).follow(backward, shared, own)


def push_forward(fn: _Flat, primals: _Arrays, shared: Sequence[jax.Array], own: Sequence[jax.Array]) -> _Arrays:
    """The results' tangents. Each of a few leaves gets a pass of its own, which stores no step of a loop."""
    if not primals:
        return [jnp.zeros(result.shape, result.dtype) for result in fn([])]
    if len(own) > _MOST_PASSES:
        follower = _Follower(list(map(_is_used, own)), is_linear=True)
        return follower.follow(jax.linearize(fn, primals)[1], shared, own)
    tangents = [*shared, *own]
    passes = [range(len(shared)), *([leaf] for leaf in range(len(shared), len(primals)))]

    def along(moving: Sequence[int]) -> _Arrays:
        def moved(*values: jax.Array) -> _Arrays:
            return fn([dict(zip(moving, values)).get(position, primal) for position, primal in enumerate(primals)])

        used = None if moving[0] < len(shared) else _is_used(tangents[moving[0]])
        _, found = jax.jvp(moved, [primals[i] for i in moving], [tangents[i] for i in moving])
        return found if used is None else [unless_unused(tangent, used) for tangent in found]

    return [functools.reduce(jnp.add, terms) for terms in zip(*map(along, filter(None, passes)))]


def _is_used(source: jax.Array) -> jax.Array:
    return (source != 0).any()


class _Value(NamedTuple):
    array: jax.Array
    sources: _Sources = frozenset()
    is_clean: bool = True  # Whether it is sure to be finite when its sources are all zero.


@dataclasses.dataclass(frozen=True)
class _Follower:
    """Interprets a function of the sources."""

    used: _Arrays  # By source.
    is_linear: bool  # Then any operation may join values. A custom backward rule may compute anything on the way.

    def follow(self, fn: Callable[[_Arrays], object], shared: Sequence[jax.Array], own: Sequence[jax.Array]) -> _Arrays:
        args = [_Value(x, frozenset([_SHARED])) for x in shared]
        args += [_Value(x, frozenset([position])) for position, x in enumerate(own)]
        return [self.cleaned(result).array for result in self.call(jax.make_jaxpr(fn)([*shared, *own]), args)]

    def cleaned(self, value: _Value) -> _Value:
        if value.is_clean or not value.sources or _SHARED in value.sources:
            return value
        used = functools.reduce(lax.bitwise_or, [self.used[source] for source in sorted(value.sources)])
        return _Value(unless_unused(value.array, used), value.sources)

    def call(self, closed: Jaxpr | ClosedJaxpr, args: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Value, consts), *args], strict=True))
        for eqn in jaxpr.eqns:
            args = [_Value(atom.val) if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
            values.update(zip(eqn.outvars, self._apply(eqn, args), strict=True))
        return [_Value(atom.val) if isinstance(atom, Literal) else values[atom] for atom in jaxpr.outvars]

    def _apply(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        name = eqn.primitive.name
        if len({arg.sources for arg in args if arg.sources}) > 1:
            if name in ("jit", "closed_call", "eval_jaxpr"):
                return self.call(body_of(eqn.params), args)
            if name == "remat2":
                return self._checkpoint(eqn, args)
            if name == "scan":
                return self._scan(eqn, args)
            if name == "cond" and eqn.params.get("branches_platforms") is None:
                return self._cond(eqn, args)
            if self.is_linear or name in _JOINS:
                args = list(map(self.cleaned, args))
        results = compat.bind(eqn, _arrays(args), eqn.params)
        sources = _union(args)
        is_clean = not sources or (name in _KEEP_ZEROS and all(arg.is_clean for arg in args))
        return [_Value(x, sources, is_clean) for x in (results if eqn.primitive.multiple_results else [results])]

    def _checkpoint(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        results: list[_Value] = []

        def body(arrays: _Arrays) -> _Arrays:
            results[:] = self.call(eqn.params["jaxpr"], _holding(args, arrays))
            return _arrays(results)

        def as_before(new: JaxprEqn) -> JaxprEqn:
            changes = {"differentiated": eqn.params["differentiated"]} if new.primitive is eqn.primitive else {}
            return new.replace(params=new.params | changes)

        again = jax.checkpoint(body, prevent_cse=bool(eqn.params["prevent_cse"]), policy=eqn.params["policy"])
        arrays = rewritten(again, as_before, enters=lambda _: False)(_arrays(args))
        return _holding(results, arrays)

    def _cond(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        by_branch: list[list[_Value]] = []

        def branch(jaxpr: ClosedJaxpr) -> _Arrays:
            by_branch.append(self.call(jaxpr, args[1:]))
            return _arrays(by_branch[-1])

        arrays = lax.switch(args[0].array, [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]])
        return [_Value(x, _union(cases), is_clean=False) for x, cases in zip(arrays, zip(*by_branch))]

    def _scan(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        shared, carried = compat.scan_arity(eqn.params)
        first = args[shared : shared + carried]
        xs = args[shared + carried :]
        carry = [value._replace(is_clean=False) for value in first]
        results: list[_Value] = []

        def entering(values: Sequence[_Value]) -> _Arrays:
            return [(x if x.sources == old.sources else self.cleaned(x)).array for x, old in zip(values, carry)]

        def traced_scan() -> ClosedJaxpr:
            def step(arrays: _Arrays, x: tuple[jax.Array, _Arrays]) -> tuple[_Arrays, _Arrays]:
                inputs = [*args[:shared], *_holding(carry, arrays), *_holding(xs, x[1])]
                results[:] = self.call(eqn.params["jaxpr"], inputs)
                return entering(results), _arrays(results[carried:])

            unroll = 1 if compat.is_symbolic(eqn.params["unroll"]) else eqn.params["unroll"]
            steps = lax.iota(jnp.int32, eqn.params["length"]), _arrays(xs)
            scan = functools.partial(
                lax.scan, step, entering(first), steps, reverse=eqn.params["reverse"], unroll=unroll
            )
            with compat.plain_scans():
                return jax.make_jaxpr(scan)()

        while True:  # Until the carry is known to come from all that reaches it in any number of steps.
            traced = traced_scan()
            if all(new.sources <= old.sources for new, old in zip(results, carry)):
                return _holding([*carry, *results[carried:]], compat.eval_jaxpr(*compat.open_jaxpr(traced), []))
            carry = [old._replace(sources=old.sources | new.sources) for new, old in zip(results, carry)]


def _arrays(values: Sequence[_Value]) -> _Arrays:
    return [value.array for value in values]


def _holding(values: Sequence[_Value], arrays: Sequence[jax.Array]) -> list[_Value]:
    return [value._replace(array=array) for value, array in zip(values, arrays, strict=True)]


def _union(values: Sequence[_Value]) -> _Sources:
    return frozenset().union(*(value.sources for value in values))
