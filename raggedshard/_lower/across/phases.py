"""Cut a trace at its collectives. Every item runs one phase before any runs the next, so none sits inside a loop.

What a later phase needs is saved in slabs, unless it follows cheaply from what is saved anyway.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.leaves import Leaf, widened
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.across.collectives import Collective, OpenTrace
from raggedshard._lower.across.count import NeedsPlainCount, counts_served, symbols_among
from raggedshard._lower.packed.cutting import cut, packs_images, stage
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.extent import ragged_axes
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.registry import family_of
from raggedshard._lower.padded.tiling import Pace
from raggedshard._trace.trace import Trace, leaf_of
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, shape_of, symbolic_sizes, variables

_CHEAP = {"Elementwise", "Layout", "Sizes", "Calls"}
_MOST_REPEATED = 48  # Equations that may be computed again in place of one saved value.
_MOST_READ = 2.5  # What those equations may read, as a multiple of the value's bytes.
_USUAL_COUNT = 128  # Of a call's items, for weighing one against another.


class Phase(NamedTuple):
    """Its trace takes the shared values that it `reads`, the item's own inputs, and the values that it `loads`.

    It gives its collectives' sums, its `terms`, the values that it `saves`, and in the last phase the item's results.
    """

    code: PaddedTrace
    staged: StagedTrace | None
    reads: tuple[int, ...]  # Among the trace's constants, its shared arguments and the results of all collectives.
    loads: tuple[int, ...]  # Among `PhasedTrace.saved`.
    terms: tuple[int, ...]  # Among the whole trace's.
    saves: tuple[int, ...]
    counted: bool  # Whether the number of items is among its sizes. It then runs padded.


class PhasedTrace:
    """It stands in for a `PaddedTrace` until the program is built. The trace's first `summed` results add up."""

    def __init__(
        self,
        trace: Trace,
        opened: OpenTrace,
        summed: int,
        backend: Backend,
        usual: Sequence[int] | None,
        sharded: Collection[Shape],
    ) -> None:
        origin = trace.origin
        count = origin.count_symbol
        self.trace = trace if count is None else dataclasses.replace(trace, work=trace.work.given(count, _USUAL_COUNT))
        self.collectives = opened.collectives
        self.custom_rule = opened.custom_rule
        self._opened = opened
        self._makers = {var: eqn for eqn in opened.eqns for var in eqn.outvars}
        terms, results = opened.results[:summed], opened.results[summed:]
        levels = range(1 + max((one.level + 1 for one in self.collectives), default=0))
        # A term is added as soon as it can be, so that a layer's cotangent need not be kept for its weights' gradient.
        added = [[i for i, term in enumerate(terms) if opened.level([term]) == level] for level in levels]
        wanted = [
            [*(one.operand for one in self.collectives if one.level == level), *(terms[i] for i in added[level])]
            for level in levels
        ]
        wanted[-1] += results
        effects = [
            [eqn for eqn in opened.eqns if eqn.effects and opened.level(eqn.invars) == level] for level in levels
        ]
        self._homes: dict[Var, int] = {}  # By variable that differs between items, the first phase that needs it.
        saved = self._choose_saved(self._crossing(wanted, effects))
        exchanged = {number: one for number, one in enumerate(self.collectives) if one.name != "psum"}
        self._saved = [*saved, *(one.result if one.is_sum else one.operand for one in exchanged.values())]
        self.saved = [_rows_first(leaf_of(var.aval)) for var in self._saved]
        # By collective other than a `psum`, the saved value that each item gives to it, or takes from its sum.
        self.exchanged = {number: len(saved) + i for i, number in enumerate(exchanged)}
        through = [(exchanged[number], i) for number, i in self.exchanged.items()]
        self.phases: list[Phase] = []
        images = packs_images(trace.jaxpr, backend)
        for level in levels:
            sums = [one for one in self.collectives if one.level == level and one.is_sum]
            saves = [i for i, var in enumerate(saved) if self._homes[var] == level]
            saves += [i for one, i in through if one.level == level and not one.is_sum]
            loadable = [i for i, var in enumerate(saved) if self._homes[var] < level]
            loadable += [i for one, i in through if one.level < level and one.is_sum]
            outputs = [terms[i] for i in added[level]], saves, results if level == levels[-1] else []
            code, reads, loads = self._trace(sums, *outputs, loadable=loadable, effects=effects[level])
            counted = count is not None and count in _symbols_in(code)
            staged = None
            if usual is not None and not counted:
                staged = _staged(code, len(reads), len(sums) + len(added[level]), backend, usual, sharded, images)
            self.phases.append(Phase(code, staged, reads, loads, tuple(added[level]), tuple(saves), counted))
        codes = [phase.code for phase in self.phases]
        needs = {need: reason for code in codes for need, reason in code.needs.items()}
        self.needs = {need: reason for need, reason in needs.items() if not origin.is_about_count(need)}
        self.guards = origin.guards
        self._count_guards = [*origin.count_guards, *filter(origin.is_about_count, needs)]
        # Each phase has its own. Tiles are planned for the one that needs them widest.
        paces = (phase.code.pace for phase in self.phases if not phase.counted)
        self.pace = max(paces, key=lambda pace: (pace.steps_together, not pace.is_plain), default=Pace())
        self.calls_host = any(code.calls_host for code in codes)
        self.jaxpr = FlatTrace.of([eqn for code in codes for eqn in code.jaxpr.eqns])

    def tile(self, most: int, bucket: Shape, backend: Backend) -> int:
        """Each phase chooses its own."""
        return most

    def counts(self, bucket: Shape, capacity: int) -> np.ndarray:
        """For each number of items from 0 to `capacity`, whether the trace serves it."""
        origin = self.trace.origin
        if origin.count is None:
            return np.ones(capacity + 1, bool)
        if origin.count_symbol is None:
            return np.isin(np.arange(capacity + 1), [0, int(origin.count)])
        if origin.count_symbol != len(bucket):
            raise NeedsPlainCount("it runs at an exact shape in a padded bucket")
        return counts_served(self._count_guards, bucket, capacity)

    def _is_computed(self, var: Var) -> bool:
        return var in self._makers and var in self._opened.varying

    def _crossing(self, wanted: Sequence[Sequence[Atom]], effects: Sequence[Sequence[JaxprEqn]]) -> set[Var]:
        """Give each variable its home. Returns those that a later phase reads."""
        found = set()
        for level, (atoms, eqns) in enumerate(zip(wanted, effects)):
            self._homes |= {var: level for eqn in eqns for var in eqn.outvars}
            pending = variables([*atoms, *(var for eqn in eqns for var in eqn.invars)])
            while pending:
                var = pending.pop()
                if not self._is_computed(var):
                    continue
                if var not in self._homes:
                    self._homes |= dict.fromkeys(self._makers[var].outvars, level)
                    pending += variables(self._makers[var].invars)
                elif self._homes[var] < level:
                    found.add(var)
        return found

    def _choose_saved(self, crossing: set[Var]) -> list[Var]:
        witness = np.maximum(self.trace.origin.witness, 16)
        saved: dict[Var, None] = {}  # An ordered set.

        def nbytes(some: Iterable[Var]) -> int:
            leaves = (leaf_of(var.aval).stored for var in some)
            return sum(math.prod(int(sizes.evaluate(d, witness)) for d in x.dims) * x.dtype.itemsize for x in leaves)

        def sources(var: Var) -> dict[Var, None] | None:
            """What it would be computed from, if that is cheap."""
            pending = [var]
            passed: set[Var] = set()
            found: dict[Var, None] = {}
            while pending and len(passed) <= _MOST_REPEATED:
                value = pending.pop()
                if not self._is_computed(value) or value in passed:
                    continue
                if value in saved or not _is_cheap(self._makers[value]):
                    found[value] = None
                else:
                    passed.add(value)
                    pending += variables(self._makers[value].invars)
            return None if pending else found

        for var in (var for var in self._makers if var in crossing):
            found = sources(var)
            own = nbytes([var])
            if found is not None and nbytes(found.keys() - saved) <= own and nbytes(found) <= _MOST_READ * own:
                saved |= found
            else:
                saved[var] = None
        return list(saved)

    def _trace(
        self,
        sums: Sequence[Collective],
        terms: Sequence[Atom],
        saves: Sequence[int],
        results: Sequence[Atom],
        *,
        loadable: Sequence[int],
        effects: Sequence[JaxprEqn],
    ) -> tuple[PaddedTrace, tuple[int, ...], tuple[int, ...]]:
        """One phase, with what it reads and loads."""
        opened = self._opened
        kept = [self._saved[i] for i in saves]
        outputs = [*(one.operand for one in sums), *terms, *kept, *results]
        live = set(variables(outputs))
        stops = {self._saved[i] for i in loadable}
        eqns = []
        for eqn in reversed(opened.eqns):
            if any(var in live and var not in stops for var in eqn.outvars) or any(eqn is one for one in effects):
                live.update(variables(eqn.invars))
                eqns.append(eqn)
        made = {var for eqn in eqns for var in eqn.outvars}
        common = [*opened.given, *(one.result for one in self.collectives)]
        reads = tuple(i for i, var in enumerate(common) if var in live and var not in stops)
        loads = tuple(i for i in loadable if self._saved[i] in live - made)
        loaded = [self._saved[i] for i in loads]
        consts = [var for var in opened.consts if var in live]
        plain = [*(common[i] for i in reads), *opened.own]
        jaxpr = self.trace.jaxpr.replace(
            constvars=[], invars=[*consts, *plain, *loaded], outvars=outputs, eqns=eqns[::-1], effects=frozenset()
        )
        values = [opened.consts[var] for var in consts]

        def run(*args: jax.Array) -> list[jax.Array]:
            rows = zip(args[len(plain) :], loaded)
            whole = [lax.transpose(x, np.argsort(_order(shape_of(var))).tolist()) for x, var in rows]
            found = iter(compat.eval_jaxpr(jaxpr, (), [*values, *args[: len(plain)], *whole]))
            return [
                *(lax.convert_element_type(next(found), widened(dtype_of(one.result))) for one in sums),
                *(next(found) for _ in terms),
                *(lax.transpose(next(found), _order(shape_of(var))) for var in kept),
                *found,
            ]

        inputs: list[Leaf] = [*(leaf_of(var.aval) for var in plain), *(self.saved[i] for i in loads)]
        return PaddedTrace(self.trace.origin.trace(run, inputs, len(reads))), reads, loads


