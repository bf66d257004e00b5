"""For a function that gathers: whether a call takes the traces for any number of items, or those for its own number."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from raggedshard._batch.batch import Batch, UncountedBatchError, frame_of, placement_of
from raggedshard._lower.across.count import NeedsPlainCount
from raggedshard._run.program.phases import counts_of

if TYPE_CHECKING:
    from raggedshard._run.prepared import Prepared

Ready = TypeVar("Ready", bound="Prepared | None")


class Counts:
    """Each method is given how to `prepare` a call: for a plain count, or given `None`, for any."""

    def __init__(self) -> None:
        self._needs_plain = False

    def for_items(self, prepare: Callable[[int | None], Ready], count: int) -> Ready:
        needs_plain = self._needs_plain
        if not needs_plain:
            try:
                prepared = prepare(None)
                if _serves(prepared, count):
                    return prepared
            except NeedsPlainCount:
                needs_plain = True
        prepared = prepare(count)
        self._needs_plain = needs_plain  # Only now, since the cause may have been one call's bad item.
        return prepared

    def for_batch(self, prepare: Callable[[int | None], Ready], batch: Batch) -> Ready:
        """Where its count is traced, the program checks that it is one that was prepared for."""
        if (placement := placement_of(batch)) is not None:
            return self.for_items(prepare, len(placement.index))
        frame = frame_of(batch)
        try:
            prepared = prepare(None)
            if _serves(prepared, frame.rows if frame.counted else None):
                return prepared
            reason = "Python branches on it"
        except NeedsPlainCount as need:
            reason = str(need)
        if frame.rows is not None:
            return prepare(frame.rows)
        error = UncountedBatchError(
            "Under jit the number of items in this Batch is traced, but the function needs the length of an all_gather "
            f"as a plain number: {reason}. Make rs.jit the outermost jit, which compiles for each number, or take the "
            "batches from a Loader with batch_size and drop_last=True."
        )
        error.frame = frame
        raise error


def _serves(prepared: "Prepared | None", count: int | None) -> bool:
    """Whether its traces stand for that number of items. Given none, for all numbers from some least one on."""
    if prepared is None or prepared.example is None or not prepared.example.gathers:
        return True
    ((executable, *_),) = prepared.launches
    counts = counts_of(executable.layout, [trace and trace.code for trace in executable.traces])
    return bool(counts[1 + counts[1:].argmax() :].all() if count is None else counts[count])
