"""A trace cut into stages, and whether that is worth it."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from raggedshard._base import compat, memory, sizes
from raggedshard._base.backend import Backend
from raggedshard._base.leaves import is_key
from raggedshard._base.sizes import Size
from raggedshard._packed.exact import with_exact_comparisons
from raggedshard._packed.flatten import flatten, variables
from raggedshard._packed.images.primitives import pixels_p, window_p
from raggedshard._packed.images.rewrite import to_pixels
from raggedshard._packed.nodes import ITEMS, Node, domain_of, own_equation
from raggedshard._packed.rules import Rules
from raggedshard._packed.stages import Stage, absorb, schedule, with_buffers
from raggedshard._packed.storage import Buffer, assign_buffers, fill_stages
from raggedshard._packed.totals import Totals
from raggedshard._padded.lower import PaddedTrace
from raggedshard._padded.rules.elementwise import is_offloaded
from raggedshard._trace.walk import FlatTrace, equations, is_ragged, shape_of
from raggedshard._trace.work import count_work

_VIEWS = {"transpose", "broadcast_in_dim", "reshape", "squeeze"}  # Left beside their readers, which absorb them.
_SHORTEST = 16  # Costs are compared at no lesser lengths, since later items may be longer than the first.
_LONGEST_JOINED = 64
_LEAST_PRODUCTS = 0.05  # Of the function's work, the share that products of rows with weights must have.
# Storing values and computing them again adds work. It may add this much, and the second share more where item stages
# are nothing of the whole. From half of it on, too little is left to pack.
_MOST_ADDED = 0.05, 0.35
_MOST_PADDED = 0.3  # Of the work, the share that item stages may have beside packed images.
_ROWS_TO_READ_WEIGHTS = 27  # A product takes as long as if it had this many more. Padded, each item pays for that.

Pixels: TypeAlias = bool | Literal["leaves"]  # Whether images are packed; perhaps even where no window moves.


class StagedTrace:
    """The trace's first `shared` inputs are the same for all items, and its first `summed` results add up.

    If it is `forced`, whatever can run packed does, and a rule that fails raises. With `pixels`, images are packed too.
    Blocks are sized for items of the `usual` lengths.
    """

    def __init__(
        self, padded: PaddedTrace, shared: int, summed: int, usual: Sequence[int], *, forced: bool, pixels: Pixels
    ) -> None:
        flat = flatten(padded.jaxpr)
        flat = to_pixels(flat, shared, of_leaves=pixels == "leaves") if pixels else flat
        self.padded, self.flat, self.usual = padded, flat, tuple(map(int, usual))
        self.windows = [eqn for eqn in flat.eqns if eqn.primitive is window_p]
        self.on_pixels = bool(self.windows) or any(eqn.primitive is pixels_p for eqn in flat.eqns)
        self.pixels: Pixels = self.on_pixels and pixels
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
        for position, (var, result) in enumerate(zip(flat.outvars[summed:], padded.jaxpr.outvars[summed:])):
            is_whole = variables([var]) and shape_of(var) == shape_of(result)
            domain = None if is_whole and var in by_item else domain_of(var)
            nodes.append(Node(own_equation("write", [var], [], position=position), "write", domain))
        self.common = common
        self.stages = fill_stages(nodes, *schedule(nodes), mixed=self.on_pixels)
        self.held = assign_buffers(self.stages, self.usual, mixed=self.on_pixels)

    @functools.cached_property
    def arrays(self) -> list[list[Buffer]]:
        """For each array between stages, the buffers that it is in turn."""
        found: dict[int, dict[Buffer, None]] = collections.defaultdict(dict)
        for number, buffer in self.held.values():
            found[number][buffer] = None
        return [list(found[number]) for number in range(len(found))]

    def stored_bytes(self, lengths: Any) -> Any:
        """What an item of these lengths takes of the arrays."""
        value = sizes.evaluator(lengths)
        return sum(functools.reduce(np.maximum, (value(b.domain) * b.nbytes for b in each)) for each in self.arrays)

    @functools.cached_property
    def domains(self) -> list[Size]:
        """Those that have rows in a pack."""
        found = [ITEMS, *(stage.domain for stage in self.stages), *(buffer.domain for _, buffer in self.held.values())]
        return [domain for domain in dict.fromkeys(found) if domain is not None]

    @functools.cached_property
    def sides(self) -> list[Size]:
        """The sizes that windows ask for, which are worked out once for each pack."""
        dims = [d for eqn in self.windows for one in eqn.params["reaches"] for d in (one.source, one.length, one.low)]
        return [*dict.fromkeys(compat.to_size(dim) for dim in dims if compat.is_symbolic(dim))]

    @functools.cached_property
    def stage_work(self) -> dict[Stage, Any]:
        return {stage: _work([stage]) for stage in self.stages}

    @property
    def item_stages(self) -> int:
        return sum(stage.domain is None for stage in self.stages)

    @functools.cached_property
    def padded_work(self) -> Any:
        """What depends on an item's bucket: the item stages, and the slabs if they hold images or ragged results."""
        jaxpr = self.padded.jaxpr
        moved = [shape_of(var) for var in jaxpr.outvars if domain_of(var) != ITEMS]
        moved += [shape_of(var) for var in jaxpr.invars if domain_of(var) != ITEMS and (moved or self.on_pixels)]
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
    is_empty = any(isinstance(dim, int) and dim == 0 for dim in shape_of(var))
    return is_array and not is_empty and not is_offloaded(var.aval)  # Buffers between stages lie on the device.


