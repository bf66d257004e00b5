"""Replacements for the habits of `pmap`: a leading device axis, optional collectives, and sums over processes.

Every function of a tree works on its arrays, and on its Python numbers outside Equinox modules. Other leaves come
back untouched.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from raggedshard._core.axes import AxisName, mapped_axes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_array, is_inexact, is_key, jax_dtype, locate, outside_modules
from raggedshard._core.mesh import all_devices
from raggedshard._core.options import check_count
from raggedshard._hosts import processes
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._sharded.array import ShardedArray, is_sharded
from raggedshard._sharded.shard import unshard
from raggedshard.parallel import _rows

__all__ = [
    "copy",
    "host_gather",
    "host_mean",
    "host_sum",
    "in_axis",
    "on_device",
    "pmean",
    "psum",
    "replicate",
    "split_key",
]

_Leaf: TypeAlias = Array | ShardedArray  # Python's numbers count as arrays.


def _data(tree: object) -> tuple[list[tuple[str, _Leaf]], Callable[[Sequence[object]], object]]:
    """Each array or number with its name for errors, and a function that puts others in their places."""
    pairs, treedef = jax.tree.flatten_with_path(tree)
    chosen = {
        position: (locate("The tree", jax.tree_util.keystr(path)), leaf)
        for position, ((path, leaf), outside) in enumerate(zip(pairs, outside_modules(treedef)))
        if is_array(leaf) or (outside and type(leaf) in (bool, int, float, complex))
    }

    def rebuild(values: Sequence[object]) -> object:
        new = dict(zip(chosen, values))
        return treedef.unflatten(new.get(position, leaf) for position, (_, leaf) in enumerate(pairs))

    return list(chosen.values()), rebuild


def _plain(leaf: _Leaf) -> Array:
    return unshard(leaf) if is_sharded(leaf) else leaf


def _refuse_traces(name: str, instead: str) -> None:
    if compat.tracing():
        raise RaggedError(f"rs.parallel.{name} cannot run under jit or another transformation. {instead}")


def replicate(tree: Any, *, mesh: Mesh | None = None) -> Any:
    """Give each array a leading axis with one copy per device, each on its device, for `pmap` or `shard_map`.

    >>> copies = rs.parallel.replicate({"w": np.ones(3), "name": "x"})
    >>> copies["w"].shape == (jax.local_device_count(), 3), copies["name"]
    (True, 'x')

    Args:
        tree: Any pytree.
        mesh: The new axis is split over all of its axes. By default the mesh of `jax.set_mesh`, or else this
            process's devices on one axis, `"data"`.
    """
    data, rebuild = _data(tree)
    data = [(where, _plain(leaf)) for where, leaf in data]
    for where, leaf in data:
        if not isinstance(leaf, jax.Array):
            check_fits(leaf, jax_dtype(np.asarray(leaf).dtype, where.__str__), where.__str__)
    return rebuild(_rows.repeat([leaf for _, leaf in data], _rows.mesh_for_rows(mesh)))


def _row(leaf: _Leaf, index: int, where: str) -> Array:
    if not getattr(leaf, "ndim", 0):
        return _plain(leaf)
    return _rows.row(leaf.data if is_sharded(leaf) else leaf, leaf.shape, index, where)


def on_device(tree: Any, index: int = 0) -> Any:
    """One device's row of each array, left where it is: the inverse of `replicate`.

    >>> doubled = jax.pmap(lambda x: 2 * x)(rs.parallel.replicate(jnp.arange(3)))
    >>> rs.parallel.on_device(doubled)
    Array([0, 2, 4], dtype=int32)

    Nothing is transferred. On CPU nothing is compiled either; elsewhere, dropping the axis compiles once per shape.

    Args:
        tree: Arrays with a leading device axis, as `replicate` and `pmap` return them, or arrays that lie on one
            device. Scalars are left alone.
        index: Which row, among those that this process holds.
    """
    _refuse_traces("on_device", "There, index the array: x[index].")
    index = check_count("index", index, least=0)
    data, rebuild = _data(tree)
    return rebuild([_row(leaf, index, where) for where, leaf in data])


def split_key(key: Array, *, mesh: Mesh | None = None) -> jax.Array:
    """A different key for each device, laid out as by `replicate`.

    >>> noise = jax.pmap(jax.random.normal)(rs.parallel.split_key(jax.random.key(0)))
    >>> len(set(noise.tolist())) == jax.local_device_count()
    True

    The keys are the rows of `jax.random.split`. Give every process the same key, and each gets its own rows.

    Args:
        key: One key, typed or raw.
        mesh: As for `replicate`.
    """
    is_typed = is_array(key) and is_key(key.dtype) and key.ndim == 0
    is_raw = is_array(key) and not is_key(key.dtype) and key.dtype == np.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise RaggedError(f"split_key takes a single random key, such as jax.random.key(0); got {key!r}.")
    return _rows.split(key, _rows.mesh_for_rows(mesh))


def in_axis(axis_name: AxisName) -> bool:
    """Whether the caller is inside a `shard_map`, `pmap` or `vmap` that maps this axis, or this tuple of axes.

    >>> rs.parallel.in_axis("i")
    False
    >>> jax.vmap(lambda x: x + rs.parallel.in_axis("i"), axis_name="i")(jnp.zeros(2))
    Array([1., 1.], dtype=float32)

    `None` is never mapped. Where some axis is mapped, a name that is not raises, since it is probably misspelt.
    """
    return bool(mapped_axes(axis_name))


def _across(collective: Callable[..., list[jax.Array]], tree: object, axis_name: AxisName) -> object:
    axes = mapped_axes(axis_name)
    if not axes:
        return tree
    data, rebuild = _data(tree)
    return rebuild(collective([leaf for _, leaf in data], axes))


def psum(x: Any, axis_name: AxisName) -> Any:
    """`lax.psum` of a tree where `in_axis(axis_name)`, and otherwise `x` itself.

    >>> total = lambda x: rs.parallel.psum(x, "i")
    >>> total(3), jax.vmap(total, axis_name="i")(jnp.array([1, 2]))
    (3, Array([3, 3], dtype=int32))
    """
    return _across(lax.psum, x, axis_name)


def pmean(x: Any, axis_name: AxisName) -> Any:
    """`lax.pmean` of a tree where `in_axis(axis_name)`, and otherwise `x` itself.

    >>> mean = lambda x: rs.parallel.pmean(x, "i")
    >>> mean(3.0), jax.vmap(mean, axis_name="i")(jnp.array([1.0, 2.0]))
    (3.0, Array([1.5, 1.5], dtype=float32))
    """
    return _across(lax.pmean, x, axis_name)


def _on_host(leaf: _Leaf, where: str) -> np.ndarray:
    data = leaf.data if is_sharded(leaf) else leaf
    if isinstance(data, jax.Array) and not (data.is_fully_addressable or data.is_fully_replicated):
        raise RaggedError(
            f"{where} is split over several processes, so it is no value of this one. "
            "Reduce it under jit, or take this process's part with rs.parallel.on_device."
        )
    array = processes.to_host(_plain(leaf))
    if array.dtype.kind != "b" and not jnp.issubdtype(array.dtype, np.number):
        raise RaggedError(f"{where} has dtype {array.dtype}. Pass numbers of at most 64 bits.")
    return array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array


def _over_processes(name: str, tree: object, combine: Callable[[Array, str], Array]) -> object:
    _refuse_traces(name, "Call it on the results, or use rs.parallel.psum inside.")
    data, rebuild = _data(tree)
    shares = processes.agree(all_devices(), lambda: [(where, _on_host(leaf, where)) for where, leaf in data])
    forms = [[f"{where} is {x.dtype.name}{list(x.shape)}" for where, x in share] for share in shares]
    for process, form in enumerate(forms):
        if form != forms[0]:
            one, other = next(pair for pair in zip_longest(forms[0], form, fillvalue="Nothing") if len(set(pair)) > 1)
            raise RaggedError(
                f"Process 0: {one}. Process {process}: {other}. Pass the same structure, shapes and dtypes in each."
            )
    results = []
    for position, (where, leaf) in enumerate(data):
        stack = np.stack([share[position][1] for share in shares])
        keys = hasattr(leaf, "dtype") and is_key(leaf.dtype)
        results.append(combine(compat.wrap_keys(stack, leaf.dtype) if keys else stack, where))
    return rebuild(results)


def _wide_sum(stack: Array, where: str) -> np.ndarray:
    """In process order, so that every process gets the same bits. Integers become Python's, which cannot wrap."""
    if is_key(stack.dtype):
        raise RaggedError(f"{where} is a random key, which cannot be added up. Leave it out, or use host_gather.")
    wide = np.result_type(np.float64, stack.dtype) if is_inexact(stack.dtype) else object
    return np.asarray(stack.astype(wide).sum(axis=0), wide)


