"""Kinds and signatures: which items can share a trace, and which of their axes vary."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.leaves import Leaf, Structure
from raggedshard._core.sizes import Size

T = TypeVar("T")

TELLING = 8  # With this many distinct shapes, what they all have in common is no coincidence.
_UNITS = (1, 2, 3)  # A function may read a flat axis as pairs or triples.


class Kind(NamedTuple):
    """What items must have in common to be traced together. Symbols are at least 1, hence `empty`."""

    structure: Structure
    dtypes: tuple[tuple[np.dtype, bool], ...]  # With the weak flag.
    ranks: tuple[int, ...]
    empty: tuple[int, ...]  # The columns of `Group.dims` that are 0.


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The items of one kind: their rising positions, and a row each of all their leaves' shapes, end to end."""

    kind: Kind
    index: np.ndarray
    dims: np.ndarray

    @property
    def key(self) -> Hashable:
        return self.kind, self.index.tobytes(), self.dims.tobytes()

    def take(self, which: np.ndarray | slice) -> "Group":
        return Group(self.kind, self.index[which], self.dims[which])

    def by_columns(self, columns: Sequence[int] | slice = slice(None)) -> list["Group"]:
        """Split into groups that agree on those columns, in order of first appearance."""
        chosen = self.dims[:, columns]
        if (chosen == chosen[:1]).all():
            return [self]
        order, starts = sorted_rows(chosen)
        return [self.take(rows) for rows in sorted(np.split(order, starts[1:]), key=lambda rows: rows[0])]


def sorted_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stable order of the rows, and where in it each distinct one begins."""
    is_short = table.dtype != bool and table.max(initial=0) < 2**16  # On 16 bits NumPy takes linear time.
    columns = [column.astype(np.uint16) if is_short else column for column in table.T if (column != column[:1]).any()]
    order = np.lexsort(columns[::-1]) if columns else np.arange(len(table))
    is_new = np.zeros(len(table), bool)
    is_new[:1] = True
    for column in columns:
        ordered = column[order]
        is_new[1:] |= ordered[1:] != ordered[:-1]
    return order, np.flatnonzero(is_new)


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In order, with how often each occurs. For many rows of sizes it is far faster than `np.unique`."""
    order, starts = sorted_rows(table)
    return table[order[starts]], np.diff(starts, append=len(table))


def split_dims(dims: Sequence[T], ranks: Sequence[int]) -> list[tuple[T, ...]]:
    remaining = iter(dims)
    return [tuple(itertools.islice(remaining, rank)) for rank in ranks]


def shape_tree(structure: Structure, shapes: Sequence[tuple[Size, ...]]) -> Any:
    """The item with each array replaced by its shape, and every other leaf by `None`."""
    remaining = iter(shapes)
    return structure.treedef.unflatten([next(remaining) if s is None else None for s in structure.slots])


@dataclasses.dataclass(frozen=True)
class Signature:
    """An item's structure, with every axis a constant or an expression in `symbols` ragged lengths."""

    structure: Structure
    leaves: tuple[Leaf, ...]
    symbols: int

    @classmethod
    def of(cls, kind: Kind, dims: Sequence[Size]) -> "Signature":
        leaves = (Leaf(shape, *dtype) for shape, dtype in zip(split_dims(dims, kind.ranks), kind.dtypes))
        return cls(kind.structure, tuple(leaves), len(set().union(*map(sizes.symbols_in, dims))))

    def with_dims(self, dims: Sequence[Size], symbols: int) -> "Signature":
        leaves = (leaf._replace(dims=shape) for leaf, shape in zip(self.leaves, split_dims(dims, self.ranks)))
        return Signature(self.structure, tuple(leaves), symbols)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.structure, self.leaves, self.symbols))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def dims(self) -> tuple[Size, ...]:
        return tuple(dim for leaf in self.leaves for dim in leaf.dims)

    @functools.cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(len(leaf.dims) for leaf in self.leaves)

    @functools.cached_property
    def sources(self) -> dict[int, tuple[int, int, int]]:
        """For each symbol, a `(column, factor, offset)` from which it can be read."""
        found: dict[int, tuple[int, int, int]] = {}
        for column, dim in enumerate(self.dims):
            if form := sizes.affine(dim):
                found.setdefault(form[0], (column, form[1], form[2]))
        return found

    @functools.cached_property
    def _leads_with_symbols(self) -> bool:
        return self.sources == {index: (index, 1, 0) for index in range(self.symbols)}

    @functools.cached_property
    def _claims(self) -> list[tuple[int, Size]]:
        """The columns that no symbol is simply read from, each with the size that it must have."""
        read = {column for column, factor, _ in self.sources.values() if factor == 1}
        return [(column, dim) for column, dim in enumerate(self.dims) if column not in read]

    def solve(self, dims: np.ndarray) -> np.ndarray:
        """The ragged lengths behind each row of `dims`, rounded down. It may be a view of `dims`."""
        if self._leads_with_symbols and dims.dtype == np.int64:
            return dims[:, : self.symbols]
        lengths = np.empty((self.symbols, len(dims)), np.int64).T
        for index, (column, factor, offset) in self.sources.items():
            lengths[:, index] = dims[:, column] if (factor, offset) == (1, 0) else (dims[:, column] - offset) // factor
        return lengths

    def fits(self, dims: np.ndarray) -> np.ndarray:
        lengths = self.solve(dims).T
        fits = np.ones(len(dims), bool)
        for column in lengths:
            fits &= column >= 1
        for column, dim in self._claims:
            fits &= sizes.evaluate(dim, lengths) == dims[:, column]
        return fits

    def fits_all(self, group: Group) -> bool:
        """For a group of the kind that it was made for, in which no ragged axis is empty."""
        if not self._claims and self._leads_with_symbols:
            return True
        return np.count_nonzero(self.fits(group.dims)) == len(group.dims)

    def shapes(self, dims: Sequence[Size]) -> Any:
        return shape_tree(self.structure, split_dims(dims, self.ranks))

    def examples(self) -> np.ndarray:
        """Rows of dims that obey no relation but this signature's."""
        primes = np.array([7, 11, 13, 17, 19])[:, None] * np.arange(1, self.symbols + 1)
        lengths = np.vstack([primes, primes**2 + 1, np.ones((1, self.symbols), np.int64)])
        return sizes.tabulate(self.dims, lengths + 2**10)

    def __str__(self) -> str:
        return ", ".join(f"{leaf.dtype}[{', '.join(map(sizes.spell, leaf.dims))}]" for leaf in self.leaves)


