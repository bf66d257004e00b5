"""QR factors in LAPACK's own form, as Householder reflectors. Zeros reflect nothing, and are left as they are."""

from typing import Any

from raggedshard._lower.padded.extent import resize_axis
from raggedshard._lower.padded.registry import Op, rule


@rule("Linear algebra", "ormqr")
def reflect(op: Op) -> Any:
    """Padding may leave more reflectors than rows. The real ones come first."""
    vectors, scales, operand = (op.filled(position, 0) for position in range(3))
    count = min(*vectors.shape[-2:], scales.shape[-1])
    return op.bind(resize_axis(vectors, vectors.ndim - 1, count), resize_axis(scales, scales.ndim - 1, count), operand)
