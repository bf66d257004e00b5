"""Hugging Face's data sets keep their data, with the real package."""

import itertools
import json

import jax
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, mesh_of
from tests.optional import require

pytestmark = pytest.mark.slow

FORMS = ["table", "stream of a table", "typed generator"]


def source_of(form, rows, features=None):
    datasets = require("datasets")
    if form == "generator":
        return datasets.IterableDataset.from_generator(lambda: iter(rows))
    table = datasets.Dataset.from_list(rows, features and datasets.Features(features))
    if form == "typed generator":
        return datasets.IterableDataset.from_generator(lambda: iter(rows), table.features)
    return table if form == "table" else table.to_iterable_dataset()


def loaded(source, **options):
    return [item for batch in rs.Loader(source, batch_size=4, **options) for item in rs.unpack(batch)]


def test_a_dataset_gives_arrays_and_strings(tmp_path, monkeypatch):
    datasets = require("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = [{"ids": list(range(1 + i % 5)), "label": i, "text": f"row {i}"} for i in range(11)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=str(tmp_path))
    wanted = [{**row, "ids": np.array(row["ids"], np.int32), "label": np.int32(row["label"])} for row in rows]
    shapes = [len(row["ids"]) for row in rows]
    for loader in (
        rs.Loader(dataset, batch_size=4, shuffle=True, shapes=shapes),
        rs.Loader(dataset.to_iterable_dataset(), batch_size=4),
    ):
        batches = list(loader)
        assert sorted(np.concatenate([batch.indices for batch in batches])) == list(range(11))
        for batch in batches:
            assert_same(rs.unpack(batch), [wanted[i] for i in batch.indices])
    with pytest.raises(rs.RaggedError, match="another source"):
        rs.Loader(dataset.shuffle(seed=0), batch_size=4).restore(rs.Loader(dataset, batch_size=4).state())


@pytest.mark.parametrize("form", FORMS)
def test_dtypes_are_kept_and_a_null_stays_a_null(form):
    datasets = require("datasets")
    one = lambda dtype: datasets.Value(dtype)
    features = {
        "time": one("float64"),
        "times": datasets.List(one("float64")),
        "pixels": datasets.Array2D((None, 2), "uint8"),
        "meta": {"half": datasets.List(one("float16")), "small": one("int8"), "flags": datasets.List(one("bool"))},
        "label": datasets.ClassLabel(names=["no", "yes"]),
    }
    want = [
        {
            "time": np.float64(1700000001.5),
            "times": np.full(n, 1700000001.5),
            "pixels": np.full((n, 2), 255, np.uint8),
            "meta": {"half": np.full(n, 0.5, np.float16), "small": np.int8(-n), "flags": np.ones(n, bool)},
            "label": label,
        }
        for n, label in ((2, np.int64(1)), (0, None), (3, np.int64(0)))
    ]
    with jax.enable_x64(True):
        assert_same(loaded(source_of(form, jax.tree.map(lambda x: x.tolist(), want), features)), want, 0)


@pytest.mark.parametrize("form", [*FORMS, "generator"])
def test_a_null_among_floats_is_nan(form):
    rows = [{"x": [1.5, None]}, {"x": [2.5]}]
    assert_same(loaded(source_of(form, rows)), [{"x": np.float32(row["x"])} for row in rows], 0)


@pytest.mark.parametrize("form", [*FORMS, "generator"])
def test_a_null_among_integers_is_refused_by_name(form):
    rows = [{"a": {"b": [[1], [1, None if i == 27 else 1]]}} for i in range(30)]
    with pytest.raises(rs.RaggedError, match=r"Item 27, leaf \['a'\]\['b'\]\[1\], has a null at index 1.*map"):
        loaded(source_of(form, rows))


@pytest.mark.parametrize("form", [*FORMS, "generator"])
def test_words_and_nested_and_empty_lists(form):
    rows = [
        {"ids": [], "words": [], "boxes": [], "lines": [[], [3]], "spans": [], "text": []},
        {"ids": [4], "words": ["é", None], "boxes": [[0.5, 1.0]], "lines": [[1], [2]], "spans": [{"to": 2}]},
    ]
    rows[1]["text"] = [["a"], []]
    ints = lambda values: np.array(values, np.int32)
    want = [
        {**rows[0], "ids": ints([]), "boxes": np.zeros((0, 2), np.float32), "lines": [ints([]), ints([3])]},
        {**rows[1], "ids": ints([4]), "boxes": np.float32([[0.5, 1]]), "lines": ints([[1], [2]])},
    ]
    want[1]["spans"] = [{"to": np.int32(2)}]
    assert_same(loaded(source_of(form, rows)), want, 0)


def test_lists_of_dicts_and_of_lists_are_mapped_packed_and_resumed():
    lines = [[[1], [2, 3]], [[4, 5, 6], [], [7]], [[8, 9], [1]]]
    rows = [{"lines": own, "spans": [{"ids": ids, "n": len(ids)} for ids in own[2:]]} for own in lines]
    want = jax.tree.map(np.int32, rows, is_leaf=lambda x: isinstance(x, list) and set(map(type, x)) == {int})
    want[1]["lines"][1] = np.int32([])
    dataset = source_of("table", rows)
    assert_same(rs.unpack(rs.pack(dataset, mesh=mesh_of(2))), want, 0)
    sums = rs.map(lambda own: [line.sum() for line in own], mesh=mesh_of(2))(dataset["lines"])
    assert sums == [list(map(sum, own)) for own in lines]
    first, second = (rs.Loader(dataset, batch_size=1, mesh=mesh_of(2)) for _ in range(2))
    next(iter(first))
    second.restore(first.state())
    assert_same([item for batch in second for item in rs.unpack(batch)], want[1:], 0)
    with pytest.raises(rs.RaggedError, match="IterableDataset, not a list of items"):
        rs.pack(dataset.to_iterable_dataset())


def test_word_lists_of_any_length_share_one_compile_and_are_never_misread():
    rows = [{"tags": [1] * n, "words": ["w"] * n} for n in range(1, 25)]
    shapes = [len(row["tags"]) for row in rows]
    loader = rs.Loader(source_of("table", rows), batch_size=8, shapes=shapes, buckets=1, mesh=mesh_of(2))
    step = jax.jit(rs.map(lambda row: row["tags"].sum(), reduce="sum"))
    with compiles() as seen:
        assert sum(int(step(batch)) for batch in loader) == 300
    assert len(seen) == 1
    batch = next(iter(loader))
    assert rs.unpack(rs.map(lambda row: row["words"])(batch)) == [row["words"] for row in rows[:8]]
    with pytest.raises(rs.RaggedError, match="reads a string"):
        jax.jit(rs.map(lambda row: len(row["words"]), reduce="sum"))(batch)


@pytest.mark.parametrize("form", [*FORMS, "generator"])
def test_a_column_is_a_source(form):
    rows = [{"ids": list(range(i % 3)), "meta": {"x": [0.5] * i}, "other": [i]} for i in range(6)]
    dataset = source_of(form, rows)
    assert_same(loaded(dataset["meta"]["x"]), [np.float32(row["meta"]["x"]) for row in rows], 0)
    first, second, other = (rs.Loader(dataset[name], batch_size=4) for name in ("ids", "ids", "other"))
    head = rs.unpack(next(iter(first)))
    second.restore(first.state())
    assert_same(head + rs.unpack(*second), [np.int32(row["ids"]) for row in rows], 0)
    with pytest.raises(rs.RaggedError, match="another source"):
        other.restore(first.state())
        list(other)


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_stream_is_read_in_the_epoch_that_it_is_set_to(form):
    stream = source_of(form, [{"n": n} for n in range(12)]).shuffle(seed=0, buffer_size=12)
    stream.set_epoch(1)
    loader, orders = rs.Loader(stream, batch_size=4), []
    for epoch in (1, 2, 0):
        stream.set_epoch(epoch)
        orders.append([int(row["n"]) for batch in loader for row in rs.unpack(batch)])
        assert orders[-1] == [row["n"] for row in stream]
    assert len(set(map(tuple, orders))) == 3
    list(itertools.islice(loader, 1))
    stream.set_epoch(1)
    loader.restore(loader.state())
    with pytest.raises(rs.RaggedError, match="set its epoch"):
        list(loader)


def test_an_error_met_while_looking_ahead_comes_in_its_turn():
    def generate():
        yield from [{"ids": []}] * 5
        raise OSError("disk on fire")

    batches = iter(rs.Loader(require("datasets").IterableDataset.from_generator(generate), batch_size=4))
    assert len(next(batches)) == 4
    with pytest.raises(OSError, match=r"disk on fire\n.*item 5"):
        next(batches)


def test_images_are_decoded_and_a_chosen_format_is_honoured():
    datasets, pixels = require("datasets"), np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    features = {"image": datasets.Image(), "x": datasets.List(datasets.Value("uint8"))}
    table = source_of("table", [{"image": require("PIL.Image").fromarray(pixels), "x": [7]}], features)
    for source in (table, table.to_iterable_dataset()):
        assert_same(loaded(source), [{"image": pixels, "x": np.uint8([7])}], 0)
    assert_same(loaded(table.with_format(None, ["x"])), [{"x": np.uint8([7])}], 0)
    assert_same(loaded(table.with_format("numpy", dtype=np.float32)["x"]), [np.float32([7])], 0)


def test_lists_of_string_views_have_a_state():
    datasets, pa = require("datasets"), require("pyarrow")

    def make(last):
        words = pa.array([["a", "b"], [], [last]], pa.list_(pa.string_view()))
        return rs.Loader(datasets.Dataset(pa.table({"words": words})), batch_size=1)

    first, resumed = make("c"), make("c")
    next(iter(first))
    resumed.restore(first.state())
    assert [rs.unpack(batch) for batch in resumed] == [[{"words": []}], [{"words": ["c"]}]]
    with pytest.raises(rs.RaggedError, match="another source"):
        make("d").restore(first.state())


def test_a_table_s_empty_lists_are_like_a_filled_one_however_far_on():
    rows = [{"boxes": [], "inner": {"boxes": []}}] * 1100 + [{"boxes": [[1, 2]], "inner": {"boxes": [[0.5] * 3]}}]
    table = source_of("table", rows)
    first = lambda source: rs.unpack(next(iter(rs.Loader(source, batch_size=1, prefetch=0))))[0]
    want = {"boxes": np.zeros((0, 2), np.int32), "inner": {"boxes": np.zeros((0, 3), np.float32)}}
    assert_same(first(table), want, 0)
    assert_same(first(table["inner"]["boxes"]), want["inner"]["boxes"], 0)


@pytest.mark.parametrize(("late", "is_refused"), [([1], True), ([[0.5]], True), ([0.5], False), (["a"], False)])
def test_a_stream_that_contradicts_its_empty_lists_is_refused(late, is_refused):
    loader = rs.Loader(source_of("generator", [{"x": []}] * 110 + [{"x": late}]), batch_size=64)
    if is_refused:
        with pytest.raises(rs.RaggedError, match=r"Item 110.*\['x'\].*from item 0 on.*cast\(\)"):
            list(loader)
    else:
        assert sum(map(len, loader)) == 111
