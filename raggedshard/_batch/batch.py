"""`Batch`: packed items, as a pytree whose sizes and counts are data."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from raggedshard._batch.coverage import ForeseenPlacement, coverages
from raggedshard._batch.folding import Lineage
from raggedshard._batch.host import from_devices
from raggedshard._batch.items import Residence
from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure
from raggedshard._core.mesh import DataMesh, entered
from raggedshard._hosts import processes
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, Placement, split_table
from raggedshard._plan.planner import CallPlan
from raggedshard._plan.report import Plan, rebuild_plan


@dataclasses.dataclass(frozen=True)
class Tree:
    """How the items make up a packed tree. Its table is static, so it also unpacks under `jit`."""

    structure: Structure
    table: bytes


@dataclasses.dataclass(eq=False)
class Foldable:
    """Of a batch that was packed with real lists, since no function had mapped over them yet."""

    lineage: Lineage
    table: Array  # A batch with another one is no longer this batch.
    fold: Callable[["Batch"], "Batch | None"]
    is_traced: bool = False  # Whether a trace has folded it. It then stays as it is, and equals no other.


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """The static part of a `Batch`."""

    layout: Layout
    data_mesh: DataMesh
    tree: Tree | None = None
    # Sizes that once had this layout. A trace uses them to pick its way through Python branches, and
    # checks that choice at run time. They take no part in equality, so they never cause a compile.
    sample: Placement | None = dataclasses.field(default=None, repr=False)
    foreseen: ForeseenPlacement | None = dataclasses.field(default=None, repr=False)  # Likewise, from a `Loader`.
    unserved: frozenset[int] = frozenset()  # The coverages that the sample violates. Another set is another trace.
    rows: int | None = None  # Of a stack under `jit`: the capacity that the user gave, or a count that cannot change.
    counted: bool = False  # Whether `rs.jit` has set them to this batch's count, for one call.
    lineage: Lineage | None = None  # If the items' lists are folded.
    foldable: Foldable | None = dataclasses.field(default=None, repr=False)

    @property
    def _fixed(self) -> Hashable:
        return self.layout, self.data_mesh, self.tree, self.rows, self.counted, self.lineage

    def __eq__(self, other: object) -> bool:
        """A batch stays equal to its copies, and to the others of its data set, when a later trace adds a coverage."""
        if not isinstance(other, Frame):
            return False
        if self._fixed != other._fixed:
            return False
        if any(frame.foldable and frame.foldable.is_traced for frame in (self, other)):
            return self.foldable is other.foldable
        if self.lineage and self.lineage.is_looped_over:  # That trace holds for one batch's sizes.
            return self.sample is other.sample
        if self.unserved == other.unserved or self.sample is other.sample:
            return True
        foreseen = self.foreseen
        return foreseen is not None and foreseen is other.foreseen and foreseen.violates(self.unserved ^ other.unserved)

    def __hash__(self) -> int:
        return hash(self._fixed)


class UnsuitableBatchError(RaggedError):
    """A traced `Batch` would have to be planned again."""

    frame: Frame
    reason: str


class UncountedBatchError(UnsuitableBatchError):
    """A traced `Batch` would have to have a static count."""


class Host(NamedTuple):
    """What is known on the host alone. It does not survive a pytree operation."""

    placement: Placement | None = None
    plan: CallPlan | None = None
    texts: dict[int, list[str]] | None = None
    from_numpy: bool = False
    indices: Sequence[int] | None = None
    resident: Residence = None


@jax.tree_util.register_pytree_with_keys_class
class Batch:
    """Mixed-size items in one contiguous slab per dtype and device. `rs.pack` makes one.

    It enters `jit` as a pytree, and other sizes or another count do not recompile.

    >>> batch = rs.pack([np.ones(2, "float32"), np.ones(5, "float32")])
    >>> len(batch), list(batch.slabs), int(batch.masks["float32"].sum())
    (2, ['float32'], 7)
    >>> float(jax.jit(lambda batch: rs.map(jnp.sum, reduce="mean")(batch))(batch))
    3.5

    Attributes:
        slabs: Maps each dtype's name to a `(devices, length)` array, sharded on its first axis.
    """

    __module__ = "raggedshard"

    def __init__(
        self,
        slabs: dict[str, Array],
        table: Array,
        frame: Frame,
        host: Host | None = None,
        levels: tuple["Batch", ...] = (),
    ) -> None:
        self.slabs = slabs
        self._table = table
        self._frame = frame
        self._host = host or Host()
        self._levels = levels  # The elements of the items' lists, where those differ in shape.
        self._version = -1  # Of the coverages, when the frame was last held against them.

    def _judged(self) -> Frame:
        """The frame, with the coverages that these items violate, if their sizes are known on the host."""
        frame = self._frame
        placement = self._host.placement
        version = coverages.version
        if self._version != version and placement is not None and frame.tree is None:
            unserved = coverages.violated(frame.layout, frame.data_mesh, placement, frame.foreseen)
            if unserved != frame.unserved or placement is not frame.sample:
                frame = self._frame = dataclasses.replace(frame, sample=placement, unserved=unserved)
            self._version = version
        return frame

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[Hashable, object]], Frame]:
        fold_if_wanted(self)
        key = jax.tree_util.GetAttrKey
        levels = [(key("_levels"), self._levels)] if self._levels else []
        return ((key("slabs"), self.slabs), (key("_table"), self._table), *levels), self._judged()

    @classmethod
    def tree_unflatten(cls, frame: Frame, children: Sequence[Any]) -> "Batch":
        slabs, table, *levels = children
        return cls(slabs, table, frame, None, *levels)

    @property
    def capacity(self) -> int:
        """The most items that a batch like this one holds. It is static, and under `jit` a stack has as many rows."""
        rows = self._frame.rows
        return self._frame.layout.capacity if rows is None else rows

    @property
    def count(self) -> Any:
        """The number of items, over all processes: an `int`, or a traced scalar under `jit`."""
        placement = placement_of(self)
        if placement is not None:
            return len(placement.index)
        return count_items(self._frame.layout, self._frame.data_mesh, self._table)

    @property
    def valid(self) -> Any:
        """Which rows are items, of a result with `out="stack"` under `jit`."""
        count = self.count
        if not isinstance(count, int):
            return jnp.arange(self.capacity) < count
        return np.arange(self._frame.rows or count) < count

    @property
    def masks(self) -> dict[str, jax.Array]:
        """Like `slabs`, with `True` on real elements. Computed on demand."""
        with entered(self._frame.data_mesh.mesh):
            return _masks(self._frame.layout, self._frame.data_mesh, self._table)

    @property
    def plan(self) -> Plan:
        """Where each item lies. After a `jit` it is rebuilt from the table, with elements as the cost."""
        if self._host.plan is not None:
            return self._host.plan.report
        return rebuild_plan(self._frame.layout, known_placement(self, "its plan"))

    @property
    def indices(self) -> np.ndarray:
        """The position of each of this process's items in the `Loader`'s source, or in the packed list."""
        if self._host.indices is None:
            raise RaggedError(
                "This Batch has been through jit or another pytree operation, and its indices stayed behind on the "
                "host. Take them from the original batch."
            )
        return np.array(self._host.indices, np.int64)

    def __len__(self) -> int:
        """The number of this process's items."""
        return len(own_placement(self, "len()").index)

    def __repr__(self) -> str:
        layout = self._frame.layout
        slabs = ", ".join(f"{name}[{layout.devices}, {length}]" for name, length in layout.slabs)
        items = "" if self._host.placement is None else f"{len(self)} items, "
        return f"<Batch: {items}capacity {self.capacity}, slabs {slabs}>"


