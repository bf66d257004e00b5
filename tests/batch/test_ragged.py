"""A `Ragged` is taken wherever a list is, and gives the same answers."""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._core import worker
from raggedshard._plan.workload import MANY
from tests.helpers import assert_same, compiles, mesh_of, randoms

LENGTHS = [3, 0, 1, 5, 5, 0, 2, 3]
ON = {"mesh": mesh_of(3), "buckets": 2, "fallback": "error"}


def ragged(lengths=LENGTHS, row=(), seed=0, margin=2):
    """With rows of NaN that belong to no item, before and after."""
    offsets = np.cumsum([margin, *lengths])
    (values,) = randoms((offsets[-1] + margin, *row), seed=seed)
    values[: offsets[0]] = values[offsets[-1] :] = np.nan
    return rs.Ragged(values, offsets)


def sums(values, offsets):
    inside = values[offsets[0] : offsets[-1]]
    return np.diff(np.append(0, inside.cumsum(dtype=np.float64))[offsets - offsets[0]]).astype(np.float32)


def test_it_is_a_sequence():
    items = rs.Ragged({"a": np.arange(7), "b": np.arange(14).reshape(7, 2)}, np.array([1, 3, 3, 6], np.uint8))
    want = [[1, 2], [], [3, 4, 5]]
    assert [item["a"].tolist() for item in items] == want and items[-1]["b"].shape == (3, 2)
    for index in (slice(1, None), slice(None, None, -1), slice(2, 1), [2, 0, 2], np.array([True, False, True])):
        assert [item["a"].tolist() for item in items[index]] == [want[i] for i in np.arange(3)[index]]
    with pytest.raises(IndexError):
        items[3]
    assert repr(items) == "<Ragged: 3 items of int64[n], int64[n, 2], 5 rows>"
    assert jax.tree.structure(pickle.loads(pickle.dumps(items))) == jax.tree.structure(items)


def test_offsets_are_copied():
    items = rs.Ragged(np.arange(4), offsets := np.array([0, 1, 4]))
    offsets[1] = 9
    assert items[0].tolist() == [0] and not items.offsets.flags.writeable


@pytest.mark.parametrize(
    ("values", "offsets", "message"),
    [
        (np.ones(5), [0, 3, 2, 5], "Item 1 starts at offset 3 and ends at 2.*cannot fall"),
        (np.ones(5), np.array([0, 3, 2], np.uint32), "Item 1 .*cannot fall"),
        (np.ones(5), [-1, 3], "Item 0 starts at offset -1, which is negative"),
        (np.ones(5), [0, 3, -1], "Item 1 .*negative"),
        (np.ones(5), [0, 5, 6, 7], "Item 1 ends at offset 6, past the 5 rows"),
        (np.ones(5), np.array([0, 2**64 - 1], np.uint64), "Item 0 ends at .*past the 5 rows"),
        ({"a": np.ones(5), "b": np.ones(3)}, [0, 2, 4], r"Item 1, leaf \['b'\], ends at offset 4"),
        ({"a": np.ones(5), "b": np.ones(4)}, [0, 2, 4], r"\['a'\] has 5 rows and leaf \['b'\] has 4"),
        (np.ones(5), [6], "ends at offset 6"),
        (np.ones(5), [0.0, 2.0], "row of integers"),
        (np.ones(5), [0, None], "no nulls"),
        (np.ones(5), [], "one more than"),
        ([1.0, 2.0], [0, 2], "np.asarray"),
        (None, [0], "Pass an array"),
    ],
)
def test_bad_parts_are_refused(values, offsets, message):
    with pytest.raises(rs.RaggedError, match=message):
        rs.Ragged(values, offsets)


