"""An equation with its way of running on packed rows, and what it is given there.

A value's *domain* is the size of its one ragged axis. On a block of rows, that axis comes first and the others follow
in their order. A value with no ragged axis has the domain `ITEMS`: one row per item. With several it has no domain.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var, new_jaxpr_eqn
from jax.typing import ArrayLike

from raggedshard._core import sizes
from raggedshard._core.sizes import Shape, Size
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, Dim, Length
from raggedshard._lower.padded.extent import highest, lowest, ragged_axes, select
from raggedshard._trace.dims import to_size
from raggedshard._trace.walk import dtype_of, shape_of, variables

ITEMS: Size = 1
Int32: TypeAlias = jax.Array | np.int32  # Traced, or a constant.
Emit: TypeAlias = Callable[..., jax.Array | Sequence[jax.Array]]
Role: TypeAlias = Literal[
    "shared",  # The same for all items.
    "leaf",  # Reads one of the item's inputs.
    "row",  # Treats each row of its domain alike.
    "segment",  # Adds each row of its domain to a buffer, which is complete only after the stage.
    "item",  # Needs a whole item, and so runs padded.
    "attention",  # Takes all rows of its operands, and has a stage to itself.
    "sum",  # Adds to a total over all items.
    "write",  # Writes one of the item's results.
    "enter",  # Brings a value into a repeat.
    "leave",  # Takes one out.
]


class Reduction(NamedTuple):
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    identity: Callable[[np.dtype], ArrayLike]


REDUCTIONS = {
    "reduce_sum": Reduction(lax.add, lambda _: 0),
    "reduce_prod": Reduction(lax.mul, lambda _: 1),
    "reduce_max": Reduction(lax.max, lowest),
    "reduce_min": Reduction(lax.min, highest),
    "reduce_or": Reduction(lax.max, lowest),
    "reduce_and": Reduction(lax.min, highest),
}


def axis_of(var: Atom) -> int | None:
    """The first ragged axis."""
    return next(iter(ragged_axes(shape_of(var))), None)


def domain_of(var: Atom) -> Size | None:
    dims = [dim for dim in shape_of(var) if compat.is_symbolic(dim)]
    if len(dims) > 1:
        return None
    return to_size(dims[0]) if dims else ITEMS


def known_domain(var: Atom) -> Size:
    """For a value that has at most one ragged axis, as all have that pass between stages."""
    domain = domain_of(var)
    assert domain is not None
    return domain


def row_shape(var: Atom) -> Shape:
    return tuple(dim for dim in shape_of(var) if not isinstance(dim, Dim))


def width(var: Atom) -> int:
    return math.prod(row_shape(var))


def row_bytes(var: Atom) -> int:
    return width(var) * dtype_of(var).itemsize


_own_primitive = functools.cache(Primitive)


def own_equation(name: str, invars: Sequence[Atom], outvars: Sequence[Var], **params: object) -> JaxprEqn:
    """For a step that is no primitive of JAX. It is never bound."""
    return new_jaxpr_eqn(list(invars), list(outvars), _own_primitive(name), params, frozenset())


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    """A loop over layers. Its `step` is the position of the layer in hand, whichever way it runs."""

    length: int
    reverse: bool
    step: Var


@dataclasses.dataclass(eq=False)
class Node:
    """`emit` takes a `Block` and the operands: shared ones as they are, and others with a row for each of the block's.

    For a segment or a sum, the buffer or the total comes between the two, and is returned.
    """

    eqn: JaxprEqn
    role: Role
    domain: Size | None = None  # Of the stage that runs it; `None` for an item stage.
    emit: Emit | None = None
    cheap: bool = False  # Whether to compute it again rather than store it.
    pinned: bool = False  # Whether all its readers must see the very same bits.
    transient: bool = False  # Whether every stage that reads it computes it again.
    product: bool = False  # Whether it multiplies rows by a shared weight, which is what packing is for.
    table: bool = False  # Whether it is given its first operand's whole buffer, in place of the block's rows.
    rows_only: bool = False  # Whether it has no padded form, and so must stay out of item stages.
    zeroed: bool = False  # Whether its results hold zeros in the rows that are not live; for a sum, its operands.
    identity: ArrayLike | None = None  # What a segment's buffer starts as. Without one, it `takes_over`.
    gate: Var | None = None  # For a sum: the variable that says whether the item's result was used.
    repeat: Repeat | None = None  # In which it runs.

    @property
    def takes_over(self) -> bool:
        """Whether it is a segment that goes on in its first operand's buffer."""
        return self.role == "segment" and self.identity is None

    @property
    def invars(self) -> list[Atom]:
        return self.eqn.invars if self.gate is None else [*self.eqn.invars, self.gate]

    @property
    def outvars(self) -> list[Var]:
        return self.eqn.outvars

    @property
    def buffered(self) -> Var:
        """The first operand, for a node that takes its buffer over or reads it as a `table`."""
        return variables(self.invars[:1])[0]