def _staged(
    code: PaddedTrace,
    shared: int,
    summed: int,
    backend: Backend,
    usual: Sequence[int],
    sharded: Collection[Shape],
    images: bool,
) -> StagedTrace | None:
    """Phases are many, so one that needs no buckets is packed even without products: it then compiles once."""
    whole = cut(code, shared, summed, backend, usual, sharded, pixels="leaves" if images else False).staged
    if whole is not None and not whole.item_stages:
        return whole
    return stage(code, shared, summed, backend, usual, sharded).staged


def _symbols_in(code: PaddedTrace) -> set[int]:
    ends = (dim for var in (*code.jaxpr.invars, *code.jaxpr.outvars) for dim in shape_of(var))
    return symbols_among([*ends, *(dim for eqn in code.trace.jaxpr.eqns for dim in symbolic_sizes(eqn))])


def _is_cheap(eqn: JaxprEqn) -> bool:
    return all(not one.effects and family_of(one) in _CHEAP for one in equations(FlatTrace.of([eqn])))


def _order(dims: Sequence[Length]) -> list[int]:
    """The ragged axes first, so that a row's elements lie side by side in a slab."""
    return sorted(range(len(dims)), key=lambda axis: axis not in ragged_axes(dims))


def _rows_first(leaf: Leaf) -> Leaf:
    """The leaf with its axes in that order."""
    return leaf._replace(dims=tuple(sorted(leaf.dims, key=lambda dim: isinstance(dim, int))))
