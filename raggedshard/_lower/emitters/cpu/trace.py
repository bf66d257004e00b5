"""A staged trace for a CPU: the buffers between its loops, and whether those are worth it."""

import collections
import functools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Var

from raggedshard._core import sizes
from raggedshard._core.backend import CPU
from raggedshard._core.sizes import Size
from raggedshard._jax import compat
from raggedshard._lower.emitters.cpu.blocks import LoopBlock
from raggedshard._lower.emitters.cpu.buffers import Buffer, assign_buffers, buffer_for
from raggedshard._lower.packed.nodes import ITEMS, Node, domain_of
from raggedshard._lower.packed.staged import StagedTrace
from raggedshard._lower.packed.stages import Stage
from raggedshard._lower.packed.storage import worth_storing
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._trace.dims import to_size

_LONGEST_JOINED = 64  # Rows. Items with offsets that are usually this short need no products to stay packed.
_MOST_ADDED = 0.05  # The share of work that storing values and computing them again may always add.
_FURTHER_ADDED = 0.35  # Allowed on top with no item stages. It falls to nothing where those are half of the work.
_MOST_PADDED = 0.3  # Of the work, the share that item stages may have beside packed images.


def stays_joined(padded: PaddedTrace, usual: Sequence[int]) -> bool:
    """Short items that come joined take longer to sort and pad than to run, so they stay packed if they can."""
    return max(usual, default=0) <= _LONGEST_JOINED and all(domain_of(var) == ITEMS for var in padded.jaxpr.outvars)


class LoopedTrace(StagedTrace):
    block = LoopBlock

    @functools.cached_property
    def held(self) -> dict[Var, tuple[int, Buffer]]:
        return assign_buffers(self.stages, self.kept, self.made_in_stacks, self.usual, mixed=self.on_pixels)

    @functools.cached_property
    def made_in_stacks(self) -> set[Var]:
        """Of the values that are kept by step, those that are written a block at a time."""
        stages = [stage for stage in self.stages if stage.kind == "row"]
        segments = {var for stage in stages for node in stage.with_roles("segment") for var in node.outvars}
        return {var for stage in stages for var in stage.stores if var in self.kept and var not in segments}

    @functools.cached_property
    def stack_of(self) -> dict[Var, int]:
        return {var: place for place, var in enumerate(self.kept)}

    def _stored(self, nodes: Sequence[Node], homes: dict[Node, Stage]) -> set[Var]:
        return worth_storing(nodes, homes, word=4 if self.on_pixels else 1)

    @functools.cached_property
    def arrays(self) -> list[list[Buffer]]:
        """For each array between stages, the buffers that it is in turn."""
        found: dict[int, dict[Buffer, None]] = collections.defaultdict(dict)
        for number, buffer in self.held.values():
            found[number][buffer] = None
        return [list(found[number]) for number in range(len(found))]

    def stored_bytes(self, lengths: np.ndarray) -> np.ndarray | int:
        value = sizes.evaluator(lengths)
        arrays = [*self.arrays, *([buffer] for buffer in self.of_repeats)]
        return sum(functools.reduce(np.maximum, (value(b.domain) * b.nbytes for b in each)) for each in arrays)

    @functools.cached_property
    def of_repeats(self) -> list[Buffer]:
        """What they hold beside the arrays: the values that enter and leave them, and those kept by step."""
        passing = [buffer_for(var) for stage in self.stages if stage.is_boundary for var in stage.stores]
        kept = ((buffer_for(var), repeat.length) for var, repeat in self.kept.items())
        return [*passing, *(buffer._replace(width=steps * buffer.width) for buffer, steps in kept)]

    @functools.cached_property
    def sides(self) -> list[Size]:
        """The sizes that windows ask for, which are worked out once for each pack."""
        dims = [d for eqn in self.windows for one in eqn.params["reaches"] for d in (one.source, one.length, one.low)]
        return [*dict.fromkeys(to_size(dim) for dim in dims if compat.is_symbolic(dim))]

    def pays(self, joined: bool) -> bool:
        if joined and stays_joined(self.padded, self.usual) and not self.item_stages:
            return True
        lengths, work, products = self.work_at_usual()
        if not products:
            return False
        padded_share = self.padded_work(lengths)[0] / work
        if self.on_pixels:  # A padded convolution copies its taps too, so only item stages can make packing slower.
            return bool(not self.item_stages or padded_share <= _MOST_PADDED)
        most = 1 + _MOST_ADDED + _FURTHER_ADDED * max(0, 1 - 2 * padded_share)
        (whole,) = self.padded.trace.work(lengths)
        reading = products * CPU.weight_work / 2 / lengths.max()  # Padded, each item reads the weights for itself.
        return bool(work <= most * whole + reading)
