"""Operations that treat each row alike, whatever they do along the other axes."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from raggedshard._core.sizes import Size
from raggedshard._jax import compat
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.nodes import ITEMS, Block, Emit, Node, axis_of, domain_of, row_shape, rule, width
from raggedshard._lower.padded import registry
from raggedshard._lower.padded.cpu import special
from raggedshard._lower.padded.extent import fenced
from raggedshard._lower.padded.interpret import evaluate
from raggedshard._lower.padded.registry import rebind
from raggedshard._lower.padded.rules.elementwise import constrain, unchanged
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, is_ragged, is_ragged_fft, shape_of

_ELEMENTWISE = {name for name, found in registry.RULES.items() if found.apply is unchanged} - {"optimization_barrier"}
_SLOW = {"sin", "cos"}  # Fused into a wider reader, as for rotary positions, they would be computed for each head.
_WIDEST_REPEATED = 2048  # A wider value of one item is not worth computing again for each of its rows.


def _common_domain(eqn: JaxprEqn) -> Size | None:
    """That of the results, if the operands have no other but `ITEMS`."""
    results = {domain_of(var) for var in eqn.outvars}
    return results.pop() if len(results) == 1 and set(map(domain_of, eqn.invars)) <= {ITEMS, *results} else None


def row_node(eqn: JaxprEqn, shared: Sequence[bool], emit: Emit, cheap: bool = False) -> Node | None:
    domain = _common_domain(eqn)
    if domain is None:
        return None
    own = [width(var) for var, flag in zip(eqn.invars, shared) if not flag and domain_of(var) == ITEMS]
    if domain != ITEMS and max(own, default=0) > 4 * max(width(v) for v in (*eqn.invars, *eqn.outvars) if is_rows(v)):
        return None  # Each row would need a copy of a large value of its item.
    return Node(eqn, "row", domain, emit, cheap=cheap and (domain != ITEMS or max(own, default=0) <= _WIDEST_REPEATED))


def is_rows(var: Atom) -> bool:
    return axis_of(var) is not None


def place(axis: int, ragged: int | None) -> int:
    """Where an axis lies in a block of rows."""
    return 0 if axis == ragged else axis + (ragged is None or axis < ragged)


def _spread(block: Block, x: jax.Array, var: Atom, shared: bool, out: Atom, axes: Sequence[int]) -> jax.Array:
    """Broadcast to a block of `out`, where `axes` has the place of each of the operand's."""
    ragged = axis_of(out)
    kept = [(int(axis), dim) for axis, dim in zip(axes, shape_of(var)) if axis != ragged]
    lengths = {} if shared else {0: block.rows}  # By axis of the block.
    lengths |= {place(axis, ragged): dim for axis, dim in kept}
    x = lax.reshape(x, tuple(lengths.values()))
    return lax.broadcast_in_dim(x, (block.rows, *row_shape(out)), tuple(lengths))


