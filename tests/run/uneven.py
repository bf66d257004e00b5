"""Cases that `test_failures.py` runs in a process where XLA soon aborts a device that waits for another."""

import time
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, mesh_of, profile
from tests.optional import require

PATIENCE = 6  # Seconds.
ONE = jnp.float32(1)
BAD = [floats(1, 1), floats(-1, -1, -1), floats(1, 1, 1, 1), floats(-1, -1)]
GOOD = list(map(abs, BAD))
OPTIONS = {"buckets": rs.Buckets([5]), "mesh": mesh_of(3)}


def checked(w, x):
    return eqx.error_if((w * x).sum(), x.sum() < 0, "negative")


def refuse_negative(total):
    if (total < 0).any():
        raise ValueError("negative")
    return total


def fails(call, *args, name="Item 1", text="negative", kind=jax.errors.JaxRuntimeError):
    with pytest.raises(kind, match=rf"{name} failed with \w+: .*{text}"):
        jax.block_until_ready(call(*args))


def test_a_training_step_raises_for_the_first_bad_item_and_then_works():
    step = rs.value_and_grad(checked, reduce="sum", **OPTIONS)
    fails(step, ONE, BAD)
    with compiles() as seen:
        fails(step, ONE, BAD[::-1], name="Item 0", text=r"negative\n.*uneven.py")
        got = step(ONE, GOOD)
    assert len(seen) <= 1  # That which adds up the devices' totals.
    assert_same(got, (11 * ONE, 11 * ONE))
    jitted = rs.jit(step)
    fails(jitted, ONE, rs.pack(BAD, **OPTIONS), kind=eqx.EquinoxRuntimeError)
    assert_same(jitted(ONE, rs.pack(GOOD, **OPTIONS)), got)


@pytest.mark.parametrize("pack", [list, lambda items: rs.pack(items, **OPTIONS)])
@pytest.mark.parametrize("place", [jnp.asarray, lambda w: rs.shard(w, mesh=mesh_of(3))])
def test_a_guard_in_the_step_raises_on_every_device(place, pack):
    gradient = rs.value_and_grad(lambda w, x: w.sum() * jnp.sqrt(x).sum(), **OPTIONS)

    @rs.jit
    def step(w, batch):
        loss, slope = gradient(w, batch)
        slope = eqx.error_if(slope, jnp.isnan(loss), "the loss is NaN")
        return w - slope / jnp.linalg.norm(slope)

    w = place(floats(1, 1, 1, 1))
    with pytest.raises(eqx.EquinoxRuntimeError, match="the loss is NaN"):
        step(w, pack(BAD))
    assert_same(np.asarray(step(w, pack(GOOD))), floats(0.5, 0.5, 0.5, 0.5))


def test_a_guard_between_two_mappings_raises_on_an_explicit_mesh():
    total = rs.map(jnp.multiply, in_axes=(None, 0), reduce="sum")

    @rs.jit
    def step(items):
        first = rs.map(jnp.sum, reduce="sum")(items)
        return total(eqx.error_if(first, first < 2, "too small"), [x.sum() for x in items])

    with jax.set_mesh(jax.make_mesh((3,), ("data",), (jax.sharding.AxisType.Explicit,))):
        with pytest.raises(eqx.EquinoxRuntimeError, match="too small"):
            step(BAD)
        assert step(GOOD) == 11 * 11


def _normalised(check, x):
    return (x / jnp.linalg.norm(check(x.sum(0)) * x)).sum()


def test_a_guard_raises_on_every_device_under_an_outer_gradient():
    guard = lambda total: eqx.error_if(total, total.sum() < 0, "negative")
    loss = lambda w, x: _normalised(guard, w * x) * w
    x = np.ones((7, 2), np.float32)
    slope = jax.grad(rs.jit(loss))
    with pytest.raises(Exception, match="negative"):
        jax.block_until_ready(slope(-ONE, rs.shard(x, mesh=mesh_of(3))))
    assert_same(slope(2 * ONE, rs.shard(x, mesh=mesh_of(3))), jax.grad(loss)(2 * ONE, x))


