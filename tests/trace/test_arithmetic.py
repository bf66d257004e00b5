"""Arithmetic on sizes gives what Python's does, bit for bit."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, packing, randoms, run_padded

LENGTHS = (3, 25, 40, 1)

NUMBERS = {
    "a negative power": lambda n: 2**-n,
    "a large power": lambda n: 1 / 2**n,
    "a power that is an integer": lambda n: 3 ** (n % 19) % 1000,
    "cancellation": lambda n: 1 / (1 - 0.99999**n),
    "no fused multiply-add": lambda n: ((0.1 * n - 2.5) * 1e17, 5 - 0.1 * n >= 1),
    "no reciprocal": lambda n: (n / 49 * 49 - n) * 1e17,
    "beyond int32": lambda n: (n + 10**5) ** 3 / 7 % 1,
    "compared": lambda n: (jnp.arange(n) - 0.6 * n < 0).sum(),
    "compared in a branch": lambda n: lax.cond(True, lambda s: (jnp.arange(n) < s).sum(), lambda s: 0, 0.6 * n),
    "closed over": lambda n: (lambda s: lax.cond(True, lambda: (jnp.arange(n) < 6 * s).sum(), lambda: 0))(0.1 * n),
    "static in filter_jit": lambda n: eqx.filter_jit(lambda s: jnp.floor(s * 3 * 10))(0.1 * n),
    "an array from then on": lambda n: jnp.asarray(n * 1e-9 + 1) - 1,
    "rounded": lambda n: (math.ceil(n * 0.3 * 10), math.floor(-n / 3), round(n / 2), math.trunc(-n / 7), abs(9.5 - n)),
    "divided": lambda n: (n // 0.1, n % -0.3, 7.5 // n, divmod(n / 2, 3)),
    "a boolean": lambda n: (n / 2 > 3, jnp.where((n / 2 > 3) & (jnp.arange(3) > 0), 1, 0), n < n / 2 + 3, n == n / 1),
    "weakly typed after a boolean": lambda n: jnp.ones(2, jnp.bfloat16) * (n / 3 * (n / 2 > 3)),
    "booleans added up": lambda n: ((n / 2 > 3) & (n / 2 < 15)) + ((n / 2 > 3) | (n / 2 < 1)),
    "Python branches": lambda n: max(0.1 * n, 1.5) if 0.6 * n != 15 else -1.0,
    "weakly typed": lambda n: (jnp.ones(2, jnp.bfloat16) * (1 / n), jnp.ones(2, np.int8) * 2 ** (n % 3)),
    "NumPy's, rounded by Python": lambda n: jnp.ones(2, jnp.bfloat16) * (math.floor(np.sqrt(n)) / 2),
    "a boolean of NumPy's": lambda n: jnp.ones(2, jnp.bfloat16) * (n / 3 * (np.float64(0.5) < n)),
    "NumPy, which is not": lambda n: jnp.ones(2, jnp.bfloat16) / np.sqrt(n),
    "NumPy": lambda n: (np.log(n), np.log2(n + 0.5), np.ceil(n / 3), np.float64(0.1) * n, np.minimum(n / 2, 3)),
    "as an operand": lambda n: (lax.mul(2.0, 1 / n), jnp.array([1 / n, 2]), jnp.full(2, 1 / n), jnp.sqrt(n / 3)),
    "under vmap and grad": lambda n: jax.vmap(jax.grad(lambda x: jnp.sin(x / n**0.5) * lax.max(x, 1 / n)))(jnp.ones(2)),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_made_from_a_size_runs_padded(name, x64):
    fn, items = lambda x: NUMBERS[name](x.shape[0]), randoms(*zip(LENGTHS))
    with jax.enable_x64(x64):
        got, want = run_padded(fn, items, devices=2), [jax.jit(fn)(x) for x in items]
    assert_same(got, want)
    rounds = name in ("NumPy", "cancellation", "under vmap and grad", "as an operand")
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-6 * rounds, atol=0)


def test_a_sum_of_numpy_booleans_is_a_boolean():
    fn, items = lambda x: 1.0 * ((np.sqrt(x.shape[0]) > 1) + (np.sqrt(x.shape[0]) > 2)), randoms(*zip(LENGTHS))
    assert_same(rs.map(fn, buckets=1, fallback="error")(items), [jax.jit(fn)(x) for x in items])


def test_the_variance_of_a_rank_sum():
    fn = lambda a, b: (lambda n, m: n * m * (n + m + 1) / 12)(a.shape[0], b.shape[0])
    got = rs.map(fn, buckets=1, fallback="error")(randoms((1100,), (1300,), (5,)), randoms((1150,), (7,), (1200,)))
    assert got[0] == np.float32(1100 * 1150 * 2251 / 12)


def test_a_sum_of_sizes_beyond_int32_raises_as_in_the_loop():
    fn, items = lambda x: x.sum() / (x.shape[0] ** 3 + 1000 * x.shape[0] ** 2), randoms((5,), (1200,))
    with pytest.raises(OverflowError):
        jax.jit(fn)(items[1])
    with pytest.raises(OverflowError):
        rs.map(fn, buckets=1)(items)


def quotient_or_zero(n):
    try:
        return 1 / (n - 3)
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    "number",
    [
        lambda n: 3**n % 7,
        quotient_or_zero,
        lambda n: (n - 2.0) ** 0.5,
        lambda n: math.floor((5 * n) ** (1 / 3)),
    ],
)
def test_only_the_items_that_the_device_cannot_match_fall_back(number):
    fn, items = lambda x: number(x.shape[0]), randoms(*zip((5, 7, *LENGTHS, 6)))
    mapped = rs.map(fn, buckets=rs.Buckets([50]))
    assert mapped.plan(items).padded_shapes[:2] == [(50,)] * 2
    with pytest.warns(rs.FallbackWarning, match="beyond the device's"):
        assert_same(mapped(items), [jax.jit(fn)(x) for x in items])


def test_a_batch_under_jit_is_checked_only_where_the_bucket_proves_nothing():
    batch = lambda *lengths: rs.pack(randoms(*zip(lengths)), buckets=rs.Buckets([9]), capacity=4, mesh=mesh_of(1))
    safe = jax.jit(rs.map(lambda x: 1 / x.shape[0] ** 0.5 + 0.9 ** x.shape[0], reduce="sum"))
    assert "callback" not in safe.lower(batch(2, 5)).as_text()
    unseen = jax.tree.map(jnp.asarray, batch(3, 5))  # Its sizes are on the devices alone.
    risky = jax.jit(rs.map(lambda x: 1 / (x.shape[0] - 3), reduce="sum"))
    assert risky(batch(2, 5)) == -0.5
    with pytest.raises(Exception, match=r"divide\(1, add\(n, -3\)\) is in range"):
        jax.block_until_ready(risky(unseen))
    with pytest.raises(ZeroDivisionError):
        risky(batch(3, 5))


def test_gradients_and_packed_rows():
    (w,), items = randoms((4, 4)), randoms((3, 4), (25, 4), (7, 4))
    fn = lambda w, x: (jnp.tanh(x @ w / x.shape[0] ** 0.5).sum(1) * (jnp.arange(x.shape[0]) < 0.6 * x.shape[0])).sum()
    want = jax.grad(lambda w: sum(fn(w, x) for x in items))(w)
    mapped = rs.map(fn, in_axes=(None, 0), reduce="sum", buckets=1, fallback="error")
    assert_same(jax.grad(mapped)(w, items), want)
    with packing():
        assert_same(jax.grad(mapped)(w, items), want)
        assert_same(rs.map(fn, in_axes=(None, 0), buckets=1)(w, items), loop(lambda x: fn(w, x), items))
