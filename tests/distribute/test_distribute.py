"""`distribute`, the balance behind it, and the example and benchmark of inverse roots."""

import contextlib
import gc
import itertools
import json
import re
import runpy
import sys
import types
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import raggedshard as rs
from bench.studies import roots
from raggedshard._core.cache import Cache
from raggedshard._distribute import distribute as module
from raggedshard._plan.balance import owners_of
from raggedshard._run.engine import Engine
from tests.helpers import assert_same, compiles, mesh_of, randoms
from tests.test_examples import ROOT

WIDTHS = np.geomspace(8, 1024, 40).round().astype(int).tolist()


def grid(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices()[:4])


def mixed(a, b):
    def powers():
        return lax.fori_loop(0, 2, lambda _, x: x @ a, a)

    return [lambda: jnp.tanh(a @ a), lambda: {"sum": (b * b).sum(), "top": b.argmax()}, powers]


def in_a_loop(thunks):
    return [thunk() for thunk in thunks]


def loss(spread, a, b):
    first, second, third = spread(mixed(a, b))
    return (first * third).sum() * second["sum"]


def can_beat(costs, devices, limit):
    """Whether any assignment keeps every load below `limit`, by trying all that differ."""
    states = {(0.0,) * devices}
    for cost in sorted(costs, reverse=True):
        grown = ((*s[:d], s[d] + cost, *s[d + 1 :]) for s in states for d in range(devices) if s[d] + cost < limit)
        states = {tuple(sorted(state)) for state in grown}
    return bool(states)


def least_load(costs, devices):
    return max(max(costs), sum(costs) / devices)


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_roots_equal_the_loop_on_every_device(devices):
    matrices = roots.make_matrices([8, 21, 8, 21])
    got = rs.distribute([partial(roots.eigh, a) for a in matrices], mesh=mesh_of(devices))
    assert_same(got, list(map(roots.eigh, matrices)))
    assert all(x.sharding.is_fully_replicated and len(x.sharding.device_set) == devices for x in got)


