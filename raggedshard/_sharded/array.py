"""`ShardedArray`: a `jax.Array` of any shape, stored padded."""

# Its methods take what those of `jax.Array` take, and pass it on.
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypeAlias, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import DTypeLike

from raggedshard._core import leaves
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import check_fits, is_array, jax_dtype
from raggedshard._core.mesh import entered, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._jax import array_type, compat, xla_bugs
from raggedshard._sharded import indexing, moving
from raggedshard._sharded.faults import mended
from raggedshard._sharded.results import result_split
from raggedshard._sharded.split import Split, Stored, cut_all, from_host, pin, plain_copy, to_host
from raggedshard._trace.trace import is_tracing_item

_MOST_IN_REPR = 8
_ABOUT_TYPES = (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj)

_Operation: TypeAlias = Callable[..., object]
_Method: TypeAlias = Callable[..., jax.Array]


def _unary(op: _Operation) -> _Method:
    return lambda self: _compute(op, (self,))


def _binary(op: _Operation, *, reflected: bool = False) -> _Method:
    def method(self: "ShardedArray", other: object) -> jax.Array:
        other = other if compat.tracing() else _operand(other, self)
        if other is NotImplemented:
            return NotImplemented
        if op is operator.pow and type(other) is int and not reflected:  # Products are exact, and faster.
            return _compute(op, (self,), other)
        return _compute(op, (other, self) if reflected else (self, other))

    return method


def _both_ways(op: _Operation) -> tuple[_Method, _Method]:
    return _binary(op), _binary(op, reflected=True)


def _call(x: jax.Array, arrays: list[jax.Array], name: str, structure: leaves.Structure, split: Split) -> jax.Array:
    args, kwargs = structure.build(arrays)
    if name in ("argmin", "argmax") and (args[0] if args else kwargs.get("axis")) is None:  # They would ravel it.
        position = getattr(moving.reshape(x, (x.size,), "C", split), name)(*args, **kwargs)
        return position.reshape(position.shape * x.ndim)
    return getattr(x, name)(*args, **kwargs)


def _method(name: str) -> _Method:
    def method(self: "ShardedArray", *_: object, **__: object) -> jax.Array:
        if compat.tracing():
            return getattr(self.__jax_array__(), name)(*_, **__)
        structure, arrays = leaves.split((_, __), f"The call of {name}", lambda x: is_array(x) and not np.isscalar(x))
        return _compute(_call, (self, arrays), name, structure, self._own_split)

    method.__name__ = name
    method.__qualname__ = f"ShardedArray.{name}"
    method.__doc__ = f"As `jax.Array.{name}`, on the shards."
    return method


def _of_data(name: str) -> Any:
    return property(operator.attrgetter(f"data.{name}"))


def _of_plain(name: str) -> Any:
    return property(lambda self: getattr(self.__jax_array__(), name))


