"""Batching, compiles, threads and failing sources."""

import gc
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from bench.workloads import sizes
from tests.feed.common import Flaky, Stream, loader_threads, numbered, positions
from tests.helpers import assert_same, compiles, mesh_of


def test_ten_scores_in_batches_of_four_are_each_seen_once():
    total = jax.jit(lambda batch: (rs.map(lambda x: x, reduce="sum")(batch), batch.count))
    sums, counts = zip(*map(total, rs.Loader(np.arange(1.0, 11), batch_size=4, mesh=mesh_of(4))))
    assert [int(count) for count in counts] == [4, 4, 2]
    assert sum(sums) / sum(counts) == 5.5


def test_each_pass_is_an_epoch_with_an_order_of_its_own():
    make = lambda seed: rs.Loader(numbered(30), batch_size=30, shuffle=True, seed=seed)
    loader = make(0)
    first, second = positions(loader), positions(loader)
    next(iter(loader))
    assert loader.state()["epoch"] == 2 and positions(loader) not in (first, second)
    assert loader.state()["epoch"] == 4
    assert first != second and first == positions(make(0)) != positions(make(1))


def test_shuffling_favours_no_place():
    from raggedshard._feed.order import shuffled

    orders = np.array([shuffled(list(range(5)), 5, 0, epoch) for epoch in range(500)])
    assert all(65 < count < 135 for column in orders.T for count in np.bincount(column))
    assert len(set(map(tuple, orders))) > 110


def test_drop_last_and_len():
    for drop_last, batches in ((False, 3), (True, 2)):
        loader = rs.Loader(numbered(10), batch_size=4, drop_last=drop_last)
        assert len(loader) == len(positions(loader)) == batches
    assert list(rs.Loader([], batch_size=4)) == []
    with pytest.raises(TypeError, match="batch_size"):
        len(rs.Loader(numbered(10), budget=4))


def test_a_budget_limits_cost_and_an_item_above_it_travels_alone():
    items = [np.full(n, i, np.float32) for i, n in enumerate([3, 4, 3, 50, 1, 9, 2])]
    assert positions(rs.Loader(items, budget=10)) == [[0, 1, 2], [3], [4, 5], [6]]
    assert positions(rs.Loader(items, budget=10, drop_last=True)) == [[0, 1, 2], [3], [4, 5]]
    squared = rs.Loader(items, budget=25, cost=lambda shape: shape[0] ** 2)
    assert positions(squared) == [[0, 1], [2], [3], [4], [5], [6]]
    records = [{"x": x, "name": "n", "label": 1} for x in items]
    by_leaf = rs.Loader(records, budget=10, cost=lambda shapes: shapes["x"][0])
    assert [len(batch) for batch in by_leaf] == [3, 1, 2, 1]


def test_strings_and_indices_stay_on_the_host():
    items = [{"x": x, "name": f"item {i}"} for i, x in enumerate(numbered(5))]
    for batch in rs.Loader(items, batch_size=2, shuffle=True):
        assert_same(rs.unpack(batch), [items[i] for i in batch.indices])
    assert rs.map(lambda item: item["x"].sum())(batch).indices == batch.indices
    with pytest.raises(rs.RaggedError, match="original batch"):
        _ = jax.tree.map(lambda x: x, batch).indices


@pytest.mark.parametrize("limit", [{"batch_size": 64}, {"budget": 15_000}], ids=str)
@pytest.mark.parametrize(("known", "most"), [(True, 1), (False, 4)])
def test_an_epoch_of_reviews_compiles_little_and_the_second_nothing(limit, known, most):
    lengths = sizes.imdb(np.random.default_rng(0), 5000)
    items = [(np.ones(n, np.int32), 1) for (n,) in lengths]
    loader = rs.Loader(items, shuffle=True, shapes=lengths if known else None, mesh=mesh_of(2), **limit)
    step = jax.jit(lambda batch: rs.map(lambda item: item[0].sum() * item[1], reduce="sum")(batch))
    for allowed in (range(1, most + 1), [0]):
        with compiles() as seen:
            assert sum(int(step(batch)) for batch in loader) == lengths.sum()
        assert len(seen) in allowed


