"""The benchmark runs, its peers are right, and it refuses wrong answers. Nothing here asserts a time."""

import contextlib
import functools
import inspect
import json
import platform

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from bench.accelerators import estimates, h100, timings, transformer
from bench.accelerators.by_hand import InTiles
from bench.accelerators.roofline import Program
from bench.harness import cli, measure, regimes, resident_memory, results, start_up, targets
from bench.harness.answers import Answer
from bench.harness.errors import BenchError, Exhausted, NotApplicable
from bench.harness.referee import Referee
from bench.harness.worker import Turn
from bench.large_models.contenders import Fsdp
from bench.large_models.decoder import Decoder
from bench.peers import concatenated, contenders, inference, packed_sequences, padding, sorted_batches
from bench.peers.contenders import LOOP, Contender
from bench.studies import accelerator, memory, scale, sharded
from bench.workloads import size_file, sizes
from bench.workloads.catalogue import TEXT, TINY, WORKLOADS, Workload
from tests.helpers import assert_same, mesh_of

OURS = Contender("raggedshard", 2)


def bench(*arguments):
    cli.run(cli.parse([str(argument) for argument in arguments]))


@pytest.mark.slow
def test_one_command_measures_both_regimes_on_two_device_counts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda name: name != "torch")
    source, output, chart, cache = (tmp_path / name for name in ("sizes.csv", "out.json", "chart.png", "cache"))
    source.write_text("rows\n2\n")
    files = ["--sizes", source, "--json", output, "--chart", chart, "--cache", cache]
    bench("--quick", "--devices", 2, 3, "--peers", "loop", "round-robin", "torch-loop", *files)
    document = json.loads(output.read_text())
    compiles = {(row["regime"], row["devices"], row["contender"]): row["compiles"] for row in document["rows"]}
    for devices in (2, 3):
        assert compiles["stream", devices, "raggedshard"] > 0
        assert [compiles["stream", devices, name] for name in ("loop", "round-robin")] == [1, devices]
        assert compiles["warm", devices, "round-robin"] == 0
    assert len(compiles) == 12 and len(document["targets"]) == 10
    for row in document["rows"]:
        assert row["start_up"] == row["start_up_seconds"] / row["plain_jit_seconds"]
    assert [row["regime"] for row in document["headline_targets"]] == ["warm", "start-up"]
    assert not list(cache.iterdir())  # Every program was the stream's.
    assert document["versions"]["jax"] == jax.__version__
    assert chart.read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("round-robin", "faster jitted loop", "PyTorch is not installed"))


def agrees_with_the_loop(workload, *peers, drawn=None):
    workload, drawn = workload.miniature(), np.array(drawn or np.array(workload.domain.quick_sizes)[[0, 1, 0]])
    model, items = workload.model(0, drawn), workload.items(0, 0, drawn)
    expected = contenders.make(LOOP, workload, model)(items)
    for peer in peers:
        answer = contenders.make(Contender(peer, 2), workload, model)(items)
        assert measure.check(peer, answer, expected, contenders.tolerance(workload)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["resnet", "u-net", "text", "graphs", "matrices", "sentences", "train-sentences"])
def test_padding_and_filler_change_no_answer(workload):
    agrees_with_the_loop(WORKLOADS[workload], "powers-of-two")


def test_training_peers_add_up_over_devices_and_ignore_filler():
    agrees_with_the_loop(Workload(TINY, 3, training=True), "round-robin", "batch-max")


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_pytorch_computes_the_same(workload):
    if workload in ("images", "resnet", "u-net", "graphs", "train-images", "train-sentences"):
        with pytest.raises(NotApplicable, match="nested tensors have no"):
            agrees_with_the_loop(WORKLOADS[workload], "torch-loop", "torch-nested")
    else:
        agrees_with_the_loop(WORKLOADS[workload], "torch-loop", "torch-nested")


