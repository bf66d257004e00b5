"""`ShardedArray`: padded data that computes as its true array."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from numpy.typing import DTypeLike

from raggedshard._core import leaves
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_array, jax_dtype
from raggedshard._core.mesh import entered, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._jax import callers, compat
from raggedshard._jax.types import Array
from raggedshard._sharded import indexing, moving
from raggedshard._sharded.results import plain_spec, result_split
from raggedshard._sharded.split import Split, cut_all, from_host, pin, plain_copy, to_host
from raggedshard._sharded.stacking import splits_for
from raggedshard._trace.strides import without_idle_strides
from raggedshard._trace.trace import is_tracing_item
from raggedshard._trace.walk import rewritten

_MOST_IN_REPR = 8

_Operation: TypeAlias = Callable[..., object]


def _unary(op: _Operation) -> Callable[..., Any]:
    return lambda self: _compute(op, (self,))


def _binary(op: _Operation, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "ShardedArray", other: object) -> object:
        other = _operand(other, self)
        if other is None:
            return NotImplemented
        if op is operator.pow and type(other) is int and not reflected:  # Products are exact, and faster.
            return _compute(op, (self,), other)
        return _compute(op, (other, self) if reflected else (self, other))

    return method


def _both_ways(op: _Operation) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(op), _binary(op, reflected=True)


def _for_caller(array: "ShardedArray") -> "Array | ShardedArray":
    """NumPy and `jax.numpy` pass some functions on to an array's method, and are to give their own kind of array."""
    caller = sys._getframe(2)
    if caller.f_globals.get("__name__", "").partition(".")[0] == "numpy":
        return np.asarray(array)
    return array.__jax_array__() if callers.is_jax_numpy(caller) else array


