"""A call that has been traced and planned, and is ready to launch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from raggedshard._batch.batch import Batch
from raggedshard._batch.items import Items
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._plan.layout import Placement
from raggedshard._plan.planner import CallPlan
from raggedshard._plan.report import Plan, with_notes
from raggedshard._run.program.accounts import counted_plan
from raggedshard._run.program.executable import Executable
from raggedshard._run.program.footprint import memory_notes
from raggedshard._run.program.item_trace import ItemTrace
from raggedshard._trace.walk import equations


class Launch(NamedTuple):
    executable: Executable
    batch: Callable[[], Batch]  # Packed only when its turn comes.
    placement: Placement | None  # Unless it is known only at run time.


class Prepared(NamedTuple):
    """For items or for a `Batch`."""

    launches: list[Launch]
    example: ItemTrace | None  # Any trace that runs. All agree on their terms.
    plan: CallPlan | None = None  # Where the layout was chosen,
    items: Items | None = None  # and for what.
    fallback: str = ""  # Which items run at exact shapes, and why.
    notice: Callable[[str], None] | None = None  # Reports that, given the `fallback` option.

    def traces(self) -> list[PaddedTrace]:
        return [code for launch in self.launches for code in launch.executable.codes]

    def has_ordered_effects(self) -> bool:
        return any(compat.ordered_effects(code.trace.jaxpr) for code in self.traces() if code.calls_host)

    def has_ordered_io(self) -> bool:
        """Unlike a debug effect, it may keep state on which results depend."""
        eqns = (eqn for code in self.traces() if code.calls_host for eqn in equations(code.trace.jaxpr))
        return any(eqn.primitive.name == "io_callback" and eqn.params["ordered"] for eqn in eqns)

    def report(self, devices: int, fitted: bool, shared: Sequence[Array]) -> Plan:
        """Where rows are packed, only the executables know what is padded, and how full their blocks are."""
        known = [(executable, placement) for executable, _, placement in self.launches if placement is not None]
        if any(trace and (trace.staged or trace.notes) for executable, _ in known for trace in executable.traces):
            plan = counted_plan(known, devices, fitted)
        else:
            plan = self.launches[0].batch().plan if self.plan is None else self.plan.report
        notes = [f"The function runs at exact shapes for {self.fallback}."] if self.fallback else []
        return with_notes(plan, [*notes, *memory_notes(known, shared)])
