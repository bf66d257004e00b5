"""`fill`."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch.batch import Batch
from raggedshard._batch.pack import layout_options
from raggedshard._batch.tree import TreeItems, as_tree
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import StaticLeaf, Structure, is_array, jax_dtype
from raggedshard._core.mesh import entered
from raggedshard._core.options import LayoutOptions, Options
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._map.methods import as_it_is_now
from raggedshard._plan.shapes import group_arrays
from raggedshard._run.function import PerItem, Shared, check_key, take_apart
from raggedshard._run.program.executable import ResultBatches
from raggedshard._run.registry import engine_for
from raggedshard._run.task import Task
from raggedshard._trace.trace import is_tracing_item


def fill(init: Callable[..., Array], shapes: object, *, key: jax.Array, **options: Unpack[LayoutOptions]) -> Batch:
    """Initialise a tree directly in slabs, each device its own leaves. `rs.unpack` gives the tree, also under `jit`.

    Leaf `i` is `init(jax.random.fold_in(key, i), shape, dtype)`, with the same bits on any number of devices.

    >>> shapes = {"w": jax.ShapeDtypeStruct((4, 3), "float32"), "act": "relu"}
    >>> batch = rs.fill(jax.nn.initializers.lecun_normal(), shapes, key=jax.random.key(0))
    >>> jax.tree.map(np.shape, rs.unpack(batch))
    {'act': (), 'w': (4, 3)}

    Args:
        init: A function of a key, a shape and a dtype, such as those of `jax.nn.initializers`.
        shapes: A pytree of `jax.ShapeDtypeStruct`, as `jax.eval_shape` gives. Other leaves are not counted in `i`,
            and come back untouched. With several processes, all pass the same one, and the tree is global.
        key: A single random key.
        **options: As for `rs.pack`. Unless `buckets` is given, there are as many as keep the padding small.
    """
    parsed = layout_options(options)
    _check(init, key, parsed)
    data_mesh = parsed.data_mesh()
    leaves, treedef = jax.tree.flatten(shapes)
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
    tree = TreeItems(treedef, leaves, positions)
    structure = _structure(tree)
    types = [
        (leaves[at].shape, jax_dtype(leaves[at].dtype, lambda i=i: tree.name(i))) for i, at in enumerate(positions)
    ]
    results: list[ResultBatches] = []
    with entered(data_mesh.mesh):
        call = Shared.of(_leaf, (as_it_is_now(init), PerItem(key), None), {}, [2])
        function, shared = take_apart(*jax.tree.flatten(call), [2])
        with engine_for(Task(function, parsed, fills=True), data_mesh) as engine:
            prepared = engine.choose_storage(
                group_arrays(types),
                lambda index: tree.name(index).replace("Item", "leaf", 1),
                capped="buckets" in options,
            )
            engine.launch(prepared, shared, results.append)
    return as_tree(results[0].parts[0], structure)


def _check(init: object, key: jax.Array, options: Options) -> None:
    if not callable(init):
        raise RaggedError(f"init must be a function of a key, a shape and a dtype; got a {type(init).__name__}.")
    try:
        check_key(PerItem(key))
    except RaggedError:
        raise RaggedError(f"key must be a single random key, such as jax.random.key(0); got {key!r}.") from None
    if options.padding == "manual":
        raise RaggedError('init is given a true shape, never a Padded, so padding must be "auto" or "none".')
    if is_tracing_item() or jax.sharding.get_abstract_mesh().manual_axes:
        raise RaggedError("fill takes all the devices itself. Call it outside the mapping or the shard_map.")


class _Kept(StaticLeaf):
    """An array that is not to be filled, and so belongs to the static structure."""

    __slots__ = ()

    def __init__(self, value: Array | np.generic) -> None:
        self.value = value
        self._key = id(value) if isinstance(value, jax.Array) else (value.dtype, value.shape, value.tobytes())


def _structure(tree: TreeItems) -> Structure:
    arrays = {
        position: leaf
        for position, leaf in enumerate(tree.leaves)
        if isinstance(leaf, (jax.Array, np.ndarray, np.generic)) and is_array(leaf)
    }
    for position, array in arrays.items():
        if isinstance(array, compat.Tracer):
            raise RaggedError(
                f"{tree._replace(positions=[position]).name(0).replace('Item 0', 'A leaf')} is a traced array, which "
                "a Batch cannot keep. Make it a jax.ShapeDtypeStruct, or leave it out of shapes."
            )
    treedef, slots, _ = tree._replace(leaves=[0 if i in arrays else x for i, x in enumerate(tree.leaves)]).structure()
    return Structure.of(treedef, (_Kept(arrays[i]) if i in arrays else slot for i, slot in enumerate(slots)))


def _leaf(init: Callable[..., Array], key: jax.Array, like: jax.Array) -> jax.Array:
    """What is mapped. Of its item, it reads only the type."""
    leaf = init(key, like.shape, like.dtype)
    if not is_array(leaf):
        raise RaggedError(f"init must return one array; got a {type(leaf).__name__}.")
    leaf = jnp.asarray(leaf)
    if leaf.shape != like.shape or leaf.dtype != like.dtype:
        raise RaggedError(
            f"init gives {leaf.dtype}{list(leaf.shape)} where {like.dtype}{list(like.shape)} is asked for. "
            "Make it use the shape and the dtype that it is given."
        )
    return leaf
