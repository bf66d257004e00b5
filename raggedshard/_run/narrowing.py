"""Narrower signatures to try, where a function does not trace for all lengths."""

from collections.abc import Iterator, Sequence

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.sizes import Condition, Size, all_hold
from raggedshard._plan.signature import Signature, relations

_FEW_LENGTHS = 4
_NEAR = 1024  # So many lengths on each side of a witness's are tried on its guards, and as many multiples.


def nearly_fixed(guards: Sequence[Condition], witness: Sequence[int]) -> dict[int, Size]:
    """The witness's length, for each symbol to which its own guards leave just a few."""
    found: dict[int, Size] = {}
    for index, length in enumerate(witness):
        own = [one for one in guards if isinstance(one, Condition) and sizes.symbols_in(one.size) == {index}]
        others = np.union1d(np.arange(max(1, length - _NEAR), length + _NEAR), length * np.arange(1, _NEAR))
        if all_hold(own, np.tile(others[:, None], len(witness))).sum() <= _FEW_LENGTHS:
            found[index] = length
    return found


def narrowings(signature: Signature, lengths: np.ndarray) -> Iterator[Signature]:
    """The signature again, with relations that these rows happen to obey, in terms of the same symbols.

    A function may need one: `x.reshape(-1, 4)`, a square matrix, or three channels where others have four.
    """
    varying = (lengths != lengths[0]).any(axis=0)
    distinct = [(len(np.unique(column)), column[0]) for column in lengths.T]
    steadiest = distinct.index(min(distinct))
    # Fixing an axis costs a trace per value, so it must look like a channel count or the like.
    values, value = distinct[steadiest]
    others = (np.arange(signature.symbols) != steadiest) & (values <= 4 and (value <= 4 or len(lengths) >= 4 * values))
    seen = {signature.dims}
    for rows, free in (
        (lengths, varying),
        (lengths[lengths[:, steadiest] == lengths[0, steadiest]], others),
        (lengths, np.ones_like(varying)),
    ):
        stated = relations(rows, free)
        origins: dict[int, Size] = {}
        for index, size in enumerate(stated):
            if (form := sizes.affine(size)) and form[2] == 0:
                own = sizes.symbol(index)
                origins.setdefault(form[0], own if form[1] == 1 else ("floordiv", own, form[1]))
        symbols = [sizes.substitute(size, origins) for size in stated]
        dims = tuple(sizes.substitute(dim, dict(enumerate(symbols))) for dim in signature.dims)
        if free.any() and dims not in seen:
            seen.add(dims)
            yield signature.with_dims(dims, signature.symbols)
