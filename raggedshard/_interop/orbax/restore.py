"""Reading a checkpoint into the layout of a target, once it is known to fit."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.tree_util import KeyPath

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_inexact, is_key, jax_dtype, stored_data
from raggedshard._core.mesh import axes_of, entered
from raggedshard._core.sizes import Shape
from raggedshard._hosts import processes
from raggedshard._interop.orbax.blocks import front, real_index
from raggedshard._interop.orbax.leaves import address, is_plain, is_stored, leaves_of, name
from raggedshard._jax import compat
from raggedshard._sharded.array import ShardedArray, split_of
from raggedshard._sharded.split import Split


def _holds(target: np.dtype, stored: np.dtype) -> bool:
    """Whether every value of one dtype is one of the other."""
    if jnp.issubdtype(stored, np.floating) and jnp.issubdtype(target, np.floating):
        old, new = jnp.finfo(stored), jnp.finfo(target)
        return stored == target or (new.bits > old.bits and new.nmant >= old.nmant and new.maxexp >= old.maxexp)
    return is_inexact(stored) == is_inexact(target) and np.can_cast(stored, target)


def _pieces(stored: ocp.metadata.ArrayMetadata) -> Shape | None:
    """Into how many pieces each axis was split, if the checkpoint says."""
    sharding = getattr(stored, "sharding", None)
    if not isinstance(sharding, ocp.metadata.NamedShardingMetadata):
        return None
    sizes = dict(zip(sharding.axis_names, sharding.shape))
    pieces = tuple(math.prod(int(sizes[axis]) for axis in axes_of(entry)) for entry in sharding.partition_spec)
    return pieces + (1,) * (len(stored.shape) - len(pieces))


@dataclasses.dataclass(frozen=True)
class _Pair:
    """A leaf of the target, and Orbax's record of what is stored for it.

    If `padded`, what is stored is the `.data` of a `ShardedArray`.
    """

    name: str
    target: Any
    stored: Any
    padded: bool

    @property
    def key_shape(self) -> Shape:
        dtype = getattr(self.target, "dtype", None)
        return compat.key_shape(dtype) if dtype is not None and is_key(dtype) else ()

    @property
    def shape(self) -> Shape:
        """As it should be stored."""
        return getattr(self.target, "shape", ()) + self.key_shape

    @property
    def dtype(self) -> np.dtype:
        """As it is read."""
        if self.key_shape:
            return np.dtype(np.uint32)
        on_host = isinstance(self.target, (np.ndarray, np.generic))
        return self.target.dtype if on_host else jax_dtype(self.target.dtype, lambda: self.name)

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """`None` for an array that is tied to no device, and so can meet those of any mesh."""
        return getattr(self.target, "sharding", None) if getattr(self.target, "committed", True) else None

    @property
    def is_text(self) -> bool:
        return isinstance(self.target, (str, bytes, bytearray))

    def check(self) -> None:
        if self.is_text != isinstance(self.stored, ocp.metadata.StringMetadata):
            raise RaggedError(f"{self.name} is a string in only one of the target and the checkpoint.")
        if self.is_text:
            return
        found = tuple(self.stored.shape or ())
        fits = found == self.shape
        if self.padded and len(found) == len(self.shape):
            pieces = _pieces(self.stored) or tuple(size + 1 for size in found)
            fits = all(0 <= size - true < count for size, true, count in zip(found, self.shape, pieces))
        if not fits:
            as_keys = " as key data" if self.key_shape else ""
            with_padding = ", with padding" if self.padded else ""
            raise RaggedError(
                f"{self.name} has shape {self.shape}{as_keys}, but the checkpoint has {found}{with_padding}. "
                "Give a target with the shapes that were saved."
            )
        if is_plain(self.target):
            return
        if isinstance(self.stored, ocp.metadata.ScalarMetadata):  # A Python number, which had no width.
            fits = is_inexact(self.dtype) or np.dtype(self.stored.dtype).kind in ("b" if self.dtype == bool else "biu")
        else:
            fits = _holds(self.dtype, self.stored.dtype)
        if not fits:
            raise RaggedError(
                f"{self.name} has dtype {self.target.dtype}, but the checkpoint has {self.stored.dtype}, whose values "
                "it may change. Restore with the stored dtype, and convert afterwards."
            )

    def _spread(self, split: Split) -> ocp.RestoreArgs:
        # Not being strict, Orbax fills what lies beyond the stored shape with zeros, and cuts what does not fit.
        shape = split.padded + self.key_shape
        return ocp.ArrayRestoreArgs(
            restore_type=jax.Array, sharding=split.sharding, global_shape=shape, dtype=self.dtype, strict=False
        )

    def request(self) -> ocp.RestoreArgs:
        if isinstance(self.target, ShardedArray):
            return self._spread(split_of(self.target))
        if self.is_text:
            return ocp.RestoreArgs()
        if self.sharding is None or not self.shape:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(
            restore_type=jax.Array, sharding=self.sharding, global_shape=self.shape, dtype=self.dtype
        )

    def request_with_padding(self) -> ocp.RestoreArgs:
        shape = tuple(self.stored.shape[: len(self.target.shape)])
        return self._spread(dataclasses.replace(split_of(self.target), shape=shape))

    def has_more(self, value: jax.Array) -> bool:
        """Whether this process's shards of `value` hold anything beyond the target's shape."""
        with entered(split_of(self.target).mesh):
            data = stored_data(value)
        for shard in data.addressable_shards:
            outside = np.asarray(shard.data) != 0
            outside[front(real_index(shard, self.shape))] = False
            if outside.any():
                return True
        return False

    def finish(self, value: Any) -> object:
        if isinstance(self.target, (bytes, bytearray)):
            return type(self.target).fromhex(value)
        if is_plain(self.target):
            return value if isinstance(value, str) else value.item()
        if isinstance(value, np.ndarray):
            check_fits(value, self.dtype, lambda: f"{self.name}, in the checkpoint,")
            value = value.astype(self.dtype)
            if isinstance(self.target, (np.ndarray, np.generic)):
                return value if isinstance(self.target, np.ndarray) else value[()]
            value = self._place(value)
        with entered(getattr(value.sharding, "mesh", None)):
            if self.key_shape and not is_key(value.dtype):
                value = compat.wrap_keys(value, self.target.dtype)
        if is_key(value.dtype) and value.dtype != self.target.dtype:
            raise RaggedError(
                f"{self.name} has dtype {self.target.dtype}, but the checkpoint has {value.dtype}. "
                "Give a target with keys of that kind."
            )
        return ShardedArray(value, split_of(self.target)) if isinstance(self.target, ShardedArray) else value

    def _place(self, host: np.ndarray) -> jax.Array:
        if not host.ndim and self.target.weak_type:
            return jax.device_put(host.item(), self.sharding)
        if self.sharding is None:
            return jax.device_put(host)
        return jax.make_array_from_callback(host.shape, self.sharding, lambda _: host)


def _match(keyed: list[tuple[KeyPath, object]], stored: object) -> dict[int, tuple[tuple[str, ...], _Pair]]:
    """By position in the target, the address of each stored leaf, and what is known of it."""
    left = {address(path): record for path, record in jax.tree.leaves_with_path(stored, lambda node: node is None)}
    matches = {}
    for position, (path, leaf) in enumerate(keyed):
        if not is_stored(leaf):
            continue
        where = address(path)
        padded = left.get((*where, "data")) is not None
        if padded and not isinstance(leaf, ShardedArray):
            raise RaggedError(
                f"{name(path)} has a leaf 'data' below it in the checkpoint, as a padded ShardedArray has. "
                "Pass the target through rs.shard, or give one like the tree that was saved."
            )
        if padded:
            where += ("data",)
        if left.get(where) is not None:
            matches[position] = where, _Pair(name(path), leaf, left.pop(where), padded)
        elif not (is_plain(leaf) and where in left):
            raise RaggedError(f"{name(path)} is not in the checkpoint. Give a target like the tree that was saved.")
    for where, record in left.items():
        if record is not None:
            raise RaggedError(
                f"The checkpoint has a leaf at {'/'.join(where)}, but the target has none. "
                "Give a target like the tree that was saved."
            )
    return matches


def restore(target: object, stored: object, read: Callable[[object, object], object]) -> object:
    """`stored` is Orbax's metadata. `read` takes an item and restore arguments of that structure."""
    keyed, treedef = leaves_of(target)
    matches = _match(keyed, stored)
    pairs = dict(matches.values())
    for pair in pairs.values():
        pair.check()

    def fetch(requests: dict[tuple[str, ...], ocp.RestoreArgs]) -> dict[tuple[str, ...], Any]:
        item = jax.tree.map_with_path(lambda path, _: 0 if address(path) in requests else ocp.PLACEHOLDER, stored)
        args = jax.tree.map_with_path(lambda path, _: requests.get(address(path), ocp.RestoreArgs()), stored)
        return {address(path): value for path, value in jax.tree.leaves_with_path(read(item, args))}

    longer = {where: pair for where, pair in pairs.items() if pair.padded and pair.stored.shape != pair.shape}
    if longer:
        _check_padding(longer, fetch({where: pair.request_with_padding() for where, pair in longer.items()}))
    values = fetch({where: pair.request() for where, pair in pairs.items()})
    leaves = [leaf for _, leaf in keyed]
    for position, (where, pair) in matches.items():
        leaves[position] = pair.finish(values[where])
    return treedef.unflatten(leaves)


def _check_padding(pairs: dict[tuple[str, ...], _Pair], values: dict[tuple[str, ...], jax.Array]) -> None:
    """A padded checkpoint has no true shapes, but what the target takes for padding must be zeros."""

    def check() -> None:
        for where, pair in pairs.items():
            if pair.has_more(values[where]):
                raise RaggedError(
                    f"{pair.name} has shape {pair.shape}, but the checkpoint has {pair.stored.shape}, and what would "
                    "be cut off is not all zeros. Give a target with the shapes that were saved. If it has them, the "
                    "padding was changed before it was saved: read its 'data' with plain Orbax, and cut that yourself."
                )

    for mesh in dict.fromkeys(split_of(pair.target).mesh for pair in pairs.values()):
        processes.agree(mesh, check)