def _call(
    x: jax.Array, arrays: list[jax.Array], name: str, structure: leaves.Structure, split: Split | None
) -> jax.Array:
    args, kwargs = structure.build(arrays)
    if name in ("argmin", "argmax") and (args[0] if args else kwargs.get("axis")) is None:  # They would ravel it.
        position = getattr(moving.reshape(x, (x.size,), "C", split), name)(*args, **kwargs)
        return position.reshape(position.shape * x.ndim)
    return getattr(x, name)(*args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    def method(self: "ShardedArray", *_: object, **__: object) -> object:
        plain = _for_caller(self)
        if plain is not self:
            return getattr(plain, name)(*_, **__)
        structure, arrays = leaves.split((_, __), f"The call of {name}", lambda x: is_array(x) and not np.isscalar(x))
        return _compute(_call, (self, arrays), name, structure, self._split_in_use)

    method.__name__ = name
    method.__qualname__ = f"ShardedArray.{name}"
    method.__doc__ = f"As `jax.Array.{name}`, of the true array."
    return method


@jax.tree_util.register_pytree_with_keys_class
class ShardedArray:
    """An array of any shape, padded with zeros so that it shards evenly. `rs.shard` makes one.

    Operators, indexing, reductions, `.T`, `.reshape` and `.astype` act on the true array, where it lies. They give
    another `ShardedArray`, or a plain scalar. `jax.numpy` functions take one too, and give plain arrays.

    >>> x = rs.shard(np.arange(5.0))
    >>> x.shape, x.data.shape[0] % jax.device_count(), int(x.mask.sum())
    ((5,), 0, 5)
    >>> np.asarray(x - x.mean())
    array([-2., -1.,  0.,  1.,  2.], dtype=float32)
    """

    __module__ = "raggedshard"

    def __init__(self, data: Any, split: Split) -> None:
        self._child = data
        self._own = split

    def tree_flatten_with_keys(self) -> tuple[tuple[tuple[Hashable, object]], Split]:
        return ((jax.tree_util.GetAttrKey("data"), self._child),), self._own

    @classmethod
    def tree_unflatten(cls, split: Split, children: Sequence[object]) -> "ShardedArray":
        return cls(children[0], split)

    @property
    def data(self) -> Any:
        """The padded, sharded array: the only leaf of this pytree."""
        return self._child.data if isinstance(self._child, ShardedArray) else self._child

    @data.setter
    def data(self, value: object) -> None:
        if isinstance(self._child, ShardedArray):
            value = jax.tree.map(lambda _: value, self._child)
        self._child = value

    def _nested(self) -> tuple[Split, ...]:
        return (self._own, *(self._child._nested() if isinstance(self._child, ShardedArray) else ()))

    def _candidates(self) -> tuple[Split | None, ...]:
        shape = getattr(self.data, "shape", None)
        if shape is None or (shape == self._own.padded and self._child is self.data):
            return (self._own,)
        return splits_for(self._nested(), tuple(shape))

    @property
    def _split(self) -> Split:
        """That of the data as it is now, which a transformation may have stacked or sliced."""
        found = self._candidates()
        if len(found) != 1 or found[0] is None:
            raise _misshapen(self, "The ShardedArray")
        return found[0]

    @property
    def _split_in_use(self) -> Split | None:
        return None if _on_one_device() else self._split

    @property
    def shape(self) -> Shape:
        """The true shape."""
        return self._split.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of real elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def mask(self) -> jax.Array:
        """Shaped and sharded like `data`, and `True` on its real elements."""
        with compat.eagerly():
            return from_host(np.broadcast_to(True, self.shape), self._split)

    @property
    def T(self) -> Any:
        return _compute(jnp.transpose, (self,), like=self._split.transposed())

    def reshape(self, *shape: Any, order: Literal["C", "F"] = "C") -> Any:
        """As `jax.Array.reshape`, of the true array."""
        plain = _for_caller(self)
        if plain is not self:
            return plain.reshape(*shape, order=order)
        new = np.empty(self.shape, dtype=[]).reshape(*shape, order=order).shape  # Its elements take no bytes.
        return _compute(moving.reshape, (self,), new, order, self._split_in_use)

    def block_until_ready(self) -> "ShardedArray":
        jax.block_until_ready(self.data)
        return self

    astype = _method("astype")
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    min, max, argmin, argmax, any, all = map(_method, ("min", "max", "argmin", "argmax", "any", "all"))

    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, operator.abs, operator.invert))
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_binary, (operator.eq, operator.ne))
    __hash__ = object.__hash__

    def __getitem__(self, index: object) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        form, arrays = indexing.take_apart(tuple(map(_as_index, parts)), self.shape)
        return _compute(indexing.select, (self, arrays), form, self._split_in_use)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array of rank 0 has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise RaggedError(f"The truth of a ShardedArray of shape {self.shape} is ambiguous. Use .any() or .all().")
        return bool(self.any())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        _check_values(self)
        return np.array(to_host(self.data, self.shape), dtype, copy=copy)

    def __jax_array__(self) -> Any:
        if callers.is_array_operator(sys._getframe(1)):
            return self  # `array + self` then gives way to `__radd__`, which gathers nothing.
        _check_values(self)
        split = self._split
        if _on_one_device():
            return _whole(self.data, split.shape)
        with entered(split.mesh):
            return cut_all([self.data], (split,), (plain_spec(split),), not compat.tracing())[0]

    def _describe(self, holdings: Callable[[list[str]], str]) -> str:
        kind = getattr(self.data, "dtype", self.data)
        found = self._candidates()
        if len(found) != 1 or found[0] is None:
            return f"ShardedArray(data of shape {self.data.shape}, which does not fit shape {self._own.shape})"
        held = [f"{_spelled(ids)}: {part}" for part, ids in found[0].holdings().items()]
        return f"ShardedArray({kind}{list(found[0].shape)}, {found[0].spec}{holdings(held)}"

    def __repr__(self) -> str:
        def brief(held: list[str]) -> str:
            shown = held if len(held) <= _MOST_IN_REPR else [*held[: _MOST_IN_REPR - 1], "...", held[-1]]
            return "".join(f"; {line}" for line in shown) + ")"

        return self._describe(brief)

    def __str__(self) -> str:
        return self._describe(lambda held: "\n  ".join([")", *held]))


def is_sharded(value: object) -> TypeGuard[ShardedArray]:
    return isinstance(value, ShardedArray)


def split_of(array: ShardedArray) -> Split:
    """How its data is divided now."""
    return array._split


def _spelled(ids: list[int]) -> str:
    if len(ids) == 1:
        return f"device {ids[0]}"
    if len(ids) > 2 and ids == list(range(ids[0], ids[0] + len(ids))):
        return f"devices {ids[0]} to {ids[-1]}"
    return f"devices {', '.join(map(str, ids))}"


def _misshapen(array: ShardedArray, where: str) -> RaggedError:
    shape = getattr(array.data, "shape", None)
    shapes = [split.shape for split in array._candidates() if split]
    start = f"{where} stands for shape {array._own.shape}, padded to {array._own.padded}, but its data"
    if shape is None:
        problem = f"is {array.data!r}."
    elif len(shapes) > 1:
        problem = f"has shape {shape}, which may now stand for {' or '.join(map(str, shapes))}."
    else:
        problem = f"has shape {shape}, so real elements cannot be told from padding."
    return RaggedError(
        f"{start} {problem} jax.tree.map, vmap, scan and Jacobians reach the padded data; apply them inside rs.jit, "
        "as in rs.jit(jax.vmap(f)), or after rs.unshard."
    )


