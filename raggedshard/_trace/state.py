"""The Python objects that a function can reach. A trace depends on what they hold, and must leave no symbol in them."""

import builtins
import collections
import contextlib
import enum
import functools
import gc
import itertools
import operator
import queue
import sys
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np
from jax.core import ShapedArray

from raggedshard._jax import compat
from raggedshard._jax.types import Dim
from raggedshard._trace import blame
from raggedshard._trace.numbers import Number
from raggedshard._trace.reads import Listener

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_SEQUENCES = (list, collections.deque, set)
_OPEN = {"argparse", "collections", "configparser", "types"}
_CLOSED = {"jax", "jaxlib", "numpy", "raggedshard", *sys.stdlib_module_names} - _OPEN
_MOST_SEARCHED = 2000  # Objects, in a search for symbols. The nearest come first.
_LONGEST_SEARCHED = 2**14  # A longer container is a data set.
_READS_ALL = {"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"}
_ABSENT = object()


def _is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, it runs none of the value's code."""
    return issubclass(type(value), kinds)


def _class_of(value: Any) -> type:
    """A class stands for itself."""
    return value if _is_a(value, type) else type(value)


def _package(value: object) -> str:
    return str(getattr(_class_of(value), "__module__", "builtins")).partition(".")[0]


def _attributes(owner: object) -> dict[str, object]:
    found = {}
    with contextlib.suppress(Exception):  # It has slots alone, or is a proxy.
        found.update(vars(owner) if _is_a(owner, type) else object.__getattribute__(owner, "__dict__"))
    for kind in type(owner).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(owner)
    return {name: value for name, value in found.items() if not name.startswith("__") or name == "__wrapped__"}


