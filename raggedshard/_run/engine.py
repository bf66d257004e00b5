"""All that is remembered about one mapped function, and the way of a list of items through it."""

import dataclasses
import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._base import compat, errors
from raggedshard._base.cache import Cache
from raggedshard._base.errors import RaggedError
from raggedshard._base.mesh import Site
from raggedshard._base.options import Options
from raggedshard._plan.demands import demand_of, for_tree, share_buckets, sign
from raggedshard._plan.layout import Cell
from raggedshard._plan.planner import Memory, Schedule, arrange, arrange_together
from raggedshard._plan.report import Plan
from raggedshard._plan.shelves import Demand
from raggedshard._plan.signature import Group, Kind, Signature, exact
from raggedshard._run.kernel import Job, Kernel
from raggedshard._run.launch import Launcher, Outcome, Recipe
from raggedshard._run.routes import RAGGED_RESULT, Router
from raggedshard._run.watch import call_marks
from raggedshard._slab.across import confirm
from raggedshard._slab.items import Items
from raggedshard._slab.streams import send
from raggedshard._slab.unpack import unequal_results

_MOST_EXACT_SHAPES = 4096


class Fallback(NamedTuple):
    reason: str
    item: str
    items: int


class Prepared(NamedTuple):
    schedules: list[Schedule]
    fallbacks: list[Fallback]
    plan: Plan
    example: Kernel | None  # Any kernel that runs. All agree on their terms.