def frame_of(batch: Batch) -> Frame:
    return batch._frame


def table_of(batch: Batch) -> Array:
    return batch._table


def host_of(batch: Batch) -> Host:
    return batch._host


def levels_of(batch: Batch) -> tuple[Batch, ...]:
    return batch._levels


def fold_if_wanted(batch: Batch) -> None:
    """In place, so that batches which were packed before a function's first trace share a program with later ones."""
    foldable = batch._frame.foldable
    table = batch._table
    if foldable is None or not isinstance(table, (jax.Array, np.ndarray)):
        return
    if table is not foldable.table:
        if not isinstance(table, compat.Tracer) or table.shape != foldable.table.shape:
            batch._frame = dataclasses.replace(batch._frame, foldable=None)
    elif foldable.lineage.is_wanted and not foldable.is_traced and batch._host.indices is not None:
        with compat.eagerly():
            folded = foldable.fold(batch)
        vars(batch).update(vars(folded) if folded else {"_frame": dataclasses.replace(batch._frame, foldable=None)})


def note_origin(batch: Batch, in_source: np.ndarray, own: Sequence[int], foreseen: ForeseenPlacement | None) -> None:
    """For a new batch from a `Loader`: the positions in the source of all its items, and of this process's `own`."""
    placement = dataclasses.replace(known_placement(batch, "its origin"), in_source=in_source)
    batch._frame = dataclasses.replace(batch._frame, sample=placement, foreseen=foreseen)
    batch._host = batch._host._replace(placement=placement, indices=list(own))


def with_rows(batch: Batch, rows: int | None, *, counted: bool = False) -> Batch:
    """The same items, of which a stack under `jit` has that many rows."""
    frame = dataclasses.replace(batch._frame, rows=rows, counted=counted)
    return Batch(batch.slabs, batch._table, frame, batch._host, batch._levels)


def inherit_indices(results: Batch, source: Batch) -> None:
    """And the rows of a stack, which are lost where the items were planned again."""
    results._host = results._host._replace(indices=source._host.indices)
    if results._frame.rows != source._frame.rows:
        results._frame = dataclasses.replace(results._frame, rows=source._frame.rows)


def reunited(results: Batch, source: Batch) -> Batch:
    """Results that have come out of `jit`, with what stayed on the host of the batch that they are of."""
    host = source._host
    if results._frame.sample is None:  # They were resized.
        host = host._replace(placement=None, plan=None)
    return Batch(results.slabs, results._table, dataclasses.replace(results._frame, rows=source._frame.rows), host)