def relations(dims: np.ndarray, varying: np.ndarray) -> list[Size]:
    """A size per column, keeping the equalities, constant offsets and common factors of all the rows."""
    found: list[Size] = [int(size) for size in dims[0]]
    columns = sorted(np.flatnonzero(varying).tolist(), key=lambda column: dims[:, column].min())
    bases: list[tuple[int, int]] = []  # The column that defines each symbol, and its factor.
    links: dict[int, tuple[int, int, int]] = {}
    for column in columns:
        values = dims[:, column]
        for base, (origin, factor) in enumerate(bases):
            gap = values - dims[:, origin]
            units = dims[:, origin] // factor
            ratio = int(values[0] // units[0])
            varies = (units != units[0]).any()
            if (gap == gap[0]).all() and (varies or gap[0] == 0):
                links[column] = (base, factor, int(gap[0]))
            elif varies and (values == ratio * units).all():
                links[column] = (base, ratio, 0)
            else:
                continue
            break
        else:
            bases.append((column, int(np.gcd.reduce(values))))
            links[column] = (len(bases) - 1, bases[-1][1], 0)
    numbers: dict[int, int] = {}
    for column, (base, factor, offset) in sorted(links.items()):
        found[column] = sizes.add(sizes.mul(factor, sizes.symbol(numbers.setdefault(base, len(numbers)))), offset)
    return found


def infer(group: Group, previous: Signature | None = None, also: np.ndarray | None = None) -> Signature:
    """The narrowest signature that fits the group, the rows `also`, and all that `previous` fits."""
    if previous is not None and previous.fits_all(group):
        return previous
    evidence = [group.dims] + ([] if also is None else [also]) + ([previous.examples()] if previous else [])
    dims = np.vstack(evidence)
    return Signature.of(group.kind, relations(dims, (dims != dims[0]).any(axis=0)))


def without_coincidences(signature: Signature, group: Group, *, bucketed: bool) -> list[Signature]:
    """Wider signatures, widest first, if so few shapes may obey this one's relations by chance.

    Items that are `bucketed` by the user are meant to vary, even if these fill their bucket.
    """
    if len(np.unique(group.dims[: 2**10], axis=0)) >= TELLING:
        return []
    choices = [[not isinstance(dim, int) for dim in signature.dims]]
    if bucketed and not signature.symbols:
        choices = [[True] * len(signature.dims), [axis == 0 for rank in signature.ranks for axis in range(rank)]]
    found = []
    for varying in choices:
        numbers = itertools.count()
        dims = [sizes.symbol(next(numbers)) if free and dim != 0 else dim for dim, free in zip(signature.dims, varying)]
        found.append(Signature.of(group.kind, dims))
    alike: dict[Size, Size] = {}  # Axes of one length keep it, as the senders and receivers of a graph must.
    dims = [dim if isinstance(dim, int) else alike.setdefault(dim, sizes.symbol(len(alike))) for dim in signature.dims]
    found.append(Signature.of(group.kind, dims))
    found += [Signature.of(group.kind, _in_smaller_units(signature.dims, unit)) for unit in _UNITS]
    return [one for one in dict.fromkeys(found) if one != signature]


def _in_smaller_units(dims: Sequence[Size], unit: int) -> list[Size]:
    """With their offsets and ratios. Of the factor that a symbol has in all its axes, only a part of `unit` stays."""
    forms = [sizes.affine(dim) for dim in dims]
    common: dict[int, int] = {}
    for index, factor, _ in filter(None, forms):
        common[index] = math.gcd(common.get(index, 0), factor)

    def smaller(index: int, factor: int, offset: int) -> Size:
        kept = factor // common[index] * math.gcd(common[index], unit)
        return sizes.add(sizes.mul(kept, sizes.symbol(index)), offset)

    return [smaller(*form) if form else dim for form, dim in zip(forms, dims)]


def exact(group: Group) -> Signature:
    """The signature without symbols of the group's first item."""
    return Signature.of(group.kind, group.dims[0].tolist())