class Pack(NamedTuple):
    """Consecutive items of a device."""

    slots: jax.Array  # Each item's position in the input, and its lengths.
    ends: Mapping[Size, jax.Array]  # By domain, the row after the last.
    starts: Mapping[Size, jax.Array]  # By domain, each item's first row.
    owners: Mapping[Size, jax.Array]  # By domain, each row's item. Absent where no block holds two items.
    sizes: Mapping[Size, jax.Array]  # The sides of each item's images.
    longest: int  # The most rows that an item can have.
    on_cpu: bool  # Whether the rewrites for a CPU apply.


@dataclasses.dataclass(eq=False)
class Block(abc.ABC):
    """Some consecutive rows of a pack. Those that are not `live` lie past its last row, and may hold anything.

    If it is a block of one `sole` item, rows past that item's last are not live. Each emitter has its own way to
    combine rows.
    """

    attends: ClassVar[bool] = True  # Whether its emitter has a stage for attention, which otherwise runs padded.

    pack: Pack
    domain: Size
    first: Int32
    rows: int
    sole: Int32 | None = None

    @abc.abstractmethod
    def reduce_by_item(self, name: str, buffer: jax.Array, rows: jax.Array, axes: Sequence[int] = ()) -> jax.Array:
        """Combine each live row, and its `axes`, with its item's row of `buffer`. `name` is one of `REDUCTIONS`."""

    @abc.abstractmethod
    def scatter_add(
        self, total: jax.Array, index: jax.Array, updates: jax.Array, numbers: lax.ScatterDimensionNumbers
    ) -> jax.Array:
        """Add to a table that all items share. An index out of range is dropped."""

    def only_live(self, x: jax.Array) -> jax.Array:
        """With zeros in the other rows. Zero times NaN is NaN, so they are replaced and not scaled."""
        return select(self.along(self.live, x.shape), x, 0)

    @functools.cached_property
    def _row(self) -> jax.Array:
        return self.first + lax.iota(np.int32, self.rows)

    @functools.cached_property
    def end(self) -> jax.Array:
        """The first row that is not live."""
        if self.sole is None:
            return self.pack.ends[self.domain]
        return _row_at(self.pack.starts[self.domain], self.sole + 1)

    @functools.cached_property
    def live(self) -> jax.Array:
        return self._row < self.end

    @functools.cached_property
    def item(self) -> jax.Array:
        """Each row's item, by its position in the pack."""
        if self.sole is not None:
            return self.repeated(self.sole)
        return self._row if self.domain == ITEMS else self.cut(self.pack.owners[self.domain])

    @functools.cached_property
    def position(self) -> jax.Array:
        """Each row's position in its item."""
        return self._row - self.start(self.domain)

    def coordinates(self, sides: Sequence[Length | Size]) -> list[jax.Array]:
        """Each row's place along each side of its image."""
        found = [self.position]
        for side in sides[:0:-1]:
            length = self.size(side)
            outer = lax.div(found[0], length)
            found[:1] = outer, found[0] - outer * length
        return found

    def start(self, domain: Size) -> jax.Array:
        """Where each row's item starts among the rows of `domain`."""
        return self.item if domain == ITEMS else self.of_item(self.pack.starts[domain])

    def size(self, dim: Length | Size) -> Int32:
        """The true value of a symbolic size, for each row's item."""
        size = dim if isinstance(dim, tuple) else to_size(dim)
        if size in self.pack.sizes:
            return self.of_item(self.pack.sizes[size])
        lengths = {i: self.of_item(self.pack.slots[:, 1 + i]) for i in sizes.symbols_in(size)}
        return np.int32(size) if isinstance(size, int) else sizes.evaluate(size, lengths, jnp)

    def cut(self, buffer: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(buffer, self.first, self.rows, allow_negative_indices=False)

    def of_item(self, buffer: jax.Array) -> jax.Array:
        """From a buffer with a row per item."""
        if self.sole is not None:
            return self.repeated(_row_at(buffer, self.sole))
        return self.cut(buffer) if self.domain == ITEMS else take_rows(buffer, self.item)

    def along(self, column: ArrayLike, shape: Sequence[int]) -> jax.Array:
        """A value per row, repeated over the rest of `shape`."""
        return lax.broadcast_in_dim(column, shape, (0,) if np.ndim(column) else ())

    def repeated(self, x: ArrayLike) -> jax.Array:
        """A shared value, for each row."""
        return lax.broadcast(x, (self.rows,))


def emit_node(node: Node, block: Block, *operands: jax.Array) -> list[jax.Array]:
    assert node.emit is not None
    with compat.annotated(node.eqn):
        return jax.tree.leaves(node.emit(block, *operands))


def _row_at(buffer: jax.Array, index: Int32) -> jax.Array:
    return lax.dynamic_index_in_dim(buffer, index, keepdims=False, allow_negative_indices=False)


def take_rows(buffer: jax.Array, index: jax.Array) -> jax.Array:
    """An index that is out of range is clamped."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, buffer.ndim)), (0,), (0,))
    return lax.gather(buffer, index[:, None], numbers, (1, *buffer.shape[1:]), mode="clip")


Rule: TypeAlias = Callable[[JaxprEqn, Sequence[bool]], Node | None]
RULES: dict[str, list[Rule]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule. It is given an equation and which operands are shared, and declines with `None`."""

    def register(apply: Rule) -> Rule:
        for name in names.split():
            RULES.setdefault(name, []).append(apply)
        return apply

    return register
