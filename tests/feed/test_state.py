"""Every item once an epoch, however a run is stopped and resumed."""

import collections
import itertools
import json
import re

import jax
import numpy as np
import pytest

import raggedshard as rs
from tests.feed.common import Stream, numbered, positions
from tests.helpers import mesh_of
from tests.optional import require

# Version 1 of the format. It must resume to the same batches in every later release.
RELEASED = """{"format": "raggedshard.Loader", "version": 1, "epoch": 1, "processes": [{"batch_size": 3,
"budget": null, "shuffle": true, "seed": 7, "drop_last": false, "shard": true,
"source": {"type": "sequence", "length": 10, "sample": 1612970215},
"place": 3, "mark": {"place": 0, "state": null}}]}"""


def released_loader(items=None, **changes):
    items = items or [np.full(1 + i % 4, i, np.float32) for i in range(10)]
    return rs.Loader(items, **{"batch_size": 3, "shuffle": True, "seed": 7, **changes})


def unchecked(state):
    """Without the checksum of the contents, deleted as the error says."""
    return json.loads(re.sub(r' contents=[^ "]+', "", json.dumps(state)))


def two_epochs(loader):
    while loader.state()["epoch"] < 2:
        yield from loader


@pytest.mark.parametrize("seed", range(40))
def test_a_resumed_run_equals_an_unbroken_one(seed):
    rng = np.random.default_rng(seed)
    items, indexed = numbered(rng.integers(0, 30), seed, rng.integers(1, 40)), rng.random() < 0.7
    limit = {"batch_size": int(rng.integers(1, 12))} if rng.random() < 0.5 else {"budget": int(rng.integers(1, 99))}
    options = {**limit, "shuffle": indexed and rng.random() < 0.7, "seed": seed}

    def make(prefetch):
        shapes = [x.shape for x in items] if rng.random() < 0.5 else None
        mesh = mesh_of(int(rng.integers(1, 9)))
        return rs.Loader(items if indexed else Stream(items), prefetch=prefetch, shapes=shapes, mesh=mesh, **options)

    unbroken = positions(two_epochs(make(0)))
    seen = list(itertools.chain(*unbroken))
    assert sorted(seen[: len(items)]) == sorted(seen[len(items) :]) == list(range(len(items)))
    for batch in unbroken:
        assert len(batch) <= limit.get("batch_size", 99)
        assert len(batch) == 1 or sum(items[i].size for i in batch) <= limit.get("budget", np.inf)

    resumed, state = [], make(0).state()
    for count in (*rng.integers(0, len(unbroken) + 1, 2).tolist(), None):
        loader = make(int(rng.integers(1, 4)))
        loader.restore(json.loads(json.dumps(state)))
        resumed += positions(itertools.islice(two_epochs(loader), count))
        state = loader.state()
    assert resumed == unbroken


@pytest.mark.parametrize(
    "text",
    [
        RELEASED,
        "\ufeff" + RELEASED,
        ("\r\n\r\n" + RELEASED.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        RELEASED.encode("utf-16"),
    ],
    ids=["plain", "byte-order mark", "Windows", "UTF-16"],
)
def test_a_released_state_still_opens(text):
    loader = released_loader()
    loader.restore(text)
    assert unchecked(loader.state()) == json.loads(RELEASED)
    assert positions(loader) == [[1, 8, 4], [0, 9, 2], [7]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 8}, "seed=7"),
        ({"batch_size": 4}, "batch_size=3"),
        ({"batch_size": None, "budget": 9}, "batch_size=3"),
        ({"shuffle": False}, "shuffle=True"),
        ({"items": numbered(11)}, "another source"),
        ({"items": numbered(10)}, "another source"),
    ],
)
def test_the_state_of_another_loader_is_refused(changes, message):
    loader = released_loader(**changes)
    before = loader.state()
    with pytest.raises(rs.RaggedError, match=message):
        loader.restore(RELEASED)
    assert loader.state() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RELEASED.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (RELEASED[:-20], "cannot be read"),
        ("Saved state\n" + RELEASED, "cannot be read.*line 1"),
        (RELEASED.replace(",", ";"), "cannot be read"),
        (RELEASED.replace('"place": 3, ', ""), 'cut short: it has no "place"'),
        (RELEASED.replace('"place": 3', '"place": -3'), '"place" is -3'),
        (RELEASED.replace('"place": 3', '"place": 11'), "has only 10"),
        (RELEASED.replace("sequence", "sequence contents=0,1"), 'damaged: its "contents"'),
        (rs.Buckets([(3,)]).to_json(), "format"),
        (None, "cannot be read"),
    ],
    ids=range(10),
)
def test_a_damaged_state_is_refused_with_the_cause(text, message):
    with pytest.raises(rs.RaggedError, match=message):
        released_loader().restore(text)


def test_a_stream_that_is_shorter_than_the_state_is_refused():
    loader, shorter = (rs.Loader(Stream(numbered(count)), batch_size=4) for count in (9, 3))
    next(iter(loader))
    shorter.restore(loader.state())
    with pytest.raises(rs.RaggedError, match="ends after 3"):
        list(shorter)


