"""Operations that treat each row alike, whatever they do along the other axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from raggedshard._jax import compat
from raggedshard._lower.packed.nodes import ITEMS, Block, Node, axis_of, domain_of, row_shape, rule, width
from raggedshard._lower.padded import registry
from raggedshard._lower.padded.cpu import special
from raggedshard._lower.padded.extent import fenced
from raggedshard._lower.padded.interpret import evaluate
from raggedshard._lower.padded.registry import rebind
from raggedshard._lower.padded.rules.elementwise import constrain, unchanged
from raggedshard._trace.walk import FlatTrace, equations, is_ragged, shape_of

_ELEMENTWISE = {name for name, found in registry.RULES.items() if found.apply is unchanged} - {"optimization_barrier"}
_SLOW = {"sin", "cos"}  # Fused into a wider reader, as for rotary positions, they would be computed for each head.
_WIDEST_REPEATED = 2048  # A wider value of one item is not worth computing again for each of its rows.


def common_domain(eqn: Any) -> Any:
    """That of the results, if the operands have no other but `ITEMS`."""
    results = {domain_of(var) for var in eqn.outvars}
    return results.pop() if len(results) == 1 and set(map(domain_of, eqn.invars)) <= {ITEMS, *results} else None


def row_node(eqn: Any, shared: Sequence[bool], emit: Callable[..., Any], cheap: bool = False) -> Node | None:
    if (domain := common_domain(eqn)) is None:
        return None
    own = [width(var) for var, flag in zip(eqn.invars, shared) if not flag and domain_of(var) == ITEMS]
    if domain != ITEMS and max(own, default=0) > 4 * max(width(v) for v in (*eqn.invars, *eqn.outvars) if is_rows(v)):
        return None  # Each row would need a copy of a large value of its item.
    return Node(eqn, "row", domain, emit, cheap=cheap and (domain != ITEMS or max(own, default=0) <= _WIDEST_REPEATED))


def is_rows(var: Any) -> bool:
    return axis_of(var) is not None


def place(axis: int, ragged: int | None) -> int:
    """Where an axis lies in a block of rows."""
    return 0 if axis == ragged else axis + (ragged is None or axis < ragged)


def _spread(block: Block, x: Any, var: Any, shared: bool, out: Any, axes: Sequence[int]) -> Any:
    """Broadcast to a block of `out`, where `axes` has the place of each of the operand's."""
    ragged, shape = axis_of(out), (block.rows, *row_shape(out))
    kept = [(int(axis), dim) for axis, dim in zip(axes, shape_of(var)) if axis != ragged]
    x = lax.reshape(x, (block.rows,) * (not shared) + tuple(dim for _, dim in kept))
    return lax.broadcast_in_dim(x, shape, (0,) * (not shared) + tuple(place(axis, ragged) for axis, _ in kept))


@rule(" ".join(sorted(_ELEMENTWISE)))
def elementwise(eqn: Any, shared: Sequence[bool]) -> Node | None:
    def emit(block: Block, *args: Any) -> Any:
        if eqn.primitive.name == "erfc" and block.pack.on_cpu and args[0].dtype == np.float32:
            return special.erfc(*args)
        if len(args) == 1:
            return fenced(rebind(eqn, args)) if eqn.primitive.name in _SLOW else rebind(eqn, args)
        operands = zip(args, eqn.invars, shared)
        return rebind(eqn, [_spread(block, x, v, s, eqn.outvars[0], range(len(shape_of(v)))) for x, v, s in operands])

    # A tag goes to the operation that makes its operand, which in another stage would be a load.
    return row_node(eqn, shared, emit, cheap=eqn.primitive.name != "xla_metadata_value")


@rule("optimization_barrier")
def barrier(eqn: Any, shared: Sequence[bool]) -> Node | None:
    return row_node(eqn, shared, lambda _, x: fenced(x)) if len(shared) == 1 else None


@rule("broadcast_in_dim")
def broadcast(eqn: Any, shared: Sequence[bool]) -> Node | None:
    def emit(block: Block, x: Any) -> Any:
        return _spread(block, x, eqn.invars[0], shared[0], eqn.outvars[0], eqn.params["broadcast_dimensions"])

    return row_node(eqn, shared, emit, cheap=True) if len(shared) == 1 else None


@rule("iota")
def iota(eqn: Any, shared: Sequence[bool]) -> Node | None:
    (out,), axis = eqn.outvars, eqn.params["dimension"]

    def emit(block: Block) -> Any:
        shape = (block.rows, *row_shape(out))
        if axis == axis_of(out):
            return block.along(lax.convert_element_type(block.position, out.aval.dtype), shape)
        return lax.broadcasted_iota(out.aval.dtype, shape, place(axis, axis_of(out)))

    return row_node(eqn, shared, emit, cheap=True)