# Two lengths keep the loop's compiles few. There are enough items for several launches, the last of them part filler.
LENGTHS = [(3,), (70,), (3,)] * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "peers"),
    [
        ("text", ["sorted"]),
        ("train-text", ["sorted"]),
        ("sentences", ["sorted", "packed"]),
        ("train-sentences", ["sorted", "packed"]),
    ],
)
def test_sorted_and_packed_sequences_change_no_answer(workload, peers):
    agrees_with_the_loop(WORKLOADS[workload], *peers, drawn=LENGTHS)


def test_a_pack_grows_to_hold_a_long_item():
    agrees_with_the_loop(WORKLOADS["paragraphs"], "packed", drawn=[(1,), (481,), (1,)])


@pytest.mark.parametrize("copies", [0, 7])  # With one item, a device has none.
@pytest.mark.parametrize(("workload", "peer"), [("graphs", "joined"), ("tiny", "segment-sums")])
def test_concatenated_items_change_no_answer(workload, peer, copies, monkeypatch):
    monkeypatch.setattr(concatenated, "_NODES_AND_EDGES", 50)
    monkeypatch.setattr(concatenated, "_ROWS", 8)
    quick = WORKLOADS[workload].domain.quick_sizes
    agrees_with_the_loop(WORKLOADS[workload], peer, drawn=[quick[1], *quick * copies])


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("workload", ["text", "train-text", "sentences", "train-sentences"])
def test_sorted_batches_in_pytorch_compute_the_same(workload):
    agrees_with_the_loop(WORKLOADS[workload], "torch-sorted", drawn=LENGTHS * 2)


@pytest.mark.parametrize("peer", ["sorted", "packed", "joined", "segment-sums"])
def test_a_peer_says_when_it_does_not_apply(peer):
    with pytest.raises(NotApplicable):
        contenders.make(Contender(peer, 2), WORKLOADS["images"], WORKLOADS["images"].model(0, np.ones((1, 2))))


def test_packs_are_nearly_full_and_sorted_batches_have_few_shapes():
    mesh, workload = Mesh(np.array(jax.devices()[:2]), ("data",)), WORKLOADS["sentences"]
    (drawn,) = workload.draw_sizes(0, 1, 256, None)
    items = workload.items(0, 0, drawn)
    packs = list(packed_sequences.launches(items, 128, 1, mesh, shifted=False))
    assert {launch.data.tokens.shape for launch in packs} == {(2, 128)}
    assert len(packs) <= drawn.sum() / 256 + 1
    shapes = [launch.data.shape for launch in sorted_batches.launches(items, 256, mesh)]
    assert len(set(shapes)) < len(np.unique(drawn)) / 3 and np.prod(shapes, axis=1).sum() < 1.35 * drawn.sum()


def test_the_encoder_has_as_many_weights_as_minilm():
    model = jax.eval_shape(lambda: jax.tree.leaves(WORKLOADS["sentences"].domain.make_model(jax.random.key(0), 128)))
    assert sum(leaf.size for leaf in model if leaf.ndim) == 22_565_376  # Without BERT's pooler, which it does not use.


def test_launches_hold_each_item_once_with_little_filler():
    items = [np.arange(n, dtype=np.int32) + i for i, n in enumerate([5] * 24 + [8, 9])]
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    launches = list(padding.launches(items, padding.powers_of_two, TEXT, mesh))
    assert [launch.data.shape for launch in launches] == [(2, 16), (16, 8), (8, 8), (2, 8)]
    assert sorted(index for launch in launches for index in launch.indices) == list(range(26))
    for launch in launches:
        for index, row, (length,) in zip(launch.indices, np.asarray(launch.data), np.asarray(launch.shapes)):
            assert row.tolist() == [*items[index], *[0] * (len(row) - length)]