def test_results_of_any_kind_keep_their_bits():
    odd = np.array([0x7FC00123, 0xFF800001, 0x80000000, 1, 0x7F800000], np.uint32).view(np.float32)
    arrays = [odd, odd.view(np.uint16).view(jnp.bfloat16), odd[:4].view(np.complex64), np.array([True, False])]
    arrays += [np.array([-8, 7], jnp.int4), np.array(-3, np.int8), np.zeros((0, 3), np.float16)]
    keys, statics = jax.random.split(jax.random.key(0)), ["text", {1, 2}, 3, None, len]
    *got, (new_keys, kept), weak = rs.distribute(
        [*(partial(jnp.asarray, x) for x in arrays), lambda: (keys, statics), lambda: jnp.asarray(2.0)], mesh=mesh_of(3)
    )
    for result, array in zip(got, arrays, strict=True):
        for shard in result.addressable_shards:
            data = np.asarray(shard.data)
            assert (data.dtype, data.shape, data.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert_same(new_keys, keys)
    assert kept == statics and type(kept[2]) is int and weak.weak_type
    assert rs.distribute([]) == [] and rs.distribute(iter([lambda: None, lambda: "x"])) == [None, "x"]


def test_each_thunk_runs_once():
    seen = []
    rs.distribute([lambda i=i: jax.debug.callback(lambda i: seen.append(int(i)), i) for i in range(5)], mesh=mesh_of(3))
    jax.effects_barrier()
    assert sorted(seen) == list(range(5))


def owners_seen(works, devices, **options):
    """Which device ran each thunk. The work is counted, and then dropped by the compiler."""

    def body():
        thunks = [lambda work=work: (work(), lax.axis_index("data"))[1] for work in works]
        return jnp.stack(rs.distribute(thunks, axis_name="data", **options))

    return np.asarray(jax.jit(jax.shard_map(body, mesh=mesh_of(devices), in_specs=(), out_specs=P()))())


@pytest.mark.parametrize("devices", [3, 8])
def test_forty_factorisations_are_balanced_as_cubes(devices):
    owners = owners_seen(
        [lambda n=n: lax.linalg.cholesky(lax.full((n, n), 1.0), symmetrize_input=False) for n in WIDTHS], devices
    )
    cubes = np.array(WIDTHS, float) ** 3
    assert np.bincount(owners, cubes).max() <= 1.05 * least_load(cubes, devices)


@pytest.mark.parametrize("devices", [3, 8])
def test_tree_map_balances_them_across_its_programs(devices, monkeypatch):
    plans = []
    monkeypatch.setattr(Engine, "launch", lambda _, prepared, *rest: plans.append(prepared.plan.report) or 1 / 0)
    with pytest.raises(ZeroDivisionError):  # Planned as for a real call, and stopped before it compiles.
        rs.tree_map(roots.eigh, [np.empty((n, n), np.float32) for n in WIDTHS], padding="none", mesh=mesh_of(devices))
    cubes = np.array(WIDTHS, float) ** 3
    assert np.bincount(plans[0].device_of, cubes).max() <= 1.05 * least_load(cubes, devices)


def test_given_costs_replace_counted_ones():
    owners = owners_seen([lambda: None] * 5, 2, cost=[3, 3, 2, 2, 2])
    assert np.bincount(owners, [3, 3, 2, 2, 2]).tolist() == [6, 6]


def test_no_assignment_is_five_percent_better():
    rng = np.random.default_rng(0)
    for devices, extra, _ in itertools.product((2, 3, 4), (1, 2, 3), range(30)):
        costs = rng.integers(10, 40, 2 * devices + extra).astype(float)
        planned = rs.plan([(int(cost),) for cost in costs], devices=devices).device_of
        for owners in (owners_of(costs.tolist(), devices), planned):
            assert not can_beat(costs, devices, np.bincount(owners, costs).max() / 1.05), costs


def test_new_values_compile_nothing_and_are_never_stale():
    table = np.ones(4, np.float32)

    def thunks(seed):
        a, b = randoms((3, 3), (4,), seed=seed)
        on_device, scalar = jax.device_put(b), np.array(seed, np.float32)
        table[:] = seed
        closed = [lambda: jax.nn.relu(on_device) * table, jax.jit(lambda: jnp.sin(b)), lambda: on_device * (seed + 0.5)]
        return [*mixed(a, b), partial(jnp.add, a, scalar), partial(jnp.linalg.solve, a, a[0]), *closed]

    rs.distribute(thunks(1), mesh=mesh_of(2))
    fresh = thunks(2)
    with compiles() as seen:
        got = rs.distribute(fresh, mesh=mesh_of(2))
    assert not seen
    assert_same(got, jax.jit(lambda: in_a_loop(fresh))())


def test_programs_that_differ_only_deep_inside_are_told_apart():
    x = np.arange(3, dtype=np.float32)

    def looped(step, steps=2):
        return np.asarray(rs.distribute([lambda: lax.fori_loop(0, steps, step, x)], mesh=mesh_of(1))[0])

    def adding(table):
        return jax.jit(lambda _, y: y + table)

    assert_same([looped(lambda _, y, c=c: y * c) for c in (2.0, 3.0)], [4 * x, 9 * x])
    assert_same(looped(lambda _, y: y * 2.0, 3), 8 * x)
    assert_same([looped(adding(jax.device_put(c * x))) for c in (1, 2)], [3 * x, 5 * x])


def test_old_programs_and_arrays_are_let_go(monkeypatch):
    monkeypatch.setattr(module, "_programs", Cache(1))
    x = jax.device_put(np.ones(2, np.float32))
    with compiles() as seen:
        for fn in (jnp.sin, jnp.sin, jnp.cos, jnp.sin):
            rs.distribute([partial(fn, x)], mesh=mesh_of(1))
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert len(seen) == 3 and alive() is None


@pytest.fixture(scope="module")
def problem():
    a, b = randoms((4, 4), (6,))
    return (
        a,
        b,
        jax.jit(lambda a, b: in_a_loop(mixed(a, b)))(a, b),
        jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)(in_a_loop, a, b),
    )


