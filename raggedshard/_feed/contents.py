"""A checksum of the items that a source holds in memory. It tells whether a state's place means the same items."""

import contextlib
import itertools
import math
import numbers
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from raggedshard._batch.joined import Columns, Joined, Lists
from raggedshard._batch.ragged import Ragged, columns_of
from raggedshard._core.leaves import is_inexact, is_key
from raggedshard._feed.identity import inputs_of
from raggedshard._interop.sources.source_items import comes_from

# Stored states depend on these.
_MOST_ITEMS = 250_000
_MOST_BYTES = 2**30
_BLOCK = 2**12  # Elements that are read at a time.
_LARGEST = 1e150  # Above it, a float counts as little as NaN does. Its square could overflow.

_ROUNDING = 1e-5  # By which another machine may change the summary of a block.


class Contents(NamedTuple):
    """Floats cannot go into the checksum, since another machine may round them otherwise."""

    checksum: int  # Of shapes, strings and integers.
    floats: float  # A sum of the summaries of their blocks, each with a weight for its place.
    blocks: int  # The terms of that sum.

    def matches(self, other: "Contents") -> bool:
        tolerance = _ROUNDING * math.sqrt(self.blocks)
        return self.checksum == other.checksum and abs(self.floats - other.floats) <= tolerance


def contents_of(source: object) -> Contents:
    weights = np.sin(np.arange(1.0, 1 + _BLOCK) ** 2)
    checksum = 0
    floats = 0.0
    blocks = 0
    nbytes = 0
    with np.errstate(all="ignore"):
        for piece in _pieces(source):
            if isinstance(piece, bytes):
                checksum = zlib.crc32(piece, checksum)
                nbytes += len(piece)
            else:
                blocks += 1
                floats += math.sin(blocks**2) * _summary(piece, weights)
                nbytes += 4 * len(piece)
            if nbytes >= _MOST_BYTES:
                break
    return Contents(checksum, floats, blocks)


def _summary(block: np.ndarray, weights: np.ndarray) -> float:
    """Of its direction and its scale, so that rounding changes it as little in any units."""
    values = (np.real(block) + np.imag(block) if block.dtype.kind == "c" else block).astype(np.float64)
    norm = math.sqrt(values @ values)
    if not math.isfinite(norm):
        values[~(abs(values) < _LARGEST)] = 0
        norm = math.sqrt(values @ values)
    return float(values @ weights[: len(values)]) / norm + math.log(norm) if norm else 0.0


def _pieces(source: object) -> Iterator[bytes | np.ndarray]:
    """Blocks of floats, and all else as bytes. Neither shows a dtype's width, which `jax_enable_x64` may change."""
    for leaf in _leaves(source):
        if isinstance(leaf, str):
            yield leaf.encode(errors="replace")
        elif isinstance(leaf, numbers.Integral):
            yield hex(leaf).encode()
        elif isinstance(leaf, (numbers.Number, np.bool_)) or hasattr(leaf, "__dlpack__"):
            try:
                values = np.asarray(leaf)
            except (TypeError, RuntimeError):  # A key, or a leaf that packing will refuse by name.
                continue
            yield str(values.shape).encode()
            flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
            for start in range(0, values.size, _BLOCK):
                if values.dtype.kind in "biu":
                    yield flat[start : start + _BLOCK].astype("<i8").tobytes()
                elif values.dtype.kind == "f" or is_inexact(values.dtype):
                    yield flat[start : start + _BLOCK]


def _leaves(source: Any) -> Iterator[object]:
    """Those that can be read without running the user's code."""
    if comes_from(source, "grain"):
        for inner in inputs_of(source):
            yield from _leaves(inner)
    elif comes_from(source, "datasets"):
        from raggedshard._interop.sources.hugging_face import leaves_of  # It imports Arrow.

        yield from leaves_of(source, _MOST_ITEMS)
    elif type(source) in (list, tuple):
        for item in itertools.islice(source, _MOST_ITEMS):
            with contextlib.suppress(Exception):  # A bad item is refused in its turn, and must not cost the state.
                yield from jax.tree.leaves(item)
    elif isinstance(source, (np.ndarray, jax.Array)):
        rows = () if is_key(source.dtype) else np.asarray(source[:_MOST_ITEMS])
        yield from _leaves(list(rows))
    elif isinstance(source, Ragged):
        yield from _leaves(columns_of(source))
    elif isinstance(source, Columns):
        for column in cast(list[Joined | Lists], source.columns):
            offsets = column.offsets[: _MOST_ITEMS + 1]
            yield np.diff(offsets)
            if isinstance(column, Lists):
                yield from _leaves(column.elements)
            else:
                yield column.rows[offsets[0] : offsets[-1]]