@pytest.mark.parametrize(
    "options", [{"batch_size": 8}, {"budget": 9000}, {"batch_size": 8, "cost": np.prod}], ids=" ".join
)
@pytest.mark.parametrize("order", ["sorted", "shuffled", "streamed"])
def test_with_shapes_the_layout_holds_for_outliers_other_ranks_and_empty_items(order, options):
    shapes = sorted((3, *size) for size in (sizes.imagenet(np.random.default_rng(1), 200) // 20).tolist())
    shapes += [(3, 90, 7), (12, 5), (3, 0, 4)]
    items = [np.ones(shape, np.float32) for shape in shapes]
    source = Stream(items) if order == "streamed" else items
    loader = rs.Loader(source, shuffle=order == "shuffled", shapes=shapes, mesh=mesh_of(3), **options)
    assert len({jax.tree.structure(batch) for _ in range(2) for batch in loader}) == 1


def test_shapes_that_turn_out_wrong_cost_a_warning_and_no_item():
    items = numbered(8)
    items[6] = np.full(500, 6, np.float32)
    with pytest.warns(rs.FallbackWarning, match=r"\[6, 7\].*shapes="):
        found = positions(rs.Loader(items, batch_size=2, shapes=[x.shape for x in numbered(8)]))
    assert found == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_a_step_on_a_loaded_batch_moves_no_data():
    gradient = rs.value_and_grad(lambda w, x: (w[0] * x.sum()) ** 2)
    items, w = numbered(9), rs.shard(np.ones(3, np.float32), mesh=mesh_of(2))
    for step in (rs.jit(gradient), gradient):
        with jax.transfer_guard("disallow"):
            losses = [step(w, batch)[0] for batch in rs.Loader(items, batch_size=3, buckets=2, mesh=mesh_of(2))]
        assert np.isclose(np.mean(losses), np.mean([x.sum() ** 2 for x in items]))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_source_that_raises_delivers_what_came_before_and_can_be_resumed(prefetch):
    source = Flaky(numbered(20), broken=13)
    loader, seen = rs.Loader(source, batch_size=4, prefetch=prefetch), []
    with pytest.raises(OSError, match=r"disk on fire\n.*item 13"):
        for batch in loader:
            seen += positions([batch])
    assert len(seen) == 3 and not loader_threads()
    source.broken = None
    fresh = rs.Loader(source, batch_size=4)
    fresh.restore(loader.state())
    assert positions(fresh) == positions(loader) == [[12, 13, 14, 15], [16, 17, 18, 19]]


def test_a_generator_that_raised_keeps_raising_and_a_fresh_one_resumes():
    def generate(source):
        yield from map(source.__getitem__, range(len(source)))

    loader = rs.Loader(generate(Flaky(numbered(6), broken=3)), batch_size=2)
    for _ in range(2):
        with pytest.raises(OSError, match=r"(?s)item 3.*fresh iterator"):
            list(loader)
    fresh = rs.Loader(generate(numbered(6)), batch_size=2)
    fresh.restore(loader.state())
    assert positions(fresh) == [[2, 3], [4, 5]]
    with pytest.raises(rs.RaggedError, match="used it up"):
        list(fresh)


def test_a_bad_item_is_named_by_its_position_in_the_source():
    items = [{"x": np.ones(2, object if i == 7 else np.float32)} for i in range(9)]
    with pytest.raises(rs.RaggedError, match=r"Item 7, leaf \['x'\], has dtype object"):
        list(rs.Loader(items, batch_size=2, shuffle=True))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pattern": "n, 2"}, rs.RaggedError, r"Item 27 has shape \(4, 3\)"),
        ({"cost": lambda shape: 2 - shape[1]}, rs.RaggedError, "cost of item 27"),
        ({"cost": lambda shape: 1 / (3 - shape[1])}, ZeroDivisionError, "cost of item 27"),
    ],
    ids=["pattern", "bad cost", "failing cost"],
)
def test_so_is_one_that_planning_refuses(options, error, message, shuffle):
    items = [np.ones((4, 2 + (i == 27)), np.float32) for i in range(30)]
    with pytest.raises(error, match=message):
        list(rs.Loader(items, batch_size=8, shuffle=shuffle, **options))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_so_is_one_that_the_function_fails_for(wrap):
    items = [np.ones(3 + (i == 27), np.float32) for i in range(30)]
    *_, batch = rs.Loader(items, batch_size=8)
    with pytest.raises(TypeError, match="tracing item 27"):
        wrap(rs.map(lambda x: x @ np.ones(3), reduce="sum"))(batch)


def test_an_endless_iterator_loses_nothing_that_was_read_ahead():
    loader = rs.Loader((np.full(1 + i % 3, i, np.float32) for i in itertools.count()), batch_size=2)
    seen = [index for _ in range(3) for batch in positions(itertools.islice(loader, 2)) for index in batch]
    assert seen == list(range(12))


def test_a_source_may_reuse_its_buffer():
    class Reusing(Flaky):
        def __getitem__(self, position):
            self.items[:] = position
            return self.items[: position + 1]

    source = Reusing(np.zeros(6, np.float32))
    for form in (source, map(source.__getitem__, range(6))):
        assert positions(rs.Loader(form, batch_size=3)) == [[0, 1, 2], [3, 4, 5]]


