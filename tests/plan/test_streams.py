"""A stream of sizes costs what its work costs: in compiles, steps and bytes."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import raggedshard as rs
from raggedshard._batch import planners
from raggedshard._core.cache import Cache
from raggedshard._plan.layout import table_length
from raggedshard._run.prepared import Prepared
from raggedshard._run.program.executable import Operands
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, profile, randoms

pytestmark = pytest.mark.slow

MIB = 2**20


def attend(x):
    return jax.nn.softmax(x @ x.T) @ x


def centre(x):
    return x - x.mean()


def blanks(shapes):
    """Items to plan for, which take no memory."""
    return [np.broadcast_to(np.float32(0), shape) for shape in shapes]


def launches_of(mapped, items):
    found = []
    with mock.patch.object(Prepared, "report", lambda prepared, *_, **__: found.extend(prepared.launches)):
        mapped.plan(items)
    return found


def program_bytes(launch):
    """What its program takes on a device, by the compiler's account. Nothing runs."""
    executable, layout = launch.executable, launch.executable.layout

    def rows(length, dtype):
        return jax.ShapeDtypeStruct((layout.devices, length), dtype, sharding=executable.data_mesh.by_device)

    slabs = {name: rows(length, name) for name, length in layout.slabs}
    operands = Operands(executable.result_lengths(launch.placement), [], rows(table_length(layout), np.int32), slabs)
    return total_bytes(executable.lower(operands))


def total_bytes(lowered):
    analysis = lowered.compile().memory_analysis()
    return analysis.argument_size_in_bytes + analysis.output_size_in_bytes + analysis.temp_size_in_bytes


def device_bytes(mapped, items):
    return max(map(program_bytes, launches_of(mapped, items)))


def owned_bytes(arrays):
    """Of the buffers that these keep alive."""
    owners = {}
    for array in arrays:
        while isinstance(array.base, np.ndarray):
            array = array.base
        owners[id(array)] = array
    return sum(owner.nbytes for owner in owners.values())


def small_items(rng, count=32):
    return randoms(*rng.integers(5, 200, count).tolist())


@pytest.mark.parametrize("options", [{}, {"buckets": 4}, {"buckets": rs.Buckets([(8, 8)])}], ids=str)
def test_items_that_are_long_along_different_axes_take_a_few_megabytes(options):
    items = [np.ones(shape, np.float32) for shape in [(50000, 3), (3, 50000), (4, 5)]]
    mapped = rs.map(jnp.sum, mesh=mesh_of(2), **options)
    assert list(map(float, mapped(items))) == [150000, 150000, 20]
    assert device_bytes(mapped, items) < 16 * MIB


@pytest.mark.cpu_profile
def test_a_spare_bucket_respects_the_memory_that_the_function_needs():
    mapped, items = rs.map(attend, mesh=mesh_of(2)), blanks([(8000, 8), (5, 8), (9, 8)])
    assert device_bytes(mapped, items) < 2 * (4 * 8000**2)  # The loop holds the scores once.


@pytest.mark.parametrize("kind", [None, "gpu"])
@pytest.mark.cpu_profile
def test_one_long_item_in_a_batch_takes_about_its_own_memory(kind):
    def loss(w, x):
        return jax.nn.dot_product_attention(*[(x @ w).reshape(-1, 12, 2)] * 3, is_causal=True).sum()

    w, *items = blanks([(3, 24), *((n, 3) for n in (*range(20, 198, 12), 1024))])
    with profile(kind) if kind else contextlib.nullcontext(), mock.patch.object(planners, "_planners", Cache(1)):
        batch = rs.pack(items, buckets=4, mesh=mesh_of(2))
        taken = total_bytes(rs.value_and_grad(loss).lower(w, batch))
    alone = 4 * (12 * 1024**2 * 4)  # Under plain `jit`, its gradient holds the scores three or four times, by version.
    assert taken < (3 if kind else 2) * alone


@pytest.mark.parametrize("alone", [False, True], ids=["among-others", "alone"])
@pytest.mark.parametrize("buckets", [4, rs.Buckets([(64,), (256,)])], ids=str)
@pytest.mark.cpu_profile
def test_an_outlier_runs_apart_and_is_forgotten(buckets, alone):
    rng, mapped = np.random.default_rng(0), rs.map(lambda x: centre(x), mesh=mesh_of(2), buckets=buckets)
    mapped(first := small_items(rng))
    before = launches_of(mapped, first)[0].executable
    items = [*small_items(rng, 31 * (not alone)), np.arange(10**7, dtype=np.float32) % 2]
    with compiles() as seen:
        got = mapped(items)
        later = mapped(first)
    assert len(seen) == 1 and [launch.executable for launch in launches_of(mapped, first)] == [before]
    assert_same(got, [np.asarray(x - x.mean()) for x in items])
    assert owned_bytes(later) <= 2 * sum(x.nbytes for x in later)


