"""`.stream`: the results of one call on the whole list, as they come."""

import functools
import gc
import itertools
import queue
import threading
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.studies import stream as study
from raggedshard._batch import host, host_reader, host_writer
from raggedshard._map import stream, stream_reader
from tests.bars import watching
from tests.helpers import assert_same, compiles, mesh_of, randoms, unmaskable
from tests.optional import require

MESH = mesh_of(3)
ITEMS = randoms(*[(1 + 3 * i % 7, 2) for i in range(22)])
WAIT = 60  # Seconds after which a test that hangs fails.


def centre(x):
    return x - x.mean(axis=0)


centred = rs.map(centre, mesh=MESH, buckets=rs.Buckets([(8, 2)]), fallback="error")
CENTRED = [x - x.mean(axis=0) for x in ITEMS]


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "raggedshard-stream"]


@pytest.fixture(autouse=True)
def no_thread_outlives_its_stream():
    yield
    for thread in readers():
        thread.join(WAIT)
    assert not readers()


@pytest.fixture
def batches(monkeypatch):
    """The length of each batch. None leaves unfilled because the machine is busy."""
    lengths, start = [], stream._Calls.start
    monkeypatch.setattr(stream_reader, "_SILENCE", WAIT)
    monkeypatch.setattr(stream._Calls, "start", lambda *args: lengths.append(len(args[2])) or start(*args))
    return lengths


def until_error(results, kind, match=None):
    got = []
    with pytest.raises(kind, match=match) as caught:
        got.extend(results)
    return got, caught.value


def test_one_compile_serves_all_batches_and_a_short_last_one(batches):
    def fn(w, x, y, *, shift):
        return {"rows": x @ w + shift, "total": (x * y["scale"]).sum(), "name": y["name"]}

    w, extras = np.ones((2, 3), np.float32), [{"scale": float(i), "name": str(i)} for i in range(22)]
    mapped = rs.map(fn, in_axes=(None, 0), mesh=MESH, fallback="error")
    with compiles() as seen:
        got = list(mapped.stream(w, iter(ITEMS), (y for y in extras), shift=np.float32(2), batch_size=7))
    assert batches == [7, 7, 7, 1] and len(seen) == 1
    assert_same(got, [fn(w, x, y, shift=np.float32(2)) for x, y in zip(ITEMS, extras)])


class Indexed:
    def __getitem__(self, position):
        return ITEMS[position]


@pytest.mark.parametrize("form", [list, tuple, iter, lambda _: Indexed(), lambda items: rs.pack(items, mesh=MESH)])
def test_any_iterable_is_a_source(form):
    assert_same(list(centred.stream(form(ITEMS), batch_size=8)), CENTRED)


@pytest.mark.parametrize("module", [np, jnp])
def test_an_array_gives_its_rows_and_results_are_like_them(module):
    (rows,) = randoms((5, 3, 2))
    got = list(centred.stream(module.asarray(rows), batch_size=2))
    assert_same(got, list(rows - rows.mean(axis=1, keepdims=True)))
    assert all(isinstance(one, module.ndarray) for one in got)


def test_columnar_containers_are_sources():
    lists = [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]
    ragged = rs.Ragged(np.arange(1.0, 7.0), np.array([0, 2, 3, 6]))
    for source in (ragged, require("pyarrow").chunked_array([lists[:1], lists[1:]]), require("awkward").Array(lists)):
        assert list(rs.map(jnp.sum, mesh=MESH).stream(source, batch_size=2)) == [3, 3, 15]


