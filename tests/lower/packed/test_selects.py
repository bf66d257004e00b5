"""A false mask hides a NaN wherever it does under `jit`, which makes a select of a product with booleans."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, profile, randoms, staged_traces

MASK = np.array([True, False, True, False])
WAYS = {"padded": contextlib.nullcontext, "packed": packing, "gpu": lambda: profile("gpu")}


def products(mask, x):
    total = x.sum(axis=0)
    return {
        "plain": total * mask,
        "a scalar": x.max() * mask[1],
        "with an axis of length one": x.min(axis=0, keepdims=True) * mask,
        "reshaped": total.reshape(2, 2) * mask.astype(x.dtype).reshape(2, 2),
        "into a call": jax.jit(jnp.multiply)(total + 1, mask.astype(x.dtype)),
        "out of a call": (total + 2) * jax.jit(lambda mask: mask.astype(x.dtype))(mask),
        "of the item": x * (x > 0),
        "broadcast, which stays a product": x * jnp.broadcast_to(mask, x.shape),
    }


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.cpu_profile
def test_a_shared_mask_hides_a_nan_as_in_the_loop(way):
    items = randoms((3, 4), (5, 4), (6, 4), (4, 4))
    items[1][2] = np.nan
    with WAYS[way](), compiles() as seen:
        got = rs.map(products, in_axes=(None, 0), buckets=1, mesh=mesh_of(2))(MASK, items)
    assert len(seen) == 1 and got[1]["plain"][1] == 0
    assert_same(got, loop(products, [MASK] * 4, items))


def test_the_gradient_of_pruned_weights_is_one_product_and_hides_a_nan():
    loss = lambda w, mask, x: jnp.tanh(x @ (w * mask)).sum()
    w, *items = randoms((4, 4), (3, 4), (5, 4), (6, 4))
    mask = np.eye(4, dtype=bool)
    items[1][2] = np.nan
    with packing(), staged_traces() as traces:
        _, got = rs.value_and_grad(loss, in_axes=(None, None, 0), reduce="sum", mesh=mesh_of(2))(w, mask, items)
    assert not any(stage.kind == "item" for staged in traces for stage in staged.stages)
    assert got[0, 1] == 0
    assert_same(got, sum(loop(jax.grad(loss), [w] * 3, [mask] * 3, items)))


def test_lengths_that_are_only_written_out_still_share_a_trace():
    items = randoms(*((n,) for n in range(2, 40)))
    rs.map(lambda x: str(x.shape) and x * (x > 0), fallback="error").plan(items)
