"""Repack, on the host, a `Batch` that a jitted function cannot be traced for."""

import contextlib
from collections.abc import Hashable, Sequence
from contextvars import ContextVar

from raggedshard._batch.batch import Batch, Frame, placement_of
from raggedshard._batch.coverage import Checks, Witness, coverages, key_of
from raggedshard._batch.items import read_items
from raggedshard._batch.planners import pack_like_before
from raggedshard._batch.remote import pooled
from raggedshard._batch.unpack import unpack_items
from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.options import Options
from raggedshard._jax import compat


class UnsuitableBatchError(RaggedError):
    """A traced `Batch` would have to be planned again."""

    frame: Frame
    reason: str


_listener: ContextVar["RefusedLayouts | None"] = ContextVar("listener", default=None)


def can_repack() -> bool:
    """Whether an enclosing `rs.jit` repacks a batch that is refused."""
    return _listener.get() is not None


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
        self._warned = False

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return compat.scoped(_listener, self)

    def watch(self, frame: Frame) -> None:
        """From now on, fetch the sizes of batches in this layout, if they are on the devices alone."""
        self._reasons.get(_key(frame), dict)[None] = ""

    def learn(self, error: UnsuitableBatchError, batches: Sequence[Batch]) -> bool:
        """Have the batch that could not be traced repacked from now on. `False` if it is none of these."""
        key = _key(error.frame)
        alike = {batch._judged().unserved for batch in batches if _key(batch._frame) == key and placement_of(batch)}
        reasons = self._reasons.get(key, dict)
        new = (alike & {error.frame.unserved} or alike) - reasons.keys()
        reasons.update(dict.fromkeys(new, error.reason))
        return bool(new)

    def repacked(self, batch: Batch) -> Batch:
        """The batch at exact shapes if one like it was refused, or else itself."""
        reasons = self._reasons.get(_key(batch._frame), dict)
        if not (reasons and placement_of(batch) and (reason := reasons.get(batch._judged().unserved))):
            return batch
        data_mesh, owned = batch._frame.data_mesh, batch._frame.layout.owned
        items = pooled(lambda: read_items(unpack_items(batch, "numpy")), data_mesh, owned=owned)
        if not self._warned:
            errors.warn(
                f"A Batch does not suit the jitted function: {reason}. It is packed again at exact shapes, "
                "with right results but a compile per batch. To avoid that, map outside jit."
            )
            self._warned = True
        return pack_like_before(items, Options(padding="none"), data_mesh, batch.capacity)


def _key(frame: Frame) -> Hashable:
    return key_of(frame.layout, frame.data_mesh)
