"""A trace cut into stages. What is particular to a kind of device is left to that kind's subclass."""

import abc
import functools
from collections.abc import Collection, Sequence
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Var

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.sizes import Shape, Size
from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._lower.packed.exact import with_exact_comparisons
from raggedshard._lower.packed.flatten import flatten, is_shared
from raggedshard._lower.packed.images.primitives import pixels_p, window_p
from raggedshard._lower.packed.images.rewrite import to_pixels
from raggedshard._lower.packed.nodes import (
    ITEMS,
    Block,
    Node,
    Repeat,
    domain_of,
    known_domain,
    own_equation,
    row_bytes,
    width,
)
from raggedshard._lower.packed.repeats import boundary_node, boundary_of, derived, follows_from, with_repeats
from raggedshard._lower.packed.rules import Rules
from raggedshard._lower.packed.stages import Stage, absorb, schedule, with_buffers
from raggedshard._lower.packed.storage import fill_stages, kept_by_step
from raggedshard._lower.packed.totals import Totals
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.tiling import Loops, Pace, pace_of
from raggedshard._trace.walk import FlatTrace, shape_of
from raggedshard._trace.work import Work, count_work

_VIEWS = {"transpose", "broadcast_in_dim", "reshape", "squeeze"}  # Left beside their readers, which absorb them.
_SHORTEST = 16  # Costs are compared at no lesser lengths, since later items may be longer than the first.
_LEAST_PRODUCTS = 0.05  # Of the function's work, the share that products of rows with weights must have.
_MOST_GATHERED = 1 / 32  # Of the sharded weights, the share that one stage reads or adds to.

Pixels: TypeAlias = bool | Literal["leaves"]  # Whether images are packed. With "leaves", even without a window.


