"""What `rs.jit` notices while it traces: arguments that are changed in vain, and numbers that force compiles."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.leaves import is_array
from raggedshard._jax import compat
from raggedshard._sharded.contents import Call, Entry, contents

_PATIENCE = 4
_MOST_NAMED = 5


def _is_number(value: object) -> bool:
    if type(value) is tuple:
        return bool(value) and all(map(_is_number, value))
    return isinstance(value, (int, float, complex))


def _is_same(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new) or is_array(old):
        return old is new
    try:
        return bool(old == new)
    except Exception:  # It holds arrays, say.
        return False


def _changed(before: dict[str, Entry], after: dict[str, Entry]) -> list[str]:
    """The paths that differ, apart from caches that were filled."""
    paths = []
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if old and new and _is_same(old.value, new.value):
            continue
        held_data = old and (_is_number(old.value) or is_array(old.value))
        if held_data or not (new or before[path]).is_private or (new and isinstance(new.value, compat.Tracer)):
            paths.append(path)
    return paths


class Notices:
    """The warnings of one jitted function. Each path is named once."""

    def __init__(self) -> None:
        self._numbers: Cache[dict[str, set[str]]] = Cache(64)  # By the arrays' types, and then by path.
        self._named: set[tuple[str, str]] = set()
        self._pending: list[str] = []

    def issue(self) -> None:
        """After the call, so that a warning points at the caller."""
        while self._pending:
            errors.warn(self._pending.pop(0))

    def _note(self, paths: Sequence[str], message: str) -> None:
        new = [path for path in paths if (message, path) not in self._named]
        if new:
            self._named.update((message, path) for path in new)
            more = f" and {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
            self._pending.append(message.format(", ".join(new[:_MOST_NAMED]) + more))

    def note_numbers(self, call: Call, arrays: Sequence[jax.Array]) -> None:
        """Called for each trace. Numbers that change along with the shapes cost no compile of their own."""
        seen = self._numbers.get(tuple((array.shape, array.dtype) for array in arrays), dict)
        restless = []
        for path, entry in contents(call, mutable=False).items():
            if not _is_number(entry.value):
                continue
            values = seen.setdefault(path, set())
            if len(values) < _PATIENCE:
                values.add(repr(entry.value))
                if len(values) == _PATIENCE:
                    restless.append(path)
        self._note(
            restless,
            "rs.jit compiles again for each new value of {}, since Python numbers are static. Make it an array, "
            "as with jnp.asarray, and every value shares one program.",
        )

    @contextlib.contextmanager
    def watching(self, call: Call) -> Iterator[None]:
        before = contents(call, mutable=True)
        fresh = set(_changed(before, contents(call, mutable=True)))  # Some pytrees make their leaves as they flatten.
        yield
        paths = [path for path in _changed(before, contents(call, mutable=True)) if path not in fresh]
        containers = {path[:end] for path in paths for end, letter in enumerate(path) if letter in ".["}
        self._note(
            [path for path in paths if path not in containers],
            "The function changes {} in place, but under rs.jit only Flax NNX objects are changed for the caller. "
            "Return the new value instead.",
        )