def _entries(holder: Any) -> dict[Any, object]:
    """What it holds now, and may not hold later."""
    if _is_a(holder, dict):
        with contextlib.suppress(KeyError):  # An `OrderedDict` no longer finds a symbolic key.
            return dict.copy(holder)
        return dict(dict.items(holder))
    if _is_a(holder, types.MappingProxyType):
        return dict(holder)
    if _is_a(holder, _SEQUENCES):
        return dict(enumerate(list(holder)))
    if _is_a(holder, queue.Queue):  # By identity, as entries move while another thread takes some.
        return {id(entry): entry for entry in list(holder.queue)}
    if _is_a(holder, (np.ndarray, bytearray)):
        flat = np.asarray(holder).ravel("K")
        if flat.dtype.hasobject:
            return dict(enumerate(flat.tolist()))
        checksums = [zlib.crc32(part.view(np.uint8).data) for part in (flat, np.ravel(np.ma.getmask(holder)))]
        return {"data": str(checksums), "shape": str(np.shape(holder))}
    if _is_a(holder, types.FunctionType):
        found = {}
        for position, cell in enumerate(holder.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is empty.
                found[position] = cell.cell_contents
        return found
    return _attributes(holder)


def _fixed_parts(value: Any) -> tuple[object, ...]:
    """What it holds for good."""
    if _is_a(value, (tuple, frozenset)):
        return tuple(value)
    if _is_a(value, types.MethodType):
        return value.__self__, value.__func__
    if _is_a(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if _is_a(value, slice):
        return value.start, value.stop, value.step
    return ()


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _ATOMS and repr(old) == repr(new))


class _Snapshot(NamedTuple):
    holder: Any
    entries: dict[Any, object]

    def changes(self) -> dict[Any, object]:
        """By key, what the holder has now in the place of something else."""
        old, new = self.entries, _entries(self.holder)
        if len(old) == len(new) and all(map(operator.is_, [*old, *old.values()], [*new, *new.values()])):
            return {}
        changed = {key: value for key, value in new.items() if not _is_same(old.get(key, _ABSENT), value)}
        return changed | {key: _ABSENT for key in old if key not in new}

    def is_reordered(self) -> bool:
        return _is_a(self.holder, dict) and list(self.entries) != list(_entries(self.holder))


def _walk(roots: Iterable[object], parts: Callable[[Any], Iterable[object]]) -> Iterator[object]:
    """The roots, their parts and so on, nearest first. Each is opened once."""
    waiting = collections.deque(roots)
    opened: dict[int, object] = {}
    while waiting:
        value = waiting.popleft()
        yield value
        if type(value) not in _ATOMS and id(value) not in opened:
            opened[id(value)] = value
            waiting.extend(parts(value))


def _has_state(value: object) -> bool:
    """Whether it is a container, or an object or a class of the user's or of a library's."""
    if _is_a(value, (dict, *_SEQUENCES, types.SimpleNamespace)):
        return True
    return _package(value) not in _CLOSED and not _is_a(value, (tuple, enum.Enum, enum.EnumType))


def _may_be_written(value: Any) -> bool:
    """Whether it is a buffer, or a read-only view of one or of a dict."""
    if _is_a(value, np.ndarray):
        return value.flags.writeable or _may_be_written(value.base)
    return _is_a(value, (bytearray, types.MappingProxyType))


def _classes(value: object) -> Iterable[type]:
    """Those from which it inherits attributes."""
    return [base for base in _class_of(value).__mro__ if _package(base) not in _CLOSED]


class Watch:
    """Tells when what a function's traces have read from an object that is no pytree has changed."""

    def __init__(self) -> None:
        self.snapshots: dict[int, _Snapshot] = {}
        self._read: dict[int, set[object]] = {}  # Of these holders, only these attributes are watched.
        self._opened: set[int] = set()  # The holders whose parts are watched too.
        # What tracing itself changes, such as a counter or a cache, is not watched: some of a holder's keys, or all.
        self._own: dict[int, set[object]] = {}
        self._filled: dict[tuple[int, object], object] = {}  # What it has put where nothing was, such as a default.
        self._caches: set[int] = set()  # The dicts that it fills by other keys than names. Others may add to those.
        self._unwatched: list[_Snapshot] = []  # Kept, so that no other holder takes their `id`.
        self._listener = Listener(self._note)

    @contextlib.contextmanager
    def tracing(self, statics: Iterable[object]) -> Iterator[None]:
        """Around a trace of a function that is given these static values."""
        self._listener = Listener(self._note)
        try:
            for key, read in list(self._read.items()):
                holder, before = self.snapshots[key]
                unread = {name: value for name, value in _entries(holder).items() if name not in read}
                self.snapshots[key] = _Snapshot(holder, unread | {name: before[name] for name in before.keys() & read})
            for key in list(self._read):
                if not self._listener.hears(self.snapshots[key].holder):
                    self._note(self.snapshots[key].holder, "__dict__")
            constants = list(_walk(statics, _constant_parts))
            self._add(filter(_is_plain_object, constants))
            # Unlike a static field, a partial is not compared by what it holds.
            for value in _walk((one for one in constants if _is_a(one, functools.partial)), _constant_parts):
                if _is_a(value, (dict, list)):
                    self._watch(value)
            yield
        finally:
            self._listener.close()
            for snapshot in list(self.snapshots.values()):
                self._accept_changes(snapshot)

    def _accept_changes(self, snapshot: _Snapshot) -> None:
        """For what a trace has changed. An entry that it has only filled in may stay so, or be emptied again."""
        key = id(snapshot.holder)
        changed = snapshot.changes()
        if not all(type(name) is str for name in changed):
            if not _is_a(snapshot.holder, dict):
                self._unwatched.append(self.snapshots.pop(key))
                return
            self._caches.add(key)
        for name, value in changed.items():
            was_empty = snapshot.entries.get(name) is None and not _is_a(value, compat.Tracer)
            if not (was_empty and _is_same(self._filled.setdefault((key, name), value), value)):
                self._own[key].add(name)

    def _add(self, values: Iterable[object]) -> None:
        for _ in _walk(values, self._open):
            pass

    def _watch(self, holder: object) -> None:
        if id(holder) not in self._own:
            self._own[id(holder)] = set()
            self.snapshots[id(holder)] = _Snapshot(holder, _entries(holder))

    def _open(self, value: Any) -> Iterable[object]:
        if id(value) in self._opened or not (_may_be_written(value) or _has_state(value)):
            return _fixed_parts(value)
        self._opened.add(id(value))
        self._watch(value)
        snapshot = self.snapshots.get(id(value)) or _Snapshot(value, {})
        if _is_a(value, (dict, *_SEQUENCES)):  # A subclass may have attributes too.
            return *snapshot.entries.values(), getattr(value, "__dict__", None), *_classes(value)
        if _may_be_written(value) or not self._listener.hears(value):
            return *snapshot.entries.values(), *_classes(value)
        self._read[id(value)] = set()
        return _classes(value)

    def _note(self, owner: object, name: str) -> None:
        read = self._read.get(id(owner))
        if read is None or name in read:
            return
        entries = self.snapshots[id(owner)].entries
        if name in _READS_ALL:
            self._read.pop(id(owner), None)
            self._add(entries.values())
        else:
            read.add(name)
            self._add([entries.get(name)])

    def change(self) -> str:
        """Words for something that has changed, if anything has."""
        for key, snapshot in list(self.snapshots.items()):
            changed = snapshot.changes()
            for name in (changed.keys() - self._own[key]) & self._read.get(key, changed.keys()):
                if (key, name) in self._filled:
                    is_news = not _is_same(self._filled[key, name], changed[name])
                else:
                    is_news = name in snapshot.entries or key not in self._caches
                if is_news:
                    return f"the entry {name!r} of a {_class_of(snapshot.holder).__name__}"
            if not (changed or self._own[key]) and snapshot.is_reordered():
                return f"the order of a {type(snapshot.holder).__name__}"
        return ""


def _is_frozen(value: object) -> bool:
    """Whether it is a frozen dataclass that is hashed by its fields."""
    kind = type(value)
    return getattr(getattr(kind, "__dataclass_params__", None), "frozen", False) and kind.__hash__ != object.__hash__


def _constant_parts(value: Any) -> Iterable[object]:
    """Of a static value that is compared by them, or by its identity alone."""
    if _is_a(value, functools.partial) and _is_a(value.func, types.MethodType):
        return _fixed_parts(value)[1:]
    if _is_a(value, (dict, list)) or (_is_frozen(value) and _has_state(value)):
        return _entries(value).values()
    return _fixed_parts(value)


def _is_plain_object(value: object) -> bool:
    """A class, such as that of a named tuple, is no such object: like a global, it is read only by a trace."""
    if _is_a(value, (dict, list, type)) or _is_frozen(value) or _package(value) in ("equinox", "flax"):
        return False
    return _has_state(value)


def _all_parts(value: Any) -> Iterable[object]:
    """Wherever a size may hide."""
    if _is_a(value, (compat.Tracer, jax.ShapeDtypeStruct, ShapedArray)):
        return getattr(value, "shape", ())
    if _is_a(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else ()
    if _is_a(value, jax.tree_util.PyTreeDef):
        return value.node_data(), *value.children()
    if compat.is_jaxpr(value):
        return [var.aval for eqn in value.eqns for var in (*eqn.invars, *eqn.outvars)]
    if _is_a(value, types.FunctionType):
        return *_entries(value).values(), value.__defaults__
    if _is_a(value, dict):
        return *value, *value.values()
    return _entries(value).values() if _has_state(value) and not _is_a(value, type) else _fixed_parts(value)


def atoms(roots: Iterable[object]) -> list[object]:
    """The symbols, numbers, strings and types that the roots hold, at any depth."""
    found = itertools.islice(_walk(roots, _all_parts), 16 * _MOST_SEARCHED)
    return [value for value in found if type(value) in _ATOMS or _is_a(value, (np.number, type)) or is_symbol(value)]


def holds_symbol(function: object) -> bool:
    """Whether it can reach one, other than through a module's globals. Any wrapper is looked into."""

    def parts(value: object) -> Iterable[object]:
        if _is_a(value, (compat.Tracer, np.ndarray)) or compat.is_jaxpr(value):
            return _all_parts(value)
        return () if _is_global(value) or _is_a(value, types.FrameType) else gc.get_referents(value)

    return any(map(is_symbol, _walk([function], parts)))


def _is_global(value: object) -> bool:
    if _is_a(value, type):
        return "<locals>" not in _class_of(value).__qualname__
    return _is_a(value, types.ModuleType) or _is_namespace(value) or value is vars(builtins)


def is_symbol(value: object) -> TypeGuard[Dim | Number]:
    return _is_a(value, (Dim, Number))


def _is_namespace(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value


class Surroundings:
    """What a function can reach from its arguments, closures and the globals of the user's modules, before it runs."""

    def __init__(self, statics: Iterable[object]) -> None:
        self._snapshots: dict[int, _Snapshot] = {}
        self._globals: list[dict[str, object]] = []
        for roots in (statics, self._globals):
            for _ in _walk(roots, self._open):
                if len(self._snapshots) >= _MOST_SEARCHED:
                    break

    def _open(self, value: Any) -> Iterable[object]:
        if id(value) in self._snapshots:
            return ()
        if _is_a(value, queue.Queue):
            self._snapshots[id(value)] = _Snapshot(value, _entries(value))
            return ()
        if _is_a(value, types.ModuleType):
            return [vars(value)] if blame.is_own_code(vars(value)) else ()
        is_function = _is_a(value, types.FunctionType)
        if not (is_function or _has_state(value)):
            is_wrapper = callable(value) and not _is_a(value, type)  # As what `jit` returns.
            return *_fixed_parts(value), *(_attributes(value).values() if is_wrapper else ())
        if _is_a(value, (dict, *_SEQUENCES)) and len(value) > _LONGEST_SEARCHED:
            return ()
        entries = _entries(value)
        self._snapshots[id(value)] = _Snapshot(value, entries)
        if _is_namespace(value):
            return [inner for name, inner in entries.items() if not name.startswith("__")]
        if is_function:
            self._globals += [value.__globals__] if blame.is_own_code(value.__globals__) else []
            return *entries.values(), vars(value), value.__defaults__, value.__kwdefaults__
        return *itertools.islice(entries.values(), 256), *_classes(value)

    def take_back(self, scope: object) -> bool:
        """Undo what the function did to each holder in which it left a symbol of that scope, or an array of its shapes.

        Returns whether it left a size.
        """
        kept = False
        for snapshot in self._snapshots.values():
            changes = snapshot.changes()
            tainted = [key for key, value in changes.items() if self._holds_symbol((key, value), scope, arrays=True)]
            if tainted:
                kept |= self._holds_symbol(changes, scope, arrays=False)
                _undo(snapshot, tainted if _is_namespace(snapshot.holder) else changes, tainted)
        return kept

    def _holds_symbol(self, root: object, scope: object, *, arrays: bool) -> bool:
        def parts(value: object) -> Iterable[object]:
            is_skipped = id(value) in self._snapshots or (_is_a(value, compat.Tracer) and not arrays)
            return () if is_skipped else _all_parts(value)

        found = itertools.islice(_walk([root], parts), _MOST_SEARCHED)
        return any(is_symbol(value) and value.scope is scope for value in found)


def _undo(snapshot: _Snapshot, changed: Iterable[Any], tainted: list[Any]) -> None:
    """Other threads may add to a list or set a global meanwhile, so those lose only their `tainted` entries."""
    holder, before = snapshot
    if _is_a(holder, queue.Queue):
        with holder.mutex:
            positions = [position for position, entry in enumerate(holder.queue) if id(entry) in tainted]
            for position in reversed(positions):
                del holder.queue[position]
            holder.unfinished_tasks -= len(positions)
            holder.not_full.notify(len(positions))
    elif _is_a(holder, (dict, set)) and not _is_namespace(holder):
        holder.clear()  # A symbolic key no longer has the hash under which it was stored.
        holder.update(before if _is_a(holder, dict) else before.values())
    elif _is_a(holder, (list, collections.deque)) and any(key in before for key in changed):
        holder.clear()  # Its entries may have moved.
        holder.extend(before.values())
    elif _is_a(holder, (dict, list, collections.deque)):
        for key in reversed(tainted):
            if key in before:
                holder[key] = before[key]
            else:
                del holder[key]
    else:
        for key in changed:
            owner, name = (holder.__closure__[key], "cell_contents") if type(key) is int else (holder, key)
            base = type if _is_a(owner, type) else object
            if key in before:
                base.__setattr__(owner, name, before[key])
            else:
                base.__delattr__(owner, name)