def is_sound(array: ShardedArray) -> bool:
    """Whether its data is an array, abstract or not, that stands for exactly one true shape."""
    return hasattr(array.data, "shape") and [split is not None for split in array._candidates()] == [True]


def check_data(array: ShardedArray, where: str) -> None:
    if not is_sound(array):
        raise _misshapen(array, where)


def _check_values(array: ShardedArray) -> None:
    check_data(array, "The ShardedArray")
    if isinstance(array.data, jax.ShapeDtypeStruct):
        raise RaggedError(
            f"The ShardedArray of shape {array.shape} is abstract, so it has no values. "
            "Restore a checkpoint with it as the target."
        )


def _as_index(part: object) -> object:
    if not is_sharded(part):
        return part
    is_known_mask = part.dtype == bool and not isinstance(part.data, compat.Tracer)
    return np.asarray(part) if is_known_mask else part.__jax_array__()


def _on_one_device() -> bool:
    """Whether the caller is a function that each device runs by itself, where an array is whole or a block."""
    return is_tracing_item() or bool(jax.sharding.get_abstract_mesh().manual_axes)


def _whole(data: Array, shape: Shape) -> jax.Array:
    if not isinstance(data, compat.Tracer):
        with compat.eagerly():
            return plain_copy(data, shape)
    if any(jax.typeof(data).sharding.spec):
        raise RaggedError(
            f"The function closes over a ShardedArray of shape {shape} on an Explicit mesh. Pass it, or the module "
            "that holds it, as an argument of the mapping, with in_axes=None."
        )
    return jax.lax.slice(data, [0] * len(shape), shape)


def _operand(value: object, beside: ShardedArray) -> object:
    """What an operator is to compute with, or `None` for what is no array."""
    if isinstance(value, np.ma.MaskedArray):
        raise RaggedError("The other operand is a masked array, whose mask JAX would ignore. Pass x.filled(...).")
    if isinstance(value, np.ndarray):
        dtype = jax_dtype(value.dtype, "The other operand".__str__)
        check_fits(value, dtype, "The other operand".__str__)
        if value.shape == beside.shape and not compat.tracing():  # Or every device would get all of it.
            return ShardedArray(from_host(value, beside._split, dtype), beside._split)
    if is_sharded(value) or is_array(value) or isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, (list, tuple)):  # Python would answer `==` with `False`.
        raise TypeError(f"A ShardedArray and a {type(value).__name__} have no operators. Convert it with np.asarray.")
    return getattr(value, "__jax_array__", lambda: None)()


def _compute(op: _Operation, operands: tuple[object, ...], *static: Hashable, like: Split | None = None) -> Any:
    """`op(*operands, *static)` on the true arrays. The result is laid out after the operands, or else `like`."""
    sharded = list(filter(is_sharded, operands))
    for array in sharded:
        _check_values(array)
    if _on_one_device():
        return op(*(x.__jax_array__() if is_sharded(x) else x for x in operands), *static)
    mesh, *others = dict.fromkeys(array._split.mesh for array in sharded)
    if others:
        raise RaggedError(f"One operand is on {mesh}, and the other on {others[0]}. Give rs.shard the same mesh=.")
    with entered(mesh):
        return _compiled(op, operands, static, like)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _compiled(op: _Operation, operands: tuple[object, ...], static: tuple[Hashable, ...], like: Split | None) -> object:
    models = [like] if like else [x._split for x in operands if is_sharded(x)]
    splits: list[Split] = []  # These are filled in during the trace, before `with_auto_axes` reads `specs`.
    specs: list[PartitionSpec] = []

    def body(operands: list[object]) -> list[jax.Array]:
        results = jax.tree.leaves(op(*(x._split.cut(x.data) if is_sharded(x) else x for x in operands), *static))
        splits.extend(result_split(result.shape, models) for result in results)
        specs.extend(split.spec for split in splits)
        return [split.pad(result) for split, result in zip(splits, results)]

    pinned = [ShardedArray(pin(x.data, x._split.sharding), x._split) if is_sharded(x) else x for x in operands]
    padded = with_auto_axes(rewritten(body, without_idle_strides), models[0].mesh, specs)(pinned)
    placed = [(pin(data, split.sharding), split) for data, split in zip(padded, splits)]
    results = [ShardedArray(data, split) if split.shape else data for data, split in placed]
    return tuple(results) if len(results) > 1 else results[0]
