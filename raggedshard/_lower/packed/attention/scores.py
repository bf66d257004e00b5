"""Follow the product of two ragged axes through scaling, masking and a softmax.

A value's axes are *labelled* with those of the product that they hold: none if their length is one, and several where
heads have been merged.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._lower.packed.attention.masks import Banded, Constant, Known
from raggedshard._lower.packed.attention.views import is_unit, moved_axes, same_size
from raggedshard._trace.walk import dtype_of, shape_of

Labels: TypeAlias = tuple[tuple[int, ...], ...]


class NearMissError(Exception):
    """Why the scores cannot be fused."""


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    product: JaxprEqn
    labels: Labels
    step: Literal["logits", "max", "shifted", "exp", "sum", "weights"] = "logits"
    scale: float = 1.0
    masks: tuple[Banded, ...] = ()  # Which keys a query sees. Their axes are the product's.
    fill: float = -math.inf  # What the logits that they hide have become.
    keys: int | None = None  # The product's axis over which the softmax is taken.
    is_rounded: bool = False  # Whether the weights have fewer bits than the product's operands.
    origin: object = dataclasses.field(default_factory=object)  # Shared by views of one value, and its reductions.

    @classmethod
    def of(cls, product: JaxprEqn) -> Self:
        dims = shape_of(product.outvars[0])
        return cls(product, tuple(() if is_unit(dim) else (axis,) for axis, dim in enumerate(dims)))

    @property
    def is_reduced(self) -> bool:
        return self.step in ("max", "sum")

    def changed(self, **changes: object) -> Self:
        return dataclasses.replace(self, origin=object(), **changes)


Operand: TypeAlias = Scores | Known | None


def follow(eqn: JaxprEqn, operands: Sequence[Operand]) -> Scores:
    """The result of an equation that takes scores. Raises `NearMissError` if it is no part of plain attention."""
    name = eqn.primitive.name
    scores = next(one for one in operands if isinstance(one, Scores))
    found = None
    if name in ("reduce_max", "reduce_sum"):
        found = _reduced(eqn, scores)
    elif name == "convert_element_type":
        found = _converted(scores, eqn.params["new_dtype"])
    elif name == "stop_gradient":
        found = scores if scores.step == "max" else None
    elif len(operands) == 1:
        found = _viewed(eqn, scores) if name != "exp" else _exponential(scores)
    elif sum(isinstance(one, Scores) for one in operands) == 2:
        found = _normalised(name, *operands)
    elif scores.step == "max":  # The `initial` of `jnp.max`.
        is_floor = name == "max" and any(isinstance(one, Constant) and one.value == -np.inf for one in operands)
        found = scores if is_floor else None
    elif scores.step == "logits":
        found = _scaled(eqn, scores, operands) or _masked(eqn, scores, operands)
    if found is None:
        raise NearMissError(_complaint(name, scores))
    return found


def _complaint(name: str, scores: Scores) -> str:
    if scores.step == "logits" and name in ("add", "sub"):
        return "its logits get a bias, or a mask that is added and not applied with jnp.where"
    if scores.step == "logits" and name == "select_n":
        return "its logits get a bias, or a mask other than a causal one or a window"
    return f"its {'weights' if scores.step == 'weights' else 'logits'} pass through '{name}'"


def _converted(scores: Scores, dtype: np.dtype) -> Scores | None:
    """The kernel keeps at least its operands' precision. It may round the weights once, for the second product."""
    if not jnp.issubdtype(dtype, np.floating):
        return None
    given = [dtype_of(atom) for atom in (*scores.product.invars, *scores.product.outvars)]
    bits = jnp.finfo(dtype).nmant
    is_coarse = bits < min(jnp.finfo(one).nmant for one in given if jnp.issubdtype(one, np.floating))
    if scores.is_rounded or (is_coarse and scores.step != "weights"):
        raise NearMissError("it rounds its logits or weights to fewer bits than its operands have")
    fill = _rounded(scores.fill, dtype) if scores.step == "logits" else scores.fill
    return dataclasses.replace(scores, is_rounded=is_coarse, fill=fill)


def _viewed(eqn: JaxprEqn, scores: Scores) -> Scores | None:
    dims = shape_of(eqn.outvars[0])
    axes = moved_axes(eqn)
    if axes is None:
        return _regrouped(scores, dims) if eqn.primitive.name == "reshape" and not eqn.params["dimensions"] else None
    placed = {target: scores.labels[axis] for axis, target in axes.items()}
    if not scores.is_reduced and any(axis not in placed and not is_unit(dim) for axis, dim in enumerate(dims)):
        return None
    return dataclasses.replace(scores, labels=tuple(placed.get(axis, ()) for axis in range(len(dims))))


