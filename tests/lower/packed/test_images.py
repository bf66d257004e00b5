"""Convolutional networks on packed pixels: one compile, no padding, and the loop's answers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from bench.workloads.models import CNN
from bench.workloads.vision_models import ResNet, UNet
from raggedshard._core.backend import CPU
from raggedshard._lower import memory
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, randoms, staged_traces
from tests.lower.packed.image_programs import check
from tests.optional import require

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
SIDES = [(9, 14), (17, 10), (9, 14), (17, 10), (9, 14)]


def photos(sides=SIDES, seed=0):
    return randoms(*((3, *one) for one in sides), seed=seed)


def loss(model, x):
    return jnp.sin(model(x)).sum()


def with_result(model, x):
    return jnp.sin(y := model(x)).sum(), y


def summed(trees):
    return jax.tree.map(lambda *xs: sum(xs), *trees)


def mobile():
    """Channels last, with a depthwise, a transposed and a dense layer, average pooling and dropout."""
    nn = require("flax.linen")

    class Mobile(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(16, (3, 3), strides=2)(x.transpose(1, 2, 0))
            x = nn.Conv(16, (3, 3), feature_group_count=16)(nn.gelu(x))
            x = nn.Dropout(0.3, deterministic=False)(nn.Dense(8)(x), rng=KEY)
            return nn.ConvTranspose(2, (3, 3), strides=(2, 2))(nn.avg_pool(x, (2, 2), padding="SAME"))

    return eqx.Partial(Mobile().apply, jax.jit(Mobile().init)(KEY, photos()[0]))


def normed():
    conv, norm = eqx.nn.Conv2d(3, 16, 3, 2, 1, key=KEY), eqx.nn.GroupNorm(4, 16)
    return eqx.nn.Sequential([conv, norm, eqx.nn.MaxPool2d(3, 2, 1), eqx.nn.Conv2d(16, 2, 3, padding=1, key=KEY)])


def audio():
    first, second = eqx.nn.Conv1d(3, 24, 5, 2, key=KEY), eqx.nn.Conv1d(24, 4, 3, padding=2, dilation=2, key=KEY)
    return eqx.nn.Sequential([first, eqx.nn.MaxPool1d(2, 2), second])


MODELS = {
    "group norm": (normed, photos(), 4),
    "residual": (lambda: ResNet(KEY, (16,)), photos(), 64),
    "u-net": (lambda: UNet(KEY, (4, 8)), photos(), 4),
    "flax": (mobile, photos(), 64),
    "audio": (audio, randoms((3, 70), (3, 23), (3, 70)), 4),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cpu_profile
def test_a_network_and_its_gradient_need_no_item_stage(name):
    make, items, rows = MODELS[name]
    model = make()
    step = rs.value_and_grad(with_result, has_aux=True, reduce="sum", mesh=mesh_of(2), fallback="error")
    with packing(block_rows=rows), staged_traces() as staged:
        (_, results), grads = step(model, items)
    assert staged[-1].windows and not staged[-1].item_stages
    expected = loop(lambda x: eqx.filter_grad(with_result, has_aux=True)(model, x), items)
    assert_same((grads, results), (summed([own for own, _ in expected]), [y for _, y in expected]), 1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.cpu_profile
def test_random_networks_match_the_loop(seed):
    check(seed)


@pytest.mark.cpu_profile
def test_a_stream_with_far_larger_photos_compiles_once_and_pads_nothing():
    model, rng = CNN(KEY), np.random.default_rng(0)
    mapped = rs.map(model, mesh=mesh_of(3))
    with compiles() as seen:
        for most in (40, 40, 90, 400):
            got = mapped(items := photos([(most, 30), *rng.integers(8, 40, (14, 2)).tolist(), (3, most)]))
    assert len(seen) == 1 and mapped.plan(items).padded_shapes == [x.shape for x in items]
    assert_same(got[::5], loop(model, items[::5]), 1e-4)


@pytest.mark.parametrize("rows", [4, 64])
def test_a_photo_of_nan_changes_no_other(rows):
    model, items = UNet(KEY, (16,)), photos()
    with packing(block_rows=rows):
        mapped = rs.map(jax.value_and_grad(lambda x: loss(model, x)), mesh=mesh_of(1))
        clean, got = mapped(items), mapped([np.full_like(x, np.nan) if i == 1 else x for i, x in enumerate(items)])
    assert np.isnan(got[1][0])
    assert_same(got[:1] + got[2:], clean[:1] + clean[2:], 0)


@pytest.mark.cpu_profile
def test_a_batch_under_the_callers_jit_and_grad():
    model, items = ResNet(KEY, (4,)), photos()
    batch, total = rs.pack(items, mesh=mesh_of(3)), rs.map(loss, in_axes=(None, 0), reduce="sum")
    with staged_traces() as staged:
        got = eqx.filter_jit(eqx.filter_grad(total))(model, batch)
    assert all(one.windows and not one.item_stages for one in staged) and len(staged) == 2
    assert_same(got, summed(loop(lambda x: eqx.filter_grad(loss)(model, x), items)), 1e-4)


def test_ties_and_nan_send_a_poolings_gradient_where_the_loop_does():
    def pooled(x):
        y = lax.conv(x[None], np.ones((1, 3, 1, 1), np.float32), (1, 1), "VALID")
        return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME").sum()

    items = [np.round(x) for x in photos()]
    items[0][0, 2::3, 1::4], items[1][0, :4] = np.nan, -np.inf
    with packing():
        assert_same(rs.map(jax.grad(pooled), mesh=mesh_of(2))(items), loop(jax.grad(pooled), items), 0)


@pytest.mark.cpu_profile
def test_pixels_become_tokens_and_only_attention_is_padded():
    conv = eqx.nn.Conv2d(3, 64, 3, 2, key=KEY)

    def fn(x):
        tokens = conv(x).reshape(64, -1).T
        return jax.nn.softmax(tokens[:, :2] @ tokens[:, :2].T).max(1) @ tokens

    with packing(), staged_traces() as staged:
        assert_same(rs.map(fn, buckets=1, mesh=mesh_of(2))(photos()), loop(fn, photos()), 1e-4)
    padded = [node.eqn.primitive.name for stage in staged[-1].stages if stage.domain is None for node in stage.nodes]
    assert "exp" in padded and "reshape" not in padded


@pytest.mark.cpu_only
def test_unwritten_buffers_on_a_data_by_model_mesh():
    conv, items = eqx.nn.Conv2d(3, 16, 3, key=KEY), photos([(80, 90), (70, 75)])
    fn, mesh = lambda x: conv(x).mean(axis=(1, 2)), jax.make_mesh((2, 2), ("data", "model"))
    assert_same(rs.map(fn, mesh=mesh)(items), loop(fn, items))


@pytest.mark.cpu_profile
def test_narrow_dtypes_keep_their_values():
    conv = jax.tree.map(lambda w: w.astype(jnp.bfloat16), eqx.nn.Conv2d(3, 4, 3, key=KEY))

    def fn(x):
        brightest = lax.reduce_window(x, np.uint8(0), lax.max, (1, 2, 2), (1, 2, 2), "VALID")
        return brightest, conv(brightest.astype(jnp.bfloat16) / 256)

    items = [(np.abs(x) * 80).clip(0, 255).astype(np.uint8) for x in photos()]
    with staged_traces() as staged:
        assert_same(rs.map(fn, mesh=mesh_of(2))(items), loop(fn, items), 2**-7)
    assert staged[-1].windows


def test_a_network_whose_images_must_mostly_be_padded_is_not_packed():
    conv = eqx.nn.Conv2d(3, 4, 3, key=KEY)
    assert "packed" not in str(rs.map(lambda x: jnp.sort(conv(jnp.sort(x)), axis=1)).plan(photos()))


@pytest.mark.cpu_profile
def test_large_buffers_are_neither_zeroed_nor_copied():
    types = [((2**12, 32), np.dtype(name)) for name in ("float32", "float32", "int32")]

    def fill(rows):
        return lax.fori_loop(
            0, rows, lambda i, xs: [x.at[i].set(i + k) for k, x in enumerate(xs)], memory.unwritten(types, CPU)
        )

    program = jax.jit(lambda rows: [x[rows - 1, 0] for x in fill(rows)]).lower(3).compile()
    assert list(map(float, program(3))) == [2, 3, 4]
    large = [line for line in program.as_text().splitlines() if "[4096,32]{1,0} " in line]
    assert large and not any(" copy(" in line or " broadcast(" in line for line in large)


def test_large_photos_in_any_memory_order_reach_their_slabs():
    conv, (x, y) = eqx.nn.Conv2d(3, 2, 1, key=KEY), randoms((900, 1000, 3), (3, 1100, 700))
    fn = lambda x: conv(x).max(axis=(1, 2))
    items = [x.transpose(2, 0, 1), y, y[:, ::-1].astype(np.float64)]
    assert_same(rs.map(fn, mesh=mesh_of(2))(items), loop(fn, items))
