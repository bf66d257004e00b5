"""Send each item its way: to a symbolic trace whose guards it passes, or to its exact shape."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import AxisType

from raggedshard._batch.unpack import unequal_results
from raggedshard._core import sizes
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError, hint_at_number_lists
from raggedshard._core.leaves import Leaf
from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Condition, Size, all_hold, always_hold
from raggedshard._jax import compat
from raggedshard._lower.across.collectives import NotSharedError
from raggedshard._lower.across.count import NeedsCount, NeedsPlainCount
from raggedshard._lower.padded.tiling import Pace
from raggedshard._plan.costs import element_count
from raggedshard._plan.layout import Cell
from raggedshard._plan.signature import Signature
from raggedshard._run.narrowing import narrowings, nearly_fixed
from raggedshard._run.program.item_trace import ItemTrace
from raggedshard._run.task import Task, trace_item
from raggedshard._trace import blame
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.self_test import unknown_jax
from raggedshard._trace.state import Watch
from raggedshard._trace.trace import PendingTrace
from raggedshard._trace.work import Work
from raggedshard.progress._phases import phase

_MOST_OUTCOMES = 32
_MOST_BRANCHES = 4096  # Several share a trace where Python looks lengths up and finds the same.
RAGGED_RESULT = "a result that is to be reduced or stacked has a shape that depends on a size"


class Branch(NamedTuple):
    """The items that pass `guards` run `trace`; if there is none, `reason` says why."""

    guards: tuple[Condition, ...]
    trace: ItemTrace | None
    reason: str = ""

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return (*self.guards, *(self.trace.code.needs if self.trace else ()))


class _ByHand(NamedTuple):
    """While a call is planned, it stands for the traces of a function that masks by hand, which are by bucket."""

    work: Work | None
    results: tuple[Leaf, ...] = ()
    whole_work: Work | None = None
    staged: None = None
    pace: Pace = Pace()
    all_staged: tuple[()] = ()
    takes_dense: bool = False


class _ByHandBranch(NamedTuple):
    trace: _ByHand
    reason: str = ""


class TraceTable:
    """The traces of one task."""

    def __init__(self, task: Task, data_mesh: DataMesh, watch: Watch) -> None:
        mesh = data_mesh.mesh.abstract_mesh
        self._backend = data_mesh.backend
        self.branches: dict[Signature, tuple[Branch, ...]] = {}
        self.holds_tracers = False  # Whether the function closes over traced values, and so must not be kept.
        self.arguments = len(task.function.positions)
        self.task = task
        self.watch = watch
        self._keeps_sizes = False
        self._mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        self._concrete: Cache[ItemTrace] = Cache(4096)
        self._failed: Cache[dict[Signature, tuple[Condition, ...]]] = Cache(256)  # Narrowings, and for whom.
        self._pinned: Cache[ItemTrace] = Cache(256)
        self._by_hand: Cache[_ByHand] = Cache(256)

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Forget what a failed call found, so that one bad item does not leave good ones at exact shapes for ever."""
        before = dict(self.branches)
        try:
            yield
        except Exception:
            self.branches = before
            raise

    def at_shape(self, signature: Signature, lengths: Sequence[int], name: Callable[[], str]) -> ItemTrace:
        """The plain trace at these lengths, which raises as the loop would."""
        concrete = signature.with_dims([int(sizes.evaluate(dim, lengths)) for dim in signature.dims], 0)
        usual = () if self.task.splits and not signature.symbols else None  # Only stages keep weights in shards.
        try:
            return self._concrete.get(concrete, lambda: self._trace(concrete, concrete, usual=usual))
        except Exception as error:
            shapes = concrete.shapes(concrete.dims)
            hint = hint_at_number_lists(shapes)
            error.add_note(f"raggedshard: raised while tracing {name()}, of shape {shapes}.{hint}")
            raise

    def at_bucket(self, cell: Cell) -> ItemTrace:
        """For `padding="manual"`, where the function sees the bucket's shapes."""
        signature, bucket = cell.signature, cell.bucket
        padded = signature.with_dims([sizes.padded(dim, bucket) for dim in signature.dims], 0)
        return self._concrete.get((signature, bucket), lambda: self._trace(signature, padded))

    def _count(self, signature: Signature, witness: Sequence[int]) -> _ByHand:
        with contextlib.suppress(Exception):  # Any real error comes again from `at_bucket`.
            trace = self._trace(signature, signature, PendingTrace(witness, self._mesh, settle=True))
            return _ByHand(trace.work, trace.results, pace=trace.pace)
        return _ByHand(None)

    def agree(self, used: Sequence[tuple[int, ItemTrace]]) -> ItemTrace | None:
        """Check that the traces, each named by one of its items, give results that can be combined. Returns one."""
        if not used:
            return None
        first, example = used[0]
        for item, trace in used:
            if trace.common != example.common and trace.gathers and self.task.items is None:
                raise NeedsPlainCount("items of several kinds compute a shared result from it")
            if trace.across_form != example.across_form:
                raise _not_meeting((first, example), (item, trace))
            if trace.terms_form != example.terms_form:
                raise unequal_results("reduce", (first, *example.terms_form), (item, *trace.terms_form))
            if self.compatible(trace, example) is None:
                raise unequal_results('out="stack"', (first, *example.results_form), (item, *trace.results_form))
        return example

    def compatible(self, trace: ItemTrace | None, example: ItemTrace | None) -> ItemTrace | None:
        """A kind that is absent from a call stays in its program, unless its results have another form."""
        if trace is None or example is None or trace.terms_form != example.terms_form:
            return None
        if trace.across_form != example.across_form:
            return None
        if self.task.fixed and not (trace.cuts or example.cuts):  # What is cut is compared once it has been computed.
            return trace if trace.results_form == example.results_form else None
        return trace

    def _trace(
        self,
        signature: Signature,
        seen: Signature,
        pending: PendingTrace | None = None,
        usual: Sequence[int] | None = None,
        rows: np.ndarray | None = None,
    ) -> ItemTrace:
        pending = pending or PendingTrace((), self._mesh)
        statics = [*self.task.function.structure.statics(), *signature.structure.statics()]
        pending.count = self.task.items
        attempt = functools.partial(
            trace_item, self.task, pending, signature, seen.leaves, self._backend, usual, self._pinned
        )
        with phase(f"tracing for {seen}", self.task.options.progress), self.watch.tracing(statics):
            try:
                trace = attempt(rows)
            except NeedsCount:
                trace = None
            trace = trace or _with_count(attempt, pending, signature, rows)
        self.holds_tracers |= any(isinstance(const, compat.Tracer) for const in trace.code.trace.consts)
        return trace

    def outcomes(
        self, signature: Signature, lengths: np.ndarray, name: Callable[[int], str]
    ) -> Sequence[tuple[int, Branch | _ByHandBranch, np.ndarray | slice]]:
        """`divide`, for the planner."""
        if self.task.manual:
            counted = self._by_hand.get(signature, lambda: self._count(signature, lengths[0].tolist()))
            return [(0, _ByHandBranch(counted), slice(None))]
        known = self.branches.get(signature, ())
        if len(known) == 1 and known[0].trace and always_hold(known[0].conditions, lengths):
            return [(0, known[0], slice(None))]
        return self.divide(signature, lengths, name)

    def divide(
        self, signature: Signature, lengths: np.ndarray, name: Callable[[int], str]
    ) -> list[tuple[int, Branch, np.ndarray]]:
        """Each branch that some rows of `lengths` take, with its number and those rows."""
        if not signature.symbols:
            return [(0, Branch((), self.at_shape(signature, (), lambda: name(0))), np.arange(len(lengths)))]
        found: list[tuple[int, Branch, np.ndarray]] = []
        pending = np.arange(len(lengths))

        def claim(number: int, branch: Branch) -> None:
            nonlocal pending
            passed = all_hold(branch.guards, lengths[pending]) if branch.guards else None
            rows, pending = (pending, pending[:0]) if passed is None else (pending[passed], pending[~passed])
            for need, reason in branch.trace.code.needs.items() if branch.trace else ():
                met = all_hold([need], lengths[rows])
                if not met.all():
                    found.append((number, Branch((), None, reason), rows[~met]))
                    rows = rows[met]
            if len(rows):
                found.append((number, branch, rows))

        known = list(enumerate(self.branches.get(signature, ())))
        # Newest first, since a later trace often covers an earlier one; refusals last.
        for number, branch in sorted(reversed(known), key=lambda entry: entry[1].trace is None):
            if len(pending) and branch.trace is None and _has_room(self.branches[signature]):
                # These items may obey a relation that those behind the refusal did not.
                if rescue := self._narrow(signature, lengths[pending[all_hold(branch.guards, lengths[pending])]]):
                    self.branches[signature] += (rescue,)
                    claim(len(self.branches[signature]) - 1, rescue)
            if len(pending):
                claim(number, branch)
        while len(pending):
            branches = self.branches.get(signature, ())
            if _has_room(branches):
                branch = self._discover(signature, lengths[pending], functools.partial(name, int(pending[0])))
            else:
                branch = Branch((), None, f"Python branches on sizes in more than {_MOST_OUTCOMES} different ways")
            self.branches[signature] = (*branches, branch)
            claim(len(branches), branch)
        return _merged(found, self.branches[signature]) if len(self.branches[signature]) > 1 else found

    def takes(self, signature: Signature, lengths: np.ndarray) -> bool:
        """Whether one trace serves these rows, with no equality among their lengths. If so, it is kept."""
        known = self.branches.get(signature)
        if unknown_jax():
            return False
        branch = known[0] if known else self._attempt(signature, signature, lengths)
        if branch.trace is None or any(condition.relation == "==" for condition in branch.conditions):
            return False
        if serves := bool(all_hold(branch.conditions, lengths).all()):
            self.branches.setdefault(signature, (branch,))
        return serves

    def _discover(self, signature: Signature, lengths: np.ndarray, name: Callable[[], str]) -> Branch:
        """A branch for the first row, as wide as will trace."""
        if cause := unknown_jax():
            return Branch((), None, cause)
        witness = lengths[0].tolist()
        branch = self._attempt(signature, signature, lengths)
        if branch.trace is not None:
            return branch
        self.at_shape(signature, witness, name)
        alike = lengths[all_hold(branch.guards, lengths)]
        # A cache of positions, like that of Equinox's rotary embedding, only grows in a plain trace.
        for factor in (1,) if self._keeps_sizes else (2, 1):
            with contextlib.suppress(Exception):
                self.at_shape(signature, (factor * alike[element_count(signature, alike).argmax()]).tolist(), name)
                break
        retried = self._attempt(signature, signature, lengths)
        if retried.trace:
            return retried
        return self._narrow(signature, alike) or self._fix(signature, alike, branch) or branch

    def _fix(self, signature: Signature, lengths: np.ndarray, failed: Branch) -> Branch | None:
        """With plain numbers for the lengths that the guards leave no room.

        Told that `n == 14`, the function may use 14 for `n`, and JAX cannot match such shapes.
        """
        fixed: dict[int, Size] = {}
        while failed.trace is None:
            found = nearly_fixed(failed.guards, lengths[0].tolist())
            if self._keeps_sizes or found.keys() <= fixed.keys():
                return None
            fixed |= found
            symbols = {index: fixed.get(index, sizes.symbol(index)) for index in range(signature.symbols)}
            dims = [sizes.substitute(dim, symbols) for dim in signature.dims]
            failed = self._attempt(signature, signature.with_dims(dims, signature.symbols), lengths)
        return failed

    def _narrow(self, signature: Signature, lengths: np.ndarray) -> Branch | None:
        for narrowed in narrowings(signature, lengths) if len(lengths) and not unknown_jax() else ():
            failures = self._failed.get(signature, dict)
            if len(failures) < _MOST_OUTCOMES and not (
                narrowed in failures and all_hold(failures[narrowed], lengths[:1])[0]
            ):
                branch = self._attempt(signature, narrowed, lengths)
                if branch.trace is not None:
                    return branch
                failures[narrowed] = branch.guards
        return None

    def _attempt(self, signature: Signature, narrowed: Signature, lengths: np.ndarray) -> Branch:
        """The first row is the witness."""
        usual = _usual(lengths) if narrowed is signature else None
        same = tuple(Condition(sizes.sub(a, b), "==") for a, b in zip(signature.dims, narrowed.dims) if a != b)
        rows = lengths[all_hold(same, lengths)]
        guards = ()
        reason = ""
        for settle in (False, True):  # Settling `min(n, 512)` supplies the bound that a position table needs.
            pending = PendingTrace(lengths[0].tolist(), self._mesh, settle, longest=lengths.max(axis=0).tolist())
            try:
                trace = self._trace(signature, narrowed, pending, usual, rows)
                stacked = trace.results if self.task.fixed and not trace.cuts else ()
                if any(leaf.ragged for leaf in (*trace.summed, *stacked)):
                    raise UnmaskableError(RAGGED_RESULT)
                return Branch((*same, *pending.pins, *pending.guards), trace)
            except NotSharedError:
                raise
            except Exception as error:
                reason = blame.explain(error)
            self._keeps_sizes |= pending.keeps_sizes
            guards = (*pending.pins, *pending.guards) if pending.keeps_sizes else pending.guards
            if not pending.could_settle:
                break
        return Branch((*same, *guards), None, reason)