@pytest.mark.parametrize(
    ("kind", "ambient"), [(AxisType.Auto, True), (AxisType.Explicit, False), (AxisType.Explicit, True)]
)
def test_sharded_operands_eagerly_under_jit_and_with_gradients(problem, kind, ambient):
    a, b, results, gradients = problem
    mesh = grid(kind)
    a, b = jax.device_put((a, b), (NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))))
    spread = partial(rs.distribute, mesh=None if ambient else mesh)
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        assert_same(spread(mixed(a, b)), results)
        assert_same(jax.jit(lambda a, b: spread(mixed(a, b)))(a, b), results)
        assert_same(jax.jit(jax.grad(partial(loss, spread), (0, 1)))(a, b), gradients)


def test_gradients_without_jit_keep_custom_rules_and_skip_what_is_unused():
    def total(x):
        endless = partial(lax.while_loop, lambda y: y < 9, lambda y: y + 1, x)  # It has no reverse mode.
        flipped = jax.custom_gradient(lambda y: (y, jnp.negative))
        return sum(rs.distribute([lambda: flipped(x), lambda: x**3, endless], mesh=mesh_of(2))[:2])

    assert jax.grad(total)(2.0) == 11


@pytest.mark.parametrize(("axis_name", "checked"), [("y", True), (("x", "y"), True), (("y", "x"), False)])
def test_inside_shard_map(problem, axis_name, checked):
    a, b, results, gradients = problem
    spread = partial(rs.distribute, axis_name=axis_name)
    mapped = partial(jax.shard_map, mesh=grid(), in_specs=P(), out_specs=P(), check_vma=checked)
    assert_same(jax.jit(mapped(lambda a, b: spread(mixed(a, b))))(a, b), results)
    assert_same(jax.jit(jax.grad(mapped(partial(loss, spread)), (0, 1)))(a, b), gradients)


@pytest.mark.parametrize("checked", [True, False])
def test_a_varying_operand_is_read_on_the_owner(checked):
    def body(x):
        return rs.distribute([lambda: x**2, lambda: x**3], cost=[2, 1], axis_name="y")

    mapped = jax.shard_map(body, mesh=grid(), in_specs=P("x", "y"), out_specs=P("x"), check_vma=checked)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: sum(mapped(x)).sum()))(np.array([[1.0, 2], [3, 4]]))
    assert value == 1 + 8 + 9 + 64 and gradient.tolist() == [[2, 12], [6, 48]]


def test_inside_pmap(problem):
    a, b, results, gradients = problem

    def step(_, a, b):
        spread = partial(rs.distribute, axis_name="i")
        return spread(mixed(a, b)), jax.grad(partial(loss, spread), (0, 1))(a, b)

    got = jax.pmap(step, "i", in_axes=(0, None, None))(np.zeros(3), a, b)
    assert_same(got, jax.tree.map(lambda x: np.stack([x] * 3), (results, gradients)))


@pytest.mark.parametrize("order", [1, 2])
def test_inside_pmap_each_device_gets_the_gradient_of_its_own_loss(order):
    def step(run, w, x):
        def total(w):
            first, second = run([lambda: jnp.sin(w), lambda: w**3])
            return (first * x).sum() + (second * x).sum() ** 2

        return jax.grad(total if order == 1 else lambda w: jax.grad(total)(w) @ x)(w)

    w, x = randoms((2,), (3, 2))
    spread = jax.pmap(partial(step, partial(rs.distribute, axis_name="i")), "i", in_axes=(None, 0))
    plain = jax.jit(jax.vmap(partial(step, in_a_loop), (None, 0)))
    for data in (x, x[[0, 0, 0]]):
        assert_same(spread(w, data), plain(w, data))


def test_teams_whose_losses_differ_and_agree_run_side_by_side():
    def body(w, x):
        return jax.grad(lambda w: rs.distribute([lambda: w**2], axis_name="y")[0] * x[0, 0])(w)[None, None]

    mapped = jax.shard_map(body, mesh=grid(), in_specs=(P(), P("x", "y")), out_specs=P("x", "y"), check_vma=False)
    assert jax.jit(mapped)(3.0, np.array([[1.0, 1], [2, 4]])).tolist() == [[6, 6], [12, 24]]


