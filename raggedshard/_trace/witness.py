"""Compare a symbolic trace with the plain trace of one item. That shows what no hook hears, such as `type(n) is int`.

JAX rightly gives some calls other equations where a size is symbolic. So steps are compared site by site, and then the
flow of arrays between the sites.
"""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.leaves import is_inexact, is_key
from raggedshard._trace import blame
from raggedshard._trace.steps import INPUT, RESULT, WORKED_OUT, CallSite, Source, Step, Steps, Value
from raggedshard._trace.trace import Trace

# Where a size is symbolic, JAX indexes with one of these in the place of a slice, or of nothing.
_GENERAL = {"gather", "scatter-add", "dynamic_slice", "dynamic_update_slice"}
_TURNS = {"transpose", "broadcast_in_dim", "reshape"}
_MOVES = _GENERAL | _TURNS | {"concatenate", "copy", "pad", "slice", "squeeze"}
_FOR_SYMBOLS = {"scan": "while", "integer_pow": "pow"}  # For a bound of `fori_loop`, and for an exponent.
_OF_DERIVATIVES = {"add_any", "empty2"}


@np.errstate(all="ignore")
def first_difference(symbolic: Trace, plain: Trace, lengths: Sequence[int]) -> CallSite | None:
    """Where the two do different things at these lengths. The site is empty if they only return different things."""
    ours = Steps(symbolic, lengths)
    theirs = Steps(plain, ())
    if _batched_gathers(ours) != _batched_gathers(theirs):
        ours.steps = list(map(_in_any_order, ours.steps))
        theirs.steps = list(map(_in_any_order, theirs.steps))
    our_sites = _by_site(ours)
    their_sites = _by_site(theirs)
    excused: dict[CallSite, bool] = {}  # With whether the site only indexes.
    has_plain_flow = True
    our_rest: list[Step] = []
    their_rest: list[Step] = []
    for site in {**their_sites, **our_sites}:
        extra = _surplus(our_sites[site], their_sites[site])
        missing = _surplus(their_sites[site], our_sites[site])
        if not extra and not missing:
            continue
        is_rerouted = any(step.place.is_rerouted for step in (*our_sites[site], *their_sites[site]))
        if is_rerouted or _are_two_ways(ours, extra, theirs, missing):
            excused[site] = not is_rerouted
        elif site and site[0].file.startswith(blame.EQUINOX_INTERNALS):
            has_plain_flow = False  # Its loops and primitives may carry a size as one more array.
        else:
            our_rest += extra
            their_rest += missing
    # A step may have another site in each trace, as what JAX has cached remembers its first caller.
    if differing := _surplus(their_rest, our_rest) + _surplus(our_rest, their_rest):
        return differing[0].place.site
    numbers: dict[Hashable, int] = {}
    if has_plain_flow and _flow(ours, excused, numbers) != _flow(theirs, excused, numbers):
        return ()
    is_alike = len(ours.results) == len(theirs.results) and all(map(_may_equal, ours.results, theirs.results))
    return None if is_alike else ()


def _batched_gathers(trace: Steps) -> int:
    """Under `vmap` a gather moves the mapped axis to the front, where a slice leaves it in its place."""
    return sum(step.place.is_batched and step.name in _GENERAL for step in trace.steps)


def _in_any_order(step: Step) -> Step:
    """With a label that does not depend on the order of axes."""
    if step.name in _TURNS:
        return step._replace(label=None)
    if step.label is None or not step.place.is_batched or step.name in _MOVES:
        return step
    return step._replace(label=(step.name, *((x.dtype, None if x.shape else x.constant) for x in step.operands)))


def _is_idle(step: Step) -> bool:
    if step.name == "reshape" and step.eqn.params["dimensions"] is None and step.label:
        return step.operands[0].shape == step.results[0].shape
    if step.results and not any(math.prod(result.shape) for result in step.results):
        return True
    if step.name.startswith("scatter") and not math.prod(step.operands[2].shape):
        return True
    return step.label is None or step.name in _OF_DERIVATIVES


def _by_site(trace: Steps) -> dict[CallSite, list[Step]]:
    sites = collections.defaultdict(list)
    for step in trace.steps:
        if not _is_idle(step):
            sites[step.place.site].append(step)
    return sites


def _surplus(steps: Sequence[Step], others: Sequence[Step]) -> list[Step]:
    """Those of the steps that have no equal among the others."""
    if [step.label for step in steps] == [step.label for step in others]:
        return []
    counts = collections.Counter(step.label for step in others)
    found = []
    for step in steps:
        counts[step.label] -= 1
        if counts[step.label] < 0:
            found.append(step)
    return found