class Scripted:
    """Stands in for a worker. Its turns claim these seconds, or raise; the last goes on for ever."""

    def __init__(self, contender, *script, wrong_on=None, compiling=()):
        self.contender, self.script, self.wrong_on, self.compiling = contender, script, wrong_on, compiling
        self.numbers = []

    def run(self, number, only=None):
        step = self.script[min(len(self.numbers), len(self.script) - 1)]
        if isinstance(step, Exception):
            raise step
        self.numbers.append(number)
        values = [np.array([number + item + (number == self.wrong_on)], float) for item in only or range(3)]
        return Turn(step, int(len(self.numbers) in self.compiling), Answer.of(values))


def by_contender(regime, records):
    return {row["contender"]: row for row in results.rows("text", regime, records, {})}


def test_a_stream_stops_a_peer_only_past_its_limits():
    workers = [
        Scripted(OURS, 1),
        Scripted(LOOP, 7),
        Scripted(Contender("powers-of-two", 2), 20, 0.5),  # Far behind at first, but within bounds in the end.
        Scripted(Contender("round-robin", 2), 1, Exhausted("out of memory maps")),
        Scripted(Contender("torch-nested"), NotApplicable("no convolution")),
    ]
    rows = by_contender("stream", regimes.stream(workers, Referee(0), 10, multiple=3, limit=100))
    assert [(row["batches"], row["time_over_ours"], row["bound"], row["note"]) for row in rows.values()] == [
        (10, 1, False, ""),
        (5, 3.5, True, "past 3 times our total"),
        (10, 2.45, False, ""),
        (1, 0.1, True, "out of memory maps"),
        (0, None, False, "no convolution"),
    ]
    records = regimes.stream([Scripted(OURS, 1), Scripted(LOOP, 1)], Referee(0), 10, multiple=3, limit=2.5)
    assert (records[OURS].passes, records[LOOP].passes, records[LOOP].note) == ([[1] * 10], [[1] * 3], "past 2.5 s")


def test_a_slow_warm_peer_is_compared_on_the_same_batches():
    ours = Scripted(OURS, 99, 99, 99, 99, *[1, 9] * 4, compiling=[1, 3])
    rows = by_contender("warm", regimes.warm([ours, Scripted(LOOP, 50, 8)], Referee(0), 2, 4, limit=30, parallel=2))
    assert rows["raggedshard"]["seconds"] == [[1, 9]] * 4  # Not the pass that compiled.
    assert (rows["loop"]["seconds"], rows["loop"]["time_over_ours"]) == ([[8], [8]], 8)
    with pytest.raises(BenchError, match="still compiles"):
        regimes.warm([Scripted(OURS, 1, compiling=range(99))], Referee(0), 1, 1, limit=30, parallel=1)


def test_start_up_is_the_first_call_less_a_warm_one():
    absent = Scripted(Contender("joined", 2), NotApplicable("no graphs"))
    workers = [Scripted(OURS, 9, 5, 1, compiling=[1, 2]), Scripted(LOOP, 2, 3), absent]
    extra = start_up.extra_seconds(workers, Referee(0), None)
    assert extra == {OURS: 8, LOOP: 0} and workers[0].numbers == [0, 0, 0]
    rows = [{"contender": name, "devices": 2} for name in ("raggedshard", "loop", "joined")]
    assert [row["start_up"] for row in results.with_start_up(rows, extra, 2)] == [4, 0, None]

    workers = [Scripted(OURS, 9, 7, 7, 2), absent]
    stream = regimes.stream(workers, Referee(0), 3, multiple=3, limit=100)
    assert start_up.extra_seconds(workers, Referee(0), stream) == {OURS: 7}


@pytest.mark.parametrize(
    ("ratios", "found", "expected"),
    [
        ({"sorted": 1.1, "torch-sorted": 2, "packed": 0.9}, 5, ["met", "met", "met"]),
        ({"sorted": 2, "torch-sorted": 1.09, "packed": 0.89}, 5.1, ["missed", "missed", "missed"]),
        ({"sorted": 2}, None, ["open", "not run", "not run"]),
    ],
)
def test_headline_targets_cover_warm_time_and_start_up(ratios, found, expected):
    shared = {"workload": "sentences", "regime": "warm", "devices": 2, "applicable": True, "bound": False}
    rows = [shared | {"contender": name, "time_over_ours": ratio} for name, ratio in ratios.items()]
    rows.append(shared | {"contender": "raggedshard", "time_over_ours": 1, "start_up": found})
    assert [row["verdict"] for row in targets.judge_headlines(rows)] == expected


