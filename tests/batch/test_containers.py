"""Arrow, Awkward and pandas containers are taken as they are."""

import subprocess
import sys

import awkward as ak
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import raggedshard as rs
from tests.helpers import assert_same, mesh_of

LISTS = [[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0]]
ARRAYS = [np.array(one, np.float32) for one in LISTS]
PAIRS = [np.stack([x, -x], axis=1) for x in ARRAYS]
RECORDS = [[{"x": x, "big": x > 2} for x in one] for one in LISTS]
BY_FIELD = [{"x": x, "big": x > 2} for x in ARRAYS]
ROWS = [{"x": x, "y": np.int32(i)} for i, x in enumerate(ARRAYS)]
FLOAT, OFFSETS = pa.float32(), [0, 2, 2, 3, 6]


def objects(items):
    return np.fromiter(items, object, len(items))


def tensors():
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.concatenate(PAIRS))


CASES = {
    "list": (lambda: pa.array(LISTS), ARRAYS),
    "large": (lambda: pa.array(LISTS, pa.large_list(FLOAT)), ARRAYS),
    "view": (lambda: pa.ListViewArray.from_arrays([3, 0, 2], [3, 2, 1], np.arange(1.0, 7)), ARRAYS[3:] + ARRAYS[::2]),
    "sliced past nulls": (lambda: pa.array([None, [None], *LISTS, None])[2:-1], ARRAYS),
    "chunked": (
        lambda: pa.chunked_array([pa.array(LISTS)[1:], pa.array(LISTS)[:0], LISTS[:1]]),
        ARRAYS[1:] + ARRAYS[:1],
    ),
    "no chunks": (lambda: pa.chunked_array([], pa.list_(FLOAT)), []),
    "all empty": (lambda: pa.array([[], []]), ARRAYS[1:2] * 2),
    "fixed inner": (lambda: pa.array([x.tolist() for x in PAIRS], pa.list_(pa.list_(FLOAT, 2)))[1:], PAIRS[1:]),
    "equal inner": (lambda: pa.array([x.tolist() for x in PAIRS]), PAIRS),
    "fixed outer": (lambda: pa.array(PAIRS[3].tolist(), pa.list_(FLOAT, 2))[1:], list(PAIRS[3][1:])),
    "tensors": (lambda: pa.ListArray.from_arrays(OFFSETS, tensors())[2:], PAIRS[2:]),
    "dictionary": (lambda: pa.ListArray.from_arrays(OFFSETS, pa.array(np.arange(1.0, 7)).dictionary_encode()), ARRAYS),
    "structs": (lambda: pa.array(RECORDS)[1:], BY_FIELD[1:]),
    "table": (lambda: pa.table({"x": LISTS, "y": range(4)})[1:], ROWS[1:]),
    "awkward": (lambda: ak.Array(LISTS), ARRAYS),
    "awkward reordered": (lambda: ak.Array(LISTS)[[3, 0]][:, 1:], [ARRAYS[3][1:], ARRAYS[0][1:]]),
    "awkward optional": (lambda: ak.Array([None, [None], *LISTS])[2:], ARRAYS),
    "awkward records": (lambda: ak.Array(RECORDS)[::-1], BY_FIELD[::-1]),
    "awkward regular": (lambda: ak.unflatten(np.concatenate(PAIRS), np.diff(OFFSETS))[1:], PAIRS[1:]),
    "awkward rows": (lambda: ak.Array({"x": LISTS, "y": range(4)})[1:], ROWS[1:]),
    "awkward tuples": (lambda: ak.zip((ak.Array(LISTS),) * 2), [(x, x) for x in ARRAYS]),
    "objects": (lambda: objects(PAIRS), PAIRS),
    "series": (lambda: pd.Series(ARRAYS, index=[3, 2, 1, 0]), ARRAYS),
    "arrow series": (lambda: pd.Series(LISTS, dtype=pd.ArrowDtype(pa.list_(FLOAT))).iloc[1:], ARRAYS[1:]),
}


@pytest.mark.parametrize("name", CASES)
def test_items_are_read(name):
    make, want = CASES[name]
    assert_same(rs.unpack(rs.pack(make(), mesh=mesh_of(3))), want, 0)


def test_containers_are_mapped_side_by_side():
    mapped = rs.map(lambda a, b, y: a.sum() * y + b["x"].sum(), mesh=mesh_of(3), out="stack")
    want = np.array([x.sum() * (i + 1) for i, x in enumerate(ARRAYS)])
    for labels in (pd.Series(np.arange(4.0), index=[3, 2, 1, 0]), pa.array(np.arange(4.0)), ak.Array(np.arange(4.0))):
        assert_same(mapped(pa.array(LISTS), ak.Array(RECORDS), labels), want)