@rule("dim_as_value")
def size_as_value(eqn: Any, shared: Sequence[bool]) -> Node | None:
    def emit(block: Block) -> Any:
        return block.along(block.size(eqn.params["dim"]), (block.rows,)).astype(eqn.outvars[0].aval.dtype)

    return row_node(eqn, shared, emit, cheap=True)


@rule("transpose")
def transpose(eqn: Any, shared: Sequence[bool]) -> Node | None:
    ragged = axis_of(eqn.invars[0])
    order = (0, *(place(int(axis), ragged) for axis in eqn.params["permutation"] if axis != ragged))
    return row_node(eqn, shared, lambda _, x: lax.transpose(x, order), cheap=True)


@rule("reshape squeeze")
def reshape(eqn: Any, shared: Sequence[bool]) -> Node | None:
    """Where the ragged axis has as many elements before it as it had."""
    (x,), (out,) = eqn.invars, eqn.outvars
    before, after = (math.prod(shape_of(var)[: axis_of(var) or 0]) for var in (x, out))
    reorders = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if reorders or before != after or domain_of(x) != domain_of(out) or width(x) != width(out):
        return None
    return row_node(eqn, shared, lambda block, x: lax.reshape(x, (block.rows, *row_shape(out))), cheap=True)


@rule("sharding_constraint")
def constraint(eqn: Any, shared: Sequence[bool]) -> Node | None:
    spec, ragged = getattr(eqn.params["sharding"], "spec", ()), axis_of(eqn.invars[0])
    kept = [PartitionSpec.UNCONSTRAINED, *(entry for axis, entry in enumerate(spec) if axis != ragged)]
    return row_node(eqn, shared, lambda _, x: constrain(x, kept), cheap=True)


def each_row(eqn: Any, shared: Sequence[bool], cheap: bool = False) -> Node | None:
    """Apply the primitive as if each row were an item of length 1. The caller knows that no row reads another."""
    dim = shape_of(eqn.outvars[0])[axis_of(eqn.outvars[0]) or 0] if is_rows(eqn.outvars[0]) else None
    changes = {}
    for name, value in eqn.params.items():
        if isinstance(value, tuple) and any(map(compat.is_symbolic, value)):
            changes[name] = tuple(1 if compat.is_symbolic(size) and size == dim else size for size in value)
    if dim is None or is_ragged(eqn.replace(invars=[], outvars=[], params=eqn.params | changes)):
        return None
    changes |= dict.fromkeys(eqn.params.keys() & {"unique_indices", "indices_are_sorted"}, False)

    def one(*args: Any) -> list[Any]:
        whole = [lax.expand_dims(x, [axis_of(var) or 0]) if is_rows(var) else x for x, var in zip(args, eqn.invars)]
        results = rebind(eqn, whole, **changes)
        results = results if eqn.primitive.multiple_results else [results]
        return [lax.reshape(y, row_shape(var)) for y, var in zip(results, eqn.outvars)]

    return row_node(eqn, shared, _over_rows(one, shared), cheap)


def _over_rows(one: Callable[..., list[Any]], shared: Sequence[bool]) -> Callable[..., Any]:
    axes = tuple(None if flag else 0 for flag in shared)
    return lambda block, *args: jax.vmap(one, axes, axis_size=block.rows)(*args)


def _acts_along(eqn: Any) -> Sequence[int]:
    params, dims = eqn.params, shape_of(eqn.invars[0])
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
def along_other_axes(eqn: Any, shared: Sequence[bool]) -> Node | None:
    axis = axis_of(eqn.invars[0])
    if axis is None or axis in _acts_along(eqn) or axis != axis_of(eqn.outvars[0]):
        return None
    return each_row(eqn, shared, cheap=eqn.primitive.name in ("pad", "slice", "concatenate", "split", "rev"))


@rule("stack unstack argmax argmin fft random_seed random_wrap random_unwrap random_clone random_fold_in")
def keeps_the_axis(eqn: Any, shared: Sequence[bool]) -> Node | None:
    """If the result still has the ragged axis, these did not act along it."""
    return each_row(eqn, shared) if any(map(is_rows, eqn.invars)) else None


@rule("dynamic_slice dynamic_update_slice")
def whole_window(eqn: Any, shared: Sequence[bool]) -> Node | None:
    """A window as long as the ragged axis can only start at 0."""
    x, window = eqn.invars[0], (eqn.outvars[0] if eqn.primitive.name == "dynamic_slice" else eqn.invars[1])
    return each_row(eqn, shared) if is_rows(x) and axis_of(x) == axis_of(window) else None


def per_item(eqn: Any, shared: Sequence[bool]) -> Node | None:
    """What involves no size, for a block of items. A `cond` would take both branches, with copies of weights."""
    if is_ragged(eqn) or any(inner.primitive.name == "cond" for inner in equations(FlatTrace.of([eqn]))):
        return None

    def one(*args: Any) -> list[Any]:
        return list(map(jax.numpy.asarray, evaluate(FlatTrace.of([eqn]), args)))

    return row_node(eqn, shared, _over_rows(one, shared))
