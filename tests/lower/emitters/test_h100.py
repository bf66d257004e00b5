"""Programs compiled for H100s that are not there: `pytest -m h100`, with `jax[cuda13]` installed."""

import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.accelerators import estimates, h100, transformer
from bench.accelerators.roofline import Program
from bench.studies import accelerator
from raggedshard._core import mesh
from tests.lower.emitters.attentions import FUSED, WIDTH

pytestmark = pytest.mark.h100
WEIGHTS = transformer.weight_types("bfloat16", small=True)
(ITEMS,) = transformer.WORKLOADS["training"].batches(1)
LENGTHS = np.array([len(item) - 1 for item in ITEMS])


def kernels(compiled):
    return sorted(re.findall(r'custom_call_target="__cudnn\$(\w+)"', compiled.as_text()))


def counts(fn, *shapes, dtype=jnp.bfloat16, trips=()):
    sharding = jax.sharding.SingleDeviceSharding(h100.mesh().devices.flat[0])
    types = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    return Program(h100.compiled(jax.jit(fn).lower(*types))).counts(LENGTHS, trips)


@pytest.mark.parametrize("devices", [1, 8])
def test_a_training_step_never_waits_and_runs_attention_once_each_way(devices):
    compiled = h100.compiled(estimates.mapping(True, h100.mesh(devices)).lower(WEIGHTS, ITEMS))
    assert Program(compiled).counts(LENGTHS).waits == 0
    assert kernels(compiled) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]


@pytest.mark.parametrize("name", ["jax.nn window", "jax.nn grouped", "equinox cross", "linen causal"])
def test_the_compiler_takes_each_variant(name):
    loss = lambda w, item: FUSED[name][0](item[0] @ w, item[1] @ w).astype(np.float32).sum()
    items = [tuple(np.zeros((n, WIDTH), jnp.bfloat16) for n in pair) for pair in [(5, 3), (12, 7), (9, 11)]]
    lowered = rs.value_and_grad(loss, mesh=h100.mesh()).lower(jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16), items)
    assert kernels(h100.compiled(lowered)) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]


@pytest.mark.parametrize("pack", [list, lambda items: rs.pack(items, mesh=h100.mesh(2))])
def test_a_step_under_rs_jit_is_fused_too(pack):
    mean = rs.map(transformer.loss, in_axes=(None, 0), reduce="mean", mesh=h100.mesh(2))
    compiled = h100.compiled(rs.jit(jax.grad(mean)).lower(WEIGHTS, pack(ITEMS[:8])))
    assert Program(compiled).counts(LENGTHS).waits == 0
    assert kernels(compiled) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]


def test_attention_in_tiles_gives_up_its_weights_before_the_line_is_split():
    def temporary_gigabytes(pack_bytes):
        profile = mesh.of_accelerator(h100.mesh().devices.flat[0])._replace(pack_bytes=pack_bytes)
        with mock.patch.object(mesh, "of_accelerator", lambda _: profile):
            lowered = estimates.mapping(True, h100.mesh()).lower(weights._replace(layers=weights.layers * 12), items)
        return Program(h100.compiled(lowered)).counts(LENGTHS).temporary_gigabytes  # It refuses a loop over packs.

    weights = transformer.weight_types("float32", small=True)
    items = [np.zeros(8000 - n, np.int32) for n in range(2)]
    weights = weights._replace(positions=jax.ShapeDtypeStruct((2**15, 64), np.float32))
    assert temporary_gigabytes(6 * 10**9) < 6 < temporary_gigabytes(50 * 10**9)


def test_such_devices_run_nothing():
    with pytest.raises(rs.RaggedError, match=r"run nothing\. Call \.lower"):
        rs.map(jnp.sum, mesh=h100.mesh())(ITEMS)


def test_the_roofline_counts_products_convolutions_fusions_and_trips():
    product = counts(jnp.dot, (4096, 1024), (1024, 512))
    assert product.teraflops == pytest.approx(2 * 4096 * 1024 * 512 / 1e12)
    assert product.gigabytes == pytest.approx(2 * (4096 * 1024 + 1024 * 512 + 4096 * 512) / 1e9)
    convolve = lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME")
    assert counts(convolve, (8, 64, 56, 56), (32, 64, 3, 3)).teraflops == pytest.approx(
        2 * 8 * 56**2 * 32 * 64 * 9 / 1e12, rel=0.01
    )
    assert counts(lambda x: jnp.sin(x) * x + x, (10**6,), dtype=np.float32)[:3] == pytest.approx((1, 3e-6, 8e-3))
    steps = lambda count: lambda x: jax.lax.fori_loop(0, count(x), lambda _, x: x @ x, x)
    fixed = counts(steps(lambda _: 7), (512, 512))
    by_data = counts(steps(lambda x: x[0, 0].astype(np.int32)), (512, 512), trips=[7])
    assert (fixed.waits, by_data.waits) == (0, 8)
    assert [fixed.teraflops, by_data.teraflops] == pytest.approx([7 * 2 * 512**3 / 1e12] * 2, rel=0.01)


def test_the_benchmark_sets_ours_beside_the_peers(tmp_path, capsys):
    flags = ["--workload", "small-call", "resnet", "--dtype", "bfloat16", "--json", str(tmp_path / "out.json")]
    accelerator.run(accelerator.parse(["--compile-only", "--quick", *flags]))
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["contender"] for row in rows] == ["raggedshard", "offsets", "tiles", "batch-max", "raggedshard"]
    assert [row["waits"] > 0 for row in rows] == [False, False, False, False, True]
    assert "estimated by roofline" in capsys.readouterr().out
