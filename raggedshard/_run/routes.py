"""Send each item its way: to a symbolic trace whose guards it passes, or to its exact shape."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh

from raggedshard._base import sizes
from raggedshard._base.cache import Cache
from raggedshard._base.sizes import Condition, Shape, Size, all_hold
from raggedshard._mask import blame
from raggedshard._mask.registry import Unmaskable
from raggedshard._mask.trace import Tracer
from raggedshard._plan.costs import Cost, element_count
from raggedshard._plan.signature import Signature, relations
from raggedshard._run.kernel import Job, Kernel, trace_kernel

_MOST_OUTCOMES = 32
RAGGED_RESULT = "a result that is to be reduced or stacked has a shape that depends on a size"


class Route(NamedTuple):
    """The items that pass `guards` run `kernel`; if there is none, `reason` says why."""

    guards: tuple[Condition, ...]
    kernel: Kernel | None
    reason: str = ""

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return (*self.guards, *(self.kernel.trace.needs if self.kernel else ()))


class Router:
    """The traces of one job."""

    def __init__(self, job: Job, mesh: AbstractMesh) -> None:
        self.routes: dict[Signature, tuple[Route, ...]] = {}
        self._job = job
        self._mesh = mesh
        self._concrete: Cache[Kernel] = Cache(4096)
        self._failed: Cache[dict[Signature, tuple[Condition, ...]]] = Cache(256)  # Narrowings, and for whom.
        self._manual_costs: Cache[Cost | None] = Cache(256)

    def at_shape(self, signature: Signature, lengths: Sequence[int], name: Callable[[], str]) -> Kernel:
        """The plain trace at these lengths, which raises as the loop would."""
        concrete = signature.with_dims([int(sizes.evaluate(dim, lengths)) for dim in signature.dims], 0)
        try:
            return self._concrete.get(concrete, lambda: self._trace(concrete, concrete, ()))
        except Exception as error:
            error.add_note(f"raggedshard: raised while tracing {name()}, of shape {concrete.shapes(concrete.dims)}.")
            raise

    def at_bucket(self, signature: Signature, bucket: Shape) -> Kernel:
        """For `padding="manual"`, where the function sees the bucket's shapes."""
        padded = signature.with_dims([sizes.padded(dim, bucket) for dim in signature.dims], 0)
        return self._concrete.get((signature, bucket), lambda: self._trace(signature, padded, ()))

    def manual_cost(self, signature: Signature, witness: Sequence[int]) -> Cost | None:
        def count() -> Cost | None:
            with contextlib.suppress(Exception):  # Any real error comes again from `at_bucket`.
                return self._trace(signature, signature, witness, settle=True).cost

        return self._manual_costs.get(signature, count)

    def _trace(self, signature: Signature, seen: Signature, witness: Sequence[int], settle: bool = False) -> Kernel:
        return trace_kernel(self._job, Tracer(witness, self._mesh, settle), signature, seen.leaves)

    def divide(
        self, signature: Signature, lengths: np.ndarray, name: Callable[[int], str]
    ) -> list[tuple[int, Route, np.ndarray]]:
        """Each route that some rows of `lengths` take, with its number and those rows."""
        if not signature.symbols:
            return [(0, Route((), self.at_shape(signature, (), lambda: name(0))), np.arange(len(lengths)))]
        found: list[tuple[int, Route, np.ndarray]] = []
        pending = np.arange(len(lengths))

        def claim(number: int, route: Route) -> None:
            nonlocal pending
            passed = all_hold(route.guards, lengths[pending])
            rows, pending = pending[passed], pending[~passed]
            for need, reason in route.kernel.trace.needs.items() if route.kernel else ():
                met = all_hold([need], lengths[rows])
                if not met.all():
                    found.append((number, Route((), None, reason), rows[~met]))
                    rows = rows[met]
            if len(rows):
                found.append((number, route, rows))

        known = list(enumerate(self.routes.get(signature, ())))
        # Newest first, since a later trace often covers an earlier one; refusals last.
        for number, route in sorted(reversed(known), key=lambda entry: entry[1].kernel is None):
            if len(pending) and route.kernel is None and len(self.routes[signature]) < _MOST_OUTCOMES:
                # These items may obey a relation that those behind the refusal did not.
                if rescue := self._narrow(signature, lengths[pending[all_hold(route.guards, lengths[pending])]]):
                    self.routes[signature] += (rescue,)
                    claim(len(self.routes[signature]) - 1, rescue)
            if len(pending):
                claim(number, route)
        while len(pending):
            routes = self.routes.get(signature, ())
            if len(routes) < _MOST_OUTCOMES:
                route = self._discover(signature, lengths[pending], lambda row=pending[0]: name(row))
            else:
                route = Route((), None, f"Python branches on sizes in more than {_MOST_OUTCOMES} different ways")
            self.routes[signature] = (*routes, route)
            claim(len(routes), route)
        return found

    def _discover(self, signature: Signature, lengths: np.ndarray, name: Callable[[], str]) -> Route:
        """A route for the first row, as wide as will trace."""
        witness = lengths[0].tolist()
        route = self._attempt(signature, signature, witness)
        if route.kernel is not None:
            return route
        self.at_shape(signature, witness, name)
        alike = lengths[all_hold(route.guards, lengths)]
        # A cache of positions, like that of Equinox's rotary embedding, only grows in a plain trace.
        for factor in (2, 1):
            with contextlib.suppress(Exception):
                self.at_shape(signature, (factor * alike[element_count(signature, alike).argmax()]).tolist(), name)
                break
        retried = self._attempt(signature, signature, witness)
        return retried if retried.kernel else self._narrow(signature, alike) or route

    def _narrow(self, signature: Signature, lengths: np.ndarray) -> Route | None:
        for narrowed in _narrowings(signature, lengths) if len(lengths) else ():
            failures = self._failed.get(signature, dict)
            if len(failures) < _MOST_OUTCOMES and not (
                narrowed in failures and all_hold(failures[narrowed], lengths[:1])[0]
            ):
                route = self._attempt(signature, narrowed, lengths[0].tolist())
                if route.kernel is not None:
                    return route
                failures[narrowed] = route.guards
        return None

    def _attempt(self, signature: Signature, narrowed: Signature, witness: list[int]) -> Route:
        same = tuple(Condition(sizes.sub(a, b), "==") for a, b in zip(signature.dims, narrowed.dims) if a != b)
        reason, tracer = "", None
        for settle in (False, True):  # Settling `min(n, 512)` supplies the bound that a position table needs.
            tracer = Tracer(witness, self._mesh, settle)
            try:
                kernel = trace_kernel(self._job, tracer, signature, narrowed.leaves)
                if any(leaf.ragged for leaf in (*kernel.summed, *(kernel.results if self._job.fixed else ()))):
                    raise Unmaskable(RAGGED_RESULT)
                return Route((*same, *tracer.guards), kernel)
            except Unmaskable as error:
                reason = str(error)
            except Exception as error:
                where = blame.line_of_error(error)
                reason = f"the Python code{where} needs to know the exact sizes ({blame.summary(error)})"
            if not tracer.could_settle:
                break
        return Route((*same, *(tracer.guards if tracer else ())), None, reason)


