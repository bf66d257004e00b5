"""A `Ragged` of a `Ragged`, and uneven inner lists of Arrow and Awkward, give items that hold lists."""

import json
import pickle

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import raggedshard as rs
from raggedshard._batch.containers import as_list
from raggedshard._batch.joined import Columns, Lists
from raggedshard._batch.ragged import columns_of
from tests.batch.test_ragged import python_calls
from tests.helpers import assert_same, compiles, loop, mesh_of

NAN = np.nan
HITS = [[[1.0, 2.0], []], [], [[3.0]], [[4.0, 5.0, 6.0], [7.0]]]
MUONS = [[{"pt": len(hits) + 0.5, "hits": hits} for hits in event] for event in HITS]
MESH = mesh_of(3)


def arrays(tree):
    """With an array for each list of numbers. An empty list that is an event stays one."""
    if isinstance(tree, dict):
        return {key: arrays(value) for key, value in tree.items()}
    if isinstance(tree, list) and tree and not isinstance(tree[0], float):
        return list(map(arrays, tree))
    return np.array(tree, np.float32)


LISTS = [list(map(arrays, event)) for event in HITS]
EVENTS = [list(map(arrays, event)) for event in MUONS]


def hits(kind=np.asarray):
    """With NaN in what belongs to no event, at both levels."""
    return rs.Ragged(kind(np.float32([NAN, NAN, 1, 2, 3, 4, 5, 6, 7, NAN])), [1, 2, 4, 4, 5, 8, 9, 10])


def lists(kind=np.asarray):
    return rs.Ragged(hits(kind), [1, 3, 3, 4, 6])


def events(kind=np.asarray):
    pt = kind(np.float32([NAN, 2.5, 0.5, 1.5, 3.5, 1.5, NAN]))
    return rs.Ragged({"pt": pt, "hits": hits(kind)}, [1, 3, 3, 4, 6])


def weight(event):
    return sum((muon["pt"] * jnp.cos(muon["hits"]).sum() for muon in event), jnp.float32(0))


ROWS = [{"muons": event, "run": np.int32(run)} for run, event in enumerate(EVENTS)]
DEEP = [LISTS[:2], [], LISTS[2:]]
CASES = {
    "ragged": (lists, LISTS),
    "ragged field": (events, EVENTS),
    "on a device": (lambda: events(jnp.asarray), EVENTS),
    "three levels": (lambda: rs.Ragged(lists(), [0, 2, 2, 4]), DEEP),
    "arrow": (lambda: pa.array([[None], *HITS])[1:], LISTS),
    "arrow structs": (lambda: pa.chunked_array([pa.array(MUONS)[:1], pa.array(MUONS)[1:]]), EVENTS),
    "arrow table": (lambda: pa.table({"muons": MUONS, "run": range(4)})[1:], ROWS[1:]),
    "arrow, three levels": (lambda: pa.array([HITS[:2], [], HITS[2:]]), DEEP),
    "arrow, even between": (lambda: pa.array([[HITS[0], HITS[3]], []]), [[LISTS[0], LISTS[3]], []]),
    "arrow, even within": (lambda: pa.array([[[[1.0, 2.0]], []]]), [[np.float32([[1, 2]]), np.ones((0, 2), "f4")]]),
    "awkward": (lambda: ak.Array(HITS)[::-1], LISTS[::-1]),
    "awkward records": (lambda: ak.Array(MUONS)[[3, 0]], [EVENTS[3], EVENTS[0]]),
    "awkward rows": (lambda: ak.Array({"muons": MUONS, "run": range(4)}), ROWS),
}


@pytest.mark.parametrize("name", CASES)
def test_items_are_read(name):
    make, want = CASES[name]
    columns = as_list(make(), "It")
    assert isinstance(columns, Columns) and columns.is_nested
    assert_same(rs.unpack(rs.pack(make(), mesh=MESH)), want, 0)
    batches = rs.Loader(make(), batch_size=3, mesh=MESH)
    assert_same([item for batch in batches for item in rs.unpack(batch)], want, 0)


def test_it_is_a_sequence():
    items = pickle.loads(pickle.dumps(events()))
    assert_same([items[i] for i in range(-4, 4)], EVENTS * 2, 0)
    for index in slice(1, None), slice(3, 1), slice(None, None, -2), [3, 0, 0], [1], np.arange(4) > 1:
        assert_same(list(items[index]), [EVENTS[i] for i in np.arange(4)[index]], 0)
    assert repr(items) == "<Ragged: 4 items of list[float32[n], float32[]], 5 rows>"
    (column,) = columns_of(items).columns
    assert isinstance(column, Lists) and isinstance(column.elements, Columns)
    assert column.offsets.tolist() == [0, 2, 2, 3, 5] and len(column.elements) == 5
    assert_same(list(column[2:]), EVENTS[2:], 0)


def test_columns_take_no_python_work_per_item():
    def calls(copies):
        table = pa.table({"muons": MUONS * copies})
        return python_calls(lambda: as_list(table, "It"))[1]

    calls(1)
    assert calls(100) == calls(1)


def test_a_mapping_equals_the_loop_and_compiles_once():
    scales = np.float32([1, 2, 3, 4])
    fn = lambda event, scale: scale * weight(event)
    mapped = rs.map(fn, mesh=MESH, fallback="error")
    want = loop(fn, EVENTS, scales)
    assert_same(mapped(events(), scales), want)
    on_device = events(jnp.asarray)
    with compiles() as seen:
        assert_same(mapped(pa.array(MUONS), list(scales)), want)
        assert_same(mapped(ak.Array(MUONS), scales), want)
        assert_same(mapped(on_device, scales), want)
    assert not seen


