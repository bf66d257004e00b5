"""Cut a trace at its collectives. Every item runs one phase before any runs the next, so none sits inside a loop.

What a later phase needs is saved in slabs, unless it follows cheaply from what is saved anyway.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.leaves import Leaf, widened
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._lower.across.collectives import Collective, OpenTrace
from raggedshard._lower.packed.cutting import cut, packs_images, stage
from raggedshard._lower.packed.flatten import variables
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.padded.extent import ragged_axes
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.registry import RULES
from raggedshard._trace.trace import Trace, leaf_of
from raggedshard._trace.walk import FlatTrace, equations, shape_of

_CHEAP = {"Elementwise", "Layout", "Sizes", "Calls"}
_MOST_REPEATED = 48  # Equations that may be computed again in place of one saved value,
_MOST_READ = 2.5  # and the bytes that they may read, over its own.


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


class PhasedTrace:
    """It serves for a `PaddedTrace` until the program is built. Of the trace's results, the first `summed` add up."""

    def __init__(self, trace: Trace, opened: OpenTrace, summed: int, backend: Backend, usual: Any) -> None:
        self.trace, self.collectives, self.custom_rule = trace, opened.collectives, opened.custom_rule
        self._opened, self._makers = opened, {var: eqn for eqn in opened.eqns for var in eqn.outvars}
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
        self._homes: dict[Any, int] = {}  # By variable that differs between items, the first phase that needs it.
        saved = self._choose_saved(self._crossing(wanted, effects))
        extremes = [one for one in self.collectives if one.form[0] != "psum"]
        self._saved = [*saved, *(one.operand for one in extremes)]
        self.saved = [leaf._replace(dims=_rows_first(leaf.dims)) for leaf in (leaf_of(v.aval) for v in self._saved)]
        self.extremes = {self.collectives.index(one): len(saved) + i for i, one in enumerate(extremes)}
        self.phases: list[Phase] = []
        images = packs_images(trace.jaxpr, backend)
        for level in levels:
            sums = [one for one in self.collectives if one.level == level and one not in extremes]
            saves = [i for i, var in enumerate(saved) if self._homes[var] == level]
            saves += [i for number, i in self.extremes.items() if self.collectives[number].level == level]
            loadable = [i for i, var in enumerate(saved) if self._homes[var] < level]
            outputs = [terms[i] for i in added[level]], saves, results if level == levels[-1] else []
            code, reads, loads = self._trace(sums, *outputs, loadable=loadable, effects=effects[level])
            count = len(sums) + len(added[level])
            staged = None if usual is None else _staged(code, len(reads), count, backend, usual, images)
            self.phases.append(Phase(code, staged, reads, loads, tuple(added[level]), tuple(saves)))
        codes = [phase.code for phase in self.phases]
        self.needs = {need: reason for code in codes for need, reason in code.needs.items()}
        self.guards, self.calls_host = trace.origin.guards, any(code.calls_host for code in codes)
        self.jaxpr = FlatTrace.of([eqn for code in codes for eqn in code.jaxpr.eqns])

    def tile(self, most: int, bucket: Shape, backend: Backend) -> int:
        """Each phase chooses its own."""
        return most

    def _is_computed(self, var: Any) -> bool:
        return var in self._makers and var in self._opened.varying

    def _crossing(self, wanted: Sequence[Sequence[Any]], effects: Sequence[Sequence[Any]]) -> set[Any]:
        """Give each variable its home. Returns those that a later phase reads."""
        found = set()
        for level, (atoms, eqns) in enumerate(zip(wanted, effects)):
            self._homes |= {var: level for eqn in eqns for var in eqn.outvars}
            pending = variables([*atoms, *(var for eqn in eqns for var in eqn.invars)])
            while pending:
                if not self._is_computed(var := pending.pop()):
                    continue
                if var not in self._homes:
                    self._homes |= dict.fromkeys(self._makers[var].outvars, level)
                    pending += variables(self._makers[var].invars)
                elif self._homes[var] < level:
                    found.add(var)
        return found

    def _choose_saved(self, crossing: set[Any]) -> list[Any]:
        witness, saved = np.maximum(self.trace.origin.witness, 16), {}

        def nbytes(some: Any) -> int:
            leaves = (leaf_of(var.aval).stored for var in some)
            return sum(math.prod(int(sizes.evaluate(d, witness)) for d in x.dims) * x.dtype.itemsize for x in leaves)

        def sources(var: Any) -> dict[Any, None] | None:
            """What it would be computed from, if that is cheap."""
            pending, passed, found = [var], set(), {}
            while pending and len(passed) <= _MOST_REPEATED:
                if not self._is_computed(value := pending.pop()) or value in passed:
                    continue
                if value in saved or not _is_cheap(self._makers[value]):
                    found[value] = None
                else:
                    passed.add(value)
                    pending += variables(self._makers[value].invars)
            return None if pending else found

        for var in (var for var in self._makers if var in crossing):
            found, own = sources(var), nbytes([var])
            again = found is not None and nbytes(found.keys() - saved) <= own and nbytes(found) <= _MOST_READ * own
            saved |= found if found is not None and again else {var: None}
        return list(saved)

    def _trace(
        self,
        sums: Sequence[Collective],
        terms: Sequence[Any],
        saves: Sequence[int],
        results: Sequence[Any],
        *,
        loadable: Sequence[int],
        effects: Sequence[Any],
    ) -> tuple[PaddedTrace, tuple[int, ...], tuple[int, ...]]:
        """One phase, with what it reads and loads."""
        opened, kept = self._opened, [self._saved[i] for i in saves]
        outputs = [*(one.operand for one in sums), *terms, *kept, *results]
        live, stops, eqns = set(variables(outputs)), {self._saved[i] for i in loadable}, []
        for eqn in reversed(opened.eqns):
            if any(var in live and var not in stops for var in eqn.outvars) or any(eqn is one for one in effects):
                live.update(variables(eqn.invars))
                eqns.append(eqn)
        made = {var for eqn in eqns for var in eqn.outvars}
        common = [*opened.given, *(one.result for one in self.collectives)]
        reads = tuple(i for i, var in enumerate(common) if var in live)
        loads = tuple(i for i in loadable if self._saved[i] in live - made)
        loaded, consts = [self._saved[i] for i in loads], [var for var in opened.consts if var in live]
        plain = [*(common[i] for i in reads), *opened.own]
        jaxpr = self.trace.jaxpr.replace(
            constvars=[], invars=[*consts, *plain, *loaded], outvars=outputs, eqns=eqns[::-1], effects=frozenset()
        )

        def run(*args: Any) -> list[Any]:
            rows = zip(args[len(plain) :], loaded)
            whole = [lax.transpose(x, np.argsort(_order(shape_of(var))).tolist()) for x, var in rows]
            found = iter(compat.eval_jaxpr(jaxpr, (), [*map(opened.consts.get, consts), *args[: len(plain)], *whole]))
            return [
                *(lax.convert_element_type(next(found), widened(one.result.aval.dtype)) for one in sums),
                *(next(found) for _ in terms),
                *(lax.transpose(next(found), _order(shape_of(var))) for var in kept),
                *found,
            ]

        inputs: list[Leaf] = [*(leaf_of(var.aval) for var in plain), *(self.saved[i] for i in loads)]
        return PaddedTrace(self.trace.origin.trace(run, inputs, len(reads))), reads, loads


def _staged(code: PaddedTrace, shared: int, summed: int, backend: Backend, usual: Any, images: bool) -> Any:
    """Phases are many, so one that needs no buckets is packed even without products: it then compiles once."""
    whole = cut(code, shared, summed, backend, usual, pixels=images and "leaves").staged
    return whole if whole is not None and not whole.item_stages else stage(code, shared, summed, backend, usual).staged


def _is_cheap(eqn: Any) -> bool:
    eqns = list(equations(FlatTrace.of([eqn])))
    return all(not one.effects and getattr(RULES.get(one.primitive.name), "family", "") in _CHEAP for one in eqns)


def _order(dims: Sequence[Any]) -> list[int]:
    """The ragged axes first, so that a row's elements lie side by side in a slab."""
    return sorted(range(len(dims)), key=lambda axis: axis not in ragged_axes(dims))


def _rows_first(dims: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sorted(dims, key=lambda dim: isinstance(dim, int)))
