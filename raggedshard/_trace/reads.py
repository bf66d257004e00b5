"""Hear which attributes of an object are read. Its class has a `__getattribute__` of ours meanwhile."""

import threading
from collections.abc import Callable

_lock = threading.RLock()


class Listener:
    def __init__(self, note: Callable[[object, str], None]) -> None:
        def read(owner: object, name: str) -> object:
            note(owner, name)
            return object.__getattribute__(owner, name)

        self._read = read
        self._classes: list[type] = []
        self._is_closed = False

    def hears(self, owner: object) -> bool:
        """Start to listen, unless its class is built in, finds attributes in its own way, or has another listener."""
        kind = type(owner)
        with _lock:
            if self._is_closed or hasattr(kind, "__getattr__"):
                return False
            if kind.__getattribute__ is not object.__getattribute__:
                return kind.__getattribute__ is self._read
            try:
                type.__setattr__(kind, "__getattribute__", self._read)
            except TypeError:
                return False
            self._classes.append(kind)
            return True

    def close(self) -> None:
        with _lock:
            self._is_closed = True
            for kind in self._classes:
                type.__delattr__(kind, "__getattribute__")
