"""`shard` and `unshard`, and the same steps for the leaves of a call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from raggedshard._batch.batch import Batch
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_array, is_key, jax_dtype, locate
from raggedshard._core.mesh import axes_of, choose_mesh, entered, least_padded_axis
from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._sharded import layouts
from raggedshard._sharded.array import ShardedArray, is_abstract, is_sharded
from raggedshard._sharded.split import Split, Stored, cut_all, from_host, is_weak_scalar, pad_all, plain_copy, to_host
from raggedshard._sharded.unsafe_axes import safe_axes

UNITS = (ShardedArray, Batch)


def _has_shape(value: object) -> bool:
    return is_array(value) or is_abstract(value)


def _name(path: KeyPath) -> str:
    return locate("The tree", jax.tree_util.keystr(path)) if path else "The array"


def _least_padding(shape: Shape, mesh: Mesh) -> PartitionSpec:
    """Split one axis over all devices, if any is safe. So is an uneven one, which other code gets whole."""
    safe = safe_axes(shape) or [axis for axis, size in enumerate(shape) if size % mesh.size]
    axis = least_padded_axis(shape, mesh.size, safe) if safe else None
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
        specs.extend([spec] * len(jax.tree.leaves(subtree, layouts.is_batch)))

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


def _data(leaf: Any) -> Any:
    return leaf.data if is_sharded(leaf) else leaf


def _place(leaf: Array, split: Split, path: KeyPath) -> jax.Array:
    data = _data(leaf)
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
    Under a transformation the arrays stay tracers, and `rs.jit` returns them as `ShardedArray`s.

    Args:
        tree: An array, a module, an optimiser's state or any other pytree.
        spec: A `PartitionSpec`, or a tree of them. `None` splits the axis that pads least over all devices,
            but none that may be a convolution's window.
        mesh: By default the mesh of `jax.set_mesh`, or else all devices.
    """
    mesh = choose_mesh(mesh)
    keyed, treedef = jax.tree.flatten_with_path(tree, layouts.is_batch)
    leaves = [leaf for _, leaf in keyed]
    splits: dict[int, Split] = {}
    for position, ((path, leaf), own) in enumerate(zip(keyed, _specs(tree, spec), strict=True)):
        if not _has_shape(leaf):
            continue
        split = _split(leaf.shape, own, mesh, path)
        if is_abstract(leaf):
            leaves[position] = _describe(leaf, split, path)
        else:
            splits[position] = split
    if compat.tracing():
        stored = _padded(leaves, splits)
    else:
        arrays = ((_name(keyed[i][0]), _data(leaves[i])) for i in splits)
        processes.require_same(mesh, arrays, "rs.shard takes the whole array from each. Initialise it from one seed.")
        for position, split in splits.items():
            leaves[position] = _place(leaves[position], split, keyed[position][0])
        stored = Stored(leaves, tuple(splits.items()))
    return flax.tied_like(tree, treedef.unflatten(wrapped(stored)), UNITS)


def unshard(tree: Any) -> Any:
    """Copy every `ShardedArray` of a tree, and every other array on a mesh, into a plain array on one device.

    >>> rs.unshard(rs.shard({"x": np.arange(3)}))
    {'x': Array([0, 1, 2], dtype=int32)}

    The copies are tied to no mesh, and survive the donation of the originals. Tracers and any `Batch` stay as they are.
    """
    return gathered(tree, _is_on_mesh)


def _is_on_mesh(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, compat.Tracer) and hasattr(leaf.sharding, "mesh")


def gathered(tree: Any, is_chosen: Callable[[object], bool] = is_sharded) -> Any:
    """As `unshard`, but only for the chosen leaves."""

    def copy(leaf: Any) -> object:
        if not is_chosen(leaf):
            return leaf
        return (
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_abstract(leaf) else plain_copy(_data(leaf), leaf.shape)
        )

    return flax.tied_like(tree, jax.tree.map(copy, tree, is_leaf=layouts.is_batch), UNITS)


def mesh_of(leaves: Sequence[object]) -> Mesh | None:
    """That of the first `ShardedArray`."""
    return next((leaf._own_split.mesh for leaf in leaves if is_sharded(leaf)), None)