def test_a_wrong_answer_fails_a_stream_that_the_loop_does_not_finish():
    with pytest.raises(BenchError, match="batch 3"):
        regimes.stream([Scripted(OURS, 1), Scripted(Contender("batch-max", 2), 1, wrong_on=3)], Referee(0), 5, 3, 99)
    for reduced in (False, True):
        referee, ours = Referee(0), Scripted(OURS, 1, wrong_on=4)
        regimes.stream([ours, Scripted(LOOP, 100)], referee, 5, 3, 99)
        with pytest.raises(BenchError, match=r"raggedshard on 2, batch 4: answer\[0\] differs from the loop"):
            referee.sample(Scripted(LOOP, 1), ours, [np.array([[1], [2], [3]])] * 5, reduced=reduced)


@pytest.mark.parametrize(
    ("loop", "round_robin", "expected"),
    [
        ((1.3, False), (1.1, False), ("round-robin", "met")),
        ((1.3, False), (1.09, False), ("round-robin", "missed")),
        ((1.0, False), (0.5, True), ("loop", "missed")),
        ((1.3, False), (0.5, True), ("round-robin", "open")),
        ((1.3, False), (None, False), ("loop", "open")),
        ((None, False), (None, False), (None, "not run")),
    ],
)
def test_a_target_is_met_only_against_every_peer_in_it(loop, round_robin, expected):
    shared = {"workload": "text", "regime": "warm", "devices": 2, "applicable": True}
    rows = [
        shared | {"contender": name, "time_over_ours": ratio, "bound": bound}
        for name, (ratio, bound) in {"loop": loop, "round-robin": round_robin}.items()
    ]
    verdict = targets.judge(rows)[0]
    assert (verdict["target"], verdict["peer"], verdict["verdict"]) == (1.1, *expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1, 1, 1, 1], [2, 2, 2, 2], 1),
        ([5, 1, 1, 1], [3, 3, 3, 3], 2),
        ([1, 7, 1, 1], [3, 3, 3, 3], 3),
        ([11, 1, 1, 1], [2, 2, 2, 2], 10),
        ([11, 1, 1, 1], [4], 4),
        ([11, 2, 2, 2], [2, 2, 2, 2], None),
    ],
)
def test_when_a_compile_has_paid_off(ours, theirs, expected):
    assert results.paid_off(ours, theirs) == expected


@pytest.mark.parametrize(
    "wrong", [[np.array([1.0, 1.01])], [np.array([1.0, np.nan])], [np.ones(1)], [np.ones(2, "f4")], []]
)
def test_a_wrong_answer_is_never_timed(wrong):
    with pytest.raises(BenchError, match="cheat, batch 0"):
        measure.warm({"cheat": lambda _: wrong}, lambda _: [np.ones(2)], [[]], repeats=1, tolerance=1e-4)


def test_a_contender_that_keeps_compiling_is_never_timed():
    def restless(_):
        return np.asarray(jax.jit(lambda x: x + 1)(1.0))

    with pytest.raises(BenchError, match="still compiles"):
        measure.warm({"restless": restless}, restless, [[]], repeats=1, tolerance=1e-4)


