"""`value_and_grad`: each item's loss is differentiated on its own, and the gradients are added up."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, Unpack, cast

import equinox as eqx
import jax
import jax.numpy as jnp

from raggedshard._batch.pack import layout_options
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import split
from raggedshard._core.options import RunOptions, check_choice
from raggedshard._interop import flax
from raggedshard._map import check
from raggedshard._map.item_gradient import Differentiated, Quotient, Totals
from raggedshard._map.map import check_axis_name, check_callable
from raggedshard._map.methods import as_it_is_now
from raggedshard._map.nested.choice import Action, Done, run_folded
from raggedshard._map.nested.nest import Nest
from raggedshard._map.nested.phases import Outer
from raggedshard._plan.report import Plan
from raggedshard._run.arguments import check_in_axes
from raggedshard._run.function import Shared
from raggedshard._run.invocation import Invocation
from raggedshard._run.out_axes import OutAxes
from raggedshard._run.reduce import Sum
from raggedshard._run.task import Task
from raggedshard._sharded.shard import UNITS, shard_like, unshard


class ValueAndGrad:
    """What `rs.value_and_grad` returns. It has a name, and binds as a method, as a function does."""

    def __init__(self, task: Task, fn: Differentiated) -> None:
        self._task = task
        self._fn = fn
        self.__name__ = "loss_and_gradients"
        self.__signature__ = inspect.signature(self.__call__)  # With `__get__`, `inspect` takes it for a builtin.

    def __get__(self, instance: object, _: type | None = None) -> "ValueAndGrad":
        return self if instance is None else cast(ValueAndGrad, types.MethodType(self, instance))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        done = self._run_folded(self._fn, args, kwargs)
        return done.result if done else self._call(args, kwargs)

    def _run_folded(
        self, fn: Differentiated, args: Sequence[object], kwargs: dict[str, object], action: Action = "run"
    ) -> Done | None:
        return run_folded(self._task._replace(fn=fn.fn), args, kwargs, _ThroughPhases.of(fn), action)

    def _call(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        invocation = Invocation(self._task, args, kwargs)
        params = args[0]
        found, aux = self._run(self._task, invocation)
        if found is None:  # No items, so nothing was traced.
            found = jnp.zeros(()), jax.tree.map(jnp.zeros_like, eqx.filter(unshard(params), eqx.is_inexact_array))
        loss, grads = found
        if invocation.graph.has_stand_ins:
            grads = flax.tied_like(params, shard_like(flax.tied(grads), params), UNITS)
        else:
            grads = shard_like(grads, params)
        return (loss, aux) if self._fn.has_aux else loss, grads

    def totals(self, params: object, /, *args: object, **kwargs: object) -> Any:
        """Sums to add up over micro-batches with `+`, and to finish with `.result()`; with `has_aux`, `aux` too."""
        done = self._run_folded(dataclasses.replace(self._fn, divides=False), (params, *args), kwargs)
        return done.result if done else self._totals((params, *args), kwargs)

    def _totals(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        task = self._task._replace(fn=dataclasses.replace(self._fn, divides=False))
        found, aux = self._run(task, Invocation(task, args, kwargs))
        found = Totals(None, 0) if found is None else found
        return (found, aux) if self._fn.has_aux else found

    def plan(self, /, *args: object, **kwargs: object) -> Plan:
        """The plan of a call with these arguments. It traces the loss and its gradient, and runs nothing."""
        done = self._run_folded(self._fn, args, kwargs, "plan")
        return done.result if done else Invocation(self._task, args, kwargs, abstract=True).plan()

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program of a call with these arguments, as `jax.jit`'s `.lower` gives it. Nothing is sent or run.

        Shared arguments may be `jax.ShapeDtypeStruct`s, and the mesh may be of compile-only devices.
        """
        done = self._run_folded(self._fn, args, kwargs, "lower")
        return done.result if done else Invocation(self._task, args, kwargs, abstract=True).lower()

    def check(self, /, *args: object, **kwargs: object) -> None:
        """Compare the loss and its gradient with the plain loop's, and raise an error naming the worst leaf."""

        def folded(task: Task) -> Sequence[object] | None:
            plain = self._task._replace(options=task.options, edition=task.edition)
            done = ValueAndGrad(plain, self._fn)._run_folded(self._fn, args, kwargs)
            return done and (done.result[0][0] if self._fn.has_aux else done.result[0], unshard(done.result[1]))

        check.compare_gradients(self._task._replace(keeps_items=False), args, kwargs, folded)

    def _run(self, task: Task, invocation: Invocation) -> tuple[Any, Any]:
        """The first term, if there are items, and `aux`."""
        terms, aux = invocation.run()
        reduced = self._fn.aux_reduce is not None
        if reduced:
            aux = invocation.zeros.term(1) if terms is None else terms[1]
        if (axes := self._fn.out_axes) is not None:
            aux = axes.join(aux, terms and terms[1 + reduced], listed=not reduced and task.options.out != "stack")
        return terms and terms[0], aux


class _LastPhase(eqx.Module):
    """A loss whose parameters are the user's and the results of its inner mappings."""

    outer: Outer

    def __call__(self, params: tuple[object, list[list[jax.Array]]], item: object, index: jax.Array) -> object:
        outer = dataclasses.replace(self.outer, call=_with_params(self.outer.call, params[0]))
        return outer.with_stacks(params[1])(item, index)


def _with_params(call: Shared, params: object) -> Shared:
    return call._replace(args=(params, *call.args[1:]))