def test_a_subclass_of_list_may_load_its_items_into_one_buffer():
    buffer = np.zeros(300, np.float32)

    class Files(list):
        def __getitem__(self, position):
            buffer[:] = position
            return buffer

        def __iter__(self):
            return map(self.__getitem__, range(len(self)))

    assert positions(rs.Loader(Files("abc"), batch_size=3)) == [[0, 1, 2]]
    assert list(rs.map(np.max).stream(Files("abc"))) == [0, 1, 2]


def test_an_iterator_in_disguise_or_interrupted_does_not_pass_for_an_epoch():
    class Stored(Stream):
        def __iter__(self):
            return self.items

    def interrupted():
        yield from numbered(3)
        raise KeyboardInterrupt

    wrapped, stored = (rs.Loader(form(x for x in numbered(20)), batch_size=2) for form in (Stream, Stored))
    assert len(list(wrapped)) == 10 and len(next(iter(stored))) == 2
    for loader in (wrapped, stored):
        with pytest.raises(rs.RaggedError, match="used it up"):
            list(loader)
    loader = rs.Loader(interrupted(), batch_size=2, prefetch=0)
    for error in (KeyboardInterrupt, rs.RaggedError):
        with pytest.raises(error):
            list(loader)


def test_a_kind_that_comes_late_costs_one_layout():
    items = [{"x": np.ones(n), **({"box": np.ones((n, 4))} if n > 30 else {})} for n in range(1, 61)]
    shapes = [{name: leaf.shape for name, leaf in item.items()} for item in items]
    assert len(set(map(jax.tree.structure, rs.Loader(items, batch_size=2, shapes=shapes)))) == 2


def test_loading_runs_ahead_on_another_thread_but_only_so_far():
    ahead, threads = threading.Event(), set()

    class Watched(Flaky):
        def __getitem__(self, position):
            threads.add(threading.current_thread())
            if position == 11:
                ahead.set()
            return super().__getitem__(position)

    source = Watched(numbered(100))
    for _ in rs.Loader(source, batch_size=4, prefetch=2):
        assert ahead.wait(60)
        break
    assert source.reads == 12 and threading.current_thread() not in threads


def test_no_thread_outlives_a_pass():
    loader = rs.Loader(numbered(50), batch_size=2)
    for _ in loader:
        assert len(loader_threads()) == 2
        break
    assert not loader_threads()
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert not loader_threads()
    cycle = [iter(loader)]
    next(cycle[0])
    cycle.append(cycle)
    del cycle, loader
    gc.collect()
    assert not loader_threads()


def test_a_pass_that_was_overtaken_says_so():
    loader = rs.Loader(numbered(8), batch_size=2)
    with pytest.raises(rs.RaggedError, match="ended by a newer one"):
        for _ in loader:
            assert len(list(loader)) == 4


@pytest.mark.cpu_only
def test_the_callers_mesh_and_precision_reach_the_threads():
    loader = rs.Loader([np.full(3, 2**40)], batch_size=1)
    with jax.set_mesh(mesh_of(3)), jax.enable_x64(True):
        (batch,) = loader
        assert batch.slabs["int64"].shape[0] == 3 and rs.unpack(batch)[0][0] == 2**40


def test_other_paddings():
    items = numbered(7, longest=3)
    for padding, fn in (("none", jnp.sum), ("manual", lambda x: x.data.sum())):
        loader = rs.Loader(items, batch_size=4, padding=padding, shapes=[x.shape for x in items], mesh=mesh_of(2))
        step = jax.jit(lambda batch, fn=fn, padding=padding: rs.map(fn, padding=padding, reduce="sum")(batch))
        assert sum(float(step(batch)) for batch in loader) == sum(x.sum() for x in items)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([1.0], {"batch_size": 2, "budget": 5}, "only one of batch_size"),
        ([1.0], {}, "either batch_size"),
        ([1.0], {"batch_size": 0}, "batch_size must be"),
        ([1.0], {"budget": np.nan}, "budget must be"),
        ([1.0], {"batch_size": 1, "prefetch": -1}, "prefetch must be"),
        ([1.0], {"batch_size": 1, "shapes": [(1,), (2,)]}, "shapes has 2 entries"),
        ([np.ones(2)], {"batch_size": 1, "shapes": [(2, 1)]}, "one shape per array leaf"),
        ([np.ones(2)], {"budget": 1, "cost": lambda _: -1}, "cost of item 0"),
        (Stream([1.0]), {"batch_size": 1, "shuffle": True}, "shuffle=True needs"),
        ({"train": [1.0]}, {"batch_size": 1}, "pass one split"),
        (3, {"batch_size": 1}, "sequence or an iterable"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises(rs.RaggedError, match=message):
        list(rs.Loader(source, **options))
