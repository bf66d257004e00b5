"""`rs.map`: its arguments, options and results."""

import concurrent.futures
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, floats, loop, mesh_of, padded_items, randoms, run_padded

ROWS = randoms(*((n, 3) for n in (5, 2, 9, 4, 4, 7, 1)))


def centre(x):
    return x - x.mean(0)


def test_import_changes_no_setting_and_starts_no_backend():
    code = (
        "import jax; from jax._src import xla_bridge; before = dict(jax.config.values); import raggedshard;"
        "assert {k: jax.config.values[k] for k in before} == before; assert not xla_bridge._backends"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("padding", ["auto", "none"])
def test_results_come_in_input_order(devices, padding):
    got = rs.map(centre, mesh=mesh_of(devices), padding=padding, buckets=2)(ROWS)
    assert all(type(result) is np.ndarray for result in got)
    assert_same(got, loop(centre, ROWS))


def test_output_follows_the_input_or_the_option():
    mean = lambda x: x.mean(0)
    expected, on_device = loop(mean, ROWS), jax.device_put(ROWS)
    for items, out, kind in [
        (on_device, None, jax.Array),
        (ROWS, "jax", jax.Array),
        (on_device, "numpy", np.ndarray),
        (rs.pack(ROWS), "numpy", np.ndarray),
    ]:
        got = rs.map(mean, out=out, buckets=2)(items)
        assert all(isinstance(result, kind) for result in got)
        assert_same(got, expected)
    assert_same(rs.map(mean, out="stack", buckets=2)(ROWS), jnp.stack(expected))
    assert_same(rs.unpack(rs.map(mean, out="batch", buckets=2)(ROWS)), expected)
    assert_same(rs.unpack(rs.map(mean)(rs.pack(ROWS, buckets=2))), expected)


def test_stack_takes_a_slice_that_is_fixed_for_these_items():
    items = [x for x in ROWS if len(x) > 2]
    assert_same(run_padded(lambda x: x[:2], items, out="stack"), np.stack([x[:2] for x in items]))


def test_in_axes_keywords_and_rows():
    def fn(scale, x, y, z, *, shift, negate):
        return (-1 if negate else 1) * scale * x.sum() + y.sum() * z + shift

    ys, zs = np.arange(21.0).reshape(7, 3), list(range(7))
    got = rs.map(fn, in_axes=(None, 0), buckets=2)(floats(1, 2), ROWS, ys, zs, shift=np.float64(3), negate=True)
    assert_same(
        got,
        [jnp.asarray(fn(floats(1, 2), *item, shift=3, negate=True)) for item in zip(ROWS, jnp.asarray(ys), zs)],
    )


def test_pytree_items_of_several_kinds_run_as_one_program():
    items = [{"x": x, "k": len(x)} for x in ROWS] + [(x[:, 0].astype(np.int32), 0.5) for x in ROWS] + [True, {}]
    fn = lambda item: jax.tree.map(lambda leaf: jnp.mean(leaf) * 2, item)
    expected = [jax.jit(fn)(item) for item in items]
    with compiles() as seen:
        got = rs.map(fn, buckets=2, fallback="error")(items)
    assert len(seen) == 1
    assert_same(got, expected)


def test_each_kind_is_traced_once():
    traced = []
    mapped = rs.map(lambda x: traced.append(x.dtype) or x.mean())
    for seed in range(3):
        mapped([*randoms((3 + seed,), (8,), (50 * seed + 1,)), *(np.arange(n + seed) for n in (2, 5))])
    assert traced == [np.float32] * 4 + [np.int32] * 3  # With a plain trace for each witness.


def test_python_numbers_are_weak_outside_modules_and_static_inside():
    class Power(eqx.Module):
        x: jax.Array
        times: int

    half = np.ones(2, jnp.bfloat16)
    assert rs.map(lambda x, k: x * k)([half], [2.0])[0].dtype == jnp.bfloat16
    got = rs.map(lambda p: sum(p.x for _ in range(p.times)))([Power(floats(1), 2), Power(floats(1, 2), 3)])
    assert_same(got, [floats(2), floats(3, 6)])


def test_static_values_that_python_finds_equal_are_told_apart():
    mapped = rs.map(lambda x, k: 1 / (x * k) if isinstance(k, float) else x * k, in_axes=(0, None))
    got = [mapped([np.int32(1)], k)[0].item() for k in (0, 0.0, -0.0)]
    assert got == [0, np.inf, -np.inf]


def test_strings_pass_through_without_new_traces_unless_they_are_read():
    items = [{"x": x, "name": f"photo {i}"} for i, x in enumerate(ROWS)]
    traced = []
    got = rs.map(lambda item: traced.append(1) or (item["name"], item["x"].sum()), buckets=2)(items)
    assert [name for name, _ in got] == [item["name"] for item in items] and len(traced) == 4  # 3 are witnesses.
    reads = lambda item: item["x"].sum() * (item["name"] == "photo 2")
    assert_same(rs.map(reads)(items), loop(reads, items))
    with pytest.raises(rs.RaggedError, match="reads a string"):
        rs.map(reads)(rs.pack(items))


@pytest.mark.parametrize("devices", [1, 2, 8])
@pytest.mark.cpu_profile
def test_noise_is_the_loops_on_any_device_count(devices):
    key, items = jax.random.key(3), [np.zeros(n, np.float32) for n in range(1, 9)]
    noisy = lambda x, key: x + jax.random.normal(key, x.shape)
    expected = loop(noisy, items, [jax.random.fold_in(key, i) for i in range(8)])
    mapped = rs.map(noisy, mesh=mesh_of(devices), buckets=rs.Buckets([(11,)]), fallback="error")
    assert_same(mapped(items, rs.PerItem(key)), expected, 0)
    assert_same(mapped(items, key=rs.PerItem(key)), expected, 0)


@pytest.mark.parametrize("max_bytes", [2**28, 100])
def test_reductions(max_bytes):
    options = {"buckets": 2, "mesh": mesh_of(3), "max_bytes": max_bytes}
    fn = lambda x: {"mean": x.mean(0), "positive": (x > 0).any(), "rows": x.shape[0]}
    total = {"mean": sum(x.mean(0) for x in ROWS), "positive": np.int32(7), "rows": np.int32(32)}
    assert_same(rs.map(fn, reduce="sum", **options)(ROWS), total)
    assert_same(rs.map(fn, reduce="mean", **options)(ROWS), jax.tree.map(lambda x: np.float32(x / 7), total))
    weighted = rs.map(lambda x: (x.sum(0), x.shape[0]), reduce="weighted", **options)(ROWS)
    assert_same(weighted, np.concatenate(ROWS).mean(0))


def test_reductions_accumulate_in_float32_and_give_zero_for_nothing():
    assert rs.map(jnp.sum, reduce="sum", mesh=mesh_of(1))([np.ones(1, jnp.bfloat16)] * 4096) == 4096
    assert rs.map(jnp.sum, reduce="mean")([]) == 0
    assert rs.map(lambda x: (x.sum(), 0), reduce="weighted", buckets=1)(ROWS) == 0


def test_many_small_items_share_tiles():
    items = randoms(*((n,) for n in np.random.default_rng(0).integers(1, 30, 3001)))
    mapped = rs.map(lambda x: (x.mean(), x[::-1]), buckets=4, mesh=mesh_of(3))
    assert max(cell.tile for cell in mapped.plan(items)._parts[0].cells) > 8
    assert_same(mapped(items), [(x.mean(), x[::-1]) for x in items])
    assert_same(rs.map(jnp.mean, reduce="mean", buckets=4)(items), np.mean([x.mean() for x in items]))


def test_max_bytes_bounds_each_launch_and_all_share_a_program(monkeypatch):
    from raggedshard._run import engine

    held, send = [], engine.send

    def spy(items, layout, placement, *rest):
        held.append((placement.counts @ [cell.record.nbytes for cell in layout.cells]).max())
        return send(items, layout, placement, *rest)

    monkeypatch.setattr(engine, "send", spy)
    items = randoms(*((n, 3) for n in range(1, 60)))
    with compiles() as seen:
        got = rs.map(centre, max_bytes=2000, buckets=3, mesh=mesh_of(2))(items)
    assert len(held) > 4 and max(held) <= 2000 and len(seen) == 1
    assert all(x.base is None and not x.flags.writeable for x in got)  # None keeps a launch's slab alive.
    assert_same(got, [centre(x) for x in items])


def test_exact_shapes_go_at_most_buckets_to_a_program_and_stay_there():
    mapped, items = rs.map(lambda x: x * 3, padding="none", buckets=3), randoms(*((n,) for n in range(1, 8)))
    with compiles() as seen:
        assert_same(mapped(items), [x * 3 for x in items])
        assert_same(mapped(items[5:0:-2]), [x * 3 for x in items[5:0:-2]])
    assert len(seen) == 3 and padded_items(mapped.plan(items), items) == 0


def test_manual_padding():
    def fn(x, scale):
        assert isinstance(x, rs.Padded) and x.data.shape == (12, 3) and scale.shape == ()
        mean = x.data.sum(0) / x.shape[0]
        return rs.Padded(jnp.where(x.mask, x.data - mean, 99).T, x.shape[::-1]), x.mask.sum() * scale

    mapped = rs.map(fn, padding="manual", buckets=rs.Buckets([(12, 3)]), mesh=mesh_of(3))
    assert_same(mapped(ROWS, [2] * 7), [(centre(x).T, np.int32(x.size * 2)) for x in ROWS])


def test_manual_results_may_have_lengths_that_depend_on_values():
    def positives(x):
        keep = (x.data > 0).ravel()
        return rs.Padded(x.data.ravel()[jnp.argsort(~keep)], (keep.sum(),))

    items = [*ROWS, -np.ones((3, 3), np.float32)]
    mapped = rs.map(positives, padding="manual", buckets=2)
    mapped.check(items)
    assert_same(mapped(items), [x[x > 0] for x in items])
    result = jax.jit(mapped)(rs.pack(items, buckets=2))
    assert_same(rs.unpack(rs.map(jnp.sum)(result)), [x[x > 0].sum() for x in items])


def test_pattern_fixes_the_signature_from_the_first_call():
    mapped = rs.map(lambda x, y: x.reshape(-1, 2, 3).sum(1) * y[:, None], pattern=("2*n, _", "n"), fallback="error")
    with compiles() as seen:
        for n in (4, 3, 5):
            x, y = randoms((2 * n, 3), (n,))
            assert_same(mapped([x], [y]), [x.reshape(-1, 2, 3).sum(1) * y[:, None]])
    assert len(seen) == 1


def test_relations_between_axes_are_kept_and_widened():
    fn = lambda item: (item[0][1:] * item[1]).mean()
    related = [tuple(randoms((n,), (n - 1,))) for n in (4, 9, 6)]
    mapped = rs.map(fn, buckets=1, fallback="error")
    assert_same(mapped(related), loop(fn, related))
    broken = [*related, tuple(randoms((7,), (1,)))]
    with pytest.warns(rs.FallbackWarning):
        assert_same(rs.map(fn, buckets=1)(broken), loop(fn, broken))
    assert_same(mapped(related), loop(fn, related))


@pytest.mark.parametrize(
    "items",
    [
        [],
        [ROWS[0]],
        [np.zeros((0, 3), np.float32), *ROWS],
        [np.float32(2), 3.0],
        [ROWS[2][::2, ::-1], ROWS[0].T.T],
    ],
    ids=["no items", "one item", "empty axis", "scalars", "not contiguous"],
)
def test_edge_cases_are_no_errors_and_inputs_stay_as_they_were(items):
    copies = [np.array(item) for item in items]
    frozen = [np.broadcast_to(item, np.shape(item)) if isinstance(item, np.ndarray) else item for item in items]
    fn = lambda x: (jnp.sum(x), x * 2)
    assert_same(rs.map(fn, buckets=2, fallback="error")(frozen), [jax.jit(fn)(item) for item in items])
    assert all(np.array_equal(a, b) for a, b in zip(items, copies))


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("data_axis", [None, "model", ("data", "model")])
@pytest.mark.cpu_only
def test_meshes(explicit, ambient, data_axis):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))
    (w,) = randoms((3, 4))
    fn = lambda w, x: jnp.tanh(x @ w).mean(0) @ w.T
    expected = np.stack([np.tanh(x @ w).mean(0) @ w.T for x in ROWS])
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P(None, "model")))
    options = {"buckets": 1, "data_axis": data_axis, "mesh": None if ambient else mesh}
    with jax.set_mesh(mesh if ambient else None):
        mapped = rs.map(fn, in_axes=(None, 0), out="stack", fallback="error", **options)
        assert max(mapped.plan(sharded, ROWS).device_of) == {None: 3, "model": 1}.get(data_axis, 6)
        assert_same(mapped(sharded, ROWS), expected)
        assert_same(np.asarray(jax.jit(mapped)(sharded, rs.pack(ROWS, capacity=8, **options)))[:7], expected)
        assert_same(jax.jit(mapped)(sharded, ROWS), expected)