def test_a_batch_is_packed_before_the_one_that_runs_is_awaited(monkeypatch):
    events, write, read, take = [], host_writer.write, host_reader.read, stream_reader.Reader.take
    monkeypatch.setattr(stream_reader, "_SILENCE", WAIT)
    monkeypatch.setattr(stream_reader.Reader, "take", lambda self, wait: take(self, wait=True))
    monkeypatch.setattr(host_writer, "write", lambda *args: events.append("pack") or write(*args))
    monkeypatch.setattr(host_reader, "read", lambda *args: events.append("await") or read(*args))
    assert list(rs.map(jnp.negative, mesh=MESH).stream(range(512), batch_size=128)) == list(range(0, -512, -1))
    assert events == ["pack", "await", "pack", "pack", "await", "pack", "await", "await"]


def test_no_items_give_no_results():
    assert list(centred.stream(iter([]))) == []


def noisy(x, keys):
    return x + jax.random.normal(keys["noise"], x.shape)


def test_per_item_counts_from_the_start(batches):
    key, mapped = jax.random.key(1), rs.map(noisy, mesh=MESH, buckets=rs.Buckets([(8, 2)]))
    with compiles() as seen:
        got = list(mapped.stream(ITEMS, keys={"noise": rs.PerItem(key)}, batch_size=8))
    assert len(seen) == 1 and batches == [8, 8, 6]
    assert_same(got, mapped(ITEMS, keys={"noise": rs.PerItem(key)}), 0)
    assert_same(got[20], noisy(ITEMS[20], {"noise": jax.random.fold_in(key, 20)}))
    with mock.patch.object(stream, "_KEYS", 11):
        results = mapped.stream(ITEMS, keys={"noise": rs.PerItem(key)}, batch_size=8)
        assert_same(until_error(results, rs.RaggedError, "Item 11 can have no random key")[0], got[:11])


def test_nnx_objects_draw_and_change_as_in_one_call(batches):
    nnx = require("flax.nnx")

    class Model(nnx.Module):
        def __init__(self):
            self.drop, self.calls = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros(()))

        def run(self, x):
            self.calls[...] += 1
            return self.drop(x) + self.calls[...]

    ours, theirs, options = Model(), Model(), {"mesh": MESH, "buckets": rs.Buckets([(8, 2)])}
    want = [rs.map(theirs.run, **options)(ITEMS) for _ in range(2)]
    with compiles() as seen:
        got = [list(rs.map(ours.run, **options).stream(ITEMS, batch_size=8)) for _ in range(2)]
    assert_same(got, want, 0)
    assert_same(*(jax.tree.leaves(nnx.state(model)) for model in (ours, theirs)), 0)
    assert len(seen) == 1


def test_the_last_resort_keeps_effects_and_keys_in_order():
    seen, key = [], jax.random.key(0)

    def fn(x, key):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
        return jax.random.key_data(key)

    with pytest.warns(rs.FallbackWarning, match="ordered effects") as caught:
        got = list(rs.map(fn, mesh=MESH).stream(range(5), rs.PerItem(key), batch_size=2))
    jax.effects_barrier()
    assert seen == list(range(5)) and [warning.filename for warning in caught] == [__file__]
    assert_same(got, [jax.random.key_data(jax.random.fold_in(key, i)) for i in range(5)])


@pytest.mark.parametrize(
    "options",
    [
        {"reduce": "sum"},
        {"axis_name": "i"},
        {"out": "stack"},
        {"out": "batch"},
        {"out": "ragged"},
        {"out_axes": (0, None)},
    ],
)
def test_options_that_need_all_items_are_refused_at_once(options):
    with pytest.raises(rs.RaggedError, match=f"but {next(iter(options))}.* needs all the items"):
        rs.map(centre, **options).stream(ITEMS)


@pytest.mark.parametrize(
    ("args", "kwargs", "match"),
    [
        *(([ITEMS], {"batch_size": size}, "batch_size must be") for size in (0, 2.0, True)),
        *(([ITEMS, arg], {}, "Argument 1 is a .*in_axes=None") for arg in (3, "text", {"a": 1}, np.ones(()))),
        ([], {"x": ITEMS}, "None of the 0"),
        ([ITEMS, rs.PerItem(3)], {}, "single random key"),
        ([ITEMS], {"shared": {1}}, "neither an array nor hashable"),
    ],
)
def test_bad_arguments_are_refused_at_once(args, kwargs, match):
    with pytest.raises(rs.RaggedError, match=match):
        centred.stream(*args, **kwargs)


