"""A trace, checked against the masking rules and ready to run at any bucket."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Var

from raggedshard._core.backend import Backend
from raggedshard._core.sizes import Condition, Shape, power_of_two_below
from raggedshard._jax.types import Array
from raggedshard._lower.padded.cpu.channels_last import channels_last
from raggedshard._lower.padded.extent import Extent
from raggedshard._lower.padded.interpret import interpret
from raggedshard._lower.padded.prepare import prepare
from raggedshard._lower.padded.selects import with_selects
from raggedshard._lower.padded.tiling import Pace, calls_lapack, pace_of
from raggedshard._trace.trace import Trace, leaf_of
from raggedshard._trace.walk import FlatTrace, dtype_of, equations

_MOST_IN_STEP = 2**26  # The elements of any one array that a tile makes around its loops.


class PaddedTrace:
    """Making one raises `UnmaskableError` if a rule refuses."""

    def __init__(self, trace: Trace) -> None:
        with trace.origin.active():
            prepared = prepare(trace.jaxpr, trace.origin)
            self.jaxpr = with_selects(prepared)  # What runs. The trace's own keeps rules for derivatives.
        self.is_expanded = prepared is not trace.jaxpr
        self.trace = dataclasses.replace(trace, work=trace.work.of(prepared)) if self.is_expanded else trace
        self.needs = self._rehearse() if trace.origin.witness else {}  # Other items need their exact shapes.
        self.guards = trace.origin.guards  # Other items need another trace. The rehearsal may have added some.
        self.pace = pace_of(self.jaxpr, trace.shared)
        self._calls_lapack = calls_lapack(self.jaxpr)
        self.calls_host = any("callback" in eqn.params or eqn.effects for eqn in equations(self.jaxpr))

    def tile(self, most: int, bucket: Shape, backend: Backend) -> int:
        """How many items to run at once. The layout's own tile was chosen without knowing this function."""
        if self.pace.alone or most == 1:
            return 1
        work = self.trace.work
        lengths = np.array([bucket], np.int64)
        fits = work.items_within(backend.tile_values, lengths[0])
        if self.pace.loops:
            fits = min(fits, work.items_within(_MOST_IN_STEP, lengths[0]))
            return max(1, int(min(most, fits, self.pace.loops.widest(lengths[0], work(lengths)[0], backend))))
        return power_of_two_below(min(most, fits, self.tile_work(backend) / work(lengths)[0]))

    def tile_work(self, backend: Backend) -> float:
        return backend.lapack_tile_work if self._calls_lapack else backend.tile_work

    def run(
        self,
        consts: Sequence[Array],
        args: Sequence[Array],
        bucket: Shape,
        lengths: Sequence[jax.Array],
        backend: Backend,
    ) -> list[jax.Array]:
        """The padded results for one item, whose padded `args` may hold anything in their padding."""
        extent = Extent(
            bucket if self.trace.origin.witness else (), lengths, backend.cpu_rewrites, not self.pace.is_plain
        )
        flat = self._channels_last if extent.on_cpu else None
        if flat is not None:
            return interpret(flat, args, extent, [*consts, *flat.consts])
        return interpret(self.jaxpr, args, extent, consts)

    def run_part(
        self,
        part: FlatTrace,
        pace: Pace,
        args: Sequence[Array],
        bucket: Shape,
        lengths: Sequence[jax.Array],
        backend: Backend,
    ) -> list[jax.Array]:
        """As `run`, for some of the trace's equations."""
        extent = Extent(bucket, lengths, backend.cpu_rewrites, not pace.is_plain)
        if extent.on_cpu:
            part = channels_last(part) or part
        return [jax.numpy.asarray(result) for result in interpret(part, args, extent, part.consts)]

    @functools.cached_property
    def _channels_last(self) -> FlatTrace | None:
        return channels_last(self.jaxpr)

    def _rehearse(self) -> dict[Condition, str]:
        """Interpret once without computing, so that a rule refuses now and not in the middle of a compile."""
        origin = self.trace.origin
        bucket = tuple(length + 1 for length in origin.witness)
        needs: dict[Condition, str] = {}

        def run(lengths: list[jax.Array], consts: list[jax.Array], args: list[jax.Array]) -> None:
            extent = Extent(bucket, lengths, on_cpu=False)
            interpret(self.jaxpr, args, extent, consts)
            needs.update(extent.needs)

        def padded(variables: Sequence[Var]) -> list[jax.ShapeDtypeStruct]:
            return [jax.ShapeDtypeStruct(leaf_of(var.aval).padded(bucket), dtype_of(var)) for var in variables]

        lengths = [jax.ShapeDtypeStruct((), np.int32)] * len(bucket)
        with origin.active():
            jax.eval_shape(run, lengths, padded(self.jaxpr.constvars), padded(self.jaxpr.invars))
        return needs