def test_a_stream_that_does_not_repeat_itself_is_refused():
    loader, reordered = (rs.Loader(Stream(items), batch_size=4) for items in (numbered(9), numbered(9)[::-1]))
    next(iter(loader))
    reordered.restore(loader.state())
    with pytest.raises(rs.RaggedError, match="item 3 has changed"):
        list(reordered)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_so_is_one_whose_items_all_begin_alike(dtype):
    items = [np.array([*range(8), *[i] * 8], dtype) for i in range(9)]
    loader, reordered = (rs.Loader(Stream(own), batch_size=4) for own in (items, items[::-1]))
    next(iter(loader))
    reordered.restore(loader.state())
    with pytest.raises(rs.RaggedError, match="item 3 has changed"):
        list(reordered)


def test_an_iterator_resumes_though_json_cannot_hold_its_state():
    class Shards:
        def __init__(self):
            self.done = {}

        def __iter__(self):
            return self

        def __next__(self):
            self.done[0] = self.done.get(0, 0) + 1
            return np.int32(self.done[0])

        def get_state(self):
            return dict(self.done)

        def set_state(self, state):
            self.done = dict(state)

    loader, resumed = (rs.Loader(Shards(), batch_size=2) for _ in range(2))
    next(iter(loader))
    resumed.restore(loader.state())
    assert rs.unpack(next(iter(resumed))) == [3, 4]


def rows_source(form, rows):
    if form == "list":
        return list(rows)
    if form == "dicts":
        return [{"x": row, "name": "row"} for row in rows]
    if form == "array":
        return rows
    if form == "ragged":
        return rs.Ragged(rows.ravel(), np.arange(len(rows) + 1) * rows.shape[1])
    if form == "grain":
        return require("grain").MapDataset.source(list(rows)).map(np.negative)
    return require("datasets").Dataset.from_dict({"x": list(rows)})


def midway(source):
    loader = rs.Loader(source, batch_size=2, prefetch=0, mesh=mesh_of(1))
    next(iter(loader))
    return json.loads(json.dumps(loader.state()))


def restored(source, state):
    loader = rs.Loader(source, batch_size=2, prefetch=0, mesh=mesh_of(1))
    loader.restore(state)
    return loader


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("form", ["list", "dicts", "array", "ragged", "grain", "datasets"])
def test_a_change_outside_the_sample_is_refused(form, dtype):
    rows = np.random.default_rng(0).uniform(1, 100, (64, 6)).astype(dtype)
    state = midway(rows_source(form, rows))
    restored(rows_source(form, rows.copy()), state)
    swapped = rows[[0, 62, *range(2, 62), 1, 63]]
    edited = rows.copy()
    edited[63, 5] += 1
    for changed in (swapped, edited):
        with pytest.raises(rs.RaggedError, match=r'changed or moved.*delete the word "contents='):
            restored(rows_source(form, changed), state)
    assert next(iter(restored(rows_source(form, edited), unchecked(state)))).indices.tolist() == [2, 3]


@pytest.mark.parametrize("unit", [1e-19, 1, 1e19])
def test_floats_may_be_rounded_otherwise_and_need_not_be_finite(unit):
    rows = np.random.default_rng(0).normal(0, unit, (640, 30)).astype(np.float32)
    rows[1, :3] = np.nan, np.inf, -np.inf
    state = midway(rows)
    restored(list((rows * np.float32(1 + 2**-23)).astype(np.float64)), state)
    rows[1, 9] += unit
    with pytest.raises(rs.RaggedError, match="changed or moved"):
        restored(rows, state)


@pytest.mark.parametrize("form", ["list", "ragged", "grain"])
def test_what_is_known_of_a_source_adds_no_entry_to_the_released_tree(form):
    source = rows_source(form, np.ones((8, 2)))
    (process,) = midway(source)["processes"]
    assert process["source"].keys() <= {"type", "length", "sample", "pipeline"}
    assert "contents=" in process["source"]["type"]


def test_a_list_that_is_shuffled_between_epochs_is_known_in_its_new_order():
    items = numbered(64)
    loader = rs.Loader(items, batch_size=32, prefetch=0, mesh=mesh_of(1))
    fresh = rs.Loader(numbered(64), batch_size=32)
    for _ in loader:
        loader.state()
    items[1], items[62] = items[62], items[1]
    fresh.restore(loader.state())
    next(iter(loader))
    assert jax.tree.structure(loader.state()) == jax.tree.structure(fresh.state())
    with pytest.raises(rs.RaggedError, match="changed or moved"):
        fresh.restore(loader.state())


def assert_known_by_its_order(source_of):
    loader = rs.Loader(source_of(0), batch_size=2)
    next(iter(loader))
    state = loader.state()
    rs.Loader(source_of(0), batch_size=2).restore(state)
    with pytest.raises(rs.RaggedError, match="another source"):
        rs.Loader(source_of(1), batch_size=2).restore(state)


def test_a_deque_is_known_by_its_order():
    items = [np.full(2, i) for i in range(6)]
    assert_known_by_its_order(lambda turned: collections.deque(items[::-1] if turned else items))


@pytest.mark.torch
def test_a_random_split_is_known_by_its_indices():
    import torch

    def split(seed):
        items = [np.full(2, i) for i in range(9)]
        part, _ = torch.utils.data.random_split(items, [6, 3], torch.Generator().manual_seed(seed))
        return torch.utils.data.Subset(part, range(5))

    assert_known_by_its_order(split)
    assert_known_by_its_order(lambda seed: require("grain").MapDataset.source(split(seed)))
