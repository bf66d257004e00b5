"""Calls to plan before a real one, so that its layout has room for what lists of varying length will bring.

How many elements a batch has varies far more than how many items, and few of its items have an empty list.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from raggedshard._plan.signature import Group, Kind

_FEW = 128  # More items than these vary too little in number.


def rehearsals(groups: Sequence[Group], known: Collection[Kind], *, is_counted: bool) -> Iterator[list[Group]]:
    """For a planner that has seen the `known` kinds. If the call `is_counted`, later ones have no more items."""
    count = sum(len(group.index) for group in groups)
    for group in groups:
        if group.kind.empty and group.kind not in known:
            yield [_emptied(groups, group.kind)]
    if not known and not is_counted and count < _FEW:
        yield [Group(one.kind, np.append(one.index, one.index + count), np.tile(one.dims, (2, 1))) for one in groups]


def _emptied(groups: Sequence[Group], kind: Kind) -> Group:
    """All the items that would be of this kind if its empty axes were empty in them too."""
    alike = [one for one in groups if one.kind._replace(empty=kind.empty) == kind]
    dims = np.vstack([one.dims for one in alike if set(one.kind.empty) <= set(kind.empty)])
    dims[:, kind.empty] = 0
    return Group(kind, np.arange(len(dims)), dims)
