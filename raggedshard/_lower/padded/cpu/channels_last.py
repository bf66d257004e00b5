"""Keep the result of a convolution channels-last through the operations that follow it.

Convolutions are emitted channels-last. Turning each result back would make every norm, activation and pooling
between two of them read its operand with a stride, which on a CPU takes several times as long. So a jaxpr is
rewritten, once for all buckets, into one whose values have their axes in another *order*: axis `i` of the new
value is axis `order[i]` of the old one. The masking rules then apply to it as to any other.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from raggedshard._jax import compat
from raggedshard._jax.types import Array, Atom, Length
from raggedshard._lower.padded.registry import RULES
from raggedshard._lower.padded.rules.control import body_of, is_call, is_tagged_call
from raggedshard._lower.padded.rules.elementwise import unchanged
from raggedshard._lower.padded.rules.indexing import dropped_axes
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, shape_of, var_like

Order: TypeAlias = tuple[int, ...]

_WINDOWS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# Operations that keep their operands' axes: the parameters that have an entry per axis, and those that name axes.
_AXIS_FOR_AXIS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), (_WINDOWS, ())),
    "select_and_scatter_add": (_WINDOWS, ()),
    "slice": (("start_indices", "limit_indices", "strides"), ()),
    "pad": (("padding_config",), ()),
    "concatenate": ((), ("dimension",)),
}


class _Value(NamedTuple):
    order: Order
    forms: dict[Order, Atom]  # The variable that holds it in its own order, and in each other that was asked for.

    @property
    def var(self) -> Atom:
        return self.forms[self.order]

    @property
    def turned(self) -> bool:
        return list(self.order) != sorted(self.order)


def _plain(var: Atom) -> _Value:
    order = tuple(range(len(shape_of(var))))
    return _Value(order, {order: var})


def _like(var: Atom, axes: Sequence[int]) -> Var:
    return var_like(var, [shape_of(var)[axis] for axis in axes])


def channels_last(jaxpr: Jaxpr | FlatTrace) -> FlatTrace | None:
    """`None` if there is no convolution."""
    if not any(eqn.primitive.name == "conv_general_dilated" for eqn in equations(jaxpr)):
        return None
    rewriter = _Rewriter()
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    results = rewriter.inline(jaxpr, list(map(_plain, inputs)))
    outvars = [rewriter.form(value, sorted(value.order)) for value in results]
    return FlatTrace(
        [*jaxpr.constvars, *rewriter.consts], jaxpr.invars, rewriter.eqns, outvars, [*rewriter.consts.values()]
    )


class _Rewriter:
    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Array] = {}
        self._current: JaxprEqn  # An equation that is added takes this one's line in the user's code.

    def inline(self, jaxpr: Jaxpr | FlatTrace, inputs: Sequence[_Value]) -> list[_Value]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atoms: Sequence[Atom]) -> list[_Value]:
            return [_plain(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._rewrite(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def form(self, value: _Value, order: Sequence[int]) -> Atom:
        """The variable that holds `value` in that order."""
        order = tuple(order)
        if order not in value.forms:
            moves = tuple(map(value.order.index, order))
            value.forms[order] = self._insert(lax.transpose_p, value.var, moves, permutation=moves)
        return value.forms[order]

    def _insert(self, primitive: Primitive, var: Atom, kept: Sequence[int], /, **params: object) -> Var:
        """Add an equation of our own, whose result has those axes of its operand."""
        result = _like(var, kept)
        self.eqns.append(self._current.replace(primitive=primitive, invars=[var], outvars=[result], params=params))
        return result

    def _emit(self, eqn: JaxprEqn, operands: Sequence[Atom], order: Sequence[int], /, **changes: object) -> _Value:
        result = _like(eqn.outvars[0], order)
        self.eqns.append(eqn.replace(invars=list(operands), outvars=[result], params=eqn.params | changes))
        return _Value(tuple(order), {tuple(order): result})

    def _rewrite(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        self._current = eqn
        name = eqn.primitive.name
        apply = RULES[name].apply if name in RULES else None
        if is_call(eqn) and not is_tagged_call(eqn):
            body, consts = compat.open_jaxpr(body_of(eqn.params))
            own = {Var(var.aval): const for var, const in zip(body.constvars, consts)}
            self.consts |= own
            return self.inline(body, [*map(_plain, own), *args])
        method: Callable[..., _Value | None] | None = self._METHODS.get(name)
        if name in _AXIS_FOR_AXIS or (apply is unchanged and not eqn.primitive.multiple_results):
            method = _Rewriter._axis_for_axis
        if method and (name == "conv_general_dilated" or any(arg.turned for arg in args)):
            result = method(self, eqn, args)
            if result is not None:
                return [result]
        results = [Var(var.aval) for var in eqn.outvars]
        operands = [self.form(arg, sorted(arg.order)) for arg in args]
        self.eqns.append(eqn.replace(invars=operands, outvars=results))
        return list(map(_plain, results))

    def _convolution(self, eqn: JaxprEqn, args: list[_Value]) -> _Value:
        *operands, (batch, channels, *spatial) = eqn.params["dimension_numbers"]
        order = (batch, *spatial, channels)
        image, kernel = (tuple(map(arg.order.index, spec)) for arg, spec in zip(args, operands))
        numbers = lax.ConvDimensionNumbers(image, kernel, (0, len(order) - 1, *range(1, len(order) - 1)))
        return self._emit(eqn, [arg.var for arg in args], order, dimension_numbers=numbers)

    def _axis_for_axis(self, eqn: JaxprEqn, args: list[_Value]) -> _Value | None:
        rank = len(shape_of(eqn.outvars[0]))
        if any(len(arg.order) not in (0, rank) for arg in args):
            return None
        order = max((arg for arg in args if arg.turned), key=lambda arg: _long_axes(arg.var)).order
        listed, naming = _AXIS_FOR_AXIS.get(eqn.primitive.name, ((), ()))
        changes: dict[str, object] = {name: order.index(eqn.params[name]) for name in naming}
        changes |= {name: tuple(eqn.params[name][a] for a in order) for name in listed if eqn.params.get(name)}
        return self._emit(eqn, [self.form(arg, order if arg.order else ()) for arg in args], order, **changes)

    def _transpose(self, eqn: JaxprEqn, args: list[_Value]) -> _Value:
        (x,) = args
        moves = [int(axis) for axis in eqn.params["permutation"]]
        return _Value(tuple(map(moves.index, x.order)), {tuple(map(moves.index, o)): v for o, v in x.forms.items()})

    def _reduction(self, eqn: JaxprEqn, args: list[_Value]) -> _Value:
        (x,) = args
        name = "dimensions" if eqn.primitive.name == "squeeze" else "axes"
        gone = [axis in eqn.params[name] for axis in x.order]
        kept = [axis for axis, lost in zip(x.order, gone) if not lost]
        var = x.var
        leading = gone.index(False) if kept else 0
        if eqn.primitive.name == "reduce_sum" and leading and gone[-1] and dtype_of(var) == np.float32:
            # As for a group norm. Summing whole rows first is far faster; the barrier keeps the two sums apart.
            var = self._insert(eqn.primitive, var, range(leading, len(gone)), **eqn.params | {name: (*range(leading),)})
            gone = gone[leading:]
            var = self._insert(lax.optimization_barrier_p, var, range(len(gone)))
        axes = tuple(np.flatnonzero(gone).tolist())
        return self._emit(eqn, [var], [sorted(kept).index(axis) for axis in kept], **{name: axes})

    def _gather(self, eqn: JaxprEqn, args: list[_Value]) -> _Value | None:
        dropped = dropped_axes(eqn)
        if not dropped:
            return None
        return self._reduction(eqn.replace(primitive=lax.squeeze_p, params={"dimensions": dropped}), args[:1])

    def _broadcast(self, eqn: JaxprEqn, args: list[_Value]) -> _Value | None:
        x = args[0]
        rank = len(shape_of(eqn.outvars[0]))
        old = [int(eqn.params["broadcast_dimensions"][axis]) for axis in x.order]
        order = [axis for axis in range(rank) if axis not in old and axis < min(old)] + old
        for axis in [axis for axis in range(rank) if axis not in order]:
            order.insert(order.index(axis - 1) + 1, axis)
        places = tuple(map(order.index, old))
        shape = shape_of(_like(eqn.outvars[0], order))
        return self._emit(eqn, [x.var], order, broadcast_dimensions=places, shape=shape) if len(args) == 1 else None

    def _reshape(self, eqn: JaxprEqn, args: list[_Value]) -> _Value | None:
        """Possible where axes that merge still lie side by side, and no ragged one merges or splits."""
        (x,) = args
        old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        blocks = _blocks(old, new) if eqn.params["dimensions"] is None else None
        if blocks is None:
            return None
        blocks.sort(key=lambda block: x.order.index(block[0][0]))
        if [axis for before, _ in blocks for axis in before] != [axis for axis in x.order if not _is_one(old[axis])]:
            return None
        order = [axis for _, after in blocks for axis in after]
        order = [axis for axis in range(len(new)) if axis not in order] + order
        return self._emit(eqn, [x.var], order, new_sizes=tuple(new[axis] for axis in order))

    _METHODS: dict[str, Callable[..., _Value | None]] = {  # noqa: RUF012
        "conv_general_dilated": _convolution,
        "transpose": _transpose,
        "broadcast_in_dim": _broadcast,
        "reshape": _reshape,
        "gather": _gather,
        **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "squeeze"), _reduction),
    }


def _is_one(dim: Length) -> bool:
    return not compat.is_symbolic(dim) and dim == 1


def _long_axes(var: Atom) -> int:
    return sum(not _is_one(dim) for dim in shape_of(var))


def _blocks(old: Sequence[Length], new: Sequence[Length]) -> list[tuple[list[int], list[int]]] | None:
    """Runs of axes that hold the same elements before and after a reshape, leaving out those of length 1."""
    left, right = ([axis for axis, dim in enumerate(dims) if not _is_one(dim)] for dims in (old, new))
    blocks = []
    while left and right:
        before, after = [left.pop(0)], [right.pop(0)]
        while True:
            held = math.prod(old[axis] for axis in before)
            holds = math.prod(new[axis] for axis in after)
            if held == holds:
                break
            if compat.is_symbolic(held) or compat.is_symbolic(holds):
                return None
            smaller, rest = (before, left) if held < holds else (after, right)
            if not rest:
                return None
            smaller.append(rest.pop(0))
        blocks.append((before, after))
    return None if left or right else blocks