class StagedTrace(abc.ABC):
    """The trace's first `shared` inputs are the same for all items, and its first `summed` results add up.

    With `pixels`, images are packed too. Its items have about the `usual` lengths. Shared arrays of the `sharded`
    shapes may be gathered stage by stage, so no stage takes on many.
    """

    block: ClassVar[type[Block]]

    def __init__(
        self,
        padded: PaddedTrace,
        shared: int,
        summed: int,
        usual: Sequence[int],
        backend: Backend,
        pixels: Pixels,
        sharded: Collection[Shape],
    ) -> None:
        forced = backend.always_packs  # Then whatever can run packed does, and a rule that fails raises.
        given = [*padded.jaxpr.constvars, *padded.jaxpr.invars[:shared]]
        self.sharded_shapes = sharded
        self.sharded = [var for var in given if shape_of(var) in sharded]
        repeats: dict[Var, Repeat] = {}
        if pixels:
            flat = to_pixels(flatten(padded.jaxpr, fences=backend.straight), shared, of_leaves=pixels == "leaves")
        else:
            flat, repeats = with_repeats(padded.jaxpr, given, self.sharded, fences=backend.straight)
        self.padded = padded
        self.flat = flat
        self.usual = tuple(map(int, usual))
        self.windows = [eqn for eqn in flat.eqns if eqn.primitive is window_p]
        self.on_pixels = bool(self.windows) or any(eqn.primitive is pixels_p for eqn in flat.eqns)
        self.pixels: Pixels = self.on_pixels and pixels
        self.inputs = [*flat.constvars, *flat.invars[:shared]]
        self.steps = [*dict.fromkeys(repeat.step for repeat in repeats.values())]
        common = {*self.inputs, *self.steps}
        for eqn in flat.eqns:
            if follows_from(eqn, common):
                common.update(eqn.outvars)
        self.totals = Totals(flat.eqns, flat.outvars[:summed], flat.outvars[summed:], common)

        nodes = [Node(own_equation("input", [], [var]), "shared") for var in (*self.inputs, *self.steps)]
        nodes += [Node(own_equation("leaf", [], [v], position=i), "leaf") for i, v in enumerate(flat.invars[shared:])]
        rules = Rules(len(padded.trace.origin.witness), self.block, strict=forced)
        for eqn in self.totals.eqns:
            if eqn.outvars[0] in common:
                nodes.append(Node(eqn, "shared", cheap=eqn.primitive.name in _VIEWS))
            elif boundary_of(eqn):
                nodes.append(boundary_node(eqn))
            else:
                nodes.append(rules.node_for(eqn, [is_shared(x, common) for x in eqn.invars]))
        nodes = with_exact_comparisons(nodes if forced else absorb(nodes), common)
        for node in nodes if repeats else ():
            node.repeat = boundary_of(node.eqn) or repeats.get(node.outvars[0])
        nodes = with_buffers(nodes, common)
        by_item = {var for node in nodes if node.role == "item" for var in node.outvars}
        for node in self.totals.sums:  # What an item stage makes is added up there, and need not be stored.
            nodes.append(node)
            if node.eqn.primitive.name == "sum" and node.invars[0] in by_item:
                node.domain = None
        for position, (var, result) in enumerate(zip(flat.outvars[summed:], padded.jaxpr.outvars[summed:])):
            is_whole = isinstance(var, Var) and shape_of(var) == shape_of(result)
            domain = None if is_whole and var in by_item else domain_of(var)
            nodes.append(Node(own_equation("write", [var], [], position=position), "write", domain))
        self.common = common
        self.notes = list(rules.failures)  # For the plan.
        gathered = derived(flat.eqns, self.sharded) & common
        stages, homes = schedule(nodes, self.totals.repeats, gathered, sum(map(width, self.sharded)) * _MOST_GATHERED)
        self.stages = fill_stages(nodes, stages, homes, self._stored(nodes, homes))
        self.kept = kept_by_step(self.stages)

    @abc.abstractmethod
    def _stored(self, nodes: Sequence[Node], homes: dict[Node, Stage]) -> set[Var]:
        """The values that pass from stage to stage, and are not computed again."""

    @abc.abstractmethod
    def pays(self, joined: bool) -> bool:
        """Whether it beats the padded program, which is all one item stage. The items may come `joined`."""

    def stored_bytes(self, lengths: np.ndarray) -> np.ndarray | int:
        """What an item of these lengths takes of the buffers between stages."""
        return 0

    def copies(self, var: Var) -> int:
        """How many of a stored value a pack holds at once."""
        return 1 + self.kept[var].length if var in self.kept else 1

    @property
    def sharded_bytes(self) -> int:
        return sum(map(row_bytes, self.sharded))

    @property
    def outweighs_an_item(self) -> bool:
        """Whether the sharded weights are larger than all that a usual item passes between stages."""
        stored = (var for stage in self.stages for var in stage.stores if self.sharded)
        rows = functools.partial(sizes.evaluate, lengths=self.usual)
        return self.sharded_bytes > sum(rows(known_domain(var)) * row_bytes(var) * self.copies(var) for var in stored)

    @functools.cached_property
    def domains(self) -> list[Size]:
        """Those that have rows in a pack."""
        stored = [domain_of(var) for stage in self.stages for var in stage.stores]
        found = [ITEMS, *(stage.domain for stage in self.stages), *stored]
        return [domain for domain in dict.fromkeys(found) if domain is not None]

    @functools.cached_property
    def stage_work(self) -> dict[Stage, Work]:
        return {stage: _work([(stage, node) for node in stage.nodes], [stage]) for stage in self.stages}

    @functools.cached_property
    def padded_stages(self) -> list[Stage]:
        """Those that run at a bucket's shapes."""
        return [stage for stage in self.stages if stage.kind == "item"]

    @functools.cached_property
    def paces(self) -> dict[Stage, Pace]:
        """How the items of each padded stage run."""
        if self.padded.pace.is_plain:
            return dict.fromkeys(self.padded_stages, Pace())
        return {stage: pace_of(stage.of_one_item, len(stage.shared)) for stage in self.padded_stages}

    @functools.cached_property
    def loops(self) -> dict[Stage, Loops]:
        """Of the stages whose items step together."""
        return {stage: pace.loops for stage, pace in self.paces.items() if pace.loops and not pace.alone}

    def toll(self, lengths: np.ndarray, backend: Backend) -> np.ndarray:
        """What one tile's loops cost, whatever the number of its items."""
        tolls = (stage.steps * loops.toll(lengths, backend) for stage, loops in self.loops.items())
        return sum(tolls, np.zeros(len(lengths)))

    @property
    def steps_over_weights(self) -> bool:
        return any(loops.weights for loops in self.loops.values())

    @functools.cached_property
    def item_stages(self) -> int:
        return len(self.padded_stages)

    @functools.cached_property
    def padded_work(self) -> Work:
        """What depends on an item's bucket: the item stages, and the slabs if they hold images or ragged results."""
        jaxpr = self.padded.jaxpr
        moved = [shape_of(var) for var in jaxpr.outvars if domain_of(var) != ITEMS]
        moved += [shape_of(var) for var in jaxpr.invars if domain_of(var) != ITEMS and (moved or self.on_pixels)]
        return _work(self._nodes(is_padded=True), self.padded_stages, moved)

    @functools.cached_property
    def packed_work(self) -> Work:
        """The rest, which depends on its true lengths."""
        return _work(self._nodes(is_padded=False), [stage for stage in self.stages if stage not in self.paces])

    def _nodes(self, *, is_padded: bool) -> list[tuple[Stage, Node]]:
        """A scan whose item takes its own steps does no padded work, although its stage is padded."""

        def pads(stage: Stage, node: Node) -> bool:
            is_ragged_scan = node.eqn.primitive.name == "scan" and compat.is_symbolic(node.eqn.params["length"])
            return stage in self.paces and (self.paces[stage].is_plain or not is_ragged_scan)

        return [(stage, node) for stage in self.stages for node in stage.nodes if pads(stage, node) == is_padded]

    @property
    def products(self) -> list[JaxprEqn]:
        return [node.eqn for stage in self.stages for node in stage.nodes if node.product]

    def work_at_usual(self) -> tuple[np.ndarray, float, float]:
        """The lengths at which costs are compared, the work there, and that of the products (0 if it is slight)."""
        lengths = np.maximum([self.usual], _SHORTEST)
        steps = [stage.steps for stage in self.stages for node in stage.nodes if node.product]
        (products,) = count_work(FlatTrace.of(self.products), [], steps)(lengths)
        (work,) = self.packed_work(lengths) + self.padded_work(lengths)
        return lengths, work, products if self.products and _LEAST_PRODUCTS * work <= products else 0


def _work(
    nodes: Sequence[tuple[Stage, Node]], stages: Sequence[Stage], moved: Sequence[tuple[Length, ...]] = ()
) -> Work:
    """Of the `nodes`, and of what the `stages` load and store."""
    own = [(stage, node) for stage, node in nodes if node.role != "shared" and not stage.is_boundary]
    running = (stage for stage in stages if not stage.is_boundary)
    buffered = [(stage.steps, *shape_of(var)) for stage in running for var in (*stage.loads, *stage.stores)]
    return count_work(
        FlatTrace.of([node.eqn for _, node in own]), [*buffered, *moved], [stage.steps for stage, _ in own]
    )
