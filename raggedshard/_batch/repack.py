"""For `rs.jit`: repack a `Batch` that the function cannot be traced for, or make its count static."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from contextvars import ContextVar

import jax

from raggedshard._batch.batch import (
    Batch,
    Frame,
    UncountedBatchError,
    UnsuitableBatchError,
    fold_if_wanted,
    placement_of,
    with_rows,
)
from raggedshard._batch.coverage import Checks, Witness, coverages, key_of
from raggedshard._batch.folding import Lineage
from raggedshard._batch.items import read_items
from raggedshard._batch.nested import unfolded
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.remote import pooled
from raggedshard._batch.unpack import unpack_items
from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.options import Options
from raggedshard._jax import compat

_listener: ContextVar["RefusedLayouts | None"] = ContextVar("listener", default=None)


class UnfoldedBatchError(UnsuitableBatchError):
    """A function has turned out to map over lists. Its `Batch` is folded when it is next flattened."""


def can_repack() -> bool:
    """Whether an enclosing `rs.jit` repacks a batch that is refused."""
    return _listener.get() is not None


def with_lists(batch: Batch) -> Batch:
    """For a function that needs its items' lists themselves. An enclosing `rs.jit` unfolds them on the host."""
    if batch._frame.lineage is None or placement_of(batch) is not None:
        return batch
    if not can_repack():
        return unfolded(batch)
    error = UnsuitableBatchError("The function loops over a list in the items. Pass their Batch to rs.jit itself.")
    error.frame = batch._frame
    raise error


def announce(batch: Batch, checks: Checks, witnesses: Sequence[Witness]) -> None:
    """Record what a trace assumes of batches in this one's layout."""
    frame = batch._frame
    if checks and frame.sample is not None:
        cells = len(frame.layout.cells)
        coverages.record(_key(frame), cells, checks, witnesses, unserved=frame.unserved, foreseen=frame.foreseen)
        if listener := _listener.get():
            listener.watch(frame)


class RefusedLayouts:
    """The batches that one jitted function could not be traced for."""

    def __init__(self) -> None:
        self._reasons: Cache[dict[frozenset[int] | None, str]] = Cache(64)  # By layout, and then by `Frame.unserved`.
        self._stacked: set[Hashable] = set()  # The layouts whose results it stacks.
        self._looped_over: set[Lineage | None] = set()  # Those whose lists it needs unfolded.
        self._warned = False

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return compat.scoped(_listener, self)

    def watch(self, frame: Frame) -> None:
        """From now on, fetch the sizes of batches in this layout, if they are on the devices alone."""
        self._reasons.get(_key(frame), dict)[None] = ""

    def learn(self, error: UnsuitableBatchError, batches: Sequence[Batch]) -> bool:
        """Have the batch that could not be traced repacked from now on. `False` if it is none of these."""
        if isinstance(error, UncountedBatchError):
            capacity = error.frame.layout.capacity  # Results that were cut by hand have little else of their items'.
            keys = {_key(batch._frame) for batch in batches if batch.capacity == capacity} - self._stacked
            self._stacked |= keys
            return bool(keys)
        if isinstance(error, UnfoldedBatchError):
            return any(batch._frame.foldable for batch in batches)
        if (lineage := error.frame.lineage) is not None:
            self._looped_over.add(lineage)
            return any(batch._frame.lineage is lineage for batch in batches)
        key = _key(error.frame)
        alike = {batch._judged().unserved for batch in batches if _key(batch._frame) == key and placement_of(batch)}
        reasons = self._reasons.get(key, dict)
        new = (alike & {error.frame.unserved} or alike) - reasons.keys()
        reasons.update(dict.fromkeys(new, error.reason))
        return bool(new)

    def repacked(self, batch: Batch) -> Batch:
        """The batch in a form that the function can be traced for, as far as that is known."""
        fold_if_wanted(batch)
        if batch._frame.lineage in self._looped_over:
            batch = unfolded(batch)
        batch = self._exact_if_refused(batch)
        if not self._stacked or _key(batch._frame) not in self._stacked or batch._frame.rows is not None:
            return batch
        try:
            placement = placement_of(batch)
        except RaggedError:  # It has no one count: it may be several batches, stacked for a scan.
            return batch
        return batch if placement is None else with_rows(batch, len(placement.index), counted=True)

    def release(self, result: object) -> None:
        """Make the counts in a call's result data again, so that no other function compiles for them."""
        if not self._stacked:
            return
        for leaf in jax.tree.leaves(result, lambda node: isinstance(node, Batch)):
            if isinstance(leaf, Batch) and leaf._frame.counted and not isinstance(leaf._table, compat.Tracer):
                leaf._frame = dataclasses.replace(leaf._frame, rows=None, counted=False)

    def _exact_if_refused(self, batch: Batch) -> Batch:
        reasons = self._reasons.get(_key(batch._frame), dict)
        if not (reasons and placement_of(batch) and (reason := reasons.get(batch._judged().unserved))):
            return batch
        data_mesh, owned = batch._frame.data_mesh, batch._frame.layout.owned
        items = pooled(lambda: read_items(unpack_items(batch, "numpy", weak=True)), data_mesh, owned=owned)
        if not self._warned:
            errors.warn(
                f"A Batch does not suit the jitted function: {reason}. It is packed again at exact shapes, "
                "with right results but a compile per batch. To avoid that, map outside jit. "
                'To accept it, give padding="none" to the Loader or to rs.pack.'
            )
            self._warned = True
        exact = pack_like_before(items, Options(padding="none"), data_mesh, batch.capacity)
        return with_rows(exact, batch._frame.rows)


def _key(frame: Frame) -> Hashable:
    return key_of(frame.layout, frame.data_mesh)
