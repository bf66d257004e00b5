"""Which devices hold the items, and how arrays get there on Auto and Explicit meshes alike."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from raggedshard._core.backend import CPU, Backend, is_compile_only, of_accelerator
from raggedshard._core.errors import RaggedError
from raggedshard._jax import compat

Tree = TypeVar("Tree")

_LOCAL_AXIS = "local device"


@dataclasses.dataclass(frozen=True)
class DataMesh:
    """A mesh, and the axes of it over which items are spread."""

    mesh: Mesh
    axes: tuple[str, ...]

    @functools.cached_property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @functools.cached_property
    def by_device(self) -> NamedSharding:
        """For an array with one row per device."""
        return NamedSharding(self.mesh, PartitionSpec(self.axes))

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def model_axes(self) -> tuple[str, ...]:
        return tuple(axis for axis, size in self.mesh.shape.items() if size > 1 and axis not in self.axes)

    @property
    def backend(self) -> Backend:
        if self.mesh.devices.flat[0].platform == "cpu":
            return CPU
        backend = of_accelerator(self.mesh.local_devices[0])
        # The compiler cannot split cuDNN's kernel over the heads, as it does plain products.
        return backend._replace(capability=0) if self.model_axes else backend

    @functools.cached_property
    def is_compile_only(self) -> bool:
        """Whether programs can be compiled for its devices, but nothing can be sent there."""
        return is_compile_only(self.mesh.devices.flat[0])

    @functools.cached_property
    def processes(self) -> tuple[int, ...]:
        return processes_of(self.mesh)

    @functools.cached_property
    def rank(self) -> int:
        """This process's position in `processes`."""
        if jax.process_index() not in self.processes:
            raise RaggedError(f"Process {jax.process_index()} has no device in {self.mesh}. Pass a mesh that has one.")
        return self.processes.index(jax.process_index())

    @functools.cached_property
    def _ranks(self) -> np.ndarray:
        """A row for each position along the data axes, with the rank of each device's process."""
        ranks = np.searchsorted(self.processes, [device.process_index for device in self.mesh.devices.flat])
        axes = [self.mesh.axis_names.index(axis) for axis in self.axes]
        return np.moveaxis(ranks.reshape(self.mesh.devices.shape), axes, range(len(axes))).reshape(self.devices, -1)

    @functools.cached_property
    def rows(self) -> tuple[int, ...]:
        """The positions along the data axes at which this process has a device."""
        return tuple(np.flatnonzero((self._ranks == self.rank).any(axis=1)).tolist())

    @functools.cached_property
    def owners(self) -> tuple[int, ...]:
        """For each position along the data axes, the rank of the process whose items go there."""
        if (self._ranks != self._ranks[:, :1]).any():
            raise RaggedError(
                f"In {self.mesh}, an axis other than {self.axes} spans processes, but a process's items stay on its "
                "own devices. Lay the data axis across processes, and the others within each."
            )
        return tuple(self._ranks[:, 0].tolist())

    def per_device(
        self, fn: Callable[..., Tree], in_specs: Any, out_specs: Any, *, whole: bool = False
    ) -> Callable[..., Tree]:
        """`shard_map` over the data axes. Other axes stay with the compiler, unless `whole`.

        The first argument must have a row per device. Inside the caller's own `shard_map`, `fn` gets all the rows.
        """
        if compat.in_manual_region():
            return fn
        manual = set(self.axes if self.model_axes and not whole else self.mesh.axis_names)

        def mapped(*args: object) -> Tree:
            # Checking varying axes would reject ordinary scans and sum gradients behind our back.
            return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, axis_names=manual, check_vma=False)(*args)

        def anchored(table: jax.Array, *args: object) -> Tree:
            return with_auto_axes(mapped, self.mesh, out_specs)(anchor(table, self.by_device), *args)

        return anchored

    def gathered(
        self, each: Callable[..., object], then: Callable[[Any], Tree], *, whole: bool = False
    ) -> Callable[..., Tree]:
        """Apply `each` to every device's row of the arguments. All devices apply `then` to the stacked results."""
        is_manual = compat.in_manual_region()

        def on_device(*args: object) -> Tree:
            found = jax.vmap(each)(*args)
            return then(found if is_manual else jax.lax.all_gather(found, self.axes, tiled=True))

        return self.per_device(on_device, PartitionSpec(self.axes), PartitionSpec(), whole=whole)


@functools.lru_cache(maxsize=64)
def processes_of(mesh: Mesh) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


def _switched_to_auto(mesh: Mesh) -> bool:
    current = jax.sharding.get_abstract_mesh()
    alike = (current.axis_names, current.axis_sizes) == (mesh.axis_names, mesh.axis_sizes)
    return alike and AxisType.Explicit in mesh.axis_types and current.are_all_axes_auto


