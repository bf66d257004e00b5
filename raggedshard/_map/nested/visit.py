"""One run of a function on an item whose lists are folded."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from raggedshard._batch.folding import Element, Listed, Path, Stacked, is_folded, main_leaf
from raggedshard._core.leaves import Leaf, Structure, is_key, weakened
from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._map.nested.lists import Body, Elements, InnerList, NeedsList, NeedsTotals, Parts
from raggedshard._trace.walk import equations, shape_of


class Address(NamedTuple):
    """Which inner mapping is meant: the one of that number among those that an item runs over that level."""

    level: int
    number: int


class Sample(NamedTuple):
    """The type of one of a level's items, and of one in each further level."""

    structure: Structure
    leaves: tuple[Leaf, ...]
    levels: tuple["Sample", ...]

    def blank(self) -> object:
        return self.structure.build(map(blank, self.leaves))


def blank(leaf: Leaf) -> jax.Array:
    return typed(jnp.zeros(leaf.stored.dims, leaf.stored.dtype), leaf)


def typed(stored: jax.Array, leaf: Leaf | ShapedArray) -> jax.Array:
    """From how a slab holds it."""
    if is_key(leaf.dtype):
        return compat.wrap_keys(stored, leaf.dtype)
    return weakened(stored) if (leaf.weak if isinstance(leaf, Leaf) else leaf.weak_type) else stored


class Results(NamedTuple):
    """The form of an inner function's result. If the results are joined, that of one of their rows."""

    structure: Structure
    leaves: tuple[Leaf, ...]
    share: Fraction | None = None  # Then, a result's rows for each number in its element's `main_leaf`.

    @classmethod
    def of(cls, body: Body, share: Fraction | None = None) -> "Results":
        avals = map(compat.aval_of, body.jaxpr.outvars)
        leaves = (Leaf(aval.shape[share is not None :], aval.dtype, aval.weak_type) for aval in avals)
        return cls(body.structure, tuple(leaves), share)

    def rows(self, size: Length) -> Length:
        """For elements of that size in all."""
        assert self.share is not None
        return size * self.share.numerator // self.share.denominator

    def describe(self, body: Body, size: Length) -> bool:
        """For an element of that size."""
        if Results.of(body, self.share) != self:
            return False
        share = self.share
        rows = (shape_of(var)[0] for var in body.jaxpr.outvars)
        return share is None or all(bool(one * share.denominator - size * share.numerator == 0) for one in rows)


class Target(NamedTuple):
    """The inner mapping that a run is to find, and the element that it is to be traced for, if there is one."""

    address: Address
    element: Parts | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """An inner mapping in a trace. Its operands are the positions, what `closes` over, and the `body`'s constants."""

    visit: "Visit"
    address: Address
    results: Results
    types: tuple[ShapedArray, ...]
    closes: int  # As traced for the sample, which is the same in every run.
    body: Body | None  # As traced for the target's element, whose rank it takes.


mark_p = Primitive("inner_mapping")
mark_p.multiple_results = True
mark_p.def_abstract_eval(lambda *_, mark: mark.types)


class Found(BaseException):
    """The run has come to its target, and the rest of the function is of no use."""


