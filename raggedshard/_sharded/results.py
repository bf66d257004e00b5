"""Where the result of an operation on sharded arrays is to lie."""

import math
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from raggedshard._core.mesh import axes_of
from raggedshard._core.sizes import Shape
from raggedshard._sharded.split import SpecEntry, Split

_SMALL = 2**12  # Elements. Sharing out fewer saves nothing.
_TOLERATED_PADDING = 1 / 8


def result_split(shape: Shape, operands: Sequence[Split]) -> Split:
    """A mesh axis stays on an axis of the length that it split. If that is gone, it splits another of a large result.

    A result is large if a device would hold more of it than of any operand, or more than `_SMALL` elements.
    """
    if 0 in shape:  # The compiler does not split an empty array, though JAX may believe that it has.
        return Split(shape, operands[0].mesh, PartitionSpec(*[None] * len(shape)))
    operands = sorted(operands, key=lambda split: (-math.prod(split.pieces), split.shape != shape))
    if operands[0].shape == shape:
        return operands[0]
    mesh = operands[0].mesh
    homeless: list[tuple[int, SpecEntry]] = []  # The operands' axes that have no like in the result.
    names: list[tuple[str, ...]] = [()] * len(shape)

    def current() -> Split:
        return Split(shape, mesh, PartitionSpec(*(entry or None for entry in names)))

    def unused(entry: SpecEntry) -> tuple[str, ...]:
        return tuple(name for name in axes_of(entry) if not any(name in taken for taken in names))

    for split in operands:
        for axis, (size, entry) in enumerate(zip(split.shape, split.spec)):
            places = [place for place in range(len(shape)) if shape[place] == size and not names[place]]
            if places:
                broadcast = axis + len(shape) - len(split.shape)
                names[min(places, key=lambda place: (place != broadcast, place != axis))] = unused(entry)
            else:
                homeless.append((axis, entry))
    most = min(_SMALL, max(math.prod(split.block) for split in operands))
    for axis, entry in homeless:
        free = unused(entry)
        if shape and free and math.prod(current().block) > most:
            pieces = math.prod(mesh.shape[name] for name in free)
            waste = [max(-size % pieces / size, _TOLERATED_PADDING) for size in current().block]
            names[min(range(len(shape)), key=lambda place: (waste[place], place != axis))] += free
    return current()