@rule(" ".join(sorted(_ELEMENTWISE)))
def elementwise(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    def emit(block: Block, *args: jax.Array) -> jax.Array:
        if eqn.primitive.name == "erfc" and block.pack.on_cpu and args[0].dtype == np.float32:
            return special.erfc(*args)
        if len(args) == 1:
            return fenced(rebind(eqn, args)) if eqn.primitive.name in _SLOW else rebind(eqn, args)
        operands = zip(args, eqn.invars, shared)
        return rebind(eqn, [_spread(block, x, v, s, eqn.outvars[0], range(len(shape_of(v)))) for x, v, s in operands])

    # XLA metadata attaches to the operation that makes the operand, so it must stay in that one's stage.
    return row_node(eqn, shared, emit, cheap=eqn.primitive.name != "xla_metadata_value")


@rule("optimization_barrier")
def barrier(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    return row_node(eqn, shared, lambda _, x: fenced(x)) if len(shared) == 1 else None


@rule("broadcast_in_dim")
def broadcast(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    def emit(block: Block, x: jax.Array) -> jax.Array:
        return _spread(block, x, eqn.invars[0], shared[0], eqn.outvars[0], eqn.params["broadcast_dimensions"])

    return row_node(eqn, shared, emit, cheap=True) if len(shared) == 1 else None


@rule("iota")
def iota(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    (out,) = eqn.outvars
    axis = eqn.params["dimension"]

    def emit(block: Block) -> jax.Array:
        shape = (block.rows, *row_shape(out))
        if axis == axis_of(out):
            return block.along(lax.convert_element_type(block.position, dtype_of(out)), shape)
        return lax.broadcasted_iota(dtype_of(out), shape, place(axis, axis_of(out)))

    return row_node(eqn, shared, emit, cheap=True)


@rule("dim_as_value")
def size_as_value(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    def emit(block: Block) -> jax.Array:
        return block.along(block.size(eqn.params["dim"]), (block.rows,)).astype(dtype_of(eqn.outvars[0]))

    return row_node(eqn, shared, emit, cheap=True)


@rule("transpose")
def transpose(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    ragged = axis_of(eqn.invars[0])
    order = (0, *(place(int(axis), ragged) for axis in eqn.params["permutation"] if axis != ragged))
    return row_node(eqn, shared, lambda _, x: lax.transpose(x, order), cheap=True)


@rule("reshape squeeze")
def reshape(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    """Where the ragged axis has as many elements before it as it had."""
    (x,) = eqn.invars
    (out,) = eqn.outvars
    before, after = (math.prod(shape_of(var)[: axis_of(var) or 0]) for var in (x, out))
    reorders = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if reorders or before != after or domain_of(x) != domain_of(out) or width(x) != width(out):
        return None
    return row_node(eqn, shared, lambda block, x: lax.reshape(x, (block.rows, *row_shape(out))), cheap=True)


@rule("sharding_constraint")
def constraint(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    spec = getattr(eqn.params["sharding"], "spec", ())
    ragged = axis_of(eqn.invars[0])
    kept = [PartitionSpec.UNCONSTRAINED, *(entry for axis, entry in enumerate(spec) if axis != ragged)]
    return row_node(eqn, shared, lambda _, x: constrain(x, kept), cheap=True)


def each_row(eqn: JaxprEqn, shared: Sequence[bool], cheap: bool = False) -> Node | None:
    """Apply the primitive as if each row were an item of length 1. The caller knows that no row reads another."""
    dim = next(filter(compat.is_symbolic, shape_of(eqn.outvars[0])), None)
    changes = {}
    for name, value in eqn.params.items():
        if isinstance(value, tuple) and any(map(compat.is_symbolic, value)):
            changes[name] = tuple(1 if compat.is_symbolic(size) and size == dim else size for size in value)
    if dim is None or is_ragged(eqn.replace(invars=[], outvars=[], params=eqn.params | changes)):
        return None
    changes |= dict.fromkeys(eqn.params.keys() & {"unique_indices", "indices_are_sorted"}, False)

    def one(*args: jax.Array) -> list[jax.Array]:
        whole = [lax.expand_dims(x, [axis_of(var) or 0]) if is_rows(var) else x for x, var in zip(args, eqn.invars)]
        results = jax.tree.leaves(rebind(eqn, whole, **changes))
        return [lax.reshape(y, row_shape(var)) for y, var in zip(results, eqn.outvars)]

    return row_node(eqn, shared, _over_rows(one, shared), cheap)


def _over_rows(one: Callable[..., list[jax.Array]], shared: Sequence[bool]) -> Emit:
    axes = tuple(None if flag else 0 for flag in shared)
    return lambda block, *args: jax.vmap(one, axes, axis_size=block.rows)(*args)


def _acts_along(eqn: JaxprEqn) -> Sequence[int]:
    params = eqn.params
    dims = shape_of(eqn.invars[0])
    match eqn.primitive.name:
        case "pad":
            return [axis for axis, widths in enumerate(params["padding_config"]) if tuple(widths) != (0, 0, 0)]
        case "slice":
            steps = zip(params["start_indices"], params["strides"] or [1] * len(dims))
            return [axis for axis, step in enumerate(steps) if step != (0, 1)]
        case "sort" | "concatenate":
            return [params["dimension"]]
        case "rev":
            return params["dimensions"]
        case "top_k":
            return [params.get("axis", len(dims) - 1)]
    return [params["axis"]]


@rule("pad slice concatenate split rev sort top_k cumsum cumprod cummax cummin cumlogsumexp")
def along_other_axes(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    axis = axis_of(eqn.invars[0])
    if axis is None or axis in _acts_along(eqn) or axis != axis_of(eqn.outvars[0]):
        return None
    return each_row(eqn, shared, cheap=eqn.primitive.name in ("pad", "slice", "concatenate", "split", "rev"))


@rule("stack unstack argmax argmin random_seed random_wrap random_unwrap random_clone random_fold_in")
def keeps_the_axis(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    """If the result still has the ragged axis, these did not act along it."""
    return each_row(eqn, shared) if any(map(is_rows, eqn.invars)) else None


@rule("fft")
def transforms_rows(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    return None if is_ragged_fft(eqn) else keeps_the_axis(eqn, shared)


@rule("dynamic_slice dynamic_update_slice")
def whole_window(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    """A window as long as the ragged axis can only start at 0."""
    x = eqn.invars[0]
    window = eqn.outvars[0] if eqn.primitive.name == "dynamic_slice" else eqn.invars[1]
    return each_row(eqn, shared) if is_rows(x) and axis_of(x) == axis_of(window) else None


def per_item(eqn: JaxprEqn, shared: Sequence[bool]) -> Node | None:
    """Map what has no ragged size over a block of items. Not a `cond`, which would run every branch on every item."""
    if is_ragged(eqn) or any(inner.primitive.name == "cond" for inner in equations(FlatTrace.of([eqn]))):
        return None

    def one(*args: jax.Array) -> list[jax.Array]:
        return list(map(jax.numpy.asarray, evaluate(FlatTrace.of([eqn]), args)))

    return row_node(eqn, shared, _over_rows(one, shared))
