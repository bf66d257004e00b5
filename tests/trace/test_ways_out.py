"""For each cause of a fallback in the manual, the message names it, and the way out runs padded."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, loop, randoms

ITEMS = randoms((5,), (41,))
TABLE = np.arange(50, dtype=np.float32)


class Static(eqx.Module):
    length: int = eqx.field(static=True)


class Dynamic(eqx.Module):
    length: jax.Array


# The function, what is said of it, and the same function rewritten.
CAUSES = {
    "range": (lambda x: sum(range(len(x))), "plain integer.*jax.numpy", lambda x: jnp.arange(len(x)).sum()),
    "np.zeros": (lambda x: x + np.zeros(len(x)), "plain integer.*jax.numpy", lambda x: x + jnp.zeros(len(x))),
    "np.sin": (lambda x: np.sin(len(x)), "function of NumPy's.*jax.numpy", lambda x: jnp.sin(len(x))),
    "a loop": (lambda x: jnp.stack([-row for row in x]), "loops over.*jax.vmap", jax.vmap(lambda row: -row)),
    "a static field": (lambda x: Static(len(x)), "static part", lambda x: (x, len(x))),
    "a module": (lambda x: Dynamic(len(x)), "module.*jnp.asarray", lambda x: Dynamic(jnp.asarray(len(x)))),
    "type": (lambda x: x * (type(len(x)) is int), "exact type", lambda x: x * isinstance(len(x), int)),
    "np.prod": (lambda x: np.prod(x.shape) * x.astype("i1"), "NumPy's integers", lambda x: x.size * x.astype("i1")),
    "float": (lambda x: float(len(x)), r"plain number.*n \* 1.0", lambda x: len(x) * 1.0),
    "int": (lambda x: x[: int(0.6 * len(x))], "plain number.*math.trunc", lambda x: x[: math.trunc(0.6 * len(x))]),
    "a power": (
        lambda x: jnp.ones(2 ** (len(x) // 9)),
        "power.*trunc",
        lambda x: jnp.ones(math.trunc(2 ** (len(x) // 9))),
    ),
    "a slice": (lambda x: x[: 2 ** (len(x) // 9)], "power.*trunc", lambda x: x[: math.trunc(2 ** (len(x) // 9))]),
    "astype": (lambda x: np.ceil(len(x) / 2).astype(int), "NumPy converts", lambda x: math.ceil(len(x) / 2)),
    "np.floor": (lambda x: np.floor(len(x)), "whole already.*the size itself", lambda x: x * len(x)),
    "associative_scan": (lambda x: lax.associative_scan(jnp.add, x), "scan needs a plain.*jnp.cumsum", jnp.cumsum),
    "arithmetic": (lambda x: 3 ** len(x) / 2 ** len(x), "beyond the device's.*smaller", lambda x: 1.5 ** len(x)),
    "float64": (lambda x: np.ones(3) / len(x), "float64.*a JAX array", lambda x: jnp.ones(3) / len(x)),
    "a table": (lambda x: TABLE[: len(x)], "NumPy array.*a JAX array", lambda x: jnp.asarray(TABLE)[: len(x)]),
    "int32": (lambda x: len(x) ** 7 // 999, "overflows int32.*floating point", lambda x: (len(x) * 1.0) ** 7 / 999),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_named_and_the_way_out_runs_padded(name):
    fn, message, rewritten = CAUSES[name]
    with pytest.raises(rs.RaggedError, match=message):
        rs.map(fn, buckets=1, fallback="error").plan(ITEMS)
    assert rs.map(rewritten, buckets=rs.Buckets([50]), fallback="error").plan(ITEMS[1:]).padded_shapes == [(50,)]


def test_exact_shapes_are_accepted_in_silence():
    fn = lambda x: jax.pure_callback(np.sort, x, x)
    want = loop(fn, ITEMS)
    assert_same(rs.map(fn, padding="none")(ITEMS), want)
    assert_same(rs.tree_map(fn, ITEMS), want)
