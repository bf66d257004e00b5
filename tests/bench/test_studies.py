"""The studies beside the main benchmark, and their peers. Nothing here asserts a time."""

import contextlib
import functools
import inspect
import json
import platform

import jax
import numpy as np
import pytest

from bench.accelerators import estimates, h100, timings, transformer
from bench.accelerators.by_hand import InTiles
from bench.accelerators.roofline import Program
from bench.harness import resident_memory
from bench.harness.errors import BenchError
from bench.large_models.contenders import Fsdp
from bench.large_models.decoder import Decoder
from bench.peers import inference
from bench.studies import accelerator, memory, scale, sharded
from bench.workloads.catalogue import WORKLOADS
from tests.helpers import assert_same, mesh_of


def test_the_accelerator_study_checks_answers_and_keeps_to_its_time(tmp_path, monkeypatch):
    def rows(*flags, error=None):
        given = ["--quick", "--workload", "graphs", "--dtype", "bfloat16", "--json", str(tmp_path / "out.json"), *flags]
        with pytest.raises(BenchError, match=error) if error else contextlib.nullcontext():
            accelerator.run(accelerator.parse(given))
        return json.loads((tmp_path / "out.json").read_text())["rows"]

    assert [row["note"] for row in rows("--minutes", "1e-9")] == ["out of time"] * 3
    monkeypatch.setitem(
        inference.CONTENDERS, "joined", lambda *_: lambda items: [np.zeros(10, np.float32)] * len(items)
    )
    ours, wrong, right = rows(error="some answers differ")
    assert ours["time_over_ours"] == 1 and right["warm_s"] > 0 and wrong["wrong"] and "warm_s" not in wrong
    with pytest.raises(BenchError, match="no accelerator"):
        accelerator.run(accelerator.parse([]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["small-call", "training"])
def test_the_accelerator_study_times_the_transformer_and_names_the_peers_that_need_a_gpu(name):
    rows = timings.measure(timings.contest(name, "float32", 2, 1, quick=True), "float32", lambda: True)
    assert [(row["contender"], "warm_s" in row) for row in rows] == [
        ("raggedshard", True),
        ("tiles", True),
        ("torch-varlen", False),
    ]
    assert "PyTorch" in rows[-1]["note"]


@pytest.mark.torch
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # `torch.compile` itself imports it.
def test_the_varlen_peer_computes_the_same_transformer(training):
    import torch

    from bench.accelerators.torch_varlen import Varlen, varlen_attn

    def item_by_item(*args, **kwargs):
        """`varlen_attn` has no kernel for a CPU."""
        given = inspect.signature(varlen_attn).bind(*args, **kwargs).arguments
        parts = (
            given[name].transpose(0, 1).split(given["cu_seq_q"].diff().tolist(), 1)
            for name in ("query", "key", "value")
        )
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, is_causal=given["window_size"] == (-1, 0)
        )
        return torch.cat(list(map(attend, *parts)), 1).transpose(0, 1)

    weights = transformer.draw_weights(transformer.weight_types("float32", small=True))
    items = [np.arange(n, dtype=np.int32) for n in (5, 9, 3)]
    with torch.compiler.set_stance("force_eager"):
        got = Varlen(weights, 9, training, "cpu", item_by_item)(items)
    want = estimates.mapping(training, mesh_of(1))(weights, items)
    assert_same(jax.tree.map(np.asarray, got), want, 1e-4)


def test_the_memory_study_covers_inference():
    assert memory.temporary_bytes(WORKLOADS["sentences"].miniature(), copies=2, count=1) > 0


def test_fsdp_by_hand_has_the_gradient_of_the_loop():
    decoder = Decoder(depth=2, width=8, heads=2, hidden=8, vocabulary=16)
    weights = decoder.draw_weights()
    texts = [np.arange(n, dtype=np.int32) for n in (3, 9, 3, 3)]
    peer = Fsdp(decoder, mesh_of(2), InTiles, [texts])

    def mean(weights):
        short, long = (decoder.loss(weights, text)[0] for text in texts[:2])
        return (3 * short + long) / 14

    got = jax.jit(peer.gradient)(peer.place(weights), peer.pack(texts))
    assert_same(got, jax.jit(jax.value_and_grad(mean))(weights))


@pytest.mark.h100
def test_the_bytes_of_collectives_are_counted_on_every_trip():
    def each(x, weight):
        return jax.lax.psum_scatter(x @ jax.lax.all_gather(weight, "data", tiled=True), "data", tiled=True).repeat(
            8, 0
        ), None

    specs = jax.P("data"), jax.P(None, "data")
    mapped = jax.shard_map(
        lambda x, stack: jax.lax.scan(each, x, stack)[0], mesh=h100.mesh(8), in_specs=specs, out_specs=specs[0]
    )
    shardings = [jax.NamedSharding(h100.mesh(8), spec) for spec in specs]
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(128, 64), (5, 64, 64)]]
    sent = Program(h100.compiled(jax.jit(mapped, in_shardings=shardings).lower(*types))).bytes_sent(8)
    assert sent == {"all-gather": 5 * 7 * 8 * 64 * 4, "reduce-scatter": 5 * 7 * 2 * 64 * 4}


@pytest.mark.h100
def test_the_sharded_study_compiles_both_steps_for_h100s():
    _, peer, ours, _ = sharded.on_h100s(quick=True)
    assert "reduce-scatter" in peer and "all-gather" in ours


def test_scale_judges_a_line_by_its_limit():
    lines = scale._growth({10: 1.0, 100: 12.0, 1000: 150.0}, "items")
    assert [(line.value, line.verdict) for line in lines] == [(12, "met"), (12.5, "missed")]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads Linux's account of memory")
def test_the_peak_includes_memory_that_was_freed_again():
    before = resident_memory.now()
    total, peak = resident_memory.peak_of(lambda: np.ones(2**24).sum())
    assert total == 2**24
    assert peak - before > 2**26 > resident_memory.now() - before
