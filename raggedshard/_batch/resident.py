"""Items that are on an accelerator, and so are packed and unpacked there. That compiles for each list of shapes."""

from collections.abc import Hashable

import jax

from raggedshard._batch.items import Items
from raggedshard._batch.joined import Joined
from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._jax import compat

_MOST_ARRAYS = 4096  # Each is an operand of the programs, which with more take minutes to compile.


class ShapeCache:
    """Remembers the lists of shapes that calls have had."""

    def __init__(self, data_mesh: DataMesh) -> None:
        self._data_mesh = data_mesh
        self._seen: Cache[object] = Cache(256)

    def stays(self, items: Items, *, tree: bool) -> bool:
        """Whether these items should avoid the host. A tree's shapes are expected to come again; a list's must have."""
        if self._data_mesh.backend.shares_host_memory or not items.on_device or items.traced:
            return False
        columns = [values for table in items.arrays.tables for values, _ in table]
        if len(self._data_mesh.processes) > 1 or compat.tracing() or any(isinstance(one, Joined) for one in columns):
            return False
        if sum(map(len, columns)) > _MOST_ARRAYS or jax.config.values["jax_disable_jit"]:
            return False
        shapes: Hashable = tuple(group.key for group in items.groups)
        first = object()
        return tree or self._seen.get(shapes, lambda: first) is not first