def placement_of(batch: Batch) -> Placement | None:
    """Where the items lie, unless that is known only at run time."""
    if batch._host.placement is None:
        frame = batch._frame
        if any(getattr(leaf, "ndim", 2) != 2 for leaf in (batch._table, *batch.slabs.values())):
            raise RaggedError(
                "This Batch has gained or lost an axis, as under vmap, scan, pmap or a Jacobian. Take one of several "
                'with jax.tree.map(lambda x: x[i], batch), or have the mapping give out="stack". Inside pmap, close '
                "over the Batch; jax.shard_map can split one."
            )
        if frame.tree is not None:
            if any(len(slab) != frame.layout.devices for slab in batch.slabs.values() if hasattr(slab, "ndim")):
                raise RaggedError("shard_map cannot split a packed tree. Close over it, or pass it with in_specs=P().")
            table = np.frombuffer(frame.tree.table, np.int32).reshape(frame.layout.devices, -1)
        elif isinstance(batch._table, compat.Tracer):
            return None
        elif isinstance(batch._table, jax.ShapeDtypeStruct):
            raise RaggedError("This Batch has types alone, and no sizes. Use one as rs.pack or a Loader gives it.")
        elif getattr(batch._table, "dtype", None) != np.int32:
            raise RaggedError(
                "This Batch has lost its table of sizes, as a gradient or a filtered copy does. "
                "Restore it with eqx.combine(this, original)."
            )
        else:
            table = processes.to_host(batch._table)
        batch._host = batch._host._replace(placement=Placement.from_table(frame.layout, table))
    return batch._host.placement


def known_placement(batch: Batch, wanted: str) -> Placement:
    placement = placement_of(batch)
    if placement is None:
        raise RaggedError(
            f"Under jit a Batch's sizes are traced, so it cannot give {wanted}. Use .count, .valid, "
            'reduce= or out="stack" there, or return the Batch from the jitted function first.'
        )
    return placement


def own_placement(batch: Batch, wanted: str) -> Placement:
    """Where this process's items lie. It needs no word from the others."""
    layout = batch._frame.layout
    data_mesh = batch._frame.data_mesh
    if not layout.owned:
        return known_placement(batch, wanted)
    if batch._host.placement is not None or isinstance(batch._table, compat.Tracer):
        return known_placement(batch, wanted).only(data_mesh.rows)
    table = np.zeros(batch._table.shape, np.int32)
    for device, row in from_devices(batch._table, layout).items():
        table[device] = row
    return Placement.from_table(layout, table)


@xla_bugs.never_queued
@functools.partial(jax.jit, static_argnums=(0, 1))
def count_items(layout: Layout, data_mesh: DataMesh, table: Array) -> jax.Array:
    return data_mesh.gathered(lambda row: row[: len(layout.cells)], lambda counts: counts.sum(dtype=np.int32))(table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _masks(layout: Layout, data_mesh: DataMesh, table: Array) -> dict[str, jax.Array]:
    def masks(row: jax.Array) -> dict[str, jax.Array]:
        counts, slots = split_table(layout, row)
        return {name: _mask(layout, name, length, counts, slots) for name, length in layout.slabs}

    return data_mesh.per_device(jax.vmap(masks), PartitionSpec(data_mesh.axes), PartitionSpec(data_mesh.axes))(table)


def _mask(layout: Layout, name: str, length: int, counts: Array, slots: Array) -> jax.Array:
    real = jnp.zeros(length, bool)
    offset = first = 0
    for position, cell in enumerate(layout.cells):
        if size := cell.record.sizes.get(name, 0):
            item, within = jnp.divmod(jnp.arange(length) - offset, size)
            lengths = [slots[first + item, 1 + index] for index in range(len(cell.bucket))]
            for field in cell.record.fields:
                if field.slab == name and field.stop > field.start:
                    inside = (item >= 0) & (item < counts[position]) & (within >= field.start) & (within < field.stop)
                    rest = within - field.start
                    for dim, padded in zip(field.leaf.stored.dims[::-1], field.shape[::-1]):
                        rest, coordinate = jnp.divmod(rest, padded)
                        inside &= coordinate < sizes.evaluate(dim, lengths, jnp)
                    real |= inside
            offset += counts[position] * size
        first += counts[position]
    return real


def result_batch(source: Batch, layout: Layout, slabs: dict[str, Array], table: Array, *, resized: bool) -> Batch:
    """What mapping over `source` gave. If the items were `resized`, only the new table knows their lengths."""
    host = source._host._replace(placement=None, plan=None, resident=None) if resized else source._host
    old = source._frame
    if resized:
        frame = Frame(layout, old.data_mesh, rows=old.rows, counted=old.counted)
    else:
        frame = Frame(layout, old.data_mesh, None, old.sample, old.foreseen, old.unserved, old.rows, old.counted)
    return Batch(slabs, table, frame, host)
