"""What `jit` runs and the device program cannot hold runs as a jitted loop."""

import contextlib
import functools
import warnings
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec

import raggedshard as rs
from raggedshard._lower.padded import foreign
from raggedshard._run.program.executable import Executable
from tests.helpers import assert_same, compiles, loop, mesh_of, randoms
from tests.optional import require

ITEMS = randoms((5,), (2,), (5,), (3,))
MESH = mesh_of(2)


def identity(check_type=lambda x: None, check_lowering=lambda ctx: None):
    made = Primitive("picky")
    made.def_impl(lambda x: x)
    made.def_abstract_eval(lambda x: check_type(x) or x)
    mlir.register_lowering(made, lambda ctx, x: check_lowering(ctx) or [x])
    ad.deflinear2(made, lambda cotangent, _: [cotangent])
    return made.bind


def no_manual_axes(aval):
    if aval.sharding.mesh.manual_axes:
        raise TypeError("No manual axes, please.")


untraceable = identity(check_type=no_manual_axes)
unlowerable = identity(check_lowering=lambda ctx: no_manual_axes(ctx.avals_in[0]))


def loss(w, x):
    return unlowerable(jnp.sin(w * x).sum())


@contextlib.contextmanager
def one_warning(cause="No manual axes"):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    (warning,) = caught
    assert warning.category is rs.FallbackWarning and warning.filename == __file__
    assert "jitted loop" in str(warning.message) and cause in str(warning.message)


def mapping(fn, **options):
    """Of a new function, for which nothing is remembered."""
    return rs.map(functools.partial(fn), **{"mesh": MESH, **options})


@pytest.fixture(autouse=True)
def new_functions_are_expected(monkeypatch):
    monkeypatch.setattr("raggedshard._run.engine.note_new_function", lambda *_: None)


@pytest.mark.parametrize("padding", ["auto", "none"])
@pytest.mark.parametrize("picky", [untraceable, unlowerable], ids=["trace", "lowering"])
def test_it_warns_once_and_compiles_once_per_shape(picky, padding):
    def fn(x):
        return picky(x) - x.mean()

    mapped, want = mapping(fn, padding=padding), loop(fn, ITEMS)
    with one_warning(), compiles() as seen:
        assert_same(mapped(ITEMS), want)
        with mock.patch.object(Executable, "compile", side_effect=AssertionError):
            assert_same(got := mapped(ITEMS[::-1]), want[::-1])
    assert len(seen) == 3
    assert type(got[0]) is np.ndarray and not got[0].flags.writeable
    assert mapped([]) == []
    plan = mapped.plan(ITEMS)
    assert plan.padded_shapes == [x.shape for x in ITEMS] and plan.device_of == [0, 1, 0, 1]
    assert "4 items" in str(plan)
    mapped.check(ITEMS)


def test_one_shape_is_dealt_over_the_devices():
    mapped, items = mapping(unlowerable), randoms(*[(3,)] * 4)
    with one_warning(), compiles() as seen, jax.set_mesh(MESH):
        assert_same(mapped(items), items)
    assert len(seen) == 2 and mapped.plan(items).device_of == [0, 1, 0, 1]


def test_items_of_any_kind_with_shared_arguments_and_keys():
    def fn(w, item, key, *, shift):
        noise = jax.random.normal(key)
        return {"y": unlowerable(w * item["x"] + shift + noise), "name": item["name"], "key": key}

    key, w = jax.random.key(0), jax.device_put(np.float16(2), jax.NamedSharding(MESH, PartitionSpec()))
    items = [{"x": ITEMS[0].astype(np.float64), "name": "a"}, {"x": 3.0, "name": "b"}]
    with one_warning():
        got = mapping(fn, in_axes=(None, 0))(w, items, rs.PerItem(key), shift=1)
    for index, (item, result) in enumerate(zip(items, got)):
        assert_same(result, eqx.filter_jit(fn)(np.float16(2), item, jax.random.fold_in(key, index), shift=1), 1e-3)


def test_a_function_may_read_strings():
    with one_warning():
        assert mapping(lambda item: unlowerable(item[0] * len(item[1])))([(1.0, "a"), (1.0, "abc")]) == [1, 3]


