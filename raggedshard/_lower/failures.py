"""An item's error as a value, which devices carry through their loops and raise together.

A device that raised alone would leave the others waiting in the next collective, until XLA aborts the process.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._core.errors import RaggedError
from raggedshard._jax import callbacks
from raggedshard._jax.types import Array

Tree = TypeVar("Tree")
Failure: TypeAlias = jax.Array  # Of `int32`: the item's index, and then its error's text in UTF-8.
Namer: TypeAlias = Callable[[int], str]  # What an error calls the item with that index.

_TEXT_BYTES = 2044
_NO_ITEM = np.iinfo(np.int32).max
_NUMBERED = "Item {}".format


class ItemError(jax.errors.JaxRuntimeError, RaggedError):
    """One of the function's callbacks has raised. In the plain loop, that gives a `JaxRuntimeError`."""

    __str__ = RaggedError.__str__  # It shows `args`, in which a stream renumbers the item.


callbacks.never_log(ItemError)


def failure_of(index: int, text: str) -> np.ndarray:
    encoded = text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
    return np.concatenate([np.array([index], np.int32), np.frombuffer(encoded, np.int32)])


def no_failure() -> np.ndarray:
    return failure_of(_NO_ITEM, "")


def has_failed(failure: Failure) -> jax.Array:
    return _of_any_lane(failure)[0] != _NO_ITEM


def earlier(one: Failure, other: Failure) -> Failure:
    """That of the first item, at which the plain loop would have stopped."""
    return lax.select(one[0] <= other[0], one, other)


def earliest(failures: jax.Array, real: jax.Array) -> Failure:
    """Among those of a tile's `real` items, of which the first is one."""
    return failures[jnp.argmin(jnp.where(real, failures[:, 0], _NO_ITEM))]


@jax.custom_batching.custom_vmap
def _of_any_lane(failure: Failure) -> Failure:
    """Under `vmap`, all lanes fail together. A `cond` on a batched failure would run both its branches."""
    return failure


@_of_any_lane.def_vmap
def _earliest_of_lanes(lanes: int, batched: Sequence[bool], failure: Failure) -> tuple[Failure, bool]:
    if batched[0]:
        failure = failure[jnp.argmin(failure[:, 0])] if lanes else jnp.asarray(no_failure())
    return _of_any_lane(failure), False


def raise_first(failures: Array, name: Namer = _NUMBERED) -> None:
    """Given any number of failures, raise for the first item among them, if there is one."""
    rows = np.asarray(failures).reshape(-1, failures.shape[-1])
    first = rows[rows[:, 0].argmin()]
    if first[0] != _NO_ITEM:
        text = first[1:].tobytes().rstrip(b"\0").decode(errors="ignore")
        message = f"{name(int(first[0]))} failed with {text.rstrip()}"
        callbacks.tell_equinox(message)
        raise ItemError(message)


def raise_together(
    failure: Failure, axes: tuple[Hashable, ...], results: Tree, name: Namer = _NUMBERED, *, has_effects: bool
) -> Tree:
    """Inside `shard_map`, raise on all devices if any has a failure. Nothing can use the results before that.

    For a function that `has_effects`, it runs even if nothing uses them.
    """
    failure = _of_any_lane(failure)
    throw = functools.partial(raise_first, name=name)

    def report() -> jax.Array:
        # XLA keeps collectives in order. So with one in this branch, no device enters a later one before it raises.
        failures = lax.all_gather(failure, axes)
        if has_effects:
            jax.debug.callback(throw, failures)
        return jax.pure_callback(throw, jax.ShapeDtypeStruct((), bool), failures)

    raised = lax.cond(lax.pmin(failure[0], axes) != _NO_ITEM, report, lambda: jnp.zeros((), bool))
    return jax.tree.map(lambda x: lax.select(raised, jnp.zeros_like(x), x), results)
