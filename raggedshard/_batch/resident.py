"""Whether items on an accelerator are packed there. That compiles for the shapes of the arrays they come in."""

from collections.abc import Hashable

import jax

from raggedshard._batch.items import Items, Residence
from raggedshard._batch.joined import Joined
from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._jax import compat

_MOST_ARRAYS = 4096  # Each is an operand of the programs, which with more take minutes to compile.
_TRUSTED_SHAPES = 4  # Of joined values. After so many, a new shape must come twice before it is compiled for.


class ShapeCache:
    """Remembers the shapes that calls have had."""

    def __init__(self, data_mesh: DataMesh) -> None:
        self._data_mesh = data_mesh
        self._seen: Cache[object] = Cache(256)
        self._trusted: set[Hashable] = set()

    def placed(self, items: Items, *, tree: bool) -> Items:
        """Items that have leaves on devices, marked as resident or else on the host."""
        resident = self._residence(items, tree)
        return items._replace(resident=resident) if resident else items.on_host()

    def _residence(self, items: Items, tree: bool) -> Residence:
        if items.traced or self._data_mesh.backend.shares_host_memory:
            return None
        if len(self._data_mesh.processes) > 1 or compat.tracing() or jax.config.values["jax_disable_jit"]:
            return None
        columns = [values for table in items.arrays.tables for values, _ in table]
        joined = [column for column in columns if isinstance(column, Joined)]
        if len(joined) == len(columns):
            shapes = tuple((column.rows.shape, column.rows.dtype) for column in joined)
            if len(self._trusted) < _TRUSTED_SHAPES:
                self._trusted.add(shapes)
            return "columns" if shapes in self._trusted or self._has_seen(shapes) else None
        if joined or sum(map(len, columns)) > _MOST_ARRAYS:
            return None
        # A tree's shapes are expected to come again, and a list's must have.
        return "arrays" if tree or self._has_seen(tuple(group.key for group in items.groups)) else None

    def _has_seen(self, shapes: Hashable) -> bool:
        first = object()
        return self._seen.get(shapes, lambda: first) is not first