class Engine:
    """The traces, sticky layouts and programs of one job, with one set of options, on one site."""

    def __init__(self, job: Job, options: Options, site: Site) -> None:
        self.job, self.options, self.site = job, options, site
        mesh = site.mesh.abstract_mesh
        auto = mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
        self.router = Router(job, auto)
        self.lock = threading.RLock()
        self.reads_text = False  # Whether the function turned out to look at strings, which are then static.
        self.holds_tracers = False  # Whether it closes over traced values, and so must not be kept.
        self._warned = False
        self._signatures: dict[Kind, Signature] = {}
        self._memories: dict[Hashable, Memory] = {}
        self._pages: dict[Signature, int] = {}  # For each exact shape, the program that it belongs to.
        self._trees: Cache[Prepared] = Cache(16)
        self._launchers: Cache[Launcher] = Cache(256)

    def prepare(self, items: Items, *, single: bool, tree: bool) -> Prepared:
        """Trace and plan. With `single`, everything goes in one launch."""
        with self.lock:
            if not tree:
                return self._prepare(items, self.options, single, tree)
            options = self.options
            if options.padding == "auto" and for_tree(items.groups, options.buckets):
                options = dataclasses.replace(options, padding="none")
            key = (single, *((g.kind, g.index.tobytes(), g.dims.tobytes()) for g in items.groups))
            return self._trees.get(key, lambda: self._prepare(items, options, single, tree))

    def _prepare(self, items: Items, options: Options, single: bool, tree: bool) -> Prepared:
        signatures, routes = {} if tree else dict(self._signatures), dict(self.router.routes)
        try:
            padded, unpadded, fallbacks = self._demands(items, options, signatures)
        except Exception:
            self.router.routes = routes  # One bad item must not leave good ones at exact shapes for ever.
            raise
        if not tree:
            self._signatures = signatures
        limit = None if single else options.max_bytes
        settings = items.settings(self.site, options.buckets, spare=not tree, kept=tree, max_bytes=limit)
        if tree:
            padded = share_buckets(padded, options.buckets)
        lots = {"whole": padded + unpadded} if single else {"padded": padded, **self._paged(unpadded)}
        schedules, loads = [], np.zeros(self.site.devices)
        if tree and not single and not self.job.manual:
            schedules, lots = arrange_together([*lots.values()], settings), {}
        for name, demands in lots.items():
            if demands or single:
                sticky = not tree and not (single and unpadded)
                schedule, memory = arrange(demands, self._memories.get(name) if sticky else None, settings, loads)
                if sticky:
                    self._memories[name] = memory
                if self.job.manual:
                    schedule = schedule._replace(tags=tuple(map(self.manual_kernel, schedule.layout.cells)))
                schedules.append(schedule)
                loads = loads + schedule.report.work.sum(axis=1)
        used = [
            (int(schedule.report.index[first]), schedule.tags[cell])
            for schedule in schedules
            for cell, first in zip(*np.unique(schedule.report.cell, return_index=True))
        ]
        example = self.agree(sorted(used, key=lambda pair: pair[0]))
        return Prepared(schedules, fallbacks, Plan([s.report for s in schedules], self.site.devices), example)

    def manual_kernel(self, cell: Cell) -> Kernel:
        return self.router.at_bucket(cell.signature, cell.bucket)

    def agree(self, used: Sequence[tuple[Any, Kernel]]) -> Kernel | None:
        """Check that the kernels, each named by one of its items, give results that can be combined."""

        if not used:
            return None
        first, example = used[0]
        for item, kernel in used:
            self.holds_tracers |= any(isinstance(const, compat.Tracer) for const in kernel.trace.consts)
            if kernel.terms_form != example.terms_form:
                raise unequal_results("reduce", (first, *example.terms_form), (item, *kernel.terms_form))
            if self.job.fixed and not kernel.cut and kernel.results_form != example.results_form:
                raise unequal_results('out="stack"', (first, *example.results_form), (item, *kernel.results_form))
        return example

    def compatible(self, kernel: Kernel | None, example: Kernel | None) -> Kernel | None:
        """A kind that is absent from a call stays in its program, unless its results have another form."""
        if kernel is None or example is None or kernel.terms_form != example.terms_form:
            return None
        return kernel if not self.job.fixed or kernel.cut or kernel.results_form == example.results_form else None

    def _demands(
        self, items: Items, options: Options, signatures: dict[Kind, Signature]
    ) -> tuple[list[Demand], list[Demand], list[Fallback]]:
        padded: list[Demand] = []
        unpadded: list[Group] = []
        fallbacks = []
        for key, group, signature in sign(items.groups, options, signatures, len(self.job.function.positions)):
            lengths = signature.solve(group.dims)
            if options.padding == "none":
                unpadded.append(group)
            elif self.job.manual:
                padded.append(demand_of(key, group, signature, options, self.router.manual_cost(signature, lengths[0])))
            else:
                routes = self.router.divide(signature, lengths, _namer(items, group))
                rivals = sum(route.kernel is not None for _, route, _ in routes)
                for number, route, rows in routes:
                    part = group if len(routes) == 1 else group.take(rows)
                    if route.kernel is None:
                        unpadded += (shapes := part.by_columns())
                        if len(shapes) > 1 or route.reason != RAGGED_RESULT:  # Else the items simply agree.
                            fallbacks.append(Fallback(route.reason, _namer(items, part)(0), len(rows)))
                    else:
                        demand = demand_of((key, number), part, signature, options, route.kernel.cost)
                        padded.append(dataclasses.replace(demand, tag=route.kernel, rivals=rivals))
        merged: dict[Signature, Group] = {}
        for group in sorted(unpadded, key=lambda group: group.index[0]):  # Raise for the item that the loop would.
            merged[exact(group)] = group
        exacts = []
        for signature, group in merged.items():
            kernel = self.router.at_shape(signature, (), lambda group=group: _namer(items, group)(0))
            exacts.append(dataclasses.replace(demand_of(signature, group, signature, options, kernel.cost), tag=kernel))
        return padded, exacts, fallbacks

    def _paged(self, demands: Sequence[Demand]) -> dict[int, list[Demand]]:
        """Exact shapes go at most `buckets` to a program, and stay in the program that first had them."""
        if len(self._pages) > _MOST_EXACT_SHAPES:
            self._pages.clear()
            self._memories = {name: memory for name, memory in self._memories.items() if isinstance(name, str)}
        size = self.options.buckets if isinstance(self.options.buckets, int) else 16
        new = [demand.signature for demand in demands if demand.signature not in self._pages]
        first, count = len(self._pages), -(-len(new) // size)
        # Dealt in turn, so that every program has large and small shapes to balance.
        self._pages.update((signature, first + position % count) for position, signature in enumerate(new))
        pages: dict[int, list[Demand]] = {}
        for demand in sorted(demands, key=lambda demand: -demand.true_cost[0]):
            pages.setdefault(self._pages[demand.signature], []).append(demand)
        return pages

    def report(self, fallbacks: Sequence[Fallback], policy: str, *, warn: bool = True) -> None:
        if not fallbacks:
            return
        count, (reason, item, _) = sum(fallback.items for fallback in fallbacks), fallbacks[0]
        others = f" and {count - 1} more" * (count > 1)
        message = f"The function cannot run padded for {item}{others}: {reason}."
        ways = 'Rewrite that line, mask by hand with padding="manual", or accept exact shapes with padding="none".'
        if policy == "error":
            raise RaggedError(f"{message} {ways}")
        if warn and not self._warned:
            errors.warn(f"{message} It runs at exact shapes, with right results but a compile per shape. {ways}")
            self._warned = True

    def launcher(self, recipe: Recipe) -> Launcher:
        shared = len(self.job.function.types)
        return self._launchers.get(recipe, lambda: Launcher(recipe, self.site, shared, self.options.progress))

    def run(self, prepared: Prepared, items: Items, shared: Sequence[Any], apart: bool) -> Iterator[Outcome]:
        """Launch everything. The next launch is packed while one runs, and no more than that are held."""
        confirm(self.site, lambda: [schedule.layout for schedule in prepared.schedules for _ in schedule.launches])
        only = sum(len(schedule.launches) for schedule in prepared.schedules) == 1
        pending: list[Outcome] = []
        marks = call_marks(prepared.schedules if self.options.progress else ())
        for schedule in prepared.schedules:
            kernels = tuple(self.compatible(kernel, prepared.example) for kernel in schedule.tags)
            launcher = self.launcher(Recipe(schedule.layout, kernels, only, apart))
            for placement in schedule.launches:
                if len(pending) == 2 and not compat.tracing():
                    jax.block_until_ready((pending[0].reduced, pending[0].parts))
                    yield pending.pop(0)
                    gc.collect(0)  # JAX lets go of a finished launch's host buffers only when something prompts it.
                batch = send(items, schedule.layout, placement, self.site, prepared.plan)
                pending.append(launcher(shared, batch, placement, next(marks, None)))
        while pending:
            yield pending.pop(0)


def _namer(items: Items, group: Group) -> Callable[[int], str]:
    return lambda row: (name := items.name(int(group.index[row])))[0].lower() + name[1:]
