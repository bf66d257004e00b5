"""View the items in slabs, with NumPy alone, so that nothing compiles per shape."""

import numpy as np

from raggedshard._batch import host
from raggedshard._core import sizes
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, LeafLayout, Placement, RecordLayout

_SMALL_BYTES = 2**17
_FEW_ELEMENTS = 2**12


def frozen_copy(view: np.ndarray) -> np.ndarray:
    """Read-only like the view, so that what a caller may do does not depend on the size of the call."""
    array = view.copy()
    array.setflags(write=False)
    return array


def _trimmed(slab: np.ndarray, used: int) -> np.ndarray:
    """A copy of the part that is used, if that is little of it. A small part costs so little that less will do."""
    sparse = (1.25 if used * slab.itemsize <= _SMALL_BYTES else 4) * used < len(slab)
    return frozen_copy(slab[:used]) if sparse else slab


def read(layout: Layout, placement: Placement, slabs: dict[str, Array], copy: bool = False) -> list[list[list[Array]]]:
    """By run of items and by leaf, their unpadded views, or copies. Keys come as their data."""
    copy = copy or _is_mostly_padding(layout, placement)  # A view keeps its whole slab alive.
    rows = {}
    for name, slab in slabs.items():
        rows[name] = host.from_devices(slab, layout)
        if not copy:
            used = placement.counts.dot(layout.record_sizes[name]).tolist()
            rows[name] = {device: _trimmed(row, used[device]) for device, row in rows[name].items()}
    found = []
    for (_, cell, run), views in zip(placement.runs, host.blocks(layout, placement, rows)):
        record = layout.cells[cell].record
        lengths = placement.lengths[run]
        found.append([_unpadded(block, field, lengths, copy or _is_minor(field, record)) for field, block in views])
    return found


def _is_minor(field: LeafLayout, record: RecordLayout) -> bool:
    """As a loss beside its logits. Whoever keeps only the loss must not hold them."""
    return 4 * (field.stop - field.start) < record.sizes[field.slab]


def _is_mostly_padding(layout: Layout, placement: Placement) -> bool:
    if not layout.is_ragged:
        return False
    padded = sum(int((placement.counts @ each).sum()) for each in layout.record_sizes.values())
    return padded > _FEW_ELEMENTS and 4 * sum(each.sum() for each in placement.elements(layout.cells).values()) < padded


def _unpadded(block: np.ndarray, field: LeafLayout, lengths: np.ndarray, copy: bool) -> list[Array]:
    if not field.ragged:
        block = frozen_copy(block) if copy else block
        return list(block) if field.shape else [block[row, ...] for row in range(len(block))]
    shapes = sizes.tabulate(field.leaf.dims, lengths)
    if field.has_ragged_rows:  # A view would have gaps, and some readers, such as safetensors, ignore strides.
        return [frozen_copy(block[(row, *map(slice, shape))]) for row, shape in enumerate(shapes.tolist())]
    views = [block[row, :length] for row, length in enumerate(shapes[:, 0].tolist())]
    return [*(map(frozen_copy, views) if copy else views)]