def test_bad_calls_are_refused():
    for call, message in [
        (lambda: jax.jit(lambda offsets: rs.Ragged(np.ones(2), offsets))(np.arange(2)), "offsets .* are traced"),
        (lambda: rs.pack(rs.Ragged(np.array([1, 2, 2**40]), [0, 1, 2, 3])), "Item 2 holds 1099511627776"),
        (lambda: rs.pack(rs.Ragged(np.ma.masked_array([1.0]), [0, 1])), "masked array"),
        (lambda: rs.pack(rs.Ragged(np.array(["a"]), [0, 1])), "Item 0 has dtype"),
        (lambda: rs.pack(jax.tree.map(lambda x: x[:4], ragged())), "Item 0 ends at offset 5"),
        (lambda: rs.map(jnp.add)(ragged(), np.ones(7)), "item 7 has no partner"),
        (lambda: rs.tree_map(jnp.sin, [np.ones(2)], out="ragged"), "Map over a list"),
        (lambda: rs.map(jnp.sin, out="ragged", out_axes=(0, 0)), "exactly one 0"),
    ]:
        with pytest.raises(rs.RaggedError, match=message):
            call()


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([np.ones((2, 3)), np.ones((4, 3)), np.ones((2, 5))], r"Item 2 gives float32\[2, 5\] and item 0 gives"),
        ([np.ones(2), np.ones(2, np.int32)], r"Item 1 gives int32\[2\]"),
        ([np.ones(2), {"a": np.ones(2)}], "Item 1 differs from item 0 in its structure"),
        ([np.float32(1)], 'scalar.*out="stack"'),
        ([(np.ones(2), "name")], "arrays and nothing else"),
        ([(np.ones(2), np.ones(2)), (np.ones(3), np.ones(1))], r"Item 1 gives 3 rows for leaf \[0\] and 1"),
    ],
)
def test_results_that_cannot_lie_end_to_end_are_refused(items, message):
    with pytest.raises(rs.RaggedError, match=message):
        rs.unpack(rs.pack(items, mesh=mesh_of(2)), out="ragged")


@pytest.mark.parametrize("row", [(), (2,), (300,)])
@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, jnp.asarray])
def test_pack_and_unpack_are_inverses(row, kind):
    base = ragged(LENGTHS * 9, row)
    values = {"x": kind(base.values), "id": kind(np.arange(len(base.values)))}
    back = rs.unpack(rs.pack(rs.Ragged(values, base.offsets), mesh=mesh_of(3)), out="ragged")
    np.testing.assert_array_equal(back.offsets, base.offsets - 2)
    assert_same(back.values, {"x": base.values[2:-2], "id": np.arange(2, len(base.values) - 2, dtype=np.int32)}, 0)
    assert isinstance(back.values["x"], jax.Array) == (kind is jnp.asarray)


def test_keys_and_no_items():
    keys = jax.random.split(jax.random.key(0), 5)
    assert_same(rs.unpack(rs.pack(rs.Ragged(keys, [0, 2, 5])), out="ragged").values, keys)
    nothing = rs.Ragged(np.ones(3), [1])
    assert rs.map(jnp.sin)(nothing) == [] and len(rs.map(jnp.sin, out="ragged")(nothing)) == 0


def test_sums_run_on_packed_rows_and_compile_once():
    mapped, items = rs.map(jnp.sum, **ON), ragged()
    with compiles() as compiled:
        for items in (ragged(), ragged(LENGTHS[::-1], seed=1), ragged([0, 0]), ragged([4])):
            assert_same(mapped(items), [x.sum() for x in items])
    assert len(compiled) == 1 and "packed rows" in repr(mapped.plan(items))


@pytest.mark.parametrize("max_bytes", [2**20, 32])
def test_ragged_results(max_bytes):
    items = ragged()
    got = rs.map(lambda x: {"twice": jnp.tile(jnp.sort(x), 2)}, out="ragged", max_bytes=max_bytes, **ON)(items)
    assert isinstance(got, rs.Ragged) and isinstance(got.values["twice"], np.ndarray)
    assert_same(list(got), [{"twice": np.tile(np.sort(x), 2)} for x in items], 0)


