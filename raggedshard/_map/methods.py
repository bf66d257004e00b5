"""Bound methods. Python calls two equal whatever their object holds, but `jit` traces each anew."""

import inspect
import io
import pickle
import types
from collections.abc import Callable

import jax

from raggedshard._core.cache import Cache
from raggedshard._interop import flax

_methods: Cache["_Method"] = Cache(64)
_BY_IDENTITY = (jax.Array, type, types.FunctionType, types.ModuleType)


class _State(pickle.Pickler):
    """All that an object holds now. Nothing is ever unpickled."""

    def __init__(self, owner: object) -> None:
        file = io.BytesIO()
        super().__init__(file, protocol=5)
        self._held: list[object] = []  # Kept alive, so that no other object takes their `id`.
        try:
            self.dump((owner, getattr(owner, "__dict__", None)))
            self._digest = hash(file.getvalue())
        except Exception:  # It holds a lock, say, and so is like no other state.
            self._digest = None
        self.clear_memo()
        file.truncate(0)

    def persistent_id(self, obj: object) -> int | None:
        if isinstance(obj, _BY_IDENTITY):
            self._held.append(obj)
            return id(obj)
        return None

    def matches(self, other: "_State") -> bool:
        return self._digest is not None and self._digest == other._digest


class _Method:
    """Stands for a bound method in one state of its object, and is equal only to itself."""

    def __init__(self, method: types.MethodType, state: _State) -> None:
        self.method = method
        self.state = state
        self.outdated = False

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self.outdated = self.outdated or not self.state.matches(_State(self.method.__self__))
        return self.method(*args, **kwargs)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[types.MethodType]]:
        return as_it_is_now, (self.method,)


def as_it_is_now(fn: Callable[..., object]) -> Callable[..., object]:
    """`fn`, or for a bound method something that shares its traces only while the object is unchanged."""
    if not inspect.ismethod(fn):
        return fn
    if flax.is_object(fn.__self__):
        return flax.with_owner(fn)
    fresh = _Method(fn, _State(fn.__self__))
    known = _methods.get(fn, lambda: fresh)
    if known is fresh or (not known.outdated and known.state.matches(fresh.state)):
        return known
    _methods.discard(fn)
    return _methods.get(fn, lambda: fresh)