@pytest.mark.parametrize("around", [jax.grad, jax.jit, lambda fn: lambda w, x: jax.vmap(fn, (0, None))(w[None], x)])
def test_so_does_a_solve_under_any_transformation(around):
    lx = require("lineax")

    def loss(w, x):
        solved = lambda total: lx.linear_solve(lx.MatrixLinearOperator(w * x.T @ x), total).value
        return _normalised(solved, x)

    x = np.arange(14, dtype=np.float32).reshape(7, 2) % 3
    call = around(rs.jit(loss))
    with pytest.raises(Exception, match=r"non-finite|singular"):
        jax.block_until_ready(call(0 * ONE, rs.shard(x, mesh=mesh_of(3))))
    assert_same(call(ONE, rs.shard(x, mesh=mesh_of(3))), around(loss)(ONE, x))


CALLBACKS = {
    "pure": lambda check, x: jax.pure_callback(check, x, x),
    "io": lambda check, x: io_callback(check, x, x),
    "ordered": lambda check, x: io_callback(check, x, x, ordered=True),
    "debug": lambda check, x: jax.debug.callback(check, x) or x,
    "in a loop": lambda check, x: lax.fori_loop(0, 3, lambda _, y: jax.debug.callback(check, x) or y, x),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_in_the_step_runs_as_often_as_on_one_device_and_raises_on_all(name):
    seen = []

    def check(total):
        seen.append(total)
        return refuse_negative(np.asarray(total))

    fn = lambda x: _normalised(lambda total: CALLBACKS[name](check, total), x)
    x = np.ones((7, 2), np.float32)
    wanted, calls = float(jax.jit(fn)(x)), len(seen)
    step = rs.jit(fn)
    fails(step, rs.shard(-x, mesh=mesh_of(3)), name="A callback")
    jax._src.dispatch.runtime_tokens.clear()  # JAX would raise again at the next ordered effect.
    seen.clear()
    assert float(step(rs.shard(x, mesh=mesh_of(3)))) == pytest.approx(wanted) and len(seen) == calls


@pytest.mark.parametrize("way", ["in_shardings", "out_shardings", "device_put"])
def test_a_guard_raises_on_every_device_however_they_are_named(way):
    rows = jax.NamedSharding(mesh_of(3), jax.P("data"))
    guard = lambda total: eqx.error_if(total, total.sum() < 0, "negative")
    fn = rs.jit(lambda x: x * _normalised(guard, jax.device_put(x, rows) if way == "device_put" else x))
    with pytest.raises(Exception, match="negative"):
        jax.block_until_ready(jax.jit(fn, **({} if way == "device_put" else {way: rows}))(-np.ones((6, 2), np.float32)))


def test_a_print_that_cannot_format_its_value_is_an_error_like_any_other():
    printed = lambda x: jax.debug.print("{:.3f}", x) or x
    step = rs.jit(rs.map(lambda x: printed(x[:2]).sum(), reduce="sum"))
    fails(step, rs.pack(GOOD, **OPTIONS), name="Item 0", text="format")
    step = rs.jit(lambda x: _normalised(printed, x))
    fails(step, rs.shard(np.ones((7, 2), np.float32), mesh=mesh_of(3)), name="A callback", text="format")
    jax._src.dispatch.runtime_tokens.clear()


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.complex128])
def test_a_callback_keeps_its_64_bits_where_only_the_caller_s_thread_has_them(dtype):
    doubled = lambda x: jax.pure_callback(lambda x: 2 * np.asarray(x), x, x)
    x = np.arange(2**40, 2**40 + 14).reshape(7, 2).astype(dtype) * (1 + 2j if dtype is np.complex128 else 1)
    with jax.enable_x64():
        assert rs.jit(lambda x: (x + doubled(x.sum(0))).sum())(rs.shard(x, mesh=mesh_of(3))) == 15 * x.sum()
        total = rs.map(lambda x: doubled(x.sum()), reduce="sum", fallback="error")
        assert rs.jit(total)(rs.pack([x[0], x[1:3].ravel(), x[3:].ravel()], mesh=mesh_of(3))) == 2 * x.sum()
        fails(jax.jit(rs.map(checked, in_axes=(None, 0), reduce="sum", **OPTIONS)), 1.0, [x.astype(float) for x in BAD])


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_takes_an_array_that_is_split_on_explicit_axes(name):
    mesh = jax.make_mesh((3,), ("data",), (jax.sharding.AxisType.Explicit,))
    x = np.arange(6, dtype=np.float32)
    step = rs.jit(lambda x: CALLBACKS[name](refuse_negative, x).sum() * x.sum())
    assert step(jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))) == 225
    fails(step, jax.device_put(-x, jax.NamedSharding(mesh, jax.P("data"))), name="A callback")
    jax._src.dispatch.runtime_tokens.clear()


