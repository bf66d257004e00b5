"""Run one item's code so that an error in a callback names the item, and can be carried on as a failure."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from raggedshard._core.errors import RaggedError
from raggedshard._jax import callbacks, compat
from raggedshard._jax.types import ClosedJaxpr
from raggedshard._lower import words
from raggedshard._lower.failures import Failure, earlier, failure_of, has_failed, no_failure, raise_first
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.rules.control import body_of, is_call, solver_of
from raggedshard._trace.walk import FlatTrace, applied, dtype_of, equations, shape_of

Tree = TypeVar("Tree")
_Values: TypeAlias = list[jax.Array]
_State: TypeAlias = tuple[_Values, Failure | None]  # With `None`, no failure is carried: a callback raises at once.

_CALLBACKS = {"pure_callback", "io_callback", "debug_callback"}
_SKIPPED = {*_CALLBACKS, "while", "debug_print"}  # After a failure, an item's values mean nothing.
_SKIP = -1  # In the place of an item's index.
_ALL_LANES = {"expand_dims", "broadcast_all"}  # With these, `vmap` gives every operand of a callback a leading axis.


def calls_back(code: PaddedTrace) -> bool:
    return code.calls_host and has_callback(code.jaxpr)


def has_callback(jaxpr: Jaxpr | FlatTrace) -> bool:
    return any(eqn.primitive.name in _CALLBACKS for eqn in equations(jaxpr))


def refuse_second_answers(jaxpr: Jaxpr | FlatTrace) -> None:
    """For a derivative that runs the forward pass again."""
    if any(eqn.primitive.name == "io_callback" and eqn.outvars for eqn in equations(jaxpr)):
        raise RaggedError(
            "The function has an io_callback that returns a value. This derivative would call it again, and might get "
            "another answer. Use jax.pure_callback if the answer never changes, or pass the value as an argument, or "
            "take the gradient inside the function, as rs.value_and_grad does."
        )


def watched(
    run: Callable[[], Tree], index: jax.Array, before: Failure | None, replicas: tuple[str, ...] = ()
) -> tuple[Tree, Failure | None]:
    """The results of the item with this `index`, and the earlier of its failure and the device's `before` it."""
    traced, types = jax.make_jaxpr(run, return_shape=True)()
    results, failure = _Item(index, replicas).call(traced, [], None if before is None else jnp.asarray(no_failure()))
    if before is not None and failure is not None:
        failure = earlier(before, failure)
    return jax.tree.structure(types).unflatten(results), failure


def zeros_for(eqn: JaxprEqn) -> _Values:
    """In the place of its results."""
    return [jnp.zeros(shape_of(var), dtype_of(var)) for var in eqn.outvars]


def can_carry(eqn: JaxprEqn) -> bool:
    """Whether it is a callback that can return its error, and for which the user has chosen no devices."""
    if eqn.primitive.name == "debug_callback":
        return not (callbacks.is_ordered(eqn) or eqn.params["partitioned"])
    return eqn.primitive.name in _CALLBACKS and eqn.params["sharding"] is None


def carried(eqn: JaxprEqn, args: Sequence[jax.Array]) -> tuple[_Values, Failure]:
    """The results of such a callback outside any item, and its error as a failure."""
    guarded = _Guarded(eqn, carried=True)
    operands = guarded.operands(jnp.zeros((), np.int32), args)
    if eqn.primitive.name == "debug_callback":  # A pure one would be moved out of loops.
        return [], io_callback(guarded, [no_failure()], *operands)[0]
    *results, failure = guarded.results(operands)
    return results, failure


