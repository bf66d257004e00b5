"""`shard` and `unshard`."""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from raggedshard._batch.batch import Batch
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_array, is_key, jax_dtype, locate
from raggedshard._core.mesh import axes_of, choose_mesh, entered
from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._jax.types import Array, PyTreeDef
from raggedshard._sharded.array import ShardedArray, check_data, is_sound
from raggedshard._sharded.split import Split, cut_all, from_host, is_weak_scalar, pad_all, plain_copy, to_host

UNITS = (ShardedArray, Batch)


def is_unit(value: object) -> TypeGuard[ShardedArray | Batch]:
    """Whether a node is handled whole."""
    return isinstance(value, UNITS)


def is_abstract(value: object) -> bool:
    """Whether it stands for an array, sharded or not, and holds no values."""
    return isinstance(value.data if isinstance(value, ShardedArray) else value, jax.ShapeDtypeStruct)


def _has_shape(value: object) -> bool:
    return is_array(value) or is_abstract(value)


def _name(path: KeyPath) -> str:
    return locate("The tree", jax.tree_util.keystr(path)) if path else "The array"


def _least_padding(shape: Shape, mesh: Mesh) -> PartitionSpec:
    """Split one axis over all devices: the one that pads least, and of those the longest."""
    axis = min(range(len(shape)), key=lambda a: ((-shape[a] % mesh.size) / max(1, shape[a]), -shape[a]))
    return PartitionSpec(*(mesh.axis_names if other == axis else None for other in range(len(shape))))


def _split(shape: Shape, spec: PartitionSpec | None, mesh: Mesh, path: KeyPath) -> Split:
    if not shape:
        return Split((), mesh, PartitionSpec())
    if spec is None:
        return Split(shape, mesh, _least_padding(shape, mesh))
    if len(spec) > len(shape):
        raise RaggedError(
            f"{_name(path)} has shape {shape}, but its spec {spec} has {len(spec)} entries. Give at most one "
            "entry per axis, or a tree with a spec for each leaf."
        )
    named = [axis for entry in spec for axis in axes_of(entry)]
    if len(set(named)) < len(named) or not set(named) <= set(mesh.axis_names):
        raise RaggedError(
            f"{_name(path)} has the spec {spec}, but the mesh has the axes {mesh.axis_names}. "
            "Name only those, each at most once, or pass another mesh."
        )
    return Split(shape, mesh, PartitionSpec(*spec, *[None] * (len(shape) - len(spec))))


def _specs(tree: object, spec: object) -> list[PartitionSpec | None]:
    """A spec for each leaf, from a tree of specs that is a prefix of `tree`."""
    specs = []

    def spread(path: KeyPath, spec: object, subtree: object) -> None:
        if not (spec is None or isinstance(spec, PartitionSpec)) and any(map(_has_shape, jax.tree.leaves(subtree))):
            raise RaggedError(f"{_name(path)} has the spec {spec!r}. Give a jax.sharding.PartitionSpec, or None.")
        specs.extend([spec] * len(jax.tree.leaves(subtree, is_unit)))

    try:
        jax.tree.map_with_path(spread, spec, tree, is_leaf=lambda x: x is None or isinstance(x, PartitionSpec))
    except RaggedError:
        raise
    except (ValueError, TypeError) as error:
        raise RaggedError(
            f"The tree of specs does not fit the tree. Give one PartitionSpec for all leaves, or a tree of the "
            f"same structure, as jax.tree.map makes. {error}"
        ) from None
    return specs


def _place(leaf: Array | ShardedArray, split: Split, path: KeyPath) -> jax.Array:
    data = leaf.data if isinstance(leaf, ShardedArray) else leaf
    dtype = jax_dtype(data.dtype, lambda: _name(path))
    host = to_host(data, split.shape)
    if is_weak_scalar(data):
        return jax.device_put(host.item(), split.sharding)
    if is_key(dtype):
        return compat.wrap_keys(from_host(host, split), dtype)
    check_fits(host, dtype, lambda: _name(path))
    return from_host(host, split, dtype)


def _describe(leaf: Any, split: Split, path: KeyPath) -> ShardedArray | jax.ShapeDtypeStruct:
    """What `shard` would make of an array like the abstract `leaf`."""
    dtype = jax_dtype(leaf.dtype, lambda: _name(path))
    weak = not split.shape and leaf.weak_type
    data = jax.ShapeDtypeStruct(split.padded, dtype, sharding=split.sharding, weak_type=weak)
    return ShardedArray(data, split) if split.shape else data


