"""Every rule, through the one table: forward and differentiated, with two poisons, on several devices."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._core.leaves import Leaf
from raggedshard._lower.padded.lower import PaddedTrace
from raggedshard._lower.padded.prepare import prepare
from raggedshard._lower.padded.registry import RULES
from raggedshard._trace import trace
from raggedshard._trace.walk import equations, is_ragged
from tests.helpers import assert_same, loop, mesh_of, packing, padded_items, randoms
from tests.lower.padded.rule_cases import CASES

ITEMS = randoms((5, 8), (10, 7), (5, 8), (10, 7), (5, 8))
BUCKETS = rs.Buckets([(13, 12)])


@functools.cache
def with_gradient(name):
    def scalar(x):
        results = CASES[name](x)
        leaves = [leaf for leaf in jax.tree.leaves(results) if jax.dtypes.issubdtype(leaf.dtype, np.inexact)]
        return sum((jnp.sin(leaf.real.astype(np.float32)).sum() for leaf in leaves), x.sum()), results

    return jax.grad(scalar, has_aux=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_rule_and_its_gradient_match_the_loop(name, poison):
    fn = with_gradient(name)
    mapped = rs.map(fn, buckets=BUCKETS, mesh=mesh_of(3), fallback="error")
    assert padded_items(mapped.plan(ITEMS), ITEMS) == len(ITEMS)
    expected = loop(fn, ITEMS)
    for value in (np.nan, 1e30):
        poison(value)
        assert_same(mapped(ITEMS), expected, 1e-4)
    poison(np.nan)
    with packing():
        assert_same(mapped(ITEMS), expected, 1e-4)


def ragged_primitives(fn):
    tracer = trace.PendingTrace((10, 7), trace.NO_MESH, settle=True)
    leaf = Leaf((("sym", 0), ("sym", 1)), np.dtype(np.float32))
    traced = tracer.trace(lambda x: jax.tree.leaves(fn(x)), [leaf], 0)
    eqns = equations(PaddedTrace(traced).jaxpr)
    return {eqn.primitive.name for eqn in eqns if is_ragged(eqn) or "formula" in eqn.params}


def test_every_rule_has_a_case():
    reached = set().union(*(ragged_primitives(f) for name in CASES for f in (CASES[name], with_gradient(name))))
    in_this_jax = {value.name for value in gc.get_objects() if type(value).__name__.endswith("Primitive")}
    probe = jax.make_jaxpr(lambda x: jnp.searchsorted(jnp.empty(3), x))(0.0)
    # The oldest JAX defines these, but by default nothing in jax.numpy emits them there.
    emitted = {eqn.primitive.name for eqn in equations(prepare(probe))}
    unused = {"empty", "closed_call", "eval_jaxpr"} - emitted
    unused |= {name for name in RULES if "attention" in name}  # They have theirs in `tests/lower/emitters`.
    assert (RULES.keys() & in_this_jax) - reached - unused == set()
