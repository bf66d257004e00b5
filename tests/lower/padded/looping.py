"""Loops for the random programs. Each takes an array, a small integer, and an item's *fuel*.

A loop on fuel halves it until it is 1 or less. Halving is exact, so rounding cannot change the number of trips.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from raggedshard._lower.emitters.accelerator import stages
from raggedshard._lower.emitters.cpu import loops
from raggedshard._lower.padded import lanes
from raggedshard._run.program import program
from tests.helpers import randoms

WEIGHT = randoms((64, 64))[0] / 8


def fuel_of(item):
    """For 0 to 6 trips, also from a NaN or an integer."""
    return jnp.fmin(abs(item[(0,) * item.ndim] * 16.0), 64)


def while_fuelled(fuel, step, first):
    """`step` takes the trip's number and the carry. Returns the number of trips and the last carry."""

    def body(state):
        fuel, trip, carry = state
        return fuel / 2, trip + 1, step(trip, carry)

    return lax.while_loop(lambda state: state[0] > 1, body, (fuel, 0, first))[1:]


def relax(x, k, fuel):
    trips, x = while_fuelled(fuel, lambda trip, x: jnp.tanh(x - x.mean(0) / 2 + trip / (k + 1)), x)
    return x + trips / 4


def sweep(x, k, fuel):
    """Its trips come from a size, and for some `k` from the data too."""
    start = (fuel > 8).astype(int) if k % 2 else 1
    return lax.fori_loop(start, x.shape[0] + k // 2 - 1, lambda i, x: x.at[i].add(jnp.sin(x[i - 1])), x)


def decode(x, k, fuel):
    """It writes into a cache and multiplies with it. The last trips write past the end."""
    rows = x.reshape(x.shape[0], -1)

    def step(trip, state):
        cache, row = state
        place = x.shape[0] + trip
        cache = lax.dynamic_update_index_in_dim(cache, row, place, 0) if k % 2 else cache.at[place].set(row)
        return cache, jnp.tanh(jax.nn.softmax(cache @ row / row.size) @ cache + row)

    _, (cache, row) = while_fuelled(fuel, step, (jnp.pad(rows, [(0, 4), (0, 0)]), rows[-1]))
    return (cache if k > 2 else rows + row).reshape(-1, *x.shape[1:])


def record(x, k, fuel):
    """It only writes into its buffer."""

    def step(trip, state):
        log, row = state
        return lax.dynamic_update_index_in_dim(log, row, trip + k - 2, 0), jnp.cos(row)

    return while_fuelled(fuel, step, (x, x.max(0)))[1][0]


def nested(x, k, fuel):
    def step(trip, x):
        def inner():
            return while_fuelled(fuel / (1 << trip), lambda _, x: jnp.sin(x) + 0.25, x)[1]

        return lax.cond((trip + (fuel > 8) + k) % 2 == 0, inner, lambda: x[::-1])

    return lax.fori_loop(0, 2, step, x) if k > 3 else while_fuelled(fuel / 4, step, x)[1]


def noisy(x, k, fuel):
    def step(_, state):
        key, used = jax.random.split(state[0])
        return key, state[1] / 2 + jax.random.bernoulli(used, 0.5, x.shape[k % 2 :])

    return while_fuelled(fuel, step, (jax.random.key(fuel.astype(np.int32)), x))[1][1]


def recur(x, k, fuel):
    """A scan over a weight that is large enough to be read once for a tile."""

    def step(state, row):
        state = jnp.tanh(state @ WEIGHT.astype(x.dtype) + row.mean())
        return state, row + state[k]

    return lax.scan(step, jnp.full(64, fuel / 64, x.dtype), x, reverse=k > 2)[1]


LOOPS = {fn.__name__: fn for fn in (relax, sweep, decode, record, nested, noisy, recur)}


@contextlib.contextmanager
def stepping_tiles():
    """Yields a list that gains the width of each tile whose items step together."""
    seen = []

    def spy(fn, live, backend):
        seen.append(len(live))
        return lanes.in_step(fn, live, backend)

    with contextlib.ExitStack() as stack:
        for module in (program, loops, stages):
            stack.enter_context(mock.patch.object(module, "in_step", spy))
        yield seen
