"""The three ways to read a source: by index, by a new iterator for each epoch, and by one iterator for good."""

import abc
import collections
import contextlib
import inspect
import json
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import jax

from raggedshard._batch.containers import adopt
from raggedshard._batch.joined import Columns
from raggedshard._batch.ragged import Ragged
from raggedshard._core.errors import RaggedError
from raggedshard._feed import identity
from raggedshard._feed.contents import Contents, contents_of
from raggedshard._feed.identity import Identity
from raggedshard._feed.order import Turn, shuffled
from raggedshard._interop.sources.source_items import comes_from, copied, digest

_BLOCK = 1024  # Places that are shuffled at a time.
_USED_UP = (
    "The source is an iterator, or wraps one, and an earlier pass has used it up. For several epochs, pass a "
    "sequence, or an object whose __iter__ starts afresh; to go on where a pass was left, pass iter(source)."
)


class Mark(NamedTuple):
    """After an iterator had given `place` items: its own state, or else a digest of the last, in JSON's types."""

    place: int = 0
    state: dict[str, Any] | None = None


class Cursor(NamedTuple):
    """The place in the epoch's order at which a process goes on, and a mark at or before it."""

    place: int = 0
    mark: Mark = Mark()


class Entry(NamedTuple):
    place: int
    position: int  # In the source.
    item: object


Entries = Generator[Entry, None, None]


@contextlib.contextmanager
def _reading(position: int) -> Iterator[None]:
    try:
        yield
    except StopIteration as error:
        raise RaggedError(f"The source raised StopIteration for item {position}, which is within its len().") from error
    except Exception as error:
        error.add_note(f"raggedshard: raised by the source for item {position}.")
        raise


