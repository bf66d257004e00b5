"""A mapping inside the caller's `shard_map` or `pmap`, where it runs on the device at hand."""

from collections.abc import Sequence
from typing import Any

import jax

from raggedshard._base import compat
from raggedshard._base.errors import RaggedError
from raggedshard._base.mesh import Site
from raggedshard._base.options import Options
from raggedshard._base.variance import varying_in
from raggedshard._batch.batch import Batch, placement_of
from raggedshard._map.last_resort import UnfitProgramError
from raggedshard._padded.lower import PaddedTrace
from raggedshard._trace.walk import equations


def site_of(batch: Batch, options: Options) -> Site:
    """A batch whose sizes are known is packed again for one device. Of any other, it runs the rows that it is given."""
    if batch._table.ndim != 2:
        raise RaggedError(
            "pmap has taken the devices' axis off this Batch. Close over it, so that each device runs all the items, "
            "or split it with jax.shard_map, which keeps that axis."
        )
    return batch._frame.site if placement_of(batch) is None else options.site()


def vet(codes: Sequence[PaddedTrace], arguments: Any, batch: Batch | None, *, own_gradient: bool) -> None:
    """Raise if the function would mean something else in the program than it does in the caller's loop."""
    axes, typed = jax.sharding.get_abstract_mesh().manual_axes, compat.checks_variance()
    uneven = batch is not None and placement_of(batch) is None  # Then devices may take different numbers of steps.
    for trace in (code.trace for code in set(codes)):
        used = [effect.name for effect in trace.jaxpr.effects if getattr(effect, "name", None) in axes]
        if used and (typed or uneven):
            raise UnfitProgramError(f"it uses the enclosing axis {used[0]!r}, which is better done outside the mapping")
        if typed and not own_gradient and varying_in((arguments, trace.consts)):
            if any("transpose(" in str(eqn.source_info.name_stack) for eqn in equations(trace.jaxpr)):
                raise UnfitProgramError(
                    "it takes a gradient, which may be added up over devices unless shard_map has check_vma=False"
                )