def as_stored(leaves: Sequence[object]) -> Stored:
    """Each `ShardedArray` as its data. Nothing runs."""
    splits = tuple((position, leaf._own_split) for position, leaf in enumerate(leaves) if is_sharded(leaf))
    return Stored(list(map(_data, leaves)), splits)


def _replaced(leaves: Sequence[object], splits: dict[int, Split], convert: Callable[..., list[jax.Array]]) -> list[Any]:
    """`convert` takes the leaves at those positions and their splits, a mesh at a time."""
    found = list(leaves)
    for mesh in dict.fromkeys(split.mesh for split in splits.values()):
        own = {position: split for position, split in splits.items() if split.mesh == mesh}
        with entered(mesh):
            for position, array in zip(own, convert([leaves[position] for position in own], tuple(own.values()))):
                found[position] = array
    return found


def _padded(leaves: Sequence[object], splits: dict[int, Split]) -> Stored:
    """The true arrays at those positions, as padded data."""
    return Stored(_replaced(leaves, splits, pad_all), tuple(splits.items()))


def cut(stored: Stored, spec_for: Callable[[Split], PartitionSpec] = lambda split: split.even_spec) -> list[Any]:
    """The inverse of `_padded`."""
    final = not (compat.tracing() and layouts.is_recording())  # Only `rs.jit` lets no uneven sharding out.

    def convert(data: list[jax.Array], splits: tuple[Split, ...]) -> list[jax.Array]:
        arrays = cut_all(data, splits, tuple(map(spec_for, splits)), final)
        for array, source, split in zip(arrays, data, splits):
            if split.shape:
                layouts.record(array, source, split)
        return arrays

    return _replaced(stored.leaves, dict(stored.splits), convert)


def wrapped(stored: Stored) -> list[Any]:
    """The inverse of `as_stored`. Traced data becomes a tracer of the true shape."""
    leaves = list(stored.leaves)
    traced = []
    for position, split in stored.splits:
        if isinstance(leaves[position], compat.Tracer):
            traced.append((position, split))
        elif split.shape:
            leaves[position] = ShardedArray(leaves[position], split)
    return cut(Stored(leaves, tuple(traced)), lambda split: split.plain_spec)


def true_arrays(tree: Any) -> Any:
    """Each `ShardedArray` as a plain array that stays as distributed as it can."""
    if compat.in_manual_region():
        return gathered(tree)
    leaves, treedef = jax.tree.flatten(tree, layouts.is_batch)
    for position, leaf in enumerate(leaves):
        if is_sharded(leaf) and is_abstract(leaf):
            sharding = NamedSharding(leaf._own_split.mesh, leaf._own_split.even_spec)
            leaves[position] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    return treedef.unflatten(cut(as_stored(leaves)))


def _beside(tree: Any, array: Any) -> Any:
    """`tree` on the mesh of a plain array, such as the one that `optax.apply_updates` makes of a sharded one."""
    if not _is_on_mesh(array):
        return tree
    mesh = array.sharding.mesh
    first = next(filter(_is_on_mesh, jax.tree.leaves(tree)), array)
    if first.sharding.mesh == mesh or not (first.is_fully_addressable and array.is_fully_addressable):
        return tree
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: jax.device_put(leaf, whole) if _is_on_mesh(leaf) else leaf, tree)


def shard_like(tree: Any, model: object) -> Any:
    """Shard the arrays of `tree`, such as gradients, that stand where `model` has a `ShardedArray`."""
    models, treedef = jax.tree.flatten(model, layouts.is_batch)
    if compat.in_manual_region():  # Inside a `shard_map`, each device has whole arrays.
        return tree
    if mesh_of(models) is None:
        return _beside(tree, next(filter(is_array, models), None))
    leaves = treedef.flatten_up_to(tree)
    wanted = dict(as_stored(models).splits)
    done = dict(as_stored(leaves).splits)
    leaves = [true_arrays(x) if i in done and done[i] != wanted.get(i) else x for i, x in enumerate(leaves)]
    splits = {i: split for i, split in wanted.items() if leaves[i] is not None and done.get(i) != split}
    return treedef.unflatten(wrapped(_padded(leaves, splits)))
