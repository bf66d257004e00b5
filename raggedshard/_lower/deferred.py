"""Put off tracing a function until it is lowered, run or differentiated."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
from jax.core import AbstractValue

from raggedshard._core.errors import RaggedError
from raggedshard._jax.deferred import FlatFunction, Transpose, defer, under_automatic_checks


def _refuse_transpose(*_: object) -> NoReturn:
    raise RaggedError(
        "A mapping cannot be transposed, as jax.linear_transpose and the solvers for matrices that are not "
        "symmetric would. For a linear mapping, jax.vjp gives the transpose."
    )


def _refuse_checks() -> NoReturn:
    raise RaggedError(
        "Around a mapping, checkify's float and index checks would judge the padding. Put it inside, as "
        "rs.map(checkify.checkify(fn, errors=...)), which gives each item its own error."
    )


under_automatic_checks(_refuse_checks)


def deferred(
    name: str,
    apply: FlatFunction,
    types: Sequence[AbstractValue],
    *,
    exported: FlatFunction | None = None,
    transpose: Transpose = _refuse_transpose,
    fixed: int = 0,
) -> Callable[..., list[jax.Array]]:
    """`apply`, which maps flat arrays to flat arrays of these `types`. `jax.export` gets `exported` in its place.

    With a `transpose`, it is linear in all but its first `fixed` arguments.
    """
    return defer(name, apply, types, exported or apply, transpose, fixed)