def _may_equal(ours: Value, theirs: Value) -> bool:
    """A symbolic trace may compute what a plain one has as a constant."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    return ours.constant == theirs.constant or ours.is_unknown or not math.prod(ours.shape)


def _may_match(ours: Step, theirs: Step) -> bool:
    if (ours.name, ours.parameters, len(ours.operands)) != (theirs.name, theirs.parameters, len(theirs.operands)):
        return False
    return all(map(_may_equal, (*ours.operands, *ours.results), (*theirs.operands, *theirs.results)))


def _does_the_same(ours: Step, theirs: Step) -> bool:
    """JAX leaves out the start of a slice that takes a whole axis, if it can tell."""
    if ours.name == theirs.name and (corner := _corner(ours)) is not None and corner == _corner(theirs):
        our_arrays, their_arrays = ((step.operands[0], *step.operands[2:], *step.results) for step in (ours, theirs))
        return all(map(_may_equal, our_arrays, their_arrays))
    return _may_match(ours, theirs)


def _corner(step: Step) -> dict[int, int] | None:
    """For a gather or a scatter of one window, where that starts on each axis, unless at 0."""
    starts = step.operands[1].numbers if step.name.startswith(("gather", "scatter")) else None
    if starts is None or starts.ndim != 1:
        return None
    numbers = step.eqn.params["dimension_numbers"]
    axes = numbers.start_index_map if step.name == "gather" else numbers.scatter_dims_to_operand_dims
    return {axis: start for axis, start in zip(axes, starts.tolist()) if start}


def _are_two_ways(ours: Steps, extra: Sequence[Step], theirs: Steps, missing: Sequence[Step]) -> bool:
    """Whether the steps that differ at a site are JAX's two ways to do one thing."""
    unmatched = []
    missing = [step for step in missing if not _is_saved_start(step, extra)]
    for step in extra:
        partner = next((i for i, other in enumerate(missing) if _does_the_same(step, other)), None)
        if partner is not None:
            del missing[partner]
        elif step.name != RESULT and not (step.name in WORKED_OUT and not step.results[0].is_data):
            unmatched.append(step)
    if not unmatched and not missing:
        return True
    only_ours = {step.name for step in unmatched} - {step.name for step in missing}
    if any(_FOR_SYMBOLS.get(step.name) in only_ours for step in missing):
        return True
    if not only_ours & _GENERAL:
        return False
    # Under x64 the two wrap a negative index alike, but in integers of different widths.
    our_others, their_others = ([_unsized(one) for one in some if not _indexes(one)] for some in (unmatched, missing))
    if None in our_others or our_others != their_others:
        return False
    starts = _starts(ours, unmatched), _starts(theirs, missing)
    return None in starts or starts[0] == starts[1]


def _is_saved_start(theirs: Step, extra: Sequence[Step]) -> bool:
    """A derivative saves a slice's starts one by one, and a gather's in one array, without those of whole axes."""
    start = theirs.operands[0].numbers if theirs.name == RESULT else None
    if start is None or start.ndim or start.dtype.kind != "i":
        return False
    ours = [step.operands[0] for step in extra if step.name == RESULT and _is_signed(step.operands[0])]
    if start == 0 and all(value.shape for value in ours):
        return True
    return any(len(value.shape) == 1 and value.numbers is not None and start in value.numbers for value in ours)


def _is_signed(value: Value) -> bool:
    return not is_key(value.dtype) and value.dtype.kind == "i"


def _indexes(step: Step) -> bool:
    is_move = step.name in _MOVES or step.name == "split"  # The latter is the transpose of `concatenate`.
    return is_move or not any(value.is_data or is_inexact(value.dtype) for value in step.results)


def _unsized(step: Step) -> Hashable:
    """What a step on integers does, whatever their width. `None` for other steps."""
    if not all(_is_signed(value) or value.dtype == np.bool_ for value in (*step.operands, *step.results)):
        return None
    return step.name, step.parameters, tuple((value.shape, value.constant) for value in step.operands)


def _starts(trace: Steps, steps: Sequence[Step]) -> set[int] | None:
    """0, and where the windows start that the steps read; `None` unless all are known."""
    found = {0}
    for step in steps:
        if step.name not in ("slice", "gather", "dynamic_slice"):
            continue
        if step.name == "slice":
            found.update(trace.shape(step.eqn.params["start_indices"]))
            continue
        array, *indices = step.operands
        numbers = [index.numbers for index in indices if index.numbers is not None and len(index.shape) < 2]
        if len(numbers) < len(indices):
            return None
        starts = np.hstack(numbers)
        makers = [trace.steps[number] for number, _ in array.sources if number != INPUT]
        if step.name == "dynamic_slice" and any(
            one.name == "concatenate" and one.place == step.place for one in makers
        ):
            starts %= step.results[0].shape  # `roll` reads from two copies of its array.
        found.update(starts.tolist())
    return found


class _Origin(NamedTuple):
    """A computation. Equal ones have equal numbers, in both traces."""

    number: int
    size: int


def _owner(step: Step) -> CallSite | None:
    """A sum of cotangents has the site of whichever came last."""
    return None if step.name in _OF_DERIVATIVES else step.place.site


def _flow(trace: Steps, excused: dict[CallSite, bool], numbers: dict[Hashable, int]) -> list[frozenset[_Origin]]:
    """For each result, what it is made from. Of an `excused` site, only its inputs and their resizing count."""
    made: dict[Source, frozenset[_Origin]] = {}

    def new(key: Hashable, value: Value) -> frozenset[_Origin]:
        return frozenset([_Origin(numbers.setdefault(key, len(numbers)), math.prod(value.shape))])

    def origins(value: Value, reader: CallSite | None = None) -> frozenset[_Origin]:
        found: set[_Origin] = set()
        for source in value.sources if math.prod(value.shape) else ():
            number, position = source
            if number == INPUT:
                found |= new(source, trace.inputs[position])
                continue
            step = trace.steps[number]
            inputs = made[source]
            is_resized = inputs and all(one.size != math.prod(step.results[position].shape) for one in inputs)
            if is_resized and _owner(step) not in (None, reader) and excused.get(step.place.site):
                inputs = new((step.place.site, inputs), step.results[position])
            found |= inputs
        return frozenset(found)

    for number, step in enumerate(trace.steps):
        operands = tuple(origins(operand, _owner(step)) for operand in step.operands)
        for position, result in enumerate(step.results):
            if step.place.site in excused or _is_idle(step):
                made[number, position] = frozenset().union(*operands)
            else:
                made[number, position] = new((step.label, operands, position), result)
    return list(map(origins, trace.results))
