"""The three ways to read a source: by index, by a new iterator for each epoch, and by one iterator for good."""

import abc
import collections
import contextlib
import inspect
import json
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import is_array, is_inexact, is_key
from raggedshard._feed.order import Turn, shuffled

_BLOCK = 1024  # Places that are shuffled at a time.
_SAMPLED = 16


class Mark(NamedTuple):
    """An iterator's own state, in JSON's types, after it had given `place` items."""

    place: int = 0
    state: Any = None


class Cursor(NamedTuple):
    """The place in the epoch's order at which a process goes on, and a mark at or before it."""

    place: int = 0
    mark: Mark = Mark()


class Entry(NamedTuple):
    place: int
    position: int  # In the source.
    item: Any


Entries = Generator[Entry, None, None]


def _from(source: Any, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(source).__mro__)


@contextlib.contextmanager
def _reading(position: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"raggedshard: raised by the source for item {position}.")
        raise


class Source(abc.ABC):
    length: int | None = None  # If every epoch is known to have this many items.
    once = False  # Whether it has only one epoch.

    def __init__(self, source: Any) -> None:
        self._source = source

    @abc.abstractmethod
    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        """This process's items, from the cursor to the end of the epoch."""

    def mark(self) -> Mark:
        """As of the last entry."""
        return Mark()

    def identity(self) -> dict[str, Any]:
        """What tells this source from another without loading from it."""
        source = self._source
        return {"type": source.__name__ if inspect.isgenerator(source) else type(source).__name__}

    def seek(self, cursor: Cursor) -> None:
        """Get ready to go on from a restored cursor."""
        return

    def delivered(self, cursor: Cursor) -> None:
        """The items before the cursor have reached the caller."""
        return


