"""A task: what a mapping does with each item, and how it is traced."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._core import sizes
from raggedshard._core.backend import Backend
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, TextLeaf, TextRead, UnreadableText
from raggedshard._core.options import Options
from raggedshard._jax.types import Array
from raggedshard._lower.across.axis import binding
from raggedshard._lower.across.collectives import OpenTrace
from raggedshard._lower.across.count import NeedsPlainCount
from raggedshard._lower.across.phases import PhasedTrace
from raggedshard._lower.packed.attention.recognise import recognised
from raggedshard._lower.packed.cutting import stage
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.rules.linear_algebra import rounds_by_bucket
from raggedshard._plan.signature import Signature
from raggedshard._run import manual, witnesses
from raggedshard._run.function import Function
from raggedshard._run.out_axes import OutAxes
from raggedshard._run.program.item_trace import ItemTrace
from raggedshard._run.reduce import Once, term
from raggedshard._run.variables import Changed
from raggedshard._run.witnesses import Run
from raggedshard._sharded.keeping import Splits
from raggedshard._trace import blame
from raggedshard._trace.attention import attention_p
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.fingerprint import fingerprint, hides_rules
from raggedshard._trace.results import split_result
from raggedshard._trace.trace import PendingTrace, Trace
from raggedshard._trace.walk import equations

_INT = np.dtype(np.int32)


class Task(NamedTuple):
    """A mapping. Once it has arguments, `fn` is their static `Function`, and equal tasks share an engine."""

    fn: Callable[..., object]
    options: Options
    reduce: str | None = None
    divided: bool = False  # Whether `fn` itself gives a tuple of terms to add up, and a part per item.
    in_axes: tuple[int | None, ...] = (0,)
    keeps_items: bool = True  # Whether there is a per-item part.
    fills: bool = False  # Whether `fn` reads only its item's type, and gives what takes the item's place.
    axis_name: Hashable = None
    out_axes: OutAxes | None = None  # Its shared parts are a term, after those that are reduced.
    losses: int = 0  # How many of the terms' first arrays `fn` has differentiated.
    joined: bool = False  # Whether the items come end to end, as packed rows do.
    splits: Splits = ()  # Of the shared arrays that stay in shards.
    items: int | None = None  # How many the call has, if `fn` gathers from them and needs that as a plain number.
    edition: Hashable = None  # Any other value gives the task traces of its own.

    @property
    def function(self) -> Function:
        assert isinstance(self.fn, Function), "It has no arguments yet."
        return self.fn

    @property
    def manual(self) -> bool:
        return self.options.padding == "manual"

    @property
    def fixed(self) -> bool:
        """Whether the per-item part must have one shape, to be stacked."""
        return self.options.out == "stack"


def terms_and_part(task: Task, result: Any, index: Array) -> tuple[tuple[object, ...], object, list[Once]]:
    """From the function's result: what is added up over items, the item's own part, and what all items share."""
    result, *changed = result if type(result) is Changed else [result]
    if task.divided:
        terms, each = result
    else:
        each, common = task.out_axes.divide(result) if task.out_axes else (result, None)
        terms, each = ((term(each, task.reduce),), None) if task.reduce else ((), each)
        terms += () if common is None else (shared_parts(common),)
    terms = (*terms, *changed)
    once = [one for one in terms if isinstance(one, Once)]
    return tuple(one.of_item(index) if isinstance(one, Once) else one for one in terms), each, once


def shared_parts(parts: list[object]) -> Once:
    return Once.of(parts, lambda path: f"The part {path} of those that out_axes marks with None")


@contextlib.contextmanager
def _explaining_unbound_axes(axis_name: Hashable) -> Iterator[None]:
    try:
        yield
    except NameError as error:
        lines = blame.lines_of(error)
        if not lines[0][0].startswith(blame.JAX):  # JAX itself raises one only for an unbound axis.
            raise
        bound = "" if axis_name is None else f" The mapping's axis_name is {axis_name!r}."
        raise RaggedError(
            f"The function uses a collective over an axis that nothing binds ({str(error).split('.')[0]})"
            f"{blame.place(lines, None)}.{bound} To combine items, give the mapping that name as "
            "axis_name=. For BatchNorm without batch statistics, use eqx.nn.inference_mode or the like."
        ) from error


def _longest(leaves: Sequence[Leaf], lengths: Sequence[int]) -> int:
    """The longest of an item's ragged axes."""
    ragged = (dim for leaf in leaves for dim in leaf.dims if not isinstance(dim, int))
    return max((int(sizes.evaluate(dim, lengths)) for dim in ragged), default=0)


