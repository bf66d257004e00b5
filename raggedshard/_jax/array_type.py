"""What a subclass of `jax.Array` needs, to be taken wherever JAX's own arrays are."""

import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TypeVar

import jax

from raggedshard._jax import private

T = TypeVar("T", bound=jax.Array)

_ARRAY_METHODS = getattr(private.find("numpy.array_methods"), "__dict__", None)


def register(kind: type[T], plain: Callable[[T], jax.Array]) -> None:
    """JAX is to read an instance's type from its `aval`, and to ask `plain` for its values. It stays a pytree leaf."""
    shard_args = private.find("interpreters.pxla", "shard_args")

    def place(arrays: Sequence[T], *where: object) -> Sequence[jax.Array]:
        return shard_args(*where, [plain(array) for array in arrays])

    if add_type := private.find("core", "pytype_aval_mappings.update"):
        add_type({kind: operator.attrgetter("aval")})
    if add_conversion := private.find("dtypes", "register_canonicalize_value_handler"):
        add_conversion(kind, plain)
    if add_placement := private.find("interpreters.pxla", "shard_arg_handlers.update"):
        add_placement({kind: place})
    # Only the launch of a compiled program reads this registry. It keeps `jit` on its fast path.
    if add_node := private.find("tree_util", "dispatch_registry.register_node"):
        add_node(kind, lambda array: ((plain(array),), None), lambda _, children: children[0])


def is_operator(frame: FrameType) -> bool:
    """Whether it runs an operator of `jax.Array`, such as `+`. JAX gives `__jax_array__` no other sign of that."""
    return frame.f_globals is _ARRAY_METHODS and frame.f_code.co_name.startswith("_operator_")
