"""Programs lowered for `cuda` and `tpu`, and the operands that their fast kernels need."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, profile, randoms, run_padded
from tests.zoo import ZOO

pytestmark = pytest.mark.slow

PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}


def lowered(name, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(PLATFORMS[name],)).as_text()


@pytest.mark.parametrize("name", ZOO)
def test_a_model_and_its_gradient_lower_with_nothing_of_the_cpus(name):
    model, items = ZOO[name]()
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(weights, item):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(eqx.combine(weights, rest)(item)))

    def both(weights, items):
        options = {"mesh": mesh_of(2), "buckets": 1, "fallback": "error"}
        forward = rs.map(loss, in_axes=(None, 0), out="stack", **options)
        return forward(weights, items), rs.value_and_grad(loss, **options)(weights, items)

    for device in PLATFORMS:
        with profile(device):
            text = lowered(device, both, weights, items)
        assert not re.search("lapack|cpu|callback", text)


@pytest.mark.parametrize("name", PLATFORMS)
@pytest.mark.parametrize(("dtype", "spelled"), [(np.float32, "f32"), (jnp.bfloat16, "bf16")])
def test_top_k_and_sort_keep_their_operands(name, dtype, spelled):
    with profile(name):
        batch = rs.pack(randoms((2000,), (3000,), dtype=dtype), mesh=mesh_of(1), buckets=1)
        best, ordered, order = (
            lowered(name, rs.map(fn), batch) for fn in (lambda x: lax.top_k(x, 4), jnp.sort, jnp.argsort)
        )
    assert set(re.findall(r"chlo\.top_k.*?: tensor<[\dx]+x(\w+)>", best)) == {spelled} and "stablehlo.sort" not in best
    for text, expected in ((ordered, [spelled] * 2), (order, [spelled] * 2 + ["i32"] * 2)):
        (comparator,) = re.findall(r"stablehlo\.sort.*\n(.*)", text)
        assert re.findall(r"tensor<(\w+)>", comparator) == expected


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_tie_never_picks_padding(dtype):
    rng = np.random.default_rng(0)
    values = np.array([-np.inf, -np.inf, -np.nan, -np.nan, np.nan, np.inf, -0.0, 0.0, jnp.finfo(dtype).min, 1], dtype)
    items = [rng.choice(values[:kinds], n) for kinds in (1, 3, 4, 10) for n in (5, 9) for _ in range(4)]

    def fn(x):
        return lax.top_k(x, 5), lax.top_k(x, len(x) - 1)[1], jnp.argsort(x, descending=True), jnp.argsort(x)

    with profile("gpu"):
        assert_same(run_padded(fn, items), loop(fn, items))
        unstable = run_padded(lambda x: jnp.argsort(x, stable=False), items)
    assert all(sorted(order) == list(range(len(x))) for order, x in zip(unstable, items))


def test_every_dtype_sorts_ahead_of_its_padding():
    def fn(x):
        dtypes = [bool, np.uint8, np.int32, np.float16, np.complex64, jnp.float8_e4m3fn, jnp.float8_e4m3fnuz]
        return [jnp.argsort(x.astype(dtype)) for dtype in dtypes], jnp.lexsort([x, x > 1, lax.complex(x, x[::-1])])

    items = [np.resize(np.array([np.nan, 255, np.inf, -1, 0, np.nan, 3e9], np.float32), n) for n in (7, 10)]
    assert_same(run_padded(fn, items), loop(fn, items))
