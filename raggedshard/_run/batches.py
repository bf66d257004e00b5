"""The way of a `Batch` through an engine: its layout is given, and may or may not suit the function."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.signature import Signature
from raggedshard._run.engine import Engine
from raggedshard._run.launch import Outcome, Recipe
from raggedshard._run.routes import Route
from raggedshard._slab.batch import Batch, placement_of
from raggedshard._slab.suit import NEVER, Unsuitable, announce

_WAY_OUT = 'Give rs.pack padding="none", or a pattern that proves it, such as "2*n" for even lengths.'


def _lengths_by_signature(layout: Layout, placement: Placement | None) -> dict[Signature, tuple[Any, Any]]:
    """The positions and the lengths of each signature's items."""
    cells: dict[Signature, list[int]] = {}
    for position, cell in enumerate(layout.cells):
        if not cell.vacant:
            cells.setdefault(cell.signature, []).append(position)
    found = {}
    for signature, positions in cells.items():
        if placement is None:
            found[signature] = np.zeros(0, int), np.zeros((0, signature.symbols), int)
        else:
            rows = np.flatnonzero(np.isin(placement.cell, positions))
            rows = rows[np.argsort(placement.index[rows])]
            found[signature] = placement.index[rows], placement.lengths[rows, : signature.symbols]
    return found


def _route(engine: Engine, signature: Signature, index: np.ndarray, lengths: np.ndarray) -> Route:
    """The one route that all these items take, or else a refusal."""
    if engine.options.padding == "none" and signature.symbols:
        return Route((), None, 'it is mapped with padding="none"')
    routes = engine.router.divide(signature, lengths, lambda row: f"item {index[row]}")
    if len(routes) == 1:
        return routes[0][1]
    for _, route, rows in routes:
        if route.kernel is None:
            engine.router.at_shape(signature, lengths[rows[0]].tolist(), lambda rows=rows: f"item {index[rows[0]]}")
            return route
    guard = next(guard for _, route, _ in routes for guard in route.guards)
    return Route((), None, f"Python branches on a size ({guard}, for items {signature}), and the items differ in it")


def _idle_route(engine: Engine, layout: Layout, signature: Signature, may_fill: bool) -> Route:
    """For a signature with no items now. Under `jit`, a later batch may bring some."""
    known = [route for route in engine.router.routes.get(signature, ()) if route.kernel]
    if known or not may_fill:
        return known[-1] if known else Route((), None)
    buckets = np.array([cell.bucket for cell in layout.cells if cell.signature == signature], np.int64)
    with contextlib.suppress(Exception):  # If it cannot run, the cell is checked for being empty.
        return _route(engine, signature, np.zeros(1, int), buckets[:1])
    return Route((), None)


def recipe_for(engine: Engine, batch: Batch, apart: bool) -> Recipe | None:
    """How to run the batch as it lies; `None` if its items must be planned again."""
    layout, placement = batch._frame.layout, placement_of(batch)
    traced = placement is None
    members = _lengths_by_signature(layout, batch._frame.sample if traced else placement)
    routes: dict[Signature, Route] = {}
    before = dict(engine.router.routes)
    unseen = not any(len(index) for index, _ in members.values())
    for signature, (index, lengths) in members.items() if not engine.job.manual else ():
        try:
            if len(index):
                routes[signature] = _route(engine, signature, index, lengths)
            else:
                routes[signature] = _idle_route(engine, layout, signature, traced or unseen)
        except Exception:
            engine.router.routes = before
            raise
        if len(index) and routes[signature].kernel is None:
            engine.router.routes = before
            if not traced:
                return None
            error = Unsuitable(
                f"This Batch does not suit the function: {routes[signature].reason}. Under jit it cannot be "
                f"planned again. {_WAY_OUT} Or use rs.jit, or map outside jit."
            )
            error.layout, error.reason = layout, routes[signature].reason
            raise error

    kernels, used = [], []
    for cell in layout.cells:
        index = members[cell.signature][0] if not cell.vacant else np.zeros(0)
        if engine.job.manual:
            kernel = engine.manual_kernel(cell) if not cell.vacant and (len(index) or traced or unseen) else None
        else:
            kernel = None if cell.vacant else routes[cell.signature].kernel
        kernels.append(kernel)
        used += [(int(index[0]), kernel)] if len(index) else []
    example = engine.agree(used or [(0, kernel) for kernel in kernels if kernel][:1])
    kernels = [engine.compatible(kernel, example) for kernel in kernels]
    if not traced:
        return Recipe(layout, tuple(kernels), True, apart)
    checks = []
    for position, (cell, kernel) in enumerate(zip(layout.cells, kernels)):
        conditions = (NEVER,) if kernel is None else routes[cell.signature].conditions if routes else ()
        checks += [(position, condition) for condition in conditions if not condition.proven(cell.bucket)]
    announce(layout, checks)
    claims = ", ".join(dict.fromkeys("a kind that can run" if c is NEVER else str(c) for _, c in checks))
    complaint = (
        f"An item of this Batch does not meet what the function was traced for: {claims}, where the items are "
        f"{'; '.join(map(str, members))}. Unless the plain loop fails for it too, use rs.jit. Or: {_WAY_OUT}"
    )
    return Recipe(layout, tuple(kernels), True, apart, tuple(checks), complaint)


def run_batch(engine: Engine, batch: Batch, shared: Sequence[Any], apart: bool) -> Outcome | None:
    with engine.lock:
        recipe = recipe_for(engine, batch, apart)
    return recipe and engine.launcher(recipe)(shared, batch, placement_of(batch))
