"""Under `jit`, a guard ends no run: every outcome that is known is served, and any other is traced when it comes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from raggedshard._batch import coverage
from raggedshard._core.sizes import Condition, all_hold, mul, sub, symbol
from raggedshard._run.branches import TraceTable
from raggedshard._run.program import program
from raggedshard._trace.disjunction import AnyCondition
from tests.helpers import assert_same, compiles, loop, mesh_of, packing, randoms, staged_traces, unmaskable

pytestmark = pytest.mark.slow

ONE_BUCKET = {"buckets": rs.Buckets([9]), "mesh": mesh_of(3)}


@pytest.fixture(autouse=True)
def no_coverages():
    coverage.coverages.cache_clear()


@pytest.fixture
def switches(monkeypatch):
    """Gains, for each loop that chooses item by item, its number of alternatives."""
    found, run = [], program._Loop.run_chosen
    spy = lambda self, *args: found.append(len(self.step.alternatives)) or run(self, *args)
    monkeypatch.setattr(program._Loop, "run_chosen", spy)
    return found


def rows(*lengths):
    return randoms(*((n,) for n in lengths))


def pack(*lengths):
    return rs.pack(rows(*lengths), capacity=4, **ONE_BUCKET)


def loader(items, **options):
    return list(rs.Loader(items, batch_size=2, shapes=[x.shape for x in items], prefetch=0, **ONE_BUCKET | options))


def run_all(step, batches, count):
    with compiles() as compiled:
        results = [step(batch) for batch in batches]
    assert len(compiled) == count
    return results


def by_parity(x):
    return x.sum() if x.shape[0] % 2 else x.max()


def summed(fn, batch):
    return np.asarray(sum(fn(x) for x in rs.unpack(batch)), np.float32)


def placed(table, x):
    return x * jax.image.resize(table, x.shape, "linear")


def placed_loss(table, x):
    return jnp.sin(placed(table, x)).mean()


def around_a_mapping(table, batch):
    results = rs.map(placed, in_axes=(None, 0))(table, batch)
    return rs.map(lambda y: jnp.sin(y).mean(), reduce="mean")(results)


def test_a_table_that_is_resized_trains_on_through_a_side_of_its_own_length(switches):
    (table,), items = randoms((14, 14, 2), seed=1), randoms((5, 7, 2), (17, 4, 2), (14, 9, 2), (14, 7, 2))
    batches = loader(items, buckets=1)
    each = loop(lambda x: jax.value_and_grad(placed_loss)(table, x), items)
    wanted = [jax.tree.map(lambda a, b: (a + b) / 2, *pair) for pair in (each[:2], each[2:])]
    for step in map(jax.jit, (rs.value_and_grad(placed_loss), jax.value_and_grad(around_a_mapping))):
        assert_same(run_all(lambda batch, step=step: step(table, batch), batches, 1), wanted)
    assert set(switches) == {2}


def test_only_a_cell_with_several_outcomes_chooses(switches):
    fn, buckets = lambda x: by_parity(x), rs.Buckets([4, 9])
    for lengths, chosen in [((3, 1, 9, 6, 5, 7), [2]), ((2, 4, 9, 7), [])]:
        batches = loader(rows(*lengths), buckets=buckets)
        results = run_all(jax.jit(rs.map(fn, reduce="sum")), batches, 1)
        assert_same(results, [summed(fn, batch) for batch in batches])
        assert switches == chosen
        switches.clear()


def test_loaders_that_share_a_layout_cost_each_other_no_compile():
    train, test = loader(rows(3, 5, 7, 2)), loader(rows(1, 9, 3, 5))
    assert train[0]._frame.layout == test[0]._frame.layout
    step, evaluate = (jax.jit(rs.map(by_parity, reduce=reduce)) for reduce in ("sum", "mean"))
    run_all(lambda batch: (step if batch in train else evaluate)(batch), (train + test) * 2, 2)
    assert_same(run_all(evaluate, train, 1), [summed(by_parity, batch) / 2 for batch in train])


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit, rs.jit])
def test_an_outcome_that_nobody_foresaw_costs_one_compile(jit):
    step = jit(rs.map(by_parity, reduce="sum", fallback="error"))
    batches = [pack(*lengths) for lengths in [(3, 5), (7, 1), (2, 4), (3, 4, 8, 9), (5, 9), (6, 8)]]
    assert_same(run_all(step, batches * 2, 2), [summed(by_parity, batch) for batch in batches] * 2)


def test_each_alternative_has_its_own_constants_and_their_gradients():
    def loss(weights, scale, items):
        fn = lambda x: (x * weights[0]).sum() if x.shape[0] % 2 else jnp.cos(x * weights[1]).max()
        if isinstance(items, list):
            return sum(fn(x * scale) for x in items)
        return rs.map(fn, reduce="sum")(rs.map(lambda x: x * scale)(items))

    grad, args = jax.jit(jax.value_and_grad(loss, (0, 1))), ([np.float32(2), np.float32(3)], np.float32(0.5))
    assert_same(grad(*args, pack(3, 4, 8, 9)), grad(*args, rows(3, 4, 8, 9)))


def test_exact_shapes_are_alternatives_too():
    fn = lambda x: -unmaskable(x) if x.shape[0] > 5 else 2 * x
    batches = loader(rows(3, 5, 7, 2, 9, 7))
    with pytest.warns(rs.FallbackWarning, match="item 2.*'tridiagonal_solve'"):
        results = run_all(jax.jit(rs.map(fn)), batches, 1)
    assert_same([rs.unpack(result) for result in results], [loop(fn, rs.unpack(batch)) for batch in batches])
    loss = lambda w, x: jnp.sin(fn(w * x)).sum()
    grad = jax.jit(jax.grad(lambda w, batch: rs.map(loss, in_axes=(None, 0), reduce="sum")(w, batch)))
    with pytest.warns(rs.FallbackWarning):
        assert_same(grad(0.5, batches[1]), sum(loop(lambda x: jax.grad(loss)(0.5, x), rs.unpack(batches[1]))))
    with pytest.raises(rs.RaggedError, match="'tridiagonal_solve'"):
        jax.jit(rs.map(fn, fallback="error"))(batches[0])
    with pytest.raises(rs.RaggedError, match="more than 32 such shapes"):
        jax.jit(rs.map(fn))(loader(rows(*range(1, 40)), buckets=1)[0])


def test_results_that_one_batch_cannot_hold_are_refused_at_the_first_step():
    fn = lambda x: x.T if x.shape[0] > x.shape[1] else x
    batches = loader(randoms((2, 3), (3, 5), (4, 3), (2, 7), (1, 2), (4, 6)), buckets=1)
    with pytest.raises(rs.RaggedError, match="cannot hold the results of both ways"):
        jax.jit(rs.map(fn))(batches[0])
    with pytest.warns(rs.FallbackWarning, match="packed again"):
        results = run_all(rs.jit(rs.map(fn)), batches, 2)  # Only the batch that has both is packed again.
    assert_same([rs.unpack(result) for result in results], [list(map(fn, rs.unpack(batch))) for batch in batches])


def test_an_item_that_fails_in_the_loop_raises_its_own_error_when_it_comes():
    table = jnp.arange(6.0)
    step = jax.jit(rs.map(lambda x: (x + table[: x.shape[0]]).sum(), reduce="sum"))
    good, bad = loader([np.zeros(n, np.float32) for n in (3, 6, 2, 7)])
    assert step(good) == 18
    with pytest.raises(TypeError, match="broadcasting"):
        step(bad)
    with pytest.raises(Exception, match="not known on the host"):
        jax.block_until_ready(step(jax.tree.unflatten(jax.tree.structure(good), jax.tree.leaves(bad))))


def test_a_later_function_is_traced_again_through_the_results_of_an_earlier_one():
    double, total = jax.jit(rs.map(lambda x: 2 * x)), jax.jit(rs.map(by_parity, reduce="sum"))
    odd, mixed = pack(3, 5), pack(4, 7)
    copy = jax.tree.map(lambda x: x, mixed)
    for batch in (odd, mixed):
        assert_same(total(double(batch)), 2 * summed(by_parity, batch))
    same = jax.jit(lambda batch: batch)(mixed)
    assert jax.tree.structure(mixed) == jax.tree.structure(copy) == jax.tree.structure(same)


def test_a_forgotten_coverage_ends_no_run(monkeypatch):
    monkeypatch.setattr(coverage, "_MOST_COVERAGES", 2)
    step = jax.jit(rs.map(by_parity, reduce="sum"))
    step(pack(3, 5))
    for limit in (7, 8):
        jax.eval_shape(rs.map(lambda x, limit=limit: x[0] * (x.shape[0] > limit)), pack(3, 5))
    assert_same(step(pack(3, 4)), summed(by_parity, pack(3, 4)))


def test_branches_that_share_a_trace_are_one_alternative(monkeypatch, switches):
    divide = TraceTable.divide

    def by_length(self, signature, lengths, name):
        ((number, branch, found),) = divide(self, signature, lengths, name)
        guarded = lambda row: branch._replace(guards=(Condition(sub(symbol(0), int(lengths[row, 0])), "=="),))
        self.branches[signature] = ()
        return [(number, guarded(row)._replace(trace=traces.setdefault(0, branch.trace)), row[None]) for row in found]

    traces = {}
    monkeypatch.setattr(TraceTable, "divide", by_length)
    batches = loader(rows(3, 5, 7, 2))
    results = run_all(jax.jit(rs.map(lambda x: x.sum(), reduce="sum")), batches, 1)
    assert_same(results, [summed(np.sum, batch) for batch in batches])
    assert not switches


def test_a_disjunction_is_exact_and_compact():
    n, m = symbol(0), symbol(1)
    listed = [(Condition(sub(n, k), "=="), Condition(sub(m, k % 7), ">=")) for k in range(3, 900, 3)]
    wide = (Condition(("mod", mul(mul(n, n), mul(n, m)), 5), "=="),)
    either, lengths = AnyCondition((*listed, wide)), np.random.default_rng(0).integers(1, (1000, 12), (300, 2))
    wanted = np.any([all_hold(option, lengths) for option in either.options], axis=0)
    on_device = jax.jit(lambda lengths: either.holds_on_device(lengths, (1000, 12)))
    assert_same([all_hold([either], lengths), on_device(lengths.T)], [wanted, wanted])
    assert len(on_device.trace(lengths.T).jaxpr.eqns) < 60


def test_cells_with_one_outcome_stay_packed_beside_one_that_chooses(switches):
    def loss(w, x):
        y = jnp.tanh(x @ w)
        return (y.max() if x.shape[0] == 5 else y.mean()), y.sum(0)

    (w,), items = randoms((3, 2), seed=1), randoms(*((n, 3) for n in (2, 8, 6, 5, 9, 3)))
    with packing(), staged_traces() as staged:
        batches = loader(items, buckets=rs.Buckets([(3, 3), (6, 3), (9, 3)]), drop_last=True)
        step = jax.jit(rs.value_and_grad(loss, reduce="sum", has_aux=True, out="stack"))
        results = run_all(lambda batch: step(w, batch), batches, 1)
    assert all(staged) and switches == [2]
    for result, batch in zip(results, batches):
        (a, first), (b, second) = loop(lambda x: jax.value_and_grad(loss, has_aux=True)(w, x), rs.unpack(batch))
        assert_same(result, ((a[0] + b[0], np.stack([a[1], b[1]])), first + second))