class Visit:
    """The results of the inner mappings that are `known` are looked up. The others are marked, if it `marks`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        known: Mapping[Address, tuple[Results, Sequence[jax.Array]]],
        *,
        marks: bool,
        target: Target | None = None,
    ) -> None:
        self._samples = samples
        self._known = known
        self._marks = marks
        self._target = target
        self._trace = compat.current_trace()
        self._counts: collections.Counter[int] = collections.Counter()
        self._refusal: NeedsList | None = None
        self.unused: set[int] = set()
        self.maps = False
        self.used: set[Path] = set()
        self.marked: list[Mark] = []
        self.kept: list[jax.Array] = []  # Results of marks. JAX drops an equation whose results nobody holds.

    def run(self, fn: Callable[[object], object], item: object, real: Callable[[Path], bool] | None = None) -> object:
        """The lists that are to be `real` have one element."""

        def as_list(node: object) -> object:
            if not isinstance(node, (Stacked, Listed)):
                return node
            elements = _elements_in(node)
            return [self._any_element(elements)] if real and real(node.path) else InnerList(self, elements)

        result = None
        try:
            result = fn(jax.tree.map(as_list, item, is_leaf=is_folded))
            jax.tree.structure(result)  # A list in it refuses this.
            if self.unused:
                self.refuse()
        except Found:
            pass
        if self._refusal:  # The function has caught it.
            raise self._refusal
        return result

    def refuse(self, path: Path | None = None) -> NoReturn:
        self._refusal = self._refusal or NeedsList(path)
        raise self._refusal

    def traced(self, elements: Elements) -> Elements:
        """The same, traced now. What their function reads may change before another mapping takes them."""
        if elements.level is not None and not self._marks:  # All results are looked up, and no element is made.
            return elements
        sampled = elements.trace(functools.partial(self._from_sample, elements))
        target = self._target
        wanted = target.element if target and target.address.level == elements.level else None
        own = elements.trace(lambda rank, row: elements.make(rank, row, wanted)) if wanted else sampled

        def make(rank: jax.Array, row: Sequence[jax.Array], parts: Parts) -> object:
            body = own if parts is wanted else sampled
            return body.structure.build(compat.eval_jaxpr(body.jaxpr, body.consts, [rank, *row]))

        return elements._replace(make=make)

    def stacked(self, elements: Elements) -> object:
        self.used.update(elements.paths)
        if elements.level is None:
            return (elements.side_by_side() or self.refuse(elements.paths[0]))[0]
        return self._results(elements, joins=False)[0]

    def joined(self, elements: Elements) -> tuple[object, jax.Array]:
        """With each element's number of rows."""
        if elements.level is not None:
            self.used.update(elements.paths)
            values, lengths = self._results(elements, joins=True)
            return values, lengths[0]
        stack = self.stacked(elements)
        shapes = [leaf.shape for leaf in jax.tree.leaves(stack)]
        if not shapes or any(len(shape) < 2 or shape[1] != shapes[0][1] for shape in shapes):
            self.refuse(elements.paths[0])
        values = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), stack)
        return values, jnp.full(elements.count, shapes[0][1], jnp.int32)

    def _results(self, elements: Elements, *, joins: bool) -> tuple[object, Sequence[jax.Array]]:
        """If it `joins` them, the lengths follow."""
        assert elements.level is not None and elements.positions is not None
        address = Address(elements.level, self._counts[elements.level])
        self._counts[address.level] += 1
        is_target = self._target is not None and self._target.address == address  # Then nothing reads the results.
        if joins and elements.total is None and not is_target:
            self._refusal = NeedsTotals()
            self.refuse()
        if address in self._known:
            results, stacks = self._known[address]
            if joins != (results.share is not None):
                self.refuse()
            found = _look_up_rows(results, stacks, elements) if joins else _look_up(stacks, elements.positions)
            arrays = [*map(typed, found, results.leaves), *found[len(results.leaves) :]]
        elif elements.count == 0:
            results, _ = self._sampled(elements, joins)
            arrays = [blank(Leaf(aval.shape, aval.dtype, aval.weak_type)) for aval in _types(results, elements)]
        else:
            results, arrays = self._mark(address, elements, joins) if self._marks else self.refuse()
        return results.structure.build(arrays), arrays[len(results.leaves) :]

    def _sampled(self, elements: Elements, joins: bool) -> tuple[Results, Body]:
        assert elements.level is not None
        body = Body.of(lambda: self._any_element(elements))
        if not joins:
            return Results.of(body), body
        size = _size(cast(Element, self._samples[elements.level].blank()).parts, elements)
        shapes = [shape_of(var) for var in body.jaxpr.outvars]
        if not (size and shapes and all(shapes) and isinstance(shapes[0][0], int)):
            self.refuse(elements.paths[0])
        return Results.of(body, Fraction(shapes[0][0], int(size))), body

    def _any_element(self, elements: Elements) -> object:
        """Made from zeros, but for its rows."""
        rank = jnp.zeros((), jnp.int32)
        row = [blank(Leaf(x.shape[1:], x.dtype)) if elements.count == 0 else x[rank] for x in elements.rows]
        return self._from_sample(elements, rank, row)

    def _from_sample(self, elements: Elements, rank: jax.Array, row: Sequence[jax.Array]) -> object:
        """Its own lists belong to a run of their own."""
        if elements.level is None:
            return elements.make(rank, row, ())
        sample = self._samples[elements.level]
        visit = Visit(sample.levels, {}, marks=True)
        return visit.run(lambda element: elements.make(rank, row, cast(Element, element).parts), sample.blank())

    def _mark(self, address: Address, elements: Elements, joins: bool) -> tuple[Results, list[jax.Array]]:
        results, sampled = self._sampled(elements, joins)
        target = self._target if self._target and self._target.address == address else None
        body = None
        if target and (parts := target.element):
            index = jax.ShapeDtypeStruct((), jnp.int32)
            body = Body.of(lambda rank: elements.make(rank, [x[rank] for x in elements.rows], parts), index)
            if body.calls_host or not results.describe(body, _size(parts, elements)):
                self.refuse(elements.paths[0])
        if sampled.calls_host or sampled.structure.has_text:
            self.refuse(elements.paths[0])
        if any(eqn.primitive is mark_p and eqn.params["mark"].visit is self for eqn in equations(sampled.jaxpr)):
            self.refuse()  # The inner function maps over a list of its owner's.
        mark = Mark(self, address, results, _types(results, elements), len(sampled.consts), body)
        arrays = mark_p.bind(elements.positions, *sampled.consts, *(body.consts if body else ()), mark=mark)
        self.marked.append(mark)
        if compat.current_trace() is self._trace:
            self.kept += arrays
            if target:
                raise Found
        return results, arrays


