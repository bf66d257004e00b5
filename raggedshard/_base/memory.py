"""CPU arrays that are left as they were allocated, so that the pages which nobody writes cost nothing.

There `lax.empty` writes zeros, and the kernel must map every page, in every call. The one operation that writes nothing
to a result of any size is a Cholesky factorisation of no matrices.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from raggedshard._base import compat

_TARGETS = {"float32": "lapack_spotrf_ffi", "float64": "lapack_dpotrf_ffi", "int32": "lapack_spotrf_ffi"}
_FEWEST = 2**16  # Elements. Fewer are zeroed in no time.


def _unwritten(shape: tuple[int, ...], dtype: np.dtype, number: int) -> Any:
    """Calls with equal `number`s would be merged, and their result copied."""
    types = [np.dtype(np.float32) if dtype == np.int32 else dtype, np.dtype(np.int32)]  # Of the factors and the status.
    results = [jax.ShapeDtypeStruct(shape if one == dtype else (0,), one) for one in types]
    none = np.zeros((0, number + 1, number + 1), types[0])
    return jax.ffi.ffi_call(_TARGETS[dtype.name], results)(none, uplo=np.uint8(ord("L")))[types.index(dtype)]


@functools.cache
def can_skip_zeros() -> bool:
    return compat.runs_on_cpu(lambda: [_unwritten((2, 3), np.dtype(name), 0) for name in ("float32", "int32")])


def empty(types: Sequence[tuple[tuple[int, ...], np.dtype]]) -> list[Any]:
    """For a CPU program: an array of each shape and dtype, which may hold anything."""
    return [
        _unwritten(shape, dtype, number)
        if math.prod(shape) >= _FEWEST and dtype.name in _TARGETS and can_skip_zeros()
        else lax.full(shape, 0, dtype)
        for number, (shape, dtype) in enumerate(types)
    ]