@dataclasses.dataclass(frozen=True)
class _Item:
    """Interprets masked code. Each method takes the item's failure so far, and gives it back with its results."""

    index: jax.Array
    replicas: tuple[str, ...]  # Mesh axes. The devices along them run this item too.

    def call(self, closed: Jaxpr | ClosedJaxpr, args: Sequence[jax.Array], failure: Failure | None) -> _State:
        jaxpr, consts = compat.open_jaxpr(closed)
        jaxpr, operands = callbacks.without_dead_code(jaxpr, [*consts, *args])  # Or an unused callback would now run.
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))
        for eqn in jaxpr.eqns:
            args = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
            results, failure = self._apply(eqn, args, failure)
            values.update(zip(eqn.outvars, results, strict=True))
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in jaxpr.outvars], failure

    def _apply(self, eqn: JaxprEqn, args: _Values, failure: Failure | None) -> _State:
        name = eqn.primitive.name
        wanted = _CALLBACKS if failure is None else _SKIPPED
        if not any(one.primitive.name in wanted for one in equations(FlatTrace.of([eqn]))):
            return applied(eqn, args), failure
        if is_call(eqn):
            return self.call(body_of(eqn.params), args, failure)
        if name == "custom_linear_solve":
            return self.call(*solver_of(eqn, args), failure)
        if control := {"cond": self._cond, "while": self._while, "scan": self._scan}.get(name):
            return control(eqn, args, failure)
        if failure is None or name == "io_callback":  # `vmap` refuses that in a `cond`, so the host skips it.
            return self._leaf(eqn, args, failure)
        zeros = zeros_for(eqn)
        return lax.cond(has_failed(failure), lambda: (zeros, failure), lambda: self._leaf(eqn, args, failure))

    def _cond(self, eqn: JaxprEqn, args: _Values, failure: Failure | None) -> _State:
        branches = [functools.partial(self.call, branch, args[1:], failure) for branch in eqn.params["branches"]]
        platforms = eqn.params.get("branches_platforms")
        if platforms is None:
            return lax.switch(args[0], branches)
        named = {name: branch for names, branch in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(**named)

    def _while(self, eqn: JaxprEqn, args: _Values, failure: Failure | None) -> _State:
        middle = eqn.params["cond_nconsts"]
        end = middle + eqn.params["body_nconsts"]

        def tested(carry: _Values, failure: Failure | None) -> tuple[jax.Array, _State]:
            (going,), failure = self.call(eqn.params["cond_jaxpr"], [*args[:middle], *carry], failure)
            return going if failure is None else going & ~has_failed(failure), (carry, failure)

        def step(state: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
            going, (carry, failure) = state
            new, failure = self.call(eqn.params["body_jaxpr"], [*args[middle:end], *carry], failure)
            if jnp.ndim(going):  # Under the function's own `vmap`, the test has axes.
                kept = (lax.broadcast_in_dim(going, jnp.shape(x), range(going.ndim)) for x in carry)
                new = list(map(lax.select, kept, new, carry))
            return tested(new, failure)

        return lax.while_loop(lambda state: jnp.any(state[0]), step, tested(args[end:], failure))[1]

    def _scan(self, eqn: JaxprEqn, args: _Values, failure: Failure | None) -> _State:
        shared, carried = compat.scan_arity(eqn.params)

        def step(state: _State, x: _Values) -> tuple[_State, _Values]:
            results, failure = self.call(eqn.params["jaxpr"], [*args[:shared], *state[0], *x], state[1])
            return (results[:carried], failure), results[carried:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        with compat.plain_scans():
            (carry, failure), ys = lax.scan(
                step, (args[shared:][:carried], failure), args[shared + carried :], **options
            )
        return [*carry, *ys], failure

    def _leaf(self, eqn: JaxprEqn, args: _Values, failure: Failure | None) -> _State:
        name = eqn.primitive.name
        if name not in _CALLBACKS:
            return applied(eqn, args), failure
        if failure is None or (name == "debug_callback" and callbacks.is_ordered(eqn)):  # That has just one device.
            guarded = _Guarded(eqn, carried=False)
            return guarded.results(guarded.operands(self.index, args)), failure
        # Replicas take the first one's answer, or they might go different ways. A guard gives the same on each.
        replicas = () if compat.is_equinox_error(eqn.params["callback"]) else self.replicas
        is_skipped = has_failed(failure) | (lax.axis_index(replicas) > 0 if replicas else False)
        guarded = _Guarded(eqn, carried=True)
        operands = guarded.operands(jnp.where(is_skipped, _SKIP, self.index), args)
        if name == "debug_callback":  # It has no results, and so becomes a pure one.
            results = jax.pure_callback(guarded, [no_failure()], *operands, vmap_method="sequential")
        else:
            results = guarded.results(operands)
        *results, own = (lax.all_gather(x, replicas)[0] if replicas else x for x in results)
        return results, earlier(failure, own)


class _Guarded:
    """Takes an item's index and a callback's operands. Its results end with the failure, if that is `carried`."""

    def __init__(self, eqn: JaxprEqn, carried: bool) -> None:
        self._eqn = eqn
        self._callback = eqn.params["callback"]
        self._types = [(shape_of(var), dtype_of(var)) for var in eqn.outvars]
        self._carried = carried
        self._in_words = words.is_needed()
        self._x64 = jax.enable_x64.value

    def operands(self, index: jax.Array, args: Sequence[jax.Array]) -> _Values:
        return [index, *(words.split(jnp.asarray(x)) if self._in_words else x for x in args)]

    def results(self, operands: _Values) -> _Values:
        """Those of the equation, with this as its callback."""
        types = self._eqn.params.get("result_avals", ())
        types = [words.type_of(one) if self._in_words else one for one in types]
        types += [jax.typeof(no_failure())] if self._carried else []
        changes: dict[str, object] = {"result_avals": tuple(types)} if types else {}
        if self._eqn.primitive.name == "pure_callback" and self._eqn.params["vmap_method"] not in _ALL_LANES:
            changes["vmap_method"] = "sequential"
        results = applied(self._eqn, operands, callback=self, **changes)
        for position, (_, dtype) in enumerate(self._types if self._in_words else ()):
            results[position] = words.joined(results[position], dtype)
        return results

    def __call__(self, index: jax.Array, *args: jax.Array) -> list[np.ndarray]:
        with jax.enable_x64(self._x64):
            if not self._in_words:
                return self._call(index, args)
            args = tuple(map(words.joined_on_host, args, map(dtype_of, self._eqn.invars)))
            return list(map(words.split_on_host, self._call(index, args)))

    def _call(self, index: jax.Array, args: Sequence[jax.Array]) -> list[np.ndarray]:
        lanes = np.broadcast_shapes(*(x.shape[: index.ndim] for x in (index, *args)))
        types = [((*lanes, *shape), dtype) for shape, dtype in self._types]
        failure = no_failure()
        if np.asarray(index).flat[0] == _SKIP:
            return [*(np.zeros(shape, dtype) for shape, dtype in types), np.tile(failure, (*lanes, 1))]
        try:
            results = [np.asarray(x) for x in self._callback(*args)]
            given = [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in results]
            if given != types:  # JAX would raise for that, on this device alone.
                raise TypeError(f"The callback returned the shapes and dtypes {given}, but declared {types}.")
            results = [x.astype(dtype, copy=False) for x, (_, dtype) in zip(results, types)]
        except BaseException as error:
            results = [np.zeros(shape, dtype) for shape, dtype in types]
            failure = failure_of(np.asarray(index).flat[0], self._describe(error))
            if not self._carried:
                raise_first(failure)
        return [*results, np.broadcast_to(failure, (*lanes, len(failure)))] if self._carried else results

    def _describe(self, error: BaseException) -> str:
        if compat.is_equinox_error(self._callback):
            return callbacks.equinox_report(error, self._callback)
        return "".join([*traceback.format_exception_only(error), *traceback.format_tb(error.__traceback__, -1)])