def trace_item(
    task: Task,
    pending: PendingTrace,
    signature: Signature,
    leaves: Sequence[Leaf],
    backend: Backend,
    usual: Sequence[int] | None,
    pinned: Cache[ItemTrace],
    rows: np.ndarray | None = None,
) -> ItemTrace:
    """Trace for items of `signature`, whose leaves the function is to see with the shapes of `leaves`.

    Given their `usual` lengths, it is cut into stages if that pays. `pinned` holds the traces in which Python
    looked up a length, so that lengths for which it found the same share one. Witnesses are chosen from the `rows` of
    lengths.
    """
    shared = len(task.function.types)
    sharded = {split.shape for _, split in task.splits}
    item = signature.structure
    statics = [*task.function.structure.statics(), *item.statics()]
    hidden = {slot.position: UnreadableText(slot) for slot in item.slots if isinstance(slot, TextLeaf)}
    seen: dict[str, Any] = {}

    def flat(texts: Mapping[int, object], seen: dict[str, Any], *args: jax.Array) -> list[jax.Array]:
        index, lengths, *arrays = args[shared:]
        if task.manual:
            arrays = manual.wrap(signature.leaves, arrays, lengths)
        with _explaining_unbound_axes(task.axis_name):
            result = task.function(args[:shared], item.build(arrays, texts), index)
        terms, each, once = terms_and_part(task, result, index)
        seen["names"] = [name for one in once for name in one.names]
        seen["terms"], summed = split_result(terms)
        seen["each"], results, seen["cuts"], true_lengths = manual.unwrap(each)
        seen["counts"] = len(summed), len(results)
        return [*summed, *results, *true_lengths, *jax.tree.leaves(once)]

    def run(pending: PendingTrace, leaves: Sequence[Leaf], texts: Mapping[int, object], seen: dict[str, Any]) -> Run:
        def guarded(*args: jax.Array) -> list[jax.Array]:
            with pending.leaving_no_symbol(statics):
                return flat(texts, seen, *args)

        inputs = [*task.function.types, Leaf((), _INT), Leaf((signature.symbols,), _INT), *leaves]
        axes = binding(task.axis_name, pending.count)
        return Run(pending.trace(guarded, inputs, shared, axes), (seen["terms"], seen["each"]))

    def plain_run(lengths: Sequence[int], texts: Mapping[int, str]) -> Run:
        exact = [leaf._replace(dims=tuple(int(sizes.evaluate(dim, lengths)) for dim in leaf.dims)) for leaf in leaves]
        return run(pending.plain(), exact, texts, {})

    runs: list[Run] = []

    def make() -> Trace:
        runs.append(run(pending, leaves, hidden, seen))
        return runs[-1].trace

    fuses = usual is not None and pending.witness and _longest(leaves, usual) >= backend.fused_length
    trace, notes = recognised(make, differentiates=bool(task.losses)) if fuses else (make(), [])
    if task.losses and any(eqn.primitive is attention_p for eqn in equations(trace.jaxpr)):
        runs.append(run(pending, leaves, hidden, {}))  # Witnesses need the function as it is written.
    if any(text.was_read for text in hidden.values()):
        raise TextRead
    if pending.witness:
        witnesses.refuse_kept_sizes(runs[-1].structures)
    elif hidden:
        witnesses.check_text(runs[-1], plain_run, item)
    if any(isinstance(const, jax.Ref) for const in trace.consts):
        raise RaggedError(
            "The function uses a shared jax.Ref, but items do not see each other, so a write would be lost. "
            "Pass ref[...] instead, and return the new value."
        )
    opened = common = None
    if (count := len(seen["names"])) or task.axis_name is not None:
        opened, kept = OpenTrace(trace, shared, task.axis_name), len(trace.outputs) - count
        common, opened.results = opened.check_shared(opened.results[kept:], seen["names"]), opened.results[:kept]
        opened.note_unpaired(bool(task.losses))
        if task.losses and opened.collectives:
            opened.note_roles(opened.results[: task.losses], trace.jaxpr.invars[:shared])
        jaxpr = trace.jaxpr.replace(outvars=trace.jaxpr.outvars[:kept])
        trace = dataclasses.replace(trace, jaxpr=jaxpr, outputs=trace.outputs[:kept])
    if any(pending.count_symbol in sizes.symbols_in(dim) for leaf in trace.outputs for dim in leaf.dims):
        raise NeedsPlainCount("a result has an axis of that length")
    summed, results = seen["counts"]
    each = trace.outputs[summed : summed + results]
    if task.fills:
        trace = dataclasses.replace(trace, jaxpr=trace.jaxpr.replace(invars=trace.jaxpr.invars[: -len(leaves)]))
    forms: dict[str, Any] = {"terms": seen["terms"], "summed": trace.outputs[:summed], "common": common}
    forms |= {"structure": seen["each"], "results": each, "cuts": seen["cuts"]}

    def finish() -> ItemTrace:
        if opened is not None and (opened.uses_axis or pending.count is not None):
            phased = PhasedTrace(trace, opened, summed, backend, usual, sharded)
            of_phases = (note for phase in phased.phases if phase.staged for note in phase.staged.notes)
            return ItemTrace(phased, notes=(*notes, *phased.pace.notes, *of_phases), **forms)
        code = PaddedTrace(trace)
        if task.fills and any(map(rounds_by_bucket, equations(code.jaxpr))):
            raise UnmaskableError("a factorisation or an FFT rounds differently at each padded size")
        if usual is None or task.fills:
            return ItemTrace(code, notes=code.pace.notes, **forms)
        staged, reason = stage(code, shared, summed, backend, usual, sharded, task.joined)
        padded = [f"The function runs padded, as {reason}."] if reason else []
        return ItemTrace(
            code, staged=staged, notes=(*notes, *code.pace.notes, *(staged.notes if staged else padded)), **forms
        )

    def witnessed(finished: ItemTrace) -> ItemTrace:
        if rows is not None:
            served = witnesses.among(rows, (*pending.pins, *pending.guards, *finished.code.needs))
            witnesses.check_sizes(runs[-1], plain_run, served, item)
        return finished

    if not pending.pins or hides_rules(trace.jaxpr):
        return witnessed(finish())
    guards = (*pending.guards, *pending.count_guards)
    key = signature, guards, seen["terms"], seen["each"], seen["cuts"], fingerprint(trace.jaxpr, trace.consts)
    twin = pinned.get(key, lambda: witnessed(finish()))
    if twin.code.trace.origin is pending:
        return twin
    # The key does not read what an expansion asks.
    if not isinstance(twin.code, PaddedTrace) or twin.code.is_expanded:
        return witnessed(finish())
    # If the function keeps sizes, the plain run leaves the state that the loop would.
    return witnessed(twin) if pending.keeps_sizes or pending.is_doubted else twin