@pytest.mark.parametrize("reduce", ["sum", "mean", "weighted"])
def test_reductions_and_their_gradients(reduce):
    def fn(w, x):
        return (loss(w, x), w * x.shape[0]) if reduce == "weighted" else loss(w, x)

    def whole(w):
        total = sum(loss(w, x) for x in ITEMS[:3])
        return total / {"sum": 1, "mean": 3, "weighted": 12 * w}[reduce]

    w = jnp.float32(0.5)
    want = jax.jit(jax.value_and_grad(whole))(w)
    with one_warning():
        assert_same(mapping(fn, in_axes=(None, 0), reduce=reduce)(w, ITEMS[:3]), want[0])
    with one_warning():
        step = rs.value_and_grad(lambda w, x: (fn(w, x), 2 * x), reduce=reduce, has_aux=True, mesh=MESH)
        (value, aux), gradient = step(w, ITEMS[:3])
    assert_same((value, gradient, aux), (*want, [2 * x for x in ITEMS[:3]]))


def test_every_out_and_a_batch():
    fn, want = lambda x: unlowerable(x.sum()), [x.sum() for x in ITEMS]
    batch = rs.pack(ITEMS, mesh=MESH, capacity=6)
    with one_warning():
        result = rs.map(fn)(batch)
        assert_same(rs.unpack(result), want)
        assert result.capacity == 6 and type(rs.unpack(result)[0]) is np.ndarray
        assert_same(rs.unpack(rs.map(fn, mesh=MESH, out="batch")(ITEMS)), want)
        assert_same(jnp.stack(rs.map(fn, out="jax")(batch)), np.stack(want))
        assert isinstance(rs.map(fn, mesh=MESH)([jnp.asarray(ITEMS[0])])[0], jax.Array)
    with one_warning():
        assert_same(rs.map(fn, out="stack")(batch), np.stack(want))


def test_results_that_cannot_be_added_up_are_refused():
    mapped = mapping(unlowerable, reduce="sum")
    with one_warning():
        mapped(ITEMS[:1])
    with pytest.raises(rs.RaggedError, match="one shape"):
        mapped([ITEMS[0], ITEMS[0][:1]])


def test_trees():
    fn, tree = lambda x: unlowerable(2 * x), {"a": ITEMS[0], "b": ITEMS[1], "name": "kept"}
    want = {**tree, "a": 2 * ITEMS[0], "b": 2 * ITEMS[1]}
    with one_warning():
        assert_same(rs.tree_map(fn, tree, mesh=MESH), want)
        assert_same(rs.unpack(rs.tree_map(fn, rs.pack_tree(tree, mesh=MESH))), want)
        assert_same(rs.unpack(rs.tree_map(fn, tree, mesh=MESH, out="batch")), want)


def test_manual_padding():
    with one_warning():
        got = mapping(lambda x: rs.Padded(unlowerable(x.data), (x.shape[0] - 1,)), padding="manual")(ITEMS[:2])
    assert_same(got, [x[:-1] for x in ITEMS[:2]])


@pytest.mark.parametrize("picky", [untraceable, unlowerable], ids=["trace", "lowering"])
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_list_under_the_callers_transformation(transform, picky):
    def fn(w, x):
        return picky((w * x).sum())

    mapped = mapping(fn, in_axes=(None, 0))
    with one_warning():
        got = transform(lambda w: sum(mapped(w, ITEMS[:2])))(1.0)
    assert_same(got, ITEMS[0].sum() + ITEMS[1].sum())


def test_a_traced_batch_is_refused_with_the_way_out():
    mapped = mapping(loss, in_axes=(None, 0), reduce="sum")
    with pytest.raises(rs.RaggedError, match=r"No manual axes.*Map outside jit"):
        jax.jit(mapped)(1.0, rs.pack(ITEMS, mesh=MESH))


def test_fallback_error_raises_with_the_cause():
    mapped = mapping(loss, in_axes=(None, 0), fallback="error")
    for call in (mapped, mapped, mapped.plan):
        with pytest.raises(rs.RaggedError, match=r"device program.*No manual axes"):
            call(1.0, ITEMS[:1])


def test_a_function_with_a_shard_map_of_its_own():
    fn = jax.shard_map(lambda x: jax.lax.psum(x, "data"), mesh=mesh_of(4), in_specs=jax.P("data"), out_specs=jax.P())
    items = randoms((4,), (8,))
    with one_warning("mesh"):
        assert_same(mapping(fn)(items), loop(fn, items))


def test_lineax_runs_even_unexpanded(monkeypatch):
    lx = require("lineax")
    monkeypatch.setattr(foreign, "definition", lambda _: None)
    with one_warning("ValueError"):
        fit = mapping(lambda t: lx.linear_solve(lx.MatrixLinearOperator(jnp.vander(t, 2)), 2 * t + 1, lx.QR()).value)
        np.testing.assert_allclose(fit(ITEMS[:2]), [[2, 1]] * 2, atol=1e-4)


