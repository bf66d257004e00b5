"""Hold a function's trace to its plain traces for some real items, the witnesses."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._core.leaves import Structure, TextLeaf, TextRead
from raggedshard._core.sizes import Condition, all_hold
from raggedshard._trace import blame, state
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.trace import Trace
from raggedshard._trace.walk import equations
from raggedshard._trace.witness import first_difference

_MOST_WITNESSES = 3
_CHEAP = 32  # Witnesses after the first may have this many equations together.
_CUDNN = "dot_product_attention_fwd_wrapper"
_DIFFERS = (
    "the function does something else when it is traced with plain sizes, as when it asks for a size's exact type, "
    "catches an error, computes with NumPy's integers, or changes from run to run"
)


class Run(NamedTuple):
    """A function's trace, and the static parts of what it returned."""

    trace: Trace
    structures: Sequence[Structure]

    def statics(self, texts: Mapping[int, str]) -> list[object]:
        """The numbers, strings and types among those."""
        values = [value for structure in self.structures for value in structure.statics()]
        values += [structure.treedef for structure in self.structures]
        return state.atoms(texts[x.position] if type(x) is TextLeaf else x for x in values)


PlainRun = Callable[[Sequence[int], Mapping[int, str]], Run]  # At these lengths, and with these strings.


def _difference(run: Run, plain_run: PlainRun, lengths: Sequence[int], item: Structure) -> UnmaskableError | None:
    texts = {slot.position: f"text {slot.position}" for slot in item.slots if isinstance(slot, TextLeaf)}
    refusal = UnmaskableError(_DIFFERS)
    try:
        plain = plain_run(lengths, texts)
    except Exception as error:
        names = (eqn.primitive.name for eqn in equations(run.trace.jaxpr))
        if isinstance(error, NotImplementedError) and _CUDNN in names:
            return None  # It refuses an odd length, which padding makes even.
        refusal.frames = blame.lines_of(error)
        return refusal
    if repr(run.statics(texts)) != repr(plain.statics(texts)):
        return refusal
    site = first_difference(run.trace, plain.trace, lengths)
    if site is None:
        return None
    refusal.frames = [(call.file, call.line) for call in site]
    return refusal


def refuse_kept_sizes(structures: Sequence[Structure]) -> None:
    """Raise if a size is among the static parts of a result."""
    statics = (value for structure in structures for value in structure.statics())
    if any(map(state.is_symbol, state.atoms(statics))):
        raise UnmaskableError("a size is kept in a static part of the result")


def among(lengths: np.ndarray, conditions: Sequence[Condition]) -> np.ndarray:
    """The rows that may be witnesses. JAX broadcasts a length of 1 in other steps, so 2 stands for it where it can."""
    served = lengths[all_hold(conditions, lengths)]
    longer = np.maximum(served, 2)
    longer = longer[all_hold(conditions, longer)]
    return longer if len(longer) else served


def check_sizes(run: Run, plain_run: PlainRun, lengths: np.ndarray, item: Structure) -> None:
    """Raise unless plain traces agree with it. The longest row of `lengths` is a witness, and others if cheap."""
    work = sum(1 for _ in itertools.islice(equations(run.trace.jaxpr), _CHEAP + 1))
    count = min(_MOST_WITNESSES, 1 + _CHEAP // max(work, 1))
    _, firsts = np.unique(lengths.prod(axis=1, dtype=float), return_index=True)
    rows = lengths[firsts]
    for rank in np.linspace(len(rows) - 1, 0, min(count, len(rows))).round().astype(int):
        if refusal := _difference(run, plain_run, rows[rank].tolist(), item):
            raise refusal


def check_text(run: Run, plain_run: PlainRun, item: Structure) -> None:
    """Raise if a trace at exact shapes is another when the item's strings are real ones."""
    if _difference(run, plain_run, (), item):
        raise TextRead