def inside(body, spec=P()):  # noqa: B008
    return jax.jit(jax.shard_map(body, mesh=mesh_of(2), in_specs=spec, out_specs=P()))


def meets_a_varying_value(w):
    body = lambda w, x: rs.distribute([lambda: (w * x).sum()], axis_name="data")[0]
    return inside(body, (P(), P("data")))(w, np.ones(2))


ONE = [lambda: jnp.ones(2)]
BAD = {
    "got a function": lambda: rs.distribute(ONE[0]),
    "Thunk 1 is a ndarray, not a function": lambda: rs.distribute([*ONE, np.ones(2)]),
    "cost has length 2, but there are 1 thunks": lambda: rs.distribute(ONE, cost=[1, 2]),
    "cost must be a list": lambda: rs.distribute(ONE, cost=len),
    "cost of thunk 1 is nan": lambda: rs.distribute(ONE * 2, cost=np.array([1, np.nan])),
    "cost of thunk 0 is -1": lambda: rs.distribute(ONE, cost=[-1]),
    "cost is traced": lambda: jax.jit(lambda c: rs.distribute(ONE, cost=[c]))(1.0),
    "mesh must be": lambda: rs.distribute(ONE, mesh=2),
    "not both": lambda: rs.distribute(ONE, mesh=mesh_of(2), axis_name="data"),
    "leave it out": lambda: rs.distribute(ONE, axis_name="data"),
    r"'dada'.*\('data',\)": lambda: inside(lambda _: rs.distribute(ONE, axis_name="dada"))(0),
    "needs axis_name": lambda: inside(lambda _: rs.distribute(ONE))(0),
    "inside a mapping": lambda: rs.map(lambda _: rs.distribute(ONE))([1.0]),
    "Thunk 1 needs several devices, for 'shard_map'": lambda: rs.distribute([*ONE, lambda: rs.distribute(ONE)]),
    "Thunk 0 needs several devices, for 'psum": lambda: inside(
        lambda x: rs.distribute([lambda: lax.psum(x, "data")], axis_name="data"), P("data")
    )(np.ones(2)),
    "jax.Ref in thunk 0": lambda: rs.distribute([partial(jax.new_ref(np.ones(2)).__getitem__, 0)]),
    "Forward-mode": lambda: jax.jvp(lambda x: rs.distribute([lambda: 2 * x]), [1.0], [1.0]),
    "derivative of thunk 0.*pcast": lambda: jax.grad(meets_a_varying_value)(1.0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(rs.RaggedError, match=message):
        BAD[message]()


def test_a_thunk_that_raises_is_named():
    with pytest.raises(TypeError, match="while tracing thunk 1"):
        rs.distribute([*ONE, lambda: jnp.ones(2) @ jnp.ones(3)])


def test_the_shampoo_example_matches_the_loop(monkeypatch, capsys):
    # The suite has its devices already.
    monkeypatch.setitem(sys.modules, "common", types.SimpleNamespace(set_up_jax=lambda: None))
    runpy.run_path(str(ROOT / "docs/examples/shampoo.py"), run_name="__main__")
    differences = re.findall(r"^rs\.\w+ +(\S+) from the loop", capsys.readouterr().out, re.MULTILINE)
    assert len(differences) == 2 and all(float(difference) <= 1e-3 for difference in differences)


def test_the_benchmark_checks_and_times_every_contender(tmp_path, capsys):
    roots.run(roots.parse(["--quick", "--json", str(tmp_path / "roots.json")]))
    rows, printed = json.loads((tmp_path / "roots.json").read_text())["rows"], capsys.readouterr().out
    assert len({(row["method"], row["contender"]) for row in rows}) == 10
    assert all(row["median_seconds"] > 0 and row["contender"] in printed for row in rows)
    matrices = roots.make_matrices([8])
    assert_same(roots.newton(*matrices), roots.eigh(*matrices))
