"""Find a function's inner mappings, by tracing it for one item."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import jax

from raggedshard._batch.batch import Batch, frame_of
from raggedshard._batch.folding import Level, Listed, Path, Stacked, is_folded
from raggedshard._batch.items import read_items
from raggedshard._core import sizes
from raggedshard._core.leaves import Leaf, Structure, is_array_or_struct, split
from raggedshard._lower.across.axis import binding
from raggedshard._lower.packed.flatten import needed_for
from raggedshard._map.nested.lists import NeedsList
from raggedshard._map.nested.phases import InnerMapping, Opened, Outer
from raggedshard._map.nested.visit import Sample
from raggedshard._plan.signature import Signature
from raggedshard._run.function import Shared
from raggedshard._trace.trace import tracing_item


class Survey(NamedTuple):
    samples: tuple[Sample, ...]
    mappings: tuple[InnerMapping, ...]
    uses_lists: bool
    maps_lists: bool  # And does not only stack them.


def survey(call: Shared, positions: tuple[int, ...], level: Level, axis_name: Hashable) -> Survey:
    """Raises `NeedsList` if the function has another use for a list. The shared arrays are traced, as in a call."""
    found: list[Survey] = []
    structure, arrays = split(call, "The call", is_array_or_struct)
    jax.eval_shape(lambda *shared: found.append(_survey(structure.build(shared), positions, level, axis_name)), *arrays)
    return found[0]


def _survey(call: Shared, positions: tuple[int, ...], level: Level, axis_name: Hashable) -> Survey:
    sample = _sample(level)
    outer = Outer(call, positions, sample.levels)
    types = [jax.ShapeDtypeStruct(leaf.dims, leaf.dtype, weak_type=leaf.weak) for leaf in sample.leaves]

    def traced(real: Callable[[Path], bool] | None = None) -> Opened:
        with tracing_item():
            return Opened.of(
                outer, sample.structure.build, types, real=real, axes=binding(axis_name, _count(level.items))
            )

    opened = traced()
    closes = {mark: bool(opened.closure(mark, eqn)) for mark, eqn in opened.marks()}
    ignored = [path for path in paths_in(sample.structure) if path not in opened.visit.used]
    if ignored and _outline(traced(ignored.__contains__)) != _outline(opened):
        raise NeedsList(ignored[0])
    mappings = (InnerMapping(mark.address, mark.results, closes.get(mark, False)) for mark in opened.visit.marked)
    return Survey(sample.levels, tuple(mappings), bool(opened.visit.used), opened.visit.maps)


def _count(items: Sequence[object] | Batch) -> int:
    return items.capacity if isinstance(items, Batch) else len(items)


def _outline(opened: Opened) -> list[str]:
    """Enough to show that the function tests a list for its exact type, and then reads its elements."""
    return [eqn.primitive.name for eqn in needed_for(opened.jaxpr.outvars, opened.jaxpr.eqns)]


def paths_in(structure: Structure) -> tuple[Path, ...]:
    tree = structure.treedef.unflatten(range(structure.treedef.num_leaves))
    return tuple(node.path for node in jax.tree.leaves(tree, is_folded) if isinstance(node, (Stacked, Listed)))


def _sample(level: Level) -> Sample:
    """Of the items with the fewest empty axes, a small one."""

    def order(candidate: tuple[Structure, tuple[Leaf, ...]]) -> tuple[int, int]:
        shapes = [leaf.padded(()) for leaf in candidate[1]]
        return sum(shape.count(0) for shape in shapes), sum(map(math.prod, shapes))

    return Sample(*min(_candidates(level.items), key=order), tuple(map(_sample, level.levels)))


def _candidates(items: object) -> Iterator[tuple[Structure, tuple[Leaf, ...]]]:
    if not isinstance(items, Batch):
        for group in read_items(cast(Sequence[object], items), fetch=False).groups:
            signature = Signature.of(group.kind, group.dims[group.dims.sum(axis=1).argmin()].tolist())
            yield signature.structure, signature.leaves
        return
    frame = frame_of(items)
    if frame.sample is None:
        raise NeedsList
    for _, cell, run in frame.sample.runs:
        signature = frame.layout.cells[cell].signature
        lengths = frame.sample.lengths[run.start]
        dims = [int(sizes.evaluate(dim, lengths)) for dim in signature.dims]
        yield signature.structure, signature.with_dims(dims, 0).leaves
