"""A kernel: the user's function, traced for the items of one signature."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import Leaf, Structure
from raggedshard._base.sizes import Shape
from raggedshard._mask.trace import Trace, Tracer
from raggedshard._plan.costs import Cost
from raggedshard._plan.signature import Signature
from raggedshard._run import manual
from raggedshard._run.call import Function
from raggedshard._run.results import split_result

_INT = np.dtype(np.int32)
# A compile takes about a millisecond per operation and bucket, in which a core does this much work.
_WORK_PER_COMPILED_OPERATION = 3e7


class Job(NamedTuple):
    """`divide` turns the function's result into `(terms, each)`: a tuple to add up, and a part kept per item."""

    function: Function
    divide: Callable[[Any], tuple[tuple[Any, ...], Any]]
    manual: bool
    fixed: bool  # Whether the per-item part must have one shape, to be stacked.


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """The trace takes the shared arrays, an item's index, its lengths and its leaves.

    It gives the terms' arrays, then the per-item ones, then, with manual padding, the item's new slot.
    """

    trace: Trace
    terms: Structure
    summed: tuple[Leaf, ...]
    structure: Structure
    results: tuple[Leaf, ...]
    cut: tuple[tuple[Leaf, ...], Shape] | None = None  # The results and their bucket, if any is a `Padded`.

    @functools.cached_property
    def terms_form(self) -> tuple[Structure, list[Any]]:
        return self.terms, [(leaf.dims, leaf.dtype) for leaf in self.summed]

    @functools.cached_property
    def results_form(self) -> tuple[Structure, list[Any]]:
        return self.structure, [(leaf.dims, leaf.dtype) for leaf in self.results]

    @property
    def cost(self) -> Cost:
        work = self.trace.work
        return Cost(work, _WORK_PER_COMPILED_OPERATION * (50 + work.operations))


def trace_kernel(job: Job, tracer: Tracer, signature: Signature, leaves: Sequence[Leaf]) -> Kernel:
    """Trace for items of `signature`, whose leaves the function is to see with the shapes of `leaves`."""
    shared = len(job.function.types)
    seen: dict[str, Any] = {}

    def flat(*args: Any) -> list[Any]:
        index, lengths, *arrays = args[shared:]
        if job.manual:
            arrays = manual.wrap(signature.leaves, arrays, lengths)
        terms, each = job.divide(job.function(args[:shared], signature.structure.build(arrays), index))
        each, shapes = manual.unwrap(each) if job.manual else (each, {})
        seen["terms"], summed = split_result(terms)
        seen["each"], results = split_result(each)
        seen["counts"], seen["cut"] = (
            (len(summed), len(results)),
            [id(result) in shapes for result in results],
        )
        slot = [index, *(length + 1 for result in results for length in shapes.get(id(result), ()))]
        return [*summed, *results, *([jnp.stack(slot)] if job.manual else [])]

    inputs = [*job.function.types, Leaf((), _INT), Leaf((signature.symbols,), _INT), *leaves]
    try:
        trace = tracer.trace(flat, inputs, shared)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise RaggedError(
            f"The function uses a collective over an axis that it does not bind itself ({str(error).split('.')[0]}), "
            'but items do not see each other. To combine them, use reduce= or out="stack". For BatchNorm, call '
            "eqx.nn.inference_mode(model), or use a norm of one item, such as GroupNorm."
        ) from error
    if any(isinstance(const, jax.Ref) for const in trace.consts):
        raise RaggedError(
            "The function uses a shared jax.Ref, but items do not see each other, so a write would be lost. "
            "Pass ref[...] instead, and return the new value."
        )
    summed, results = seen["counts"]
    each = trace.outputs[summed : summed + results]
    cut = manual.cut_leaves(each, seen["cut"]) if any(seen["cut"]) else None
    return Kernel(trace, seen["terms"], trace.outputs[:summed], seen["each"], each, cut)