def test_a_stream_is_refused_under_a_transformation():
    with pytest.raises(rs.RaggedError, match="cannot run under jit"):
        jax.eval_shape(lambda x: list(centred.stream([x])), ITEMS[0])


@pytest.mark.parametrize(("count", "kind"), [(0, OSError), (8, ValueError), (19, KeyboardInterrupt)])
def test_results_arrive_before_the_error_of_the_source(count, kind):
    def source():
        yield from ITEMS[:count]
        raise kind("broken")

    got, error = until_error(centred.stream(source(), batch_size=8), kind, "broken")
    assert_same(got, CENTRED[:count])
    assert error.__notes__ == [f"raggedshard: raised by the source for item {count}."]


@pytest.mark.parametrize("position", [0, 8, 13, 21])
def test_a_bad_item_is_named_by_its_position_after_the_results_before_it(position):
    items = [*ITEMS[:position], {"x": np.array(["a"])}, *ITEMS[position + 1 :]]
    got, _ = until_error(centred.stream(items, batch_size=8), rs.RaggedError, rf"^Item {position}, leaf \['x'\], has")
    assert_same(got, CENTRED[:position])


def test_errors_of_the_function_and_of_a_pattern_name_the_position():
    got, error = until_error(centred.stream([*ITEMS[:13], {"item 0": 1.0}], batch_size=8), AttributeError)
    assert len(got) == 13 and any("tracing item 13," in note for note in error.__notes__)
    patterned = rs.map(centre, mesh=MESH, pattern="n, 2").stream([*ITEMS[:9], np.ones((2, 3))], batch_size=8)
    assert len(until_error(patterned, rs.RaggedError, "^Item 9 ")[0]) == 9


def test_an_error_at_run_time_names_the_position():
    mapped = rs.map(lambda x: eqx.error_if(x, x == 6, "six"), mesh=mesh_of(1))
    got, _ = until_error(mapped.stream(range(20), batch_size=4), Exception, "(?s)Item 6 failed.*six|six.*for item 6")
    assert got == list(range(6))


def test_running_in_parts_does_not_hide_a_forbidden_fallback():
    mapped = rs.map(unmaskable, mesh=mesh_of(1), fallback="error")
    until_error(mapped.stream(ITEMS, batch_size=8), rs.RaggedError, "cannot run padded for item [01]:")


@pytest.mark.parametrize(("lengths", "short", "long"), [((5, 9, 9), 0, 1), ((5, 5, 6), 0, 2), ((9, 9, 5), 2, 0)])
def test_iterables_of_unequal_length_are_refused_at_the_item(lengths, short, long):
    results = rs.map(jnp.clip, mesh=MESH).stream(*(iter(range(n)) for n in lengths), batch_size=4)
    message = f"argument {short} ends after 5 items and argument {long} goes on, so item 5 has no partner.*islice"
    assert until_error(results, rs.RaggedError, message)[0] == list(range(5))


@pytest.mark.parametrize("closed", [True, False])
def test_an_endless_source_is_read_little_ahead_and_let_go(closed):
    count = itertools.count()
    results = centred.stream((ITEMS[next(count) % 22] for _ in itertools.count()), batch_size=8)
    assert not readers()
    assert_same(list(itertools.islice(results, 44)), CENTRED * 2)
    (thread,) = readers()
    if closed:
        results.close()
    else:
        del results
        gc.collect()
    thread.join(WAIT)
    assert not thread.is_alive() and next(count) <= 44 + 3 * 8