class ShardedArray(jax.Array):
    """A `jax.Array` of any shape, stored padded with zeros so that it shards evenly. `rs.shard` makes one.

    Operators, indexing, reductions, `.T`, `.reshape`, `.astype` and `.copy` run on the shards, and give another
    `ShardedArray` or a plain scalar. The reductions are `.sum`, `.prod`, `.mean`, `.var`, `.std`, `.min`, `.max`,
    `.argmin`, `.argmax`, `.any` and `.all`. All other code sees the true array too, and gives plain arrays.
    `len`, `.ndim`, `.size`, `.dtype` and `.block_until_ready()` are as for the true array.

    >>> x = rs.shard(np.arange(5.0))
    >>> x.shape, x.data.shape[0] % jax.device_count(), int(x.mask.sum())
    ((5,), 0, 5)
    >>> np.asarray(x - x.mean())
    array([-2., -1.,  0.,  1.,  2.], dtype=float32)
    """

    __module__ = "raggedshard"

    def __init__(self, data: jax.Array | jax.ShapeDtypeStruct, split: Split) -> None:
        self._data = data  # Never a tracer, which no transformation would find inside a leaf.
        self._own_split = split

    @property
    def data(self) -> jax.Array:
        """The padded, sharded array, or a `jax.ShapeDtypeStruct` of it."""
        return cast(jax.Array, self._data)

    @property
    def mask(self) -> jax.Array:
        """Shaped and sharded like `data`, and `True` on its real elements."""
        with compat.eagerly():
            return from_host(np.broadcast_to(True, self.shape), self._own_split)

    @property
    def shape(self) -> Shape:
        return self._own_split.shape

    @property
    def sharding(self) -> NamedSharding:
        """That of the plain array that other compiled code gets. The shards lie as `data.sharding` says."""
        return NamedSharding(self._own_split.mesh, self._own_split.plain_spec)

    @functools.cached_property
    def aval(self) -> object:
        return jax.typeof(
            jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.sharding, weak_type=self.weak_type)
        )

    # None of these cuts the array.
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    weak_type = property(lambda self: getattr(self.data, "weak_type", False))
    format = property(lambda self: Format(None, self.sharding))
    device = property(lambda self: self.sharding if self.sharding.num_devices > 1 else self.data.device)
    is_fully_replicated = property(lambda self: self.sharding.is_fully_replicated)
    dtype, devices, is_fully_addressable = map(_of_data, ("dtype", "devices", "is_fully_addressable"))
    delete, is_deleted, is_ready = map(_of_data, ("delete", "is_deleted", "is_ready"))
    copy_to_host_async = _of_data("copy_to_host_async")
    committed = _committed = property(lambda _: True)

    def block_until_ready(self) -> "ShardedArray":
        jax.block_until_ready(self.data)
        return self

    @property
    def T(self) -> jax.Array:
        return _compute(jnp.transpose, (self,), like=self._own_split.transposed())

    def reshape(
        self,
        *shape: Any,
        order: Literal["C", "F"] = "C",
        out_sharding: NamedSharding | PartitionSpec | None = None,
    ) -> jax.Array:
        """As `jax.Array.reshape`, on the shards."""
        if compat.tracing() or out_sharding is not None:
            return self.__jax_array__().reshape(*shape, order=order, out_sharding=out_sharding)
        new = np.empty(self.shape, dtype=[]).reshape(*shape, order=order).shape  # Its elements take no bytes.
        return _compute(moving.reshape, (self,), new, order, self._own_split)

    astype, copy = map(_method, ("astype", "copy"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    min, max, argmin, argmax, any, all = map(_method, ("min", "max", "argmin", "argmax", "any", "all"))

    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, operator.abs, operator.invert))
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)  # pyright: ignore[reportAssignmentType]
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_binary, (operator.eq, operator.ne))
    __hash__ = object.__hash__  # pyright: ignore[reportAssignmentType]
    __copy__ = copy
    __reduce__, __dlpack__, __dlpack_device__ = map(_of_plain, ("__reduce__", "__dlpack__", "__dlpack_device__"))

    def __deepcopy__(self, _: object) -> jax.Array:
        return self if is_abstract(self) else self.copy()

    def __getitem__(self, index: object) -> jax.Array:
        if compat.tracing():
            return self.__jax_array__()[index]
        form, arrays = indexing.take_apart(index if isinstance(index, tuple) else (index,), self.shape)
        return _compute(indexing.select, (self, arrays), form, self._own_split)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[jax.Array]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise RaggedError(f"The truth of a ShardedArray of shape {self.shape} is ambiguous. Use .any() or .all().")
        return bool(np.asarray(self).any())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_host(values_of(self), self.shape), dtype, copy=copy)

    def __array_function__(
        self, function: Any, _: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """NumPy would pass some functions on to the methods above, and is to give its own kind of array."""
        if function not in _ABOUT_TYPES:
            args, kwargs = jax.tree.map(lambda x: np.asarray(x) if is_sharded(x) else x, (args, kwargs))
        return function._implementation(*args, **kwargs)

    def __jax_array__(self) -> jax.Array:
        if array_type.is_operator(sys._getframe(1)):
            return NotImplemented  # `array + self` then gives way to `__radd__`, which gathers nothing.
        if is_tracing_item() or compat.in_manual_region():  # Each device runs the caller, on whole arrays.
            return plain_copy(values_of(self), self.shape)
        return _plain(self)

    def __getattr__(self, name: str) -> Any:
        """What only JAX's concrete arrays have, such as `tolist`."""
        if name.startswith("__") or not hasattr(type(vars(self).get("_data")), name):
            raise AttributeError(f"A ShardedArray has no attribute {name!r}.")
        return getattr(_plain(self), name)

    def _describe(self) -> tuple[str, list[str]]:
        held = [f"{_spelled(ids)}: {part}" for part, ids in self._own_split.holdings().items()]
        return f"ShardedArray({self.dtype}{list(self.shape)}, {self._own_split.spec}", held

    def __repr__(self) -> str:
        start, held = self._describe()
        shown = held if len(held) <= _MOST_IN_REPR else [*held[: _MOST_IN_REPR - 1], "...", held[-1]]
        return "; ".join([start, *shown]) + ")"

    def __str__(self) -> str:
        start, held = self._describe()
        return "\n  ".join([f"{start})", *held])


def is_sharded(value: object) -> TypeGuard[ShardedArray]:
    return type(value) is ShardedArray


def is_abstract(value: object) -> bool:
    """Whether it stands for an array, sharded or not, and holds no values."""
    return isinstance(value.data if is_sharded(value) else value, jax.ShapeDtypeStruct)


def split_of(array: ShardedArray) -> Split:
    return array._own_split


def values_of(array: ShardedArray) -> jax.Array:
    """Its padded data, unless that is abstract."""
    if is_abstract(array):
        raise RaggedError(
            f"The ShardedArray of shape {array.shape} is abstract, so it has no values. "
            "Restore a checkpoint with it as the target."
        )
    return array.data


def _plain(array: ShardedArray) -> jax.Array:
    """The true array, as `array.sharding` has it. It is cut at once, even under a transformation."""
    data = values_of(array)
    split = array._own_split
    if split.padded == split.shape and split.plain_spec == split.spec:
        return data
    with compat.eagerly(), entered(split.mesh), jax.sharding.use_abstract_mesh(compat.NO_MESH):
        return cut_all([data], (split,), (split.plain_spec,), True)[0]


def _spelled(ids: list[int]) -> str:
    if len(ids) == 1:
        return f"device {ids[0]}"
    if len(ids) > 2 and ids == list(range(ids[0], ids[0] + len(ids))):
        return f"devices {ids[0]} to {ids[-1]}"
    return f"devices {', '.join(map(str, ids))}"


def _operand(value: object, beside: ShardedArray) -> object:
    """What an operator is to compute with, or `NotImplemented` for what is no array."""
    if isinstance(value, np.ma.MaskedArray):
        raise RaggedError("The other operand is a masked array, whose mask JAX would ignore. Pass x.filled(...).")
    if isinstance(value, np.ndarray):
        dtype = jax_dtype(value.dtype, "The other operand".__str__)
        check_fits(value, dtype, "The other operand".__str__)
        if value.shape == beside.shape:  # Or every device would get all of it.
            return ShardedArray(from_host(value, beside._own_split, dtype), beside._own_split)
    if is_array(value) or isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, (list, tuple)):  # Python would answer `==` with `False`.
        raise TypeError(f"A ShardedArray and a {type(value).__name__} have no operators. Convert it with np.asarray.")
    return getattr(value, "__jax_array__", lambda: NotImplemented)()


