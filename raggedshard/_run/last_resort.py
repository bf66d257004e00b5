"""The last resort: a jitted call per item, dealt over the devices, for what the device program cannot hold."""

import collections
import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from raggedshard._batch.assemble import unequal_results
from raggedshard._batch.host import is_traced
from raggedshard._batch.items import Items
from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure, is_key
from raggedshard._core.mesh import DataMesh
from raggedshard._jax import compat
from raggedshard._jax.types import Array, Device
from raggedshard._plan.costs import ask_cost
from raggedshard._plan.layout import Cell
from raggedshard._plan.report import PartialPlan, Plan
from raggedshard._plan.signature import Signature
from raggedshard._run import manual
from raggedshard._run.program.cuts import Cut
from raggedshard._run.program.totals import Terms, combine
from raggedshard._run.task import Task, terms_and_part
from raggedshard._sharded.faults import mended
from raggedshard._trace import blame
from raggedshard._trace.faults import without_faults
from raggedshard._trace.results import split_result
from raggedshard._trace.trace import tracing_item
from raggedshard._trace.work import counted_cost

ORDERED = "it has ordered effects, and the program runs items side by side and by size"


class UnfitProgramError(Exception):
    """The device program cannot hold the function, and nothing has run. The message says why."""


def cause_of(error: Exception) -> str | None:
    """In words, why a program failed to trace, lower or compile; `None` if a loop is no remedy."""
    while isinstance(error, blame.UnmaskableError) and isinstance(error.__context__, Exception):
        error = error.__context__  # What a masking rule met.
    text = str(error).lower()
    if (
        isinstance(error, (RaggedError, Warning, MemoryError, OSError))
        or "resource_exhausted" in text
        or "out of memory" in text
    ):
        return None
    frames = [] if text else traceback.extract_tb(error.__traceback__)[-1:]  # A bare assertion says nothing else.
    place = "".join(f"at {frame.filename}:{frame.lineno}" for frame in frames)
    return f"it fails to compile there ({blame.summary(error)}{place})"