def test_gradients_reach_the_values():
    got = jax.jit(jax.grad(rs.map(weight, mesh=MESH, reduce="sum")))(events())
    assert_same(list(got), jax.jit(jax.grad(lambda items: sum(map(weight, items))))(EVENTS))
    assert not got.values["pt"][::6].any() and not got.values["hits"].values[:2].any()


@pytest.mark.parametrize("name", ["ragged", "ragged field", "on a device", "three levels"])
def test_lists_are_joined_again(name):
    make, want = CASES[name]
    back = rs.unpack(rs.pack(make(), mesh=MESH), out="ragged")
    assert_same(list(back), want, 0)
    assert all(isinstance(leaf, jax.Array) == (name == "on a device") for leaf in jax.tree.leaves(back))


def test_results_that_are_lists_are_joined_under_jit_and_by_the_jitted_loop():
    def fn(event):
        return [{"hits": -muon["hits"], "pt": muon["pt"]} for muon in event]

    def ordered(event):
        jax.debug.callback(lambda: None, ordered=True)
        return fn(event)

    want = list(map(fn, EVENTS))
    assert_same(list(jax.jit(rs.map(fn, mesh=MESH, out="ragged"))(events())), want)
    with pytest.warns(rs.FallbackWarning, match="jitted loop"):
        assert_same(list(rs.map(ordered, mesh=MESH, out="ragged")(events())), want)


def test_lists_of_keys_are_packed_and_joined():
    keys = jax.random.split(jax.random.key(0), 3)
    items = rs.Ragged({"one": keys[:2], "some": rs.Ragged(keys, [0, 1, 3])}, [0, 2, 2])
    assert_same(rs.unpack(rs.pack(items, mesh=MESH), out="ragged"), items)


def test_lists_of_scalars_or_of_nothing_are_joined():
    back = rs.unpack(rs.pack([[1.0, 2.0], [], [3.0]], mesh=MESH), out="ragged")
    assert back.values.tolist() == [1, 2, 3] and back.offsets.tolist() == [0, 2, 2, 3]
    assert list(rs.unpack(rs.pack([[], []], mesh=MESH), out="ragged")) == [[], []]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([[], [{"a": np.ones(2)}], [{"a": np.ones(1, int)}]], r"Item 2 gives int32\[1\] and item 1 .* at \[:\]\['a'\]"),
        ([[np.ones((2, 3))], [], [np.ones((2, 4))]], r"Item 2 gives float32\[2, 4\]"),
        ([[np.ones(2)], [np.ones(2), {"a": np.ones(2)}]], r"Item 1, leaf \[:\], has an element of another kind"),
        ([rs.Ragged(np.ones(3), [0, 1, 3])] * 2, "Item 0 gives a Ragged"),
    ],
)
def test_lists_that_cannot_be_joined_are_refused(items, message):
    with pytest.raises(rs.RaggedError, match=message):
        rs.unpack(rs.pack(items, mesh=MESH), out="ragged")


def test_a_state_is_restored_over_the_same_items_only():
    loader = lambda source: rs.Loader(source, batch_size=16, shuffle=True, mesh=MESH)
    rows = MUONS * 8
    first = loader(pa.array(rows))
    batches = iter(first)
    next(batches)
    state = json.loads(json.dumps(first.state()))
    second = loader(pa.array(rows))
    second.restore(state)
    assert_same(rs.unpack(next(iter(second))), rs.unpack(next(batches)), 0)
    rows[3] = [{"pt": 3.5, "hits": [4.0, 5.0]}, {"pt": 1.5, "hits": [6.0, 7.0]}]  # An item that is not sampled.
    with pytest.raises(rs.RaggedError, match=r"changed|another source"):
        loader(pa.array(rows)).restore(state)


def test_offsets_that_do_not_nest_are_refused():
    with pytest.raises(rs.RaggedError, match=r"Item 1, leaf \['hits'\], ends at offset 9, past the 7 items of the inn"):
        rs.Ragged({"hits": hits()}, [0, 2, 9])
    with pytest.raises(rs.RaggedError, match=r"\['hits'\] has 7 rows and leaf \['pt'\] has 10"):
        rs.Ragged({"hits": hits(), "pt": hits().values}, [0, 2])
    with pytest.raises(rs.RaggedError, match=r"leaf \['hits'\], is a Ragged with a fault. Item 4 ends at offset 8"):
        rs.pack(jax.tree.map(lambda leaf: leaf[:7], events()))


@pytest.mark.parametrize("library", [pa.array, ak.Array])
@pytest.mark.parametrize(
    ("muon", "message"),
    [
        ({"hits": None, "id": 1}, r"item 2, leaf \['hits'\], holds a null"),
        ({"hits": [1, None], "id": 1}, r"item 2, leaf \['hits'\], holds a null"),
        ({"hits": [1], "id": None}, r"item 2, leaf \['id'\], holds a null"),
        (None, "item 2 holds a null"),
    ],
)
def test_nulls_are_refused(library, muon, message):
    with pytest.raises(rs.RaggedError, match=message):
        rs.pack(library([[{"hits": [1], "id": 0}, {"hits": [], "id": 0}], [], [muon]]))


@pytest.mark.parametrize("library", [pa.array, ak.Array])
def test_strings_are_refused(library):
    with pytest.raises(rs.RaggedError, match=r"item 1, leaf \['words'\], holds string"):
        rs.pack(library([[], [{"words": ["a"]}, {"words": []}]]))