def _compute(op: _Operation, operands: tuple[object, ...], *static: Hashable, like: Split | None = None) -> Any:
    """`op(*operands, *static)` on the true arrays. The result is laid out after the operands, or else `like`."""
    if compat.tracing():
        return op(*[x.__jax_array__() if is_sharded(x) else x for x in operands], *static)
    splits = {position: x._own_split for position, x in enumerate(operands) if is_sharded(x)}
    mesh, *others = dict.fromkeys(split.mesh for split in splits.values())
    if others:
        raise RaggedError(f"One operand is on {mesh}, and the other on {others[0]}. Give rs.shard the same mesh=.")
    stored = Stored([values_of(x) if is_sharded(x) else x for x in operands], tuple(splits.items()))
    with entered(mesh):
        found = _compiled(op, stored, static, like)
    xla_bugs.keep_queue_short(found)
    results = [
        ShardedArray(data, split) if split.shape else data for data, (_, split) in zip(found.leaves, found.splits)
    ]
    return tuple(results) if len(results) > 1 else results[0]


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _compiled(op: _Operation, operands: Stored, static: tuple[Hashable, ...], like: Split | None) -> Stored:
    if jax.config.values["jax_disable_jit"]:  # Only a compiled program can hold an uneven split.
        with jax.disable_jit(False):
            return _compiled(op, operands, static, like)
    given = dict(operands.splits)
    models = [like] if like else list(given.values())
    splits: list[Split] = []  # These are filled in during the trace, before `with_auto_axes` reads `specs`.
    specs: list[PartitionSpec] = []

    def body(operands: list[jax.Array]) -> list[jax.Array]:
        results = jax.tree.leaves(op(*[given[i].cut(x) if i in given else x for i, x in enumerate(operands)], *static))
        splits.extend(result_split(result.shape, models) for result in results)
        specs.extend(split.spec for split in splits)
        return [split.pad(result) for split, result in zip(splits, results)]

    pinned = [pin(x, given[i].sharding) if i in given else x for i, x in enumerate(operands.leaves)]
    padded = with_auto_axes(mended(body), models[0].mesh, specs)(pinned)
    return Stored([pin(data, split.sharding) for data, split in zip(padded, splits)], tuple(enumerate(splits)))


for _name, _member in vars(jax.Array).items():  # Those of the base class raise `NotImplementedError`.
    _is_open = getattr(_member, "__isabstractmethod__", False) or not _name.startswith("_")
    if _is_open and _name not in vars(ShardedArray):
        setattr(ShardedArray, _name, _of_plain(_name))
array_type.register(ShardedArray, _plain)