def test_a_few_small_results_do_not_keep_large_slabs_alive():
    mapped = rs.map(lambda x: centre(x), mesh=mesh_of(2), buckets=2)
    mapped(randoms(100_000, 60_001, 5))
    results = mapped(items := randoms(7, 5, 60))
    assert_same(results, loop(centre, items))
    assert owned_bytes(results) <= 2 * sum(x.nbytes for x in results) and not any(x.flags.writeable for x in results)


def test_the_slabs_of_a_mapping_shrink_once_their_room_has_cost_a_compile():
    rng, mapped = np.random.default_rng(0), rs.map(lambda x: centre(x), mesh=mesh_of(2))
    mapped.plan(blanks([9_000_001, 10**7]))
    layouts = [launches_of(mapped, small_items(rng))[0].executable.layout for _ in range(60)]
    assert layouts[0].nbytes > 40 * MIB and layouts[-1].nbytes < MIB and len(set(layouts)) <= 3


def test_the_slabs_of_packed_batches_shrink_but_not_between_regular_large_ones():
    rng, large = np.random.default_rng(0), [np.zeros((5 * 10**6, 2), np.float32)]

    def length(items):
        return rs.pack(items, mesh=mesh_of(2)).slabs["float32"].shape[1]

    def small():
        return [np.zeros((n, 2), np.float32) for n in rng.integers(5, 200, 32)]

    length(small())
    assert len({length(large if number % 4 == 0 else small()) for number in range(13)}) == 1
    assert [length(small()) for _ in range(20)][-1] < MIB


@pytest.mark.parametrize(
    "first, later",
    [
        ([(4,), (6,), (12,)], [(7,), (8,)]),
        ([(3, 3), (9, 9)], [(4, 7), (9, 2)]),
        ([(3, 4), (8, 9)], [(4, 7), (8, 2)]),
        ([(3, 6), (5, 10)], [(4, 7), (5, 2)]),
    ],
    ids=["even", "square", "offset", "double"],
)
def test_a_coincidence_in_the_first_call_costs_no_compile(first, later):
    mapped = rs.map(lambda x: centre(x), buckets=2, mesh=mesh_of(2))
    mapped(randoms(*first))
    with compiles() as seen:
        for x in randoms(*later):
            assert_same(mapped([x]), [x - x.mean()])
    assert not seen


@pytest.mark.parametrize(
    "fn, shapes",
    [(lambda x: x.reshape(-1, 2).sum(0), [4, 6, 12]), (lambda x: (x @ x).sum(), [(3, 3), (9, 9), (4, 4)])],
    ids=["even", "square"],
)
def test_a_relation_that_the_function_needs_is_still_relied_on(fn, shapes):
    items = randoms(*shapes)
    with compiles() as seen:
        got = rs.map(fn, buckets=1, mesh=mesh_of(2), fallback="error")(items)
    assert len(seen) == 1
    assert_same(got, loop(fn, items))


@pytest.mark.parametrize("first", [96, 48, 1])
@pytest.mark.parametrize("rest", [(), (3,)])
def test_given_buckets_are_used_from_the_first_item(first, rest):
    weights = np.ones((*rest, 2), np.float32)
    mapped = rs.map(lambda x: centre(x @ weights if rest else x), buckets=rs.Buckets([(96, *rest)]), mesh=mesh_of(2))
    with compiles() as seen:
        for x in randoms(*((n, *rest) for n in (first, 7, 96, 1, 50))):
            assert_same(mapped([x]), [centre(x @ weights if rest else x)])
    assert len(seen) == 1