def test_generated_sizes_resemble_the_real_ones():
    images = sizes.imagenet(np.random.default_rng(0), 100_000)
    assert (images == (375, 500)).all(axis=1).mean() == pytest.approx(0.315, abs=0.03)
    areas = images.prod(axis=1) / 16
    assert np.quantile(areas, [0.1, 0.5, 0.99]) == pytest.approx([10_406, 11_719, 85_866], rel=0.2)
    lengths = sizes.imdb(np.random.default_rng(0), 100_000)
    assert np.quantile(lengths, [0.1, 0.5, 0.99]) == pytest.approx([89, 173, 869], rel=0.05)
    paragraphs = sizes.wikitext(np.random.default_rng(0), 100_000)
    assert [*np.quantile(paragraphs, [0.5, 0.99]), paragraphs.mean()] == pytest.approx([103, 328, 110.6], rel=0.03)
    assert sizes.sentences(np.random.default_rng(0), 100_000).mean() == pytest.approx(16, abs=1)
    graphs = sizes.molecules(np.random.default_rng(0), 100_000)
    assert np.median(graphs, axis=0) == pytest.approx([27, 62], rel=0.1)


@pytest.mark.parametrize(
    "content",
    [
        b"height,width\n3,4\n5,6",
        b"\xef\xbb\xbfheight;width\r\n3;4\r\n;\r\n\r\n5;6\r\n",
        b'Caf\xe9 photos, 2024\n\n"Height", "Width",\n3.0, 4,\n"5","6",\n',
        "height\twidth\n3\t4\n5\t6\n".encode("utf-16"),
        b'Length, in pixels\nname,width,height\n"a, b.png",4,3\nc.png,6,5\n',
        b'caption;height;width\r\n"two\r\nlines; 7;8";3;4\r\nplain;5;6\r\n',
        b"Sizes, 2024\nheight;width;ratio\n3;4;0,75\n5;6;0,83\n",
        b"name,height,width\ntotal,3,4\nother,5,6\n",
    ],
)
def test_size_files_as_spreadsheets_save_them(content, tmp_path):
    (tmp_path / "sizes.csv").write_bytes(content)
    columns, rows = size_file.read(tmp_path / "sizes.csv")
    assert (columns, rows.tolist()) == (("height", "width"), [[3, 4], [5, 6]])


def test_a_size_may_be_in_scientific_notation(tmp_path):
    (tmp_path / "sizes.csv").write_text("length\n1.200E+03\n1.000e3\n7\n")
    assert size_file.read(tmp_path / "sizes.csv")[1].tolist() == [[1200], [1000], [7]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("nodes,edges\n3,4\n", "suits graphs, not text"),
        ("frames,bands\n3,4\n", "no header"),
        ("length\n", "no sizes"),
        ("length\n3\n\n0\n", "line 4"),
        ("length\n2.5\n", "line 2"),
        ("length\n1.000\n", "line 2"),
        ("length\n1,366\n", "line 2"),
        ("height,width\n3\n", "line 2"),
        ("length\n1.25E+01\n", "line 2"),
        ('note,length\n"a\nb",3\nc,x\n', "line 4"),
        ("name,length\na,3\nb,5\nTotal,8\n", "line 4: .* totals row"),
        ("length\n3\n5\nTotal\n8\n", "line 4: .* totals row"),
        ("length\n3\n5\n4\n9\n21\n", "line 6: .* totals row"),
        ("", "no header"),
        ("name,length\n" + "a review,3\n" * 3 + "a\0b,3\n", "as a table: .*NULL"),
        ("height,width\n3,4\n", "not text"),
    ],
)
def test_a_bad_size_file_gives_the_cause(content, message, tmp_path):
    if content is not None:
        (tmp_path / "sizes.csv").write_text(content)
    with pytest.raises(BenchError, match=message):
        bench("--workload", "text", "--sizes", tmp_path / "sizes.csv")


def test_impossible_flags_fail_before_any_work(tmp_path):
    with pytest.raises(BenchError, match="pass --devices"):
        contenders.make(Contender("raggedshard", 1000), WORKLOADS["tiny"], None)
    (tmp_path / "file").touch()
    for flag, name in [("--json", "missing/out.json"), ("--chart", "chart.txt"), ("--cache", "file")]:
        with pytest.raises(BenchError, match=f"cannot write .* {flag} needs"):
            bench(flag, tmp_path / name)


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