def _sum(stack: Array, where: str) -> np.ndarray:
    total = _wide_sum(stack, where)
    try:
        return total.astype(stack.dtype if is_inexact(stack.dtype) or stack.dtype == np.uint64 else np.int64)
    except OverflowError:
        raise RaggedError(f"{where} has a sum that does not fit in 64 bits. Convert it to floats.") from None


def _mean(stack: Array, where: str) -> np.ndarray:
    return np.asarray(_wide_sum(stack, where) / len(stack), stack.dtype if is_inexact(stack.dtype) else np.float64)


def host_gather(tree: Any) -> Any:
    """Every process's value of each leaf, as a NumPy array with a leading axis in process order.

    >>> rs.parallel.host_gather({"seen": 2**40 + 1})
    {'seen': array([1099511627777])}

    Values keep their bits, 64-bit ones too. Every process must call it, with the same shapes and dtypes.
    """
    return _over_processes("host_gather", tree, lambda stack, _: stack)


def host_sum(tree: Any) -> Any:
    """The sum of each leaf over the processes, as a NumPy array. Every process must call it.

    >>> rs.parallel.host_sum({"tokens": 2**40 + 1, "loss": 0.1})
    {'loss': array(0.1), 'tokens': array(1099511627777)}

    Integers and booleans give exact 64-bit integers. Floats are added in float64, and keep their dtype.
    """
    return _over_processes("host_sum", tree, _sum)


def host_mean(tree: Any) -> Any:
    """The mean of each leaf over the processes, as a NumPy array. Every process must call it.

    >>> rs.parallel.host_mean(np.array([1, 2]))
    array([1., 2.])

    Each process weighs the same. Integers and booleans give float64, and floats keep their dtype.
    """
    return _over_processes("host_mean", tree, _mean)


def copy(tree: Any) -> Any:
    """The same values in new buffers on the same devices, which survive the donation of the originals.

    >>> x = jnp.ones(2)
    >>> kept = rs.parallel.copy(x)
    >>> _ = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    >>> x.is_deleted(), kept
    (True, Array([1., 1.], dtype=float32))
    """

    def fresh(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) or is_sharded(leaf):
            return leaf.copy()
        if not isinstance(leaf, jax.Array):
            return leaf
        if is_key(leaf.dtype):
            return compat.wrap_keys(copy(jax.random.key_data(leaf)), leaf.dtype)
        if compat.tracing():
            return jnp.copy(leaf)
        return jax.device_put(leaf, leaf.sharding if leaf.committed else None, may_alias=False)

    return jax.tree.map(fresh, tree)