@pytest.mark.parametrize("jit", [lambda fn: fn, rs.jit])
def test_the_devices_of_a_model_axis_share_one_answer_of_each_callback(jit):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    drawn = []

    def draw(total):
        drawn.append(refuse_negative(total))
        return np.float32(2 ** len(drawn))

    loss = lambda w, x: (w * io_callback(draw, ONE, x.sum())).sum()
    step = jit(rs.value_and_grad(loss, reduce="sum", mesh=mesh))
    w = rs.shard(np.ones((64, 8), np.float32), jax.P("model"), mesh=mesh)
    _, slope = step(w, rs.pack(GOOD, mesh=mesh))
    assert len(drawn) == len(GOOD) and len(np.unique(np.asarray(slope))) == 1
    fails(step, w, rs.pack(BAD, mesh=mesh))
    jax._src.dispatch.runtime_tokens.clear()


def test_a_print_keeps_its_64_bits_and_raises_for_some_values_alone(capsys):
    items = [np.arange(n, dtype=np.int32) + 65 for n in (2, 3, 4)]
    printing = lambda form: rs.map(lambda x: jax.debug.print(form, x[-1]) or x.sum(), reduce="sum", **OPTIONS)
    fails(printing("{:c}"), [items[0], -items[1], items[2]], text="range")
    with jax.enable_x64():
        jax.block_until_ready(printing("{}")([x.astype(np.int64) + 2**40 for x in items]))
    assert str(2**40 + 68) in capsys.readouterr().out


def test_a_mapping_with_an_io_callback_can_be_vectorised():
    seen = []
    note = lambda total: seen.append(float(refuse_negative(total)))
    total = rs.map(
        lambda w, x: io_callback(note, None, x.sum()) or (w * x).sum(), in_axes=(None, 0), reduce="sum", **OPTIONS
    )
    assert_same(jax.vmap(lambda w: total(w, GOOD))(floats(1, 2)), floats(11, 22))
    assert_same(jax.jacfwd(lambda w: total(w, GOOD))(ONE), 11 * ONE)
    assert set(seen) == {2, 3, 4}
    fails(jax.vmap(lambda w: total(w, BAD)), floats(1, 2))
    jax._src.dispatch.runtime_tokens.clear()


def test_an_error_that_comes_only_once_is_raised_on_a_model_axis():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    errors = []

    def read(total):
        if total == 3 and errors:
            raise errors.pop()
        return total

    mapped = rs.map(lambda x: jax.pure_callback(read, ONE, x.sum()), mesh=mesh)
    for _ in range(8):
        errors.append(OSError("try again"))
        fails(mapped, GOOD, text="try again")
    assert mapped(GOOD) == [2, 3, 4, 2]


@pytest.mark.filterwarnings("ignore:.*ordered effects")
def test_the_last_resort_raises_on_every_device_of_the_caller_s_program():
    in_order = rs.map(lambda x: io_callback(refuse_negative, ONE, x.sum(), ordered=True), reduce="sum", **OPTIONS)
    total = rs.map(lambda w, x: (w * x).sum(), in_axes=(None, 0), reduce="sum", **OPTIONS)
    step = jax.jit(lambda items: total(in_order(items), items))
    assert step(GOOD) == 11 * 11
    fails(step, BAD, name="A callback")
    jax._src.dispatch.runtime_tokens.clear()


