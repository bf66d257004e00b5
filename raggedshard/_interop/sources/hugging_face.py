"""The data sets of Hugging Face, and their columns. Its own NumPy format would change dtypes and nulls."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raggedshard._interop.sources.rows import ArrowType, Converter, Path, from_arrow
from raggedshard._interop.sources.source_items import comes_from, copied, digest, sampled

_NEARBY = 100  # Rows of a stream in which a filled list is sought, to tell what an empty one is a list of.
_ROWS = 100  # That are read from a table at a time. Stored states depend on it.


class _Part(NamedTuple):
    """A data set, or its column at `keys`."""

    dataset: Any
    keys: tuple[str, ...]

    @classmethod
    def of(cls, source: Any) -> "_Part":
        keys: tuple[str, ...] = ()
        while comes_from(source, "datasets") and hasattr(source, "column_name"):
            keys = (source.column_name, *keys)
            source = source.source
        return cls(source, keys)

    @property
    def columns(self) -> list[str]:
        form = self.dataset.format
        return list(self.keys[:1]) or (self.dataset.column_names if form["output_all_columns"] else form["columns"])

    @property
    def kind(self) -> ArrowType:
        """Its Arrow type, if that is known."""
        if not self.dataset.features:
            return None
        return functools.reduce(lambda kind, key: kind.field(key).type, self.keys, self.dataset.features.type)

    def pick(self, row: Any) -> object:
        if not isinstance(row, dict):  # An Arrow table.
            row = {name: from_arrow(row[name][0]) for name in self.keys[:1] or row.column_names}
        return functools.reduce(lambda value, key: value and value[key], self.keys, row)


def _is_encoded(feature: Any) -> bool:
    """Whether it needs decoding, as an image does. Arrow's rows are much faster to read, but are not decoded."""
    if isinstance(feature, (dict, list, tuple)):
        return any(map(_is_encoded, feature.values() if isinstance(feature, dict) else feature))
    return _is_encoded(feature.feature) if hasattr(feature, "feature") else hasattr(feature, "decode_example")


class Rows:
    """The items of a `Dataset` or a `Column`."""

    def __init__(self, part: _Part) -> None:
        is_encoded = _is_encoded([part.dataset.features[name] for name in part.columns])
        self._part = part
        self._rows = part.dataset.with_format(None if is_encoded else "arrow", part.columns)
        self._converter = Converter(part.kind, self._filled)

    def _filled(self, path: Path) -> Iterator[object]:
        """All rows, cut down to the column that has `path` in it, less those where that is an empty list."""
        name = (*self._part.keys, *path)[0]
        for table in self._part.dataset.with_format("arrow", [name]).iter(_ROWS):
            column = table[name].combine_chunks()
            is_list = hasattr(column, "value_lengths")
            for row in np.flatnonzero(column.value_lengths().fill_null(0)) if is_list else range(len(column)):
                yield self._part.pick({name: from_arrow(column[row])})

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> object:
        return self._converter.item(self._part.pick(self._rows[position]), position)


class IterableRows:
    """The items of an `IterableDataset` or an `IterableColumn`, in the epoch that it is set to when a pass begins."""

    def __init__(self, part: _Part) -> None:
        self._part = part

    def _formatted(self, form: str) -> Iterable[object]:
        formatted = self._part.dataset.with_format(form)
        formatted.set_epoch(self._part.dataset.epoch)
        return formatted

    def __iter__(self) -> Iterator[object]:
        dataset = self._part.dataset
        is_arrow = dataset.features and getattr(getattr(dataset, "_ex_iterable", None), "iter_arrow", None)
        is_resumed = getattr(dataset, "_starting_state_dict", True)  # A formatted copy would start afresh.
        if is_arrow and not is_resumed and not _is_encoded(dataset.features):
            dataset = self._formatted("arrow")
        rows = _Lookahead(map(self._part.pick, dataset))
        converter = Converter(self._part.kind, lambda _: rows.nearby())
        for position, row in enumerate(rows):
            converter.learn(row)
            yield converter.item(row, position)

    def released_digest(self, position: int) -> int:
        """Of an item as earlier releases read it, whose states hold such digests."""
        rows = map(self._part.pick, self._part.dataset) if self._part.keys else self._formatted("numpy")
        return digest(next(itertools.islice(rows, position, None), None))


class _Lookahead(Iterator[object]):
    """An error that is met ahead is raised in its turn."""

    def __init__(self, rows: Iterator[object]) -> None:
        self._rows = rows
        self._ahead: collections.deque[object] = collections.deque()
        self._error: Exception | None = None

    def nearby(self) -> list[object]:
        try:
            while self._error is None and len(self._ahead) < _NEARBY:
                self._ahead.append(copied(next(self._rows)))
        except Exception as error:
            self._error = error
        return list(self._ahead)

    def __next__(self) -> object:
        if self._ahead:
            return self._ahead.popleft()
        if self._error is not None:
            raise self._error
        return next(self._rows)


def items_of(source: object) -> Any:
    """A source whose format the user has chosen gives items as it is."""
    part = _Part.of(source)
    if hasattr(part.dataset, "format"):
        return source if part.dataset.format["type"] else Rows(part)
    is_plain = hasattr(part.dataset, "set_epoch") and not getattr(
        getattr(part.dataset, "_formatting", None), "format_type", None
    )
    return IterableRows(part) if is_plain else source


def leaves_of(source: object, rows: int) -> Iterator[np.ndarray | str]:
    """What the first rows of a table store. Images and the like are left out, since their paths may move."""
    dataset, keys = _Part.of(source)
    if not hasattr(dataset, "format"):
        return
    names = [name for name in keys[:1] or dataset.column_names if not _is_encoded(dataset.features[name])]
    for table in itertools.islice(dataset.with_format("arrow", names).iter(_ROWS), rows // _ROWS):
        for name in sorted(names):
            yield from _buffers(table[name].combine_chunks())


def _buffers(array: pa.Array) -> Iterator[np.ndarray | str]:
    array = getattr(array, "storage", array)
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _buffers(field)
    elif hasattr(array, "value_lengths") and not pa.types.is_map(array.type):
        yield from _buffers(array.value_lengths())
        yield from _buffers(array.flatten())
    elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        yield array.to_numpy(zero_copy_only=False)
    else:
        yield str(array.to_pylist())


def sample_of(source: object) -> int | None:
    """A digest of some rows, unless they come through a transform, which may be random."""
    dataset, keys = _Part.of(source)
    if not hasattr(dataset, "format") or dataset.format["type"] == "custom":
        return None
    columns = [name for name in keys[:1] or dataset.column_names if not hasattr(dataset.features[name], "decode")]

    def sample(form: str | None) -> int:
        rows = dataset.with_format(form, columns=columns)
        return digest([*keys, *(rows[i] for i in sampled(len(dataset)))])

    try:
        return sample("numpy")  # Stored states hold this one.
    except (pa.ArrowException, ValueError):  # NumPy's format lacks some types, such as lists of string views.
        return sample(None)