def test_ordered_prints_come_in_the_items_order(capsys):
    with one_warning("ordered effects"), compiles() as seen:
        mapping(lambda x: jax.debug.print("{}", x, ordered=True))([np.arange(n) for n in (3, 1, 3, 2)])
    jax.effects_barrier()
    assert capsys.readouterr().out == "[0 1 2]\n[0]\n[0 1 2]\n[0 1]\n" and len(seen) == 3


@pytest.mark.parametrize("devices", [1, 2])
def test_ordered_callbacks_come_in_the_items_order(devices):
    calls = []

    def ticket(x):
        return io_callback(lambda _: calls.append(0) or np.int32(len(calls)), jnp.int32(0), x.sum(), ordered=True)

    mapped = mapping(ticket, mesh=mesh_of(devices), padding="none")
    assert mapped.plan(ITEMS).device_of == [0] * 4 and not calls
    with one_warning("ordered effects"):
        assert mapped(ITEMS) == [1, 2, 3, 4]


def test_a_custom_rule_that_holds_a_callback_is_kept():
    reverse = jax.custom_vjp(lambda x: jax.debug.callback(lambda: None, ordered=True) or x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    total = rs.map(lambda w, x: reverse(w * x).sum(), in_axes=(None, 0), reduce="sum", mesh=mesh_of(1))
    with pytest.warns(rs.FallbackWarning, match="ordered effects"):
        assert jax.grad(total)(1.0, [np.ones(2, np.float32), np.ones(3, np.float32)]) == -5


def test_a_traced_batch_warns_that_it_cannot_keep_the_order():
    def fn(x):
        jax.debug.print("", ordered=True)
        return x.sum()

    with pytest.warns(rs.FallbackWarning, match="not come in the items' order"):
        jax.jit(rs.map(fn)).lower(rs.pack(ITEMS[:1], mesh=mesh_of(1)))
    with pytest.raises(rs.RaggedError, match=r"ordered effects.*Map outside jit"):
        jax.jit(rs.map(fn)).lower(rs.pack(ITEMS[:1], mesh=MESH))


@pytest.mark.parametrize("devices", [1, 3])
def test_a_traced_batch_refuses_a_callback_whose_order_may_change_results(devices):
    numbered = rs.map(lambda x: io_callback(lambda _: np.int32(0), jnp.int32(0), x.sum(), ordered=True))
    with pytest.raises(rs.RaggedError, match=r"ordered effects.*Map outside jit"):
        jax.jit(numbered)(rs.pack(ITEMS, mesh=mesh_of(devices)))


@pytest.mark.parametrize("fallback", ["warn", "error"])
def test_an_error_of_the_loop_surfaces_and_is_not_remembered(fallback):
    def no_pairs(ctx):
        if ctx.avals_in[0].shape == (2,):
            raise KeyError("No pairs.")

    mapped = mapping(identity(check_lowering=no_pairs), padding="none", fallback=fallback)
    with pytest.raises(KeyError, match=r"(?s)No pairs.*item 1"):
        mapped(ITEMS[:2])
    assert_same(rs.unpack(mapped(rs.pack(ITEMS[:1], padding="none", mesh=MESH))), ITEMS[:1])


def test_an_error_at_run_time_names_the_item():
    mapped = mapping(lambda x: unlowerable(eqx.error_if(x, x > 1, "Too large.")))
    with one_warning(), pytest.raises(Exception, match=r"(?s)Too large.*running item 2"):
        mapped([0.0, 1.0, 2.0, 0.0])


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["plain", "grad"])
def test_an_error_at_run_time_is_no_cause(transform):
    calls = []

    def fn(w, x):
        count = jax.pure_callback(lambda _: calls.append(0) or np.int32(1), jnp.int32(0), x)
        return eqx.error_if(w * x, count > 0, "Always.")

    mapped = mapping(fn, in_axes=(None, 0), reduce="sum", mesh=mesh_of(1))
    with pytest.raises(Exception, match="Always"):
        jax.block_until_ready(transform(lambda w: mapped(w, [1.0]))(1.0))
    assert len(calls) == 1


def test_nothing_runs_twice_if_only_a_later_program_fails():
    calls = []

    def fn(x):
        jax.debug.callback(lambda x: calls.append(len(x)), x)
        return unlowerable(x) if x.shape[0] == unfit else x

    for unfit in (5, 2):  # noqa: B007
        with one_warning():
            mapping(fn, padding="none", buckets=1)(ITEMS[:2])
    jax.effects_barrier()
    assert sorted(calls) == [2, 2, 5, 5]


def test_running_out_of_memory_is_no_cause():
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with mock.patch.object(Executable, "compile", side_effect=error), pytest.raises(type(error)):
        mapping(jnp.sum)(ITEMS)