def test_accelerators_raise_together():
    with profile("gpu"):
        step = rs.value_and_grad(checked, reduce="sum", **OPTIONS)
        fails(step, ONE, BAD)
        assert_same(step(ONE, GOOD), (11 * ONE, 11 * ONE))


def test_an_error_passes_no_collective():
    def centred(w, x):
        return checked(w, x * lax.pmax(x.max(), "b")) / lax.psum(x.size, "b")

    step = rs.value_and_grad(centred, reduce="sum", axis_name="b", **OPTIONS)
    fails(step, ONE, BAD)
    assert_same(step(ONE, GOOD), (ONE, ONE))


def test_an_error_passes_transformations_and_a_model_axis():
    def fn(w, x):
        total = jax.pure_callback(refuse_negative, ONE, lax.stop_gradient((w * x).sum()), vmap_method="expand_dims")
        return w * total

    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    total = rs.map(fn, in_axes=(None, 0), reduce="sum", **OPTIONS | {"mesh": mesh})
    gradients = jax.jit(jax.vmap(jax.grad(total), (0, None)))
    fails(gradients, floats(0, 2), BAD)
    assert_same(gradients(floats(0, 2), GOOD), floats(0, 22))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("callback", [jax.debug.callback, lambda fn, x: io_callback(fn, ONE, x)], ids=["debug", "io"])
def test_a_failed_item_enters_no_later_loop_or_callback(callback, traced):
    seen = []

    def note(total):
        seen.append(float(total))
        return refuse_negative(total)

    def fn(x):
        def step(total):  # For a negative total, it never ends.
            lax.map(lambda _: callback(note, total), x)
            return 2 * total

        lax.while_loop(lambda total: total < 3, step, x.sum())

    mapped = rs.map(fn, **OPTIONS)
    mapped = jax.jit(mapped) if traced else mapped
    with pytest.raises((jax.errors.JaxRuntimeError, ExceptionGroup)) as caught:  # The barrier has one for each device.
        mapped(BAD)
        jax.effects_barrier()
    assert "Item 1 failed with ValueError: negative" in "".join(traceback.format_exception(caught.value))
    assert sorted(seen) == [-3, -2, 2, 2]


def test_a_callback_whose_result_is_unused_does_not_run():
    mapped = rs.map(lambda x: (checked(ONE, x), x.sum())[1], reduce="sum", **OPTIONS)
    assert mapped(BAD) == 1


def test_a_result_of_the_wrong_type_is_an_error_like_any_other():
    def fn(x):
        return jax.pure_callback(lambda total: total if total > 0 else np.ones(2, np.float32), ONE, x.sum())

    fails(rs.map(fn, reduce="sum", **OPTIONS), BAD, text="declared")


def test_a_leaf_goes_by_its_path_and_a_loaded_item_by_its_place_in_the_source():
    fn = lambda x: checked(ONE, x)
    fails(lambda: rs.tree_map(fn, dict(zip("abcd", BAD)), **OPTIONS), name=r"Item 1 \(tree\['b'\]\)")
    _, batch = rs.Loader(BAD, batch_size=2, **OPTIONS)
    fails(rs.map(fn), batch, name="Item 3")


def test_a_failed_solve_names_its_item():
    diffrax = require("diffrax")

    def solve(x):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 4 - x.sum(), 1.0, ONE, max_steps=4).ys[0]

    fails(rs.map(solve, reduce="sum", **OPTIONS), BAD, text="maximum number of solver steps")