def test_a_source_that_waits_for_results_gets_them(monkeypatch):
    monkeypatch.setattr(stream_reader, "_SILENCE", 0.01)
    monkeypatch.setattr(stream_reader, "_PATIENCE", 0)
    requests = queue.SimpleQueue()
    results = centred.stream(requests.get(timeout=WAIT) for _ in itertools.count())
    for start, stop in [(0, 3), (3, 4)]:
        for item in ITEMS[start:stop]:
            requests.put(item)
        assert_same(list(itertools.islice(results, stop - start)), CENTRED[start:stop])
    results.close()
    for item in ITEMS[:2]:
        requests.put(item)
    for thread in readers():
        thread.join(WAIT)
    assert requests.qsize() >= 1


def test_a_finished_batch_does_not_wait_for_the_next(batches):
    seen = threading.Event()

    def source():
        yield from ITEMS[:17]
        assert seen.wait(WAIT / 2)

    results = centred.stream(source(), batch_size=8)
    got = list(itertools.islice(results, 16))
    seen.set()
    assert_same([*got, *results], CENTRED[:17])


def test_the_settings_at_the_call_hold_for_the_source_and_the_work():
    def settings():
        return jax.enable_x64.value, jax.default_matmul_precision.value, jax.numpy_rank_promotion.value

    def source():
        for i in range(3):
            seen.append((settings(), jax.sharding.get_mesh(), jax.default_device.value))
            yield np.full(2, 1 + i * 2.0**-40)

    seen, traced, device = [], [], jax.devices()[1]
    mapped = rs.map(lambda x: traced.append(settings()) or x - 1)
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("raise"),
        jax.default_device(device),
        jax.set_mesh(mesh_of(2)),
    ):
        results, inside = mapped.stream(source(), batch_size=2), settings()
    outside, got = settings(), []
    with mock.patch.object(host, "to_devices", wraps=host.to_devices) as sent:
        for result in results:
            got.append(result[0])
            assert result.dtype == np.float64 and settings() == outside != inside
    assert got == [0, 2.0**-40, 2.0**-39] and {call.args[1].mesh for call in sent.call_args_list} == {mesh_of(2)}
    assert set(traced) == {inside} and set(seen) == {(inside, mesh_of(2), device)}


def test_one_bar_counts_the_whole_stream():
    mapped, endless = rs.map(centre, mesh=MESH, buckets=rs.Buckets([(8, 2)]), progress=True), []
    with watching(endless) as bars:
        for source in (ITEMS, iter(ITEMS)):
            assert_same(list(mapped.stream(source, batch_size=8)), CENTRED)
    assert [(bar.total, bar.n) for bar in (*bars, *endless)] == [(22, 22), (None, 22)]


def test_batches_of_small_items_grow_once(batches, monkeypatch):
    monkeypatch.setattr(stream, "_SHORT", WAIT)
    monkeypatch.setattr(stream, "_LONG", 100 * WAIT)
    monkeypatch.setattr(stream, "_MOST_ITEMS", 1024)
    with compiles() as seen:
        got = list(rs.map(lambda x: x + 1, mesh=MESH).stream(range(4000)))
    assert got == list(range(1, 4001))
    assert set(batches[:-1]) == {128, 1024} and batches == [*sorted(batches[:-1]), batches[-1]] and len(seen) == 2


def test_batches_that_take_long_do_not_grow(batches, monkeypatch):
    monkeypatch.setattr(stream, "_SHORT", 1e-9)
    assert list(rs.map(jnp.negative, mesh=MESH).stream(range(1024))) == list(range(0, -1024, -1))
    assert batches == [128] * 8


