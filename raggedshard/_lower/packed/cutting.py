"""Whether a trace is cut into stages, and for which emitter."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, Var

from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_key
from raggedshard._core.sizes import Shape
from raggedshard._lower import memory
from raggedshard._lower.emitters.accelerator.trace import StraightTrace
from raggedshard._lower.emitters.cpu.trace import LoopedTrace, stays_joined
from raggedshard._lower.packed.nodes import ITEMS, domain_of
from raggedshard._lower.packed.repeats import is_empty
from raggedshard._lower.packed.staged import Pixels, StagedTrace
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.rules.elementwise import is_offloaded
from raggedshard._trace.blame import summary
from raggedshard._trace.walk import equations, is_ragged, variables


class Cut(NamedTuple):
    staged: StagedTrace | None
    reason: str = ""  # For the plan: why there is none, unless padding is plainly the faster way.


def _is_plain(var: Var, may_be_empty: bool) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    is_array = type(var.aval).__name__ == "ShapedArray" and (is_key(dtype) or np.dtype(dtype).itemsize > 0)
    if is_empty(var) and not (may_be_empty and domain_of(var) == ITEMS and not is_key(dtype)):
        return False
    return is_array and not is_offloaded(var.aval)  # What passes between stages lies on the device.


def _ragged_primitives(jaxpr: Jaxpr) -> set[str]:
    return {eqn.primitive.name for eqn in equations(jaxpr) if is_ragged(eqn)}


def packs_images(jaxpr: Jaxpr, backend: Backend) -> bool:
    return backend.packs_images and "conv_general_dilated" in _ragged_primitives(jaxpr) and memory.can_skip_zeros()


def stage(
    padded: PaddedTrace,
    shared: int,
    summed: int,
    backend: Backend,
    usual: Sequence[int],
    sharded: Collection[Shape],
    joined: bool = False,
) -> Cut:
    """Cut the trace if that pays for items of the `usual` lengths, which may come `joined`.

    Only stages can gather `sharded` weights a few at a time, so large ones make it pay. So does a loop over weights,
    whose tiles are then not tied to cells.
    """
    loops = padded.pace.loops
    has_products = bool(sharded or (loops and loops.weights)) or "dot_general" in _ragged_primitives(padded.jaxpr)
    may_pay = has_products or backend.straight or backend.always_packs or (joined and stays_joined(padded, usual))
    found = Cut(None)
    for pixels, wanted in ((True, packs_images(padded.jaxpr, backend)), (False, may_pay)):
        if not wanted:
            continue
        found = cut(padded, shared, summed, backend, usual, sharded, pixels=pixels)
        staged = found.staged
        if staged and (
            backend.always_packs or staged.steps_over_weights or staged.pays(joined) or staged.outweighs_an_item
        ):
            return found
    if found.staged is None:
        return found
    return Cut(None, "too little of its work treats each row alike" if backend.straight else "")


def cut(
    padded: PaddedTrace,
    shared: int,
    summed: int,
    backend: Backend,
    usual: Sequence[int],
    sharded: Collection[Shape],
    *,
    pixels: Pixels,
) -> Cut:
    """Cut the trace if it can be cut, whether or not that pays."""
    jaxpr = padded.jaxpr
    if not (padded.trace.origin.witness or sharded):
        return Cut(None)
    if padded.calls_host:
        return Cut(None, "it has a callback or another effect, and stages drop, repeat and reorder work")
    values = (var for eqn in equations(jaxpr) for var in (*variables(eqn.invars), *eqn.outvars))
    may_be_empty = bool(sharded) and not pixels  # One empty item that ran padded would have all weights gathered.
    if not all(_is_plain(var, may_be_empty) for var in (*values, *variables(jaxpr.outvars))):
        return Cut(None, "one of its values is empty, lies on the host or is no plain array")
    try:
        kind = StraightTrace if backend.straight else LoopedTrace
        return Cut(kind(padded, shared, summed, usual, backend, pixels, sharded))
    except Exception as error:  # The padded program is slower, but gives the same result.
        if backend.always_packs:
            raise
        return Cut(None, f"cutting it into stages failed ({summary(error)})")
