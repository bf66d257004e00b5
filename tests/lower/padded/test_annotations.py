"""What the function says of memory and of XLA metadata reaches the lowered program."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import compute_on
from jax.experimental.xla_metadata import set_xla_metadata

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, packing, randoms, roomy_bucket, run_padded, staged_traces
from tests.lower.padded.rule_cases import offloaded, on_host

ITEMS, (WEIGHT,) = randoms((3, 4), (6, 4)), randoms((4, 4), seed=1)
both_ways = pytest.mark.parametrize("way", [contextlib.nullcontext, packing])


def lowered(fn, platform="cpu"):
    mapped = rs.map(fn, buckets=roomy_bucket(ITEMS), mesh=mesh_of(1), fallback="error")
    return jax.jit(mapped).trace(ITEMS).lower(lowering_platforms=(platform,)).as_text().splitlines()


def has(lines, *words):
    return any(all(word in line for word in words) for line in lines)


@both_ways
def test_metadata_stays_on_its_operations(way):
    def fn(x):
        with set_xla_metadata(tag="block"):
            x = jax.jit(jnp.tanh)(x @ WEIGHT)
        return jnp.cos(set_xla_metadata(jnp.exp(x), tag="value")).sum(0)

    with way(), staged_traces() as found:
        lines = lowered(fn)
    assert has(lines, "dot_general", 'tag = "block"')
    assert has(lines, "stablehlo.tanh", 'tag = "block"')
    assert has(lines, "stablehlo.exponential", 'tag = "value"')
    assert not has(lines, "stablehlo.cosine", "tag")
    assert way is not packing or all(found)


@pytest.mark.cpu_profile
def test_a_tagged_call_stays_a_call():
    def fn(x):
        with set_xla_metadata(inlineable="false"):
            return jax.jit(lambda x: x - x.mean())(x)

    assert has(lowered(fn), "call @", 'inlineable = "false"')
    assert_same(run_padded(fn, ITEMS, 1), loop(fn, ITEMS))


@both_ways
def test_compute_on_is_kept(way):
    def in_a_block(x):
        with compute_on.compute_on("device_host"):
            return jnp.tanh(x)

    has_blocks = hasattr(compute_on, "compute_on2")  # Newer JAX has the decorator alone.
    with way():
        for fn in [on_host(jnp.mean), *[in_a_block] * has_blocks]:
            assert has(lowered(fn), '_xla_compute_type = "host"')


@both_ways
def test_the_kind_of_memory_is_kept(way):
    with way():
        lines = lowered(lambda x: offloaded(x @ WEIGHT).sum(), "tpu")  # The CPU's lowering ignores it.
    assert has(lines, '_xla_buffer_placement = "pinned_host"')
    assert has(lines, '_xla_buffer_placement = "device"')


def test_values_in_host_memory_are_masked():
    def fn(x):
        x = jax.device_put(x, jax.memory.Space.Host)
        return x + x, lax.reduce_max(x, [0]), lax.rev(x, [0])

    assert_same(run_padded(fn, ITEMS, 1), loop(fn, ITEMS))
