"""A staged trace for an accelerator: which kernel each attention gets, what is masked, and whether it is worth it."""

import functools
from collections.abc import Collection, Sequence

import numpy as np
from jax.extend.core import Var

from raggedshard._core.backend import Backend
from raggedshard._core.sizes import Shape
from raggedshard._lower.emitters.accelerator.segments import WholeBlock
from raggedshard._lower.packed.attention.choice import Choice, choose_kernel
from raggedshard._lower.packed.nodes import Node, domain_of
from raggedshard._lower.packed.staged import Pixels, StagedTrace
from raggedshard._lower.packed.stages import Stage
from raggedshard._lower.packed.storage import all_crossing, worth_storing
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.tiling import calls_lapack
from raggedshard._trace.attention import attention_gradient_p
from raggedshard._trace.walk import equations, is_ragged, variables

_VIEWS = {"transpose", "reshape", "squeeze"}


class StraightTrace(StagedTrace):
    block = WholeBlock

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
        super().__init__(padded, shared, summed, usual, backend, pixels, sharded)
        self._limits_lapack = backend.lapack_tile_work < backend.tile_work
        attentions = {stage: stage.nodes[-1].eqn for stage in self.stages if stage.kind == "attention"}
        self.trains = any(eqn.primitive is attention_gradient_p for eqn in attentions.values())
        self.kernels: dict[Stage, Choice] = {
            stage: choose_kernel(eqn, backend, self.trains) for stage, eqn in attentions.items()
        }
        self.notes += dict.fromkeys(choice.note for choice in self.kernels.values())

    def _stored(self, nodes: Sequence[Node], homes: dict[Node, Stage]) -> set[Var]:
        """The compiler cannot choose to compute again what a repeat keeps, so then that is chosen here."""
        _zero_at_sources(nodes, homes)
        return worth_storing(nodes, homes, word=1) if self.steps else all_crossing(nodes, homes)

    @functools.cached_property
    def padded_stages(self) -> list[Stage]:
        tiled = {stage for stage, choice in self.kernels.items() if choice.kernel != "offsets"}
        return [stage for stage in self.stages if stage.kind == "item" or stage in tiled]

    @functools.cached_property
    def tiled_gradients(self) -> list[Stage]:
        """Those of attention in tiles. The compiler keeps their weights from the forward pass, unless it is stopped."""
        tiled = (stage for stage, choice in self.kernels.items() if choice.kernel == "tiles")
        return [stage for stage in tiled if stage.nodes[-1].eqn.primitive is attention_gradient_p]

    @functools.cached_property
    def alone(self) -> set[Stage]:
        """The item stages whose items cannot run side by side."""
        plain = [stage for stage, pace in self.paces.items() if pace.is_plain]
        found = {stage for stage, pace in self.paces.items() if pace.alone}
        return found | {stage for stage in plain if self._limits_lapack and calls_lapack(stage.of_one_item)}

    def pays(self, joined: bool) -> bool:
        """Static tiles beat a loop over buckets, unless they fit the items worse, as they do along several axes."""
        if not self.item_stages:
            return True
        lengths, work, products = self.work_at_usual()
        convolutions = (eqn for eqn in equations(self.flat) if eqn.primitive.name == "conv_general_dilated")
        if any(map(is_ragged, convolutions)):
            return bool(products and self.padded_work(lengths)[0] < work / 2)
        return bool(products or self.kernels or (np.size(self.usual) == 1 and not self.alone))


def _zero_at_sources(nodes: Sequence[Node], homes: dict[Node, Stage]) -> None:
    """A weight's gradient is a product over all rows, so its operands need zeros in those that are not live.

    Masked just before the product, each would be copied. Masked where it is made, it is written once.
    """
    makers = {var: node for node in nodes for var in node.outvars}

    def source(var: Var) -> Node:
        maker = makers[var]
        is_view = maker.role == "row" and maker.eqn.primitive.name in _VIEWS
        return source(*variables(maker.invars)) if is_view else maker

    for node in nodes:
        if node.role != "sum" or not node.product or node.gate is not None:
            continue
        sources = [source(var) for var in variables(node.invars)]
        if all(one.role in ("row", "attention", "item") and one in homes and len(one.outvars) == 1 for one in sources):
            if all(domain_of(one.outvars[0]) == node.domain for one in sources):
                for one in (node, *sources):
                    one.zeroed = True