class _ThroughPhases(NamedTuple):
    """The last phase is differentiated item by item. Its gradients then go back through the inner mappings."""

    reduce: str
    has_aux: bool
    aux_reduce: str | None
    out_axes: OutAxes | None
    divides: bool

    @classmethod
    def of(cls, fn: Differentiated) -> "_ThroughPhases":
        return cls(fn.reduce, fn.has_aux, fn.aux_reduce, fn.out_axes, fn.divides)

    def last_phase(self, nest: Nest, stacks: list[list[jax.Array]]) -> tuple[Task, list[object]]:
        call = nest.outer.call
        fn = Differentiated(_LastPhase(dataclasses.replace(nest.outer, call=_with_params(call, None))), *self)
        return nest.task._replace(fn=fn, in_axes=(None, 0, None)), [(call.args[0], stacks), *nest.arguments]

    def run(self, nest: Nest) -> object:
        call = nest.outer.call
        params = call.args[0]
        stacks, pull_back = eqx.filter_vjp(lambda params: nest.stacks(_with_params(call, params)), params)

        def whole(grads: tuple[object, object]) -> object:
            direct, of_stacks = grads
            if not stacks:
                return direct
            like = eqx.filter(stacks, eqx.is_inexact_array)
            (further,) = pull_back(jax.tree.map(lambda ct, stack: ct.astype(stack.dtype), of_stacks, like))
            return jax.tree.map(jnp.add, direct, further)

        task, args = self.last_phase(nest, stacks)
        differentiated = ValueAndGrad(task, cast(Differentiated, task.fn))
        if self.divides:
            value, grads = differentiated._call(args, {})
            return value, whole(grads)
        found = differentiated._totals(args, {})
        totals = found[0] if self.has_aux else found
        totals = dataclasses.replace(totals, term=totals.term and _with_gradients(totals.term, whole))
        return (totals, found[1]) if self.has_aux else totals


def _with_gradients(term: Sum | Quotient, change: Callable[[Any], object]) -> Sum | Quotient:
    """`change` is linear, and leaves out the last leaves."""
    total = term if isinstance(term, Sum) else term.total
    loss, grads = total.structure.build(total.values)
    structure, values = split((loss, change(grads)), "The gradient")
    changed = Sum(values, structure, total.dtypes[: len(values)], total.mean)
    if isinstance(term, Sum):
        return changed
    slopes = term.slopes and jax.tree.leaves(change(total.structure.build([loss, *term.slopes])[1]))
    return Quotient(term.weight, changed, slopes)


def value_and_grad(
    fn: Callable[..., object],
    *,
    in_axes: tuple[int | None, ...] = (None, 0),
    reduce: Literal["sum", "mean", "weighted"] = "mean",
    has_aux: bool = False,
    aux_reduce: Literal["sum", "mean"] | None = None,
    axis_name: Hashable = None,
    out_axes: object = 0,
    **options: Unpack[RunOptions],
) -> ValueAndGrad:
    """The loss over mixed-size items, and its gradient with respect to the first argument.

    >>> loss = lambda w, x: (w * x.sum()) ** 2
    >>> value, grad = rs.value_and_grad(loss)(jnp.float32(1), [np.ones(1), np.ones(2), np.ones(5)])
    >>> float(value), float(grad)
    (10.0, 20.0)

    Memory holds the activations of a few items, whatever the number of items. The gradients are as
    `eqx.filter_grad` gives them, and are sharded if the parameters are. The callable also has `.plan`,
    `.lower` and `.check`, as a mapping does, and `.totals`, for accumulating micro-batches.

    Args:
        fn: `fn(params, item, ...)` is one item's loss. With `reduce="weighted"` it returns `(total, weight)`.
        in_axes: As for `rs.map`. The first argument must be shared.
        reduce: How the items' losses combine.
        has_aux: Whether `fn` returns `(loss, aux)`. The result is then `((loss, aux), grads)`.
        aux_reduce: `"sum"` or `"mean"` over items. By default `aux` is per item, as `out` says.
        axis_name: As for `rs.map`. Gradients flow through the collectives, and memory then holds all activations.
        out_axes: As for `rs.map`, a prefix of `aux`.
        **options: As for `rs.map`.
    """
    check_callable(fn)
    check_choice("reduce", reduce, ("sum", "mean", "weighted"))
    check_choice("aux_reduce", aux_reduce, (None, "sum", "mean"))
    axes = check_in_axes(in_axes)
    parsed = layout_options(options, RunOptions)
    if axes[0] is not None:
        raise RaggedError(
            f"in_axes is {in_axes!r}, but the first argument is the parameters, which all items share. Start it "
            "with None; for a gradient per item, use rs.map(jax.grad(fn))."
        )
    if aux_reduce and not has_aux:
        raise RaggedError("aux_reduce needs has_aux=True.")
    if (parts := OutAxes.parse(out_axes, parsed.out, None)) and not has_aux:
        raise RaggedError("out_axes describes aux, so it needs has_aux=True.")
    per_item = has_aux and aux_reduce is None
    if parsed.out is not None and not per_item:
        raise RaggedError("out= says how per-item aux comes back, so it needs has_aux=True and no aux_reduce.")
    differentiated = Differentiated(as_it_is_now(fn), reduce, has_aux, aux_reduce, parts)
    task = Task(differentiated, parsed, divided=True, in_axes=axes, keeps_items=per_item)
    return ValueAndGrad(
        task._replace(axis_name=check_axis_name(axis_name), losses=2 if reduce == "weighted" else 1), differentiated
    )