def test_a_solve_by_lineax_raises_on_every_device_of_a_step_and_of_thunks():
    lineax = require("lineax")
    good = floats(2, 0, 0, 1, 0, 0).reshape(3, 2)

    def solve(a):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a.T @ a), a.sum(0)).value

    @rs.jit
    def step(a):
        scaled = a * solve(a)
        return scaled / scaled.sum()

    def shard(a):
        return rs.shard(a, jax.P("data"), mesh=mesh_of(3))

    def spread(*matrices):
        return rs.distribute([lambda a=a: solve(jnp.asarray(a)) for a in matrices], mesh=mesh_of(3))

    with pytest.raises(eqx.EquinoxRuntimeError, match="non-finite"):
        step(shard(0 * good))
    assert_same(np.asarray(step(shard(good))), floats(0.5, 0, 0, 0.5, 0, 0).reshape(3, 2))
    fails(spread, good, 0 * good, name="Thunk 1", text="non-finite")
    assert_same(spread(good, 2 * good), [floats(0.5, 1), floats(0.25, 0.5)])
    assert_same(jax.grad(lambda w: spread(w * good)[0].sum())(ONE), -1.5 * ONE)


def test_a_thunk_that_fails_is_named_and_leaves_no_device_waiting():
    def spread(w, **where):
        return rs.distribute([lambda x=x: checked(ONE, w * x) for x in BAD], **where)

    fails(lambda: spread(ONE, mesh=mesh_of(3)), name="Thunk 1")
    mapped = jax.pmap(lambda w: spread(w, axis_name="i"), "i")
    fails(mapped, floats(-1, -1), name="Thunk 0")
    assert_same(mapped(floats(0, 0)), [floats(0, 0)] * len(BAD))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_loop_over_the_lists_of_stacked_batches_is_refused_on_every_device(reduce):
    # Each case has a key of its own: once a function has looped over such items' lists, they are no longer folded.
    inner = rs.map(lambda item: rs.map(jnp.mean, reduce="sum")(item[reduce]), reduce="sum")
    looping = rs.value_and_grad(lambda w, item: w * sum(map(jnp.max, item[reduce])), reduce=reduce)
    lists = [GOOD[:1], GOOD[:2], GOOD[1:]]
    sources = [[{reduce: own} for own in order] for order in (lists, lists[::-1])]
    for items in sources * 2:
        inner(rs.pack(items, mesh=mesh_of(3)))
    batches = [rs.pack(items, mesh=mesh_of(3)) for items in sources]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)
    assert_same(lax.map(inner, stacked), floats(6, 6))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"call rs\.map on the lists"):
        jax.block_until_ready(lax.map(lambda batch: looping(ONE, batch), stacked))
    assert_same(looping(ONE, batches[0]), (ONE * (6 if reduce == "sum" else 2),) * 2)


def test_a_slow_item_is_waited_for():
    def slowly(total):
        time.sleep(PATIENCE + 2 if total == -3 else 0)
        return total

    assert rs.map(lambda x: jax.pure_callback(slowly, ONE, x.sum()), reduce="mean", **OPTIONS)(BAD) == 1 / 4


def _queued_calls():
    matrix = np.full((299, 299), 1 / 299, np.float32)
    sharded = rs.shard(matrix)
    plain = jnp.asarray(matrix)
    batch = rs.pack([matrix[:n] for n in range(100, 124)])
    mean = rs.map(lambda x: lax.fori_loop(0, 6, lambda _, y: y @ plain, x).mean(), reduce="mean")
    large = jnp.full((999, 999), (299 * 999) ** -0.5)
    return {
        "operator": lambda: (sharded @ sharded).sum() / 299**2,
        "other code": lambda: jnp.mean(sharded),
        "batch": lambda: mean(batch),
        "distribute": lambda: rs.distribute([lambda: large @ large] * 2)[0][0, 0],
    }


@pytest.mark.parametrize("name", ["operator", "other code", "batch", "distribute"])
def test_many_calls_in_a_row_need_no_wait_between_them(name):
    call = _queued_calls()[name]
    found = [call() for _ in range(100)]
    np.testing.assert_allclose(found, 1 / 299, rtol=1e-4)
