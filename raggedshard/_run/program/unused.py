"""An item's derivatives, in which what is unused for that item adds nothing, as in the plain loop.

A result that the loss ignores has zeros for its cotangent, and a leaf that does not move has zeros for its tangent.
Zero times an infinite slope is NaN. So each value is followed back to its *sources*, the tangents or cotangents that
it comes from. Where it joins a value with other sources, it is dropped unless one of its own was used.
That gate's scope names the sources, so that a further derivative can drop what passes through it.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from raggedshard._jax import compat
from raggedshard._jax.types import ClosedJaxpr
from raggedshard._lower.packed.flatten import unless_unused
from raggedshard._lower.padded.rules.control import body_of
from raggedshard._trace.walk import Body, FlatTrace, equations, rewritten

_Arrays: TypeAlias = list[jax.Array]
_Flat: TypeAlias = Callable[[_Arrays], _Arrays]
# Positions among the item's own operands: a tangent or a cotangent, and those of earlier derivatives that it has met.
_Source: TypeAlias = frozenset[int]
_Sources: TypeAlias = frozenset[_Source]

_MOST_PASSES = 8
_SHARED: _Source = frozenset()  # Stands for the sources that all items share, and so use.
_GATE = re.compile(r"unused_unless_([\d_]+)")
_JOINS = {"add_any", "concatenate", "stack"}
_KEEP_ZEROS = {*_JOINS, "broadcast_in_dim", "convert_element_type", "pad", "reshape", "squeeze", "transpose"}


class Vector(NamedTuple):
    """Tangents or cotangents."""

    shared: Sequence[jax.Array]
    own: Mapping[int, jax.Array]  # By position among the item's own operands.
    earlier: Mapping[int, jax.Array]  # Likewise, the sources that the function's gates name.

    @classmethod
    def of(cls, jaxpr: Jaxpr, shared: Sequence[jax.Array], operands: Sequence[jax.Array], count: int) -> "Vector":
        """For a derivative of `jaxpr`. The item's own `operands` end with `count` of the vector's."""
        own = {position: operands[position] for position in range(len(operands) - count, len(operands))}
        return cls(shared, own, {position: operands[position] for position in sorted(_named_in(jaxpr))})

    def used(self) -> dict[int, jax.Array]:
        return {position: (x != 0).any() for position, x in {**self.earlier, **self.own}.items()}


def pull_back(fn: _Flat, primals: _Arrays, vector: Vector) -> _Arrays:
    """The gradients, given the cotangents of the totals and then those of the item's own results."""
    follower = _Follower(vector.used(), is_linear=False)  # Found first, so that no stage has to wait for them.
    _, backward = jax.vjp(fn, primals)
    if vector.earlier or (vector.own and len(vector.own) + len(vector.shared) > 1):
        return follower.follow(backward, vector.shared, vector.own)
    return follower.gated(backward([*vector.shared, *vector.own.values()])[0], vector.own)


def push_forward(fn: _Flat, primals: _Arrays, vector: Vector) -> _Arrays:
    """The results' tangents. Each of a few leaves gets a pass of its own, which stores no step of a loop."""
    if not primals:
        return [jnp.zeros(result.shape, result.dtype) for result in fn([])]
    follower = _Follower(vector.used(), is_linear=True)
    if len(vector.own) > _MOST_PASSES:
        return follower.follow(jax.linearize(fn, primals)[1], vector.shared, vector.own)

    def along(first: int, shared: Sequence[jax.Array], own: Mapping[int, jax.Array]) -> _Arrays:
        tangents = [*shared, *own.values()]
        end = first + len(tangents)

        def moved(*values: jax.Array) -> _Arrays:
            return fn([*primals[:first], *values, *primals[end:]])

        if vector.earlier:
            linear = jax.linearize(moved, *primals[first:end])[1]
            return follower.follow(lambda arrays: linear(*arrays), shared, own)
        return follower.gated(jax.jvp(moved, primals[first:end], tangents)[1], own)

    passes = [along(0, vector.shared, {})] if vector.shared else []
    passes += [along(leaf, [], dict([entry])) for leaf, entry in enumerate(vector.own.items(), len(vector.shared))]
    return [functools.reduce(jnp.add, terms) for terms in zip(*passes)]


def _named_by(eqn: JaxprEqn) -> _Sources:
    """If it is a gate, or a derivative of one, that gate's sources."""
    if eqn.primitive.name != "jit" or eqn.params["name"] != "unless_unused":
        return frozenset()
    names = _GATE.findall(str(eqn.source_info.name_stack))
    return frozenset(frozenset(map(int, source.split("_"))) for name in names for source in name.split("__"))


def _named_in(jaxpr: Body) -> set[int]:
    return {position for eqn in equations(jaxpr) for source in _named_by(eqn) for position in source}


class _Value(NamedTuple):
    array: jax.Array
    sources: _Sources = frozenset()
    is_clean: bool = True  # Whether it is sure to be finite when its sources are all zero.


@dataclasses.dataclass(frozen=True)
class _Follower:
    """Interprets a function of the sources."""

    used: Mapping[int, jax.Array]  # By position.
    is_linear: bool  # Then any operation may join values. A custom backward rule may compute anything on the way.

    def follow(
        self, fn: Callable[[_Arrays], object], shared: Sequence[jax.Array], own: Mapping[int, jax.Array]
    ) -> _Arrays:
        args = [_Value(x, frozenset([_SHARED])) for x in shared]
        args += [_Value(x, _alone([position])) for position, x in own.items()]
        return [self.cleaned(result).array for result in self.call(jax.make_jaxpr(fn)(_arrays(args)), args)]

    def gated(self, arrays: _Arrays, positions: Iterable[int]) -> _Arrays:
        """For the results of a pass that has at most one source."""
        return [self.cleaned(_Value(x, _alone(positions), is_clean=False)).array for x in arrays]

    def cleaned(self, value: _Value) -> _Value:
        if value.is_clean or not value.sources or _SHARED in value.sources:
            return value
        sources = sorted(map(sorted, value.sources))
        each = [functools.reduce(lax.bitwise_and, [self.used[position] for position in source]) for source in sources]
        used = functools.reduce(lax.bitwise_or, each)
        with jax.named_scope("unused_unless_" + "__".join("_".join(map(str, source)) for source in sources)):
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
        sources = _union(args)
        is_join = len({arg.sources for arg in args if arg.sources}) > 1
        if named := _named_by(eqn):
            sources = frozenset(source | earlier for source in sources for earlier in named)
        elif is_join or (sources and _named_in(FlatTrace.of([eqn]))):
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
            if all(_union([new, old]) == old.sources for new, old in zip(results, carry)):
                return _holding([*carry, *results[carried:]], compat.eval_jaxpr(*compat.open_jaxpr(traced), []))
            carry = [old._replace(sources=_union([new, old])) for new, old in zip(results, carry)]


def _alone(positions: Iterable[int]) -> _Sources:
    return frozenset(frozenset([position]) for position in positions)


def _arrays(values: Sequence[_Value]) -> _Arrays:
    return [value.array for value in values]


def _holding(values: Sequence[_Value], arrays: Sequence[jax.Array]) -> list[_Value]:
    return [value._replace(array=array) for value, array in zip(values, arrays, strict=True)]


def _union(values: Sequence[_Value]) -> _Sources:
    """A source that has met more than another is used only if that one is, and so is left out."""
    sources = frozenset().union(*(value.sources for value in values))
    single = {position for source in sources if len(source) == 1 for position in source}
    return frozenset(source for source in sources if len(source) < 2 or source.isdisjoint(single))
