"""Repack, on the host, a `Batch` that a jitted function was not traced for."""

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar

from raggedshard._base import compat, errors
from raggedshard._base.cache import Cache
from raggedshard._base.errors import RaggedError
from raggedshard._base.options import Options
from raggedshard._base.sizes import Condition, all_hold
from raggedshard._batch.batch import Batch, placement_of
from raggedshard._batch.items import read_items
from raggedshard._batch.remote import pooled
from raggedshard._batch.streams import pack_in_stream
from raggedshard._batch.unpack import unpack_items
from raggedshard._plan.layout import Layout

Checks = Sequence[tuple[int, Condition]]  # A cell, and what must hold of its items.
NEVER = Condition(1, "==")


class UnsuitableBatchError(RaggedError):
    """A traced `Batch` would have to be planned again."""

    layout: Layout
    reason: str


_listener: ContextVar["AssumedConditions | None"] = ContextVar("listener", default=None)


def _key(layout: Layout) -> tuple[object, ...]:
    """What a batch has in common with the results of mapping it."""
    return layout.slots, layout.capacity, tuple(cell.bucket for cell in layout.cells)


def announce(layout: Layout, checks: Checks) -> None:
    """Tell an enclosing `rs.jit` what a trace assumes of batches in this layout."""
    if (listener := _listener.get()) and checks:
        listener.assume(layout, checks, "an item's sizes differ from those that the function was traced for")


class AssumedConditions:
    """What the traces of one jitted function assume of its batches."""

    def __init__(self) -> None:
        self._checks: Cache[dict[tuple[int, Condition], str]] = Cache(64)
        self._warned = False

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return compat.scoped(_listener, self)

    def assume(self, layout: Layout, checks: Checks, reason: str) -> None:
        self._checks.get(_key(layout), dict).update(dict.fromkeys(checks, reason))

    def learn(self, error: UnsuitableBatchError, batches: Sequence[Batch]) -> bool:
        """Have the batch that could not be traced repacked from now on. `False` if it is none of these."""
        if not any(_key(batch._frame.layout) == _key(error.layout) and placement_of(batch) for batch in batches):
            return False
        known = len(self._checks.get(_key(error.layout), dict))
        self.assume(error.layout, [(cell, NEVER) for cell in range(len(error.layout.cells))], error.reason)
        return len(self._checks.get(_key(error.layout), dict)) > known

    def repacked(self, batch: Batch) -> Batch:
        """The batch at exact shapes, or itself if its items meet every condition."""
        checks = self._checks.get(_key(batch._frame.layout), dict)
        placement = placement_of(batch) if checks else None
        for (cell, condition), reason in list(checks.items()) if placement else ():
            if placement and not all_hold([condition], placement.lengths[placement.cell == cell]).all():
                site, owned = batch._frame.site, batch._frame.layout.owned
                items = pooled(lambda: read_items(unpack_items(batch, "numpy")), site, owned=owned)
                if not self._warned:
                    errors.warn(
                        f"A Batch does not suit the jitted function: {reason}. It is packed again at exact shapes, "
                        "with right results but a compile per batch. Rewrite that code, or map outside jit."
                    )
                    self._warned = True
                return pack_in_stream(items, Options(padding="none"), site, batch.capacity)
        return batch
