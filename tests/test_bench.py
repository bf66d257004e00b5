"""The benchmark runs, its peers are right, and it refuses wrong answers. Nothing here asserts a time."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from bench import cli, measure, padding, size_file, sizes, training
from bench.errors import BenchError
from bench.workloads import IMAGES, TEXT, WORKLOADS


def bench(*arguments):
    cli.run(cli.parse([str(argument) for argument in arguments]))


@pytest.mark.parametrize(
    ("workload", "csv", "peers"),
    [
        ("images", "height,width\n36,52\n60,44\n", ["loop"]),
        ("text", "length\n5\n7\n", ["by-hand", "powers-of-two"]),
        ("train-text", "length\n5\n", []),
    ],
    ids=["images", "text", "train-text"],
)
def test_a_quick_run_prints_a_table_and_writes_json(workload, csv, peers, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests share them.
    source, output = tmp_path / "sizes.csv", tmp_path / "out.json"
    source.write_text(csv)
    bench("--quick", "--workload", workload, "--sizes", source, "--json", output, "--peers", *peers)
    document = json.loads(output.read_text())
    assert [row["contender"] for row in document["rows"]] == ["raggedshard", *peers]
    assert all(row["compiles"] > 0 and row["error"] < 1e-4 for row in document["rows"])
    assert document["hardware"]["devices"] == 2
    assert document["versions"]["jax"] == jax.__version__
    table = capsys.readouterr().out
    assert all(name in table for name in ["raggedshard", *peers])


def test_padded_training_ignores_padding_and_filler():
    model, (batch,) = WORKLOADS["train-images"].build(0, 1, 3, np.array([[36, 76], [60, 44]]))
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    got, expected = (training.CONTENDERS[name](model, IMAGES, mesh)(batch) for name in ("batch-max", "loop"))
    assert measure.check("batch-max", got, jax.device_get(expected), training.TOLERANCE) < 1e-4


def test_launches_hold_each_item_once_with_little_filler():
    items = [np.ones(n, np.int32) for n in [5] * 24 + [8, 9]]
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    launches = list(padding.launches(items, padding.powers_of_two, TEXT, mesh))
    assert [launch.data.shape for launch in launches] == [(16, 8), (8, 8), (2, 8), (2, 16)]
    assert [index for launch in launches for index in launch.indices] == list(range(26))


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


@pytest.mark.parametrize(
    "content",
    [
        b"height,width\n3,4\n5,6",
        b"\xef\xbb\xbfheight;width\r\n3;4\r\n;\r\n\r\n5;6\r\n",
        b'Caf\xe9 photos, 2024\n\n"Height", "Width",\n3.0, 4,\n"5","6",\n',
        "height\twidth\n3\t4\n5\t6\n".encode("utf-16"),
    ],
)
def test_size_files_as_spreadsheets_save_them(content, tmp_path):
    (tmp_path / "sizes.csv").write_bytes(content)
    columns, rows = size_file.read(tmp_path / "sizes.csv")
    assert (columns, rows.tolist()) == (("height", "width"), [[3, 4], [5, 6]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("nodes,edges\n3,4\n", "suits no workload"),
        ("rows,columns\n3,4\n", "no header"),
        ("length\n", "no sizes"),
        ("length\n3\n\n0\n", "line 4"),
        ("length\n2.5\n", "line 2"),
        ("height,width\n3\n", "line 2"),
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
        bench("--devices", 1000)
    with pytest.raises(BenchError, match="cannot write"):
        bench("--json", tmp_path / "missing" / "out.json")
