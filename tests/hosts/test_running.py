"""Mapping, training and feeding on two processes of two devices, against one process."""

import itertools
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import raggedshard as rs
from raggedshard._run.program import runs
from raggedshard._sharded import keeping
from tests.feed.common import Flaky, Stream, loader_threads, numbered, positions
from tests.helpers import assert_same, compiles, loop, only_launch, packing, profile, randoms, unmaskable

pytestmark = pytest.mark.slow

OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
MIXED = [randoms((3,), (9,), (4,)), [*randoms((20,), (2, 5)), np.arange(6, dtype=np.int32), *randoms((1,))]]
SIGNALS = [randoms(*[(2, n) for n in range(4, 15)]), randoms(*[(2, n) for n in (30, 17, 22, 5)], seed=1)]


def own(lists):
    return lists[jax.process_index()]


def failure(run):
    try:
        run()
    except Exception as error:
        return type(error), "\n".join([str(error), *getattr(error, "__notes__", ())])


def centre(x):
    return x - x.mean()


def noisy(x, key):
    return x.sum() + jax.random.normal(key)


def on_each_map():
    items, mapped = own(MIXED), rs.map(centre, buckets=2, fallback="error")
    keyed = rs.map(noisy, buckets=1, max_bytes=64)(items, rs.PerItem(jax.random.key(0)))
    mean = rs.map(jnp.size, reduce="mean", buckets=1)(items)
    return mapped(items), mapped(own([items, []])), keyed, float(mean), mapped.plan(items).device_of


