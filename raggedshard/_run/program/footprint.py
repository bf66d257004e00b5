"""About how much memory a program takes on one device, from shapes alone. It is for the printed plan."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import Var
from jax.sharding import NamedSharding, PartitionSpec

from raggedshard._core import sizes
from raggedshard._core.leaves import Leaf
from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Array, Length
from raggedshard._lower.across.phases import Phase
from raggedshard._lower.emitters.cpu.trace import LoopedTrace
from raggedshard._lower.packed.nodes import row_bytes
from raggedshard._lower.packed.repeats import derived
from raggedshard._plan.layout import Layout, Placement
from raggedshard._run.program.bounds import slab_bounds
from raggedshard._run.program.exchange import with_count
from raggedshard._run.program.executable import Executable
from raggedshard._run.program.program import Step, setting_of
from raggedshard._run.program.runs import Run, Setting
from raggedshard._sharded import layouts
from raggedshard._sharded.keeping import by_shape, data_axes
from raggedshard._sharded.shard import as_stored
from raggedshard._sharded.split import Split
from raggedshard._trace.dims import to_size
from raggedshard._trace.trace import leaf_of
from raggedshard._trace.walk import Body, inner_jaxprs, shape_of, variables

_NEVER_WRITTEN = {"broadcast_in_dim", "iota"}  # The compiler computes them inside their readers.
_BLOCK_COPIES = 3  # How many arrays like its widest a block holds at once.

_Steps: TypeAlias = Sequence[Step | None]  # By cell.
_Sizer: TypeAlias = Callable[[Var], int]


class _Footprint(NamedTuple):
    """In bytes."""

    weights: float
    gradients: float
    activations: float


def memory_notes(launches: Sequence[tuple[Executable, Placement]], shared: Sequence[Array]) -> list[str]:
    """What the largest launch holds, and how weights are gathered. The `shared` arrays are as the caller gave them."""
    firsts = {id(executable): (executable, placement) for executable, placement in reversed(launches)}
    estimates = [estimate for launch in firsts.values() for estimate in _estimates(*launch, shared)]
    if not estimates:
        return []
    footprint, gathering = max(estimates, key=lambda estimate: sum(estimate[0]))
    weights, gradients, activations = map(_amount, footprint, _Footprint._fields)
    memory = f"A device holds {weights}, {gradients} and {activations}, by estimate."
    return [memory, f"Sharded weights are gathered {gathering}."] if gathering else [memory]


def _estimates(
    executable: Executable, placement: Placement, shared: Sequence[Array]
) -> Iterator[tuple[_Footprint, str]]:
    """For each program of a launch, with how it gathers any sharded weights."""
    data_mesh = executable.data_mesh
    declared = _declared_splits(shared, data_mesh) | dict(executable.splits)
    splits = _placed_splits(shared, data_mesh) | declared
    slabs = _slab_bytes(executable, placement)
    for layout, steps in _phases(executable):
        setting = setting_of(layout, data_mesh.backend, steps, executable.merges)
        if all(_holders(split, data_mesh) == 1 for split in splits.values()):
            gathering = ""
        elif not declared:
            gathering = "once, as they do not come from rs.shard"
        elif not executable.splits:
            gathering = "once, as the model is small"
        else:
            gathering = "stage by stage" if setting.by_stage else f"once, as {setting.why_once}"
        footprint = _footprint(executable, setting, steps, splits)
        yield footprint._replace(activations=footprint.activations + slabs), gathering


def _amount(nbytes: float, noun: str) -> str:
    if not nbytes:
        return f"no {noun}"
    rounded = float(f"{nbytes:.3g}")
    power = min(4, int(math.log10(rounded)) // 3)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]} of {noun}"


def _declared_splits(arrays: Sequence[Array], data_mesh: DataMesh) -> dict[int, Split]:
    """By position, those of `ShardedArray`s, and of what stands for them under `rs.jit`."""
    found = dict(enumerate(map(layouts.recorded, arrays))) | dict(as_stored(arrays).splits)
    return {position: split for position, split in found.items() if split and split.mesh == data_mesh.mesh}


def _placed_splits(arrays: Sequence[Array], data_mesh: DataMesh) -> dict[int, Split]:
    """By position, those that the arrays' own shardings tell of."""
    found = {}
    for position, array in enumerate(as_stored(arrays).leaves):
        sharding = None if isinstance(array, compat.Tracer) else getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh == data_mesh.mesh:
            spec = PartitionSpec(*sharding.spec, *[None] * (array.ndim - len(sharding.spec)))
            found[position] = Split(array.shape, data_mesh.mesh, spec)
    return found


