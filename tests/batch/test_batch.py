"""`pack`, `unpack` and `Batch`, outside and inside `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._batch import host, host_writer
from raggedshard._batch.batch import table_of
from raggedshard._batch.host import staging as clean_staging
from tests.helpers import assert_same, compiles, loop, mesh_of, padded_items, randoms, unmaskable

IMAGES = randoms((2, 5, 3), (5, 2, 3), (3, 3, 3), (4, 7, 3), (1, 1, 3))


@pytest.mark.parametrize("out", ["numpy", "jax"])
def test_round_trip_is_bit_exact(out):
    items = [
        {
            "int": np.full(n, 16777217, np.int32),
            "unsigned": np.full((n, 2), 4294967295, np.uint32),
            "flag": np.arange(n) % 2 == 0,
            "half": np.linspace(0, 1, n).astype(jnp.bfloat16),
            "complex": np.full(n, 1 / 3 + 2j, np.complex64),
            "nan": np.array([0x7FC00123] * n, np.uint32).view(np.float32),
            "key": jax.random.key(n),
            "keys": jax.random.split(jax.random.key(0), n),
            "text": f"item {n}",
        }
        for n in (3, 1, 6)
    ]
    got = rs.unpack(rs.pack(items, buckets=1, mesh=mesh_of(2)), out=out)
    for item, back in zip(items, got):
        assert_same({k: v for k, v in back.items() if "key" in k}, {k: v for k, v in item.items() if "key" in k})
        assert back["text"] == item["text"]
        for name in item.keys() - {"key", "keys", "text"}:
            assert (back[name].dtype, back[name].shape) == (item[name].dtype, item[name].shape)
            assert np.asarray(back[name]).tobytes() == item[name].tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool, jnp.bfloat16, ">f4"])
@pytest.mark.parametrize("view", [np.copy, np.asfortranarray, np.flipud], ids=["c", "fortran", "strided"])
def test_many_small_items_round_trip_in_any_memory_order(dtype, view, monkeypatch):
    monkeypatch.setattr(host_writer, "_CACHED_BYTES", 3000)
    rng = np.random.default_rng(0)
    items = [tuple(view(rng.integers(0, 9, (rows, 3)).astype(dtype)) for rows in (n % 7 + 1, 2)) for n in range(200)]
    got = rs.unpack(rs.pack(items, buckets=2, mesh=mesh_of(2)))
    assert all(np.array_equal(a, b) for item, back in zip(items, got, strict=True) for a, b in zip(item, back))


def test_overwriting_the_source_changes_nothing():
    source = np.ones(4096, np.float32)
    batch = rs.pack([source])
    source[:] = -1
    rs.pack([source])
    assert rs.map(jnp.sum, reduce="sum")(batch) == 4096


def test_one_slab_per_dtype_with_a_row_on_each_device():
    items = [(x, np.arange(x.shape[0])) for x in IMAGES]
    batch = rs.pack(items, buckets=2, mesh=mesh_of(3))
    assert batch.slabs.keys() == batch.masks.keys() == {"float32", "int32"} and padded_items(batch.plan, items)
    slab, mask = batch.slabs["float32"], np.asarray(batch.masks["float32"])
    assert [shard.data.shape for shard in slab.addressable_shards] == [(1, slab.shape[1])] * 3
    assert np.array_equal(mask, ~np.isnan(slab))
    for device in range(3):
        own = [x.ravel() for x, at in zip(IMAGES, batch.plan.device_of) if at == device]
        assert sorted(np.asarray(slab)[device][mask[device]]) == sorted(np.concatenate(own))


def test_each_byte_is_copied_once(monkeypatch):
    buffers = []
    monkeypatch.setattr(
        host, "staging", lambda *args, **named: buffers.append(clean_staging(*args, **named)) or buffers[-1]
    )
    batch = rs.pack(randoms((5000,), (7000,), (900,)), mesh=mesh_of(3))
    for sent in map(jnp.asarray, (batch.slabs["float32"], table_of(batch))):
        (staged,) = [buffer for buffer in buffers if buffer.dtype == sent.dtype]
        assert [s.data.unsafe_buffer_pointer() for s in sent.addressable_shards] == [row.ctypes.data for row in staged]


def test_sizes_and_counts_are_data_under_jit():
    @jax.jit
    def step(batch):
        means = rs.map(lambda x: x.mean((0, 1)), out="stack")(batch)
        return (
            means,
            batch.count,
            batch.valid,
            rs.map(jnp.max, reduce="mean")(batch),
            batch.masks["float32"].sum(),
        )

    with compiles() as seen:
        for items in (IMAGES, IMAGES[:2], [IMAGES[2]] * 6, []):
            means, count, valid, largest, real = jax.device_get(step(rs.pack(items, capacity=6, buckets=2)))
            expected = np.zeros((6, 3), np.float32)
            expected[: len(items)] = np.reshape([x.mean((0, 1)) for x in items], (-1, 3))
            assert_same(means, expected)
            assert count == len(items) and valid.tolist() == [i < len(items) for i in range(6)]
            assert np.isclose(largest, sum(x.max() for x in items) / max(1, len(items)))
            assert real == sum(x.size for x in items)
    assert len(seen) == 1


def test_a_result_batch_keeps_its_placement_and_maps_again():
    batch = rs.pack([{"x": x, "name": str(i)} for i, x in enumerate(IMAGES)], buckets=2, mesh=mesh_of(3))
    first = lambda item: item["x"][::2].reshape(-1, 3)
    result = jax.jit(lambda batch: rs.map(jax.nn.softmax)(rs.map(first)(batch)))(batch)
    assert len(result) == 5 and result.plan.device_of == batch.plan.device_of
    assert_same(rs.unpack(result), [jax.nn.softmax(first({"x": x})) for x in IMAGES])
    with pytest.raises(rs.RaggedError, match="strings stayed behind"):
        rs.unpack(jax.jit(lambda batch: batch)(batch))


def test_arrays_beside_a_batch():
    batch, fn = rs.pack(IMAGES, capacity=8, buckets=2), lambda x, y: x.mean() * y
    mapped, scales = rs.map(fn, out="stack"), np.arange(8, dtype=np.float32)
    expected = np.stack(loop(fn, IMAGES, scales))
    assert_same(mapped(batch, scales[:5]), expected)
    assert_same(jax.jit(mapped)(batch, scales)[:5], expected)
    with pytest.raises(rs.RaggedError, match="Pack the arguments together"):
        jax.jit(mapped)(batch, batch)


def test_a_list_of_tracers_is_planned_at_trace_time():
    fn = lambda x: x / x.sum((0, 1))
    assert_same(jax.jit(rs.map(fn, buckets=2))(IMAGES), loop(fn, IMAGES), 1e-4)
    assert_same(jax.jit(lambda items: rs.unpack(rs.pack(items, buckets=2)))(IMAGES), IMAGES, 0)


def test_a_batch_that_does_not_suit_is_repacked_outside_jit_and_refused_inside():
    items = randoms((3,), (4,), (7,))
    batch, by_parity = rs.pack(items, buckets=1), lambda x: x.sum() if x.shape[0] % 2 else x.max()
    assert_same(rs.unpack(rs.map(by_parity, fallback="error")(batch)), loop(by_parity, items))
    with pytest.warns(rs.FallbackWarning):
        assert_same(rs.unpack(rs.map(unmaskable)(batch)), loop(unmaskable, items))
    with pytest.raises(rs.RaggedError, match='padding="none"'):
        jax.jit(rs.map(unmaskable, fallback="error"))(batch)
    assert_same(rs.unpack(jax.jit(rs.map(unmaskable))(rs.pack(items, padding="none"))), loop(unmaskable, items))


def test_earlier_packs_of_other_data_do_not_get_in_the_way():
    rs.pack(randoms((3, 5), (4, 9), (7, 2)), buckets=3, capacity=3)
    items, (w,) = randoms((4, 4), (8, 4)), randoms((8,))
    fn = lambda x: (x.reshape(-1, 8) @ w).mean()
    assert_same(jax.jit(rs.map(fn, out="stack"))(rs.pack(items, buckets=3, capacity=3))[:2], np.stack(loop(fn, items)))


def test_what_needs_the_host_says_so_under_jit():
    for use in (len, rs.unpack, lambda batch: batch.plan):
        with pytest.raises(rs.RaggedError, match="Under jit"):
            jax.jit(use)(rs.pack(IMAGES))


@pytest.mark.parametrize("call", [rs.pack, rs.map(lambda item: item["rows"].shape[0] * 1.0)], ids=["pack", "map"])
def test_an_empty_item_whose_length_would_wrap_around_is_refused(call):
    items = [{"label": 1.0, "rows": np.empty((n, 0), np.float32)} for n in (3, 2**32 + 6)]
    with pytest.raises(rs.RaggedError, match=r"Item 1, leaf \['rows'\], has an axis of length 4,294,967,302"):
        call(items)