def test_results_are_each_processes_own_and_reductions_are_global(cluster):
    everything = MIXED[0] + MIXED[1]
    keyed = loop(noisy, everything, [jax.random.fold_in(jax.random.key(0), i) for i in range(7)])
    for process, (results, alone, noise, mean, device_of) in enumerate(cluster["map"]):
        assert_same(results, loop(centre, MIXED[process]))
        assert_same(alone, [] if process else results)
        assert_same(noise, [keyed[:3], keyed[3:]][process])
        assert np.isclose(mean, np.mean([x.size for x in everything]))
        assert [device // 2 for device in device_of] == [0] * 3 + [1] * 4


WEIGHT = randoms((4, 2))[0]


def attending(weight, x):
    y = jnp.tanh(x.T @ weight.T)
    return ((jax.nn.softmax(y @ y.T) @ y) @ weight).mean()


def on_each_packed_rows():
    with packing():
        mapped = rs.map(attending, in_axes=(None, 0), buckets=2)
        summed = rs.value_and_grad(attending, reduce="sum", buckets=1)(WEIGHT, own(SIGNALS))
        return mapped(WEIGHT, own(SIGNALS)), str(mapped.plan(WEIGHT, own(SIGNALS))), jax.device_get(summed)


def test_packed_rows(cluster):
    each = [loop(lambda x: jax.value_and_grad(attending)(WEIGHT, x), items) for items in SIGNALS]
    for process, (results, plan, summed) in enumerate(cluster["packed_rows"]):
        assert "packed rows" in plan
        assert_same(results, [value for value, _ in each[process]])
        assert_same(summed, jax.tree.map(lambda *xs: sum(xs), *each[0], *each[1]))


def on_each_straight_line():
    with profile("gpu"):
        step = rs.value_and_grad(attending, reduce="sum")
        batch = rs.pack(own(SIGNALS), capacity=17)
        found = step(WEIGHT, own(SIGNALS)), jax.jit(step)(WEIGHT, batch)
        return jax.device_get(found), str(step.plan(WEIGHT, own(SIGNALS))), batch._frame.layout.rungs


def test_processes_agree_on_a_straight_line(cluster):
    each = loop(lambda x: jax.value_and_grad(attending)(WEIGHT, x), [*SIGNALS[0], *SIGNALS[1]])
    for found, plan, rungs in cluster["straight_line"]:
        assert "packed rows" in plan and rungs and rungs == cluster["straight_line"][0][2]
        assert_same(found, (jax.tree.map(lambda *xs: sum(xs), *each),) * 2)


def on_each_sharded_weight():
    with packing(), mock.patch.object(keeping, "_FEWEST", 1), mock.patch.object(runs, "_MOST_MEMORY", np.inf):
        step = rs.value_and_grad(attending, reduce="sum", buckets=1)
        weight = rs.shard(WEIGHT)
        items = own([SIGNALS[0], []])
        loss, grad = step(weight, items)
        executable, _ = only_launch(step, weight, items)
    return float(loss), np.asarray(grad), isinstance(grad, rs.ShardedArray) and executable.setting.by_stage


def test_a_process_without_items_keeps_step_to_gather_a_sharded_weight(cluster):
    each = loop(lambda x: jax.value_and_grad(attending)(WEIGHT, x), SIGNALS[0])
    for loss, grad, stays_in_shards in cluster["sharded_weight"]:
        assert stays_in_shards
        assert_same((np.float32(loss), grad), jax.tree.map(lambda *xs: sum(xs), *each))


def on_each_pack():
    items = [{"x": x, "name": str(x.shape)} for x in own(SIGNALS)]
    batch = rs.pack(items, capacity=16, buckets=2)
    stacked = jax.jit(lambda b: (rs.map(lambda item: item["x"].sum(), out="stack")(b), b.count, b.valid))(batch)
    left = jax.jit(rs.map(lambda item: 2 * item["x"]))(batch)
    alone = rs.unpack(left, out="numpy") if jax.process_index() == 0 else None  # It must not need the other.
    return rs.unpack(batch), len(batch), batch.count, jax.device_get(stacked), alone, left.count


def test_a_batch_is_global_under_jit_and_each_processes_own_outside(cluster):
    for process, (items, length, count, (sums, traced, valid), alone, again) in enumerate(cluster["pack"]):
        assert_same(items, [{"x": x, "name": str(x.shape)} for x in SIGNALS[process]], 0)
        assert (length, count, traced, valid.sum(), again) == (len(SIGNALS[process]), 15, 15, 15, 15)
        assert_same(sums, np.array([x.sum() for x in SIGNALS[0] + SIGNALS[1]] + [0], np.float32))
        assert_same(alone, None if process else [2 * x for x in SIGNALS[0]])


def on_each_modules():
    (module,) = rs.unpack(rs.pack([eqx.nn.MLP(2, 1, own([3, 4]), 1, key=jax.random.key(0))]))
    return module.width_size, module.activation is jax.nn.relu


def test_items_may_hold_functions(cluster):
    assert cluster["modules"] == [(3, True), (4, True)]


def on_each_fallback():
    total = lambda x: jnp.abs(unmaskable(x)).sum()
    with pytest.warns(rs.FallbackWarning):
        return float(rs.jit(rs.map(total, reduce="sum"))(rs.pack(own([randoms((3,)), randoms((4,), (2,))]))))


def test_processes_repack_together(cluster):
    wanted = sum(np.abs(2 * x).sum() for x in randoms((3,)) + randoms((4,), (2,)))
    assert np.allclose(cluster["fallback"], wanted)


def on_each_tree():
    tree = dict(zip("abc", randoms((3, 3), (5,), (2, 7))))
    inside = rs.jit(lambda tree: rs.tree_map(centre, tree))(tree)
    total = float(rs.tree_map(jnp.sum, tree, reduce="sum"))
    return rs.tree_map(centre, tree), jax.device_get(inside), total, rs.unpack(rs.pack_tree(tree))


def test_a_tree_is_whole_in_every_process(cluster):
    tree = dict(zip("abc", randoms((3, 3), (5,), (2, 7))))
    for eager, inside, total, unpacked in cluster["tree"]:
        assert_same([eager, inside, unpacked], [jax.tree.map(centre, tree)] * 2 + [tree])
        assert np.isclose(total, sum(x.sum() for x in tree.values()))


def on_each_shard():
    x = rs.shard(np.arange(15.0).reshape(3, 5))
    doubled, mean = rs.jit(lambda x: (2 * x, x.mean()))(x)
    return np.asarray(doubled), np.asarray(rs.unshard(x)), float(mean), x.data.is_fully_addressable


def test_uneven_arrays_span_processes(cluster):
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    for doubled, plain, mean, addressable in cluster["shard"]:
        assert_same([doubled, plain], [2 * x, x])
        assert np.isclose(mean, 7) and not addressable


def loss_of_one(model, signal, key):
    return jnp.mean((eqx.nn.Dropout(0.2)(jnp.tanh(model(signal)), key=key) - 0.5) ** 2)


def update(model, state, grads):
    updates, state = OPTIMISER.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state


def fresh():
    model = eqx.nn.Conv1d(2, 5, 3, key=jax.random.key(0))
    return model, OPTIMISER.init(eqx.filter(model, eqx.is_array))


def on_each_training():
    @rs.jit
    def step(model, state, batch, key):
        return update(model, state, rs.value_and_grad(loss_of_one)(model, batch, rs.PerItem(key))[1])

    items, (model, state), seen = own(SIGNALS), rs.shard(fresh()), []
    shapes = [x.shape for x in items]
    loader = rs.Loader(items, batch_size=own([3, 2]), shuffle=True, shard=False, shapes=shapes, buckets=2)
    with compiles() as compiled:
        for batch in itertools.chain(loader, loader):
            model, state = step(model, state, batch, jax.random.key(len(seen)))
            seen.append(batch.indices.tolist())
    return jax.device_get(rs.unshard(model)), seen, sum("sharded_call" in info["fun_name"] for info in compiled)


def test_two_processes_train_to_the_weights_of_one(cluster):
    (first, left, compiled), (second, right, _) = cluster["training"]
    gradient, (model, state) = eqx.filter_jit(eqx.filter_grad(loss_of_one)), fresh()
    for number, indices in enumerate(zip(left, right, strict=True)):
        items = [SIGNALS[process][i] for process in (0, 1) for i in indices[process]]
        keys = [jax.random.fold_in(jax.random.key(number), i) for i in range(len(items))]
        grads = [gradient(model, *pair) for pair in zip(items, keys)]
        model, state = eqx.filter_jit(update)(model, state, jax.tree.map(lambda *g: np.mean(g, axis=0), *grads))
    assert (len(left), compiled) == (8, 1)
    assert_same([first, second], [model, model], 1e-5)


def on_each_counting():
    count, found = jax.jit(lambda batch: batch.count), []
    for counts, prefetch in (((5, 2), 2), ((5, 0), 0)):
        loader = rs.Loader(numbered(own(counts)), batch_size=2, shard=False, prefetch=prefetch)
        found.append([int(count(batch)) for batch in loader])
    return found


def test_a_process_that_runs_out_yields_empty_batches(cluster):
    assert cluster["counting"] == [[[4, 2, 1], [2, 2, 1]]] * 2


def on_each_stacking():
    step, found = jax.jit(rs.map(lambda x: x[0] + 1, out="stack")), []
    for options in ({"batch_size": 2, "drop_last": True}, {"budget": 99, "capacity": 4}):
        loader = rs.Loader(list(np.arange(6.0)[:, None]), **options)
        found.append([sorted(jax.device_get(step(batch)).tolist()) for batch in loader])
    try:
        step(next(iter(rs.Loader(numbered(4), batch_size=2, drop_last=True, shard=False))))
    except rs.RaggedError as error:
        found.append("spare rows" in str(error))
    return found


def test_a_stack_has_spare_rows_only_if_they_were_asked_for(cluster):
    assert cluster["stacking"] == [[[[1, 2, 3, 4]], [[1, 2, 3, 4], [0, 0, 5, 6]], True]] * 2


def on_each_sharing():
    found = []
    for source, options in (
        (numbered(11), {"batch_size": 2, "shuffle": True}),
        (Stream(numbered(11)), {"batch_size": 2, "drop_last": True}),
        (numbered(21), {"budget": 12, "shuffle": True}),
    ):
        first, second = (rs.Loader(source, **options) for _ in range(2))
        head = positions(itertools.islice(first, 1))
        second.restore(first.state())
        found.append((head + positions(second), first.state()))
    single = rs.Loader(numbered(11), batch_size=4, shuffle=True, mesh=jax.sharding.Mesh(jax.local_devices(), "data"))
    next(iter(single))
    wider = rs.Loader(numbered(11), batch_size=2, shuffle=True)
    wider.restore(single.state())
    return found, positions(wider)


def test_processes_share_a_source_and_resume_on_another_number_of_them(cluster):
    (first, left), (second, right) = cluster["sharing"]
    joined = [[a + b for a, b in zip(one[0], other[0], strict=True)] for one, other in zip(first, second)]
    assert [state for _, state in first] == [state for _, state in second]
    single = rs.Loader(numbered(11), batch_size=4, shuffle=True)
    assert joined[0] == positions(single)
    assert joined[1] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert sorted(itertools.chain(*joined[2])) == list(range(21))
    single.restore(first[0][1])
    assert positions(single) == joined[0][1:] == [a + b for a, b in zip(left, right)]
    with pytest.raises(rs.RaggedError, match="unevenly far"):
        rs.Loader(numbered(21), budget=12, shuffle=True).restore(first[2][1])


def on_each_failing_source():
    source, seen = Flaky(numbered(10), broken=own([None, 7])), []
    loader = rs.Loader(source, batch_size=2, shard=False)
    error = failure(lambda: [seen.append(len(batch)) for batch in loader])
    source.broken = None
    return len(seen), error, positions(loader), len(loader_threads())


def test_a_sources_error_reaches_every_process(cluster):
    for delivered, (kind, message), rest, threads in cluster["failing_source"]:
        assert (delivered, kind, rest, threads) == (3, OSError, [[6, 7], [8, 9]], 0)
        assert "disk on fire" in message and "item 7" in message
    assert "process 1" in cluster["failing_source"][0][1][1]


def on_each_mistake():
    crosswise = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)).T, ("data", "model"))
    state = (loader := rs.Loader(numbered(3), batch_size=2)).state()
    return {
        "dtype object": failure(lambda: rs.map(jnp.sum)([np.ones(2, own([np.float32, object]))])),
        "Item 5 has shape": failure(
            lambda: list(rs.Loader([np.ones((3, 2 + (i == 5))) for i in range(6)], batch_size=1, pattern="n, 2"))
        ),
        "one seed": failure(lambda: rs.shard({"w": np.full(5, jax.process_index())})),
        "same in all": failure(lambda: rs.tree_map(jnp.sum, [np.full(5, jax.process_index())])),
        "shard=False": failure(lambda: list(rs.Loader(numbered(own([3, 4])), batch_size=2))),
        "starts with different": failure(lambda: list(rs.Loader(Stream(own(SIGNALS)), batch_size=2))),
        "cannot be read": failure(lambda: loader.restore(own([state, "{"]))),
        "this one's rows": failure(lambda: rs.pack(rs.shard(np.ones(4)).data)),
        "different layouts": failure(lambda: rs.pack(own(SIGNALS), buckets=own([1, 3]))),
        "pass the Batch in": failure(lambda: jax.jit(rs.map(jnp.sum, reduce="sum"))(own(SIGNALS))),
        "spans processes": failure(lambda: rs.pack(own(SIGNALS), mesh=crosswise)),
    }


def test_a_mistake_in_one_process_raises_in_all(cluster):
    for errors in cluster["mistake"]:
        for wanted, (kind, message) in errors.items():
            assert kind is rs.RaggedError and wanted in message
