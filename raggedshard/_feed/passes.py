"""One pass over a source: a thread reads, a thread packs, and only the caller's talks to other processes."""

import collections
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from raggedshard._batch.batch import Batch, fold_if_wanted, frame_of
from raggedshard._batch.folding import Level
from raggedshard._batch.items import Items
from raggedshard._batch.remote import RemoteItems, among, confirm
from raggedshard._core.errors import RaggedError
from raggedshard._core.worker import PATIENCE, Job, Worker
from raggedshard._feed.chunks import Chunk
from raggedshard._feed.packer import Packer, by_position
from raggedshard._feed.sources import Cursor
from raggedshard._hosts import processes
from raggedshard._jax.settings import current_precision


class Delivery(NamedTuple):
    batch: Batch
    cursors: list[Cursor]  # By process.
    packer: Packer  # As of this batch.


class Pass:
    """`lockstep` ends it when any process runs out, rather than when all have.

    If the source `forks`, the caller reads the first chunk before our threads exist. A child has only the thread that
    forked it, and would wait for ever for any lock that another held.
    """

    def __init__(
        self,
        read: Callable[[Callable[[], bool]], Generator[Chunk, None, None]],
        packer: Packer,
        prefetch: int,
        *,
        refit: bool,
        lockstep: bool,
        forks: bool,
    ) -> None:
        self._packer = packer.copy()
        self._prefetch = prefetch
        self._refit = refit
        self._lockstep = lockstep
        self._forks = forks
        # The threads do not get the caller's mesh, on which a source's own JAX operations would span processes.
        settings = current_precision()
        background = prefetch > 0
        packing = self._packing = Worker("raggedshard-pack", settings, background)
        self._chunks = read(lambda: packing.stopped)
        self._reading = Worker("raggedshard-read", settings, background, last=self._chunks.close)

    @property
    def stopped(self) -> bool:
        return self._packing.stopped

    def deliveries(self) -> Iterator[Delivery]:
        return self._alone() if len(self._packer.data_mesh.processes) == 1 else self._in_step()

    def close(self, patience: float | None = PATIENCE) -> None:
        self._packing.stop(patience=0)  # Both are told before any wait, which Ctrl-C may cut short.
        self._reading.stop(patience)
        self._packing.stop(patience)

    def _read(self) -> Job[Chunk]:
        if self._forks:
            self._forks = False
            return Job(self._chunks.__next__).run()
        return self._reading.submit(self._chunks.__next__)

    def _pack(self, items: Items | Level, positions: Sequence[list[int]], cursors: Sequence[Cursor]) -> Delivery:
        return Delivery(self._packer.pack(items, positions, self._refit), list(cursors), self._packer.copy())

    def _alone(self) -> Iterator[Delivery]:
        def pack(read: Job[Chunk]) -> Delivery | None:
            chunk = read.result()
            return self._pack(chunk.items, [chunk.positions], [chunk.cursor]) if chunk.positions else None

        coming: collections.deque[Job[Delivery | None]] = collections.deque()
        while True:
            self._catch_up(coming)
            while len(coming) <= self._prefetch:
                coming.append(self._packing.submit(functools.partial(pack, self._read())))
            delivery = coming.popleft().result()
            if delivery is None:
                return
            yield delivery

    def _catch_up(self, coming: Iterable[Job[Delivery | None]]) -> None:
        """Once a function maps over the items' lists, fold the batches in order, so that layouts are reproducible."""
        lineage = self._packer.lineage
        if lineage is None or not lineage.is_wanted or lineage.is_read_folded:
            return
        for job in coming:
            if job.wait() and job.error is None and (delivery := job.result()):
                fold_if_wanted(delivery.batch)
        lineage.is_read_folded = True

    def _in_step(self) -> Iterator[Delivery]:
        """Each call agrees on the batch after the one that it hands out, which is then packed during the step."""
        data_mesh = self._packer.data_mesh
        reads: collections.deque[Job[Chunk]] = collections.deque()

        def begin() -> Job[Delivery] | Exception | None:
            while len(reads) < max(1, self._prefetch):
                reads.append(self._read())
            read = reads.popleft()

            def outline() -> tuple[RemoteItems, list[int], Cursor, int | None]:
                items, positions, cursor, opening = read.result()
                assert isinstance(items, Items), "Lists are folded only in one process."
                with by_position(items.groups, positions, lambda groups: RemoteItems.of(groups, 0)):
                    return RemoteItems.of(items.groups, len(positions)), positions, cursor, opening

            try:
                outlines, positions, cursors, openings = zip(*processes.agree(data_mesh.mesh, outline))
            except Exception as error:
                return error  # It is raised in its turn.
            if len(set(openings) - {None}) > 1:
                return RaggedError(
                    "The source starts with different items in different processes, so they cannot share it out. "
                    "Seed it alike in all, or split it yourself and pass shard=False."
                )
            counts = [outline.items for outline in outlines]
            goes_on = all(counts) if self._lockstep else any(counts)
            if not goes_on:
                return None
            if self._prefetch:
                reads.append(self._read())
            items = cast(Items, read.result().items)
            return self._packing.submit(lambda: self._pack(among(items, outlines, data_mesh), positions, cursors))

        coming = begin()
        while coming is not None:
            if isinstance(coming, Exception):
                raise coming
            confirm(data_mesh, lambda packed=coming: [frame_of(packed.result().batch).layout])
            delivery = coming.result()
            coming = begin()
            yield delivery