def _holders(split: Split, data_mesh: DataMesh) -> int:
    """How many blocks a gather joins. An array stays split along a model axis."""
    return math.prod(data_mesh.mesh.shape[name] for names in data_axes(split, data_mesh) for name in names)


def _phases(executable: Executable) -> Iterator[tuple[Layout, _Steps]]:
    """Each program that a launch runs in turn. Without collectives across items there is one."""
    by_cell = [(trace.code.phases if trace.phased else [trace]) if trace else [] for trace in executable.traces]
    for phases in itertools.zip_longest(*by_cell):
        is_counted = any(isinstance(phase, Phase) and phase.counted for phase in phases)
        layout = with_count(executable.layout) if is_counted else executable.layout
        steps: list[Step | None] = [None] * len(by_cell)
        for position, (cell, phase) in enumerate(zip(layout.cells, phases)):
            if phase is None:
                continue
            tile = phase.code.tile(cell.tile, cell.bucket, executable.data_mesh.backend)
            shared = phase.reads if isinstance(phase, Phase) else tuple(range(executable.shared))
            steps[position] = Step(phase.code, None, shared, (), (), (), tile, None if is_counted else phase.staged)
        yield layout, steps


def _held(arrays: Iterable[tuple[Leaf, Split | None]], by_stage: Collection[Split], data_mesh: DataMesh) -> int:
    """What a device has of these arrays for the length of the program."""
    held = 0
    for leaf, split in arrays:
        if split is None:
            held += _bytes(leaf)
            continue
        block = math.prod(split.block) * leaf.dtype.itemsize
        holders = _holders(split, data_mesh)
        held += block
        if holders > 1 and split not in by_stage:
            held += holders * block
        elif split.padded != split.shape:  # It is cut, and padded again.
            held += block
    return held


def _footprint(executable: Executable, setting: Setting, steps: _Steps, splits: dict[int, Split]) -> _Footprint:
    """A total counts as a gradient if it has the shape of a shared array."""
    trace = next(filter(None, executable.traces))
    shared = [leaf_of(var.aval) for var in trace.code.trace.jaxpr.invars[: executable.shared]]
    consts = {id(const): const for code in executable.codes for const in code.trace.consts}
    leaves = [*shared, *(leaf_of(jax.typeof(const)) for const in consts.values())]
    shapes = {leaf.dims for leaf in leaves}
    totals = [leaf for leaf in trace.summed if leaf.dims in shapes]
    by_stage = {split for _, split in executable.splits if setting.by_stage}
    weights = _held(((leaf, splits.get(i)) for i, leaf in enumerate(leaves)), by_stage, executable.data_mesh)
    gradients = _held(zip(totals, by_shape(splits.values(), totals)), by_stage, executable.data_mesh)
    other_totals = sum(_bytes(leaf) for leaf in trace.summed if leaf.dims not in shapes)

    def while_running(run: Run, step: Step) -> _Footprint:
        if run.staged is None:
            return _Footprint(0, step.tile * sum(map(_bytes, totals)), _tile_bytes(setting, run, step))
        gathered = setting.gathered_bytes(run.staged) if by_stage else 0
        of_gradients = gathered / 2 if totals else 0
        activations = setting.pack_bytes(run) + _workspace(setting, run)
        return _Footprint(gathered - of_gradients, of_gradients, activations)

    running = max((while_running(run, step) for run in setting.runs if (step := steps[run.cells.start])), key=sum)
    return _Footprint(weights + running.weights, gradients + running.gradients, other_totals + running.activations)


