"""The handler behind `orbax_args`: Orbax's own for pytrees, with leaves converted on the way in and out."""

import dataclasses
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.tree_util import KeyPath
from orbax.checkpoint.future import Future

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_array
from raggedshard._interop.orbax.blocks import Whole, WholeHandler
from raggedshard._interop.orbax.leaves import generators, hides_arrays, is_plain, leaves_of, name, without_mixed_keys
from raggedshard._interop.orbax.restore import restore
from raggedshard._sharded.array import ShardedArray, is_abstract

_GENERATORS = "raggedshard.generators"


def _storable(path: KeyPath, leaf: Any) -> object:
    if is_abstract(leaf):
        raise RaggedError(f"{name(path)} is abstract, so it has no values to save. Pass the arrays themselves.")
    if isinstance(leaf, np.ma.MaskedArray):
        raise RaggedError(f"{name(path)} is a masked array, whose mask would be lost. Save .data and .mask apart.")
    if is_array(leaf):
        if 0 in leaf.shape:
            raise RaggedError(f"{name(path)} has shape {leaf.shape}, and Orbax stores no empty array. Leave it out.")
        if isinstance(leaf, ShardedArray):
            return Whole(leaf)
        return np.asarray(leaf) if np.isscalar(leaf) else leaf
    if not is_plain(leaf):
        if hides_arrays(leaf):
            raise RaggedError(
                f"{name(path)} is a {type(leaf).__name__}, which is no pytree, so its arrays would not be stored. "
                "Register its class with JAX, put NumPy arrays in its place, or leave it out."
            )
        return None
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
        raise RaggedError(f"{name(path)} is an integer of over 64 bits, which Orbax cannot store. Save it as a string.")
    if isinstance(leaf, (bytes, bytearray)):
        return leaf.hex()
    return np.asarray(leaf) if isinstance(leaf, complex) else leaf


class TreeHandler(ocp.PyTreeCheckpointHandler):
    def __init__(self) -> None:
        handlers = ocp.type_handlers
        usual = [(kind, handlers.get_type_handler(kind)) for kind in handlers.supported_types()]
        super().__init__(type_handler_registry=handlers.create_type_handler_registry((Whole, WholeHandler()), *usual))
        # A checkpoint names the handler that can read it, while the class must register under a name of its own.
        vars(self)["typestr"] = ocp.StandardCheckpointHandler.typestr

    async def async_save(self, directory: Any, *_: object, args: Any = None, **__: object) -> list[Future] | None:
        notes: dict[str, Any] = {_GENERATORS: generators(args.tree)}
        save = ocp.args.PyTreeSave(args.storable(), custom_metadata=notes)
        return await super().async_save(directory, args=save)

    def restore(self, directory: Any, *_: object, args: Any = None, **__: object) -> object:
        plain = super().restore

        def read(item: object, restore_args: object) -> object:
            return plain(directory, args=ocp.args.PyTreeRestore(item, restore_args))

        if args is None or args.tree is None:
            raise RaggedError("Restoring needs a target. Pass args=rs.orbax_args(target).")
        metadata = self.metadata(directory)
        stored = (metadata.custom_metadata or {}).get(_GENERATORS, {})
        for place, own in generators(args.tree).items():
            if stored.get(place, own) != own:
                raise RaggedError(
                    f"The target has dtype {own} at {place}, but the checkpoint has {stored[place]}. "
                    "Give a target with keys of that kind."
                )
        return restore(args.tree, metadata.tree, read)


@ocp.args.register_with_handler(TreeHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class TreeArgs(ocp.args.CheckpointArgs):
    tree: object = None

    def __post_init__(self) -> None:
        leaves_of(self.tree)

    def storable(self) -> object:
        keyed, treedef = leaves_of(self.tree)
        if jax.tree_util.treedef_is_leaf(treedef):
            raise RaggedError("Orbax saves a tree, and not a lone value. Put it in a dict.")
        return without_mixed_keys(treedef.unflatten([_storable(path, leaf) for path, leaf in keyed]))