def _size(parts: Parts, elements: Elements) -> Length:
    return getattr(main_leaf(parts[elements.part]), "size", 0)


def _types(results: Results, elements: Elements) -> tuple[ShapedArray, ...]:
    """Of an item's stacked results, or else of its joined ones and their lengths."""
    if results.share is None:
        return tuple(ShapedArray((elements.count, *leaf.dims), leaf.dtype, leaf.weak) for leaf in results.leaves)
    rows = results.rows(elements.total or 0)
    lengths = ShapedArray((elements.count,), jnp.int32)
    return *(ShapedArray((rows, *leaf.dims), leaf.dtype, leaf.weak) for leaf in results.leaves), lengths


def _look_up(stacks: Sequence[jax.Array], positions: jax.Array) -> list[jax.Array]:
    """Indexing would give a constant for an empty list, which neither has a gradient nor is the item's own."""

    def rows(stack: jax.Array) -> jax.Array:
        numbers = jax.lax.GatherDimensionNumbers(tuple(range(1, stack.ndim)), (0,), (0,))
        return jax.lax.gather(stack, positions[:, None], numbers, (1, *stack.shape[1:]), mode="clip")

    return list(map(rows, stacks))


def _look_up_rows(results: Results, stacks: Sequence[jax.Array], elements: Elements) -> list[jax.Array]:
    """`stacks` has each leaf's rows, then by element where those start, and then how many they are."""
    assert elements.positions is not None
    count = len(results.leaves)
    *starts, lengths = _look_up(stacks[count:], elements.positions)
    stops = jnp.cumsum(lengths)
    rows = jnp.arange(results.rows(elements.total or 0), dtype=jnp.int32)
    is_within = (rows[:, None] >= stops - lengths) & (rows[:, None] < stops)
    shifts = (jnp.where(is_within, start - (stops - lengths), 0).sum(axis=1, dtype=jnp.int32) for start in starts)
    return [*(_look_up([table], rows + shift)[0] for table, shift in zip(stacks, shifts)), lengths]


def _elements_in(node: Stacked | Listed) -> Elements:
    if isinstance(node, Stacked):
        rows = [jnp.asarray(array) for array in node.rows]
        return Elements(rows[0].shape[0], lambda _, row, __: node.element(row), rows, paths=(node.path,))
    return Elements(
        count=node.positions.shape[0],
        make=lambda _, __, parts: parts[node.part],
        level=node.level,
        positions=jnp.asarray(node.positions),
        paths=(node.path,),
        part=node.part,
        total=None if node.total is None else node.total.shape[0],
    )
