"""One item's loss and its gradient, as terms that add up over items."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import widened
from raggedshard._interop import flax
from raggedshard._jax.types import Array
from raggedshard._lower.packed.attention.recognise import with_attention
from raggedshard._run.function import Unchanged
from raggedshard._run.out_axes import OutAxes
from raggedshard._run.program.totals import Finished
from raggedshard._run.reduce import Sum, divide, weighted_pair
from raggedshard._run.task import shared_parts
from raggedshard._run.variables import Crossing
from raggedshard._sharded.keeping import keeping_shards


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quotient:
    """A weighted loss and its gradient. The weights may depend on the parameters too."""

    weight: jax.Array
    total: Sum  # Of the loss and its gradient.
    slopes: list[jax.Array] | None  # The weight's gradient, unless it has none.

    def finish(self, _: Array) -> object:
        loss, *grads = self.total.values
        if self.slopes is not None:
            grads = [grad - divide(loss, self.weight) * slope for grad, slope in zip(grads, self.slopes)]
        return dataclasses.replace(self.total, values=[loss, *grads]).finish(self.weight)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    """The sums behind a loss and its gradient, before any division. Those of several calls add up with `+`."""

    term: Sum | Quotient | None
    count: Array | int

    def __add__(self, other: "Totals") -> "Totals":
        if self.term is None or other.term is None:
            return other if self.term is None else self
        return keeping_shards(_added, (self, other))

    def result(self) -> tuple[jax.Array, Any]:
        """The loss and its gradient, as one call on all the items would give them."""
        if self.term is None:
            raise RaggedError("These totals are of no items, so they have no gradient. Add those of some.")
        loss, grads = keeping_shards(_finished, self).value()
        return loss, flax.tied(grads)


def _added(pair: tuple[Totals, Totals]) -> Totals:
    return jax.tree.map(jnp.add, *pair)


def _finished(totals: Totals) -> Finished:
    assert totals.term is not None
    return Finished.of(totals.term.finish(jnp.asarray(totals.count)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Undivided:
    term: Sum | Quotient

    def finish(self, count: Array) -> Totals:
        return Totals(self.term, count)


def _scalar(loss: Any) -> jax.Array:
    is_number = isinstance(loss, float) or eqx.is_array(loss)
    if not is_number or jnp.ndim(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        found = f"{jnp.result_type(loss)}{list(jnp.shape(loss))}" if eqx.is_array(loss) else f"a {type(loss).__name__}"
        raise RaggedError(
            f"The loss of one item must be a real floating-point scalar, but it is {found}. "
            "Take its sum or mean, or pass has_aux=True and return (loss, aux)."
        )
    return jnp.asarray(loss)


def _noting_derivative(value: jax.Array, moved: list[bool]) -> jax.Array:
    """`value`, noting in `moved` if it is being differentiated."""

    def rule(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        moved.append(True)
        return primals[0], tangents[0]

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(rule)
    return identity(value)


class Differentiated(eqx.Module):
    """From one item's arguments to its terms and its per-item part."""

    fn: Callable[..., object]
    reduce: str = eqx.field(static=True)
    has_aux: bool = eqx.field(static=True)
    aux_reduce: str | None = eqx.field(static=True)
    out_axes: OutAxes | None = eqx.field(static=True)
    divides: bool = eqx.field(static=True, default=True)

    def __call__(self, params: object, /, *args: object, **kwargs: object) -> tuple[tuple[object, ...], object]:
        crossing = Crossing(params, (self.fn, args, kwargs))
        moving, fixed = eqx.partition(crossing.params, eqx.is_inexact_array)
        weight_moves: list[bool] = []
        aux = [None]

        @with_attention
        def forward(moving: object) -> tuple[list[jax.Array], object]:
            whole, (fn, args, kwargs) = crossing.enter(eqx.combine(moving, fixed))
            given = Unchanged({"params": whole}, skips_objects=True)
            result = fn(whole, *args, **kwargs)
            extra = None
            given.check()
            if self.has_aux:
                if not (isinstance(result, (tuple, list)) and len(result) == 2):
                    raise RaggedError(f"With has_aux=True the function must return (loss, aux); got {result!r}.")
                result, extra = result
            extra, aux[0] = eqx.partition((extra, crossing.changes()), eqx.is_array)
            if self.reduce != "weighted":
                return [_scalar(result)], extra
            total, weight = weighted_pair(result)
            return [_scalar(total), weight], extra

        def evaluate(moving: object) -> tuple[list[jax.Array], Any]:
            (loss, *weights), extra = forward(moving)
            if not weights:
                return [loss], extra
            weight = _noting_derivative(weights[0], weight_moves)
            return ([loss, weight] if weight_moves else [loss]), (extra, weight)

        (loss, *weights), pull_back, extra = jax.vjp(evaluate, moving, has_aux=True)
        (grads,) = pull_back([jnp.ones_like(loss), *map(jnp.zeros_like, weights)])
        term = Sum.of((loss, crossing.with_aliases(grads)), mean=self.reduce != "sum")
        if self.reduce == "weighted":
            extra, weight = extra
            slopes = jax.tree.leaves(pull_back([jnp.zeros_like(loss), jnp.ones_like(weight)])) if weights else None
            term = Quotient(weight, term, slopes and [slope.astype(widened(slope.dtype)) for slope in slopes])
        extra, changes = eqx.combine(extra, aux[0])
        crossing.leave(changes)
        extra, common = self.out_axes.divide(extra) if self.out_axes else (extra, None)
        terms = [term if self.divides else _Undivided(term)]
        terms += [Sum.of(extra, self.aux_reduce == "mean")] if self.aux_reduce else []
        return (*terms, *([] if common is None else [shared_parts(common)])), None if self.aux_reduce else extra