def anchor(tree: Tree, sharding: NamedSharding) -> Tree:
    """Under `jit`, pin arrays to real devices. An abstract mesh alone would not tell it which they are."""
    assert isinstance(sharding.mesh, Mesh)
    if compat.in_manual_region():
        return tree
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return jax.lax.with_sharding_constraint(tree, sharding)
    return tree if _switched_to_auto(sharding.mesh) else jax.device_put(tree, sharding)


def constrained(tree: Tree, spec: PartitionSpec) -> Tree:
    """For use inside `with_auto_axes`."""
    return tree if compat.in_manual_region() else jax.lax.with_sharding_constraint(tree, spec)


def with_auto_axes(fn: Callable[..., Tree], mesh: Mesh, out_specs: Any) -> Callable[..., Tree]:
    """`fn`, to be called under `jit`, run with `mesh` in scope and all of its axes left to the compiler."""

    def wrapped(*args: object) -> Tree:
        if _switched_to_auto(mesh) or compat.in_manual_region():
            return fn(*args)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            if AxisType.Explicit not in mesh.axis_types:
                return fn(*args)
            explicit = tuple(n for n, t in zip(mesh.axis_names, mesh.axis_types) if t == AxisType.Explicit)
            results = []  # `out_specs` may be filled in by `fn`, so the types are set after it has run.

            def typed_later(*args: object) -> list[jax.Array]:
                result = fn(*args)
                leaves, treedef = jax.tree.flatten(result)
                results.append(treedef)
                specs.extend(only_axes(s, explicit) for s in jax.tree.leaves(jax.tree.broadcast(out_specs, result)))
                return leaves

            specs: list[PartitionSpec] = []
            leaves = jax.sharding.auto_axes(typed_later, axes=explicit, out_sharding=specs)(*args)
            return results[0].unflatten(leaves)

    return wrapped


def least_padded_axis(shape: tuple[int, ...], devices: int, among: Sequence[int]) -> int:
    """The axis that pads least when it is split over the devices, and of those the longest.

    A matrix's rows come first if they need no padding, since blocks of rows are gathered with no copy.
    """
    if len(shape) - 2 in among and shape[-2] and shape[-2] % devices == 0:
        return len(shape) - 2
    return min(among, key=lambda axis: ((-shape[axis] % devices) / max(1, shape[axis]), -shape[axis]))


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes that one entry of a `PartitionSpec` names."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)


def only_axes(spec: PartitionSpec, kept: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(*(tuple(axis for axis in axes_of(entry) if axis in kept) or None for entry in spec))


@functools.cache
def all_devices() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))


def entered(mesh: Mesh | None) -> contextlib.AbstractContextManager[object]:
    """Work on `mesh`, although `jax.set_mesh` may name another."""
    ambient = compat.current_mesh()
    if mesh is None or ambient is None or ambient == mesh or compat.in_manual_region():
        return contextlib.nullcontext()
    if compat.tracing():
        raise RaggedError(
            f"The data is on {mesh}, but jax.set_mesh names {ambient}, and a trace cannot use both. "
            "Pack and shard under the same jax.set_mesh."
        )
    return jax.set_mesh(mesh)


_default: ContextVar[Mesh | None] = ContextVar("mesh", default=None)


def default_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[None]:
    """Where no mesh is named, use the one that the sharded arguments are on."""
    return compat.scoped(_default, mesh or _default.get())


def choose_mesh(mesh: Mesh | None) -> Mesh:
    if mesh is None:
        return _default.get() or compat.current_mesh() or all_devices()
    if not isinstance(mesh, Mesh):
        raise RaggedError(f"mesh must be a jax.sharding.Mesh, as jax.make_mesh returns; got {mesh!r}.")
    return mesh


@functools.lru_cache(maxsize=64)
def _data_mesh(mesh: Mesh, axes: tuple[str, ...]) -> DataMesh:
    if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(mesh.axis_names):
        raise RaggedError(
            f"data_axis is {axes[0] if len(axes) == 1 else axes!r}, but the mesh has the axes "
            f"{mesh.axis_names}. Name one or more of them, each once, or pass another mesh."
        )
    return DataMesh(mesh, axes)


def choose_data_mesh(mesh: Mesh | None, data_axis: str | tuple[str, ...] | None) -> DataMesh:
    """Inside the caller's `shard_map` or `pmap`, one device stands for whichever runs the code."""
    mesh = choose_mesh(mesh)
    if compat.in_manual_region():
        return _data_mesh(Mesh(np.array(mesh.local_devices[:1]), (_LOCAL_AXIS,)), (_LOCAL_AXIS,))
    return _data_mesh(mesh, mesh.axis_names[:1] if data_axis is None else axes_of(data_axis))
