"""What a function gets in the place of a folded list. It can be mapped, stacked and counted, and nothing else."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from raggedshard._batch.folding import Path
from raggedshard._core.leaves import Structure
from raggedshard._jax import compat, hooks
from raggedshard._jax.types import JaxTrace, Length
from raggedshard._trace.results import split_result
from raggedshard._trace.walk import equations

Parts = tuple[object, ...]


class NeedsList(BaseException):
    """The function must have a real list. It is no `Exception`, so that the function does not catch it."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path  # Where known, the one list that is to blame.


class NeedsTotals(NeedsList):
    """The function joins an inner mapping's results, and so must know how large each list is in all."""


class NeedsOwners(NeedsList):
    """The inner function reads a value of its owner's, or its element's rank."""


class Body(NamedTuple):
    """An inner function's trace."""

    jaxpr: Jaxpr
    consts: Sequence[jax.Array]
    structure: Structure  # Of its result.

    @classmethod
    def of(cls, fn: Callable[..., object], *types: jax.ShapeDtypeStruct) -> "Body":
        structures = []

        def flat(*args: jax.Array) -> list[jax.Array]:
            structure, arrays = split_result(fn(*args))
            structures.append(structure)
            return arrays

        return cls(*compat.open_jaxpr(jax.make_jaxpr(flat)(*types)), structures[0])

    @property
    def calls_host(self) -> bool:
        return any("callback" in eqn.params or eqn.effects for eqn in equations(self.jaxpr))


class Elements(NamedTuple):
    """How to make each element of a list."""

    count: Length  # pyright: ignore[reportIncompatibleMethodOverride]
    make: Callable[[jax.Array, Sequence[jax.Array], Parts], object]  # From its rank, its row of each, and its parts.
    rows: Sequence[jax.Array] = ()  # Arrays of the item that have a row for each element.
    level: int | None = None  # Where the elements' parts are, if they have any,
    positions: jax.Array | None = None  # and their positions there.
    paths: tuple[Path, ...] = ()  # Of the item's lists that these come from.
    part: int = 0  # Of the first that has parts,
    total: Length | None = None  # and the sum of the sizes of their `main_leaf`.

    def trace(self, make: Callable[[jax.Array, Sequence[jax.Array]], object]) -> Body:
        """For any rank and row."""
        types = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=x.weak_type) for x in self.rows]
        return Body.of(lambda rank, *row: make(rank, row), jax.ShapeDtypeStruct((), jnp.int32), *types)

    def side_by_side(self) -> tuple[object] | None:
        """Stacked by `vmap`, if they have no parts. `None` if they have effects, which `vmap` would change."""
        body = self.trace(lambda rank, row: self.make(rank, row, ()))
        if body.jaxpr.effects:
            return None
        run = jax.vmap(lambda *args: compat.eval_jaxpr(body.jaxpr, body.consts, args))
        return (body.structure.build(run(jnp.arange(self.count, dtype=jnp.int32), *self.rows)),)


class Holder(Protocol):
    """The run of a function to which a list belongs."""

    unused: set[int]  # By `id`, the results of inner mappings that nothing has read.
    maps: bool  # Whether `rs.map` has been given one of its lists.

    def traced(self, elements: Elements) -> Elements: ...
    def stacked(self, elements: Elements) -> object: ...
    def joined(self, elements: Elements) -> tuple[object, jax.Array]: ...
    def refuse(self, path: Path | None = None) -> NoReturn: ...


class InnerList:
    """Any use that needs the elements one by one ends the trace, and the function is traced again with real lists."""

    def __init__(self, holder: Holder, elements: Elements) -> None:
        self._holder = holder
        self._elements = elements
        self._stack: tuple[JaxTrace | None, jax.Array] | None = None

    def opened(self) -> tuple[Holder, Elements]:
        self._holder.unused.discard(id(self))
        return self._holder, self._elements

    def _refuse(self, *_: object) -> NoReturn:
        self._holder.refuse(self._elements.paths[0])

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __repr__ = __str__ = __format__ = _refuse
    __iter__ = __reversed__ = __contains__ = __getitem__ = __setitem__ = __delitem__ = __reduce_ex__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = _refuse

    def __len__(self) -> Length:
        count = self._elements.count
        return int(bool(self)) if _is_stacking() else hooks.length_for(count, sys._getframe(1))

    def __bool__(self) -> bool:
        return self._elements.count != 0

    def __getattr__(self, name: str) -> object:
        if hasattr(list, name):
            self._refuse()
        if name == "ndim" and _is_stacking():
            return self._array().ndim
        raise AttributeError(name)

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`jnp.stack` takes an array as it takes a list of its rows."""
        return np.ndarray if _is_stacking() else list

    def __jax_array__(self) -> jax.Array:
        if self._elements.count == 0:
            return jnp.asarray([])
        array = self._array()
        return array if _is_stacking(depth=8) else array.astype(array.dtype)

    def _array(self) -> jax.Array:
        trace = compat.current_trace()
        if self._stack is None or self._stack[0] is not trace:
            holder, elements = self.opened()
            array = holder.stacked(elements)
            if not isinstance(array, jax.Array):
                self._refuse()
            self._stack = trace, array
        return self._stack[1]


jax.tree_util.register_pytree_node(InnerList, InnerList._refuse, InnerList._refuse)


def _is_stacking(depth: int = 1) -> bool:
    """Whether the method that asks is called by `jnp.stack`, within that many calls."""
    frame = sys._getframe(2)
    while frame is not None and depth:
        if frame.f_code is jnp.stack.__code__:
            return True
        frame = frame.f_back
        depth -= 1
    return False