@pytest.mark.parametrize("labels", [np.asarray, jnp.asarray, list, lambda y: [*y[:-1].tolist(), int(y[-1])]])
def test_several_arguments(labels):
    fn = lambda a, b, y: (a * a).sum() - b.sum() * y
    a, b = ragged([3, 1, 2, 5] * 10, (2,)), ragged([1, 4, 4, 2] * 10, seed=1, margin=0)
    y = np.arange(40, dtype=np.float32)
    assert_same(rs.map(fn, out="stack", **ON)(a, b, labels(y)), np.array(list(map(fn, a, b, y))))


def test_value_and_grad_and_check():
    items, w = ragged([2, 1, 2, 0], (2,)), np.array([1, -2], np.float32)
    step = rs.value_and_grad(lambda w, x: ((x @ w) ** 2).sum(), **ON)
    x = items.values[2:-2]
    assert_same(step(w, items), (((x @ w) ** 2).sum() / 4, (x @ w) @ x / 2))
    step.check(w, items)
    rs.map(jnp.sum, **ON).check(ragged([2, 0, 2]))


def test_gradients_reach_the_values():
    items, scales = ragged(), np.arange(8, dtype=np.float32)
    mapped = rs.map(lambda x, scale: scale * jnp.cumsum(x), out="ragged", **ON)
    got, slopes = jax.jit(jax.grad(lambda *args: mapped(*args).values.sum(), (0, 1)))(items, scales)
    want = [np.zeros(2), *(scale * np.arange(n, 0, -1) for scale, n in zip(scales, LENGTHS)), np.zeros(2)]
    assert_same(got.values, np.concatenate(want, dtype=np.float32))
    assert_same(slopes, np.array([np.cumsum(x).sum() for x in items]))


def test_traced_values_beside_a_list_take_equations_that_do_not_grow_with_the_items():
    def loss(values, offsets):
        others = [np.full(2, i, np.float32) for i in range(len(offsets) - 1)]
        return rs.map(lambda x, y: (x * y).sum(), reduce="sum", **ON)(rs.Ragged(values, offsets), others)

    few, many = ragged([1, 2, 3], (2,)), ragged([1, 2, 3] * 50, (2,))
    want = np.pad(np.arange(3, dtype=np.float32).repeat([1, 2, 3]), 2)[:, None].repeat(2, 1)
    assert_same(jax.grad(loss)(few.values, few.offsets), want)
    lines = [str(jax.make_jaxpr(lambda x, r=r: loss(x, r.offsets))(r.values)).count("\n") for r in (few, many)]
    assert lines[1] < 1.5 * lines[0]


def test_the_jitted_loop_gives_ragged_results():
    def fn(x):
        jax.debug.callback(lambda: None, ordered=True)
        return -x

    items = ragged([2, 0, 2])
    with pytest.warns(rs.FallbackWarning, match="jitted loop"):
        assert_same(list(rs.map(fn, out="ragged", mesh=mesh_of(2))(items)), [-x for x in items])


def test_as_a_source():
    items = ragged()
    batches = rs.Loader(items, batch_size=3, shuffle=True, mesh=mesh_of(2))
    found = {int(i): x for batch in batches for i, x in zip(batch.indices, rs.unpack(batch))}
    assert_same([found[i] for i in range(8)], list(items), 0)


def python_calls(run):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        return run(), len(calls)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("least", [0, 1])
@pytest.mark.cpu_profile
def test_very_many_items_take_no_python_work_per_item(least):
    mapped, count = rs.map(lambda x, y: x.sum() + y, out="stack", mesh=mesh_of(3)), 3 * MANY
    for seed in range(2):
        items = ragged(np.random.default_rng(seed).integers(least, 7, count), seed=seed)
        labels = np.arange(count, dtype=np.int32) % 7
        with compiles() as compiled:
            got, calls = python_calls(lambda: mapped(items, labels)) if seed else (mapped(items, labels), 0)  # noqa: B023
        assert_same(got, (sums(items.values, items.offsets) + labels).astype(np.float32))
        assert len(compiled) == 1 - seed and calls < count / 8
    plan = mapped.plan(items, labels)
    assert plan.efficiency > 0.9 and (np.diff(np.array(plan.device_of)[np.diff(items.offsets) > 0]) >= 0).all()


