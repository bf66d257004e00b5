"""Models that the benchmark lacks get their products packed by the general rules, and give the loop's answers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import raggedshard as rs
from tests.helpers import assert_same, mesh_of, packing, staged_traces
from tests.lower.packed.models import MODELS

pytestmark = pytest.mark.slow


@functools.cache
def case(name):
    """A loss that also gives the model's result, and what the loop makes of it."""
    fn, weights, items = MODELS[name]()

    def loss(weights, item):
        result = fn(weights, item)
        return jnp.sin(result.astype(np.float32)).sum(), result

    one = jax.jit(jax.value_and_grad(loss, has_aux=True))
    each = [one(weights, item) for item in items]
    total = jax.tree.map(lambda *xs: sum(xs), *[(value, grads) for (value, _), grads in each])
    return loss, weights, items, ((total[0], [result for (_, result), _ in each]), total[1])


def assert_products_are_packed(staged, weights):
    """No product with a shared operand is padded, and no item stage makes anything as large as a weight."""
    assert staged is not None and staged.products
    shapes = {leaf.shape[-2:] for leaf in jax.tree.leaves(weights) if leaf.ndim > 1}
    for node in (node for stage in staged.stages if stage.domain is None for node in stage.nodes):
        assert node.eqn.primitive.name not in ("scan", "remat2", "jit")
        if node.eqn.primitive.name == "dot_general":
            assert not staged.common.intersection(node.invars) and node.outvars[0].aval.shape[-2:] not in shapes


def differentiated(name, weights=None, **options):
    loss, plain, items, expected = case(name)
    with staged_traces() as staged:
        mapped = rs.value_and_grad(lambda *args: loss(*args), reduce="sum", has_aux=True, fallback="error", **options)
        assert_same(mapped(weights or plain, items), expected, 1e-4)
    return staged


@pytest.mark.parametrize("name", MODELS)
def test_every_product_with_a_weight_runs_packed(name):
    (staged,) = differentiated(name, buckets=2, mesh=mesh_of(3))
    assert_products_are_packed(staged, case(name)[1])
    loss, weights, items, _ = case(name)
    with staged_traces() as staged:
        assert "packed rows" in str(rs.map(loss, in_axes=(None, 0)).plan(weights, items))
    assert_products_are_packed(*staged, weights)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cpu_only
def test_on_a_data_by_model_mesh(name):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

    def split(x):
        spec = PartitionSpec(*[None] * (x.ndim - 1), "model") if x.shape[-1] % 2 == 0 else PartitionSpec()
        return jax.device_put(x, NamedSharding(mesh, spec))

    (staged,) = differentiated(name, jax.tree.map(split, case(name)[1]), buckets=1, mesh=mesh)
    assert_products_are_packed(staged, case(name)[1])


@pytest.mark.parametrize("name", MODELS)
def test_in_blocks_that_items_straddle(name):
    with packing():
        differentiated(name, buckets=1, mesh=mesh_of(2))


@pytest.mark.parametrize("name", ["grouped_query_attention", "edge_network"])
def test_jax_grad_through_a_batch_under_jit(name):
    loss, weights, items, ((total, _), grads) = case(name)
    mapped = rs.map(lambda *args: loss(*args)[0], in_axes=(None, 0), reduce="sum")
    with staged_traces() as staged:
        got = jax.jit(jax.value_and_grad(mapped))(weights, rs.pack(items, buckets=2, mesh=mesh_of(2)))
    assert_same(got, (total, grads), 1e-4)
    assert len(staged) == 2
    for one in staged:
        assert_products_are_packed(one, weights)


def test_bfloat16_gradients_add_up_in_float32():
    loss = lambda w, x: (x @ w).astype(np.float32).sum()
    w, items = jnp.ones((8, 8), jnp.bfloat16), [np.ones((n, 8), jnp.bfloat16) for n in range(1, 65)]
    with packing():  # In bfloat16, adding a block of 4 to 1,024 would change nothing.
        value, grad = rs.value_and_grad(loss, reduce="sum", buckets=1, mesh=mesh_of(1))(w, items)
    assert_same((value, grad), (np.float32(2080 * 64), jnp.full((8, 8), 2080, jnp.bfloat16)), 0)


def test_a_bfloat16_model():
    fn, *arguments = MODELS["scanned_layers"]()
    weights, items = jax.tree.map(lambda x: x.astype(jnp.bfloat16), arguments)
    with staged_traces() as staged:
        got = rs.map(fn, in_axes=(None, 0), buckets=1, mesh=mesh_of(2))(weights, items)
    assert_products_are_packed(*staged, weights)
    assert_same(got, [jax.jit(fn)(weights, x) for x in items], 2e-2)