def _narrowings(signature: Signature, lengths: np.ndarray) -> Iterator[Signature]:
    """The signature again, with relations that these rows happen to obey, in terms of the same symbols.

    A function may need one: `x.reshape(-1, 4)`, a square matrix, or three channels where others have four.
    """
    varying = (lengths != lengths[0]).any(axis=0)
    distinct = [(len(np.unique(column)), column[0]) for column in lengths.T]
    steadiest = distinct.index(min(distinct))
    # Fixing an axis costs a trace per value, so it must look like a channel count or the like.
    values, value = distinct[steadiest]
    others = (np.arange(signature.symbols) != steadiest) & (values <= 4 and (value <= 4 or len(lengths) >= 4 * values))
    seen = {signature.dims}
    for rows, free in (
        (lengths, varying),
        (lengths[lengths[:, steadiest] == lengths[0, steadiest]], others),
        (lengths, np.ones_like(varying)),
    ):
        stated = relations(rows, free)
        origins: dict[int, Size] = {}
        for index, size in enumerate(stated):
            if (form := sizes.affine(size)) and form[2] == 0:
                own = sizes.symbol(index)
                origins.setdefault(form[0], own if form[1] == 1 else ("floordiv", own, form[1]))
        symbols = [sizes.substitute(size, origins) for size in stated]
        dims = tuple(sizes.substitute(dim, dict(enumerate(symbols))) for dim in signature.dims)
        if free.any() and dims not in seen:
            seen.add(dims)
            yield signature.with_dims(dims, signature.symbols)
