"""`Buckets`: padded shapes that are fixed in advance, and their stored form."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from raggedshard._core import formats, sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.options import DEFAULT_BUCKETS, check_count
from raggedshard._core.sizes import Shape
from raggedshard._plan.costs import CostFunction, given_cost, plain_cost
from raggedshard._plan.fit import fit_buckets
from raggedshard._plan.shapes import group_shapes, read_shapes
from raggedshard._plan.signature import infer, split_dims


class Buckets:
    """The shapes to pad to, fixed in advance. Pass it as `buckets=`.

    >>> buckets = rs.Buckets([(8, 3), (32, 3)])
    >>> rs.plan([(5, 3), (9, 3)], devices=1, buckets=buckets).padded_shapes
    [(8, 3), (32, 3)]
    >>> rs.Buckets.from_json(buckets.to_json()) == buckets
    True

    For pytree items, or several mapped arguments, a bucket is a pytree of shapes, matched to the
    item's leaves in order; scalars may be left out. An item that fits no bucket gets a new one.
    """

    __module__ = "raggedshard"

    def __init__(self, shapes: Iterable[object]) -> None:
        entries = (tuple(shape for shape in leaves if shape) for _, leaves in read_shapes(shapes, "Bucket"))
        self._entries: tuple[tuple[Shape, ...], ...] = tuple(sorted(set(filter(None, entries))))

    @classmethod
    def fit(
        cls, shapes: Iterable[object], *, count: int = DEFAULT_BUCKETS, cost: CostFunction | None = None
    ) -> "Buckets":
        """The at most `count` buckets per kind that minimise the padded cost of these shapes.

        >>> rs.Buckets.fit([(3,), (4,), (90,), (100,)], count=2)
        Buckets([(4,), (100,)])
        """
        count = check_count("count", count)
        entries = []
        for group in group_shapes(shapes):
            signature = infer(group)
            lengths = signature.solve(group.dims)
            if cost is not None:
                given_cost(cost, signature, lengths, group.index)
            fitted = fit_buckets(lengths, count, plain_cost(cost, signature).of)
            entries += [split_dims(row, signature.ranks) for row in sizes.tabulate(signature.dims, fitted).tolist()]
        return cls(entries)

    def to_json(self) -> str:
        """A versioned text that `from_json` reads, in this release and every later one."""
        return json.dumps(formats.BUCKETS.wrap(buckets=self._entries))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Buckets":
        """The inverse of `to_json`."""
        entries = formats.BUCKETS.unwrap(text).get("buckets")
        if not isinstance(entries, list):
            raise formats.BUCKETS.error('has no list of "buckets"')
        for index, entry in enumerate(entries):
            if not (isinstance(entry, list) and entry and all(map(_is_stored_shape, entry))):
                raise RaggedError(
                    f"Bucket {index} in the JSON is {entry!r}, not a list of shapes. {formats.BUCKETS.fix}"
                )
        return cls(entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Buckets) and self._entries == other._entries

    def __hash__(self) -> int:
        return hash(self._entries)

    def __repr__(self) -> str:
        return f"Buckets({[entry[0] if len(entry) == 1 else entry for entry in self._entries]})"


def _is_stored_shape(shape: object) -> bool:
    return isinstance(shape, list) and set(map(type, shape)) == {int}


def check_buckets(buckets: object) -> int | Buckets:
    if isinstance(buckets, (list, tuple)):
        raise RaggedError(f"buckets must be a number or an rs.Buckets. Pass buckets=rs.Buckets({buckets!r}).")
    return buckets if isinstance(buckets, Buckets) else check_count("buckets", buckets)


def dims_for(buckets: Buckets, ranks: Sequence[int]) -> np.ndarray:
    """A row of dims for each bucket that is meant for items with leaves of these ranks."""
    wanted = [rank for rank in ranks if rank]
    rows = [sum(entry, ()) for entry in buckets._entries if list(map(len, entry)) == wanted]
    return np.array(rows, np.int64).reshape(len(rows), sum(wanted))


def allowance(buckets: int | Buckets) -> int:
    """How many buckets may be fitted, where none that is given applies."""
    return buckets if isinstance(buckets, int) else DEFAULT_BUCKETS
