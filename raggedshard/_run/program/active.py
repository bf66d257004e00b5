"""Which of a program's operands or results take part in a derivative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from raggedshard._core.leaves import Leaf

_Whole = TypeVar("_Whole")
_Slab = TypeVar("_Slab")
# One side of a program: the pool and the input sets, or the totals and the output sets.
Side: TypeAlias = tuple[list[_Whole], list[dict[str, _Slab]]]


@dataclasses.dataclass(frozen=True)
class Active:
    whole: tuple[int, ...]  # Positions in the pool, or among the totals.
    sets: tuple[frozenset[str], ...]  # By set, the names of slabs.

    @classmethod
    def of(cls, side: Side[_Slab, _Slab], test: Callable[[_Slab], bool]) -> "Active":
        names = tuple(frozenset(name for name, slab in slabs.items() if test(slab)) for slabs in side[1])
        return cls(tuple(position for position, value in enumerate(side[0]) if test(value)), names)

    def pick(self, side: Side[_Whole, _Slab]) -> Side[_Whole, _Slab]:
        sets = [{name: slabs[name] for name in names} for slabs, names in zip(side[1], self.sets)]
        return [side[0][position] for position in self.whole], sets

    def spread(self, picked: Side[_Whole, _Slab], others: Side[_Whole, _Slab]) -> Side[_Whole, _Slab]:
        """The inverse of `pick`, with the rest from `others`."""
        whole = dict(zip(self.whole, picked[0]))
        sets = [rest | slabs for slabs, rest in zip(picked[1], others[1])]
        return [whole.get(position, other) for position, other in enumerate(others[0])], sets

    def places(self, positions: Sequence[int]) -> list[int]:
        """For those of the `positions` that are active, where `pick` puts them."""
        return [self.whole.index(position) for position in positions if position in self.whole]

    def leaves(self, sets: Sequence[Sequence[Leaf]]) -> tuple[tuple[Leaf, ...], ...]:
        return tuple(tuple(x for x in leaves if x.stored.dtype.name in names) for leaves, names in zip(sets, self.sets))

    def flags(self, sets: Sequence[Sequence[Leaf]]) -> list[bool]:
        return [leaf.stored.dtype.name in names for leaves, names in zip(sets, self.sets) for leaf in leaves]