def test_plan_runs_nothing():
    with compiles() as seen:
        plan = rs.map(lambda x: x @ x.T).plan(ROWS)
    assert not seen and len(plan.device_of) == len(ROWS)


def test_check_names_the_worst_item_and_leaf():
    rs.map(centre, buckets=2).check(ROWS)
    careless = lambda x: {"sum": x.data.sum(), "mean": x.data.mean()}
    with pytest.raises(rs.RaggedError, match=r"Item 1, leaf \['mean'\], differs from the plain loop"):
        rs.map(careless, padding="manual", buckets=1).check([np.ones(8), np.ones(2), np.ones(9)])


def test_one_mapping_from_eight_threads():
    mapped = rs.map(centre, buckets=2, mesh=mesh_of(2))
    batches = [randoms(*((n + seed, 3) for n in range(1, 9)), seed=seed) for seed in range(16)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(mapped, batches)), [[centre(x) for x in batch] for batch in batches])


def test_64_bit_mode():
    with jax.enable_x64():
        items = [np.arange(n) + 2**40 for n in (3, 8, 5)]
        assert_same(
            run_padded(lambda x: (x.max(), x[::-1].mean()), items),
            [(x.max(), x.mean()) for x in items],
            1e-12,
        )


def test_manual_kinds_may_differ_in_returning_a_padded():
    items = randoms((2,), (2, 3), (3,))
    got = rs.map(lambda x: x if x.data.ndim == 1 else x.data.sum(), padding="manual", buckets=1)(items)
    assert_same(got, [items[0], items[1].sum(), items[2]])


def test_stacking_items_that_agree_within_each_call():
    mapped = rs.map(lambda x: x * 2, out="stack", fallback="error")
    for n in (2, 3):
        assert_same(mapped([np.ones(n)] * 2), np.full((2, n), 2, np.float32))


def owner_of(array):
    return owner_of(array.base) if isinstance(array.base, np.ndarray) else array


def test_results_have_no_gaps_and_a_small_one_keeps_no_large_one_alive():
    items = randoms((30, 40), (50, 20), (40, 60), (45, 45))
    mapped = rs.map(lambda x: (x.sum(), x.T), buckets=1, mesh=mesh_of(2))
    for _ in range(2):  # The second call takes the shortcut.
        got = mapped(items)
        assert_same([turned for _, turned in got], [x.T for x in items])
        assert all(turned.flags.c_contiguous and owner_of(total).size <= len(items) for total, turned in got)
    assert all(x.flags.c_contiguous for x in rs.unpack(rs.pack(items, buckets=1)))