def shard(tree: Any, spec: Any = None, *, mesh: Mesh | None = None) -> Any:
    """Shard every array of a tree over the devices, whatever its shape.

    >>> model = rs.shard(eqx.nn.Linear(3, 7, key=jax.random.key(0)))
    >>> type(model.weight).__name__, model.weight.shape
    ('ShardedArray', (7, 3))

    Each array of rank 1 or more becomes a `ShardedArray`, and scalars are replicated. Other leaves,
    and any `Batch`, come back unchanged. The arrays are copied, so donating the result is safe.
    A `jax.ShapeDtypeStruct` is treated as an array, but stays abstract: a target for `rs.orbax_args`.

    Args:
        tree: An array, a module, an optimiser's state or any other pytree.
        spec: A `PartitionSpec`, or a tree of them. `None` splits the axis that pads least over all devices.
        mesh: By default the mesh of `jax.set_mesh`, or else all devices.
    """
    mesh = choose_mesh(mesh)
    keyed, treedef = jax.tree.flatten_with_path(tree, is_unit)
    leaves = [leaf for _, leaf in keyed]
    splits: dict[int, Split] = {}
    for position, ((path, leaf), own) in enumerate(zip(keyed, _specs(tree, spec), strict=True)):
        if isinstance(leaf, ShardedArray) and leaf.data is not None:
            check_data(leaf, _name(path))
        elif not _has_shape(leaf):
            continue
        split = _split(leaf.shape, own, mesh, path)
        if is_abstract(leaf):
            leaves[position] = _describe(leaf, split, path)
        else:
            splits[position] = split
    if compat.tracing():
        placed = pad_all([jnp.asarray(leaves[position]) for position in splits], tuple(splits.values()))
    else:
        arrays = ((_name(keyed[i][0]), jax.tree.leaves(leaves[i])[0]) for i in splits)
        processes.require_same(mesh, arrays, "rs.shard takes the whole array from each. Initialise it from one seed.")
        placed = [_place(leaves[position], split, keyed[position][0]) for position, split in splits.items()]
    for (position, split), data in zip(splits.items(), placed):
        leaves[position] = ShardedArray(data, split) if split.shape else data
    return flax.tied_like(tree, treedef.unflatten(leaves), UNITS)


def sharded_leaves(tree: object, owner: str = "The tree") -> tuple[list[Any], PyTreeDef, dict[int, Split]]:
    """The leaves, the structure, and by position the split of each `ShardedArray` that has data."""
    leaves, treedef = jax.tree.flatten(tree, is_unit)
    splits = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, ShardedArray):
            if leaf.data is None:  # As `eqx.partition` leaves it.
                leaves[position] = None
                continue
            if not is_sound(leaf):
                path = jax.tree.leaves_with_path(tree, is_unit)[position][0]
                check_data(leaf, locate(owner, jax.tree_util.keystr(path)))
            splits[position] = leaf._split
    return leaves, treedef, splits


def has_sharded(treedef: PyTreeDef) -> bool:
    node = treedef.node_data()
    return node is not None and (node[0] is ShardedArray or any(map(has_sharded, treedef.children())))


def unshard(tree: Any) -> Any:
    """Turn every `ShardedArray` of a tree into a plain array of its true shape.

    >>> rs.unshard(rs.shard({"x": np.arange(3)}))
    {'x': Array([0, 1, 2], dtype=int32)}

    Outside `jit` they are copies, tied to no mesh, and each is whole on one device.
    """
    if compat.tracing():
        return flax.tied_like(tree, true_arrays(tree, whole=True), UNITS)
    leaves, treedef, splits = sharded_leaves(tree)
    meshes = {split.mesh for split in splits.values()}
    for position, leaf in enumerate(leaves):
        if position in splits:
            leaves[position] = (
                jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_abstract(leaf) else plain_copy(leaf.data, leaf.shape)
            )
        elif isinstance(leaf, jax.Array) and not leaf.ndim and getattr(leaf.sharding, "mesh", None) in meshes:
            leaves[position] = plain_copy(leaf, ())  # As `shard` placed it; a later step may donate the original.
    return flax.tied_like(tree, treedef.unflatten(leaves), UNITS)


def true_arrays(tree: Any, whole: bool = False) -> Any:
    """As `unshard`, but the arrays stay as distributed as they can, unless `whole`."""
    leaves, treedef, splits = sharded_leaves(tree)
    if not splits and not any(leaf is None for leaf in leaves):
        return tree
    if compat.in_manual_region():
        return treedef.unflatten(x.__jax_array__() if i in splits else x for i, x in enumerate(leaves))
    for position in [position for position in splits if isinstance(leaves[position].data, jax.ShapeDtypeStruct)]:
        split = splits.pop(position)
        sharding = NamedSharding(split.mesh, PartitionSpec() if whole else split.even_spec)
        leaves[position] = jax.ShapeDtypeStruct(split.shape, leaves[position].dtype, sharding=sharding)
    for mesh in dict.fromkeys(split.mesh for split in splits.values()):
        own = {position: split for position, split in splits.items() if split.mesh == mesh}
        specs = tuple(PartitionSpec() if whole else split.even_spec for split in own.values())
        final = whole or not compat.tracing()  # Outside `jit`, only an even sharding can stand.
        arrays = cut_all([leaves[position].data for position in own], tuple(own.values()), specs, final)
        for position, array in zip(own, arrays):
            leaves[position] = array
    return treedef.unflatten(leaves)


def shard_like(tree: Any, model: object) -> Any:
    """Shard the arrays of `tree`, such as gradients, that stand where `model` has a `ShardedArray`."""
    models, treedef, splits = sharded_leaves(model)
    if not splits or compat.in_manual_region():  # Inside a `shard_map`, each device has whole arrays.
        return tree
    leaves = treedef.flatten_up_to(tree)
    present = {position: split for position, split in splits.items() if leaves[position] is not None}
    with entered(next(iter(splits.values())).mesh):
        padded = pad_all([leaves[position] for position in present], tuple(present.values()))
    for position, data in zip(present, padded):
        leaves[position] = jax.tree.structure(models[position]).unflatten([data])
    return treedef.unflatten(leaves)