def _with_count(
    attempt: Callable[[np.ndarray], ItemTrace], pending: PendingTrace, signature: Signature, rows: np.ndarray | None
) -> ItemTrace:
    """Trace again, with a symbol for the number of items. At an exact shape, only that can be to blame for an error."""
    is_exact = not pending.witness
    try:
        pending.restart_with_count(signature.symbols)
        witnesses = np.tile(pending.witness, (1 if rows is None else len(rows), 1))
        if rows is not None:
            witnesses[:, :-1] = rows
        return attempt(witnesses)
    except Exception as error:
        if is_exact and not isinstance(error, RaggedError):
            raise NeedsPlainCount(blame.explain(error)) from error
        raise


def _not_meeting(*pair: tuple[int, ItemTrace]) -> RaggedError:
    (first, one), (second, other) = pair
    for ours, theirs in itertools.zip_longest(one.collectives, other.collectives):
        if ours is None or theirs is None or ours.form != theirs.form:
            return RaggedError(
                f"Item {first} comes to {ours or 'its end'}, where item {second} comes to {theirs or 'its end'}. All "
                "items must pass the same collectives, on values of one shape: reduce ragged axes first, and keep "
                "collectives out of branches on sizes."
            )
    return RaggedError(
        f"Items {first} and {second} compute in different ways what is to be the same for all items, as when it "
        "depends on a size. Combine it across items first, with axis_name= and lax.pmean or lax.psum."
    )


def _has_room(branches: Sequence[Branch]) -> bool:
    outcomes = {id(branch.trace or branch) for branch in branches}
    return len(outcomes) < _MOST_OUTCOMES and len(branches) < _MOST_BRANCHES


def _merged(
    found: list[tuple[int, Branch, np.ndarray]], branches: Sequence[Branch]
) -> list[tuple[int, Branch, np.ndarray]]:
    """Rows that run one trace go together, under the first branch that has it."""
    first = {id(branch.trace): number for number, branch in reversed(list(enumerate(branches)))}
    rows: dict[int, list[np.ndarray]] = {}
    for _, branch, taken in found:
        if branch.trace is not None:
            rows.setdefault(first[id(branch.trace)], []).append(taken)
    padded = [(number, branches[number], np.sort(np.concatenate(parts))) for number, parts in rows.items()]
    return padded + [entry for entry in found if entry[1].trace is None]


def _usual(lengths: np.ndarray) -> list[int]:
    """The root mean square, as long items weigh more."""
    return np.sqrt(np.square(lengths, dtype=float).mean(axis=0)).astype(int).tolist()