def steps(fn, items):
    ((executable, _, placement),) = launches_of(rs.map(fn, mesh=mesh_of(2)), items)
    tiles = [executable._step(position, trace).tile for position, trace in enumerate(executable.traces)]
    return (-(-placement.counts // tiles)).sum()


def test_a_primitive_with_no_rule_is_tiled_where_no_axis_of_it_is_ragged():
    def tridiagonal(x):
        return lax.linalg.tridiagonal_solve(x[0].at[0].set(0), 9 + x[1], x[2].at[-1].set(0), x.T)

    items = randoms(*[(3, 3)] * 2000)
    for fn in (jnp.diag, tridiagonal, lambda x: jnp.linalg.qr(x)[1]):
        assert steps(fn, items) <= 2 * steps(jnp.trace, items) < 400
        assert_same(rs.map(fn, mesh=mesh_of(2))(items[:301]), loop(fn, items[:301]))


def _refuses_vmap(x):
    return lax.ragged_dot(x, jnp.ones((2, 3, 2)), jnp.array([1, 2]))


def _own_bits(x):
    return lax.rng_bit_generator(jnp.abs(100 * x.ravel()[:4]).astype(np.uint32), (2,))[1]


@pytest.mark.parametrize("fn", [_refuses_vmap, _own_bits])
def test_a_primitive_that_vmap_refuses_or_changes_still_runs_alone(fn):
    items = randoms(*[(3, 3)] * 300)
    assert steps(fn, items) == 300
    assert_same(rs.map(fn, mesh=mesh_of(2))(items), loop(fn, items))


def _drifting(rng, call):
    return [(int(n), 8) for n in rng.uniform(0.2, 1, 16) * 500 * 1.25 ** min(call, 48 - call)]


def _heavy_tailed(rng, _):
    return [(int(min(n, 3e7)), 8) for n in 5 * (1 + rng.pareto(0.5, 16))]


def _crossed(rng, _):
    return [tuple(rng.permutation([int(10 ** rng.uniform(1, 5.5)), rng.integers(2, 9)]).tolist()) for _ in range(16)]


@pytest.mark.parametrize("draw", [_drifting, _heavy_tailed, _crossed])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.cpu_profile
def test_any_stream_takes_few_programs_and_memory_in_proportion_to_its_data(draw, seed):
    """A program is held to the loop's memory for the largest item so far, and the data of its first call."""
    rng, mapped, programs = np.random.default_rng(seed), rs.map(lambda x: centre(x), mesh=mesh_of(2)), set()
    checked, largest = [], np.zeros(0, np.float32)
    for call in range(48):
        items = blanks(draw(rng, call))
        largest = max(largest, *items, key=np.size)
        for launch in launches_of(mapped, items):
            if (
                launch.executable not in programs and launch.executable.layout.nbytes > 16 * MIB
            ):  # Smaller: under the floor.
                allowed = 4 * (total_bytes(jax.jit(centre).lower(largest)) + sum(x.nbytes for x in items))
                checked.append(program_bytes(launch) <= allowed + 64 * MIB)
            programs.add(launch.executable)
    assert len(programs) <= 12 and checked and all(checked)


def distances(x):
    return jnp.abs(x[:, None] - x)


@pytest.mark.parametrize("longest", [4000, 21_000, 45_000])
def test_the_slabs_of_quadratic_results_follow_the_results(longest):
    mapped = rs.map(lambda x: distances(x), mesh=mesh_of(2))  # Its own function, so that it has no past.
    assert device_bytes(mapped, blanks([longest, 100, 200, 300])) < 1.6 * 4 * longest**2


def test_large_results_are_right_in_slabs_that_are_not_cleared_and_reuse_their_program():
    with packing():  # It fills them with NaN.
        mapped = rs.map(lambda x: (distances(x), x.argmax()), mesh=mesh_of(2), buckets=2)
        items = randoms(2500, 100, 3)
        assert_same(mapped(items), [(np.abs(x[:, None] - x), np.int32(x.argmax())) for x in items])
        with compiles() as seen:
            mapped(randoms(2400, 90, 90, 7))
    assert not seen


def test_a_traced_list_of_results_gathers_no_unused_room():
    items = randoms(1000, 10, 20, 30)
    mapped = rs.map(lambda w, x: w * distances(x), in_axes=(None, 0), mesh=mesh_of(8))
    compiled = jax.jit(lambda w: mapped(w, items)).lower(2.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * 1000**2  # Less than all eight slabs.
    wanted = [np.abs(x[:, None] - x) for x in items]
    assert_same(compiled(2.0), [2 * x for x in wanted])
    gradient = jax.grad(lambda w: sum(x.mean() for x in mapped(w, items)))(2.0)
    np.testing.assert_allclose(gradient, sum(x.mean() for x in wanted), rtol=1e-4)