class Indexed(Source):
    def __init__(self, source: Any, shuffle: bool, seed: int) -> None:
        super().__init__(source)
        self._shuffle, self._seed = shuffle, seed
        self._sparse = _from(source, "grain")  # It gives `None` for an item that was filtered out.
        self.places = len(source)
        self.length = None if self._sparse else self.places

    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        if len(self._source) != self.places:
            raise RaggedError(f"The source had {self.places} items and now has {len(self._source)}. Make a new Loader.")
        for start in range(cursor.place, self.places, _BLOCK):
            places = [p for p in range(start, min(start + _BLOCK, self.places)) if turn.first_from(p) == p]
            positions = shuffled(places, self.places, self._seed, epoch) if self._shuffle else places
            for place, position in zip(places, positions):
                with _reading(position):
                    item = self._source[position]
                if item is not None or not self._sparse:
                    yield Entry(place, position, item)

    def identity(self) -> dict[str, Any]:
        source, sampled = self._source, range(0, self.places, -(-self.places // _SAMPLED) or 1)
        if isinstance(source, (list, tuple, range, np.ndarray)):
            return {"type": "sequence", "length": self.places, "sample": _digest([source[i] for i in sampled])}
        if _from(source, "datasets") and source.format["type"] != "custom":  # A transform may be random.
            columns = [name for name in source.column_names if not hasattr(source.features[name], "decode")]
            rows = source.with_format("numpy", columns=columns)
            return {"type": "datasets", "length": self.places, "sample": _digest([rows[i] for i in sampled])}
        return {"type": "grain" if self._sparse else type(source).__name__, "length": self.places}

    def seek(self, cursor: Cursor) -> None:
        if cursor.place > self.places:
            raise RaggedError(f"The loader state is {cursor.place} items into a source that has only {self.places}.")


def _digest(items: list[Any]) -> int:
    """Of shapes, strings and leading values. Floats count roughly, as another machine may round them otherwise."""
    facts = []
    for leaf in jax.tree.leaves(items):
        if isinstance(leaf, str):
            facts.append(str(leaf))
        elif isinstance(leaf, (int, float)) or (is_array(leaf) and not is_key(leaf.dtype)):
            values = np.asarray(leaf)
            if values.dtype.kind != "O":
                first = values.flat[:4].tolist()
                facts.append((values.shape, [f"{x:.2g}" for x in first] if is_inexact(values.dtype) else first))
    return zlib.crc32(json.dumps(facts, default=str).encode())


class _Tape:
    """An iterator, and how many items it has given."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.place = iterator, 0
        self.stateful = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")

    def mark(self) -> Mark:
        if self.stateful:
            state = self.iterator.get_state()  # pyright: ignore[reportAttributeAccessIssue]
            with contextlib.suppress(TypeError, ValueError):  # Without it, resuming reads up to the place.
                stored = {"hex": state.hex()} if isinstance(state, bytes) else {"json": json.loads(json.dumps(state))}
                return Mark(self.place, stored)
        return Mark()

    def wind(self, mark: Mark) -> bool:
        if not self.stateful or mark.state is None:
            return False
        state = bytes.fromhex(mark.state["hex"]) if "hex" in mark.state else json.loads(json.dumps(mark.state["json"]))
        self.iterator.set_state(state)  # pyright: ignore[reportAttributeAccessIssue]
        self.place = mark.place
        return True

    def entries(self, start: int, turn: Turn) -> Entries:
        end = object()
        while True:
            place = self.place
            with _reading(place):
                item = next(self.iterator, end)
            if item is end:
                if place < start:
                    raise RaggedError(f"The loader state is {start} items into a source that ends after {place}.")
                return
            self.place += 1
            if place >= start and turn.first_from(place) == place:
                yield Entry(place, place, _copied(item))


def _copied(item: Any) -> Any:
    """An iterator may fill one buffer again for its next item, before this one is packed."""
    if type(item) is np.ndarray:
        return item.copy()
    leaves, treedef = jax.tree.flatten(item)
    return treedef.unflatten(
        leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone() if _from(leaf, "torch") else leaf
        for leaf in leaves
    )


class Reiterable(Source):
    _tape = _Tape(iter(()))

    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        tape = self._tape = _Tape(iter(self._source))
        try:
            tape.wind(cursor.mark)
            yield from tape.entries(cursor.place, turn)
        finally:
            self._tape = Reiterable._tape
            if _from(tape.iterator, "grain"):  # It has threads of its own.
                getattr(tape.iterator, "close", lambda: None)()

    def mark(self) -> Mark:
        return self._tape.mark()


class OneShot(Source):
    """What was read ahead is kept until it is delivered, since it cannot be read again."""

    once = True

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._tape, self._delivered = _Tape(source), 0
        self._ahead: collections.deque[Entry] = collections.deque()
        self._error: Exception | None = None

    def entries(self, epoch: int, cursor: Cursor, turn: Turn) -> Entries:
        if cursor.place < self._delivered:
            raise RaggedError(
                "The source is an iterator, and an earlier pass has used it up. For several epochs, pass a sequence, "
                "or an object whose __iter__ starts afresh."
            )
        yield from [entry for entry in self._ahead.copy() if entry.place >= cursor.place]
        if self._error is not None:
            raise self._error
        try:
            for entry in self._tape.entries(cursor.place, turn):
                self._ahead.append(entry)
                yield entry
        except Exception as error:
            error.add_note("raggedshard: to go on, restore this Loader's state() into one over a fresh iterator.")
            self._error = error
            raise

    def mark(self) -> Mark:
        return self._tape.mark()

    def seek(self, cursor: Cursor) -> None:
        if self._tape.wind(cursor.mark):
            self._ahead.clear()
            self._delivered, self._error = cursor.place, None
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
    # The streaming data sets of PyTorch and of Hugging Face inherit a `__getitem__` that gives no item.
    indexed &= not any(base.__name__ == "IterableDataset" for base in type(source).__mro__)
    if isinstance(source, (str, bytes, Mapping)) or not (indexed or isinstance(source, Iterable)):
        raise RaggedError(
            f"The source is a {type(source).__name__}. Pass a sequence or an iterable of items; for a dict of "
            "splits or of columns, pass one split or a list of rows."
        )
    if _from(source, "datasets"):
        source = _as_arrays(source)
    if indexed:
        return Indexed(source, shuffle, seed)
    if shuffle:
        raise RaggedError(
            f"shuffle=True needs a source with len() and indexing, and a {type(source).__name__} has none. "
            "Pass list(source), or shuffle in the source itself."
        )
    return OneShot(source) if isinstance(source, Iterator) else Reiterable(source)


def _as_arrays(dataset: Any) -> Any:
    """By default Hugging Face gives a sequence as a Python list, which would be a pytree of scalars."""
    if not hasattr(dataset, "with_format"):
        return dataset
    if not hasattr(dataset, "format"):
        return dataset if getattr(dataset, "_formatting", None) else dataset.with_format("numpy")
    form = dataset.format
    return dataset if form["type"] else dataset.with_format("numpy", form["columns"], form["output_all_columns"])