class Source(abc.ABC):
    length: int | None = None  # If every epoch is known to have this many items.
    once = False  # Whether it has only one epoch.
    sparse = False  # Whether it gives `None` for an item that was filtered out.

    def __init__(self, source: object) -> None:
        self._given = source
        self._source = adopt(source, "The source")
        if comes_from(source, "datasets"):
            from raggedshard._interop.sources.hugging_face import items_of  # It imports Arrow.

            self._source = items_of(source)

    @property
    def forks(self) -> bool:
        """Whether reading an epoch's first item may fork this process.

        It may if the source is a PyTorch `DataLoader` with worker processes, or an object or generator that names one.
        """
        data = sys.modules.get("torch.utils.data")
        if data is None:
            return False
        named = [self._given, *getattr(self._given, "__dict__", {}).values()]
        frame = self._given.gi_frame if inspect.isgenerator(self._given) else None
        if frame is not None:
            named += [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        return any(isinstance(value, data.DataLoader) and value.num_workers > 0 for value in named)

    @abc.abstractmethod
    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        """This process's items, from the cursor to the end of the epoch."""

    def mark(self) -> Mark:
        """As of the last entry."""
        return Mark()

    def opening(self) -> int | None:
        """If the order is the source's own, a digest of this epoch's first item."""
        return None

    def identity(self) -> Identity:
        """What tells this source from another without loading from it."""
        return identity.of_iterable(self._given)

    def contents(self) -> Contents:
        """Of what it holds in memory, which may take a few seconds to read."""
        return contents_of(self._given if comes_from(self._given, "datasets") else self._source)

    def seek(self, cursor: Cursor) -> None:
        """Get ready to go on from a restored cursor."""
        return

    def delivered(self, cursor: Cursor) -> None:
        """The items before the cursor have reached the caller."""
        return


class Indexed(Source):
    def __init__(self, source: Any, shuffle: bool, seed: int) -> None:
        super().__init__(source)
        self._shuffle = shuffle
        self._seed = seed
        self._in_memory = type(source) in identity.IN_MEMORY  # A subclass may load its items.
        self.sparse = comes_from(source, "grain")
        self.places = len(source)
        self.length = None if self.sparse else self.places

    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        if len(self._source) != self.places:
            raise RaggedError(f"The source had {self.places} items and now has {len(self._source)}. Make a new Loader.")
        for start in range(cursor.place, self.places, _BLOCK):
            places = [p for p in range(start, min(start + _BLOCK, self.places)) if turn.first_from(p) == p]
            positions = shuffled(places, self.places, self._seed, epoch) if self._shuffle else places
            for place, position in zip(places, positions):
                with _reading(position):
                    item = self._source[position]
                if item is not None or not self.sparse:
                    yield Entry(place, position, item if self._in_memory else copied(item))

    def identity(self) -> Identity:
        found = identity.of_sequence(self._given)
        if "sample" not in found and isinstance(self._source, (Ragged, Columns, *identity.IN_MEMORY)):
            return {**found, "items": identity.sample(self._source)}
        return found

    def seek(self, cursor: Cursor) -> None:
        if cursor.place > self.places:
            raise RaggedError(f"The loader state is {cursor.place} items into a source that has only {self.places}.")


def _as_json(state: object) -> object:
    """Raises for a key that JSON would turn into a string."""
    keys = (step for path, _ in jax.tree.leaves_with_path(state, lambda node: not node) for step in path)
    if any(isinstance(step, jax.tree_util.DictKey) and not isinstance(step.key, str) for step in keys):
        raise TypeError("A key is no string.")
    return json.loads(json.dumps(state))


class _Tape:
    """An iterator, and how many items it has given."""

    def __init__(self, iterator: Any, released_digest: Callable[[int], int] | None = None) -> None:
        self.iterator = iterator
        self.place = 0
        self._released_digest = released_digest or (lambda _: None)
        self.opening: int | None = None
        self._last: object = None
        self._stateful = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")

    def mark(self) -> Mark:
        if self._stateful:
            state = self.iterator.get_state()
            with contextlib.suppress(TypeError, ValueError):
                return Mark(self.place, {"hex": state.hex()} if isinstance(state, bytes) else {"json": _as_json(state)})
        return Mark(self.place, {"digest": digest(self._last, thorough=True)})

    def wind(self, mark: Mark) -> bool:
        if not self._stateful or mark.state is None or "digest" in mark.state:
            return False
        self.iterator.set_state(
            bytes.fromhex(mark.state["hex"]) if "hex" in mark.state else deepcopy(mark.state["json"])
        )
        self.place = mark.place
        return True

    def entries(self, cursor: Cursor, turn: Turn) -> Entries:
        end = object()
        expected = (cursor.mark.state or {}).get("digest")
        while True:
            place = self.place
            with _reading(place):
                item = next(self.iterator, end)
            if item is end:
                if place < cursor.place:
                    raise RaggedError(
                        f"The loader state is {cursor.place} items into a source that ends after {place}."
                    )
                return
            self.place = place + 1
            self._last = item
            if place == 0:
                self.opening = digest(item, thorough=True)
            changed = self.place == cursor.mark.place and expected not in (None, digest(item, thorough=True))
            if changed and expected != digest(item) and expected != self._released_digest(place):  # As released.
                raise RaggedError(
                    f"The loader state is from another source, or this one is random: its item {place} has changed, so "
                    "items could be skipped or seen twice. Seed it and set its epoch as before, or pass a sequence and "
                    "shuffle=True."
                )
            if place >= cursor.place and turn.first_from(place) == place:
                yield Entry(place, place, copied(item))


class _Iterated(Source):
    _tape = _Tape(iter(()))

    def mark(self) -> Mark:
        return self._tape.mark()

    def opening(self) -> int | None:
        return self._tape.opening


class Reiterable(_Iterated):
    _gave_items = False
    _previous: Callable[[], object] = staticmethod(
        lambda: None
    )  # The last pass's iterator, if the source holds on to it.

    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        tape = self._tape = _Tape(iter(self._source), getattr(self._source, "released_digest", None))
        try:
            repeated = inspect.isgenerator(tape.iterator) and tape.iterator is self._previous()
            if not repeated:
                tape.wind(cursor.mark)
                yield from tape.entries(cursor, turn)
            if repeated or (self._gave_items and not tape.place):
                raise RaggedError(_USED_UP)
        finally:
            self._gave_items |= tape.place > 0
            if inspect.isgenerator(tape.iterator):
                self._previous = weakref.ref(tape.iterator)
            if comes_from(tape.iterator, "grain"):  # It has threads of its own.
                getattr(tape.iterator, "close", lambda: None)()
            tape.iterator = None


class OneShot(_Iterated):
    """What was read ahead is kept until it is delivered, since it cannot be read again."""

    once = True

    def __init__(self, source: Iterator[object]) -> None:
        super().__init__(source)
        self._tape = _Tape(iter(source))
        self._delivered = 0
        self._ahead: collections.deque[Entry] = collections.deque()
        self._error: Exception | None = None

    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        if cursor.place < self._delivered:
            raise RaggedError(_USED_UP)
        yield from [entry for entry in self._ahead.copy() if entry.place >= cursor.place]
        if self._error is not None:
            raise self._error
        try:
            for entry in self._tape.entries(cursor, turn):
                self._ahead.append(entry)
                yield entry
        except GeneratorExit:
            raise
        except BaseException as error:  # A generator that has raised would look exhausted to the next pass.
            self._error = error if isinstance(error, Exception) else RaggedError("The source was interrupted.")
            self._error.add_note("raggedshard: to go on, restore this Loader's state() into one over a fresh iterator.")
            raise

    def seek(self, cursor: Cursor) -> None:
        if self._tape.wind(cursor.mark):
            self._ahead.clear()
            self._delivered = cursor.place
            self._error = None
        elif cursor.place < self._delivered:
            raise RaggedError(
                f"The loader state is {cursor.place} items into an iterator that has given {self._delivered} and "
                "cannot go back. Restore it into a Loader over a fresh iterator."
            )

    def delivered(self, cursor: Cursor) -> None:
        self._delivered = cursor.place
        while self._ahead and self._ahead[0].place < cursor.place:
            self._ahead.popleft()


def open_source(source: Any, shuffle: bool, seed: int) -> Source:
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    # The iterable data sets of PyTorch and of Hugging Face inherit a `__getitem__` that gives no item.
    indexed &= not any(base.__name__ == "IterableDataset" for base in type(source).__mro__)
    if isinstance(source, (str, bytes, Mapping)) or not (indexed or isinstance(source, Iterable)):
        raise RaggedError(
            f"The source is a {type(source).__name__}. Pass a sequence or an iterable of items; for a dict of "
            "splits or of columns, pass one split or a list of rows."
        )
    if indexed:
        return Indexed(source, shuffle, seed)
    if shuffle:
        raise RaggedError(
            f"shuffle=True needs a source with len() and indexing, and a {type(source).__name__} has none. "
            "Pass list(source), or shuffle in the source itself."
        )
    return OneShot(source) if isinstance(source, Iterator) else Reiterable(source)