def refusal(cause: str, way_out: str) -> RaggedError:
    return RaggedError(f"The function cannot run in the device program: {cause}. {way_out}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Part:
    """An item's terms or its result, in a form that can leave `jit` whatever its leaves are."""

    arrays: Sequence[Array]
    structure: Structure = dataclasses.field(metadata={"static": True})


_Operands: TypeAlias = tuple[list[Array], Array | np.int32, list[Array]]
_Outputs: TypeAlias = tuple[_Part, _Part, list[jax.Array]]  # The last has a true length for each cut.


class _Exact:
    """The function at one exact shape. It takes the shared arrays, an item's index and the item's leaves."""

    def __init__(self, task: Task, signature: Signature, example: _Operands, dealt: bool) -> None:
        self.shares = False
        self.cuts: tuple[Cut, ...] = ()

        def one_item(shared: list[Array], index: Array, arrays: list[Array]) -> _Outputs:
            with tracing_item():
                leaves = manual.wrap(signature.leaves, arrays, ()) if task.manual else arrays
                result = task.function(shared, signature.structure.build(leaves), index)
            terms, each, once = terms_and_part(task, result, index)
            self.shares = bool(once)
            terms, summed = split_result(terms)
            each, results, self.cuts, lengths = manual.unwrap(each)
            return _Part(summed, terms), _Part(results, each), lengths

        self.signature = signature
        # Unless it is dealt, it may be part of a program that spans several devices.
        self.jitted = jax.jit(without_faults(one_item if dealt else mended(one_item)))
        traced = self.jitted.trace(*example)
        self.work = counted_cost(compat.open_jaxpr(traced.jaxpr)[0])
        self.ordered = compat.ordered_effects(traced.jaxpr)
        self.forms = [(part.structure, [(x.shape, x.dtype) for x in part.arrays]) for part in traced.out_info[:2]]
        self.homes: set[int] = set()  # The devices for which it is compiled.


class _Schedule(NamedTuple):
    """The arrays have an entry per item."""

    items: Items
    shapes: list[_Exact]
    shape: np.ndarray
    device: np.ndarray
    cost: np.ndarray
    dealt: bool  # Otherwise arguments are passed as they are, and `jit` finds the devices.

    @property
    def shares(self) -> bool:
        """Whether some result is to be the same for all items, which the loop itself takes on trust."""
        return any(shape.shares for shape in self.shapes)

    def members(self) -> list[tuple[int, _Exact, int]]:
        """The first item of each shape on each device, with those two."""
        _, firsts = np.unique(np.stack([self.shape, self.device]), axis=1, return_index=True)
        return [(first, self.shapes[self.shape[first]], int(self.device[first])) for first in sorted(firsts.tolist())]


class Loop:
    """One task's jitted loop on one mesh, with all that it has traced and compiled."""

    def __init__(self, task: Task, data_mesh: DataMesh, cause: str) -> None:
        self._task = task
        self._data_mesh = data_mesh
        self._cause = cause
        axes = [data_mesh.mesh.axis_names.index(axis) for axis in data_mesh.axes]
        by_row = np.moveaxis(data_mesh.mesh.devices, axes, range(len(axes))).reshape(data_mesh.devices, -1)
        self._devices: list[Device] = by_row[:, 0].tolist()
        self._shapes: Cache[_Exact] = Cache(4096)
        self._hides_text = self._deals = True
        self._warned = False

    def plan(self, read: Callable[[bool], Items], shared: Sequence[Array]) -> Plan:
        schedule = self._settle(read, shared, compiles=False)
        work = np.zeros((self._data_mesh.devices, len(schedule.shapes)))
        np.add.at(work, (schedule.device, schedule.shape), schedule.cost)
        cells = tuple(Cell(shape.signature, (), 1) for shape in schedule.shapes)
        part = PartialPlan(np.arange(len(schedule.shape)), schedule.device, schedule.shape, schedule.cost, cells, work)
        return Plan([part], self._data_mesh.devices, [f"The function runs as a jitted loop: {self._cause}."])

    def prepare(self, read: Callable[[bool], Items], shared: Sequence[Array]) -> _Schedule:
        """Trace and compile, and run nothing. An error here is the function's own."""
        return self._settle(read, shared, compiles=not (compat.tracing() or jax.config.values["jax_disable_jit"]))

    def report(self, policy: str) -> None:
        if policy == "error":
            raise refusal(self._cause, 'With fallback="warn" it runs as a jitted loop.')
        if policy == "warn" and not self._warned:
            errors.warn(
                f"The function cannot run in the device program: {self._cause}. It runs as a jitted loop, with right "
                "results but a compile per shape and a launch per item."
            )
            self._warned = True

    def run(self, schedule: _Schedule, shared: Sequence[Array]) -> tuple[Terms | None, list[object]]:
        """The finished terms, if there are any, and each item's result: on the host, unless it is traced."""
        items = schedule.items
        results: list[object] = []
        totals: list[Array] = []
        pending: collections.deque[_Outputs] = collections.deque()
        operands = self._operands(schedule, shared)

        def collect() -> None:
            index = len(results)
            shape = schedule.shapes[schedule.shape[index]]
            with _blaming(items, index, shape.signature, "running"):
                terms, each, lengths = jax.tree.map(_fetch, pending.popleft())
            with np.errstate(all="ignore"):
                totals[:] = [a + b for a, b in zip(totals, terms.arrays)] if totals else terms.arrays
            results.append(each.structure.build(_cut(each.arrays, shape.cuts, lengths), items.texts.get(index)))

        ahead = 2 * len(np.unique(schedule.device)) - 2
        with _scope(schedule.dealt):
            for index, number in enumerate(schedule.shape.tolist()):
                with _blaming(items, index, schedule.shapes[number].signature, "running"):
                    pending.append(schedule.shapes[number].jitted(*operands(index)))
                if len(pending) > ahead:
                    collect()
            while pending:
                collect()
        return self._finish(schedule.shapes[0].forms[0][0], totals, len(results)) if results else None, results

    def _finish(self, structure: Structure, totals: list[Array], count: int) -> Terms | None:
        if not structure.treedef.children():
            return None
        sums = [(totals, np.asarray(count, np.int32))]
        return combine(
            structure, sums if compat.tracing() else jax.device_put(sums, self._data_mesh.replicated)
        ).value()

    def _settle(self, read: Callable[[bool], Items], shared: Sequence[Array], *, compiles: bool) -> _Schedule:
        """Come closer to the plain loop until it works: the function may read strings, or use devices of its own."""
        hides_text = self._hides_text
        dealt = self._deals and not compat.tracing()
        while True:
            items = read(hides_text)
            try:
                with _scope(dealt):
                    schedule = self._schedule(items, shared, dealt)
                    if compiles:
                        self._compile(schedule, shared)
            except Exception as error:
                if hides_text and items.texts:
                    hides_text = False
                elif dealt and cause_of(error):
                    dealt = False
                else:
                    raise
            else:
                self._hides_text = hides_text
                if not compat.tracing():
                    self._deals = dealt
                return schedule

    def _schedule(self, items: Items, shared: Sequence[Array], dealt: bool) -> _Schedule:
        task = self._task
        count = items.arrays.size
        groups = sorted((alike for group in items.groups for alike in group.by_columns()), key=lambda g: g.index[0])
        shapes: list[_Exact] = []
        shape = np.zeros(count, np.int64)
        cost = np.zeros(count)
        for number, group in enumerate(groups):
            signature = Signature.of(group.kind, group.dims[0].tolist())
            first = int(group.index[0])
            example = list(shared), np.int32(first), _leaves(items, first, signature)
            if dealt:
                example = jax.tree.map(_type_of, example)
            with _blaming(items, first, signature, "tracing"):
                make = functools.partial(_Exact, task, signature, example, dealt)
                shapes.append(self._shapes.get((signature, dealt), make))
            asked = task.options.cost and ask_cost(task.options.cost, signature.shapes(signature.dims), f"item {first}")
            shape[group.index] = number
            cost[group.index] = shapes[-1].work if task.options.cost is None else asked
            is_cut = shapes[0].cuts or shapes[-1].cuts  # Such results are compared once they have been computed.
            options = ["reduce", 'out="stack"'] if task.fixed and not is_cut else ["reduce"]
            for option, ours, theirs in zip(options, shapes[0].forms, shapes[-1].forms):
                if ours != theirs:
                    raise unequal_results(option, (0, *ours), (first, *theirs))
        device = np.zeros(count, np.int64)
        if dealt and not any(one.ordered for one in shapes):
            _deal(
                [group.index for group in groups], [one.homes for one in shapes], cost, device, self._data_mesh.devices
            )
        return _Schedule(items, shapes, shape, device, cost, dealt)

    def _compile(self, schedule: _Schedule, shared: Sequence[Array]) -> None:
        operands = self._operands(schedule, shared)
        for first, shape, device in schedule.members():
            if device not in shape.homes:
                with _blaming(schedule.items, first, shape.signature, "compiling"):
                    shape.jitted.lower(*operands(first)).compile()
                shape.homes.add(device)

    def _operands(self, schedule: _Schedule, shared: Sequence[Array]) -> Callable[[int], _Operands]:
        """From an item's index to the arguments of its call."""
        copies = functools.cache(lambda device: jax.device_put(list(shared), device))

        def operands(index: int) -> _Operands:
            own = np.int32(index), _leaves(schedule.items, index, schedule.shapes[schedule.shape[index]].signature)
            device = self._devices[schedule.device[index]]
            return (copies(device), *jax.device_put(own, device)) if schedule.dealt else (list(shared), *own)

        return operands


def _deal(members: list[np.ndarray], homes: list[set[int]], cost: np.ndarray, device: np.ndarray, devices: int) -> None:
    """Fill in `device`. A shape gets one per fair share of the work, and a new one only to save that much."""
    loads = np.zeros(devices)
    fair = cost.sum() / devices
    for index, known in sorted(zip(members, homes), key=lambda pair: -cost[pair[0]].sum()):
        wanted = max(1, min(len(index), round(cost[index].sum() / fair) if fair else 1))
        chosen = np.array(sorted(range(devices), key=lambda d: loads[d] + fair * (d not in known))[:wanted])
        device[index] = chosen[np.arange(len(index)) % len(chosen)]
        np.add.at(loads, device[index], cost[index])


def _scope(dealt: bool) -> contextlib.AbstractContextManager[object]:
    """A call on one device cannot have a mesh in scope."""
    return jax.set_mesh(None) if dealt and compat.current_mesh() else contextlib.nullcontext()


@contextlib.contextmanager
def _blaming(items: Items, index: int, signature: Signature, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = items.name(index)
        shape = signature.shapes(signature.dims)
        error.add_note(f"raggedshard: raised while {doing} {name[0].lower()}{name[1:]}, of shape {shape}.")
        raise


def _leaves(items: Items, index: int, signature: Signature) -> list[Array]:
    pairs = zip(items.arrays.of(index), signature.leaves)
    return [
        value if leaf.weak or isinstance(value, jax.Array) else np.asarray(value, leaf.dtype) for value, leaf in pairs
    ]


def _type_of(value: Array) -> jax.ShapeDtypeStruct:
    """Without the mesh that it may be on."""
    aval = jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _fetch(value: Array) -> Array:
    """Results leave the device that ran them, so that they can meet each other."""
    if isinstance(value, compat.Tracer):
        return value
    with compat.eagerly():
        if is_key(value.dtype):
            return compat.wrap_keys(np.asarray(jax.random.key_data(value)), value.dtype)
        return np.asarray(value)


def _cut(arrays: Sequence[Array], cuts: Sequence[Cut], lengths: Sequence[Array]) -> list[Array]:
    if cuts and is_traced(lengths):
        raise RaggedError("A traced rs.Padded cannot be cut to its shape in a jitted loop. Return its data and mask.")
    arrays = list(arrays)
    for (leaf, axis, _), length in zip(cuts, lengths):
        arrays[leaf] = arrays[leaf][(*[slice(None)] * axis, slice(int(length)))]
    return arrays
