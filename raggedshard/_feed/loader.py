"""`Loader`."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

from raggedshard._batch.batch import Batch
from raggedshard._batch.folding import Lineage, allows_folding
from raggedshard._batch.pack import layout_options
from raggedshard._batch.remote import RemoteItems, merge
from raggedshard._core import errors
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh
from raggedshard._core.options import LayoutOptions, check_count
from raggedshard._feed.chunks import Batching, chunks
from raggedshard._feed.contents import Contents
from raggedshard._feed.draws import Draw
from raggedshard._feed.identity import AUGMENTATION, Identity
from raggedshard._feed.packer import Forecast, Packer
from raggedshard._feed.passes import Pass
from raggedshard._feed.sources import Cursor, open_source
from raggedshard._feed.state import Member, check_contents, read_state, turn_of, write_state
from raggedshard._hosts import processes
from raggedshard._interop.sources.source_items import comes_from
from raggedshard._jax import compat
from raggedshard._plan.planner import Planner
from raggedshard._plan.shapes import group_shapes


class _Progress(NamedTuple):
    """Where a loader stands. It is replaced whole, so that Ctrl-C cannot leave it half changed."""

    epoch: int = 0
    cursor: Cursor = Cursor()
    members: Sequence[Member | None] = ()  # By process, once they have met.
    begun: bool = False  # Whether a pass has taken batches from this epoch, so that the next starts another.

    def after(self, cursors: Sequence[Cursor], rank: int) -> "_Progress":
        members = [member and member._replace(cursor=cursor) for member, cursor in zip(self.members, cursors)]
        return _Progress(self.epoch, cursors[rank], members, begun=True)

    def next_epoch(self) -> "_Progress":
        members = [member and member._replace(cursor=Cursor()) for member in self.members]
        return _Progress(self.epoch + 1, Cursor(), members)


class Loader:
    """Iterates over a source's items in `Batch`es that are already on the devices. Each pass is the next epoch.

    >>> loader = rs.Loader([np.ones(n) for n in range(1, 6)], batch_size=2)
    >>> [batch.indices.tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]

    With several processes, `batch_size`, `budget` and the items are each one's own. One that runs out
    yields empty batches until all have.

    Args:
        source: A sequence, or any iterable of items. Their strings stay on the host.
        batch_size: The number of items in a batch.
        budget: In its place, the most that a batch's items may cost. An item above it travels alone.
        capacity: The most items in a batch, over all processes. Under `jit`, `out="stack"` then has that many rows,
            and `.valid` says which are items.
        shuffle: Whether each epoch has its own order. The source must have `len()` and indexing.
        seed: With the epoch, it decides that order.
        drop_last: Whether to leave out an epoch's last batch if it is not full.
        prefetch: How many batches to get ready in the background. With 0 there are no threads.
        shapes: The shape of each item, if known without loading. One layout then holds every batch.
        shard: Whether each process takes its share of `source`. `False` says that it is that share already.
        **options: As for `rs.pack`. By default an item's `cost` is its number of elements.
    """

    __module__ = "raggedshard"

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int | None = None,
        budget: float | None = None,
        capacity: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        prefetch: int = 2,
        shapes: Iterable[Any] | None = None,
        shard: bool = True,
        **options: Unpack[LayoutOptions],
    ) -> None:
        self._options = layout_options(options)
        limits = _limits(batch_size, budget)
        seed = check_count("seed", seed, 0)
        self._batching = Batching(*limits, bool(shuffle), seed, bool(drop_last), bool(shard))
        self._capacity = None if capacity is None else check_count("capacity", capacity)
        _check_capacity(self._capacity, [self._batching])
        self._prefetch = check_count("prefetch", prefetch, 0)
        self._source = open_source(source, bool(shuffle), seed)
        self._is_table = comes_from(source, "datasets")  # Its lists are columns, so they are folded from the start.
        self._shapes = None if shapes is None else group_shapes(shapes)
        if self._shapes is not None and self._source.length not in (None, self._stated):
            raise RaggedError(
                f"shapes has {self._stated} entries, but the source has {self._source.length} items. Give one each."
            )
        if self._options.mesh or compat.current_mesh():
            self._data_mesh = self._options.data_mesh()
        self._progress = _Progress()
        self._packer: Packer | None = None
        self._settled = False  # Whether a whole pass has been seen, after which waste changes no layout.
        self._pass: Pass | None = None
        self._contents: dict[int, Contents] = {}  # By epoch, since a list may be shuffled between them.

    @functools.cached_property
    def _data_mesh(self) -> DataMesh:
        return self._options.data_mesh()

    @functools.cached_property
    def _identity(self) -> Identity:
        return self._source.identity()

    @property
    def _own(self) -> Member:
        return Member(self._batching, self._identity, self._progress.cursor)

    @property
    def _stated(self) -> int:
        return sum(len(group.index) for group in self._shapes or ())

    def __len__(self) -> int:
        """The number of batches in an epoch, where that is known without loading."""
        size = self._batching.batch_size
        length = self._source.length
        count = len(self._data_mesh.processes)
        if size is None or length is None or (count > 1 and not self._batching.shard):
            raise TypeError("Only a Loader with a batch_size, over a sequence that it shards itself, has a len().")
        # Until the processes have met, in the first pass, their batch sizes are taken to be equal.
        members = self._progress.members or [None] * count
        total = sum((member and member.batching.batch_size) or size for member in members)
        return length // total if self._batching.drop_last else -(-length // total)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        self._halt()
        if self._progress.begun and not self._source.once:
            self._progress = self._progress.next_epoch()
        current = self._pass = self._start()
        try:
            with contextlib.closing(current):
                yield from self._batches(current)
        except Exception:
            if self._pass is current:
                self._progress = self._progress._replace(begun=False)  # The next pass tries the same batch again.
            raise
        except KeyboardInterrupt:
            current.close(patience=0)  # It may have struck as the pass was being closed.
            raise

    def _batches(self, current: Pass) -> Iterator[Batch]:
        for batch, cursors, packer in current.deliveries():
            if packer.outgrown and not (self._packer and self._packer.outgrown):
                errors.warn(
                    f"The batch of items {batch.indices.tolist()[:8]} does not fit what shapes= foretold, so the "
                    "layout changes, with right results but a compile. Give each item's shape as it is loaded."
                )
            self._source.delivered(self._progress.cursor)
            # Python raises Ctrl-C only at a call or a loop, and there is none between this count and the yield.
            self._progress = self._progress.after(cursors, self._data_mesh.rank)
            self._packer = packer
            yield batch
            if current.stopped:
                raise RaggedError(
                    "This pass was ended by a newer one, or by restore(). For two at a time, make two Loaders."
                )
        self._source.delivered(self._progress.cursor)
        self._progress = self._progress.next_epoch()
        self._settled = True

    def state(self) -> dict[str, Any]:
        """Where the loader stands, as of the last batch yielded: versioned, JSON-ready, and covering all processes.

        >>> make = lambda: rs.Loader(range(5), batch_size=2)
        >>> first, second = make(), make()
        >>> _ = next(iter(first))
        >>> second.restore(first.state())
        >>> [batch.indices.tolist() for batch in second]
        [[2, 3], [4]]
        """
        members = list(self._progress.members) or [None] * len(self._data_mesh.processes)
        members[self._data_mesh.rank] = self._own
        epoch = self._progress.epoch
        is_midway = any(member.cursor.place for member in members if member)
        is_common = self._batching.shard or len(members) == 1  # Or this process cannot speak for the others.
        if not (is_midway and is_common):
            return write_state(epoch, members, None)
        if epoch not in self._contents:
            self._contents = {epoch: self._source.contents()}
        return write_state(epoch, members, self._contents[epoch])

    def restore(self, state: dict[str, Any] | str | bytes) -> None:
        """Make the next pass the rest of the epoch in which `state` was taken, on any devices. Its JSON will do."""
        data_mesh = self._data_mesh

        @functools.cache
        def read() -> tuple[int, list[Member | None]]:
            found = read_state(state, self._own, data_mesh.rank, len(data_mesh.processes))
            check_contents(state, self._source.contents)
            return found

        processes.agree(data_mesh.mesh, lambda: read()[0])
        epoch, members = read()
        cursor = (members[data_mesh.rank] or self._own).cursor
        self._halt()
        self._source.seek(cursor)
        self._progress = _Progress(epoch, cursor, members)

    def _halt(self) -> None:
        if self._pass is not None:
            self._pass.close(patience=None)  # Two threads must never read one source.
            self._pass = None

    def _start(self) -> Pass:
        data_mesh = self._data_mesh
        batching = self._batching
        source = self._source
        capacity = self._capacity
        epoch, cursor, *_ = self._progress
        said = processes.agree(data_mesh.mesh, lambda: (epoch, capacity, self._own))
        _check_agreement(data_mesh, said)
        members = [member for *_, member in said]
        self._progress = self._progress._replace(members=members)
        batchings = [member.batching for member in members]
        _check_capacity(capacity, batchings)
        lockstep = batching.drop_last and batching.shard and batching.budget is None and not source.sparse
        if self._packer is None:
            size = sum(one.batch_size or 0 for one in batchings) or None
            budget = sum(one.budget or 0 for one in batchings) or None
            is_full = lockstep or (batching.drop_last and len(batchings) == 1)
            rows = capacity or (size if is_full else None)
            planner = Planner(self._options, data_mesh)
            folds = len(batchings) == 1 and self._shapes is None and allows_folding(self._options)
            forecast = self._forecast(batchings)
            lineage = Lineage(is_wanted=self._is_table) if folds else None
            self._packer = Packer(planner, data_mesh, size, budget, rows, forecast, lineage)
        entries = source.entries(epoch, cursor, turn_of(data_mesh.rank, batchings))
        most = batching.batch_size or (capacity and capacity // len(batchings))
        lineage = self._packer.lineage
        read = functools.partial(chunks, source, entries, cursor, batching, self._options.cost, most, lineage)
        return Pass(read, self._packer, self._prefetch, refit=not self._settled, lockstep=lockstep, forks=source.forks)

    def _forecast(self, batchings: Sequence[Batching]) -> Forecast | None:
        groups = self._shapes or []
        ends = [(0, self._stated)] * len(batchings)
        if len(batchings) > 1 and not self._batching.shard:  # Each process knows only its own shapes.
            outlines = processes.agree(self._data_mesh.mesh, lambda: RemoteItems.of(groups, self._stated))
            stops = [sum(outline.items for outline in outlines[: rank + 1]) for rank in range(len(outlines))]
            groups = merge(outlines)
            ends = list(zip([0, *stops], stops))
        draws = [Draw(slice(*end), one.batch_size, one.budget, one.shuffle) for end, one in zip(ends, batchings)]
        return Forecast(groups, draws) if groups else None


def _limits(batch_size: object, budget: object) -> tuple[int | None, float | None]:
    if batch_size is None and budget is None:
        raise RaggedError("Give either batch_size, the number of items in a batch, or budget, their total cost.")
    if batch_size is not None and budget is not None:
        raise RaggedError("Give only one of batch_size, the number of items in a batch, and budget, their total cost.")
    if budget is None:
        return check_count("batch_size", batch_size), None
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
        raise RaggedError(f"budget must be a finite number above 0; got {budget!r}.")
    return None, float(budget)


def _check_capacity(capacity: int | None, batchings: Sequence[Batching]) -> None:
    least = sum(batching.batch_size or 1 for batching in batchings)
    if capacity is not None and capacity < least:
        raise RaggedError(
            f"capacity is {capacity}, but a batch needs room for {least} items, over all processes. Raise capacity."
        )


def _check_agreement(data_mesh: DataMesh, said: Sequence[tuple[int, int | None, Member]]) -> None:
    def facts(epoch: int, capacity: int | None, member: Member) -> dict[str, object]:
        batching = member.batching
        common = {
            "epoch": epoch,
            "capacity": capacity,
            "shard": batching.shard,
            "use of budget": batching.budget is not None,
        }
        order = {"shuffle": batching.shuffle, "seed": batching.seed, "drop_last": batching.drop_last}
        source = {name: value for name, value in member.source.items() if name != AUGMENTATION}
        return {**common, **order, "source": source} if batching.shard else common

    first, *others = (facts(*one) for one in said)
    for process, other in zip(data_mesh.processes[1:], others):
        name = next((name for name in first if first[name] != other.get(name)), None)
        if name is not None:
            fix = "Pass shard=False if each has its own items." if name == "source" else "Give all the same."
            raise RaggedError(
                f"The Loader's {name} is {first[name]} in process {data_mesh.processes[0]} and {other[name]} in "
                f"process {process}. {fix}"
            )