def _regrouped(scores: Scores, dims: Sequence[Length]) -> Scores | None:
    """For a reshape that merges heads, or parts them as they were."""
    own = shape_of(scores.product.outvars[0])
    waiting = [axis for label in scores.labels for axis in label]
    labels = []
    for dim in dims:
        counts = range(len(waiting) + 1)
        count = next((n for n in counts if same_size(math.prod(own[axis] for axis in waiting[:n]), dim)), None)
        if count is None or (count > 1 and compat.is_symbolic(dim)):
            return None
        labels.append(tuple(waiting[:count]))
        waiting = waiting[count:]
    return dataclasses.replace(scores, labels=tuple(labels))


def _rounded(value: float, dtype: np.dtype) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(value).astype(dtype))


def _scaled(eqn: JaxprEqn, scores: Scores, operands: Sequence[Operand]) -> Scores | None:
    name = eqn.primitive.name
    other = operands[1] if operands[0] is scores else operands[0]
    if not isinstance(other, Constant) or not (name == "mul" or (name == "div" and operands[0] is scores)):
        return None
    if not 0 < float(other.value) < math.inf:
        return None
    factor = float(other.value) if name == "mul" else 1 / float(other.value)
    return scores.changed(scale=scores.scale * factor, fill=_rounded(scores.fill * factor, dtype_of(eqn.outvars[0])))


def _masked(eqn: JaxprEqn, scores: Scores, operands: Sequence[Operand]) -> Scores | None:
    """A mask that is added does not count, since a NaN or an infinity shows through it."""
    match eqn.primitive.name, *operands:
        case "select_n", Banded() as band, Constant(value), Scores():
            return _with_mask(scores, band, band.at, float(value))
        case "select_n", Banded() as band, Scores(), Constant(value):
            return _with_mask(scores, band, lambda distance: band.at(distance) == 0, float(value))
        case ("select_n", Constant(which), *cases) if cases[int(which)] is scores:
            return scores
        case ("add", Scores(), Constant(value)) | ("add", Constant(value), Scores()) if value == 0:
            return scores
    return None


def _with_mask(scores: Scores, band: Banded, sees: Callable[[np.ndarray], np.ndarray], fill: float) -> Scores | None:
    if not fill < math.inf:
        return None
    if scores.masks and fill != scores.fill:
        raise NearMissError("its masks fill in different values")
    own = shape_of(scores.product.outvars[0])
    match [scores.labels[axis] for axis in band.axes]:
        case [(first,), (second,)] if compat.is_symbolic(own[first]) and compat.is_symbolic(own[second]):
            return scores.changed(masks=(*scores.masks, Banded((first, second), sees, band.steps)), fill=fill)
    return None


def _reduced(eqn: JaxprEqn, scores: Scores) -> Scores | None:
    step, result = ("logits", "max") if eqn.primitive.name == "reduce_max" else ("exp", "sum")
    if scores.step != step:
        return None
    axes = [axis for reduced in eqn.params["axes"] for axis in scores.labels[reduced]]
    is_one_ragged_axis = len(axes) == 1 and compat.is_symbolic(shape_of(scores.product.outvars[0])[axes[0]])
    if not is_one_ragged_axis or scores.keys not in (None, axes[0]):
        raise NearMissError("its softmax is not over the keys")
    labels = tuple(label for axis, label in enumerate(scores.labels) if axis not in eqn.params["axes"])
    return dataclasses.replace(scores, step=result, labels=labels, keys=axes[0])


def _exponential(scores: Scores) -> Scores | None:
    return scores.changed(step="exp") if scores.step == "shifted" else None


def _normalised(name: str, *operands: Operand) -> Scores | None:
    """The logits less their maximum, or the exponentials over their sum."""
    match operands:
        case Scores() as whole, Scores() as reduced if whole.origin is reduced.origin:
            step = {("sub", "logits", "max"): "shifted", ("div", "exp", "sum"): "weights"}
            result = step.get((name, whole.step, reduced.step))
            aligned = tuple(() if label == (reduced.keys,) else label for label in whole.labels)
            if result and reduced.labels == aligned:
                return whole.changed(step=result, keys=reduced.keys)
    return None
