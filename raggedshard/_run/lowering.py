"""`.lower`: a call's program, from the types of its operands alone."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from raggedshard._batch.items import Items
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import locate, paths_of
from raggedshard._core.mesh import DataMesh
from raggedshard._jax.types import Array
from raggedshard._plan.layout import table_length
from raggedshard._run.prepared import Prepared
from raggedshard._run.program.executable import Operands


def lower(prepared: Prepared, shared: Sequence[Array]) -> jax.stages.Lowered:
    programs = {(launch.executable, launch.executable.result_lengths(launch.placement)) for launch in prepared.launches}
    if not programs or prepared.example is None:
        raise RaggedError("The call has no items, so it has no program. Pass some like those that it is to run.")
    if len(programs) > 1:
        raise RaggedError(
            f"The call runs as {len(programs)} programs, since its items run at exact shapes or differ much in size. "
            "Lower it for items that share one, as .plan shows them, or for a Batch from rs.pack."
        )
    ((executable, lengths),) = programs
    layout = executable.layout
    data_mesh = executable.data_mesh
    marks = np.zeros((data_mesh.devices, 3), np.int32)
    pool = [_as_placed(array, data_mesh) for array in executable.pool(shared, marks)]
    table = jax.ShapeDtypeStruct((data_mesh.devices, table_length(layout)), np.int32, sharding=data_mesh.by_device)
    slabs = {
        name: jax.ShapeDtypeStruct((data_mesh.devices, n), name, sharding=data_mesh.by_device)
        for name, n in layout.slabs
    }
    return executable.lower(Operands(lengths, pool, table, slabs))


def refuse_types(items: Items) -> None:
    for group in items.groups:
        structure = group.kind.structure
        for path, slot in zip(paths_of(structure.treedef), structure.slots):
            if isinstance(getattr(slot, "value", None), jax.ShapeDtypeStruct):
                raise RaggedError(
                    f"{locate(items.name(int(group.index[0])), path)} is a ShapeDtypeStruct, which only a shared "
                    "argument may be. Pass np.zeros of that shape, which is not sent anywhere."
                )


def _as_placed(array: jax.Array | np.ndarray | jax.ShapeDtypeStruct, data_mesh: DataMesh) -> jax.ShapeDtypeStruct:
    """The type that a shared array has once it is on the mesh's devices."""
    sharding = getattr(array, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and sharding.mesh == data_mesh.mesh):
        sharding = data_mesh.replicated
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=sharding, weak_type=getattr(array, "weak_type", False)
    )
