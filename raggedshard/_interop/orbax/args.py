"""`orbax_args`."""

from typing import Any


def orbax_args(tree: Any) -> Any:
    """The `args` with which Orbax's `CheckpointManager` saves a tree, or restores one like it.

    >>> import tempfile, orbax.checkpoint as ocp
    >>> target = rs.shard({"x": jax.ShapeDtypeStruct((5,), np.int32)})
    >>> with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as manager:
    ...     _ = manager.save(0, args=rs.orbax_args(rs.shard({"x": np.arange(5)})))
    ...     manager.wait_until_finished()
    ...     rs.unshard(manager.restore(0, args=rs.orbax_args(target)))
    {'x': Array([0, 1, 2, 3, 4], dtype=int32)}

    A `ShardedArray` is stored with its true shape, shard by shard, so it loads on any mesh. Arrays,
    numbers, strings and bytes are stored; functions and other leaves come from the target. A
    checkpoint whose leaves or shapes are not the target's is refused.

    Args:
        tree: What to save, or the target of a restore. A target's values are not read, so it may
            be abstract, as from `rs.shard(eqx.filter_eval_shape(make))`.
    """
    try:
        from raggedshard._interop.orbax.handler import TreeArgs
    except ModuleNotFoundError as error:
        error.add_note("rs.orbax_args needs Orbax: install orbax-checkpoint, or raggedshard's extra `orbax`.")
        raise
    return TreeArgs(tree)
