"""The sizes that the benchmark draws, and those that it reads from a file."""

import numpy as np
import pytest

from bench.harness.errors import BenchError
from bench.workloads import size_file, sizes
from tests.bench.command import bench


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
