"""Build the program for a layout and its kernels, and launch it on a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._base.leaves import Leaf
from raggedshard._base.mesh import Site
from raggedshard._base.sizes import Condition
from raggedshard._plan.layout import Cell, Layout, Placement, extent, record_sizes, slab_length
from raggedshard._plan.signature import Signature
from raggedshard._run import reduce
from raggedshard._run.call import on_mesh
from raggedshard._run.derive import run
from raggedshard._run.kernel import Kernel
from raggedshard._run.program import Program, Step
from raggedshard._run.watch import sole_marks
from raggedshard._slab.batch import Batch, Frame, count_items

_SMALL_SLAB = 2**22  # Elements. Below this, a loose bound on a result slab costs less than a compile.


class Recipe(NamedTuple):
    """What determines a compiled program."""

    layout: Layout
    kernels: tuple[Kernel | None, ...]  # By cell.
    finished: bool  # Whether this is the only launch, and so also divides the totals.
    # Whether each result leaf gets slabs of its own. A derivative can then tell which leaves go unused.
    apart: bool = False
    checks: tuple[tuple[int, Condition], ...] = ()
    complaint: str = ""


class Outcome(NamedTuple):
    reduced: Any  # `reduce.Finished`, or else the totals and the count.
    layout: Layout  # Of the per-item results, were they in one batch.
    parts: list[Batch]  # They share out the results' leaves, in order.


def _result_cell(cell: Cell, kernel: Kernel | None, cut: bool) -> Cell:
    if kernel is None:
        return dataclasses.replace(cell, bucket=() if cut else cell.bucket).vacated()
    leaves, bucket = kernel.cut or (kernel.results, () if cut else cell.bucket)
    return Cell(Signature(kernel.structure, leaves, len(bucket)), bucket, cell.tile)


def _bounds(layout: Layout, cells: Sequence[Cell]) -> dict[str, int]:
    """For result cells, slab lengths that suffice for whatever the input layout can hold."""
    tiles = np.array([cell.tile for cell in cells])
    budgets = [
        (np.ones(len(cells)), layout.slots),
        *((layout.record_sizes[n], size) for n, size in layout.slabs),
    ]
    budgets.append((sum(used for used, _ in budgets), sum(size for _, size in budgets)))
    lengths = {}
    for name, sizes in record_sizes([cell.record for cell in cells]).items():
        some = sizes > 0
        limits = [size * (sizes[some] / used[some]).max(initial=0) for used, size in budgets if used[some].all()]
        lengths[name] = int(np.ceil(min(limits))) + int((tiles * sizes).max())
    return lengths


class Launcher:
    """A recipe, and its compiled programs: one, unless results outgrow their slabs."""

    def __init__(self, recipe: Recipe, site: Site, shared: int, progress: bool = False) -> None:
        self._recipe, self._site, self._shared, self._progress = recipe, site, shared, progress
        kernels = [kernel for kernel in recipe.kernels if kernel]
        self._first = kernels[0] if kernels else None
        self._cut = any(kernel.cut for kernel in kernels)
        self._consts = list({id(const): const for kernel in kernels for const in kernel.trace.consts}.values())
        cells = tuple(_result_cell(*pair, self._cut) for pair in zip(recipe.layout.cells, recipe.kernels))
        self._whole = dataclasses.replace(recipe.layout, cells=cells, slabs=())
        leaves = max((len(kernel.results) for kernel in kernels), default=0)
        self._shares = [slice(i, i + 1) for i in range(leaves)] if recipe.apart and leaves else [slice(None)]
        self._cells = [tuple(_share(cell, share) for cell in cells) for share in self._shares]
        self._bounds = [_bounds(recipe.layout, cells) for cells in self._cells]
        self._compiled: dict[Any, tuple[Any, list[Layout]]] = {}

    def _lengths(self, placement: Placement | None) -> tuple[tuple[tuple[str, int], ...], ...]:
        """A bound can be far too loose, as for a result that is quadratic in the length."""
        found = []
        for cells, bounds in zip(self._cells, self._bounds):
            bounds = dict(bounds)
            for name in [name for name in bounds if bounds[name] > _SMALL_SLAB and placement is not None]:
                sizes = record_sizes([cell.record for cell in cells])[name]
                tiles = np.array([cell.tile for cell in cells])
                need = max(extent(placement.counts, tiles, sizes), int((tiles * sizes).max()))  # pyright: ignore
                while bounds[name] > max(_SMALL_SLAB, 4 * need):
                    bounds[name] //= 4
            found.append(tuple((name, slab_length(name, length)) for name, length in bounds.items()))
        return tuple(found)

    def _step(self, cell: Cell, kernel: Kernel | None) -> Step | None:
        if kernel is None:
            return None
        position = {id(const): self._shared + i for i, const in enumerate(self._consts)}
        outputs = [kernel.results[share] for share in self._shares]
        if self._cut:
            outputs.append((Leaf((self._whole.width,), np.dtype(np.int32)),))
        return Step(
            kernel.trace,
            tuple(position[id(const)] for const in kernel.trace.consts),
            tuple(range(self._shared)),
            (cell.signature.leaves,),
            tuple(range(len(kernel.summed))),
            tuple(outputs),
            kernel.trace.tile(cell.tile, cell.bucket, self._site.platform),
        )

    def _build(self, lengths: tuple[tuple[tuple[str, int], ...], ...]) -> tuple[Any, list[Layout]]:
        recipe, site, first = self._recipe, self._site, self._first
        layout, rows = recipe.layout, PartitionSpec(site.axes)
        steps = tuple(map(self._step, layout.cells, recipe.kernels))
        slots = [(("int32", layout.slots * self._whole.width),)] * self._cut
        totals = first.summed if first else ()
        program = Program(
            layout, site, steps, totals, (*lengths, *slots), recipe.checks, recipe.complaint, self._progress
        )

        def with_slots(table: Any, slots: Any) -> Any:
            return lax.concatenate([table[:, : len(layout.cells)], slots], 1)

        def ragged_map(pool: list[Any], table: Any, slabs: dict[str, Any]) -> tuple[Any, ...]:
            totals, outputs = run(program, pool, table, [slabs])
            reduced = None
            if first and first.terms.treedef.children():
                reduced = (totals, count_items(layout, site, table))
                reduced = reduce.finish(first.terms, *reduced) if recipe.finished else reduced
            if not self._cut:
                return reduced, outputs, None
            return (
                reduced,
                outputs[:-1],
                site.per_device(with_slots, (rows, rows), rows)(table, outputs[-1]["int32"]),
            )

        layouts = [dataclasses.replace(layout, cells=cells, slabs=slabs) for cells, slabs in zip(self._cells, lengths)]
        return jax.jit(ragged_map), layouts

    def __call__(self, shared: Sequence[Any], batch: Batch, placement: Placement | None, marks: Any = None) -> Outcome:
        lengths = self._lengths(placement)
        if lengths not in self._compiled:
            self._compiled[lengths] = self._build(lengths)
        compiled, layouts = self._compiled[lengths]
        marks = [sole_marks(self._site.devices) if marks is None else marks] if self._progress else []
        pool = on_mesh([*shared, *self._consts, *marks], self._site)
        reduced, outputs, table = compiled(pool, batch._table, batch.slabs)
        if self._cut:  # The items have new lengths.
            host, sample = batch._host._replace(placement=None, plan=None), None
        else:
            host, sample, table = batch._host._replace(placement=placement), batch._frame.sample, batch._table
        parts = [Batch(slabs, table, Frame(to, self._site, None, sample), host) for slabs, to in zip(outputs, layouts)]
        return Outcome(reduced, self._whole, parts)


def _share(cell: Cell, share: slice) -> Cell:
    return dataclasses.replace(cell, signature=dataclasses.replace(cell.signature, leaves=cell.signature.leaves[share]))
