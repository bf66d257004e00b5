"""Under `jit`, a stack has a row for each item and no other, or is refused, unless spare rows were asked for."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.helpers import assert_same, compiles, mesh_of, randoms

LAYOUT = {"buckets": rs.Buckets([6]), "mesh": mesh_of(3)}
ITEMS = [np.full(1 + i % 5, 1 + i, np.float32) for i in range(10)]

means = rs.map(jnp.mean, out="stack")
total = rs.map(jnp.mean, reduce="sum")


def mean(batch):
    return means(batch).mean()


def loader(**options):
    return list(rs.Loader(ITEMS, shapes=[x.shape for x in ITEMS], **LAYOUT | options))


@pytest.mark.parametrize(
    "step",
    [
        jax.jit(mean),
        eqx.filter_jit(mean),
        jax.jit(rs.jit(mean)),
        jax.jit(lambda batch: rs.unpack(rs.map(jnp.mean)(batch), out="stack")),
        jax.jit(lambda b: rs.value_and_grad(lambda w, x: (w, x.sum()), has_aux=True, out="stack")(1.0, b)),
        lambda batch: rs.jit(jax.vmap(mean))(jax.tree.map(lambda x: x[None], batch)),
    ],
    ids=["jax.jit", "filter_jit", "rs.jit inside jax.jit", "unpack", "aux", "several batches"],
)
def test_spare_rows_that_nobody_asked_for_are_refused_at_the_first_step(step):
    for batch in (rs.pack(ITEMS[:5], **LAYOUT), loader(batch_size=4)[0], loader(budget=9, drop_last=True)[0]):
        with pytest.raises(rs.RaggedError, match=r"spare rows.*rs\.jit.*drop_last.*capacity"):
            step(batch)


def test_rs_jit_stacks_the_items_alone_and_costs_other_steps_no_compile():
    batches = loader(batch_size=4)
    step = rs.jit(lambda batch: (mean(batch), batch.valid, rs.map(jnp.negative)(batch)))
    with compiles() as seen:
        found, valid, results = zip(*map(step, batches * 2))
    assert len(seen) == 2 and [float(x) for x in found] == [2.5, 6.5, 9.5] * 2
    assert (
        [x.tolist() for x in valid[:3]]
        == [batch.valid.tolist() for batch in batches]
        == [[True] * n for n in (4, 4, 2)]
    )
    for jit, some in ((rs.jit, batches), (jax.jit, results)):
        summed = jit(total)
        with compiles() as seen:
            assert [abs(float(summed(batch))) for batch in some[:3]] == [10, 26, 19]
        assert len(seen) == 1


def test_a_count_that_cannot_change_is_static():
    step = jax.jit(mean)
    with compiles() as seen:
        assert [float(step(batch)) for batch in loader(batch_size=4, drop_last=True)] == [2.5, 6.5]
    assert len(seen) == 1
    with pytest.raises(rs.RaggedError, match="spare rows"):  # The same layout does not find that program.
        step(loader(batch_size=4)[2])
    assert step(rs.pack(ITEMS[::5], padding="none", mesh=mesh_of(3))) == 3.5


@pytest.mark.parametrize(("limit", "counts"), [({"batch_size": 4}, [4, 4, 2]), ({"budget": 21}, [5, 5])], ids=str)
def test_a_loader_with_a_capacity_has_spare_rows(limit, counts):
    step = jax.jit(lambda batch: (means(batch), batch.valid))
    batches = loader(capacity=5, **limit)
    assert [(len(batch), batch.capacity) for batch in batches] == [(count, 5) for count in counts]
    for batch in batches:
        rows, valid = jax.device_get(step(batch))
        assert rows.tolist() == [*(batch.indices + 1), *[0] * (5 - len(batch))] and (valid == (rows > 0)).all()
    with pytest.raises(rs.RaggedError, match="capacity is 3, but a batch needs room for 4"):
        loader(batch_size=4, capacity=3)


def test_results_that_were_planned_again_keep_their_spare_rows():
    results = rs.map(lambda x, y: x.mean() * y)(rs.pack(ITEMS[:2], capacity=3, **LAYOUT), np.float32([2, 3]))
    assert jax.jit(lambda batch: rs.unpack(batch, out="stack"))(results).tolist() == [2, 6, 0]


def test_rs_jit_stacks_results_that_were_cut_by_hand():
    heads = rs.map(lambda x: rs.Padded(x.data[:2], (jnp.minimum(x.shape[0], 2),)), padding="manual")
    sums = rs.map(jnp.sum, out="stack")
    assert rs.jit(lambda batch: sums(heads(batch)))(rs.pack(ITEMS[:3], **LAYOUT)).tolist() == [1, 4, 6]


def test_an_array_beside_the_batch_may_keep_the_rows_of_its_layout():
    batch = rs.pack(ITEMS[:3], **LAYOUT)
    scaled = rs.jit(rs.map(lambda x, y: x.mean() * y, out="stack"))
    assert scaled(batch, np.full(batch.capacity, 2, np.float32)).tolist() == [2, 4, 6]


def test_a_contrastive_loss_of_normalised_rows_has_the_loops_gradient():
    (w,), items = randoms((3,), seed=1), randoms((2,), (5,), (3,))
    embed = lambda w, x: [jnp.tanh(x[:, None] * w + shift).mean(0) for shift in (0.5, -1)]

    def contrast(rows, valid, count):
        left, right = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in rows)
        scores = jax.nn.log_softmax(jnp.where(valid, left @ right.T, -1e9))
        return -jnp.where(valid, jnp.diagonal(scores), 0).sum() / count

    ours = lambda w, b: contrast(rs.map(embed, in_axes=(None, 0), out="stack")(w, b), b.valid, b.count)
    plain = lambda w: contrast(map(jnp.stack, zip(*(embed(w, x) for x in items))), True, 3)
    found = rs.jit(jax.value_and_grad(ours))(w, rs.pack(items, **LAYOUT))
    assert_same(found, jax.jit(jax.value_and_grad(plain))(w))


def test_the_stack_of_one_step_is_mapped_beside_its_batch_in_the_next():
    batch = rs.pack(ITEMS[:5], **LAYOUT)
    weighted = rs.jit(rs.map(lambda x, weight: x.mean() * weight, reduce="sum"))
    assert weighted(batch, rs.jit(means)(batch)) == 55