def test_large_items_and_large_results_make_small_batches(batches, monkeypatch):
    monkeypatch.setattr(stream, "_DEVICE_BYTES", 2**22)
    photo = np.ones((512, 512), np.float32)
    assert list(rs.map(lambda x: x["image"][0, 0], mesh=MESH).stream([{"image": photo}] * 30)) == [1] * 30
    assert batches == [12, 12, 6]
    monkeypatch.setattr(stream, "_DEVICE_BYTES", 2**14)
    got = list(rs.map(lambda x: jnp.full(1000, x), mesh=MESH).stream(range(400)))
    assert [one[-1] for one in got] == list(range(400)) and max(batches[3:]) == 12


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"x": x}], ids=["arrays", "dicts"])
def test_large_items_after_a_tiny_one_make_small_batches(form, batches, monkeypatch):
    monkeypatch.setattr(stream, "_DEVICE_BYTES", 2**14)
    items = (form(np.ones(n, np.float32)) for n in [100, *[1024] * 30])
    assert list(rs.map(lambda x: jax.tree.leaves(x)[0][0], mesh=MESH, buckets=1).stream(items)) == [1] * 31
    assert batches == [13, 12, 6]


@pytest.mark.parametrize(
    ("fn", "options", "lengths"),
    [
        (lambda x: jnp.full(1024, x.sum()), {}, [2] * 140),
        (lambda x: jnp.full(1024, x.data.sum()), {"padding": "manual"}, [2, 3] * 15),
        (lambda x: jnp.full((x.size, x.size), x.sum()), {"buckets": 1}, [1, 2] * 70 + [32] * 30),
    ],
    ids=["fixed", "manual", "growing"],
)
def test_no_batch_has_more_results_than_the_limit(fn, options, lengths, batches, monkeypatch):
    monkeypatch.setattr(stream, "_DEVICE_BYTES", 2**14)
    items = [np.full(n, i, np.float32) for i, n in enumerate(lengths)]
    got = list(rs.map(fn, mesh=MESH, **options).stream(iter(items)))
    assert [one.flat[-1] for one in got] == [x.sum() for x in items]
    weights = np.add.reduceat([one.nbytes for one in got], np.cumsum([0, *batches[:-1]]))
    assert 2 * 2**14 < weights.max() <= 3 * 2**14


def test_a_function_that_reads_strings_has_its_results_weighed_too(batches, monkeypatch):
    monkeypatch.setattr(stream, "_DEVICE_BYTES", 2**14)
    mapped = rs.map(lambda item: jnp.full(1024, item[0] * len(item[1])), mesh=MESH)
    assert [one[0] for one in mapped.stream((i, "ab") for i in range(30))] == list(range(0, 60, 2))
    assert batches == [6, 12, 12]


@pytest.mark.parametrize(
    ("row", "wrap"),
    [((), lambda x: x), ((2,), lambda x: x), ((300,), lambda x: x), ((), lambda x: [x]), ((), "pandas")],
    ids=["vectors", "matrices", "large", "nested", "Series"],
)
def test_a_source_may_refill_one_buffer(row, wrap):
    buffer = np.zeros((3, *row), np.float32)
    wrap = functools.partial(require(wrap).Series, copy=False) if isinstance(wrap, str) else wrap
    lengths = [1, 2, 3] * 50

    def source():
        for n in lengths:
            buffer[...] = n
            yield wrap(buffer[:n])

    mapped = rs.map(lambda x: jax.tree.leaves(x)[0].sum(), mesh=MESH, buckets=1)
    assert list(mapped.stream(source(), batch_size=140)) == [n * n * buffer[0].size for n in lengths]


def test_small_arrays_of_other_forms_keep_theirs():
    items = [np.ones(2, np.float32), np.ones(0, np.float32), np.ones(2, np.int32), np.ones((2, 2), np.float32)]
    items += [np.ones((), np.float32), np.arange(6, dtype=np.float32)[::-2]]
    assert_same(list(rs.map(jnp.negative, mesh=MESH, buckets=1).stream(iter(items))), [np.asarray(-x) for x in items])


def test_the_study_refuses_wrong_answers():
    items, expected = study.make_items(20)
    with pytest.raises(study.BenchError, match="wrong answers"):
        study.speed(items, expected + np.eye(20)[7], 1)