def _bytes(leaf: Leaf) -> int:
    return math.prod(leaf.padded(())) * leaf.dtype.itemsize


def _slab_bytes(executable: Executable, placement: Placement) -> int:
    """Of the items, their results, and what they keep from one collective to the next."""
    layout = executable.layout
    saved = [tuple(trace.code.saved) if trace and trace.phased else () for trace in executable.traces]
    results = (slab for slabs in executable.result_lengths(placement) for slab in slabs)
    slabs = [*layout.slabs, *results, *slab_bounds(with_count(layout), saved).items()]
    return sum(length * np.dtype(name).itemsize for name, length in slabs)


def _tile_bytes(setting: Setting, run: Run, step: Step) -> float:
    """What a step of a padded cell holds at once."""
    bucket = setting.layout.cells[run.cells.start].bucket
    jaxpr = step.code.jaxpr
    size = _sizer(bucket)
    results = set(variables(jaxpr.outvars))
    own = jaxpr.invars[len(step.shared) :]
    peak = _peak(jaxpr, own, lambda var: 0 if var in results else size(var))
    return step.tile * (peak + sum(map(size, own)))


def _workspace(setting: Setting, run: Run) -> float:
    """What one of a CPU's stages holds beside the pack. A straight line's pack includes that."""
    if not isinstance(run.staged, LoopedTrace):
        return 0
    geometry = setting.loop_geometry(run)
    found = [0]
    for stage in run.staged.stages:
        if stage.kind == "item":
            part = stage.of_one_item
            own = part.invars[len(stage.shared) :]
            found += [
                span.tile_at(run.staged.paces[stage]) * _peak(part, own, _sizer(span.bucket)) for span in geometry.spans
            ]
        elif stage.domain is not None:
            made = (var for node in stage.nodes if node.role in ("row", "leaf") for var in node.outvars)
            found.append(_BLOCK_COPIES * geometry.block[stage.domain] * max(map(row_bytes, made), default=0))
    return max(found)


def _sizer(bucket: Shape) -> _Sizer:
    @functools.cache
    def elements(shape: tuple[Length, ...]) -> int:
        return math.prod(max(0, int(sizes.evaluate(to_size(dim), bucket))) for dim in shape)

    def size(var: Var) -> int:
        dtype = getattr(var.aval, "dtype", None)
        return 0 if dtype is None else elements(shape_of(var)) * dtype.itemsize

    return size


def _peak(body: Body, own: Iterable[Var], size: _Sizer) -> int:
    """The most that the values which follow from an item's `own` inputs take at once, in the order of the trace."""
    varying = derived(body.eqns, own)
    last_reader = {var: number for number, eqn in enumerate(body.eqns) for var in variables(eqn.invars)}
    last_reader |= dict.fromkeys(variables(body.outvars), len(body.eqns))
    freed: dict[int, int] = collections.Counter()
    held = peak = 0
    for number, eqn in enumerate(body.eqns):
        if eqn.primitive.name not in _NEVER_WRITTEN and not varying.isdisjoint(eqn.outvars):
            before = held
            for var in eqn.outvars:
                held += size(var)
                freed[last_reader.get(var, number)] += size(var)
            peak = max(peak, held)
            for inner in inner_jaxprs(eqn.params):
                jaxpr, _ = compat.open_jaxpr(inner)
                pairs = zip(reversed(jaxpr.invars), reversed(eqn.invars))
                inputs = [var for var, arg in pairs if isinstance(arg, Var) and arg in varying]
                peak = max(peak, (held if eqn.primitive.name == "scan" else before) + _peak(jaxpr, inputs, size))
        held -= freed[number]
    return peak