@pytest.mark.parametrize(
    "library", [pa.array, ak.Array, lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.array(rows).type)]
)
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1.0], [], None], "item 2 is null"),
        ([[1], [], [None, 2]], "item 2 holds a null"),
        ([[], [], [None]], "item 2 holds a null"),
        ([[[1.0]], [], [None]], "item 2 holds a null"),
        ([[{"x": 1}], [{"x": 2}, {"x": None}]], r"item 1, leaf \['x'\], holds a null"),
        ([[{"x": 1}], [None]], "item 1 holds a null"),
        ([{"x": [1]}, {"x": None}], r"item 1, leaf \['x'\], is null"),
        ([[[1, 2]], [], [[3, 4], [5, None]]], "item 2 holds a null"),
        ([[[1, 2]], [], [[3, 4], [5], None]], "item 2 holds a null"),
        ([[], ["word"]], "item 1 holds string"),
    ],
)
def test_what_jax_cannot_hold_is_refused(library, rows, message):
    with pytest.raises(rs.RaggedError, match=f"Argument 0: {message}"):
        rs.map(jnp.sum)(library(rows))


@pytest.mark.parametrize(
    "library",
    [pa.array, ak.Array, lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.array(rows).type)],
)
def test_a_null_among_floats_is_nan(library):
    rows = [{"x": [1.0, None], "y": [[None, 2.0]]}, {"x": [], "y": []}, {"x": [None], "y": [[3.0, 4.0]]}]
    want = [{"x": np.float32(row["x"]), "y": np.float32(row["y"]).reshape(-1, 2)} for row in rows]
    assert_same(rs.unpack(rs.pack(library(rows), mesh=mesh_of(2))), want, 0)


@pytest.mark.parametrize("library", [objects, pd.Series])
@pytest.mark.parametrize("null", [None, np.nan])
def test_a_missing_array_is_refused(library, null):
    with pytest.raises(rs.RaggedError, match="item 1 is null"):
        rs.map(jnp.sum)(library([ARRAYS[0], null]))


def test_arrow_offsets_that_fall_are_refused():
    buffers = [None, pa.py_buffer(np.array([0, 3, 2, 4], np.int32))]
    with pytest.raises(rs.RaggedError, match="Item 1 starts at offset 3 and ends at 2"):
        rs.pack(pa.Array.from_buffers(pa.list_(pa.int64()), 3, buffers, children=[pa.array(range(4))]))


def test_nulls_among_the_parts_of_a_ragged_are_refused():
    for values, offsets in [
        (pa.array([1.0, None]), [0, 2]),
        (pd.Series([1, None], dtype="Int32"), [0, 2]),
        (ak.Array([1.0, None]), [0, 2]),
        (np.ones(2), pa.array([0, None, 2])),
    ]:
        with pytest.raises(rs.RaggedError, match="null"):
            rs.Ragged(values, offsets)


def test_no_library_is_imported():
    code = "import sys, numpy, raggedshard as rs; rs.pack(rs.Ragged(numpy.ones(1), [0, 1])); print(*sys.modules)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "raggedshard" in found and not {"pyarrow", "awkward", "pandas"} & set(found)


@pytest.mark.parametrize("hold", [pa.array, ak.Array, lambda lists: pd.Series(map(np.array, lists), [2, 0, 7, 1])])
def test_a_loader_and_a_stream_take_them_by_position(hold):
    assert [x.tolist() for batch in rs.Loader(hold(LISTS), batch_size=2) for x in rs.unpack(batch)] == LISTS
    assert list(rs.map(jnp.sum).stream(hold(LISTS))) == [3, 0, 3, 15]


def test_fields_of_one_name_are_refused():
    table = pa.table([[1], [2]], names=["a", "a"])
    inner = pa.ListArray.from_arrays([0, 1], table.to_struct_array().chunk(0))
    records = ak.Array(ak.contents.RecordArray([ak.contents.NumpyArray(np.ones(2))] * 2, ["a", "a"]))
    for items in (table, table.to_batches()[0], inner, records):
        with pytest.raises(rs.RaggedError, match="item 0 has 2 fields named 'a'"):
            rs.pack(items)


def test_bool8_holds_booleans():
    flags = pa.array([1, 0, 2], pa.int8()).cast(pa.bool8())
    wanted = [np.array([True]), np.array([False, True])]
    for items in (pa.ListArray.from_arrays([0, 1, 3], flags), rs.Ragged(pa.chunked_array([flags]), [0, 1, 3])):
        assert_same(rs.unpack(rs.pack(items)), wanted)
    assert_same(rs.unpack(rs.pack(pa.table({"flag": flags}))), [{"flag": np.array(x)} for x in (True, False, True)])


def test_the_columns_of_a_data_frame_do_not_pass_for_its_rows():
    frame = pd.DataFrame(np.ones((2, 3)))
    for use in (lambda: rs.Loader(frame, batch_size=2), lambda: rs.map(abs).stream(frame)):
        with pytest.raises(rs.RaggedError, match=r"DataFrame.*pyarrow\.table"):
            use()


@pytest.mark.parametrize("hold", [pa.array, ak.Array, lambda rows: pa.table({"x": rows})])
def test_a_loader_state_fits_no_other_container_of_that_length(hold):
    make = lambda last: rs.Loader(hold([[1.0], [2.0, last]]), batch_size=1)
    make(3.0).restore(make(3.0).state())
    with pytest.raises(rs.RaggedError, match="another source"):
        make(4.0).restore(make(3.0).state())
