"""The symbolic sizes of a trace, and when another trace may have them.

A trace needs symbols of its own: JAX would otherwise take an inner `jit` from its cache, and the guards that its Python
raised would be missed. But that cache keeps an entry per symbol for ever. So symbols that nothing has asked about,
whose cached traces hold for all sizes, are handed on once their trace is dropped.
"""

import collections
import weakref
from collections.abc import Sequence

from raggedshard._jax import hooks
from raggedshard._jax.types import Dim
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.guards import Observer
from raggedshard._trace.self_test import unknown_jax

_free: dict[int, list[Sequence[Dim]]] = collections.defaultdict(list)  # By their number.


def _hand_on(lengths: Sequence[Dim], observers: list[Observer]) -> None:
    if lengths and not any(one.guards or one.pins or one.unseen or one.could_settle for one in observers):
        _free[len(lengths)].append(lengths)


class Symbols:
    def __init__(self, count: int) -> None:
        if count and (cause := unknown_jax()):
            raise UnmaskableError(cause)
        try:
            self.lengths = _free[count].pop()
        except IndexError:
            self.lengths = hooks.symbolic_lengths(count)
        self._observers: list[Observer] = []
        weakref.finalize(self, _hand_on, self.lengths, self._observers)

    @property
    def unseen(self) -> str | None:
        """A use that no guard describes, in any of their traces. JAX runs a derivative's rule only for the first."""
        return next((one.unseen for one in self._observers if one.unseen), None)

    def observer(self, witness: Sequence[int], settle: bool) -> Observer:
        observer = Observer(self.lengths[0].scope if self.lengths else None, witness, settle)
        self._observers.append(observer)
        return observer
