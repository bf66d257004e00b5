"""`ShardedArray`, and the traced conversions between it and a plain array."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from raggedshard._base import compat, processes
from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import is_key
from raggedshard._base.mesh import axes_of
from raggedshard._base.sizes import Shape


@dataclasses.dataclass(frozen=True)
class Split:
    """How an array of a true shape is divided over a mesh. `spec` has an entry per axis."""

    shape: Shape
    mesh: Mesh
    spec: PartitionSpec

    @property
    def pieces(self) -> Shape:
        return tuple(math.prod(self.mesh.shape[axis] for axis in axes_of(entry)) for entry in self.spec)

    @property
    def padded(self) -> Shape:
        return tuple(-(-size // pieces) * pieces for size, pieces in zip(self.shape, self.pieces))

    @property
    def even_spec(self) -> PartitionSpec:
        """The part of `spec` that an array of the true shape can have outside `jit`."""
        return PartitionSpec(*(e if n % k == 0 else None for e, n, k in zip(self.spec, self.shape, self.pieces)))

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec)

    def cut(self, data: Any) -> Any:
        """Under `jit`, on Auto axes: the true array, still distributed, so that nothing is gathered."""
        return lax.with_sharding_constraint(lax.slice(data, [0] * len(self.shape), self.shape), self.spec)

    def pad(self, array: Any) -> Any:
        """The inverse of `cut`."""
        data = jax.random.key_data(array) if is_key(array.dtype) else array
        widths = [(0, padded - size) for padded, size in zip(self.padded, self.shape)]
        data = jnp.pad(data, widths + [(0, 0)] * (data.ndim - len(widths)))
        data = compat.wrap_keys(data, array.dtype) if is_key(array.dtype) else data
        return lax.with_sharding_constraint(data, self.spec)


@jax.tree_util.register_pytree_with_keys_class
class ShardedArray:
    """An array of any shape, padded with zeros so that it shards evenly. `rs.shard` makes one.

    It has no arithmetic of its own. Compute on it in `rs.jit`, where it is a plain array.

    >>> x = rs.shard(np.arange(5.0))
    >>> x.shape, x.data.shape[0] % jax.device_count(), int(x.mask.sum())
    ((5,), 0, 5)
    >>> np.asarray(x)
    array([0., 1., 2., 3., 4.], dtype=float32)

    Attributes:
        data: The padded, sharded array: the only leaf of this pytree.
    """

    __module__ = "raggedshard"

    def __init__(self, data: Any, split: Split) -> None:
        self.data = data
        self._split = split

    def tree_flatten_with_keys(self) -> tuple[Any, Split]:
        return ((jax.tree_util.GetAttrKey("data"), self.data),), self._split

    @classmethod
    def tree_unflatten(cls, split: Split, children: Any) -> "ShardedArray":
        return cls(children[0], split)

    @property
    def shape(self) -> Shape:
        """The true shape."""
        return self._split.shape

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def mask(self) -> jax.Array:
        """Shaped and sharded like `data`, and `True` on its real elements."""
        with compat.eagerly():
            return from_host(np.broadcast_to(True, self.shape), self._split)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_data(self, "The ShardedArray")
        if isinstance(self.data, jax.ShapeDtypeStruct):
            raise RaggedError(f"{self} is abstract, so it has no values. Restore a checkpoint with it as the target.")
        return np.array(processes.to_host(self.data)[tuple(map(slice, self.shape))], dtype, copy=copy)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RaggedError(
            f"{self} has no arithmetic. Pass it, or the module that holds it, as an argument of rs.jit or of a "
            "mapping rather than closing over it; or call rs.unshard first."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __getitem__ = astype = _refuse

    def __repr__(self) -> str:
        return f"ShardedArray({getattr(self.data, 'dtype', self.data)}{list(self.shape)}, {self._split.spec})"


def check_data(array: ShardedArray, where: str) -> None:
    shape = getattr(array.data, "shape", None)
    if shape != array._split.padded:
        raise RaggedError(
            f"{where} stands for shape {array.shape}, so its data must have shape {array._split.padded}, but it "
            f"{f'is {array.data!r}' if shape is None else f'has shape {shape}'}. jax.tree.map reaches the padded "
            "data; change shapes inside rs.jit, or after rs.unshard."
        )


def from_host(array: np.ndarray, split: Split, dtype: Any = None) -> jax.Array:
    """Copy each device's block straight to it. Axes beyond those of `split`, a key's, stay whole."""
    shape = split.padded + array.shape[len(split.shape) :]

    def block(index: Any) -> np.ndarray:
        padded = np.zeros([len(range(*part.indices(size))) for part, size in zip(index, shape)], dtype or array.dtype)
        real = array[index]
        padded[tuple(map(slice, real.shape))] = real
        return padded

    return jax.make_array_from_callback(shape, split.sharding, block)