@pytest.mark.parametrize(("least", "reduce"), [(0, None), (1, None), (0, "sum")])
@pytest.mark.cpu_profile
def test_a_warm_call_on_very_many_items_has_the_same_bits(least, reduce):
    def fn(item, key):
        return {"dot": item["x"].sum(1) @ item["w"], "ids": item["id"].sum() + jax.random.key_data(key)[0] % 5}

    base = ragged(np.random.default_rng(0).integers(least, 7, 2 * MANY), (2,))
    x, ids = base.values, np.arange(len(base.values)) % 9
    items = rs.Ragged({"x": x, "w": x[:, 0].astype(np.float64), "id": ids}, base.offsets)
    mapped = rs.map(fn, reduce=reduce, out=None if reduce else "stack", mesh=mesh_of(3))
    key = rs.PerItem(jax.random.key(0))
    got = mapped(items, key)
    with compiles() as compiled:
        assert_same(mapped(items, key), got, 0)
    assert not compiled
    want = sums(x.sum(1) * x[:, 0], base.offsets)
    assert_same(got["dot"], want.sum() if reduce else want)
    ids[base.offsets[-1] - 1] = 2**40
    with pytest.raises(rs.RaggedError, match=r"Item 655\d\d, leaf \['id'\], holds 1099511627776"):
        mapped(items, key)


@pytest.mark.cpu_profile
def test_very_many_items_are_balanced_beside_a_few_others_and_copied_on_several_cores(monkeypatch):
    monkeypatch.setattr(worker, "_BYTES_A_THREAD", 1)
    monkeypatch.setattr(worker, "_CORES", 3)
    mapped = rs.map(lambda x: x.sum() if len(x) < 7 else -x.sum(), out="stack", mesh=mesh_of(3))
    lengths = np.sort(np.random.default_rng(0).integers(1, 7, 2 * MANY + 5))  # Equal counts would be uneven.
    lengths[::100] = 0
    lengths[1::10] = 9
    items = ragged(lengths)
    assert_same(mapped(items), sums(items.values, items.offsets) * np.where(lengths < 7, 1, -1).astype(np.float32))
    device = np.array(mapped.plan(items).device_of)
    rows = np.bincount(device, lengths)
    assert rows.max() < 1.1 * rows.mean()
    assert (np.diff(device[(lengths > 0) & (lengths < 7)]) >= 0).all()


def test_very_many_items_may_outgrow_their_program_or_its_guards():
    mapped = rs.map(lambda x: x.sum() if len(x) > 1 else x.sum() - 1, out="stack", mesh=mesh_of(2))
    usual = np.random.default_rng(0).integers(2, 7, 2 * MANY)
    for lengths in (usual, np.append(usual, 1), usual, np.append(usual, 0), np.append(usual, 40), np.tile(usual, 3)):
        items = ragged(lengths)
        assert_same(mapped(items), sums(items.values, items.offsets) - (lengths < 2))


def test_very_many_items_are_padded_and_joined_with_no_python_work_per_item():
    mapped = rs.map(lambda x: x[::-1], out="ragged", mesh=mesh_of(3), buckets=2)
    items = ragged(lengths := np.random.default_rng(0).integers(0, 7, 3 * MANY), margin=0)
    mapped(items)
    got, calls = python_calls(lambda: mapped(items))
    mirrored = (items.offsets[:-1] + items.offsets[1:] - 1).repeat(lengths) - np.arange(lengths.sum())
    assert_same(got, rs.Ragged(items.values[mirrored], items.offsets), 0)
    assert calls < len(items) / 8
