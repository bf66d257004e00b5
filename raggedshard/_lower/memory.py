"""Arrays that are left as they were allocated, so that the pages which nobody writes cost nothing.

On a CPU `lax.empty` writes zeros, and the kernel must map every page, in every call. The one operation there that
writes nothing to a result of any size is a Cholesky factorisation of no matrices. It is what lets a stream of images
keep room for a far larger photo.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_inexact
from raggedshard._core.sizes import Shape
from raggedshard._jax import compat

_TARGETS = {"float32": "lapack_spotrf_ffi", "float64": "lapack_dpotrf_ffi", "int32": "lapack_spotrf_ffi"}
_FEWEST = 2**16  # Elements. Fewer are zeroed in no time.


def _unwritten(shape: Shape, dtype: np.dtype, number: int) -> jax.Array:
    """A float is the factorisation's factor, and an integer its status.

    Each array of a program needs its own `number`, or the compiler would merge the calls and copy the one result.
    """
    is_status = dtype == np.int32
    floats = np.dtype(np.float32) if is_status else dtype
    factor = jax.ShapeDtypeStruct((0,) if is_status else shape, floats)
    status = jax.ShapeDtypeStruct(shape if is_status else (0,), np.int32)
    no_matrices = np.zeros((0, number + 1, number + 1), floats)
    results = jax.ffi.ffi_call(_TARGETS[dtype.name], [factor, status])(no_matrices, uplo=np.uint8(ord("L")))
    return results[1] if is_status else results[0]


@functools.cache
def can_skip_zeros() -> bool:
    return compat.runs_on_cpu(lambda: [_unwritten((2, 3), np.dtype(name), 0) for name in ("float32", "int32")])


def unwritten(types: Sequence[tuple[Shape, np.dtype]], backend: Backend) -> list[jax.Array]:
    """An array of each shape and dtype, which may hold anything. A call then pays only for what it writes."""
    if backend.filler is not None:
        return [lax.full(shape, backend.filler if is_inexact(dtype) else 101, dtype) for shape, dtype in types]
    if not backend.cpu_rewrites:
        return [lax.empty(shape, dtype) for shape, dtype in types]
    return [
        _unwritten(shape, dtype, number)
        if math.prod(shape) >= _FEWEST and dtype.name in _TARGETS and can_skip_zeros()
        else lax.full(shape, 0, dtype)
        for number, (shape, dtype) in enumerate(types)
    ]