def packs_images(jaxpr: Any, backend: Backend) -> bool:
    convolves = any(eqn.primitive.name == "conv_general_dilated" and is_ragged(eqn) for eqn in equations(jaxpr))
    return convolves and backend.packs_images and memory.can_skip_zeros()


def stage(
    padded: PaddedTrace, shared: int, summed: int, backend: Backend, usual: Sequence[int], joined: bool = False
) -> StagedTrace | None:
    """`None` if, for items of the `usual` lengths, the padded program is better: it is all one item stage.

    Short items that come `joined` take longer to sort and pad than to run, so they stay packed if they can.
    """
    stays = joined and max(usual, default=0) <= _LONGEST_JOINED
    stays &= all(domain_of(var) == ITEMS for var in padded.jaxpr.outvars)
    names = {eqn.primitive.name for eqn in equations(padded.jaxpr) if is_ragged(eqn)}
    for pixels, wanted in (
        (True, packs_images(padded.jaxpr, backend)),
        (False, "dot_general" in names or backend.always_packs or stays),
    ):
        staged = cut(padded, shared, summed, backend, usual, pixels=pixels) if wanted else None
        if staged is not None and (backend.always_packs or (stays and not staged.item_stages) or _pays(staged)):
            return staged
    return None


def cut(
    padded: PaddedTrace, shared: int, summed: int, backend: Backend, usual: Sequence[int], *, pixels: Pixels
) -> StagedTrace | None:
    """Whether or not it pays. `None` if it cannot be cut."""
    jaxpr = padded.jaxpr
    if not padded.trace.origin.witness or padded.calls_host:  # Stages may drop, repeat and reorder equations.
        return None
    if not all(map(_is_plain, (*jaxpr.invars, *(var for eqn in equations(jaxpr) for var in eqn.outvars)))):
        return None
    try:
        return StagedTrace(padded, shared, summed, usual, forced=backend.always_packs, pixels=pixels)
    except Exception:  # As on a form that a new JAX brings. It costs speed, and not the result.
        if backend.always_packs:
            raise
        return None


def _pays(staged: StagedTrace) -> bool:
    lengths = np.maximum([staged.usual], _SHORTEST)
    whole, products = staged.padded.trace.work(lengths), count_work(FlatTrace.of(staged.products), [])(lengths)
    work = staged.packed_work(lengths) + staged.padded_work(lengths)
    if not (staged.products and _LEAST_PRODUCTS * work <= products):
        return False
    if staged.on_pixels:  # A padded convolution copies its taps too, so only item stages can make packing slower.
        return bool(not staged.item_stages or staged.padded_work(lengths) <= _MOST_PADDED * work)
    most = 1 + _MOST_ADDED[0] + _MOST_ADDED[1] * np.maximum(0, 1 - 2 * staged.padded_work(lengths) / work)
    return bool(work <= most * whole + products * _ROWS_TO_READ_WEIGHTS / lengths.max())
