"""A trace cut into stages, and whether that is worth it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from raggedshard._base.backend import Backend
from raggedshard._base.leaves import is_key
from raggedshard._base.sizes import Size
from raggedshard._packed.exact import with_exact_comparisons
from raggedshard._packed.flatten import flatten, variables
from raggedshard._packed.nodes import ITEMS, Node, domain_of, own_equation
from raggedshard._packed.rules import Rules
from raggedshard._packed.stages import Stage, absorb, schedule, with_buffers
from raggedshard._packed.storage import assign_buffers, fill_stages
from raggedshard._packed.totals import Totals
from raggedshard._padded.lower import PaddedTrace
from raggedshard._trace.walk import FlatTrace, equations, is_ragged, shape_of
from raggedshard._trace.work import count_work

_VIEWS = {"transpose", "broadcast_in_dim", "reshape", "squeeze"}  # Left beside their readers, which absorb them.
_SHORTEST = 16  # Costs are compared at no lesser lengths, since later items may be longer than the first.
_LEAST_PRODUCTS = 0.05  # Of the function's work, the share that products of rows with weights must have.
# Storing values and computing them again adds work. It may add this much, and the second share more where item stages
# are nothing of the whole. From half of it on, too little is left to pack.
_MOST_ADDED = 0.05, 0.35
_ROWS_TO_READ_WEIGHTS = 27  # A product takes as long as if it had this many more. Padded, each item pays for that.


class StagedTrace:
    """The trace's first `shared` inputs are the same for all items, and its first `summed` results add up.

    If it is `forced`, whatever can run packed does, and a rule that fails raises.
    """

    def __init__(self, padded: PaddedTrace, shared: int, summed: int, forced: bool) -> None:
        self.padded, self.flat = padded, (flat := flatten(padded.trace.jaxpr, padded.expansions))
        self.inputs = [*flat.constvars, *flat.invars[:shared]]
        common = set(self.inputs)
        for eqn in flat.eqns:
            if common.issuperset(variables(eqn.invars)) and not is_ragged(eqn):
                common.update(eqn.outvars)
        self.totals = Totals(flat.eqns, flat.outvars[:summed], flat.outvars[summed:], common)

        nodes = [Node(own_equation("input", [], [var]), "shared") for var in self.inputs]
        nodes += [Node(own_equation("leaf", [], [v], position=i), "leaf") for i, v in enumerate(flat.invars[shared:])]
        rules = Rules(len(padded.trace.origin.witness), strict=forced)
        for eqn in self.totals.eqns:
            if eqn.outvars[0] in common:
                nodes.append(Node(eqn, "shared", cheap=eqn.primitive.name in _VIEWS))
            else:
                nodes.append(rules.node_for(eqn, [not variables([x]) or x in common for x in eqn.invars]))
        nodes = with_buffers(with_exact_comparisons(nodes if forced else absorb(nodes), common), common)
        by_item = {var for node in nodes if node.role == "item" for var in node.outvars}
        for node in self.totals.sums:  # What an item stage makes is added up there, and need not be stored.
            nodes.append(node)
            node.domain = None if node.eqn.primitive.name == "sum" and node.invars[0] in by_item else node.domain
        for position, var in enumerate(flat.outvars[summed:]):
            domain = None if variables([var]) and var in by_item else domain_of(var)
            nodes.append(Node(own_equation("write", [var], [], position=position), "write", domain))
        self.common = common
        self.stages = fill_stages(nodes, *schedule(nodes))
        self.buffers, self.held = assign_buffers(self.stages)

    @functools.cached_property
    def domains(self) -> list[Size]:
        """Those that have rows in a pack."""
        found = [ITEMS, *(stage.domain for stage in self.stages), *(buffer.domain for buffer in self.buffers)]
        return [domain for domain in dict.fromkeys(found) if domain is not None]

    @functools.cached_property
    def stage_work(self) -> dict[Stage, Any]:
        return {stage: _work([stage]) for stage in self.stages}

    @property
    def item_stages(self) -> int:
        return sum(stage.domain is None for stage in self.stages)

    @functools.cached_property
    def padded_work(self) -> Any:
        """What depends on an item's bucket: the item stages, and the slabs, which are padded if a result is ragged."""
        jaxpr = self.padded.trace.jaxpr
        ragged = [shape_of(var) for var in jaxpr.outvars if domain_of(var) != ITEMS]
        moved = ragged and ragged + [shape_of(var) for var in jaxpr.invars if domain_of(var) != ITEMS]
        return _work([stage for stage in self.stages if stage.domain is None], moved)

    @functools.cached_property
    def packed_work(self) -> Any:
        """The rest, which depends on its true lengths."""
        return _work([stage for stage in self.stages if stage.domain is not None])

    @property
    def products(self) -> list[Any]:
        return [node.eqn for stage in self.stages for node in stage.nodes if node.product]


def _work(stages: Sequence[Stage], moved: Sequence[tuple[Any, ...]] = ()) -> Any:
    eqns = [node.eqn for stage in stages for node in stage.nodes if node.role != "shared"]
    buffered = [shape_of(var) for stage in stages for var in (*stage.loads, *stage.stores)]
    return count_work(FlatTrace.of(eqns), [*buffered, *moved])


def _is_plain(var: Any) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    is_array = type(var.aval).__name__ == "ShapedArray" and (is_key(dtype) or np.dtype(dtype).itemsize > 0)
    return is_array and not any(isinstance(dim, int) and dim == 0 for dim in shape_of(var))


def stage(
    padded: PaddedTrace, shared: int, summed: int, backend: Backend, usual: np.ndarray | None
) -> StagedTrace | None:
    """`None` if the whole function is better off as one item stage, which is the padded program.

    That is judged for an item of the `usual` lengths. Without them, the trace is cut wherever it can be.
    """
    trace, always = padded.trace, usual is None or backend.always_packs
    eqns = list(equations(trace.jaxpr))
    if not trace.origin.witness or padded.calls_host:  # Stages may drop, repeat and reorder equations.
        return None
    if not always and not any(eqn.primitive.name == "dot_general" and is_ragged(eqn) for eqn in eqns):
        return None
    if not all(map(_is_plain, (*trace.jaxpr.invars, *(var for eqn in eqns for var in eqn.outvars)))):
        return None
    try:
        staged = StagedTrace(padded, shared, summed, forced=backend.always_packs)
    except Exception:  # As on a form that a new JAX brings. It costs speed, and not the result.
        if backend.always_packs:
            raise
        return None
    if usual is None or always:
        return staged
    lengths = np.maximum([usual], _SHORTEST)
    whole, products = trace.work(lengths), count_work(FlatTrace.of(staged.products), [])(lengths)
    work = staged.packed_work(lengths) + staged.padded_work(lengths)
    most = 1 + _MOST_ADDED[0] + _MOST_ADDED[1] * np.maximum(0, 1 - 2 * staged.padded_work(lengths) / work)
    allowed = most * whole + products * _ROWS_TO_READ_WEIGHTS / lengths.max()
    return staged if staged.products and _LEAST_PRODUCTS * work <= products and work <= allowed else None
